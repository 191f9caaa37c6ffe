"""Other sites' synthetic images, which join the training images alone."""

import shutil

import numpy as np
import pandas as pd
import pytest

import dr_lab
from dr_lab import DrLabError
from tests.helpers import FINETUNE, of, plan_of, probabilities, saved, write_dataset


@pytest.fixture
def site(tmp_path):
    return write_dataset(tmp_path / "site", (10, 10, 30), seed=7)


@pytest.mark.parametrize("mode", [("training.epochs=null",), FINETUNE], ids=["solved", "fine-tuned"])
def test_they_train_every_model_and_are_never_validated_or_scored(tiny, site, tmp_path, mode):
    settings = tiny, *mode, "strategies=[none, two_stage]"
    added = *settings, f"also_train_on.site.root={site}", f"output={tmp_path / 'added'}"
    without, plan = plan_of(*settings), plan_of(*added)
    theirs = plan.first.dataset.indices_of("site")
    for cell, before in zip(plan.cells, without.cells, strict=True):
        [task] = cell.tasks
        assert all(np.isin(theirs, task.train[indices]).all() for indices in task.training_sets) and len(theirs) == 50
        assert all(np.array_equal(cell.scored[name], indices) for name, indices in before.scored.items())
        assert np.array_equal(task.validation, before.tasks[0].validation)
    results = dr_lab.run(*added)
    assert set(results.predictions.set) == {"held_out"} and len(of(results, strategy="none")) == 140
    plain = dr_lab.run(tiny, *mode, "strategies=none")
    assert probabilities(of(results, strategy="none"))[:, 2].mean() != pytest.approx(
        probabilities(plain.predictions)[:, 2].mean(), abs=1e-3
    )
    assert "The added training set site has 50 images" in (results.path / "report.html").read_text()


def test_a_picture_of_a_scored_set_is_left_out_with_its_patient(tiny, graded, site, tmp_path):
    external = write_dataset(tmp_path / "external", (6, 6, 6), seed=8)
    shutil.copy(graded / "images/secret0100.png", site / "images/secret0000.png")
    shutil.copy(external / "images/secret0003.png", site / "images/secret0010.png")
    results = dr_lab.run(tiny, "strategies=none", f"also_train_on.site.root={site}", f"external.x.root={external}")
    left_out = saved(results).table("audit/left_out.csv")
    assert set(left_out.set) == {"site"} and list(left_out.image) == [f"secret00{x}" for x in ("00", "01", "10", "11")]
    assert len(of(results, set="x", fold=0)) == 18


def test_their_labels_must_be_the_models(tiny, site):
    table = pd.read_csv(site / "labels.csv")
    table.assign(grade=table.grade.replace(2, 7)).to_csv(site / "labels.csv", index=False)
    with pytest.raises(DrLabError, match=r"also_train_on\.site\.map"):
        plan_of(tiny, f"also_train_on.site.root={site}")
    plan = plan_of(tiny, f"also_train_on.site={{root: {site}, map: {{7: 2}}}}")
    assert plan.first.dataset.rows.query("set == 'site'").target.value_counts()[2] == 30


def test_a_patient_of_an_external_set_from_the_same_place_is_not_trained_on(tiny, site):
    table = pd.read_csv(site / "labels.csv")
    table[:21].to_csv(site / "first.csv", index=False)
    table[21:].to_csv(site / "second.csv", index=False)
    one, other = (f"{{root: {site}, labels: {name}.csv, same_patients: false}}" for name in ("first", "second"))
    rows = plan_of(tiny, f"also_train_on.a={one}", f"external.b={other}").first.dataset.rows
    assert rows.set.value_counts()[["a", "b"]].tolist() == [20, 29]

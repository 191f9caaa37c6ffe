"""A run folder of each format, on synthetic images, keeps opening. Never regenerate one; add a newer one beside it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import dr_lab
from dr_lab.models.spec import networks_in
from dr_lab.run_folder.finished import FinishedRun
from tests.helpers import experiment, probabilities, write_dataset

SAVED = Path(__file__).parent / "saved_run"
COUNTS = (16, 12, 12)
LAYERS = {"0": (16, 3, 3, 3), "3": (32, 16, 3, 3), "6": (64, 32, 3, 3), "11": (128, 1024)}


def write_backbone(path):
    """The run's backbone, which is too large to keep here. NumPy never changes this generator's numbers."""
    rng, weights = np.random.RandomState(0), {}
    for layer, shape in LAYERS.items():
        weights[f"{layer}.weight"] = rng.normal(0, 0.1, shape).astype(np.float32)
        weights[f"{layer}.bias"] = np.zeros(shape[0], np.float32)
    save_file(weights, path)


@pytest.fixture
def run(tmp_path):
    """Of format 1, which has no checksums."""
    return FinishedRun(shutil.copytree(SAVED, tmp_path / "run"))


@pytest.fixture(params=[SAVED, SAVED.with_name("saved_run_2")], ids=["format 1", "format 2"])
def any_run(request, tmp_path):
    return FinishedRun(shutil.copytree(request.param, tmp_path / "run"))


def test_its_report_is_rebuilt(any_run):
    run = any_run
    summary = dr_lab.report(run.path).summary.query(
        "set == 'held_out' and metric == 'accuracy' and decision == 'tuned'"
    )
    saved = pd.read_csv(run.path / "predictions.csv")
    right = (saved.label == saved.tuned).groupby(saved.strategy).mean()
    assert summary.set_index("strategy").value.to_dict() == pytest.approx(right.to_dict())


def test_its_models_predict_what_they_did(any_run, tmp_path):
    run = any_run
    write_backbone(run.weights(networks_in(run.models[0].model)[0].backbone))
    images = write_dataset(tmp_path / "data", COUNTS) / "images"
    dr_lab.report(run.path)
    for strategy, saved in pd.read_csv(run.path / "predictions.csv").groupby("strategy"):
        again = dr_lab.predict(run.path, [images / f"{image}.png" for image in saved.image], strategy=strategy)
        assert probabilities(again) == pytest.approx(probabilities(saved), abs=1e-3)


@pytest.mark.parametrize(
    "name", ["predictions.csv", "cells.csv", "history.csv", "config.yaml", "models.json", "run.json"]
)
@pytest.mark.parametrize("lines", [1, 4])
def test_a_file_that_lost_its_last_lines_is_named(run, name, lines):
    content = (run.path / name).read_bytes()
    (run.path / name).write_bytes(b"".join(content.splitlines(keepends=True)[:-lines]))
    with pytest.raises(dr_lab.DrLabError, match=name):
        dr_lab.report(run.path)


def test_running_it_again_keeps_its_results_and_the_users_figures(run, tmp_path):
    (run.path / "figures").mkdir()
    for name in ("curves_small_cnn.svg", "curves_for_paper.svg"):
        (run.path / "figures" / name).write_text("before")
    dr_lab.run(experiment(write_dataset(tmp_path / "data", COUNTS), run.path))
    [earlier] = (run.path / "earlier").iterdir()
    assert (earlier / "figures/curves_small_cnn.svg").read_text() == (
        run.path / "figures/curves_for_paper.svg"
    ).read_text()
    assert "two_stage" in set(dr_lab.report(earlier).summary.strategy)


def test_its_edited_figure_is_kept_and_a_restored_table_is_taken(run, tiny):
    (run.path / "figures").mkdir()
    (run.path / "figures/curves_small_cnn.svg").write_text("edited")
    (run.path / "history.csv").write_text("cut")
    dr_lab.inspect(tiny, f"output={run.path}")
    shutil.copy(SAVED / "history.csv", run.path)
    dr_lab.report(run.path)
    assert (run.path / "figures/curves_small_cnn.kept1.svg").read_text() == "edited"


def test_its_external_set_may_be_called_test(run):
    record, table = json.loads((run.path / "run.json").read_text()), pd.read_csv(run.path / "predictions.csv")
    record["audit"]["sets"]["test"] = record["audit"]["sets"]["data"] | {"images": table.image.nunique()}
    (run.path / "run.json").write_text(json.dumps(record, indent=1))
    pd.concat([table, table.assign(set="test")]).to_csv(run.path / "predictions.csv", index=False)
    assert "test" in set(dr_lab.report(run.path).summary.set)

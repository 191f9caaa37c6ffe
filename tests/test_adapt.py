"""Adapting to a synthetic clinic: what it mends, what it saves, and whether its scores can be believed."""

import shutil
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn.metrics import cohen_kappa_score, log_loss, roc_auc_score

import dr_lab
from benchmarks.local_labels import AS_TRAINED, KAPPA, clinic, trial
from dr_lab import DrLabError
from dr_lab.adapting import evaluation
from dr_lab.analysis import adaptation
from dr_lab.analysis.adaptation import Adaptation
from dr_lab.analysis.metrics import Metrics
from dr_lab.config.evaluation import Evaluation
from dr_lab.models.spec import networks_in
from dr_lab.run_folder.finished import FinishedRun
from tests.helpers import cli, experiment, of, probabilities, saved, write_dataset
from tests.test_saved_run import SAVED, write_backbone


def kappa(model, images):
    return cohen_kappa_score(images.labels, model.predict(images, KAPPA)[2], weights="quadratic")


def test_fifty_labels_mend_a_clinic_that_is_graded_too_low():
    new, best = clinic(4000, 99, -0.9), kappa(Adaptation(AS_TRAINED), clinic(4000, 99))
    models = [adaptation.adapt(clinic(50, seed, -0.9), AS_TRAINED, KAPPA) for seed in range(8)]
    before, after = kappa(Adaptation(AS_TRAINED), new), np.mean([kappa(model, new) for model in models])
    assert after - before > 0.5 * (best - before) > 0.1
    losses = [log_loss(new.labels, model.predict(new, KAPPA)[1]) for model in (Adaptation(AS_TRAINED), *models)]
    assert max(losses[1:]) < losses[0]


def test_little_is_lost_and_few_heads_are_added_where_nothing_has_changed():
    new, models = clinic(4000, 99), [adaptation.adapt(clinic(50, seed), AS_TRAINED, KAPPA) for seed in range(12)]
    assert np.mean([kappa(model, new) for model in models]) > kappa(Adaptation(AS_TRAINED), new) - 0.02
    assert sum(bool(model.correction) for model in models) <= 3


def test_a_head_mends_a_ranking_that_no_threshold_can():
    new, model = clinic(4000, 99, glare=1), adaptation.adapt(clinic(150, glare=1), AS_TRAINED, KAPPA)
    before, after = (roc_auc_score(new.labels > 0, 1 - x[:, 0]) for x in (new.probabilities, model.probabilities(new)))
    assert after > before + 0.07 and kappa(model, new) > kappa(Adaptation(AS_TRAINED), new) + 0.1


def test_a_sensitivity_target_is_met_at_the_new_clinic():
    metrics, new = (
        Metrics(KAPPA.classes, Evaluation(metric="kappa", decision={"sensitivity": 0.9})),
        clinic(4000, 99, -0.9),
    )
    models = [Adaptation(AS_TRAINED), *(adaptation.adapt(clinic(100, x, -0.9), AS_TRAINED, metrics) for x in range(8))]
    before, *after = ((model.predict(new, metrics)[2][new.labels > 0] > 0).mean() for model in models)
    assert before < 0.6 and np.mean(after) == pytest.approx(0.9, abs=0.04)


def test_a_grade_that_the_clinic_lacks_keeps_its_cut_point():
    metrics = Metrics(KAPPA.classes, Evaluation(metric="balanced_accuracy", decision={"sensitivity": 0.9}))
    images = clinic(150, shift=-0.5)
    low, high = adaptation.adapt(images[images.labels < 2], AS_TRAINED, metrics).tuning.rule
    assert low < 0.3 and high == 1.4


def test_draws_with_no_positive_are_counted():
    metrics, images = Metrics(KAPPA.classes, Evaluation(metric="kappa", decision={"sensitivity": 0.9})), clinic(170)
    rare = images[(images.labels == 0) | (np.arange(170) < 12)]
    size = evaluation.what_labels_buy(rare, AS_TRAINED, metrics)[0]
    assert size.refused > 0 and size.refused + len(size.adapted) == evaluation.DRAWS


def test_no_image_is_scored_by_an_adaptation_that_saw_its_patient(monkeypatch):
    images, last, predict = clinic(130), {}, Adaptation.predict

    def remembered(given, *rest):
        last["patients"] = set(given.groups)
        return Adaptation(AS_TRAINED._replace(rule=np.array([0.5, 1.5])))

    def checked(model, given, metrics):
        if model.tuning is not AS_TRAINED:
            assert not last["patients"] & set(given.groups)
            last["scored"] = last.get("scored", 0) + 1
        return predict(model, given, metrics)

    monkeypatch.setattr(evaluation, "adapt", remembered)
    monkeypatch.setattr(Adaptation, "predict", checked)
    table = evaluation.cross_fitted(images, AS_TRAINED, KAPPA)
    assert last["scored"] == 15 and (table.index.value_counts() == 6).all()
    assert [size.labels for size in evaluation.what_labels_buy(images, AS_TRAINED, KAPPA)] == [25, 50]
    assert last["scored"] == 15 + 2 * evaluation.DRAWS


@pytest.mark.slow
def test_the_intervals_cover_the_saved_models_true_score():
    new = clinic(20_000, 99, -0.9)
    trials = pd.DataFrame([trial(clinic(50, seed, -0.9), new) for seed in range(30)]).mean()
    assert min(trials["score covered"], trials["gain covered"]) > 0.85 and abs(trials["bias of the score"]) < 0.04


@pytest.fixture(scope="module")
def run(graded, tmp_path_factory):
    return dr_lab.run(experiment(graded, tmp_path_factory.mktemp("trained") / "run"), "strategies=none").path


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Its camera swaps two colours, so the model ranks its images badly."""
    root = write_dataset(tmp_path_factory.mktemp("local"), (30, 20, 20), seed=5)
    for path in list((root / "images").iterdir()):
        cv2.imwrite(str(path.with_name(f"hidden{path.name[6:]}")), cv2.imread(str(path))[..., ::-1])
        path.unlink()
    (root / "labels.csv").write_text((root / "labels.csv").read_text().replace("secret", "hidden"))
    return root


@pytest.fixture(scope="module")
def adapted(run, local, tmp_path_factory):
    """With the images and the adaptation that was fitted on all of them."""
    fitted, adapt = [], adaptation.adapt
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adaptation, "adapt", lambda *x: fitted.append((x[0], adapt(*x))) or fitted[-1][1])
        results = dr_lab.adapt(run, f"data.root={local}", out=tmp_path_factory.mktemp("adapted"))
    return results, *fitted[0]


def test_the_saved_model_predicts_what_was_fitted_without_the_original_run(adapted, run, local, tmp_path):
    results, images, model = adapted
    assert model.correction and saved(results).record.adaptation.has_head
    found, calibrated, decisions = model.predict(images, KAPPA)
    table = dr_lab.predict(shutil.copytree(results.path, tmp_path / "copy"), local / "images")
    assert probabilities(table) == pytest.approx(found, abs=1e-4)
    assert table.filter(like="calibrated_").to_numpy() == pytest.approx(calibrated, abs=1e-4)
    assert list(table.prediction) == list(map(str, decisions))


def test_unadapted_is_what_predict_gives_and_the_scores_are_scikit_learns(adapted, run, local):
    results, table = adapted[0], dr_lab.predict(run, local / "images")
    before = of(results, strategy="unadapted", seed=0)
    assert probabilities(before) == pytest.approx(probabilities(table), abs=1e-5)
    assert list(before.tuned) == list(table.prediction)
    summary = results.summary.query("metric == 'kappa' and decision == 'tuned'").set_index("strategy").value
    for name, rows in results.predictions.groupby("strategy"):
        each = [cohen_kappa_score(x.label, x.tuned, weights="quadratic") for _, x in rows.groupby("seed")]
        assert summary[name] == pytest.approx(np.mean(each), abs=1e-5)
    assert summary["adapted"] > summary["unadapted"] + 0.2
    page = (results.path / "report.html").read_text()
    assert "Adapting improves" in page and "hidden00" not in page and "person00" not in page
    pd.testing.assert_frame_equal(dr_lab.report(results.path).summary, results.summary)


def test_a_target_leads_the_answer(run, local, tmp_path):
    results = dr_lab.adapt(run, f"data.root={local}", "evaluation.decision.sensitivity=0.8", out=tmp_path)
    page, rows = (tmp_path / "report.html").read_text(), of(results, strategy="adapted")
    assert "<strong>The original model misses the target sensitivity of 0.8" in page and "keep the orig" not in page
    assert (rows.tuned[rows.label == "2"] == "2").mean() > 0.65


def test_a_very_sure_model_is_saved_as_it_was_fitted(adapted):
    results, images, model = adapted
    predictor = dr_lab.load_model(results.path)
    sure = replace(images, probabilities=np.tile([1.0, 1e-30, 0], (len(images.labels), 1)))
    head = softmax(images.features @ model.correction.weights.T + model.correction.biases, 1)
    combination, whole = saved(results).models[0].model, predictor.from_features
    members = iter(map(torch.from_numpy, (sure.probabilities, head)))
    predictor.from_features = lambda *_: next(members)
    assert whole(combination, None).numpy() == pytest.approx(model.probabilities(sure), rel=1e-6, abs=0)


def test_a_few_images_of_an_added_training_set_are_refused(tiny, local, tmp_path):
    pd.read_csv(local / "labels.csv")[::10].to_csv(tmp_path / "few.csv", index=False)
    run = dr_lab.run(tiny, "strategies=none", f"also_train_on.x={{root: {local}, labels: {tmp_path / 'few.csv'}}}")
    with pytest.raises(DrLabError, match=r"trained on(?s:.*)hidden0010"):
        dr_lab.adapt(run.path, f"data.root={local}", out=tmp_path / "out")


@pytest.mark.slow
def test_a_run_of_the_first_format_is_adapted(tmp_path):
    run = dr_lab.report(shutil.copytree(SAVED, tmp_path / "run")).path
    write_backbone(FinishedRun(run).weights(networks_in(FinishedRun(run).models[0].model)[0].backbone))
    names = FinishedRun(run).record.question.classes.names
    root = write_dataset(tmp_path / "local", [16] * len(names), seed=3)
    table = pd.read_csv(root / "labels.csv")
    table.assign(grade=np.take(names, table.grade)).to_csv(root / "labels.csv", index=False)
    results = dr_lab.adapt(run, f"data.root={root}", out=tmp_path / "out")
    assert len(dr_lab.predict(results.path, root / "images").dropna()) == len(table)


@pytest.mark.slow
def test_an_adapted_model_is_exported(adapted, local, tmp_path):
    results, images, model = adapted
    out = dr_lab.export(results.path, tmp_path / "model")
    subprocess.run([sys.executable, out / "predict.py", local / "images", "--out", tmp_path / "p.csv"], check=True)
    assert probabilities(pd.read_csv(tmp_path / "p.csv")) == pytest.approx(model.probabilities(images), abs=1e-3)
    card = (out / "README.md").read_text()
    assert "adapted to one clinic" in card and "We adapted the model on 70 local images" in card


def test_other_commands_ask_for_the_original_run(adapted, local, tmp_path):
    folder = adapted[0].path
    for call in (
        lambda: dr_lab.explain(folder),
        lambda: dr_lab.score(folder, out=tmp_path / "score"),
        lambda: dr_lab.adapt(folder, f"data.root={local}", out=tmp_path / "again"),
    ):
        with pytest.raises(DrLabError, match="original run"):
            call()


def test_a_run_does_not_overwrite_an_adapted_model_or_the_reverse(adapted, run, graded, local, tmp_path):
    with pytest.raises(DrLabError, match="holds other files"):
        dr_lab.adapt(run, f"data.root={local}", out=run)
    copy = shutil.copytree(adapted[0].path, tmp_path / "copy")
    dr_lab.run(experiment(graded, copy), "strategies=none")
    [earlier] = copy.glob("earlier*/*")
    assert probabilities(dr_lab.predict(earlier, local / "images")) == pytest.approx(
        adapted[2].probabilities(adapted[1]), abs=1e-4
    )


@pytest.mark.parametrize(
    ("edit", "setting", "message"),
    [
        (lambda x: x.iloc[::6], "", "at least 15 patients"),
        (lambda x: x.assign(grade=x.grade.replace(2, 7)), "", "'7'"),
        (lambda x: x.assign(grade=x.grade.clip(0, 1)), "", "could mean disease or none"),
        (lambda x: x, "data.positive=[2]", "data.positive must be the model's"),
        (lambda x: x, "training.epochs=2", "not a setting of adapt"),
    ],
)
def test_labels_that_cannot_adapt_the_model_are_refused(run, local, tmp_path, edit, setting, message):
    edit(pd.read_csv(local / "labels.csv")).to_csv(tmp_path / "labels.csv", index=False)
    given = f"data.root={local}", f"data.labels={tmp_path / 'labels.csv'}", *[setting] * bool(setting)
    with pytest.raises(DrLabError, match=message):
        dr_lab.adapt(run, *given, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_clinic_need_not_have_every_grade(run, local, tmp_path):
    pd.read_csv(local / "labels.csv").query("grade < 2").to_csv(tmp_path / "labels.csv", index=False)
    given = f"data.root={local}", f"data.labels={tmp_path / 'labels.csv'}", "data.classes=[0, 1, 2]"
    results = dr_lab.adapt(run, *given, out=tmp_path / "out")
    assert set(results.predictions.label) == {"0", "1"}
    assert dr_lab.predict(results.path, local / "images").filter(like="calibrated_").notna().all(axis=None)


@pytest.mark.slow
def test_the_command_refuses_the_training_images(run, graded, tmp_path):
    done = cli("adapt", run, f"data.root={graded}", "--out", tmp_path / "out")
    assert done.returncode and "that the run was trained on" in done.stderr and "Traceback" not in done.stderr

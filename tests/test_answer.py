"""What a report recommends, how sure it says that is, and what it warns of. All predictions are synthetic."""

import re

import numpy as np
import pandas as pd
import pytest

import dr_lab
from dr_lab.analysis.comparison import Question, compare
from dr_lab.base.classes import Classes
from dr_lab.config.evaluation import Evaluation
from dr_lab.reporting.answer import details, recommendation, score_definition
from dr_lab.reporting.display_names import backbone_name, set_name, span, strategy_name
from tests.helpers import experiment, picture, save, write_dataset

CLASSES = Classes(("healthy", "ill"), ("ill",))


def comparison_of(skills, metric="auc", independent=True, **evaluation):
    """`skills` is by strategy, or by backbone and strategy."""
    rng, tables = np.random.default_rng(0), []
    labels, noise = rng.integers(2, size=600), rng.normal(size=600)
    for arm, skill in skills.items():
        backbone, strategy = arm if isinstance(arm, tuple) else ("b", arm)
        risk = 1 / (1 + np.exp(-skill * (labels - 0.5) - (rng.normal(size=600) if independent else noise)))
        said = np.array(CLASSES.names)[(risk > 0.5).astype(int)]
        cell = {"variant": "", "backbone": backbone, "strategy": strategy, "seed": 0, "fold": np.arange(600) % 5}
        values = {"group": range(600), "label": np.array(CLASSES.names)[labels], "p_healthy": 1 - risk, "p_ill": risk}
        tables.append(pd.DataFrame(cell | values | {"set": "held_out", "argmax": said, "tuned": said}))
    return compare(pd.concat(tables), {}, Question(CLASSES, Evaluation(metric=metric, **evaluation)))


@pytest.mark.parametrize("metric", ["auc", "log_loss"])
@pytest.mark.parametrize(("runner_up", "last"), [(0.3, "so it is the best"), (1.95, "not shown to beat focal loss")])
def test_a_winner_is_recommended_and_is_the_best_only_if_it_beats_the_rest(metric, runner_up, last):
    advice, *rest = recommendation(comparison_of({"none": 0.2, "focal": runner_up, "class_weights": 2.1}, metric))
    assert advice == "Use class weights with a tuned threshold."
    assert rest[0].startswith("It beats plain training") and last in rest[1]


@pytest.mark.parametrize("metric", ["auc", "log_loss"])
def test_a_lead_that_could_be_chance_is_not_recommended(metric):
    comparison = comparison_of({"none": 1, "focal": 1.22, "smote": -1}, metric)
    assert comparison.ranking()[0].strategy == "focal"
    text = " ".join(recommendation(comparison))
    assert text.startswith("Use plain training") and "not certain: for 1 of them" in text and "is focal loss" in text
    assert "could be chance" in " ".join(details(comparison)) and "--strategy none" in " ".join(details(comparison))


def test_a_tie_is_called_one_and_the_answer_is_firm():
    comparison = comparison_of({"none": 1, "focal": 1.0008}, "log_loss", independent=False)
    assert "None scored higher" in " ".join(recommendation(comparison_of({"none": 1, "focal": 0.9})))
    assert "This answer is firm" in " ".join(recommendation(comparison))
    assert "ties with plain training" in " ".join(details(comparison))


def test_a_sure_gain_within_the_margin_is_not_recommended():
    comparison = comparison_of({"none": 1, "focal": 1.3}, "log_loss", independent=False, margin=0.2)
    assert comparison.verdicts.query("family == 'primary'").verdict.item() == "better"
    assert "not shown to beat it by enough to matter" in " ".join(recommendation(comparison))


@pytest.mark.parametrize(("skill", "said"), [(1.5, "about 3"), (1.22, "about 100"), (1.1, "over 100")])
def test_an_undecided_verdict_says_what_would_settle_it(skill, said):
    comparison = comparison_of({"none": 1, "focal": skill})
    row = comparison.verdicts.query("family == 'primary'").iloc[0]
    needed = ((row.high - row.difference) / row.difference) ** 2  # an interval narrows with the root of the patients
    assert needed > 100 if said == "over 100" else needed <= row.times_the_patients <= 2 * needed
    text = " ".join(details(comparison))
    assert re.search(rf"could detect a difference of 0\.\d+.*would take {said} times as many patients", text)


def test_the_backbone_is_named_and_compared():
    skills = {("vgg16", "none"): 0.2, ("efficientnet_b0", "none"): 2.2, ("resnet18", "none"): 2}
    text = " ".join(recommendation(comparison_of(skills)))
    assert text.startswith("Use plain training on EfficientNet-B0")
    assert "EfficientNet-B0 beats VGG-16, but is not shown to beat ResNet-18" in text


def test_without_plain_training_nothing_is_recommended():
    assert "no recommendation" in recommendation(comparison_of({"focal": 1}))[0]


def test_a_custom_score_is_defined():
    comparison = comparison_of({"none": 1}, "score", score={"sensitivity": 6, "ppv": 3, "brier": -1})
    assert score_definition(comparison) == ["The custom score is 6 × sensitivity + 3 × PPV − 1 × Brier score."]


def test_display_names():
    assert strategy_name("fn_penalty(cost=2)") == "false-negative penalty (cost=2)"
    assert (strategy_name("my_idea"), backbone_name("frozen_224")) == ("my idea", "frozen_224")
    assert set_name("idrid:ensemble:patient") == "the external set idrid (ensemble of the folds, per patient)"


WARNINGS = "target sensitivity of 0.9 was missed on the external set", "strong shortcut", "few positives", "not known"


def warnings_in(results):
    top = (results.path / "report.html").read_text().partition('class="answer"')[2].partition("<h2>")[0]
    return {warning for warning in WARNINGS if warning in top}


def test_each_warning_follows_the_answer_where_it_applies(tmp_path):
    rng = np.random.default_rng(0)
    for number, name in enumerate(["healthy"] * 60 + ["ill"] * 20):  # the diseased come from a larger camera
        save(tmp_path / "data" / name / f"{number}.png", picture(rng, 3 * (name == "ill"), 48 if name == "ill" else 32))
    for number, name in enumerate(["healthy", "ill"] * 10):  # where all look healthy
        save(tmp_path / "clinic" / name / f"{number}.png", picture(rng))
    overrides = "data.ordinal=false", "evaluation.decision.sensitivity=0.9", f"external.clinic.root={tmp_path}/clinic"
    assert warnings_in(dr_lab.run(experiment(tmp_path / "data", tmp_path / "run"), *overrides)) == set(WARNINGS)


def test_a_sound_run_has_no_warning_and_one_at_chance_has(tmp_path):
    root, rng = write_dataset(tmp_path / "data", (100, 80)), np.random.default_rng(0)
    table = pd.read_csv(root / "labels.csv")
    for row in table.itertuples():  # only the middle tells the class
        save(
            root / f"images/{row.image}.png",
            np.pad(picture(rng, 2 * row.grade, 16), ((8, 8), (8, 8), (0, 0)), constant_values=90),
        )
    page = dr_lab.run(experiment(root, tmp_path / "run")).path / "report.html"
    assert 'class="notice"' not in page.read_text()
    table.assign(grade=rng.permutation(table.grade)).to_csv(root / "labels.csv", index=False)
    dr_lab.run(experiment(root, tmp_path / "run"))
    assert "No model is shown to do better than chance" in page.read_text()


def test_an_interval_that_ends_just_below_zero_keeps_its_sign():
    assert span(-0.02, -0.0001, signed=True) == "−0.020 to −0.000"
    assert span(-1e-17, 0.0001, signed=True) == "+0.000 to +0.000"

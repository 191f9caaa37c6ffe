"""Subgroups, rare classes, other sites and a promised sensitivity, all on synthetic data."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from scipy.stats import binom, norm
from sklearn.metrics import recall_score, roc_auc_score

import dr_lab
from dr_lab import DrLabError
from dr_lab.analysis.comparison import Arm, Question, compare
from dr_lab.analysis.decisions import decide, misses_allowed, tune
from dr_lab.analysis.metrics import Metrics
from dr_lab.analysis.subgroups import subgroup_scores
from dr_lab.analysis.transfer import transfer
from dr_lab.base.classes import Classes
from dr_lab.config.evaluation import Decision, Evaluation
from dr_lab.data.subgroups import subgroups_of
from dr_lab.reporting.caveats import _lost_classes
from dr_lab.reporting.other_sets import describe_transfer
from dr_lab.reporting.subgroups import gap_sentences
from tests.helpers import experiment, of, plan_of, saved, write_dataset

TWO, ARM = Classes(("0", "1"), ("1",)), Arm("", "", "none")


def text_of(results):
    return html.unescape(re.sub(r"<[^>]+>", " ", (results.path / "report.html").read_text()))


def levels(values, cuts=()):
    cells = pd.Series(values, dtype=str)
    return subgroups_of(cells, cells.index.to_series(), "x", list(cuts)).levels


def test_levels_are_read_as_people_type_them():
    assert levels(["Male", "male ", "FEMALE", "Male", "", "unknown"]).tolist() == [
        *("Male", "Male", "FEMALE", "Male", "missing", "missing")
    ]
    assert levels(["4100231", "4100232"]).nunique() == 2 and levels(["+", "-", "?"]).tolist() == ["+", "-", "missing"]
    assert levels(["f", "F.", "f"]).tolist() == ["f"] * 3
    with pytest.raises(DrLabError, match="1: 1,234"):
        levels(["900", "1,234"], [1000])
    assert levels(["1", "1.0", "0", "1"]).tolist() == ["1", "1", "0", "1"]
    ages = levels(["44,5", "45", "65", "NA", "7"], [45, 65])
    assert ages.tolist() == ["under 45", "45 to under 65", "65 or more", "missing", "under 45"]
    assert list(ages.cat.categories) == ["under 45", "45 to under 65", "65 or more", "missing"]
    with pytest.raises(DrLabError, match=r"no numbers(?s:.*)7: 90\+"):
        levels([*"1234567", "90+"])
    with pytest.raises(DrLabError, match="40 different values"):
        levels([f"id{number}" for number in range(40)])


@given(st.lists(st.integers(0, 99), min_size=6, unique=True))
def test_numbers_are_cut_into_thirds_in_order(numbers):
    found = levels(list(map(str, numbers)))
    counts = found.value_counts()
    assert len(counts) == 3 and counts.max() - counts.min() <= 2
    assert found.cat.codes[np.argsort(numbers)].is_monotonic_increasing


def test_a_runs_subgroups_equal_scikit_learns_and_show_no_id(tmp_path):
    root, other = write_dataset(tmp_path / "data", (90, 50)), write_dataset(tmp_path / "other", (20, 20), seed=3)
    table = pd.read_csv(root / "labels.csv")
    table = table.assign(
        Sex=np.where(table.index % 3, "=f", "01"), age=(table.index // 2 * 7 % 60 + 20).where(table.index > 3)
    )
    table.to_csv(root / "labels.csv", index=False)
    settings = experiment(root, tmp_path / "run"), "strategies=none", f"external.other.root={other}"
    results = dr_lab.run(*settings, "data.subgroups=[sex, {age: 50}]")

    rows = of(results, set="held_out").merge(table, on="image")
    found = saved(results).table("subgroups.csv").set_index(["column", "subgroup", "metric"]).sort_index()
    for column, level, own in (
        ("sex", "=f", rows.Sex == "=f"),
        ("sex", "01", rows.Sex == "01"),
        ("age", "under 50", rows.age < 50),
    ):
        assert found.value[column, level, "sensitivity"] == pytest.approx(
            recall_score(rows.label[own], rows.tuned[own], pos_label="1")
        )
        aucs = [roc_auc_score(fold.label, fold.p_1) for _, fold in rows[own].groupby("fold")]
        assert found.value[column, level, "auc"] == pytest.approx(np.mean(aucs))
    assert found.gap["sex", "01", "auc"] == pytest.approx(
        found.value["sex", "01", "auc"] - found.value["sex", "=f", "auc"]
    )
    cohort = (results.path / "tables/cohort.md").read_text()
    assert (
        re.search(r"age +\| missing +\| 4 \(3%\) +\| 2 ", cohort) and f"median age is {table.age.median():g}" in cohort
    )
    assert "exploratory" in text_of(results) and "secret" not in text_of(results)

    assert "Subgroups" not in text_of(dr_lab.run(*settings)) and not (results.path / "subgroups.csv").exists()
    with pytest.raises(DrLabError, match="Did you mean 'age'"):
        plan_of(*settings, "data.subgroups=aeg")


def predictions(rng, name="held_out", count=300, separation=2.0, shift=0.0):
    """Two images a patient, in five folds. The threshold gives a sensitivity of 0.9 at the usual separation."""
    patient = np.arange(2 * count) // 2
    labels = (patient % 4 == 0).astype(int)
    score = labels * separation + shift + (rng.normal(size=count)[patient] + rng.normal(size=2 * count)) / 2**0.5
    decided = (score > 2 - norm.ppf(0.9)).astype(int).astype(str)
    table = pd.DataFrame({"group": patient, "label": labels.astype(str), "p_1": expit(score), "p_0": expit(-score)})
    fold = patient // 4 % 5 * (name == "held_out")
    return table.assign(**ARM._asdict(), seed=0, fold=fold, set=name, argmax=decided, tuned=decided)


def test_a_gap_is_seldom_found_by_chance_and_a_planted_one_is():
    question = Question(TWO, Evaluation(metric="auc"), subgroups={"held_out": {"sex": ["f", "m"]}})

    def is_found(seed, separations):
        is_first = np.arange(600) // 40 % 2 == 0
        table = predictions(np.random.default_rng(seed), separation=np.where(is_first, *separations))
        scores = subgroup_scores(compare(table.assign(subgroup_sex=np.where(is_first, "f", "m")), {}, question), ARM)
        return scores.query("metric == 'sensitivity'").p.min() < 0.05

    assert sum(is_found(seed, (2, 2)) for seed in range(20)) <= 1 and all(
        is_found(seed, (2.5, 0.6)) for seed in range(3)
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("held", "held", "held")),
        ({"shift": -1}, ("failed", "failed", "held")),
        ({"separation": 0.8, "shift": 0.6}, ("failed", "failed", "failed")),
    ],
)
def test_a_site_is_told_whether_its_threshold_or_its_ranking_failed(changes, expected):
    rng = np.random.default_rng(0)
    site = predictions(rng, "site", 4000, **changes)
    question = Question(TWO, Evaluation(metric="auc", decision={"sensitivity": 0.86}))
    found = transfer(compare(pd.concat([predictions(rng, count=4000), site]), {}, question), ARM, "site")
    assert (found.target, found.threshold, found.ranking) == expected
    assert found.other_rate_at_target == pytest.approx(
        norm.cdf(changes.get("separation", 2) - norm.ppf(0.86)), abs=0.04
    )
    assert ("dr-lab adapt" in " ".join(describe_transfer(found))) == bool(changes)


def test_without_a_target_a_worse_ranking_is_not_blamed_on_the_threshold():
    rng, question = np.random.default_rng(0), Question(TWO, Evaluation(metric="auc"))
    sets = predictions(rng, count=4000), predictions(rng, "site", 4000, separation=1.1, shift=0.35)
    found = transfer(compare(pd.concat(sets), {}, question), ARM, "site")
    assert (found.threshold, found.ranking) == ("held", "failed")


def test_a_small_set_is_not_said_to_hold_and_an_old_miss_is_not_blamed_on_the_site():
    rng, question = np.random.default_rng(0), Question(TWO, Evaluation(metric="auc", decision={"sensitivity": 0.99}))
    sets = predictions(rng, count=4000), predictions(rng, "few", 24, separation=3), predictions(rng, "same", 4000)
    few, same = (transfer(compare(pd.concat(sets), {}, question), ARM, name) for name in ("few", "same"))
    assert "held" not in (few.target, few.threshold, few.ranking)
    assert (same.target, same.threshold) == ("failed", "held")


def test_a_gap_is_found_although_the_largest_subgroup_has_no_positives():
    question = Question(TWO, Evaluation(metric="auc"), subgroups={"held_out": {"site": ["a", "b", "big"]}})
    is_a = np.arange(600) // 40 % 2 == 0
    table = predictions(np.random.default_rng(0), separation=np.where(is_a, 2.5, 0.3))
    sites = np.where((table.label == "0") & (np.arange(600) % 10 < 7), "big", np.where(is_a, "a", "b"))
    comparison = compare(table.assign(subgroup_site=sites), {}, question)
    found, untested = gap_sentences(comparison, ARM, subgroup_scores(comparison, ARM))
    assert "the sensitivity is" in found and "cannot be tested" in untested


def test_a_class_that_tuning_loses_is_named():
    table = predictions(np.random.default_rng(0))
    question = Question(TWO, Evaluation(metric="auc"))
    assert not list(_lost_classes(compare(table, {}, question)))
    [warning] = _lost_classes(
        compare(table.assign(argmax=table.label, tuned=table.label.where(table.index < 80, "0")), {}, question)
    )
    assert "class 1" in warning and "150 of its 150 images untuned, and 20 tuned" in warning


def test_rare_classes_get_their_differences(tiny):
    results = dr_lab.run(tiny)
    table = (results.path / "tables/rare_classes.md").read_text()
    verdict = results.verdicts.query("decision == 'tuned' and metric == 'sensitivity[2]'").iloc[0]
    assert "class 0" not in table and f"{verdict.low:+.3f} to {verdict.high:+.3f}".replace("-", "−") in table


@given(st.integers(1, 400), st.sampled_from([0.8, 0.9, 0.95]), st.sampled_from([0.5, 0.9, 0.95]))
def test_the_misses_allowed_are_those_of_the_binomial_test(count, target, confidence):
    allowed = [k for k in range(count) if binom.cdf(k, count, 1 - target) <= 1 - confidence + 1e-12]
    aim = Decision(sensitivity=target, confidence=confidence)
    if allowed:
        assert misses_allowed(count, aim) == allowed[-1]
    else:
        with pytest.raises(DrLabError, match="too few positives"):
            misses_allowed(count, aim)


@pytest.mark.parametrize(
    "classes", [TWO, Classes(("a", "b", "c"), ("b", "c")), Classes(("0", "1", "2"), ("1", "2"), True)]
)
def test_a_promised_sensitivity_is_reached_as_often_as_promised(classes):
    """Each patient has three images that are nearly alike, so counting images would promise too much."""
    rng = np.random.default_rng(0)

    def sample(patients):
        labels, groups = (np.arange(patients) % len(classes)).repeat(3), np.arange(patients).repeat(3)
        noise = rng.normal(size=(patients, len(classes)))[groups] + 0.1 * rng.normal(size=(len(groups), len(classes)))
        return labels, softmax(1.5 * np.eye(len(classes))[labels] + noise, 1), groups

    labels, future, _ = sample(6000)

    def share_reached(**aim):
        metrics = Metrics(classes, Evaluation(metric="balanced_accuracy", decision={"sensitivity": 0.8, **aim}))
        rules = [tune(x, p, metrics, groups).rule for x, p, groups in (sample(90) for _ in range(60))]
        found = [
            classes.is_positive[decide(future, rule, classes)][classes.is_positive[labels]].mean() for rule in rules
        ]
        return np.mean(np.array(found) >= 0.8), np.mean(found)

    (promised, mean), (usual, _) = share_reached(confidence=0.9), share_reached()
    assert promised >= 0.85 and mean < 0.93 and usual < 0.7


def test_too_few_positives_to_promise_are_refused_before_training(tiny):
    with pytest.raises(DrLabError, match="needs 29 positive patients"):
        plan_of(tiny, "evaluation.decision={sensitivity: 0.9, confidence: 0.95}")


def test_a_sweep_cannot_vary_the_subgroups(tiny):
    with pytest.raises(DrLabError, match="subgroups are shared"):
        plan_of(tiny, "sweep.grid={data: [{subgroups: sex}, {subgroups: age}]}")


def test_a_set_of_healthy_images_alone_gets_no_diagnosis():
    rng, question = np.random.default_rng(0), Question(TWO, Evaluation(metric="auc", decision={"sensitivity": 0.9}))
    sets = predictions(rng), predictions(rng, "site").query("label == '0'")
    [sentence] = describe_transfer(transfer(compare(pd.concat(sets), {}, question), ARM, "site"))
    assert "lacks some class" in sentence

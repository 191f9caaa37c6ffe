import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from benchmarks.false_winners import CLASSES, SCENARIOS, shares_with_a_winner
from dr_lab.analysis import statistics
from dr_lab.analysis.predictions import Predictions
from dr_lab.analysis.scoring import score
from dr_lab.analysis.statistics import Estimate, holm, interval, judge, variance_components
from dr_lab.config.evaluation import Evaluation


def scored(labels, said, groups):
    return score([[Predictions(CLASSES, labels, groups, np.eye(2)[said], None, said, said)]], Evaluation(), False)


def test_holm_at_a_worked_value():
    adjusted, _ = holm(np.array([[0.01], [0.04], [0.03], [0.005], [np.nan]]))
    assert adjusted[:, 0] == pytest.approx([0.03, 0.06, 0.06, 0.02, np.nan], nan_ok=True)


@given(st.integers(0, 10_000), st.integers(1, 12))
def test_interval_p_value_and_verdict_agree(seed, count):
    rng, directions = np.random.default_rng(seed), np.tile([1, -1], 10)
    differences = []
    for _ in range(count):
        value, scale = rng.normal(0, 0.02, (20, 1)) * rng.integers(2, size=(20, 1)), rng.uniform(0, 0.01, (20, 1))
        samples, cells = value + scale * rng.normal(0, 0.15, (20, 41)), (value + scale * rng.normal(0, 1, (20, 15)))
        differences.append(Estimate(samples, cells.reshape(20, 3, 5), np.full(20, 1000), False))
    found = judge(differences, np.zeros(20, bool), directions, 0.01)
    above, below = found["low"] > 0, found["high"] < 0
    assert ((found["p"] < 0.05) == (above | below)).all()
    assert ((found["verdict"] == "better") == np.where(directions > 0, above, below)).all()
    assert ((found["verdict"] == "worse") == np.where(directions > 0, below, above)).all()
    assert (
        (found["verdict"] == "equivalent") == (~above & ~below & (found["low"] >= -0.01) & (found["high"] <= 0.01))
    ).all()


def test_two_like_eyes_count_as_one_patient():
    rng = np.random.default_rng(0)
    labels, said = rng.integers(2, size=(2, 40))
    once = scored(labels, said, np.arange(40))
    twice = scored(labels.repeat(2), said.repeat(2), np.arange(40).repeat(2))
    place = once.names.index("accuracy")
    for scores in (once, twice):
        assert variance_components(scores.estimates["tuned"])[0][place] == pytest.approx(
            (labels == said).var(ddof=1) / 40
        )


def test_ten_of_ten_is_not_certainty_nor_equivalence():
    labels = np.repeat([0, 1], [990, 10])
    scores = scored(labels, labels, np.arange(1000))
    estimate, place = scores.estimates["tuned"], scores.names.index("sensitivity")
    wilson = binomtest(10, 10).proportion_ci(method="wilson").low
    assert interval(estimate, scores.is_proportion)[0][place] == pytest.approx(wilson, abs=0.02)
    every = np.ones(len(scores.names))
    verdicts = judge([estimate - estimate], every > 0, every, 0.01)["verdict"][0]
    assert (verdicts[place], verdicts[scores.names.index("accuracy")]) == ("undecided", "equivalent")


def test_equal_learners_rarely_get_a_winner_and_a_better_one_does():
    """A short run of the simulation; docs/statistics.md has the long one."""
    procedure = f"overlap {statistics.OVERLAP_FACTOR:g}"
    shares, _ = shares_with_a_winner(SCENARIOS["5 folds, 3 seeds, overfitting"], 80, (0.5, statistics.OVERLAP_FACTOR))
    assert shares[procedure].mean() <= 0.05 < shares["overlap 0.5"].mean()
    shares, _ = shares_with_a_winner(SCENARIOS["power: 5 folds, 3 seeds"], 30)
    assert shares[procedure].mean() > max(0.3, shares["Nadeau-Bengio"].mean())

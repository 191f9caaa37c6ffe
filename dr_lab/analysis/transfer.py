"""Whether a model holds on another set, and if not, whether its threshold or its ranking failed."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from dr_lab.analysis.comparison import Arm, Comparison
from dr_lab.analysis.scoring import Scores, score
from dr_lab.analysis.statistics import intervals
from dr_lab.config.experiment import HELD_OUT

# Changes smaller than these are no failure, however sure they are.
LEAST_AUC_LOSS, LEAST_SHIFT = 0.02, 0.05
# It has held only if the interval also rules out changes as large as these.
LARGE_AUC_LOSS, LARGE_SHIFT = 0.05, 0.15
Finding = Literal["held", "unclear", "failed"]


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    def minus(self, other: "Interval") -> "Interval":
        """For two independent samples (Newcombe 1998)."""
        value = self.value - other.value
        below = np.hypot(self.value - self.low, other.high - other.value)
        return Interval(value, value - below, value + np.hypot(self.high - self.value, other.value - other.low))


@dataclass(frozen=True)
class Transfer:
    here: dict[str, Interval]  # the AUC, and if there are positive classes, the sensitivity and the specificity
    held_out: dict[str, Interval]
    ranking: Finding
    threshold: Finding | None  # None without positive classes
    aim: tuple[str, float] | None = None  # the rate that has a target, and that target
    target: Finding | None = None
    other_rate_at_target: float = np.nan  # under a threshold that was chosen on this very set


def transfer(comparison: Comparison, arm: Arm, name: str) -> Transfer:
    scores, question = comparison.scores[name][arm], comparison.question
    here, held_out = (
        _headline(_in_summary(comparison, arm, name), scores),
        _headline(_same_task(comparison, arm, name), scores),
    )
    loss = held_out["auc"].minus(here["auc"])
    is_large = loss.value > LEAST_AUC_LOSS
    ranking = _finding(is_large and loss.low > 0, not is_large and loss.high <= LARGE_AUC_LOSS)
    if not scores.metrics.classes.positive:
        return Transfer(here, held_out, ranking, None)

    # A worse ranking lowers both rates. A threshold that has slipped trades one for the other.
    shift = here["sensitivity"].minus(held_out["sensitivity"]).minus(here["specificity"].minus(held_out["specificity"]))
    is_large, is_bounded = abs(shift.value) > LEAST_SHIFT, max(-shift.low, shift.high) <= LARGE_SHIFT
    threshold = _finding(is_large and not shift.low <= 0 <= shift.high, not is_large and is_bounded)
    two = question.two_label_sets.get(name.partition(":")[0])
    for rate in () if two and set(two.stands_for) != set(question.classes.positive) else ("sensitivity", "specificity"):
        if wanted := getattr(question.evaluation.decision, rate):
            target = _finding(here[rate].high < wanted, here[rate].low >= wanted)
            if target == "failed" and held_out[rate].minus(here[rate]).low > 0:
                threshold = "failed"  # some other threshold always meets it
            return Transfer(
                here, held_out, ranking, threshold, (rate, wanted), target, _other_rate(scores, rate, wanted)
            )
    return Transfer(here, held_out, ranking, threshold)


def _finding(has_failed: bool, has_held: bool) -> Finding:
    return "failed" if has_failed else "held" if has_held else "unclear"


def _in_summary(comparison: Comparison, arm: Arm, name: str) -> dict[str, Interval]:
    return {
        x.Index: Interval(x.value, x.low, x.high)
        for x in comparison.rows_of(comparison.summary, arm, name).itertuples()
    }


def _headline(found: dict[str, Interval], scores: Scores) -> dict[str, Interval]:
    if not scores.metrics.classes.positive:
        return {"auc": found["auc"]}
    return {"auc": found["positive_auc"], "sensitivity": found["sensitivity"], "specificity": found["specificity"]}


def _same_task(comparison: Comparison, arm: Arm, name: str) -> dict[str, Interval]:
    """The held-out scores, under the set's own two labels if it has them."""
    scores, question = comparison.scores[HELD_OUT][arm], comparison.question
    if not (two := question.two_label_sets.get(name.partition(":")[0])):
        return _in_summary(comparison, arm, HELD_OUT)
    into = two.numbers_of(question.classes)
    cells = [[cell.merged(two.classes, into, into[cell.labels]) for cell in row] for row in scores.cells]
    merged = score(cells, question.evaluation, False, folds_vary=question.folds_vary)
    [low], [high] = intervals([merged.estimates["tuned"]], merged.is_rate)
    return dict(
        zip(merged.names, map(Interval, merged.estimates["tuned"].value, low.clip(0), high.clip(max=1)), strict=True)
    )


def _other_rate(scores: Scores, rate: str, wanted: float) -> float:
    each = []
    for cell in (cell for row in scores.cells for cell in row):
        is_positive, risk = scores.metrics.risk(cell.labels, cell.probabilities)
        fixed, other = (
            (risk[is_positive], risk[~is_positive])
            if rate == "sensitivity"
            else (-risk[~is_positive], -risk[is_positive])
        )
        if not (len(fixed) and len(other)):
            return np.nan
        each.append(np.mean(other < np.sort(fixed)[int((1 - wanted) * len(fixed) + 1e-9)]))
    return float(np.mean(each))

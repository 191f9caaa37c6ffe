"""Every metric, with its title, direction and formula. A new entry here is scored, summarised and given verdicts."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from dr_lab.analysis import formulas

# What `compute` takes:
#   rate         the counts tn, fp, fn and tp; it gives a numerator and a denominator
#   prevalence   sensitivity, specificity and `evaluation.at_prevalence`
#   agreement    confusion matrices, and whether the classes are grades
#   curve        a `Curve`, and the `evaluation` settings
#   loss         labels, probabilities and `kept`
#   calibration  whether each image is positive, its predicted risk, and `kept`
Kind = Literal["rate", "prevalence", "agreement", "curve", "loss", "calibration", "other"]


@dataclass(frozen=True)
class Metric:
    title: str  # in which {key} stands for that setting of `evaluation`
    kind: Kind
    compute: Callable[..., Any] = NotImplemented
    higher_is_better: bool | None = True  # None if neither direction is better
    lowest: float = -math.inf  # where its intervals are cut off
    highest: float = math.inf
    per_class: bool = False  # also given for each class against the rest, as `name[class]`
    of_positives: bool = False  # it is about the positive classes, and so needs some
    uses_settings: bool = False  # its definition depends on the `evaluation` block

    @property
    def sign(self) -> int:
        """Multiplying by it makes higher better. It is 0 for a metric with no direction."""
        return {True: 1, False: -1, None: 0}[self.higher_is_better]


_rate = partial(Metric, kind="rate", lowest=0, highest=1, per_class=True, of_positives=True)
_agreement = partial(Metric, kind="agreement", per_class=True)
_of_positives = partial(Metric, lowest=0, highest=1, of_positives=True)
_error = partial(Metric, higher_is_better=False, lowest=0)

METRICS: dict[str, Metric] = {
    "sensitivity": _rate("sensitivity", compute=lambda tn, fp, fn, tp: (tp, tp + fn)),
    "specificity": _rate("specificity", compute=lambda tn, fp, fn, tp: (tn, tn + fp)),
    "ppv": _rate("PPV", compute=lambda tn, fp, fn, tp: (tp, tp + fp)),
    "npv": _rate("NPV", compute=lambda tn, fp, fn, tp: (tn, tn + fn)),
    "f1": _rate("F1", compute=lambda tn, fp, fn, tp: (2 * tp, 2 * tp + fp + fn)),
    "ppv_at_prevalence": _of_positives(
        "PPV at prevalence {at_prevalence:g}", "prevalence", formulas.ppv_at, uses_settings=True
    ),
    "npv_at_prevalence": _of_positives(
        "NPV at prevalence {at_prevalence:g}", "prevalence", formulas.npv_at, uses_settings=True
    ),
    "kappa": _agreement("kappa", compute=formulas.kappa, lowest=-1, highest=1),
    "mcc": _agreement("MCC", compute=lambda counts, _: formulas.matthews_correlation(counts), lowest=-1, highest=1),
    "accuracy": _agreement("accuracy", compute=lambda counts, _: formulas.accuracy(counts), lowest=0, highest=1),
    "balanced_accuracy": _agreement(
        "balanced accuracy", compute=lambda counts, _: formulas.balanced_accuracy(counts), lowest=0, highest=1
    ),
    "auc": Metric("AUC", "curve", lambda curve, _: curve.auc(), lowest=0, highest=1, per_class=True),
    "average_precision": _of_positives("average precision", "curve", lambda curve, _: curve.average_precision()),
    "sensitivity_at_specificity": _of_positives(
        "sensitivity at specificity {at_specificity:g}",
        "curve",
        lambda curve, evaluation: curve.sensitivity_at(evaluation.at_specificity),
        uses_settings=True,
    ),
    "log_loss": _error("log loss", "loss", formulas.log_loss),
    "brier": _error("Brier score", "loss", formulas.brier_score),
    "calibration_error": _error("calibration error", "calibration", formulas.calibration_error),
    "calibration_slope": Metric("calibration slope", "calibration", formulas.calibration_slope, higher_is_better=None),
    # These are no function of labels and predictions alone.
    "score": Metric("custom score", "other", uses_settings=True),
    "runtime": Metric("seconds per image", "other", higher_is_better=False),
    "monitor_positive": Metric("share of monitor images called positive", "other"),
}
OF_DECISIONS: tuple[Kind, ...] = ("rate", "prevalence", "agreement")  # the kinds that depend on a threshold
OF_CALIBRATION: tuple[Kind, ...] = ("loss", "calibration")  # those that are also scored after recalibration
RECALIBRATED = "_recalibrated"


@functools.cache
def parse_name(name: str) -> tuple[str, str, str | None]:
    """The prefix, the key in METRICS, and the class, as in `macro_f1`, `positive_auc` or `ppv[3]`."""
    found = re.fullmatch(rf"(positive_|macro_|)(\w+?)(?:{RECALIBRATED})?(?:\[(.*)\])?", name, re.DOTALL)
    if not found or found[2] not in METRICS:
        raise KeyError(name)
    return found[1], found[2], found[3]


def metric_of(name: str) -> Metric:
    return METRICS[parse_name(name)[1]]

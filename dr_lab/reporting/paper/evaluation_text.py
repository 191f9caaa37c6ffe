"""The methods' sentences that a run and `dr-lab score` share: thresholds, recalibration and curves."""

from collections.abc import Iterator

from dr_lab.analysis.formulas import CALIBRATION_BINS
from dr_lab.analysis.metrics import Metrics
from dr_lab.reporting.paper.citations import cite
from dr_lab.reporting.paper.roc_band import RESAMPLES

WILSON = f"Rates had Wilson's interval{cite('wilson1927')} at the effective number of cases."
MAX_T = f"a step-down max-T correction{cite('westfall1993')}"


def decision_sentences(metrics: Metrics) -> Iterator[str]:
    aim = metrics.evaluation.decision
    if aim.sensitivity and aim.confidence:
        yield (
            "That confidence came from an order-statistic bound on one validation image for each positive patient"
            f"{cite('tong2018')}."
        )
    if metrics.evaluation.per_patient:
        yield "We also scored each patient, whose label and prediction were those of their worst image."


def curve_sentences(metrics: Metrics) -> Iterator[str]:
    yield (
        "Recalibration fitted one scale for the log probabilities and an offset for each class, by least log loss on "
        "the images that chose the thresholds."
    )
    yield (
        "We drew an ROC curve for each model and averaged the sensitivities at each specificity, with a pointwise 95% "
        f"band like the interval of a rate, but with {RESAMPLES} bootstrap samples in place of the jackknife."
    )
    yield f"Reliability diagrams had {CALIBRATION_BINS} bins of equal width."
    if metrics.classes.positive:
        yield (
            f"Decision curves{cite('vickers2006')} compared the net benefit of acting on the recalibrated risk of the "
            "positive classes with that of treating all and treating none."
        )

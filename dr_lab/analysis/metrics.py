"""Every metric, for a whole sample and, in the same pass, for the samples that leave a block out.

An undefined value is NaN, never 0.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, logit

from dr_lab.base.classes import Classes
from dr_lab.base.errors import DrLabError, suggestion
from dr_lab.config.evaluation import Evaluation

Values = dict[str, np.ndarray]

RATES = ("sensitivity", "specificity", "ppv", "npv", "f1")
AGREEMENTS = ("kappa", "mcc", "accuracy", "balanced_accuracy")
CALIBRATION = ("log_loss", "brier", "calibration_error", "calibration_slope")
CALIBRATION_BINS = 10
SMALLEST_PROBABILITY = 1e-12


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)


def direction(metric: str) -> int:
    """1 if more is better, -1 if less is, 0 if neither."""
    return 0 if "slope" in metric.split("[")[0] else -1 if metric.startswith(CALIBRATION) else 1


def confusions(labels: np.ndarray, decisions: np.ndarray, count: int, blocks: np.ndarray | None = None) -> np.ndarray:
    """True class by decision, for each block of rows."""
    import torch
    from torchmetrics.functional.classification import multiclass_confusion_matrix

    # One call serves all blocks: each block's true classes get rows of their own.
    stacked = labels if blocks is None else blocks * count + labels
    rows = count * (1 if blocks is None else int(blocks.max()) + 1)
    said, truth = (torch.from_numpy(values.astype(np.int64)) for values in (decisions, stacked))
    matrix = multiclass_confusion_matrix(said, truth, num_classes=rows, validate_args=False)
    return matrix[:, :count].numpy().reshape(-1, count, count).astype(float)


def two_by_two(confusion: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    sides = np.stack([~is_positive, is_positive]).astype(float)
    return sides @ confusion @ sides.T


def agreements(confusion: np.ndarray, quadratic: bool = False) -> Values:
    true, decided = confusion.sum(-1), confusion.sum(-2)
    total, right = true.sum(-1), np.diagonal(confusion, 0, -2, -1)
    places = np.arange(confusion.shape[-1])
    distance = (places[:, None] - places) ** 2.0 if quadratic else 1.0 - np.eye(len(places))
    by_chance = ratio(((true @ distance) * decided).sum(-1), total)
    spread = (total**2 - (true**2).sum(-1)) * (total**2 - (decided**2).sum(-1))
    return {
        "kappa": 1 - ratio((confusion * distance).sum((-2, -1)), by_chance),
        "mcc": ratio(right.sum(-1) * total - (true * decided).sum(-1), np.sqrt(spread.clip(0))),
        "accuracy": ratio(right.sum(-1), total),
        "balanced_accuracy": ratio(right, true).mean(-1),
    }


def rate_counts(table: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each rate's numerator and denominator, from a two-by-two table."""
    tn, fp, fn, tp = table[..., 0, 0], table[..., 0, 1], table[..., 1, 0], table[..., 1, 1]
    fractions = (tp, tp + fn), (tn, tn + fp), (tp, tp + fp), (tn, tn + fn), (2 * tp, 2 * tp + fp + fn)
    return dict(zip(RATES, fractions, strict=True))


@dataclass(frozen=True)
class Metrics:
    """Names: `sensitivity` and the other rates are about the positive set, `kappa`, `auc` and the like
    about all classes. `positive_auc`, `macro_f1` and `ppv[name]` give the other scopes."""

    classes: Classes
    evaluation: Evaluation

    def _scopes(self, positive: str) -> dict[str, np.ndarray]:
        """A pattern for names, with the classes that it counts as positive."""
        each = np.eye(len(self.classes), dtype=bool)
        scopes = {positive: self.classes.is_positive} if self.classes.positive else {}
        return scopes | {f"#[{name}]": each[i] for i, name in enumerate(self.classes.names)}

    def rate(self, name: str) -> str:
        """The name of a rate of the positive set; where there is none, of its mean over the classes."""
        return name if self.classes.positive or name not in RATES else f"macro_{name}"

    def risk(self, labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An event and its predicted chance: being positive, or with no positive set, the likeliest class."""
        if not self.classes.positive:
            return labels == probabilities.argmax(1), probabilities.max(1)
        return self.classes.is_positive[labels], probabilities[:, self.classes.is_positive].sum(1)

    def mean_curves(self, labels: np.ndarray, probabilities: np.ndarray, grid: np.ndarray) -> np.ndarray | None:
        """ROC and precision-recall of the positive set, or the mean of each class's. None if a side is absent."""
        sets = [self.classes.is_positive] if self.classes.positive else np.eye(len(self.classes), dtype=bool)
        if not all(0 < members[labels].sum() < len(labels) for members in sets):
            return None
        whole = np.ones((1, len(labels)))
        return np.mean([Curve(x[labels], probabilities[:, x].sum(1), whole).on_grid(grid) for x in sets], 0)

    def fractions(self, confusion: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {
            scope.replace("#", name, 1): fraction
            for scope, members in self._scopes("#").items()
            for name, fraction in rate_counts(two_by_two(confusion, members)).items()
        }

    def rates(self, confusion: np.ndarray) -> Values:
        values = {name: ratio(*fraction) for name, fraction in self.fractions(confusion).items()}
        for rate in RATES:
            values[f"macro_{rate}"] = np.mean([values[f"{rate}[{name}]"] for name in self.classes.names], 0)
        if prevalence := self.evaluation.at_prevalence:
            hit, clear = values["sensitivity"] * prevalence, values["specificity"] * (1 - prevalence)
            values["ppv_at_prevalence"] = ratio(hit, hit + 1 - prevalence - clear)
            values["npv_at_prevalence"] = ratio(clear, clear + prevalence - hit)
        return values

    def agreements(self, confusion: np.ndarray) -> Values:
        return agreements(confusion, self.classes.ordinal) | {
            scope.replace("#", name, 1): value
            for scope, members in self._scopes("positive_#").items()
            for name, value in agreements(two_by_two(confusion, members)).items()
        }

    def ranking(self, labels: np.ndarray, probabilities: np.ndarray, kept: np.ndarray) -> Values:
        """`kept` has a row for each sample, which is 1 for the images in it."""
        curves = {
            scope: Curve(members[labels], probabilities[:, members].sum(1), kept)
            for scope, members in self._scopes("positive_#").items()
        }
        values = {scope.replace("#", "auc", 1): curve.auc() for scope, curve in curves.items()}
        macro = np.mean(list(values.values())[-len(self.classes) :], 0)
        if not (positive := curves.get("positive_#")):
            return {"auc": macro} | values
        return {
            "auc": macro if len(self.classes) > 2 else values["positive_auc"],
            "average_precision": positive.average_precision(),
            "sensitivity_at_specificity": positive.sensitivity_at(self.evaluation.at_specificity),
        } | values

    def calibration(self, labels: np.ndarray, probabilities: np.ndarray, kept: np.ndarray) -> Values:
        """Log loss and Brier score are over all classes; error and slope are of the positive set's risk."""
        truth, risk = self.risk(labels, probabilities)
        errors = np.eye(len(self.classes))[labels] - probabilities
        bins = np.eye(CALIBRATION_BINS)[risk_bins(risk)]
        count = kept.sum(1)
        return {
            "log_loss": ratio(kept @ losses(labels, probabilities), count),
            "brier": ratio(kept @ (errors**2).sum(1), count) / (2 if len(self.classes) == 2 else 1),
            "calibration_error": ratio(np.abs(kept @ (bins * (truth - risk)[:, None])).sum(1), count),
            "calibration_slope": _calibration_slope(truth, risk, kept),
        }

    def with_score(self, values: Values) -> Values:
        """Adds the user's weighted sum, of those of its terms that `values` can know."""
        terms = [weight * values[name] for name, weight in self.evaluation.score.items() if name in values]
        return values | {"score": np.sum(terms, 0)} if terms else values

    def of_confusion(self, confusion: np.ndarray, name: str) -> np.ndarray:
        """One metric, by the shortest way: tuning asks for it often."""
        if name in AGREEMENTS:
            return agreements(confusion, self.classes.ordinal)[name]
        return self.with_score(self.rates(confusion) | self.agreements(confusion))[name]

    def of(
        self, labels: np.ndarray, probabilities: np.ndarray, decisions: np.ndarray, wanted: Collection[str]
    ) -> dict[str, float]:
        """The wanted metrics of one sample. This runs after every epoch, so it skips what nobody asked for."""
        confusion, whole = confusions(labels, decisions, len(self.classes)), np.ones((1, len(labels)))
        table = two_by_two(confusion, self.classes.is_positive)
        values = agreements(confusion, self.classes.ordinal)
        values |= {name: ratio(*counts) for name, counts in rate_counts(table).items() if self.classes.positive}
        values |= self.ranking(labels, probabilities, whole) | {
            "log_loss": losses(labels, probabilities).mean(keepdims=True)
        }
        if not values.keys() >= set(wanted) & set(self.names):
            values |= (
                self.rates(confusion) | self.agreements(confusion) | self.calibration(labels, probabilities, whole)
            )
            values = self.with_score(values)
        return {name: float(values[name][0]) for name in wanted if name in values}

    @cached_property
    def of_decisions(self) -> list[str]:
        """The names of the metrics that depend on the decision rule."""
        perfect = np.eye(len(self.classes))
        return list(self.with_score(self.rates(perfect) | self.agreements(perfect)))

    @cached_property
    def names(self) -> list[str]:
        sample = np.arange(len(self.classes)), np.eye(len(self.classes)), np.ones((1, len(self.classes)))
        others = [*self.ranking(*sample), *CALIBRATION, *(["score"] if self.evaluation.score else [])]
        return list(dict.fromkeys([*self.of_decisions, *others]))

    def check(self, name: str, key: str, also: tuple[str, ...] = ()) -> None:
        known = sorted(filter(direction, (*self.names, *also)), key=lambda known: "[" in known)
        if name not in known:
            mend = suggestion(self.rate(name), known) + " Or name the diseased classes in data.positive." * (
                not self.classes.positive
            )
            raise DrLabError(f"{key}: '{name}' is not a metric here. {mend}")


def losses(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return -np.log(probabilities[np.arange(len(labels)), labels].clip(SMALLEST_PROBABILITY))


def risk_bins(risk: np.ndarray) -> np.ndarray:
    return (risk * CALIBRATION_BINS).astype(int).clip(0, CALIBRATION_BINS - 1)


class Curve:
    """True and false positives above each distinct score. torchmetrics' curves cannot leave rows out."""

    def __init__(self, truth: np.ndarray, scores: np.ndarray, kept: np.ndarray) -> None:
        order = np.argsort(-scores)
        ends = np.append(0, np.flatnonzero(np.diff(scores[order], append=-np.inf)) + 1)
        order, truth = np.append(0, order), truth[order]
        kept = kept[:, order]
        kept[:, 0] = 0  # the curve starts at the origin
        self.hits = (kept * np.append(False, truth)).cumsum(1)[:, ends]
        self.alarms = kept.cumsum(1)[:, ends] - self.hits
        self.positives, self.negatives = self.hits[:, -1], self.alarms[:, -1]

    def auc(self) -> np.ndarray:
        return ratio(np.trapezoid(self.hits, self.alarms), self.positives * self.negatives)

    def precision(self) -> np.ndarray:
        return self.hits / (self.hits + self.alarms).clip(1e-9)

    def average_precision(self) -> np.ndarray:
        return ratio((np.diff(self.hits) * self.precision()[:, 1:]).sum(1), self.positives * (self.negatives > 0))

    def sensitivity_at(self, specificity: float) -> np.ndarray:
        allowed = self.alarms <= (1 - specificity) * self.negatives[:, None] + 1e-9
        return ratio((self.hits * allowed).max(1), self.positives * (self.negatives > 0))

    def on_grid(self, grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first sample's sensitivity at these false-alarm rates, and its precision at these sensitivities."""
        recall = ratio(self.hits[0], self.positives[0])
        roc = np.interp(grid, ratio(self.alarms[0], self.negatives[0]), recall)
        return roc, self.precision()[0][np.searchsorted(recall, grid).clip(1, len(recall) - 1)]


def _calibration_slope(truth: np.ndarray, risk: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The slope of a logistic regression of the truth on the risk's logit, by Newton's method.

    Samples that leave a block out take one step from the whole sample's answer.
    """
    x = logit(risk.clip(1e-7, 1 - 1e-7))
    undefined = np.full(len(kept), np.nan)
    if truth.all() or not truth.any() or x[truth].min() >= x[~truth].max() or x[truth].max() <= x[~truth].min():
        return undefined  # separable, so no finite slope fits
    design = np.stack([np.ones_like(x), x], 1)
    products = (design[:, :, None] * design[:, None, :]).reshape(-1, 4)

    def step(fit: np.ndarray, samples: np.ndarray) -> np.ndarray:
        p = expit(design @ fit)
        curvature = (samples @ (products * (p * (1 - p))[:, None])).reshape(-1, 2, 2) + 1e-9 * np.eye(2)
        return np.linalg.solve(curvature, (samples @ (design * (truth - p)[:, None]))[..., None])[..., 0]

    fit = np.zeros(2)
    for _ in range(50):
        fit += (change := step(fit, kept[:1])[0])
        if np.abs(change).max() < 1e-8:
            return (fit + step(fit, kept))[:, 1]
    return undefined

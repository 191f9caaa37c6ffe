"""Scores one learner: its cells' metrics, averaged over folds and seeds."""

from dataclasses import dataclass

import numpy as np

from dr_lab.analysis.metrics import Metrics, Values, confusions
from dr_lab.analysis.statistics import Estimate, blocks_of
from dr_lab.analysis.views import DECISIONS, Scored
from dr_lab.config.evaluation import Evaluation


@dataclass(frozen=True)
class Scores:
    metrics: Metrics
    names: list[str]
    estimates: dict[str, Estimate]  # by decision
    confusions: dict[str, np.ndarray]  # by decision: the counts of one seed, on average
    is_share: np.ndarray
    cells: list[list[Scored]]

    def value(self, metric: str, decision: str = "tuned") -> float:
        return float(self.estimates[decision].value[self.names.index(metric)])

    @property
    def prevalence(self) -> float:
        counts = self.confusions["argmax"].sum(1)
        classes = self.metrics.classes
        return float(counts[classes.is_positive].sum() / counts.sum()) if classes.positive else np.nan


def score(cells: list[list[Scored]], evaluation: Evaluation, on_other_patients: bool, runtime: float = 0) -> Scores:
    """`cells` is by seed, then fold. Probabilities of different models are never pooled."""
    metrics = Metrics(cells[0][0].classes, evaluation)
    count, shape = len(metrics.classes), (len(cells), len(cells[0]))
    flat = [cell for row in cells for cell in row]
    present = np.unique(np.concatenate([cell.groups for cell in cells[0]]))
    block_of = blocks_of(np.arange(len(present)))
    blocks = [block_of[np.searchsorted(present, cell.groups)] for cell in flat]
    left_out = np.arange(-1, block_of.max() + 1)[:, None]  # first no block, then each

    each = [
        _of_probabilities(metrics, cell, (own != left_out).astype(float))
        for cell, own in zip(flat, blocks, strict=True)
    ]
    free = {name: np.reshape([values[name] for values in each], (*shape, -1)) for name in each[0]}

    estimates, mean_confusions = {}, {}
    for decision in DECISIONS:
        removed = np.zeros((len(flat), len(left_out), count, count))
        for counts, cell, own in zip(removed, flat, blocks, strict=True):
            if len(own):
                counts[1 : own.max() + 2] = confusions(cell.labels, getattr(cell, decision), count, own)
        confusion = (removed.sum(1, keepdims=True) - removed).reshape(*shape, -1, count, count)
        pooled = confusion.mean(1) if on_other_patients else confusion.sum(1)
        mean_confusions[decision] = pooled[:, 0].mean(0)

        averaged = metrics.agreements(confusion) | free
        samples = {name: _mean_over_cells(values) for name, values in averaged.items()}
        samples |= {name: values.mean(0) for name, values in metrics.rates(pooled).items()}
        samples = metrics.with_score(samples)
        if "score" in samples:
            samples["score"] = samples["score"] + evaluation.score.get("runtime", 0) * runtime
        by_cell = metrics.with_score(
            {name: v[..., 0] for name, v in averaged.items()} | metrics.rates(confusion[:, :, 0])
        )
        fractions = metrics.fractions(mean_confusions[decision])
        names = list(samples)
        estimates[decision] = Estimate(
            np.stack([samples[name] for name in names]),
            np.stack([by_cell[name] for name in names]),
            np.array([_support(name, fractions, mean_confusions[decision]) for name in names]),
            on_other_patients,
        )
    shares = ("sensitivity", "specificity", "ppv", "npv", "f1", "accuracy", "auc", "precision")
    is_share = np.array([any(word in name.split("[")[0] for word in shares) for name in names])
    return Scores(metrics, names, estimates, mean_confusions, is_share, cells)


def _of_probabilities(metrics: Metrics, cell: Scored, kept: np.ndarray) -> Values:
    if not len(cell.labels):  # a site with no diseased patient has no second stage
        return {name: np.full(len(kept), np.nan) for name in metrics.names if name not in metrics.of_decisions}
    values = metrics.ranking(cell.labels, cell.probabilities, kept)
    values |= metrics.calibration(cell.labels, cell.probabilities, kept)
    if cell.recalibrated is not None:
        after = metrics.calibration(cell.labels, cell.recalibrated, kept)
        values |= {f"{name}_recalibrated": value for name, value in after.items()}
    return values


def _mean_over_cells(values: np.ndarray) -> np.ndarray:
    """A metric that one cell lacks is undefined: a mean of the others would flatter or mislead."""
    # A block may hold a fold's only case of a class; that fold then keeps its value.
    return np.where(np.isnan(values), values[..., :1], values).mean((0, 1))


def _support(name: str, fractions: dict[str, tuple[np.ndarray, np.ndarray]], confusion: np.ndarray) -> float:
    if name in fractions:
        return float(fractions[name][1])
    like = name.replace("positive_auc", "sensitivity").replace("auc[", "sensitivity[", 1)
    if like in fractions or name in ("average_precision", "sensitivity_at_specificity"):
        return float(fractions[like if like in fractions else "sensitivity"][1])
    return float(confusion.sum())

"""Scores one arm: its cells' metrics, averaged over folds and seeds."""

from dataclasses import dataclass, replace

import numpy as np

from dr_lab.analysis.formulas import confusion_matrices, ratio
from dr_lab.analysis.metrics import Metrics, Values
from dr_lab.analysis.predictions import DECISIONS, Predictions
from dr_lab.analysis.registry import OF_CALIBRATION, RECALIBRATED, metric_of
from dr_lab.analysis.uncertainty import BLOCKS, MOST_BLOCKED_IMAGES, MOST_BLOCKS, Estimate, blocks_of
from dr_lab.config.evaluation import Evaluation


@dataclass(frozen=True)
class Scores:
    metrics: Metrics
    names: list[str]
    estimates: dict[str, Estimate]  # by decision
    confusions: dict[str, np.ndarray]  # by decision: the counts of one seed, on average
    cells: list[list[Predictions]]

    def value(self, metric: str, decision: str = "tuned") -> float:
        return float(self.estimates[decision].value[self.names.index(metric)])

    @property
    def is_rate(self) -> np.ndarray:
        """Whether each metric is one count over another, such as sensitivity."""
        return np.array([metric_of(name).kind == "rate" and not name.startswith("macro_") for name in self.names])

    @property
    def prevalence(self) -> float:
        counts = self.confusions["tuned"].sum(1)
        classes = self.metrics.classes
        return float(counts[classes.is_positive].sum() / counts.sum()) if classes.positive else np.nan

    def without_scale(self) -> "Scores":
        """For a score that only ranks the images. It has no most probable class, and no calibration of its own."""

        def blanked(estimate: Estimate, names: list[str]) -> Estimate:
            factor = np.where(np.isin(self.names, names), np.nan, 1)[:, None, None]
            return replace(estimate, samples=estimate.samples * factor, cells=estimate.cells * factor)

        calibration = self.metrics.names_of(*OF_CALIBRATION)
        undefined = {"tuned": calibration, "argmax": calibration + self.metrics.of_decisions}
        estimates = {decision: blanked(estimate, undefined[decision]) for decision, estimate in self.estimates.items()}
        confusions = self.confusions | {"argmax": np.nan * self.confusions["argmax"]}
        return replace(self, estimates=estimates, confusions=confusions)


def score(
    cells: list[list[Predictions]],
    evaluation: Evaluation,
    is_external: bool,
    runtime: float = 0,
    folds_vary: bool = False,
    of_given_models: bool = False,
    among: np.ndarray | None = None,
) -> Scores:
    """`cells` is by seed, then fold. Probabilities of different models are never pooled.

    `among` holds the groups of a larger set, so that the scores of its subsets can be paired.
    """
    metrics = Metrics(cells[0][0].classes, evaluation)
    count, shape = len(metrics.classes), (len(cells), len(cells[0]))
    flat = [cell for row in cells for cell in row]
    present = np.unique(np.concatenate([cell.groups for cell in cells[0]]) if among is None else among)
    is_of_one_model = of_given_models and len(flat) == 1
    most = np.clip(
        MOST_BLOCKED_IMAGES // (len(flat[0].labels if among is None else among) + count**2), BLOCKS, MOST_BLOCKS
    )
    block_of = blocks_of(np.arange(len(present)), most if is_of_one_model else BLOCKS)
    blocks = [block_of[np.searchsorted(present, cell.groups)] for cell in flat]
    left_out = np.arange(-1, block_of.max() + 1)[:, None]  # first no block, then each

    each = [
        _of_probabilities(metrics, cell, (block != left_out).astype(float))
        for cell, block in zip(flat, blocks, strict=True)
    ]
    threshold_free = {name: np.reshape([values[name] for values in each], (*shape, -1)) for name in each[0]}

    patients = count_patients(cells[0])
    estimates, mean_confusions, rates = {}, {}, metrics.names_of("rate", "prevalence")
    for decision in DECISIONS:
        removed = np.zeros((len(flat), len(left_out), count, count))
        for counts, cell, block in zip(removed, flat, blocks, strict=True):
            if len(block):
                counts[1 : block.max() + 2] = confusion_matrices(cell.labels, getattr(cell, decision), count, block)
        confusion = (removed.sum(1, keepdims=True) - removed).reshape(*shape, -1, count, count)
        pooled = confusion.mean(1) if is_external else confusion.sum(1)
        mean_confusions[decision] = pooled[:, 0].mean(0)

        averaged = metrics.of_confusion(confusion, metrics.names_of("agreement")) | threshold_free
        samples = {name: _mean_over_folds(values) for name, values in averaged.items()}
        samples |= metrics.of_confusion(pooled, rates)
        samples = metrics.with_score(samples)
        if "score" in samples:
            samples["score"] = samples["score"] + evaluation.score.get("runtime", 0) * runtime
        by_cell = metrics.with_score(
            {name: v[..., 0] for name, v in averaged.items()} | metrics.of_confusion(confusion[:, :, 0], rates)
        )
        names = list(samples)
        estimates[decision] = Estimate(
            np.stack([samples[name] for name in names]),
            np.stack([by_cell[name] for name in names]),
            np.array([metrics.support(name, mean_confusions[decision]) for name in names]),
            metrics.one_case(names, mean_confusions[decision], patients),
            is_external,
            folds_vary and shape[0] > 1 and shape[1] > 1,
            np.isin(names, metrics.of_decisions),
            is_of_one_model=is_of_one_model,
        )
    return Scores(metrics, names, estimates, mean_confusions, cells)


def count_patients(folds: list[Predictions]) -> np.ndarray:
    """The number of groups that hold an image of each class."""
    pairs = np.unique(np.concatenate([fold.groups * len(fold.classes) + fold.labels for fold in folds]))
    return folds[0].classes.count(pairs % len(folds[0].classes))


def _of_probabilities(metrics: Metrics, cell: Predictions, kept: np.ndarray) -> Values:
    names = metrics.names_of("curve", *OF_CALIBRATION)
    if not len(cell.labels):  # a fold may lack a subgroup, or a cascade's second stage
        after = [name + RECALIBRATED for name in metrics.names_of(*OF_CALIBRATION) if cell.recalibrated is not None]
        return {name: np.full(len(kept), np.nan) for name in (*names, *after)}
    values = metrics.of_probabilities(cell.labels, cell.probabilities, kept, names)
    if cell.recalibrated is not None:
        scored = metrics.of_probabilities(cell.labels, cell.recalibrated, kept, metrics.names_of(*OF_CALIBRATION))
        values |= {name + RECALIBRATED: value for name, value in scored.items()}
    return values


def _mean_over_folds(values: np.ndarray) -> np.ndarray:
    """A metric that one cell lacks is undefined: a mean of the others would mislead."""
    # A block may hold a fold's only case of a class. Without that case, the other folds speak alone.
    defined = ~np.isnan(values)
    mean = ratio(np.where(defined, values, 0).sum(1), defined.sum(1))
    return mean if defined[..., 0].all() else np.full_like(mean, np.nan)

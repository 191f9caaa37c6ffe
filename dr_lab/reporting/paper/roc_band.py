"""An arm's mean ROC curve, with a confidence interval for its sensitivity at each specificity."""

import warnings

import numpy as np

from dr_lab.analysis.formulas import Curve, ratio
from dr_lab.analysis.predictions import Predictions
from dr_lab.analysis.scoring import Scores, count_patients
from dr_lab.analysis.statistics import intervals
from dr_lab.analysis.uncertainty import Estimate

RESAMPLES = 100


def roc_band(scores: Scores, grid: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The sensitivity at these false-positive rates, and the ends of its pointwise 95% interval.

    Each model has its own curve. None if one of them is undefined. A curve moves in steps, which makes the jackknife
    erratic, so the groups are bootstrapped instead. The rest is as for a rate in the tables.
    """
    classes, like = scores.metrics.classes, scores.estimates["tuned"]
    sides = [classes.is_positive] if classes.positive else list(np.eye(len(classes), dtype=bool))
    if not all(0 < side[x.labels].sum() < len(x.labels) for row in scores.cells for x in row for side in sides):
        return None
    present = np.unique(np.concatenate([cell.groups for cell in scores.cells[0]]))
    drawn = np.random.default_rng(0).multinomial(len(present), np.full(len(present), 1 / len(present)), RESAMPLES)
    weights = np.vstack([np.ones(len(present)), drawn])  # first the sample itself

    def curves(cell: Predictions) -> np.ndarray:
        kept = weights[:, np.searchsorted(present, cell.groups)]
        return _mean(np.array([_sensitivities(cell, side, kept, grid) for side in sides]), 0)

    each = np.array([list(map(curves, row)) for row in scores.cells]).transpose(3, 0, 1, 2)  # grid, seed, fold, sample
    value, resampled = np.split(_mean(each, 2), [1], -1)
    # Scaled so that the jackknife's formula, which `intervals` applies, gives the bootstrap's variance.
    as_left_out = value + (resampled - _mean(resampled, -1)[..., None]) / np.sqrt(RESAMPLES - 1)
    patients = count_patients(scores.cells[0])
    # A mean over classes is as certain as one rate of this many cases.
    cases = np.full(len(grid), len(sides) ** 2 / sum(1 / patients[side].sum() for side in sides))
    estimate = Estimate(
        np.concatenate([value, as_left_out], -1),
        each[..., 0],
        cases,
        1 / (cases + 1),
        like.is_external,
        like.folds_vary,
        is_of_one_model=like.is_of_one_model,
    )
    [low], [high] = intervals([estimate], np.ones(len(grid), bool))
    return estimate.value, low.clip(0), high.clip(max=1)


def _mean(values: np.ndarray, axis: int) -> np.ndarray:
    """A resample may lack a fold's few cases of a class. Then the others speak alone."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(values, axis)


def _sensitivities(cell: Predictions, side: np.ndarray, kept: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Of shape (sample, grid)."""
    curve = Curve(side[cell.labels], cell.probabilities[:, side].sum(1), kept)
    across = ratio(curve.false_positives, curve.negatives[:, None])
    up = ratio(curve.true_positives, curve.positives[:, None])
    is_defined = (curve.positives > 0) & (curve.negatives > 0)
    return np.where(is_defined[:, None], [np.interp(grid, x, y) for x, y in zip(across, up, strict=True)], np.nan)

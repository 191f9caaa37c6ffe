"""An arm's mean ROC curve, with the intervals that the tables give a sensitivity, at each specificity."""

import warnings

import numpy as np

from dr_lab.analysis.formulas import Curve, ratio
from dr_lab.analysis.predictions import Predictions
from dr_lab.analysis.scoring import Scores, count_patients
from dr_lab.analysis.statistics import intervals
from dr_lab.analysis.uncertainty import Estimate, blocks_of


def roc_band(scores: Scores, grid: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The sensitivity at these false-positive rates, and the ends of its pointwise 95% interval.

    Each model has its own curve, and the jackknife leaves out whole groups. None if a model's curve is undefined.
    """
    classes, like = scores.metrics.classes, scores.estimates["tuned"]
    sides = [classes.is_positive] if classes.positive else list(np.eye(len(classes), dtype=bool))
    present = np.unique(np.concatenate([cell.groups for cell in scores.cells[0]]))
    block_of = blocks_of(np.arange(len(present)))
    left_out = np.arange(-1, block_of.max() + 1)[:, None]  # first no block, then each

    def curves(cell: Predictions) -> np.ndarray:
        kept = (block_of[np.searchsorted(present, cell.groups)] != left_out).astype(float)
        return np.mean([_sensitivities(cell, side, kept, grid) for side in sides], 0)

    flat = [cell for row in scores.cells for cell in row]
    if not all(0 < side[cell.labels].sum() < len(cell.labels) for cell in flat for side in sides):
        return None
    each = np.array([list(map(curves, row)) for row in scores.cells]).transpose(3, 0, 1, 2)  # grid, seed, fold, sample
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a block may hold all the positives
        samples = np.nanmean(each, 2)
    # A mean over classes is as certain as one rate of this many cases.
    patients = count_patients(scores.cells[0][:1] if like.is_external else scores.cells[0])
    cases = len(sides) ** 2 / sum(1 / patients[side].sum() for side in sides)
    estimate = Estimate(
        samples,
        each[..., 0],
        np.full(len(grid), cases),
        np.full(len(grid), 1 / (cases + 1)),
        like.is_external,
        like.folds_vary,
        is_of_one_model=like.is_of_one_model,
    )
    low, high = intervals([estimate], np.ones(len(grid), bool))
    return estimate.value, low[0].clip(0), high[0].clip(max=1)


def _sensitivities(cell: Predictions, side: np.ndarray, kept: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Of shape (sample, grid)."""
    curve = Curve(side[cell.labels], cell.probabilities[:, side].sum(1), kept)
    across = ratio(curve.false_positives, curve.negatives[:, None])
    up = ratio(curve.true_positives, curve.positives[:, None])
    is_defined = (curve.positives > 0) & (curve.negatives > 0)
    return np.where(is_defined[:, None], [np.interp(grid, x, y) for x, y in zip(across, up, strict=True)], np.nan)

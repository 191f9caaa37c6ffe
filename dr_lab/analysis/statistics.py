"""Intervals and paired tests that respect patients, seeds and the overlap of folds.

docs/statistics.md gives the reasons, and the simulation that the constants rest on.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import chdtri, stdtr, stdtrit

ALPHA = 0.05
BLOCKS = 40
# Each patient also trains the other folds' models, which leaving patients out of the scores cannot see.
OVERLAP_FACTOR = 1.75
# One split cannot show how another training set would have served.
ONE_SPLIT_FACTOR = 1.25


@dataclass(frozen=True)
class Estimate:
    """Some metrics of one arm, or their differences between two. The first axis is the metric."""

    samples: np.ndarray  # the mean over seeds and folds: of all patients, then with each block of them left out
    cells: np.ndarray  # by seed and fold
    support: np.ndarray  # the number of images that each metric rests on
    is_external: bool  # every fold scored the same patients, as on an external set

    @property
    def value(self) -> np.ndarray:
        return self.samples[:, 0]

    def __sub__(self, other: Self) -> Self:
        support = np.fmin(self.support, other.support)
        return replace(self, samples=self.samples - other.samples, cells=self.cells - other.cells, support=support)


@dataclass(frozen=True)
class Uncertainty:
    variance: np.ndarray
    degrees_of_freedom: np.ndarray

    def half_width(self, alpha: float | np.ndarray = ALPHA) -> np.ndarray:
        return stdtrit(self.degrees_of_freedom, 1 - alpha / 2) * np.sqrt(self.variance)

    def p_value(self, difference: np.ndarray) -> np.ndarray:
        return 2 * stdtr(self.degrees_of_freedom, -np.abs(difference) / np.sqrt(self.variance).clip(1e-12))


def blocks_of(groups: np.ndarray) -> np.ndarray:
    """Assigns groups, numbered from 0, at random to the blocks that the jackknife leaves out."""
    return np.random.default_rng(0).permutation(groups.max() + 1)[groups] % BLOCKS


def variance_components(estimate: Estimate) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The variance due to patients; one cell's variance over seeds; and the variance between folds."""
    left_out = estimate.samples[:, 1:]
    _, seeds, folds = estimate.cells.shape
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # undefined metrics stay NaN
        patients = (
            (left_out.shape[1] - 1) * np.nanvar(left_out, 1) if left_out.shape[1] > 1 else np.nan * estimate.value
        )
        over_seeds = np.nanmean(np.nanvar(estimate.cells, 1, ddof=1), 1) if seeds > 1 else np.zeros_like(patients)
        over_folds = np.nanvar(np.nanmean(estimate.cells, 1), 1, ddof=1) if folds > 1 else np.zeros_like(patients)
    return patients, np.nan_to_num(over_seeds), np.nan_to_num(over_folds)


def uncertainty(estimate: Estimate) -> Uncertainty:
    patients, over_seeds, over_folds = variance_components(estimate)
    _, seeds, folds = estimate.cells.shape
    noise = over_seeds / (seeds * folds)
    if estimate.is_external and folds > 1:
        # The same patients score every fold, so folds differ by their training images: a jackknife over those.
        training = (over_folds - over_seeds / seeds).clip(0) * (folds - 1) ** 2 / folds
    else:
        # Folds may differ by clearly more than their patients and seeds explain, as when they are sites.
        explained = (patients + noise) * chdtri(max(folds - 1, 1), 0.1) / max(folds - 1, 1)
        factor = OVERLAP_FACTOR if folds > 1 else ONE_SPLIT_FACTOR
        patients, noise, training = factor * patients, factor * noise, factor * (over_folds / folds - explained).clip(0)
    components = np.stack([patients, noise, training])
    degrees_of_each = np.maximum([estimate.samples.shape[1] - 2, folds * (seeds - 1), folds - 1], 1)[:, None]
    # Welch and Satterthwaite's degrees of freedom for a sum of variances.
    degrees_of_freedom = (components.sum(0) ** 2 + 1e-300) / (
        (components**2 / degrees_of_each).sum(0) + 1e-300 / degrees_of_each[0]
    )
    return Uncertainty(components.sum(0), degrees_of_freedom)


def paired_uncertainty(difference: Estimate, counts_decisions: np.ndarray) -> Uncertainty:
    """Two arms that decide a few images alike are not thereby shown equal: one image's worth of doubt stays."""
    plain = uncertainty(difference)
    one_image = np.where(counts_decisions, 1 / difference.support.clip(1), 0)
    return replace(plain, variance=np.maximum(plain.variance, one_image**2))


def interval(estimate: Estimate, is_proportion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For a proportion, Wilson's interval at the effective number of images, so that 10 of 10 is not certainty."""
    error, value = uncertainty(estimate), estimate.value
    proportion = value.clip(0, 1)
    with np.errstate(all="ignore"):
        count = np.fmin(
            proportion * (1 - proportion) / np.where(error.variance > 1e-20, error.variance, np.nan), estimate.support
        )
        shrinkage = stdtrit(error.degrees_of_freedom, 1 - ALPHA / 2) ** 2 / count
        middle = (proportion + shrinkage / 2) / (1 + shrinkage)
        half = np.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4) / (1 + shrinkage)
    middle, half = np.where(is_proportion, middle, value), np.where(is_proportion, half, error.half_width())
    return np.minimum(middle - half, value), np.maximum(middle + half, value)


def holm(p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Adjusted p values along the first axis, and the level at which the procedure judged each.

    An interval at that level leaves out 0 exactly when the adjusted p value is under ALPHA.
    """
    order = np.argsort(p, 0)  # NaN goes last
    ranked = np.take_along_axis(p, order, 0)
    remaining = (np.isfinite(p).sum(0) - np.arange(len(p))[:, None]).clip(1)
    adjusted = np.maximum.accumulate(ranked * remaining, 0).clip(max=1)
    at_the_stop = np.where(adjusted >= ALPHA, remaining, 1).max(0)
    back = np.argsort(order, 0)
    level = ALPHA / np.maximum(remaining, at_the_stop)
    return np.take_along_axis(adjusted, back, 0), np.take_along_axis(level, back, 0)


def judge(
    differences: list[Estimate], counts_decisions: np.ndarray, directions: np.ndarray, margin: float
) -> dict[str, np.ndarray]:
    """Difference, interval, p value and verdict, by comparison and metric. Each metric is one family."""
    values = np.stack([difference.value for difference in differences])
    each = [paired_uncertainty(difference, counts_decisions) for difference in differences]
    error = Uncertainty(np.stack([s.variance for s in each]), np.stack([s.degrees_of_freedom for s in each]))
    p, level = holm(error.p_value(values))
    low, high = values - error.half_width(level), values + error.half_width(level)
    verdict = np.select(
        [(p < ALPHA) & (values * directions > 0), p < ALPHA, (low >= -margin) & (high <= margin)],
        ["better", "worse", "equivalent"],
        "undecided",
    )
    return {"difference": values, "low": low, "high": high, "p": p, "verdict": verdict}

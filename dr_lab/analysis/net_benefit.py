"""Decision curves (Vickers and Elkin 2006): true positives per image, less the false positives at their price."""

import numpy as np

from dr_lab.analysis.scoring import Scores

THRESHOLDS = np.arange(1, 100) / 100


def _odds(thresholds: np.ndarray) -> np.ndarray:
    """Whoever acts at this risk holds a false positive to cost this share of what a true positive gains."""
    return thresholds / (1 - thresholds)


def net_benefit(truth: np.ndarray, risk: np.ndarray, thresholds: np.ndarray = THRESHOLDS) -> np.ndarray:
    """Of treating each image whose risk is at or above the threshold."""
    true, false = (side.sum() - np.searchsorted(np.sort(risk[side]), thresholds) for side in (truth, ~truth))
    return (true - false * _odds(thresholds)) / len(truth)


def treat_all(prevalence: float, thresholds: np.ndarray = THRESHOLDS) -> np.ndarray:
    return prevalence - (1 - prevalence) * _odds(thresholds)


def decision_curve(scores: Scores) -> np.ndarray | None:
    """An arm's net benefit at THRESHOLDS. None if there is no positive class, or no recalibrated risk.

    A strategy may shift its probabilities on purpose, so only the recalibrated ones are risks. Each model decides by
    its own, and the counts are added up, as they are for sensitivity.
    """
    each, images = [], []
    for cell in (cell for row in scores.cells for cell in row if len(cell.labels)):
        if cell.recalibrated is None or not cell.classes.positive:
            return None
        each.append(net_benefit(*scores.metrics.risk(cell.labels, cell.recalibrated)))
        images.append(len(cell.labels))
    return np.average(each, 0, images) if each else None

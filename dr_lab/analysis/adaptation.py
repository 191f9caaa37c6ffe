"""Adapts a model to another clinic on a few labelled images, from its probabilities and features there.

A few labels are noisy, so everything is drawn towards what the model had. docs/other_clinics.md has the evidence.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from threadpoolctl import threadpool_limits

from dr_lab.analysis.decisions import Tuning, decide, tune, validation_score
from dr_lab.analysis.metrics import Metrics
from dr_lab.standalone.decisions import log_of, recalibrated

HALFWAY = 25  # with so many labels, the thresholds and the calibration move halfway to what those alone would give
PENALTIES = (2.0, 0.5, 0.12)  # of the head, on features whose mean length is 1
INNER_FOLDS = 4
CLEAR_GAIN = 1.0  # standard errors by which a head must lower the log loss


@dataclass(frozen=True)
class LocalImages:
    labels: np.ndarray
    groups: np.ndarray
    probabilities: np.ndarray  # of the model as it was trained
    features: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, **{name: values[rows] for name, values in vars(self).items()})


@dataclass(frozen=True)
class LocalHead:
    """A linear head, whose outputs are added to the model's scaled log probabilities."""

    scale: float
    weights: np.ndarray  # of shape (classes, features)
    biases: np.ndarray

    def __call__(self, images: LocalImages) -> np.ndarray:
        return softmax(self.scale * log_of(images.probabilities) + images.features @ self.weights.T + self.biases, 1)


@dataclass(frozen=True)
class Adaptation:
    tuning: Tuning
    correction: LocalHead | None = None

    def probabilities(self, images: LocalImages) -> np.ndarray:
        return self.correction(images) if self.correction else images.probabilities

    def predict(self, images: LocalImages, metrics: Metrics) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The probabilities, the calibrated ones, and the decisions."""
        found = self.probabilities(images)
        return found, recalibrated(found, self.tuning.calibration), decide(found, self.tuning.rule, metrics.classes)


@threadpool_limits.wrap(limits=1, user_api="blas")  # on such small matrices, threads can cost 30 times the time
def adapt(images: LocalImages, before: Tuning, metrics: Metrics) -> Adaptation:
    labels, share = images.labels, len(images.labels) / (len(images.labels) + HALFWAY)
    plain = _moved(before, share, images, metrics)
    penalty, unseen = _best_penalty(images, before, metrics)
    if penalty:
        # A head gives calibrated probabilities, on a scale that the old thresholds know nothing of.
        rule = _moved(before, 1, replace(images, probabilities=unseen), metrics).rule
        tuning = Tuning(np.eye(len(before.calibration))[0], rule)
        to_beat = validation_score(labels, images.probabilities, metrics, plain)
        if validation_score(labels, unseen, metrics, tuning) > to_beat:
            return Adaptation(tuning, _fit(images, before, metrics, penalty))
    return Adaptation(plain)


def _moved(before: Tuning, share: float, images: LocalImages, metrics: Metrics) -> Tuning:
    """By this share of the way to the tuning that these images alone would give."""
    local, aim = partial(tune, images.labels, images.probabilities, metrics, images.groups), metrics.evaluation.decision
    calibration, rule = (old + share * (new - old) for old, new in zip(before, local(), strict=True))
    if aim.sensitivity or aim.specificity:  # it is about this clinic, so the other clinic's threshold has no say in it
        has_every_class = len(set(images.labels)) == len(metrics.classes)
        rule = local(rule if has_every_class else before.rule).rule
    return Tuning(calibration, rule)


def _best_penalty(images: LocalImages, before: Tuning, metrics: Metrics) -> tuple[float | None, np.ndarray]:
    """None if no head clearly helps. With each image's probabilities, from a head that was fitted without it."""
    patients = np.unique(images.groups, return_inverse=True)[1]
    if patients.max() + 1 < 2 * INNER_FOLDS:
        return None, images.probabilities
    folds = np.random.default_rng(0).permutation(patients.max() + 1)[patients] % INNER_FOLDS
    losses, found = {}, {}
    for penalty in (None, *PENALTIES):
        found[penalty] = np.empty(images.probabilities.shape)
        for fold in range(INNER_FOLDS):
            found[penalty][folds == fold] = _fit(images[folds != fold], before, metrics, penalty)(images[folds == fold])
        losses[penalty] = np.bincount(patients, -log_of(found[penalty])[np.arange(len(folds)), images.labels])
    best = min(PENALTIES, key=lambda penalty: losses[penalty].sum())
    gains = losses[None] - losses[best]
    helps = gains.mean() > CLEAR_GAIN * gains.std() / np.sqrt(len(gains) - 1)
    return best if helps else None, found[best]


def _fit(images: LocalImages, before: Tuning, metrics: Metrics, penalty: float | None) -> LocalHead:
    """A head together with a calibration, so that the head need not learn what that can. Without a penalty, it is 0."""
    classes, count = metrics.classes, len(metrics.classes)
    # For grades, one score that moves them all up or down needs far fewer labels than one for each.
    directions = np.linspace(-1, 1, count)[classes.severity][None] if classes.ordered else np.eye(count)
    centre = images.features.mean(0)
    length = np.linalg.norm(images.features - centre) / np.sqrt(len(images.labels)) + 1e-12
    features = ((images.features - centre) / length)[:, : None if penalty else 0]
    logs, truth = log_of(images.probabilities), np.eye(count)[images.labels]
    start = np.append(before.calibration, np.zeros(len(directions) * features.shape[1]))
    stiffness = np.concatenate([[4], np.full(count, 0.25), np.full(len(start) - count - 1, penalty or 0)])

    def weights_in(fit: np.ndarray) -> np.ndarray:
        return directions.T @ fit[count + 1 :].reshape(len(directions), -1)

    def loss_and_slope(fit: np.ndarray) -> tuple[float, np.ndarray]:
        fitted = log_softmax(fit[0] * logs + fit[1 : count + 1] + features @ weights_in(fit).T, 1)
        excess, pull = np.exp(fitted) - truth, stiffness * (fit - start)
        slope = np.concatenate([[(excess * logs).sum()], excess.sum(0), (directions @ excess.T @ features).ravel()])
        return 0.5 * pull @ (fit - start) - (fitted * truth).sum(), slope + pull

    bounds = [(0.05, None)] + [(None, None)] * (len(start) - 1)
    fit = minimize(loss_and_slope, start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-7).x
    weights = weights_in(fit) / length if penalty else np.zeros((count, len(centre)))
    return LocalHead(float(fit[0]), weights, fit[1 : count + 1] - weights @ centre)

"""The suite that every strategy passes. Call `check_strategy` on your own, from your own tests.

It trains heads on small synthetic pictures, whose colour tells their class with some overlap.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dr_lab.base.classes import Classes
from dr_lab.base.errors import DrLabError
from dr_lab.base.keys import KEY_LENGTH, digest
from dr_lab.config.loading import load_experiment
from dr_lab.config.section import Named
from dr_lab.data.cache import Images
from dr_lab.models.hardware import CPU
from dr_lab.models.heads import Head
from dr_lab.models.spec import describe, networks_in
from dr_lab.planning.jobs import Job
from dr_lab.planning.setting import Setting
from dr_lab.run_folder.folder import RunFolder
from dr_lab.strategies import Rows, Strategy
from dr_lab.strategies.strategy import parts_of
from dr_lab.training.fitting import Fitter

SIDE = 16
TASKS = {
    "two classes": (Classes(("well", "ill"), ("ill",)), (180, 20)),
    "three grades": (Classes(("0", "1", "2"), ("1", "2"), ordinal=True), (170, 24, 16)),
}
LEAST_GAIN = 0.03
MOST_LOSS = 0.2


def check_strategy(*entries: Named) -> None:
    """Takes one strategy's parts, as an experiment file names them, and raises AssertionError if they
    see other rows than the training rows, are not repeatable, give no proper probabilities, or move
    the rare classes' recall otherwise than their `raises_recall` says."""
    strategy, refusals = Strategy(parts_of(list(entries))), []
    for task, (classes, counts) in TASKS.items():
        # The same counts for training and validation, then more to score.
        labels = np.concatenate([np.repeat(np.arange(len(counts)), np.multiply(counts, times)) for times in (1, 1, 3)])
        train, validation, held_out = np.split(np.arange(len(labels)), (sum(counts), 2 * sum(counts)))
        job = Job(strategy, train, Rows(labels[train], train, classes), validation, labels[validation], 0, len(train))
        if reason := job.refusal():
            refusals.append(reason)
            continue
        for leaf in job.leaves():
            drawn = leaf.first_draw.rows
            assert 0 <= drawn.min() <= drawn.max() < len(leaf.train), f"{task}: it draws beyond the training rows"

        pixels = _pictures(labels)
        probabilities, _ = _fit(job, pixels, held_out)
        assert probabilities.shape == (len(held_out), len(classes)), f"{task}: it needs a column for each class"
        assert probabilities.min() >= 0 and np.allclose(probabilities.sum(1), 1), f"{task}: these are no probabilities"

        # With one epoch there is no checkpoint to choose, so validation rows may not matter either.
        weights = _fit(job, pixels, held_out, epochs=1)[1]
        assert np.array_equal(weights, _fit(job, pixels, held_out, epochs=1)[1]), f"{task}: it is not repeatable"
        others_spoilt = np.concatenate([pixels[train], 255 - pixels[len(train) :]])
        spoilt = replace(job, validation_labels=job.validation_labels[::-1].copy())
        assert np.array_equal(weights, _fit(spoilt, others_spoilt, held_out, epochs=1)[1]), (
            f"{task}: it sees other rows"
        )

        plain, _ = _fit(job.with_strategy(Strategy()), pixels, held_out)
        gain = _rare_recall(probabilities, labels[held_out]) - _rare_recall(plain, labels[held_out])
        least = LEAST_GAIN if any(part.raises_recall for part in strategy.parts) else -MOST_LOSS
        assert gain >= least, (
            f"{task}: the rare classes' recall moved by {gain:+.2f}, and should by {least:+.2f} or more"
        )
    if len(refusals) == len(TASKS):
        raise DrLabError(f"The strategy works on none of the suite's tasks: {refusals[0]}")


def _pictures(labels: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(0)
    colours = 100 + labels[:, None] * (22, 0, -10) + rng.normal(0, 16, (len(labels), 3))
    return (colours[:, None, None] + rng.normal(0, 4, (len(labels), SIDE, SIDE, 3))).clip(0, 255).astype(np.uint8)


def _rare_recall(probabilities: np.ndarray, labels: np.ndarray) -> float:
    return float(
        np.mean([(probabilities[labels == rare].argmax(1) == rare).mean() for rare in range(1, labels.max() + 1)])
    )


def _fit(job: Job, pixels: np.ndarray, scored: np.ndarray, epochs: int = 12) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities of the scored rows, and all the weights that were fitted."""
    with tempfile.TemporaryDirectory() as scratch:
        contents = [digest(picture.data) for picture in pixels]
        settings: dict[str, Any] = {
            "data": {"root": scratch},
            "backbones": [{"small_cnn": {"weights": "random"}}],
            "training": {"epochs": epochs, "lr": 0.01},
            "head": {"weight_decay": 0.05},
        }
        experiment, folder = load_experiment(settings), RunFolder(Path(scratch))
        images = Images(pixels.__getitem__, np.array(contents, f"S{KEY_LENGTH}"))
        [backbone] = experiment.backbones
        fitter = Fitter(Setting(experiment, describe(backbone, (SIDE, SIDE)), backbone, images), folder, CPU)
        model, _ = fitter.fit(job, lambda *_: None)
        heads = [Head.load(folder.weights(network.head)).weights() for network in networks_in(model)]
        return fitter.probabilities(model, scored), np.concatenate([v.ravel() for head in heads for v in head.values()])

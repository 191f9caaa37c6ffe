"""How much adapting gains, always on images that it did not see."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from dr_lab.analysis.adaptation import Adaptation, LocalImages, adapt
from dr_lab.analysis.comparison import CELL, Arm, Question
from dr_lab.analysis.decisions import Tuning
from dr_lab.analysis.metrics import Metrics
from dr_lab.base.errors import DrLabError
from dr_lab.config.experiment import HELD_OUT
from dr_lab.data.splits import stratified_group_split
from dr_lab.run_folder.records import ADAPTED, UNADAPTED, LabelsBuy

PARTS, REPEATS = 5, 3
SIZES, DRAWS = (25, 50, 100), 30
FEWEST_LEFT = 50  # to score a draw on


def cross_fitted(images: LocalImages, before: Tuning, metrics: Metrics) -> pd.DataFrame:
    """A row for each image, repeat and model, under the image's number. Each part is adapted on the others."""
    classes, tables = metrics.classes, []
    for seed in range(REPEATS):
        parts = stratified_group_split(images.labels, images.groups, [1] * PARTS, np.random.default_rng(seed))
        for part in np.unique(parts):
            rows, models = np.flatnonzero(parts == part), {UNADAPTED: Adaptation(before)}
            try:
                models[ADAPTED] = adapt(images[parts != part], before, metrics)
            except DrLabError as error:
                raise DrLabError(
                    f"{error} To score itself, adapt sets thresholds on four fifths of the local patients, so it needs "
                    "a quarter more of them than that."
                ) from None
            for name, model in models.items():
                found, calibrated, decisions = model.predict(images[rows], metrics)
                columns = {f"p_{x}": found[:, number] for number, x in enumerate(classes.names)}
                columns |= {
                    "argmax": np.take(classes.names, found.argmax(1)),
                    "tuned": np.take(classes.names, decisions),
                }
                columns |= {f"calibrated_{x}": calibrated[:, number] for number, x in enumerate(classes.names)}
                tables.append(pd.DataFrame({"strategy": name, "seed": seed, **columns}, rows))
    return (
        pd.concat(tables)
        .sort_index(kind="stable")
        .sort_values(["strategy", "seed"], ascending=[False, True], kind="stable")
    )


def as_run_table(predictions: pd.DataFrame, rows: pd.DataFrame, arm: Arm) -> pd.DataFrame:
    """With the columns of a run's predictions.csv. The parts are pooled as one fold, since each has few images."""
    table = predictions.join(rows).assign(variant=arm.variant, backbone=arm.backbone, fold=0, set=HELD_OUT)
    return table[list(dict.fromkeys([*CELL, "set", *rows, *predictions]))]


def question_of(metrics: Metrics, variant: str) -> Question:
    return Question(metrics.classes, metrics.evaluation, variant, baseline=UNADAPTED, of_given_models=True)


def draws(images: LocalImages, size: int, count: int = DRAWS) -> Iterator[tuple[LocalImages, LocalImages]]:
    """Patients are drawn at random until there are `size` labels, as a clinic would. With all other patients."""
    patients = np.unique(images.groups, return_inverse=True)[1]
    for seed in range(count):
        turns = np.random.default_rng([size, seed]).permutation(patients.max() + 1)[patients]
        drawn = np.argsort(turns, kind="stable")[:size]
        yield images[drawn], images[turns > turns[drawn].max()]


def what_labels_buy(images: LocalImages, before: Tuning, metrics: Metrics) -> list[LabelsBuy]:
    names = [str(metrics.evaluation.metric), *map(metrics.rate, ("sensitivity", "specificity"))]

    def scores(model: Adaptation, rest: LocalImages) -> list[float]:
        found, _, decisions = model.predict(rest, metrics)
        values = metrics.of(rest.labels, found, decisions, names)
        return [values[name] for name in names]

    results = []
    for size in (size for size in SIZES if len(images.labels) - size >= FEWEST_LEFT):
        pairs, refused = [], 0
        for drawn, rest in draws(images, size):
            try:
                pairs.append((scores(Adaptation(before), rest), scores(adapt(drawn, before, metrics), rest)))
            except DrLabError:  # too few positives for the target
                refused += 1
        unadapted, adapted = [list(each) for each in zip(*pairs, strict=True)] or [[], []]
        results.append(LabelsBuy(labels=size, metrics=names, unadapted=unadapted, adapted=adapted, refused=refused))
    return results

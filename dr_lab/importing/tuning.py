"""Tunes each model's thresholds and calibration, never on the images that they are then applied to."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import probabilities_of
from dr_lab.analysis.decisions import decide, tune
from dr_lab.analysis.metrics import Metrics
from dr_lab.base.errors import DrLabError
from dr_lab.config.experiment import HELD_OUT, VALIDATION
from dr_lab.data.splits import stratified_group_split
from dr_lab.standalone.decisions import recalibrated

PARTS = 5


def with_decisions(rows: pd.DataFrame, metrics: Metrics) -> pd.DataFrame:
    """The scored rows, with the columns argmax, tuned and `calibrated_<class>`."""
    classes, rows = metrics.classes, rows.reset_index(drop=True)
    probabilities, labels = probabilities_of(rows, classes), rows.target.to_numpy()
    groups = pd.factorize(rows.group)[0]
    tuned, calibrated = np.zeros(len(rows), int), np.zeros_like(probabilities)
    rows["part"] = _parts(rows, metrics.evaluation.split_seed)
    for _, own in rows.groupby("model", sort=False):
        pairs = _on_validation(own, classes.names) if (own["set"] == VALIDATION).any() else _cross_fitted(own)
        for tuning_rows, scored in pairs:
            tuning = tune(labels[tuning_rows], probabilities[tuning_rows], metrics, groups[tuning_rows])
            tuned[scored] = decide(probabilities[scored], tuning.rule, classes)
            calibrated[scored] = recalibrated(probabilities[scored], tuning.calibration)
    numbers = {"label": labels, "argmax": probabilities.argmax(1), "tuned": tuned}
    rows = rows.assign(**{name: pd.Categorical.from_codes(x, classes.names) for name, x in numbers.items()})
    rows = rows.join(pd.DataFrame(calibrated, columns=[f"calibrated_{name}" for name in classes.names]))
    return rows[rows["set"] != VALIDATION]


def _parts(rows: pd.DataFrame, seed: int) -> pd.Series:
    """The same for every model, and whatever the order of its rows."""
    images = rows[rows["set"] == HELD_OUT].drop_duplicates("key").sort_values("key")
    rng = np.random.default_rng(seed)
    parts = stratified_group_split(images.target.to_numpy(), images.group.to_numpy(), [1] * PARTS, rng)
    return rows.key.map(pd.Series(parts, images.key))


def _on_validation(own: pd.DataFrame, classes: tuple[str, ...]) -> Iterator[tuple[pd.Index, pd.Index]]:
    is_validation = own["set"] == VALIDATION
    validation = dict(list(own[is_validation].groupby(["seed", "fold"])))
    for (seed, fold), scored in own[~is_validation].groupby(["seed", "fold"]):
        found = validation.get((seed, fold), own[:0])
        if lacking := [name for number, name in enumerate(classes) if not (found.target == number).any()]:
            cell = "".join(f", {name} {value}" for name, value in (("seed", seed), ("fold", fold)) if value)
            raise DrLabError(
                f"{own.model.iloc[0]}{cell} has no validation row of the class {lacking[0]} with the same seed and "
                "fold as its scored rows. Add some, or remove all validation rows, so that tuning is cross-fitted."
            )
        yield found.index, scored.index


def _cross_fitted(own: pd.DataFrame) -> Iterator[tuple[pd.Index, pd.Index]]:
    """Each part of the held-out images is tuned on the other parts, and any other set on all of them."""
    held_out, others = own[own["set"] == HELD_OUT], own[own["set"] != HELD_OUT]
    cell = ["seed", "fold"] if held_out.duplicated(["seed", "key"]).any() else ["seed"]
    for _, rows in held_out.groupby(cell):
        yield from ((rows.index[rows.part != part], rows.index[rows.part == part]) for part in rows.part.unique())
    for values, scored in others.groupby(cell):
        alike = held_out[(held_out[cell] == list(values)).all(axis=1)]
        yield (held_out if alike.empty else alike).index, scored.index

"""The tables of predictions."""

from collections import defaultdict

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import CELL, Learner
from dr_lab.analysis.decisions import decide
from dr_lab.collecting.outcomes import Outcome
from dr_lab.config.experiment import HELD_OUT, TRAINING, VALIDATION
from dr_lab.run_folder.records import chosen_folds

ALL_FOLDS = -1
# An outcome, the name and fold that its rows are to carry, the set they come from, its probabilities and rule.
Block = tuple[Outcome, str, int, str, np.ndarray, np.ndarray]


def over_folds(outcomes: list[Outcome]) -> list[Block]:
    """The fold ensemble, or the median fold's model, on the sets that no fold has trained on."""
    folds: dict[tuple[Learner, int], list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        folds[outcome.learner, outcome.place.seed].append(outcome)
    blocks = []
    for members in folds.values():
        if how := members[0].study.experiment.inference.folds:
            chosen = [members[place] for place in chosen_folds([member.saved for member in members], how)]
            rule = np.mean([member.rule for member in chosen], 0)
            for name in members[0].probabilities.keys() - {TRAINING, VALIDATION, HELD_OUT}:
                mean = np.mean([member.probabilities[name] for member in chosen], 0)
                blocks.append((members[0], f"{name}:{how}", ALL_FOLDS, name, mean, rule))
    return sorted(blocks, key=lambda block: block[1])


def predictions_table(blocks: list[Block]) -> pd.DataFrame:
    """Built from codes, since millions of rows repeat a few thousand names."""
    datasets = {id(block[0].study.dataset): block[0].study.dataset for block in blocks}
    starts = dict(zip(datasets, np.cumsum([0, *(len(dataset.rows) for dataset in datasets.values())]), strict=False))
    images = pd.concat([dataset.rows[["image", "group", "label", "patient"]] for dataset in datasets.values()]).astype(
        "category"
    )
    rows = np.concatenate([starts[id(x.study.dataset)] + x.rows[source] for x, _, _, source, _, _ in blocks])
    places = pd.DataFrame([x.place.model_dump() | {"fold": fold, "set": name} for x, name, fold, *_ in blocks])
    places = places.astype(dict.fromkeys(("variant", "backbone", "strategy", "set"), "category"))[[*CELL, "set"]]

    classes = blocks[0][0].study.dataset.classes
    probabilities = np.concatenate([block[4] for block in blocks])
    tuned = np.concatenate([decide(block[4], block[5], classes) for block in blocks])
    columns = {f"p_{name}": probabilities[:, number] for number, name in enumerate(classes.names)}
    for name, numbers in (("argmax", probabilities.argmax(1)), ("tuned", tuned)):
        columns[name] = pd.Categorical.from_codes(numbers, classes.names)
    patients = images.pop("patient")
    if blocks[0][0].study.experiment.evaluation.per_patient:
        columns["patient"] = patients.array.take(rows)
    repeated = places.take(np.repeat(np.arange(len(blocks)), [len(block[4]) for block in blocks]))
    return pd.concat(
        [part.reset_index(drop=True) for part in (repeated, images.take(rows), pd.DataFrame(columns))], axis=1
    )

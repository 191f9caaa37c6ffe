"""The tables of predictions."""

from collections import defaultdict

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import CELL, Arm
from dr_lab.analysis.decisions import decide
from dr_lab.base.columns import SUBGROUP
from dr_lab.collecting.cell_results import CellResult
from dr_lab.config.experiment import HELD_OUT, TRAINING, VALIDATION
from dr_lab.run_folder.fold_ensemble import ensemble_members, ensemble_prediction
from dr_lab.run_folder.records import ALL_FOLDS

# Rows of a table: their cell, their values of `fold` and `set`, and each image's index, probabilities and decision.
Block = tuple[CellResult, int, str, np.ndarray, np.ndarray, np.ndarray]


def prediction_tables(results: list[CellResult]) -> dict[str, pd.DataFrame]:
    """One for the training images, one for the validation images, and under HELD_OUT one for all other sets."""
    tables: dict[str, list[Block]] = defaultdict(list)
    for result in results:
        for name, indices in result.indices.items():
            probabilities = result.probabilities[name]
            tuned = decide(probabilities, result.tuning.rule, result.variant.dataset.classes)
            block = result, result.id.fold, name, indices, probabilities, tuned
            tables[name if name in (TRAINING, VALIDATION) else HELD_OUT].append(block)
    tables[HELD_OUT] += _fold_ensembles(results)
    return {name: _table(blocks, with_subgroups=name == HELD_OUT) for name, blocks in tables.items()}


def _fold_ensembles(results: list[CellResult]) -> list[Block]:
    """On the sets that no fold has trained on."""
    folds: dict[tuple[Arm, int], dict[int, CellResult]] = defaultdict(dict)
    for result in results:
        folds[result.id.arm, result.id.seed][result.id.fold] = result
    blocks: list[Block] = []
    for by_fold in folds.values():
        first = next(iter(by_fold.values()))
        if how := first.variant.experiment.inference.folds:
            members = ensemble_members([result.saved_model() for result in by_fold.values()], how)
            for name in first.probabilities.keys() - {TRAINING, VALIDATION, HELD_OUT}:
                each = [by_fold[member.fold].probabilities[name] for member in members]
                prediction = ensemble_prediction(members, each, first.variant.dataset.classes)
                blocks.append((first, ALL_FOLDS, f"{name}:{how}", first.indices[name], *prediction))
    return sorted(blocks, key=lambda block: block[2])


def _table(blocks: list[Block], with_subgroups: bool) -> pd.DataFrame:
    """Built from codes, since millions of rows repeat a few thousand names."""
    results, folds, sets, indices, probabilities, tuned = zip(*blocks, strict=True)
    datasets = {id(result.variant.dataset): result.variant.dataset for result in results}
    starts = dict(zip(datasets, np.cumsum([0, *(len(dataset.rows) for dataset in datasets.values())]), strict=False))
    images = pd.concat([x.rows[["image", "group", "label", "patient"]] for x in datasets.values()]).astype("category")
    lengths = list(map(len, indices))
    rows = np.concatenate(indices) + np.repeat([starts[id(result.variant.dataset)] for result in results], lengths)
    cells = pd.DataFrame([result.id.model_dump() for result in results]).assign(fold=folds, set=sets)
    cells = cells.astype(dict.fromkeys(("variant", "backbone", "strategy", "set"), "category"))[[*CELL, "set"]]

    names, stacked = results[0].variant.dataset.classes.names, np.concatenate(probabilities)
    columns = {f"p_{name}": stacked[:, number] for number, name in enumerate(names)}
    for decision, numbers in (("argmax", stacked.argmax(1)), ("tuned", np.concatenate(tuned))):
        columns[decision] = pd.Categorical.from_codes(numbers, names)
    patients = images.pop("patient")
    if results[0].variant.experiment.evaluation.per_patient:
        columns["patient"] = patients.array.take(rows)
    if with_subgroups and any(dataset.subgroups for dataset in datasets.values()):
        levels = pd.concat(dataset.subgroup_table for dataset in datasets.values()).fillna("").astype("category")
        columns |= {SUBGROUP + name: column.array.take(rows) for name, column in levels.items()}
    frames = cells.take(np.repeat(np.arange(len(blocks)), lengths)), images.take(rows), pd.DataFrame(columns)
    return pd.concat([frame.reset_index(drop=True) for frame in frames], axis=1)

"""Reads what is to be compared: tables of predictions, and run folders."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import Question
from dr_lab.base.errors import DrLabError, Faults, suggestion
from dr_lab.config.experiment import BASELINE, HELD_OUT, MAIN, TRAINING, VALIDATION
from dr_lab.config.score import PredictionColumns
from dr_lab.data.sources.columns import USUAL_NAMES, could_be_header, image_columns
from dr_lab.data.sources.labels import label_key
from dr_lab.data.sources.patient_ids import is_rounded, patient_key
from dr_lab.data.sources.patients import NO_GROUP, PATIENT_COLUMNS
from dr_lab.data.sources.table_files import Table, normal, normal_column, read_table
from dr_lab.data.sources.words import ROLES
from dr_lab.importing.outputs import Outputs, find_outputs
from dr_lab.run_folder.finished import SCORED_TABLE, VALIDATION_TABLE, FinishedRun

COLUMNS = ["model", "image", "label", "group", "seed", "fold", "set", "where"]
_SETS = {
    "train": TRAINING,
    "val": VALIDATION,
    "test": HELD_OUT,
    "held out": HELD_OUT,
    "holdout": HELD_OUT,
    "": HELD_OUT,
}
_TRUTH = ("y true", "true label", "truth", "ground truth", "true class", "actual", "gt")


@dataclass(frozen=True)
class Entry:
    rows: pd.DataFrame  # COLUMNS, as text that is empty where the entry does not say
    outputs: Callable[[set[str]], Outputs]  # given the keys of the classes' names
    has_patients: bool
    notes: list[str]
    table: Table | None = None
    question: Question | None = None  # a run's
    is_synthetic: bool = False


def read_entries(paths: list[Path], data: PredictionColumns) -> list[Entry]:
    """Any table of labels alone comes last, with no name in `model`."""
    for path in (path for path in [*paths, data.labels] if path and not path.exists()):
        raise DrLabError(f"{path} does not exist. Give tables of predictions, or run folders.")
    entries = [_read_run(path) if path.is_dir() else _read_table(path, data, path.stem) for path in paths]
    entries += [_read_table(data.labels, data, "")] if data.labels else []
    tables = [entry.table for entry in entries if entry.table]
    for key, names in data.named_columns.items():
        if names not in ([], [NO_GROUP]) and not any(all(map(table.has, names)) for table in tables):
            columns = [name for table in tables for name in table.header if name]
            lacking = next((name for name in names if name not in columns), names[0])
            raise DrLabError(f"data.{key}: no table has {', '.join(names)}. {suggestion(lacking, columns)}")
    return _with_main_sets(entries)


def _with_main_sets(entries: list[Entry]) -> list[Entry]:
    """A table with no test rows is about its one other set, unless another has that set beside its test rows."""
    each = [set(entry.rows["set"].unique()) - {TRAINING} for entry in entries]
    taken = set().union(*(sets for sets in each if HELD_OUT in sets))
    for entry, sets in zip(entries, each, strict=True):
        if len(scored := sets - {VALIDATION} or sets) == 1 and not scored & taken:
            entry.rows["set"] = entry.rows["set"].replace(scored.pop(), HELD_OUT)
    return entries


def _read_table(path: Path, data: PredictionColumns, model: str) -> Entry:
    table = read_table(path, partial(could_be_header, data=data.as_data()), data.sheet, data.encoding)
    if not table.rows:
        raise DrLabError(f"{path} has no rows below its header.")
    images = [data.image] if data.image and table.has(data.image) else image_columns(table)
    if len(images) != 1:
        raise DrLabError(
            f"Which column of {path} holds the image? Call it image, or set data.image to one of: "
            f"{', '.join(filter(None, table.header))}."
        )
    names = {
        "image": images[0],
        "label": _column(table, data, "label", "|".join((*USUAL_NAMES["label"][0], *_TRUTH))),
        "group": None if data.group == NO_GROUP else _column(table, data, "group", *PATIENT_COLUMNS),
        "set": next(filter(table.has, ("set", "split")), None),
    } | {name: name for name in ("model", "seed", "fold") if model and table.has(name)}
    rows = pd.DataFrame({key: table.column(name) for key, name in names.items() if name}, dtype=str)
    rows["where"] = [f"{path}, row {number}" for number in table.rows]
    _check_cells(rows, names)
    rows = rows.assign(**{key: model if key == "model" else "" for key in COLUMNS if key not in rows})
    changes: dict[str, Callable[[str], str]] = {
        "set": _set_name,
        "seed": label_key,
        "fold": label_key,
        "group": patient_key,
    }
    rows = rows.assign(**{key: rows[key].map(cache(change)) for key, change in changes.items()})
    about = {"label": "labels", "group": "patients"}
    found = [f"its {what} in '{names[key]}'" for key, what in about.items() if names[key]]
    notes = table.notes + [f"{path.name} has {' and '.join(found)}."] * bool(found)
    return Entry(rows, partial(find_outputs, table, data), bool((rows.group != "").any()), notes, table)


def _column(table: Table, data: PredictionColumns, key: str, *patterns: str) -> str | None:
    """The one that the settings name, or else the one that fits the first pattern that any fits."""
    if (named := getattr(data, key)) and table.has(named):
        return named
    taken = {normal_column(name) for names in data.named_columns.values() for name in names}
    free = {normal_column(name): name for name in table.header if normal_column(name) not in taken}
    for pattern in patterns:
        if len(found := [name for known, name in free.items() if re.fullmatch(pattern, known)]) > 1:
            raise DrLabError(f"In {table.path}, the {key} could be in {' or '.join(found)}. Choose with data.{key}.")
        if found:
            return found[0]
    return None


def _check_cells(rows: pd.DataFrame, names: dict[str, str | None]) -> None:
    faults, blocks = Faults(), [rows.get(key, pd.Series("", rows.index)) for key in ("model", "set")]
    for key in (key for key in names if key in rows and key != "label"):
        is_empty = (rows[key].map(cache(patient_key)) if key == "group" else rows[key]) == ""
        # A model or set may have no folds at all, but a few blanks would be a fold of their own.
        is_unused = is_empty.groupby(blocks).transform("all") if key in ("seed", "fold") else is_empty.all()
        for where in rows["where"][is_empty & ~np.logical_and(is_unused, key not in ("image", "model"))]:
            faults.add(f"Rows with nothing in the column '{names[key]}'. Fill it in", where)
        for where in rows["where"][rows[key].map(cache(is_rounded)).astype(bool)]:
            faults.add(f"Rows whose '{names[key]}' a spreadsheet has rounded. Save the column as text", where)
    faults.raise_if_any()


def _set_name(cell: str) -> str:
    name = normal_column(cell).removesuffix(" set")
    return _SETS.get(ROLES.get(name, name), normal(cell).replace(":", " "))


def _read_run(path: Path) -> Entry:
    run = FinishedRun(path)
    question, name = run.record.question, path.resolve().name
    run.check_tables()
    table = pd.concat([run.table(SCORED_TABLE), run.table(VALIDATION_TABLE)], ignore_index=True)
    # An ensemble of the folds has no validation images, and a set with two labels of its own has other classes.
    table = table[(table.variant == question.variant) & (table.fold >= 0) & (table.label != "")]
    table = table[~table["set"].isin(question.two_label_sets)].reset_index(drop=True)
    text = table.filter(items=[*COLUMNS, "backbone", "strategy"]).astype(str)
    backbone = "/" + text.backbone if text.backbone.nunique() > 1 else ""
    rows = text.assign(model=name + backbone + ("/" + text.strategy).replace(f"/{BASELINE}", ""), where=str(path))
    has_patients = run.record.audit["sets"][MAIN]["has_patients"]
    names = list(question.classes.names)
    outputs = Outputs("probabilities", table[[f"p_{x}" for x in names]], names, str(path))
    notes = [f"The set {x} of {name} is left out, because it has other classes." for x in question.two_label_sets]
    return Entry(rows[COLUMNS], lambda _: outputs, has_patients, notes, None, question, run.record.is_synthetic)


def defaults_from(entries: list[Entry]) -> dict[str, Any]:
    """The first run's classes and aims, so that its scores here are those of its own report."""
    if not (question := next((entry.question for entry in entries if entry.question), None)):
        return {}
    classes, aims = question.classes, {"metric", "score", "decision", "margin", "at_specificity", "at_prevalence"}
    data = {"classes": classes.names, "positive": classes.positive or None, "ordinal": classes.ordinal}
    return {"data": data, "evaluation": question.evaluation.model_dump(include=aims, exclude_none=True)}


def baseline_among(models: list[str], baseline: str | None) -> str:
    if baseline in models:
        return str(baseline)
    if baseline is None and len(models) == 1:
        return models[0]
    if baseline is None:
        raise DrLabError(f"Which model are the others compared with? Give --baseline one of: {', '.join(models)}.")
    raise DrLabError(f"--baseline: no model is called '{baseline}'. {suggestion(baseline, models)}")

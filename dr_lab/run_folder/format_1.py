"""Opens run folders of format 1, which dr-lab 0.1.0 and 0.2.0 wrote. They have no checksums."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import CELL
from dr_lab.config.experiment import HELD_OUT, MAIN, TEST, TRAINING, VALIDATION, Experiment
from dr_lab.config.section import validated
from dr_lab.config.yaml_files import read_yaml
from dr_lab.run_folder.records import RunRecord, SavedModel

_TABLES = re.compile(
    r"(((held_out|sensitivity_by_class|ppv_by_class)_(argmax|tuned))|set_\d+"
    r"|more_metrics|calibration|effort|backbones|variants|shortcuts)\.(md|tex)"
)


def migrated(record: dict[str, Any], config: Path) -> RunRecord:
    """It has one schedule for each backbone, and the rest of the settings in config.yaml."""
    experiment, facts = validated(Experiment, read_yaml(config), str(config)), record["facts"]
    training, fits = experiment.training, []
    for name, schedule in facts["schedules"].items():
        frozen = schedule["settling"] > 0
        rest = {
            "stage": "frozen" if frozen else "finetuning",
            "layer_decay": 1,
            "budget": training.budget,
            "blocks": None if frozen else training.blocks,
            "hidden": experiment.head.hidden,
            "dropout": experiment.head.dropout,
            "augmentation": facts["augmentation"],
            "views": training.views if frozen else 0,
        }
        fits.append({"backbone": name, "spec": record["backbones"][name], "schedule": rest | schedule})
    return RunRecord.model_validate(record | {"fits": fits, "weights": {}, "experiment": experiment})


def migrated_models(content: bytes) -> bytes:
    """Its networks were trained on images with more than 8 bits that were scaled by their own bit depth."""

    def with_intensity(block: dict[str, Any]) -> dict[str, Any]:
        return (
            block | {"preprocess": block["preprocess"] | {"intensity": "bit_depth"}} if "preprocess" in block else block
        )

    return json.dumps(json.loads(content, object_hook=with_intensity)).encode()


def report_files(folder: Path) -> list[str]:
    """The names under which a report's tables and figures were saved."""
    backbones = {model["backbone"] for model in json.loads((folder / "models.json").read_bytes())}
    return [
        *(f"tables/{path.name}" for path in folder.glob("tables/*") if _TABLES.fullmatch(path.name)),
        *(
            f"figures/{kind}_{re.sub(r'[^A-Za-z0-9_.-]', '_', backbone)}.svg"
            for kind in ("forest", "curves", "learning")
            for backbone in sorted(backbones)
        ),
    ]


def ends_in_zeros(weights: Path) -> bool:
    """As a file does whose copying stopped after its space was set aside."""
    with weights.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 65_536, 0))
        return not any(file.read())


def cut_table(record: RunRecord, models: list[SavedModel], table: Callable[[str], pd.DataFrame]) -> str | None:
    """A CSV file that was cut at a line's end still parses, so its rows are counted against the other files."""
    cells, history, scored = (table(f"{name}.csv") for name in ("cells", "history", "predictions"))
    if len(cells) != len(models):
        return "cells.csv"
    epochs = history.groupby(CELL, observed=True).epoch.max().to_dict() if len(history) else {}
    if any(epochs.get(cell, 0) < epoch for cell, epoch in cells.set_index(CELL).kept_epoch.items()):
        return "history.csv"

    tables = [scored, *(table(f"{name}_predictions.parquet") for name in (TRAINING, VALIDATION))]
    counts = {key: n for one in tables for key, n in one.groupby([*CELL, "set"], observed=True).size().items()}
    sizes = {name: about["images"] for name, about in record.audit["sets"].items()}
    totals = {record.facts["variants"][0]: sizes[MAIN]}  # the audit is of a sweep's first variant
    set_aside = [] if TEST in sizes else [TEST]  # an external set may have that name
    how = record.experiment.inference.folds
    for model in models:
        cell = tuple(getattr(model, name) for name in CELL)
        total = sum(counts.get((*cell, name), 0) for name in (TRAINING, VALIDATION, HELD_OUT, *set_aside))
        if total != totals.setdefault(model.variant, total):
            return "predictions.csv"
        for name in () if record.experiment.sweep else (*set_aside, *record.experiment.external):
            expected = sizes.get(name, record.facts["test_images"])
            keys = [(*cell, name), *([(*cell[:-1], -1, f"{name}:{how}")] if how else [])]
            if any(counts.get(key, 0) != expected for key in keys):
                return "predictions.csv"
    return None if np.isfinite(scored.filter(regex="^p_").to_numpy(float)).all() else "predictions.csv"

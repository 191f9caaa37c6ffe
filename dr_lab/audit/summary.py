"""The audit of a data set. Its summary holds counts alone; the lists with ids are separate files."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dr_lab.audit.augmented import augmented_classes
from dr_lab.audit.shortcuts import FOLDS, MOST_IMAGES, find_shortcuts
from dr_lab.base.cache import cached
from dr_lab.base.classes import Classes
from dr_lab.base.keys import key_of
from dr_lab.base.versions import versions_of
from dr_lab.config.experiment import MAIN
from dr_lab.data.experiment_data import ExperimentData
from dr_lab.data.image_cache import ImageCache
from dr_lab.data.subgroups import Subgroups

LEAST_CONTRAST = 1.5


def audit_of_sets(dataset: ExperimentData) -> dict[str, dict[str, Any]]:
    sets = {}
    for name, manifest in dataset.manifests.items():
        rows = dataset.rows[dataset.rows.set == name]
        sets[name] = {
            "images": len(rows),
            "groups": rows.group.nunique(),
            "patients": rows.patient_key.nunique(),
            "patients_from": manifest.patients.source if manifest.patients else None,
            "images_without_patient": int(rows.patient_key.isna().sum()),
            "has_patients": manifest.has_patients,
            "ids_in_other_sets": manifest.ids_in_other_sets,
            "counts": {label: int((rows.label == label).sum()) for label in manifest.classes.names},
            "left_out": Counter(reason for _, reason in manifest.left_out),
            "only_trains": name in dataset.added,
            **_cohort(rows, dataset.subgroups.get(name, {}), manifest.classes),
        }
    return sets


def _cohort(rows: pd.DataFrame, subgroups: dict[str, Subgroups], classes: Classes) -> dict[str, Any]:
    return {
        "cohort": [
            {
                "column": column,
                "subgroup": level,
                "groups": own.group.nunique(),
                "counts": classes.count(own.target.to_numpy()).tolist(),
            }
            for column, found in subgroups.items()
            for level, own in rows.groupby(found.levels)
        ],
        "quartiles": {
            column: x.numbers.quantile([0.25, 0.5, 0.75]).tolist()
            for column, x in subgroups.items()
            if x.numbers is not None
        },
    }


def audit(dataset: ExperimentData) -> dict[str, Any]:
    duplicates = dataset.duplicates.groupby("picture")
    exact = dataset.duplicates[dataset.duplicates.identical >= 0].groupby("identical")
    return {
        "sets": audit_of_sets(dataset),
        "duplicates": {
            "groups": duplicates.ngroups,
            "files": len(dataset.duplicates),
            "conflicts": int(duplicates.conflict.any().sum()),
            "across_sets": int((duplicates.set.nunique() > 1).sum()),
            "exact_groups": exact.ngroups,
            "exact_files": int(exact.size().sum()),
            "exact_conflicts": int((exact.label.nunique() > 1).sum()),
        },
        "augmented": augmented_classes(dataset),
        "doubtful": Counter(doubtful_images(dataset).problem),
        "shortcuts": _shortcuts(dataset, dataset.cache) if dataset.cache else [],
        "has_images": bool(dataset.cache),
    }


def doubtful_images(dataset: ExperimentData) -> pd.DataFrame:
    """Blank images, and those of which a fundus recipe's crop left much dark."""
    if not dataset.cache:
        return pd.DataFrame(columns=["set", "image", "problem"], dtype=str)
    keys = dataset.rows.key.tolist()
    contrast, outline = (dataset.cache.facts(keys, field) for field in ("contrast", "outline"))
    failed = (outline[:, 1].mean(1) < 0.5 * 255) & dataset.cache.recipe.has("crop_eye", "trim")
    problem = np.select(
        [contrast < LEAST_CONTRAST, dataset.cache.facts(keys, "is_mask"), failed],
        ["blank", "like a mask", "failed crop or very dark"],
        "",
    )
    return dataset.rows.assign(problem=problem).loc[problem != "", ["set", "image", "problem"]]


def audit_lists(dataset: ExperimentData) -> dict[str, pd.DataFrame]:
    """By the name of their file."""
    left_out = [(name, *row) for name, manifest in dataset.manifests.items() for row in manifest.left_out]
    return {
        "duplicates.csv": dataset.duplicates.drop(columns="path").assign(identical=dataset.duplicates.identical >= 0),
        "doubtful.csv": doubtful_images(dataset),
        "left_out.csv": pd.DataFrame(left_out, columns=["set", "image", "reason"], dtype=str),
    }


def _shortcuts(dataset: ExperimentData, cache: ImageCache) -> list[dict]:
    rows = dataset.rows[dataset.rows.set == MAIN]
    rows = rows.sample(min(len(rows), MOST_IMAGES), random_state=0)
    if rows.group.nunique() < FOLDS:
        return []
    inputs = rows[["key", "content", "target", "group"]].to_numpy().tolist(), vars(dataset.classes)

    def measure(path: Path) -> None:
        facts = cache.facts(rows.key.tolist(), ["size", "outline", "border"])
        found = find_shortcuts(facts, rows.target.to_numpy(), rows.group.to_numpy(), dataset.classes)
        path.write_text(json.dumps(found))

    key = key_of(inputs, versions_of("images", "shortcuts", "metrics"))
    return json.loads(cached("audits", f"{key}.json", measure).read_bytes())

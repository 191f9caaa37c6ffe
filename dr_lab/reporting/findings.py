"""The audit's findings, as both pages and the terminal show them."""

from typing import Any

import pandas as pd

from dr_lab.base.console import counted
from dr_lab.config.experiment import MAIN, MONITOR
from dr_lab.data.overlap import IN_ANOTHER_SET
from dr_lab.data.sources.manifest import describe_equal_ids
from dr_lab.reporting.sheets import Entry, Sheet
from dr_lab.reporting.words import number


def shortcut_sheet(audit: dict[str, Any]) -> Sheet:
    auc = "auc" if any("auc" in row for row in audit["shortcuts"]) else "positive_auc"
    rows = [
        [
            Entry(row.cue),
            Entry(f"{row.when} the recipe"),
            *(Entry(number(v), order=v) for v in (row.kappa, getattr(row, auc))),
        ]
        for row in pd.DataFrame(audit["shortcuts"], columns=["cue", "when", "kappa", auc])
        .astype({"kappa": float, auc: float})
        .itertuples()
    ]
    caption = "The label predicted from one cue alone, without the anatomy. Chance is kappa 0 and AUC 0.5."
    return Sheet(
        "shortcuts",
        caption,
        ["cue", "measured", "kappa", "mean AUC of the classes" if auc == "auc" else "AUC of the positive set"],
        rows,
    )


def overlap_sentences(sets: dict[str, Any]) -> list[str]:
    """All that is known, or cannot be known, of patients and pictures in several sets."""
    sentences = []
    for name, about in sets.items():
        if count := about["left_out"].get(IN_ANOTHER_SET):
            sentences.append(
                f"{name}: {counted(count, 'image')} left out, since the picture or patient is also in another set."
            )
        if count := about.get("ids_in_other_sets"):
            sentences.append(f"{name}: {describe_equal_ids(count)}")
        if sets[MAIN]["has_patients"] and not about["has_patients"] and name != MONITOR:
            sentences.append(
                f"{name}: its patients are not known, so it could not be checked for patients of the main set."
            )
    return sentences


def audit_sentences(audit: dict[str, Any]) -> list[str]:
    sentences = []
    for name, own in audit["sets"].items():
        patients = "patient or lesion ids are known" if own["has_patients"] else "patient ids are not known"
        if source := own.get("patients_from"):
            patients = f"{own['patients']:,} patients or lesions are known from {source}"
        left_out = "".join(f" Left out, {reason}: {count:,}." for reason, count in own["left_out"].items())
        sentences.append(f"{name}: {own['images']:,} images in {own['groups']:,} groups; {patients}.{left_out}")
    found = audit["duplicates"]
    sentences.append(
        f"Duplicates: {found['groups']:,} groups of {found['files']:,} files; "
        f"{found['conflicts']:,} with conflicting labels and "
        f"{found['across_sets']:,} across sets. Of identical images: {found['exact_groups']:,} groups of "
        f"{found['exact_files']:,} files, {found['exact_conflicts']:,} with conflicting labels."
        if found["groups"]
        else "No duplicates were found."
    )
    doubtful = ", ".join(f"{problem}: {count:,}" for problem, count in audit["doubtful"].items())
    return [
        *sentences,
        f"Doubtful images, which are still used: {doubtful}." if doubtful else "No image is blank or badly cropped.",
    ]

"""The audit, as both pages and the terminal show it."""

from typing import Any

import pandas as pd

from dr_lab.base.console import counted
from dr_lab.config.experiment import MAIN, MONITOR
from dr_lab.data.overlap import IN_ANOTHER_SET
from dr_lab.data.sources.manifest import describe_equal_ids
from dr_lab.reporting.display_names import capitalised, number, set_name
from dr_lab.reporting.report_table import ReportTable, TableEntry

CUES = {
    "size": "size of the image file in pixels",
    "outline": "outline of the non-black area",
    "border": "colour of the border",
}
NO_IMAGES = (
    "dr-lab saw only embeddings, so it could not look for altered duplicates, blank images or shortcuts. If you have "
    "the images, `dr-lab inspect` with another backbone does that."
)


def shortcut_auc(audit: dict[str, Any]) -> str:
    """The metric that the shortcuts were scored by."""
    return "auc" if any("auc" in row for row in audit["shortcuts"]) else "positive_auc"


def shortcut_table(audit: dict[str, Any]) -> ReportTable:
    auc = shortcut_auc(audit)
    table = pd.DataFrame(audit["shortcuts"], columns=["cue", "when", "kappa", auc]).astype({"kappa": float, auc: float})
    rows = [
        [TableEntry(CUES[cue]), TableEntry(f"{when} preprocessing"), *(TableEntry(number(x), order=x) for x in scores)]
        for cue, when, *scores in table.itertuples(index=False)
    ]
    caption = "How well one property of the images alone predicts the label. Chance is kappa 0 and AUC 0.5."
    title = "macro AUC" if auc == "auc" else "AUC of the positive classes"
    return ReportTable("shortcuts", caption, ["property", "measured", "kappa", title], rows)


def name_in_audit(name: str, about: dict[str, Any]) -> str:
    return f"the added training set {name}" if about.get("only_trains") else set_name(name)


def overlap_sentences(sets: dict[str, Any]) -> list[str]:
    """All that is known, or cannot be known, of patients and photographs that are in several sets."""
    sentences = []
    for name, about in sets.items():
        if count := about["left_out"].get(IN_ANOTHER_SET):
            sentences.append(
                f"We left {counted(count, 'image')} out of {name_in_audit(name, about)}, "
                "because the photograph or the patient is also in another set."
            )
        if count := about.get("ids_in_other_sets"):
            sentences.append(f"In {name_in_audit(name, about)}, {describe_equal_ids(count)}")
        if sets[MAIN]["has_patients"] and not about["has_patients"] and name != MONITOR:
            sentences.append(
                f"The patients of {name_in_audit(name, about)} are not known, so some of them may also be in the main "
                "data set."
            )
    return sentences


def audit_sentences(audit: dict[str, Any]) -> list[str]:
    sentences = []
    for name, about in audit["sets"].items():
        patients = "Its patient or lesion ids are known" if about["has_patients"] else "Its patients are not known"
        if source := about.get("patients_from"):
            patients = f"Its {about['patients']:,} patients or lesions are known from {source}"
        left_out = "".join(f" Left out ({why}): {counted(n, 'image')}." for why, n in about["left_out"].items())
        sentences.append(
            f"{capitalised(name_in_audit(name, about))} has {about['images']:,} images in {about['groups']:,} groups, "
            f"each of which stays in one fold. {patients}.{left_out}"
        )
    found = audit["duplicates"]
    if found["groups"]:
        sentences.append(
            f"There are duplicates: {found['files']:,} files show only {counted(found['groups'], 'photograph')}. "
            f"Of those photographs, {found['conflicts']:,} have conflicting labels and {found['across_sets']:,} are in "
            "several sets."
        )
    else:
        sentences.append(
            "No duplicates were found." if audit.get("has_images", True) else "No two embeddings are equal."
        )
    if found["exact_groups"]:
        sentences[-1] += (
            f" Counting identical images alone, {found['exact_files']:,} files show "
            f"{counted(found['exact_groups'], 'photograph')}, and {found['exact_conflicts']:,} have conflicting labels."
        )
    if not audit.get("has_images", True):
        return [*sentences, NO_IMAGES]
    doubtful = ", ".join(f"{problem}: {count:,}" for problem, count in audit["doubtful"].items())
    return [
        *sentences,
        f"Some images are doubtful, but are still used ({doubtful})."
        if doubtful
        else "No image is blank or badly cropped.",
    ]

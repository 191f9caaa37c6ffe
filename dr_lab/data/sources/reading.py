"""Reads a data set's labels and patients into its manifest, and checks them."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from dr_lab.base.classes import MAX_CLASSES, Classes
from dr_lab.base.errors import DrLabError, Faults
from dr_lab.config.data import Data
from dr_lab.data.file_metadata import ImageFiles
from dr_lab.data.sources.discovery import discover
from dr_lab.data.sources.download import fetch
from dr_lab.data.sources.image_files import EXCLUDED, bare_id, matching_ids, walk_images
from dr_lab.data.sources.joins import named_column
from dr_lab.data.sources.labels import assign_classes
from dr_lab.data.sources.layouts import FOLDERS
from dr_lab.data.sources.manifest import BLANK_LABELS, Manifest
from dr_lab.data.sources.nearby import Nearby
from dr_lab.data.sources.patient_ids import is_rounded
from dr_lab.data.sources.patients import find_patients
from dr_lab.data.sources.synthetic import generate
from dr_lab.data.sources.table_files import normal
from dr_lab.data.sources.words import ROLES

MAX_IMAGES = 1_000_000


def read_labels(
    data: Data,
    faults: Faults,
    files: ImageFiles,
    fewest_classes: int = 2,
    taken: Collection[Path] = (),
    patients_like: str | None = None,
) -> Manifest:
    """The manifest as far as the labels tell it; `find_files` adds the paths."""
    root = data.root or (fetch(data.download) if data.download else generate(data.synthetic))  # type: ignore[arg-type]
    manifest = discover(data, root, files, taken)
    rows = manifest.rows
    if not 0 < len(rows) <= MAX_IMAGES:
        raise DrLabError(f"{data.labels or root} lists {len(rows):,} images, and dr-lab takes 1 to {MAX_IMAGES:,}.")
    patients = find_patients(manifest, data, patients_like)
    subsets = named_column(manifest, data.split).fillna("") if data.split else rows.subset
    rows = rows.assign(subset=[ROLES.get(normal(subset), normal(subset)) for subset in subsets], listed_as=rows.image)
    if data.part:
        rows = rows[rows.subset == data.part]
        if rows.empty:
            raise DrLabError(f"{root} has no '{data.part}' subset. Remove data.part, or set data.split to its column.")
    if rows.drop_duplicates(["subset", "image"]).image.duplicated().any() and not data.split:
        rows["image"] = rows.subset + "/" + rows.image

    no_images = rows.left_out
    rows, classes = assign_classes(rows, data, manifest.layout, manifest.label_column or "", faults)
    if not fewest_classes <= len(classes) <= MAX_CLASSES:
        raise DrLabError(
            f"The labels of {root} give {len(classes)} classes ({', '.join(classes.names[:8])}), "
            f"and dr-lab takes 2 to {MAX_CLASSES}. Check data.label; if an empty cell means no, {BLANK_LABELS}."
        )
    manifest.rows, manifest.classes = rows, classes
    reasons = no_images.mask(no_images == "", rows.left_out)
    reasons = reasons.mask(reasons == "", _excluded(rows, data.exclude))
    _check_share_labelled(reasons[no_images == ""], manifest.tables, root, faults)
    manifest.leave_out(reasons)
    manifest.set_patients(patients)
    _check_cells(manifest, data, faults)
    return manifest


def unlabelled(folder: Path, classes: Classes) -> Manifest:
    images = list(walk_images(folder)) if folder.is_dir() else []
    if not images:
        raise DrLabError(f"{folder} is not a folder with images. Check `monitor`.")
    rows = pd.DataFrame({"image": images, "target": -1, "subset": ""})
    manifest = Manifest(
        FOLDERS, rows.assign(path=f"{folder}/" + rows.image), Nearby(folder, Data(root=folder)), classes=classes
    )
    manifest.set_patients(None)
    return manifest


def _excluded(rows: pd.DataFrame, exclude: list[str]) -> pd.Series:
    ids = rows.image.map(bare_id)
    found = {name: matching_ids(ids, name) for name in exclude if "*" in name}
    known = set(ids)
    if unknown := [name for name in exclude if not (found.get(name) or bare_id(name) in known)]:
        raise DrLabError(f"data.exclude: no image has the id {', '.join(unknown)}.")
    return pd.Series("", rows.index).mask(ids.isin(set(map(bare_id, exclude)).union(*found.values())), EXCLUDED)


def _check_share_labelled(reasons: pd.Series, tables: list[Path], root: Path, faults: Faults) -> None:
    if 2 * (count := int((reasons == "no label").sum())) > len(reasons):
        fix = f"Check data.label. {BLANK_LABELS}" if tables else "They lie outside the classes' folders"
        faults.add(
            f"""Most images have no label. {fix}, and data.ignore=[""] leaves them out""",
            f"{' and '.join(map(str, tables or [root]))}: {count:,} of {len(reasons):,}",
        )


def _check_cells(manifest: Manifest, data: Data, faults: Faults) -> None:
    rows, patients = manifest.rows, manifest.patients
    if patients:
        typed = rows.assign(typed=patients.ids).dropna(subset="typed")
        for row in typed[
            typed.patient_key.isna() & (patients.is_column and "no_patient" not in data.allow)
        ].itertuples():
            faults.add(
                "Images with no patient id. Fill it in, or check data.group and data.group_pattern. "
                "data.allow=no_patient takes each such image for a patient of its own",
                f"{row.where}: {row.image}" + (f" has '{row.typed}'" if row.typed else ""),
            )
        for row in typed[typed.typed.map(is_rounded).astype(bool)].itertuples():
            faults.add(
                "Patient ids that a spreadsheet has rounded. Save the column as text, from the original",
                f"{row.where}: {row.image} has '{row.typed}'",
            )
    if data.split:
        for row in rows[rows.subset == ""].itertuples():
            faults.add(f"Rows with an empty '{data.split}'. Fill it in", f"{row.where}: {row.image}")

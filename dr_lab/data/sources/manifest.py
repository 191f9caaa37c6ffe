"""The manifest: one row for each image, with its file, class, patient and part."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from dr_lab.base.classes import MAX_CLASSES, Classes
from dr_lab.base.errors import DrLabError, Faults
from dr_lab.config.data import Data
from dr_lab.data.sources.download import fetch
from dr_lab.data.sources.image_files import ImageIndex, bare_id, walk_images
from dr_lab.data.sources.labels import assign_classes
from dr_lab.data.sources.layouts import FOLDERS, Layout
from dr_lab.data.sources.listing import ROLES, list_rows
from dr_lab.data.sources.patients import is_rounded, patient_key
from dr_lab.data.sources.synthetic import generate
from dr_lab.data.sources.tables import normal

MAX_IMAGES = 1_000_000


@dataclass
class Manifest:
    layout: Layout
    classes: Classes
    rows: pd.DataFrame  # image, target, patient, part, where, path
    has_patients: bool
    left_out: list[tuple[str, str]] = field(default_factory=list)  # each image, and why
    ids_in_other_sets: int = 0  # patients who may be in another set too

    def leave_out(self, reasons: pd.Series) -> None:
        """Drops the rows that have a reason, and remembers them."""
        gone = reasons != ""
        self.left_out += list(zip(self.rows.image[gone], reasons[gone], strict=True))
        self.rows = self.rows[~gone]

    def named_rows(self) -> pd.DataFrame:
        """With each label spelt as its class is."""
        return self.rows.assign(label=self.rows.target.map(dict(enumerate(self.classes.names)) | {-1: ""}))

    def describe(self) -> str:
        labels = self.rows.target.to_numpy()
        text = f"{len(labels):,} images ({self.layout.name} layout)"
        if (labels >= 0).any():
            counts = zip(self.classes.names, self.classes.count(labels), strict=True)
            text += "; " + ", ".join(f"{name}: {count:,}" for name, count in counts)
            text += f"; {self.classes.describe_positive(labels)}"
        reasons = Counter(reason for _, reason in self.left_out)
        if self.ids_in_other_sets:
            text += f"\n  {describe_equal_ids(self.ids_in_other_sets)}"
        return text + "".join(f"\n  left out, {reason}: {count:,}" for reason, count in reasons.items())


def describe_equal_ids(count: int) -> str:
    return (
        f"{count:,} of its patient ids are also in another set. If they are the same people, its scores flatter: "
        "give it `same_patients: true` to leave them out, or `same_patients: false` if the ids are equal by chance."
    )


def read_labels(data: Data, faults: Faults, fewest_classes: int = 2) -> Manifest:
    """The manifest as far as the labels tell it; `find_files` adds the paths."""
    root = data.root or (fetch(data.download) if data.download else generate(data.synthetic))  # type: ignore[arg-type]
    listing = list_rows(data, root)
    rows = listing.rows.reset_index(drop=True)
    if not 0 < len(rows) <= MAX_IMAGES:
        raise DrLabError(f"{data.labels or root} lists {len(rows):,} images, and dr-lab takes 1 to {MAX_IMAGES:,}.")
    rows["part"] = [ROLES.get(normal(part), normal(part)) for part in rows.part]
    if data.part:
        rows = rows[rows.part == data.part]
        if rows.empty:
            raise DrLabError(f"{root} has no '{data.part}' part. Remove data.part, or set data.split to its column.")
    rows = rows.assign(listed_as=rows.image)
    if rows.drop_duplicates(["part", "image"]).image.duplicated().any() and not data.split:
        rows["image"] = rows.part + "/" + rows.image

    rows, classes = assign_classes(rows, data, listing.layout, faults)
    if not fewest_classes <= len(classes) <= MAX_CLASSES:
        raise DrLabError(
            f"The labels of {root} give {len(classes)} classes ({', '.join(classes.names[:8])}), "
            f"and dr-lab takes 2 to {MAX_CLASSES}. Check data.label."
        )
    manifest = Manifest(listing.layout, classes, rows, has_patients="patient" in rows)
    manifest.leave_out(_excluded(rows, data.exclude).mask(rows.left_out != "", rows.left_out))
    _check_cells(manifest, data, faults)
    return manifest


def unlabelled(folder: Path, classes: Classes) -> Manifest:
    images = list(walk_images(folder)) if folder.is_dir() else []
    if not images:
        raise DrLabError(f"{folder} is not a folder with images. Check `monitor`.")
    rows = pd.DataFrame({"image": images, "patient": images, "patient_key": None, "target": -1, "part": ""})
    return Manifest(FOLDERS, classes, rows.assign(path=f"{folder}/" + rows.image), has_patients=False)


def _excluded(rows: pd.DataFrame, exclude: list[str]) -> pd.Series:
    ids = rows.image.map(bare_id)
    if unknown := [name for name in exclude if not (ids == bare_id(name)).any()]:
        raise DrLabError(f"data.exclude: no image has the id {', '.join(unknown)}.")
    return pd.Series("", rows.index).mask(ids.isin(list(map(bare_id, exclude))), "named in data.exclude")


def _check_cells(manifest: Manifest, data: Data, faults: Faults) -> None:
    rows = manifest.rows
    known = rows.patient.notna() if manifest.has_patients else pd.Series(False, rows.index)
    keys = rows.patient[known].map(patient_key) if manifest.has_patients else pd.Series(dtype=str)
    for row in rows[known][keys == ""].itertuples() if manifest.has_patients else ():
        faults.add(
            "Images with no patient id. Fill it in (if it is not known, with the image's own name), "
            "or check data.group and data.group_pattern",
            f"{row.where}: {row.image}" + (f" has '{row.patient}'" if row.patient else ""),
        )
    for row in rows[known][rows.patient[known].map(is_rounded)].itertuples() if manifest.has_patients else ():
        faults.add(
            "Patient ids that a spreadsheet has rounded. Save the column as text, from the original",
            f"{row.where}: {row.image} has '{row.patient}'",
        )
    # One spelling for each patient. An image with no known patient is one of its own.
    spelt = rows.patient[known].groupby(keys).transform("min") if manifest.has_patients else keys
    rows = rows.assign(patient=spelt.reindex(rows.index).fillna(rows.image), patient_key=keys.reindex(rows.index))
    if data.split:
        for row in rows[rows.part == ""].itertuples():
            faults.add(f"Rows with an empty '{data.split}'. Fill it in", f"{row.where}: {row.image}")
    manifest.rows = rows


def find_files(manifest: Manifest, faults: Faults) -> None:
    """Matches each row to its file. Rows that fail are reported, and left without a path."""
    rows = manifest.rows
    if "path" in rows:
        return
    index_of = functools.cache(_index)
    paths = []
    first_row: dict[str, str] = {}
    for row in rows.itertuples():
        found = index_of(row.folder).find(row.listed_as)
        where = f"{row.where}: {row.listed_as or '(no id)'}"
        if not found:
            faults.add(f"Images not found under {row.folder}. Correct the ids, or check data.images", where)
        elif len(found) > 1:
            faults.add(
                "Ids that match several files. Write more of the path, or narrow data.images",
                f"{where} matches {' and '.join(found[:3])}",
            )
        elif first_row.setdefault(found[0], row.where) != row.where:
            faults.add("Images that are listed twice. Keep one row for each", f"{where}, as in {first_row[found[0]]}")
        paths.append(found[0] if len(found) == 1 else "")
    manifest.rows = rows.assign(path=paths)
    listed = {bare_id(image).rpartition("/")[2] for image, _ in manifest.left_out}
    for folder in rows.folder.unique():
        manifest.left_out += [
            (file, "file with no row in the table")
            for file in index_of(folder).files
            if f"{folder}/{file}" not in first_row and bare_id(file).rpartition("/")[2] not in listed
        ]


def _index(folder: str) -> ImageIndex:
    if not Path(folder).is_dir():
        raise DrLabError(f"The image folder {folder} does not exist. Check data.images.")
    return ImageIndex(Path(folder))

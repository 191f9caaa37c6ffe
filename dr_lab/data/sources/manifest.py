"""The manifest: one row for each image, with its file, class, patient and part."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from dr_lab.base.classes import MAX_CLASSES, Classes
from dr_lab.base.errors import DrLabError, Faults
from dr_lab.config.data import Data
from dr_lab.data.files import ImageFiles
from dr_lab.data.sources.download import fetch
from dr_lab.data.sources.image_files import EXCLUDED, bare_id, matching_ids, walk_images
from dr_lab.data.sources.joins import named_column
from dr_lab.data.sources.labels import assign_classes
from dr_lab.data.sources.layouts import FOLDERS, Layout
from dr_lab.data.sources.listing import list_rows
from dr_lab.data.sources.patient_ids import is_rounded, patient_key
from dr_lab.data.sources.patients import SHARED_START, Patients, find_patients, shared_start
from dr_lab.data.sources.synthetic import generate
from dr_lab.data.sources.tables import normal
from dr_lab.data.sources.words import ROLES

MAX_IMAGES = 1_000_000
BLANK_LABELS = """data.map={"": 0} reads an empty cell as the class 0"""


@dataclass
class Manifest:
    layout: Layout
    classes: Classes
    rows: pd.DataFrame  # image, target, patient, patient_key (NaN if not known), part, where, path
    other_columns: pd.DataFrame = field(default_factory=pd.DataFrame)  # of the label table, under the index of `rows`
    label_column: str | None = None
    patients: Patients | None = None
    notes: list[str] = field(default_factory=list)  # what was assumed
    left_out: list[tuple[str, str]] = field(default_factory=list)  # each image, and why
    ids_in_other_sets: int = 0  # patients who may be in another set too

    @property
    def has_patients(self) -> bool:
        return self.patients is not None

    def set_patients(self, patients: Patients | None) -> None:
        """Each gets one spelling. An image whose patient is not known stands for one."""
        ids = (patients.ids if patients else pd.Series(dtype=str)).reindex(self.rows.index)
        keys = ids.map(patient_key, na_action="ignore").astype(str).replace("", None)
        spelt = ids.astype(str).groupby(keys).transform("min").fillna(self.rows.image)
        self.rows, self.patients = self.rows.assign(patient=spelt, patient_key=keys), patients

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
        lines = list(self.notes)
        for reason, count in Counter(reason for _, reason in self.left_out).items():
            hint = f" ({BLANK_LABELS})" if reason == "no label" and "0" in self.classes.names else ""
            lines.append(f"left out, {reason}: {count:,}{hint if self.label_column else ''}")
        if self.ids_in_other_sets:
            lines.append(describe_equal_ids(self.ids_in_other_sets))
        return "\n  ".join([text, *lines])

    def describe_patients(self) -> str:
        if not self.patients and (start := shared_start(self.rows.image)):
            return (
                f"not known, but several names start with {start}. "
                f"If such a start is the patient, set data.group_pattern='{SHARED_START}'"
            )
        if not self.patients:
            return "not known (if some have several images, set data.group or data.group_pattern)"
        known = self.rows.patient_key.notna()
        text = f"{self.rows.patient[known].nunique():,}, from {self.patients.source}"
        text += "" if self.patients.is_column else " (if that is wrong, set data.group to a column, or to none)"
        return text + (f"; not known for {(~known).sum():,} images" if not known.all() else "")


def describe_equal_ids(count: int) -> str:
    return (
        f"{count:,} of its patient ids are also in another set. If they are the same people, its scores flatter: "
        "give it `same_patients: true` to leave them out, or `same_patients: false` if the ids are equal by chance."
    )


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
    listing = list_rows(data, root, files, taken)
    rows, columns = listing.rows, listing.columns
    if not 0 < len(rows) <= MAX_IMAGES:
        raise DrLabError(f"{data.labels or root} lists {len(rows):,} images, and dr-lab takes 1 to {MAX_IMAGES:,}.")
    patients = find_patients(listing, data, patients_like)
    parts = named_column(listing, data.split).fillna("") if data.split else rows.part
    rows = rows.assign(part=[ROLES.get(normal(part), normal(part)) for part in parts], listed_as=rows.image)
    if data.part:
        rows = rows[rows.part == data.part]
        if rows.empty:
            raise DrLabError(f"{root} has no '{data.part}' part. Remove data.part, or set data.split to its column.")
    if rows.drop_duplicates(["part", "image"]).image.duplicated().any() and not data.split:
        rows["image"] = rows.part + "/" + rows.image

    label_column = columns.labels[0] if columns.labels and not columns.one_hot else None
    no_images = rows.left_out
    rows, classes = assign_classes(rows, data, listing.layout, label_column or "", faults)
    if not fewest_classes <= len(classes) <= MAX_CLASSES:
        raise DrLabError(
            f"The labels of {root} give {len(classes)} classes ({', '.join(classes.names[:8])}), "
            f"and dr-lab takes 2 to {MAX_CLASSES}. Check data.label; if an empty cell means no, {BLANK_LABELS}."
        )
    manifest = Manifest(listing.layout, classes, rows, listing.other_columns, label_column, notes=listing.notes)
    reasons = no_images.mask(no_images == "", rows.left_out)
    reasons = reasons.mask(reasons == "", _excluded(rows, data.exclude))
    _check_share_labelled(reasons[no_images == ""], listing.tables, root, faults)
    manifest.leave_out(reasons)
    manifest.set_patients(patients)
    _check_cells(manifest, data, faults)
    return manifest


def unlabelled(folder: Path, classes: Classes) -> Manifest:
    images = list(walk_images(folder)) if folder.is_dir() else []
    if not images:
        raise DrLabError(f"{folder} is not a folder with images. Check `monitor`.")
    rows = pd.DataFrame({"image": images, "target": -1, "part": ""})
    manifest = Manifest(FOLDERS, classes, rows.assign(path=f"{folder}/" + rows.image))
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
        mend = f"Check data.label. {BLANK_LABELS}" if tables else "They lie outside the classes' folders"
        faults.add(
            f"""Most images have no label. {mend}, and data.ignore=[""] leaves them out""",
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
        for row in rows[rows.part == ""].itertuples():
            faults.add(f"Rows with an empty '{data.split}'. Fill it in", f"{row.where}: {row.image}")

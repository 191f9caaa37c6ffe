"""The manifest: one row for each image, with its file, class, patient and subset."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from dr_lab.base.classes import Classes
from dr_lab.data.sources.columns import Columns
from dr_lab.data.sources.layouts import Layout
from dr_lab.data.sources.nearby import Nearby
from dr_lab.data.sources.patient_ids import patient_key

NO_CLASSES = Classes((), ())
BLANK_LABELS = """data.map={"": 0} reads an empty cell as the class 0"""


@dataclass(frozen=True)
class Patients:
    ids: pd.Series  # NaN where the evidence says nothing
    source: str
    is_column: bool = False  # one that should name every image's patient


@dataclass
class Manifest:
    """It is filled in step by step: `discover` lists the images with their labels as they were typed, `read_labels`
    adds the classes and patients, and `find_files` the paths."""

    layout: Layout
    rows: pd.DataFrame  # image, label, subset, where (for messages); then target, patient, patient_key and path
    nearby: Nearby  # the other files in its root
    other_columns: pd.DataFrame = field(default_factory=pd.DataFrame)  # of the label tables, under the index of `rows`
    tables: list[Path] = field(default_factory=list)
    columns: Columns = field(default_factory=lambda: Columns([], []))
    classes: Classes = NO_CLASSES
    patients: Patients | None = None
    notes: list[str] = field(default_factory=list)  # what was assumed
    left_out: list[tuple[str, str]] = field(default_factory=list)  # each image, and why
    ids_in_other_sets: int = 0  # patients who may be in another set too

    @property
    def label_column(self) -> str | None:
        return self.columns.labels[0] if self.columns.labels and not self.columns.one_hot else None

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


def describe_equal_ids(count: int) -> str:
    return (
        f"{count:,} of its patient ids are also in another set. If they are the same people, the scores are too "
        "optimistic. Give it `same_patients: true` to leave them out, or `same_patients: false` if the ids are equal "
        "by chance."
    )

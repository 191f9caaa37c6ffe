"""errors.html. Unlike the report, it shows images and ids."""

from dataclasses import dataclass
from functools import partial

import pandas as pd

from dr_lab.config.experiment import HELD_OUT
from dr_lab.explaining.errors import KINDS, worst_of_each_kind
from dr_lab.explaining.labels import LEAST_AGREEMENT, MOST_SUPPORT
from dr_lab.explaining.pictures import MappedInput, original
from dr_lab.explaining.run_images import RunImages
from dr_lab.reporting.display_names import set_name
from dr_lab.reporting.html import render
from dr_lab.run_folder.records import RunRecord

HELD_OUT_ERRORS, OTHER_ERRORS, DOUBTED_LABELS, CONFLICTS, FILES_OF_A_CONFLICT = 12, 4, 24, 12, 4


@dataclass(frozen=True)
class ErrorLists:
    judged: pd.DataFrame  # as `judged_images` gives them
    doubted: pd.DataFrame
    conflicts: pd.DataFrame

    @property
    def errors(self) -> pd.DataFrame:
        return self.judged[self.judged.kind != ""]

    @property
    def shown_errors(self) -> pd.DataFrame:
        errors = self.errors
        sets = [
            worst_of_each_kind(rows, HELD_OUT_ERRORS if name == HELD_OUT else OTHER_ERRORS)
            for name, rows in errors.groupby("set", sort=False)
        ]
        return pd.concat(sets) if sets else errors


def errors_page(
    record: RunRecord, model: str, lists: ErrorLists, images: RunImages | None, mapped: dict[int, list[MappedInput]]
) -> str:
    shown = lists.shown_errors
    sets = [
        {
            "title": set_name(name),
            "is_held_out": name == HELD_OUT,
            "images": len(rows),
            "errors": int((rows.kind != "").sum()),
            "kinds": {kind: count for kind in KINDS if (count := int((rows.kind == kind).sum()))},
            "shown": list(shown[shown.set == name].itertuples()),
        }
        for name, rows in lists.judged.groupby("set", sort=False)
    ]
    conflicts = [
        # One file of each label comes first, so that those that are shown do disagree.
        rows.iloc[rows.groupby("label").cumcount().argsort(kind="stable")].head(FILES_OF_A_CONFLICT)
        for _, rows in lists.conflicts.groupby("picture")
    ]
    return render(
        "errors.html",
        title=f"dr-lab explain: {record.experiment.name}",
        synthetic=record.is_synthetic,
        model=model,
        sets=sets,
        mapped=mapped,
        original=partial(original, images) if images else lambda *_: None,
        has_images=bool(images),
        doubted=list(lists.doubted.head(DOUBTED_LABELS).itertuples()),
        doubted_count=len(lists.doubted),
        doubted_errors=set(lists.doubted.image),
        conflicts=[list(rows.itertuples()) for rows in conflicts[:CONFLICTS]],
        conflict_count=len(conflicts),
        least_agreement=LEAST_AGREEMENT,
        most_support=MOST_SUPPORT,
        set_name=set_name,
        fingerprint=record.data_fingerprint,
    )

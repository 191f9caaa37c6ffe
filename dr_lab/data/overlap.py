"""Keeps the other sets free of the patients and pictures that would let them leak."""

from collections.abc import Collection

import pandas as pd

from dr_lab.base.errors import DrLabError
from dr_lab.config.data import Data
from dr_lab.config.experiment import MAIN, MONITOR, PRETRAIN
from dr_lab.data.sources.manifest import Manifest

IN_ANOTHER_SET = "image or patient also in another set"


def shares_patients(data: Data, other: Data) -> bool:
    """Whether equal ids are one person. In sets from different places, they may be chance."""
    for said in (data.same_patients, other.same_patients):
        if said is not None:
            return said
    return _have_one_source(data, other)


def _have_one_source(data: Data, other: Data) -> bool:
    return any(getattr(data, key) and getattr(data, key) == getattr(other, key) for key in ("root", "labels", "images"))


def without_overlap(
    rows: pd.DataFrame, manifests: dict[str, Manifest], blocks: dict[str, Data], gated: bool, added: Collection[str]
) -> pd.DataFrame:
    """Each manifest learns what it lost, and how many equal ids are left in doubt. The `added` sets only train."""
    is_external = ~rows.set.isin((MAIN, PRETRAIN, MONITOR, *added))
    gating = rows.picture[rows.set == MONITOR]
    if gated and len(tested := rows.set[is_external & rows.picture.isin(gating)]):
        raise DrLabError(
            f"The monitor set decides which checkpoint is kept, so external.{tested.iloc[0]}, which shares "
            f"{len(tested)} images with it, is no independent test. Use other images for one of them."
        )
    gone = pd.Series(False, rows.index)
    for name, manifest in list(manifests.items())[1:]:
        others, in_set = rows[(rows.set == MAIN) | (is_external & (name in (PRETRAIN, *added)))], rows[rows.set == name]
        data = blocks.get(name)
        # `same_patients: false` is about the main set, so it cannot part two other sets from one source.
        same = others.set.isin(
            [
                other
                for other, block in blocks.items()
                if data and (shares_patients(data, block) or (other != MAIN and _have_one_source(data, block)))
            ]
        )
        known = in_set.picture.isin(others.picture) | in_set.patient_key.isin(others.patient_key[same].dropna())
        shared = in_set.group.isin(in_set.group[known])
        if shared.all():
            raise DrLabError(
                f"Every image of the set '{name}' is also in another set, or is of a patient who is. "
                "Give it patients of its own."
            )
        if data and data.same_patients is None:
            doubtful = ~shared & in_set.patient_key.isin(others.patient_key.dropna())
            manifest.ids_in_other_sets = in_set.patient_key[doubtful].nunique()
        reasons = pd.Series("", in_set.listed_at).mask(shared.to_numpy(), IN_ANOTHER_SET)
        manifest.leave_out(reasons.reindex(manifest.rows.index))
        gone[in_set.index[shared]] = True
    return rows[~gone].reset_index(drop=True)

"""Subgroups, such as by sex or age: a level for each image, from a column of the label table."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from dr_lab.base.columns import MISSING
from dr_lab.base.errors import DrLabError, Faults
from dr_lab.data.sources.table_files import normal

MOST_LEVELS = 30
MOST_UNBINNED = 5  # a column with no more numbers than this holds codes, such as 0 and 1
_MISSING_WORDS = ("", "unknown", "missing", "na", "n/a", "nan", "null", "?", "-")


@dataclass(frozen=True)
class Subgroups:
    levels: pd.Series  # categorical, in the order of the tables
    numbers: pd.Series | None = None  # if they were binned


def subgroups_of(cells: pd.Series, where: pd.Series, column: str, cuts: list[float]) -> Subgroups:
    """`where` names each row. Without `cuts`, numbers are cut into thirds."""
    words = cells.fillna("").map(normal).str.rstrip(".")
    known = words[~words.isin(_MISSING_WORDS) | (words.eq("-") & words.eq("+").any())]
    if known.empty:
        raise DrLabError(f"subgroups: the column '{column}' is empty. Name another.")
    with_points = known.str.replace(r"(?<=\d),(?!\d{3}$)", ".", regex=True)  # 1,234 could be either, so it is neither
    numbers = pd.to_numeric(with_points, errors="coerce").astype(float).where(np.isfinite)
    if cuts or (numbers.nunique() > MOST_UNBINNED and numbers.notna().mean() > 0.5):
        faults = Faults()
        for row in numbers.index[numbers.isna()]:
            faults.add(
                f"Values of '{column}' that are no numbers. Correct or empty them", f"{where[row]}: {cells[row]}"
            )
        faults.raise_if_any()
        return Subgroups(_with_missing(_binned(numbers, cuts or _thirds(numbers)), cells.index), numbers)
    # Each level is spelt as it most often is, and 1.0 is 1.
    keys = known.mask(numbers.notna(), numbers.map("{:.15g}".format))
    if keys.nunique() > MOST_LEVELS:
        raise DrLabError(
            f"subgroups: the column '{column}' has {keys.nunique():,} different values, and the limit is "
            f"{MOST_LEVELS}. Merge some in the table, or if they are numbers, remove their units."
        )
    spelt = cells[known.index].groupby(keys).transform(lambda spellings: spellings.mode()[0])
    return Subgroups(_with_missing(spelt.astype("category"), cells.index))


def _thirds(numbers: pd.Series) -> list[float]:
    cuts = np.unique(np.quantile(numbers, (1 / 3, 2 / 3), method="higher"))
    return cuts[cuts > numbers.min()].tolist() or [numbers[numbers > numbers.min()].min()]


def _binned(numbers: pd.Series, cuts: list[float]) -> pd.Series:
    between = [f"{low:g} to under {high:g}" for low, high in pairwise(cuts)]
    names = [f"under {cuts[0]:g}", *between, f"{cuts[-1]:g} or more"]
    return pd.cut(numbers, [-np.inf, *cuts, np.inf], right=False, labels=names, ordered=False).cat.set_categories(names)


def _with_missing(levels: pd.Series, index: pd.Index) -> pd.Series:
    return levels.reindex(index).cat.add_categories(MISSING).fillna(MISSING).cat.remove_unused_categories()

"""The CSV files that dr-lab writes. Text in them cannot become a spreadsheet formula."""

import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from dr_lab.files import atomic

TEXT_COLUMNS = (
    *("variant", "backbone", "strategy", "set", "image", "group", "label", "argmax", "tuned"),
    *("positive", "prediction", "metric", "against", "data", "settings"),
)
# A plain number, such as the class -1, is no formula and stays as it is.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)'*\s*[=+\-@\t\r]")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    safe = _map_text(table, lambda text: "'" + text if _FORMULA.match(text) else text)
    with atomic(path) as partial:
        safe.to_csv(partial, index=False, float_format="%.9g")


def read_csv(path: Path) -> pd.DataFrame:
    header = pd.read_csv(path, nrows=0).columns
    table = pd.read_csv(
        path,
        dtype={column: "category" for column in header if column in TEXT_COLUMNS},
        keep_default_na=False,
        na_values={column: [""] for column in header if column not in TEXT_COLUMNS},
    )
    return _map_text(table, lambda text: text[1:] if text[:1] == "'" and _FORMULA.match(text) else text)


def _map_text(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    text = table.select_dtypes(include=["object", "str", "category"])
    return table.assign(
        **{
            name: column.astype("category").cat.rename_categories(lambda value: change(str(value)))
            for name, column in text.items()
        }
    )

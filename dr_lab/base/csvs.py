"""The CSV files that dr-lab writes. Numbers read back exactly, and text cannot become a spreadsheet formula."""

import io
from collections.abc import Callable
from csv import reader
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import csv

from dr_lab.base.columns import SUBGROUP
from dr_lab.standalone.files import FORMULA, as_text

ROWS_FOR_ARROW = 100_000
TEXT_COLUMNS = (
    *("variant", "backbone", "strategy", "set", "image", "group", "label", "argmax", "tuned"),
    *("positive", "prediction", "metric", "against", "data", "settings", "fit", "patient", "column", "subgroup"),
)


def write_csv(path: Path, table: pd.DataFrame) -> None:
    safe = _map_text(table, as_text)
    if len(safe) > ROWS_FOR_ARROW:  # ten times as fast, but it puts quotes around all text
        csv.write_csv(pa.Table.from_pandas(safe, preserve_index=False), path)
    else:
        safe.to_csv(path, index=False)


def read_csv(content: bytes) -> pd.DataFrame:
    header = next(reader([io.BytesIO(content).readline().decode()]), [])
    names = [*TEXT_COLUMNS, *(name for name in header if name.startswith(SUBGROUP))]
    text = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.dictionary(pa.int32(), pa.string())))
    table = csv.read_csv(
        pa.BufferReader(content), convert_options=text, parse_options=csv.ParseOptions(newlines_in_values=True)
    )
    return _map_text(table.to_pandas(), lambda text: text[1:] if text[:1] == "'" and FORMULA.match(text) else text)


def _map_text(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    table = table.copy(deep=False)
    for name, column in table.select_dtypes(include=["str", "category"]).items():
        table[name] = column.astype("category").cat.rename_categories(lambda value: change(str(value)))
    return table

"""Finds a column in the label table, or in a second table that has the same image ids."""

from collections.abc import Callable, Iterator

import pandas as pd

from dr_lab.base.errors import DrLabError, suggestion
from dr_lab.data.sources.columns import image_columns
from dr_lab.data.sources.image_files import bare_id
from dr_lab.data.sources.manifest import Manifest
from dr_lab.data.sources.table_files import Table, normal_column


def named_column(manifest: Manifest, name: str) -> pd.Series:
    """NaN for an image that a second table does not list."""
    if normal_column(name) in map(normal_column, manifest.columns.images):
        return manifest.rows.image
    if normal_column(name) in map(normal_column, manifest.columns.labels):
        return manifest.rows.label
    for title, cells in manifest.other_columns.items():
        if normal_column(title) == normal_column(name):
            return cells
    if joined := joined_column(
        manifest, lambda header: next((x for x in header if normal_column(x) == normal_column(name)), None)
    ):
        return joined[1]
    if not (source := " and ".join(map(str, manifest.tables))):
        raise DrLabError(f"{manifest.nearby.root} has no table with its images and a column '{name}'. Set data.labels.")
    raise DrLabError(f"{source} has no column '{name}'. {suggestion(name, manifest.other_columns.columns)}")


def joined_column(manifest: Manifest, choose: Callable[[list[str]], str | None]) -> tuple[str, pd.Series] | None:
    """The column that `choose` picks from the headers of other tables, and in words, where it is."""
    found, source = pd.Series(index=manifest.rows.index, dtype=str), None
    for table, images in _second_tables(manifest, choose):
        name = str(choose(table.header))
        if (cells := _by_image(manifest, table, images, table.column(name))).notna().any():
            found, source = found.fillna(cells).rename(name), source or f"the column '{name}' of {table.path.name}"
    return (source, found) if source else None


def paired_rows(manifest: Manifest) -> tuple[str, pd.Series] | None:
    """A second table with a row for each patient's two eyes."""
    for table, images in _second_tables(
        manifest, lambda header: "" if len(list(filter(None, header))) != 2 else "rows"
    ):
        if len(images) == 2 and (cells := _by_image(manifest, table, images, table.column(images[0]))).notna().any():
            return f"the pairs of eyes in {table.path.name}", cells
    return None


def _second_tables(manifest: Manifest, is_wanted: Callable[[list[str]], object]) -> Iterator[tuple[Table, list[str]]]:
    nearby = manifest.nearby
    for path in nearby.tables:
        if path not in manifest.tables and (top := nearby.top(path)) and is_wanted(top.header):
            try:
                images = [name for name in manifest.columns.images if top.has(name)] or image_columns(top)
            except DrLabError:  # which of its columns holds the image is in doubt
                continue
            if images:
                yield nearby.read(path), images


def _by_image(manifest: Manifest, table: Table, images: list[str], cells: list[str]) -> pd.Series:
    values: dict[str, str] = {}
    for column in images:
        for number, image, cell in zip(table.rows, map(bare_id, table.column(column)), cells, strict=True):
            if image and cell and values.setdefault(image, cell) != cell:
                raise DrLabError(
                    f"{table.path}, row {number}: {image} is listed twice, with '{values[image]}' and '{cell}'. "
                    "Keep one, or set data.group=none."
                )
    ids, role = manifest.rows.image.map(bare_id), manifest.nearby.role_of(table.path)
    found = ids.map(values).fillna(ids.str.rpartition("/")[2].map(values)).astype("str")
    return found.where(manifest.rows.subset.isin(("", role))) if role else found  # subsets may number their files alike

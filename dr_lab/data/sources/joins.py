"""Finds a column in the label table, or in a second table that has the same image ids."""

from collections.abc import Callable, Iterator

import pandas as pd

from dr_lab.base.errors import DrLabError, suggestion
from dr_lab.data.sources.columns import image_columns
from dr_lab.data.sources.image_files import bare_id
from dr_lab.data.sources.listing import Listing
from dr_lab.data.sources.tables import Table, normal_column


def named_column(listing: Listing, name: str) -> pd.Series:
    """NaN for an image that a second table does not list."""
    if normal_column(name) in map(normal_column, listing.columns.images):
        return listing.rows.image
    if normal_column(name) in map(normal_column, listing.columns.labels):
        return listing.rows.label
    for title, cells in listing.other_columns.items():
        if normal_column(title) == normal_column(name):
            return cells
    if joined := joined_column(
        listing, lambda header: next((x for x in header if normal_column(x) == normal_column(name)), None)
    ):
        return joined[1]
    if not (source := " and ".join(map(str, listing.tables))):
        raise DrLabError(f"{listing.nearby.root} has no table with its images and a column '{name}'. Set data.labels.")
    raise DrLabError(f"{source} has no column '{name}'. {suggestion(name, listing.other_columns.columns)}")


def joined_column(listing: Listing, choose: Callable[[list[str]], str | None]) -> tuple[str, pd.Series] | None:
    """The column that `choose` picks from the headers of other tables, and in words, where it is."""
    found, source = pd.Series(index=listing.rows.index, dtype=str), None
    for table, images in _second_tables(listing, choose):
        name = str(choose(table.header))
        if (cells := _by_image(listing, table, images, table.column(name))).notna().any():
            found, source = found.fillna(cells).rename(name), source or f"the column '{name}' of {table.path.name}"
    return (source, found) if source else None


def paired_rows(listing: Listing) -> tuple[str, pd.Series] | None:
    """A second table with a row for each patient's two eyes."""
    for table, images in _second_tables(listing, lambda header: "" if len(list(filter(None, header))) != 2 else "rows"):
        if len(images) == 2 and (cells := _by_image(listing, table, images, table.column(images[0]))).notna().any():
            return f"the pairs of eyes in {table.path.name}", cells
    return None


def _second_tables(listing: Listing, is_wanted: Callable[[list[str]], object]) -> Iterator[tuple[Table, list[str]]]:
    nearby = listing.nearby
    for path in nearby.tables:
        if path not in listing.tables and (top := nearby.top(path)) and is_wanted(top.header):
            try:
                images = [name for name in listing.columns.images if top.has(name)] or image_columns(top)
            except DrLabError:  # which of its columns holds the image is in doubt
                continue
            if images:
                yield nearby.read(path), images


def _by_image(listing: Listing, table: Table, images: list[str], cells: list[str]) -> pd.Series:
    values: dict[str, str] = {}
    for column in images:
        for number, image, cell in zip(table.rows, map(bare_id, table.column(column)), cells, strict=True):
            if image and cell and values.setdefault(image, cell) != cell:
                raise DrLabError(
                    f"{table.path}, row {number}: {image} is listed twice, with '{values[image]}' and '{cell}'. "
                    "Keep one, or set data.group=none."
                )
    ids, role = listing.rows.image.map(bare_id), listing.nearby.role_of(table.path)
    found = ids.map(values).fillna(ids.str.rpartition("/")[2].map(values)).astype("str")
    return found.where(listing.rows.part.isin(("", role))) if role else found  # parts may number their files alike

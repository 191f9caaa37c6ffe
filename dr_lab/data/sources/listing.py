"""Recognises a data set's layout and lists its rows, with labels still as they were typed."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import pandas as pd

from dr_lab.base.errors import DrLabError, suggestion
from dr_lab.config.data import Data
from dr_lab.data.sources import columns, layouts
from dr_lab.data.sources.image_files import bare_id, visible, walk_images
from dr_lab.data.sources.layouts import LAYOUTS, Layout, Source
from dr_lab.data.sources.medmnist import unpack_medmnist
from dr_lab.data.sources.tables import TABLE_SUFFIXES, Table, normal, normal_column, read_list, read_table

LEVELS_SEARCHED = 4
ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Listing:
    """`rows` has image, label, patient, part and where (for messages); then a path, or a folder to search."""

    layout: Layout
    rows: pd.DataFrame


def list_rows(data: Data, root: Path) -> Listing:
    if not root.exists():
        raise DrLabError(f"{root} does not exist. Check data.root.")
    if data.layout and data.layout not in LAYOUTS:
        raise DrLabError(f"data.layout: unknown layout '{data.layout}'. {suggestion(data.layout, LAYOUTS)}")
    wanted = [LAYOUTS[data.layout]] if data.layout else list(LAYOUTS.values())
    if root.is_file() and root.suffix != ".npz":
        raise DrLabError(f"{root} is a file. Set data.root to the data's folder, and data.labels to its table.")

    nearby = [root] if root.is_file() else list(_near_top(root))
    if data.labels:
        return _given_table(data, data.labels, root, wanted, nearby)
    for layout in wanted:
        if tables := _tables_of(layout, data, nearby):
            return Listing(layout, pd.concat([_table_rows(layout, data, *found, root, nearby) for found in tables]))
    archives = [path for path in nearby if path.suffix == ".npz" and root in (path, path.parent)]
    if (not data.layout or data.layout.endswith("mnist")) and (archive := _only(root, archives, "data.root")):
        layout = layouts.RETINAMNIST if archive.name.startswith("retinamnist") else layouts.MEDMNIST
        return Listing(wanted[0] if data.layout else layout, _folder_rows(unpack_medmnist(archive), data))
    if layouts.TABLE in wanted:
        own = [path for path in nearby if path.parent == root and path.suffix.lower() in TABLE_SUFFIXES]
        if table := _only(root, [path for path in own if path.suffix.lower() != ".txt"], "data.labels"):
            return _given_table(data, table, root, wanted, nearby)
    if layouts.FOLDERS in wanted:
        return Listing(layouts.FOLDERS, _folder_rows(data.images or root, data))
    raise DrLabError(f"{root} holds no table of the {data.layout} layout. Name it with data.labels.")


def _only(root: Path, paths: list[Path], key: str) -> Path | None:
    if len(paths) > 1:
        raise DrLabError(
            f"{root} holds {', '.join(path.name for path in paths)}. Choose the one with the labels with {key}, "
            "or set data.layout=folders for a folder per class."
        )
    return paths[0] if paths else None


def _near_top(folder: Path, levels: int = LEVELS_SEARCHED) -> Iterator[Path]:
    """Folders, tables and archives in the first few levels."""
    for path in visible(folder):
        if path.suffix.lower() in (*TABLE_SUFFIXES, ".npz"):
            yield path
        elif path.is_dir() or path.name.lower().endswith("_metadata"):
            yield path
            if levels > 1 and path.is_dir():
                yield from _near_top(path, levels - 1)


def _named(paths: list[Path], pattern: str | None, kind: Callable[[Path], bool]) -> list[Path]:
    found = [path for path in paths if pattern and fnmatchcase(path.name.lower(), pattern) and kind(path)]
    return [path for path in found if len(path.parts) == min(len(other.parts) for other in found)]


def _tables_of(layout: Layout, data: Data, nearby: list[Path]) -> list[tuple[Source, Table]]:
    found = []
    for source in layout.sources:
        paths = _named(nearby, source.table, Path.is_file)
        tables = [table for path in paths if (table := _read_as(layout, path, data))]
        if tables:
            _only(tables[0].path.parent, [table.path for table in tables], "data.labels")
            found.append((source, tables[0]))
    return found


def _read_as(layout: Layout, path: Path, data: Data) -> Table | None:
    """The table, if it has this layout's columns."""
    if layout.headerless:
        start = path.read_bytes()[:500].lower() if path.suffix.lower() == ".txt" else b""
        is_list = re.search(rb"\.\w+ (positive|negative|normal|pneumonia|covid-19) \w+\s", start)
        return read_list(path, layout.headerless) if is_list else None
    names = {normal_column(name) for name in (layout.image, layout.label) if name}
    table = read_table(path, names.issubset, data.sheet)
    fits = all(map(table.has, names)) and (not layout.one_hot or columns.is_one_hot(table, str(layout.image)))
    return table if fits else None


def _given_table(data: Data, path: Path, root: Path, wanted: list[Layout], nearby: list[Path]) -> Listing:
    for layout in wanted:
        source = next((s for s in layout.sources if fnmatchcase(path.name.lower(), s.table)), None)
        # Columns as plain as `image` and `level` tell a layout only together with the file's name.
        is_candidate = layout.sources and (source or data.layout or layout.image != "image")
        if is_candidate and path.is_file() and (table := _read_as(layout, path, data)):
            source = source or Source(path.name, layout.sources[0].images if len(layout.sources) == 1 else None)
            return Listing(layout, _table_rows(layout, data, source, table, root, nearby))
    table = read_table(path, lambda cells: columns.could_be_header(cells, data), data.sheet)
    layout = columns.guess(table, data)
    if data.layout:
        layout = replace(wanted[0], image=layout.image, label=layout.label, group=None, group_table=None)
    return Listing(layout, _table_rows(layout, data, Source(path.name), table, root, nearby))


def _table_rows(
    layout: Layout, data: Data, source: Source, table: Table, root: Path, nearby: list[Path]
) -> pd.DataFrame:
    image = data.image or str(layout.image)
    label = data.label or layout.label
    rows = pd.DataFrame(
        {
            "image": table.column(image),
            "label": table.column(label) if label else columns.one_hot_labels(table, image),
            "where": [f"{table.path.name}, row {number}" for number in table.rows],
        },
        dtype=str,
    )
    rows["part"] = table.column(data.split) if data.split else source.part or ""
    rows["folder"] = str(data.images or next(iter(_named(nearby, source.images, Path.is_dir)), root))
    if layout.group_table and not (data.group or data.group_pattern):
        groups: dict[str, str] = {}
        for path in _named(nearby, layout.group_table, Path.is_file):
            other = read_table(path, {normal_column(image)}.issubset)
            if other.has(str(layout.group)):
                groups |= dict(zip(other.column(image), other.column(str(layout.group)), strict=True))
        if groups:
            rows["patient"] = [groups.get(name) or None for name in rows.image]
    elif group := _group_column(layout, data, table, (image, label)):
        rows["patient"] = table.column(group)
    return _with_pattern(rows, data.group_pattern or layout.group_pattern)


def _group_column(layout: Layout, data: Data, table: Table, taken: tuple[str | None, ...]) -> str | None:
    if data.group or data.group_pattern or layout.group_pattern:
        return data.group
    # A patient column that nobody pointed out would otherwise put one patient on both sides of a split.
    return layout.group or columns.usual(table, "group", (*taken, data.split))


def _folder_rows(root: Path, data: Data) -> pd.DataFrame:
    for key in ("image", "label", "group", "split"):
        if getattr(data, key):
            raise DrLabError(f"data.{key} names a column, but {root} has no label table. Set data.labels.")
    files = [file.split("/") for file in walk_images(root)]
    tops = {normal(file[0]) for file in files if len(file) > 1}
    has_parts = bool(tops & ROLES.keys())
    if has_parts and (others := tops - ROLES.keys()):
        raise DrLabError(
            f"{root} has {', '.join(sorted(others))} beside train, val or test folders. "
            "Set data.images to the folder that holds only classes, or only parts."
        )
    if not files:
        raise DrLabError(f"{root} holds no images. Check data.root.")
    depth = int(has_parts)
    rows = pd.DataFrame({"image": ["/".join(file) for file in files]}, dtype=str)
    # Segmentation masks often lie beside the pictures of a class. Like loose files, they have no label.
    rows["label"] = [
        file[depth] if len(file) > depth + 1 and "masks" not in map(normal, file[:-1]) else "" for file in files
    ]
    if len(set(rows.label) - {""}) < 2:
        raise DrLabError(
            f"{root} has neither a known layout nor a folder for each of two or more classes. "
            "Name the label table with data.labels; `dr-lab list` shows the known layouts."
        )
    rows["part"] = [file[0] if has_parts and len(file) > 1 else "" for file in files]
    rows["where"] = root.name
    rows["path"] = f"{root}/" + rows.image
    return _with_pattern(rows, data.group_pattern)


def _with_pattern(rows: pd.DataFrame, pattern: str | None) -> pd.DataFrame:
    if pattern and "patient" not in rows:
        search = re.compile(pattern, re.IGNORECASE).search
        matches = [search(bare_id(image).rpartition("/")[2]) or search(image) for image in rows.image]
        rows["patient"] = [match.group(1) or "" if match else "" for match in matches]
    return rows

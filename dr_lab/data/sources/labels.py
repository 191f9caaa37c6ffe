"""Turns labels as they were typed into classes."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import pandas as pd

from dr_lab.base.classes import Classes
from dr_lab.base.errors import DrLabError, Faults, suggestion
from dr_lab.config.data import Data
from dr_lab.data.sources.layouts import Layout
from dr_lab.data.sources.positive import healthy_classes, means_health
from dr_lab.data.sources.table_files import normal, normal_column

_WHOLE_NUMBER = re.compile(r"\+?(-?)0*(\d+)([.,]0{1,2}|[.,]?0*e\+?0+)?")
_NO_ANSWER = ("?", "-", "na", "n/a", "#n/a", "nan", "null", "unlabeled", "unlabelled", "unknown", "todo")
NO_CLASS = ("neither", "none of these")  # of a row of zeros, under two columns and under more


@functools.lru_cache(4096)
def label_key(label: str) -> str:
    """`2`, `2.0` and `02` are one label; so are `Mild` and `mild `."""
    key = normal(label)
    key = listed[1] if (listed := re.fullmatch(r"\[['\"]([^'\"]+)['\"]\]", key)) else key  # a Python list of one
    number = _WHOLE_NUMBER.fullmatch(key)
    return number.group(1) + number.group(2) if number else key


def findings_in(label: str) -> list[str]:
    """`A|B`, `A; B` and `['A', 'B']` are two."""
    if re.fullmatch(r"[\d\s.,+eE\[\]-]*", label):  # a decimal comma, or a list of flags
        return [label]
    return [name for part in re.split(r"[|;,]", label) if (name := part.strip(" []'\""))]


def absence_of(finding: str) -> str:
    """The class of the images without it."""
    return "any other finding" if means_health(finding) else f"no {finding}"


def pick(wanted: Iterable[str], names: Sequence[str], key: str) -> tuple[str, ...]:
    """The classes that a setting names, in the classes' own order and spelling."""
    by_key = {label_key(name): name for name in names}
    for name in wanted:
        if label_key(name) not in by_key:
            raise DrLabError(f"{key}: '{name}' is not a class. {suggestion(name, names)}")
    return tuple(name for known, name in by_key.items() if known in map(label_key, wanted))


def assign_classes(
    rows: pd.DataFrame, data: Data, layout: Layout, column: str, faults: Faults
) -> tuple[pd.DataFrame, Classes]:
    """Adds `target`, the class's number, and `left_out`, the reason why a row has none."""
    if (data.label or data.findings) and normal_column(column) != normal_column(layout.label or ""):
        layout = Layout(layout.name)  # what the layout knows is about another column
    renamed = {label_key(old): new for old, new in data.map.items()}
    labels = pd.Series([renamed.get(label_key(label), label) for label in rows.label], rows.index, dtype=str)
    ignored = set(map(label_key, data.ignore))
    is_ignored = rows.label.map(label_key).isin(ignored) | labels.map(label_key).isin(ignored)
    left_out = (
        pd.Series("", rows.index)
        .mask(labels == "", "no label")
        .mask(is_ignored, "label " + rows.label.replace("", "(empty)") + " ignored")
    )
    kept = labels[left_out == ""]

    _check_single_findings(kept, data)
    if data.findings and set(kept) == {absence_of(data.findings[0])}:
        raise DrLabError(f"data.findings: no image has '{data.findings[0]}'. Without that key, the error lists them.")
    names = _names(kept, data, layout, ignored)
    numbers = {label_key(name): number for number, name in enumerate(names)}
    target = kept.map(label_key).map(numbers).reindex(rows.index)
    for row in rows[target.isna() & (left_out == "")].itertuples():
        faults.add(
            f"Labels that are not among the classes {', '.join(names)}. "
            "Correct them, or use data.classes, data.map or data.ignore",
            f"{row.where}: {row.image} has '{row.label}'",
        )
    left_out = left_out.mask(target.isna() & (left_out == ""), "unknown label")
    ordinal = layout.ordinal if data.ordinal is None else data.ordinal
    if ordinal and not data.classes and (len(names) > 2 or not data.positive) and not all(map(_is_number, names)):
        raise DrLabError(f"Ordered classes need their order: list {', '.join(names)} in data.classes.")
    positive = _positive(names, ordinal, data, layout, column)
    return rows.assign(target=target.fillna(-1).astype(int), left_out=left_out), Classes(names, positive, ordinal)


def _is_number(label: str) -> bool:
    return re.fullmatch(r"-?\d+(\.\d+)?", label_key(label)) is not None


def _names(labels: pd.Series, data: Data, layout: Layout, ignored: set[str]) -> tuple[str, ...]:
    if data.classes:
        names = data.classes
        if len(set(map(label_key, names))) < len(names):
            raise DrLabError("data.classes: two classes differ only in spelling. List each once.")
    elif layout.classes and not data.map:
        names = [name for name in layout.classes if name not in ignored]
    else:
        spellings: dict[str, str] = {}
        for label, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0])):
            spellings.setdefault(label_key(label), label_key(label) if _is_number(label) else label)
        found = [name for key, name in spellings.items() if key not in _NO_ANSWER]
        found = ["0", "1"] if set(found) == {"-1", "0", "1"} else found  # -1 is usually `uncertain`
        numeric = sorted(filter(_is_number, found), key=float)
        # Among grades, a word such as `ungradable` is no class until the user says so.
        names = numeric if len(numeric) >= 2 and not data.map else sorted(found, key=normal)
        names = numeric if len(numeric) == len(names) else names
    return tuple(names)


def _positive(names: tuple[str, ...], ordinal: bool, data: Data, layout: Layout, column: str) -> tuple[str, ...]:
    """Empty if nothing says which classes mean disease."""
    if data.positive:
        positive = pick(data.positive, names, "data.positive")
        if len(positive) == len(names) > 1:
            raise DrLabError("data.positive lists every class. Leave out those that are negative.")
        return positive
    if data.findings and set(names) == {data.findings[0], f"no {data.findings[0]}"}:
        return (data.findings[0],)
    known = tuple(name for name in names if label_key(name) in map(label_key, layout.positive))
    if 0 < len(known) < len(names) and not data.map:
        return known
    healthy = healthy_classes({name: label_key(name) for name in names}, column, NO_CLASS)
    if 0 < len(healthy) < len(names):
        return tuple(name for name in names if name not in healthy)
    return names[1:] if ordinal else ()


def _check_single_findings(labels: pd.Series, data: Data) -> None:
    counts = Counter(labels)
    findings = {label: findings_in(label) for label in counts}
    uses = Counter(finding for named in findings.values() for finding in named)
    joined = [
        label for label, named in findings.items() if len(named) > 1 and all(uses[x] > 1 or "|" in label for x in named)
    ]
    joined = [label for label in joined if "|" in label or any([x] in findings.values() for x in findings[label])]
    if joined and not (data.classes or data.findings):
        images = Counter(finding for label, named in findings.items() for finding in named * counts[label])
        raise DrLabError(
            f"Labels such as '{joined[0]}' hold several findings, and a run takes one label an image. "
            "Name one finding to tell from the rest, with data.findings=NAME: "
            f"{', '.join(f'{name} ({count:,} of {len(labels):,})' for name, count in images.most_common(30))}. "
            "If each combination is a class, list them in data.classes."
        )

"""Makes the paths in an experiment absolute.

Each is relative to the place where it was written, except those that follow a `root`: `labels`, `images`, and any
that starts with $DATA/. A sweep may change the root, so there they stay as they were written until a variant is made.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dr_lab.base.errors import DrLabError
from dr_lab.config.training import LOCAL

MAX_DEPTH = 30
MAX_VALUES = 1_000_000
BESIDE_DATA = "$DATA/"  # starts a path that is relative to data.root
_DATA_BLOCKS = (("data",), ("external", "*"), ("also_train_on", "*"), ("pretrain", "data"))
_PATH_KEYS = (("output",), ("monitor",), ("blends", "*", "*", "run"), *((*block, "root") for block in _DATA_BLOCKS))
_BELOW_ROOT = ("labels", "images")


class _Written(NamedTuple):
    text: str
    beside: Path | None  # what it means if it is not in the root


def nested(dotted_key: str, value: Any) -> dict[str, Any]:
    if dotted_key.count(".") >= MAX_DEPTH:
        raise DrLabError(f"'{dotted_key[:60]}...' is nested over {MAX_DEPTH} deep. No setting needs that.")
    for key in reversed(dotted_key.split(".")):
        value = {key: value}
    return value


def _matches(given: Any, keys: tuple[str, ...]) -> Iterable[tuple[dict[str, Any], str]]:
    """Each (block, key) that the pattern of keys reaches and that holds a value."""
    if isinstance(given, list) and keys[0] == "*":
        for item in given:
            yield from _matches(item, keys[1:])
    elif isinstance(given, dict):
        for key in list(given) if keys[0] == "*" else keys[:1]:
            if len(keys) > 1:
                yield from _matches(given.get(key), keys[1:])
            elif given.get(key) is not None:
                yield given, key


def _below_root(given: dict[str, Any], data_block: tuple[str, ...]) -> Iterator[tuple[dict[str, Any], Any, Any]]:
    """Each data block, with the holder and key of one of its paths. `labels` may be a list."""
    for block, key in [found for name in _BELOW_ROOT for found in _matches(given, (*data_block, name))]:
        if isinstance(block[key], list):
            yield from ((block, block[key], index) for index in range(len(block[key])))
        else:
            yield block, block, key


def _layers(given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The experiment, then each value of a sweep in its place in an experiment. Changes to one are written back."""
    yield given
    for grid, key in _matches(given, ("sweep", "grid", "*")):
        values = grid[key] = grid[key] if isinstance(grid[key], list) else [grid[key]]
        for index, value in enumerate(values):
            yield (layer := nested(str(key), value))
            for name in str(key).split("."):
                layer = layer[name]
            values[index] = layer


def unshared(given: Any) -> Any:
    """A copy in which no block stands twice, as after a YAML alias, since its paths would be anchored twice."""
    values = itertools.count()

    def copy(value: Any, depth: int) -> Any:
        if depth > 2 * MAX_DEPTH or next(values) > MAX_VALUES:
            raise DrLabError("The experiment contains itself, or is far too deep or too large.")
        if isinstance(value, Mapping):
            return {key: copy(item, depth + 1) for key, item in value.items()}
        return [copy(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value

    return copy(given, 0)


def anchored(given: dict[str, Any], folder: Path) -> dict[str, Any]:
    def absolute(value: Any) -> Path:
        try:
            return (folder / Path(str(value)).expanduser()).resolve()
        except (RuntimeError, ValueError, OSError) as error:
            raise DrLabError(f"{str(value)[:200]!r} is no path here ({error}). Write it out in full.") from None

    def written(block: dict[str, Any], value: Any) -> _Written:
        """One that lies in the root that it was written with belongs to that root, and moves with it."""
        beside, text, root = absolute(value), Path(str(value)).expanduser(), Path(block.get("root") or "")
        if root.is_absolute() and not text.is_absolute() and (root / text).exists():
            return _Written(str(text), None)
        if root.is_absolute() and beside.is_relative_to(root) and (text.is_absolute() or beside.exists()):
            return _Written(str(beside.relative_to(root)), None)
        return _Written(str(text), beside)

    def with_absolute_models(value: Any) -> Any:
        if isinstance(value, dict):
            return {with_absolute_models(key): with_absolute_models(item) for key, item in value.items()}
        if isinstance(value, str) and value.startswith(LOCAL):
            kind, _, path = value.partition(":")
            return f"{kind}:{absolute(path)}"
        return list(map(with_absolute_models, value)) if isinstance(value, list) else value

    given = unshared(given)
    for layer in _layers(given):
        for block, key in (found for keys in _PATH_KEYS for found in _matches(layer, keys)):
            if not str(block[key]).startswith(BESIDE_DATA):
                block[key] = str(absolute(block[key]))
        for block, holder, key in (found for data_block in _DATA_BLOCKS for found in _below_root(layer, data_block)):
            holder[key] = written(block, holder[key])
        for block, key in _matches(layer, ("plugins",)):
            plugins = block[key] if isinstance(block[key], list) else [block[key]]
            block[key] = [str(absolute(name)) if str(name).endswith(".py") else name for name in plugins]
        for block, key in _matches(layer, ("backbones",)):
            block[key] = with_absolute_models(block[key])
        for entry in layer["backbones"] if isinstance(layer.get("backbones"), list) else [layer.get("backbones")]:
            for block, key in (*_matches(entry, ("weights",)), *_matches(entry, ("*", "weights"))):
                if block[key] not in ("pretrained", "random"):
                    block[key] = str(absolute(block[key]))
    return given


def _root(block: dict[str, Any], given: dict[str, Any]) -> Path:
    data_root = next((data["root"] for data, _ in _matches(given, ("data", "root"))), "")
    return Path(data_root, str(block["root"]).removeprefix(BESIDE_DATA))


def choose_below_root(given: dict[str, Any]) -> None:
    """`labels` and `images` are looked for in the data's root, or any of a sweep's, then where they were written."""
    for data_block in _DATA_BLOCKS:
        roots = [_root(block, given) for layer in _layers(given) for block, _ in _matches(layer, (*data_block, "root"))]
        for block, holder, key in (found for layer in _layers(given) for found in _below_root(layer, data_block)):
            text, beside = holder[key]
            candidates = [_root(block, given)] if block.get("root") and not given.get("sweep") else roots
            is_below = not beside or (
                candidates and (not beside.exists() or any((root / text).exists() for root in candidates))
            )
            holder[key] = text if is_below else str(beside)


def follow_roots(given: dict[str, Any]) -> None:
    for data, _ in _matches(given, ("data", "root")):
        for block, key in [found for keys in _PATH_KEYS for found in _matches(given, keys)]:
            if not given.get("sweep") or key == "output":
                block[key] = Path(data["root"], str(block[key]).removeprefix(BESIDE_DATA)).resolve()
    for data_block in () if given.get("sweep") else _DATA_BLOCKS:
        for block, holder, key in _below_root(given, data_block):
            holder[key] = Path(block.get("root") or "", holder[key])


def relative_to_roots(given: dict[str, Any]) -> dict[str, Any]:
    """So that a saved experiment, run with another root, reads that root's table and images."""
    for block, holder, key in (found for data_block in _DATA_BLOCKS for found in _below_root(given, data_block)):
        if block.get("root") and Path(holder[key]).is_relative_to(block["root"]):
            holder[key] = Path(holder[key]).relative_to(block["root"]).as_posix()
    return given

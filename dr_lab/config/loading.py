"""Reads an experiment: a shipped name or a YAML file, what it extends, then the overrides."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from dr_lab.config.experiment import Experiment
from dr_lab.config.section import validated
from dr_lab.errors import DrLabError, suggestion

MAX_FILE_BYTES = 1_000_000
BESIDE_DATA = "$DATA/"  # starts a path that is relative to data.root
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the experiments inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "experiments" if (_PACKAGE / "experiments").is_dir() else _PACKAGE.parent / "experiments"
_DATA_BLOCKS = (("data",), ("external", "*"), ("pretrain", "data"))
_PATH_KEYS = (("output",), ("monitor",), ("blends", "*", "*", "run"), *((*block, "root") for block in _DATA_BLOCKS))
_BELOW_ROOT_KEYS = tuple((*block, key) for block in _DATA_BLOCKS for key in ("labels", "images"))


class _Loader(yaml.SafeLoader):
    """Guesses no more than JSON does: `00123` and `no` stay text, and `1e-4` is a number."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes text that either this loader or a standard one would take for something else."""


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(0|[1-9]\d*)",
    "float": r"-?(((0|[1-9]\d*)\.\d*|\.\d+)([eE][-+]?\d{1,2})?|[1-9][eE][-+]?\d{1,2})",
    "merge": r"<<",
}.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"({_pattern})\Z"), None)


def shipped_experiments() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def load_experiment(source: str | Path | Mapping[str, Any], overrides: Iterable[str] = ()) -> Experiment:
    if isinstance(source, Mapping):
        where, name = "experiment", "experiment"
        given = _extended(merged({}, source), Path.cwd(), ())
    else:
        path = _locate(str(source), Path.cwd())
        where, name = str(source), path.stem
        given = _read(path, ())
    for override in overrides:
        given = merged(given, _anchored(_parse_override(override), Path.cwd()))
    given = {"name": name, "data": {}, **given}
    given.setdefault("output", Path("runs", str(given["name"])).absolute())
    _settle_beside_data(given)
    _settle_below_root(given)
    return validated(Experiment, given, where)


def dump_experiment(experiment: Experiment) -> str:
    plain = experiment.model_dump(mode="json")
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DrLabError(f"{path} is over 1 MB, so it is no settings file.")
    given = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(given, dict):
        raise DrLabError(f"{path} must hold `key: value` lines, such as `data: {{root: my_images}}`.")
    return given


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping):
            old = result.get(key)
            value = merged(old if isinstance(old, Mapping) else {}, value)
        result[key] = value
    return result


def nested(dotted_key: str, value: Any) -> dict[str, Any]:
    for key in reversed(dotted_key.split(".")):
        value = {key: value}
    return value


def _locate(source: str, folder: Path) -> Path:
    shipped = shipped_experiments()
    path = folder / Path(source).expanduser()
    if path.is_file():
        return path.resolve()
    if source in shipped:
        return shipped[source]
    raise DrLabError(f"'{source}' is neither a YAML file nor a shipped experiment. {suggestion(source, shipped)}")


def _read(path: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    if path in chain:
        raise DrLabError(f"{path} extends itself. Rename it, or remove its `extends`.")
    return _extended(read_yaml(path), path.parent, (*chain, path))


def _extended(given: dict[str, Any], folder: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    parent = given.pop("extends", None)
    base = _read(_locate(str(parent), folder), chain) if parent else {}
    # A study of its own must not take over its parent's run folder.
    inherited = {key: value for key, value in base.items() if key not in ("name", "description", "output")}
    return merged(inherited, _anchored(given, folder))


def _parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DrLabError(
            f"{where}{line}: {error.problem}. Indent with spaces, and close each bracket and quote."
        ) from None
    except yaml.YAMLError:
        raise DrLabError(f"{where} is not UTF-8 text. Save it as UTF-8.") from None


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise DrLabError(f"'{override}' is no setting. Write key=value, such as evaluation.folds=3.")
    is_literal = key in ("output", "monitor") or key.endswith((".root", ".labels", ".images", ".group_pattern"))
    return nested(key, text if is_literal and text not in ("", "null") else _parse_yaml(text, override))


def _places(given: Any, keys: tuple[str, ...]) -> Iterable[tuple[dict[str, Any], str]]:
    """Each (block, key) that the pattern of keys reaches and that holds a value."""
    if isinstance(given, list) and keys[0] == "*":
        for item in given:
            yield from _places(item, keys[1:])
    elif isinstance(given, dict):
        for key in list(given) if keys[0] == "*" else keys[:1]:
            if len(keys) > 1:
                yield from _places(given.get(key), keys[1:])
            elif given.get(key) is not None:
                yield given, key


def _anchored(given: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes paths absolute, since each is relative to the place where it was written."""

    def absolute(value: Any) -> Path:
        return (folder / Path(str(value)).expanduser()).resolve()

    for keys in _PATH_KEYS:
        for block, key in _places(given, keys):
            if not str(block[key]).startswith(BESIDE_DATA):
                block[key] = absolute(block[key])
    for keys in _BELOW_ROOT_KEYS:
        for block, key in _places(given, keys):
            block[key] = (str(block[key]), absolute(block[key]))
    for block, key in _places(given, ("plugins",)):
        plugins = block[key] if isinstance(block[key], list) else [block[key]]
        block[key] = [str(absolute(name)) if str(name).endswith(".py") else name for name in plugins]
    for entry in given["backbones"] if isinstance(given.get("backbones"), list) else [given.get("backbones")]:
        for block, key in (*_places(entry, ("weights",)), *_places(entry, ("*", "weights"))):
            if block[key] not in ("pretrained", "random"):
                block[key] = str(absolute(block[key]))
    return given


def _settle_beside_data(given: dict[str, Any]) -> None:
    for data, _ in _places(given, ("data", "root")):
        for block, key in [place for keys in _PATH_KEYS for place in _places(given, keys)]:
            block[key] = Path(data["root"], str(block[key]).removeprefix(BESIDE_DATA)).resolve()


def _settle_below_root(given: dict[str, Any]) -> None:
    """`labels` and `images` are looked for in the data's root, then where they were written."""
    for keys in _BELOW_ROOT_KEYS:
        for block, key in _places(given, keys):
            written, beside = block[key]
            below_root = Path(block.get("root") or beside.parent, written)
            block[key] = beside if beside.exists() and not below_root.exists() else below_root

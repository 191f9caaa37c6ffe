"""YAML that guesses no types."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from dr_lab.base.errors import DrLabError
from dr_lab.config.experiment import Experiment
from dr_lab.config.paths import MAX_DEPTH, relative_to_roots

MAX_FILE_BYTES = 1_000_000


class _TooLargeError(yaml.MarkedYAMLError):
    """Its problem names the fix."""


class _Loader(yaml.SafeLoader):
    """Guesses no more than JSON does: `00123` and `no` stay text, and `1e-4` is a number."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # each one's depth and length, with aliases written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth += 1
        self._check(self._depth, 0, mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.ScalarNode):
            self._extents[node] = 1, len(node.value) + 1
        elif not is_alias:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            depths, lengths = zip((0, 1), *map(self._extents.__getitem__, children), strict=True)
            self._extents[node] = max(depths) + 1, sum(lengths)
        elif node not in self._extents:
            raise _TooLargeError(problem="an alias refers to the block that it is in. Remove it", problem_mark=mark)
        self._check(*self._extents[node], mark)
        return node

    def _check(self, depth: int, length: int, mark: Any) -> None:
        if depth > MAX_DEPTH:
            problem = f"blocks and lists are nested over {MAX_DEPTH} deep. No setting needs that"
            raise _TooLargeError(problem=problem, problem_mark=mark)
        if length > MAX_FILE_BYTES:
            problem = "with its aliases written out, it is over 1 MB. Use fewer aliases"
            raise _TooLargeError(problem=problem, problem_mark=mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# The standard tags for bytes, dates and sets give values that no setting takes.
_Loader.yaml_constructors = {
    tag: make
    for tag, make in yaml.SafeLoader.yaml_constructors.items()
    if not str(tag).endswith(("binary", "timestamp", "set", "omap", "pairs"))
}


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


def dump_experiment(experiment: Experiment) -> str:
    plain = relative_to_roots(experiment.model_dump(mode="json"))
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DrLabError(f"{path} is over 1 MB, so it is no settings file.")
    given = parse_yaml(path.read_bytes(), str(path), "Indent with spaces, and close each bracket and quote.")
    if not isinstance(given, dict):
        raise DrLabError(f"{path} must hold `key: value` lines, such as `data: {{root: my_images}}`.")
    return given


def parse_yaml(text: str | bytes, where: str, fix: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DrLabError(
            f"{where}{line}: {error.problem}. {'' if isinstance(error, _TooLargeError) else fix}".strip()
        ) from None
    except (ValueError, KeyError, AttributeError):  # what PyYAML makes of `!!int x`, or of thousands of digits
        raise DrLabError(f"{where}: a value does not fit its type. Put quotes around it, with no `!!` tag.") from None
    except yaml.YAMLError:
        raise DrLabError(f"{where} is not UTF-8 text. Save it as UTF-8.") from None

"""The variants of a sweep: the experiment, once for each combination of the varied keys."""

import copy
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

from dr_lab.base.errors import DrLabError
from dr_lab.base.grid import grid_point, grid_size, sample_grid
from dr_lab.config.experiment import Experiment, Sweep
from dr_lab.config.loading import experiment_of, merged
from dr_lab.config.paths import nested
from dr_lab.config.section import listed_or_empty

MAX_VARIANTS = 1000
BEST = "best"
# One report needs one question, so what is measured cannot vary.
_FIXED = (
    *("name", "output", "sweep", "wandb", "evaluation.metric", "evaluation.score", "evaluation.margin"),
    *(
        "evaluation.at_specificity",
        "evaluation.at_prevalence",
        "evaluation.per_patient",
    ),
    *("training.devices", "training.nodes", "training.accelerator"),
)
# A list of what W&B may see, so that a new key that holds ids or paths stays at home.
_PUBLIC_KEY = re.compile(
    r"(head|training|inference|evaluation|preprocess|augmentation|strategies|backbones)(\..*)?|pretrain\.(?!data)\w+"
    r"|data\.(duplicates|skip_broken|synthetic\.\w+)"
)
_FILE_NAME = re.compile(r"[/\\]|\.[A-Za-z]\w*$")


def expand_sweep(experiment: Experiment) -> dict[str, Experiment]:
    """By name. Outside a sweep there is one, whose name is empty."""
    if not (sweep := experiment.sweep):
        return {"": experiment}
    for key in sweep.grid:
        if any(f"{key}.".startswith(f"{fixed}.") or fixed.startswith(f"{key}.") for fixed in _FIXED):
            raise DrLabError(f"sweep.grid: {key} is shared by all variants, so it cannot vary. Use separate runs.")
    total = grid_size(sweep.grid)
    if total > sys.maxsize:
        raise DrLabError("sweep.grid has too many variants even to sample from. Vary fewer keys.")
    if min(total, sweep.sample or total) > MAX_VARIANTS:
        raise DrLabError(f"sweep.grid has {total:,} variants, over the limit of {MAX_VARIANTS}. Set sweep.sample.")

    variants: dict[str, Experiment] = {}
    for point, shown in zip(_points(sweep), _points(sweep, hide=_holds_ids), strict=True):
        given = experiment.model_dump(mode="json") | {"sweep": None}
        for key, value in reversed(point.items()):
            given = merged(given, nested(key, copy.deepcopy(value)))
        name = name_of(shown)
        names = itertools.chain([name], (f"{name} ({count})" for count in itertools.count(2)))
        try:
            variants[next(name for name in names if name not in variants)] = experiment_of(given, "experiment")
        except DrLabError as error:
            raise DrLabError(f"sweep.grid, at {name}: {error}") from None
    subgroups = [[data.subgroups for data in x.data_blocks.values() if data.subgroups] for x in variants.values()]
    if subgroups.count(subgroups[0]) < len(subgroups):
        raise DrLabError("sweep.grid: subgroups are shared by all variants, so they cannot vary. Use separate runs.")
    _check_roots(list(variants.values()))
    return variants


def public_points(experiment: Experiment) -> list[dict[str, Any]]:
    """Each variant's swept values as W&B may see them, in the order of `expand_sweep`."""
    return _points(experiment.sweep, hide=_is_private) if experiment.sweep else [{}]


def name_of(point: dict[str, Any]) -> str:
    return " ".join(f"{key}={_shown(value)}" for key, value in point.items())


def _points(sweep: Sweep, hide: Callable[[str, Any], bool] = lambda *_: False) -> list[dict[str, Any]]:
    """A key with anything to hide gives each value's place in its list instead, as #1, #2 and so on."""
    grid, total = dict(sweep.grid), grid_size(sweep.grid)
    for key, values in sweep.grid.items():
        if any(hide(*leaf) for leaf in _leaves(key, values)):
            grid[key] = [f"#{place}" for place in range(1, len(values) + 1)]
    return [grid_point(grid, number) for number in sorted(sample_grid(total, sweep.sample or total, sweep.seed))]


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from (leaf for name, item in value.items() for leaf in _leaves(f"{key}.{name}", item))
    elif isinstance(value, list):
        yield from (leaf for item in value for leaf in _leaves(key, item))
    else:
        yield key, value


def _holds_ids(key: str, _: Any) -> bool:
    return key.endswith(".exclude")


def _is_private(key: str, value: Any) -> bool:
    return not _PUBLIC_KEY.fullmatch(key) or "/" in key or bool(_FILE_NAME.search(str(value)))


def _check_roots(variants: list[Experiment]) -> None:
    """A variant that is named for one root must not read another's files."""
    for name in {name for variant in variants for name in variant.data_blocks}:
        blocks = [variant.data_blocks[name] for variant in variants if name in variant.data_blocks]
        roots = {block.root for block in blocks if block.root}
        for block in blocks if len(roots) > 1 else ():
            given = [*listed_or_empty(block.labels), *listed_or_empty(block.images)]
            outside = [path for path in given if not path.is_relative_to(block.root or "")]
            if (block.labels and block.images and outside == given) or any(
                path.is_relative_to(root) for path in outside for root in roots
            ):
                raise DrLabError(
                    f"sweep.grid changes the root of '{name}', but the variant in {block.root} would read "
                    f"{' and '.join(map(str, outside))}. Write `labels` and `images` relative to the root."
                )


def _shown(value: Any) -> str:
    """Variant names go into the report, so a path shows only its last part."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_shown(key)}:{_shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_shown, value)) + "]"
    return PurePath(value).name if isinstance(value, str) else str(value)

"""Reads an experiment's list of strategies into the contenders of its comparison."""

import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass
from typing import Any

from dr_lab.base.errors import DrLabError
from dr_lab.config.experiment import BASELINE, FIRST_STRATEGIES, Experiment
from dr_lab.config.section import as_list, name_and_options
from dr_lab.strategies.parts import PARTS
from dr_lab.strategies.plugins import load_plugin
from dr_lab.strategies.sampling import RetrainHead
from dr_lab.strategies.strategy import Strategy, parts_of

MAX_GRID = 1000
Entry = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Contender:
    name: str
    trials: tuple[Strategy, ...]  # one is chosen on inner validation; a repeat is a restart from another seed
    optional: bool = False  # listed by `all`, so skipped where it does not apply


def contenders_of(experiment: Experiment) -> list[Contender]:
    for plugin in experiment.plugins:
        load_plugin(plugin)
    listed = [name_and_options(entry) for entry in experiment.strategies]
    named = {name for name, _ in listed}
    optional = [name for name in PARTS if "all" in named and name not in {*named, RetrainHead.name}]
    entries: list[Entry] = [] if BASELINE in named else [(BASELINE, {})]
    entries += [entry for entry in listed if entry[0] != "all"] + [(name, {}) for name in optional]
    entries.sort(key=lambda entry: entry[0] != BASELINE)

    recipes = dict(zip(_distinct_names(entries), map(_part_entries, entries), strict=True))
    grids = {name: _grid(parts, with_defaults=False) for name, parts in recipes.items()}
    trials = experiment.training.trials or max(map(len, grids.values()))
    contenders = []
    for name, parts in recipes.items():
        # Nobody asked for it by name, and many sets have no positive class.
        needs_positive = name == "fn_penalty" and experiment.strategies == FIRST_STRATEGIES
        grid = grids[name] if len(grids[name]) > 1 or trials == 1 else _grid(parts, with_defaults=True)
        if len(grid) > trials:
            grid = [grid[0], *random.Random(0).sample(grid[1:], trials - 1)]
        contenders.append(
            Contender(name, tuple(itertools.islice(itertools.cycle(grid), trials)), name in optional or needs_positive)
        )

    # With a frozen backbone, `none` is that control already.
    retrains = any(part.retrains_head() for contender in contenders for part in contender.trials[0].parts)
    if retrains and experiment.training.mode == "finetune" and RetrainHead.name not in recipes:
        contenders.append(Contender(RetrainHead.name, (Strategy((RetrainHead(),)),) * trials))
    return contenders


def _distinct_names(entries: list[Entry]) -> list[str]:
    uses = Counter(name for name, _ in entries)
    names = [
        f"{name}({', '.join(f'{key}={value}' for key, value in options.items())})"
        if uses[name] > 1 and options
        else name
        for name, options in entries
    ]
    for name, count in Counter(names).items():
        if count > 1:
            raise DrLabError(f"strategies: {name} is listed twice. Remove one.")
    return names


def _part_entries(entry: Entry) -> list[Entry]:
    name, options = entry
    if "parts" not in options:
        return [entry]
    if name in (BASELINE, *PARTS) or len(options) > 1:
        raise DrLabError(f"strategies: {name}: a combination needs a new name, and `parts` as its only key.")
    try:
        return [name_and_options(part) for part in as_list(options["parts"])]
    except ValueError as error:
        raise DrLabError(f"strategies: {name}: {error}") from None


def _grid(entries: list[Entry], with_defaults: bool) -> list[Strategy]:
    """Every setting of the options written as `{try: [...]}`, and if asked, of each part's own search."""
    axes: dict[tuple[int, str], list[Any]] = {}
    for place, (name, options) in enumerate(entries):
        for key, values in (PARTS[name].search if with_defaults and name in PARTS else {}).items():
            axes[place, key] = list(values)
        for key, value in options.items():
            axes[place, key] = as_list(value["try"]) if isinstance(value, dict) and "try" in value else [value]
    if not 0 < math.prod(map(len, axes.values())) <= MAX_GRID:
        raise DrLabError(f"strategies: {entries[0][0]}: `try` must give 1 to {MAX_GRID} settings.")
    grid = []
    for values in itertools.product(*axes.values()):
        setting = dict(zip(axes, values, strict=True))
        chosen = [
            {name: {key: v for (at, key), v in setting.items() if at == place}}
            for place, (name, _) in enumerate(entries)
        ]
        grid.append(Strategy(parts_of(chosen)))
        if conflict := grid[-1].conflict():
            raise DrLabError(f"strategies: {conflict}. Remove one of them.")
    return grid

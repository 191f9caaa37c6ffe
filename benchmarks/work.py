"""The files and sizes that every contender of the speed benchmark works on."""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path

SIZE, BATCH, FOLDS, SEEDS = 224, 32, 5, (0, 1, 2)


@dataclass(frozen=True)
class Work:
    folder: Path
    backbone: str
    repeats: int
    cores: int
    training_rows: int
    validation_rows: int
    photograph_count: int

    @property
    def small(self):
        return self.folder / "small"

    @property
    def full(self):
        return self.folder / "full"

    @property
    def many(self):
        return self.folder / "many"

    @property
    def photographs(self):
        return sorted(self.full.glob("*.jpg"))[: self.photograph_count]


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def between(moments):
    """The lengths of the epochs after the first, which warms up."""
    return [later - earlier for earlier, later in itertools.pairwise(moments)]

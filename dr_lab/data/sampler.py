"""The one sampler. It deals a strategy's draws into batches, the same on any number of workers or ranks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Draw:
    """Places among the training rows. Copy 0 is the image itself; others are its fixed augmented copies."""

    rows: np.ndarray
    copies: np.ndarray
    in_order: bool = False  # else each pass through it is shuffled

    @classmethod
    def of(cls, rows: np.ndarray, in_order: bool = False) -> Self:
        return cls(rows, np.zeros_like(rows), in_order)


@dataclass(frozen=True)
class Order:
    """What one batch is to hold. It carries its seeds, so no worker needs a random state."""

    rows: np.ndarray
    copies: np.ndarray
    seeds: np.ndarray
    partners: np.ndarray | None = None  # rows to mix in,
    partner_shares: np.ndarray | None = None  # and how much of them
    weight: float = 1.0  # of each row's loss

    def __getitem__(self, part: slice) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: v[part] for name, v in values.items() if isinstance(v, np.ndarray)})  # type: ignore[arg-type]


# Given a generator that is the same in every pass, and one that is new in each. Its length must not vary.
Drawer = Callable[[np.random.Generator, np.random.Generator], Draw]
Mixer = Callable[[int, np.random.Generator], tuple[np.ndarray, np.ndarray]]


@dataclass
class Sampler:
    """Every epoch is `steps` full batches, cut from an endless stream of passes through the draw."""

    draw: Drawer
    steps: int
    batch_size: int
    seed: int
    mix: Mixer | None = None
    epochs_a_round: int | None = None  # each round has a fixed draw of its own
    accumulate: int = 1
    rank: int = 0
    ranks: int = 1
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.steps * self.accumulate

    def one_pass(self, number: int = 0, in_round: int = 0) -> Draw:
        fresh = np.random.default_rng((self.seed, 1, in_round, number))
        draw = self.draw(np.random.default_rng((self.seed, 0, in_round)), fresh)
        order = slice(None) if draw.in_order else fresh.permutation(len(draw.rows))
        return Draw(draw.rows[order], draw.copies[order])

    def whole_epoch(self, epoch: int) -> Order:
        in_round, epoch_in_round = divmod(epoch, self.epochs_a_round or epoch + 1)
        length = self.steps * self.batch_size
        pass_length = len(self.one_pass(0, in_round).rows)
        first, offset = divmod(epoch_in_round * length, pass_length)
        passes = [self.one_pass(first + i, in_round) for i in range(math.ceil((offset + length) / pass_length))]
        rows, copies = np.hstack([(draw.rows, draw.copies) for draw in passes])[:, offset : offset + length]
        rng = np.random.default_rng((self.seed, 2, epoch))
        seeds = rng.integers(2**31, size=length)
        return Order(rows, copies, seeds, *(self.mix(length, rng) if self.mix else (None, None)))

    def __iter__(self) -> Iterator[Order]:
        pieces = self.accumulate * self.ranks
        # DDP and accumulation each average over their pieces, so every row counts 1 / batch_size.
        epoch = replace(self.whole_epoch(self.epoch), weight=pieces / self.batch_size)
        for start in range(0, len(epoch.rows), self.batch_size):
            for piece in range(self.rank, pieces, self.ranks):
                # Not every nth row: balanced batches cycle through the classes, and a piece would get only one.
                yield epoch[start + piece * self.batch_size // pieces : start + (piece + 1) * self.batch_size // pieces]

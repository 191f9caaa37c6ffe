"""A draw: which training images a strategy shows in one pass. Planning reads draws too, so no torch is imported."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Draw:
    """The images of one pass.

    Attributes:
        rows: Integers of shape (drawn,), which index the training images. An index may repeat.
        copies: Integers of the same shape. 0 is the image itself, and 1, 2, ... are its fixed augmented copies.
        in_order: Whether batches take the images in this order. Otherwise each pass is shuffled.

    Example:
        >>> Draw.of(np.array([0, 2, 2])).copies
        array([0, 0, 0])
    """

    rows: np.ndarray
    copies: np.ndarray
    in_order: bool = False

    @classmethod
    def of(cls, rows: np.ndarray, in_order: bool = False) -> Self:
        """A draw of real images, with no augmented copies."""
        return cls(rows, np.zeros_like(rows), in_order)


# It takes a generator that is the same in every pass, and one that is new in each. The draw's length must not vary.
DrawFunction = Callable[[np.random.Generator, np.random.Generator], Draw]


def one_pass(draw: DrawFunction, seed: int, number: int = 0, in_round: int = 0) -> Draw:
    """The pass with this number, in the order in which batches take it."""
    fresh = np.random.default_rng((seed, 1, in_round, number))
    drawn = draw(np.random.default_rng((seed, 0, in_round)), fresh)
    order = slice(None) if drawn.in_order else fresh.permutation(len(drawn.rows))
    return Draw(drawn.rows[order], drawn.copies[order])

"""Balanced-MixUp."""

import numpy as np
from pydantic import Field

from dr_lab.strategies.parts import Mixing, Rows, register
from dr_lab.strategies.sampling import at_shares


@register("balanced_mixup")
class BalancedMixup(Mixing):
    """Mixes into each image a little of an image from a class-balanced draw."""

    alpha: float = Field(0.2, gt=0)
    search = {"alpha": (0.2, 0.1, 0.3)}
    raises_recall = False  # only a sixth of each image is mixed in, which moves little

    def partners(self, rows: Rows, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return at_shares(rows, np.ones(len(rows.classes)), count, rng), rng.beta(self.alpha, 1, count)

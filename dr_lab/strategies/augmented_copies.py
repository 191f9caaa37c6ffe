"""Strategies that bring each class up to the largest with a fixed set of augmented copies."""

from typing import Annotated

import numpy as np
from pydantic import Field

from dr_lab.config.section import Many, Named
from dr_lab.data.draws import Draw
from dr_lab.strategies.parts import Rows, Sampling, register
from dr_lab.strategies.sampling import evenly


def _moved(degrees: float, zoom: float, shift: float) -> Named:
    # No shear or stretch, since a lesion's symmetry matters. The edge is mirrored, or black
    # corners would mark the copies, and with them the rare classes.
    return {
        "Affine": {
            "rotate": [-degrees, degrees],
            "scale": [1 - zoom, 1 + zoom],
            "keep_ratio": True,
            "translate_percent": [-shift, shift],
            "border_mode": 4,
            "p": 1,
        }
    }


class AugmentedCopies(Sampling):
    augmentation: Many[Named]
    up_to: Annotated[int, Field(ge=1, le=10_000_000)] | None = None
    # If only the rare classes had copies, a model could learn to recognise a copy instead of the disease.
    all_classes: bool = True
    version = 2

    def copy_augmentation(self) -> list[Named]:
        return self.augmentation

    def draw(self, rows: Rows, once: np.random.Generator, fresh: np.random.Generator) -> Draw:
        sizes = np.maximum(rows.counts, self.up_to or rows.counts.max())
        pairs = list(zip(rows.by_class(), sizes, strict=True))
        if self.all_classes:  # half of every class is copies
            originals = np.concatenate([evenly(members, size - size // 2, fresh) for members, size in pairs])
            copied = [evenly(members, size // 2, fresh) for members, size in pairs]
            numbers = [1 + np.arange(size // 2) // len(members) for members, size in pairs]
            return Draw(np.concatenate([originals, *copied]), np.concatenate([0 * originals, *numbers]))
        return Draw(
            np.concatenate([evenly(members, size, once) for members, size in pairs]),
            np.concatenate([np.arange(size) // len(members) for members, size in pairs]),
        )


@register("augment_to_balance")
class AugmentToBalance(AugmentedCopies):
    """Adds flipped, brightened and slightly moved copies."""

    augmentation: Many[Named] = [
        "HorizontalFlip",
        "VerticalFlip",
        {"RandomBrightnessContrast": {"brightness_limit": 0, "contrast_limit": 0.2, "p": 1}},
        _moved(degrees=10, zoom=0.05, shift=0.02),
    ]


@register("smote_geometric")
class SmoteGeometric(AugmentedCopies):
    """Adds rotated, zoomed and shifted copies: what imaging papers mean by SMOTE."""

    augmentation: Many[Named] = [_moved(degrees=30, zoom=0.1, shift=0.05)]

"""The principal components of a fold's features, on which heads are solved."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dr_lab.models.heads import ClassificationHead, standardisation
from dr_lab.models.schedule import COMPONENTS
from dr_lab.strategies.parts import Output

MOST_POINTS = 4096  # that they are estimated from


@dataclass(frozen=True)
class Components:
    """A rotation of the standardised features, so a penalty on the weights means the same before and after it."""

    centre: np.ndarray
    scale: np.ndarray
    axes: Tensor  # of shape (width, components)
    variances: Tensor

    @classmethod
    def of(cls, table: np.ndarray, slots: np.ndarray) -> Self:
        """From the features in `table`, where `slots` has the shape (image, view). No label is used."""
        centre, scale = standardisation(table[slots[:, 0]])
        sample = np.sort(np.random.default_rng(0).permutation(slots.ravel())[:MOST_POINTS])
        points = torch.from_numpy((table[sample] - centre) * scale)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            _, spreads, axes = torch.svd_lowrank(points, min(COMPONENTS, *points.shape), niter=1)
        return cls(centre, scale, axes, spreads**2 / len(points))

    def project(self, table: np.ndarray, slots: np.ndarray) -> Tensor:
        """Of shape (*slots.shape, components)."""
        chunks = np.array_split(slots.ravel(), slots.size // MOST_POINTS + 1)
        projected = [torch.from_numpy((table[chunk] - self.centre) * self.scale) @ self.axes for chunk in chunks]
        return torch.cat(projected).view(*slots.shape, len(self.variances))

    def head_of(self, layer: dict[str, Tensor], classes: int, kind: Output) -> ClassificationHead:
        """The head on the original features that equals an output layer with these parameters on the components."""
        weights = {f"output.{name}": (x @ self.axes.T if x.ndim > 1 else x).numpy() for name, x in layer.items()}
        return ClassificationHead.of(
            weights | {"centre": self.centre, "scale": self.scale, "offset": np.zeros(classes)}, kind
        )

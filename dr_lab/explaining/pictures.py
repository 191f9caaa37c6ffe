"""The pictures of the page: the files as they are, and what a model saw, with its map laid over it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import Question
from dr_lab.base.console import progress
from dr_lab.explaining.errors import sides_of
from dr_lab.explaining.run_images import RunImages
from dr_lab.standalone.decoding import decode
from dr_lab.standalone.steps import resized

if TYPE_CHECKING:
    from dr_lab.models.predictor import Predictor

LONGEST_SIDE = 640
FOR_PREDICTION, FOR_LABEL = (255, 120, 0), (0, 170, 255)  # orange and blue, which colour-blind readers tell apart


@dataclass(frozen=True)
class MappedInput:
    pixels: np.ndarray  # after preprocessing
    overlay: np.ndarray | None  # None if the model gives no gradient


def original(images: RunImages, name: str, image: str) -> np.ndarray | None:
    if not (path := images.path_of(name, image)):
        return None
    return _fitted(decode(Path(path).read_bytes(), LONGEST_SIDE, images.intensity).pixels)


def mapped_inputs(
    errors: pd.DataFrame, images: RunImages, question: Question, model_of: Callable[[int], "Predictor"]
) -> dict[int, list[MappedInput]]:
    """By the index of `errors`. `model_of` loads the model behind a value of their column `fold`."""
    from dr_lab.explaining.saliency import prepare_for_maps, saliency_maps

    mapped = {}
    with progress("Saliency maps", len(errors)) as advance:
        for fold, rows in errors.groupby("fold"):
            model = prepare_for_maps(model_of(fold))
            for row in rows.itertuples():
                if path := images.path_of(row.set, row.image):
                    inputs = [batch[0].numpy() for batch in model.preprocess(path)]
                    maps = saliency_maps(model, inputs, *sides_of(question, row.set, row.prediction, row.label))
                    drawn = overlays(inputs, maps) if maps else [None] * len(inputs)
                    mapped[row.Index] = list(map(MappedInput, map(_fitted, inputs), drawn))
                advance(1)
            del model  # before the next is loaded
    return mapped


def overlays(inputs: list[np.ndarray], maps: list[np.ndarray]) -> list[np.ndarray]:
    """Each image in grey, coloured by its map. They share a scale, so a blend's unused member shows no colour."""
    strongest = max(float(abs(one).max()) * one.size for one in maps) or 1
    drawn = []
    for pixels, one in zip(inputs, maps, strict=True):
        grey = 0.75 * cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
        cover = 0.9 * abs(one[..., None]) * one.size / strongest
        colour = np.where(one[..., None] > 0, FOR_PREDICTION, FOR_LABEL)
        drawn.append(_fitted(((1 - cover) * grey + cover * colour).astype(np.uint8)))
    return drawn


def _fitted(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    scale = LONGEST_SIDE / max(height, width)
    return image if scale >= 1 else resized(image, (max(round(scale * height), 1), max(round(scale * width), 1)))

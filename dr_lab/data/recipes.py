"""Recipes: named lists of preprocessing steps."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dr_lab.base.errors import DrLabError, suggestion
from dr_lab.config.data import Intensity, Preprocess
from dr_lab.config.section import name_and_options, validated
from dr_lab.data.steps import (
    STEPS,
    Size,
    Step,
    resized,
)

RECIPES: dict[str, list[Any]] = {
    "plain": ["resize"],
    "fundus": ["crop_eye", "resize"],
    "fundus_otsu": [{"crop_eye": {"threshold": "otsu"}}, {"resize": {"keep_aspect": True}}],
    "threshold": ["grey", "threshold", "resize"],
    "equalize": ["resize", "equalize"],
    "clahe": ["resize", "clahe"],
}


@dataclass(frozen=True)
class Recipe:
    steps: tuple[tuple[str, Step], ...]
    intensity: Intensity = "per_image"

    @classmethod
    def of(cls, settings: Preprocess) -> "Recipe":
        name = settings.recipe or "plain"
        if name not in RECIPES:
            raise DrLabError(f"preprocess.recipe: unknown recipe '{name}'. {suggestion(name, RECIPES)}")
        entries = RECIPES[name] if settings.steps is None else settings.steps
        masked = name == "fundus" if settings.mask is None else settings.mask
        steps = []
        added = [step for step, wanted in (("graham", settings.graham), ("mask", masked)) if wanted]
        for step, options in map(name_and_options, [*entries, *added]):
            if step not in STEPS:
                raise DrLabError(f"preprocess.steps: unknown step '{step}'. {suggestion(step, STEPS)}")
            steps.append((step, validated(STEPS[step], options, f"preprocess.steps: {step}")))
        return cls(tuple(steps), settings.intensity or "per_image")

    def has(self, *names: str) -> bool:
        return any(name in names for name, _ in self.steps)

    @property
    def may_decode_smaller(self) -> bool:
        """Not if a step measures in the original's pixels."""
        names = [name for name, _ in self.steps]
        return "threshold" not in names[: names.index("resize") if "resize" in names else None]

    def __call__(self, image: np.ndarray, size: Size) -> np.ndarray:
        for _, step in self.steps:
            image = step(image, size)
        return image if image.shape[:2] == size else resized(image, size)

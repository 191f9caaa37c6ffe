"""Saliency maps by integrated gradients (Sundararajan et al. 2017), from a blurred copy of the image to the image.

They need only the gradient of the probabilities by the pixels, so one method serves every backbone and head.
"""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from dr_lab.models.predictor import Predictor
from dr_lab.models.spec import Model, Network

STEPS = 8
# Both are shares of the image's side. Blurring keeps the outline and the colours, which a black image would not.
BLUR, SMOOTHING = 10 / 224, 4 / 224


def prepare_for_maps(predictor: Predictor) -> Predictor:
    """A vote has no slope, so flips that vote are averaged instead. The weights need no gradients."""
    predictor.model = _without_votes(predictor.model)
    return predictor.requires_grad_(False)


def _without_votes(model: Model) -> Model:
    if isinstance(model, Network):
        return model.model_copy(update={"inference": model.inference.model_copy(update={"average": "probabilities"})})
    return model.model_copy(update={"members": list(map(_without_votes, model.members))})


def saliency_maps(
    model: Callable[..., Tensor], images: Sequence[np.ndarray], towards: np.ndarray, against: np.ndarray
) -> list[np.ndarray] | None:
    """How much the detail at each pixel adds to the log odds of some classes against others.

    Args:
        model: Takes a batch for each of `images`, as a Predictor does, and gives probabilities.
        images: One image as each of the model's inputs, of shape (height, width, 3) on the scale of 0 to 255.
        towards: Whether each class counts on the positive side.
        against: Whether it counts on the negative side.

    Returns:
        A map of shape (height, width) for each input, or None if the model gives no usable gradient.
    """
    sharp = [torch.tensor(image, dtype=torch.float32) for image in images]
    blurred = [torch.from_numpy(_blurred(image.numpy(), BLUR)) for image in sharp]
    totals = [torch.zeros_like(image) for image in sharp]
    for share in (np.arange(STEPS) + 0.5) / STEPS:  # one at a time, which needs the least memory
        with torch.enable_grad():
            between = [start.lerp(end, share).requires_grad_() for start, end in zip(blurred, sharp, strict=True)]
            [probabilities] = model(*(image[None] for image in between))
            odds = _log_sum(probabilities, towards) - _log_sum(probabilities, against)
            # A plugin may cut its output off from its input.
            slopes = torch.autograd.grad(odds, between, allow_unused=True) if odds.requires_grad else [None]
        for total, slope in zip(totals, slopes, strict=False):
            if slope is None or not slope.isfinite().all():
                return None
            total.add_(slope)
    maps = [(total / STEPS * (end - start)).sum(2) for total, start, end in zip(totals, blurred, sharp, strict=True)]
    return [_blurred(one.numpy(), SMOOTHING) for one in maps] if any(one.any() for one in maps) else None


def _log_sum(probabilities: Tensor, chosen: np.ndarray) -> Tensor:
    return probabilities[torch.from_numpy(chosen)].sum().clamp(min=1e-300).log()


def _blurred(image: np.ndarray, share: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), share * min(image.shape[:2]))

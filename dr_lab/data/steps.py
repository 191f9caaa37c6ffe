"""Preprocessing steps. Each takes and gives an 8-bit RGB image."""

from abc import abstractmethod
from typing import Literal

import cv2
import numpy as np
from pydantic import Field

from dr_lab.config.section import Section

Size = tuple[int, int]


class Step(Section):
    @abstractmethod
    def __call__(self, image: np.ndarray, size: Size) -> np.ndarray: ...


def _crop_to(image: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """Crops to the box around a mask, which may be drawn at a smaller scale."""
    left, top, width, height = cv2.boundingRect(keep.astype(np.uint8))
    if min(width / keep.shape[1], height / keep.shape[0]) < 0.1:  # no picture there; the audit lists it
        return image
    down, across = image.shape[0] / keep.shape[0], image.shape[1] / keep.shape[1]
    return image[
        round(top * down) : round((top + height) * down), round(left * across) : round((left + width) * across)
    ]


def lit_area(image: np.ndarray, otsu: bool = False) -> np.ndarray:
    """A mask, at most 256 px wide, of the largest region that is brighter than the border."""
    scale = min(1, 256 / max(image.shape[:2]))
    small = resized(image, (max(round(image.shape[0] * scale), 1), max(round(image.shape[1] * scale), 1)))
    red, green, blue = cv2.split(small)
    level = cv2.medianBlur(cv2.max(cv2.max(red, green), blue), 3)
    if otsu:
        # On a log scale the border is far from all of the eye, so glare cannot pass for the whole of it.
        logarithm = (np.log1p(np.arange(256).clip(3)) * 45).astype(np.uint8)
        lit = cv2.threshold(logarithm[level], 0, 1, cv2.THRESH_OTSU)[1]
    else:
        border, bright = np.percentile(level[::2, ::2], (3, 75))
        border = min(border, 30)  # a picture that fills its frame has no border to find
        lit = (level > border + max(3, 0.1 * (bright - border))).astype(np.uint8)
    count, regions, stats, _ = cv2.connectedComponentsWithStats(cv2.morphologyEx(lit, cv2.MORPH_OPEN, np.ones((3, 3))))
    return regions == (1 + stats[1:, cv2.CC_STAT_AREA].argmax() if count > 1 else -1)


def resized(image: np.ndarray, size: Size) -> np.ndarray:
    while image.shape[0] >= 2 * max(size[0], 256) and image.shape[1] >= 2 * max(size[1], 256):
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)  # OpenCV's quick case
    shrinks = size[0] <= image.shape[0] or size[1] <= image.shape[1]
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


class Trim(Step):
    """Drops the outer rows and columns whose grey level never passes `level`."""

    level: int = Field(7, ge=0, lt=255)

    def __call__(self, image: np.ndarray, size: Size) -> np.ndarray:
        return _crop_to(image, cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) > self.level)


class CropEye(Step):
    """Crops to the largest lit region."""

    threshold: Literal["border", "otsu"] = "border"

    def __call__(self, image: np.ndarray, size: Size) -> np.ndarray:
        return _crop_to(image, lit_area(image, otsu=self.threshold == "otsu"))


class Resize(Step):
    keep_aspect: bool = False

    def __call__(self, image: np.ndarray, size: Size) -> np.ndarray:
        if not self.keep_aspect:
            return resized(image, size)
        scale = min(size[0] / image.shape[0], size[1] / image.shape[1])
        height, width = (max(round(side * scale), 1) for side in image.shape[:2])
        top, left = (size[0] - height) // 2, (size[1] - width) // 2
        padding = (top, size[0] - height - top), (left, size[1] - width - left), (0, 0)
        return np.pad(resized(image, (height, width)), padding)


class Graham(Step):
    """4·image − 4·blur + 128. `sigma` is in pixels of an image 256 px wide."""

    sigma: float = Field(10, gt=0)

    def __call__(self, image: np.ndarray, size: Size) -> np.ndarray:
        sigma = self.sigma * image.shape[1] / 256
        kernel = cv2.getGaussianKernel(round(6 * sigma) | 1, sigma, cv2.CV_32F)
        blurred = cv2.sepFilter2D(image, cv2.CV_32F, kernel, kernel)  # GaussianBlur is far slower on 8 bits
        return cv2.addWeighted(image, 4, blurred, -4, 128, dtype=cv2.CV_8U)


class Mask(Step):
    """Blacks out all but a centred disc, so that every camera leaves the same outline."""

    radius: float = Field(0.95, gt=0, le=1)

    def __call__(self, image: np.ndarray, size: Size) -> np.ndarray:
        down, across = (np.linspace(-1, 1, side, dtype=np.float32) ** 2 for side in image.shape[:2])
        return cv2.bitwise_and(image, image, mask=(down[:, None] + across <= self.radius**2).view(np.uint8))


class Grey(Step):
    """The plain mean of the channels."""

    def __call__(self, image: np.ndarray, size: Size) -> np.ndarray:
        return cv2.transform(image, np.full((3, 3), 1 / 3))


class AdaptiveThreshold(Step):
    """White where a pixel is above the mean of its window less `offset`."""

    window: int = Field(25, ge=3)
    offset: float = 0

    def __call__(self, image: np.ndarray, size: Size) -> np.ndarray:
        how = cv2.ADAPTIVE_THRESH_MEAN_C, cv2.THRESH_BINARY, self.window | 1, self.offset
        return cv2.merge([cv2.adaptiveThreshold(channel, 255, *how) for channel in cv2.split(image)])


class Equalize(Step):
    """Histogram equalisation of each channel."""

    def __call__(self, image: np.ndarray, size: Size) -> np.ndarray:
        return cv2.merge([cv2.equalizeHist(channel) for channel in cv2.split(image)])


class Clahe(Step):
    """Contrast-limited adaptive equalisation of the lightness."""

    clip_limit: float = Field(2, gt=0)
    tiles: int = Field(8, ge=1, le=64)

    def __call__(self, image: np.ndarray, size: Size) -> np.ndarray:
        lightness, *colour = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2LAB))
        lightness = cv2.createCLAHE(self.clip_limit, (self.tiles, self.tiles)).apply(lightness)
        return cv2.cvtColor(cv2.merge([lightness, *colour]), cv2.COLOR_LAB2RGB)


STEPS: dict[str, type[Step]] = {
    "trim": Trim,
    "crop_eye": CropEye,
    "resize": Resize,
    "graham": Graham,
    "mask": Mask,
    "grey": Grey,
    "threshold": AdaptiveThreshold,
    "equalize": Equalize,
    "clahe": Clahe,
}

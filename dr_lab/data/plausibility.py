"""Signs that a set's images were misread, or are not all images."""

import math

import cv2
import numpy as np
import pandas as pd

from dr_lab.base.errors import Faults

MOST_BLANK = 0.1  # of a set; a few blank photographs are usual, and the audit lists them
FEWEST_MASKS = 0.05


def blank_or_mask(image: np.ndarray) -> tuple[bool, bool]:
    """Blank is one or two grey levels. A mask is a few flat areas, far apart in brightness."""
    step = max(math.isqrt(image.shape[0] * image.shape[1] // 10_000), 1)
    sample = (
        cv2.resize(image, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_NEAREST)
        if min(image.shape[:2]) >= step
        else image
    )
    shares = np.bincount(cv2.cvtColor(sample, cv2.COLOR_RGB2GRAY).ravel(), minlength=256) / (sample.size / 3)
    low, high = np.searchsorted(shares.cumsum(), (0.001, 0.999))
    if high - low <= 2:
        return True, False
    dark, bright = shares[:16].sum(), shares[240:].sum()  # JPEG leaves a few levels around each edge
    is_binary = min(dark, bright) > 4 * (1 - dark - bright)
    return False, bool(is_binary or (np.count_nonzero(shares) <= 6 and high - low > 30))


def check_images(name: str, rows: pd.DataFrame, allowed: list[str], is_deep: bool, faults: Faults) -> None:
    """`rows` has image, path, label, is_blank and is_mask."""
    blank, masks = rows[rows.is_blank], rows[rows.is_mask]
    worst_class = rows.is_blank.groupby(rows.label).mean().max()
    if "blank" not in allowed and len(blank) > 1 and (len(blank) > MOST_BLANK * len(rows) or worst_class > 0.5):
        scale = "Their values may be on another scale than the rest: set preprocess.intensity=per_image. " * is_deep
        for image in blank.image:
            faults.add(
                f"{name}: many images are blank when they are read. {scale}`dr-lab inspect` shows them. "
                "Replace them, list them in data.exclude, or keep them with data.allow=blank",
                image,
            )
    # Where all images are flat, that may be their nature, unless their names say otherwise.
    stand_out = len(masks) < 0.9 * len(rows) or masks.path.str.contains(r"(?i)(?:mask|seg)[^/]*/?[^/]*$").all()
    if "masks" not in allowed and len(masks) > max(1, FEWEST_MASKS * len(rows)) and stand_out:
        for image in masks.image:
            faults.add(
                f"{name}: many images look like segmentation masks. Leave them out with data.images, or with "
                "a pattern such as data.exclude='*_outline'. If they are what you study, set data.allow=masks",
                image,
            )

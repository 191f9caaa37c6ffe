"""Lays one fingerprint over another, and judges whether they show one picture.

A warp is a 2 × 3 affine matrix from the first picture to the second, where both span -0.5 to 0.5.
"""

from typing import NamedTuple

import cv2
import numpy as np

from dr_lab.data.fingerprints import THUMBNAIL_SIDE, fine_pattern, shrunk

# Least correlations; docs/duplicates.md has the errors that they leave.
SAME_PICTURE = 0.75  # of the fine patterns
SAME_FRAME = 0.85  # of the patterns at half the size, which is telling only if no warp was fitted
SAME_SHADING = 0.95  # of the grey levels
COMPRESSED = 0.55  # of the fine patterns, if frame and shading are the same: JPEG erases much of a faint pattern
WORTH_A_LOOK = 0.5  # at half the size; it spares most pairs the slower steps
SHARP = 0.8  # the pattern's squared gradient over its square; it is lower in an enlarged image
LEAST_INLIERS = 6
LEAST_OVERLAP = 0.15
MOST_ZOOM = 2
RADIUS = 0.44  # further out lie labels, and what an augmenter fills the corners with

_BINS = np.arange(128).reshape(4, 4, 8)  # SIFT's rows, columns and directions
_HALF, _MIRRORED_HALF = _BINS[:2].ravel(), _BINS[:1:-1, :, -np.arange(8)].ravel()
_FLIPS = [(x, y) for x in (1, -1) for y in (1, -1)]


class _Agreement(NamedTuple):
    correlation: float  # of the fine patterns, where both pictures are usable
    shading: float  # the correlation of the grey levels there
    overlap: float  # the share of the first picture that this is
    detail: float  # 1 for a sharp image that fills a thumbnail; less in proportion to the pixels that it really has

    def reaches(self, least: float) -> bool:
        """Any two chests are alike at 28 px, so the less detail there is, the less of it may differ."""
        return 1 - self.correlation < (1 - least) * self.detail


def frame_warp(one: np.ndarray, other: np.ndarray) -> np.ndarray | None:
    """The identity, mirror or quarter turn under which the two are one picture, if there is any."""
    first, second = one["middle"].astype(np.float32), other["middle"].astype(np.float32)
    turned = np.array([side[::y, ::x] for side in (second, second.T) for x, y in _FLIPS])
    likeness = turned.reshape(8, -1) @ first.ravel()
    if likeness.max() <= WORTH_A_LOOK * np.linalg.norm(first) * np.linalg.norm(second):
        return None
    transposed, flip = divmod(likeness.argmax(), 4)
    warp = (np.eye(2, 3) * (*_FLIPS[flip], 0))[:: -1 if transposed else 1]
    if _agreement(*_thumbnails(one, other, THUMBNAIL_SIDE // 2), warp).correlation < SAME_FRAME:
        return None
    fine = _agreement(*_thumbnails(one, other, THUMBNAIL_SIDE), warp)
    # Two eyes behind one dirty lens share part of their pattern too, but not their shading.
    return warp if fine.reaches(COMPRESSED if fine.shading >= SAME_SHADING else SAME_PICTURE) else None


def fitted_warp(one: np.ndarray, other: np.ndarray) -> np.ndarray | None:
    """The warp, or its inverse, under which the two are one picture, if their keypoints show any."""
    warp = _keypoint_warp(one, other)
    if warp is None:
        return None
    most, least = np.linalg.svd(warp[:, :2], compute_uv=False)
    if most > MOST_ZOOM or least < 1 / MOST_ZOOM:
        return None
    if (zoom := (most * least) ** 0.5) < 1:  # the wider view has less detail, so it sets the scale
        one, other, warp, zoom = other, one, cv2.invertAffineTransform(warp), 1 / zoom
    coarse = _thumbnails(one, other, THUMBNAIL_SIDE // 2)
    if _agreement(*coarse, warp).correlation < WORTH_A_LOOK:
        return None
    warp = _refined(*coarse, warp, zoom)
    fine = _agreement(*_thumbnails(one, other, THUMBNAIL_SIDE), warp)
    return warp if fine.overlap >= LEAST_OVERLAP and fine.reaches(SAME_PICTURE) else None


def moves(warp: np.ndarray) -> bool:
    """Whether a corner moves further than resizing and an inexact fit explain."""
    return bool((np.abs(warp - np.eye(2, 3)) @ (0.5, 0.5, 1)).max() > 0.02)


def even_and_odd(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The part of SIFT descriptors that a mirror keeps, and the part whose sign it changes."""
    half, mirrored = (descriptors[:, bins].astype(np.float32) for bins in (_HALF, _MIRRORED_HALF))
    return half + mirrored, half - mirrored


def _keypoint_warp(one: np.ndarray, other: np.ndarray) -> np.ndarray | None:
    """By RANSAC on mutually nearest keypoints, either all mirrored or none."""
    (even, odd), (other_even, other_odd) = (even_and_odd(each["descriptors"][: each["count"]]) for each in (one, other))
    handedness = odd @ other_odd.T
    likeness = even @ other_even.T + np.abs(handedness)
    match = likeness.argmax(1)
    mutual = np.flatnonzero(likeness.argmax(0)[match] == np.arange(len(match)))
    best, most = None, LEAST_INLIERS - 1
    for sign in (1, -1):
        rows = mutual[sign * handedness[mutual, match[mutual]] > 0]
        if len(rows) > most:
            source, target = one["points"][rows], other["points"][match[rows]]
            warp, inliers = cv2.estimateAffine2D(source, target, ransacReprojThreshold=0.025, maxIters=100)
            if warp is not None and inliers.sum() > most and sign * np.linalg.det(warp[:, :2]) > 0:
                best, most = warp, inliers.sum()
    return best


def _refined(first: np.ndarray, second: np.ndarray, warp: np.ndarray, zoom: float) -> np.ndarray:
    template, pattern = fine_pattern(first) * _usable(first), fine_pattern(second, zoom)
    start, stop = _in_pixels(warp, len(first)), (cv2.TERM_CRITERIA_COUNT + cv2.TERM_CRITERIA_EPS, 8, 1e-3)
    try:
        found = cv2.findTransformECC(template, pattern, start, cv2.MOTION_AFFINE, stop, _usable(second), 1)[1]
    except cv2.error:  # it did not converge
        return warp
    frame = _frame(len(first))
    return (np.linalg.inv(frame) @ np.vstack([found, (0, 0, 1)]) @ frame)[:2]


def _agreement(first: np.ndarray, second: np.ndarray, warp: np.ndarray) -> _Agreement:
    matrix, back = _in_pixels(warp, len(first)), cv2.WARP_INVERSE_MAP
    laid = cv2.warpAffine(second, matrix, first.shape, flags=back | cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    covered = cv2.warpAffine(_usable(second), matrix, first.shape, flags=back | cv2.INTER_NEAREST)
    shared = (_usable(first) & covered).view(bool)
    if not shared.any():
        return _Agreement(0, 0, 0, 0)
    pattern = fine_pattern(first)
    visible = pattern[shared]
    sharpness = -visible @ cv2.Laplacian(pattern, -1)[shared] / (visible @ visible + 1e-6)
    return _Agreement(
        correlation=_cosine(visible, fine_pattern(laid)[shared]),
        shading=_cosine(*(grey - grey.mean() for grey in (first[shared], laid[shared]))),
        overlap=shared.mean(),
        detail=min(sharpness / SHARP, 1) * first.size / THUMBNAIL_SIDE**2,
    )


def _cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) + 1e-6))


def _usable(grey: np.ndarray) -> np.ndarray:
    """The middle, without what is burnt out or next to black: all eyes from one camera have the same rim."""
    window = np.ones((2 * max(len(grey) // 40, 1) + 1,) * 2, np.uint8)
    darkest, brightest = cv2.erode(grey, window), cv2.dilate(grey, window)
    squares = np.linspace(-0.5, 0.5, len(grey), dtype=np.float32) ** 2
    return ((squares[:, None] + squares < RADIUS**2) & (darkest > 2 + brightest / 6) & (grey < 252)).view(np.uint8)


def _thumbnails(one: np.ndarray, other: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """With no more pixels than the smaller original has, since interpolation adds no detail."""
    side = int(np.clip(min(each["size"].prod(dtype=float) for each in (one, other)) ** 0.5, 16, most))
    return shrunk(one["thumbnail"], side), shrunk(other["thumbnail"], side)


def _frame(side: int) -> np.ndarray:
    return np.array([(side, 0, (side - 1) / 2), (0, side, (side - 1) / 2), (0, 0, 1)])


def _in_pixels(warp: np.ndarray, side: int) -> np.ndarray:
    return (_frame(side) @ np.vstack([warp, (0, 0, 1)]) @ np.linalg.inv(_frame(side)))[:2].astype(np.float32)

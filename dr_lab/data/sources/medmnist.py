"""Unpacks a MedMNIST archive into the cache, as a folder per class under train, val and test."""

import zipfile
import zlib
from pathlib import Path

import cv2
import numpy as np

from dr_lab.base.cache import cached
from dr_lab.base.errors import DrLabError
from dr_lab.base.keys import file_digest


def unpack_medmnist(archive: Path) -> Path:
    def unpack(folder: Path) -> None:
        try:
            with np.load(archive) as arrays:
                for subset in ("train", "val", "test"):
                    _write(archive, arrays[f"{subset}_images"], arrays[f"{subset}_labels"], folder / subset)
        except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise DrLabError(f"{archive} is not a whole MedMNIST archive ({error}).") from None

    return cached("medmnist", file_digest(archive), unpack)


def _write(archive: Path, images: np.ndarray, labels: np.ndarray, folder: Path) -> None:
    if labels.size != len(images) or images.shape[3:] not in ((), (3,)):
        raise DrLabError(f"{archive} holds volumes or several labels an image. dr-lab needs 2-D images with one.")
    for number, (image, label) in enumerate(zip(images, labels.ravel(), strict=True)):
        path = folder / str(label) / f"{number:06d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imencode(".png", image[..., ::-1] if image.ndim == 3 else image)[1].tofile(path)

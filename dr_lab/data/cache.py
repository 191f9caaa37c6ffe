"""The image cache: each file is decoded and preprocessed once, and then memory-mapped."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import cv2
import numpy as np

from dr_lab.base.checksums import file_stamp
from dr_lab.base.console import progress
from dr_lab.base.errors import DrLabError
from dr_lab.base.keys import KEY_LENGTH, digest, file_digest, key_of
from dr_lab.base.machine import usable_cores
from dr_lab.base.versions import versions_of
from dr_lab.data import fingerprints
from dr_lab.data.decoding import MAX_FILE_BYTES, UnreadableImageError, decode
from dr_lab.data.recipes import Recipe
from dr_lab.data.steps import Size, resized
from dr_lab.data.store import RecordStore

CHUNK = 128
_OUTLINE, _BORDER = fingerprints.OUTLINE_SIDE**2, 12 * (fingerprints.OUTLINE_SIDE - 1)
FACTS = np.dtype(
    [
        ("content", f"S{KEY_LENGTH}"),  # of the preprocessed pixels
        ("size", np.int32, 2),  # the original's width and height
        ("contrast", np.float32),
        ("detail", np.int8, fingerprints.DETAIL_SIDE**2),
        ("outline", np.uint8, (2, _OUTLINE)),  # before and after the recipe
        ("border", np.uint8, (2, _BORDER)),
    ]
)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Images:
    """Preprocessed images, by row."""

    read: Callable[[int], np.ndarray]
    contents: np.ndarray  # a digest of each image's pixels

    def __len__(self) -> int:
        return len(self.contents)

    @cached_property
    def digest(self) -> str:
        return key_of(self.contents)

    def __getitem__(self, row: int) -> np.ndarray:
        return self.read(row)

    def batch(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([self.read(row) for row in rows.tolist()])


class ImageCache:
    def __init__(self, recipe: Recipe, size: Size) -> None:
        self.recipe, self.size = recipe, size
        self.key = key_of(recipe.steps, size, versions_of("images"), cv2.__version__)
        self._pixels = RecordStore("images", self.key, np.dtype([("pixels", np.uint8, (*size, 3))]))
        self._facts = RecordStore("summaries", self.key, FACTS)
        self._digests = RecordStore("digests", key_of("checked files"), np.dtype(f"S{KEY_LENGTH}"))

    def ingest(self, paths: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """Gives each file's key (empty if it is unreadable), and what is wrong with each unreadable path."""
        broken: dict[str, str] = {}
        stamps = {path: stamp for path in paths if (stamp := _attempt(_stamp, path, broken))}
        unseen = [path for path, stamp in stamps.items() if stamp not in self._digests]
        for chunk in _in_parallel("Reading files", lambda path: file_digest(Path(path)), unseen, broken):
            self._digests.add({stamps[path]: np.array(key, self._digests.record) for path, key in chunk.items()})
        readable = [path for path in stamps if path not in broken]
        digests = self._digests.get([stamps[path] for path in readable])
        keys = dict(zip(readable, digests.astype(str).tolist(), strict=True))

        new = [path for path in readable if keys[path] not in self._facts]
        for done in _in_parallel("Preprocessing images", self._prepare, new, broken):
            self._pixels.add({keys[path]: pixels for path, (pixels, _) in done.items()})
            self._facts.add({keys[path]: facts for path, (_, facts) in done.items()})
        return ["" if path in broken else keys[path] for path in paths], broken

    def facts(self, keys: Sequence[str], field: Any) -> np.ndarray:
        return self._facts.records[field][self._facts.slots(keys)]

    def images(self, keys: Sequence[str], paths: Sequence[str]) -> Images:
        self._pixels.refresh()  # another process may have written some of them
        return Images(partial(self._read, keys, paths), self.facts(keys, "content"))

    def _read(self, keys: Sequence[str], paths: Sequence[str], row: int) -> np.ndarray:
        """Each image is checked when it is first used, so a finished run never reads the pixels."""
        key, path = keys[row], paths[row]
        if key not in self._pixels:
            self._pixels.refresh()
        if key not in self._pixels:
            prepared = _attempt(self._prepare, path, {})
            if not prepared or prepared[1]["content"] != self.facts([key], "content")[0]:
                raise DrLabError(f"{path} changed during the run. Run the same command again.")
            self._pixels.add({key: prepared[0]})
        return self._pixels.records["pixels"][self._pixels.slots([key])[0]]

    def _prepare(self, path: str) -> tuple[np.ndarray, np.ndarray]:
        # The margin leaves enough pixels after a recipe has cropped the border away.
        least_side = round(1.25 * max(*self.size, 256)) if self.recipe.may_decode_smaller else None
        original = decode(Path(path).read_bytes(), least_side)
        pixels = np.ascontiguousarray(self.recipe(original.pixels, self.size))
        before = original.pixels if max(original.pixels.shape) <= 268 else resized(original.pixels, (268, 268))
        middle = pixels[self.size[0] // 4 : -self.size[0] // 4, self.size[1] // 4 : -self.size[1] // 4]
        facts = (
            digest(pixels.data),
            (original.width, original.height),
            cv2.meanStdDev(middle)[1].max(),
            fingerprints.detail(before),
            [fingerprints.outline(image) for image in (before, pixels)],
            [fingerprints.border(image) for image in (before, pixels)],
        )
        return pixels, np.array(facts, FACTS)


def _stamp(path: str) -> str:
    """Stands for a file's content."""
    if Path(path).stat().st_size > MAX_FILE_BYTES:
        raise UnreadableImageError("over the limit of 1 GB a file")
    return digest(os.fsencode(f"{path}|{file_stamp(Path(path))}"))


def _attempt(work: Callable[[str], Result], path: str, broken: dict[str, str]) -> Result | None:
    try:
        return work(path)
    except (UnreadableImageError, OSError) as error:
        broken[path] = getattr(error, "strerror", None) or str(error)
        return None


def _in_parallel(
    title: str, work: Callable[[str], Result], paths: list[str], broken: dict[str, str]
) -> Iterator[dict[str, Result]]:
    """Works on threads, since hashing and OpenCV release the interpreter. Chunks bound the memory."""
    with ThreadPoolExecutor(usable_cores()) as pool, progress(title, len(paths)) as advance:
        for start in range(0, len(paths), CHUNK):
            chunk = paths[start : start + CHUNK]
            results = pool.map(lambda path: _attempt(work, path, broken), chunk)
            yield {path: result for path, result in zip(chunk, results, strict=True) if result is not None}
            advance(len(chunk))

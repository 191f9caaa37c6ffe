"""The features of a fixed backbone. Each view of an image is computed once, for all strategies, folds and seeds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from dr_lab.base import team
from dr_lab.base.checksums import Checksum
from dr_lab.base.console import progress
from dr_lab.base.errors import DrLabError
from dr_lab.base.keys import digest, key_of, seed_of
from dr_lab.base.versions import installed, versions_of
from dr_lab.data.augmentation import AugmentedImages
from dr_lab.data.cache import Images
from dr_lab.data.datamodule import loader
from dr_lab.data.store import RecordStore
from dr_lab.models.encoder import Encoder
from dr_lab.models.hardware import Hardware
from dr_lab.models.spec import BackboneSpec

FLIPPED_AXES = {"": (), "horizontal": (1,), "vertical": (0,), "both": (0, 1)}
ROWS_A_WRITE = 256


@dataclass(frozen=True)
class Flipped:
    images: Images
    flip: str = ""
    title = "images"

    @property
    def name(self) -> str:
        return f"flip {self.flip}"

    def __call__(self, row: int, number: int) -> np.ndarray:
        return np.flip(self.images[row], FLIPPED_AXES[self.flip])


@dataclass(frozen=True)
class Augmented:
    """Numbered draws of the base augmentation: of the image itself, or of its copy with that number."""

    source: AugmentedImages
    of_copies: bool

    @property
    def title(self) -> str:
        return "copies" if self.of_copies else "augmented views"

    @cached_property
    def name(self) -> str:
        copier = self.source.copier.entries if self.of_copies else None
        libraries = installed("albumentations"), installed("opencv-python-headless")
        return key_of(self.source.base.entries, copier, versions_of("augmentation"), libraries)

    def __call__(self, row: int, number: int) -> np.ndarray:
        seed = seed_of("view", self.source.images.contents[row].decode(), number, self.of_copies)
        return self.source.one(row, number if self.of_copies else 0, seed)


View = Flipped | Augmented


@dataclass
class _Batches(Dataset[np.ndarray]):
    view: View
    size: int

    def __getitem__(self, wanted: list[tuple[int, int]]) -> np.ndarray:
        # Always a full batch: kernels differ with its size, and so would an image's features.
        images = [self.view(*pair) for pair in wanted]
        return np.stack(images + images[-1:] * (self.size - len(images)))


class FeatureBank:
    def __init__(self, spec: BackboneSpec, weights: Path, images: Images, hardware: Hardware) -> None:
        self.spec, self.images, self.hardware, self._weights = spec, images, hardware.suited_to(spec), weights
        code = versions_of("backbones", "features"), installed("torch"), installed("timm")
        arithmetic = self.hardware.device.type, self.hardware.precision
        # By the weights themselves: the same job trained on other hardware is another network.
        key = key_of(spec, Checksum.of(weights).digest, arithmetic, code)
        self._store = RecordStore("features", key, np.dtype([("features", np.float32, spec.width)]))
        self._known: dict[tuple[str, int], np.ndarray] = {}  # for a view and number, each row's slot

    def __getitem__(self, slots: np.ndarray) -> np.ndarray:
        return self._store.records["features"][slots]

    def of(self, rows: np.ndarray, flip: str = "") -> np.ndarray:
        return self[self.ensure(rows, flip)]

    def ensure(self, rows: np.ndarray, flip: str = "") -> np.ndarray:
        return self.slots(Flipped(self.images, flip), rows, np.zeros_like(rows))

    def slots(self, view: View, rows: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Where these views' features lie. Computes those that are not there yet."""
        known = {
            number: self._known.setdefault((view.name, number), np.full(len(self.images), -1))
            for number in np.unique(numbers).tolist()
        }
        wanted = {
            (row, number): digest(self.images.contents[row] + f"{view.name} {number}".encode())
            for number, slots in known.items()
            for row in np.unique(rows[(numbers == number) & (slots[rows] < 0)]).tolist()
        }
        if wanted:
            self._fill(view, {key: pair for pair, key in wanted.items()})
            for (row, number), slot in zip(wanted, self._store.slots(list(wanted.values())), strict=True):
                known[number][row] = slot
        found = np.empty(len(rows), int)
        for number, slots in known.items():
            found[numbers == number] = slots[rows[numbers == number]]
        return found

    def _fill(self, view: View, wanted: dict[str, tuple[int, int]]) -> None:
        if not any(team.gather(any(key not in self._store for key in wanted))):
            return
        with team.claim(self._store.folder / "computing"):
            self._store.refresh()
            own = [key for key in list(wanted)[team.rank() :: team.size()] if key not in self._store]
            done: dict[str, np.ndarray] = {}
            with progress(f"{self.spec.model}, features of {view.title}", len(own)) as advance:
                for key, features in zip(own, self._compute(view, [wanted[key] for key in own]), strict=True):
                    done[key] = features
                    advance(1)
                    if len(done) == ROWS_A_WRITE or key == own[-1]:
                        self._store.add(done)
                        done = {}
            team.wait()
        self._store.refresh()

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.spec, self._weights).folded().to(self.hardware.device)

    def _compute(self, view: View, wanted: list[tuple[int, int]]) -> Iterator[np.ndarray]:
        hardware = self.hardware
        # On a CPU, a batch whose activations stay in the processor's cache is the fastest.
        pixels = (64 if hardware.on_gpu else 8) * 224 * 224
        size = int(np.clip(pixels // np.prod(self.spec.size), 1, 64))
        orders = [wanted[start : start + size] for start in range(0, len(wanted), size)]
        workers = hardware.workers if len(orders) > 2 * hardware.workers else 0
        batches = loader(_Batches(view, size), orders, workers, hardware.on_gpu, persistent=False)
        for order, images in zip(orders, batches, strict=True):
            encoder = self.encoder
            with torch.no_grad(), hardware.autocast():
                features = encoder(images.to(hardware.device, non_blocking=True))
            if not features.isfinite().all():
                mend = "Check its weights" if hardware.precision == "full" else "Set training.precision=full"
                raise DrLabError(
                    f"{self.spec.model} gave features that are not finite, in {hardware.precision} precision. {mend}."
                )
            yield from features[: len(order)].float().cpu().numpy()


class Banks:
    """Keeps only the latest bank, since each may hold a network."""

    def __init__(self, weights_at: Callable[[str], Path], hardware: Hardware) -> None:
        self._weights_at, self._hardware = weights_at, hardware
        self._latest: tuple[str, FeatureBank] | None = None

    def of(self, spec: BackboneSpec, key: str, images: Images) -> FeatureBank:
        if not self._latest or self._latest[0] != key or self._latest[1].images is not images:
            self._latest = key, FeatureBank(spec, self._weights_at(key), images, self._hardware)
        return self._latest[1]

    def release(self) -> None:
        self._latest = None

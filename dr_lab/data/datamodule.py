"""The one DataModule. It serves 8-bit images to a whole network, or features to a head."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from dr_lab.data.sampler import Order, Sampler

Batch = dict[str, Any]


@dataclass
class TrainingBatches(Dataset[Batch]):
    inputs: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # of places, copies and seeds
    labels: np.ndarray

    def __getitem__(self, order: Order) -> Batch:
        batch = {
            "inputs": self.inputs(order.rows, order.copies, order.seeds),
            "labels": self.labels[order.rows],
            "rows": order.rows.copy(),
            "weight": order.weight,
        }
        if order.partners is not None and order.partner_shares is not None:
            batch["partner_inputs"] = self.inputs(order.partners, np.zeros_like(order.partners), order.seeds + 1)
            batch["partner_labels"] = self.labels[order.partners]
            batch["partner_shares"] = order.partner_shares.astype(np.float32)
        return batch


@dataclass
class ValidationBatches(Dataset[Batch]):
    inputs: Callable[[np.ndarray], np.ndarray]  # of places
    labels: np.ndarray  # -1 for an image of the monitor set

    def __getitem__(self, places: np.ndarray) -> Batch:
        return {"inputs": self.inputs(places), "labels": self.labels[places], "rows": places.copy()}


def loader(dataset: Dataset[Any], orders: Any, workers: int, pinned: bool, persistent: bool = True) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        sampler=orders,
        batch_size=None,
        num_workers=workers,
        persistent_workers=persistent and workers > 0,
        pin_memory=pinned,
        worker_init_fn=_one_thread,
        # Its own generator, or each new iterator would advance the one that dropout uses.
        generator=torch.Generator(),
    )


def _one_thread(worker: int) -> None:
    cv2.setNumThreads(0)


class DataModule(LightningDataModule):
    """Replace `sampler` to change which rows are drawn. It shares them among ranks itself."""

    def __init__(
        self,
        training: TrainingBatches,
        validation: ValidationBatches,
        sampler: Sampler,
        validation_batch_size: int,
        workers: int = 0,
    ) -> None:
        super().__init__()
        self.training, self.validation, self.sampler = training, validation, sampler
        self.validation_batch_size, self.workers = validation_batch_size, workers

    def setup(self, stage: str) -> None:
        if trainer := self.trainer:
            if trainer.world_size > 1 and trainer._accelerator_connector.use_distributed_sampler:
                raise ValueError("Ranks already share one draw: use Trainer(use_distributed_sampler=False).")
            self.sampler.rank, self.sampler.ranks = trainer.global_rank, trainer.world_size
            self.sampler.accumulate = trainer.accumulate_grad_batches

    def train_dataloader(self) -> DataLoader[Batch]:
        if self.trainer:
            # On a resume, workers start before Lightning sets the epoch, and `current_epoch` is one too low.
            self.sampler.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed)  # type: ignore[attr-defined]
        return self._loader(self.training, self.sampler)

    def val_dataloader(self) -> DataLoader[Batch]:
        count, rank, ranks = len(self.validation.labels), self.sampler.rank, self.sampler.ranks
        # Every rank gets the same number of batches, and no row is repeated to pad them.
        batches = np.array_split(np.arange(count), math.ceil(count / (max(self.validation_batch_size, 2) * ranks)))
        return self._loader(self.validation, [batch[rank::ranks] for batch in batches])

    def _loader(self, dataset: Dataset[Batch], orders: Any) -> DataLoader[Batch]:
        on_gpu = bool(self.trainer and self.trainer.strategy.root_device.type == "cuda")
        return loader(dataset, orders, self.workers, pinned=on_gpu)

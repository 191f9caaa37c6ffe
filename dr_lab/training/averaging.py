"""A moving average of the weights, which is what gets validated and kept."""

from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor


class AverageWeights(Callback):
    """The module holds the average from each validation until the next epoch, and so in checkpoints too.

    Lightning's own callback puts the trained weights back before the end of an epoch, where the best are copied.
    """

    def __init__(self, steps: float) -> None:
        """`steps` is about how many of the latest optimiser steps the average spans."""
        self.steps, self.others, self.is_swapped, self._last_step = steps, list[Tensor](), False, 0

    def state_dict(self) -> dict[str, Any]:
        return {"others": self.others, "is_swapped": self.is_swapped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.others, self.is_swapped = state_dict["others"], state_dict["is_swapped"]

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Not `state_dict()`, which is slow enough to show in each step.
        tensors = (*(x for x in module.parameters() if x.requires_grad), *module.buffers())
        self._own, self._last_step = [x.detach() for x in tensors if x.is_floating_point()], trainer.global_step
        self.others = [x.to(module.device, copy=True) for x in self.others or self._own]

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step > self._last_step:
            self._last_step = trainer.global_step
            # A plain mean at first, so that the starting weights do not linger.
            torch._foreach_lerp_(self.others, self._own, 1 / min(trainer.global_step, self.steps))

    def on_validation_start(self, *_: Any) -> None:
        self._swap()

    def on_train_epoch_start(self, *_: Any) -> None:
        if self.is_swapped:
            self._swap()

    def _swap(self) -> None:
        for own, other in zip(self._own, self.others, strict=True):
            kept = own.clone()
            own.copy_(other)
            other.copy_(kept)
        self.is_swapped = not self.is_swapped

"""One call of Lightning's Trainer: early stopping, the choice of checkpoint, and resuming."""

import logging
import math
import os
import signal
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy

from dr_lab.analysis.registry import metric_of
from dr_lab.base import distributed
from dr_lab.base.console import progress, say
from dr_lab.base.files import atomic
from dr_lab.base.versions import all_packages, installed_packages
from dr_lab.data.datamodule import DataModule
from dr_lab.models.hardware import Hardware
from dr_lab.models.module import Classifier
from dr_lab.run_folder.records import FitRecord
from dr_lab.training.averaging import AverageWeights
from dr_lab.training.shared_epochs import SharedEpochs

# A head's epoch takes less time than writing its checkpoint would.
SECONDS_BETWEEN_CHECKPOINTS = 1.0
# A larger checkpoint waits in proportion, so that a run writes no more than this a second. VGG-16's is 2 GB.
CHECKPOINT_BYTES = 10e6
BYTES_PER_WEIGHT = 16  # it, its best value and Adam's two moments
LATE_BONUS = 0.5  # the last epoch's head start in AUC, times the validation images of the rarest class

OnEpoch = Callable[[dict[str, Any]], None]


class KeepBest(Callback):
    """Remembers the best epoch's weights, stops when patience runs out, and saves what a resume needs."""

    def __init__(
        self,
        module: Classifier,
        labels: np.ndarray,
        checkpoint: Path,
        shared: SharedEpochs,
        on_epoch: OnEpoch,
        advance: Callable[[float], None],
    ) -> None:
        self.module, self.checkpoint, self.on_epoch, self.advance = module, checkpoint, on_epoch, advance
        self.shared, self.replays_history = shared, False
        size = BYTES_PER_WEIGHT * sum(weights.numel() for weights in module.parameters())
        self.interval = SECONDS_BETWEEN_CHECKPOINTS * max(size / CHECKPOINT_BYTES, 1)
        self.rarest = module.context.classes.count(labels[labels >= 0]).min().clip(1).item()
        self.state: dict[str, Any] = {"history": [], "rank": None, "epoch": 0, "weights": None, "seconds": 0.0}
        self.state["packages"] = installed_packages()
        self._last_saved = self._last_timed = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict | {"packages": all_packages([state_dict["packages"], self.state["packages"]])}
        # The checkpoint may be that of another strategy, which could keep an earlier epoch than this one can.
        self.state["rank"][0] = self._can_keep(self.state["epoch"])

    def _can_keep(self, epoch: int) -> bool:
        schedule = self.module.schedule
        starts_at = max([schedule.burn_in, *(part.starts_at() for part in self.module.imbalance_strategy.parts)])
        return epoch % schedule.epochs >= schedule.epochs_before(starts_at)

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        self.advance(trainer.global_step)
        for values in self.state["history"] if self.replays_history else ():  # so that its curves are whole
            self.on_epoch(values)

    def on_train_batch_end(self, *_: Any) -> None:
        self.advance(1 / self.module.schedule.accumulate)

    def on_train_epoch_end(self, trainer: Trainer, _: Any) -> None:
        state, schedule, values = self.state, self.module.schedule, self.module.latest
        epoch = len(state["history"])
        state["history"].append({"epoch": epoch + 1} | values)
        self.on_epoch(state["history"][-1])

        value = metric_of(schedule.stop_metric).sign * values[schedule.stop_metric]
        if metric_of(schedule.stop_metric).kind == "curve":
            # A few validation cases cannot tell epochs apart, and the end of the schedule is then the best guess.
            value += LATE_BONUS / self.rarest * (epoch % schedule.epochs) / schedule.epochs
        # Log loss settles ties, which are the rule once an easy validation set is ranked perfectly.
        rank = [
            self._can_keep(epoch),
            all(values[name] >= least for name, least in schedule.keep_if.items()),
            -math.inf if math.isnan(value) else value,
            -values["log_loss"],
        ]
        if state["rank"] is None or rank > state["rank"]:
            weights = {name: value.detach().to("cpu", copy=True) for name, value in self.module.state_dict().items()}
            state.update(rank=rank, epoch=epoch, weights=weights)
        last_round = (schedule.rounds - 1) * schedule.epochs
        if all(state["rank"][:2]) and epoch - max(state["epoch"], last_round) >= schedule.patience:
            trainer.should_stop = True

        now = time.monotonic()
        state["seconds"] += now - self._last_timed
        self._last_timed = now
        is_last = trainer.should_stop or epoch + 1 == trainer.max_epochs
        if not is_last and distributed.broadcast(now - self._last_saved > self.interval):
            _save(trainer, self.checkpoint)
            self._last_saved = time.monotonic()
        if epoch + 1 in self.shared.saves:
            _save(trainer, self.shared.saves[epoch + 1])


def _save(trainer: Trainer, checkpoint: Path) -> None:
    """Every rank must ask for it, and only rank 0 writes."""
    with atomic(checkpoint) if distributed.is_rank_zero() else nullcontext(checkpoint) as path:
        trainer.save_checkpoint(path, weights_only=False)


def train(
    module: Classifier,
    data: DataModule,
    hardware: Hardware,
    checkpoint: Path,
    on_epoch: OnEpoch,
    shared: SharedEpochs | None = None,
) -> FitRecord:
    """Leaves the best weights in the module."""
    hardware.claim()
    schedule, shared = module.schedule, shared or SharedEpochs()
    epochs = schedule.epochs * schedule.rounds
    steps = epochs * schedule.steps if module.encoder else 0  # a head is done before a bar could show
    with progress("Training steps", steps) as advance, _quiet_lightning():
        keeper = KeepBest(module, data.validation.labels, checkpoint, shared, on_epoch, advance)
        trainer = _trainer(hardware, epochs, schedule.accumulate, keeper, checkpoint.parent)
        on_interrupt = signal.getsignal(signal.SIGINT)
        try:
            resumed = distributed.broadcast(_resumable(checkpoint) or _resumable(shared.start))
            if resumed and resumed == shared.start:
                keeper.replays_history = True
            trainer.fit(module, datamodule=data, ckpt_path=resumed, weights_only=True)
        except SystemExit:
            if signal.getsignal(signal.SIGINT) == on_interrupt:
                raise
            # Lightning answers Ctrl-C by ignoring it from then on, and exiting.
            signal.signal(signal.SIGINT, on_interrupt)
            raise KeyboardInterrupt from None
    state = keeper.state
    module.load_state_dict(state["weights"])
    return FitRecord(
        history=state["history"],
        kept_epoch=state["epoch"] + 1,
        met_conditions=state["rank"][1],
        steps=trainer.global_step,
        seconds=state["seconds"],
        schedule=schedule,
        packages=state["packages"],
    )


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Only while dr-lab trains, so that a Trainer of the user's still speaks."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric"))}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _resumable(checkpoint: Path | None) -> Path | None:
    if not (checkpoint and checkpoint.exists()):
        return None
    try:
        torch.load(checkpoint, map_location="cpu", weights_only=True)
        with zipfile.ZipFile(checkpoint) as archive:  # torch writes checksums, but does not read them
            if not archive.testzip():
                return checkpoint
    except Exception:  # torch has no one error for a damaged file
        pass
    say(f"The checkpoint {checkpoint} is damaged, so this network starts again.")
    return None


def synchronise_batch_norm(module: Classifier) -> None:
    from timm.layers import convert_sync_batchnorm  # torch's would drop timm's fused activations

    convert_sync_batchnorm(module).train()  # which puts frozen blocks back in evaluation mode


def _trainer(hardware: Hardware, epochs: int, accumulate: int, keeper: KeepBest, root: Path) -> Trainer:
    # Naming the environment keeps Lightning from reading Slurm's variables, and from requeueing.
    placement: dict[str, Any] = {"devices": [hardware.device.index] if hardware.on_gpu else 1}
    placement["plugins"] = [LightningEnvironment()]
    if distributed.world_size() > 1:
        spec = keeper.module.encoder.spec if keeper.module.encoder else None
        nodes = len(set(distributed.all_gather(os.environ["GROUP_RANK"])))
        placement = {
            "devices": distributed.world_size() // nodes,
            "num_nodes": nodes,
            # Of timm's models, only `features: map` leaves layers unused.
            "strategy": DDPStrategy(
                cluster_environment=TorchElasticEnvironment(),
                find_unused_parameters=bool(spec and (spec.features == "map" or spec.library != "timm")),
            ),
        }
        if hardware.on_gpu:
            synchronise_batch_norm(keeper.module)
    schedule = keeper.module.schedule
    averaging = [AverageWeights(max(schedule.average_weights * schedule.steps, 1))] if schedule.average_weights else []
    trainer = Trainer(
        accelerator="gpu" if hardware.on_gpu else "cpu",
        precision=hardware.lightning_precision,  # type: ignore[arg-type]
        max_epochs=epochs,
        accumulate_grad_batches=accumulate,
        callbacks=[*averaging, keeper],
        default_root_dir=root / "unused",  # under Slurm, Lightning loads any hpc_ckpt file that it finds there
        use_distributed_sampler=False,
        benchmark=hardware.on_gpu,
        barebones=True,
        **placement,
    )
    # Lightning would turn SIGTERM into exit status 0, and can hang on it under DDP. Dying at once loses one epoch.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    return trainer

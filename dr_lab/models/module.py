"""The one LightningModule: a head, with or without a backbone, trained by any strategy."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.nn import Parameter

from dr_lab.analysis.metrics import Metrics
from dr_lab.base import team
from dr_lab.base.errors import DrLabError
from dr_lab.base.keys import seed_of
from dr_lab.data.datamodule import Batch
from dr_lab.models.encoder import Encoder
from dr_lab.models.heads import Head
from dr_lab.models.schedule import Schedule
from dr_lab.strategies import Context, Strategy

MONITOR_METRIC = "monitor_positive"
LOGGED = ("kappa", "auc", "sensitivity", "specificity", "ppv", "accuracy", "log_loss", MONITOR_METRIC)
# On centred features, only the biases can learn the prior, and at the weights' rate they would not get
# there: plain training would pass for a balanced one. A backbone that trains can shift its features instead.
BIAS_RATE = 0.05


class Classifier(LightningModule):
    """Logs `val/kappa`, `val/auc`, `val/sensitivity`, `val/ppv` and more after each validation."""

    def __init__(
        self,
        encoder: Encoder | None,
        head: Head,
        strategy: Strategy,
        context: Context,
        schedule: Schedule,
        metrics: Metrics,
        seed: int,
    ) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head
        self.imbalance_strategy, self.context, self.schedule = strategy, context, schedule
        self.metrics, self.seed = metrics, seed
        self.latest: dict[str, float] = {}
        self._losses: list[Tensor] = []
        self._seen: list[tuple[Tensor, Tensor, Tensor]] = []

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.encoder(inputs) if self.encoder else inputs
        with torch.autocast(self.device.type, enabled=False):
            return self.head(features.float())

    def on_train_epoch_start(self) -> None:
        # A checkpoint holds no random state, so dropout's is a function of the epoch.
        seed = seed_of(self.seed, self.current_epoch, self.global_rank)
        (torch.cuda.manual_seed if self.device.type == "cuda" else torch.default_generator.manual_seed)(seed)
        self.context = replace(
            self.context, progress=(self.current_epoch % self.schedule.epochs + 1) / self.schedule.epochs
        )
        self._losses = []

    def training_step(self, batch: Batch, index: int) -> Tensor:
        inputs, shares = batch["inputs"], batch.get("partner_shares")
        if shares is not None:
            inputs = inputs.float().lerp(batch["partner_inputs"].float(), shares.view(-1, *[1] * (inputs.ndim - 1)))
        logits = self(inputs)
        losses = self.imbalance_strategy.losses(logits, batch["labels"], self.context)
        if shares is not None:
            losses = losses.lerp(self.imbalance_strategy.losses(logits, batch["partner_labels"], self.context), shares)
        loss = losses.sum() * batch["weight"]
        self._losses.append(loss.detach())  # read once an epoch, so a GPU is never made to wait
        return loss

    def validation_step(self, batch: Batch, index: int) -> None:
        self._seen.append((batch["rows"], batch["labels"], self(batch["inputs"])))

    def on_validation_epoch_end(self) -> None:
        own = [torch.cat(column).cpu() for column in zip(*self._seen, strict=True)]
        own.append(torch.stack(self._losses).mean(0, keepdim=True).cpu() if self._losses else torch.zeros(1))
        self._seen = []
        rows, labels, logits, losses = (torch.cat(column) for column in zip(*team.gather(own), strict=True))
        if not (logits.isfinite().all() and losses.isfinite().all()):
            raise DrLabError(
                f"The loss became NaN in epoch {self.current_epoch + 1}. "
                "Lower training.lr, or set training.precision=full."
            )
        order = rows.argsort()
        self.latest = {"train_loss": float(losses.mean())} | self._measure(
            labels[order].numpy(), logits[order].double().softmax(1).numpy()
        )
        if self.trainer.loggers or self.trainer.checkpoint_callbacks or self.trainer.early_stopping_callbacks:
            self.log_dict({f"val/{name}": value for name, value in self.latest.items() if name != "train_loss"})

    def _measure(self, labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
        labelled, decisions = labels >= 0, probabilities.argmax(1)
        wanted = (*map(self.metrics.rate, LOGGED), self.schedule.stop_metric, *self.schedule.keep_if)
        values = self.metrics.of(labels[labelled], probabilities[labelled], decisions[labelled], wanted)
        if not labelled.all():
            values[MONITOR_METRIC] = float(self.metrics.classes.is_positive[decisions[~labelled]].mean())
        return values

    def configure_optimizers(self) -> Any:
        schedule = self.schedule
        biases = [p for p in self.head.output.parameters() if p.ndim == 1]
        head = [p for p in self.head.parameters() if not any(p is bias for bias in biases)]
        groups = _by_decay(head, schedule.lr, schedule.head_weight_decay)
        groups.append({"params": biases, "lr": schedule.lr if self.encoder else max(schedule.lr, BIAS_RATE)})
        by_rate: dict[float, list[Parameter]] = defaultdict(list)
        for depth, block in enumerate(self.encoder.blocks() if self.encoder else []):
            by_rate[schedule.lr * schedule.layer_decay**depth] += [p for p in block if p.requires_grad]
        for rate, parameters in by_rate.items():
            groups += _by_decay(parameters, rate, schedule.weight_decay)
        kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[schedule.optimizer]
        options = {"momentum": schedule.momentum} if schedule.optimizer == "sgd" else {"fused": True}
        optimizer = kind([group for group in groups if group["params"]], lr=schedule.lr, weight_decay=0, **options)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule.rate_factor(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _by_decay(parameters: list[Parameter], rate: float, decay: float) -> list[dict[str, Any]]:
    """Only weight matrices decay."""
    return [
        {"params": [p for p in parameters if p.ndim > 1], "lr": rate, "weight_decay": decay},
        {"params": [p for p in parameters if p.ndim <= 1], "lr": rate},
    ]

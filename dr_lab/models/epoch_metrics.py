"""The metrics of one pass over a set of images, as a torchmetrics Metric."""

from collections.abc import Collection

import torchmetrics
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from dr_lab.analysis.metrics import Metrics

MONITOR_METRIC = "monitor_positive"


class EpochMetrics(torchmetrics.Metric):
    """torchmetrics gathers the predictions of all batches and ranks. The formulas are those of the report."""

    full_state_update = False
    indices: list[Tensor]
    labels: list[Tensor]
    logits: list[Tensor]

    def __init__(self, metrics: Metrics, names: Collection[str]) -> None:
        super().__init__(compute_with_cache=False)
        self.metrics, self.names = metrics, names
        for state in ("indices", "labels", "logits"):
            self.add_state(state, [], dist_reduce_fx="cat")

    def update(self, indices: Tensor, labels: Tensor, logits: Tensor) -> None:
        self.indices.append(indices)
        self.labels.append(labels)
        self.logits.append(logits)

    def compute(self) -> dict[str, float]:
        """Under argmax. It is empty if a logit is not finite."""
        order = dim_zero_cat(self.indices).argsort()  # so that sums do not depend on the number of ranks
        labels, logits = dim_zero_cat(self.labels)[order].cpu().numpy(), dim_zero_cat(self.logits)[order].cpu()
        if not logits.isfinite().all():
            return {}
        probabilities = logits.double().softmax(1).numpy()
        labelled, decisions = labels >= 0, probabilities.argmax(1)
        values = self.metrics.of(labels[labelled], probabilities[labelled], decisions[labelled], self.names)
        if not labelled.all():
            values[MONITOR_METRIC] = float(self.metrics.classes.is_positive[decisions[~labelled]].mean())
        return values

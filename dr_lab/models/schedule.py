"""The settings of one fit, with every default filled in. They are resolved here, once, and saved with the fit."""

import math
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from dr_lab.config.experiment import Experiment
from dr_lab.config.section import Named
from dr_lab.config.training import Head, Search, Training
from dr_lab.models.spec import BackboneSpec

WARM_UP = 0.1  # of a cosine schedule's steps
# With one rate for all its blocks, DINOv2 collapses to little better than chance.
LAYER_DECAY = 0.75
HEAD_STEPS_PER_EPOCH = 10
# A head ranks well long before its probabilities mean anything, so AUC alone could keep a raw one.
HEAD_BURN_IN = 0.3
# The head's L2 penalty is this over the number of training images, as in logistic regression with C = 0.005.
HEAD_PENALTY = 200


# Those that inner cross-validation chooses from, strongest first. Each multiplies half the squared norm of the weights.
PENALTIES = [float(f"{10 ** (2 - step / 2):.2g}") for step in range(13)]
# The principal components that such a head uses. The penalty leaves little of the directions beyond them.
COMPONENTS = 512

# A whole network on the `pretrain` set or on the data; a head on a frozen backbone or on a fine-tuned one.
Stage = Literal["pretraining", "finetuning", "frozen", "retraining"]


class Schedule(BaseModel):
    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    stage: Stage
    epochs: int  # of one round
    rounds: int
    batch_size: int
    budget: str
    steps: int  # of one epoch
    accumulate: int
    optimizer: str
    lr: float
    layer_decay: float
    momentum: float
    weight_decay: float
    head_weight_decay: float
    shape: str
    step_every: int
    step_after: list[int] = []
    step_factor: float
    warm_up: int | None = None  # epochs
    decay_biases: bool = False
    patience: int
    # The first fraction of the epochs, from which no checkpoint is kept. The alias is its name in saved runs.
    burn_in: float = Field(alias="settling")
    stop_metric: str
    keep_if: dict[str, float]
    blocks: int | None
    hidden: list[int]
    dropout: float
    augmentation: list[Named]
    views: int
    average_weights: float | None = Field(None, exclude_if=lambda x: x is None)  # since a schedule is part of keys
    penalties: list[float] = []  # for a head that is solved exactly, which uses none of the optimiser's settings

    @property
    def trains_backbone(self) -> bool:
        return self.stage in ("pretraining", "finetuning")

    def epochs_before(self, fraction: float) -> int:
        """The whole epochs within this fraction of a round."""
        return sum((epoch + 1) / self.epochs <= fraction for epoch in range(self.epochs))

    def lr_factor(self, step: int) -> float:
        length = self.epochs * self.steps
        step %= length
        usual_warm_up = WARM_UP * length if self.shape == "cosine" else 0
        warm_up = usual_warm_up if self.warm_up is None else self.warm_up * self.steps
        factor = min((step + 1) / warm_up, 1) if warm_up else 1.0
        if self.shape == "step":
            epoch = step // self.steps
            drops = sum(epoch >= after for after in self.step_after) if self.step_after else epoch // self.step_every
            return factor * self.step_factor**drops
        if self.shape == "cosine":
            return factor * (1 + math.cos(math.pi * step / length)) / 2
        return factor


def _blocks_for(stage: Stage, experiment: Experiment) -> tuple[Training, Head]:
    """`training` and `head` describe the kind of fit that `training.mode` names. The other kind has its defaults."""
    training, head = experiment.training, experiment.head
    if stage == "pretraining":
        assert experiment.pretrain
        kept = training.model_dump(exclude={"epochs", "lr", "blocks", "rounds", "keep_if", "step_after", "warm_up"})
        if training.mode == "frozen":  # these mean nothing to a head, so they were meant for the network
            kept, head = training.model_dump(include={"weight_decay", "layer_decay", "accumulate"}), Head()
        elif "[" in training.stop_metric:  # the other set has other classes
            del kept["stop_metric"]
        return Training(**kept | experiment.pretrain.model_dump(exclude={"data"}, exclude_none=True)), head
    if stage != "finetuning" and training.mode == "finetune":
        kept = training.model_dump(include={"stop_metric", "keep_if", "budget", "views"})
        return Training(**kept), Head(hidden=head.hidden, dropout=head.dropout)
    return training, head


def schedule_for(
    stage: Stage, experiment: Experiment, spec: BackboneSpec, images: int, lr: float | None = None
) -> Schedule:
    """`images` counts the cell's training images, so that all strategies get one answer. `lr` is a tried one."""
    training, head = _blocks_for(stage, experiment)
    if whole_network := stage in ("pretraining", "finetuning"):
        # Without BatchNorm, a pretrained network is wrecked by the rate that suits the others.
        adam_rate = 1e-3 if spec.has_batch_norm or spec.weights == "random" else 1e-4
        epochs, batch_size, optimizer = 10, 32, training.optimizer or "adamw"
        head_decay = training.weight_decay
        layer_decay = training.layer_decay or (LAYER_DECAY if spec.is_pretrained_transformer else 1)
    else:
        epochs, optimizer, adam_rate = 30, training.optimizer or "adam", 2e-3
        batch_size = min(max(math.ceil(images / HEAD_STEPS_PER_EPOCH), 16), 1024)
        head_decay = 1e-3 if head.hidden else HEAD_PENALTY / images
        layer_decay = 1
    batch_size = training.batch_size or batch_size
    penalties = PENALTIES if head.weight_decay is None else [head.weight_decay]
    return Schedule(
        stage=stage,
        epochs=training.epochs or epochs,
        rounds=training.rounds,
        steps=math.ceil(images / batch_size),
        batch_size=batch_size,
        budget=training.budget,
        accumulate=training.accumulate,
        optimizer=optimizer,
        lr=(lr if isinstance(training.lr, Search) else training.lr) or adam_rate * (10 if optimizer == "sgd" else 1),
        layer_decay=layer_decay,
        momentum=training.momentum,
        weight_decay=training.weight_decay if whole_network else 0,
        head_weight_decay=head_decay if head.weight_decay is None else head.weight_decay,
        shape=training.schedule,
        step_every=training.step_every,
        step_after=training.step_after,
        step_factor=training.step_factor,
        warm_up=training.warm_up,
        decay_biases=training.decay_biases,
        average_weights=training.average_weights,
        patience=training.patience,
        burn_in=0 if whole_network else HEAD_BURN_IN,
        stop_metric=training.stop_metric,
        keep_if=training.keep_if,
        blocks=training.blocks,
        hidden=head.hidden,
        dropout=head.dropout,
        augmentation=experiment.augmentation or [],
        penalties=penalties if stage == "frozen" and training.solver == "exact" else [],
        views=training.views if stage == "frozen" and experiment.augmentation else 0,
    )

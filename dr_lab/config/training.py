"""The `backbones`, `head`, `pretrain`, `training` and `inference` blocks. docs/experiments.md explains each key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from dr_lab.config.data import Data, Size
from dr_lab.config.section import Many, Section, as_list, name_and_options

Count = Annotated[int, Field(ge=1)]


DEFAULT_BACKBONE = "dinov2_small"
HUB, FOLDER, EMBEDDINGS = "hf-hub:", "local-dir:", "embeddings:"  # how a model's name may start
LOCAL = (FOLDER, EMBEDDINGS)


def _for_each_channel(values: Any) -> Any:
    return list(values) * 3 if len(values := as_list(values)) == 1 else values


Positive = Annotated[float, Field(gt=0)]


class Backbone(Section):
    name: str
    model: str | None = None
    weights: str = "pretrained"
    size: Size | None = None
    features: Literal["pooled", "stages", "map"] | None = None
    frozen: bool = False  # even where the others are fine-tuned
    mean: Annotated[tuple[float, float, float], BeforeValidator(_for_each_channel)] | None = None
    std: Annotated[tuple[Positive, Positive, Positive], BeforeValidator(_for_each_channel)] | None = None
    options: dict[str, JsonValue] = Field(default_factory=dict)  # for whatever builds the network

    @property
    def source(self) -> str:
        return self.model or self.name

    @property
    def embeddings(self) -> Path | None:
        """The table that stands in for a network."""
        return Path(self.source.removeprefix(EMBEDDINGS)) if self.source.startswith(EMBEDDINGS) else None

    @model_validator(mode="after")
    def _embeddings_stand_alone(self) -> Self:
        if self.embeddings and (keys := self.model_dump(exclude={"name", "model", "frozen"}, exclude_defaults=True)):
            raise ValueError(f"{self.name} is a table of embeddings, so remove its `{next(iter(keys))}`")
        return self

    @model_validator(mode="before")
    @classmethod
    def _from_entry(cls, entry: Any) -> Any:
        if isinstance(entry, dict) and "name" in entry:
            return entry
        name, options = name_and_options(entry)
        if name.startswith(LOCAL):  # results and W&B must not show a path
            path = Path(name.partition(":")[2])
            return {"name": path.name if name.startswith(FOLDER) else path.stem, "model": name, **options}
        return {"name": name, **options}


class Head(Section):
    hidden: Many[Annotated[int, Field(ge=1, le=16_384)]] = Field(default_factory=list)
    dropout: float = Field(0.0, ge=0, lt=1)
    weight_decay: Annotated[float, Field(ge=0)] | None = None


class Search(Section):
    """`{try: [...]}`: every strategy tries each value, and the validation images choose."""

    model_config = ConfigDict(serialize_by_alias=True)

    values: Many[Annotated[float, Field(gt=0)]] = Field(alias="try", min_length=1, max_length=20)


class Training(Section):
    mode: Literal["frozen", "finetune"] = "frozen"
    solver: Literal["auto", "exact", "gradient"] = "auto"
    epochs: Annotated[int, Field(ge=1, le=10_000)] | None = None
    batch_size: Annotated[int, Field(ge=2)] | None = None
    accumulate: Count = 1
    optimizer: Literal["adam", "adamw", "sgd"] | None = None
    lr: Annotated[float, Field(gt=0)] | Search | None = None
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(0.01, ge=0)
    decay_biases: bool = False
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    warm_up: Annotated[int, Field(ge=0)] | None = None
    step_every: Count = 5
    step_after: Many[Count] = Field(default_factory=list)
    step_factor: float = Field(0.5, gt=0, le=1)
    average_weights: Annotated[float, Field(gt=0)] | None = None  # over about so many epochs
    patience: Count = 10
    stop_metric: str = "auc"
    budget: Literal["equal", "natural"] = "equal"
    trials: Annotated[int, Field(ge=1, le=100)] | None = None
    rounds: Count = 1
    blocks: Count | None = None
    keep_if: dict[str, float] = Field(default_factory=dict)
    views: int = Field(2, ge=0, le=64)
    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    devices: Count = 1
    nodes: Count = 1
    precision: Literal["auto", "full", "bf16", "fp16"] = "auto"
    compile: bool = False
    workers: Annotated[int, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _steps_are_used(self) -> Self:
        if self.step_after and self.schedule != "step":
            raise ValueError("step_after lists the epochs of a step schedule, so set training.schedule=step")
        return self


# They mean nothing to a head that is solved exactly.
GRADIENT_SETTINGS = (
    *("epochs", "batch_size", "accumulate", "optimizer", "lr", "momentum", "schedule", "step_every", "step_factor"),
    *("step_after", "warm_up", "decay_biases", "patience", "stop_metric", "budget", "rounds", "keep_if"),
    "average_weights",
)


class Pretrain(Section):
    """Its other keys are those of `training`."""

    data: Data
    epochs: Annotated[int, Field(ge=1, le=10_000)] | None = None
    batch_size: Annotated[int, Field(ge=2)] | None = None
    optimizer: Literal["adam", "adamw", "sgd"] | None = None
    lr: Annotated[float, Field(gt=0)] | None = None
    schedule: Literal["cosine", "step", "constant"] | None = None
    step_every: Count | None = None
    patience: Count | None = None
    stop_metric: Literal["auc", "kappa", "accuracy", "balanced_accuracy", "log_loss"] | None = None


class Inference(Section):
    flips: Many[Literal["horizontal", "vertical", "both"]] = Field(default_factory=list)
    average: Literal["probabilities", "votes"] = "probabilities"
    folds: Literal["ensemble", "median"] | None = None

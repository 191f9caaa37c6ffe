"""The whole experiment."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dr_lab.base.errors import suggestion
from dr_lab.config.data import Data, External, Preprocess
from dr_lab.config.evaluation import Evaluation
from dr_lab.config.section import Many, Named, Section, Text, unique
from dr_lab.config.training import DEFAULT_BACKBONE, GRADIENT_SETTINGS, Backbone, Head, Inference, Pretrain, Training

BASELINE = "none"
FIRST_STRATEGIES: list[Named] = [
    *(BASELINE, "augment_to_balance", "class_weights", "undersample"),
    *("smote", "smote_geometric", "fn_penalty"),
]
# The sets that dr-lab names itself.
HELD_OUT, TRAINING, VALIDATION, TEST = "held_out", "training", "validation", "test"
MAIN, PRETRAIN, MONITOR = "data", "pretrain", "monitor"


class Wandb(Section):
    project: Text = Field("dr-lab", pattern=r"^[^/\\#?%:]{1,128}$")
    entity: Text | None = None
    tags: Many[Annotated[Text, Field(min_length=1, max_length=64)]] = Field(default_factory=list)
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"


class BlendMember(Section):
    backbone: str
    run: Path | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, entry: Any) -> Any:
        return {"backbone": entry} if isinstance(entry, str) else entry


class Sweep(Section):
    grid: dict[str, Annotated[Many[Any], Field(min_length=1)]] = Field(min_length=1)
    sample: Annotated[int, Field(ge=1)] | None = None
    seed: int = Field(0, ge=0)


class Experiment(Section):
    name: Text
    description: str = ""
    data: Data
    external: dict[Text, External] = Field(default_factory=dict)
    also_train_on: dict[Text, Data] = Field(default_factory=dict)
    monitor: Path | None = None
    preprocess: Preprocess = Preprocess()
    augmentation: Many[Named] | None = None
    backbones: Many[Backbone] = Field([Backbone(name=DEFAULT_BACKBONE)], min_length=1)
    blends: dict[Text, Annotated[list[BlendMember], Field(min_length=2)]] = Field(default_factory=dict)
    head: Head = Head()
    plugins: Many[str] = Field(default_factory=list)
    strategies: Many[Named] = FIRST_STRATEGIES
    pretrain: Pretrain | None = None
    training: Training = Training()
    inference: Inference = Inference()
    evaluation: Evaluation = Evaluation()
    sweep: Sweep | None = None
    wandb: Wandb = Wandb()
    output: Path

    @property
    def data_blocks(self) -> dict[str, Data]:
        """By the name of their set."""
        pretraining = {PRETRAIN: self.pretrain.data} if self.pretrain else {}
        return {MAIN: self.data, **self.external, **self.also_train_on, **pretraining}

    @property
    def subgroup_columns(self) -> list[str]:
        """Of the sets that are scored."""
        return list(dict.fromkeys(x for data in (self.data, *self.external.values()) for x in data.subgroup_cuts))

    def finetunes(self, backbone: Backbone) -> bool:
        return self.training.mode == "finetune" and not (backbone.frozen or backbone.embeddings)

    @property
    def embedding_tables(self) -> list[Path]:
        return [backbone.embeddings for backbone in self.backbones if backbone.embeddings]

    @property
    def reads_images(self) -> bool:
        return len(self.embedding_tables) < len(self.backbones)

    @property
    def gradient_settings(self) -> list[str]:
        """The keys that ask for training by gradient descent, where a head could otherwise be solved exactly."""
        usual = Training()
        keys = [
            f"training.{key}"
            for key in ("mode", *GRADIENT_SETTINGS)
            if getattr(self.training, key) != getattr(usual, key)
        ]
        others: dict[str, object] = {
            "head.hidden": self.head.hidden,
            "head.dropout": self.head.dropout,
            "monitor": self.monitor,
        }
        others["evaluation.validation"] = self.evaluation.validation != Evaluation().validation and not self.pretrain
        return keys + [key for key, value in others.items() if value]

    @model_validator(mode="after")
    def _blocks_agree(self) -> Self:
        backbones = [backbone.name for backbone in self.backbones]
        unique([f"the backbone or blend {name}" for name in (*backbones, *self.blends)])
        for blend, members in self.blends.items():
            for name in (member.backbone for member in members if not member.run):
                if name not in backbones:
                    raise ValueError(f"blends.{blend}: '{name}' is not in backbones. {suggestion(name, backbones)}")
        taken = (HELD_OUT, TRAINING, VALIDATION, MAIN, PRETRAIN, MONITOR, TEST if self.evaluation.test else None)
        for name in self.external:
            if name in taken or ":" in name:
                raise ValueError(f"external: '{name}' cannot name an external set; choose another name")
        for name in self.also_train_on:
            if name in (*taken, TEST, *self.external) or ":" in name:
                raise ValueError(f"also_train_on: '{name}' cannot name this set; choose another name")
        needs_images: dict[str, object] = {
            "pretrain": self.pretrain,
            "monitor": self.monitor,
            "inference.flips": self.inference.flips,
        }
        needs_images["evaluation.score.runtime"] = "runtime" in self.evaluation.score
        for key in (key for key, is_set in needs_images.items() if is_set and self.embedding_tables):
            raise ValueError(f"{key} needs a network, so it cannot go with a table of embeddings; remove one of them")
        if self.training.solver == "exact" and self.gradient_settings:
            raise ValueError(f"{self.gradient_settings[0]} needs gradient descent, so set training.solver=gradient")
        if self.training.blocks and self.training.mode == "frozen":
            raise ValueError("training.blocks trains part of the backbone, so it needs training.mode=finetune")
        if self.training.mode == "finetune" and not any(map(self.finetunes, self.backbones)):
            raise ValueError(
                "every backbone is `frozen` or a table, so there is none to fine-tune; set training.mode=frozen"
            )
        if self.training.layer_decay and self.training.mode == "frozen" and not self.pretrain:
            raise ValueError("training.layer_decay is the backbone's, so it needs training.mode=finetune")
        sets_decay = self.training.weight_decay != Training().weight_decay
        if sets_decay and self.training.mode == "frozen" and not self.pretrain:
            raise ValueError("training.weight_decay is the backbone's, which is frozen; use head.weight_decay")
        if self.data.split and self.evaluation.split == "holdout":
            raise ValueError("data.split already gives the split; remove evaluation.split")
        if self.evaluation.test and (self.data.split or self.evaluation.split != "kfold"):
            raise ValueError("evaluation.test sets images aside from a k-fold split; it cannot join another kind")
        return self

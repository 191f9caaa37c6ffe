"""Describes backbones and finished models without loading them."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from dr_lab.base.cache import cached
from dr_lab.base.errors import DrLabError
from dr_lab.base.keys import file_digest, key_of
from dr_lab.base.versions import installed, versions_of
from dr_lab.config.data import Preprocess
from dr_lab.config.training import Backbone, Inference

SMALL_CNN = "small_cnn"
# A timm model at another size than its own. At 518 px, DINOv2 has over five times as many patches.
SHORT_NAMES = {"dinov2_small": ("vit_small_patch14_dinov2", (224, 224))}
NAMED_BACKBONES = (
    *SHORT_NAMES,
    *(f"efficientnet_b{n}" for n in range(8)),
    "resnext50_32x4d",
    "nasnetalarge",
    "vgg16",
    SMALL_CNN,
)


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True)


class BackboneSpec(Spec):
    model: str  # timm's name, with the tag of its weights
    weights: str  # pretrained, random, or a file's digest
    size: tuple[int, int]
    features: Literal["pooled", "stages", "map"]
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    parameters: int
    has_batch_norm: bool
    is_transformer: bool = False  # attention, and no BatchNorm

    @property
    def is_pretrained_transformer(self) -> bool:
        return self.is_transformer and self.weights != "random"


class Network(Spec):
    """A backbone and a head. Their weights lie in the run folder under these keys."""

    spec: BackboneSpec
    backbone: str
    head: str
    preprocess: Preprocess
    inference: Inference


class Joined(Spec):
    """A weighted mean of models, or the product of a cascade's stages."""

    how: Literal["mean", "product"]
    members: list["Network | Joined"]
    columns: list[list[int]]  # for each member and class, the member's own class, or -1 if it has no say
    weights: list[float]


Model = Network | Joined


def networks_in(model: Model) -> list[Network]:
    return [model] if isinstance(model, Network) else [leaf for member in model.members for leaf in networks_in(member)]


def weights_in(model: Model) -> list[str]:
    """The keys of the model's weights files."""
    return list(dict.fromkeys(key for network in networks_in(model) for key in (network.backbone, network.head)))


def with_weights(model: Model, renamed: Callable[[str], str]) -> Model:
    if isinstance(model, Network):
        return model.model_copy(update={"backbone": renamed(model.backbone), "head": renamed(model.head)})
    return model.model_copy(update={"members": [with_weights(member, renamed) for member in model.members]})


def mean_of(members: list[Model], classes: int, weights: list[float] | None = None) -> Joined:
    equal = [1 / len(members)] * len(members)
    return Joined(how="mean", members=members, columns=[list(range(classes))] * len(members), weights=weights or equal)


def describe(backbone: Backbone, size: tuple[int, int] | None, stages: bool = False) -> BackboneSpec:
    """Remembered in the cache, so that planning or rerunning an experiment need not import timm.

    `stages` asks for stage features where the entry names none.
    """
    weights = backbone.weights
    if weights not in ("pretrained", "random"):
        if not Path(weights).is_file():
            raise DrLabError(
                f"backbones: {backbone.name}: {weights} does not exist. Give a file, pretrained or random."
            )
        weights = file_digest(Path(weights))
    features = backbone.features or ("stages" if stages else None)
    name = backbone.model or backbone.name
    model, usual_size = SHORT_NAMES.get(name, (name, None))
    asked = model, weights, backbone.size or size or usual_size, features

    def write(path: Path) -> None:
        from dr_lab.models.backbones import measure

        path.write_text(measure(*asked).model_dump_json())

    key = key_of(asked, installed("timm"), versions_of("backbones", "features"))
    return BackboneSpec.model_validate_json(cached("backbones", f"{key}.json", write).read_bytes())

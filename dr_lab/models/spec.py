"""Describes backbones and finished models without loading them."""

import json
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, Field

from dr_lab.base.keys import key_of
from dr_lab.config.data import Preprocess
from dr_lab.config.training import Inference

# A timm model at another size than its default. At 518 px, DINOv2 has over five times as many patches.
SHORT_NAMES = {
    "dinov2_small": ("vit_small_patch14_dinov2", (224, 224)),
    "retfound": ("vit_large_patch16_224.mae", (224, 224)),
    "retfound_dinov2": ("vit_large_patch14_dinov2", (224, 224)),
}
NEED_A_FILE = ("retfound", "retfound_dinov2")  # or they would get timm's weights for their architecture
OWN_BACKBONES: dict[str, Any] = {}  # those that users have registered, by name
NAMED_BACKBONES = (
    *SHORT_NAMES,
    *(f"efficientnet_b{n}" for n in range(8)),
    "resnext50_32x4d",
    "nasnetalarge",
    "vgg16",
    "small_cnn",
)


class BackboneSpec(BaseModel, frozen=True):
    model: str  # the architecture's name in its library; timm's has the tag of its weights
    weights: str  # pretrained, random, a repository on the hub, or a digest
    size: tuple[int, int]
    features: Literal["pooled", "stages", "map"]
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    parameters: int
    has_batch_norm: bool
    is_transformer: bool = False  # attention, and no BatchNorm
    # These two are left out where they have their defaults, since a spec is part of many keys.
    library: Literal["timm", "transformers", "plugin", "embeddings"] = Field("timm", exclude_if=lambda x: x == "timm")
    options: str = Field("", exclude_if=lambda x: not x)  # all else that builds it, as JSON, so that a spec is hashable

    @property
    def build_options(self) -> dict[str, Any]:
        return json.loads(self.options or "{}")

    @property
    def is_pretrained_transformer(self) -> bool:
        return self.is_transformer and self.weights != "random"


class Network(BaseModel, frozen=True):
    """A backbone and a head. Their weights lie in the run folder under these keys."""

    spec: BackboneSpec
    backbone: str
    head: str
    preprocess: Preprocess
    inference: Inference

    @property
    def flips(self) -> list[str]:
        """The views that it averages. The first is the image as it is."""
        return ["", *self.inference.flips]

    @property
    def input_key(self) -> str:
        return key_of(self.preprocess, self.spec.size)

    @property
    def encoder_key(self) -> str:
        return key_of(self.spec, self.backbone)


class Combination(BaseModel, frozen=True):
    """A weighted mean of models, the product of a cascade's stages, or that of a model and its correction."""

    how: Literal["mean", "product", "normalised_product"]
    members: list["Network | Combination"]
    columns: list[list[int]]  # for each member and class, the member's column, or -1 if it has none
    weights: list[float]  # in a normalised product, the first is the model's exponent


Model = Network | Combination


def networks_in(model: Model) -> list[Network]:
    return [model] if isinstance(model, Network) else [leaf for member in model.members for leaf in networks_in(member)]


def weights_in(model: Model) -> list[str]:
    """The keys of the model's weights files."""
    return list(dict.fromkeys(key for network in networks_in(model) for key in (network.backbone, network.head)))


def with_weights(model: Model, renamed: Callable[[str], str]) -> Model:
    if isinstance(model, Network):
        return model.model_copy(update={"backbone": renamed(model.backbone), "head": renamed(model.head)})
    return model.model_copy(update={"members": [with_weights(member, renamed) for member in model.members]})


def mean_of(members: list[Model], classes: int, weights: list[float] | None = None) -> Combination:
    equal = [1 / len(members)] * len(members)
    return Combination(
        how="mean", members=members, columns=[list(range(classes))] * len(members), weights=weights or equal
    )

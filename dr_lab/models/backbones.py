"""Any timm model as a function from 8-bit images to features."""

from pathlib import Path
from typing import Any, Self

import timm
import torch
from safetensors.torch import load_file, save_file
from timm.models import group_parameters
from torch import Tensor, nn

from dr_lab.errors import DrLabError, suggestion
from dr_lab.files import atomic
from dr_lab.models.spec import SMALL_CNN, BackboneSpec


class SmallCnn(nn.Sequential):
    """Three convolutions and a dense layer. The head is the second dense layer."""

    pretrained_cfg = {"input_size": (3, 128, 128), "mean": (0.0,) * 3, "std": (1.0,) * 3}

    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for before, after in ((3, 16), (16, 32), (32, 64)):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        # Pooling to a fixed grid keeps the dense layer small at 1000 px.
        super().__init__(*layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(64 * 16, 128), nn.ReLU())
        for weight in (parameter for parameter in self.parameters() if parameter.ndim > 1):
            nn.init.kaiming_normal_(weight)

    def group_matcher(self) -> str:
        return r"^(\d+)"

    def forward_features(self, images: Tensor) -> Tensor:
        for layer in list(self)[:-4]:
            images = layer(images)
        return images


class Encoder(nn.Module):
    def __init__(self, spec: BackboneSpec, weights: Path | None) -> None:
        super().__init__()
        self.spec = spec
        self.network = _create(spec.model, spec.size, spec.features)
        if weights:
            self.network.load_state_dict(load_file(weights))
        self.register_buffer("mean", 255 * torch.tensor(spec.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("scale", 1 / (255 * torch.tensor(spec.std).view(3, 1, 1)), persistent=False)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        """Takes batch × height × width × RGB on the scale of 0 to 255, which is channels-last as it stands."""
        return _features(self.network, (images.permute(0, 3, 1, 2) - self.mean) * self.scale, self.spec.features)  # type: ignore[operator]

    def train_only_last(self, blocks: int) -> None:
        groups = group_parameters(self.network, self.network.group_matcher(), output_values=True)
        for number in sorted(groups)[:-blocks]:
            for parameter in groups[number]:
                parameter.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():  # else a frozen BatchNorm's statistics would still move
            own = list(module.parameters())
            if own and not any(parameter.requires_grad for parameter in own):
                module.eval()
        return self


def save_weights(network: nn.Module, path: Path) -> None:
    with atomic(path) as partial:
        save_file({name: value.cpu().contiguous() for name, value in network.state_dict().items()}, partial)


def _features(network: Any, images: Tensor, kind: str) -> Tensor:
    return (network(images) if kind == "pooled" else network.forward_features(images)).flatten(1)


def _create(model: str, size: tuple[int, int], features: str, **loading: Any) -> Any:
    if model == SMALL_CNN:
        network = SmallCnn()
    else:
        fixed_size = timm.models.get_pretrained_cfg(model).fixed_input_size  # type: ignore[union-attr]
        network = timm.create_model(model, num_classes=0, **({"img_size": size} if fixed_size else {}), **loading)
    if features == "map":  # drop the dense layers, which are most of VGG
        for name in ("pre_logits", "head"):
            if hasattr(network, name):
                setattr(network, name, nn.Identity())
    return network


def measure(model: str, weights: str, size: tuple[int, int] | None, features: Any) -> BackboneSpec:
    if model == SMALL_CNN:
        if weights != "random":
            raise DrLabError("backbones: small_cnn has no pretrained weights. Write `small_cnn: {weights: random}`.")
        settings: Any = SmallCnn.pretrained_cfg
    else:
        model, settings = _resolve(model, weights)
    size = size or settings["input_size"][1:]
    network = _create(model, size, features).eval()
    try:
        with torch.no_grad():
            width = _features(network, torch.zeros(1, 3, *size), features).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise DrLabError(
            f"backbones: {model} cannot take {size[0]} × {size[1]} px ({error}). Change its size."
        ) from None
    return BackboneSpec(
        model=model,
        weights=weights,
        size=size,
        features=features,
        width=width,
        mean=settings["mean"],
        std=settings["std"],
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        has_batch_norm=any(isinstance(module, nn.BatchNorm2d) for module in network.modules()),
    )


def _resolve(model: str, weights: str) -> tuple[str, dict[str, Any]]:
    if not timm.is_model(model):
        raise DrLabError(
            f"backbones: timm has no model '{model}'. {suggestion(model, [SMALL_CNN, *timm.list_models()])}"
        )
    if model in ("efficientnet_b6", "efficientnet_b7"):  # timm has weights only for the TensorFlow ports
        model = f"tf_{model}"
    architecture = model.partition(".")[0]
    try:
        settings: Any = timm.models.get_pretrained_cfg(model)
    except RuntimeError:
        tags = timm.list_pretrained(f"{architecture}.*")
        raise DrLabError(f"backbones: timm has no weights '{model}'. {suggestion(model, tags)}") from None
    if weights == "pretrained" and not settings.has_weights:
        raise DrLabError(f"backbones: timm has no weights for {model}. Give `weights: FILE` or `weights: random`.")
    return f"{architecture}.{settings.tag}" if settings.tag else architecture, settings.to_dict()


def fetch_weights(spec: BackboneSpec, source: str, path: Path) -> None:
    """Saves the starting weights at `path`. `source` is pretrained, random or a file."""

    def create(**loading: Any) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return _create(spec.model, spec.size, spec.features, **loading)

    network = random = create()
    if source != "random":
        overlay = {} if source == "pretrained" else {"file": source}
        try:
            network = create(pretrained=True, pretrained_cfg_overlay=overlay)
        except Exception as error:  # the hub, the network and each file format have errors of their own
            reason = str(error).strip().partition("\n")[0]
            raise DrLabError(
                f"backbones: the weights of {spec.model} could not be loaded from {overlay.get('file', 'the hub')} "
                f"({reason}). Check the connection, or give `weights: FILE` or `weights: random`."
            ) from None
        # timm loads a file leniently once the classifier is dropped, and leaves what it misses random.
        pairs = zip(network.named_parameters(), random.parameters(), strict=True)
        if missed := [name for (name, new), old in pairs if new.ndim > 1 and new.std() > 0 and new.equal(old)]:
            raise DrLabError(f"backbones: {source} lacks {len(missed)} weights of {spec.model}, such as {missed[0]}.")
    save_weights(network, path)

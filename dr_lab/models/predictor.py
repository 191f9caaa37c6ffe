"""A saved model as one nn.Module, from pixels to probabilities.

A run and `dr-lab predict` evaluate the same module from cached features, which many models share.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dr_lab.base.errors import DrLabError, ListedError
from dr_lab.data.image_cache import ImageCache
from dr_lab.data.recipes import recipe_of
from dr_lab.models.encoder import Encoder
from dr_lab.models.features import FLIPPED_AXES, FeatureCache
from dr_lab.models.heads import ClassificationHead
from dr_lab.models.spec import Model, Network, networks_in
from dr_lab.standalone.decisions import SMALLEST_PROBABILITY

TIE_BREAK = 1e-3
IMAGES_AT_ONCE = 4096


class Predictor(nn.Module):
    """Backbones and heads with their flips, and the ensembles, blends and cascades that combine them.

    `dr_lab.load_model` makes one, and its docstring has an example.

    Attributes:
        classes: The names of the classes, in the order of the output's columns.
        inputs: For each argument of `forward`, its `preprocess` settings and its height and width. There is one,
            unless the model is a blend of backbones that differ in those.
    """

    def __init__(
        self,
        model: Model,
        heads: Mapping[str, ClassificationHead],
        backbone_at: Callable[[str], Path] | None = None,
        classes: Sequence[str] = (),
    ) -> None:
        """Without `backbone_at`, which gives the file of a backbone's key, only `from_features` works."""
        super().__init__()
        self.model, self.classes, networks = model, tuple(classes), networks_in(model)
        inputs = {network.input_key: (network.preprocess, network.spec.size) for network in networks}
        self.inputs, self._input_keys = list(inputs.values()), list(inputs)
        self.heads, self.encoders = nn.ModuleDict(heads), nn.ModuleDict()
        for key, network in {network.encoder_key: network for network in networks}.items():
            if backbone_at:
                self.encoders[key] = Encoder(network.spec, backbone_at(network.backbone))
        self.eval()

    def preprocess(self, paths: str | Path | Sequence[str | Path]) -> tuple[Tensor, ...]:
        """Reads image files as the run did, and gives the arguments of `forward`."""
        paths = [paths] if isinstance(paths, str | Path) else paths
        files, batches = [str(Path(path).absolute()) for path in paths], []
        for preprocess, size in self.inputs:
            cache = ImageCache(recipe_of(preprocess), size)
            keys, broken = cache.ingest(files)
            if broken:
                raise ListedError({"Images that cannot be read": [f"{path}: {why}" for path, why in broken.items()]})
            batches.append(torch.from_numpy(cache.images(keys, files).batch(np.arange(len(files)))))
        return tuple(batches)

    def forward(self, *images: Tensor) -> Tensor:
        """Takes preprocessed RGB images of shape (batch, height, width, 3) on the scale of 0 to 255, one tensor for
        each of `inputs`. Gives probabilities of shape (batch, classes), before any recalibration or threshold."""
        shapes = [(*size, 3) for _, size in self.inputs]
        if [tuple(getattr(batch, "shape", ()))[1:] for batch in images] != shapes:
            raise DrLabError(
                f"The model takes batches of images of shape {shapes}. Call model(*model.preprocess(files))."
            )
        return self.from_features(self.model, self.features_of(*images))

    def features_of(self, *images: Tensor) -> Callable[[Network, str], Tensor]:
        """For these images, a function that gives a network's features under a flip."""
        by_input, computed = dict(zip(self._input_keys, images, strict=True)), {}

        def of_view(network: Network, flip: str) -> Tensor:
            encoder, source, flips = key = network.encoder_key, network.input_key, tuple(network.flips)
            if key not in computed:  # the folds of a frozen backbone share them
                pixels = by_input[source]
                views = [pixels.flip([axis + 1 for axis in FLIPPED_AXES[x]]) if x else pixels for x in flips]
                # In one batch, so that an exported graph holds the backbone once.
                computed[key] = self.encoders[encoder](torch.cat(views)).float().unflatten(0, (len(flips), -1))
            return computed[key][flips.index(flip)]

        return of_view

    def from_features(self, model: Model, features_of: Callable[[Network, str], Tensor]) -> Tensor:
        if isinstance(model, Network):
            views = [self._of_view(model, features_of(model, flip)) for flip in model.flips]
            return functools.reduce(torch.add, views) / len(views)
        members = [
            functional.pad(self.from_features(member, features_of), (0, 1), value=1)[:, columns]
            for member, columns in zip(model.members, model.columns, strict=True)
        ]
        if model.how == "product":
            return functools.reduce(torch.mul, members)
        if model.how == "normalised_product":  # the correction was fitted to probabilities with this floor
            product = members[0].clamp(min=SMALLEST_PROBABILITY) ** model.weights[0] * members[1]
            return product / product.sum(1, keepdim=True)
        return functools.reduce(torch.add, map(torch.mul, members, model.weights)) / sum(model.weights)

    def _of_view(self, network: Network, features: Tensor) -> Tensor:
        # In double precision, a sure answer does not round to exactly 1. An infinite logit must not pass for one.
        logits = self.heads[network.head](features).double()
        probabilities = logits.where(logits.isfinite(), math.nan).softmax(1)
        if network.inference.average != "votes":
            return probabilities
        votes = functional.one_hot(probabilities.argmax(1), probabilities.shape[1]).double()
        return (1 - TIE_BREAK) * votes + TIE_BREAK * probabilities  # which keeps equal votes in order


def load_heads(model: Model, weights_at: Callable[[str], Path]) -> dict[str, ClassificationHead]:
    return {network.head: ClassificationHead.load(weights_at(network.head)) for network in networks_in(model)}


@torch.no_grad()
def predict_from_cache(
    model: Model,
    indices: np.ndarray,
    cache_of: Callable[[Network], FeatureCache],
    heads: Mapping[str, ClassificationHead],
) -> np.ndarray:
    """The probabilities of these images. Only the features that are not in the cache yet are computed."""
    stored: dict[tuple[int, str], tuple[np.ndarray, np.ndarray]] = {}
    for network in networks_in(model):  # one at a time, since each may have to load its backbone
        cache = cache_of(network)
        stored |= {(id(network), flip): (cache.ensure(indices, flip), cache.table) for flip in network.flips}

    def features_of(start: int, network: Network, flip: str) -> Tensor:
        slots, table = stored[id(network), flip]
        return torch.from_numpy(table[slots[start : start + IMAGES_AT_ONCE]])

    predictor, starts = Predictor(model, heads), range(0, len(indices), IMAGES_AT_ONCE)
    probabilities = torch.cat([predictor.from_features(model, functools.partial(features_of, x)) for x in starts])
    if not probabilities.isfinite().all():
        raise DrLabError(
            "The model's outputs are not finite numbers, so nothing can be decided from them. "
            "If you wrote the strategy, check what it returns."
        )
    return probabilities.numpy()

"""The kinds of part that a strategy is made of. Each kind has one small hook.

Hooks use only the methods of the tensors they are given, so reading an experiment never imports torch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import numpy as np

from dr_lab.base.classes import Classes
from dr_lab.base.errors import DrLabError
from dr_lab.base.keys import key_of
from dr_lab.config.section import Named, Section
from dr_lab.data.sampler import Draw
from dr_lab.strategies.plugins import live_version, module_version

if TYPE_CHECKING:
    from torch import Tensor

Output = Literal["linear", "cosine", "cumulative", "gaussian", "kernel"]
Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Rows:
    """The training rows: all that a part ever sees."""

    labels: np.ndarray
    groups: np.ndarray
    classes: Classes

    @property
    def counts(self) -> np.ndarray:
        return self.classes.count(self.labels)

    def by_class(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.labels == label) for label in range(len(self.classes))]


@dataclass(frozen=True)
class Context:
    """What a loss knows. `counts` are of the rows as drawn, so that two parts never correct one imbalance twice."""

    counts: np.ndarray
    classes: Classes
    progress: float = 0.0  # the share of the epochs that lie behind when this one ends

    @property
    def prior(self) -> np.ndarray:
        return self.counts / self.counts.sum()


class Part(Section):
    """Its fields are its options in the experiment file."""

    name: ClassVar[str]
    search: ClassVar[dict[str, tuple[Any, ...]]] = {}  # what `training.trials` tries; the default first
    raises_recall: ClassVar[bool] = True  # of the rare class under argmax; the common suite holds it to that
    needs_linear_output: ClassVar[bool] = False
    version: ClassVar[int] = 1  # raised when the same options would train another model
    source_version: ClassVar[str | None] = None  # of a user's module, as it was when it registered the part

    @classmethod
    def code_version(cls) -> list[Any]:
        """Of this class and those that it builds on."""
        numbers = [vars(kind).get("version") for kind in cls.__mro__]
        is_builtin = cls.__module__.startswith("dr_lab.")
        return [[n for n in numbers if n], None if is_builtin else cls.source_version or key_of(live_version(cls))]

    def refusal(self, rows: Rows) -> str | None:
        """Why the part cannot work on these rows, if it cannot."""
        return None

    def retrains_head(self) -> bool:
        return isinstance(self, Retraining)

    def starts_at(self) -> float:
        """The share of the epochs before which no checkpoint shows this part's effect."""
        return 0.0


class Sampling(Part):
    """Which rows are drawn."""

    def draw(self, rows: Rows, once: np.random.Generator, fresh: np.random.Generator) -> Draw:
        """One pass. `once` gives the same numbers in every pass, and `fresh` new ones."""
        raise NotImplementedError

    def copy_augmentation(self) -> list[Named]:
        return []


class Mixing(Part):
    """What is mixed into a batch."""

    def partners(self, rows: Rows, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """For each of `count` draws, another row and its share of the mixture."""
        raise NotImplementedError


class Loss(Part):
    """Takes cross-entropy's place."""

    output: ClassVar[Output] = "linear"

    def losses(self, logits: Tensor, labels: Tensor, context: Context) -> Tensor:
        """One for each row."""
        raise NotImplementedError


class Cost(Part):
    """Changes each row's loss. A strategy may have several."""

    def adjust(self, losses: Tensor, logits: Tensor, labels: Tensor, context: Context) -> Tensor:
        raise NotImplementedError


class Start(Part):
    """Where training starts."""

    needs_linear_output = True

    def bias(self, context: Context) -> np.ndarray:
        raise NotImplementedError


class Retraining(Part):
    """A later stage that fits a new head on the finished backbone's features."""


class Resampling(Retraining):
    def resample(self, features: np.ndarray, labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError


class Refit(Retraining):
    """Fits the head by a method of its own."""

    def fit(self, features: np.ndarray, rows: Rows, seed: int) -> Weights:
        """The weights of a `kernel` output layer, for standardised features."""
        raise NotImplementedError


class Correction(Part):
    """Changes a finished head: `output.weight`, `output.bias`, or the `offset` that is added to its logits."""

    def correct(self, head: Weights, context: Context) -> Weights:
        raise NotImplementedError


@dataclass(frozen=True)
class Member:
    """One model of several."""

    parts: tuple[Part, ...]
    classes: Classes
    relabel: np.ndarray  # each class's number in the member's own task, or -1 if it does not train on that class


class Ensemble(Part):
    """Several models, which share the cell's budget of steps."""

    join: ClassVar[Literal["mean", "product"]]

    def members(self, classes: Classes) -> list[Member]:
        raise NotImplementedError

    def healthy_class(self, classes: Classes) -> str | None:
        """For a cascade, the class that its first stage tells from the rest."""
        return None


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.log_softmax(1).gather(1, labels[:, None])[:, 0]


def weighted(losses: Tensor, labels: Tensor, weights: np.ndarray, context: Context) -> Tensor:
    """Weights are scaled once, to a mean of 1 over the draw; scaling by each batch's own sum would bias it."""
    return losses * losses.new_tensor(weights / (weights @ context.prior))[labels]


PARTS: dict[str, type[Part]] = {}
Kind = TypeVar("Kind", bound=type[Part])


def register(name: str) -> Callable[[Kind], Kind]:
    def add(part: Kind) -> Kind:
        if name in PARTS and PARTS[name].__module__ != part.__module__:
            raise DrLabError(f"{part.__module__}: the strategy '{name}' exists already. Choose another name.")
        module = part.__module__
        is_users_module = not module.startswith(("dr_lab.", "__main__")) and hasattr(
            sys.modules.get(module), "__file__"
        )
        part.name, part.source_version = name, module_version(module) if is_users_module else None
        PARTS[name] = part
        return part

    return add

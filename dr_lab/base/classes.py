"""The classes of a task: their names, their order and which of them count as positive."""

from dataclasses import dataclass

import numpy as np

MAX_CLASSES = 100


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    positive: tuple[str, ...]  # empty where three or more classes have no healthy one
    ordinal: bool = False

    def __len__(self) -> int:
        return len(self.names)

    @property
    def is_positive(self) -> np.ndarray:
        return np.array([name in self.positive for name in self.names])

    @property
    def ordered(self) -> bool:
        """Whether the classes lie on one scale. Any two do: negative, then positive."""
        return self.ordinal or len(self) == 2

    @property
    def severity(self) -> np.ndarray:
        """Each class's place on that scale; for unordered classes, whether it is positive."""
        return np.arange(len(self)) if self.ordinal and len(self) > 2 else self.is_positive.astype(int)

    def count(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=len(self))

    def describe_positive(self, labels: np.ndarray) -> str:
        if not self.positive:
            return "no positive class" + " (each class is scored; data.positive can name the diseased ones)" * (
                len(self) > 2
            )
        return f"positive: {', '.join(self.positive)} (prevalence {self.is_positive[labels].mean():.1%})"

    def cascade_stages(self, healthy: int) -> list[tuple["Classes", np.ndarray]]:
        """The classes of each of a cascade's two stages, and each class's number there (-1 if it has none)."""
        is_ill = np.arange(len(self)) != healthy
        ill = self.names[:healthy] + self.names[healthy + 1 :]
        positive = tuple(name for name in ill if name in self.positive)
        if not self.positive and len(ill) > 2:
            grading = Classes(ill, ())
        else:
            grading = Classes(ill, positive if 0 < len(positive) < len(ill) else ill[1:], self.ordinal)
        return [
            (Classes(("none", "disease"), ("disease",)), is_ill.astype(int)),
            (grading, np.where(is_ill, is_ill.cumsum() - 1, -1)),
        ]

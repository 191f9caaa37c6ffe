"""One cell's predictions on one set, and the other ways to look at them."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from dr_lab.base.classes import Classes

DECISIONS = ("argmax", "tuned")


@dataclass(frozen=True)
class Scored:
    classes: Classes
    labels: np.ndarray
    groups: np.ndarray  # patients who share a picture are one group, and intervals treat them as one
    probabilities: np.ndarray
    recalibrated: np.ndarray | None
    argmax: np.ndarray
    tuned: np.ndarray
    patients: np.ndarray | None = None  # where they are not simply the groups

    def __getitem__(self, rows: np.ndarray) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: v[rows] for name, v in values.items() if isinstance(v, np.ndarray)})

    def merged(self, classes: Classes, into: np.ndarray, labels: np.ndarray) -> "Scored":
        """With each of the model's classes counted as the class `into` of a coarser task."""
        sums = np.eye(len(classes))[into]
        recalibrated = None if self.recalibrated is None else self.recalibrated @ sums
        return Scored(
            classes,
            labels,
            self.groups,
            self.probabilities @ sums,
            recalibrated,
            into[self.argmax],
            into[self.tuned],
        )

    def by_patient(self) -> Self:
        """A patient is as ill as their worst image, in truth and in prediction."""
        severity = self.classes.severity
        risk = self.probabilities @ severity
        patients = self.groups if self.patients is None else self.patients

        def worst(values: np.ndarray) -> np.ndarray:
            order = np.lexsort((risk, values, patients))
            return order[np.diff(patients[order], append=-1) != 0]

        chosen = {name: getattr(self, name) for name in ("labels", *DECISIONS)}
        return replace(self[worst(risk)], **{name: values[worst(severity[values])] for name, values in chosen.items()})

    def stages(self, healthy: int) -> tuple["Scored", "Scored"]:
        """A cascade's two questions: disease or none; and which class, among the truly diseased."""
        screening, grading = self.classes.stages(healthy)
        is_ill = np.arange(len(self.classes)) != healthy
        first = self.merged(screening, is_ill.astype(int), is_ill[self.labels].astype(int))
        ill, place = self[is_ill[self.labels]], is_ill.cumsum() - 1
        given = ill.probabilities[:, is_ill].clip(1e-300)
        given /= given.sum(1, keepdims=True)
        tuned = np.where(is_ill[ill.tuned], place[ill.tuned], given.argmax(1))
        second = Scored(grading, place[ill.labels], ill.groups, given, None, given.argmax(1), tuned)
        return replace(first, argmax=first.probabilities.argmax(1)), second

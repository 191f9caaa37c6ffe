"""One cell's predictions on one set, and the same by patient or by a cascade's stage."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from dr_lab.base.classes import Classes

DECISIONS = ("argmax", "tuned")


@dataclass(frozen=True)
class Predictions:
    classes: Classes
    labels: np.ndarray
    groups: np.ndarray  # patients who share a picture are one group, and intervals treat them as one
    probabilities: np.ndarray
    recalibrated: np.ndarray | None
    argmax: np.ndarray
    tuned: np.ndarray
    patients: np.ndarray | None = None  # where they are not simply the groups
    subgroups: np.ndarray | None = None  # of shape (image, column): the number of each image's subgroup

    def __getitem__(self, rows: np.ndarray) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: v[rows] for name, v in values.items() if isinstance(v, np.ndarray)})

    def merged(self, classes: Classes, into: np.ndarray, labels: np.ndarray) -> "Predictions":
        """With each of the model's classes counted as the class `into` of a coarser task."""
        sums = np.eye(len(classes))[into]
        recalibrated = None if self.recalibrated is None else self.recalibrated @ sums
        return Predictions(
            classes,
            labels,
            self.groups,
            self.probabilities @ sums,
            recalibrated,
            into[self.argmax],
            into[self.tuned],
            subgroups=self.subgroups,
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

    def screening_stage(self, healthy: int) -> "Predictions":
        """A cascade's first question: disease or none."""
        classes, numbers = self.classes.cascade_stages(healthy)[0]
        merged = self.merged(classes, numbers, numbers[self.labels])
        return replace(merged, argmax=merged.probabilities.argmax(1))

    def grading_stage(self, healthy: int) -> "Predictions":
        """Its second question: which class, among the truly diseased."""
        classes, numbers = self.classes.cascade_stages(healthy)[1]
        ill = self[numbers[self.labels] >= 0]
        given_ill = ill.probabilities[:, numbers >= 0].clip(1e-300)
        given_ill /= given_ill.sum(1, keepdims=True)
        tuned = np.where(numbers[ill.tuned] >= 0, numbers[ill.tuned], given_ill.argmax(1))
        return Predictions(classes, numbers[ill.labels], ill.groups, given_ill, None, given_ill.argmax(1), tuned)

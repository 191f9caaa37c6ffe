"""Strategies of several models."""

import numpy as np
from pydantic import Field

from dr_lab.base.classes import Classes
from dr_lab.config.section import Many, Named, Text
from dr_lab.data.sources.labels import pick
from dr_lab.strategies.parts import Ensemble, Member, Rows, register
from dr_lab.strategies.sampling import Undersample
from dr_lab.strategies.strategy import parts_of


@register("undersample_ensemble")
class UndersampleEnsemble(Ensemble):
    """Averages models that each train on another undersample."""

    draws: int = Field(3, ge=1, le=100)
    search = {"draws": (3, 5, 2)}
    join = "mean"

    def members(self, classes: Classes) -> list[Member]:
        return [Member((Undersample(),), classes, np.arange(len(classes)))] * self.draws


@register("two_stage")
class TwoStage(Ensemble):
    """Disease or none first, then the class among the diseased."""

    first: Many[Named] = ["none"]
    second: Many[Named] = ["smote_geometric"]
    healthy: Text | None = None
    join = "product"
    raises_recall = False  # that is up to its stages

    def healthy_class(self, classes: Classes) -> str | None:
        if self.healthy:
            return pick([self.healthy], classes.names, "two_stage: healthy")[0]
        negative = [name for name in classes.names if name not in classes.positive]
        return classes.names[0] if classes.ordinal else negative[0] if len(negative) == 1 else None

    def retrains_head(self) -> bool:
        return any(part.retrains_head() for part in parts_of([*self.first, *self.second], "two_stage"))

    def refusal(self, rows: Rows) -> str | None:
        if len(rows.classes) < 3:
            return "it needs three or more classes"
        return None if self.healthy_class(rows.classes) else "name the class without disease in `healthy`"

    def members(self, classes: Classes) -> list[Member]:
        screening, grading = classes.cascade_stages(classes.names.index(str(self.healthy_class(classes))))
        return [
            Member(parts_of(self.first, "two_stage: first"), *screening),
            Member(parts_of(self.second, "two_stage: second"), *grading),
        ]

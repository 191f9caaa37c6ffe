"""The `evaluation` block. docs/experiments.md explains each key."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dr_lab.config.section import Many, Section, unique

Share = Annotated[float, Field(gt=0, lt=1)]


class Decision(Section):
    """What `tuned` aims at. With nothing set: the best `evaluation.metric`."""

    sensitivity: Annotated[float, Field(gt=0, le=1)] | None = None
    specificity: Annotated[float, Field(gt=0, le=1)] | None = None
    cost_ratio: Annotated[float, Field(gt=0)] | None = None
    cut_points: Many[float] | None = None
    # With which `sensitivity` is to be reached. It is left out when unset, since the aim is part of some keys.
    confidence: Annotated[float, Field(ge=0.5, lt=1)] | None = Field(None, exclude_if=lambda x: x is None)

    @model_validator(mode="after")
    def _one_aim(self) -> Self:
        if len(self.model_dump(exclude_none=True, exclude={"confidence"})) > 1:
            raise ValueError("set one of sensitivity, specificity, cost_ratio and cut_points")
        if self.confidence and not (self.sensitivity and self.sensitivity < 1):
            raise ValueError("confidence is that of a target sensitivity, so set one that is under 1")
        if self.cut_points and self.cut_points != sorted(self.cut_points):
            raise ValueError("cut_points must rise")
        return self


class Evaluation(Section):
    split: Literal["kfold", "holdout", "official"] = "kfold"
    folds: int = Field(5, ge=2, le=100)
    holdout: Share = 0.2
    test: Share | None = None
    validation: float = Field(0.15, gt=0, le=0.5)
    split_seed: int = Field(0, ge=0)
    seeds: Annotated[Many[Annotated[int, Field(ge=0, lt=2**31)]], AfterValidator(unique)] = Field(
        [0, 1, 2], min_length=1
    )
    metric: str | None = None
    score: dict[str, float] = Field(default_factory=dict)
    decision: Decision = Decision()
    margin: float = Field(0.01, gt=0)
    at_specificity: Share = 0.9
    at_prevalence: Share | None = None
    per_patient: bool = False

    def with_metric(self, ordinal: bool) -> Self:
        usual = "score" if self.score else "kappa" if ordinal else "balanced_accuracy"
        return self.model_copy(update={"metric": self.metric or usual})

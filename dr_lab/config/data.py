"""The `data`, `external` and `preprocess` blocks. docs/experiments.md explains each key."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from dr_lab.config.section import Many, Named, Section, Text, unique
from dr_lab.standalone import Intensity

Role = Literal["train", "val", "test"]
Side = Annotated[int, Field(ge=16, le=2048)]
# Height, then width; one number is a square.
Size = Annotated[tuple[Side, Side], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else (v, v))]
Columns = Text | Annotated[list[Text], Field(min_length=1)]


Subgroup = Text | Annotated[dict[Text, Many[float]], Field(min_length=1, max_length=1)]  # a column, and any cut points


class Download(Section):
    url: str = Field(pattern="^https?://")
    md5: Text = Field(pattern="^[0-9a-f]{32}$")


class Synthetic(Section):
    patients: int = Field(500, ge=10, le=100_000)
    size: Side = 160
    seed: int = Field(0, ge=0)


class Data(Section):
    root: Path | None = None
    download: Download | None = None
    synthetic: Synthetic | None = None
    layout: str | None = None
    labels: Path | Annotated[list[Path], Field(min_length=1)] | None = None
    sheet: Text | None = None
    encoding: str | None = None
    images: Path | None = None
    class_level: int | None = Field(None, ge=1, le=10)
    image: Columns | None = None
    label: Columns | None = None
    findings: Many[Text] | None = None
    group: Text | None = None
    group_pattern: str | None = None
    subgroups: Many[Subgroup] = Field(default_factory=list)
    split: Text | None = None
    part: Role | None = None
    classes: Annotated[Many[Text] | None, AfterValidator(unique)] = None
    ordinal: bool | None = None
    positive: Annotated[Many[Text] | None, AfterValidator(unique)] = None
    map: dict[Text, Text] = Field(default_factory=dict)
    ignore: Many[Text] = Field(default_factory=list)
    exclude: Many[Text] = Field(default_factory=list)
    skip_broken: bool = False
    allow: Many[Literal["masks", "blank", "no_patient"]] = Field(default_factory=list)
    duplicates: Literal["near", "exact"] = "near"
    same_patients: bool | None = None  # of another set: whether an id means the same person as in `data`

    @property
    def subgroup_cuts(self) -> dict[str, list[float]]:
        """By column. They are empty where dr-lab is to choose them."""
        entries: list[dict[str, list[float]]] = [
            {entry: []} if isinstance(entry, str) else entry for entry in self.subgroups
        ]
        return {column: sorted(set(cuts)) for entry in entries for column, cuts in entry.items()}

    @field_validator("group_pattern")
    @classmethod
    def _has_one_bracket(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and re.compile(pattern).groups != 1:
                raise ValueError(r"put one pair of brackets around the patient's id, as in '^(\d+)_'")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            b"a b ".decode(encoding or "utf-8", "ignore")
        except LookupError:
            raise ValueError(f"'{encoding}' is no encoding; write one such as utf-8, gbk or cp1251") from None
        return encoding

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if not (self.root or self.download or self.synthetic):
            raise ValueError("say where the images are: data.root=PATH, or DATA=PATH with make")
        if self.root and self.synthetic:
            raise ValueError("this experiment generates synthetic images; drop `root` or `synthetic`")
        if self.group and self.group_pattern:
            raise ValueError("give `group` or `group_pattern`, not both")
        if self.findings and (len(self.findings) > 1 or self.findings == ["all"]):
            raise ValueError("a run takes one finding; name one in `findings`, and run the others separately")
        return self


class External(Data):
    stands_for: Many[Text] | None = None


class Preprocess(Section):
    recipe: str | None = None
    size: Size | None = None
    graham: bool = False
    mask: bool | None = None
    steps: Many[Named] | None = None
    intensity: Intensity | None = None

    @model_validator(mode="before")
    @classmethod
    def _steps_stand_alone(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("steps") is not None and given.get("recipe"):
            raise ValueError("give `recipe` or `steps`, not both")
        return given

    @field_validator("intensity")
    @classmethod
    def _rises(cls, intensity: Intensity | None) -> Intensity | None:
        if isinstance(intensity, tuple) and intensity[0] >= intensity[1]:
            raise ValueError("give the value that becomes black, then the higher one that becomes white")
        return intensity

"""The records that a run saves."""

from typing import Any

from pydantic import BaseModel

from dr_lab.analysis.comparison import Arm, Question
from dr_lab.base.checksums import Checksum
from dr_lab.config.experiment import Experiment
from dr_lab.models.schedule import Schedule
from dr_lab.models.spec import BackboneSpec, Model

FORMAT = 2
ALL_FOLDS = -1  # the fold of a model that combines them
UNADAPTED, ADAPTED = "unadapted", "adapted"  # the two models that an adaptation compares


class CellId(BaseModel):
    """Where a cell stands in the comparison."""

    variant: str
    backbone: str
    strategy: str
    seed: int
    fold: int

    @property
    def arm(self) -> Arm:
        return Arm(self.variant, self.backbone, self.strategy)

    def __str__(self) -> str:
        return f"{self.variant} {self.backbone} {self.strategy} fold {self.fold} seed {self.seed}".strip()


class LaunchedCell(CellId):
    key: str


class FitRecord(BaseModel):
    """The fit of one network or head."""

    name: str = ""
    history: list[dict[str, float | None]]
    kept_epoch: int
    met_conditions: bool
    steps: int
    seconds: float
    drawn: list[int] = []  # the images of each class in one pass
    copies: int = 0  # how many of them are synthetic
    schedule: Schedule | None = None  # None for a head that a strategy fits by its own method
    penalty: float | None = None  # the one that was chosen, for a head that is solved exactly
    packages: dict[str, list[str]] = {}


class WeightsRecord(BaseModel):
    """Written after the weights, so that it marks them as whole."""

    files: dict[str, Checksum]  # they, and any backbone whose features they were fitted on
    fit: FitRecord | None = None  # None for published weights


class CellRecord(BaseModel):
    """Written last, so that it marks the cell as done."""

    model: Model
    fits: list[FitRecord]
    settings: str
    seconds: float
    runtime: float  # of predicting one image, if the score asks for it
    hardware: str
    pretraining: FitRecord | None = None
    packages: dict[str, list[str]] = {}  # those that trained its models and scored its images
    inputs: dict[str, str] = {}  # what its key was made of
    files: dict[str, Checksum] = {}  # its probabilities and weights


class FeatureHardware(BaseModel):
    """What computed a frozen backbone's features, so that a job without a GPU finds them in the cache."""

    gpu: str  # its name, or nothing for a CPU
    precision: str


class Failure(BaseModel):
    cause: str
    log: str


class SavedModel(CellId):
    model: Model
    rule: list[float]
    calibration: list[float]
    held_out_auc: float | None
    made_from: dict[str, str] = {}  # what another run must have too, to blend with this model


class FitSettings(BaseModel):
    """Settings with which one or more of the reported cells were trained."""

    backbone: str
    spec: BackboneSpec
    schedule: Schedule


class LabelsBuy(BaseModel):
    """The scores of repeated draws of so many local labels, by draw and metric."""

    labels: int
    metrics: list[str]
    unadapted: list[list[float | None]]
    adapted: list[list[float | None]]
    refused: int


class AdaptationRecord(BaseModel):
    strategy: str  # of the model that was adapted
    has_head: bool
    labels_buy: list[LabelsBuy]
    methods: str  # of the run that the model comes from
    is_synthetic: bool


class RunRecord(BaseModel):
    format: int = FORMAT
    question: Question
    data_fingerprint: str
    packages: dict[str, str]  # those that trained the cells
    backbones: dict[str, BackboneSpec]
    facts: dict[str, Any]  # for the methods paragraph
    audit: dict[str, Any]
    skipped: dict[str, str]  # strategies that do not apply, and why
    missing: list[str]  # cells that are not done
    fits: list[FitSettings]
    weights: dict[str, str]  # the digest of each file that the models need
    experiment: Experiment  # config.yaml is a copy, which users may edit
    adaptation: AdaptationRecord | None = None  # in a folder of `dr-lab adapt`, whose data are the local images

    @property
    def is_synthetic(self) -> bool:
        return self.adaptation.is_synthetic if self.adaptation else bool(self.experiment.data.synthetic)

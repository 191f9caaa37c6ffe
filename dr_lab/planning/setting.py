"""All that the jobs on one backbone share, and the keys of what they produce."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dr_lab.base.keys import key_of
from dr_lab.base.versions import versions_of
from dr_lab.config.experiment import Experiment
from dr_lab.config.training import Backbone
from dr_lab.data.cache import Images
from dr_lab.models.schedule import Schedule, Stage, schedule_for
from dr_lab.models.spec import BackboneSpec
from dr_lab.planning.jobs import Job
from dr_lab.strategies import Correction, Retraining

# All that a product depends on, each under the words that tell a user what changed.
Inputs = dict[str, object]


@dataclass(frozen=True)
class Setting:
    experiment: Experiment  # resolved
    spec: BackboneSpec
    backbone: Backbone
    images: Images
    pretraining: Job | None = None
    is_pretraining: bool = False

    @property
    def finetunes(self) -> bool:
        return self.is_pretraining or self.experiment.finetunes(self.backbone)

    @cached_property
    def before_pretraining(self) -> "Setting":
        """The setting of the pre-training job."""
        return replace(self, pretraining=None, is_pretraining=True)

    @cached_property
    def published_key(self) -> str:
        return key_of(self.spec, versions_of("backbones"))

    @cached_property
    def start_key(self) -> str:
        """Of the backbone's weights before a cell trains."""
        return self.before_pretraining.network_key(self.pretraining) if self.pretraining else self.published_key

    def schedule(self, job: Job, whole_network: bool, drawn: int = 0) -> Schedule:
        stage: Stage = "retraining" if self.finetunes else "frozen"
        if whole_network:
            stage = "pretraining" if self.is_pretraining else "finetuning"
        return job.budgeted(schedule_for(stage, self.experiment, self.spec, job.cell_rows), drawn)

    def network_job(self, job: Job) -> Job:
        return job.with_strategy(job.strategy.without(Retraining, Correction))

    def head_job(self, job: Job) -> Job:
        return job.with_strategy(job.strategy.without(Correction))

    def network_key(self, job: Job) -> str:
        """Shared by the strategies that only correct the network's output or retrain its head."""
        return key_of(self._inputs(self.network_job(job), whole_network=True))

    def head_key(self, job: Job) -> str:
        return key_of(self.fit_inputs(job))

    def fit_inputs(self, job: Job) -> list[Inputs]:
        """Of the one or two fits that make the job's model: the whole network, and a head alone."""
        network = [self._inputs(self.network_job(job), whole_network=True)] if self.finetunes else []
        has_own_head = not self.finetunes or job.strategy.one(Retraining)
        return [*network, self._inputs(self.head_job(job), whole_network=False)] if has_own_head else network

    def _inputs(self, job: Job, whole_network: bool) -> Inputs:
        contents, evaluation = self.images.contents, self.experiment.evaluation
        schedule = self.schedule(job, whole_network)
        watched = " ".join((schedule.stop_metric, *schedule.keep_if))
        definitions = evaluation.score, evaluation.at_specificity, evaluation.at_prevalence
        products = versions_of("augmentation", "backbones", "features", "training", "metrics")
        return {
            **{f"dr-lab's code for {product}": number for product, number in products.items()},
            "the classes": [job.classes.ordinal, job.classes.is_positive],
            "the labels, the patients or the split": [
                [contents[job.train], job.rows.labels, np.unique(job.rows.groups, return_inverse=True)[1]],
                [contents[job.validation], job.validation_labels, job.seed],
            ],
            "the backbone": self.spec,
            "the strategy's options": job.strategy.options,
            "the strategy's code": job.strategy.code_version,
            **{f"the setting {name}": value for name, value in schedule.model_dump().items()},
            "the setting precision": self.experiment.training.precision,
            "the definition of the stopping metric": definitions if "score" in watched or "_at_" in watched else None,
            "the pre-training": self.start_key,
        }

"""A study: one variant of an experiment, with its data read and split, and every setting checked."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from dr_lab.analysis.decisions import check_aim
from dr_lab.analysis.metrics import Metrics
from dr_lab.audit.augmented import augmented_classes, describe_augmented
from dr_lab.base.errors import DrLabError
from dr_lab.base.keys import key_of, seed_of
from dr_lab.config.experiment import HELD_OUT, MAIN, MONITOR, PRETRAIN, TEST, TRAINING, VALIDATION, Experiment
from dr_lab.data.augmentation import default_augmentation
from dr_lab.data.dataset import Dataset, load_dataset
from dr_lab.data.splits import Splits, describe_untrained_copies, make_splits, set_aside
from dr_lab.models.spec import BackboneSpec, describe
from dr_lab.planning.jobs import Job
from dr_lab.planning.setting import Setting
from dr_lab.strategies import Rows, Strategy


@dataclass(frozen=True)
class Study:
    experiment: Experiment  # with the defaults that depend on the data filled in
    dataset: Dataset
    splits: Splits
    specs: dict[str, BackboneSpec]

    @cached_property
    def metrics(self) -> Metrics:
        return Metrics(self.dataset.classes, self.experiment.evaluation)

    @cached_property
    def labels(self) -> np.ndarray:
        return self.dataset.rows.target.to_numpy()

    @cached_property
    def _groups(self) -> np.ndarray:
        return pd.factorize(self.dataset.rows.group)[0]

    @cached_property
    def _other_sets(self) -> dict[str, np.ndarray]:
        sets = {TEST: self.splits.test} if len(self.splits.test) else {}
        return sets | {name: self.dataset.rows_of(name) for name in self.experiment.external}

    @cached_property
    def _monitor(self) -> np.ndarray:
        return self.dataset.rows_of(MONITOR)

    @cached_property
    def settings(self) -> dict[str, Setting]:
        return {
            backbone.name: Setting(self.experiment, spec, backbone, self.dataset.images(spec.size), self._pretraining())
            for backbone, spec in zip(self.experiment.backbones, self.specs.values(), strict=True)
        }

    def describe(self) -> str:
        """What was read, and the defaults that a newcomer may not expect."""
        experiment, classes = self.experiment, self.dataset.classes
        order = "ordered grades" if classes.ordinal else "unordered (for grades, set data.ordinal=true)"
        lines = [self.dataset.describe(), *([f"classes: {order}"] if len(classes) > 2 else [])]
        patients, groups = self.dataset.rows[["patient", "group"]].iloc[self.dataset.rows_of(MAIN)].nunique()
        lines.append(f"patients: {self.dataset.manifests[MAIN].describe_patients()}")
        if groups < patients:
            lines.append(f"copies: images that show one picture stay in one fold, which leaves {groups:,} groups")
        lines += filter(None, [describe_augmented(augmented_classes(self.dataset))])
        if self.splits.untrained_copies:
            lines.append(describe_untrained_copies(self.splits.untrained_copies))
        lines.append(f"preprocessing: {', '.join(name for name, _ in self.dataset.cache.recipe.steps)}")
        if experiment.preprocess.recipe == "plain":
            lines[-1] += " (for fundus photographs, set preprocess.recipe=fundus)"
        for backbone, spec in zip(experiment.backbones, self.specs.values(), strict=True):
            mode = "fine-tuned" if experiment.finetunes(backbone) else "frozen"
            lines.append(f"{backbone.name}: {spec.model} at {spec.size[0]} × {spec.size[1]} px, {mode}")
        return "\n".join(lines)

    def scored(self, fold: int, seed: int) -> dict[str, np.ndarray]:
        """The rows that a cell predicts, by set."""
        split = self.splits.by_fold_and_seed[fold, seed]
        return {TRAINING: split.train, VALIDATION: split.validation, HELD_OUT: split.held_out} | self._other_sets

    def job(self, strategy: Strategy, fold: int, seed: int, restart: int = 0) -> Job:
        split = self.splits.by_fold_and_seed[fold, seed]
        validation = np.append(split.validation, self._monitor)
        return self._job(strategy, MAIN, split.train, validation, seed_of(seed, fold, restart))

    def _job(self, strategy: Strategy, name: str, train: np.ndarray, validation: np.ndarray, seed: int) -> Job:
        rows = Rows(self.labels[train], self._groups[train], self.dataset.manifests[name].classes)
        return Job(strategy, train, rows, validation, self.labels[validation], seed, len(train))

    def _pretraining(self) -> Job | None:
        """One job for all folds and seeds, stopped on a part of its own set."""
        if not self.experiment.pretrain:
            return None
        rows = self.dataset.rows.iloc[self.dataset.rows_of(PRETRAIN)]
        train, validation = (
            part.index.to_numpy() for part in set_aside(rows, self.experiment.evaluation.validation, 0)
        )
        job = self._job(Strategy(), PRETRAIN, train, validation, 0)
        if not (job.rows.counts.all() and job.classes.count(job.validation_labels).all()):
            raise DrLabError("pretrain.data needs two patients of each class. Merge or ignore its smallest class.")
        return job


class Studies:
    """Makes studies. Variants that read or split the same data do so once."""

    def __init__(self) -> None:
        self._datasets: dict[str, Dataset] = {}
        self._splits: dict[str, Splits] = {}

    def _dataset(self, experiment: Experiment) -> tuple[str, Dataset, dict[str, BackboneSpec]]:
        specs = {
            backbone.name: describe(
                backbone, experiment.preprocess.size, stages=not (experiment.finetunes(backbone) or experiment.pretrain)
            )
            for backbone in experiment.backbones
        }
        size = next(iter(specs.values())).size
        sources = experiment.model_dump(mode="json", include={"data", "external", "pretrain", "monitor", "preprocess"})
        key = key_of(sources, size, sorted(experiment.training.keep_if))
        if key not in self._datasets:
            self._datasets[key] = load_dataset(experiment, size)
        return key, self._datasets[key], specs

    def of(self, experiment: Experiment) -> Study:
        key, dataset, specs = self._dataset(experiment)
        experiment = _resolved(experiment, dataset)
        key = key_of(key, experiment.evaluation)
        if key not in self._splits:
            rows = dataset.rows.iloc[dataset.rows_of(MAIN)]
            column = None if experiment.data.part else experiment.data.split  # one part alone is split anew
            self._splits[key] = make_splits(rows, dataset.classes, experiment.evaluation, column)
        study = Study(experiment, dataset, self._splits[key], specs)
        _check_metrics(study)
        return study


def _resolved(experiment: Experiment, dataset: Dataset) -> Experiment:
    classes, evaluation = dataset.classes, experiment.evaluation
    usual = "score" if evaluation.score else "kappa" if classes.ordinal else "balanced_accuracy"
    found = {"classes": list(classes.names), "positive": list(classes.positive) or None, "ordinal": classes.ordinal}
    augmentation = experiment.augmentation
    return experiment.model_copy(
        update={
            "data": experiment.data.model_copy(update=found),
            "preprocess": dataset.preprocess,
            "augmentation": default_augmentation(dataset.cache.recipe) if augmentation is None else augmentation,
            "evaluation": evaluation.model_copy(update={"metric": evaluation.metric or usual}),
        }
    )


def _check_metrics(study: Study) -> None:
    metrics, experiment = study.metrics, study.experiment
    for name in experiment.evaluation.score:
        metrics.check(name, "evaluation.score", also=("runtime",))
    if "score" in experiment.evaluation.score or list(experiment.evaluation.score) == ["runtime"]:
        raise DrLabError("evaluation.score must be a sum of other metrics, such as {sensitivity: 2, ppv: 1}.")
    metrics.check(str(experiment.evaluation.metric), "evaluation.metric")
    metrics.check(experiment.training.stop_metric, "training.stop_metric")
    for name in experiment.training.keep_if:
        metrics.check(name, "training.keep_if", also=("monitor_positive",) if experiment.monitor else ())
    check_aim(metrics)
    aim, evaluation = experiment.evaluation.decision, experiment.evaluation
    about_positives = {
        "evaluation.decision": aim.sensitivity or aim.specificity or aim.cost_ratio,
        "evaluation.at_prevalence": evaluation.at_prevalence,
        "evaluation.per_patient": evaluation.per_patient,
        "monitor": experiment.monitor,
    }
    for key in (key for key, is_set in about_positives.items() if is_set and not metrics.classes.positive):
        raise DrLabError(f"{key} is about the diseased classes, and their names do not say which. Set data.positive.")

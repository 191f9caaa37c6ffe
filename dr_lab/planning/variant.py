"""One variant of an experiment, with its data read and split and its settings checked. Only a sweep has several."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from dr_lab.analysis.decisions import check_evaluation, misses_allowed
from dr_lab.analysis.metrics import Metrics
from dr_lab.audit.augmented import augmented_classes, describe_augmented
from dr_lab.base.errors import DrLabError
from dr_lab.base.keys import key_of, seed_of
from dr_lab.config.experiment import HELD_OUT, MAIN, MONITOR, PRETRAIN, TEST, TRAINING, VALIDATION, Experiment
from dr_lab.config.training import Backbone
from dr_lab.data.augmentation import default_augmentation
from dr_lab.data.embeddings import embeddings_of
from dr_lab.data.experiment_data import ExperimentData, load_data
from dr_lab.data.sources.patients import describe_patients
from dr_lab.data.splits import Splits, describe_untrained_duplicates, inner_folds, make_splits, set_aside
from dr_lab.models.spec import BackboneSpec
from dr_lab.planning.backbone_setup import BackboneSetup
from dr_lab.planning.backbone_specs import backbone_spec
from dr_lab.planning.fit_task import FitTask
from dr_lab.strategies import ImbalanceStrategy, Rows
from dr_lab.strategies.catalogue import strategy_trials
from dr_lab.strategies.plugins import load_plugin


@dataclass(frozen=True)
class Variant:
    experiment: Experiment  # with the defaults that depend on the data filled in
    dataset: ExperimentData
    splits: Splits
    specs: dict[str, BackboneSpec]

    @cached_property
    def metrics(self) -> Metrics:
        return Metrics(self.dataset.classes, self.experiment.evaluation)

    @cached_property
    def labels(self) -> np.ndarray:
        return self.dataset.rows.target.to_numpy()

    @cached_property
    def groups(self) -> np.ndarray:
        return pd.factorize(self.dataset.rows.group)[0]

    @cached_property
    def _other_sets(self) -> dict[str, np.ndarray]:
        sets = {TEST: self.splits.test} if len(self.splits.test) else {}
        return sets | {name: self.dataset.indices_of(name) for name in self.experiment.external}

    @cached_property
    def _added(self) -> np.ndarray:
        return np.flatnonzero(self.dataset.rows.set.isin(self.dataset.added))

    @cached_property
    def _monitor(self) -> np.ndarray:
        return self.dataset.indices_of(MONITOR)

    @cached_property
    def setups(self) -> dict[str, BackboneSetup]:
        return {backbone.name: self._setup(backbone) for backbone in self.experiment.backbones}

    def _setup(self, backbone: Backbone) -> BackboneSetup:
        experiment, spec = self.experiment, self.specs[backbone.name]
        if backbone.embeddings:
            unaugmented = experiment.model_copy(update={"augmentation": []})
            return BackboneSetup(unaugmented, spec, backbone, embeddings_of(self.dataset.rows, backbone.embeddings))
        return BackboneSetup(experiment, spec, backbone, self.dataset.images(spec.size), self._pretraining())

    def describe(self) -> str:
        """What was read, and the defaults that a newcomer may not expect."""
        experiment, classes = self.experiment, self.dataset.classes
        order = "ordered grades" if classes.ordinal else "unordered (for grades, set data.ordinal=true)"
        lines = [self.dataset.describe(), *([f"classes: {order}"] if len(classes) > 2 else [])]
        patients, groups = self.dataset.rows[["patient", "group"]].iloc[self.dataset.indices_of(MAIN)].nunique()
        lines.append(f"patients: {describe_patients(self.dataset.manifests[MAIN])}")
        if groups < patients:
            lines.append(f"duplicates: files that show one photograph stay in one fold, which leaves {groups:,} groups")
        lines += filter(None, [describe_augmented(augmented_classes(self.dataset))])
        if self.splits.untrained_duplicates:
            lines.append(describe_untrained_duplicates(self.splits.untrained_duplicates))
        if steps := [name for name, _ in self.dataset.recipe.steps]:
            hint = " (for fundus photographs, set preprocess.recipe=fundus)" * (experiment.preprocess.recipe == "plain")
            lines.append(f"preprocessing: {', '.join(steps)}{hint}")
        return "\n".join([*lines, *map(self._describe_backbone, experiment.backbones)])

    def _describe_backbone(self, backbone: Backbone) -> str:
        spec, mode = self.specs[backbone.name], "fine-tuned" if self.experiment.finetunes(backbone) else "frozen"
        if mode == "frozen" and (keys := self.experiment.gradient_settings):
            mode += f"; its head is trained by gradient descent, because {keys[0]} is set"
        if backbone.embeddings:
            return f"backbone {backbone.name}: embeddings of {spec.width:,} numbers, {mode}"
        if spec.library == "plugin":
            mode += f", with {spec.width:,} features"
            if spec.weights == "random":
                mode += "; it loads no weights, so they are random"
        if spec.weights not in ("pretrained", "random"):
            mode += f"\n  its input is scaled with the mean {spec.mean} and the std {spec.std}"
        return f"backbone {backbone.name}: {spec.model} at {spec.size[0]} × {spec.size[1]} px, {mode}"

    def scored(self, fold: int, seed: int) -> dict[str, np.ndarray]:
        """The images that a cell predicts, by set."""
        split = self.splits.by_fold_and_seed[fold, seed]
        train, validation = split.train, split.validation
        if self.cross_fits:
            train = validation = np.union1d(train, validation)
        return {TRAINING: train, VALIDATION: validation, HELD_OUT: split.held_out} | self._other_sets

    @property
    def cross_fits(self) -> bool:
        """Whether every image that a fold does not hold out both trains and, in an inner fold, validates."""
        return self.experiment.training.solver == "exact" and not self.splits.has_given_validation

    @cached_property
    def _inner_folds(self) -> dict[tuple[int, int], np.ndarray]:
        trains = {split: self.scored(*split)[TRAINING] for split in self.splits.by_fold_and_seed}
        return {split: inner_folds(self.labels[x], self.groups[x], seed_of(*split)) for split, x in trains.items()}

    def task(self, strategy: ImbalanceStrategy, fold: int, seed: int, restart: int = 0) -> FitTask:
        scored = self.scored(fold, seed)
        train, validation = scored[TRAINING], np.append(scored[VALIDATION], self._monitor)
        added = self._added
        task = self._task(strategy, MAIN, np.append(train, added), validation, seed_of(seed, fold, restart))
        if self.cross_fits:  # the added images are in no inner fold, so they train every head and validate none
            folds = self._inner_folds[fold, seed]
            return replace(task, train_folds=np.append(folds, np.full(len(added), -1)), validation_folds=folds)
        if self.experiment.training.solver == "exact":
            return replace(
                task, train_folds=np.full(len(task.train), -1), validation_folds=np.zeros(len(validation), int)
            )
        return task

    def _task(
        self, strategy: ImbalanceStrategy, name: str, train: np.ndarray, validation: np.ndarray, seed: int
    ) -> FitTask:
        rows = Rows(self.labels[train], self.groups[train], self.dataset.manifests[name].classes)
        return FitTask(strategy, train, rows, validation, self.labels[validation], seed, len(train))

    def _pretraining(self) -> FitTask | None:
        """One task for all folds and seeds, which is validated on some images of the pre-training set."""
        if not self.experiment.pretrain:
            return None
        rows = self.dataset.rows.iloc[self.dataset.indices_of(PRETRAIN)]
        train, validation = (
            side.index.to_numpy() for side in set_aside(rows, self.experiment.evaluation.validation, 0)
        )
        task = self._task(ImbalanceStrategy(), PRETRAIN, train, validation, 0)
        if not (task.rows.counts.all() and task.classes.count(task.validation_labels).all()):
            raise DrLabError("pretrain.data needs two patients of each class. Merge or ignore its smallest class.")
        return task


def load_variants(experiments: dict[str, Experiment]) -> dict[str, Variant]:
    """Variants that read or split the same data do so once."""
    datasets: dict[str, ExperimentData] = {}
    splits: dict[str, Splits] = {}
    variants = {}
    for name, experiment in experiments.items():
        specs = _backbone_specs(experiment)
        size = next((spec.size for spec in specs.values() if spec.library != "embeddings"), None)
        sources = experiment.model_dump(
            mode="json", include={"data", "external", "also_train_on", "pretrain", "monitor", "preprocess"}
        )
        data_key = key_of(sources, size or str(experiment.embedding_tables[0]), sorted(experiment.training.keep_if))
        if data_key not in datasets:
            datasets[data_key] = load_data(experiment, size)
        dataset = datasets[data_key]
        experiment = _resolved(experiment, dataset)
        split_key = key_of(data_key, experiment.evaluation)
        if split_key not in splits:
            rows = dataset.rows.iloc[dataset.indices_of(MAIN)]
            column = None if experiment.data.part else experiment.data.split  # one subset alone is split anew
            splits[split_key] = make_splits(rows, dataset.classes, experiment.evaluation, column)
        variants[name] = Variant(experiment, dataset, splits[split_key], specs)
        _check_metrics(variants[name])
    return variants


def _backbone_specs(experiment: Experiment) -> dict[str, BackboneSpec]:
    for plugin in experiment.plugins:
        load_plugin(plugin)
    return {
        backbone.name: backbone_spec(
            backbone, experiment.preprocess.size, stages=not (experiment.finetunes(backbone) or experiment.pretrain)
        )
        for backbone in experiment.backbones
    }


def _resolved(experiment: Experiment, dataset: ExperimentData) -> Experiment:
    classes, evaluation = dataset.classes, experiment.evaluation
    found = {"classes": list(classes.names), "positive": list(classes.positive) or None, "ordinal": classes.ordinal}
    augmentation = experiment.augmentation
    return experiment.model_copy(
        update={
            "data": experiment.data.model_copy(update=found),
            "training": experiment.training.model_copy(update={"solver": _solver(experiment)}),
            "preprocess": dataset.preprocess,
            "augmentation": default_augmentation(dataset.recipe) if augmentation is None else augmentation,
            "evaluation": evaluation.with_metric(classes.ordinal),
        }
    )


def _solver(experiment: Experiment) -> str:
    """One for all strategies, so that none wins or loses by its procedure."""
    # A penalty on the weights does nothing to a cosine layer, which only early stopping can keep from overfitting.
    strategies = strategy_trials(experiment).items()
    cosine = [name for name, trials in strategies if trials[0].on_fixed_features().output == "cosine"]
    if experiment.training.solver == "exact" and cosine:
        raise DrLabError(f"strategies: {cosine[0]} needs gradient descent, so set training.solver=gradient.")
    if experiment.training.solver != "auto":
        return experiment.training.solver
    return "gradient" if cosine or experiment.gradient_settings else "exact"


def _check_metrics(variant: Variant) -> None:
    metrics, experiment = variant.metrics, variant.experiment
    check_evaluation(metrics)
    for split in variant.splits.by_fold_and_seed if experiment.evaluation.decision.confidence else ():
        validation = variant.scored(*split)[VALIDATION]
        is_positive = metrics.classes.is_positive[variant.labels[validation]]
        misses_allowed(len(set(variant.groups[validation][is_positive])), experiment.evaluation.decision)
    metrics.check(experiment.training.stop_metric, "training.stop_metric")
    for name in experiment.training.keep_if:
        metrics.check(name, "training.keep_if", also=("monitor_positive",) if experiment.monitor else ())
    if experiment.monitor:
        metrics.check_has_positives("monitor")

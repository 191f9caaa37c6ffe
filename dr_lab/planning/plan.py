"""The plan: every cell of an experiment, each under the key of all that it depends on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dr_lab.base import team
from dr_lab.base.cache import cache_folder
from dr_lab.base.errors import DrLabError, Faults
from dr_lab.base.keys import key_of
from dr_lab.base.versions import versions_of
from dr_lab.config.experiment import Experiment
from dr_lab.config.variants import variants_of
from dr_lab.data.recipes import Recipe
from dr_lab.planning.jobs import Job
from dr_lab.planning.setting import Inputs, Setting
from dr_lab.planning.study import Studies, Study
from dr_lab.run_folder.folder import RunFolder
from dr_lab.run_folder.records import Place
from dr_lab.strategies import Correction, Refit
from dr_lab.strategies.catalogue import Contender, contenders_of

MAX_CELLS = 50_000


@dataclass(frozen=True)
class Cell:
    place: Place
    study: Study
    contender: Contender

    @property
    def setting(self) -> Setting:
        return self.study.settings[self.place.backbone]

    @property
    def jobs(self) -> list[Job]:
        """One for each trial."""
        return _jobs(self.study, self.contender, self.place.fold, self.place.seed)

    @property
    def leaves(self) -> list[Job]:
        """The jobs that each train one model."""
        return [leaf for job in self.jobs for leaf in job.leaves()]

    @property
    def scored(self) -> dict[str, np.ndarray]:
        return self.study.scored(self.place.fold, self.place.seed)

    @cached_property
    def inputs(self) -> dict[str, str]:
        """A digest of each thing that the cell depends on. One that follows from another comes after it."""
        experiment, setting, jobs = self.study.experiment, self.setting, self.jobs
        evaluation, contents = experiment.evaluation, setting.images.contents
        strategies = [job.strategy for trial in jobs for job in (trial, *trial.leaves())]
        fits = [inputs for job in self.leaves for inputs in setting.fit_inputs(job)]
        aim = evaluation.model_dump(include={"metric", "score", "decision", "at_specificity", "at_prevalence"})
        inputs: Inputs = {
            "the preprocessing": [experiment.preprocess, setting.spec.size],
            "the images": setting.images.digest,
            "the training mode": setting.finetunes,
            "the strategy or its number of trials": [strategy.options for strategy in strategies],
            "the code of the strategy": [strategy.code_version for strategy in strategies],
            **{name: [fit[name] for fit in fits] for name in fits[0]},
            "the images that are scored": [contents[rows] for rows in self.scored.values()],
            "the inference settings": [experiment.inference.flips, experiment.inference.average],
            "dr-lab's code for inference": versions_of("inference"),
            "whether the score counts runtime": "runtime" in evaluation.score,
            "the aim by which a trial is chosen": aim if len(jobs) > 1 else None,
            "dr-lab's code for choosing a trial": versions_of("decisions") if len(jobs) > 1 else None,
        }
        return {name: key_of(value) for name, value in inputs.items()}

    @cached_property
    def key(self) -> str:
        # All the images are there to explain a change. What counts is those that the cell trains on and scores.
        return key_of({name: value for name, value in self.inputs.items() if name != "the images"})


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    folder: RunFolder
    studies: dict[str, Study]  # by variant
    cells: list[Cell]
    skipped: dict[str, str]

    @property
    def first(self) -> Study:
        return next(iter(self.studies.values()))

    @property
    def resolved(self) -> Experiment:
        """A sweep keeps its open settings open, since its variants may settle them differently."""
        return self.experiment if self.experiment.sweep else self.first.experiment

    @cached_property
    def by_key(self) -> dict[str, Cell]:
        """Of cells that are the same work under two names, the first."""
        distinct: dict[str, Cell] = {}
        for cell in self.cells:
            distinct.setdefault(cell.key, cell)
        return distinct

    def pending(self) -> list[Cell]:
        return [cell for key, cell in self.by_key.items() if not self.folder.is_done(key)]


def make_plan(experiment: Experiment) -> Plan:
    folder = RunFolder(experiment.output)
    folder.check_is_ours()
    variants = variants_of(experiment)
    # First all that can be checked without the data.
    contenders = {name: contenders_of(variant) for name, variant in variants.items()}
    for variant in variants.values():
        Recipe.of(variant.preprocess)
    count = sum(
        len(contenders[name]) * len(v.backbones) * len(v.evaluation.seeds) * v.evaluation.folds
        for name, v in variants.items()
    )
    if count > MAX_CELLS:
        raise DrLabError(
            f"This experiment has {count:,} cells, over the limit of {MAX_CELLS:,}. Split it into several."
        )

    maker = Studies()
    # Ranks and other launches wait here, and then find the images cached.
    with team.claim(cache_folder("locks") / f"{key_of(experiment.data)}.lock"):
        studies = {name: maker.of(variant) for name, variant in variants.items()}
        for study in studies.values():
            study.settings  # noqa: B018
    for study in {id(study.dataset): study for study in studies.values()}.values():
        study.dataset.check_images(study.experiment.data_blocks)
    if len({study.dataset.classes for study in studies.values()}) > 1:
        raise DrLabError("sweep.grid: the variants have different classes, so one report cannot hold them.")

    cells, skipped, faults = [], {}, Faults()
    for name, study in studies.items():
        refusals = {contender.name: _refusal(study, contender) for contender in contenders[name]}
        for contender in contenders[name]:
            if (reason := refusals[contender.name]) and contender.optional:
                skipped[contender.name] = reason
            elif reason:
                faults.add("Strategies that cannot work on this data", f"{contender.name}: {reason}")
        cells += [
            Cell(
                Place(variant=name, backbone=backbone, strategy=contender.name, seed=seed, fold=fold), study, contender
            )
            for backbone in study.specs
            for fold, seed in study.splits.by_fold_and_seed
            for contender in contenders[name]
            if not refusals[contender.name]
        ]
    faults.raise_if_any()
    return Plan(experiment, folder, studies, cells, skipped)


def _jobs(study: Study, contender: Contender, fold: int, seed: int) -> list[Job]:
    trials = contender.trials
    return [study.job(strategy, fold, seed, trials[:place].count(strategy)) for place, strategy in enumerate(trials)]


def _refusal(study: Study, contender: Contender) -> str | None:
    any_frozen = not all(map(study.experiment.finetunes, study.experiment.backbones))
    for job in (job for split in study.splits.by_fold_and_seed for job in _jobs(study, contender, *split)):
        if reason := job.refusal():
            return reason
        for leaf in job.leaves() if any_frozen else ():
            if (refit := leaf.strategy.one(Refit)) and leaf.strategy.without(Refit, Correction).parts:
                return f"{refit.name} fits the head itself, so with a frozen backbone other parts have nothing to train"
    return None

"""A finished cell's predictions, and the cells derived from several: blends and a sweep's best settings."""

import shutil
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from dr_lab.analysis.calibration import fit_blend, fit_calibration
from dr_lab.analysis.comparison import CELL, Learner, probabilities_of
from dr_lab.analysis.decisions import fit_rule, validation_score
from dr_lab.config.experiment import HELD_OUT, VALIDATION, BlendMember
from dr_lab.config.variants import BEST
from dr_lab.errors import DrLabError
from dr_lab.files import atomic
from dr_lab.models.spec import Model, mean_of, networks_in
from dr_lab.run_folder import PREDICTION_TABLES, CellRecord, Place, RunFolder, SavedModel
from dr_lab.runner.plan import Cell, Plan
from dr_lab.runner.study import Study


@dataclass(frozen=True)
class Outcome:
    place: Place
    study: Study
    probabilities: dict[str, np.ndarray]  # by set
    record: CellRecord

    @classmethod
    def load(cls, cell: Cell, folder: RunFolder) -> "Outcome":
        saved, scored = folder.cell(cell.key), cell.scored
        ends = np.cumsum([len(rows) for rows in scored.values()])[:-1]
        probabilities = dict(zip(scored, np.split(np.load(saved / "probabilities.npy"), ends), strict=True))
        return cls(
            cell.place, cell.study, probabilities, CellRecord.model_validate_json((saved / "cell.json").read_bytes())
        )

    @property
    def learner(self) -> Learner:
        return Learner(self.place.variant, self.place.backbone, self.place.strategy)

    @property
    def rows(self) -> dict[str, np.ndarray]:
        return self.study.scored(self.place.fold, self.place.seed)

    def on(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self.study.labels[self.rows[name]], self.probabilities[name]

    @cached_property
    def rule(self) -> np.ndarray:
        return fit_rule(*self.on(VALIDATION), self.study.metrics)

    @cached_property
    def saved(self) -> SavedModel:
        labels, probabilities = self.on(HELD_OUT)
        return SavedModel(
            **self.place.model_dump(),
            model=self.record.model,
            rule=self.rule.tolist(),
            calibration=fit_calibration(*self.on(VALIDATION)).tolist(),
            held_out_auc=self.study.metrics.ranking(labels, probabilities, np.ones((1, len(labels))))["auc"][0],
        )

    def moved(self, **place: str) -> "Outcome":
        return replace(self, place=self.place.model_copy(update=place))


def complete_outcomes(plan: Plan) -> list[Outcome]:
    """Of the learners whose cells are all done: a mean over some of the folds could not be paired with the rest."""
    by_learner: dict[tuple[str, ...], list[Cell]] = defaultdict(list)
    for cell in plan.cells:
        by_learner[cell.place.variant, cell.place.backbone, cell.place.strategy].append(cell)
    complete = [cells for cells in by_learner.values() if all(plan.folder.is_done(cell.key) for cell in cells)]
    outcomes = [Outcome.load(cell, plan.folder) for cells in complete for cell in cells]
    outcomes += _blends(plan, outcomes)
    return outcomes + (_best_variants(outcomes) if can_choose_variant(plan) else [])


def can_choose_variant(plan: Plan) -> bool:
    """Only if the variants hold out the same images; else one's validation rows are another's held-out rows."""

    def held_out(study: Study) -> dict[tuple[int, int], list[str]]:
        rows = study.dataset.rows
        return {key: rows.key.iloc[split.held_out].tolist() for key, split in study.splits.by_fold_and_seed.items()}

    distinct = list({id(study.splits): study for study in plan.studies.values()}.values())
    return len(plan.studies) > 1 and all(held_out(study) == held_out(distinct[0]) for study in distinct[1:])


def _best_variants(outcomes: list[Outcome]) -> list[Outcome]:
    rivals: dict[tuple, dict[str, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        place = outcome.place
        rivals[place.backbone, place.strategy, place.fold][place.variant].append(outcome)

    def mean_score(seeds: list[Outcome]) -> float:
        return float(np.mean([validation_score(*one.on(VALIDATION), one.study.metrics) for one in seeds]))

    best = []
    for variants in rivals.values():
        for outcome in max(variants.values(), key=mean_score):
            record = outcome.record.model_copy(
                update={"settings": f"{outcome.place.variant} {outcome.record.settings}".strip()}
            )
            best.append(replace(outcome.moved(variant=BEST), record=record))
    return best


def _blends(plan: Plan, outcomes: list[Outcome]) -> list[Outcome]:
    blended = []
    for variant, study in plan.studies.items():
        own = [outcome for outcome in outcomes if outcome.place.variant == variant]
        for name, members in study.experiment.blends.items():
            found = [_member(member, own, study, plan.folder) for member in members]
            for strategy, seed, fold in (key for key in found[0] if all(key in member for member in found)):
                place = Place(variant=variant, backbone=name, strategy=strategy, seed=seed, fold=fold)
                blended.append(_blend(place, study, [member[strategy, seed, fold] for member in found]))
    return blended


def _blend(place: Place, study: Study, members: list[Outcome]) -> Outcome:
    weights = fit_blend(members[0].on(VALIDATION)[0], [member.probabilities[VALIDATION] for member in members])
    records = [member.record for member in members]
    record = records[0].model_copy(
        update={
            "model": mean_of([record.model for record in records], len(study.dataset.classes), weights.tolist()),
            "fits": [],
            "settings": "weights " + " ".join(f"{weight:.2f}" for weight in weights),
            "seconds": sum(record.seconds for record in records),
            "runtime": sum(record.runtime for record in records),
        }
    )
    sets = members[0].probabilities
    return Outcome(
        place, study, {s: np.average([m.probabilities[s] for m in members], 0, weights) for s in sets}, record
    )


def _member(member: BlendMember, own: list[Outcome], study: Study, folder: RunFolder) -> dict[tuple, Outcome]:
    if member.run:
        own = from_other_run(member.run, member.backbone, study)
        for outcome in own:
            _copy_weights(outcome.record.model, RunFolder(member.run), folder)
    return {(x.place.strategy, x.place.seed, x.place.fold): x for x in own if x.place.backbone == member.backbone}


def from_other_run(path: Path, backbone: str, study: Study) -> list[Outcome]:
    """Another run's cells, which must have given every image the role that it has in this one."""
    other, classes = RunFolder(path), study.dataset.classes
    variant = other.record.question.variant
    models = [model for model in other.models if (model.variant, model.backbone) == (variant, backbone)]
    mismatch = DrLabError(
        f"blends: {path} has no backbone '{backbone}' with this experiment's classes, images, folds and seeds. "
        "Give both experiments the same data, external and evaluation blocks."
    )
    splits = study.splits.by_fold_and_seed
    if other.record.question.classes != classes or not {(m.fold, m.seed) for m in models} >= splits.keys():
        raise mismatch
    tables = pd.concat([other.table(name) for name in PREDICTION_TABLES])
    cells = tables.groupby([*CELL, "set"], observed=True).indices
    outcomes = []
    for model in (model for model in models if (model.fold, model.seed) in splits):
        place, probabilities = Place(**model.model_dump(include=set(CELL))), {}
        for name, rows in study.scored(model.fold, model.seed).items():
            theirs = tables.iloc[cells.get((*place.model_dump().values(), name), [])]
            if theirs.image.tolist() != study.dataset.rows.image.iloc[rows].tolist():
                raise mismatch
            probabilities[name] = probabilities_of(theirs, classes)
        record = CellRecord(model=model.model, fits=[], settings="", seconds=0, runtime=0, hardware="")
        outcomes.append(Outcome(place, study, probabilities, record))
    return outcomes


def _copy_weights(model: Model, source: RunFolder, target: RunFolder) -> None:
    for key in (key for network in networks_in(model) for key in (network.backbone, network.head)):
        if not target.weights(key).exists():
            with atomic(target.weights(key)) as partial:
                shutil.copyfile(source.weights(key), partial)

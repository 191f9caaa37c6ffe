"""Blends: cells of several backbones or runs, weighted on inner validation."""

import numpy as np

from dr_lab.analysis.calibration import fit_blend
from dr_lab.base.versions import all_packages
from dr_lab.collecting.other_runs import from_other_run, with_copied_weights
from dr_lab.collecting.outcomes import Outcome
from dr_lab.config.experiment import VALIDATION, BlendMember
from dr_lab.models.spec import mean_of
from dr_lab.planning.plan import Plan
from dr_lab.planning.study import Study
from dr_lab.run_folder.finished import FinishedRun
from dr_lab.run_folder.records import Place


def blends(plan: Plan, outcomes: list[Outcome]) -> list[Outcome]:
    blended = []
    for variant, study in plan.studies.items():
        own = [outcome for outcome in outcomes if outcome.place.variant == variant]
        for name, members in study.experiment.blends.items():
            found = [_member(plan, variant, member, own) for member in members]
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
            "pretraining": None,
            "packages": all_packages(record.packages for record in records),
            "settings": "weights " + " ".join(f"{weight:.2f}" for weight in weights),
            "seconds": sum(record.seconds for record in records),
            "runtime": sum(record.runtime for record in records),
        }
    )
    mixed = {
        name: np.average([m.probabilities[name] for m in members], 0, weights) for name in members[0].probabilities
    }
    return Outcome(place, study, mixed, record, members[0].made_from)


def _member(plan: Plan, variant: str, member: BlendMember, outcomes: list[Outcome]) -> dict[tuple, Outcome]:
    if member.run:
        outcomes = with_copied_weights(from_other_run(plan, variant, member), FinishedRun(member.run), plan.folder)
    return {(x.place.strategy, x.place.seed, x.place.fold): x for x in outcomes if x.place.backbone == member.backbone}

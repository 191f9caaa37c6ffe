"""Blends: cells of several backbones or runs, weighted on the validation images."""

import numpy as np

from dr_lab.analysis.calibration import fit_blend
from dr_lab.base.versions import all_packages
from dr_lab.collecting.cell_results import CellResult
from dr_lab.collecting.other_runs import from_other_run, with_copied_weights
from dr_lab.config.experiment import VALIDATION, BlendMember
from dr_lab.models.spec import mean_of
from dr_lab.planning.plan import Plan
from dr_lab.planning.variant import Variant
from dr_lab.run_folder.finished import FinishedRun
from dr_lab.run_folder.records import CellId


def blends(plan: Plan, results: list[CellResult]) -> list[CellResult]:
    blended = []
    for variant_name, variant in plan.variants.items():
        of_variant = [result for result in results if result.id.variant == variant_name]
        for name, members in variant.experiment.blends.items():
            found = [_member(plan, variant_name, member, of_variant) for member in members]
            for strategy, seed, fold in (key for key in found[0] if all(key in member for member in found)):
                cell_id = CellId(variant=variant_name, backbone=name, strategy=strategy, seed=seed, fold=fold)
                blended.append(_blend(cell_id, variant, [member[strategy, seed, fold] for member in found]))
    return blended


def _blend(cell_id: CellId, variant: Variant, members: list[CellResult]) -> CellResult:
    # A member that was solved exactly has validated on more images than one that was trained by gradient descent.
    indices = {name: min((member.indices[name] for member in members), key=len) for name in members[0].indices}
    each = {
        name: [member.probabilities[name][np.isin(member.indices[name], shared)] for member in members]
        for name, shared in indices.items()
    }
    weights = fit_blend(variant.labels[indices[VALIDATION]], each[VALIDATION])
    records = [member.record for member in members]
    record = records[0].model_copy(
        update={
            "model": mean_of([record.model for record in records], len(variant.dataset.classes), weights.tolist()),
            "fits": [],
            "pretraining": None,
            "packages": all_packages(record.packages for record in records),
            "settings": "weights " + " ".join(f"{weight:.2f}" for weight in weights),
            "seconds": sum(record.seconds for record in records),
            "runtime": sum(record.runtime for record in records),
        }
    )
    mixed = {name: np.average(probabilities, 0, weights) for name, probabilities in each.items()}
    return CellResult(cell_id, variant, indices, mixed, record, members[0].made_from)


def _member(plan: Plan, variant_name: str, member: BlendMember, results: list[CellResult]) -> dict[tuple, CellResult]:
    if member.run:
        results = with_copied_weights(from_other_run(plan, variant_name, member), FinishedRun(member.run), plan.folder)
    return {(x.id.strategy, x.id.seed, x.id.fold): x for x in results if x.id.backbone == member.backbone}

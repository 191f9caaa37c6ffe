"""A sweep's best settings, chosen on the validation images within each fold."""

import copy
from collections import defaultdict

from dr_lab.collecting.cell_results import CellResult
from dr_lab.config.sweep import BEST
from dr_lab.planning.plan import Plan
from dr_lab.planning.variant import Variant


def can_choose_variant(plan: Plan) -> bool:
    """Only if the variants hold out the same images, with the same labels.

    Else one's validation images are another's held-out images, or they answer different questions.
    """

    def held_out(variant: Variant) -> dict[tuple[int, int], list[str]]:
        rows = variant.dataset.rows.key + variant.dataset.rows.label
        return {key: rows.iloc[split.held_out].tolist() for key, split in variant.splits.by_fold_and_seed.items()}

    distinct = list({id(variant.splits): variant for variant in plan.variants.values()}.values())
    return len(plan.variants) > 1 and all(held_out(variant) == held_out(distinct[0]) for variant in distinct[1:])


def best_variants(results: list[CellResult]) -> list[CellResult]:
    rivals: dict[tuple, list[CellResult]] = defaultdict(list)
    for result in results:
        # Never across seeds: they have other folds, so one seed validates on images that another holds out.
        rivals[result.id.backbone, result.id.strategy, result.id.fold, result.id.seed].append(result)
    best = [copy.copy(max(variants, key=CellResult.validation_score)) for variants in rivals.values()]
    for result in best:  # each copy has kept its tuning
        settings = f"{result.id.variant} {result.record.settings}".strip()
        result.record = result.record.model_copy(update={"settings": settings})
        result.id = result.id.model_copy(update={"variant": BEST})
    return best

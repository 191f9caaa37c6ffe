"""A sweep's best settings, chosen on inner validation within each fold."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from dr_lab.analysis.decisions import validation_score
from dr_lab.collecting.outcomes import Outcome
from dr_lab.config.experiment import VALIDATION
from dr_lab.config.variants import BEST
from dr_lab.planning.plan import Plan
from dr_lab.planning.study import Study


def can_choose_variant(plan: Plan) -> bool:
    """Only if the variants hold out the same images, with the same labels.

    Else one's validation rows are another's held-out rows, or they answer different questions.
    """

    def held_out(study: Study) -> dict[tuple[int, int], list[str]]:
        rows = study.dataset.rows.key + study.dataset.rows.label
        return {key: rows.iloc[split.held_out].tolist() for key, split in study.splits.by_fold_and_seed.items()}

    distinct = list({id(study.splits): study for study in plan.studies.values()}.values())
    return len(plan.studies) > 1 and all(held_out(study) == held_out(distinct[0]) for study in distinct[1:])


def best_variants(outcomes: list[Outcome]) -> list[Outcome]:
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

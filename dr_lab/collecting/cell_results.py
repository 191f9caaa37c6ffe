"""A finished cell's predictions."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dr_lab.analysis.comparison import Arm
from dr_lab.analysis.decisions import Tuning, tune, validation_score
from dr_lab.base.checksums import read_record
from dr_lab.base.keys import key_of
from dr_lab.config.experiment import HELD_OUT, TRAINING, VALIDATION
from dr_lab.planning.plan import Cell, Plan
from dr_lab.planning.variant import Variant
from dr_lab.run_folder.folder import RunFolder
from dr_lab.run_folder.records import CellId, CellRecord, SavedModel


def made_from(cell: Cell) -> dict[str, str]:
    """What must agree for two cells' predictions to be blended. Their backbones and preprocessing may differ."""
    variant, trials = cell.variant, cell.trials
    split = variant.splits.by_fold_and_seed[cell.id.fold, cell.id.seed]
    sets = cell.scored | {TRAINING: split.train, VALIDATION: split.validation}  # the same under either solver
    return {
        "image files": variant.dataset.files_digest,
        "labels": key_of([variant.labels[indices] for indices in sets.values()]),
        "strategy options": key_of([trial.options for trial in trials]),
        "strategy code": key_of([trial.code_version for trial in trials]),
    }


@dataclass
class CellResult:
    id: CellId
    variant: Variant
    indices: dict[str, np.ndarray]  # by set
    probabilities: dict[str, np.ndarray]
    record: CellRecord
    made_from: dict[str, str]

    @classmethod
    def load(cls, cell: Cell, folder: RunFolder) -> "CellResult":
        saved, scored = folder.cell(cell.key), cell.scored
        ends = np.cumsum([len(indices) for indices in scored.values()])[:-1]
        probabilities = dict(zip(scored, np.split(np.load(saved / "probabilities.npy"), ends), strict=True))
        return cls(
            cell.id, cell.variant, scored, probabilities, read_record(saved / "cell.json", CellRecord), made_from(cell)
        )

    def on(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The labels and probabilities of a set."""
        return self.variant.labels[self.indices[name]], self.probabilities[name]

    @cached_property
    def tuning(self) -> Tuning:
        return tune(*self.on(VALIDATION), self.variant.metrics, self.variant.groups[self.indices[VALIDATION]])

    def validation_score(self) -> float:
        return validation_score(*self.on(VALIDATION), self.variant.metrics, self.tuning)

    def saved_model(self) -> SavedModel:
        labels, probabilities = self.on(HELD_OUT)
        return SavedModel(
            **self.id.model_dump(),
            model=self.record.model,
            rule=self.tuning.rule.tolist(),
            calibration=self.tuning.calibration.tolist(),
            held_out_auc=self.variant.metrics.of(labels, probabilities, probabilities.argmax(1), ["auc"])["auc"],
            made_from=self.made_from,
        )


def complete_results(plan: Plan) -> list[CellResult]:
    """Of the arms whose cells are all done: a mean over some of the folds could not be paired with the rest."""
    by_arm: dict[Arm, list[Cell]] = defaultdict(list)
    for cell in plan.cells:
        by_arm[cell.id.arm].append(cell)
    complete = [cells for cells in by_arm.values() if all(plan.folder.is_done(cell.key) for cell in cells)]
    return [CellResult.load(cell, plan.folder) for cells in complete for cell in cells]

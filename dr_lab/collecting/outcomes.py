"""A finished cell's predictions."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dr_lab.analysis.calibration import fit_calibration
from dr_lab.analysis.comparison import Learner
from dr_lab.analysis.decisions import fit_rule
from dr_lab.base.checksums import read_record
from dr_lab.base.keys import key_of
from dr_lab.config.experiment import HELD_OUT, VALIDATION
from dr_lab.planning.plan import Cell, Plan
from dr_lab.planning.study import Study
from dr_lab.run_folder.folder import RunFolder
from dr_lab.run_folder.records import CellRecord, Place, SavedModel


def made_from(cell: Cell) -> dict[str, str]:
    """What must agree for two cells' predictions to be blended. Their backbones and preprocessing may differ."""
    study, trials = cell.study, cell.contender.trials
    return {
        "image files": study.dataset.files_digest,
        "labels": key_of([study.labels[rows] for rows in cell.scored.values()]),
        "strategy options": key_of([trial.options for trial in trials]),
        "strategy code": key_of([trial.code_version for trial in trials]),
    }


@dataclass(frozen=True)
class Outcome:
    place: Place
    study: Study
    probabilities: dict[str, np.ndarray]  # by set
    record: CellRecord
    made_from: dict[str, str]

    @classmethod
    def load(cls, cell: Cell, folder: RunFolder) -> "Outcome":
        saved, scored = folder.cell(cell.key), cell.scored
        ends = np.cumsum([len(rows) for rows in scored.values()])[:-1]
        probabilities = dict(zip(scored, np.split(np.load(saved / "probabilities.npy"), ends), strict=True))
        return cls(cell.place, cell.study, probabilities, read_record(saved / "cell.json", CellRecord), made_from(cell))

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
            made_from=self.made_from,
        )

    def moved(self, **place: str) -> "Outcome":
        return replace(self, place=self.place.model_copy(update=place))


def complete_outcomes(plan: Plan) -> list[Outcome]:
    """Of the learners whose cells are all done: a mean over some of the folds could not be paired with the rest."""
    by_learner: dict[tuple[str, ...], list[Cell]] = defaultdict(list)
    for cell in plan.cells:
        by_learner[cell.place.variant, cell.place.backbone, cell.place.strategy].append(cell)
    complete = [cells for cells in by_learner.values() if all(plan.folder.is_done(cell.key) for cell in cells)]
    return [Outcome.load(cell, plan.folder) for cells in complete for cell in cells]

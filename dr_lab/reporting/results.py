"""A run's results, worked out from its saved predictions alone."""

from pathlib import Path

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import CELL, LEARNER, Comparison, Learner, compare, numbers_of, probabilities_of
from dr_lab.analysis.metrics import Metrics
from dr_lab.base.csvs import read_csv
from dr_lab.run_folder.finished import SCORED_TABLE, TRAINING_TABLE, VALIDATION_TABLE, FinishedRun


class Results:
    """A snapshot of a run's tables. A later run in the same folder does not change it."""

    def __init__(self, folder: FinishedRun) -> None:
        self.path: Path = folder.path
        # Unparsed, since the command line never looks at them.
        self._files = {name: folder.read(name) for name in (SCORED_TABLE, "summary.csv", "verdicts.csv")}

    def __repr__(self) -> str:
        return f"Results({self.path})"

    @property
    def predictions(self) -> pd.DataFrame:
        return self._table(SCORED_TABLE)

    @property
    def summary(self) -> pd.DataFrame:
        return self._table("summary.csv")

    @property
    def verdicts(self) -> pd.DataFrame:
        return self._table("verdicts.csv")

    def _table(self, name: str) -> pd.DataFrame:
        table = read_csv(self._files[name])
        return table.astype(dict.fromkeys(table.select_dtypes("category"), "str"))


def analyse(folder: FinishedRun) -> Comparison:
    """Writes the summary and the verdicts."""
    question = folder.record.question
    folder.check_tables()
    runtimes = folder.table("cells.csv").groupby(LEARNER, observed=True).runtime.mean()
    comparison = compare(folder.table(SCORED_TABLE), folder.table(VALIDATION_TABLE), question, runtimes.to_dict())
    data = "synthetic" if folder.experiment.data.synthetic else "real"
    for name in ("summary", "verdicts", "backbones"):
        folder.write_table(f"{name}.csv", getattr(comparison, name).assign(data=data))
    return comparison


def training_scores(folder: FinishedRun, names: list[str]) -> dict[Learner, dict[str, float]]:
    """Each learner's metrics on its own training rows, under the tuned rule."""
    question, table = folder.record.question, folder.table(TRAINING_TABLE)
    table = table[table.variant == question.variant]
    metrics = Metrics(question.classes, question.evaluation)
    labels, tuned = (numbers_of(table[column], question.classes) for column in ("label", "tuned"))
    probabilities = probabilities_of(table, question.classes)
    cells: dict[Learner, list[dict[str, float]]] = {}
    for key, rows in table.groupby(CELL, observed=True).indices.items():
        cells.setdefault(Learner(*key[:3]), []).append(
            metrics.of(labels[rows], probabilities[rows], tuned[rows], names)
        )
    return {
        learner: {name: float(np.mean([cell[name] for cell in own])) for name in names}
        for learner, own in cells.items()
    }

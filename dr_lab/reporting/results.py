"""A run's results, worked out from its saved predictions alone."""

from pathlib import Path

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import ARM, CELL, TO_SETTLE, Arm, Comparison, compare, numbers_of, probabilities_of
from dr_lab.analysis.metrics import Metrics
from dr_lab.base.console import say, show_table
from dr_lab.base.csvs import read_csv
from dr_lab.run_folder.finished import SCORED_TABLE, TRAINING_TABLE, FinishedRun


class Results:
    """A snapshot of a run's tables, which a later run in the same folder does not change.

    Attributes:
        path: The run folder.
        summary: A DataFrame with a row for each arm, set, decision and metric, with its value and interval.
        verdicts: The same for each strategy's difference from plain training, with its p value and verdict.
        predictions: A DataFrame with a row for each cell and scored image, and a column `p_<class>` for each class.
    """

    def __init__(self, folder: FinishedRun) -> None:
        self.path: Path = folder.path
        # Unparsed, since the command line never looks at them.
        self._files = {name: folder.read(name) for name in (SCORED_TABLE, "summary.csv", "verdicts.csv")}

    def __fspath__(self) -> str:
        return str(self.path)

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


def comparison_of(folder: FinishedRun) -> Comparison:
    question = folder.record.question
    folder.check_tables()
    if folder.record.adaptation:  # its table holds the calibrated probabilities
        return compare(folder.table(SCORED_TABLE), {}, question)
    runtimes = folder.table("cells.csv").groupby(ARM, observed=True).runtime.mean()
    calibrations = {(*model.arm, model.seed, model.fold): np.array(model.calibration) for model in folder.models}
    return compare(folder.table(SCORED_TABLE), calibrations, question, runtimes.to_dict())


def analyse(folder: FinishedRun) -> Comparison:
    """Writes the summary and the verdicts."""
    comparison = comparison_of(folder)
    write_tables(folder, comparison, "synthetic" if folder.record.is_synthetic else "real")
    return comparison


def write_tables(folder: FinishedRun, comparison: Comparison, data: str) -> None:
    for name in ("summary", "verdicts", "backbones")[: 2 if comparison.question.of_given_models else 3]:
        table = getattr(comparison, name).assign(data=data)
        folder.write_table(f"{name}.csv", table[sorted(table, key=TO_SETTLE.__contains__)])  # newer columns go last


def training_scores(folder: FinishedRun, names: list[str]) -> dict[Arm, dict[str, float]]:
    """Each arm's metrics on its training images, under the tuned rule."""
    question, table = folder.record.question, folder.table(TRAINING_TABLE)
    table = table[table.variant == question.variant]
    metrics = Metrics(question.classes, question.evaluation)
    labels, tuned = (numbers_of(table[column], question.classes) for column in ("label", "tuned"))
    probabilities = probabilities_of(table, question.classes)
    cells: dict[Arm, list[dict[str, float]]] = {}
    for key, rows in table.groupby(CELL, observed=True).indices.items():
        cells.setdefault(Arm(*key[:3]), []).append(metrics.of(labels[rows], probabilities[rows], tuned[rows], names))
    return {arm: {name: float(np.mean([cell[name] for cell in each])) for name in names} for arm, each in cells.items()}


def show_answer(folder: Path, shown: dict) -> None:
    show_table(shown["title"], shown["header"], shown["rows"])
    say("\n" + "\n\n".join([*shown["sentences"], f"Report: {folder / 'report.html'}"]))

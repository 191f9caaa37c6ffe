"""One arm's scores within each subgroup, and the gaps between them. All of it is exploratory."""

from dataclasses import replace

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import Arm, Comparison
from dr_lab.analysis.registry import metric_of
from dr_lab.analysis.scoring import Scores, score
from dr_lab.analysis.statistics import intervals, judge
from dr_lab.analysis.uncertainty import UNLIKE
from dr_lab.base.columns import MISSING
from dr_lab.config.experiment import HELD_OUT

COLUMNS = ["set", "column", "subgroup", "metric", "value", "low", "high", "support"]
GAP_COLUMNS = ["against", "gap", "gap_low", "gap_high", "p"]


def subgroup_scores(comparison: Comparison, arm: Arm) -> pd.DataFrame:
    """When tuned. Each gap is from the largest subgroup that has both rates, with a correction for the column."""
    question = comparison.question
    blocks = [
        _of_column(comparison, arm, name, number, levels).assign(set=name, column=column)
        for name in comparison.whole_sets
        if arm in comparison.scores[name]
        for number, (column, levels) in enumerate(question.subgroups_in(name).items())
    ]
    return pd.concat(blocks, ignore_index=True).reindex(columns=COLUMNS + GAP_COLUMNS)


def _worst_reference_last(scores: Scores) -> tuple[bool, float]:
    rates = [scores.names.index(scores.metrics.rate(rate)) for rate in ("sensitivity", "specificity")]
    return bool(np.isnan(scores.estimates["tuned"].value[rates]).any()), -scores.confusions["tuned"].sum()


def _of_column(comparison: Comparison, arm: Arm, name: str, number: int, levels: list[str]) -> pd.DataFrame:
    cells, question = comparison.scores[name][arm].cells, comparison.question
    everyone = np.concatenate([cell.groups for cell in cells[0]])
    scores: dict[str, Scores] = {}
    for code, level in enumerate(levels):
        own = [[cell[np.flatnonzero(cell.subgroups[:, number] == code)] for cell in row] for row in cells]  # type: ignore[index]
        if any(len(cell.labels) for cell in own[0]):
            options = {"folds_vary": question.folds_vary, "of_given_models": question.of_given_models}
            scores[level] = score(own, question.evaluation, name != HELD_OUT, among=everyone, **options)

    tables = {}
    for level, scored in scores.items():
        estimate, metrics = scored.estimates["tuned"], list(map(metric_of, scored.names))
        [low], [high] = intervals([estimate], scored.is_rate)
        ends = {"low": low.clip([x.lowest for x in metrics]), "high": high.clip(max=[x.highest for x in metrics])}
        values = {"subgroup": level, "metric": scored.names, "value": estimate.value, "support": estimate.support}
        tables[level] = pd.DataFrame(values | ends)

    known = sorted(scores.keys() - {MISSING}, key=lambda level: (*_worst_reference_last(scores[level]), level))
    if known[1:]:
        largest = scores[known[0]].estimates["tuned"]
        # One model serves both sides, so its training set's luck counts as it does for one arm's score.
        gaps = [replace(scores[level].estimates["tuned"] - largest, unlikeness=UNLIKE / 2) for level in known[1:]]
        judged = judge(gaps, np.ones(len(largest.value)), 0)
        for index, level in enumerate(known[1:]):
            found = [judged[column][index] for column in ("difference", "low", "high", "p")]
            tables[level] = tables[level].assign(**dict(zip(GAP_COLUMNS, [known[0], *found], strict=True)))
    return pd.concat(tables.values())

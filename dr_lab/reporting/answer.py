"""The few plain sentences that the report starts with."""

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import Comparison, Learner
from dr_lab.config.experiment import BASELINE, HELD_OUT
from dr_lab.reporting.words import listed, metric_name, number

SIDE_EFFECTS = ("auc", "sensitivity", "specificity", "ppv", "log_loss")


WHOLE_SETS = ("", "ensemble", "median")  # suffixes of a set's name; the others are views of it


def learner_name(learner: Learner, comparison: Comparison) -> str:
    several = len({other.backbone for other in comparison.scores[HELD_OUT]}) > 1
    return f"{learner.strategy} on {learner.backbone}" if several else learner.strategy


def _difference(row: pd.Series) -> str:
    return f"{number(row.difference, True)}, interval {number(row.low, True)} to {number(row.high, True)}"


def _own(table: pd.DataFrame, learner: Learner, decision: str, on: str = HELD_OUT) -> pd.DataFrame:
    chosen = (
        (table.variant == learner.variant) & (table.backbone == learner.backbone) & (table.strategy == learner.strategy)
    )
    return table[chosen & (table.set == on) & (table.decision == decision)].set_index("metric")


def answer(comparison: Comparison) -> list[str]:
    if not (ranking := comparison.ranking()):
        return ["Too few cells are done for an answer."]
    leader, metric = ranking[0], comparison.question.metric
    row, name = _own(comparison.summary, leader, "tuned").loc[metric], learner_name(leader, comparison)
    if np.isnan(row.value):
        return [f"Held-out {metric_name(metric)} is undefined, since a fold lacks a class. Choose another metric."]
    lead = f"{name} leads on {metric_name(metric)} with {number(row.value)}"
    lead += f" (95% interval {number(row.low)} to {number(row.high)})"
    if len(ranking) == 1:
        return [f"{lead.replace('leads on', 'is the only entry, on')}.", *_elsewhere(comparison, leader)]
    sure = (
        "it beats every other entry, so it is the best"
        if comparison.best()
        else (
            f"it is not shown to beat the rest, so nothing is called best. "
            f"The runner-up is {learner_name(ranking[1], comparison)}"
        )
    )
    return [
        f"{lead}; {sure}.",
        *_against_baseline(comparison),
        *_costs(comparison, ranking),
        *_threshold(comparison, ranking),
        *_elsewhere(comparison, leader),
    ]


def _against_baseline(comparison: Comparison) -> list[str]:
    primary = comparison.verdicts[comparison.verdicts.family == "primary"]
    if primary.empty:
        return []
    names = {
        verdict: [
            learner_name(Learner(*row), comparison) for row in own[["variant", "backbone", "strategy"]].to_numpy()
        ]
        for verdict, own in primary.groupby("verdict")
    }
    margin = comparison.question.evaluation.margin
    opening = (
        f"Better than plain training with a tuned threshold: {listed(names['better'])}."
        if "better" in names
        else "No strategy is shown to beat plain training with a tuned threshold."
    )
    labels = {
        "worse": "Worse",
        "equivalent": f"Equivalent within {margin:g}",
        "undecided": "Undecided on this much data",
    }
    return [" ".join([opening, *(f"{label}: {listed(names[v])}." for v, label in labels.items() if v in names)])]


def _challenger(comparison: Comparison, ranking: list[Learner]) -> Learner | None:
    rivals = (x for x in ranking if x.strategy != BASELINE and x._replace(strategy=BASELINE) in ranking)
    return next(rivals, None)


def _costs(comparison: Comparison, ranking: list[Learner]) -> list[str]:
    if not (challenger := _challenger(comparison, ranking)):
        return []
    own, name = _own(comparison.verdicts, challenger, "tuned"), learner_name(challenger, comparison)
    row = own.loc[comparison.question.metric]
    worse = [
        f"{metric_name(metric)} ({number(own.difference[metric], True)})"
        for metric in map(comparison.scores[HELD_OUT][challenger].metrics.rate, SIDE_EFFECTS)
        if own.verdict[metric] == "worse" and metric != comparison.question.metric
    ]
    elsewhere = (
        f"it is worse on {listed(worse)}"
        if worse
        else "it is not shown worse on AUC, sensitivity, specificity, PPV or log loss"
    )
    return [
        f"The strongest strategy, {name}, differs from none by {_difference(row)} ({row.verdict}). "
        f"Elsewhere, {elsewhere} (exploratory)."
    ]


def _threshold(comparison: Comparison, ranking: list[Learner]) -> list[str]:
    """Whether tuning alone gives what the strategies give under argmax."""
    scores, metric = comparison.scores[HELD_OUT], comparison.question.metric
    baseline = next((x for x in ranking if x.strategy == BASELINE), None)
    if not baseline or metric not in scores[baseline].metrics.of_decisions:
        return []
    own = scores[baseline]
    row = comparison.between([(own, "tuned", own, "argmax")]).iloc[0]
    text = f"Tuning alone takes {learner_name(baseline, comparison)} from {number(own.value(metric, 'argmax'))} to "
    text += f"{number(own.value(metric))} ({_difference(row)})"
    if rivals := [x for x in ranking if x.strategy != BASELINE and x.backbone == baseline.backbone]:
        top = max(rivals, key=lambda x: np.nan_to_num(scores[x].value(metric, "argmax"), nan=-np.inf))
        reached = number(scores[top].value(metric, "argmax"))
        text += f"; the highest that a strategy reaches under argmax is {reached} ({top.strategy})"
    return [text + "."]


def _elsewhere(comparison: Comparison, leader: Learner) -> list[str]:
    """The leader on the test and external sets."""
    metric, scores = comparison.question.metric, []
    for name in sorted(name for name in comparison.scores if name != HELD_OUT and name.partition(":")[2] in WHOLE_SETS):
        own = _own(comparison.summary, leader, "tuned", name)
        if metric in own.index:
            scores.append(
                f"{number(own.value[metric])} on {name} ({number(own.low[metric])} to {number(own.high[metric])})"
            )
    name = learner_name(leader, comparison)
    return [f"On other sets, the {metric_name(metric)} of {name} is {listed(scores)}."] if scores else []

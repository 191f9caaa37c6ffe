"""From saved predictions to the summary and the verdicts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from dr_lab.analysis.calibration import fit_calibration, recalibrated
from dr_lab.analysis.metrics import direction
from dr_lab.analysis.scoring import Scores, score
from dr_lab.analysis.statistics import interval, judge
from dr_lab.analysis.views import DECISIONS, Scored
from dr_lab.base.classes import Classes
from dr_lab.config.evaluation import Evaluation
from dr_lab.config.experiment import BASELINE, HELD_OUT

LEARNER = ["variant", "backbone", "strategy"]
CELL = [*LEARNER, "seed", "fold"]
VERDICT = ["set", "decision", "metric", "difference", "low", "high", "p", "verdict"]


class Learner(NamedTuple):
    variant: str
    backbone: str
    strategy: str


@dataclass(frozen=True)
class TwoLabels:
    """An external set's own classes, and which of the model's its positive one stands for."""

    classes: Classes
    stands_for: tuple[str, ...]


@dataclass(frozen=True)
class Question:
    """What the predictions are to answer."""

    classes: Classes
    evaluation: Evaluation
    variant: str = ""  # of the primary family
    two_label_sets: dict[str, TwoLabels] = field(default_factory=dict)
    cascades: dict[str, str] = field(default_factory=dict)  # each two-stage strategy's healthy class

    @property
    def metric(self) -> str:
        return str(self.evaluation.metric)


@dataclass(frozen=True)
class Comparison:
    question: Question
    scores: dict[str, dict[Learner, Scores]]  # by set
    summary: pd.DataFrame
    verdicts: pd.DataFrame
    backbones: pd.DataFrame

    def ranking(self) -> list[Learner]:
        """The primary family, best first."""
        held_out, metric = self.scores.get(HELD_OUT, {}), self.question.metric
        learners = [learner for learner in held_out if learner.variant == self.question.variant]
        return sorted(
            learners, key=lambda x: -np.nan_to_num(direction(metric) * held_out[x].value(metric), nan=-np.inf)
        )

    def between(self, pairs: list[tuple[Scores, str, Scores, str]]) -> pd.DataFrame:
        """Judges pairs of (scores, decision) on the chosen metric, as one family."""
        first = pairs[0][0]
        judged = _judge(first, [a.estimates[one] - b.estimates[other] for a, one, b, other in pairs], self.question)
        return pd.DataFrame(
            {name: values[:, first.names.index(self.question.metric)] for name, values in judged.items()}
        )

    def best(self) -> Learner | None:
        """The leader, if it beats each of the others, and its verdict against the baseline stands corrected."""
        leader, *others = self.ranking()
        held_out = self.scores[HELD_OUT]
        beats = [
            self.between([(held_out[leader], "tuned", held_out[x], "tuned")]).verdict[0] == "better" for x in others
        ]
        primary = self.verdicts[(self.verdicts.family == "primary") & (self.verdicts.backbone == leader.backbone)]
        stands = (
            (primary.verdict == "worse").all()
            if leader.strategy == BASELINE
            else (primary.verdict[primary.strategy == leader.strategy] == "better").any()
        )
        return leader if others and all(beats) and stands else None


def probabilities_of(rows: pd.DataFrame, classes: Classes) -> np.ndarray:
    return rows[[f"p_{name}" for name in classes.names]].to_numpy(float)


def numbers_of(column: pd.Series, classes: Classes) -> np.ndarray:
    return column.astype("category").cat.set_categories(classes.names).cat.codes.to_numpy(int)


def compare(
    predictions: pd.DataFrame,
    validation: pd.DataFrame,
    question: Question,
    runtimes: dict[Learner, float] | None = None,
) -> Comparison:
    labels, probabilities = (
        numbers_of(validation.label, question.classes),
        probabilities_of(validation, question.classes),
    )
    calibrations = {
        cell: fit_calibration(labels[rows], probabilities[rows])
        for cell, rows in validation.groupby(CELL, observed=True).indices.items()
    }
    scores: dict[str, dict[Learner, Scores]] = defaultdict(dict)
    for name, learner, cells in _cells(predictions, calibrations, question):
        for suffix, view in _views(name, learner, question).items():
            scores[name + suffix][learner] = score(
                [[view(cell) for cell in row] for row in cells],
                question.evaluation,
                on_other_patients=name != HELD_OUT,
                runtime=(runtimes or {}).get(learner, 0),
            )
    return Comparison(
        question, dict(scores), _summary(scores), _verdicts(scores, question), _backbones(scores, question)
    )


def _cells(
    predictions: pd.DataFrame, calibrations: dict[tuple, np.ndarray], question: Question
) -> Iterator[tuple[str, Learner, list[list[Scored]]]]:
    classes = question.classes
    for name, table in predictions.groupby("set", observed=True, sort=False):
        own = question.two_label_sets.get(name.split(":")[0])
        whole = Scored(
            classes,
            numbers_of(table.label, own.classes if own else classes),
            pd.factorize(table.group.astype(str), sort=True)[0],
            probabilities_of(table, classes),
            None,
            *(numbers_of(table[decision], classes) for decision in DECISIONS),
        )
        if "patient" in table:
            whole = replace(whole, patients=pd.factorize(table.patient.astype(str), sort=True)[0])
        found: dict[Learner, dict[int, dict[int, Scored]]] = defaultdict(lambda: defaultdict(dict))
        for key, rows in sorted(table.groupby(CELL, observed=True).indices.items(), key=lambda item: item[1][0]):
            cell = whole[rows]
            if key in calibrations:
                cell = replace(cell, recalibrated=recalibrated(cell.probabilities, calibrations[key]))
            if own:
                ill = int(own.classes.is_positive.argmax())
                cell = cell.merged(
                    own.classes, np.where(np.isin(classes.names, own.stands_for), ill, 1 - ill), cell.labels
                )
            found[Learner(*key[:3])][key[3]][key[4]] = cell
        for learner, seeds in found.items():
            yield name, learner, [[seeds[seed][fold] for fold in sorted(seeds[seed])] for seed in sorted(seeds)]


def _views(name: str, learner: Learner, question: Question) -> dict[str, Callable[[Scored], Scored]]:
    views: dict[str, Callable[[Scored], Scored]] = {"": lambda cell: cell}
    if question.evaluation.per_patient:
        views[":patient"] = Scored.by_patient
    healthy = next(iter(question.cascades.values()), None)
    is_staged = learner.strategy == BASELINE or question.cascades.get(learner.strategy) == healthy
    if healthy and is_staged and name.split(":")[0] not in question.two_label_sets:
        number = question.classes.names.index(healthy)
        views[":stage1"] = lambda cell: cell.stages(number)[0]
        views[":stage2"] = lambda cell: cell.stages(number)[1]
    return views


def _about(name: str, scores: Scores) -> dict[str, object]:
    return {"set": name, "positive": " ".join(scores.metrics.classes.positive), "prevalence": scores.prevalence}


def _table(parts: list[dict[str, object]], columns: list[str]) -> pd.DataFrame:
    columns = [*columns, "positive", "prevalence"]
    return pd.concat(map(pd.DataFrame, parts), ignore_index=True)[columns] if parts else pd.DataFrame(columns=columns)


def _summary(scores: dict[str, dict[Learner, Scores]]) -> pd.DataFrame:
    parts = []
    for name, learners in scores.items():
        for learner, own in learners.items():
            for decision, estimate in own.estimates.items():
                low, high = interval(estimate, own.is_share)
                agreement = np.array([("kappa" in m or "mcc" in m) for m in own.names])
                loss = np.array([direction(m) < 0 for m in own.names])
                parts.append(
                    learner._asdict()
                    | _about(name, own)
                    | {
                        "decision": decision,
                        "metric": own.names,
                        "value": estimate.value,
                        "support": estimate.support.round(2),
                    }
                    | {"low": np.where(loss, low.clip(0), low), "high": np.where(agreement, high.clip(max=1), high)}
                )
    return _table(parts, [*LEARNER, "set", "decision", "metric", "value", "low", "high", "support"])


def _judge(like: Scores, differences: list, question: Question) -> dict[str, np.ndarray]:
    counts_decisions = np.isin(like.names, like.metrics.of_decisions)
    return judge(differences, counts_decisions, np.array(list(map(direction, like.names))), question.evaluation.margin)


def _judged_pairs(
    scores: dict[str, dict[Learner, Scores]],
    question: Question,
    pairs_among: Callable[[list[Learner]], list[tuple[Learner, Learner]]],
) -> Iterator[tuple[Learner, dict[str, object]]]:
    """One family for each variant, set, decision and metric."""
    for name, learners in scores.items():
        for variant in dict.fromkeys(learner.variant for learner in learners):
            pairs = pairs_among([learner for learner in learners if learner.variant == variant])
            for decision in DECISIONS if pairs else ():
                like = learners[pairs[0][0]]
                differences = [learners[a].estimates[decision] - learners[b].estimates[decision] for a, b in pairs]
                judged = _judge(like, differences, question)
                kept = np.flatnonzero(list(map(direction, like.names)))
                for place, (one, other) in enumerate(pairs):
                    row = {"decision": decision, "metric": np.array(like.names)[kept]}
                    row |= {column: values[place, kept] for column, values in judged.items()}
                    yield other, one._asdict() | _about(name, like) | row


def _verdicts(scores: dict[str, dict[Learner, Scores]], question: Question) -> pd.DataFrame:
    def against_baseline(learners: list[Learner]) -> list[tuple[Learner, Learner]]:
        pairs = [(learner, learner._replace(strategy=BASELINE)) for learner in learners]
        return [(one, other) for one, other in pairs if one != other and other in learners]

    table = _table([row for _, row in _judged_pairs(scores, question, against_baseline)], [*LEARNER, *VERDICT])
    primary = (table.variant == question.variant) & (table.set == HELD_OUT) & (table.decision == "tuned")
    return table.assign(family=np.where(primary & (table.metric == question.metric), "primary", "exploratory"))


def _backbones(scores: dict[str, dict[Learner, Scores]], question: Question) -> pd.DataFrame:
    def each_two(learners: list[Learner]) -> list[tuple[Learner, Learner]]:
        return [(b, a) for a, b in combinations([x for x in learners if x.strategy == BASELINE], 2)]

    parts = [row | {"against": other.backbone} for other, row in _judged_pairs(scores, question, each_two)]
    return _table(parts, [*LEARNER, "against", *VERDICT]).assign(family="exploratory")

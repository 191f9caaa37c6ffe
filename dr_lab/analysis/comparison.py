"""From saved predictions to the summary and the verdicts."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from dr_lab.analysis.metrics import Metrics
from dr_lab.analysis.predictions import DECISIONS, Predictions
from dr_lab.analysis.registry import metric_of
from dr_lab.analysis.scoring import Scores, score
from dr_lab.analysis.statistics import intervals, judge
from dr_lab.base.classes import Classes
from dr_lab.base.columns import SUBGROUP
from dr_lab.config.evaluation import Evaluation
from dr_lab.config.experiment import BASELINE, HELD_OUT
from dr_lab.standalone.decisions import recalibrated

ARM = ["variant", "backbone", "strategy"]
CELL = [*ARM, "seed", "fold"]
VERDICT = ["set", "decision", "metric", "difference", "low", "high", "p", "verdict"]
TO_SETTLE = ["detectable", "times_the_patients", "times_the_seeds"]


class Arm(NamedTuple):
    """One line of the comparison. Its cells are its folds and seeds."""

    variant: str
    backbone: str
    strategy: str


@dataclass(frozen=True)
class TwoLabels:
    """An external set's two classes, and which of the model's its positive one stands for."""

    classes: Classes
    stands_for: tuple[str, ...]

    def numbers_of(self, model: Classes) -> np.ndarray:
        """For each of the model's classes, the number of the label that it counts as."""
        ill = int(self.classes.is_positive.argmax())
        return np.where(np.isin(model.names, self.stands_for), ill, 1 - ill)


@dataclass(frozen=True)
class Question:
    """What the predictions are to answer."""

    classes: Classes
    evaluation: Evaluation
    variant: str = ""  # of the primary family
    two_label_sets: dict[str, TwoLabels] = field(default_factory=dict)
    cascades: dict[str, str] = field(default_factory=dict)  # each two-stage strategy's healthy class
    folds_vary: bool = False  # whether each seed has other folds
    controls: dict[str, str] = field(default_factory=dict)  # each strategy's learner with no answer to imbalance
    baseline: str = BASELINE
    of_given_models: bool = False  # the arms are the user's own models, each named in `strategy`
    without_scale: tuple[str, ...] = ()  # those of them whose scores only rank the images
    subgroups: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by set and column

    def subgroups_in(self, name: str) -> dict[str, list[str]]:
        return self.subgroups.get(name.partition(":")[0], {})

    @property
    def metric(self) -> str:
        return str(self.evaluation.metric)


@dataclass(frozen=True)
class Comparison:
    question: Question
    scores: dict[str, dict[Arm, Scores]]  # by set
    summary: pd.DataFrame
    verdicts: pd.DataFrame
    backbones: pd.DataFrame

    @property
    def metrics(self) -> Metrics:
        return next(iter(self.scores[HELD_OUT].values())).metrics

    @property
    def whole_sets(self) -> list[str]:
        """The sets that are scored by image, and on the whole task."""
        return [name for name in self.scores if name.partition(":")[2] in ("", "ensemble", "median")]

    def chosen(self) -> Arm:
        """The arm that a report is about: the recommended one, or else the highest-scoring."""
        return self.recommended() or self.ranking()[0]

    @staticmethod
    def rows_of(table: pd.DataFrame, arm: Arm, on: str = HELD_OUT) -> pd.DataFrame:
        """An arm's tuned rows of the summary or the verdicts, by metric."""
        return _matching(table, **arm._asdict(), set=on, decision="tuned").set_index("metric")

    def ranking(self) -> list[Arm]:
        return rank_arms(self.summary, self.question)

    def between(self, pairs: list[tuple[Scores, str, Scores, str]]) -> pd.DataFrame:
        """Judges pairs of (scores, decision) on the chosen metric, as one family."""
        first = pairs[0][0]
        judged = _judge(first, [a.estimates[one] - b.estimates[other] for a, one, b, other in pairs], self.question)
        return pd.DataFrame(
            {name: values[:, first.names.index(self.question.metric)] for name, values in judged.items()}
        )

    def recommended(self) -> Arm | None:
        """The best of plain training and the strategies that beat it by what may be more than the margin."""
        better = self.verdicts[(self.verdicts.family == "primary") & (self.verdicts.verdict == "better")]
        better = better[np.maximum(better.high, -better.low) > self.question.evaluation.margin]
        winners = set(map(Arm._make, better[ARM].to_numpy()))
        return next((arm for arm in self.ranking() if arm.strategy == self.question.baseline or arm in winners), None)

    def beats(self, one: Arm, other: Arm) -> bool:
        held_out = self.scores[HELD_OUT]
        return bool(self.between([(held_out[one], "tuned", held_out[other], "tuned")]).verdict[0] == "better")


def _matching(table: pd.DataFrame, **values: str) -> pd.DataFrame:
    return table[np.logical_and.reduce([table[column] == value for column, value in values.items()])]


def rank_arms(summary: pd.DataFrame, question: Question) -> list[Arm]:
    """The arms of the primary comparison, from the best score to the worst."""
    rows = _matching(summary, variant=question.variant, set=HELD_OUT, decision="tuned", metric=question.metric)
    order = np.argsort(-metric_of(question.metric).sign * rows.value.to_numpy(float), kind="stable")  # NaN goes last
    return list(map(Arm._make, rows[ARM].to_numpy()[order]))


def probabilities_of(rows: pd.DataFrame, classes: Classes, prefix: str = "p") -> np.ndarray:
    return rows[[f"{prefix}_{name}" for name in classes.names]].to_numpy(float)


def numbers_of(column: pd.Series, classes: Classes) -> np.ndarray:
    return column.astype("category").cat.set_categories(classes.names).cat.codes.to_numpy(int)


def compare(
    predictions: pd.DataFrame,
    calibrations: Mapping[tuple, np.ndarray],
    question: Question,
    runtimes: dict[Arm, float] | None = None,
) -> Comparison:
    """`predictions` has the columns of predictions.csv, and `calibrations` has the values of CELL as its keys.

    Columns `calibrated_<class>` may take the place of `calibrations`.
    """
    scores: dict[str, dict[Arm, Scores]] = defaultdict(dict)
    for name, arm, cells in _cells(predictions, calibrations, question):
        for suffix, level in _levels(name, arm, question).items():
            scored = score(
                [[level(cell) for cell in row] for row in cells],
                question.evaluation,
                is_external=name != HELD_OUT,
                runtime=(runtimes or {}).get(arm, 0),
                folds_vary=question.folds_vary,
                of_given_models=question.of_given_models,
            )
            scores[name + suffix][arm] = scored.without_scale() if arm.strategy in question.without_scale else scored
    return Comparison(
        question, dict(scores), _summary(scores), _verdicts(scores, question), _backbones(scores, question)
    )


def _cells(
    predictions: pd.DataFrame, calibrations: Mapping[tuple, np.ndarray], question: Question
) -> Iterator[tuple[str, Arm, list[list[Predictions]]]]:
    classes = question.classes
    for name, table in predictions.groupby("set", observed=True, sort=False):
        two_labels = question.two_label_sets.get(name.split(":")[0])
        whole = Predictions(
            classes,
            numbers_of(table.label, two_labels.classes if two_labels else classes),
            pd.factorize(table.group.astype(str), sort=True)[0],
            probabilities_of(table, classes),
            probabilities_of(table, classes, "calibrated") if f"calibrated_{classes.names[0]}" in table else None,
            *(numbers_of(table[decision], classes) for decision in DECISIONS),
        )
        if "patient" in table:
            whole = replace(whole, patients=pd.factorize(table.patient.astype(str), sort=True)[0])
        if columns := question.subgroups_in(name):
            codes = [
                pd.Index(levels).get_indexer(table[SUBGROUP + column].astype(str)) for column, levels in columns.items()
            ]
            whole = replace(whole, subgroups=np.column_stack(codes))
        found: dict[Arm, dict[int, dict[int, Predictions]]] = defaultdict(lambda: defaultdict(dict))
        for key, rows in sorted(table.groupby(CELL, observed=True).indices.items(), key=lambda item: item[1][0]):
            cell = whole[rows]
            if key in calibrations:
                cell = replace(cell, recalibrated=recalibrated(cell.probabilities, calibrations[key]))
            if two_labels:
                cell = cell.merged(two_labels.classes, two_labels.numbers_of(classes), cell.labels)
            found[Arm(*key[:3])][key[3]][key[4]] = cell
        for arm, seeds in found.items():
            yield name, arm, [[seeds[seed][fold] for fold in sorted(seeds[seed])] for seed in sorted(seeds)]


def _levels(name: str, arm: Arm, question: Question) -> dict[str, Callable[[Predictions], Predictions]]:
    """How a set is scored, under the suffix of its name: by image, by patient, and by a cascade's stage."""
    levels: dict[str, Callable[[Predictions], Predictions]] = {"": lambda cell: cell}
    if question.evaluation.per_patient:
        levels[":patient"] = Predictions.by_patient
    healthy = next(iter(question.cascades.values()), None)
    is_staged = arm.strategy == BASELINE or question.cascades.get(arm.strategy) == healthy
    if healthy and is_staged and name.split(":")[0] not in question.two_label_sets:
        number = question.classes.names.index(healthy)
        levels[":stage1"] = lambda cell: cell.screening_stage(number)
        levels[":stage2"] = lambda cell: cell.grading_stage(number)
    return levels


def _about(name: str, scores: Scores) -> dict[str, object]:
    return {"set": name, "positive": " ".join(scores.metrics.classes.positive), "prevalence": scores.prevalence}


def _table(blocks: list[dict[str, object]], columns: list[str]) -> pd.DataFrame:
    columns = [*columns, "positive", "prevalence"]
    return pd.concat(map(pd.DataFrame, blocks), ignore_index=True)[columns] if blocks else pd.DataFrame(columns=columns)


def _summary(scores: dict[str, dict[Arm, Scores]]) -> pd.DataFrame:
    blocks = []
    for name, arms in scores.items():
        like = next(iter(arms.values()))
        lowest, highest = np.array([(metric.lowest, metric.highest) for metric in map(metric_of, like.names)]).T
        ends = {x: np.stack(intervals([one.estimates[x] for one in arms.values()], like.is_rate), 1) for x in DECISIONS}
        for index, (arm, scored) in enumerate(arms.items()):
            for decision, estimate in scored.estimates.items():
                low, high = ends[decision][index]
                values = {"decision": decision, "metric": scored.names, "value": estimate.value}
                values |= {
                    "low": low.clip(lowest),
                    "high": high.clip(max=highest),
                    "support": estimate.support.round(2),
                }
                blocks.append(arm._asdict() | _about(name, scored) | values)
    return _table(blocks, [*ARM, "set", "decision", "metric", "value", "low", "high", "support"])


def _signs(scores: Scores) -> np.ndarray:
    return np.array([metric_of(name).sign for name in scores.names])


def _judge(like: Scores, differences: list, question: Question) -> dict[str, np.ndarray]:
    return judge(differences, _signs(like), question.evaluation.margin)


def _judged_pairs(
    scores: dict[str, dict[Arm, Scores]],
    question: Question,
    pairs_among: Callable[[list[Arm]], list[tuple[Arm, Arm]]],
) -> Iterator[tuple[Arm, dict[str, object]]]:
    """One family for each variant, set, decision and metric."""
    for name, arms in scores.items():
        for variant in dict.fromkeys(arm.variant for arm in arms):
            pairs = pairs_among([arm for arm in arms if arm.variant == variant])
            for decision in DECISIONS if pairs else ():
                like = arms[pairs[0][0]]
                differences = [arms[a].estimates[decision] - arms[b].estimates[decision] for a, b in pairs]
                judged = _judge(like, differences, question)
                kept = np.flatnonzero(_signs(like))
                for index, (one, other) in enumerate(pairs):
                    row = {"decision": decision, "metric": np.array(like.names)[kept]}
                    row |= {column: values[index, kept] for column, values in judged.items()}
                    yield other, one._asdict() | _about(name, like) | row


def _verdicts(scores: dict[str, dict[Arm, Scores]], question: Question) -> pd.DataFrame:
    def against_baseline(arms: list[Arm]) -> list[tuple[Arm, Arm]]:
        pairs = [(arm, arm._replace(strategy=question.baseline)) for arm in arms]
        return [(one, other) for one, other in pairs if one != other and other in arms]

    table = _table([row for _, row in _judged_pairs(scores, question, against_baseline)], [*ARM, *VERDICT, *TO_SETTLE])
    primary = (table.variant == question.variant) & (table.set == HELD_OUT) & (table.decision == "tuned")
    return table.assign(family=np.where(primary & (table.metric == question.metric), "primary", "exploratory"))


def _backbones(scores: dict[str, dict[Arm, Scores]], question: Question) -> pd.DataFrame:
    def each_two(arms: list[Arm]) -> list[tuple[Arm, Arm]]:
        return [(b, a) for a, b in combinations([x for x in arms if x.strategy == BASELINE], 2)]

    blocks = [row | {"against": other.backbone} for other, row in _judged_pairs(scores, question, each_two)]
    return _table(blocks, [*ARM, "against", *VERDICT]).assign(family="exploratory")

"""The report's tables."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dr_lab.analysis.comparison import LEARNER, Comparison, Learner
from dr_lab.analysis.metrics import CALIBRATION
from dr_lab.config.experiment import BASELINE, HELD_OUT
from dr_lab.reporting.results import training_scores
from dr_lab.reporting.sheets import Entry, Sheet
from dr_lab.reporting.words import first_of, metric_name, number, positive_set
from dr_lab.run_folder.finished import FinishedRun

Column = Callable[[Learner], Entry]


def _estimate(value: float, low: float, high: float, signed: bool = False) -> Entry:
    note = "" if np.isnan(low) else f"{number(low, signed)} to {number(high, signed)}"
    return Entry(number(value, signed), note, value)


def _judged(row: Any) -> list[Entry]:
    p = "<0.001" if row.p < 0.001 else number(row.p)
    return [
        _estimate(row.difference, row.low, row.high, True),
        Entry(p, order=row.p),
        Entry(row.verdict, style=row.verdict),
    ]


class Tables:
    def __init__(self, folder: FinishedRun, comparison: Comparison) -> None:
        self.folder, self.comparison, self.learners = folder, comparison, comparison.ranking()
        self.metric, self.held_out = comparison.question.metric, comparison.scores[HELD_OUT]
        self.metrics = next(iter(self.held_out.values())).metrics
        self._several_backbones = len({learner.backbone for learner in self.learners}) > 1
        self._summary, self._verdicts = (
            {(row[1:4], row.set, row.decision, row.metric): row for row in table.itertuples()}
            for table in (comparison.summary, comparison.verdicts)
        )

    def _about(self, name: str) -> str:
        scores = next(iter(self.comparison.scores[name].values()))
        data = "Synthetic data. " if self.folder.experiment.data.synthetic else ""
        if two := self.comparison.question.two_label_sets.get(name.split(":")[0]):
            data += f"The set's positive label stands for the model's {', '.join(two.stands_for)}. "
        return f"{data}{positive_set(scores)}."

    def _sheet(
        self,
        name: str,
        caption: str,
        columns: dict[str, Column],
        on: str = HELD_OUT,
        learners: list[Learner] | None = None,
    ) -> Sheet:
        first: dict[str, Column] = {"backbone": lambda x: Entry(x.backbone)} if self._several_backbones else {}
        columns = (
            first
            | {"strategy": lambda x: Entry(x.strategy, style="baseline" if x.strategy == BASELINE else "")}
            | columns
        )
        rows = [
            [column(x) for column in columns.values()]
            for x in learners or self.learners
            if x in self.comparison.scores[on]
        ]
        return Sheet(name, f"{caption} {self._about(on)}", list(columns), rows)

    def _value(self, metric: str, on: str = HELD_OUT, decision: str = "tuned") -> Column:
        def entry(learner: Learner) -> Entry:
            row = self._summary.get((learner, on, decision, metric))
            if row is None:
                return Entry("")
            return (
                _estimate(row.value, row.low, row.high)
                if not np.isnan(row.value)
                else Entry("undefined", f"support {row.support:.0f}")
            )

        return entry

    def _against_baseline(self, on: str = HELD_OUT, decision: str = "tuned") -> dict[str, Column]:
        def entry(place: int, learner: Learner) -> Entry:
            row = self._verdicts.get((learner, on, decision, self.metric))
            blank = [Entry(""), Entry(""), Entry("baseline" if learner.strategy == BASELINE else "")]
            return (_judged(row) if row else blank)[place]

        return {name: partial(entry, place) for place, name in enumerate(("against none", "Holm p", "verdict"))}

    def _scores(self, on: str, decision: str) -> dict[str, Column]:
        rate = next(iter(self.comparison.scores[on].values())).metrics.rate
        headline = dict.fromkeys([self.metric, "kappa", "auc", *map(rate, ("sensitivity", "specificity", "ppv"))])
        first, *others = ((metric_name(metric), self._value(metric, on, decision)) for metric in headline)
        return dict([first]) | self._against_baseline(on, decision) | dict(others)

    def ranking(self, decision: str) -> Sheet:
        family = "the primary comparison" if decision == "tuned" else "exploratory"
        return self._sheet(f"held_out_{decision}", f"Held out, {decision}: {family}.", self._scores(HELD_OUT, decision))

    def other_sets(self) -> list[Sheet]:
        beside = {f"held-out {metric_name(self.metric)}": self._value(self.metric)}
        others = [name for name in self.comparison.scores if name != HELD_OUT]
        return [
            self._sheet(f"set_{place}", f"{name}, tuned: exploratory.", beside | self._scores(name, "tuned"), name)
            for place, name in enumerate(others, 1)
        ]

    def more_metrics(self) -> Sheet:
        evaluation = self.comparison.question.evaluation
        names = {
            metric_name(m): m
            for m in map(
                self.metrics.rate,
                ("accuracy", "balanced_accuracy", "mcc", "f1", "npv", "positive_auc", "average_precision"),
            )
        }
        names[f"sensitivity at specificity {evaluation.at_specificity:g}"] = "sensitivity_at_specificity"
        if evaluation.at_prevalence:
            names |= {
                f"{m.upper()} at prevalence {evaluation.at_prevalence:g}": f"{m}_at_prevalence" for m in ("ppv", "npv")
            }
        columns = {title: self._value(metric) for title, metric in names.items() if metric in self.metrics.names}
        return self._sheet("more_metrics", "Held out, tuned.", columns)

    def calibration(self) -> Sheet:
        columns = {
            metric_name(metric) + title: self._value(metric + suffix)
            for metric in CALIBRATION
            for title, suffix in (("", ""), (", after", "_recalibrated"))
        }
        return self._sheet("calibration", "Held out, before and after recalibration on inner validation.", columns)

    def per_class(self, rate: str, decision: str) -> Sheet:
        def entry(learner: Learner, place: int, name: str) -> Entry:
            counts = self.held_out[learner].confusions[decision]
            value, total = (
                self.held_out[learner].value(f"{rate}[{name}]", decision),
                counts.sum(int(rate != "ppv"))[place],
            )
            return Entry(number(value), f"{counts[place, place]:.0f} of {total:.0f}", value)

        names = self.comparison.question.classes.names
        columns: Any = {f"class {name}": lambda x, p=place, n=name: entry(x, p, n) for place, name in enumerate(names)}
        caption = f"Held-out {metric_name(rate)} of each class, {decision}; counts are of one seed, on average."
        return self._sheet(f"{rate}_by_class_{decision}", caption, columns)

    def effort(self) -> Sheet:
        names = list(dict.fromkeys([self.metric, "auc", "accuracy", self.metrics.rate("f1")]))
        training = training_scores(self.folder, names)
        cells = self.folder.table("cells.csv").groupby(LEARNER, observed=True)
        means = cells[["copies", "steps", "kept_epoch", "seconds"]].mean()

        def gap(learner: Learner, name: str) -> Entry:
            seen, unseen = training[learner][name], self.held_out[learner].value(name)
            return Entry(number(seen - unseen, True), f"{number(seen)} − {number(unseen)}", seen - unseen)

        def mean(column: str, digits: int) -> Column:
            return lambda x: Entry(f"{means[column][x]:,.{digits}f}", order=means[column][x])

        def settings(learner: Learner) -> Entry:
            uses = cells.get_group(learner).settings.astype(str).value_counts()
            shown = [f"{name} ×{count}" if len(uses) > 1 else str(name) for name, count in uses.items()]
            return Entry("; ".join(first_of(shown, 4)))

        columns: Any = {f"{metric_name(name)} gap": lambda x, name=name: gap(x, name) for name in names}
        columns |= {
            "synthetic copies": mean("copies", 0),
            "steps": mean("steps", 0),
            "kept epoch": mean("kept_epoch", 1),
        }
        columns |= {"seconds": mean("seconds", 1), "settings": settings}
        caption = "Training rows less held-out rows, tuned; and one cell's work, with a shared network counted in full."
        return self._sheet("effort", caption, columns)

    def backbones(self) -> list[Sheet]:
        table = self.comparison.backbones
        table = table[(table.set == HELD_OUT) & (table.decision == "tuned") & (table.metric == self.metric)]
        table = table[table.variant == self.comparison.question.variant]
        rows = [[Entry(row.backbone), Entry(row.against), *_judged(row)] for row in table.itertuples()]
        caption = (
            f"Backbones under none, held-out {metric_name(self.metric)}, tuned: exploratory. {self._about(HELD_OUT)}"
        )
        header = ["backbone", "against", "difference", "Holm p", "verdict"]
        return [Sheet("backbones", caption, header, rows)] if rows else []

    def variants(self) -> list[Sheet]:
        columns = {"variant": lambda x: Entry(x.variant)} | self._scores(HELD_OUT, "tuned")
        caption = "Every variant, held out, tuned: exploratory. To pick the top row here would be optimistic."
        is_sweep = len(self.held_out) > len(self.learners)
        return [self._sheet("variants", caption, columns, learners=list(self.held_out))] if is_sweep else []

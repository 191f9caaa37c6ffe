"""The report's tables."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dr_lab.analysis.comparison import ARM, Arm, Comparison
from dr_lab.analysis.registry import OF_CALIBRATION, RECALIBRATED, metric_of
from dr_lab.config.experiment import HELD_OUT
from dr_lab.reporting.display_names import (
    DECISION_NAMES,
    backbone_name,
    baseline_name,
    entry_name,
    first_of,
    metric_name,
    number,
    positive_classes,
    set_name,
    span,
)
from dr_lab.reporting.report_table import ReportTable, TableEntry
from dr_lab.reporting.results import training_scores
from dr_lab.run_folder.finished import FinishedRun

ADJUSTED_P = "adjusted p"
Column = Callable[[Arm], TableEntry]


def estimate_entry(value: float, low: float, high: float, signed: bool = False) -> TableEntry:
    note = "" if np.isnan(low) else span(low, high, signed)
    return TableEntry(number(value, signed), note, value)


def _judged(row: Any) -> list[TableEntry]:
    p = "<0.001" if row.p < 0.001 else number(row.p)
    return [
        estimate_entry(row.difference, row.low, row.high, True),
        TableEntry(p, order=row.p),
        TableEntry(row.verdict, style=row.verdict),
    ]


class ComparisonTables:
    def __init__(self, comparison: Comparison, is_synthetic: bool = False) -> None:
        self.comparison, self.is_synthetic, self.arms = comparison, is_synthetic, comparison.ranking()
        self.question = comparison.question
        self.metric, self.held_out = comparison.question.metric, comparison.scores[HELD_OUT]
        self.metrics = comparison.metrics
        self._several_backbones = len({arm.backbone for arm in self.arms}) > 1
        self._summary, self._verdicts = (
            {(row[1:4], row.set, row.decision, row.metric): row for row in table.itertuples()}
            for table in (comparison.summary, comparison.verdicts)
        )

    def _name(self, metric: str) -> str:
        return metric_name(metric, self.metrics)

    def about(self, name: str) -> str:
        scores = next(iter(self.comparison.scores[name].values()))
        data = "The data are synthetic. " if self.is_synthetic else ""
        if two := self.question.two_label_sets.get(name.split(":")[0]):
            data += f"The set's positive label stands for the model's {', '.join(two.stands_for)}. "
        return f"{data}{positive_classes(scores)}."

    def _table(
        self,
        name: str,
        caption: str,
        columns: dict[str, Column],
        on: str = HELD_OUT,
        arms: list[Arm] | None = None,
    ) -> ReportTable:
        first: dict[str, Column] = (
            {"backbone": lambda x: TableEntry(backbone_name(x.backbone))} if self._several_backbones else {}
        )
        columns = (
            first
            | {
                "model" if self.question.of_given_models else "strategy": lambda x: TableEntry(
                    entry_name(x.strategy, self.question), style="baseline" * (x.strategy == self.question.baseline)
                )
            }
            | columns
        )
        rows = [
            [column(x) for column in columns.values()] for x in arms or self.arms if x in self.comparison.scores[on]
        ]
        return ReportTable(name, f"{caption} {self.about(on)}", list(columns), rows)

    def _value(self, metric: str, on: str = HELD_OUT, decision: str = "tuned") -> Column:
        def entry(arm: Arm) -> TableEntry:
            row = self._summary.get((arm, on, decision, metric))
            if row is None:
                return TableEntry("")
            return (
                estimate_entry(row.value, row.low, row.high)
                if not np.isnan(row.value)
                else TableEntry("undefined", f"support {row.support:.0f}")
            )

        return entry

    def _against_baseline(self, on: str = HELD_OUT, decision: str = "tuned") -> dict[str, Column]:
        def entry(index: int, arm: Arm) -> TableEntry:
            row = self._verdicts.get((arm, on, decision, self.metric))
            blank = [TableEntry(""), TableEntry(""), TableEntry("baseline" * (arm.strategy == self.question.baseline))]
            return (_judged(row) if row else blank)[index]

        return {
            name: partial(entry, index)
            for index, name in enumerate((f"difference from {baseline_name(self.question)}", ADJUSTED_P, "verdict"))
        }

    def scores(self, on: str, decision: str) -> dict[str, Column]:
        metrics = next(iter(self.comparison.scores[on].values())).metrics
        headline = dict.fromkeys(
            [self.metric, "kappa", "auc", *map(metrics.rate, ("sensitivity", "specificity", "ppv"))]
        )
        first, *others = ((metric_name(metric, metrics), self._value(metric, on, decision)) for metric in headline)
        return dict([first]) | self._against_baseline(on, decision) | dict(others)

    def ranking(self, decision: str) -> ReportTable:
        family = "the primary comparison" if decision == "tuned" else "an exploratory comparison"
        return self._table(
            f"held_out_{decision}",
            f"Scores on the held-out images, {DECISION_NAMES[decision]}. This is {family}.",
            self.scores(HELD_OUT, decision),
        )

    def other_sets(self) -> list[ReportTable]:
        beside = {f"held-out {self._name(self.metric)}": self._value(self.metric)}
        others = [name for name in self.comparison.scores if name != HELD_OUT]
        return [
            self._table(
                f"set_{index}",
                f"Scores on {set_name(name)}, tuned. This comparison is exploratory.",
                beside | self.scores(name, "tuned"),
                name,
            )
            for index, name in enumerate(others, 1)
        ]

    def more_metrics(self) -> ReportTable:
        rates = map(self.metrics.rate, ("f1", "npv"))
        names = ["accuracy", "balanced_accuracy", "mcc", *rates, "average_precision"]
        names += ["positive_auc"] * self.metrics.is_macro("auc")
        names += ["sensitivity_at_specificity", "ppv_at_prevalence", "npv_at_prevalence"]
        columns = {self._name(name): self._value(name) for name in names if name in self.metrics.names}
        return self._table(
            "more_metrics", "More metrics on the held-out images, tuned. MCC is the Matthews correlation.", columns
        )

    def calibration(self) -> ReportTable:
        columns = {
            self._name(metric) + title: self._value(metric + suffix)
            for metric in self.metrics.names_of(*OF_CALIBRATION)
            for title, suffix in (("", ""), (", after", RECALIBRATED))
        }
        caption = (
            "Calibration on the held-out images, before and after recalibration on other images. "
            "Lower is better, except for the slope, which should be 1."
        )
        return self._table("calibration", caption, columns)

    def per_class(self, rate: str, decision: str) -> ReportTable:
        def entry(arm: Arm, index: int, name: str) -> TableEntry:
            counts = self.held_out[arm].confusions[decision]
            value, total = (
                self.held_out[arm].value(f"{rate}[{name}]", decision),
                counts.sum(int(rate != "ppv"))[index],
            )
            return TableEntry(
                number(value), f"{counts[index, index]:.0f} of {total:.0f}" * (not np.isnan(total)), value
            )

        names = self.question.classes.names
        columns: Any = {f"class {name}": lambda x, p=index, n=name: entry(x, p, n) for index, name in enumerate(names)}
        caption = (
            f"The {metric_of(rate).title} of each class on the held-out images, {DECISION_NAMES[decision]}. "
            "The counts are means over the seeds."
        )
        return self._table(f"{rate}_by_class_{decision}", caption, columns)

    def rare_classes(self) -> ReportTable | None:
        """Those with less than an equal share of the images. With two classes, the main table says it all."""
        counts, names = next(iter(self.held_out.values())).confusions["tuned"].sum(1), self.question.classes.names
        rare = [name for name, count in zip(names, counts, strict=True) if count < counts.mean()]
        arms = [arm for arm in self.arms if (arm, HELD_OUT, "tuned", self.metric) in self._verdicts]
        if not (rare and arms and len(names) > 2):
            return None

        def entry(name: str, arm: Arm) -> TableEntry:
            row = self._verdicts[arm, HELD_OUT, "tuned", f"sensitivity[{name}]"]
            style = row.verdict if row.verdict in ("better", "worse") else ""
            return replace(estimate_entry(row.difference, row.low, row.high, True), style=style)

        caption = (
            f"The difference from {baseline_name(self.question)} in the sensitivity for each rare class, on the "
            "held-out images, tuned. This comparison is exploratory."
        )
        return self._table("rare_classes", caption, {f"class {x}": partial(entry, x) for x in rare}, arms=arms)

    def effort(self, folder: FinishedRun) -> ReportTable:
        names = list(dict.fromkeys([self.metric, "auc", "accuracy", self.metrics.rate("f1")]))
        training = training_scores(folder, names)
        cells = folder.table("cells.csv").groupby(ARM, observed=True)
        means = cells[["copies", "steps", "kept_epoch", "seconds"]].mean()

        def gap(arm: Arm, name: str) -> TableEntry:
            seen, unseen = training[arm][name], self.held_out[arm].value(name)
            return TableEntry(number(seen - unseen, True), f"{number(seen)} − {number(unseen)}", seen - unseen)

        def mean(column: str, digits: int) -> Column:
            return lambda x: TableEntry(f"{means[column][x]:,.{digits}f}", order=means[column][x])

        def settings(arm: Arm) -> TableEntry:
            uses = cells.get_group(arm).settings.astype(str).value_counts()
            shown = [f"{name} ×{count}" if len(uses) > 1 else str(name) for name, count in uses.items()]
            return TableEntry("; ".join(first_of(shown, 4)))

        columns: Any = {f"{self._name(name)} gap": lambda x, name=name: gap(x, name) for name in names}
        columns |= {
            "added images": mean("copies", 0),
            "steps": mean("steps", 0),
            "kept epoch": mean("kept_epoch", 1),
        }
        if "penalty" in cells.obj and cells.obj.penalty.notna().any():
            penalties = cells.obj.astype({"penalty": float}).groupby(ARM, observed=True).penalty.median()
            del columns["kept epoch"]
            columns["median penalty"] = lambda x: TableEntry(
                f"{penalties[x]:.2g}".replace("nan", ""), order=penalties[x]
            )
        columns |= {"seconds": mean("seconds", 1), "settings": settings}
        caption = (
            "A gap is the tuned score on the training images minus that on the held-out images, so a large one means "
            "overfitting. The other columns describe a typical fold and seed, and the strategy's options."
        )
        return self._table("effort", caption, columns)

    def backbones(self) -> list[ReportTable]:
        table = self.comparison.backbones
        table = table[(table.set == HELD_OUT) & (table.decision == "tuned") & (table.metric == self.metric)]
        table = table[table.variant == self.question.variant]
        rows = [
            [TableEntry(backbone_name(row.backbone)), TableEntry(backbone_name(row.against)), *_judged(row)]
            for row in table.itertuples()
        ]
        caption = (
            f"Backbones under plain training, by held-out {self._name(self.metric)}, tuned. "
            f"This comparison is exploratory. {self.about(HELD_OUT)}"
        )
        header = ["backbone", "against", "difference", ADJUSTED_P, "verdict"]
        return [ReportTable("backbones", caption, header, rows)] if rows else []

    def variants(self) -> list[ReportTable]:
        columns = {"variant": lambda x: TableEntry(x.variant)} | self.scores(HELD_OUT, "tuned")
        caption = (
            "Every variant on the held-out images, tuned. This comparison is exploratory, and the score of a variant "
            "that is picked from this table is too optimistic."
        )
        is_sweep = len(self.held_out) > len(self.arms)
        return [self._table("variants", caption, columns, arms=list(self.held_out))] if is_sweep else []

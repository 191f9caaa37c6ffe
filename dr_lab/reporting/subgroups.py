"""The cohort table, and the scores and gaps of the subgroups."""

from typing import Any

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import Arm, Comparison
from dr_lab.analysis.uncertainty import ALPHA
from dr_lab.config.experiment import MAIN
from dr_lab.reporting.audit_text import name_in_audit
from dr_lab.reporting.comparison_tables import estimate_entry
from dr_lab.reporting.display_names import arm_name, capitalised, listed, metric_name, number, set_name, span
from dr_lab.reporting.report_table import ReportSection, ReportTable, TableEntry

EXPLORATORY = (
    "These analyses are exploratory. A gap may come from other differences between the subgroups, such as the kinds "
    "of disease, and a small subgroup can hide a large gap."
)


def cohort_tables(audit: dict[str, Any]) -> list[ReportTable]:
    tables = []
    for index, (name, about) in enumerate(x for x in audit["sets"].items() if x[1].get("cohort")):
        unit = "patients or lesions" if about["has_patients"] else "distinct images"
        header = ["column", "subgroup", "images", unit, *(f"class {label}" for label in about["counts"])]
        numbers = [
            f" The median {column} is {x[1]:g} (quartiles {x[0]:g} to {x[2]:g})."
            for column, x in about["quartiles"].items()
        ]
        caption = f"The images in each subgroup of {name_in_audit(name, about)}.{''.join(numbers)}"
        tables.append(ReportTable("cohort" + f"_{index}" * (name != MAIN), caption, header))
        for row in about["cohort"]:
            total = sum(row["counts"])
            counts = [_count(total, about["images"]), _count(row["groups"]), *(_count(x, total) for x in row["counts"])]
            tables[-1].rows.append([TableEntry(row["column"]), TableEntry(row["subgroup"]), *counts])
    return tables


def _count(count: int, total: int = 0) -> TableEntry:
    return TableEntry(f"{count:,}", f"{count / total:.0%}" if total else "", count)


def _shown_metrics(comparison: Comparison, arm: Arm, name: str) -> dict[str, str]:
    """Those with a gap, by their titles."""
    metrics = comparison.scores[name][arm].metrics
    is_one_curve = not (metrics.is_macro("auc") and metrics.classes.positive)
    names = [*map(metrics.rate, ("sensitivity", "specificity")), "auc" if is_one_curve else "positive_auc"]
    return {x: metric_name(x, metrics) for x in names}


def gap_sentences(comparison: Comparison, arm: Arm, scores: pd.DataFrame) -> list[str]:
    """For the gaps that chance hardly explains."""
    sentences = []
    for name, rows in scores.groupby("set", sort=False):
        titles = _shown_metrics(comparison, arm, name)
        gaps = [
            f"the {titles[row.metric]} is {number(row.value)} where {row.column} is {row.subgroup}, against "
            f"{number(row.value - row.gap)} for {row.against} (gap {span(row.gap_low, row.gap_high, True)})"
            for row in rows[rows.metric.isin(list(titles)) & (rows.p < ALPHA)].itertuples()
        ]
        shown = rows[rows.metric.isin(list(titles))]
        tested = list(shown.column[shown.p.notna()].unique())
        if tested:
            found = "; ".join(gaps) or f"no gap by {listed(tested)} is shown to be beyond chance"
            sentences.append(f"On {set_name(name)}, {found}.")
        if len(tested) < shown.column.nunique() or shown.p[shown.against.notna()].isna().any():
            sentences.append(f"Some gaps on {set_name(name)} cannot be tested, for lack of images of some class.")
    return sentences


def subgroup_section(
    comparison: Comparison, arm: Arm, scores: pd.DataFrame, cohort: list[ReportTable]
) -> ReportSection:
    tables = []
    for index, (name, rows) in enumerate(scores.groupby("set", sort=False)):
        titles, metrics = _shown_metrics(comparison, arm, name), comparison.scores[name][arm].metrics
        plain = [x for x in dict.fromkeys([metrics.rate("ppv"), comparison.question.metric]) if x not in titles]
        header = [text for title in titles.values() for text in (title, f"gap in {title}")]
        caption = (
            f"Scores of {arm_name(arm, comparison)} in each subgroup of {set_name(name)}, tuned. All subgroups share "
            "the thresholds. Each gap is from the column's largest subgroup that has both rates, and its interval "
            "allows for the number of subgroups. A score is undefined if it needs a class that the subgroup lacks in "
            "some fold. This comparison is exploratory."
        )
        table = ReportTable(
            f"subgroups_{index}", caption, ["column", "subgroup", *header, *(metric_name(x, metrics) for x in plain)]
        )
        for (column, level), own in rows.groupby(["column", "subgroup"], sort=False):
            by_metric = {row.metric: row for row in own.itertuples()}
            entries = [entry for x in titles for entry in (_value(by_metric[x]), _gap(by_metric[x]))]
            table.rows.append([TableEntry(column), TableEntry(level), *entries, *(_value(by_metric[x]) for x in plain)])
        tables.append(table)
    paragraphs = [" ".join(map(capitalised, gap_sentences(comparison, arm, scores))), EXPLORATORY]
    return ReportSection("Subgroups", paragraphs, [*cohort, *tables])


def _value(row: Any) -> TableEntry:
    return TableEntry("undefined") if np.isnan(row.value) else estimate_entry(row.value, row.low, row.high)


def _gap(row: Any) -> TableEntry:
    if pd.isna(row.gap):
        return TableEntry("")
    style = ("better" if row.gap > 0 else "worse") * bool(row.p < ALPHA)
    return TableEntry(number(row.gap, True), span(row.gap_low, row.gap_high, True), row.gap, style)

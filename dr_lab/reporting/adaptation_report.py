"""The report of `dr-lab adapt`."""

import numpy as np
import pandas as pd

from dr_lab.analysis.adaptation import HALFWAY
from dr_lab.analysis.comparison import Arm, Comparison
from dr_lab.analysis.formulas import two_by_two
from dr_lab.analysis.registry import metric_of
from dr_lab.base.console import counted
from dr_lab.config.experiment import HELD_OUT, MAIN
from dr_lab.reporting import answer, caveats
from dr_lab.reporting.display_names import backbone_name, metric_name, number, span, strategy_name
from dr_lab.reporting.methods import tuning_aim
from dr_lab.reporting.page import Page
from dr_lab.reporting.report_table import ReportSection, ReportTable, TableEntry
from dr_lab.run_folder.finished import FinishedRun
from dr_lab.run_folder.records import ADAPTED, UNADAPTED, AdaptationRecord, RunRecord

ONLY_HERE = (
    "The scores hold for new patients of this clinic, if these images are a random sample of its patients and none of "
    "them was used in training the model."
)


def write_report(folder: FinishedRun, comparison: Comparison) -> dict:
    """Gives what the terminal shows."""
    record, adaptation = folder.record, folder.record.adaptation
    assert adaptation
    page, arm = Page(comparison, adaptation.is_synthetic), _adapted(comparison)
    page.sections += _what_labels_buy(adaptation, comparison)
    text = {
        "recommendation": conclusion(comparison),
        "warnings": warnings_of(record, comparison),
        "details": [f"{_what_changed(adaptation, comparison)} {ONLY_HERE}"],
        "definitions": [
            "Unadapted is the model as it was trained. Adapted scores each local image under an adaptation that did "
            "not see it, and so with four fifths of the labels. The saved model has used all of them.",
            *answer.metric_definitions(comparison),
        ],
    }
    model = f"{strategy_name(adaptation.strategy)} on {backbone_name(arm.backbone)}"
    images = counted(record.audit["sets"][MAIN]["images"], "local image")
    return page.write(
        folder,
        "comparison.html",
        text,
        title=f"dr-lab: {folder.experiment.name}, adapted",
        about=f"This is {model}, adapted on {images}. {page.positive_classes}.",
        methods=methods(record, comparison),
    )


def _adapted(comparison: Comparison) -> Arm:
    return comparison.ranking()[0]._replace(strategy=ADAPTED)


def conclusion(comparison: Comparison) -> list[str]:
    """The aim comes first, since meeting a target may well cost some of the metric."""
    arm, metrics, metric = _adapted(comparison), comparison.metrics, comparison.question.metric
    before, after = (comparison.rows_of(comparison.summary, arm._replace(strategy=x)) for x in (UNADAPTED, ADAPTED))
    rates = [
        f"the {metric_name(rate, metrics)} from {number(before.value[rate])} to {number(after.value[rate])} "
        f"({span(after.low[rate], after.high[rate])})"
        for rate in map(metrics.rate, ("sensitivity", "specificity"))
        if not np.isnan(after.value[rate])
    ]
    aim, moves = _aim(comparison, before, after), [f"Adapting moves {', and '.join(rates)}."] * bool(rates)
    gain, title = comparison.rows_of(comparison.verdicts, arm).loc[metric], metric_name(metric, metrics)
    if np.isnan(gain.difference):
        return [*aim, f"The {title} is undefined, because these images lack some class.", *moves]
    verdict = {
        "better": f"Adapting improves the {title} at this clinic.",
        "worse": f"Adapting makes the {title} worse at this clinic{'' if aim else ', so keep the original model'}.",
        "equivalent": f"Adapting leaves the {title} as it was.",
        "undecided": f"These images cannot tell whether adapting improves the {title}.",
    }[gain.verdict]
    size = (
        f"It goes from {number(before.value[metric])} to {answer.with_interval(after.loc[metric])}, a difference of "
        f"{answer.difference_of(gain)}."
    )
    return [*aim, *moves, verdict, size] if aim else [verdict, size, *moves]


def _aim(comparison: Comparison, before: pd.DataFrame, after: pd.DataFrame) -> list[str]:
    aim, scores = comparison.question.evaluation.decision, comparison.scores[HELD_OUT]
    for rate in ("sensitivity", "specificity"):
        if target := getattr(aim, rate):
            was, now = (
                "meets" if round(x.value[rate], 3) >= target else "misses" if x.high[rate] < target else "may miss"
                for x in (before, after)
            )
            return [f"The original model {was} the target {rate} of {target:g} here, and the adapted one {now} it."]
    if not aim.cost_ratio:
        return []
    arms = (_adapted(comparison)._replace(strategy=name) for name in (UNADAPTED, ADAPTED))
    tables = (two_by_two(scores[arm].confusions["tuned"], comparison.question.classes.is_positive) for arm in arms)
    old, new = (100 * (aim.cost_ratio * x[1, 0] + x[0, 1]) / x.sum() for x in tables)
    return [f"Adapting moves the cost of the errors from {old:.1f} to {new:.1f} false positives in 100 images."]


def warnings_of(record: RunRecord, comparison: Comparison) -> list[str]:
    return [
        *caveats.at_chance(comparison),
        *caveats.missed_targets(comparison, _adapted(comparison)),
        *caveats.few_cases(comparison, record.audit["sets"][MAIN]["has_patients"]),
        *caveats.unknown_patients(record),
    ]


def _what_changed(adaptation: AdaptationRecord, comparison: Comparison) -> str:
    thresholds = "the same fixed cut points" if comparison.question.evaluation.decision.cut_points else "new thresholds"
    head = "A small head corrects its probabilities" if adaptation.has_head else "No new head clearly helped"
    return f"The saved model has a new calibration and {thresholds}. {head}."


def _what_labels_buy(adaptation: AdaptationRecord, comparison: Comparison) -> list[ReportSection]:
    title = "What local labels would buy"
    if not adaptation.labels_buy:
        return [
            ReportSection(title, ["With 75 labelled images or more, this shows what a few of them would gain."], [])
        ]
    names = adaptation.labels_buy[0].metrics
    first, *rates = (metric_name(name, comparison.metrics) for name in names)
    caption = (
        "Patients were drawn at random until there were so many labels, the model was adapted on them, and it was "
        "scored on all other patients. The values are means over the draws, and the small numbers give the range of "
        "four draws in five. They are no confidence intervals, since all draws come from the same images."
    )
    header = [
        "labels",
        f"{first}, unadapted",
        f"{first}, adapted",
        "gain",
        "draws that lost",
        *(f"{x}, adapted" for x in rates),
    ]
    table = ReportTable("local_labels", caption, header)
    for size in adaptation.labels_buy:
        before, after = (np.array(x, float).reshape(-1, len(names)) for x in (size.unadapted, size.adapted))
        gains = (after - before)[:, 0]
        losses = f"{(metric_of(names[0]).sign * gains < 0).sum()} of {np.isfinite(gains).sum()}"
        refused = f"{size.refused} more had too few positives" * bool(size.refused)
        scores = [_spread(before[:, 0]), _spread(after[:, 0]), _spread(gains, signed=True), TableEntry(losses, refused)]
        table.rows.append([TableEntry(str(size.labels), order=size.labels), *scores, *map(_spread, after.T[1:])])
    return [ReportSection(title, [], [table])]


def _spread(values: np.ndarray, signed: bool = False) -> TableEntry:
    if not len(values := values[np.isfinite(values)]):
        return TableEntry("undefined")
    low, high = np.quantile(values, (0.1, 0.9))
    return TableEntry(number(values.mean(), signed), span(low, high, signed), values.mean())


def methods(record: RunRecord, comparison: Comparison) -> str:
    adaptation, data, aim = record.adaptation, record.audit["sets"][MAIN], comparison.question.evaluation.decision
    assert adaptation
    counts = ", ".join(f"{name}: {count:,}" for name, count in data["counts"].items())
    others = "any other thresholds" if aim.sensitivity or aim.specificity else "the thresholds"
    moved = "The calibration" + f" and {others}" * (not aim.cut_points)
    return " ".join(
        [
            f"We adapted the model on {data['images']:,} local images ({counts}), with "
            f"{tuning_aim(comparison.metrics, 'those images')}.",
            f"{moved} moved from the model's own to the local ones by the fraction n / (n + {HALFWAY}), for n labels.",
            "Instead, a linear head on the backbone's features was added to the recalibrated log probabilities, with "
            "thresholds of its own, if in an inner cross-validation it lowered the log loss by more than one standard "
            "error and also improved the primary metric.",
            "That whole procedure was scored by grouped, stratified 5-fold cross-validation of the local images, "
            "repeated three times, with the folds' predictions pooled.",
            f"The model itself came from this study: {adaptation.methods}",
        ]
    )

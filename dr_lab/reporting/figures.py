"""The report's figures, as SVG. Colour is never the only thing that tells two marks apart."""

import io
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dr_lab.analysis.comparison import Arm, Comparison, Question
from dr_lab.analysis.formulas import CALIBRATION_BINS, ratio, risk_bins
from dr_lab.analysis.net_benefit import THRESHOLDS, decision_curve, treat_all
from dr_lab.analysis.scoring import Scores
from dr_lab.config.experiment import HELD_OUT
from dr_lab.reporting.display_names import DECISION_NAMES, baseline_name, entry_name, metric_name

# Okabe and Ito's colours.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
VERDICT_MARKS = {"better": (BLUE, "^"), "worse": (RED, "v"), "equivalent": (GREEN, "s"), "undecided": ("#666666", "o")}
LINES = [
    (BLUE, "--"),
    (RED, "-."),
    (GREEN, ":"),
    (ORANGE, (0, (5, 1))),
    (PURPLE, (0, (3, 1, 1, 1, 1, 1))),
    (SKY, (0, (1, 2))),
]
GRID = np.linspace(0, 1, 101)
LEAST_IN_BIN = 5
ROC_LABELS: Any = {"xlabel": "1 − specificity", "ylabel": "sensitivity"}
STYLE: Any = {
    "text.parse_math": False,  # a class may be named $1
    "svg.fonttype": "none",
    "svg.hashsalt": "dr-lab",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@contextmanager
def drawing(width: float, height: float, style: Any = STYLE) -> Iterator[Figure]:
    with matplotlib.rc_context(style):
        yield Figure(figsize=(width, height), layout="constrained")


def svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def forest(comparison: Comparison, backbone: str, title: str) -> str:
    question, table = comparison.question, comparison.verdicts
    table = table[(table.variant == question.variant) & (table.backbone == backbone) & (table.set == HELD_OUT)]
    table = table[table.metric == question.metric]
    order = [x.strategy for x in comparison.ranking()[::-1] if x.backbone == backbone]
    order.remove(question.baseline)
    with drawing(10, 1.5 + 0.22 * len(order)) as figure:
        panels = figure.subplots(1, 2, sharey=True, sharex=True)
        for axes, (decision, family) in zip(panels, (("tuned", "primary"), ("argmax", "exploratory")), strict=True):
            axes.axvspan(-question.evaluation.margin, question.evaluation.margin, color="#eeeeee")
            axes.axvline(0, color="black", linewidth=0.8)
            for verdict, (colour, marker) in VERDICT_MARKS.items():
                rows = table[(table.decision == decision) & (table.verdict == verdict)]
                positions = [order.index(name) for name in rows.strategy]
                axes.hlines(positions, rows.low, rows.high, colour)
                axes.plot(
                    rows.difference, positions, marker, color=colour, label=verdict if decision == "tuned" else None
                )
            difference = (
                f"difference from {baseline_name(question)} in {metric_name(question.metric, comparison.metrics)}"
            )
            axes.set(title=f"Both {DECISION_NAMES[decision]} ({family} comparison)", xlabel=difference)
        panels[0].set_yticks(range(len(order)), [entry_name(name, question) for name in order])
        # One interval with few degrees of freedom would flatten all the others; it runs off the edge instead.
        reach = 1.5 * (table.high - table.low).median()
        if reach > 0:
            left, right = panels[0].get_xlim()
            points = [0, table.difference.min(), table.difference.max()]
            panels[0].set_xlim(max(left, min(points) - reach), min(right, max(points) + reach))
        panels[0].set_ylim(-0.7, len(order) - 0.3)
        figure.suptitle(title)
        figure.legend(loc="outside lower center", ncols=4)
        return svg(figure)


def _styles(arms: list[Arm], question: Question) -> dict[Arm, dict[str, Any]]:
    """The baseline and the leading strategies stand out; the rest are context."""
    rivals = [arm for arm in arms if arm.strategy != question.baseline]
    styles: dict[Arm, dict[str, Any]] = {x: {"color": "#cccccc", "linewidth": 0.7, "zorder": 1} for x in arms}
    for arm, (colour, dashes) in zip(rivals, LINES, strict=False):
        label = entry_name(arm.strategy, question)
        styles[arm] = {"color": colour, "linestyle": dashes, "linewidth": 1.3, "label": label}
    for arm in set(arms) - set(rivals):
        styles[arm] = {"color": "black", "linewidth": 1.5, "label": baseline_name(question)}
    for arm in rivals[len(LINES) :][:1]:
        styles[arm]["label"] = "other models" if question.of_given_models else "other strategies"
    for style in (style for style in styles.values() if style.get("label", "").startswith("_")):
        style["label"] = f" {style['label']}"  # or matplotlib would leave it out of the legend
    return styles


def _finish(figure: Figure, title: str, others: Sequence[Line2D] = ()) -> str:
    figure.suptitle(title)
    figure.legend(
        handles=[*figure.axes[0].get_legend_handles_labels()[0], *others], loc="outside lower center", ncols=4
    )
    return svg(figure)


def reliability(scores: Scores, recalibrated: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each bin's number of images, mean predicted risk and observed proportion. A sparse bin has only its count."""
    totals, cells = np.zeros((3, CALIBRATION_BINS)), [cell for row in scores.cells for cell in row]
    for cell in cells:
        if (probabilities := cell.recalibrated if recalibrated else cell.probabilities) is not None:
            truth, risk = scores.metrics.risk(cell.labels, probabilities)
            totals += [np.bincount(risk_bins(risk), values, CALIBRATION_BINS) for values in (None, risk, truth)]
    if not recalibrated and np.isnan(scores.value("log_loss")):  # a score that only ranks the images
        totals[:] = 0
    # Each seed scores a held-out image once, and each fold of each seed scores any other.
    counts = totals[0] / (len(cells) if scores.estimates["tuned"].is_external else len(scores.cells))
    predicted, observed = ratio(totals[1:], np.where(counts >= LEAST_IN_BIN, totals[0], 0))
    return counts, predicted, observed


def reliability_labels(scores: Scores) -> dict[str, Any]:
    if scores.metrics.classes.positive:
        return {"xlabel": "predicted risk", "ylabel": "observed proportion"}
    return {"xlabel": "probability of the predicted class", "ylabel": "proportion correct"}


def unit_square(axes: Axes, diagonal: bool = True) -> None:
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if diagonal:
        axes.plot([0, 1], [0, 1], color="#999999", linewidth=0.6, zorder=0)


def default_policies(axes: Axes, prevalence: float) -> list[Line2D]:
    """The frame of a decision curve. No model can gain more than the prevalence."""
    lines = axes.plot(THRESHOLDS, treat_all(prevalence), color="#777777", linewidth=1, zorder=1, label="treat all")
    lines += axes.plot([0, 1], [0, 0], ":", color="#777777", linewidth=1, zorder=1, label="treat none")
    reach = prevalence or 1
    axes.set(xlabel="risk threshold", ylabel="net benefit", xlim=(0, 1), ylim=(-0.15 * reach, 1.05 * reach))
    return lines


def _mean_curves(scores: Scores) -> list[tuple[np.ndarray, np.ndarray]]:
    """ROC, precision-recall and reliability: each cell's curve, averaged."""
    each = [scores.metrics.mean_curves(x.labels, x.probabilities, GRID) for row in scores.cells for x in row]
    defined = [curves for curves in each if curves is not None]
    roc, precision = np.mean(defined, 0) if defined else (GRID * np.nan,) * 2
    _, predicted, observed = reliability(scores)
    shown = ~np.isnan(predicted)
    return [(np.append(0, GRID), np.append(0, roc)), (GRID, precision), (predicted[shown], observed[shown])]


def curves(comparison: Comparison, arms: list[Arm], title: str, on: str = HELD_OUT) -> str:
    scores = comparison.scores[on]
    benefits = {arm: benefit for arm in arms if (benefit := decision_curve(scores[arm])) is not None}
    with drawing(10, 3.5 if benefits else 4.1) as figure:
        panels = figure.subplots(1, 4 if benefits else 3)
        for arm, style in _styles(arms, comparison.question).items():
            for axes, points in zip(panels, _mean_curves(scores[arm]), strict=False):
                axes.plot(*points, **style)
            if arm in benefits:
                panels[3].plot(THRESHOLDS, benefits[arm], **style)
        panels[0].set(title="ROC", **ROC_LABELS)
        panels[1].set(title="Precision-recall", xlabel="sensitivity", ylabel="PPV")
        panels[2].set(title="Reliability", **reliability_labels(scores[arms[0]]))
        for axes in panels[:3]:
            unit_square(axes, diagonal=axes is panels[2])
        if benefits:
            panels[3].set_title("Decision curve")
            return _finish(figure, title, default_policies(panels[3], scores[arms[0]].prevalence))
        return _finish(figure, title)


def learning(history: pd.DataFrame, arms: list[Arm], comparison: Comparison, title: str) -> str:
    """`history` is of one variant and backbone."""
    shown = "auc", "kappa", "sensitivity", "macro_sensitivity", "log_loss", "monitor_positive"
    names = [name for name in shown if name in history and history[name].notna().any()]
    by_strategy = dict(list(history.groupby("strategy", observed=True)))
    with drawing(10, 3.5) as figure:
        panels = figure.subplots(1, len(names))
        for arm, style in _styles([x for x in arms if x.strategy in by_strategy], comparison.question).items():
            rows = by_strategy[arm.strategy]
            epochs = rows[rows.fit == rows.fit.iloc[0]].groupby("epoch")
            # Once cells have stopped, the mean of the rest would jump.
            means = epochs[names].mean()[epochs.size() == epochs.size().max()]
            for axes, name in zip(panels, names, strict=True):
                axes.plot(means.index, means[name], marker="." if len(means) < 4 else None, **style)
        for axes, name in zip(panels, names, strict=True):
            axes.set(title=textwrap.fill(metric_name(name, comparison.metrics), 22), xlabel="epoch")
            axes.locator_params("x", integer=True)
        return _finish(figure, title)


def histograms(sizes: np.ndarray) -> str:
    width, height = sizes.T
    with drawing(10, 2.4) as figure:
        columns = {"width (px)": width, "height (px)": height, "width / height": width / height}
        for axes, (name, values) in zip(figure.subplots(1, 3), columns.items(), strict=True):
            axes.hist(values, 30, range=(values.min() * 0.9, values.max() * 1.1), color=BLUE)
            axes.set(xlabel=name, ylabel="images")
        return svg(figure)

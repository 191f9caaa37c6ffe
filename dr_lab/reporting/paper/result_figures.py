"""The journal figures of the recommended arm. Each number that they print is read from the summary."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dr_lab.analysis.comparison import Arm, Comparison
from dr_lab.analysis.formulas import CALIBRATION_BINS, ratio
from dr_lab.analysis.net_benefit import THRESHOLDS, decision_curve
from dr_lab.analysis.scoring import Scores
from dr_lab.base.console import counted
from dr_lab.reporting import figures
from dr_lab.reporting.display_names import (
    arm_name,
    capitalised,
    listed,
    metric_name,
    number,
    positive_classes,
    set_name,
    span,
)
from dr_lab.reporting.paper.citations import cite
from dr_lab.reporting.paper.journal import LETTER, LINE, ONE_COLUMN, TWO_COLUMNS, JournalFigure, lines_in, wrapped
from dr_lab.reporting.paper.markup import file_stems
from dr_lab.reporting.paper.roc_band import roc_band

MARKS = [(figures.BLUE, "-", "o"), ("black", "--", "s")]  # of the first arm and the second: colour, line and point
MOST_TICKS = 25


def result_figures(comparison: Comparison, is_synthetic: bool) -> Iterator[JournalFigure]:
    chosen = comparison.chosen()
    both = dict.fromkeys([chosen, chosen._replace(strategy=comparison.question.baseline)])
    for name, stem in file_stems(comparison.whole_sets).items():
        if arms := {arm: comparison.scores[name][arm] for arm in both if arm in comparison.scores[name]}:
            of_set = SetFigures(comparison, name, stem, arms, is_synthetic)
            yield from filter(None, [of_set.roc(), of_set.reliability(), of_set.decision(), of_set.confusion()])


@dataclass
class SetFigures:
    """A figure is None where this set does not define it."""

    comparison: Comparison
    on: str
    stem: str
    arms: dict[Arm, Scores]
    is_synthetic: bool

    @cached_property
    def like(self) -> Scores:
        return next(iter(self.arms.values()))

    def _name(self, arm: Arm) -> str:
        name = arm_name(arm, self.comparison)
        return name if self.comparison.question.of_given_models else capitalised(name)

    def _figure(self, kind: str, what: str, notes: str, width: float, height: float, draw: Any) -> JournalFigure:
        images = counted(
            round(self.like.confusions["tuned"].sum()), "synthetic image" if self.is_synthetic else "image"
        )
        names = listed([arm_name(arm, self.comparison) for arm in self.arms])
        caption = f"{what} of {names}, on {set_name(self.on)} ({images}). {positive_classes(self.like)}. {notes}"
        title = wrapped(capitalised(set_name(self.on)) + ", synthetic data" * self.is_synthetic, 0.8 * width, 3)

        def titled(figure: Figure) -> None:
            figure.suptitle(title)
            draw(figure)

        return JournalFigure(f"{kind}_{self.stem}", caption.strip(), width, height + LINE * lines_in(title), titled)

    @cached_property
    def _counts_note(self) -> str:
        """Several models' counts are never added up as if they were of different images."""
        if self.like.estimates["tuned"].is_external:
            models = sum(map(len, self.like.cells))
            return f" Counts are means over {models} models, each of which scored every image." * (models > 1)
        seeds = len(self.like.cells)
        return f" Counts are means over {seeds} seeds." * (seeds > 1)

    def roc(self) -> JournalFigure | None:
        metrics = self.like.metrics
        auc = "positive_auc" if metrics.classes.positive and metrics.is_macro("auc") else "auc"
        names = auc, metrics.rate("sensitivity"), metrics.rate("specificity")
        rows = {arm: self.comparison.rows_of(self.comparison.summary, arm, self.on) for arm in self.arms}
        if not (rows := {arm: own for arm, own in rows.items() if not np.isnan(own.value[auc])}):
            return None

        def stated(arm: Arm, metric: str) -> str:
            row = rows[arm].loc[metric]
            interval = "" if np.isnan(row.low) else f" ({span(row.low, row.high)})"
            return f"{metric_name(metric, metrics)} {number(row.value)}{interval}"

        labels = [
            text
            for arm in rows
            for text in (
                f"{wrapped(self._name(arm), 62, 2)}\n{stated(arm, auc)}",
                "\n".join(f"tuned {stated(arm, rate)}" for rate in names[1:]),
            )
        ]

        def draw(figure: Figure) -> None:
            axes, handles = figure.subplots(), []
            for arm, (colour, dashes, marker) in zip(rows, MARKS, strict=False):
                band = roc_band(self.arms[arm], figures.GRID)
                assert band  # its AUC is defined
                axes.fill_between(figures.GRID, *band[1:], color=colour, alpha=0.15, linewidth=0)
                handles += axes.plot([0, *figures.GRID], [0, *band[0]], dashes, color=colour, linewidth=1.2)
                up, across = (rows[arm].loc[rate] for rate in names[1:])
                bars = [[1 - across.high, 1 - across.low], [up.value] * 2], [[1 - across.value] * 2, [up.low, up.high]]
                axes.plot(*bars[0], *bars[1], color=colour, linewidth=0.7)
                handles += axes.plot(1 - across.value, up.value, marker, color=colour, markersize=4, mfc="white")
            figures.unit_square(axes)
            axes.set(**figures.ROC_LABELS)
            figure.legend(handles, labels, loc="outside lower center")

        notes = (
            "The line is the mean of each model's own curve, and the band is its pointwise 95% confidence interval. "
            "The point shows the tuned decisions. The bars and the numbers in brackets are 95% confidence intervals."
        )
        if len(metrics.classes) > 2:
            notes += " The tuned rule chooses among all classes, so its point need not lie on the curve."
        height = 80 + LINE * lines_in(*labels) + len(labels)
        return self._figure("roc", "ROC curve", notes, ONE_COLUMN, height, draw)

    def reliability(self) -> JournalFigure | None:
        kinds = {"as predicted": (False, figures.ORANGE, "s--", -1), "recalibrated": (True, figures.BLUE, "o-", 1)}
        middles = (np.arange(CALIBRATION_BINS) + 0.5) / CALIBRATION_BINS

        def panel(above: Axes, below: Axes, scores: Scores) -> None:
            most = 1.0
            for kind, (recalibrated, colour, marks, side) in kinds.items():
                counts, predicted, observed = figures.reliability(scores, recalibrated)
                if counts.any():
                    shown, most = ~np.isnan(predicted), max(most, counts.max())
                    style: Any = {"color": colour, "markersize": 3.5, "linewidth": 1}
                    above.plot(predicted[shown], observed[shown], marks, label=kind, **style)
                    bars = below.bar(middles + side * 0.023, counts, 0.042, color=colour)
                    below.bar_label(bars, [f"{count:,.0f}" for count in counts], rotation=90, padding=1.5)
            figures.unit_square(above)
            labels = figures.reliability_labels(scores)
            above.set(ylabel=labels["ylabel"])
            below.set(xlabel=labels["xlabel"], ylabel="images", ylim=(0, 1.9 * most), yticks=[])
            if above.get_legend_handles_labels()[0]:
                above.legend(loc="best")

        def draw(figure: Figure) -> None:
            grid = figure.subplots(2, len(self.arms), sharex=True, height_ratios=(3, 1), squeeze=False)
            for (above, below), (arm, scores) in zip(grid.T, self.arms.items(), strict=True):
                above.set_title(wrapped(self._name(arm), 58, 2))
                panel(above, below, scores)

        notes = (
            f"Each point is a bin of at least {figures.LEAST_IN_BIN} images, and perfect calibration lies on the "
            "diagonal. The bars count the images in each bin: on the left as predicted, and on the right after "
            f"recalibration, which was fitted on other images.{self._counts_note}"
        )
        width = ONE_COLUMN if len(self.arms) == 1 else TWO_COLUMNS
        return self._figure("reliability", "Reliability diagram", notes, width, 102, draw)

    def decision(self) -> JournalFigure | None:
        curves = {arm: curve for arm, scores in self.arms.items() if (curve := decision_curve(scores)) is not None}
        if not curves or not 0 < self.like.prevalence < 1:
            return None
        labels = [*(wrapped(self._name(arm), 62, 2) for arm in curves), "Treat all", "Treat none"]

        def draw(figure: Figure) -> None:
            axes, handles = figure.subplots(), []
            for curve, (colour, dashes, _) in zip(curves.values(), MARKS, strict=False):
                handles += axes.plot(THRESHOLDS, curve, dashes, color=colour, linewidth=1.2)
            handles += figures.default_policies(axes, self.like.prevalence)
            figure.legend(handles, labels, loc="outside lower center")

        notes = (
            f"The net benefit{cite('vickers2006')} is that of acting on each image whose recalibrated risk reaches "
            "the threshold. It holds only at this prevalence, and is shown without a confidence interval."
        )
        return self._figure("decision", "Decision curve", notes, ONE_COLUMN, 64 + 4 * lines_in(*labels), draw)

    def confusion(self) -> JournalFigure:
        classes = self.like.metrics.classes.names
        names = [wrapped(name, 24, 5 if len(classes) <= 3 else 3) for name in classes]
        width = ONE_COLUMN if len(self.arms) == 1 and len(names) <= 7 else TWO_COLUMNS
        longest = LETTER * max(len(line) for name in names for line in name.split("\n"))
        side = width / len(self.arms) - 12 - longest
        cell = min(side, 120) / len(names)
        is_turned = longest > 0.85 * cell
        texts = {arm: _cell_texts(scores.confusions["tuned"], cell) for arm, scores in self.arms.items()}

        def draw(figure: Figure) -> None:
            panels = figure.subplots(1, len(self.arms), squeeze=False)[0]
            for axes, (arm, scores) in zip(panels, self.arms.items(), strict=True):
                counts = scores.confusions["tuned"]
                shares = np.nan_to_num(ratio(counts, counts.sum(1, keepdims=True)))
                mesh = axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
                for (row, column), text in texts[arm].items():
                    colour = "white" if shares[row, column] > 0.6 else "black"
                    axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour)
                ticks = np.arange(0, len(names), -(-len(names) // MOST_TICKS))
                axes.set_xticks(ticks + 0.5, [names[x] for x in ticks], rotation=90 * is_turned)
                axes.set_yticks(ticks + 0.5, [names[x] for x in ticks])
                axes.set(xlabel="predicted class", ylabel="true class", ylim=(len(names), 0))
                axes.set_title(wrapped(self._name(arm), 0.85 * side, 2))
                axes.tick_params(length=0)
                axes.spines[:].set_visible(False)
            if not all(texts.values()):
                figure.colorbar(mesh, ax=list(panels), label="proportion of the true class", shrink=0.6)

        notes = "The decisions are tuned. The shading, and any percentage, is the proportion of the true class."
        height = min(side, 120) + 16 + (longest if is_turned else LINE * max(map(lines_in, names)))
        return self._figure("confusion", "Confusion matrix", notes + self._counts_note, width, height, draw)


def _cell_texts(counts: np.ndarray, room: float) -> dict[tuple[int, ...], str]:
    """Each count and its share of the row, as far as they fit a cell of this many mm."""
    decimals = int(not np.allclose(counts, counts.round()))  # a mean of 0.4 must not pass for no case at all
    texts = {place: f"{count:,.{decimals if count < 100 else 0}f}" for place, count in np.ndenumerate(counts)}
    if room < LETTER * max(map(len, texts.values())):
        return {}
    shares = ratio(counts, counts.sum(1, keepdims=True))
    fits = room > 2.5 * LINE
    return {at: text + f"\n{shares[at]:.0%}" * (fits and not np.isnan(shares[at])) for at, text in texts.items()}

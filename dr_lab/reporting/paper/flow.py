"""The flow diagram: how many images and patients each set had, what was left out, and what the rest was used for."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from dr_lab.analysis.comparison import Comparison
from dr_lab.base.console import counted
from dr_lab.config.experiment import HELD_OUT, MAIN, MONITOR, PRETRAIN, TEST
from dr_lab.reporting.display_names import capitalised, set_name
from dr_lab.reporting.paper.journal import LINE, TWO_COLUMNS, JournalFigure, lines_in, wrapped
from dr_lab.reporting.paper.set_text import class_counts, patient_count
from dr_lab.run_folder.finished import TRAINING_TABLE, VALIDATION_TABLE, FinishedRun

WIDTH, GAP, PADDING = 53.0, 7.0, 1.5  # mm: of a box, between columns, and inside a box
MOST_CLASSES = 12
Box = list[str]  # its heading, then its lines


@dataclass(frozen=True)
class SetFlow:
    """One row of the diagram."""

    found: Box
    left_out: Box
    included: Box
    uses: list[Box]


def set_flows(folder: FinishedRun, comparison: Comparison) -> list[SetFlow]:
    flows, further = [], folder.experiment.also_train_on
    for name, about in folder.record.audit["sets"].items():
        uses = {
            PRETRAIN: ["Pre-training", "before the main training"],
            MONITOR: ["Monitoring", "predicted during training"],
            **{other: ["Training only", "added to the training images of every fold"] for other in further},
        }.get(name, ["External evaluation", "scored by every model"])
        title = f"the set {name}" if name in further or name == TEST else set_name(name)
        gone = about["left_out"]
        reasons = [f"{reason}: {count:,}" for reason, count in gone.items()]
        flows.append(
            SetFlow(
                [capitalised(title.removeprefix("the ")), counted(about["images"] + sum(gone.values()), "image")],
                [f"Left out: {counted(sum(gone.values()), 'image')}", *reasons] if gone else [],
                _included(about, name != MONITOR),
                _split(folder, comparison) if name == MAIN else [uses],
            )
        )
    return flows


def _included(about: dict[str, Any], has_labels: bool) -> Box:
    box, patients = [f"Included: {counted(about['images'], 'image')}"], patient_count(about)
    if patients:
        box.append(f"{patients:,} patients or lesions")
    elif not about["has_patients"] or about.get("images_without_patient"):
        box.append("patients not all known" if about.get("patients") else "patients not known")
    if patients != about["groups"]:
        box.append(counted(about["groups"], "group"))
    if has_labels:
        many = len(about["counts"]) > MOST_CLASSES
        box.append(f"{len(about['counts'])} classes" if many else f"by class, {class_counts(about)}")
    return box


def _split(folder: FinishedRun, comparison: Comparison) -> list[Box]:
    """Counted in the saved predictions of one arm, since all arms share their folds."""
    record, arm = folder.record, comparison.ranking()[0]
    main, classes = record.audit["sets"][MAIN], record.question.classes
    unit = "patients or lesions" if patient_count(main) == main["groups"] else "groups"

    def box(title: str, counts: list[tuple[int, int, int]]) -> Box:
        images, groups, positives = (
            f"{min(each):,}" + f" to {max(each):,}" * (max(each) > min(each)) for each in zip(*counts, strict=True)
        )
        return [title, f"{images} images" + f", {positives} positive" * bool(classes.positive), f"{groups} {unit}"]

    def scored(name: str) -> list[tuple[int, int, int]]:
        cells = (cell for row in comparison.scores[name][arm].cells for cell in row)
        return [(len(x.labels), len(set(x.groups)), int(classes.is_positive[x.labels].sum())) for x in cells]

    def saved(file: str) -> list[tuple[int, int, int]]:
        table = folder.table(file)
        table = table[(table[list(arm._fields)] == pd.Series(arm._asdict())).all(axis=1)]
        cells = (rows for _, rows in table.groupby(["seed", "fold"]))
        return [(len(x), x.group.nunique(), int(x.label.isin(classes.positive).sum())) for x in cells]

    folds = len(record.facts["folds"])
    each = f", in each of {folds} folds" * (folds > 1)
    if inner := record.facts.get("inner_folds"):
        boxes = [[*box(f"Training{each}", saved(TRAINING_TABLE)), f"validated in {inner} inner folds"]]
    else:
        boxes = [box(f"Training{each}", saved(TRAINING_TABLE)), box(f"Validation{each}", saved(VALIDATION_TABLE))]
    boxes.append(box(f"Held out{each}", scored(HELD_OUT)))
    if record.facts["test_images"]:
        boxes.append(box("Test set, outside all folds", scored(TEST)))
    if copies := record.facts.get("untrained_copies"):
        boxes.append(["Not trained on", f"{counted(copies, 'altered duplicate')} of images that were held out"])
    return boxes


def flow_diagram(folder: FinishedRun, comparison: Comparison) -> JournalFigure:
    flows = set_flows(folder, comparison)
    is_synthetic = folder.record.is_synthetic
    top = 1 + 2 * LINE * is_synthetic
    height = top + sum(map(_row_height, flows)) + GAP * (len(flows) - 1) + 1

    def draw(figure: Figure) -> None:
        figure.set_layout_engine(None)
        axes, y = figure.add_axes((0, 0, 1, 1), xlim=(-1, TWO_COLUMNS - 1), ylim=(height, 0)), top
        axes.set_axis_off()
        if is_synthetic:
            axes.text(0, 1, "Synthetic data", va="top")
        for flow in flows:
            _draw_row(axes, flow, y)
            y += _row_height(flow) + GAP

    caption = (
        "The flow of images and patients. A group is a patient or lesion, joined with any that share a photograph with "
        "it; where the patients are not known, it is an image with its duplicates. No group was split between "
        "training and evaluation. A range is over the folds and seeds."
    )
    return JournalFigure("flow", caption, TWO_COLUMNS, height, draw)


def _texts(box: Box) -> tuple[str, str]:
    room, lines = WIDTH - 2 * PADDING, (line.replace(": ", ":\N{NO-BREAK SPACE}") for line in box[1:])
    return wrapped(box[0], room / 1.13, 4), "\n".join(wrapped(line, room) for line in lines)  # bold is wider


def _height(box: Box) -> float:
    return LINE * lines_in(*_texts(box)) + 2 * PADDING


def _row_height(flow: SetFlow) -> float:
    first = _height(flow.found) + (GAP + _height(flow.left_out) if flow.left_out else 0)
    return max(first, _height(flow.included), sum(_height(box) + PADDING for box in flow.uses) - PADDING)


def _draw_box(axes: Axes, box: Box, column: int, y: float, shade: str = "white") -> None:
    x, (heading, body) = column * (WIDTH + GAP), _texts(box)
    axes.add_patch(Rectangle((x, y), WIDTH, _height(box), facecolor=shade, edgecolor="black", linewidth=0.6))
    axes.text(x + PADDING, y + PADDING, heading, va="top", weight="bold")
    axes.text(x + PADDING, y + PADDING + LINE * lines_in(heading), body, va="top")


def _arrow(axes: Axes, *points: tuple[float, float]) -> None:
    """It ends rightwards or downwards."""
    (x, y), is_down = points[-1], points[-1][0] == points[-2][0]
    axes.plot(*zip(*points, strict=True), color="black", linewidth=0.6)
    axes.plot(x - 0.7 * (not is_down), y - 0.7 * is_down, "v" if is_down else ">", color="black", markersize=3)


def _draw_row(axes: Axes, flow: SetFlow, y: float) -> None:
    level = PADDING + LINE
    _draw_box(axes, flow.found, 0, y)
    if flow.left_out:
        below = y + _height(flow.found)
        _arrow(axes, (WIDTH / 2, below), (WIDTH / 2, below + GAP))
        _draw_box(axes, flow.left_out, 0, below + GAP, "#eeeeee")
    _arrow(axes, (WIDTH, y + level), (WIDTH + GAP, y + level))
    _draw_box(axes, flow.included, 1, y)
    start, fork, top = (2 * WIDTH + GAP, y + level), 2 * WIDTH + 1.4 * GAP, y
    for box in flow.uses:
        _arrow(axes, start, (fork, start[1]), (fork, top + level), (2 * (WIDTH + GAP), top + level))
        _draw_box(axes, box, 2, top)
        top += _height(box) + PADDING

"""Warnings, which could overturn a report's answer, and notes, which only qualify it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import Arm, Comparison
from dr_lab.audit.augmented import describe_augmented
from dr_lab.base.console import counted
from dr_lab.config.experiment import HELD_OUT, MAIN
from dr_lab.data.splits import describe_untrained_duplicates
from dr_lab.reporting.audit_text import CUES, NO_IMAGES, overlap_sentences, shortcut_auc
from dr_lab.reporting.display_names import (
    arm_name,
    first_of,
    listed,
    metric_name,
    number,
    set_name,
    span,
    strategy_name,
)
from dr_lab.run_folder.records import RunRecord
from dr_lab.strategies.catalogue import by_reason

STRONG_SHORTCUT_AUC = 0.8
FEW_CASES = 30  # under which a 95% interval of a sensitivity near 0.8 is wider than ±0.14
FEWEST_LOST = 5
ASK_FOR_CONFIDENCE = " To reach it with a margin, set evaluation.decision.confidence to 0.95."


def warnings_of(record: RunRecord, comparison: Comparison, cells: pd.DataFrame) -> list[str]:
    found = [
        *_incomplete(record),
        *at_chance(comparison),
        *missed_targets(comparison),
        *_lost_classes(comparison),
        *_unmet_conditions(cells),
        *_shortcuts(record, comparison),
        *few_cases(comparison, record.audit["sets"][MAIN]["has_patients"]),
        *unknown_patients(record),
        describe_augmented(record.audit.get("augmented", {})),
    ]
    if count := record.facts.get("untrained_copies"):
        found.append(describe_untrained_duplicates(count))
    for variant, sets in {"": record.audit["sets"], **record.audit.get("other_variants", {})}.items():
        found += [f"{text} (Variant {variant}.)" if variant else text for text in overlap_sentences(sets)]
    return list(filter(None, found))


def _incomplete(record: RunRecord) -> Iterator[str]:
    if record.missing:
        yield (
            f"The run is incomplete. An arm is left out until all of its cells are done, and it lacks "
            f"{counted(len(record.missing), 'cell')}: {'; '.join(first_of(record.missing, 10))}."
        )


def at_chance(comparison: Comparison) -> Iterator[str]:
    if all(comparison.rows_of(comparison.summary, arm).low["auc"] <= 0.5 for arm in comparison.ranking()):
        yield (
            f"No model is shown to do better than chance: every interval of the "
            f"{metric_name('auc', comparison.metrics)} reaches 0.5. "
            "A comparison means little until the models learn something."
        )


def missed_targets(comparison: Comparison, arm: Arm | None = None) -> Iterator[str]:
    arm = arm or comparison.chosen()
    for rate in ("sensitivity", "specificity"):
        target = getattr(aim := comparison.question.evaluation.decision, rate)
        for name in comparison.whole_sets if target else ():
            rows = comparison.rows_of(comparison.summary, arm, name)
            if rate in rows.index and round((row := rows.loc[rate]).value, 3) < target:
                yield (
                    f"The target {rate} of {target:g} was missed on {set_name(name)}, where "
                    f"{arm_name(arm, comparison)} reaches {number(row.value)} ({span(row.low, row.high)}). "
                    + ("The shortfall could be chance." if row.high >= target else "The shortfall is beyond chance.")
                    + (ASK_FOR_CONFIDENCE if name == HELD_OUT and rate == "sensitivity" and not aim.confidence else "")
                )


def _lost_classes(comparison: Comparison) -> Iterator[str]:
    arm = comparison.chosen()
    confusions = comparison.scores[HELD_OUT][arm].confusions
    before, after, totals = confusions["argmax"].diagonal(), confusions["tuned"].diagonal(), confusions["tuned"].sum(1)
    for index in np.flatnonzero((after < before / 2) & (before - after >= FEWEST_LOST)):
        yield (
            f"Tuning costs class {comparison.question.classes.names[index]} most of its sensitivity: "
            f"{arm_name(arm, comparison)} finds {before[index]:.0f} of its {totals[index]:.0f} images untuned, and "
            f"{after[index]:.0f} tuned. If that class matters in itself, aim at a metric that counts every class, such "
            "as balanced_accuracy."
        )


def _unmet_conditions(cells: pd.DataFrame) -> Iterator[str]:
    if unmet := int((~cells.met_conditions).sum()):
        yield f"In {counted(unmet, 'cell')} no epoch met the conditions in training.keep_if, so the best one was kept."


def _shortcuts(record: RunRecord, comparison: Comparison) -> Iterator[str]:
    # Preprocessing hides the size, but not the camera or site that the size stands for.
    remaining = [row for row in record.audit["shortcuts"] if row["when"] == "after" or row["cue"] == "size"]
    auc = shortcut_auc(record.audit)
    if strong := [row for row in remaining if (row.get(auc) or 0) >= STRONG_SHORTCUT_AUC]:
        worst = max(strong, key=lambda row: row[auc])
        yield (
            f"There is a strong shortcut: the {CUES[worst['cue']]} alone predicts the label "
            f"({metric_name(auc, comparison.metrics)} {worst[auc]:.2f}). The models may be recognising the camera or "
            "the site instead of the disease, so check them on images from another source."
        )


def few_cases(comparison: Comparison, has_patients: bool) -> Iterator[str]:
    metrics, metric = comparison.metrics, comparison.question.metric
    folds = next(iter(comparison.scores[HELD_OUT].values())).cells[0]
    labels, groups = np.hstack([(fold.labels, fold.groups) for fold in folds])
    unit = "patient" if has_patients else "distinct image"
    consequence = "The scores are then imprecise, and only a large difference can be seen."
    if metrics.classes.positive and (count := len(set(groups[metrics.classes.is_positive[labels]]))) < FEW_CASES:
        yield f"There are few positives: only {counted(count, f'positive {unit}')} could be scored. {consequence}"
    elif metric == "balanced_accuracy" or metrics.is_macro(metric):
        counts = {name: len(set(groups[labels == label])) for label, name in enumerate(metrics.classes.names)}
        if rare := [f"class {name} has only {counted(n, unit)}" for name, n in counts.items() if n < FEW_CASES]:
            yield (
                f"Every class counts equally in {metric_name(metric, metrics)}, but among the held-out images "
                f"{listed(rare)}. {consequence}"
            )


def unknown_patients(record: RunRecord) -> Iterator[str]:
    data = record.audit["sets"][MAIN]
    if not data["has_patients"]:
        yield (
            "The patients are not known. If a patient has several images, the scores are too optimistic and the "
            "intervals too narrow. If you have patient ids, name their column in data.group."
        )
    elif unknown := data.get("images_without_patient"):
        yield (
            f"The patient is not known for {counted(unknown, 'image')}. "
            "If some of them are of one patient, the scores are too optimistic."
        )


def notes_of(record: RunRecord, cells: pd.DataFrame) -> Iterator[str]:
    precisions = cells.hardware.astype(str).str.extract(r"(\w+) precision", expand=False)
    if (precisions.groupby([cells.variant, cells.backbone], observed=True).nunique() > 1).any():
        yield (
            "Cells of one backbone ran at different precisions, which adds noise to their differences. "
            "The file cells.csv shows which, and training.precision sets one precision for all."
        )
    if not record.audit.get("has_images", True):
        yield NO_IMAGES
    if mixed := [f"{name} ({numbers})" for name, numbers in record.packages.items() if ", " in numbers]:
        yield (
            f"Cells were trained with different versions of {listed(mixed)}, which may add noise to their differences. "
            "To train all with one, run the experiment in a new output folder."
        )
    for names, reason in by_reason(record.skipped):
        yield f"The comparison skips {listed(list(map(strategy_name, names)), len(names))}, because {reason}."

"""Builds report.html, with its tables and figures as files of their own. It holds no image or id."""

import re
from typing import Any

import pandas as pd

from dr_lab.analysis.comparison import Comparison, Learner
from dr_lab.analysis.views import DECISIONS
from dr_lab.audit.augmented import describe_augmented
from dr_lab.base.console import counted
from dr_lab.config.experiment import BASELINE, MAIN
from dr_lab.data.splits import describe_untrained_copies
from dr_lab.reporting import figures
from dr_lab.reporting.answer import answer
from dr_lab.reporting.findings import audit_sentences, overlap_sentences, shortcut_sheet
from dr_lab.reporting.html import render
from dr_lab.reporting.methods import methods
from dr_lab.reporting.sheets import Sheet
from dr_lab.reporting.tables import Tables
from dr_lab.reporting.words import first_of, listed, positive_set
from dr_lab.run_folder.finished import REPORT_PARTS, FinishedRun


def write_report(folder: FinishedRun, comparison: Comparison) -> tuple[Sheet, list[str]]:
    """Gives the ranked table, and the sentences that go with it."""
    record, experiment, tables = folder.record, folder.experiment, Tables(folder, comparison)
    by_backbone: dict[str, list[Learner]] = {}
    for learner in tables.learners:
        by_backbone.setdefault(learner.backbone, []).append(learner)
    scores = next(iter(tables.held_out.values()))
    about = positive_set(scores)

    sheets: dict[str, Any] = {decision: tables.ranking(decision) for decision in DECISIONS}
    sheets |= {f"classes_{d}": [tables.per_class(rate, d) for rate in ("sensitivity", "ppv")] for d in DECISIONS}
    sheets |= {"more": tables.more_metrics(), "calibration": tables.calibration(), "effort": tables.effort()}
    sheets |= {"sets": tables.other_sets(), "backbones": tables.backbones(), "variants": tables.variants()}
    sheets["shortcuts"] = shortcut_sheet(record.audit)
    pictures = _figures(folder, comparison, by_backbone, about)
    _save_parts(folder, [s for own in sheets.values() for s in (own if isinstance(own, list) else [own])], pictures)

    cells, sentences = folder.table("cells.csv"), answer(comparison)
    notices = _notices(folder, cells)
    page = render(
        "report.html",
        title=f"dr-lab: {experiment.name}",
        synthetic=bool(experiment.data.synthetic),
        about=f"{record.audit['sets'][MAIN]['images']:,} images; "
        f"{record.facts['split']}; {', '.join(by_backbone)}. {about}.",
        notices=notices,
        answer=sentences,
        sheets=sheets,
        figures=pictures,
        classes=record.question.classes.names,
        has_positive=bool(record.question.classes.positive),
        confusions={
            f"{backbone}, {decision}": {x.strategy: tables.held_out[x].confusions[decision].tolist() for x in learners}
            for backbone, learners in by_backbone.items()
            for decision in DECISIONS[::-1]
        },
        hardware="; ".join(cells.hardware.unique()),
        audit=audit_sentences(record.audit),
        methods=methods(folder, comparison),
        fingerprint=record.data_fingerprint,
    )
    folder.inventory.write_text("report.html", page)
    return sheets["tuned"], [*sentences, *notices]


def _figures(
    folder: FinishedRun, comparison: Comparison, by_backbone: dict[str, list[Learner]], about: str
) -> dict[str, dict[str, str]]:
    history, data = folder.table("history.csv"), ", synthetic data" if folder.experiment.data.synthetic else ""
    pictures: dict[str, dict[str, str]] = {"forest": {}, "curves": {}, "learning": {}}
    for backbone, learners in by_backbone.items():
        title = f"{backbone}{data}. {about}"
        if len(learners) > 1 and any(learner.strategy == BASELINE for learner in learners):
            pictures["forest"][backbone] = figures.forest(comparison, backbone, title)
        pictures["curves"][backbone] = figures.curves(comparison, learners, title)
        own = history[(history.variant == learners[0].variant) & (history.backbone == backbone)]
        if len(own):
            pictures["learning"][backbone] = figures.learning(own, learners, title)
    return pictures


def _save_parts(folder: FinishedRun, sheets: list[Sheet], pictures: dict[str, dict[str, str]]) -> None:
    parts = {f"tables/{sheet.name}.md": sheet.markdown() for sheet in sheets}
    parts |= {f"tables/{sheet.name}.tex": sheet.latex() for sheet in sheets}
    for kind, own in pictures.items():
        parts |= {f"figures/{kind}_{re.sub(r'[^A-Za-z0-9_.-]', '_', name)}.svg": svg for name, svg in own.items()}
    # Or a removed set's or backbone's old part would pass for a new one.
    folder.inventory.remove(name for name in folder.result_files if name.startswith(REPORT_PARTS) and name not in parts)
    for name, text in parts.items():
        folder.inventory.write_text(name, text)


def _notices(folder: FinishedRun, cells: pd.DataFrame) -> list[str]:
    record, data = folder.record, folder.record.audit["sets"][MAIN]
    notices = list(filter(None, [describe_augmented(record.audit.get("augmented", {}))]))
    if count := record.facts.get("untrained_copies"):
        notices.append(describe_untrained_copies(count))
    if record.missing:
        shown = "; ".join(first_of(record.missing, 10))
        notices.append(
            f"Incomplete: {counted(len(record.missing), 'cell')} missing, whose strategies are left out: {shown}."
        )
    precisions = cells.hardware.astype(str).str.extract(r"(\w+) precision", expand=False)
    if (precisions.groupby([cells.variant, cells.backbone], observed=True).nunique() > 1).any():
        notices.append(
            "Cells of one backbone ran at different precisions, which adds noise to their differences. "
            "cells.csv shows which; training.precision sets one for all."
        )
    if mixed := [f"{name} ({numbers})" for name, numbers in record.packages.items() if ", " in numbers]:
        notices.append(
            f"Cells were trained with different versions of {listed(mixed)}, which may add noise to their differences. "
            "To train all with one, run the experiment in a new output folder."
        )
    if unmet := int((~cells.met_conditions).sum()):
        notices.append(f"In {counted(unmet, 'cell')} no epoch met training.keep_if; the best was kept all the same.")
    if data["has_patients"] and (unknown := data.get("images_without_patient")):
        notices.append(
            f"The patient is not known for {counted(unknown, 'image')}. If some are of one patient, scores flatter."
        )
    if not data["has_patients"]:
        notices.append(
            "Patient ids are not known. If a patient has several images, scores flatter and intervals are too narrow."
        )
    for variant, sets in {"": record.audit["sets"], **record.audit.get("other_variants", {})}.items():
        notices += [f"{variant}, {text}" if variant else text for text in overlap_sentences(sets)]
    if record.skipped:
        notices.append(
            "Skipped: " + "; ".join(f"{name}, since {reason}" for name, reason in record.skipped.items()) + "."
        )
    return notices

"""Builds report.html, with its tables and figures as separate files. It holds no image or id."""

import re
from typing import Any

from dr_lab.analysis.comparison import Arm, Comparison
from dr_lab.analysis.predictions import DECISIONS
from dr_lab.config.experiment import BASELINE, MAIN
from dr_lab.reporting import figures
from dr_lab.reporting.answer import definitions, details, recommendation
from dr_lab.reporting.audit_text import audit_sentences, shortcut_table
from dr_lab.reporting.caveats import notes_of, warnings_of
from dr_lab.reporting.comparison_tables import ComparisonTables
from dr_lab.reporting.display_names import DECISION_NAMES, backbone_name, listed, positive_classes, strategy_name
from dr_lab.reporting.html import render
from dr_lab.reporting.methods import methods
from dr_lab.reporting.report_table import ReportTable
from dr_lab.run_folder.finished import REPORT_FOLDERS, FinishedRun


def write_report(folder: FinishedRun, comparison: Comparison) -> tuple[ReportTable, list[str]]:
    """Gives the ranked table, and the paragraphs that go with it."""
    record, experiment, builder = folder.record, folder.experiment, ComparisonTables(folder, comparison)
    by_backbone: dict[str, list[Arm]] = {}
    for arm in builder.arms:
        by_backbone.setdefault(arm.backbone, []).append(arm)
    scores = next(iter(builder.held_out.values()))
    about = positive_classes(scores)

    tables: dict[str, Any] = {decision: builder.ranking(decision) for decision in DECISIONS}
    tables |= {f"classes_{d}": [builder.per_class(rate, d) for rate in ("sensitivity", "ppv")] for d in DECISIONS}
    tables |= {"more": builder.more_metrics(), "calibration": builder.calibration(), "effort": builder.effort()}
    tables |= {"sets": builder.other_sets(), "backbones": builder.backbones(), "variants": builder.variants()}
    tables["shortcuts"] = shortcut_table(record.audit)
    pictures = _figures(folder, comparison, by_backbone, about)
    _save_files(folder, [s for each in tables.values() for s in (each if isinstance(each, list) else [each])], pictures)

    cells = folder.table("cells.csv")
    text = {
        "recommendation": recommendation(comparison),
        "warnings": warnings_of(record, comparison, cells),
        "details": [*details(comparison), *notes_of(record, cells)],
        "definitions": definitions(comparison),
    }
    page = render(
        "report.html",
        title=f"dr-lab: {experiment.name}",
        synthetic=bool(experiment.data.synthetic),
        about=f"This comparison uses {record.audit['sets'][MAIN]['images']:,} images, {record.facts['split']} and "
        f"{listed(list(map(backbone_name, by_backbone)))}. {about}.",
        **text,
        tables=tables,
        figures=pictures,
        backbone_name=backbone_name,
        classes=record.question.classes.names,
        has_positive=bool(record.question.classes.positive),
        confusions={
            f"{backbone_name(backbone)}, {DECISION_NAMES[decision]}": [
                (strategy_name(arm.strategy), builder.held_out[arm].confusions[decision].tolist()) for arm in arms
            ]
            for backbone, arms in by_backbone.items()
            for decision in DECISIONS[::-1]
        },
        hardware="; ".join(cells.hardware.unique()),
        audit=audit_sentences(record.audit),
        methods=methods(folder, comparison),
        fingerprint=record.data_fingerprint,
    )
    folder.inventory.write_text("report.html", page)
    warnings = [f"Warning: {warning}" for warning in text["warnings"]]
    return tables["tuned"], [
        " ".join(text["recommendation"]),
        *warnings,
        *text["details"],
        " ".join(text["definitions"]),
    ]


def _figures(
    folder: FinishedRun, comparison: Comparison, by_backbone: dict[str, list[Arm]], about: str
) -> dict[str, dict[str, str]]:
    history, data = folder.table("history.csv"), ", synthetic data" if folder.experiment.data.synthetic else ""
    pictures: dict[str, dict[str, str]] = {"forest": {}, "curves": {}, "learning": {}}
    for backbone, arms in by_backbone.items():
        title = f"{backbone_name(backbone)}{data}. {about}"
        if len(arms) > 1 and any(arm.strategy == BASELINE for arm in arms):
            pictures["forest"][backbone] = figures.forest(comparison, backbone, title)
        pictures["curves"][backbone] = figures.curves(comparison, arms, title)
        each = history[(history.variant == arms[0].variant) & (history.backbone == backbone)]
        if each.epoch.max() > 1:  # a head that is solved exactly has no learning curve
            pictures["learning"][backbone] = figures.learning(each, arms, comparison.metrics, title)
    return pictures


def _save_files(folder: FinishedRun, tables: list[ReportTable], pictures: dict[str, dict[str, str]]) -> None:
    files = {f"tables/{table.name}.md": table.markdown() for table in tables}
    files |= {f"tables/{table.name}.tex": table.latex() for table in tables}
    for kind, each in pictures.items():
        files |= {f"figures/{kind}_{re.sub(r'[^A-Za-z0-9_.-]', '_', name)}.svg": svg for name, svg in each.items()}
    # Or a removed set's or backbone's old file would pass for a new one.
    folder.inventory.remove(
        name for name in folder.result_files if name.startswith(REPORT_FOLDERS) and name not in files
    )
    for name, text in files.items():
        folder.inventory.write_text(name, text)

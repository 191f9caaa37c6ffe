"""The report of a run, which also tells of its training, its audit and its methods."""

from dr_lab.analysis.comparison import Comparison
from dr_lab.config.experiment import MAIN
from dr_lab.reporting import figures
from dr_lab.reporting.answer import definitions, details, recommendation
from dr_lab.reporting.audit_text import audit_sentences, shortcut_table
from dr_lab.reporting.caveats import notes_of, warnings_of
from dr_lab.reporting.display_names import backbone_name, listed
from dr_lab.reporting.methods import method_sections, paragraph_of
from dr_lab.reporting.page import Page
from dr_lab.reporting.paper.checklist import study_of
from dr_lab.reporting.paper.flow import flow_diagram
from dr_lab.reporting.run_sections import run_sections
from dr_lab.run_folder.finished import FinishedRun


def write_report(folder: FinishedRun, comparison: Comparison) -> dict:
    """Gives what the terminal shows."""
    record, cells, history = folder.record, folder.table("cells.csv"), folder.table("history.csv")
    page = Page(comparison, folder.record.is_synthetic)
    page.tables |= {"effort": page.builder.effort(folder), "shortcuts": shortcut_table(record.audit)}
    page.sections += run_sections(folder, comparison)
    page.figures["learning"] = {}
    for backbone, arms in page.by_backbone.items():
        each = history[(history.variant == arms[0].variant) & (history.backbone == backbone)]
        if each.epoch.max() > 1:  # a head that is solved exactly has no learning curve
            page.figures["learning"][backbone] = figures.learning(each, arms, comparison, page.figure_title(backbone))
    methods = method_sections(folder, comparison)
    study = study_of(comparison, record.audit["sets"][MAIN]["has_patients"], folder.experiment)
    page.add_paper(methods, study, flow_diagram(folder, comparison))
    text = {
        "recommendation": recommendation(comparison),
        "warnings": warnings_of(record, comparison, cells),
        "details": [*details(comparison), *notes_of(record, cells)],
        "definitions": definitions(comparison),
    }
    return page.write(
        folder,
        "report.html",
        text,
        title=f"dr-lab: {folder.experiment.name}",
        about=f"This comparison uses {record.audit['sets'][MAIN]['images']:,} images, {record.facts['split']} and "
        f"{listed(list(map(backbone_name, page.by_backbone)))}. {page.positive_classes}.",
        hardware="; ".join(cells.hardware.unique()),
        audit=audit_sentences(record.audit),
        methods=paragraph_of(methods),
        fingerprint=record.data_fingerprint,
    )

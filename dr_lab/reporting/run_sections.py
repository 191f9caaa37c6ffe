"""The sections that only some runs have."""

from dr_lab.analysis.comparison import Comparison
from dr_lab.analysis.subgroups import subgroup_scores
from dr_lab.reporting.comparison_tables import ComparisonTables
from dr_lab.reporting.report_table import ReportSection
from dr_lab.reporting.subgroups import cohort_tables, subgroup_section
from dr_lab.run_folder.finished import FinishedRun


def run_sections(folder: FinishedRun, comparison: Comparison) -> list[ReportSection]:
    """It also writes the subgroups' scores, which only the report works out."""
    sections, arm = [], comparison.chosen()
    if comparison.question.subgroups:
        scores = subgroup_scores(comparison, arm)
        folder.write_table("subgroups.csv", scores.assign(**arm._asdict())[[*arm._fields, *scores]])
        sections.append(subgroup_section(comparison, arm, scores, cohort_tables(folder.record.audit)))
    if table := ComparisonTables(comparison, folder.record.is_synthetic).rare_classes():
        sections.append(ReportSection("Rare classes", [], [table]))
    return sections

"""The sections that only some runs have."""

from dr_lab.analysis.comparison import Comparison
from dr_lab.reporting.report_table import ReportSection
from dr_lab.run_folder.finished import FinishedRun


def run_sections(folder: FinishedRun, comparison: Comparison) -> list[ReportSection]:
    return []

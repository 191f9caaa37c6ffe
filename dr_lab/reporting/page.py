"""Builds report.html, with its tables and figures as separate files. It holds no image or id."""

import re
from typing import Any

import numpy as np

from dr_lab.analysis.comparison import Arm, Comparison
from dr_lab.analysis.predictions import DECISIONS
from dr_lab.reporting import figures
from dr_lab.reporting.comparison_tables import ADJUSTED_P, ComparisonTables
from dr_lab.reporting.display_names import DECISION_NAMES, backbone_name, baseline_name, entry_name, positive_classes
from dr_lab.reporting.html import render
from dr_lab.reporting.report_table import ReportSection
from dr_lab.run_folder.finished import REPORT_FOLDERS, FinishedRun


class Page:
    """It starts with the tables and figures that every comparison has, and its maker may add more."""

    def __init__(self, comparison: Comparison, is_synthetic: bool = False) -> None:
        self.question, self.builder = comparison.question, ComparisonTables(comparison, is_synthetic)
        builder = self.builder
        self.by_backbone: dict[str, list[Arm]] = {}
        for arm in builder.arms:
            self.by_backbone.setdefault(arm.backbone, []).append(arm)
        self.positive_classes = positive_classes(next(iter(builder.held_out.values())))

        tables: dict[str, Any] = {decision: builder.ranking(decision) for decision in DECISIONS}
        tables |= {f"classes_{d}": [builder.per_class(rate, d) for rate in ("sensitivity", "ppv")] for d in DECISIONS}
        tables |= {"more": builder.more_metrics(), "calibration": builder.calibration(), "sets": builder.other_sets()}
        self.tables: dict[str, Any] = tables | {"backbones": builder.backbones(), "variants": builder.variants()}
        self.sections: list[ReportSection] = []
        self.figures: dict[str, dict[str, str]] = {"forest": {}, "curves": {}}
        for backbone, arms in self.by_backbone.items():
            if len(arms) > 1 and any(arm.strategy == self.question.baseline for arm in arms):
                self.figures["forest"][backbone] = figures.forest(comparison, backbone, self.figure_title(backbone))
            self.figures["curves"][backbone] = figures.curves(comparison, arms, self.figure_title(backbone))

    def figure_title(self, backbone: str) -> str:
        about = backbone_name(backbone) + ", synthetic data" * self.builder.is_synthetic
        return f"{about}. {self.positive_classes}".removeprefix(". ")

    def write(self, folder: FinishedRun, template: str, text: dict[str, list[str]], **values: object) -> dict:
        """Gives what the terminal shows. `text` has the recommendation, warnings, details and definitions."""
        self._save_files(folder)
        page = render(
            template,
            synthetic=self.builder.is_synthetic,
            tables=self.tables,
            figures=self.figures,
            sections=self.sections,
            baseline=baseline_name(self.question),
            classes=self.question.classes.names,
            has_positive=bool(self.question.classes.positive),
            confusions=self._confusions(),
            **text,
            **values,
        )
        folder.inventory.write_text("report.html", page)
        table, warnings = self.tables["tuned"], [f"Warning: {warning}" for warning in text["warnings"]]
        lines = table.header, *([cell.text for cell in row] for row in table.rows)
        header, *rows = (
            [x for x, name in zip(line, table.header, strict=True) if name != ADJUSTED_P] for line in lines
        )
        sentences = [" ".join(text["recommendation"]), *warnings, *text["details"], " ".join(text["definitions"])]
        return {"title": table.caption, "header": header, "rows": rows, "sentences": sentences}

    def _confusions(self) -> dict[str, list[tuple[str, list]]]:
        return {
            f"{backbone_name(backbone)}, {DECISION_NAMES[decision]}".removeprefix(", "): [
                (entry_name(arm.strategy, self.question), counts.tolist())
                for arm in arms
                if not np.isnan(counts := self.builder.held_out[arm].confusions[decision]).any()
            ]
            for backbone, arms in self.by_backbone.items()
            for decision in DECISIONS[::-1]
        }

    def _save_files(self, folder: FinishedRun) -> None:
        tables = [table for each in self.tables.values() for table in (each if isinstance(each, list) else [each])]
        tables += [table for section in self.sections for table in section.tables]
        files = {f"tables/{table.name}.md": table.markdown() for table in tables}
        files |= {f"tables/{table.name}.tex": table.latex() for table in tables}
        for kind, each in self.figures.items():
            for name, svg in each.items():
                files[f"figures/{kind}{'_' * bool(name)}{re.sub(r'[^A-Za-z0-9_.-]', '_', name)}.svg"] = svg
        # Or a removed set's or backbone's old file would pass for a new one.
        folder.inventory.remove(
            name for name in folder.result_files if name.startswith(REPORT_FOLDERS) and name not in files
        )
        for name, text in files.items():
            folder.inventory.write_text(name, text)

"""Builds report.html, with its tables, figures and paper as separate files. It holds no image or id."""

import re
from typing import Any

import numpy as np

from dr_lab.analysis.comparison import Arm, Comparison
from dr_lab.analysis.predictions import DECISIONS
from dr_lab.config.experiment import HELD_OUT
from dr_lab.reporting import figures
from dr_lab.reporting.comparison_tables import ADJUSTED_P, ComparisonTables
from dr_lab.reporting.display_names import (
    DECISION_NAMES,
    backbone_name,
    baseline_name,
    capitalised,
    entry_name,
    positive_classes,
    set_name,
)
from dr_lab.reporting.html import render
from dr_lab.reporting.paper.checklist import Study
from dr_lab.reporting.paper.documents import paper_files
from dr_lab.reporting.paper.journal import JournalFigure
from dr_lab.reporting.paper.markup import file_stems
from dr_lab.reporting.paper.result_figures import result_figures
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
        self.set_curves = self._set_curves(comparison)
        self.paper: dict[str, bytes] = {}

    def _set_curves(self, comparison: Comparison) -> dict[str, str]:
        """By set, for the recommended backbone alone: drawing is most of a report's time."""
        backbone, drawn = (comparison.recommended() or self.builder.arms[0]).backbone, {}
        for name in comparison.whole_sets:
            if name != HELD_OUT and (arms := [x for x in self.by_backbone[backbone] if x in comparison.scores[name]]):
                title = f"{capitalised(set_name(name))}\n{self.figure_title(backbone, name)}"
                drawn[name] = figures.curves(comparison, arms, title, name)
        return drawn

    def add_paper(self, methods: dict[str, list[str]], study: Study, *first_figures: JournalFigure) -> None:
        """After the sections, whose tables the paper includes."""
        tables = [self.tables["tuned"], self.tables["calibration"], *self.tables["sets"]]
        tables += [table for section in self.sections for table in section.tables]
        drawn = [*first_figures, *result_figures(self.builder.comparison, self.builder.is_synthetic)]
        self.paper = paper_files(methods, study, drawn, [table.name for table in tables], self.builder.is_synthetic)

    def figure_title(self, backbone: str, on: str = HELD_OUT) -> str:
        about = backbone_name(backbone) + ", synthetic data" * self.builder.is_synthetic
        scores = next(iter(self.builder.comparison.scores[on].values()))
        return f"{about}. {positive_classes(scores)}".removeprefix(". ")

    def write(self, folder: FinishedRun, template: str, text: dict[str, list[str]], **values: object) -> dict:
        """Gives what the terminal shows. `text` has the recommendation, warnings, details and definitions."""
        self._save_files(folder)
        page = render(
            template,
            synthetic=self.builder.is_synthetic,
            tables=self.tables,
            figures=self.figures,
            sections=self.sections,
            set_curves={set_name(name): svg for name, svg in self.set_curves.items()},
            baseline=baseline_name(self.question),
            classes=self.question.classes.names,
            has_paper=bool(self.paper),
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
        stems = file_stems(self.set_curves)
        files |= {f"figures/set_curves_{stems[name]}.svg": svg for name, svg in self.set_curves.items()}
        contents = {name: text.encode() for name, text in files.items()}
        contents |= {f"paper/{name}": content for name, content in self.paper.items()}
        # Or a removed set's or backbone's old file would pass for a new one.
        folder.inventory.remove(
            name for name in folder.result_files if name.startswith(REPORT_FOLDERS) and name not in contents
        )
        for name, content in contents.items():
            with folder.inventory.writing(name) as path:
                path.write_bytes(content)

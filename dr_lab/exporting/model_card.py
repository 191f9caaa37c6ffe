"""The model card: what an exported model is, how to use it, and how far it can be trusted."""

import jinja2
from markupsafe import Markup

from dr_lab.analysis.comparison import Arm, Comparison
from dr_lab.config.experiment import HELD_OUT
from dr_lab.data.recipes import recipe_of
from dr_lab.exporting.graph import input_names
from dr_lab.models.predictor import Predictor
from dr_lab.reporting import adaptation_report
from dr_lab.reporting.answer import recommendation
from dr_lab.reporting.caveats import warnings_of
from dr_lab.reporting.comparison_tables import ComparisonTables
from dr_lab.reporting.display_names import backbone_name, set_name, strategy_name
from dr_lab.reporting.methods import methods, tuning_aim
from dr_lab.reporting.report_table import ReportTable, TableEntry, markdown_text
from dr_lab.reporting.results import comparison_of
from dr_lab.run_folder.finished import FinishedRun
from dr_lab.run_folder.records import SavedModel


def model_card(folder: FinishedRun, models: list[SavedModel], predictor: Predictor, checked: str) -> str:
    comparison, arm = comparison_of(folder), models[0].arm
    adaptation = folder.record.adaptation
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("dr_lab.exporting", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else markdown_text(str(value)),
    )
    return templates.get_template("model_card.md.jinja").render(
        strategy=strategy_name(adaptation.strategy if adaptation else arm.strategy),
        adapted=bool(adaptation),
        backbone=backbone_name(arm.backbone),
        folds=len(models),
        first=models[0],
        classes=comparison.question.classes,
        synthetic=folder.record.is_synthetic,
        scores=[Markup(_scores(comparison, arm, name).markdown()) for name in _sets(comparison, arm)],
        others=len(comparison.ranking()) - 1,
        is_highest=arm == comparison.ranking()[0],
        inputs=[
            (Markup(name), size, ", ".join(step.replace("_", " ") for step, _ in recipe_of(preprocess).steps))
            for name, (preprocess, size) in zip(input_names(predictor), predictor.inputs, strict=True)
        ],
        has_support_vectors=any(head.kind == "kernel" for head in predictor.heads.values()),
        aim=tuning_aim(comparison.metrics, "the local images" if adaptation else "the validation images"),
        checked=checked,
        **_from_report(folder, comparison),
    )


def _from_report(folder: FinishedRun, comparison: Comparison) -> dict[str, object]:
    if (record := folder.record).adaptation:
        return {
            "recommendation": " ".join(adaptation_report.conclusion(comparison)),
            "warnings": adaptation_report.warnings_of(record, comparison),
            "methods": adaptation_report.methods(record, comparison),
        }
    return {
        "recommendation": " ".join(recommendation(comparison)),
        "warnings": warnings_of(record, comparison, folder.table("cells.csv")),
        "methods": methods(folder, comparison),
    }


def _sets(comparison: Comparison, arm: Arm) -> list[str]:
    return sorted((name for name in comparison.whole_sets if arm in comparison.scores[name]), key=HELD_OUT.__ne__)


def _scores(comparison: Comparison, arm: Arm, on: str) -> ReportTable:
    tables = ComparisonTables(comparison)
    rows = [
        [TableEntry(name), entry] for name, column in tables.scores(on, "tuned").items() if (entry := column(arm)).text
    ]
    return ReportTable("", f"Scores on {set_name(on)}. {tables.about(on)}", ["measure", "value (95% interval)"], rows)

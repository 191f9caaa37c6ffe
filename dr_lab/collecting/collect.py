"""Writes the finished cells into the run folder's tables and records."""

from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import TypeAdapter

from dr_lab.analysis.comparison import Question, TwoLabels
from dr_lab.audit.summary import audit, audit_lists, audit_of_sets
from dr_lab.base.checksums import Checksum
from dr_lab.base.versions import all_packages
from dr_lab.collecting.best_variant import best_variants, can_choose_variant
from dr_lab.collecting.blends import blends
from dr_lab.collecting.cell_results import CellResult, complete_results
from dr_lab.collecting.other_runs import members_from_other_runs
from dr_lab.collecting.prediction_tables import prediction_tables
from dr_lab.config.experiment import HELD_OUT, MAIN, PRETRAIN, TEST, TRAINING, VALIDATION
from dr_lab.config.sweep import BEST
from dr_lab.config.yaml_files import dump_experiment
from dr_lab.data.splits import INNER_FOLDS
from dr_lab.models.spec import weights_in
from dr_lab.planning.plan import Plan
from dr_lab.planning.variant import Variant
from dr_lab.run_folder.finished import SCORED_TABLE, TRAINED_FILES, TRAINING_TABLE, VALIDATION_TABLE, FinishedRun
from dr_lab.run_folder.records import FitSettings, RunRecord, SavedModel
from dr_lab.strategies import Ensemble
from dr_lab.strategies.catalogue import controls_among


def collect(plan: Plan) -> bool:
    """False if no arm is complete yet. The caller holds the lock on the results."""
    if not (results := complete_results(plan)):
        return False
    results += blends(plan, results)
    if can_choose_variant(plan):
        results += best_variants(results)
    tables, record, run = prediction_tables(results), _record(plan, results), FinishedRun(plan.folder.path)
    run.set_results_aside()
    run.write_table(TRAINED_FILES, _trained_files(plan, {*tables[TRAINING].image, *tables[VALIDATION].image}))
    for file, name in ((SCORED_TABLE, HELD_OUT), (VALIDATION_TABLE, VALIDATION), (TRAINING_TABLE, TRAINING)):
        run.write_table(file, tables.pop(name))
    run.write_table("cells.csv", pd.DataFrame(map(_cell_row, results)))
    epochs = [
        x.id.model_dump() | {"fit": fit.name} | row for x in results for fit in x.record.fits for row in fit.history
    ]
    run.write_table("history.csv", pd.DataFrame(epochs))
    for name, table in audit_lists(plan.first.dataset).items():
        run.write_table(f"audit/{name}", table)
    models = TypeAdapter(list[SavedModel]).dump_json([result.saved_model() for result in results])
    run.inventory.write_text("models.json", models.decode())
    run.inventory.write_text("config.yaml", dump_experiment(plan.resolved))
    run.inventory.write_text("run.json", record.model_dump_json(indent=1))
    return True


def _trained_files(plan: Plan, of_main: set[str]) -> pd.DataFrame:
    """So that `adapt` can refuse them."""
    rows = pd.concat([variant.dataset.rows[["set", "image", "key"]] for variant in plan.variants.values()])
    only_trained = rows.set.isin([PRETRAIN, *plan.experiment.also_train_on])
    return rows[only_trained | ((rows.set == MAIN) & rows.image.isin(of_main))].drop_duplicates()


def _cell_row(result: CellResult) -> dict[str, Any]:
    record = result.record
    return result.id.model_dump() | {
        "settings": record.settings,
        "copies": sum(fit.copies for fit in record.fits),
        "steps": sum(fit.steps for fit in record.fits),
        "kept_epoch": record.fits[0].kept_epoch if record.fits else 0,
        "met_conditions": all(fit.met_conditions for fit in record.fits),
        "seconds": round(record.seconds, 2),
        "runtime": record.runtime,
        "hardware": record.hardware,
        "penalty": record.fits[0].penalty if record.fits else None,
    }


def _fit_settings(results: list[CellResult]) -> list[FitSettings]:
    """Each distinct one, as the fits themselves recorded it."""
    found = (
        FitSettings(backbone=x.id.backbone, spec=x.variant.specs[x.id.backbone], schedule=fit.schedule)
        for x in results
        for fit in (x.record.pretraining, *x.record.fits)
        if fit and fit.schedule
    )
    return list({settings.model_dump_json(): settings for settings in found}.values())


def _fits_of_other_runs(plan: Plan) -> list[FitSettings]:
    members = dict.fromkeys(member for _, member in members_from_other_runs(plan))
    return [
        fit.model_copy(update={"backbone": f"{fit.backbone} of another run"})
        for member in members
        for fit in FinishedRun(Path(str(member.run))).record.fits
        if fit.backbone == member.backbone
    ]


def _weights(plan: Plan, results: list[CellResult]) -> dict[str, str]:
    known = {plan.folder.path / name: checksum for x in results for name, checksum in x.record.files.items()}
    paths = {key: plan.folder.weights(key) for result in results for key in weights_in(result.record.model)}
    return {key: (known.get(path) or Checksum.of(path)).digest for key, path in paths.items()}


def _subgroups(variant: Variant) -> dict[str, dict[str, list[str]]]:
    """Of the sets that are scored. Two of those come from the main data set."""
    origins = {HELD_OUT: MAIN, TEST: MAIN} | {name: name for name in variant.experiment.external}
    return {
        name: {column: list(x.levels.cat.categories) for column, x in columns.items()}
        for name, origin in origins.items()
        if (columns := variant.dataset.subgroups.get(origin))
    }


def _record(plan: Plan, results: list[CellResult]) -> RunRecord:
    variant, dataset = plan.first, plan.first.dataset
    classes = dataset.classes
    strategies = {cell.id.strategy: cell.trials for cell in plan.cells}
    ensembles = {name: trials[0].one(Ensemble) for name, trials in strategies.items()}
    question = Question(
        classes,
        variant.experiment.evaluation,
        BEST if can_choose_variant(plan) else next(iter(plan.variants)),
        {
            name: TwoLabels(one.dataset.manifests[name].classes, covered)
            for one in plan.variants.values()
            for name, covered in one.dataset.stands_for.items()
        },
        {name: healthy for name, part in ensembles.items() if part and (healthy := part.healthy_class(classes))},
        variant.splits.vary_by_seed,
        controls_among(strategies),
        subgroups=_subgroups(plan.first),
    )
    facts = {
        "two_passes": any(
            task.strategy.passes > 1 for cell in {x.id.strategy: x for x in plan.cells}.values() for task in cell.leaves
        ),
        "split": variant.splits.method,
        "folds": variant.splits.fold_names,
        "has_own_validation": variant.splits.has_given_validation,
        "inner_folds": INNER_FOLDS if variant.cross_fits else 0,
        "label_column": dataset.manifests[MAIN].label_column,
        "untrained_copies": variant.splits.untrained_duplicates,
        "test_images": len(variant.splits.test),
        "intensity": dataset.preprocess.intensity,
        "steps": [name for name, _ in dataset.recipe.steps],
        "trials": max(len(cell.tasks) for cell in {cell.id.arm: cell for cell in plan.cells}.values()),
        "variants": list(plan.variants),
    }
    others = {id(x.dataset): (name, x.dataset) for name, x in plan.variants.items() if x.dataset is not dataset}
    packages = all_packages(result.record.packages for result in results)
    return RunRecord(
        question=question,
        data_fingerprint=dataset.fingerprint,
        packages={name: ", ".join(numbers) for name, numbers in packages.items()},
        backbones=variant.specs,
        facts=facts,
        audit=audit(dataset) | {"other_variants": {name: audit_of_sets(other) for name, other in others.values()}},
        skipped=plan.skipped,
        missing=[str(cell.id) for cell in plan.cells if not plan.folder.is_done(cell.key)],
        fits=_fit_settings([result for result in results if result.id.variant == question.variant])
        + _fits_of_other_runs(plan),
        weights=_weights(plan, results),
        experiment=plan.resolved,
    )

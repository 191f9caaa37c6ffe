"""Writes the finished cells into the run folder's tables and records."""

from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import TypeAdapter

from dr_lab.analysis.comparison import Question, TwoLabels
from dr_lab.audit.findings import audit, audit_lists, audit_of_sets
from dr_lab.base.checksums import Checksum
from dr_lab.base.versions import all_packages
from dr_lab.collecting.blends import blends
from dr_lab.collecting.other_runs import members_from_other_runs
from dr_lab.collecting.outcomes import Outcome, complete_outcomes
from dr_lab.collecting.tables import over_folds, predictions_table
from dr_lab.collecting.variants import best_variants, can_choose_variant
from dr_lab.config.experiment import MAIN, TRAINING, VALIDATION
from dr_lab.config.variants import BEST
from dr_lab.config.yaml_files import dump_experiment
from dr_lab.models.spec import weights_in
from dr_lab.planning.plan import Plan
from dr_lab.run_folder.finished import SCORED_TABLE, TRAINING_TABLE, VALIDATION_TABLE, FinishedRun
from dr_lab.run_folder.records import FitSettings, RunRecord, SavedModel
from dr_lab.strategies import Ensemble


def collect(plan: Plan) -> bool:
    """False if no learner is complete yet. The caller holds the lock on the results."""
    if not (outcomes := complete_outcomes(plan)):
        return False
    outcomes += blends(plan, outcomes)
    if can_choose_variant(plan):
        outcomes += best_variants(outcomes)
    blocks = [(x, name, x.place.fold, name, p, x.rule) for x in outcomes for name, p in x.probabilities.items()]
    blocks += over_folds(outcomes)
    record, run = _record(plan, outcomes), FinishedRun(plan.folder.path)

    run.set_results_aside()
    run.write_table(SCORED_TABLE, predictions_table([x for x in blocks if x[1] not in (TRAINING, VALIDATION)]))
    for name, role in ((VALIDATION_TABLE, VALIDATION), (TRAINING_TABLE, TRAINING)):
        run.write_table(name, predictions_table([block for block in blocks if block[1] == role]))
    run.write_table("cells.csv", pd.DataFrame(map(_cell_row, outcomes)))
    epochs = [
        x.place.model_dump() | {"fit": fit.name} | row for x in outcomes for fit in x.record.fits for row in fit.history
    ]
    run.write_table("history.csv", pd.DataFrame(epochs))
    for name, table in audit_lists(plan.first.dataset).items():
        run.write_table(f"audit/{name}", table)
    models = TypeAdapter(list[SavedModel]).dump_json([outcome.saved for outcome in outcomes])
    run.inventory.write_text("models.json", models.decode())
    run.inventory.write_text("config.yaml", dump_experiment(plan.resolved))
    run.inventory.write_text("run.json", record.model_dump_json(indent=1))
    return True


def _cell_row(outcome: Outcome) -> dict[str, Any]:
    record = outcome.record
    return outcome.place.model_dump() | {
        "settings": record.settings,
        "copies": sum(fit.copies for fit in record.fits),
        "steps": sum(fit.steps for fit in record.fits),
        "kept_epoch": record.fits[0].kept_epoch if record.fits else 0,
        "met_conditions": all(fit.met_conditions for fit in record.fits),
        "seconds": round(record.seconds, 2),
        "runtime": record.runtime,
        "hardware": record.hardware,
    }


def _fit_settings(outcomes: list[Outcome]) -> list[FitSettings]:
    """Each distinct one, as the fits themselves recorded it."""
    found = (
        FitSettings(backbone=x.place.backbone, spec=x.study.specs[x.place.backbone], schedule=fit.schedule)
        for x in outcomes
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


def _weights(plan: Plan, outcomes: list[Outcome]) -> dict[str, str]:
    known = {plan.folder.path / name: checksum for x in outcomes for name, checksum in x.record.files.items()}
    paths = {key: plan.folder.weights(key) for outcome in outcomes for key in weights_in(outcome.record.model)}
    return {key: (known.get(path) or Checksum.of(path)).digest for key, path in paths.items()}


def _record(plan: Plan, outcomes: list[Outcome]) -> RunRecord:
    study, dataset = plan.first, plan.first.dataset
    classes = dataset.classes
    contenders = {cell.contender.name: cell.contender for cell in plan.cells}
    ensembles = {name: contender.trials[0].one(Ensemble) for name, contender in contenders.items()}
    question = Question(
        classes,
        study.experiment.evaluation,
        BEST if can_choose_variant(plan) else next(iter(plan.studies)),
        {
            name: TwoLabels(one.dataset.manifests[name].classes, covered)
            for one in plan.studies.values()
            for name, covered in one.dataset.stands_for.items()
        },
        {name: healthy for name, part in ensembles.items() if part and (healthy := part.healthy_class(classes))},
    )
    facts = {
        "split": study.splits.method,
        "folds": study.splits.fold_names,
        "has_own_validation": study.splits.has_own_validation,
        "label_column": dataset.manifests[MAIN].label_column,
        "untrained_copies": study.splits.untrained_copies,
        "test_images": len(study.splits.test),
        "intensity": dataset.preprocess.intensity,
        "steps": [name for name, _ in dataset.cache.recipe.steps],
        "trials": max(len(contender.trials) for contender in contenders.values()),
        "variants": list(plan.studies),
    }
    others = {id(x.dataset): (name, x.dataset) for name, x in plan.studies.items() if x.dataset is not dataset}
    packages = all_packages(outcome.record.packages for outcome in outcomes)
    return RunRecord(
        question=question,
        data_fingerprint=dataset.fingerprint,
        packages={name: ", ".join(numbers) for name, numbers in packages.items()},
        backbones=study.specs,
        facts=facts,
        audit=audit(dataset) | {"other_variants": {name: audit_of_sets(other) for name, other in others.values()}},
        skipped=plan.skipped,
        missing=[str(cell.place) for cell in plan.cells if not plan.folder.is_done(cell.key)],
        fits=_fit_settings([outcome for outcome in outcomes if outcome.place.variant == question.variant])
        + _fits_of_other_runs(plan),
        weights=_weights(plan, outcomes),
        experiment=plan.resolved,
    )

"""Writes the finished cells into the run folder's tables and records."""

import platform
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from dr_lab.analysis.comparison import CELL, Learner, Question, TwoLabels
from dr_lab.analysis.decisions import decide
from dr_lab.audit.findings import audit, save_lists
from dr_lab.config.experiment import HELD_OUT, MAIN, TRAINING, VALIDATION
from dr_lab.config.loading import dump_experiment
from dr_lab.config.variants import BEST
from dr_lab.csvs import write_csv
from dr_lab.files import atomic, write_text
from dr_lab.keys import key_of
from dr_lab.run_folder import PREDICTION_TABLES, RunRecord, SavedModel, chosen_folds
from dr_lab.runner.outcomes import Outcome, can_choose_variant, complete_outcomes
from dr_lab.runner.plan import Plan
from dr_lab.strategies import Ensemble, Strategy

PACKAGES = (
    *("dr-lab", "torch", "pytorch-lightning", "timm", "albumentations", "opencv-python-headless"),
    *("imbalanced-learn", "torchmetrics", "scikit-learn", "numpy", "pandas"),
)
ALL_FOLDS = -1
# An outcome, the name and fold that its rows are to carry, the set they come from, its probabilities and rule.
Block = tuple[Outcome, str, int, str, np.ndarray, np.ndarray]


def collect(plan: Plan, before_writing: Callable[[], None]) -> bool:
    """False if no learner is complete yet."""
    outcomes, path = complete_outcomes(plan), plan.folder.path
    if not outcomes:
        return False
    before_writing()
    blocks = [(x, name, x.place.fold, name, p, x.rule) for x in outcomes for name, p in x.probabilities.items()]
    blocks += _over_folds(outcomes)
    scored, validation, training = PREDICTION_TABLES
    write_csv(path / scored, _table([block for block in blocks if block[1] not in (TRAINING, VALIDATION)]))
    for name, role in ((validation, VALIDATION), (training, TRAINING)):
        with atomic(path / name) as partial:
            _table([block for block in blocks if block[1] == role]).to_parquet(partial, index=False)
    write_csv(path / "cells.csv", pd.DataFrame(map(_cell_row, outcomes)))
    epochs = [
        x.place.model_dump() | {"fit": fit.name} | row for x in outcomes for fit in x.record.fits for row in fit.history
    ]
    write_csv(path / "history.csv", pd.DataFrame(epochs))
    write_text(path / "models.json", TypeAdapter(list[SavedModel]).dump_json([x.saved for x in outcomes]).decode())
    save_lists(plan.first.dataset, path)
    write_text(path / "config.yaml", dump_experiment(plan.resolved))
    write_text(path / "run.json", _record(plan).model_dump_json(indent=1))
    return True


def _over_folds(outcomes: list[Outcome]) -> list[Block]:
    """The fold ensemble, or the median fold's model, on the sets that no fold has trained on."""
    folds: dict[tuple[Learner, int], list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        folds[outcome.learner, outcome.place.seed].append(outcome)
    blocks = []
    for members in folds.values():
        if how := members[0].study.experiment.inference.folds:
            chosen = [members[place] for place in chosen_folds([member.saved for member in members], how)]
            rule = np.mean([member.rule for member in chosen], 0)
            for name in members[0].probabilities.keys() - {TRAINING, VALIDATION, HELD_OUT}:
                mean = np.mean([member.probabilities[name] for member in chosen], 0)
                blocks.append((members[0], f"{name}:{how}", ALL_FOLDS, name, mean, rule))
    return sorted(blocks, key=lambda block: block[1])


def _table(blocks: list[Block]) -> pd.DataFrame:
    """Built from codes, since millions of rows repeat a few thousand names."""
    datasets = {id(block[0].study.dataset): block[0].study.dataset for block in blocks}
    starts = dict(zip(datasets, np.cumsum([0, *(len(dataset.rows) for dataset in datasets.values())]), strict=False))
    images = pd.concat([dataset.rows[["image", "group", "label"]] for dataset in datasets.values()]).astype("category")
    rows = np.concatenate([starts[id(x.study.dataset)] + x.rows[source] for x, _, _, source, _, _ in blocks])
    places = pd.DataFrame([x.place.model_dump() | {"fold": fold, "set": name} for x, name, fold, *_ in blocks])
    places = places.astype(dict.fromkeys(("variant", "backbone", "strategy", "set"), "category"))[[*CELL, "set"]]

    classes = blocks[0][0].study.dataset.classes
    probabilities = np.concatenate([block[4] for block in blocks])
    tuned = np.concatenate([decide(block[4], block[5], classes) for block in blocks])
    columns = {f"p_{name}": probabilities[:, number] for number, name in enumerate(classes.names)}
    for name, numbers in (("argmax", probabilities.argmax(1)), ("tuned", tuned)):
        columns[name] = pd.Categorical.from_codes(numbers, classes.names)
    repeated = places.take(np.repeat(np.arange(len(blocks)), [len(block[4]) for block in blocks]))
    return pd.concat(
        [part.reset_index(drop=True) for part in (repeated, images.take(rows), pd.DataFrame(columns))], axis=1
    )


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


def _record(plan: Plan) -> RunRecord:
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
    job = study.job(Strategy(), *next(iter(study.splits.by_fold_and_seed)))
    facts = {
        "split": study.splits.method,
        "folds": study.splits.fold_names,
        "has_own_validation": study.splits.has_own_validation,
        "label_column": study.experiment.data.label or dataset.manifests[MAIN].layout.label,
        "test_images": len(study.splits.test),
        "steps": [name for name, _ in dataset.cache.recipe.steps],
        "augmentation": study.experiment.augmentation,
        "trials": max(len(contender.trials) for contender in contenders.values()),
        "schedules": {name: s.schedule(job, s.finetunes).model_dump() for name, s in study.settings.items()},
        "variants": list(plan.studies),
    }
    main = dataset.rows.iloc[dataset.rows_of(MAIN)]
    return RunRecord(
        question=question,
        data_fingerprint=key_of(main.key.tolist(), main.label.tolist(), main.group.tolist()),
        packages={"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
        backbones=study.specs,
        facts=facts,
        audit=audit(dataset),
        skipped=plan.skipped,
        missing=[str(cell.place) for cell in plan.cells if not plan.folder.is_done(cell.key)],
    )

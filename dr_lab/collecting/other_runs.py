"""Another run's cells, as members of a blend."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import CELL, probabilities_of
from dr_lab.base.checksums import Checksum
from dr_lab.base.errors import DrLabError
from dr_lab.base.files import atomic
from dr_lab.collecting.cell_results import CellResult, made_from
from dr_lab.config.experiment import TRAINING, VALIDATION, BlendMember
from dr_lab.models.spec import weights_in, with_weights
from dr_lab.planning.plan import Cell, Plan
from dr_lab.run_folder.finished import PREDICTION_TABLES, FinishedRun
from dr_lab.run_folder.folder import RunFolder
from dr_lab.run_folder.records import CellId, CellRecord


def members_from_other_runs(plan: Plan) -> list[tuple[str, BlendMember]]:
    """Each with its variant."""
    return [
        (variant_name, member)
        for variant_name, variant in plan.variants.items()
        for members in variant.experiment.blends.values()
        for member in members
        if member.run
    ]


def from_other_run(plan: Plan, variant_name: str, member: BlendMember) -> list[CellResult]:
    """They must have had the same image files, labels, splits and strategy as this run's cells."""
    other, variant = FinishedRun(Path(str(member.run))), plan.variants[variant_name]
    question, rows = other.record.question, variant.dataset.rows
    other.check_tables()

    def refusal(what: str) -> DrLabError:
        return DrLabError(
            f"blends: {other.path} was run with other {what} than this experiment, so the two cannot be blended. "
            "Run it again with this experiment's data, external, evaluation and strategies."
        )

    models = [model for model in other.models if (model.variant, model.backbone) == (question.variant, member.backbone)]
    if not models:
        raise DrLabError(f"blends: {other.path} has no backbone '{member.backbone}'.")
    if question.classes != variant.dataset.classes:
        raise refusal("classes")
    has_our_seeds = {(model.fold, model.seed) for model in models} >= variant.splits.by_fold_and_seed.keys()
    if not has_our_seeds or (variant.splits.vary_by_seed and not question.folds_vary):
        raise refusal("folds and seeds")
    cells = {(c.id.strategy, c.id.seed, c.id.fold): c for c in plan.cells if c.id.variant == variant_name}
    tables = pd.concat([other.table(name) for name in PREDICTION_TABLES])
    blocks, efforts = tables.groupby([*CELL, "set"], observed=True).indices, other.table("cells.csv").set_index(CELL)
    results = []
    for model in models:
        if not (cell := cells.get((model.strategy, model.seed, model.fold))):
            continue
        cell_id, probabilities = CellId(**model.model_dump(include=set(CELL))), {}
        address = tuple(cell_id.model_dump().values())
        effort, expected = efforts.loc[address], made_from(cell)
        for what, value in (model.made_from or _made_from_in_format_1(other, cell, effort.settings)).items():
            if value != expected[what]:
                raise refusal(what)
        split, indices = variant.splits.by_fold_and_seed[model.fold, model.seed], cell.scored
        for name, under_gradient in ((TRAINING, split.train), (VALIDATION, split.validation)):
            cross_fitted = other.record.facts.get("inner_folds")
            indices[name] = np.union1d(split.train, split.validation) if cross_fitted else under_gradient
        for name, numbers in indices.items():
            other_rows = tables.iloc[blocks.get((*address, name), [])]
            if other_rows.image.tolist() != rows.image.iloc[numbers].tolist():
                raise refusal("images, folds and seeds")
            probabilities[name] = probabilities_of(other_rows, question.classes)
        spent = effort[["seconds", "runtime", "hardware"]].to_dict()
        packages = {name: numbers.split(", ") for name, numbers in other.record.packages.items()}
        record = CellRecord(model=model.model, fits=[], settings="", packages=packages, **spent)
        results.append(CellResult(cell_id, variant, indices, probabilities, record, expected))
    return results


def _made_from_in_format_1(other: FinishedRun, cell: Cell, settings: str) -> dict[str, str]:
    """What cannot be shown to agree. Its one fingerprint covers the files and labels of `data`, and no external set."""
    variant = cell.variant
    if other.record.data_fingerprint != variant.dataset.fingerprint:
        return {"image files": ""}
    if variant.experiment.external:
        raise DrLabError(f"blends: {other.path} is too old to tell which external images it scored. Run it again.")
    return {} if settings in map(str, cell.trials) else {"strategy options": ""}


def with_copied_weights(results: list[CellResult], source: FinishedRun, target: RunFolder) -> list[CellResult]:
    """Named by their content, since the same key, trained on other hardware, is another network."""
    names = {}
    for key in {key for result in results for key in weights_in(result.record.model)}:
        checksum = Checksum.of(source.checked_weights(key))
        names[key] = checksum.digest
        if not checksum.matches(target.weights(checksum.digest)):
            with atomic(target.weights(checksum.digest)) as partial:
                shutil.copyfile(source.weights(key), partial)
    return [
        replace(x, record=x.record.model_copy(update={"model": with_weights(x.record.model, names.__getitem__)}))
        for x in results
    ]

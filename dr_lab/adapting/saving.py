"""Saves an adapted model as a run folder, which `predict`, `export` and `report` open like any other."""

import shutil

import pandas as pd
import torch
from pydantic import TypeAdapter

from dr_lab.analysis.adaptation import Adaptation
from dr_lab.base.files import atomic, write_bytes
from dr_lab.base.keys import digest, file_digest
from dr_lab.config.training import Inference
from dr_lab.models.components import Components
from dr_lab.models.spec import Combination, mean_of, networks_in, weights_in
from dr_lab.run_folder.finished import SCORED_TABLE, FinishedRun
from dr_lab.run_folder.records import ADAPTED, ALL_FOLDS, RunRecord, SavedModel


def adapted_model(folds: list[SavedModel], final: Adaptation, components: Components, out: FinishedRun) -> SavedModel:
    """`components` are of the features of the first network, which gets any correction as a second head."""
    classes = len(final.tuning.calibration) - 1
    model = mean_of([fold.model for fold in folds], classes)
    if correction := final.correction:
        layer = {"weight": torch.tensor(correction.weights).float(), "bias": torch.tensor(correction.biases).float()}
        key = digest(content := components.head_of(layer, classes, "linear").to_bytes())
        write_bytes(out.weights(key), content)
        head = networks_in(folds[0].model)[0].model_copy(update={"head": key, "inference": Inference()})
        columns, powers = [list(range(classes))] * 2, [correction.scale, 1]
        model = Combination(how="normalised_product", members=[model, head], columns=columns, weights=powers)
    return SavedModel(
        **folds[0].arm._replace(strategy=ADAPTED)._asdict(),
        seed=folds[0].seed,
        fold=ALL_FOLDS,
        model=model,
        rule=final.tuning.rule.tolist(),
        calibration=final.tuning.calibration.tolist(),
        held_out_auc=None,
    )


def save(
    out: FinishedRun, source: FinishedRun, record: RunRecord, saved: SavedModel, predictions: pd.DataFrame
) -> None:
    keys = weights_in(saved.model)
    for key in (key for key in keys if source.weights(key).exists()):
        with atomic(out.weights(key)) as partial:
            shutil.copyfile(source.checked_weights(key), partial)
    record = record.model_copy(update={"weights": {key: file_digest(out.weights(key)) for key in keys}})
    out.set_results_aside()
    out.write_table(SCORED_TABLE, predictions)
    out.inventory.write_text("models.json", TypeAdapter(list[SavedModel]).dump_json([saved]).decode())
    out.inventory.write_text("run.json", record.model_dump_json(indent=1))

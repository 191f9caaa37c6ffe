"""Saves an adapted model as a run folder, which `predict`, `export` and `report` open like any other."""

import shutil

import pandas as pd
import torch
from pydantic import TypeAdapter

from dr_lab.analysis.adaptation import Correction
from dr_lab.base.files import atomic, write_bytes
from dr_lab.base.keys import digest, file_digest
from dr_lab.config.training import Inference
from dr_lab.models.components import Components
from dr_lab.models.spec import Combination, Model, Network, weights_in
from dr_lab.run_folder.finished import SCORED_TABLE, FinishedRun
from dr_lab.run_folder.records import RunRecord, SavedModel


def corrected(
    model: Model, network: Network, correction: Correction, components: Components, out: FinishedRun
) -> Model:
    """`components` are of the features of `network`, which gets the correction as a second head."""
    classes = len(correction.biases)
    layer = {"weight": torch.tensor(correction.weights).float(), "bias": torch.tensor(correction.biases).float()}
    key = digest(content := components.head_of(layer, classes, "linear").to_bytes())
    write_bytes(out.weights(key), content)
    members = [model, network.model_copy(update={"head": key, "inference": Inference()})]
    return Combination(how="normalised_product", members=members, columns=[list(range(classes))] * 2, weights=[1, 1])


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

"""`predict`: a finished run's models on new images. It needs the run folder and nothing else."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dr_lab.analysis.calibration import recalibrated
from dr_lab.analysis.decisions import decide
from dr_lab.analysis.metrics import direction
from dr_lab.base.console import say
from dr_lab.base.csvs import write_csv
from dr_lab.base.errors import DrLabError, suggestion
from dr_lab.base.inventory import INVENTORY_SUFFIX, Inventory
from dr_lab.base.keys import key_of
from dr_lab.config.experiment import HELD_OUT
from dr_lab.config.training import Training
from dr_lab.data.cache import ImageCache, Images
from dr_lab.data.files import ImageFiles
from dr_lab.data.recipes import Recipe
from dr_lab.data.sources.new_images import list_new_images
from dr_lab.models.spec import Network, networks_in, weights_in
from dr_lab.run_folder.finished import RESULT_FILES, FinishedRun
from dr_lab.run_folder.records import SavedModel, chosen_folds


def predict(
    run_dir: str | Path,
    images: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    *,
    strategy: str | None = None,
    backbone: str | None = None,
    fold: int | None = None,
    seed: int | None = None,
    submission: bool = False,
    cpu: bool = False,
) -> pd.DataFrame:
    """Takes files, folders or a table of ids. An image that cannot be read gets its reason in `error`."""
    folder = FinishedRun(Path(run_dir))
    classes, models = folder.record.question.classes, _choose(folder, strategy, backbone, fold, seed)
    inputs = [Path(path) for path in ([images] if isinstance(images, str | Path) else images)]
    inventory = _output_inventory(Path(out), folder, inputs) if out else None
    table, id_column = list_new_images(inputs, folder.experiment.data)
    first, folds = models[0], ", ".join(str(model.fold) for model in models)
    say(f"{first.backbone}, {first.strategy}, seed {first.seed}, fold(s) {folds}")
    if classes.positive:
        say(f"Positive: {', '.join(classes.positive)}")
    if folder.experiment.data.synthetic:
        say("These models were trained on synthetic images.")
    each = _probabilities(folder, models, table, cpu)
    scored = table.index[table.error == ""]
    mean = np.mean(each, 0)
    calibrated = np.mean(
        [recalibrated(p, np.array(model.calibration)) for p, model in zip(each, models, strict=True)], 0
    )
    decisions = decide(mean, np.mean([model.rule for model in models], 0), classes)
    columns = {"prediction": np.array(classes.names)[decisions]}
    for prefix, values in (("p", mean), ("calibrated", calibrated)):
        columns |= {f"{prefix}_{name}": values[:, number] for number, name in enumerate(classes.names)}
    result = table[["image"]].join(pd.DataFrame(columns, scored)).join(table.error)
    if out and inventory:
        label = folder.record.facts["label_column"] or "prediction"
        written = result[["image", "prediction"]].set_axis([id_column, label], axis=1) if submission else result
        with inventory.writing(Path(out).name) as path:
            write_csv(path, written)
        say(f"{len(scored):,} of {len(table):,} images scored: {out}")
    return result


def _output_inventory(out: Path, folder: FinishedRun, inputs: list[Path]) -> Inventory:
    """A hidden file beside the output, by which the next call knows that it may replace it."""
    inventory = Inventory(out.with_name(f".{out.name}{INVENTORY_SUFFIX}")) if out.name else None
    taken = [*inputs, *(folder.path / name for name in RESULT_FILES)]
    if not inventory or out.is_dir() or out.resolve() in map(Path.resolve, taken):
        raise DrLabError(f"--out {out} is a folder, an input or one of the run's own files. Name a new file.")
    if out.exists() and not inventory.is_intact(out.name):
        with out.open("rb") as file:  # predictions that were edited, or made by an older dr-lab, are kept aside
            if not file.read(30).replace(b'"', b"").startswith(b"image,prediction,p_"):
                raise DrLabError(f"--out {out} exists, and is not as dr-lab wrote it. Name a new file, or delete it.")
    return inventory


def _choose(
    folder: FinishedRun, strategy: str | None, backbone: str | None, fold: int | None, seed: int | None
) -> list[SavedModel]:
    question, summary = folder.record.question, folder.table("summary.csv")
    models = [model for model in folder.models if model.variant == question.variant]
    for key, wanted in (("backbone", backbone), ("strategy", strategy), ("seed", seed), ("fold", fold)):
        known = [str(getattr(model, key)) for model in models]
        if wanted is not None and str(wanted) not in known:
            raise DrLabError(f"{folder.path} has no {key} '{wanted}'. {suggestion(str(wanted), known)}")
        models = [model for model in models if wanted in (None, getattr(model, key))]
    primary = summary[(summary.variant == question.variant) & (summary.set == HELD_OUT) & (summary.decision == "tuned")]
    values = primary[primary.metric == question.metric].set_index(["backbone", "strategy"]).value.to_dict()
    if not all((model.backbone, model.strategy) in values for model in models):
        raise folder.damaged("summary.csv")
    first = max(
        models, key=lambda m: np.nan_to_num(direction(question.metric) * values[m.backbone, m.strategy], nan=-np.inf)
    )
    folds = [m for m in models if (m.backbone, m.strategy, m.seed) == (first.backbone, first.strategy, first.seed)]
    return [folds[place] for place in chosen_folds(folds, folder.experiment.inference.folds)]


def _probabilities(folder: FinishedRun, models: list[SavedModel], table: pd.DataFrame, cpu: bool) -> list[np.ndarray]:
    """Of the readable images, for each model. Fills in the others' `error`."""
    from dr_lab.models.features import Banks
    from dr_lab.models.hardware import Hardware
    from dr_lab.models.inference import probabilities

    networks = [network for model in models for network in networks_in(model.model)]
    for key in {key for model in models for key in weights_in(model.model)}:
        folder.checked_weights(key)

    def view(network: Network) -> str:
        return key_of(network.preprocess, network.spec.size)

    files, paths = ImageFiles(), table.path.tolist()
    distinct = {view(network): network for network in networks}
    caches = {name: ImageCache(Recipe.of(x.preprocess), x.spec.size, files) for name, x in distinct.items()}
    is_deep = np.isfinite(files.describe(paths)["range"][:, 0])
    for cache in caches.values():
        table["key"], broken = cache.ingest(paths)
        if isinstance(scale := cache.recipe.intensity, tuple):
            deep = table[is_deep & (table.key != "")]
            reason = f"blank on the scale of the training images, {scale[0]:g} to {scale[1]:g}"
            broken |= dict.fromkeys(deep.path[cache.facts(deep.key.tolist(), "is_blank")], reason)
        table["error"] = table.error.mask(table.error == "", table.path.map(lambda path, b=broken: b.get(path, "")))
    keys, paths = (table.loc[table.error == "", column].tolist() for column in ("key", "path"))
    if not keys:
        return [np.empty((0, len(folder.record.question.classes)))] * len(models)
    images: dict[str, Images] = {name: cache.images(keys, paths) for name, cache in caches.items()}
    trained = folder.experiment.training
    where = Training(accelerator="cpu" if cpu or trained.accelerator == "cpu" else "auto", precision=trained.precision)
    banks = Banks(folder.weights, Hardware.for_training(where))
    rows = np.arange(len(keys))
    return [
        probabilities(model.model, rows, lambda n: banks.of(n.spec, n.backbone, images[view(n)]), folder.weights)
        for model in models
    ]

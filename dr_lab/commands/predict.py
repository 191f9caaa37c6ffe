"""`predict`: a finished run's models on new images. It needs the run folder and nothing else."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dr_lab.base.console import say
from dr_lab.base.csvs import write_csv
from dr_lab.base.errors import DrLabError
from dr_lab.base.inventory import INVENTORY_SUFFIX, Inventory
from dr_lab.commands.load_model import choose_models, describe_models, embedding_specs
from dr_lab.config.training import Training
from dr_lab.data.embeddings import as_images
from dr_lab.data.file_metadata import ImageFiles
from dr_lab.data.image_cache import ImageCache, Images
from dr_lab.data.recipes import recipe_of
from dr_lab.data.sources.embedding_tables import EMBEDDING_SUFFIXES, read_embeddings
from dr_lab.data.sources.new_images import list_new_images
from dr_lab.models.spec import BackboneSpec, Network, networks_in, weights_in
from dr_lab.run_folder.finished import RESULT_FILES, FinishedRun
from dr_lab.run_folder.fold_ensemble import ensemble_prediction
from dr_lab.run_folder.records import SavedModel
from dr_lab.standalone.blanks import blank_on_scale
from dr_lab.standalone.decisions import prediction_columns
from dr_lab.standalone.files import holds_predictions

if TYPE_CHECKING:
    from dr_lab.models.features import FeatureCache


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
    full_precision: bool = False,
    plugins: str | Sequence[str] = (),
) -> pd.DataFrame:
    """Predicts new images with the models of a finished run. It is for research, and is not a medical device.

    Args:
        run_dir: The folder of a finished run.
        images: Image files and folders, or a table of ids followed by the folder to find them in. For a model
            that was trained on embeddings, it is a table of embeddings.
        out: A CSV file to write the result to.
        strategy: The strategy, as the experiment names it. By default it is the one with the highest held-out score.
        backbone: The backbone or blend, with the same default.
        fold: One fold's model. By default the folds are averaged.
        seed: By default, the experiment's first seed.
        submission: Write only the id and the class to `out`, under the data set's column names.
        cpu: Do not use a GPU.
        full_precision: Do not use 16-bit arithmetic. An exported model does not either.
        plugins: The plugins that define the backbone, if it is your own.

    Returns:
        A DataFrame with a row for each image, and the columns `image`, `prediction` (under the tuned thresholds),
        `p_<class>`, `calibrated_<class>` and `error`, which says why an image could not be read.

    Example:
        >>> import dr_lab, PIL.Image
        >>> PIL.Image.new("RGB", (64, 64), "darkred").save("new.png")
        >>> folder = dr_lab.run("quick").path
        data: 300 images ...
        >>> table = dr_lab.predict(folder, "new.png", strategy="none")
        Predicting with plain training on small CNN, ...
        >>> round(float(table.filter(regex="^p_").sum(axis=1).item()), 6)
        1.0
    """
    folder = FinishedRun(Path(run_dir))
    classes, models = folder.record.question.classes, choose_models(folder, strategy, backbone, fold, seed, plugins)
    inputs = [Path(path) for path in ([images] if isinstance(images, str | Path) else images)]
    inventory = _output_inventory(Path(out), folder, inputs) if out else None
    table, id_column = (
        _list_embeddings(inputs, models) if embedding_specs(models) else list_new_images(inputs, folder.experiment.data)
    )
    say(f"Predicting with {describe_models(models)}.")
    if classes.positive:
        say(f"Positive classes: {', '.join(classes.positive)}")
    if folder.record.is_synthetic:
        say("These models were trained on synthetic images.")
    result = predict_table(folder, models, table, cpu, full_precision)
    if out and inventory:
        label = folder.record.facts["label_column"] or "prediction"
        written = result[["image", "prediction"]].set_axis([id_column, label], axis=1) if submission else result
        with inventory.writing(Path(out).name) as path:
            write_csv(path, written)
        say(f"{(result.error == '').sum():,} of {len(table):,} images scored: {out}")
    return result


def predict_table(
    folder: FinishedRun, models: list[SavedModel], table: pd.DataFrame, cpu: bool, full_precision: bool
) -> pd.DataFrame:
    """`table` lists the images, as `list_new_images` gives them."""
    classes, cache_of = folder.record.question.classes, feature_caches(folder, models, table, cpu, full_precision)
    scored = table.index[table.error == ""]
    each = (
        probabilities_of_folds(folder, models, cache_of, len(scored))
        if cache_of
        else [np.empty((0, len(classes)))] * len(models)
    )
    _, decisions = ensemble_prediction(models, each, classes)
    columns = prediction_columns(classes.names, decisions, each, [model.calibration for model in models])
    return table[["image"]].join(pd.DataFrame(columns, scored)).join(table.error)


def _output_inventory(out: Path, folder: FinishedRun, inputs: list[Path]) -> Inventory:
    """A hidden file beside the output, by which the next call knows that it may replace it."""
    inventory = Inventory(out.with_name(f".{out.name}{INVENTORY_SUFFIX}")) if out.name else None
    taken = [*inputs, *(folder.path / name for name in RESULT_FILES)]
    if not inventory or out.is_dir() or out.resolve() in map(Path.resolve, taken):
        raise DrLabError(f"--out {out} is a folder, an input or one of the run's files. Name a new file.")
    # Predictions that were edited, or made by an older dr-lab, are kept aside.
    if out.exists() and not (inventory.is_intact(out.name) or holds_predictions(out)):
        raise DrLabError(f"--out {out} exists, and is not as dr-lab wrote it. Name a new file, or delete it.")
    return inventory


def feature_caches(
    folder: FinishedRun, models: list[SavedModel], table: pd.DataFrame, cpu: bool = False, full_precision: bool = False
) -> "Callable[[Network], FeatureCache] | None":
    """Each network's features of the readable images. None if there are none."""
    from dr_lab.models.features import FeatureCache
    from dr_lab.models.hardware import Hardware

    networks, trained = (
        [network for model in models for network in networks_in(model.model)],
        folder.experiment.training,
    )
    for key in {key for model in models for key in weights_in(model.model)}:
        folder.checked_weights(key)
    if embedding_specs(models):
        images = {networks[0].input_key: as_images(read_embeddings(Path(table.path[0])).values, np.arange(len(table)))}
    elif not (images := _read_images(networks, table)):
        return None
    where = Training(
        accelerator="cpu" if cpu or trained.accelerator == "cpu" else "auto",
        precision="full" if full_precision else trained.precision,
    )
    hardware = Hardware.for_training(where)

    @lru_cache(1)  # only the latest, since each may hold a network
    def feature_cache(spec: BackboneSpec, backbone: str, input_key: str) -> FeatureCache:
        return FeatureCache(spec, folder.weights(backbone), images[input_key], hardware)

    return lambda network: feature_cache(network.spec, network.backbone, network.input_key)


def probabilities_of_folds(
    folder: FinishedRun, models: list[SavedModel], cache_of: "Callable[[Network], FeatureCache]", images: int
) -> list[np.ndarray]:
    from dr_lab.models.predictor import load_heads, predict_from_cache

    return [
        predict_from_cache(x.model, np.arange(images), cache_of, load_heads(x.model, folder.weights)) for x in models
    ]


def _read_images(networks: list[Network], table: pd.DataFrame) -> dict[str, Images]:
    """The readable ones, for each of the networks' inputs. Fills in the others' `error`."""
    files, paths = ImageFiles(), table.path.tolist()
    distinct = {network.input_key: network for network in networks}
    caches = {name: ImageCache(recipe_of(x.preprocess), x.spec.size, files) for name, x in distinct.items()}
    is_deep = np.isfinite(files.describe(paths)["range"][:, 0])
    for cache in caches.values():
        table["key"], broken = cache.ingest(paths)
        if isinstance(scale := cache.recipe.intensity, tuple):
            deep = table[is_deep & (table.key != "")]
            broken |= dict.fromkeys(deep.path[cache.facts(deep.key.tolist(), "is_blank")], blank_on_scale(*scale))
        table["error"] = table.error.mask(table.error == "", table.path.map(lambda path, b=broken: b.get(path, "")))
    keys, paths = (table.loc[table.error == "", column].tolist() for column in ("key", "path"))
    return {name: cache.images(keys, paths) for name, cache in caches.items()} if keys else {}


def _list_embeddings(inputs: list[Path], models: list[SavedModel]) -> tuple[pd.DataFrame, str]:
    spec, *others = {network.spec for model in models for network in networks_in(model.model)}
    if others:
        raise DrLabError(f"{models[0].backbone} blends embeddings with another backbone. Name one with --backbone.")
    if len(inputs) != 1 or inputs[0].suffix.lower() not in EMBEDDING_SUFFIXES:
        raise DrLabError(f"{spec.model} was trained on embeddings, so give one table of them in place of images.")
    ids, values = read_embeddings(inputs[0])
    if values.shape[1] != spec.width:
        raise DrLabError(
            f"{inputs[0]} has {values.shape[1]:,} numbers an image, and {spec.model} was trained on {spec.width:,}. "
            "Compute them with the same encoder."
        )
    return pd.DataFrame({"image": ids, "path": str(inputs[0]), "error": ""}), "image"

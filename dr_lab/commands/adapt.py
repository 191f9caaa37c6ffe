"""`adapt`: a finished run's model, refitted to another clinic on a few labelled images."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dr_lab.adapting import evaluation
from dr_lab.adapting.local_data import load_local_data
from dr_lab.analysis import adaptation
from dr_lab.analysis.adaptation import LocalImages
from dr_lab.analysis.decisions import Tuning
from dr_lab.analysis.metrics import Metrics
from dr_lab.audit.summary import audit
from dr_lab.base.console import say
from dr_lab.base.errors import DrLabError, ListedError
from dr_lab.commands.load_model import choose_models, describe_models, embedding_specs
from dr_lab.commands.predict import feature_caches, probabilities_of_folds
from dr_lab.commands.report import report
from dr_lab.config.experiment import MAIN
from dr_lab.data.sources.patients import describe_patients
from dr_lab.models.spec import Network, networks_in
from dr_lab.reporting.methods import methods
from dr_lab.reporting.results import Results, comparison_of
from dr_lab.run_folder.finished import FinishedRun
from dr_lab.run_folder.fold_ensemble import ensemble_rule
from dr_lab.run_folder.records import FORMAT, AdaptationRecord, SavedModel

if TYPE_CHECKING:
    from dr_lab.models.components import Components


def adapt(
    run_dir: str | Path,
    *overrides: str,
    out: str | Path,
    strategy: str | None = None,
    backbone: str | None = None,
    seed: int | None = None,
    plugins: str | Sequence[str] = (),
) -> Results:
    """Refits a model's calibration and thresholds, and its head where that helps, on a clinic's labelled images.

    Args:
        run_dir: The folder of a finished run, which stays as it is.
        *overrides: The keys of `data` that describe the local images, such as "data.root=clinic". They may
            also set a target, such as "evaluation.decision.sensitivity=0.9".
        out: A new folder for the adapted model and its report. `predict` and `export` open it.
        strategy: The strategy, as the experiment names it. By default it is the one with the highest held-out score.
        backbone: The backbone or blend, with the same default.
        seed: By default, the experiment's first seed.
        plugins: The plugins that define the backbone, if it is your own.

    Returns:
        The scores of the `unadapted` and the `adapted` model on the local images, by cross-validation.

    Example:
        >>> import dr_lab
        >>> folder = dr_lab.run("quick").path
        data: 300 images ...
        >>> results = dr_lab.adapt(folder, "data.synthetic={patients: 30, size: 32, seed: 1}", out="clinic")
        data: 60 images ...
        >>> results.summary.strategy.unique().tolist()
        ['unadapted', 'adapted']
    """
    source, target = FinishedRun(Path(run_dir)), _checked_output(Path(out))
    folds = choose_models(source, strategy, backbone, None, seed, plugins)
    if source.record.adaptation:
        raise DrLabError(f"{source.path} is adapted already. Adapt the original run, on all of the local labels.")
    if embedding_specs(folds):
        raise DrLabError(f"adapt needs a model that takes images, and {folds[0].backbone} was trained on embeddings.")
    question, network = source.record.question, networks_in(folds[0].model)[0]
    experiment, dataset = load_local_data(source, overrides, network.spec.size)
    say(f"{dataset.describe()}\npatients: {describe_patients(dataset.manifests[MAIN])}")
    say(f"Adapting {describe_models(folds)}.")
    from dr_lab.adapting import saving

    images, components = _local_images(source, folds, network, dataset.rows)
    metrics = Metrics(question.classes, experiment.evaluation)
    before = Tuning(np.mean([fold.calibration for fold in folds], 0), ensemble_rule(folds))
    predictions, final = evaluation.cross_fitted(images, before, metrics), adaptation.adapt(images, before, metrics)
    about = AdaptationRecord(
        strategy=folds[0].strategy,
        has_head=bool(final.correction),
        labels_buy=evaluation.what_labels_buy(images, before, metrics),
        methods=methods(source, comparison_of(source)),
        is_synthetic=bool(source.experiment.data.synthetic or experiment.data.synthetic),
    )
    record = source.record.model_copy(
        update={
            "format": FORMAT,
            "question": evaluation.question_of(metrics, question.variant),
            "experiment": experiment,
            "data_fingerprint": dataset.fingerprint,
            "audit": audit(dataset),
            "adaptation": about,
        }
    )
    rows = dataset.rows[["image", "group", "label", *["patient"] * question.evaluation.per_patient]]
    with FinishedRun.locked(target.path) as folder:
        saved = saving.adapted_model(folds, final, components, folder)
        saving.save(folder, source, record, saved, evaluation.as_run_table(predictions, rows, saved.arm))
    return report(target.path)


def _local_images(
    source: FinishedRun, folds: list[SavedModel], network: Network, rows: pd.DataFrame
) -> "tuple[LocalImages, Components]":
    from dr_lab.models.components import Components

    table = rows[["image", "path"]].assign(error="")
    cache_of = feature_caches(source, folds, table)
    if not cache_of or (table.error != "").any():
        failed = [f"{row.image}: {row.error}" for row in table.itertuples() if row.error]
        raise ListedError({"Images that the model cannot take. List them in data.exclude": failed})
    slots = cache_of(network).ensure(np.arange(len(table)))
    components = Components.of(features := cache_of(network).table, slots[:, None])
    projected = components.project(features, slots).double().numpy()
    probabilities = np.mean(probabilities_of_folds(source, folds, cache_of, len(table)), 0)
    return LocalImages(rows.target.to_numpy(), pd.factorize(rows.group)[0], probabilities, projected), components


def _checked_output(path: Path) -> FinishedRun:
    """It may hold an earlier adaptation, but not a run or a user's own files."""
    folder = FinishedRun(path)
    is_ours = (path / "run.json").is_file() and "run.json" in folder.inventory.files and folder.record.adaptation
    if path.is_file() or (any(path.glob("[!.]*")) and not is_ours):
        raise DrLabError(f"--out: {path} holds other files. Name a new or empty folder.")
    return folder

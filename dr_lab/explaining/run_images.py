"""Finds a run's image files again, and makes sure that they are the ones that it scored."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from dr_lab.base.errors import DrLabError
from dr_lab.config.experiment import HELD_OUT, MAIN, TEST, Experiment
from dr_lab.config.loading import load_experiment
from dr_lab.config.paths import relative_to_roots
from dr_lab.config.sweep import expand_sweep
from dr_lab.data.experiment_data import ExperimentData, load_data
from dr_lab.run_folder.finished import FinishedRun
from dr_lab.run_folder.records import SavedModel
from dr_lab.standalone import Intensity

PLACES = ("data", "external", "also_train_on", "pretrain", "monitor", "sweep")
IF_MOVED = "If the data has moved, give its new place as data.root=PATH, or external.NAME.root=PATH."


@dataclass(frozen=True)
class RunImages:
    paths: dict[tuple[str, str], str]  # by the name of the data block, and the image's id
    intensity: Intensity
    has_test_split: bool  # if not, `test` may be the name of an external set

    def path_of(self, name: str, image: str) -> str | None:
        """`name` is a value of the column `set`, in the predictions or in the audit."""
        is_main = name == HELD_OUT or (name == TEST and self.has_test_split)
        return self.paths.get((MAIN if is_main else name, image))


def with_overrides(experiment: Experiment, overrides: Sequence[str]) -> Experiment:
    for key, equals, _ in (override.partition("=") for override in overrides):
        if equals and key != "DATA" and key.split(".")[0] not in PLACES:  # the loader knows what DATA= is meant for
            raise DrLabError(
                f"`explain` shows a finished run as it is, so it cannot change {key[:200]}. {IF_MOVED} "
                "To choose a model, use --strategy, --backbone and --seed."
            )
    return load_experiment(relative_to_roots(experiment.model_dump(mode="json")), overrides)


def find_images(
    folder: FinishedRun, experiment: Experiment, folds: list[SavedModel], scored: pd.DataFrame
) -> RunImages:
    """`scored` has the set and image of each row that needs its file."""
    record = folder.record
    size = next(spec.size for spec in record.backbones.values() if spec.library != "embeddings")
    digests, failure = {model.made_from.get("image files") for model in folds}, None
    for variant in expand_sweep(experiment).values():
        try:
            dataset = load_data(variant, size)
        except DrLabError as error:
            failure = failure or error
            continue
        # The digest of the files leaves the labels out, so they may have been corrected since.
        if dataset.files_digest in digests:
            images = _images_of(dataset, folder, list(dataset.manifests))
        elif digests == {None} and dataset.fingerprint == record.data_fingerprint:
            images = _images_of(dataset, folder, [MAIN])  # format 1 has no record of the other sets' files
            scored = scored[scored.set == HELD_OUT]
        else:
            continue
        if all(map(images.path_of, scored.set, scored.image)):
            return images
    if failure:
        raise DrLabError(f"`explain` needs the run's images, and could not read them. {IF_MOVED}\n{failure}")
    raise DrLabError(
        f"The images that were found are not those that {folder.path} scored: a file was changed, added, removed or "
        f"renamed since. {IF_MOVED} Otherwise restore the files, or run the experiment again."
    )


def _images_of(dataset: ExperimentData, folder: FinishedRun, sets: list[str]) -> RunImages:
    rows = pd.concat([dataset.duplicates, dataset.rows])  # a duplicate of another set's image is not among the rows
    paths = {(row.set, row.image): row.path for row in rows[rows.set.isin(sets)].itertuples()}
    return RunImages(paths, dataset.recipe.intensity, bool(folder.record.facts["test_images"]))

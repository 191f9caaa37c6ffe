"""The local clinic's labelled images, in the model's classes."""

from collections.abc import Iterable

from dr_lab.base.errors import DrLabError
from dr_lab.config.experiment import MAIN, Experiment
from dr_lab.config.loading import load_experiment
from dr_lab.data.experiment_data import ExperimentData, load_data
from dr_lab.run_folder.finished import PREDICTION_TABLES, FinishedRun
from dr_lab.standalone.steps import Size

FEWEST_PATIENTS, FEWEST_OF_A_SIDE = 15, 3
MOST_IMAGES = 20_000


def load_local_data(run: FinishedRun, overrides: Iterable[str], size: Size) -> tuple[Experiment, ExperimentData]:
    """With the run's experiment, in which these data take the place of its own."""
    for override in (x for x in overrides if not x.startswith(("data.", "data=")) or x.startswith("data.subgroups")):
        raise DrLabError(
            f"'{override}' is not a setting of adapt, which takes data.root and the other keys that read labels."
        )
    data, classes = load_experiment({"name": "adapt"}, overrides).data, run.record.question.classes
    own = {"classes": list(classes.names), "positive": list(classes.positive) or None, "ordinal": classes.ordinal}
    for key in (key for key, value in own.items() if getattr(data, key) not in (None, value)):
        raise DrLabError(f"data.{key} must be the model's, which is {own[key]}. Rename the local labels with data.map.")
    others: dict = {"external": {}, "also_train_on": {}, "pretrain": None, "monitor": None}
    experiment = run.experiment.model_copy(update=others | {"data": data.model_copy(update=own)})
    dataset = load_data(experiment, size)
    dataset.check_images({MAIN: data})
    _check_labels(dataset, were_classes_listed=bool(data.classes))
    _check_is_new(dataset, run)
    return experiment, dataset


def _check_labels(dataset: ExperimentData, were_classes_listed: bool) -> None:
    rows, classes = dataset.rows, dataset.classes
    if len(rows) > MOST_IMAGES:
        raise DrLabError(f"adapt takes up to {MOST_IMAGES:,} images. With {len(rows):,}, train a new model on them.")
    if rows.target.nunique() == 2 < len(classes) and classes.ordinal and not were_classes_listed:
        raise DrLabError(
            f"The local labels are only {' and '.join(sorted(set(rows.label)))}, which could mean disease or none. "
            f"adapt needs the model's grades. If they are those, add data.classes=[{', '.join(classes.names)}]."
        )
    sides = classes.is_positive[rows.target] if classes.positive else rows.target
    counts = rows.group.groupby(sides).nunique()
    if rows.group.nunique() < FEWEST_PATIENTS or (counts >= FEWEST_OF_A_SIDE).sum() < 2:
        raise DrLabError(
            f"adapt needs at least {FEWEST_PATIENTS} patients, with {FEWEST_OF_A_SIDE} who are positive and "
            f"{FEWEST_OF_A_SIDE} who are not, or as many in two classes. Label more than these {rows.group.nunique()}."
        )


def _check_is_new(dataset: ExperimentData, run: FinishedRun) -> None:
    """A run keeps no images, so this knows its training images only by their ids and labels."""
    trained = {
        pair
        for name in PREDICTION_TABLES[1:]
        for pair in run.table(name)[["image", "label"]].drop_duplicates().itertuples(index=False)
    }
    seen = sum(pair in trained for pair in dataset.rows[["image", "label"]].itertuples(index=False))
    if seen > 0.9 * len(dataset.rows):
        raise DrLabError(
            f"{seen:,} of these images have the id and the label of one that the run was trained on. Give images that "
            "the model has not seen. If the ids are equal only by chance, rename the files."
        )

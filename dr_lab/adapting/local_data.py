"""The local clinic's labelled images, in the model's classes."""

from collections.abc import Sequence

from dr_lab.analysis.decisions import check_evaluation
from dr_lab.analysis.metrics import Metrics
from dr_lab.base.errors import DrLabError, ListedError
from dr_lab.config.experiment import MAIN, Experiment
from dr_lab.config.loading import load_experiment
from dr_lab.data.experiment_data import ExperimentData, load_data
from dr_lab.run_folder.finished import PREDICTION_TABLES, TRAINED_FILES, FinishedRun
from dr_lab.standalone.steps import Size

FEWEST_PATIENTS, FEWEST_OF_A_SIDE = 15, 3
MOST_IMAGES = 20_000
TARGETS = tuple(f"evaluation.decision.{key}" for key in ("sensitivity", "specificity", "confidence"))


def load_local_data(run: FinishedRun, overrides: Sequence[str], size: Size) -> tuple[Experiment, ExperimentData]:
    """With the run's experiment, in which these data take the place of its own."""
    for override in (x for x in overrides if not x.startswith(("data.", "data=", *TARGETS)) or "subgroups=" in x):
        raise DrLabError(
            f"'{override}' is not a setting of adapt. It takes data.root, the other keys that read labels, and "
            f"{', '.join(TARGETS)}."
        )
    evaluation, classes = run.record.question.evaluation, run.record.question.classes
    aim = {} if any(x.startswith(TARGETS[:2]) for x in overrides) else evaluation.decision.model_dump(exclude_none=True)
    given = load_experiment({"name": "adapt", "evaluation": {"decision": aim}}, overrides)
    data, evaluation = given.data, evaluation.model_copy(update={"decision": given.evaluation.decision})
    check_evaluation(Metrics(classes, evaluation))
    own = {"classes": list(classes.names), "positive": list(classes.positive) or None, "ordinal": classes.ordinal}
    for key in (key for key, value in own.items() if getattr(data, key) not in (None, value)):
        raise DrLabError(f"data.{key} must be the model's, which is {own[key]}. Rename the local labels with data.map.")
    others: dict = {"external": {}, "also_train_on": {}, "pretrain": None, "monitor": None, "evaluation": evaluation}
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
    """A run keeps no images. It has their ids and labels, and may have the digests of their files."""
    if TRAINED_FILES in run.inventory.files:
        rows = dataset.rows
        if same := rows.image[rows.key.isin(run.table(TRAINED_FILES).key)].tolist():
            raise ListedError({"Images that the run was trained on. Give others, or list these in data.exclude": same})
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

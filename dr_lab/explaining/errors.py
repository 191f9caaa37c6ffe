"""The images that a model got wrong, from the worst down."""

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import CELL, Question, numbers_of, probabilities_of
from dr_lab.base.classes import Classes
from dr_lab.collecting.prediction_tables import ALL_FOLDS
from dr_lab.config.experiment import HELD_OUT
from dr_lab.run_folder.fold_ensemble import ensemble_members, ensemble_prediction
from dr_lab.run_folder.records import SavedModel
from dr_lab.standalone.decisions import recalibrated

MISSED, FALSE_ALARM, OTHER_CLASS = KINDS = "missed positive", "false alarm", "other class"


def classes_of_set(question: Question, name: str) -> tuple[Classes, np.ndarray]:
    """The classes that a set is labelled with, and for each of the model's, its number among them."""
    if not (two := question.two_label_sets.get(name)):
        return question.classes, np.arange(len(question.classes))
    return two.classes, two.numbers_of(question.classes)


def sides_of(question: Question, name: str, prediction: str, label: str) -> tuple[np.ndarray, np.ndarray]:
    """Which of the model's classes speak for an error's prediction, and which for its label."""
    classes, into = classes_of_set(question, name)
    from_prediction, from_label = (abs(into - classes.names.index(one)) for one in (prediction, label))
    if classes.ordinal:  # a grade is decided by cut points, so its own probability may be next to nothing
        return from_prediction < from_label, from_label < from_prediction
    return from_prediction == 0, from_label == 0


def deciding_models(folds: list[SavedModel], fold: int, how: str | None) -> list[SavedModel]:
    """The models behind a row of the errors. `how` is the run's `inference.folds`."""
    return ensemble_members(folds, how) if fold == ALL_FOLDS else [model for model in folds if model.fold == fold]


def judged_images(
    predictions: pd.DataFrame, folds: list[SavedModel], question: Question, how: str | None
) -> pd.DataFrame:
    """A row for each scored image, with the worst errors of each set first. `kind` is empty where it is no error.

    A held-out image is judged by the fold that held it out. Any other is judged by the folds together, as in `predict`.
    """
    names = [HELD_OUT]
    if len({model.made_from.get("image files") for model in folds}) == 1:  # a sweep's best folds may differ in them
        names += [name for name in predictions.set.unique() if name != HELD_OUT and ":" not in name]
    tables = []
    for name in names:
        cells, blocks = dict(iter(predictions[predictions.set == name].groupby(CELL, observed=True))), []
        for fold in [model.fold for model in folds] if name == HELD_OUT else [ALL_FOLDS]:
            models = deciding_models(folds, fold, how)
            keys = [(*model.arm, model.seed, model.fold) for model in models]
            if keys[0] in cells:  # the set may be another variant's
                blocks.append(_judged([cells[key] for key in keys], models, question, name).assign(fold=fold))
        if blocks:
            tables.append(pd.concat(blocks).sort_values(["apart", "p_label", "image"], ascending=[False, True, True]))
    columns = ["set", "image", "group", "fold", "label", "prediction", "kind", "p_label", "p_prediction"]
    return pd.concat(tables, ignore_index=True)[columns]


def _judged(each: list[pd.DataFrame], models: list[SavedModel], question: Question, name: str) -> pd.DataFrame:
    rows, (classes, into) = each[0], classes_of_set(question, name)
    raw = [probabilities_of(one, question.classes) for one in each]
    fitted = [recalibrated(x, np.array(model.calibration)) for x, model in zip(raw, models, strict=True)]
    calibrated = np.mean(fitted, 0) @ np.eye(len(classes))[into]
    labels, decided = numbers_of(rows.label, classes), into[ensemble_prediction(models, raw, question.classes)[1]]
    is_ill, is_flagged, every = classes.is_positive[labels], classes.is_positive[decided], np.arange(len(rows))
    return pd.DataFrame(
        {
            "set": name,
            **{column: rows[column].to_numpy(str) for column in ("image", "group", "label")},
            "prediction": np.array(classes.names)[decided],
            "kind": np.select(
                [labels == decided, is_ill > is_flagged, is_ill < is_flagged], ["", *KINDS[:2]], OTHER_CLASS
            ),
            "p_label": calibrated[every, labels],
            "p_prediction": calibrated[every, decided],
            "apart": abs(labels - decided) if classes.ordinal else labels != decided,
        }
    )


def worst_of_each_kind(errors: pd.DataFrame, count: int) -> pd.DataFrame:
    """The kinds take turns, or a rare class's misses, which always look the least probable, would fill the page."""
    return errors.iloc[np.sort(np.argsort(errors.groupby("kind").cumcount().to_numpy(), kind="stable")[:count])]

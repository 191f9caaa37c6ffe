"""Labels that deserve a second reading: those that the models doubt, and those on which duplicates disagree."""

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import CELL, Question, numbers_of, probabilities_of
from dr_lab.config.experiment import HELD_OUT, MAIN
from dr_lab.run_folder.records import SavedModel
from dr_lab.standalone.decisions import recalibrated

LEAST_AGREEMENT = 0.8
MOST_SUPPORT = 0.5
DOUBTED, CONFLICT = "models disagree", "duplicates disagree"


def doubted_labels(predictions: pd.DataFrame, models: list[SavedModel], question: Question) -> pd.DataFrame:
    """From the most doubtful down, by the recalibrated held-out probabilities of every arm and seed.

    As in confident learning, a label's probability is measured against the mean for images with that label.
    Otherwise the list would be the rare classes, whose probabilities are all low.
    """
    classes = question.classes
    rows = predictions[(predictions.set == HELD_OUT) & (predictions.variant == question.variant)]
    calibrations = {(*model.arm, model.seed, model.fold): np.array(model.calibration) for model in models}
    each = probabilities_of(rows, classes).copy()
    for cell, members in rows.groupby(CELL, observed=True).indices.items():
        each[members] = recalibrated(each[members], calibrations[cell])

    image, first = pd.factorize(rows.image)[0], rows.drop_duplicates("image")
    labels, mean = numbers_of(first.label, classes), pd.DataFrame(each).groupby(image).mean().to_numpy()
    suggested, every = mean.argmax(1), np.arange(len(rows))
    prefers = pd.Series(each[every, suggested[image]] > each[every, labels[image]]).groupby(image)
    table = pd.DataFrame(
        {
            "set": MAIN,
            **{column: first[column].to_numpy(str) for column in ("image", "label")},
            "reason": DOUBTED,
            "suggested": np.array(classes.names)[suggested],
            "p_label": mean[np.arange(len(first)), labels],
            "p_suggested": mean.max(1),
            "agreeing": prefers.sum().astype("Int64"),
            "models": prefers.size().astype("Int64"),
        }
    )
    table["usual_p_label"] = table.groupby("label").p_label.transform("mean")
    support = table.p_label / table.usual_p_label
    is_doubted = (support < MOST_SUPPORT) & (prefers.mean() >= LEAST_AGREEMENT)
    return table.loc[support[is_doubted].sort_values(kind="stable").index]


def conflicting_duplicates(duplicates: pd.DataFrame) -> pd.DataFrame:
    """`duplicates` is the audit's list. Files with the same number in `picture` show one photograph."""
    rows = duplicates[duplicates.conflict.astype(bool)].astype(dict.fromkeys(("set", "image", "label"), "str"))
    return rows[["set", "image", "label"]].assign(reason=CONFLICT, picture=rows.picture.astype("Int64"))

"""How well the label can be told without looking at the anatomy."""

import numpy as np

from dr_lab.analysis.metrics import Metrics
from dr_lab.base.classes import Classes
from dr_lab.config.evaluation import Evaluation
from dr_lab.data.splits import stratified_group_split

MOST_IMAGES = 4000
FOLDS = 3


def find_shortcuts(facts: np.ndarray, labels: np.ndarray, groups: np.ndarray, classes: Classes) -> list[dict]:
    """Scores a forest on each cue alone, by grouped cross-validation."""
    from sklearn.ensemble import ExtraTreesClassifier

    size = facts["size"].astype(float)
    cues = {("size", "before"): np.column_stack([size, size[:, 0] / size[:, 1]])}
    for cue in ("outline", "border"):
        cues |= {(cue, when): facts[cue][:, index] for index, when in enumerate(("before", "after"))}
    fold_of = stratified_group_split(labels, groups, [1] * FOLDS, np.random.default_rng(0))
    metrics, found = Metrics(classes, Evaluation()), []
    wanted = "kappa", "positive_auc" if classes.positive else "auc"
    for (cue, when), features in cues.items():
        scores = []
        for held_out in (fold_of == fold for fold in range(FOLDS)):
            forest = ExtraTreesClassifier(30, min_samples_leaf=5, random_state=0).fit(
                features[~held_out], labels[~held_out]
            )
            probabilities = np.zeros((held_out.sum(), len(classes)))
            probabilities[:, forest.classes_] = forest.predict_proba(features[held_out])
            scores.append(metrics.of(labels[held_out], probabilities, probabilities.argmax(1), wanted))
        found.append(
            {"cue": cue, "when": when} | {name: float(np.mean([s[name] for s in scores])) for name in scores[0]}
        )
    return found

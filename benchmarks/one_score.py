"""Shows with scikit-learn's models alone what it costs in macro AUC to describe all grades by a single score."""

import argparse

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold

from benchmarks.frozen_features import features_of


def probabilities(x, y, train):
    """Of each grade for every image, by each model."""
    plain = LogisticRegression(C=10 / (x**2).sum(1).mean(), max_iter=1000).fit(x[train], y[train]).predict_proba(x)
    scores = {
        "that, reduced to its expected grade": plain @ np.arange(plain.shape[1]),
        "one linear score": RidgeCV(np.logspace(-1, 5, 13)).fit(x[train], y[train]).predict(x),
    }
    return {"a linear score for each grade": plain} | {
        name: LogisticRegression().fit(score[train, None], y[train]).predict_proba(score[:, None])
        for name, score in scores.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    x, variant = features_of(arguments.experiment, arguments.overrides)
    y, folds = variant.labels, StratifiedGroupKFold(5, shuffle=True, random_state=0)
    aucs = pd.DataFrame(
        {name: roc_auc_score(y[test], p[test], multi_class="ovr") for name, p in probabilities(x, y, train).items()}
        for train, test in folds.split(x, y, variant.dataset.rows.group)
    )
    print(aucs.mean().round(3).to_string())


if __name__ == "__main__":
    main()

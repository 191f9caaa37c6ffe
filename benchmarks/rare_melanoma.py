"""Plain training and class weights with 15 melanomas to train on: `python -m benchmarks.rare_melanoma HAM10000_FOLDER`.

In each of 15 draws, half of the lesions are held out. The other half trains, with all but 15 of its melanomas removed.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import dr_lab

DRAWS, MELANOMAS = 15, 15


def labels_of(table, rng):
    lesions = table.lesion_id.unique()
    is_test = table.lesion_id.isin(rng.permutation(lesions)[: len(lesions) // 2])
    is_melanoma = table.dx == "mel"
    kept = rng.choice(table.index[is_melanoma & ~is_test], MELANOMAS, replace=False)
    labels = table[["image_id", "lesion_id"]].assign(label=is_melanoma * 1, subset=np.where(is_test, "test", "train"))
    return labels[is_test | ~is_melanoma | table.index.isin(kept)]


def main(root):
    table, found = pd.read_csv(next(Path(root).rglob("HAM10000_metadata*"))), []
    for draw in range(DRAWS):
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            labels_of(table, np.random.default_rng(draw)).to_csv(f"{scratch}/labels.csv", index=False)
            experiment = {
                "data": {"root": root, "labels": f"{scratch}/labels.csv", "split": "subset", "duplicates": "exact"},
                "preprocess": {"size": 160},
                "backbones": ["efficientnet_b0"],
                "strategies": ["class_weights"],
                "evaluation": {"seeds": [draw]},
                "wandb": {"mode": "disabled"},
            }
            for solver in ("exact", "gradient"):
                results = dr_lab.run(experiment, f"training.solver={solver}", f"output={scratch}/{solver}")
                found.append(results.summary.assign(solver=solver))
    scores = pd.concat(found).query("decision == 'tuned' and metric in ['balanced_accuracy', 'auc']")
    print(scores.groupby(["metric", "solver", "strategy"]).value.agg(["mean", "sem"]).round(3))


if __name__ == "__main__":
    main(sys.argv[1])

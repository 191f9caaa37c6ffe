"""Whether the intervals of `dr-lab adapt` cover the truth, on synthetic clinics.

    python -m benchmarks.local_labels [clinics]

The truth is the kappa of the saved model on 20,000 new images of the same clinic.
"""

import sys

import numpy as np
import pandas as pd
from scipy.special import softmax

from dr_lab.adapting import evaluation
from dr_lab.analysis.adaptation import Adaptation, LocalImages, adapt
from dr_lab.analysis.comparison import Arm, compare
from dr_lab.analysis.decisions import Tuning
from dr_lab.analysis.metrics import Metrics
from dr_lab.base.classes import Classes
from dr_lab.config.evaluation import Evaluation
from dr_lab.run_folder.records import ADAPTED

KAPPA = Metrics(Classes(("0", "1", "2"), ("1", "2"), True), Evaluation(metric="kappa"))
AS_TRAINED = Tuning(np.array([1.0, 0, 0, 0]), np.array([0.6, 1.4]))
ARM = Arm("", "synthetic", ADAPTED)
CLINICS = {"unchanged": {}, "graded too low": {"shift": -0.9}, "glare": {"glare": 1.0}}


def clinic(count: int, seed: int = 0, shift: float = 0, glare: float = 0) -> LocalImages:
    """The model's score is the grade plus noise. `glare` is a further error, which the first feature shows."""
    rng = np.random.default_rng(seed)
    labels, features = rng.choice(3, count, p=[0.5, 0.3, 0.2]), rng.normal(size=(count, 6))
    score = labels + rng.normal(0, 0.5, count) + shift + glare * features[:, 0]
    logits = np.log([0.5, 0.3, 0.2]) - 2 * (score[:, None] - np.arange(3)) ** 2
    return LocalImages(labels, np.arange(count) // 2, softmax(logits, 1), features)


def trial(images: LocalImages, new: LocalImages) -> dict[str, float]:
    before, after = (
        KAPPA.of(new.labels, *model.predict(new, KAPPA)[::2], ["kappa"])["kappa"]
        for model in (Adaptation(AS_TRAINED), adapt(images, AS_TRAINED, KAPPA))
    )
    rows = pd.DataFrame({"image": range(len(images.labels)), "group": images.groups, "label": images.labels})
    table = evaluation.as_run_table(evaluation.cross_fitted(images, AS_TRAINED, KAPPA), rows.astype(str), ARM)
    found = compare(table.reset_index(drop=True), {}, evaluation.question_of(KAPPA, ARM.variant))
    score, gain = (found.rows_of(x, ARM).loc["kappa"] for x in (found.summary, found.verdicts))
    return {
        "true gain": after - before,
        "bias of the score": score.value - after,
        "score covered": score.low <= after <= score.high,
        "gain covered": gain.low <= after - before <= gain.high,
        "wrong verdict": gain.verdict == ("worse" if after > before else "better"),
    }


def main(repeats: int = 100) -> None:
    results = {}
    for name, change in CLINICS.items():
        new = clinic(20_000, repeats, **change)
        for labels in (50, 150):
            trials = [trial(clinic(labels, seed, **change), new) for seed in range(repeats)]
            results[name, labels] = pd.DataFrame(trials).mean()
    print(pd.DataFrame(results).T.round(3).to_string())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

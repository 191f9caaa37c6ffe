"""All that is ever sent to W&B is built here, or is an epoch's metrics."""

from typing import Any

import numpy as np
import pandas as pd

from dr_lab.analysis.decisions import decide
from dr_lab.analysis.formulas import confusion_matrices
from dr_lab.analysis.metrics import Metrics
from dr_lab.config.experiment import Experiment

HEADLINE = ("kappa", "auc", "sensitivity", "specificity", "ppv", "npv", "f1", "mcc", "accuracy", "balanced_accuracy")
MOST_TABLE_ROWS = 10_000  # W&B's own limit
GRID = np.linspace(0, 1, 51)


def settings(experiment: Experiment) -> dict[str, Any]:
    """A list of what may go, so that a new key holding a path stays at home."""
    config = experiment.model_dump(mode="json", include={"head", "training", "inference", "evaluation", "preprocess"})
    data = experiment.data
    return config | {"experiment": experiment.name, "classes": data.classes, "positive": data.positive}


def held_out(labels: np.ndarray, probabilities: np.ndarray, rule: np.ndarray, metrics: Metrics) -> dict[str, Any]:
    import wandb

    classes, tuned = metrics.classes, decide(probabilities, rule, metrics.classes)
    logged: dict[str, Any] = {"held_out/prevalence": classes.is_positive[labels].mean()} if classes.positive else {}
    wanted = (*map(metrics.rate, HEADLINE), "log_loss", str(metrics.evaluation.metric))
    for decision, decided in (("argmax", probabilities.argmax(1)), ("tuned", tuned)):
        values = metrics.of(labels, probabilities, decided, wanted)
        logged |= {f"held_out/{decision}/{name}": value for name, value in values.items()}

    counts = confusion_matrices(labels, tuned, len(classes))[0]
    cells = [
        [true, said, int(counts[i, j])] for i, true in enumerate(classes.names) for j, said in enumerate(classes.names)
    ]
    columns: list[Any] = ["Actual", "Predicted", "nPredictions"]
    logged["confusion_matrix"] = wandb.plot_table(
        "wandb/confusion_matrix/v1", wandb.Table(columns, cells), {c: c for c in columns}, {"title": "Held out, tuned"}
    )
    if (curves := metrics.mean_curves(labels, probabilities, GRID)) is not None:
        axes = {"roc": ["1 - specificity", "sensitivity"], "pr": ["sensitivity", "ppv"]}
        for (name, (x, y)), curve in zip(axes.items(), curves, strict=True):
            table = wandb.Table([x, y], np.column_stack([GRID, curve]).tolist())
            logged[name] = wandb.plot.line(table, x, y, title=f"{name.upper()}, held out")
    return logged


def tables(summary: pd.DataFrame, verdicts: pd.DataFrame) -> dict[str, Any]:
    import wandb

    chosen = {*HEADLINE, "score", "log_loss", *verdicts.metric[verdicts.family == "primary"]}
    if not summary.positive.any():
        chosen |= {f"macro_{name}" for name in HEADLINE}
    logged = {}
    for name, table in (("comparison", summary), ("verdicts", verdicts)):
        table = table[table.metric.isin(chosen)].reset_index(drop=True)
        for start in range(0, len(table), MOST_TABLE_ROWS):
            suffix = f"_{start // MOST_TABLE_ROWS + 1}" if start else ""
            logged[name + suffix] = wandb.Table(dataframe=table[start : start + MOST_TABLE_ROWS].astype(object))
    return logged

"""How the report spells names and numbers."""

import numpy as np

from dr_lab.analysis.scoring import Scores

_WORDS = {"auc": "AUC", "ppv": "PPV", "npv": "NPV", "mcc": "MCC", "f1": "F1", "brier": "Brier score"}


def metric_name(metric: str) -> str:
    name, bracket, scope = metric.partition("[")
    return " ".join(_WORDS.get(word, word) for word in name.split("_")) + bracket + scope


def positive_set(scores: Scores) -> str:
    if positive := scores.metrics.classes.positive:
        return f"Positive: {', '.join(positive)} (prevalence {scores.prevalence:.1%})"
    return "No class is positive, so macro rates are means over the classes"


def number(value: float, signed: bool = False) -> str:
    return "undefined" if np.isnan(value) else format(value, "+z.3f" if signed else "z.3f").replace("-", "−")


def first_of(words: list[str], most: int) -> list[str]:
    return words if len(words) <= most else [*words[: most - 1], f"{len(words) - most + 1} more"]


def listed(words: list[str]) -> str:
    words = first_of(words, 6)
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))

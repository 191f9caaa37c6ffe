"""How the report spells names and numbers."""

import numpy as np

_WORDS = {"auc": "AUC", "ppv": "PPV", "npv": "NPV", "mcc": "MCC", "f1": "F1", "brier": "Brier score"}


def metric_name(metric: str) -> str:
    name, bracket, scope = metric.partition("[")
    return " ".join(_WORDS.get(word, word) for word in name.split("_")) + bracket + scope


def number(value: float, signed: bool = False) -> str:
    return "undefined" if np.isnan(value) else f"{value:{'+' * signed}.3f}".replace("-", "−")


def listed(words: list[str]) -> str:
    words = words if len(words) <= 6 else [*words[:5], f"{len(words) - 5} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))

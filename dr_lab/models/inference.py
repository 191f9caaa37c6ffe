"""Evaluates a saved model. A run and `dr-lab predict` both get their probabilities here."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from dr_lab.models.features import FeatureBank
from dr_lab.models.heads import Head
from dr_lab.models.spec import Model, Network

TIE_BREAK = 1e-3
ROWS_AT_ONCE = 16_384


def probabilities(
    model: Model, rows: np.ndarray, bank_of: Callable[[Network], FeatureBank], weights_at: Callable[[str], Path]
) -> np.ndarray:
    if isinstance(model, Network):
        head, bank = Head.load(weights_at(model.head)), bank_of(model)
        chunks = np.split(rows, range(ROWS_AT_ONCE, len(rows), ROWS_AT_ONCE))
        flips = ["", *model.inference.flips]
        views = np.stack([np.vstack([head.probabilities(bank.of(chunk, flip)) for chunk in chunks]) for flip in flips])
        if model.inference.average == "votes":  # a trace of the probabilities keeps equal votes in order
            views = (1 - TIE_BREAK) * np.eye(views.shape[2])[views.argmax(2)] + TIE_BREAK * views
        return views.mean(0)
    members = [
        np.pad(probabilities(member, rows, bank_of, weights_at), ((0, 0), (0, 1)), constant_values=1)[:, columns]
        for member, columns in zip(model.members, model.columns, strict=True)
    ]
    return np.prod(members, 0) if model.how == "product" else np.average(members, 0, model.weights)

"""Imbalance strategies. Importing a module here registers its parts."""

from dr_lab.data.sampler import Draw
from dr_lab.strategies import copies, costs, ensembles, losses, mixup, outputs, resampling, sampling, svm  # noqa: F401
from dr_lab.strategies.parts import (
    PARTS,
    Context,
    Correction,
    Cost,
    Ensemble,
    Loss,
    Member,
    Mixing,
    Part,
    Refit,
    Resampling,
    Retraining,
    Rows,
    Sampling,
    Start,
    cross_entropy,
    register,
    weighted,
)
from dr_lab.strategies.strategy import Strategy

__all__ = [
    "PARTS",
    "Context",
    "Correction",
    "Cost",
    "Draw",
    "Ensemble",
    "Loss",
    "Member",
    "Mixing",
    "Part",
    "Refit",
    "Resampling",
    "Retraining",
    "Rows",
    "Sampling",
    "Start",
    "Strategy",
    "cross_entropy",
    "register",
    "weighted",
]

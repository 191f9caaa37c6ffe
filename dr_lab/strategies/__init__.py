"""Imbalance strategies. Importing a module here registers its parts."""

from dr_lab.base.classes import Classes
from dr_lab.data.draws import Draw
from dr_lab.strategies import augmented_copies, costs, ensembles, losses, mixup, outputs, resampling, sampling, svm  # noqa: F401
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
from dr_lab.strategies.strategy import ImbalanceStrategy

__all__ = [
    "PARTS",
    "Classes",
    "Context",
    "Correction",
    "Cost",
    "Draw",
    "Ensemble",
    "ImbalanceStrategy",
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
    "cross_entropy",
    "register",
    "weighted",
]

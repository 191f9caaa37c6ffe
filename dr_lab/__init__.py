"""dr-lab: which class-imbalance strategy is really better on your medical images?"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from dr_lab.base.errors import DrLabError

if TYPE_CHECKING:
    from dr_lab.commands.adapt import adapt
    from dr_lab.commands.doctor import doctor
    from dr_lab.commands.explain import explain
    from dr_lab.commands.export import export
    from dr_lab.commands.inspect import inspect
    from dr_lab.commands.lightning import lightning
    from dr_lab.commands.load_model import load_model
    from dr_lab.commands.plan import plan
    from dr_lab.commands.predict import predict
    from dr_lab.commands.report import report
    from dr_lab.commands.run import run
    from dr_lab.commands.score import score
    from dr_lab.commands.status import status
    from dr_lab.commands.sweep import sweep
    from dr_lab.commands.sync import sync
    from dr_lab.models.backbones.own import register_backbone
    from dr_lab.models.module import Classifier

# By default PyTorch's threads spin for so long that one other busy process on the same cores slows a run
# tenfold. The setting is read when torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")

__all__ = [
    "Classifier",
    "DrLabError",
    "adapt",
    "doctor",
    "explain",
    "export",
    "inspect",
    "lightning",
    "load_model",
    "plan",
    "predict",
    "register_backbone",
    "report",
    "run",
    "score",
    "status",
    "sweep",
    "sync",
]
_NOT_COMMANDS = {"Classifier": "dr_lab.models.module", "register_backbone": "dr_lab.models.backbones.own"}


def __getattr__(name: str) -> Any:
    """Imports a command when it is first used, so that `import dr_lab` stays quick."""
    if name not in __all__:
        raise AttributeError(f"module 'dr_lab' has no attribute '{name}'")
    return getattr(import_module(_NOT_COMMANDS.get(name, f"dr_lab.commands.{name}")), name)

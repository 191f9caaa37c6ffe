"""dr-lab: which class-imbalance strategy is really better on your medical images?"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from dr_lab.errors import DrLabError

if TYPE_CHECKING:
    from dr_lab.commands.lightning import lightning
    from dr_lab.commands.look import inspect, plan, status
    from dr_lab.commands.predict import predict
    from dr_lab.commands.run import report, run, sweep

# By default PyTorch's threads spin for so long that one other busy process on the same cores slows a run
# tenfold. The setting is read when torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")

__all__ = ["DrLabError", "inspect", "lightning", "plan", "predict", "report", "run", "status", "sweep"]

_COMMANDS = {"lightning": "lightning", "predict": "predict"}
_COMMANDS |= dict.fromkeys(("inspect", "plan", "status"), "look") | dict.fromkeys(("report", "run", "sweep"), "run")


def __getattr__(name: str) -> Any:
    """Imports a command when it is first used, so that `import dr_lab` stays quick."""
    if name not in _COMMANDS:
        raise AttributeError(f"module 'dr_lab' has no attribute '{name}'")
    return getattr(import_module(f"dr_lab.commands.{_COMMANDS[name]}"), name)

"""A sweep under W&B's agents. They choose only which variant runs next; results still land in the run folder."""

import os
import shlex
from pathlib import Path

import numpy as np
import yaml

from dr_lab.analysis.registry import metric_of
from dr_lab.base.checksums import read_record
from dr_lab.base.errors import DrLabError
from dr_lab.collecting.cell_results import CellResult
from dr_lab.launch.worker_args import WorkerArgs
from dr_lab.planning.plan import Cell, Plan
from dr_lab.run_folder.finished import FinishedRun
from dr_lab.tracking import payloads
from dr_lab.tracking.tracker import PRIVATE, settled_mode

SWEEP_VARIABLE = "DR_LAB_SWEEP"
_AGENT_VARIABLES = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")


def write_sweep_file(plan: Plan) -> str:
    """Gives the commands that start the sweep. The file names variants by number, so that no path is uploaded."""
    metric, path = str(plan.first.experiment.evaluation.metric), plan.folder.path / "wandb_sweep.yaml"
    sweep = {
        "name": plan.experiment.name,
        "project": plan.experiment.wandb.project,
        "method": "grid",
        "metric": {
            "name": f"validation/{metric}",
            "goal": "maximize" if metric_of(metric).higher_is_better else "minimize",
        },
        "parameters": {"number": {"values": list(range(len(plan.variants)))}},
        "command": ["dr-lab", "agent", "${args}"],
    }
    with FinishedRun.locked(plan.folder.path) as folder:
        folder.inventory.write_text(path.name, yaml.safe_dump(sweep, sort_keys=False))
    arguments = WorkerArgs(experiment=plan.experiment, keys=[]).save()
    return f"wandb sweep {shlex.quote(str(path))}\n{SWEEP_VARIABLE}={shlex.quote(str(arguments))} wandb agent SWEEP_ID"


def agent_args() -> tuple[WorkerArgs, dict[str, str]]:
    """Also takes the agent's run out of the environment, or every cell would log into it."""
    path = Path(os.environ.get(SWEEP_VARIABLE, ""))
    if not path.is_file():
        raise DrLabError(
            f"{SWEEP_VARIABLE} names no sweep. `dr-lab sweep EXPERIMENT --wandb` prints the agent's command."
        )
    return read_record(path, WorkerArgs), {n: os.environ.pop(n) for n in _AGENT_VARIABLES if n in os.environ}


def log_objective(plan: Plan, cells: list[Cell], agent: dict[str, str]) -> None:
    import wandb

    variant, results = cells[0].variant, [CellResult.load(cell, plan.folder) for cell in cells]
    metric = str(variant.experiment.evaluation.metric)
    value = metric_of(metric).sign * np.mean([result.validation_score() for result in results])
    private = PRIVATE | {"sweep_id": agent.get("WANDB_SWEEP_ID"), "mode": settled_mode(plan.experiment.wandb.mode)}
    with wandb.init(
        id=agent.get("WANDB_RUN_ID"),
        project=plan.experiment.wandb.project,
        job_type="variant",
        dir=plan.folder.path,
        config=payloads.settings(variant.experiment) | {"variant": cells[0].id.variant},
        reinit="create_new",
        settings=wandb.Settings(**private),
    ) as run:
        run.log({f"validation/{metric}": value})

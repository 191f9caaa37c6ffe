"""A sweep under W&B's agents. They choose only which variant runs next; results still land in the run folder."""

import os
import shlex
from pathlib import Path

import numpy as np
import yaml

from dr_lab.analysis.decisions import validation_score
from dr_lab.analysis.metrics import direction
from dr_lab.base.checksums import read_record
from dr_lab.base.errors import DrLabError
from dr_lab.collecting.outcomes import Outcome
from dr_lab.config.experiment import VALIDATION
from dr_lab.launch.ticket import Ticket
from dr_lab.planning.plan import Cell, Plan
from dr_lab.run_folder.finished import FinishedRun
from dr_lab.tracking import payloads
from dr_lab.tracking.tracker import PRIVATE, settled_mode

TICKET_VARIABLE = "DR_LAB_SWEEP"
_AGENT_VARIABLES = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")


def write_sweep_file(plan: Plan) -> str:
    """Gives the commands that start the sweep. The file names variants by number, since paths stay at home."""
    metric, path = str(plan.first.experiment.evaluation.metric), plan.folder.path / "wandb_sweep.yaml"
    sweep = {
        "name": plan.experiment.name,
        "project": plan.experiment.wandb.project,
        "method": "grid",
        "metric": {"name": f"validation/{metric}", "goal": "maximize" if direction(metric) > 0 else "minimize"},
        "parameters": {"number": {"values": list(range(len(plan.studies)))}},
        "command": ["dr-lab", "agent", "${args}"],
    }
    with FinishedRun.locked(plan.folder.path) as folder:
        folder.inventory.write_text(path.name, yaml.safe_dump(sweep, sort_keys=False))
    ticket = Ticket(experiment=plan.experiment, keys=[]).save()
    return f"wandb sweep {shlex.quote(str(path))}\n{TICKET_VARIABLE}={shlex.quote(str(ticket))} wandb agent SWEEP_ID"


def agent_ticket() -> tuple[Ticket, dict[str, str]]:
    """Also takes the agent's own run out of the environment, or every cell would log into it."""
    path = Path(os.environ.get(TICKET_VARIABLE, ""))
    if not path.is_file():
        raise DrLabError(
            f"{TICKET_VARIABLE} names no sweep. `dr-lab sweep EXPERIMENT --wandb` prints the agent's command."
        )
    return read_record(path, Ticket), {n: os.environ.pop(n) for n in _AGENT_VARIABLES if n in os.environ}


def log_objective(plan: Plan, cells: list[Cell], agent: dict[str, str]) -> None:
    import wandb

    study, outcomes = cells[0].study, [Outcome.load(cell, plan.folder) for cell in cells]
    metric = str(study.experiment.evaluation.metric)
    value = direction(metric) * np.mean([validation_score(*x.on(VALIDATION), study.metrics) for x in outcomes])
    private = PRIVATE | {"sweep_id": agent.get("WANDB_SWEEP_ID"), "mode": settled_mode(plan.experiment.wandb.mode)}
    with wandb.init(
        id=agent.get("WANDB_RUN_ID"),
        project=plan.experiment.wandb.project,
        job_type="variant",
        dir=plan.folder.path,
        config=payloads.settings(study.experiment) | {"variant": cells[0].place.variant},
        reinit="create_new",
        settings=wandb.Settings(**private),
    ) as run:
        run.log({f"validation/{metric}": value})

"""`status`: how far a launch has come."""

from collections import Counter
from pathlib import Path

import pandas as pd

from dr_lab.analysis.comparison import ARM
from dr_lab.base import distributed
from dr_lab.base.console import say, show_table
from dr_lab.base.errors import DamagedFileError, DrLabError
from dr_lab.base.inventory import is_run_folder
from dr_lab.launch.slurm import queued_jobs, submitted_jobs
from dr_lab.run_folder.folder import RunFolder
from dr_lab.run_folder.records import CellId


def status(run_dir: str | Path) -> pd.DataFrame:
    """Shows how far the latest launch in a run folder has come.

    Args:
        run_dir: The run folder.

    Returns:
        A DataFrame with a row for each cell. Its `state` is done, running, waiting or failed, and a failed cell
        has a `cause` and a `log`.

    Example:
        >>> import dr_lab
        >>> folder = dr_lab.run("quick").path
        data: 300 images ...
        >>> set(dr_lab.status(folder).state)
        <BLANKLINE>
        ...
        {'done'}
    """
    folder = RunFolder(Path(run_dir))
    if not (launched := folder.launched_cells()):
        if (folder.path / "cells").is_dir() and is_run_folder(folder.path):
            raise DamagedFileError(folder.path / "work" / "plan.json", "Launch the experiment again to rewrite it.")
        raise DrLabError(f"Nothing has been launched in {folder.path}. Give the run folder, such as runs/demo.")
    jobs = submitted_jobs(folder)
    queue = queued_jobs() if jobs else {}
    cells = pd.DataFrame([cell.model_dump() | _state(folder, cell.key, jobs.get(cell.key), queue) for cell in launched])
    states = ["done", "running", "waiting", "failed"]
    names = ARM if cells.variant.nunique() > 1 else ARM[1:]
    counts = cells.groupby(names, sort=False).state.agg(list).map(Counter)
    show_table(
        str(folder.path),
        names + states,
        [[*key, *(counter[state] for state in states)] for key, counter in counts.items()],
    )
    for cell in cells[cells.state == "failed"].to_dict("records"):
        say(f"Failed: {CellId(**cell)}: {cell['cause']}" + (f"\n  log: {cell['log']}" if cell["log"] else ""))
    say(", ".join(f"{(cells.state == state).sum()} {state}" for state in states))
    return cells.drop(columns="key")


def _state(folder: RunFolder, key: str, job: str | None, queue: dict[str, str]) -> dict[str, str]:
    blank = {"cause": "", "log": ""}
    if folder.is_done(key):
        return {"state": "done"} | blank
    if (failure := folder.failure(key)) and queue.get(job or "") != "PENDING":
        return {"state": "failed"} | failure.model_dump()
    if distributed.is_locked(folder.work("locks", key)):
        return {"state": "running"} | blank
    if folder.cell(key).exists() and job not in queue and (damaged := folder.damaged_file_of_cell(key)):
        return {"state": "failed", "cause": str(DamagedFileError(damaged, "Launch the experiment again.")), "log": ""}
    if job and job not in queue:
        cause = f"Slurm job {job} ended before this cell was done."
        return {"state": "failed", "cause": cause, "log": str(folder.work("slurm", "logs", f"{job}_0_log.out"))}
    return {"state": "waiting"} | blank

"""The commands that train nothing: `plan`, `inspect`, `status` and `list`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd

from dr_lab import team
from dr_lab.commands import Source
from dr_lab.config.experiment import BASELINE
from dr_lab.config.loading import load_experiment, read_yaml, shipped_experiments
from dr_lab.config.variants import variants_of
from dr_lab.console import say, show_table
from dr_lab.data.recipes import RECIPES, STEPS
from dr_lab.data.sources.layouts import LAYOUTS
from dr_lab.errors import DrLabError
from dr_lab.launch.slurm import queued_jobs, submitted_jobs
from dr_lab.models.spec import NAMED_BACKBONES
from dr_lab.reporting.sheets import Sheet
from dr_lab.run_folder import Place, RunFolder
from dr_lab.runner.footprint import footprint
from dr_lab.runner.plan import make_plan
from dr_lab.runner.study import Studies
from dr_lab.strategies import PARTS


def plan(experiment: Source, *overrides: str) -> pd.DataFrame:
    """The experiment's cells, and which of them are done."""
    from dr_lab.reporting.inspection import fold_sheet

    made = make_plan(load_experiment(experiment, overrides))
    study, folder = made.first, made.folder
    say(study.dataset.describe())
    _show(fold_sheet(study.dataset, study.splits, study.experiment.evaluation.seeds[0]))
    work = footprint(made)
    cells = pd.DataFrame([cell.place.model_dump() | {"done": folder.is_done(cell.key)} for cell in made.cells])
    cells = cells.join(work.by_cell)
    names = ["variant"] * (len(made.studies) > 1) + ["backbone", "strategy"]
    totals = cells.groupby(names, sort=False).agg(
        cells=("done", "size"),
        done=("done", "sum"),
        networks=("networks", "sum"),
        heads=("heads", "sum"),
        copies=("copies", "max"),
    )
    header = [*names, "cells", "done", "own networks", "own heads", "augmented copies"]
    show_table("What a strategy does not train itself, it shares", header, totals.reset_index().to_numpy().tolist())
    for name, reason in made.skipped.items():
        say(f"Skipping {name}: {reason}.")
    say(f"{len(cells)} cells, {cells.done.sum()} done, in {folder.path}")
    say(f"Disk: about {work.run_bytes / 1e6:,.0f} MB for the run, {work.cache_bytes / 1e6:,.0f} MB of cache.")
    return cells


def inspect(experiment: Source, *overrides: str) -> dict[str, Any]:
    """Audits the experiment's data, and writes inspect.html in its run folder."""
    from dr_lab.audit.findings import audit, save_lists
    from dr_lab.reporting.findings import audit_sentences, shortcut_sheet
    from dr_lab.reporting.inspection import fold_sheet, write_inspection

    settings = load_experiment(experiment, overrides)
    RunFolder(settings.output).check_is_ours()
    study = Studies().of(next(iter(variants_of(settings).values())))
    dataset, path = study.dataset, settings.output / "inspect.html"
    say(dataset.describe())
    folds, findings = fold_sheet(dataset, study.splits, settings.evaluation.seeds[0]), audit(dataset)
    _show(folds)
    _show(shortcut_sheet(findings))
    say("\n".join(audit_sentences(findings)))
    save_lists(dataset, settings.output)
    write_inspection(path, study.experiment, dataset, folds, findings)
    say(f"\nPage: {path}")
    return findings


def status(run_dir: str | Path) -> pd.DataFrame:
    """Each cell of the latest launch: done, running, waiting or failed."""
    folder = RunFolder(Path(run_dir))
    if not (folder.path / "work" / "plan.json").is_file():
        raise DrLabError(f"Nothing has been launched in {folder.path}. Give the run folder, such as runs/demo.")
    jobs = submitted_jobs(folder)
    queue = queued_jobs() if jobs else {}
    launched = json.loads(folder.work("plan.json").read_bytes())
    cells = pd.DataFrame([cell | _state(folder, cell["key"], jobs.get(cell["key"]), queue) for cell in launched])
    states = ["done", "running", "waiting", "failed"]
    names = ["variant"] * (cells.variant.nunique() > 1) + ["backbone", "strategy"]
    counts = cells.groupby(names, sort=False).state.agg(list).map(Counter)
    show_table(
        str(folder.path), names + states, [[*key, *(own[state] for state in states)] for key, own in counts.items()]
    )
    for cell in cells[cells.state == "failed"].to_dict("records"):
        say(f"Failed: {Place(**cell)}: {cell['cause']}\n  log: {cell['log']}")
    say(", ".join(f"{(cells.state == state).sum()} {state}" for state in states))
    return cells.drop(columns="key")


def _state(folder: RunFolder, key: str, job: str | None, queue: dict[str, str]) -> dict[str, str]:
    blank = {"cause": "", "log": ""}
    if folder.is_done(key):
        return {"state": "done"} | blank
    if (failure := folder.failure(key)) and queue.get(job or "") != "PENDING":
        return {"state": "failed"} | failure.model_dump()
    if team.is_claimed(folder.work("locks", key)):
        return {"state": "running"} | blank
    if job and job not in queue:
        cause = f"Slurm job {job} ended before this cell was done."
        return {"state": "failed", "cause": cause, "log": str(folder.work("slurm", "logs", f"{job}_0_log.out"))}
    return {"state": "waiting"} | blank


def list_all() -> None:
    experiments = [(name, read_yaml(path).get("description", "")) for name, path in shipped_experiments().items()]
    show_table("Experiments", ("name", "what it is"), experiments)
    parts = [
        (name, (part.__doc__ or "").partition("\n")[0], ", ".join(part.model_fields)) for name, part in PARTS.items()
    ]
    show_table(
        "Strategies", ("name", "what it does", "options"), [(BASELINE, "Plain training; always included.", ""), *parts]
    )
    say(f"Backbones: {', '.join(NAMED_BACKBONES)}, and any other timm model")
    say(f"Recipes: {', '.join(RECIPES)}; or your own list of the steps {', '.join(STEPS)}")
    say(f"Layouts: {', '.join(LAYOUTS)}")


def _show(sheet: Sheet) -> None:
    show_table(sheet.caption, sheet.header, sheet.rows)

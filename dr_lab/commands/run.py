"""`run`, `sweep` and `report`."""

import itertools
import json
import shutil
import time
from functools import partial
from pathlib import Path

from dr_lab import team
from dr_lab.analysis.comparison import Comparison
from dr_lab.commands import Source
from dr_lab.config.experiment import Experiment
from dr_lab.config.loading import dump_experiment, load_experiment
from dr_lab.console import say, show_table
from dr_lab.errors import DrLabError
from dr_lab.files import write_json
from dr_lab.keys import key_of, package_version
from dr_lab.launch import local
from dr_lab.launch.ticket import raise_if_failed
from dr_lab.reporting.results import Results, analyse
from dr_lab.run_folder import RESULT_FILES, RunFolder
from dr_lab.runner.plan import Cell, Plan, make_plan
from dr_lab.tracking.tracker import Tracker

KEPT_OF_EARLIER_RUNS = ("config.yaml", "run.json", "summary.csv", "verdicts.csv", "report.html")


def run(experiment: Source, *overrides: str) -> Results:
    """Runs an experiment's cells that are not done yet, and reports on all of them."""
    return _run_locally(load_experiment(experiment, overrides), side_by_side=False)


def sweep(
    experiment: Source,
    *overrides: str,
    cluster: str | Path | None = None,
    jobs: int | None = None,
    dry_run: bool = False,
    wandb: bool = False,
) -> Results | None:
    """The same as `run`, with several cells at once. Gives the results only if they are there when it returns."""
    settings = load_experiment(experiment, overrides)
    if wandb:
        from dr_lab.launch.agent import write_sweep_file

        say(f"Create the sweep, then start an agent on each GPU:\n{write_sweep_file(_prepared(settings)[0])}")
    elif cluster:
        from dr_lab.launch.slurm import Cluster, Slurm

        slurm = Slurm(Cluster.read(Path(cluster)), settings)
        if not dry_run:
            slurm.cache_images()
        plan, pending = (make_plan(settings), []) if dry_run else _prepared(settings, retry=False)
        if not (pending or dry_run):
            return finish(plan)
        with team.claim(plan.folder.work("locks", "submit")):
            slurm.submit(plan, partial(_finish_later, settings), dry_run)
    elif dry_run:
        raise DrLabError(
            "--dry-run shows what would go to Slurm, so it needs --cluster. `dr-lab plan` shows the cells."
        )
    else:
        return _run_locally(settings, side_by_side=True, jobs=jobs)
    return None


def run_variant(number: int) -> None:
    """What a W&B agent calls."""
    from dr_lab.launch.agent import agent_ticket, log_objective

    ticket, agent = agent_ticket()
    plan = make_plan(ticket.experiment)
    if not 0 <= number < len(plan.studies):
        raise DrLabError(
            f"This sweep has the variants 0 to {len(plan.studies) - 1}, not {number}. Write its file again."
        )
    cells = [cell for cell in plan.cells if cell.place.variant == list(plan.studies)[number]]
    keys = {cell.key for cell in cells}
    if pending := [cell for cell in plan.pending() if cell.key in keys]:
        plan.folder.forget_failures(keys)
        local.run_here(plan, pending, side_by_side=False)
    raise_if_failed(plan, cells)
    log_objective(plan, cells, agent)
    if not plan.pending():
        finish(plan)


def report(run_dir: str | Path) -> Results:
    """Rebuilds the tables and the report from the saved predictions alone."""
    folder = RunFolder(Path(run_dir))
    _show(folder, _publish(folder)[1])
    return Results(folder)


def _run_locally(settings: Experiment, side_by_side: bool, jobs: int | None = None) -> Results:
    local.check_world(settings.training)
    plan, pending = _prepared(settings)
    if pending or team.launched_size() > 1:
        local.run_here(plan, pending, side_by_side, jobs)
    return finish(plan) if team.launched_rank() == 0 else Results(plan.folder)


def _prepared(settings: Experiment, retry: bool = True) -> tuple[Plan, list[Cell]]:
    plan = make_plan(settings)
    pending = plan.pending()
    say(plan.first.dataset.describe())
    for name, reason in plan.skipped.items():
        say(f"Skipping {name}: {reason}.")
    say(f"{len(plan.cells)} cells, {len(pending)} to train, in {plan.folder.path}")
    if pending:
        from dr_lab.runner.worker import check_ready

        check_ready(pending)
    if team.launched_rank() == 0:
        plan.folder.forget_failures([cell.key for cell in pending] * retry)
        write_json(plan.folder.work("plan.json"), [cell.place.model_dump() | {"key": cell.key} for cell in plan.cells])
    return plan, pending


def _finish_later(settings: Experiment) -> None:
    finish(make_plan(settings))


def finish(plan: Plan) -> Results:
    from dr_lab.runner.collect import collect

    folder, tracker = plan.folder, Tracker(plan.experiment, plan.folder)
    config, missing = dump_experiment(plan.resolved), plan.pending()
    rows = [
        study.dataset.rows[["set", "image", "group", "label"]].to_numpy().tolist() for study in plan.studies.values()
    ]
    key = key_of(
        [cell.key for cell in plan.cells],
        len(missing),
        config,
        rows,
        plan.first.dataset.describe(),
        package_version(),
        _blended_runs(plan),
    )
    stamp = folder.work("reported.json")
    with team.alone(folder.work("locks", "report")):
        last = json.loads(stamp.read_bytes()) if stamp.exists() else {}
        if last.get("key") == key and last.get("files") == _written(folder):
            _show(folder, last)
        elif collect(plan, before_writing=partial(_keep_earlier, folder)):
            comparison, shown = _publish(folder)
            _show(folder, shown)
            with tracker:
                tracker.summary(comparison.summary, comparison.verdicts, plan.first.experiment, key)
            write_json(stamp, shown | {"key": key, "files": _written(folder)})
    tracker.say_how_to_sync()
    raise_if_failed(plan, missing)
    if missing:
        raise DrLabError(f"{len(missing)} cell(s) are not done. The same command runs them.")
    return Results(folder)


def _written(folder: RunFolder) -> dict[str, list[int]]:
    """Tells whether a table has been damaged or removed since."""
    paths = (folder.path / name for name in RESULT_FILES)
    return {path.name: [path.stat().st_size, path.stat().st_mtime_ns] for path in paths if path.exists()}


def _blended_runs(plan: Plan) -> list[int]:
    members = (member for members in plan.experiment.blends.values() for member in members)
    return [(member.run / "predictions.csv").stat().st_mtime_ns for member in members if member.run]


def _keep_earlier(folder: RunFolder) -> None:
    """A changed experiment leaves the old one's findings in earlier/. Its cells stay where they are."""
    path = folder.path
    folder.work("reported.json").unlink(missing_ok=True)
    if (path / "report.html").exists():
        kept = (
            path
            / "earlier"
            / time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime((path / "report.html").stat().st_mtime))
        )
        kept = next(x for n in itertools.count() if not (x := kept.with_name(kept.name + f"_{n}" * bool(n))).exists())
        kept.mkdir(parents=True)
        for name in (name for name in KEPT_OF_EARLIER_RUNS if (path / name).exists()):
            shutil.move(path / name, kept / name)


def _publish(folder: RunFolder) -> tuple[Comparison, dict]:
    from dr_lab.reporting.page import write_report

    comparison = analyse(folder)
    sheet, sentences = write_report(folder, comparison)
    kept = [place for place, name in enumerate(sheet.header) if name != "Holm p"]
    header, *rows = (
        [row[place] for place in kept] for row in (sheet.header, *([cell.text for cell in row] for row in sheet.rows))
    )
    return comparison, {"title": sheet.caption, "header": header, "rows": rows, "sentences": sentences}


def _show(folder: RunFolder, shown: dict) -> None:
    show_table(shown["title"], shown["header"], shown["rows"])
    say("\n".join([*shown["sentences"], f"\nReport: {folder.path / 'report.html'}"]))

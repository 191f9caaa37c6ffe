"""`run`: trains the cells that are not done, on this machine."""

from dr_lab.base import team
from dr_lab.base.checksums import write_record
from dr_lab.base.console import counted, say
from dr_lab.base.errors import DrLabError
from dr_lab.collecting.other_runs import from_other_run, members_from_other_runs
from dr_lab.commands import Source
from dr_lab.commands.report import finish
from dr_lab.config.experiment import Experiment
from dr_lab.config.loading import load_experiment
from dr_lab.launch import local
from dr_lab.planning.plan import Cell, Plan, make_plan
from dr_lab.planning.retraining import reasons_to_retrain
from dr_lab.reporting.results import Results
from dr_lab.run_folder.records import LaunchedCell


def run(experiment: Source, *overrides: str) -> Results:
    """Runs an experiment's cells that are not done yet, and reports on all of them."""
    return run_locally(load_experiment(experiment, overrides), side_by_side=False)


def run_locally(settings: Experiment, side_by_side: bool, jobs: int | None = None) -> Results:
    local.check_world(settings.training)
    plan, pending = prepared(settings)
    if pending or team.launched_size() > 1:
        local.run_here(plan, pending, side_by_side, jobs)
    results = None
    try:
        results = finish(plan) if team.leads() else None
    finally:
        results = team.agree(results)  # also after an error, or the other ranks would wait for ever
    if not results:
        raise DrLabError("The run did not finish. The first rank says why.")
    return results


def prepared(settings: Experiment, retry: bool = True) -> tuple[Plan, list[Cell]]:
    plan = make_plan(settings)
    pending = plan.pending()
    say(plan.first.describe())
    for name, reason in plan.skipped.items():
        say(f"Skipping {name}: {reason}.")
    say(f"{counted(len(plan.cells), 'cell')}, {len(pending)} to train, in {plan.folder.path}")
    if pending:
        from dr_lab.training.worker import check_ready

        for sentence in reasons_to_retrain(plan, pending):
            say(sentence)
        for variant, member in members_from_other_runs(plan):
            from_other_run(plan, variant, member)
        check_ready(pending)
    if team.launched_rank() == 0:
        if retry:
            plan.folder.forget_failures(cell.key for cell in pending)
        launched = [LaunchedCell(**cell.place.model_dump(), key=cell.key) for cell in plan.cells]
        write_record(plan.folder.work("plan.json"), launched)
    return plan, pending

"""`report`, and the end of every run: tables, report and the upload to W&B."""

from pathlib import Path

from pydantic import BaseModel

from dr_lab.base.checksums import Checksum, record_or_none, write_record
from dr_lab.base.console import counted, say
from dr_lab.base.errors import DrLabError
from dr_lab.base.keys import digest, key_of
from dr_lab.base.versions import VERSIONS, installed
from dr_lab.collecting.other_runs import members_from_other_runs
from dr_lab.config.yaml_files import dump_experiment
from dr_lab.launch.worker_args import raise_if_failed
from dr_lab.planning.plan import Plan
from dr_lab.reporting.results import Results, analyse, show_answer
from dr_lab.run_folder.finished import SCORED_TABLE, FinishedRun
from dr_lab.tracking.upload import upload_after_report

LAST_REPORT = "reported.json"


class LastReport(BaseModel):
    """So that a finished run can show its answer again at once."""

    key: str
    run_json: str  # the digest of the results that it is about
    shown: dict


def report(run_dir: str | Path) -> Results:
    """Rebuilds a run's tables and report from its saved predictions. It needs no images, weights or GPU.

    Args:
        run_dir: The folder of a finished run.

    Returns:
        The results, as `run` gives them.

    Example:
        >>> import dr_lab
        >>> folder = dr_lab.run("quick").path
        data: 300 images ...
        >>> dr_lab.report(folder).predictions.filter(like="p_").shape  # 2 strategies × 300 images, and 5 classes
        <BLANKLINE>
        ...
        (600, 5)
    """
    FinishedRun(Path(run_dir)).read("run.json")  # before anything is written there
    with FinishedRun.locked(Path(run_dir)) as folder:
        show_answer(folder.path, _publish(folder))
        for name in (name for name in folder.result_files if not folder.inventory.is_intact(name)):
            say(f"The report does not need it, but {folder.damaged(name)}")
        return Results(folder)


def collect_and_report(plan: Plan) -> Results:
    from dr_lab.collecting.collect import collect

    missing, key = plan.pending(), _report_key(plan)
    with FinishedRun.locked(plan.folder.path) as folder:
        if shown := _still_shown(folder, key):
            show_answer(folder.path, shown)
        elif collect(plan):
            folder = FinishedRun(folder.path)
            shown = _publish(folder)
            show_answer(folder.path, shown)
            last = LastReport(key=key, run_json=digest(folder.read("run.json")), shown=shown)
            write_record(folder.work(LAST_REPORT), last)
        results = Results(folder) if shown else None
    if results:
        upload_after_report(folder)  # outside the lock, as it may take minutes
    raise_if_failed(plan, missing)
    if missing or not results:
        raise DrLabError(f"Not done: {counted(len(missing), 'cell')}. The same command goes on from here.")
    return results


def _report_key(plan: Plan) -> str:
    folder, datasets = plan.folder, [variant.dataset for variant in plan.variants.values()]
    return key_of(
        # By their records: a cell that was trained again, on a GPU, has the same key and other predictions.
        [(str(cell.id), cell.key) for cell in plan.cells],
        [folder.is_done(key) and digest((folder.cell(key) / "cell.json").read_bytes()) for key in plan.by_key],
        dump_experiment(plan.resolved),
        [
            dataset.rows[["set", "image", "key", "patient", "group", "label"]].to_numpy().tolist()
            for dataset in datasets
        ],
        [dataset.subgroup_table.fillna("").to_numpy().tolist() for dataset in datasets if dataset.subgroups],
        [manifest.left_out for manifest in datasets[0].manifests.values()],
        [VERSIONS, installed("dr-lab")],
        [digest(FinishedRun(Path(str(x.run))).read(SCORED_TABLE)) for _, x in members_from_other_runs(plan)],
    )


def _still_shown(folder: FinishedRun, key: str) -> dict | None:
    """What the last report showed, if it is about these cells and all its files are whole."""
    last, inventory = record_or_none(folder.work(LAST_REPORT), LastReport), folder.inventory
    if not (last and last.key == key and "run.json" in inventory.files):
        return None
    if changed := [name for name in folder.result_files if not inventory.is_intact(name)]:
        say(f"{folder.path / changed[0]} is missing, damaged or edited, so the results are written again.")
        return None
    # No cell answers for the weights that a blend copied from another run.
    copied = [key for key, content in folder.record.weights.items() if key == content]
    if inventory.files["run.json"].digest != last.run_json or not all(
        Checksum(key).matches(folder.weights(key)) for key in copied
    ):
        return None
    return last.shown


def _publish(folder: FinishedRun) -> dict:
    from dr_lab.reporting import adaptation_report, run_report

    return (adaptation_report if folder.record.adaptation else run_report).write_report(folder, analyse(folder))

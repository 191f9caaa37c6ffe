"""Submits a plan to Slurm through submitit: shared steps, then baselines, then the other cells, then the report."""

import contextlib
import math
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from dr_lab.base.cache import cache_folder, cached
from dr_lab.base.checksums import read_record, write_record
from dr_lab.base.console import counted, say, show_table
from dr_lab.base.errors import DamagedFileError, DrLabError
from dr_lab.base.exits import exit_on_error
from dr_lab.base.keys import key_of
from dr_lab.base.machine import SIDE_BY_SIDE
from dr_lab.base.versions import versions_of
from dr_lab.config.experiment import BASELINE, Experiment
from dr_lab.config.section import Many, Section, Text, validated
from dr_lab.config.yaml_files import read_yaml
from dr_lab.launch.worker_args import WorkerArgs
from dr_lab.planning.plan import Cell, Plan, make_plan
from dr_lab.run_folder.folder import RunFolder

REPORT = "report"
# The kinds of job: one that may use a GPU, one that only trains heads, and one that caches images or writes the report.
NETWORKS, HEADS, SERVICE = "networks", "heads", "service"
USERS_SETTINGS = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")  # which no job sets


class Cluster(Section):
    partition: Text | None = None
    cpu_partition: Text | None = None  # for the jobs that need no GPU
    account: Text | None = None
    minutes: int = Field(240, ge=1)
    gpus: int | None = Field(None, ge=0)  # on each node of a job; by default, training.devices
    cpus: int = Field(8, ge=1)  # for each rank
    memory_gb: float | None = Field(None, gt=0)
    parallel_jobs: int = Field(16, ge=1)
    cells_per_job: int | None = Field(None, ge=1)
    max_array: int = Field(1000, ge=1)
    setup: Many[str] = Field(default_factory=list)
    extra: dict[str, Text] = Field(default_factory=dict)
    cpu_extra: dict[str, Text] | None = None  # in place of `extra`, on cpu_partition

    @classmethod
    def read(cls, path: Path) -> "Cluster":
        if not path.is_file():
            raise DrLabError(f"The cluster file {path} does not exist.")
        return validated(cls, read_yaml(path), str(path))


@dataclass(frozen=True)
class RequeuedCall:
    """What a job calls. submitit alone requeues it, at the time limit or on preemption."""

    action: Callable[[], object]

    def __call__(self) -> None:
        with exit_on_error():
            self.action()

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def queued_jobs() -> dict[str, str]:
    """This user's jobs and their states. submitit asks sacct, which a cluster without accounting cannot answer."""
    if not shutil.which("squeue"):
        return {}
    listing = subprocess.run(["squeue", "--me", "-h", "-r", "-o", "%i %T"], capture_output=True, text=True, check=False)
    if listing.returncode:
        raise DrLabError(f"squeue failed, so it is not known what is queued: {listing.stderr.strip()}")
    return dict(line.split() for line in listing.stdout.splitlines())


def submitted_jobs(folder: RunFolder) -> dict[str, str]:
    """The latest job of each cell, and of the report."""
    path = folder.work("slurm", "jobs.json")
    try:
        return read_record(path, dict[str, str]) if path.exists() else {}
    except DamagedFileError:
        raise DamagedFileError(path, "It lists this run's Slurm jobs. Delete it once they have ended.") from None


class Slurm:
    def __init__(self, cluster: Cluster, experiment: Experiment) -> None:
        self.cluster, self.experiment, self.folder = cluster, experiment, RunFolder(experiment.output)

    def cache_images(self) -> None:
        """The plan needs the cached images, and a login node is no place to decode a whole data set."""
        sources = self.experiment.model_dump(
            mode="json", include={"data", "external", "also_train_on", "pretrain", "preprocess", "backbones", "sweep"}
        )

        def prepare(marker: Path) -> None:
            experiment = self.experiment
            [job] = self._submit("cache", [lambda: make_plan(experiment).skipped], [], SERVICE)
            say(f"Job {job} is caching and checking the images. Waiting for it before the rest is submitted.")
            _wait_for(job)
            marker.touch()  # if the job failed, planning here gives its error

        cached("prepared", key_of(sources, versions_of("images")), prepare)

    def submit(self, plan: Plan, collect_and_report: Callable[[], object], dry_run: bool) -> None:
        jobs = submitted_jobs(self.folder)
        queue = queued_jobs() if jobs else {}
        pending = plan.pending()
        alive = sorted({jobs[cell.key] for cell in pending if jobs.get(cell.key) in queue})
        stages = self._stages([cell for cell in pending if jobs.get(cell.key) not in queue])
        say(
            f"{counted(len(plan.cells), 'cell')}: {len(pending)} to do, of which "
            f"{sum(jobs.get(c.key) in queue for c in pending)} are queued."
        )
        if not stages and jobs.get(REPORT) in queue:
            say("Nothing to submit.")
            return
        rows: list[tuple[object, ...]] = []
        after = alive
        for (name, kind), workers in stages.items():
            ids = ["(dry run)"] if dry_run else self._submit(name, [worker.run for worker in workers], after, kind)
            rows.append((name, len(workers), sum(len(t.keys) for t in workers), ids[0].partition("_")[0]))
            if not dry_run:
                after = [*after, *ids]
                for worker, job in zip(workers, ids, strict=True):
                    jobs |= {} if worker.shared_only else dict.fromkeys(worker.keys, job)
                    self.folder.forget_failures(worker.keys)
                write_record(self.folder.work("slurm", "jobs.json"), jobs)
        if not dry_run:
            # An earlier launch's report must not come last and overwrite this one's.
            earlier = [jobs[REPORT]] if jobs.get(REPORT) in queue else []
            [jobs[REPORT]] = self._submit(REPORT, [collect_and_report], after + earlier, SERVICE)
            write_record(self.folder.work("slurm", "jobs.json"), jobs)
        rows.append((REPORT, 1, "", "(dry run)" if dry_run else jobs[REPORT]))
        show_table("Each step waits for those above it", ("step", "jobs", "cells", "Slurm id"), rows)
        titles = {NETWORKS: "Each job that runs a network", HEADS: "Each job that trains heads", SERVICE: "The report"}
        for kind in dict.fromkeys([*(kind for _, kind in stages), SERVICE]):
            say(f"{titles[kind]} asks for: " + ", ".join(f"{k}={v}" for k, v in self._parameters(kind).items() if v))

    def _stages(self, cells: list[Cell]) -> dict[tuple[str, str], list[WorkerArgs]]:
        """By name and kind of job."""

        def workers(group: list[Cell], kind: str) -> list[WorkerArgs]:
            group = [
                x for x in group if kind == (HEADS if self.cluster.cpu_partition and not x.needs_gpu else NETWORKS)
            ]
            made = []
            # A frozen cell takes a second, and a job takes longer than that to start.
            for finetunes, usual in ((True, 1), (False, 100)):
                keys = [cell.key for cell in group if cell.setup.finetunes == finetunes]
                room = self.cluster.max_array // max(len({cell.setup.finetunes for cell in group}), 1)
                size = max(self.cluster.cells_per_job or usual, math.ceil(len(keys) / max(room, 1)))
                made += [
                    WorkerArgs(experiment=self.experiment, keys=keys[i : i + size], without_gpu=kind == HEADS)
                    for i in range(0, len(keys), size)
                ]
            return made

        shared: dict[str, list[str]] = {}
        for cell in cells:
            if cell.shares_steps:
                shared.setdefault(cell.setup.start_key, []).append(cell.key)
        stages = {
            ("shared", NETWORKS): [
                WorkerArgs(experiment=self.experiment, keys=keys, shared_only=True) for keys in shared.values()
            ]
        }
        for kind in (HEADS, NETWORKS):
            stages["baselines", kind] = workers([cell for cell in cells if cell.id.strategy == BASELINE], kind)
            stages["strategies", kind] = workers([cell for cell in cells if cell.id.strategy != BASELINE], kind)
        return {name: group for name, group in stages.items() if group}

    def _on_cpu_partition(self, kind: str) -> bool:
        return bool(self.cluster.cpu_partition) and kind != NETWORKS

    def _parameters(self, kind: str) -> dict[str, Any]:
        cluster, training, trains = self.cluster, self.experiment.training, kind == NETWORKS
        needed = 0 if training.accelerator == "cpu" else training.devices
        gpus = needed if cluster.gpus is None else cluster.gpus
        if not trains:  # many sites refuse a job on a GPU partition that asks for no GPU
            gpus = 0 if cluster.cpu_partition else min(gpus, 1)
        return {
            "partition": cluster.cpu_partition if self._on_cpu_partition(kind) else cluster.partition,
            "account": cluster.account,
            "time": cluster.minutes,
            "nodes": training.nodes if trains else 1,
            "ntasks_per_node": training.devices if trains else 1,
            "cpus_per_task": cluster.cpus,
            "gres": f"gpu:{gpus}" if gpus else None,
            "mem": f"{round(cluster.memory_gb * 1024)}M" if cluster.memory_gb else None,
            "array_parallelism": cluster.parallel_jobs,
        }

    def _submit(self, name: str, actions: list[Callable[[], object]], after: list[str], kind: str) -> list[str]:
        import submitit

        if not shutil.which("sbatch"):
            raise DrLabError("Slurm's sbatch is not on this machine. Log in to the cluster, or leave out --cluster.")
        arrays = sorted({job.partition("_")[0] for job in after})
        executor = submitit.SlurmExecutor(
            self.folder.work("slurm", "logs"), max_num_timeout=50, python=shlex.quote(sys.executable)
        )
        has_own_extra = self._on_cpu_partition(kind) and self.cluster.cpu_extra is not None
        extra = (self.cluster.cpu_extra if has_own_extra else self.cluster.extra) or {}
        executor.update_parameters(
            **self._parameters(kind),
            job_name=f"dr-lab-{name}",
            signal_delay_s=min(90, 15 * self.cluster.minutes),
            stderr_to_stdout=True,
            setup=[*self.cluster.setup, f"export DR_LAB_CACHE={shlex.quote(str(cache_folder()))}"],
            srun_args=["--kill-on-bad-exit=1"],
            additional_parameters={"requeue": True}
            | extra
            | ({"dependency": "afterany:" + ":".join(arrays)} if arrays else {}),
        )
        try:
            with _without_outer_job():
                return [job.job_id for job in executor.submit_array([RequeuedCall(action) for action in actions])]
        except submitit.core.utils.FailedJobError as error:
            raise DrLabError(f"Slurm refused the job: {str(error).strip()}\nCheck the cluster file.") from None


@contextlib.contextmanager
def _without_outer_job() -> Iterator[None]:
    """A job inherits the variables of the job that submits it, and its srun would then ask for that one's resources."""
    from submitit.helpers import clean_env

    settings = {name: value for name, value in os.environ.items() if name.startswith(USERS_SETTINGS)}
    with clean_env(extra_names=("CUDA_VISIBLE_DEVICES", "GROUP_RANK", "WANDB_SERVICE", SIDE_BY_SIDE)):
        os.environ.update(settings)
        yield


def _wait_for(job: str) -> None:
    pause = 1.0
    while job in queued_jobs():
        time.sleep(pause)
        pause = min(pause * 1.2, 30)

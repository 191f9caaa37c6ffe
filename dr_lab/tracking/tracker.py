"""Logs to W&B from other threads, so that an outage neither fails nor stalls training."""

import contextlib
import os
import queue
import shlex
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from dr_lab.base import distributed
from dr_lab.base.console import say
from dr_lab.base.keys import key_of
from dr_lab.config.experiment import Experiment
from dr_lab.run_folder.folder import RunFolder
from dr_lab.run_folder.records import CellId
from dr_lab.tracking import payloads

SECONDS_OF_PATIENCE = 20
RUNS_AT_ONCE = 4
PRIVATE = {
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "host": "dr-lab",
    "program": "dr-lab",
    "silent": True,
}
Action = Callable[[Any], None]


def settled_mode(asked: str) -> str:
    """Online only with a login, so that W&B never prompts."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    if asked == "auto":
        asked = os.environ.get("WANDB_MODE", asked)
    if asked in ("disabled", "offline"):
        return asked
    import wandb

    with contextlib.suppress(wandb.Error):
        wandb.setup(wandb.Settings(silent=True))
        if wandb.login(prompt=False, verify=False) or wandb.run:
            return "online"
    if asked == "online":
        say("W&B has no login here, so runs are kept offline. `wandb login` sets one.")
    return "offline"


class Run:
    """Takes what is to be logged, and returns at once."""

    def __init__(self) -> None:
        self.actions: queue.SimpleQueue[Action | bool] = queue.SimpleQueue()
        self._first_fit: str | None = None

    def log_epoch(self, fit: str, values: dict[str, Any]) -> None:
        self._first_fit = fit if self._first_fit is None else self._first_fit
        prefix = "val" if fit == self._first_fit else fit.replace(" ", "_")
        row = {name if name == "epoch" else f"{prefix}/{name}": value for name, value in values.items()}
        self.actions.put(lambda run: run.log(row))

    def log_held_out(self, labels: np.ndarray, probabilities: np.ndarray, rule: np.ndarray, metrics: Any) -> None:
        self.actions.put(lambda run: run.log(payloads.held_out(labels, probabilities, rule, metrics)))


class Tracker:
    def __init__(self, experiment: Experiment, folder: RunFolder) -> None:
        self.experiment, self.folder = experiment, folder
        self._threads = ThreadPoolExecutor(RUNS_AT_ONCE)
        self._starting = threading.Lock()

    @cached_property
    def mode(self) -> str:
        return settled_mode(self.experiment.wandb.mode) if distributed.launched_rank() == 0 else "disabled"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._threads.shutdown(wait=kind is None, cancel_futures=kind is not None)

    def cell(self, cell_id: CellId, key: str, experiment: Experiment) -> contextlib.AbstractContextManager[Run]:
        config = cell_id.model_dump() | payloads.settings(experiment)
        return self._run(str(cell_id), "cell", key_of(cell_id, key), config)

    def summary(self, summary: pd.DataFrame, verdicts: pd.DataFrame, experiment: Experiment, key: str) -> None:
        with self._run("summary", "summary", key, payloads.settings(experiment)) as run:
            run.actions.put(lambda run: run.log(payloads.tables(summary, verdicts)))

    def say_how_to_sync(self) -> None:
        if any((self.folder.path / "wandb").glob("offline-run-*")):
            say(f"W&B runs are offline. To upload: wandb sync {shlex.quote(str(self.folder.path))}/wandb/offline-run-*")

    @contextlib.contextmanager
    def _run(self, name: str, kind: str, key: str, config: dict[str, Any]) -> Iterator[Run]:
        run, finished = Run(), False
        if self.mode != "disabled":
            experiment = self.experiment
            options = {
                "id": key_of(experiment.name, key)[:16],
                "name": name[:128],
                "group": experiment.name[:128],
                "job_type": kind,
                "config": config,
                "project": experiment.wandb.project,
                "entity": experiment.wandb.entity,
                "tags": experiment.wandb.tags + (["synthetic"] if experiment.data.synthetic else []),
            }
            self._threads.submit(self._serve, run, options)
        try:
            yield run
            finished = True
        finally:
            run.actions.put(finished)

    def _serve(self, run: Run, options: dict[str, Any]) -> None:
        live = None
        try:
            live = self._start(options)
            live.define_metric("*", step_metric="epoch")  # an offline resume restarts W&B's own step
            while not isinstance(action := run.actions.get(), bool):
                action(live)
            live.finish(exit_code=0 if action else 1)
        except Exception as error:  # the run folder is the record; nothing from W&B may stop the work
            self._fall_back(error, "offline" if live else "disabled")

    def _start(self, options: dict[str, Any]) -> Any:
        import wandb

        def start() -> Any:
            limits = {"init_timeout": SECONDS_OF_PATIENCE, "finish_timeout": 3 * SECONDS_OF_PATIENCE}
            settings = wandb.Settings(**PRIVATE, **limits, finish_timeout_raises=True)
            connection: Any = {"mode": self.mode, "resume": "allow" if self.mode == "online" else None}
            return wandb.init(dir=self.folder.path, reinit="create_new", settings=settings, **connection, **options)

        with self._starting:
            try:
                return start()
            except wandb.Error as error:
                self._fall_back(error, "offline")
                options["id"] += "-offline"  # the failed start keeps its id
                return start()

    def _fall_back(self, error: Exception, mode: str) -> None:
        if self.mode not in (mode, "disabled"):
            self.mode = mode
            say(f"W&B failed ({(str(error) or repr(error)).splitlines()[0]}). Its logging is now {mode}.")

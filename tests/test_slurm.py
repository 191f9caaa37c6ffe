"""Sweeps on a real one-node Slurm. Run with `.ci/with-slurm .venv/bin/pytest tests/test_slurm.py`."""

import os
import subprocess
import time
from pathlib import Path

import pytest

import dr_lab
from dr_lab import DrLabError
from dr_lab.launch.slurm import queued_jobs, submitted_jobs
from dr_lab.run_folder.finished import FinishedRun
from tests.helpers import probabilities

needs_slurm = pytest.mark.skipif("DR_LAB_TEST_SLURM" not in os.environ, reason="needs .ci/with-slurm")
FINETUNE = "training={mode: finetune, batch_size: 16, optimizer: sgd, lr: 0.003, stop_metric: log_loss}"


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "cluster.yaml").write_text("partition: test\nminutes: 10\ncpus: 1\nparallel_jobs: 2\n")
    return tmp_path / "cluster.yaml"


def until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, queued_jobs()
        time.sleep(0.2)
    return found


def assert_equals_local(tiny, tmp_path, *overrides):
    until(lambda: not queued_jobs())
    folder = FinishedRun(Path(tiny["output"]))
    assert set(dr_lab.status(folder.path).state) == {"done"} and (folder.path / "report.html").exists()
    local = dr_lab.run(tiny, *overrides, f"output={tmp_path / 'local'}")
    assert probabilities(folder.table("predictions.csv")) == pytest.approx(probabilities(local.predictions), abs=2e-3)
    return folder


def test_a_dry_run_submits_nothing(tiny, cluster, capsys):
    dr_lab.sweep(tiny, "training.accelerator=auto", cluster=cluster, dry_run=True)
    shown = capsys.readouterr().out
    assert shown.index("shared") < shown.index("baselines") < shown.index("strategies") < shown.index("report")
    assert "gres=gpu:1" in shown and not submitted_jobs(FinishedRun(Path(tiny["output"])))


@needs_slurm
def test_arrays_a_second_launch_and_a_grown_grid(tiny, tmp_path, cluster):
    overrides = FINETUNE, "strategies=prior_shift"
    folder = FinishedRun(Path(tiny["output"]))
    dr_lab.sweep(tiny, *overrides, cluster=cluster)
    first = submitted_jobs(folder)
    assert sum("_" in task for task in set(first.values())) >= 4
    dr_lab.sweep(tiny, *overrides, cluster=cluster)
    assert submitted_jobs(folder) == first

    grown = FINETUNE, "strategies=[prior_shift, focal]"
    dr_lab.sweep(tiny, *grown, cluster=cluster)
    assert len(submitted_jobs(folder).items() - first.items()) == 2 + 1  # focal's cells, and the report
    assert_equals_local(tiny, tmp_path, *grown)


@needs_slurm
def test_two_ranks_with_a_requeue(tiny, tmp_path, cluster):
    overrides = (
        FINETUNE,
        "strategies=none",
        "evaluation.split=holdout",
        "training={epochs: 150, patience: 150, lr: 0.0003}",
    )
    folder = FinishedRun(Path(tiny["output"]))
    dr_lab.sweep(tiny, *overrides, "training.devices=2", cluster=cluster)
    until(lambda: any(folder.path.glob("work/training/*/last.ckpt")))
    assert dr_lab.status(folder.path).state.item() == "running"
    task = next(iter(submitted_jobs(folder).values()))
    subprocess.run(["scancel", "--signal=USR2", task], check=True)  # what Slurm sends before the time limit
    until(lambda: queued_jobs().get(task) == "PENDING")
    assert dr_lab.status(folder.path).state.item() == "waiting"
    assert_equals_local(tiny, tmp_path, *overrides)
    assert folder.table("cells.csv").hardware.item().startswith("2 ×")


@needs_slurm
def test_a_refused_or_cancelled_job_is_reported(tiny, cluster):
    cluster.write_text("partition: nowhere")
    with pytest.raises(DrLabError, match="Slurm refused"):
        dr_lab.sweep(tiny, "preprocess.size=24", cluster=cluster)
    cluster.write_text("cpus: 1")
    dr_lab.sweep(tiny, cluster=cluster)
    subprocess.run(["scancel", "--me"], check=True)
    until(lambda: not queued_jobs())
    assert dr_lab.status(tiny["output"]).cause.str.contains("ended before").all()

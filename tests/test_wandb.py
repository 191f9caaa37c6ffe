import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import wandb
import yaml

import dr_lab
from dr_lab.commands.sweep import run_variant
from dr_lab.config.loading import load_experiment
from dr_lab.run_folder.finished import FinishedRun
from dr_lab.tracking import tracker
from dr_lab.tracking.dashboard import workspace
from dr_lab.training import worker
from tests.helpers import as_file, cli


@pytest.fixture(autouse=True)
def fresh_wandb():
    yield
    wandb.teardown()


def history(run, key):
    command = [sys.executable, "-m", "wandb", "leet", "history", "--keys", key, run]
    return [row[key] for row in json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["rows"]]


def test_without_a_login_runs_are_offline_and_hold_metrics_but_nothing_private(tiny, graded, tmp_path):
    result = cli("run", as_file(tiny, tmp_path), "wandb.mode=auto")
    assert result.returncode == 0 and "wandb sync" in result.stdout
    runs = sorted((tmp_path / "run/wandb").glob("offline-run-*"))
    assert len(runs) == 4 + 1

    logs = {run: next(run.glob("*.wandb")).read_bytes() for run in runs}
    cell = next(run for run, log in logs.items() if b"small_cnn class_weights fold 1 seed 0" in log)
    saved = FinishedRun(tmp_path / "run").table("history.csv").query("strategy == 'class_weights' and fold == 1")
    for name in ("kappa", "auc", "sensitivity", "ppv"):
        assert history(cell, f"val/{name}") == pytest.approx(saved[name].tolist())
    assert all(key in logs[cell] for key in (b"held_out/tuned/kappa", b"confusion_matrix", b"roc_table", b"pr_table"))
    assert any((run / "files/media/table").glob("verdicts*") for run in runs)

    private = [
        "secret",
        "person0",
        str(graded),
        str(tmp_path.parent),
        sys.prefix,
        str(Path.cwd()),
        socket.gethostname() + '"',
    ]
    for run in runs:
        sent = logs[run] + b"".join(path.read_bytes() for path in (run / "files").rglob("*") if path.is_file())
        # The log names the staged copy of each table, for `wandb sync` to read; that name is not uploaded.
        sent = sent.replace(f"{os.environ['WANDB_DATA_DIR']}/artifacts/staging".encode(), b"")
        assert [text for text in private if text.encode() in sent] == []
        assert {path.name for path in (run / "files").iterdir()} <= {"media"}


def test_an_outage_neither_fails_nor_stalls_training(tiny, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:  # takes connections and never answers
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setattr(tracker, "SECONDS_OF_PATIENCE", 3)
        events, run_cell, init = [], worker._run_cell, wandb.init

        def slow_init(**options):
            deadline = time.monotonic() + 60
            while events.count("trained") < 4 and time.monotonic() < deadline:
                time.sleep(0.05)
            events.append(options["mode"])
            return init(**options)

        monkeypatch.setattr(worker, "_run_cell", lambda *arguments: run_cell(*arguments) or events.append("trained"))
        monkeypatch.setattr(wandb, "init", slow_init)
        results = dr_lab.run(tiny, "wandb.mode=auto")
    assert events[:6] == ["trained"] * 4 + ["online", "offline"]
    assert len(list((results.path / "wandb").glob("offline-run-*"))) == 5


def test_the_dashboard_plots_what_the_runs_log(tiny):
    results = dr_lab.run(tiny, "wandb.mode=offline", "strategies=none")
    logged = b"".join(path.read_bytes() for path in results.path.glob("wandb/offline-run-*/*.wandb"))
    sent = workspace(load_experiment(tiny), "lab")._to_model().spec.model_dump_json(by_alias=True, exclude_none=True)
    plotted = set(re.findall(r"(?:val|held_out)/[\w/]+", sent))
    assert len(plotted) == 12 and all(name.encode() in logged for name in plotted)
    assert all(word in sent for word in ("verdicts", "comparison", "strategy")) and str(results.path) not in sent


def test_an_agent_runs_one_variant_and_logs_an_inner_validation_objective(tiny, capsys, monkeypatch):
    dr_lab.sweep(tiny, "sweep.grid={training.lr: [0.001, 0.01]}", "wandb.mode=offline", wandb=True)
    folder = Path(tiny["output"])
    sweep = yaml.safe_load((folder / "wandb_sweep.yaml").read_text())
    assert sweep["metric"] == {"name": "validation/kappa", "goal": "maximize"} and str(folder) not in str(sweep)
    monkeypatch.setenv("DR_LAB_SWEEP", re.search(r"DR_LAB_SWEEP=(\S+)", capsys.readouterr().out).group(1))
    for number in sweep["parameters"]["number"]["values"]:
        assert not (folder / "report.html").exists()
        os.environ["WANDB_RUN_ID"] = f"agent{number}"
        run_variant(number)
        [run] = folder.glob(f"wandb/offline-run-*-agent{number}")
        assert 0 < history(run, "validation/kappa")[0] <= 1
    assert dr_lab.report(folder).summary.variant.nunique() == 3

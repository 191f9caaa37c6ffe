"""The command line. Each command imports what it needs, so that help and errors come at once."""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dr_lab.base.errors import ListedError
from dr_lab.base.exits import exit_on_error
from dr_lab.base.machine import collect_garbage_seldom

app = typer.Typer(
    help="Find out which class-imbalance strategy is really better on your medical images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Experiment = Annotated[str, Argument(help="A shipped experiment's name, or a YAML file.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[key=value ...]", help="Settings that override the file.")]
# So that `--epochs 3` is answered as the setting that was meant.
TAKES_SETTINGS = {"ignore_unknown_options": True}
RunDir = Annotated[Path, Argument(help="A run folder, such as runs/demo.")]

Strategy = Annotated[str | None, Option(help="By default, the one with the highest held-out score.")]
Backbone = Annotated[str | None, Option(help="A backbone or blend; by default, the highest-scoring.")]
Fold = Annotated[int | None, Option(help="One fold's model, instead of the ensemble.")]
Seed = Annotated[int | None, Option(help="By default, the run's first.")]
Plugins = Annotated[
    list[str] | None, Option("--plugin", help="The plugin that defines the backbone, if it is your own.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        from dr_lab.base.versions import __version__

        print(f"dr-lab {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def _checked(experiment: str, overrides: list[str] | None) -> list[str]:
    """Reads the file first, so that a mistake in it does not wait for the libraries to load."""
    from dr_lab.config.loading import load_experiment

    load_experiment(experiment, overrides or [])
    return [experiment, *(overrides or [])]


@app.command(context_settings=TAKES_SETTINGS)
def run(experiment: Experiment, overrides: Overrides = None) -> None:
    """Run an experiment, or resume it."""
    arguments = _checked(experiment, overrides)
    from dr_lab.commands.run import run

    run(*arguments)


@app.command(context_settings=TAKES_SETTINGS)
def plan(experiment: Experiment, overrides: Overrides = None) -> None:
    """Show the cells, what is done, and each fold's images."""
    arguments = _checked(experiment, overrides)
    from dr_lab.commands.plan import plan

    plan(*arguments)


@app.command(context_settings=TAKES_SETTINGS)
def inspect(experiment: Experiment, overrides: Overrides = None) -> None:
    """Audit the data: counts, samples, duplicates and shortcuts."""
    arguments = _checked(experiment, overrides)
    from dr_lab.commands.inspect import inspect

    inspect(*arguments)


@app.command()
def sweep(
    experiment: Experiment,
    overrides: Overrides = None,
    cluster: Annotated[Path | None, Option(help="A cluster file: submit to Slurm.")] = None,
    jobs: Annotated[int | None, Option(min=1, help="Cells at once on each GPU, or on a machine without one.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would go to Slurm.")] = False,
    wandb: Annotated[bool, Option("--wandb", help="Write a sweep file for W&B agents.")] = False,
) -> None:
    """Run the same cells side by side, on this machine or on Slurm."""
    arguments = _checked(experiment, overrides)
    from dr_lab.commands.sweep import sweep

    sweep(*arguments, cluster=cluster, jobs=jobs, dry_run=dry_run, wandb=wandb)


@app.command()
def status(run_dir: RunDir) -> None:
    """Show which cells are done, running, waiting or failed."""
    from dr_lab.commands.status import status

    status(run_dir)


@app.command()
def report(run_dir: RunDir) -> None:
    """Rebuild the tables and the report from saved predictions."""
    from dr_lab.commands.report import report

    report(run_dir)


@app.command(context_settings=TAKES_SETTINGS)
def score(
    entries: Annotated[
        list[str], Argument(metavar="TABLE... [key=value ...]", help="Tables of predictions or run folders; settings.")
    ],
    out: Annotated[Path, Option(help="The folder for the report.")],
    baseline: Annotated[str | None, Option(help="The model that the others are compared with.")] = None,
) -> None:
    """Compare any models by their predictions, with no images."""
    from dr_lab.commands.score import score

    score(*entries, baseline=baseline, out=out)


@app.command()
def predict(
    run_dir: RunDir,
    images: Annotated[
        list[Path], Argument(help="Files and folders; or a table of ids, and the folder to find them in.")
    ],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    strategy: Strategy = None,
    backbone: Backbone = None,
    fold: Fold = None,
    seed: Seed = None,
    submission: Annotated[bool, Option("--submission", help="Write only id and class, as Kaggle wants.")] = False,
    cpu: Annotated[bool, Option("--cpu", help="Do not use a GPU.")] = False,
    full_precision: Annotated[bool, Option("--full-precision", help="Do not use 16-bit arithmetic.")] = False,
    plugins: Plugins = None,
) -> None:
    """Predict new images with a finished run. For research; not a medical device."""
    from dr_lab.commands.predict import predict

    table = predict(
        run_dir,
        images,
        out,
        strategy=strategy,
        backbone=backbone,
        fold=fold,
        seed=seed,
        submission=submission,
        cpu=cpu,
        full_precision=full_precision,
        plugins=plugins or (),
    )
    if failed := [f"{row.image}: {row.error}" for row in table.itertuples() if row.error]:
        raise ListedError({"Images that were not scored": failed})


@app.command()
def explain(
    run_dir: RunDir,
    overrides: Annotated[
        list[str] | None, Argument(metavar="[key=value ...]", help="Where the data is now, as in data.root=PATH.")
    ] = None,
    strategy: Annotated[str | None, Option(help="By default, the one that the report recommends.")] = None,
    backbone: Annotated[str | None, Option(help="A backbone or blend; by default, the recommended one.")] = None,
    seed: Seed = None,
    plugins: Plugins = None,
) -> None:
    """Write a local page of the worst errors, and of labels to read again."""
    from dr_lab.commands.explain import explain

    explain(run_dir, *overrides or (), strategy=strategy, backbone=backbone, seed=seed, plugins=plugins or ())


@app.command()
def export(
    run_dir: RunDir,
    out: Annotated[Path, Option(help="The folder to write.")],
    strategy: Strategy = None,
    backbone: Backbone = None,
    fold: Fold = None,
    seed: Seed = None,
    plugins: Plugins = None,
) -> None:
    """Write a model as ONNX, with a script and a model card."""
    from dr_lab.commands.export import export

    export(run_dir, out, strategy=strategy, backbone=backbone, fold=fold, seed=seed, plugins=plugins or ())


@app.command(context_settings=TAKES_SETTINGS)
def adapt(
    run_dir: RunDir,
    overrides: Annotated[
        list[str], Argument(metavar="data.root=PATH [key=value ...]", help="The clinic's images and their labels.")
    ],
    out: Annotated[Path, Option(help="The folder for the adapted model and its report.")],
    strategy: Strategy = None,
    backbone: Backbone = None,
    seed: Seed = None,
    plugins: Plugins = None,
) -> None:
    """Refit a model to another clinic, on a few labelled images."""
    from dr_lab.commands.adapt import adapt

    adapt(run_dir, *overrides, out=out, strategy=strategy, backbone=backbone, seed=seed, plugins=plugins or ())


@app.command("list")
def list_all() -> None:
    """List experiments, strategies, backbones, recipes and layouts."""
    from dr_lab.commands.list_all import list_all

    list_all()


@app.command()
def sync(
    run_dir: RunDir,
    project: Annotated[str | None, Option(help="By default, the experiment's.")] = None,
    entity: Annotated[str | None, Option(help="The team or user; by default, the experiment's.")] = None,
) -> None:
    """Upload what W&B lacks of a finished run."""
    from dr_lab.commands.sync import sync

    sync(run_dir, project=project, entity=entity)


@app.command()
def dashboard(run_dir: RunDir) -> None:
    """Build the run's W&B workspace."""
    from dr_lab.run_folder.finished import FinishedRun
    from dr_lab.tracking.dashboard import build_dashboard

    print(build_dashboard(FinishedRun(run_dir).record))


@app.command()
def cache(
    prune: Annotated[
        float | None, Option(min=0, metavar="DAYS", help="Delete what has not been used for so many days.")
    ] = None,
) -> None:
    """List the cache, or prune it."""
    from dr_lab.commands.cache import cache

    cache(prune)


@app.command()
def doctor(checks: Annotated[list[str] | None, Argument(help="The checks to run; by default, all.")] = None) -> None:
    """Check this machine: its GPU, locks, disk, weights, W&B login and Slurm."""
    from dr_lab.commands.doctor import doctor

    doctor(*checks or ())


@app.command(hidden=True)
def work(arguments: Path) -> None:
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    from dr_lab.base.checksums import read_record
    from dr_lab.launch.worker_args import WorkerArgs

    read_record(arguments, WorkerArgs).run()


@app.command(hidden=True)
def agent(number: Annotated[int, Option()]) -> None:
    from dr_lab.commands.sweep import run_variant

    run_variant(number)


def _end_with_launcher() -> None:
    os.read(0, 1)  # a pipe that closes however the launcher dies
    os._exit(1)


def main() -> None:
    collect_garbage_seldom()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    with exit_on_error():
        app(prog_name="dr-lab")

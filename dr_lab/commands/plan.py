"""`plan`: the cells, what they share and what is done. It trains nothing."""

import pandas as pd

from dr_lab.analysis.comparison import LEARNER
from dr_lab.base.console import counted, say, show_table
from dr_lab.commands import Source
from dr_lab.config.loading import load_experiment
from dr_lab.planning.footprint import footprint
from dr_lab.planning.plan import make_plan
from dr_lab.planning.retraining import reasons_to_retrain


def plan(experiment: Source, *overrides: str) -> pd.DataFrame:
    """The experiment's cells, and which of them are done."""
    from dr_lab.reporting.inspection import fold_sheet

    made = make_plan(load_experiment(experiment, overrides))
    study, folder = made.first, made.folder
    say(study.describe())
    fold_sheet(study.dataset, study.splits, study.experiment.evaluation.seeds[0]).show()
    work = footprint(made)
    cells = pd.DataFrame([cell.place.model_dump() | {"done": folder.is_done(cell.key)} for cell in made.cells])
    cells = cells.join(work.by_cell)
    names = LEARNER if len(made.studies) > 1 else LEARNER[1:]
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
    say(f"{counted(len(cells), 'cell')}, {cells.done.sum()} done, in {folder.path}")
    for sentence in reasons_to_retrain(made, made.pending()):
        say(sentence)
    say(f"Disk: about {work.run_bytes / 1e6:,.0f} MB for the run, {work.cache_bytes / 1e6:,.0f} MB of cache.")
    return cells

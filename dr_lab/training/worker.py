"""Trains cells. Any number of workers may share a run folder; each cell is claimed by one."""

import errno
import os
import time
import traceback
from collections.abc import Callable
from functools import partial
from itertools import groupby

import numpy as np
import torch

from dr_lab.analysis.decisions import validation_score
from dr_lab.base import team
from dr_lab.base.checksums import write_record
from dr_lab.base.console import progress, say
from dr_lab.base.errors import DrLabError
from dr_lab.base.files import atomic, write_text
from dr_lab.base.versions import all_packages, installed_packages
from dr_lab.collecting.outcomes import Outcome
from dr_lab.config.experiment import HELD_OUT, VALIDATION
from dr_lab.data.augmentation import Augmenter
from dr_lab.models.hardware import Hardware
from dr_lab.models.spec import Model, networks_in, weights_in
from dr_lab.planning.plan import Cell, Plan
from dr_lab.run_folder.records import CellRecord
from dr_lab.tracking.tracker import Tracker
from dr_lab.training.fitting import Fitter, OnFitEpoch, published_weights


def check_ready(cells: list[Cell]) -> None:
    """The checks that need torch, and the downloads. They come before any training or submission."""
    for cell in {(cell.place.variant, cell.place.backbone, cell.place.strategy): cell for cell in cells}.values():
        setting, training = cell.setting, cell.study.experiment.training
        if setting.spec.weights != "random":
            published_weights(setting)
        for job in cell.leaves:
            Augmenter([*(setting.experiment.augmentation or []), *job.strategy.copy_augmentation], setting.spec.size)
            schedule = setting.schedule(job, setting.finetunes)
            pieces = training.devices * training.nodes * schedule.accumulate
            if min(schedule.batch_size, 2 * len(job.validation)) < 2 * pieces:
                raise DrLabError(
                    f"Each batch is shared among {pieces} devices and accumulated steps, and each needs two images. "
                    "Raise training.batch_size, or lower training.devices or training.accumulate."
                )


def work(plan: Plan, cells: list[Cell], shared_only: bool = False) -> None:
    """Runs the cells that are not done. A failure is recorded, and the other cells go on."""
    on_gpu = Hardware.for_training(plan.first.experiment.training).on_gpu
    if team.launched_size() > 1:
        team.join(on_gpu)
    groups = [list(own) for _, own in groupby(cells, lambda cell: (cell.place.variant, cell.place.backbone))]
    groups = [own for own in groups if _guarded(plan, own, partial(_share, _fitter(plan, own[0]), own))]
    if shared_only:
        return
    taken = []
    with Tracker(plan.experiment, plan.folder) as tracker, progress("Cells", len(cells)) as advance:
        for own in groups:
            fitter = _fitter(plan, own[0])
            for cell in own:
                if _attempt(plan, cell, fitter, tracker, blocking=False):
                    advance(1)
                else:
                    taken.append(cell)
        for cell in taken:  # wait for the other workers' cells, in case one of them dies
            _attempt(plan, cell, _fitter(plan, cell), tracker, blocking=True)
            advance(1)


def _fitter(plan: Plan, cell: Cell) -> Fitter:
    return Fitter(cell.setting, plan.folder, Hardware.for_training(cell.study.experiment.training))


def _share(fitter: Fitter, cells: list[Cell]) -> None:
    scored = np.concatenate(list(cells[0].scored.values()))
    fitter.share_features([job for cell in cells for job in cell.leaves], scored)


def _attempt(plan: Plan, cell: Cell, fitter: Fitter, tracker: Tracker, blocking: bool) -> bool:
    """False if another worker has the cell."""
    folder = plan.folder
    with team.claim(folder.work("locks", cell.key), blocking) as ours:
        if ours and not team.agree(folder.is_done(cell.key) or folder.failure(cell.key) is not None):
            with tracker.cell(cell.place, cell.key, cell.study.experiment) as run:
                if _guarded(plan, [cell], partial(_run_cell, cell, fitter, run.log_epoch)):
                    outcome = Outcome.load(cell, folder)
                    run.log_held_out(*outcome.on(HELD_OUT), outcome.rule, cell.study.metrics)
    return ours


def _guarded(plan: Plan, cells: list[Cell], action: Callable[[], None]) -> bool:
    try:
        action()
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), getattr(error, "filename", None)) from None
        cause = _cause(error)
        log = plan.folder.work("logs", f"{cells[0].key}.log")
        write_text(log, traceback.format_exc())
        for cell in cells:
            plan.folder.fail(cell.key, cause, log)
        others = f" and {len(cells) - 1} more" if len(cells) > 1 else ""
        say(f"Failed: {cells[0].place}{others}: {cause}")
        if team.size() > 1 and not isinstance(error, DrLabError):  # the other ranks are no longer in step
            raise DrLabError(cause) from None
        return False
    return True


def _cause(error: Exception) -> str:
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return "Out of memory. Raise training.accumulate, lower preprocess.size, or run fewer cells on each GPU."
    return str(error) if isinstance(error, DrLabError) else f"{type(error).__name__}: {error}"


def _run_cell(cell: Cell, fitter: Fitter, on_epoch: OnFitEpoch) -> None:
    study, jobs, validation = cell.study, cell.jobs, cell.scored[VALIDATION]
    trials = [fitter.fit(job, on_epoch, f"trial {n}" if len(jobs) > 1 else "") for n, job in enumerate(jobs, 1)]
    chosen = 0
    if len(trials) > 1:
        predictions = (fitter.probabilities(model, validation) for model, _ in trials)
        chosen = int(np.argmax([validation_score(study.labels[validation], p, study.metrics) for p in predictions]))
    model, fits = trials[chosen]
    probabilities = fitter.probabilities(model, np.concatenate(list(cell.scored.values())))
    ranks = f"{team.size()} × " if team.size() > 1 else ""
    pretraining = fitter.pretraining()
    every_fit = [fit for _, fits in trials for fit in fits]
    packages = [installed_packages(), *(fit.packages for fit in (*every_fit, pretraining) if fit)]
    runtime = _runtime(model, fitter) if "runtime" in study.experiment.evaluation.score else 0
    if team.leads():
        folder, saved = fitter.folder, fitter.folder.cell(cell.key) / "probabilities.npy"
        with atomic(saved) as path:
            np.save(path, probabilities)
        record = CellRecord(
            model=model,
            fits=fits,
            settings=str(jobs[chosen].strategy),
            seconds=sum(fit.seconds for fit in every_fit),
            runtime=runtime,
            hardware=f"{ranks}{fitter.hardware.name}, {fitter.hardware.precision} precision",
            pretraining=pretraining,
            packages=all_packages(packages),
            inputs=cell.inputs,
            files=folder.checksums([saved, *map(folder.weights, weights_in(model))]),
        )
        write_record(saved.with_name("cell.json"), record)
    team.wait()


@torch.no_grad()
def _runtime(model: Model, fitter: Fitter) -> float:
    """The seconds that the model's backbones take for one image, with its flips."""
    seconds = 0.0
    for network in {network.backbone: network for network in networks_in(model)}.values():
        encoder = fitter.bank(network.backbone).encoder
        images = torch.from_numpy(fitter.setting.images.batch(np.arange(8))).to(fitter.hardware.device)
        with fitter.hardware.autocast():
            encoder(images).cpu()
            started = time.perf_counter()
            encoder(images).cpu()
        seconds += (time.perf_counter() - started) / len(images) * (1 + len(network.inference.flips))
    return seconds

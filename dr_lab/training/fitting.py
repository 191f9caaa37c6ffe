"""Fits a job: trains what no other job has trained yet, and gives the finished model."""

import contextlib
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dr_lab.base import team
from dr_lab.base.cache import cached
from dr_lab.base.errors import DrLabError
from dr_lab.base.files import atomic
from dr_lab.base.keys import key_of
from dr_lab.base.versions import installed_packages
from dr_lab.models.backbones import fetch_weights, save_weights
from dr_lab.models.features import Augmented, Banks, FeatureBank
from dr_lab.models.hardware import CPU, Hardware, one_thread
from dr_lab.models.heads import Head, standardisation
from dr_lab.models.inference import probabilities
from dr_lab.models.spec import Joined, Model, Network
from dr_lab.planning.jobs import Job
from dr_lab.planning.setting import Setting
from dr_lab.run_folder.folder import RunFolder
from dr_lab.run_folder.records import Fit, WeightsRecord
from dr_lab.strategies import Context, Correction, Ensemble, Refit, Retraining, Sampling, Strategy
from dr_lab.training import assembly
from dr_lab.training.trainer import OnEpoch, train

OnFitEpoch = Callable[[str, dict[str, Any]], None]


def published_weights(setting: Setting) -> Path:
    """In the cache, so that a compute node without internet finds them."""
    fetch = partial(fetch_weights, setting.spec, setting.backbone.weights)
    return cached("backbones", f"{setting.published_key}.safetensors", fetch)


class Fitter:
    def __init__(self, setting: Setting, folder: RunFolder, hardware: Hardware) -> None:
        self.setting, self.folder, self.hardware = setting, folder, hardware.suited_to(setting.spec)
        self._banks = Banks(folder.weights, hardware)

    def bank(self, key: str) -> FeatureBank:
        return self._banks.of(self.setting.spec, key, self.setting.images)

    def probabilities(self, model: Model, rows: np.ndarray) -> np.ndarray:
        return probabilities(model, rows, lambda network: self.bank(network.backbone), self.folder.weights)

    def start(self) -> Path | None:
        """The weights that a cell starts from; None if they are to be random, from the cell's own seed."""
        setting, folder, key = self.setting, self.folder, self.setting.start_key
        if setting.pretraining:
            self.pretraining()
        elif setting.finetunes:
            return None if setting.spec.weights == "random" else published_weights(setting)
        elif not folder.weights_record(key):  # a frozen backbone is part of the saved model
            with team.alone(folder.work("locks", key)):
                if not folder.weights_record(key):
                    with atomic(folder.weights(key)) as copy:
                        shutil.copyfile(published_weights(setting), copy)
                    folder.finish_weights(key, WeightsRecord(files=folder.checksums([folder.weights(key)])))
        return folder.weights(key)

    def pretraining(self) -> Fit | None:
        if not (job := self.setting.pretraining):
            return None
        return Fitter(self.setting.before_pretraining, self.folder, self.hardware).network(job, lambda _: None)

    def share_features(self, jobs: list[Job], scored: np.ndarray) -> None:
        """Computes a frozen backbone's features ahead of the cells, so that their time left is a fair guess."""
        self.start()
        if self.setting.finetunes:
            return
        bank = self.bank(self.setting.start_key)
        for flip in ("", *self.setting.experiment.inference.flips):
            bank.ensure(scored, flip)
        # One job for each way of drawing from each set of rows tells all that any job will need.
        leaves = {key_of(x.train, x.rows.labels, Strategy(tuple(x.strategy.all(Sampling))).options): x for x in jobs}
        wanted: dict[str, tuple[Augmented, list[np.ndarray]]] = {}
        for leaf in leaves.values():
            with contextlib.suppress(DrLabError):  # a strategy that cannot draw fails in its own cells
                for view, pairs in assembly.drawable_views(self.setting, leaf):
                    wanted.setdefault(view.name, (view, []))[1].append(pairs)
        for view, parts in wanted.values():
            bank.slots(view, *np.hstack(parts))

    def fit(self, job: Job, on_epoch: OnFitEpoch, name: str = "") -> tuple[Model, list[Fit]]:
        if ensemble := job.strategy.one(Ensemble):
            fitted = [self.fit(member, on_epoch, f"{name} model {n}") for n, member in enumerate(job.members, 1)]
            joined = Joined(
                how=ensemble.join,
                members=[model for model, _ in fitted],
                columns=[member.relabel.tolist() for member in ensemble.members(job.classes)],
                weights=[1 / len(fitted)] * len(fitted),
            )
            return joined, [fit for _, fits in fitted for fit in fits]

        setting, fits = self.setting, {}
        if setting.finetunes:
            fits[name] = self.network(job, partial(on_epoch, name.strip()))
            name += " head"
        else:
            self.start()
        backbone = setting.network_key(job) if setting.finetunes else setting.start_key
        head = setting.head_key(job)
        if not setting.finetunes or job.strategy.one(Retraining):
            fit_head = partial(self._head, setting.head_job(job), self.bank(backbone), head)
            fits[name] = self._once(head, backbone, fit_head, partial(on_epoch, name.strip()))
        experiment = setting.experiment
        network = Network(
            spec=setting.spec,
            backbone=backbone,
            head=self._corrected(job, head, list(fits.values())[-1]),
            preprocess=experiment.preprocess,
            inference=experiment.inference,
        )
        return network, [fit.model_copy(update={"name": name.strip()}) for name, fit in fits.items()]

    def network(self, job: Job, on_epoch: OnEpoch) -> Fit:
        key = self.setting.network_key(job)
        head = self.setting.head_key(self.setting.network_job(job))

        def fit(checkpoint: Path, on_epoch: OnEpoch) -> Fit:
            self._banks.release()
            parts = assembly.whole_network(self.setting, self.setting.network_job(job), self.start(), self.hardware)
            done = self._train(parts, self.hardware, checkpoint, on_epoch)
            if team.leads() and parts.module.encoder:
                save_weights(parts.module.encoder.network, self.folder.weights(key))
                parts.module.head.save(self.folder.weights(head))
            return done

        return self._once(key, head, fit, on_epoch)

    def _head(self, job: Job, bank: FeatureBank, key: str, checkpoint: Path, on_epoch: OnEpoch) -> Fit:
        if refit := job.strategy.one(Refit):
            started, features = time.monotonic(), bank.of(job.train)
            centre, scale = standardisation(features)
            weights = {"centre": centre, "scale": scale, "offset": np.zeros(len(job.classes))}
            head = Head.of(weights | refit.fit((features - centre) * scale, job.rows, job.seed), "kernel")
            seconds, drawn = time.monotonic() - started, job.rows.counts.tolist()
            done = Fit(history=[], kept_epoch=0, met_conditions=True, steps=0, seconds=seconds, drawn=drawn)
            done.packages = installed_packages()
        else:
            parts = assembly.head_alone(self.setting, job, bank)
            # A head's steps are too small to gain from a GPU or from threads.
            with one_thread():
                head, done = parts.module.head, self._train(parts, CPU, checkpoint, on_epoch)
        if team.leads():
            head.save(self.folder.weights(key))
        return done

    def _train(self, parts: assembly.Assembly, hardware: Hardware, checkpoint: Path, on_epoch: OnEpoch) -> Fit:
        done = train(parts.module, parts.data, hardware, checkpoint, on_epoch)
        return done.model_copy(update={"drawn": parts.module.context.counts.tolist(), "copies": parts.copies})

    def _once(self, key: str, partner: str, fit: Callable[[Path, OnEpoch], Fit], on_epoch: OnEpoch) -> Fit:
        """`partner` is the key of the head or backbone without which these weights mean nothing."""
        folder, checkpoint = self.folder, self.folder.work("training", key, "last.ckpt")
        with team.claim(folder.work("locks", key)):
            if (record := team.agree(folder.weights_record(key))) and (done := record.fit):
                for values in done.history:
                    on_epoch(values)
            else:
                done = fit(checkpoint, on_epoch)
                if team.leads():
                    files = folder.checksums(map(folder.weights, (key, partner)))
                    folder.finish_weights(key, WeightsRecord(files=files, fit=done))
            team.wait()
            shutil.rmtree(checkpoint.parent, ignore_errors=True)
        return done

    def _corrected(self, job: Job, key: str, fit: Fit) -> str:
        if not (corrections := job.strategy.all(Correction)):
            return key
        head = Head.load(self.folder.weights(key))
        weights = head.weights()
        for correction in corrections:
            weights = correction.correct(weights, Context(np.array(fit.drawn), job.classes))
        key = key_of(key, job.strategy.options, job.strategy.code_version)
        Head.of(weights, head.kind).save(self.folder.weights(key))
        return key

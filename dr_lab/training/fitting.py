"""Fits a task: trains what no other task has trained yet, and gives the finished model."""

import contextlib
import shutil
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from dr_lab.base import distributed
from dr_lab.base.cache import cached
from dr_lab.base.errors import DrLabError
from dr_lab.base.files import atomic, write_bytes
from dr_lab.base.keys import digest, key_of
from dr_lab.base.locks import file_lock
from dr_lab.config.training import Backbone
from dr_lab.data.datamodule import DataModule
from dr_lab.models.backbones.networks import save_weights
from dr_lab.models.backbones.starting_weights import fetch_weights
from dr_lab.models.features import FeatureCache, View
from dr_lab.models.hardware import CPU, Hardware, one_thread
from dr_lab.models.heads import ClassificationHead
from dr_lab.models.module import Classifier
from dr_lab.models.predictor import load_heads, predict_from_cache
from dr_lab.models.spec import BackboneSpec, Combination, Model, Network
from dr_lab.planning.backbone_setup import BackboneSetup, published_key
from dr_lab.planning.fit_task import FitTask
from dr_lab.run_folder.folder import RunFolder
from dr_lab.run_folder.records import FitRecord, WeightsRecord
from dr_lab.strategies import Context, Correction, Ensemble, ImbalanceStrategy, Refit, Retraining, Sampling
from dr_lab.training import modules
from dr_lab.training.exact_heads import FoldFeatures, solve_heads
from dr_lab.training.refitting import refit_heads, with_corrections
from dr_lab.training.shared_epochs import SharedEpochs, shared_epochs
from dr_lab.training.trainer import OnEpoch, train

OnFitEpoch = Callable[[str, dict[str, Any]], None]


def published_weights(spec: BackboneSpec, backbone: Backbone) -> Path:
    """In the cache, so that a compute node without internet finds them."""
    return cached("backbones", f"{published_key(spec)}.safetensors", partial(fetch_weights, spec, backbone))


class Fitter:
    def __init__(self, setup: BackboneSetup, folder: RunFolder, hardware: Hardware) -> None:
        self.setup, self.folder, self.hardware = setup, folder, hardware.suited_to(setup.spec)
        # By a backbone's key. Only the latest is kept, since each may hold a network.
        self.features = lru_cache(1)(lambda key: FeatureCache(setup.spec, folder.weights(key), setup.images, hardware))
        self._inner_heads: dict[str, list[ClassificationHead]] = {}  # by the key of their final head
        self._fold_features: dict[str, FoldFeatures] = {}
        self._solved: dict[str, tuple[list[ClassificationHead], list[Context], FitRecord]] = {}

    def probabilities(self, model: Model, indices: np.ndarray) -> np.ndarray:
        return self._predict(model, indices, load_heads(model, self.folder.weights))

    def validation_probabilities(self, task: FitTask, model: Model) -> np.ndarray:
        """Each from a model that did not train on the image. Call it once, straight after `fit`."""
        if task.validation_folds is None:
            return self.probabilities(model, task.validation)
        inner, self._inner_heads = self._inner_heads, {}
        probabilities = np.empty((len(task.validation), len(task.classes)))
        for fold in np.unique(task.validation_folds):
            in_fold, heads = task.validation_folds == fold, {key: each[fold] for key, each in inner.items()}
            probabilities[in_fold] = self._predict(model, task.validation[in_fold], heads)
        return probabilities

    def _predict(self, model: Model, indices: np.ndarray, heads: dict[str, ClassificationHead]) -> np.ndarray:
        return predict_from_cache(model, indices, lambda network: self.features(network.backbone), heads)

    def start(self) -> Path | None:
        """The weights that a cell starts from; None if they are to be random, from the cell's seed."""
        setup, folder, key = self.setup, self.folder, self.setup.start_key
        if setup.pretraining:
            self.pretraining()
        elif setup.finetunes:
            return None if setup.spec.weights == "random" else published_weights(setup.spec, setup.backbone)
        elif not folder.weights_record(key):  # a frozen backbone belongs to the saved model
            with file_lock(folder.work("locks", key)):
                if not folder.weights_record(key):
                    with atomic(folder.weights(key)) as partial_file:
                        shutil.copyfile(published_weights(setup.spec, setup.backbone), partial_file)
                    folder.finish_weights(key, WeightsRecord(files=folder.checksums([folder.weights(key)])))
        return folder.weights(key)

    def pretraining(self) -> FitRecord | None:
        if not (task := self.setup.pretraining):
            return None
        return Fitter(self.setup.before_pretraining, self.folder, self.hardware).network(task, lambda _: None)

    def share_features(self, tasks: list[FitTask], scored: np.ndarray) -> None:
        """Computes a frozen backbone's features ahead of the cells, so that their time left is a fair guess."""
        self.start()
        if self.setup.finetunes:
            return
        cache = self.features(self.setup.start_key)
        scored = np.union1d(scored, tasks[0].validation)  # which has any monitor set
        cache.ensure(np.setdiff1d(tasks[0].train, scored))  # of also_train_on
        for flip in ("", *self.setup.experiment.inference.flips):
            cache.ensure(scored, flip)
        # One task for each way of drawing from each training set tells all that any task will need.
        leaves = {
            key_of(x.train, x.rows.labels, x.train_folds, ImbalanceStrategy(tuple(x.strategy.all(Sampling))).options): x
            for x in tasks
        }
        wanted: dict[str, tuple[View, list[np.ndarray]]] = {}
        for leaf in leaves.values():
            with contextlib.suppress(DrLabError):  # a strategy that cannot draw fails in its cells
                for view, pairs in modules.drawable_views(self.setup, leaf):
                    wanted.setdefault(view.name, (view, []))[1].append(pairs)
        for view, each in wanted.values():
            cache.slots(view, *np.hstack(each))

    def fit(self, task: FitTask, on_epoch: OnFitEpoch, name: str = "") -> tuple[Model, list[FitRecord]]:
        if ensemble := task.strategy.one(Ensemble):
            fitted = [self.fit(member, on_epoch, f"{name} model {n}") for n, member in enumerate(task.members, 1)]
            combined = Combination(
                how=ensemble.join,
                members=[model for model, _ in fitted],
                columns=[member.relabel.tolist() for member in ensemble.members(task.classes)],
                weights=[1 / len(fitted)] * len(fitted),
            )
            return combined, [fit for _, fits in fitted for fit in fits]

        setup, fits = self.setup, {}
        if setup.finetunes:
            fits[name] = self.network(task, partial(on_epoch, name.strip()))
            name += " head"
        else:
            self.start()
        backbone = setup.network_key(task) if setup.finetunes else setup.start_key
        head = setup.head_key(task)
        if task.is_solved:
            head, fits[name] = self._exact_head(task)
        elif not setup.finetunes or task.strategy.one(Retraining):
            fit_head = partial(self._head, setup.head_task(task), self.features(backbone), head)
            fits[name] = self._once(head, backbone, fit_head, partial(on_epoch, name.strip()))
        experiment = setup.experiment
        network = Network(
            spec=setup.spec,
            backbone=backbone,
            head=head if task.is_solved else self._corrected(task, backbone, head, list(fits.values())[-1]),
            preprocess=experiment.preprocess,
            inference=experiment.inference,
        )
        return network, [fit.model_copy(update={"name": name.strip()}) for name, fit in fits.items()]

    def network(self, task: FitTask, on_epoch: OnEpoch) -> FitRecord:
        key = self.setup.network_key(task)
        head = self.setup.head_key(self.setup.network_task(task))

        def fit(checkpoint: Path, on_epoch: OnEpoch) -> FitRecord:
            self.features.cache_clear()
            module, data = modules.for_finetuning(
                self.setup, self.setup.network_task(task), self.start(), self.hardware
            )
            shared = (
                SharedEpochs()
                if self.setup.is_pretraining
                else shared_epochs(self.setup, task, module.schedule, self.folder)
            )
            done = _train(module, data, self.hardware, checkpoint, on_epoch, shared)
            if distributed.is_rank_zero() and module.encoder:
                save_weights(module.encoder.network, self.folder.weights(key))
                module.head.save(self.folder.weights(head))
            return done

        return self._once(key, head, fit, on_epoch)

    def _head(self, task: FitTask, cache: FeatureCache, key: str, checkpoint: Path, on_epoch: OnEpoch) -> FitRecord:
        if task.strategy.one(Refit):
            [head], _, done = refit_heads(task, cache)
        else:
            module, data = modules.for_head(self.setup, task, cache)
            # A head's steps are too small to gain from a GPU or from threads.
            with one_thread():
                head, done = module.head, _train(module, data, CPU, checkpoint, on_epoch)
        if distributed.is_rank_zero():
            head.save(self.folder.weights(key))
        return done

    def _once(self, key: str, partner: str, fit: Callable[[Path, OnEpoch], FitRecord], on_epoch: OnEpoch) -> FitRecord:
        """`partner` is the key of the head or backbone without which these weights mean nothing."""
        folder, checkpoint = self.folder, self.folder.work("training", key, "last.ckpt")
        with distributed.lock(folder.work("locks", key)):
            if (record := distributed.broadcast(folder.weights_record(key))) and (done := record.fit):
                for values in done.history:
                    on_epoch(values)
            else:
                done = fit(checkpoint, on_epoch)
                if distributed.is_rank_zero():
                    files = folder.checksums(map(folder.weights, (key, partner)))
                    folder.finish_weights(key, WeightsRecord(files=files, fit=done))
            distributed.barrier()
            shutil.rmtree(checkpoint.parent, ignore_errors=True)
        return done

    def _corrected(self, task: FitTask, backbone: str, key: str, fit: FitRecord) -> str:
        if not task.strategy.one(Correction):
            return key
        head, context = ClassificationHead.load(self.folder.weights(key)), Context(np.array(fit.drawn), task.classes)
        head = with_corrections(task, head, context, self.features(backbone), task.training_sets[-1])
        key = key_of(key, task.strategy.options, task.strategy.code_version)
        head.save(self.folder.weights(key))
        return key

    def _exact_head(self, task: FitTask) -> tuple[str, FitRecord]:
        """It is named by its content, since another machine may solve the same task to other last bits."""
        setup, cache = self.setup, self.features(self.setup.start_key)
        uncorrected, key = setup.head_task(task), setup.head_key(task)
        if task.strategy.one(Refit):  # which is too large to keep
            heads, contexts, fit = refit_heads(uncorrected, cache)
        else:
            if key not in self._solved:  # strategies that only correct a head share it
                solved = self._solve(uncorrected, cache)
                self._solved[key] = solved
            heads, contexts, fit = self._solved[key]
        *inner, final = (
            with_corrections(task, head, context, cache, indices)
            for head, context, indices in zip(heads, contexts, task.training_sets, strict=True)
        )
        key = digest(content := final.to_bytes())
        write_bytes(self.folder.weights(key), content)
        self._inner_heads[key] = inner
        return key, fit

    def _solve(self, task: FitTask, cache: FeatureCache) -> tuple[list[ClassificationHead], list[Context], FitRecord]:
        slots, copy_view = modules.view_slots(self.setup, task, cache)
        with one_thread():  # so that the answer does not depend on the number of threads
            if (key := key_of(task.train)) not in self._fold_features:
                if not task.is_stage or len(self._fold_features) > 1:  # the next fold has begun
                    self._fold_features, self._solved = {}, {}
                self._fold_features[key] = FoldFeatures(cache, task.train, slots)
            return solve_heads(
                task, self.setup.schedule(task, whole_network=False), self._fold_features[key], copy_view
            )


def _train(
    module: Classifier,
    data: DataModule,
    hardware: Hardware,
    checkpoint: Path,
    on_epoch: OnEpoch,
    shared: SharedEpochs | None = None,
) -> FitRecord:
    done = train(module, data, hardware, checkpoint, on_epoch, shared)
    return done.model_copy(update={"drawn": module.context.counts.tolist(), "copies": data.synthetic_count})

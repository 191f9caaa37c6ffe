"""Training, and the library behaviour that could silently corrupt it."""

import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import dr_lab
from dr_lab import DrLabError
from dr_lab.config.training import Training
from dr_lab.data.augmentation import FUNDUS, PLAIN, Augmenter
from dr_lab.models.hardware import CPU, Hardware
from dr_lab.models.module import Classifier
from dr_lab.training import trainer as training
from tests.helpers import FINETUNE, QUIET, RESNET, plan_of, saved, write_dataset


def weights(module):
    return torch.cat([value.flatten().float() for value in module.state_dict().values()])


def test_augmentation_is_the_same_on_any_workers_and_differs_by_epoch_and_copy(tiny):
    def epochs(workers):
        _, data = dr_lab.lightning(
            tiny, *FINETUNE, "strategies=oversample", f"training.workers={workers}", strategy="oversample"
        )
        loader = data.train_dataloader()
        return [data.sampler.set_epoch(epoch) or list(loader) for epoch in (0, 1)]

    alone, helped = ([batch for epoch in epochs(workers) for batch in epoch] for workers in (0, 2))
    images, rows = (torch.cat([batch[name] for batch in alone]) for name in ("inputs", "indices"))
    assert images.dtype == torch.uint8 and images.equal(torch.cat([batch["inputs"] for batch in helped]))
    assert len(rows.unique()) < len(rows) == len(images.unique(dim=0))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"GaussNoise": {"var_limit": 5}}, "no option 'var_limit'"),
        ("HorizontalFlop", "HorizontalFlip"),
        ("Normalize", "8-bit"),
    ],
)
def test_a_wrong_transform_is_an_error(entry, message):
    with pytest.raises(DrLabError, match=message):
        Augmenter([*PLAIN, entry], (32, 32))


def test_albumentations_does_not_ask_the_network(monkeypatch):
    monkeypatch.delenv("NO_ALBUMENTATIONS_UPDATE", raising=False)
    refuse = "import os, sys; sys.addaudithook(lambda event, _: event == 'urllib.Request' and os._exit(3))"
    code = f"{refuse}; from dr_lab.data.augmentation import Augmenter; Augmenter([], (8, 8))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_weighted_gradients_do_not_depend_on_accumulation(tiny, tmp_path):
    def trained(accumulate, epochs=1):
        module, data = dr_lab.lightning(tiny, *FINETUNE, "training.optimizer=sgd", strategy="class_weights")
        Trainer(max_epochs=epochs, accumulate_grad_batches=accumulate, default_root_dir=tmp_path, **QUIET).fit(
            module, datamodule=data
        )
        return weights(module)

    assert (trained(1) - trained(2)).abs().max() < 1e-6 < 1e-3 < (trained(1) - trained(1, epochs=0)).abs().max()


def test_the_default_head_is_logistic_regression(tiny):
    module, data = dr_lab.lightning(tiny | {"training": {"accelerator": "cpu"}})
    trainer = Trainer(max_epochs=module.schedule.epochs, enable_checkpointing=False, limit_val_batches=0, **QUIET)
    trainer.fit(module, datamodule=data)
    indices = np.arange(len(data.training))
    views = [data.training.inputs(indices, 0 * indices, 0 * indices + number) for number in range(3)]
    scaler, ours = StandardScaler().fit(views[0]), module(torch.from_numpy(views[0])).softmax(1).detach().numpy()

    def distance(c):  # each image's three views count as one
        reference = LogisticRegression(C=c / 3, tol=1e-8).fit(
            scaler.transform(np.vstack(views)), np.tile(data.training.labels, 3)
        )
        return np.abs(ours - reference.predict_proba(scaler.transform(views[0]))).mean()

    assert distance(0.005) < 0.01 < min(distance(0.0025), distance(0.01))


@pytest.mark.parametrize(("damaged", "averaged"), [(False, "null"), (True, "null"), (False, 1.5)])
def test_two_and_two_epochs_are_four(tiny, tmp_path, monkeypatch, damaged, averaged):
    monkeypatch.setattr(training, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    seen = []

    def train(folder, stop_at=None):
        def on_epoch(values):
            if values["epoch"] == stop_at:
                raise InterruptedError
            seen.append(values["epoch"])

        settings = (
            *FINETUNE,
            RESNET,
            "training.epochs=4",
            "head.dropout=0.5",
            "training.workers=2",
            f"training.average_weights={averaged}",
            "training.stop_metric=log_loss",
        )
        module, data = dr_lab.lightning(tiny, *settings)
        fit = training.train(module, data, CPU, tmp_path / folder / "last.ckpt", on_epoch)
        return weights(module), fit.history

    whole = train("whole")
    with pytest.raises(InterruptedError):
        train("broken", stop_at=3)
    if damaged:  # and another job's checkpoint lies there, which Lightning would load under Slurm
        monkeypatch.setenv("SLURM_NTASKS", "1")
        shutil.copy(tmp_path / "whole/last.ckpt", tmp_path / "broken/hpc_ckpt_1.ckpt")
        (tmp_path / "broken/last.ckpt").write_bytes(b"half")
    resumed = train("broken")
    assert resumed[0].equal(whole[0]) and str(resumed[1]) == str(whole[1])
    assert seen[6:] == ([1, 2, 3, 4] if damaged else [3, 4])


def test_the_kept_weights_are_the_moving_average_of_a_training_that_it_does_not_disturb(tiny, tmp_path, monkeypatch):
    def floats(module):
        return torch.cat([x.flatten() for x in module.state_dict().values() if x.is_floating_point()])

    settings, steps = (*FINETUNE, RESNET, "training.stop_metric=log_loss"), []
    monkeypatch.setattr(Classifier, "on_train_batch_end", lambda self, *_: steps.append(floats(self)))
    training.train(*dr_lab.lightning(tiny, *settings), CPU, tmp_path / "plain.ckpt", print)
    plain, steps[:] = list(steps), []
    module, data = dr_lab.lightning(tiny, *settings, "training.average_weights=2")
    fit = training.train(module, data, CPU, tmp_path / "averaged.ckpt", print)
    assert all(map(torch.equal, steps, plain)) and len(steps) == len(plain)
    span, expected = 2 * module.schedule.steps, 0
    for number, step in enumerate(plain[: fit.kept_epoch * module.schedule.steps], 1):
        expected = expected + (step - expected) / min(number, span)
    assert floats(module).allclose(expected, atol=1e-6) and not floats(module).allclose(step, atol=1e-4)


def test_patience_conditions_and_the_monitor_choose_the_checkpoint(tiny, tmp_path):
    monitor = write_dataset(tmp_path / "new", (4, 4, 4), seed=7) / "images"
    results = dr_lab.run(
        tiny, "training={epochs: 30, patience: 3, stop_metric: log_loss}", f"monitor={monitor}", "strategies=none"
    )
    history, cells = (saved(results).table(f"{name}.csv").query("fold == 0") for name in ("history", "cells"))
    eligible = history[history.epoch > 9].set_index("epoch")
    assert cells.kept_epoch.item() == eligible.log_loss.idxmin() and len(history) == min(
        cells.kept_epoch.item() + 3, 30
    )
    assert history.monitor_positive.between(0, 1).all() and history.monitor_positive.max() > 0

    results = dr_lab.run(tiny, "training.keep_if={monitor_positive: 1.1}", f"monitor={monitor}")
    assert "In 4 cells no epoch met" in (results.path / "report.html").read_text()
    with pytest.raises(DrLabError, match="no independent test"):
        plan_of(
            tiny, "training.keep_if={monitor_positive: 0.3}", f"monitor={monitor}", f"external.x.root={monitor.parent}"
        )


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_schedules_and_optimisers(tiny, optimizer):
    module, _ = dr_lab.lightning(
        tiny, f"training={{optimizer: {optimizer}, schedule: step, step_every: 2, epochs: 6, rounds: 2}}"
    )
    assert type(module.configure_optimizers()["optimizer"]).__name__.lower() == optimizer
    schedule = module.schedule
    assert [schedule.lr_factor(epoch * schedule.steps) for epoch in range(7)] == [1, 1, 0.5, 0.5, 0.25, 0.25, 1]
    assert schedule.model_copy(update={"shape": "cosine"}).lr_factor(3 * schedule.steps) == pytest.approx(0.5)


def test_an_unusable_gpu_is_an_error(monkeypatch):
    def no_kernels(device):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(DrLabError, match="0 can be seen"):
        Hardware.for_training(Training(accelerator="gpu"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(DrLabError, match="0 can be seen"):
        Hardware.for_training(Training())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", no_kernels)
    with pytest.raises(DrLabError, match="cannot use it"):
        Hardware.for_training(Training()).claim()


def test_transforms_decide_independently():
    flips, image = Augmenter(["HorizontalFlip", "VerticalFlip"], (2, 2)), np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    assert np.unique([flips(image, seed)[0, 0, 0] for seed in range(400)], return_counts=True)[1] == pytest.approx(
        [100] * 4, abs=30
    )


def test_a_retrained_head_with_hidden_layers_learns(tiny):
    summary = dr_lab.run(tiny, *FINETUNE, "head.hidden=[32, 16]", "strategies=retrain_head").summary
    assert summary.query("strategy == 'retrain_head' and metric == 'log_loss'").value.max() < 0.9


def test_ctrl_c_works_again_after_an_interrupted_fit(tiny, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        training.train(*dr_lab.lightning(tiny), CPU, tmp_path / "last.ckpt", interrupt)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_the_fundus_augmentation_changes_colours_and_leaves_the_border_black():
    eye = np.zeros((64, 64, 3), np.uint8)
    eye[np.hypot(*np.mgrid[-31.5:32, -31.5:32]) < 30] = 160, 80, 40
    augment = Augmenter(FUNDUS, (64, 64))
    views = np.stack([augment(eye, seed) for seed in range(50)])
    assert not views[:, [0, -1]][:, :, [0, -1]].any()
    assert np.ptp(views[:, 32, 32, 1] / views[:, 32, 32, 0]) > 0.2


def test_a_natural_budget_is_one_pass_through_each_strategys_draw(tiny):
    settings = *FINETUNE, "strategies=[undersample, oversample]", "evaluation.split=holdout", "training.epochs=2"
    results = dr_lab.run(tiny, *settings, "training.budget=natural")
    counts = plan_of(tiny, *settings).cells[0].tasks[0].rows.counts
    drawn = {"none": counts.sum(), "undersample": 3 * counts.min(), "oversample": 3 * counts.max()}
    steps = saved(results).table("cells.csv").set_index("strategy").steps.to_dict()
    assert steps == {name: 2 * np.ceil(images / 16) for name, images in drawn.items()}
    assert "budgets were not equal" in (results.path / "report.html").read_text()

"""Small synthetic data sets, and short ways to run on them."""

import os
import subprocess
import sys

import cv2
import numpy as np
import pandas as pd
import yaml

from dr_lab.config.loading import load_experiment
from dr_lab.planning.plan import make_plan
from dr_lab.run_folder.finished import FinishedRun

FINETUNE = ("training.mode=finetune", "training.batch_size=16")
RESNET = "backbones=[{test_resnet: {weights: random}}]"
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def picture(rng, grade=0, side=32):
    colour = 100 + grade * np.array([-12, 0, 28]) + rng.normal(0, 12, 3)
    return (colour + rng.normal(0, 12, (side, side, 3))).clip(0, 255).astype(np.uint8)


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imencode(path.suffix.lower() or ".png", image)[1].tofile(path)
    return path


def write_dataset(root, counts, seed=0):
    """Two images a patient, in images/, with labels.csv."""
    rng, lines = np.random.default_rng(seed), ["image,grade,patient"]
    for number, grade in enumerate(np.repeat(np.arange(len(counts)), counts)):
        save(root / "images" / f"secret{number:04d}.png", picture(rng, grade))
        lines.append(f"secret{number:04d},{grade},person{number // 2:04d}")
    (root / "labels.csv").write_text("\n".join(lines) + "\n")
    return root


def experiment(root, output):
    return {
        "data": {"root": str(root), "ordinal": True},
        "preprocess": {"size": 32},
        "backbones": [{"small_cnn": {"weights": "random"}}],
        "strategies": ["none", "class_weights"],
        "training": {"epochs": 3, "views": 1, "accelerator": "cpu"},
        "evaluation": {"folds": 2, "seeds": [0]},
        "wandb": {"mode": "disabled"},
        "output": str(output),
    }


def plan_of(settings, *overrides):
    return make_plan(load_experiment(settings, overrides))


def saved(results):
    return FinishedRun(results.path)


def of(results, **wanted):
    table = results.predictions
    return table[(table[list(wanted)] == pd.Series(wanted)).all(axis=1)]


def as_file(settings, folder):
    path = folder / "study.yaml"
    path.write_text(yaml.safe_dump(settings))
    return str(path)


def command(*arguments):
    return [sys.executable, "-m", "dr_lab", *map(str, arguments)]


def cli(*arguments, **environment):
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, env=os.environ | environment, timeout=300
    )


def probabilities(table):
    return table.filter(regex="^p_").to_numpy()

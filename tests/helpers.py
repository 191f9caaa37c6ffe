"""Small synthetic data sets, and short ways to run on them."""

import io
import os
import subprocess
import sys

import cv2
import numpy as np
import pandas as pd
import pydicom
import yaml

from dr_lab.base.errors import Faults
from dr_lab.config.loading import load_experiment
from dr_lab.data.file_metadata import ImageFiles
from dr_lab.data.sets import read_sets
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


def read_set(root, **settings):
    """The manifest of a data set, without preprocessing its images."""
    faults = Faults()
    manifests, _ = read_sets(load_experiment({"data": {"root": str(root), **settings}}), faults, ImageFiles())
    faults.raise_if_any()
    return manifests["data"]


def counts(manifest):
    return manifest.named_rows().label.value_counts().to_dict()


def touch(root, *names):
    """Small images, each of its own."""
    for name in names:
        save(root / name, picture(np.random.default_rng(list(str(name).encode())), side=4))


def dicom(values, tag="MONOCHROME2", compression=None, bits=12, **fields):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(values, tag, bits)
    if padding := fields.pop("PixelPaddingValue", None):
        file.add_new("PixelPaddingValue", "SS" if padding < 0 else "US", padding)
    file.update(fields)
    if compression:
        file.compress(compression)
    content = io.BytesIO()
    file.save_as(content, enforce_file_format=True)
    return content.getvalue()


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

"""The version of each thing that dr-lab computes and keeps. Keys hold these numbers, never source text.

Raise a number when the same inputs would give another output; tests/test_golden.py fails until you do. Users' work
of that kind is then computed again, so leave it alone for any other change. Each strategy has a `version` too.
"""

import functools
import platform
from collections.abc import Iterable
from importlib.metadata import version

__version__ = "0.6.0"
VERSIONS = {
    "synthetic": 1,  # the generated fundus images
    "images": 2,  # decoding, preprocessing and the audits' summaries of an image
    "duplicates": 1,  # which images show one photograph
    "shortcuts": 1,
    "augmentation": 1,
    "backbones": 1,  # how one is built, and its starting weights
    "features": 1,
    "training": 3,  # from images and settings to the weights of a network or head
    "inference": 1,  # from a saved model to probabilities
    "metrics": 1,  # they choose checkpoints
    "decisions": 2,  # thresholds, calibration and blend weights; they also choose among trials
    "statistics": 3,  # from predictions to the summary and the verdicts
}
PACKAGES = (
    *("dr-lab", "torch", "pytorch-lightning", "timm", "albumentations", "opencv-python-headless"),
    *("imbalanced-learn", "torchmetrics", "scikit-learn", "numpy", "pandas"),
)


def versions_of(*products: str) -> dict[str, int]:
    return {name: VERSIONS[name] for name in products}


@functools.cache
def installed(package: str) -> str:
    return __version__ if package == "dr-lab" else version(package)  # a checkout runs without being installed


def installed_packages() -> dict[str, list[str]]:
    """Lists, since work that was resumed or collected may have met several versions of a package."""
    return {"python": [platform.python_version()]} | {name: [installed(name)] for name in PACKAGES}


def all_packages(records: Iterable[dict[str, list[str]]]) -> dict[str, list[str]]:
    found: dict[str, set[str]] = {}
    for record in records:
        for name, numbers in record.items():
            found.setdefault(name, set()).update(numbers)
    return {name: sorted(numbers) for name, numbers in found.items()}

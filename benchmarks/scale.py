"""Time and private memory of each step, on growing numbers of small synthetic images."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

EXPERIMENT = """
data: {root: data}
preprocess: {size: 32}
backbones: [{small_cnn: {weights: random}}]
strategies: [none]
training: {mode: finetune, epochs: 1, batch_size: 128}
evaluation: {split: holdout, seeds: [0]}
output: run
"""
STEPS = {
    "ingest and audit": "inspect study.yaml",
    "one epoch, to the report": "run study.yaml",
    "report": "report run",
    "predict": "predict run data/images --out out.csv",
}


def write_images(folder, count):
    """One in a hundred is a re-encoded copy of the one before."""
    rng, lines = np.random.default_rng(0), ["image,grade,patient"]
    (folder / "images").mkdir(parents=True)
    for number in range(count):
        if number % 100 != 99:
            grade = int(rng.random() < 0.2)
            image = cv2.resize(rng.integers(40, 200, (16, 16, 3), np.uint8) + np.uint8(20 * grade), (48, 48))
        cv2.imwrite(str(folder / f"images/{number}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, 80 + number % 2 * 10])
        lines.append(f"{number},{grade},{number // 2}")
    (folder / "labels.csv").write_text("\n".join(lines))


def measure(folder, arguments, cache):
    started, most = time.perf_counter(), 0
    command, environment = [sys.executable, "-m", "dr_lab", *arguments.split()], os.environ | {"DR_LAB_CACHE": cache}
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            private = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            most = max(most, int(private.group(1)) if private else 0)
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"dr-lab {arguments} failed")
    return time.perf_counter() - started, most / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[10_000, 100_000])
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as scratch:
            write_images(Path(scratch, "data"), count)
            Path(scratch, "study.yaml").write_text(EXPERIMENT)
            for name, arguments in STEPS.items():
                seconds, memory = measure(scratch, arguments, f"{scratch}/cache{name == 'predict'}")
                print(
                    f"{count:7,} images, {name:25}{seconds:6.1f} s "
                    f"{1000 * seconds / count:5.2f} ms each {memory:4.1f} GB",
                    flush=True,
                )


if __name__ == "__main__":
    main()

"""Errors of the duplicate finder on a folder of images: copies that it misses, and pairs that it joins."""

import argparse
from pathlib import Path

import cv2
import numpy as np

from dr_lab.data.decoding import decode
from dr_lab.data.duplicates import SAME_PICTURE, find_copies, unit_patterns
from dr_lab.data.fingerprints import detail
from dr_lab.data.sources.image_files import walk_images

CHANGES = {"JPEG 75": (1, 75), "60% size": (0.6, 95), "both": (0.6, 75)}
COPIES = 200


def changed(image, scale, quality):
    smaller = cv2.resize(image[..., ::-1], None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return decode(cv2.imencode(".jpg", smaller, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()).pixels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    names = list(walk_images(folder))
    details = np.stack([detail(decode((folder / name).read_bytes()).pixels) for name in names])
    originals = [decode((folder / name).read_bytes()).pixels for name in names[:COPIES]]
    for name, change in CHANGES.items():
        everything = np.vstack([details, [detail(changed(image, *change)) for image in originals]])
        picture = find_copies(np.arange(len(everything)), everything)
        print(f"{name}: {np.mean(picture[: len(originals)] == picture[len(names) :]):.1%} of the copies found")
    likeness = np.triu(unit_patterns(details) @ unit_patterns(details).T, 1)
    print(f"Of {len(names) * (len(names) - 1) // 2:,} pairs, these are joined and not identical. Check them by eye:")
    for one, other in np.argwhere((likeness >= SAME_PICTURE) & (likeness < 0.99999)):
        print(f"  {likeness[one, other]:.3f} {names[one]} {names[other]}")


if __name__ == "__main__":
    main()

"""Reads a folder for each class, which may lie under subsets, folds or patients, with masks beside the images."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

import pandas as pd

from dr_lab.base.errors import DrLabError
from dr_lab.config.data import Data
from dr_lab.data.file_metadata import ImageFiles
from dr_lab.data.sources.image_files import EXCLUDED, bare_id, matching_ids, walk_images
from dr_lab.data.sources.positive import means_health
from dr_lab.data.sources.table_files import normal
from dr_lab.data.sources.words import ROLES, role_of

MASK, TWIN = "segmentation mask", "identical file in a twin folder"
_MASK_FOLDER = re.compile(r"(.*[ _-])?(masks|segmentations?|ground[ _-]?truths?|annotations)|mask|gt")
_MASK_NAME = re.compile(
    r"(?P<before>.+?)[ _.-](masks?|seg|segmentation|superpixels|gt|label|annotation)([ _-]?\d+)?"
    r"|(mask|seg)[ _-](?P<after>.+)"
)
_FOLD = re.compile(r"(fold|split|cv)[ _-]?\d+")
_NO_CLASS = re.compile(r".*(fold|split|part|batch|set|site|patient|subject|sub|images?)[ _-]?\d+|cv[ _-]?\d+")

File = tuple[str, ...]  # the names in a path


def folder_rows(root: Path, data: Data, files: ImageFiles) -> pd.DataFrame:
    """With image, label, subset, where, path, and left_out for a file that is no image of its own."""
    for key in ("image", "label", "findings"):
        if getattr(data, key):
            raise DrLabError(f"data.{key} names a column, but {root} has no label table. Set data.labels.")
    every = [tuple(file.split("/")) for file in walk_images(root)]
    if not every:
        raise DrLabError(f"{root} holds no images. Check data.root.")
    reasons = {} if "masks" in data.allow else dict.fromkeys(_masks(every), MASK)
    for pattern in (name for name in data.exclude if "*" in name):  # a whole folder may be in the way
        files_by_id = {bare_id("/".join(file)): file for file in every}
        reasons |= {files_by_id[image]: EXCLUDED for image in matching_ids(files_by_id, pattern)}
    reasons |= dict.fromkeys(_twins([file for file in every if file not in reasons], root, files), TWIN)
    kept = [file for file in every if file not in reasons]
    level = data.class_level - 1 if data.class_level else _class_level(kept, root)

    rows = pd.DataFrame({"image": ["/".join(file) for file in every]}, dtype=str)
    rows["label"] = [file[level] if len(file) > level + 1 and file not in reasons else "" for file in every]
    if len(set(rows.label) - {""}) < 2:
        raise DrLabError(
            f"{root} has neither a known layout nor a folder for each of two or more classes. "
            "Name the label table with data.labels; `dr-lab list` shows the known layouts."
        )
    subsets = {folders: _subset(folders, level) for folders in {file[:-1] for file in every}}
    rows["subset"] = [subsets[file[:-1]] for file in every]
    return rows.assign(where=root.name, path=f"{root}/" + rows.image, left_out=[reasons.get(x, "") for x in every])


def _subset(folders: File, level: int) -> str:
    above, below = folders[:level], folders[level + 1 : level + 2]
    roles = [*map(role_of, above), *(ROLES.get(normal(name), "") for name in below)]
    return next(filter(None, roles[::-1]), "") or next((name for name in above if _FOLD.fullmatch(normal(name))), "")


def in_mask_folder(file: str) -> bool:
    return any(_MASK_FOLDER.fullmatch(normal(name)) for name in file.split("/")[:-1])


def _masks(files: list[File]) -> list[File]:
    """In a folder of masks, or named after another file."""
    stems = {bare_id(file[-1]) for file in files}
    above_all = len(Path(os.path.commonpath(["/".join(file[:-1]) for file in files])).parts)
    folders = {above for above in {x[:-1] for x in files} if in_mask_folder("/".join((*above[above_all:], "")))}

    def is_mask(file: File) -> bool:
        named = _MASK_NAME.fullmatch(bare_id(file[-1]))
        return file[:-1] in folders or bool(named and (named["before"] or named["after"]) in stems)

    return list(filter(is_mask, files))


def _twins(files: list[File], root: Path, known: ImageFiles) -> list[File]:
    """Archives are often published with the same folders twice: inside themselves, or in another letter case."""
    first: dict[File, File] = {}
    pairs = []
    for file in sorted(files, key=len):
        lowered = tuple(name.casefold() for name in file)
        twin = first.get(lowered) or (first.get(lowered[1:]) if len(file) > 2 else None)
        if twin:
            pairs.append((file, twin))
        first.setdefault(lowered, file)
    keys = iter(known.keys([f"{root}/{'/'.join(file)}" for pair in pairs for file in pair]))
    return [file for (file, _), one, other in zip(pairs, keys, keys, strict=True) if one and one == other]


def _class_level(files: list[File], root: Path, level: int = 0) -> int:
    below: dict[str, set[str]] = defaultdict(set)  # each folder's subfolders, with "" for its own files
    for file in files:
        if len(file) > level + 1:
            below[normal(file[level])].add(normal(file[level + 1]) if len(file) > level + 2 else "")
    names = sorted(below)
    exact, roles = [name for name in names if name in ROLES], list(map(role_of, names))
    are_subsets = all(roles) and (exact == names or len(set(roles)) == len(roles))
    if exact and not are_subsets:
        raise DrLabError(
            f"{root} has {', '.join(sorted(set(names) - set(exact)))} beside train, val or test folders. "
            "Set data.images to a folder that holds only classes or only subsets, "
            "or leave a folder out with data.exclude='*NAME/*'."
        )
    has_subfolders = any(subfolders - {""} for subfolders in below.values())
    if names and (are_subsets or (len(names) == 1 and has_subfolders)):
        return _class_level(files, root, level + 1)
    are_ids = len(names) > 3 and all(re.search(r"\d{3}", name) for name in names)
    if len(names) > 1 and (are_ids or all(map(_NO_CLASS.fullmatch, names))):
        if has_subfolders:
            return _class_level(files, root, level + 1)
        raise DrLabError(
            f"The folders {', '.join(names[:4])} in {root} look like folds, batches or patients, not classes. "
            f"Name the label table with data.labels; or, if they are the classes, set data.class_level={level + 1}."
        )
    uses = Counter(
        name
        for subfolders in below.values()
        for name in subfolders
        if name and name not in ROLES and not _NO_CLASS.fullmatch(name)
    )
    shared = sorted(name for name, count in uses.items() if count >= max(2, len(names) / 2))
    is_clear = any(map(means_health, names)) and all(re.search(r"\d|left|right", name) for name in shared)
    if len(shared) > 1 and 2 * len(shared) >= len(uses) and not is_clear:
        raise DrLabError(
            f"In {root}, the folders {', '.join(names[:4])} hold the same subfolders, {', '.join(shared[:4])}. "
            f"Which are the classes? Set data.class_level={level + 1} for the first, or {level + 2} for the second."
        )
    return level

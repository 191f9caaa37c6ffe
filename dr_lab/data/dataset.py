"""All of an experiment's images in one table of rows: read, cached, checked and grouped."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from dr_lab.base.classes import Classes
from dr_lab.base.console import say
from dr_lab.base.errors import DrLabError, Faults
from dr_lab.base.keys import key_of
from dr_lab.config.data import Data, External, Preprocess
from dr_lab.config.experiment import MAIN, MONITOR, PRETRAIN, Experiment
from dr_lab.data.cache import ImageCache, Images
from dr_lab.data.duplicates import find_copies, joined
from dr_lab.data.overlap import with_grouping_of, without_overlap
from dr_lab.data.recipes import Recipe
from dr_lab.data.sources.labels import label_key, pick
from dr_lab.data.sources.manifest import Manifest, find_files, read_labels, unlabelled
from dr_lab.data.steps import Size


@dataclass
class Dataset:
    """`rows` has set, image, label, target (the label's number), patient, part, path, key (in the cache),
    content (of its pixels), picture (equal for copies) and group (patients joined by copies, kept in one fold)."""

    rows: pd.DataFrame
    manifests: dict[str, Manifest]
    stands_for: dict[str, tuple[str, ...]]  # for a set with two labels, the classes that its positive one covers
    preprocess: Preprocess
    cache: ImageCache
    duplicates: pd.DataFrame

    @property
    def classes(self) -> Classes:
        return self.manifests[MAIN].classes

    @cached_property
    def files_digest(self) -> str:
        """Of the files that are scored."""
        scored = self.rows[~self.rows.set.isin((PRETRAIN, MONITOR))]
        return key_of({name: rows.key.tolist() for name, rows in scored.groupby("set")})

    @cached_property
    def fingerprint(self) -> str:
        rows = self.rows[self.rows.set == MAIN]
        return key_of(rows.key.tolist(), rows.label.tolist(), rows.group.tolist())

    def rows_of(self, name: str) -> np.ndarray:
        return np.flatnonzero(self.rows.set == name)

    def images(self, size: Size) -> Images:
        cache = self.cache if size == self.cache.size else ImageCache(self.cache.recipe, size)
        if cache is not self.cache:
            cache.ingest(self.rows.path.tolist())
        return cache.images(self.rows.key.tolist(), self.rows.path.tolist())

    def describe(self) -> str:
        return "\n".join(f"{name}: {manifest.describe()}" for name, manifest in self.manifests.items())


def load_dataset(experiment: Experiment, size: Size) -> Dataset:
    faults = Faults()
    settings = experiment.data_blocks
    manifests = {MAIN: read_labels(experiment.data, faults)}
    stands_for: dict[str, tuple[str, ...]] = {}
    for name, data in experiment.external.items():
        manifests[name], covered = _read_external(name, data, experiment.data, manifests[MAIN].classes, faults)
        stands_for |= {name: covered} if covered else {}
    if experiment.pretrain:
        manifests[PRETRAIN] = _read_beside(experiment.data, experiment.pretrain.data, PRETRAIN, faults, 2)
    if experiment.monitor:
        manifests[MONITOR] = unlabelled(experiment.monitor, manifests[MAIN].classes)

    preprocess = experiment.preprocess
    if preprocess.steps is None and not preprocess.recipe:
        preprocess = preprocess.model_copy(update={"recipe": manifests[MAIN].layout.recipe})
    cache = ImageCache(Recipe.of(preprocess), size)
    for name, manifest in manifests.items():
        find_files(manifest, faults)
        _ingest(manifest, cache, settings.get(name, experiment.data).skip_broken, faults)
    try:
        faults.raise_if_any()
    except DrLabError:
        say(f"{MAIN}: {manifests[MAIN].describe()}")  # what was understood helps to see what was not
        raise

    # Sorted, so that the order of a table's rows changes no result.
    parts = [manifest.named_rows().sort_values("image").assign(set=name) for name, manifest in manifests.items()]
    rows = pd.concat(parts).reset_index(names="listed_at")
    _group(rows, cache, near=experiment.data.duplicates == "near")
    duplicates = _list_duplicates(rows, stands_for)
    rows = without_overlap(
        rows, manifests, settings, gated=any("monitor" in name for name in experiment.training.keep_if)
    )
    return Dataset(rows, manifests, stands_for, preprocess, cache, duplicates)


def _read_beside(main: Data, data: Data, name: str, faults: Faults, fewest_classes: int) -> Manifest:
    """Reads another set, and finds its patients as the main set's are found wherever that is possible."""
    if (grouped := with_grouping_of(main, data)) != data:
        try:
            return read_labels(grouped, faults, fewest_classes)
        except DrLabError as error:
            raise DrLabError(
                f"{error}\nThe set '{name}' lies with the training data, so it takes data.group. If its patients are "
                "in another column, give it a `group` of its own; if they are other people, `same_patients: false`."
            ) from None
    if main.group and not (data.group or data.group_pattern):  # its table may have that column too
        with contextlib.suppress(DrLabError):
            found = read_labels(data.model_copy(update={"group": main.group}), trial := Faults(), fewest_classes)
            trial.raise_if_any()
            return found
    return read_labels(data, faults, fewest_classes)


def _read_external(
    name: str, data: External, main: Data, model: Classes, faults: Faults
) -> tuple[Manifest, tuple[str, ...]]:
    """The set in the model's classes; or in two of its own, with the model's classes that its positive one covers."""
    own = _read_beside(main, data.model_copy(update={"ordinal": False}), name, faults, 1)
    names = own.classes.names
    known = {label_key(name): number for number, name in enumerate(model.names)}
    fits = all(label_key(name) in known for name in names)
    if len(names) == 2 and (data.stands_for or (data.positive and not (fits and len(model) == 2))):
        if not data.positive:
            raise DrLabError(f"external.{name}: say which of {', '.join(names)} means disease, with `positive`.")
        disease = model.names[1:] if model.ordinal and len(model) > 2 else model.positive
        covered = pick(data.stands_for or disease, model.names, f"external.{name}.stands_for")
        if len(covered) == len(model):
            raise DrLabError(f"external.{name}.stands_for lists every class. Leave out those that are healthy.")
        return own, covered
    # Labels 0 and 1 could be two grades, or disease-or-none.
    if not fits or (len(names) == 2 < len(model) and model.ordinal):
        raise DrLabError(
            f"external.{name} has the labels {', '.join(names)}, and the model has {', '.join(model.names)}. "
            f"If they mean disease or none, name the diseased one in external.{name}.positive. Otherwise rename "
            f"them with external.{name}.map, or list all the model's classes in external.{name}.classes."
        )
    if data.positive and set(pick(data.positive, model.names, f"external.{name}.positive")) != set(model.positive):
        raise DrLabError(f"external.{name} has the model's classes, so it shares data.positive. Remove its own.")
    own.rows = own.rows.assign(target=[known[label_key(names[target])] for target in own.rows.target])
    own.classes = model
    return own, ()


def _ingest(manifest: Manifest, cache: ImageCache, skip_broken: bool, faults: Faults) -> None:
    paths = manifest.rows.path.tolist()
    keys, broken = cache.ingest(paths)
    broken.pop("", None)  # not found, and reported as such
    manifest.rows = manifest.rows.assign(key=keys)
    for path, reason in broken.items():
        if skip_broken:
            say(f"Skipped {path}: {reason}")
        else:
            faults.add("Images that cannot be read. Replace them, or set data.skip_broken=true", f"{path}: {reason}")
    if skip_broken:
        manifest.leave_out(pd.Series(["broken file" if path in broken else "" for path in paths], manifest.rows.index))


def _group(rows: pd.DataFrame, cache: ImageCache, near: bool) -> None:
    keys = rows.key.tolist()
    contents = cache.facts(keys, "content")
    rows["content"] = contents.astype(str)
    rows["picture"] = find_copies(contents, cache.facts(keys, "detail") if near else None)
    patient = rows.groupby(["set", "patient"]).ngroup().to_numpy()
    picture_in_set = rows.groupby(["set", "picture"]).ngroup().to_numpy()
    rows["group"] = rows.patient.groupby(joined(patient, picture_in_set)).transform("first")


def _list_duplicates(rows: pd.DataFrame, two_label_sets: Iterable[str]) -> pd.DataFrame:
    copies = rows[rows.picture.duplicated(keep=False)]
    copies = copies.assign(
        picture=pd.factorize(copies.picture)[0],
        identical=np.where(copies.content.duplicated(keep=False), pd.factorize(copies.content)[0], -1),
    )
    labelled = copies.label.mask((copies.label == "") | copies.set.isin(list(two_label_sets)))
    copies["conflict"] = labelled.groupby(copies.picture).transform("nunique") > 1
    return copies.sort_values("picture", kind="stable")[
        ["picture", "set", "image", "label", "identical", "conflict", "path"]
    ]

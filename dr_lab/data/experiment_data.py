"""All of an experiment's images in one table, with a row for each: read, cached, checked and grouped."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from dr_lab.base.classes import Classes
from dr_lab.base.console import say
from dr_lab.base.errors import DrLabError, Faults
from dr_lab.base.keys import key_of
from dr_lab.config.data import Data, Preprocess
from dr_lab.config.experiment import MAIN, MONITOR, PRETRAIN, Experiment
from dr_lab.data.duplicates import Duplicates, find_duplicates, joined
from dr_lab.data.embeddings import embeddings_of
from dr_lab.data.file_metadata import ImageFiles
from dr_lab.data.image_cache import ImageCache, Images
from dr_lab.data.overlap import shares_patients, without_overlap
from dr_lab.data.plausibility import check_images
from dr_lab.data.recipes import recipe_of
from dr_lab.data.sets import read_sets
from dr_lab.data.sources.duplicate_names import sources_by_name
from dr_lab.data.sources.joins import named_column
from dr_lab.data.sources.manifest import Manifest
from dr_lab.data.sources.patients import describe_patients
from dr_lab.data.subgroups import Subgroups, subgroups_of
from dr_lab.standalone.decoding import shared_range
from dr_lab.standalone.recipe import Recipe
from dr_lab.standalone.steps import Size


@dataclass
class ExperimentData:
    """`rows` has set, image, label, target (the label's number), patient, subset, path, key (in the cache),
    content (of its pixels), picture (equal for duplicates) and group (what stays in one fold)."""

    rows: pd.DataFrame
    manifests: dict[str, Manifest]
    stands_for: dict[str, tuple[str, ...]]  # for a set with two labels, the classes that its positive one covers
    preprocess: Preprocess
    cache: ImageCache | None  # None where embeddings stand in for all images
    duplicates: pd.DataFrame
    added: tuple[str, ...]  # the sets that only join the training images
    subgroups: dict[str, dict[str, Subgroups]]  # by set and column, under the index of `rows`

    @property
    def classes(self) -> Classes:
        return self.manifests[MAIN].classes

    @property
    def recipe(self) -> Recipe:
        return self.cache.recipe if self.cache else Recipe(())

    @cached_property
    def files_digest(self) -> str:
        """Of the files that are scored."""
        scored = self.rows[~self.rows.set.isin((PRETRAIN, MONITOR))]
        return key_of({name: rows.key.tolist() for name, rows in scored.groupby("set")})

    @cached_property
    def fingerprint(self) -> str:
        rows = self.rows[self.rows.set == MAIN]
        return key_of(rows.key.tolist(), rows.label.tolist(), rows.group.tolist())

    @property
    def subgroup_table(self) -> pd.DataFrame:
        """Each image's subgroup in each column, under the index of `rows`."""
        sets = [{name: x.levels.astype(str) for name, x in columns.items()} for columns in self.subgroups.values()]
        return pd.concat([self.rows[[]][:0], *map(pd.DataFrame, sets)]).reindex(self.rows.index)

    def indices_of(self, name: str) -> np.ndarray:
        return np.flatnonzero(self.rows.set == name)

    def images(self, size: Size) -> Images:
        assert self.cache
        cache = self.cache if size == self.cache.size else ImageCache(self.cache.recipe, size, self.cache.files)
        if cache is not self.cache:
            cache.ingest(self.rows.path.tolist())
        return cache.images(self.rows.key.tolist(), self.rows.path.tolist())

    def other_columns(self, name: str = MAIN) -> pd.DataFrame:
        """The rest of a set's label table, such as age and sex, under the index of `rows`."""
        rows = self.rows[self.rows.set == name]
        return self.manifests[name].other_columns.reindex(rows.listed_at).set_axis(rows.index)

    def check_images(self, blocks: dict[str, Data]) -> None:
        """Apart from loading, so that `inspect` can still show what is wrong."""
        if not self.cache:
            return
        faults, keys = Faults(), self.rows.key.tolist()
        rows = self.rows.assign(**{field: self.cache.facts(keys, field) for field in ("is_blank", "is_mask")})
        for name, data in blocks.items():
            is_deep = isinstance(self.preprocess.intensity, tuple)
            check_images(name, rows[rows.set == name], list(data.allow), is_deep, faults)
        faults.raise_if_any()

    def describe(self) -> str:
        return "\n".join(f"{name}: {manifest.describe()}" for name, manifest in self.manifests.items())


def load_data(experiment: Experiment, size: Size | None) -> ExperimentData:
    """Without a `size`, no image is read, and the first table of embeddings tells which are duplicates."""
    faults, files, blocks = Faults(), ImageFiles(), experiment.data_blocks
    manifests, stands_for = read_sets(experiment, faults, files)
    preprocess = _resolved(experiment.preprocess, manifests, files)
    cache = size and ImageCache(recipe_of(preprocess), size, files, experiment.data.duplicates == "near")
    for name, manifest in manifests.items():
        if cache:
            _ingest(manifest, cache, blocks.get(name, experiment.data).skip_broken, faults)
    try:
        faults.raise_if_any()
    except DrLabError:  # what was understood helps to see what was not
        say(f"{MAIN}: {manifests[MAIN].describe()}\npatients: {describe_patients(manifests[MAIN])}")
        raise

    # Sorted, so that the order of a table's rows changes no result.
    subsets = [manifest.named_rows().sort_values("image").assign(set=name) for name, manifest in manifests.items()]
    rows = pd.concat(subsets).reset_index(names="listed_at")
    if cache:
        rows["content"] = cache.facts(rows.key.tolist(), "content").astype(str)
    else:
        rows["key"] = rows["content"] = embeddings_of(rows, experiment.embedding_tables[0]).contents.astype(str)
    _group(rows, cache.duplicates if cache else lambda keys: find_duplicates(np.array(keys), None), blocks)
    duplicates = _list_duplicates(rows, stands_for)
    gated = any("monitor" in name for name in experiment.training.keep_if)
    rows = without_overlap(rows, manifests, blocks, gated, experiment.also_train_on)
    return ExperimentData(
        rows,
        manifests,
        stands_for,
        preprocess,
        cache,
        duplicates,
        tuple(experiment.also_train_on),
        _subgroups(rows, manifests, blocks),
    )


def _subgroups(
    rows: pd.DataFrame, manifests: dict[str, Manifest], blocks: dict[str, Data]
) -> dict[str, dict[str, Subgroups]]:
    found: dict[str, dict[str, Subgroups]] = {}
    for name, data in blocks.items():
        own = rows[rows.set == name]
        for column, cuts in data.subgroup_cuts.items():
            cells = named_column(manifests[name], column).reindex(own.listed_at).set_axis(own.index)
            found.setdefault(name, {})[column] = subgroups_of(cells, own.image, column, cuts)
    return found


def _resolved(preprocess: Preprocess, manifests: dict[str, Manifest], files: ImageFiles) -> Preprocess:
    """With the layout's recipe, and the scale of the first set that has images with more than 8 bits."""
    if preprocess.steps is None and not preprocess.recipe:
        preprocess = preprocess.model_copy(update={"recipe": manifests[MAIN].layout.recipe})
    for manifest in () if preprocess.intensity else manifests.values():
        ranges = files.describe(manifest.rows.path.tolist())["range"]
        if len(deep := ranges[np.isfinite(ranges[:, 0])]):
            low, high = shared_range(deep)
            manifest.notes.append(
                f"{len(deep):,} images have more than 8 bits. In all of them, {low:g} becomes black and {high:g} white "
                "(preprocess.intensity)."
            )
            return preprocess.model_copy(update={"intensity": (low, high)})
    return preprocess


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


def _group(rows: pd.DataFrame, duplicates_among: Callable[[list[str]], Duplicates], blocks: dict[str, Data]) -> None:
    # The search is approximate, so the main set has one of its own: adding another set must not change its folds.
    is_main = (rows.set == MAIN).to_numpy()
    alone, is_transformed = duplicates_among(rows.key[is_main].tolist())
    across = alone if is_main.all() else duplicates_among(rows.key.tolist()).picture
    within = rows.assign(across=across).groupby(["set", "across"]).ngroup().to_numpy() + len(rows)
    within[is_main] = alone
    rows["is_transformed"], rows["is_named_duplicate"] = (
        np.append(is_transformed, np.zeros((~is_main).sum(), bool)),
        False,
    )
    if blocks[MAIN].duplicates == "near":
        origin = {name: MAIN if shares_patients(data, blocks[MAIN]) else name for name, data in blocks.items()}
        sources, rows["is_named_duplicate"] = sources_by_name(rows.image, rows.set.replace(origin) + "/" + rows.label)
        within = joined(within, pd.factorize(rows.set + "/" + sources)[0])
        across = joined(across, pd.factorize(sources)[0])
    rows["picture"] = joined(across, within)
    patient = rows.groupby(["set", "patient"]).ngroup().to_numpy()
    rows["group"] = rows.patient.groupby(joined(patient, within)).transform("first")


def _list_duplicates(rows: pd.DataFrame, two_label_sets: Iterable[str]) -> pd.DataFrame:
    duplicates = rows[rows.picture.duplicated(keep=False)]
    duplicates = duplicates.assign(
        picture=pd.factorize(duplicates.picture)[0],
        identical=np.where(duplicates.content.duplicated(keep=False), pd.factorize(duplicates.content)[0], -1),
    )
    labelled = duplicates.label.mask((duplicates.label == "") | duplicates.set.isin(list(two_label_sets)))
    duplicates["conflict"] = labelled.groupby(duplicates.picture).transform("nunique") > 1
    return duplicates.sort_values("picture", kind="stable")[
        ["picture", "set", "image", "label", "identical", "conflict", "path"]
    ]

"""Reads each set of an experiment: its labels, files and patients, in the main set's terms."""

import contextlib
from dataclasses import replace
from functools import partial

import pandas as pd

from dr_lab.base.classes import Classes
from dr_lab.base.errors import DrLabError, Faults
from dr_lab.config.data import Data, External
from dr_lab.config.experiment import MAIN, MONITOR, PRETRAIN, Experiment
from dr_lab.config.section import listed_or_empty
from dr_lab.data.file_metadata import ImageFiles
from dr_lab.data.overlap import shares_patients
from dr_lab.data.sources.labels import label_key, pick
from dr_lab.data.sources.manifest import Manifest
from dr_lab.data.sources.matching import assume_files, find_files
from dr_lab.data.sources.patients import patients_in_headers, patients_in_paths
from dr_lab.data.sources.reading import read_labels, unlabelled

StandsFor = dict[str, tuple[str, ...]]  # for a set with two labels, the classes that its positive one covers


def read_sets(experiment: Experiment, faults: Faults, files: ImageFiles) -> tuple[dict[str, Manifest], StandsFor]:
    blocks = experiment.data_blocks
    manifests: dict[str, Manifest] = {}
    stands_for: StandsFor = {}
    for name, data in blocks.items():
        taken = [path for other in blocks.values() if other is not data for path in listed_or_empty(other.labels)]
        taken += experiment.embedding_tables
        like = main.patients.source if (main := manifests.get(MAIN)) and main.patients else None
        read = partial(read_labels, files=files, taken=taken, patients_like=like)
        if isinstance(data, External) or name in experiment.also_train_on:
            read, data = partial(read, fewest_classes=1), data.model_copy(update={"ordinal": False})
        manifest = manifests[name] = _read_grouped(name, data, experiment.data, faults, read)
        if experiment.reads_images:
            find_files(manifest, data, faults, files)
        else:
            assume_files(manifest, data, faults)
        _find_patients_in_files(manifest, data, files, like)
        if isinstance(data, External):
            if covered := _in_classes_of_model(name, manifest, data, manifests[MAIN].classes):
                stands_for[name] = covered
        elif name in experiment.also_train_on:
            in_same_classes(f"also_train_on.{name}", manifest, data, manifests[MAIN].classes)
        elif len(manifest.classes) == 2 and not manifest.classes.positive:
            if name == MAIN:
                _ask_for_positive(manifest, faults)
            elif name == PRETRAIN:  # nothing is decided or reported there
                manifest.classes = replace(manifest.classes, positive=manifest.classes.names[1:])
    if experiment.monitor:
        manifests[MONITOR] = unlabelled(experiment.monitor, manifests[MAIN].classes)
    return manifests, stands_for


def _read_grouped(name: str, data: Data, main: Data, faults: Faults, read: partial[Manifest]) -> Manifest:
    """Another set's patients are found as the main set's are, wherever that is possible."""
    if data.group or data.group_pattern or not (main.group or main.group_pattern):
        return read(data, faults)
    grouped = data.model_copy(update={"group": main.group, "group_pattern": main.group_pattern})
    if shares_patients(data, main):
        try:
            return read(grouped, faults)
        except DrLabError as error:
            raise DrLabError(
                f"{error}\nThe set '{name}' lies with the training data, so it takes data.group. If its patients are "
                "in another column, give it a `group` of its own; if they are other people, `same_patients: false`."
            ) from None
    with contextlib.suppress(DrLabError):  # its table may have that column too, or its names that pattern
        manifest = read(grouped, trial := Faults())
        trial.raise_if_any()
        if manifest.patients:
            return manifest
    return read(data, faults)


def _find_patients_in_files(manifest: Manifest, data: Data, files: ImageFiles, like: str | None) -> None:
    if data.group or data.group_pattern or manifest.rows.empty:
        return
    if not manifest.patients:
        manifest.set_patients(patients_in_paths(manifest.rows.path, manifest.rows.target, like))
    # DICOM headers count unless other evidence has joined more images: they may name the study, not the patient.
    ids = [text.decode(errors="ignore") for text in files.describe(manifest.rows.path.tolist())["patient"]]
    found = patients_in_headers(pd.Series(ids, manifest.rows.index, dtype=str), like) if any(ids) else None
    if found and (
        not manifest.patients or found.ids.fillna(manifest.rows.image).nunique() < manifest.rows.patient.nunique()
    ):
        manifest.set_patients(found)


def _ask_for_positive(manifest: Manifest, faults: Faults) -> None:
    classes = manifest.classes
    for name, count in zip(classes.names, classes.count(manifest.rows.target.to_numpy()), strict=True):
        faults.add(
            "Which class is the disease? Sensitivity and PPV are about it, and the names do not say. "
            "If these are not the classes, set data.labels, data.label or data.class_level. Otherwise choose one",
            f"data.positive={name} ({count:,} images)",
        )


def _in_classes_of_model(name: str, manifest: Manifest, data: External, model: Classes) -> tuple[str, ...]:
    """Gives the set the model's classes; or leaves it two of its own, and says which its positive one covers."""
    names = manifest.classes.names
    fits = set(map(label_key, names)) <= set(map(label_key, model.names))
    if len(names) == 2 and (data.stands_for or (data.positive and not (fits and len(model) == 2))):
        if not data.positive:
            raise DrLabError(f"external.{name}: say which of {', '.join(names)} means disease, with `positive`.")
        disease = model.names[1:] if model.ordinal and len(model) > 2 else model.positive
        if not (data.stands_for or disease):
            raise DrLabError(f"external.{name}: list the classes that {data.positive[0]} covers in `stands_for`.")
        covered = pick(data.stands_for or disease, model.names, f"external.{name}.stands_for")
        if len(covered) == len(model):
            raise DrLabError(f"external.{name}.stands_for lists every class. Leave out those that are healthy.")
        return covered
    hint = f"If they mean disease or none, name the diseased one in external.{name}.positive. Otherwise rename"
    in_same_classes(f"external.{name}", manifest, data, model, hint)
    return ()


def in_same_classes(key: str, manifest: Manifest, data: Data, model: Classes, hint: str = "Rename") -> None:
    names = manifest.classes.names
    known = {label_key(name): number for number, name in enumerate(model.names)}
    # Labels 0 and 1 could be two grades, or disease-or-none.
    if not known.keys() >= set(map(label_key, names)) or (len(names) == 2 < len(model) and model.ordinal):
        raise DrLabError(
            f"{key} has the labels {', '.join(names)}, and the model has {', '.join(model.names)}. "
            f"{hint} them with {key}.map, or list all the model's classes in {key}.classes."
        )
    if data.positive and set(pick(data.positive, model.names, f"{key}.positive")) != set(model.positive):
        raise DrLabError(f"{key} has the model's classes, so it shares data.positive. Remove its own.")
    manifest.rows = manifest.rows.assign(target=[known[label_key(names[target])] for target in manifest.rows.target])
    manifest.classes = model

"""The methods' sentences about each set of images: its size, what was left out of it, and what it was used for."""

from collections.abc import Iterator
from typing import Any

from dr_lab.base.console import counted
from dr_lab.config.experiment import MAIN, MONITOR
from dr_lab.reporting.display_names import listed
from dr_lab.run_folder.records import RunRecord


def class_counts(about: dict[str, Any]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in about["counts"].items())


def patient_count(about: dict[str, Any]) -> int | None:
    """None unless every image's patient is known. Format 1 saved only the groups, which duplicates may have joined."""
    return about.get("patients") if about["has_patients"] and not about.get("images_without_patient") else None


def size_of(about: dict[str, Any], noun: str = "image") -> str:
    patients = patient_count(about)
    return counted(about["images"], noun) + (f" of {patients:,} patients or lesions" if patients else "")


def exclusions(about: dict[str, Any], of: str) -> str:
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in about["left_out"].items())
    return f"Before that, we left {counted(sum(about['left_out'].values()), 'image')} out of {of} ({reasons})." * bool(
        reasons
    )


def _named(record: RunRecord, names: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((name, record.audit["sets"][name]) for name in names if name in record.audit["sets"])


def _overlap(record: RunRecord, name: str) -> Iterator[str]:
    sets = record.audit["sets"]
    yield exclusions(sets[name], "it")
    if doubtful := sets[name].get("ids_in_other_sets"):
        yield f"Of its patient ids, {doubtful:,} also occur in another set, and were taken to be other people."
    elif not (sets[name]["has_patients"] and sets[MAIN]["has_patients"]):
        yield "Without patient ids in both sets, we could not rule out that it shares patients with the main data set."


def training_sets(record: RunRecord) -> Iterator[str]:
    for name, about in _named(record, record.experiment.also_train_on):
        yield (
            f"The set {name} had {size_of(about)} ({class_counts(about)}). They joined the training images of every "
            "fold, and were never used for validation or scored."
        )
        yield from _overlap(record, name)
    if about := record.audit["sets"].get(MONITOR):
        yield f"We followed the predictions on {counted(about['images'], 'unlabelled image')} during training."


def external_sets(record: RunRecord) -> Iterator[str]:
    externals = dict(_named(record, record.experiment.external))
    for name, about in externals.items():
        yield f"The external set {name} had {size_of(about)} ({class_counts(about)})."
        yield from _overlap(record, name)
        if two := record.question.two_label_sets.get(name):
            yield f"It has two labels, of which the positive one stood for {listed(list(two.stands_for), 100)}."
    others = ["the test set"] * bool(record.facts["test_images"])
    others += [f"the external set{'s' * (len(externals) > 1)}"] * bool(externals)
    if others:
        yield (
            f"Each model scored {listed(others)} with the thresholds and calibration from its own validation images, "
            "and we averaged the models' scores."
        )
        yield "We compared those scores with the held-out ones as independent samples, by combining their intervals."
        if how := record.experiment.inference.folds:
            yield {
                "ensemble": "We also scored the mean of the folds' probabilities, under the mean of their thresholds.",
                "median": "We also scored the model of the fold with the median held-out AUC.",
            }[how]
    if not externals:
        yield "There was no external set."

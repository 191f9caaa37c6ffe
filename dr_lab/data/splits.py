"""Splits groups of images into training, validation and held-out images."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dr_lab.base.classes import Classes
from dr_lab.base.console import counted
from dr_lab.base.errors import DrLabError, Faults
from dr_lab.config.evaluation import Evaluation

MAX_FOLDS = 100
MOST_DRAWS = 20
INNER_FOLDS = 4


@dataclass(frozen=True)
class Split:
    train: np.ndarray
    validation: np.ndarray
    held_out: np.ndarray


@dataclass(frozen=True)
class Splits:
    by_fold_and_seed: dict[tuple[int, int], Split]
    fold_names: list[str]
    test: np.ndarray  # set aside from every fold
    method: str
    has_given_validation: bool  # given with the data, and so the same for every seed
    untrained_duplicates: int = 0  # images that are not trained on, since a given subset holds out a duplicate of them

    @property
    def vary_by_seed(self) -> bool:
        return len({split.held_out.tobytes() for split in self.by_fold_and_seed.values()}) > len(self.fold_names)


def describe_untrained_duplicates(count: int) -> str:
    return (
        f"The given subsets share photographs. We left {counted(count, 'image')} out of training and validation, "
        "because an altered duplicate of each is in a subset that is held out."
    )


def stratified_group_split(
    labels: np.ndarray, groups: np.ndarray, shares: Sequence[float], rng: np.random.Generator
) -> np.ndarray:
    """Numbers each image's subset, keeping groups whole and every class as near to the `shares` as it can.

    Groups with the rarest class go first, each to the subset that has least of that class for its share.
    """
    group_of = pd.factorize(groups)[0]
    counts = np.zeros((group_of.max() + 1, labels.max() + 1), int)
    np.add.at(counts, (group_of, labels), 1)
    totals = counts.sum(0)
    rarest = np.where(counts > 0, totals, totals.sum() + 1).argmin(1)
    order = np.lexsort((rng.random(len(counts)), -counts.sum(1), rarest, totals[rarest]))

    subsets = range(len(shares))
    held = [[0] * counts.shape[1] for _ in subsets]
    subset_of = np.empty(len(counts), int)
    for group, label, row in zip(order.tolist(), rarest[order].tolist(), counts[order].tolist(), strict=True):
        subset = min(
            subsets, key=lambda subset: (held[subset][label] / shares[subset], sum(held[subset]) / shares[subset])
        )
        held[subset] = [old + new for old, new in zip(held[subset], row, strict=True)]
        subset_of[group] = subset
    return subset_of[group_of]


def set_aside(rows: pd.DataFrame, share: float, *seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    aside = _split_numbers(rows, (1 - share, share), *seed) == 1
    return rows[~aside], rows[aside]


def _split_numbers(rows: pd.DataFrame, shares: Sequence[float], *seed: int) -> np.ndarray:
    return stratified_group_split(rows.target.to_numpy(), rows.group.to_numpy(), shares, np.random.default_rng(seed))


def make_splits(rows: pd.DataFrame, classes: Classes, evaluation: Evaluation, column: str | None) -> Splits:
    """`rows` has image, target, group and subset; its index numbers the rows."""
    given = bool(column) or evaluation.split == "official"
    validation = test = rows[:0]
    if given:
        _check_subsets(rows, column)
        names = sorted(rows.subset.unique(), key=lambda name: (len(name), name) if name.isdigit() else (0, name))
        if set(names) <= {"train", "val", "test"}:
            names = ["test" if "test" in names else "val"]
            validation = rows[(rows.subset == "val") & (names == ["test"])]
        held_out = {(fold, seed): rows.subset == name for fold, name in enumerate(names) for seed in evaluation.seeds}
        method = "the official split" if not column else f"the subsets in the column '{column}'"
    else:
        kfold = evaluation.split == "kfold"
        _check_counts(rows, classes, (max(evaluation.folds, 3) if kfold else 3) + bool(evaluation.test))
        if evaluation.test:
            rows, test = set_aside(rows, evaluation.test, evaluation.split_seed, 0)
        shares = [1.0] * evaluation.folds if kfold else [evaluation.holdout, 1 - evaluation.holdout]
        names, held_out = [str(fold) for fold in range(evaluation.folds if kfold else 1)], {}
        for seed in evaluation.seeds:  # new folds for each seed, so that the luck of the folds averages out
            fold_of = _split_numbers(rows, shares, evaluation.split_seed, 1, seed if kfold else 0)
            held_out |= {(fold, seed): fold_of == fold for fold in range(len(names))}
        method = (
            f"stratified {evaluation.folds}-fold cross-validation"
            if kfold
            else (f"a stratified {evaluation.holdout:.0%} hold-out split")
        )

    splits = {}
    duplicates: set[int] = set()
    for fold, seed in itertools.product(range(len(names)), evaluation.seeds):
        is_held_out = held_out[fold, seed]
        rest = rows.loc[~is_held_out, ["target", "group"]].drop(validation.index)
        # Publishers often augment before they split. Their test subset stays whole, and its duplicates are not learnt.
        given_validation = validation[~validation.group.isin(rows.group[is_held_out])]
        is_duplicate = rest.group.isin(rows.group[is_held_out]) | rest.group.isin(validation.group)
        duplicates.update(rest.index[is_duplicate], validation.index.difference(given_validation.index))
        rest = rest[~is_duplicate]
        # Each seed has other validation images, so that their luck averages out and shows as seed noise.
        train, checked = (
            (rest, given_validation) if len(validation) else _validation_split(rest, evaluation, fold, seed)
        )
        _check_every_class({"training": train, "validation": checked}, classes, names[fold])
        splits[fold, seed] = Split(
            *(subset.to_numpy() for subset in (train.index, checked.index, rows.index[is_held_out]))
        )
    return Splits(splits, names, test.index.to_numpy(), method, len(validation) > 0, len(duplicates))


def _validation_split(
    rows: pd.DataFrame, evaluation: Evaluation, fold: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Where a few patients each have several classes, a draw can leave a class out. Then another is made."""
    for attempt in range(MOST_DRAWS):
        again = (attempt,) if attempt else ()
        subsets = set_aside(rows, evaluation.validation, evaluation.split_seed, 2, fold, seed, *again)
        if all(subset.target.nunique() == rows.target.nunique() for subset in subsets):
            break
    return subsets


def inner_folds(labels: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Folds within one fold's training images, such that each leaves some images of every class to train on."""
    rng = np.random.default_rng(seed)
    for _ in range(MOST_DRAWS):
        folds = pd.factorize(stratified_group_split(labels, groups, [1] * INNER_FOLDS, rng), sort=True)[0]
        if all(len(set(folds[labels == label])) > 1 for label in np.unique(labels)):
            return folds
    raise DrLabError(
        "A class has too few patients for cross-validation within the training images. Merge it with data.map, drop "
        "it with data.ignore, or set training.solver=gradient."
    )


def _check_counts(rows: pd.DataFrame, classes: Classes, needed: int) -> None:
    faults = Faults()
    for number, name in enumerate(classes.names):
        groups = rows.group[rows.target == number]
        if groups.nunique() < needed:
            faults.add(
                f"Classes too small for this split, which needs {needed} patients or distinct images of each. "
                "Use fewer folds, merge them with data.map, or drop them with data.ignore",
                f"class {name}: {len(groups)} images in {groups.nunique()} groups",
            )
    faults.raise_if_any()


def _check_every_class(roles: dict[str, pd.DataFrame], classes: Classes, fold: str) -> None:
    faults = Faults()
    for role, rows in roles.items():
        for name, count in zip(classes.names, classes.count(rows.target.to_numpy()), strict=True):
            if not count:
                faults.add(
                    "Classes too small for this split. Use fewer folds, merge them with data.map, "
                    "or drop them with data.ignore",
                    f"class {name}: none in the {role} images of fold {fold}",
                )
    faults.raise_if_any()


def _check_subsets(rows: pd.DataFrame, column: str | None) -> None:
    names = set(rows.subset)
    roles = names & {"train", "val", "test"}
    if not 2 <= len(names) <= MAX_FOLDS or "" in names or (roles and (roles != names or "train" not in roles)):
        source = f"The column '{column}'" if column else "The official split"
        raise DrLabError(
            f"{source} has the subsets: {', '.join(sorted(names)[:10]) or 'none'}. It needs train with val or test, "
            f"or else 2 to {MAX_FOLDS} folds or sites. Correct it, or use evaluation.split=kfold with no data.split."
        )
    faults = Faults()
    for _, members in rows[rows.groupby("group").subset.transform("nunique") > 1].groupby("group"):
        is_augmented = "is_transformed" in members and (members.is_transformed | members.is_named_duplicate).any()
        if is_augmented and (members.groupby("patient").subset.nunique() == 1).all():
            continue
        faults.add(
            "Patients or duplicate images that lie in two subsets. Move each into one subset, "
            "or list the images to drop in data.exclude. If the patients were misread, set data.group",
            ", ".join(members.image + " (" + members.subset + ")"),
        )
    faults.raise_if_any()

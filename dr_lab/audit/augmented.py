"""Whether a set was augmented before it was published."""

from dr_lab.config.experiment import MAIN
from dr_lab.data.dataset import Dataset

LEAST_SHARE = 0.05  # of a class; a few copies are found in most real sets
FEWEST_COPIES = 3


def augmented_classes(dataset: Dataset) -> dict[str, dict[str, int]]:
    """For each class that looks augmented, its images and how many of them are an augmenter's copies."""
    rows = dataset.rows[dataset.rows.set == MAIN]
    pictures = rows.groupby(["label", "picture"]).is_augmented.agg(["size", "sum"])
    # One image of each picture is its source, unless it stands alone under a copy's name.
    copies = pictures["sum"].clip(upper=(pictures["size"] - 1).clip(lower=1)).groupby("label").sum()
    images = rows.label.value_counts()
    return {
        label: {"images": int(images[label]), "copies": int(copies[label])}
        for label in dataset.classes.names
        if copies.get(label, 0) >= max(FEWEST_COPIES, LEAST_SHARE * images.get(label, 0))
    }


def describe_augmented(classes: dict[str, dict[str, int]]) -> str:
    if not classes:
        return ""
    counts = "; ".join(f"{label}: {own['copies']:,} of {own['images']:,} images" for label, own in classes.items())
    return (
        f"This set looks augmented: it holds mirrored, turned or otherwise changed copies ({counts}). "
        "The copies that were found stay in one fold with their source, but they are scored too, and the class counts "
        "hide the true imbalance. Use the original images if you can."
    )

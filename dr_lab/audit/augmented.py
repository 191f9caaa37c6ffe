"""Whether a set was augmented before it was published."""

from dr_lab.config.experiment import MAIN
from dr_lab.data.experiment_data import ExperimentData

LEAST_SHARE = 0.1  # of a class; a few duplicates are found in most real sets
FEWEST_DUPLICATES = 3
# Two photographs of one lesion or chest can look like a turned duplicate, as up to a third of a HAM10000 class do.
LEAST_SHARE_WITHIN_PATIENTS = 0.4


def augmented_classes(dataset: ExperimentData) -> dict[str, dict[str, int]]:
    """For each class that looks augmented, its images and how many of them are altered duplicates."""
    rows = dataset.rows[dataset.rows.set == MAIN]
    pictures = rows.groupby(["label", "picture"]).agg(
        images=("image", "size"),
        patients=("patient", "nunique"),
        named=("is_named_duplicate", "sum"),
        transformed=("is_transformed", "any"),
    )
    # One image of each picture is its source, unless it stands alone under a duplicate's name.
    named = pictures.named.clip(upper=(pictures.images - 1).clip(lower=1))
    pictures["copies"] = named.mask(pictures.transformed & (pictures.images > 1), pictures.images - 1)
    pictures["sure"] = pictures.copies.where(pictures.patients > 1, named)
    counts = pictures.groupby("label")[["images", "copies", "sure"]].sum()
    found = counts[
        (counts.copies >= FEWEST_DUPLICATES)
        & (
            (counts.sure >= LEAST_SHARE * counts.images)
            | (counts.copies >= LEAST_SHARE_WITHIN_PATIENTS * counts.images)
        )
    ]
    return {
        name: found.loc[name, ["images", "copies"]].to_dict() for name in dataset.classes.names if name in found.index
    }


def describe_augmented(classes: dict[str, dict[str, int]]) -> str:
    if not classes:
        return ""
    counts = "; ".join(f"{label}: {n['copies']:,} of {n['images']:,} images" for label, n in classes.items())
    return (
        "This set looks augmented: it holds mirrored, turned or otherwise altered duplicates, or several "
        f"photographs of one place ({counts}). The duplicates that were found stay in one fold with their source, "
        "but they are scored too, and the class counts hide the true imbalance. "
        "Use the original images if you can."
    )

"""Public data sets as they are distributed. Adding one is one entry in LAYOUTS."""

from dataclasses import dataclass

GRADES = ("0", "1", "2", "3", "4")
REFERABLE = ("2", "3", "4")


@dataclass(frozen=True)
class Source:
    """One label table. Names are patterns in lower case."""

    table: str
    images: str | None = None  # searched first, where subsets reuse file names or hold other pictures
    subset: str | None = None


@dataclass(frozen=True)
class Layout:
    name: str
    sources: tuple[Source, ...] = ()
    image: str | None = None
    label: str | None = None
    one_hot: bool = False  # a column for each class
    headerless: tuple[str, ...] = ()  # the columns of a list that has no header
    group: str | None = None
    group_pattern: str | None = None
    classes: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()
    ordinal: bool = False
    recipe: str = "plain"


def _retinopathy(name: str, *sources: Source, image: str, label: str, pattern: str | None = None) -> Layout:
    return Layout(
        name,
        sources,
        image,
        label,
        group_pattern=pattern,
        classes=GRADES,
        positive=REFERABLE,
        ordinal=True,
        recipe="fundus",
    )


TABLE = Layout("table")
FOLDERS = Layout("folders")
MEDMNIST = Layout("medmnist")
RETINAMNIST = Layout("retinamnist", classes=GRADES, positive=REFERABLE, ordinal=True, recipe="fundus")
# MedMNIST numbers its classes, and 0 is not always health.
MEDMNIST_SETS = {
    "retinamnist": RETINAMNIST,
    "breastmnist": Layout("medmnist", positive=("0",)),
    "octmnist": Layout("medmnist", positive=("0", "1", "2")),
    "dermamnist": Layout("medmnist", positive=("0", "1", "4")),
}

LAYOUTS = {
    layout.name: layout
    for layout in (
        _retinopathy("aptos", Source("train.csv", "train_images"), image="id_code", label="diagnosis"),
        _retinopathy(
            "eyepacs",
            Source("trainlabels.csv", "train", "train"),
            Source("retinopathy_solution.csv", "test", "test"),
            image="image",
            label="level",
            pattern=r"^(\d+)_(?:left|right)",
        ),
        _retinopathy(
            "idrid",
            Source("*idrid*training labels.csv", "*training set", "train"),
            Source("*idrid*testing labels.csv", "*testing set", "test"),
            image="Image name",
            label="Retinopathy grade",
        ),
        _retinopathy("messidor2", Source("messidor_data.csv"), image="image_id", label="adjudicated_dr_grade"),
        Layout(
            "ham10000",
            (Source("ham10000_metadata*"),),
            image="image_id",
            label="dx",
            group="lesion_id",
            positive=("akiec", "bcc", "mel"),
        ),
        Layout(
            "isic",
            (
                Source("isic*training_groundtruth.csv", "isic*training_input", "train"),
                Source("isic*validation_groundtruth.csv", "isic*validation_input", "val"),
                Source("isic*test_groundtruth.csv", "isic*test_input", "test"),
            ),
            image="image",
            one_hot=True,
            group="lesion_id",
            positive=("MEL", "BCC", "AK", "AKIEC", "SCC"),
        ),
        Layout(
            "covidx",
            tuple(Source(f"{subset}*.txt", subset, subset) for subset in ("train", "val", "test")),
            image="file",
            label="label",
            headerless=("patient", "file", "label", "source"),
            group="patient",
            positive=("positive", "COVID-19"),
        ),
        MEDMNIST,
        RETINAMNIST,
        FOLDERS,
        TABLE,
    )
}

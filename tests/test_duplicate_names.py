"""Sets that were augmented before they were published, as their file names and pixels show."""

import cv2
import numpy as np
import pandas as pd
import pytest

import dr_lab
from benchmarks.copies import augmented
from dr_lab.data.sources.duplicate_names import sources_by_name
from tests.helpers import experiment, picture, plan_of, save


def families(names, scopes=None):
    images = pd.Series(names)
    sources, _ = sources_by_name(images, pd.Series(scopes or ["ill"] * len(names)))
    return sorted(sorted(own) for _, own in images.groupby(sources) if len(own) > 1)


@pytest.mark.parametrize(
    "names",
    [
        ["img7_jpg.rf.3d37ef.jpg", "img7_jpg.rf.25e664.jpg"],
        ["img7.png", "aug_img7.png", "aug_3_img7.png", "aug_img7_4.png", "augmented-img7.jpg"],
        ["aug_0_img7.png", "aug_1_img7.png"],
        ["img7.png", "img7_aug2.png", "img7_flipped.png", "img7_rot90_hflip.png", "img7 - Copy (2).png"],
        ["img7.png", "ill_original_img7.png_0b9f1c2e-aaaa-bbbb-cccc-0123456789ab.png"],
    ],
)
def test_copies_share_a_source_and_its_neighbours_do_not(names):
    neighbours = ["img70.png", "img7_1.png", "img8_jpg.rf.99.jpg", "aug_img9.png", "carrot7.png", "august_img7.png"]
    assert families(names + neighbours) == [sorted(names)]


def test_equal_names_are_no_copies_in_other_classes_or_without_a_mark():
    assert not families(["ill/1_jpg.rf.aa.jpg", "well/1_jpg.rf.bb.jpg"], ["ill", "well"])
    assert not families(["train/1.png", "test/1.png"])
    assert not families(["0.png", *(f"aug_0_{number + 1000}.png" for number in range(200))])


def test_the_report_opens_with_the_classes_that_look_augmented(tmp_path):
    rng = np.random.default_rng(0)
    names = [f"healthy/h{n}.png" for n in range(24)] + [
        f"ill/{x}i{n}.png" for n in range(8) for x in ("", "aug_1_", "aug_2_")
    ]
    for name in names:  # no two look alike
        save(tmp_path / "data" / name, picture(rng, name.startswith("ill")))
    results = dr_lab.run(experiment(tmp_path / "data", tmp_path / "run"), "data.ordinal=false", "strategies=none")
    ill = results.predictions.query("label == 'ill'")
    assert ill.groupby(ill.image.str[-6:]).fold.nunique().tolist() == [1] * 8
    page = (results.path / "report.html").read_text()
    assert page.index("looks augmented") < page.index("<h2>") and "(ill: 16 of 24 images)" in page


def test_pixels_alone_show_an_augmented_class(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(20):
        source = cv2.resize(rng.integers(40, 200, (32, 32, 3), np.uint8), (128, 128), interpolation=cv2.INTER_CUBIC)
        for copy in range(3 if number < 6 else 1):
            save(
                tmp_path / f"data/{int(number < 6)}/{copy}x{number:02d}.jpg", augmented(source, rng) if copy else source
            )
    variant = plan_of(experiment(tmp_path / "data", tmp_path / "run")).first
    rows = variant.dataset.rows
    assert rows.group.nunique() == rows.groupby(["group", rows.image.str[-6:]]).ngroups == 20
    assert "(1: 12 of 18 images)" in variant.describe()


def test_an_official_split_keeps_its_test_part_and_learns_no_copy_of_it(tmp_path):
    rng = np.random.default_rng(0)
    for part, sources in (("train", range(20)), ("valid", range(16, 24)), ("test", [0, 1, 23, 30, 31])):
        for number in sources:
            save(tmp_path / f"data/{part}/{number % 2}/i{number}_jpg.rf.{part}.png", picture(rng, number % 2))
    settings = experiment(tmp_path / "data", tmp_path / "run")
    variant = plan_of(settings, "evaluation.split=official").first
    numbers = variant.dataset.rows.image.str.extract(r"i(\d+)_", expand=False).astype(int)
    found = [sorted(numbers[rows]) for rows in vars(variant.splits.by_fold_and_seed[0, 0]).values()]
    assert found == [list(range(2, 16)), list(range(16, 23)), [0, 1, 23, 30, 31]]
    assert (
        "We left 7 images out of training"
        in (dr_lab.run(settings, "evaluation.split=official").path / "report.html").read_text()
    )

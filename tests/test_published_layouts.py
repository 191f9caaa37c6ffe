"""Data sets in the shapes in which they are published. All are made up here, but for the last tests'."""

import shutil

import numpy as np
import pandas as pd
import pytest

from dr_lab import DrLabError
from tests.helpers import counts, experiment, picture, plan_of, read_set, save, touch


def table(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")


def files_of(manifest, root):
    return {row.path.removeprefix(f"{root}/"): row.label for row in manifest.named_rows().itertuples()}


@pytest.mark.parametrize(
    ("name", "folder", "header", "row"),
    [
        ("{}.csv", "{}_images", ["id_code,diagnosis"], "{},{}"),
        ("{}.txt", "{}", [], "{}.png {} "),
        ("{}/_labels.csv", "{}", ["filename, label"], "{}.png, {}"),
        ("labels/Eyes_{}_list.csv", "pictures/{}", ["ID;grade"], "{};{}"),
    ],
)
def test_a_table_for_each_part_whose_files_are_numbered_alike(tmp_path, name, folder, header, row):
    expected = {}
    for shift, part in enumerate(("train", "valid", "test")):
        labels = {number: (number + shift) % 2 for number in range(4)}
        table(tmp_path / name.format(part), *header, *(row.format(*pair) for pair in labels.items()))
        expected |= {f"{folder.format(part)}/{number}.png": str(label) for number, label in labels.items()}
    touch(tmp_path, *expected)
    manifest = read_set(tmp_path)
    assert files_of(manifest, tmp_path) == expected
    assert manifest.rows.subset.value_counts().to_dict() == {"train": 4, "val": 4, "test": 4}
    two = read_set(tmp_path, labels=[name.format("train"), name.format("test")])
    assert len(two.rows) == 8 and f"may hold labels: {name.format('valid')}." in two.describe()

    (tmp_path / folder.format("test") / "3.png").unlink()
    with pytest.raises(DrLabError, match="not found"):  # and is not taken from another part
        read_set(tmp_path)


def test_a_test_table_with_no_labels_and_a_sample_submission_are_not_read(tmp_path):
    table(tmp_path / "train.csv", "image,label", "a,0", "b,1")
    table(tmp_path / "test.csv", "image", "c")
    table(tmp_path / "sample_submission.csv", "image,label", "c,0")
    touch(tmp_path, "train/a.png", "train/b.png", "test/c.png")
    manifest = read_set(tmp_path)
    assert counts(manifest) == {"0": 1, "1": 1} and not manifest.notes


def test_placeholder_labels_and_one_parts_table_are_not_taken_for_the_truth(tmp_path):
    touch(tmp_path, *(f"{part}/{c}/{part}{c}.png" for part in ("train", "test") for c in "01"))
    table(tmp_path / "test.csv", "image,label", "test0,0", "test1,0")
    assert counts(read_set(tmp_path)) == {"0": 2, "1": 2}
    table(tmp_path / "train.csv", "image,label", "train0,0", "train1,1")
    manifest = read_set(tmp_path)
    assert counts(manifest) == {"0": 1, "1": 1} and "test.csv" in manifest.notes[0] and len(manifest.left_out) == 2


def test_a_folder_that_is_in_the_way_can_be_left_out(tmp_path):
    touch(tmp_path, *(f"imgs/{name}/{name}.png" for name in ("health", "tb", "test")))
    with pytest.raises(DrLabError, match=r"data\.exclude='\*NAME/\*'"):
        read_set(tmp_path)
    assert counts(read_set(tmp_path, exclude="*test/*")) == {"health": 1, "tb": 1}


def test_repeated_rows_are_one_image_if_they_agree(tmp_path):
    touch(tmp_path, "a.png", "b.png")
    table(tmp_path / "boxes.csv", "image,x,target", "a,0,1", "a.dcm,10,1.0", "b,,0")
    assert counts(read_set(tmp_path)) == {"0": 1, "1": 1}
    table(tmp_path / "boxes.csv", "image,class name", "a,Mass", "a,Effusion", "b,Mass")
    with pytest.raises(DrLabError, match=r"row 3: a, as in boxes\.csv, row 2"):
        read_set(tmp_path)
    assert files_of(read_set(tmp_path, findings="Effusion"), tmp_path) == {"a.png": "Effusion", "b.png": "no Effusion"}


@pytest.mark.parametrize(
    ("lines", "settings"),
    [
        (["Left-Fundus,Right-Fundus,left grade,right grade", "a.png,b.png,0,1", "c.png,,1,"], {"label": "right grade"}),
        (["od,os,g_od,g_os", "b,a,1,0", ",c,,1"], {"image": ["od", "os"], "label": ["g_od", "g_os"]}),
        (["image,left_eye_level,right_eye_level,patient", "a,0,,1", "b,,1,1", "c,1,,2"], {"label": "left_eye_level"}),
    ],
)
def test_both_eyes_of_a_row_are_read(tmp_path, lines, settings):
    touch(tmp_path, "a.png", "b.png", "c.png")
    table(tmp_path / "labels.csv", *lines)
    manifest = read_set(tmp_path, **settings)
    assert files_of(manifest, tmp_path) == {"a.png": "0", "b.png": "1", "c.png": "1"} and not manifest.left_out
    assert sorted(manifest.rows.groupby("patient").size()) == [1, 2]


def test_a_row_of_zeros_is_a_class_and_a_row_of_blanks_is_not(tmp_path):
    touch(tmp_path, *(f"{name}.png" for name in "abcd"))
    table(tmp_path / "truth.csv", "image_id,melanoma,keratosis", "a,1.0,0.0", "b,0.0,1.0", "c,0.0,0.0", "d,,")
    manifest = read_set(tmp_path)
    assert files_of(manifest, tmp_path) == {"a.png": "melanoma", "b.png": "keratosis", "c.png": "neither"}
    assert manifest.classes.positive == ("keratosis", "melanoma") and manifest.left_out == [("d", "no label")]


@pytest.mark.parametrize("both", ["Effusion|Mass", "Mass; Effusion", "\"['Mass', 'Effusion']\""])
def test_one_finding_is_taken_out_of_several(tmp_path, both):
    touch(tmp_path, *(f"{name}.png" for name in "abcd"))
    table(tmp_path / "t.csv", "Image Index,Finding Labels", f"a,{both}", "b,Effusion", "c,Mass", "d,Pleural Effusion")
    with pytest.raises(DrLabError, match=r"several findings.*data\.findings.*Effusion \(2 of 4\)"):
        read_set(tmp_path)
    manifest = read_set(tmp_path, findings="effusion")
    assert manifest.classes.is_positive[manifest.rows.target].tolist() == [True, True, False, False]
    with pytest.raises(DrLabError, match="no image has 'Efusion'"):
        read_set(tmp_path, findings="Efusion")


def test_ids_find_files_that_were_moved_converted_doubled_or_masked(tmp_path):
    touch(tmp_path, "Images/1/a.dcm.png", "Images/2/b.jpg", "masks/2/b.png")
    shutil.copytree(tmp_path / "Images", tmp_path / "images_again")
    table(tmp_path / "t.csv", "path,label", r"C:\scans\1\a.dcm,0", r"C:\scans\2\b.tif,1")
    manifest = read_set(tmp_path)
    assert files_of(manifest, tmp_path) == {"Images/1/a.dcm.png": "0", "Images/2/b.jpg": "1"}
    assert sorted(reason.split()[0] for _, reason in manifest.left_out) == ["identical", "identical", "segmentation"]


def test_the_test_parts_paths_do_not_match_training_images(tmp_path):
    touch(tmp_path, "train/1.png", "train/2.png")
    table(tmp_path / "t.csv", "path,label", "test/1.png,0", "test/2.png,1")
    with pytest.raises(DrLabError, match="not found"):
        read_set(tmp_path)


@pytest.mark.parametrize(
    "pattern",
    [
        "fold_{n}/{c}/{n}.png",
        "download/chest/{c}/{n}.png",
        "seg_{part}/seg_{part}/{c}/{n}.png",
        "{c}/{part}/{n}.png",
        "Training/patient{n}/{c}/{n}.png",
        "{c}/{n}0X/{n}.png",
    ],
)
def test_the_classes_are_found_at_their_own_level(tmp_path, pattern):
    touch(
        tmp_path,
        *(pattern.format(n=n, c=c, part=("train", "test")[n % 2]) for n in range(3) for c in ("ill", "normal")),
    )
    manifest = read_set(tmp_path)
    assert counts(manifest) == {"ill": 3, "normal": 3} and ("{part}" in pattern) == (
        "test" in set(manifest.rows.subset)
    )


def test_a_doubtful_level_is_asked_for(tmp_path):
    touch(tmp_path, *(f"a/{site}/{label}/1.png" for site in ("leeds", "york") for label in "01"))
    with pytest.raises(DrLabError, match=r"same subfolders, 0, 1.*class_level=2 for the first, or 3"):
        read_set(tmp_path)
    assert counts(read_set(tmp_path, class_level=3)) == {"0": 2, "1": 2}
    touch(tmp_path / "b", "fold1/1.png", "fold2/2.png")
    with pytest.raises(DrLabError, match="look like folds"):
        read_set(tmp_path / "b")


def test_masks_and_a_folder_inside_itself_are_left_out(tmp_path):
    touch(
        tmp_path, "ill/x (1).png", "ill/x (1)_mask.png", "ill/x (1)_mask_1.png", "normal/y.png", "normal/face_mask.png"
    )
    for name in ("ill", "normal"):
        shutil.copytree(tmp_path / name, tmp_path / "cell_images" / name)
    assert set(read_set(tmp_path).rows.image) == {"ill/x (1).png", "normal/y.png", "normal/face_mask.png"}


@pytest.mark.parametrize(
    ("kind", "message"), [("masks", "look like segmentation masks"), ("blank", "blank when they are read")]
)
def test_many_masks_or_blank_images_stop_the_run(tmp_path, kind, message):
    rng = np.random.default_rng(0)
    for number in range(36):
        image = picture(rng, number % 2)
        if number < 8:
            image = np.zeros_like(image)
            image[4 : 14 + number, 8:24] = 255 * (kind == "masks")
        save(tmp_path / f"data/{number % 2}/{number}{'_odd' * (number < 8)}.jpg", image)
    settings = experiment(tmp_path / "data", tmp_path / "run")
    with pytest.raises(DrLabError, match=f"(?s){message}.*0/0_odd.jpg"):
        plan_of(settings)
    assert len(plan_of(settings, f"data.allow={kind}").first.labels) == 36
    assert len(plan_of(settings, "data.exclude='*_odd'").first.labels) == 28


def test_a_table_that_is_mostly_empty_is_asked_about(tmp_path):
    touch(tmp_path, *(f"{number}.png" for number in range(5)))
    table(tmp_path / "t.csv", "image,label", "0,1.0", "1,0.0", "2,", "3,", "4,")
    with pytest.raises(DrLabError, match=r"(?s)Most images have no label.*3 of 5"):
        read_set(tmp_path)
    assert counts(read_set(tmp_path, map={"": 0})) == {"0": 4, "1": 1}
    assert counts(read_set(tmp_path, ignore=[""])) == {"0": 1, "1": 1}


def test_the_tables_other_columns_stay_with_their_images(tiny, tmp_path):
    rows = pd.read_csv(f"{tiny['data']['root']}/labels.csv").sample(frac=1, random_state=0)
    rows.assign(age=rows.image.str[-3:]).to_csv(tmp_path / "more.csv", index=False)
    dataset = plan_of(tiny, f"data.labels={tmp_path / 'more.csv'}", "data.exclude=secret0003").first.dataset
    assert dataset.other_columns().age.tolist() == dataset.rows.image.str[-3:].tolist()


@pytest.mark.parametrize(
    ("folder", "settings", "expected", "patients"),
    [
        ("odir5k", {"labels": "dr_grades_derived.csv"}, {"0": 1872, "1": 384, "2": 620, "3": 104, "4": 14}, 1756),
        ("odir5k", {"labels": "full_df.csv", "label": "D"}, {"0": 2843, "1": 1419}, 2239),
        (
            "nih_cxr14",
            {"labels": "Data_Entry_2017_v2020.csv", "findings": "Mass"},
            {"Mass": 268, "no Mass": 3262},
            2548,
        ),
        ("knee_kl", {}, {"0": 1302, "1": 598, "2": 869, "3": 434, "4": 101}, 1652),
    ],
)
def test_real_sets_have_their_counts_and_patients(shared, folder, settings, expected, patients):
    manifest = read_set(shared / folder, **settings)
    assert (counts(manifest), manifest.rows.patient_key.nunique()) == (expected, patients)


def test_real_sets_without_patients_or_a_healthy_class(shared):
    blood, chests = read_set(shared / "pbc_blood"), read_set(shared / "covid_cxr")
    assert sorted(counts(blood).values()) == [303, 304, 355, 387, 587, 723, 778, 832] and not blood.classes.positive
    assert not (blood.has_patients or chests.has_patients) and chests.classes.positive == ("COVID",)
    assert read_set(shared / "medmnist").classes.positive == ("0",)  # malignant

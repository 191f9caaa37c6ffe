"""Who is one patient, within a set and across sets."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dr_lab
from dr_lab import DrLabError
from dr_lab.data.sources.patient_ids import patient_key
from dr_lab.data.sources.patients import describe_patients
from tests.helpers import dicom, experiment, plan_of, read_set, touch, write_dataset


@given(st.integers(0, 10**18), st.sampled_from(["{}", "{:,}", "{}.0", "{},00", "000{}", " {} "]))
def test_a_number_is_one_patient_however_it_is_written(number, form):
    assert patient_key(form.format(number)) == patient_key(str(number)) != patient_key(form.format(number + 1))


def with_patients(root, patients):
    table = pd.read_csv(root / "labels.csv")
    table.assign(patient=patients(table.index)).to_csv(root / "labels.csv", index=False)
    return experiment(root, root.parent / "run")


def test_two_spellings_stay_in_one_fold(tmp_path):
    settings = with_patients(
        write_dataset(tmp_path / "data", (20, 12)), lambda rows: [f"{n // 2}{'.0' * (n % 2)}" for n in rows]
    )
    assert plan_of(settings).first.dataset.rows.groupby("group").size().tolist() == [2] * 16


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("NA", "no patient id"),
        ("unknown", "no patient id"),
        ("#VALUE!", "no patient id"),
        ("-999", "no patient id"),
        ("1.23457E+11", "rounded"),
    ],
)
def test_a_cell_that_names_nobody_is_no_patient(tmp_path, cell, message):
    settings = with_patients(
        write_dataset(tmp_path / "data", (20, 12)), lambda rows: [cell if n < 3 else n for n in rows]
    )
    with pytest.raises(DrLabError, match=f"(?s){message}.*row 2: secret0000"):
        plan_of(settings)


def test_a_shared_picture_joins_folds_and_not_people(tmp_path):
    root = write_dataset(tmp_path / "data", (24, 16))
    shutil.copy(root / "images/secret0000.png", root / "images/secret0002.png")
    results = dr_lab.run(experiment(root, tmp_path / "run"), "evaluation.per_patient=true", "strategies=none")
    assert (results.predictions.group.nunique(), results.predictions.patient.nunique()) == (19, 20)
    assert set(results.summary.query("set == 'held_out:patient' and metric == 'accuracy'").support) == {20}


@pytest.mark.parametrize("grouping", ["group: pid", r"group_pattern: 'secret(\d{3})'"])
def test_an_external_set_in_the_same_root_is_grouped_like_the_data(tmp_path, grouping):
    root = write_dataset(tmp_path / "data", (60, 60))
    table = pd.read_csv(root / "labels.csv").drop(columns="patient").assign(pid=lambda table: table.index // 10)
    later = (table.index % 10 == 9) | table.pid.isin([0, 11])
    table[~later].to_csv(root / "first.csv", index=False)
    table[later].to_csv(root / "later.csv", index=False)
    overrides = f"data={{labels: first.csv, {grouping}}}", f"external.x={{root: {root}, labels: later.csv}}"
    results = dr_lab.run(experiment(root, tmp_path / "run"), *overrides, "strategies=none")
    assert set(results.predictions.query("set == 'x'").image) == set(table.image[table.pid.isin([0, 11])])
    assert "We left 10 images out of the external set x" in (results.path / "report.html").read_text()


def test_equal_ids_in_another_root_reach_the_report_until_they_are_settled(tiny, tmp_path):
    clinic = write_dataset(tmp_path / "clinic", (6, 6, 6), seed=1)
    with_patients(clinic, lambda rows: [f"PERSON{n // 2:04d}" if n < 4 else f"other{n // 2}" for n in rows])

    def scored_and_page(*overrides):
        results = dr_lab.run(tiny, f"external.x.root={clinic}", "strategies=none", *overrides)
        warned = "2 of its patient ids are also in another set" in (results.path / "report.html").read_text()
        return results.predictions.query("set == 'x'").image.nunique(), warned

    assert scored_and_page() == (18, True)
    assert scored_and_page("external.x.same_patients=true") == (14, False)
    assert scored_and_page("external.x.same_patients=false") == (18, False)


def sizes(manifest):
    return sorted(manifest.rows.groupby("patient_key").size())


@pytest.mark.parametrize(
    "name",
    [
        "{c}/Patient_{p}/view{e}.png",
        "{c}/person{p}_virus_{e}.png",
        "{c}/sub-0{p}_slice{e}.png",
        "{c}/{p}_{side}.png",
        "{c}/{p}_{side}_jpg.rf.{p}{e}abc.png",
        "{c}/RET00{p}_{side}_macula_aug{e}.png",
        "{c}/900000{p}{initial}.png",
    ],
)
def test_patients_in_paths_and_names(tmp_path, name):
    eyes = [(p, e, side) for p in range(1, 7) for e, side in enumerate(("left", "right"))]
    touch(tmp_path, *(name.format(c=(p + e) % 2, p=p, e=e, side=side, initial=side[0].upper()) for p, e, side in eyes))
    manifest = read_set(tmp_path)
    assert sizes(manifest) == [2] * 6 and describe_patients(manifest).startswith("6, from ")
    assert not read_set(tmp_path, group="none").has_patients


@pytest.mark.parametrize(
    ("column", "table", "is_used"),
    [
        ("ID", "labels.csv", True),
        ("study_id", "labels.csv", True),
        ("site_id", "labels.csv", False),
        ("age", "labels.csv", False),
        ("patient_id", "images/metadata.csv", True),
        ("site", "images/metadata.csv", False),
    ],
)
def test_patients_in_a_repeating_column_or_a_second_table(tmp_path, column, table, is_used):
    rows = pd.DataFrame({"image": [f"i{number}" for number in range(24)], "label": np.arange(24) % 2})
    touch(tmp_path, *("images/" + rows.image + ".png"))
    rows.to_csv(tmp_path / "labels.csv", index=False)
    more = rows.assign(**{column: np.arange(24) // 3})[::-1]
    more.drop(columns=["label"] * (table != "labels.csv")).to_csv(tmp_path / table, index=False)
    assert sizes(read_set(tmp_path)) == [3] * 8 * is_used
    assert sizes(read_set(tmp_path, group=column)) == [3] * 8


def test_the_image_column_as_group_means_no_patients(tmp_path):
    root = write_dataset(tmp_path / "data", (6, 6))
    assert read_set(root).has_patients
    assert not read_set(root, group=pd.read_csv(root / "labels.csv").columns[0]).has_patients


def test_numbered_folders_are_patients_and_a_shared_start_is_pointed_out(tmp_path):
    touch(tmp_path, *(f"idc/{8000 + p}/{c}/x.png" for p in range(9) for c in "01"))
    assert sizes(read_set(tmp_path / "idc")) == [2] * 9
    touch(tmp_path, *(f"oct/{p % 2}/CNV-{8000 + p}-{n}.png" for p in range(9) for n in "12"))
    pattern = describe_patients(read_set(tmp_path / "oct")).split("'")[1]
    assert sizes(read_set(tmp_path / "oct", group_pattern=pattern)) == [2] * 9


def test_a_patient_counts_before_a_lesion_and_pairs_of_eyes_may_have_a_table_of_their_own(tmp_path):
    touch(tmp_path, *(f"{name}.png" for name in "abcd"))
    (tmp_path / "labels.csv").write_text("image,label,lesion_id,patient_id\na,0,1,1\nb,1,2,1\nc,0,3,1\nd,1,4,2\n")
    assert sizes(read_set(tmp_path)) == [1, 3]
    (tmp_path / "labels.csv").write_text("image,label,patient_id\na,0,1\nb,1,1\nc,0,\nd,1,NA\n")
    assert read_set(tmp_path, allow="no_patient").rows.patient.tolist() == ["1", "1", "c", "d"]
    (tmp_path / "labels.csv").write_text("image,label\na,0\nb,1\nc,0\nd,1\n")
    (tmp_path / "pairs.csv").write_text("left;right\na.png;d.png\nc.png;b.png\n")
    assert read_set(tmp_path).rows.groupby("patient").image.agg("".join).tolist() == ["ad", "bc"]


@pytest.mark.parametrize(
    ("patient", "expected"),
    [
        (lambda n: f"P{n // 3}", [3] * 8),
        (lambda n: "12345", []),
        (lambda n: f"class{n % 2}", []),
        (lambda n: "ANONYMIZED" if n < 9 else f"P{n // 3}", [3] * 5),
    ],
)
def test_patients_in_dicom_headers_unless_they_are_placeholders(tmp_path, patient, expected):
    for number in range(24):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        content = dicom(np.full((4, 4), number, np.uint16), PatientID=patient(number))
        (tmp_path / f"{number % 2}/{number}.dcm").write_bytes(content)
    assert sizes(read_set(tmp_path)) == expected


def test_overlap_in_any_variant_and_a_set_that_cannot_be_checked_reach_the_report(tiny, tmp_path):
    first, second = (write_dataset(tmp_path / name, (4, 4, 4), seed=len(name)) for name in ("far", "near"))
    pd.read_csv(first / "labels.csv").drop(columns="patient").to_csv(first / "labels.csv", index=False)
    sweep = f"sweep.grid={{external.x.root: [{first}, {second}]}}"
    page = (dr_lab.run(tiny, f"external.x.root={first}", sweep, "strategies=none").path / "report.html").read_text()
    assert "The patients of the external set x are not known" in page
    assert re.search(r"external set x, 6 of its patient ids[^<]*Variant external.x.root=near", page)

import csv
import hashlib
import http.server
import io
import threading
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xlwt
from hypothesis import given
from hypothesis import strategies as st

from dr_lab import DrLabError
from dr_lab.base.cache import cache_folder
from dr_lab.base.csvs import read_csv, write_csv
from dr_lab.base.errors import Faults
from dr_lab.config.data import Data
from dr_lab.data.file_metadata import ImageFiles
from dr_lab.data.sources.matching import find_files
from dr_lab.data.sources.reading import read_labels
from dr_lab.data.sources.table_files import read_table
from tests.helpers import touch

CLEAN = "image,grade,patient\n00123,0,p1\n123,1,p1\nNA,2,p2\nmüller,0,p3\n"
EXPECTED = {"00123": ("0", "p1"), "123": ("1", "p1"), "NA": ("2", "p2"), "müller": ("0", "p3")}


def read(root, files=True, **settings):
    faults, data, known = Faults(), Data(root=root, **settings), ImageFiles()
    manifest = read_labels(data, faults, known)
    if files:
        find_files(manifest, data, faults, known)
    faults.raise_if_any()
    return manifest


def rows_of(manifest):
    return {row.image: (row.label, row.patient) for row in manifest.named_rows().itertuples()}


def counts(manifest):
    return dict(
        zip(manifest.classes.names, manifest.classes.count(manifest.rows.target.to_numpy()).tolist(), strict=True)
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("p1", "p1\0").encode(),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode(),
        CLEAN.replace(",", " , ").encode(),
        CLEAN.replace("\n", ",,\n\n").encode(),
        CLEAN.replace(",0,", ",0.0,").replace("image,grade", "IMAGE,Grade").encode(),
        CLEAN.replace(",2,", ",2.000E+00,").encode(),
        ("Grade of each image in 2024\n\n" + CLEAN).encode(),
        ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    ],
)
def test_a_table_as_people_save_it(tmp_path, content):
    (tmp_path / "labels.csv").write_bytes(content)
    assert rows_of(read(tmp_path, files=False)) == EXPECTED


@pytest.mark.parametrize("suffix", ["xlsx", "xls", "parquet"])
def test_other_formats(tmp_path, suffix):
    table = pd.read_csv(io.StringIO(CLEAN), dtype={"image": str, "grade": float}, keep_default_na=False)
    path = tmp_path / f"labels.{suffix}"
    if suffix == "xls":
        book = xlwt.Workbook()
        sheet = book.add_sheet("grades")
        for (row, column), value in np.ndenumerate(np.vstack([table.columns, table.to_numpy()])):
            sheet.write(row, column, value)
        book.save(path)
    elif suffix == "xlsx":
        table.to_excel(path, index=False, startrow=2, startcol=1)
    else:
        table.to_parquet(path)
    assert rows_of(read(tmp_path, files=False)) == EXPECTED


CELL = st.text("ab0é ,;\t\"'\n", min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_any_cells_survive_any_separator(tmp_path, rows, separator):
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=separator).writerows([("image", "label"), *rows])
    table = read_table(tmp_path / "t.csv", {"image", "label"}.issubset)
    assert list(zip(table.column("image"), table.column("label"), strict=True)) == rows


@given(st.lists(st.text("=+-@'1a \t", min_size=1, max_size=5), min_size=1, max_size=8))
def test_written_text_is_no_formula_and_reads_back(tmp_path, names):
    write_csv(tmp_path / "t.csv", pd.DataFrame({"image": names, "p_1": 1 / 3}))
    written = [row[0] for row in csv.reader((tmp_path / "t.csv").open(newline=""))]
    assert all(text.lstrip()[:1] not in ("=", "+", "-", "@") or text[1:].isdigit() for text in written)
    table = read_csv((tmp_path / "t.csv").read_bytes())
    assert table.image.tolist() == names and (table.p_1 == 1 / 3).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("image,grade,label\na,0,1\n", "label or grade"),
        ("picture,grade\na,0\n", "Set data.image to one of: picture, grade"),
        ('image,grade\na,0\nb,"1\nc,1\n', "row 3: a quote is never closed"),
        ("image,grade\na,0\nb,1,5\n", "row 3"),
        ("image,grade\na,0\nb,1\nc,ungradable\n", "row 4: c has 'ungradable'"),
        ("image,grade,patient\na,0,p\nb,1,\n", "no patient id"),
        ("image,A,B\na,1,1\nb,0,1\n", "row 2: A, B"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, content, message):
    (tmp_path / "labels.csv").write_text(content)
    with pytest.raises(DrLabError, match=message):
        read(tmp_path, files=False)


def test_labels_are_mapped_merged_and_ignored_and_the_rest_counted(tmp_path):
    (tmp_path / "labels.csv").write_text("file,dx\nA_1,None\nA_2,mild\nB_1,Severe \nC_1,?\nD_1,\nE_1,none\n")
    manifest = read(tmp_path, False, map={"Mild": "ill", "severe": "ill"}, ignore="?", group_pattern="^(.)_")
    assert rows_of(manifest) == {"A_1": ("None", "a"), "A_2": ("ill", "a"), "B_1": ("ill", "b"), "E_1": ("None", "e")}
    assert "label ? ignored: 1" in manifest.describe() and "no label: 1" in manifest.describe()


def test_ids_find_their_files(tmp_path):
    touch(tmp_path, "SET_F/F998.BMP", "deep/er/b.JPG", "1.2.840.png", "x/1.png", "y/1.png", "spare.png")
    (tmp_path / "labels.csv").write_text("image,grade\nf998,0\nb.jpg,1\n1.2.840,0\nx\\1.png,1\ny/1,0\n")
    manifest = read(tmp_path)
    found = [path.removeprefix(f"{tmp_path}/") for path in manifest.rows.path]
    assert found == ["SET_F/F998.BMP", "deep/er/b.JPG", "1.2.840.png", "x/1.png", "y/1.png"]
    assert manifest.left_out == [("spare.png", "file with no row in the table")]


def test_one_message_lists_every_bad_row(tmp_path):
    touch(tmp_path, "x/a.png", "y/a.png", "b.png", "c.png")
    (tmp_path / "labels.csv").write_text("image,grade\na,0\ngone,1\nlost,0\nb,7\nc,1\nC.png,0\n")
    with pytest.raises(DrLabError) as error:
        read(tmp_path, classes=[0, 1])
    for expected in ("row 2: a matches", "row 3: gone", "row 4: lost", "row 5: b has '7'", "row 7: C.png, as in"):
        assert expected in str(error.value)


def test_class_folders_under_parts_without_strays_or_masks(tmp_path):
    touch(tmp_path, "Train/ill/a.png", "Train/well/a.png", "Train/well/b.png", "test/ill/images/c.png")
    touch(tmp_path, "test/ill/masks/c.png", "Train/ill/._a.png")
    for stray in (".DS_Store", "Thumbs.db"):
        (tmp_path / "Train/ill" / stray).write_bytes(b"x")
    manifest = read(tmp_path)
    assert dict(zip(manifest.rows.image, manifest.rows.subset, strict=True)) == {
        "Train/ill/a.png": "train",
        "Train/well/a.png": "train",
        "Train/well/b.png": "train",
        "test/ill/images/c.png": "test",
    }
    assert manifest.left_out == [("test/ill/masks/c.png", "segmentation mask")]


def test_isic_takes_lesions_from_its_metadata(tmp_path):
    (tmp_path / "ISIC_2019_Training_GroundTruth.csv").write_text(
        "image,MEL,NV,UNK\na,1.0,0.0,0.0\nb,1.0,0.0,0.0\nc,0.0,1.0,0.0\n"
    )
    (tmp_path / "ISIC_2019_Training_Metadata.csv").write_text("image,lesion_id\na,L1\nb,L1\nc,\n")
    assert rows_of(read(tmp_path, files=False)) == {"a": ("MEL", "L1"), "b": ("MEL", "L1"), "c": ("NV", "c")}


def test_a_download_is_checked_kept_and_read(tmp_path):
    arrays = {f"{part}_images": np.zeros((5, 8, 8, 3), np.uint8) for part in ("train", "val", "test")}
    arrays |= {f"{part}_labels": np.arange(5)[:, None] for part in ("train", "val", "test")}
    np.savez(tmp_path / "retinamnist_224.npz", **arrays)
    md5 = hashlib.md5((tmp_path / "retinamnist_224.npz").read_bytes()).hexdigest()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/retinamnist_224.npz?download=1"
        with pytest.raises(DrLabError, match=r"MD5 hash .* does not match"):
            read(None, download={"url": url, "md5": "a" * 32})
        with pytest.raises(DrLabError, match="404"):
            read(None, download={"url": url.replace("224", "1"), "md5": md5})
        read(None, download={"url": url, "md5": md5})
        server.shutdown()
    manifest = read(None, download={"url": url, "md5": md5})  # the server is gone
    modes = {path.stat().st_mode for path in (*cache_folder("downloads").glob("*/*.npz"), *tmp_path.glob("*.npz"))}
    assert len(modes) == 1  # as readable as any other file
    assert counts(manifest) == dict.fromkeys("01234", 3) and manifest.classes.ordinal


@pytest.mark.parametrize(
    ("folder", "settings", "expected"),
    [
        ("aptos2019", {}, [1805, 370, 999, 193, 295]),
        ("eyepacs2015", {"part": "train"}, [228, 17, 42, 5, 8]),
        ("eyepacs2015", {"part": "test"}, [136, 13, 25, 3, 3]),
        ("idrid", {"part": "train"}, [134, 20, 136, 74, 49]),
        ("idrid", {}, [168, 25, 168, 93, 62]),
        ("ham10000", {}, [159, 258, 543, 60, 568, 3417, 81]),
        ("covid_cxr", {}, [350, 2150]),
        ("medmnist", {"part": "val"}, [21, 57]),
        ("label_files/eyepacs2015", {"part": "train"}, [25810, 2443, 5292, 873, 708]),
        ("label_files/eyepacs2015", {"part": "test"}, [39533, 3762, 7861, 1214, 1206]),
        ("label_files/covidx", {"part": "train"}, [13794, 2158]),
        ("label_files/covidx", {"part": "test"}, [200, 200]),
        ("label_files/moles", {"label": "kat.Diagnose", "ignore": [0, "?"]}, [2300, 585, 52]),
        ("label_files/isic2019", {}, [867, 3323, 2624, 239, 4522, 12875, 628, 253]),
        ("label_files/messidor2", {}, [1017, 270, 347, 75, 35]),
    ],
)
def test_published_sets_have_their_published_counts(shared, folder, settings, expected):
    assert list(counts(read(shared / folder, "label_files" not in folder, **settings)).values()) == expected


def test_published_patients(shared):
    covidx = read(shared / "label_files/covidx", files=False, part="train").rows
    assert (covidx.patient.str.contains(" ") & (covidx.target == 1)).sum() == 943
    assert read(shared / "eyepacs2015").rows.patient.nunique() == 240
    assert read(shared / "ham10000").rows.patient.nunique() == 3787


def test_a_known_layout_keeps_an_added_patient_column_and_asks_the_order_of_merged_grades(tmp_path):
    (tmp_path / "train.csv").write_text("id_code,diagnosis,patient_id\na,0,p\nb,1,p\n")
    assert rows_of(read(tmp_path, files=False)) == {"a": ("0", "p"), "b": ("1", "p")}
    with pytest.raises(DrLabError, match="need their order"):
        read(tmp_path, files=False, map={0: "no_dr", 1: "dr"})


def test_a_record_number_groups_the_images_unless_a_patient_column_does(tmp_path):
    (tmp_path / "labels.csv").write_text("file,grade,MRN\na,0,7\nb,1,7\n")
    assert rows_of(read(tmp_path, files=False)) == {"a": ("0", "7"), "b": ("1", "7")}
    (tmp_path / "labels.csv").write_text("file,grade,MRN,patient\na,0,7,p\nb,1,8,p\n")
    assert rows_of(read(tmp_path, files=False)) == {"a": ("0", "p"), "b": ("1", "p")}


WORDS = st.text("ab -_/.()", min_size=1, max_size=12).map(str.strip).filter(bool)


@given(st.lists(st.tuples(WORDS, st.integers(0, 4), CELL), min_size=2, max_size=8), st.sampled_from(",;\t"))
def test_what_pandas_writes_is_not_split_at_its_spaces(tmp_path, rows, separator):
    table = pd.DataFrame(
        [(f"2 - Mild DR/{name} 1.jpg", *rest) for name, *rest in rows], columns=["scan", "dr", "a note"]
    )
    table.to_csv(tmp_path / "t.csv", index=False, sep=separator)
    for is_header in ({"scan", "dr"}.issubset, lambda _: False)[: 1 + all(note.isalpha() for *_, note in rows)]:
        found = read_table(tmp_path / "t.csv", is_header)
        assert [found.column(name) for name in table] == table.astype(str).T.to_numpy().tolist()


@given(st.text(st.characters(categories=["L"]), min_size=1, max_size=4))
def test_utf_8_is_never_taken_for_another_encoding(tmp_path, word):
    (tmp_path / "t.csv").write_text(f"image,label\na,{word}\n", encoding="utf-8")
    assert read_table(tmp_path / "t.csv", {"image"}.issubset).column("label") == [word]


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("gbk", ("正常", "异常")),
        ("gbk", ("否", "是")),
        ("cp1251", ("да", "нет")),
        ("shift_jis", ("正常", "異常")),
        ("cp1250", ("łagodny", "złośliwy")),
        ("cp1254", ("hasta", "sağlıklı")),  # noqa: RUF001
    ],
)
def test_another_encoding_is_asked_for_and_then_read(tmp_path, encoding, names):
    (tmp_path / "labels.csv").write_text("image,label\na,{}\nb,{}\n".format(*names), encoding=encoding)
    with pytest.raises(DrLabError, match=r"data\.encoding"):
        read(tmp_path, files=False)
    assert set(read(tmp_path, files=False, encoding=encoding).classes.names) == set(names)


@pytest.mark.parametrize("word", ["sévère", "größe", "lesão", "infecção", "2 µm", "Åse"])
def test_western_text_is_read_and_the_assumption_is_said(tmp_path, word):
    (tmp_path / "labels.csv").write_text(f"image,label\na,{word}\nb,normal\n", encoding="cp1252")
    manifest = read(tmp_path, files=False)
    assert manifest.classes.positive == (word,) and "Windows-1252" in manifest.describe()

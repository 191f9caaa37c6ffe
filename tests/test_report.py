import base64
import json
import os
import re
import shutil
import subprocess
import sys
from html import unescape

import numpy as np
import pandas as pd
import pytest

import dr_lab
from dr_lab import DrLabError
from dr_lab.reporting.report_table import ReportTable, TableEntry
from tests.helpers import experiment, write_dataset

MARKUP = "<img src=x onerror=document.title=1>$_&|"
PROBE = """<script>
const table = document.getElementById("held_out_tuned");
const column = place => [...table.tBodies[0].rows].map(row => row.cells[place].firstChild.textContent);
const orders = [0, 0, 5].map(place => { table.tHead.rows[0].cells[place].click(); return column(place); });
onload = () => document.body.textContent = "FOUND" + JSON.stringify({
  orders, title: document.title, pictures: [...document.images].map(image => image.naturalWidth),
  overflows: document.documentElement.scrollWidth > innerWidth, text: document.body.innerText }) + "END";
</script>"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    settings = experiment(write_dataset(folder / "data", (60, 30, 20)), folder / "run")
    settings["data"] |= {"map": {"1": MARKUP, "2": "=1+1"}, "classes": ["0", MARKUP, "=1+1"]}
    dr_lab.run(settings, "strategies=[undersample, class_weights, focal]")
    shutil.rmtree(folder / "data")
    return folder / "run"


def test_the_report_is_rebuilt_from_saved_files_alone(run, tmp_path, monkeypatch):
    monkeypatch.setenv("DR_LAB_CACHE", str(tmp_path / "empty"))
    outputs = ("report.html", "summary.csv", "verdicts.csv")
    shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("weights", "cells", "work", *outputs))
    dr_lab.report(tmp_path / "copy")
    assert all((tmp_path / "copy" / name).read_bytes() == (run / name).read_bytes() for name in outputs)

    record = json.loads((run / "run.json").read_text())
    (tmp_path / "copy/run.json").write_text(json.dumps(record | {"format": 99}))
    with pytest.raises(DrLabError, match="newer dr-lab"):
        dr_lab.report(tmp_path / "copy")


def test_the_page_stands_alone_and_holds_no_id_or_path(run):
    page = (run / "report.html").read_text()
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 3 and all(source.startswith("data:image/svg+xml;base64,") for source in sources)
    everything = page + "".join(base64.b64decode(source.partition(",")[2]).decode() for source in sources)
    assert not re.search(f"secret|person0|{re.escape(str(run.parent))}|<image|<img src=x", everything)
    assert "2-fold" in page and "at most 3 epochs" in page and "random weights" in page


def test_prose_tables_and_figures_use_display_names_and_files_keep_identifiers(run):
    page = re.sub(r"<(style|script)>.*?</\1>|`.*?`|<[^>]*>", " ", (run / "report.html").read_text(), flags=re.S)
    figures = [re.findall(r">([^<]+)</text>", path.read_text()) for path in run.glob("figures/*")]
    assert all("class weights" in labels for labels in figures) and len(figures) == 3
    shown = " ".join(
        [page, *(label for labels in figures for label in labels), (run / "tables/held_out_tuned.md").read_text()]
    )
    assert not re.search(
        r"(?<!treat )(?<!treating )\b(none|class_weights|undersample|argmax|held_out|balanced_accuracy)\b(?!\()", shown
    )  # the column of settings quotes options as YAML has them
    assert "Macro AUC is the mean" in page and "quadratic kappa" in page
    assert set(pd.read_csv(run / "summary.csv").strategy) == {"none", "undersample", "class_weights", "focal"}


def test_a_report_imports_no_torch(run):
    code = f"import dr_lab, sys; dr_lab.report({str(run)!r}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_text_stays_text_in_every_format(run):
    assert r"\<img src=x onerror=document.title=1\>\$\_\&\|" in (run / "tables/held_out_tuned.md").read_text()
    assert (
        r"\ensuremath{<}img src=x onerror=document.title=1\ensuremath{>}\$\_\&$|$"
        in (run / "tables/held_out_tuned.tex").read_text()
    )
    table = ReportTable("x", "caption", ["[a] & b"], [[TableEntry("*007 | 1e3 −")]])
    assert r"{[}a{]} \& b" in table.latex() and "{*}007 $|$ 1e3 $-$" in table.latex()
    assert r"| \*007 \| 1e3 −" in table.markdown()
    assert set(pd.read_csv(run / "predictions.csv").label) == {"0", MARKUP, "'=1+1"}


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")
def test_in_a_browser(run, tmp_path):
    (tmp_path / "page.html").write_text((run / "report.html").read_text() + PROBE)
    flags = "headless disable-gpu disable-quic no-first-run"
    flags += " disable-background-networking disable-component-update disable-sync"
    flags += f" dump-dom window-size=1200,800 user-data-dir={tmp_path / 'profile'}" + " no-sandbox" * (
        os.geteuid() == 0
    )
    browser = ["chromium", *(f"--{flag}" for flag in flags.split()), (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(browser, capture_output=True, text=True, timeout=90).stdout
    found = json.loads(unescape(re.search(r"FOUND(\{.*\})END", dom).group(1)))
    falling, rising, aucs = found["orders"]
    assert rising == falling[::-1] == ["class weights", "focal loss", "plain training", "undersampling"]
    assert aucs == sorted(aucs, reverse=True) and len(set(aucs)) > 1
    assert found["title"] == "dr-lab: experiment" and MARKUP in found["text"] and "Use plain training" in found["text"]
    assert len(found["pictures"]) == 3 and all(found["pictures"]) and not found["overflows"]


def test_shuffled_labels_give_chance_and_no_winner(tmp_path):
    root = write_dataset(tmp_path / "data", (300, 100))
    table = pd.read_csv(root / "labels.csv")
    table.assign(grade=np.random.default_rng(0).permutation(table.grade)).to_csv(root / "labels.csv", index=False)
    results = dr_lab.run(
        experiment(root, tmp_path / "run"), "strategies=[smote, oversample, augment_to_balance]", "evaluation.folds=4"
    )
    assert results.summary.query("metric == 'auc'").value.between(0.4, 0.6).all()
    assert "better" not in set(results.verdicts.query("metric == 'auc'").verdict)


def test_the_answer_gives_the_score_on_an_external_set(tiny, tmp_path):
    clinic = write_dataset(tmp_path / "clinic", (10, 6, 6), seed=11)
    results = dr_lab.run(tiny, "strategies=none", f"external.clinic.root={clinic}")
    [kappa] = results.summary.query("set == 'clinic' and metric == 'kappa' and decision == 'tuned'").value
    assert 'alt="curves on the external set clinic"' in (results.path / "report.html").read_text()
    assert "The external set clinic" in (results.path / "figures/set_curves_clinic.svg").read_text()
    assert re.search(
        f"Plain training reaches {kappa:.3f} .* on the external set clinic", (results.path / "report.html").read_text()
    )

"""The paper's files say what the run did, print the summary's numbers, and compile. All images are synthetic."""

import json
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.special import softmax
from scipy.stats import norm
from sklearn.metrics import confusion_matrix, roc_auc_score

import dr_lab
from dr_lab.analysis.net_benefit import THRESHOLDS, decision_curve, net_benefit, treat_all
from dr_lab.analysis.predictions import Predictions
from dr_lab.analysis.scoring import score
from dr_lab.base.classes import Classes
from dr_lab.config.data import Data
from dr_lab.config.evaluation import Decision, Evaluation
from dr_lab.reporting import figures
from dr_lab.reporting.methods import ARCHITECTURES, methods, tuning_aim
from dr_lab.reporting.paper import citations
from dr_lab.reporting.paper.checklist import checklist, study_of
from dr_lab.reporting.paper.evaluation_text import decision_sentences
from dr_lab.reporting.paper.flow import set_flows
from dr_lab.reporting.paper.markup import file_stems
from dr_lab.reporting.paper.result_figures import result_figures
from dr_lab.reporting.paper.roc_band import roc_band
from dr_lab.reporting.paper.strategy_text import DEFINITIONS, strategy_sentences
from dr_lab.reporting.results import comparison_of
from dr_lab.run_folder.finished import FinishedRun
from dr_lab.strategies import PARTS
from tests.helpers import experiment, write_dataset

ODD = r"\bad{ 50% $_#&~^ ≥β"
SITE = "St Mary's & Co_1"
SETS = {"held_out": "held_out", SITE: "st_mary_s_co_1"}
TWO = Classes(("healthy", "ill"), ("ill",))
needs_latex = pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("bibtex")), reason="no LaTeX")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    settings = experiment(write_dataset(folder / "data", (60, 30, 20)), folder / "run")
    labels = {"map": {"2": ODD}, "classes": ["0", "1", ODD]}
    settings["data"] |= labels | {"positive": ["1", ODD], "exclude": ["secret0000", "secret0001"]}
    settings["external"] = {SITE: {"root": str(write_dataset(folder / "site", (20, 12, 8), seed=11)), **labels}}
    settings["strategies"] = [{"my_mix": {"parts": ["undersample", {"focal": {"gamma": 3}}]}}]
    return dr_lab.run(settings, "evaluation.seeds=[0, 1]", "evaluation.margin=0.9")  # plain training is recommended


@pytest.fixture(scope="module")
def comparison(run):
    return comparison_of(FinishedRun(run.path))


@pytest.fixture
def unrendered(monkeypatch):
    """Each journal figure is plotted, which finds its mistakes, but not rendered."""
    plotted = {}

    def plot(wanted):
        wanted.draw(plotted.setdefault(wanted.name, Figure()))
        return {"pdf": b"%PDF"}

    monkeypatch.setattr("dr_lab.reporting.paper.journal.rendered", plot)
    return plotted


def texts_of(path):
    return [unescape(text) for text in re.findall(r">([^<]+)</text>", path.read_text())]


def plain_rows(run, name):
    """With the recalibrated risk, from the saved files alone."""
    rows = run.predictions.query("strategy == 'none' and set == @name")
    models = json.loads((run.path / "models.json").read_text())
    fits = {(x["seed"], x["fold"]): x["calibration"] for x in models if x["strategy"] == "none"}
    fit = np.array([fits[cell] for cell in zip(rows.seed, rows.fold, strict=True)])
    raw = rows.filter(regex="^p_").to_numpy()
    risk = 1 - softmax(fit[:, :1] * np.log(raw) + fit[:, 1:], 1)[:, 0]
    return rows.assign(ill=rows.label != "0", raw=raw[:, 1:].sum(1), risk=risk)


def scores_of(labels, risk, groups):
    both = np.c_[1 - risk, risk]
    cell = Predictions(TWO, labels, groups, both, None, both.argmax(1), both.argmax(1))
    return score([[cell]], Evaluation(), is_external=False, of_given_models=True)


def test_net_benefit_is_that_of_dcurves():
    """The numbers are from dcurves 1.1.7. Many risks lie exactly on a threshold."""
    number, thresholds = np.arange(200), np.array([0.05, 0.2, 0.33, 0.5, 0.9])
    risk = number * 37 % 20 / 20
    truth = number * 53 % 101 / 101 < risk * 0.6
    assert net_benefit(truth, risk, thresholds) == pytest.approx([0.25, 0.15625, 0.0679104478, -0.03, -0.4])
    assert treat_all(truth.mean(), thresholds) == pytest.approx([0.2473684211, 0.10625, -0.0671641791, -0.43, -6.15])


@pytest.mark.parametrize("name", SETS)
def test_the_curves_and_counts_are_those_of_the_saved_predictions(run, comparison, name):
    rows, scores = plain_rows(run, name), comparison.scores[name][comparison.recommended()]
    tables = [confusion_matrix(rows.ill, rows.risk >= t, normalize="all") for t in THRESHOLDS]
    expected = [table[1, 1] - table[0, 1] * t / (1 - t) for table, t in zip(tables, THRESHOLDS, strict=True)]
    assert decision_curve(scores) == pytest.approx(expected)

    repeats = len(rows) / rows.image.nunique()
    counts = figures.reliability(scores, recalibrated=True)[0]
    assert counts == pytest.approx(np.histogram(rows.risk, 10, (0, 1))[0] / repeats)

    grid = np.linspace(0, 1, 2001)
    aucs = [roc_auc_score(cell.ill, cell.raw) for _, cell in rows.groupby(["seed", "fold"])]
    assert np.trapezoid(roc_band(scores, grid)[0], grid) == pytest.approx(np.mean(aucs), abs=1e-3)

    classes = ["0", "1", ODD]
    shown = [text for text in texts_of(run.path / f"paper/confusion_{SETS[name]}.svg") if text not in classes]
    cells = [float(text) for text in shown if re.fullmatch(r"[\d.]+", text)]
    assert cells == pytest.approx(confusion_matrix(rows.label, rows.tuned, labels=classes).ravel() / repeats, abs=0.051)


@pytest.mark.parametrize("name", SETS)
def test_the_roc_figure_prints_and_marks_the_summarys_numbers(run, comparison, name):
    rows = run.summary.query("strategy == 'none' and set == @name and decision == 'tuned'").set_index("metric")
    shown = texts_of(run.path / f"paper/roc_{SETS[name]}.svg")
    titles = {"positive_auc": "positive AUC", "sensitivity": "tuned sensitivity", "specificity": "tuned specificity"}
    for metric, title in titles.items():
        assert "{} {:.3f} ({:.3f} to {:.3f})".format(title, *rows.loc[metric, ["value", "low", "high"]]) in shown
    [wanted] = [x for x in result_figures(comparison, False) if x.name == f"roc_{SETS[name]}"]
    wanted.draw(figure := Figure())
    [point] = [line for line in figure.axes[0].lines if line.get_marker() == "o"]
    assert point.get_xydata()[0] == pytest.approx([1 - rows.value["specificity"], rows.value["sensitivity"]], abs=1e-5)


def test_the_band_covers_the_true_curve_and_counts_patients_not_images():
    rng, grid = np.random.default_rng(0), np.array([0.1, 0.3, 0.5])
    labels, true, covered = (np.arange(200) < 60).astype(int), norm.cdf(1 + norm.ppf(grid)), []
    for _ in range(30):
        risk = norm.cdf(labels + rng.normal(size=200))
        _, low, high = roc_band(scores_of(labels, risk, np.arange(200)), grid)
        covered.append((low < true) & (true < high))
    assert np.mean(covered) > 0.88 and (high - low).max() < 0.45
    copied = labels.repeat(4), risk.repeat(4)
    assert roc_band(scores_of(*copied, np.arange(200).repeat(4)), grid)[1] == pytest.approx(low)
    assert (roc_band(scores_of(*copied, np.arange(800)), grid)[1] > low + 0.02).all()


def test_figures_have_a_journals_widths_and_fonts(run):
    pdfs = sorted(run.path.glob("paper/*.pdf"))
    kinds = "roc", "reliability", "decision", "confusion"
    assert {path.stem for path in pdfs} == {"flow", *(f"{kind}_{stem}" for kind in kinds for stem in SETS.values())}
    for path in pdfs:
        content, svg = path.read_bytes(), path.with_suffix(".svg").read_text()
        assert round(float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", content)[1]) / 72 * 25.4) in (85, 175)
        assert b"/FontFile2" in content and b"/Type3" not in content and b"CreationDate" not in content
        assert min(map(float, re.findall(r"font(?:-size)?:[^;\"]*?([\d.]+)px", svg))) >= 7 and "<image" not in svg
    everything = "".join(path.read_text() for path in run.path.glob("paper/*") if path.suffix != ".pdf")
    assert not re.search(f"secret|person0|{re.escape(str(run.path.parent))}|[\ue000\ue001]", everything)


def test_the_flow_diagram_counts_images_and_patients(run):
    shown = [text.replace("\N{NO-BREAK SPACE}", " ") for text in texts_of(run.path / "paper/flow.svg")]
    expected = "110 images", "Left out: 2 images", "Included: 108 images", "54 patients or lesions"
    assert {*expected, f"External set {SITE}", "Included: 40 images", "20 patients or lesions"} <= set(shown)
    for title, table in {
        "Training": pd.read_parquet(run.path / "training_predictions.parquet"),
        "Validation": pd.read_parquet(run.path / "validation_predictions.parquet"),
        "Held out": run.predictions.query("set == 'held_out'"),
    }.items():
        sizes = table.query("strategy == 'none'").groupby(["seed", "fold"]).size()
        stated = shown[shown.index(f"{title}, in each of 2 folds") + 1].partition(" images")[0].split(" to ")
        assert {*map(int, stated)} == {sizes.min(), sizes.max()}


def test_the_methods_have_every_set_and_strategy_and_cite_only_what_they_use(run):
    markdown, bib = ((run.path / "paper" / name).read_text() for name in ("methods.md", "references.bib"))
    assert "108 images of 54 patients" in markdown and "we left 2 images out" in markdown
    assert r"The external set St Mary's \& Co_1 had 40 images of 20 patients" in markdown
    assert "for my mix, undersample(fresh=False) + focal(gamma=3.0)" in markdown
    number = re.search(r"The focal loss [^.]* \[(\d+)\]\.", markdown)[1]
    assert f"\n{number}. Lin TY, Goyal P, Girshick R, He K, Dollár P. Focal loss for dense" in markdown
    latex = "".join(path.read_text() for path in run.path.glob("paper/*.tex"))
    cited = {key for keys in re.findall(r"\\cite\{(.*?)\}", latex) for key in keys.split(",")}
    assert cited == set(re.findall(r"@\w+\{(\w+),", bib)) and "lin2017" in cited and "chawla2002" not in cited
    page = (run.path / "report.html").read_text()
    assert "had 40 images" in page and "\ue000" not in page and "lowered the loss" not in page


def test_every_strategy_is_defined_and_cites_the_source_in_its_documentation():
    assert set(DEFINITIONS) == {name for name, x in PARTS.items() if x.__module__.startswith("dr_lab.")} - {"none"}
    page = (Path(__file__).parents[1] / "docs/strategies.md").read_text()
    for name, definition in DEFINITIONS.items():
        source = re.search(rf"^\| `{name}`.*\|(.*)\|$", page, re.M)[1]
        keys = {f"{author.lower()}{year}" for author, year in re.findall(r"(\w+)(?: et al\.)? (\d{4})", source)}
        assert keys <= set(citations.cited_in([definition])) <= set(citations.entries()), name
    assert set(ARCHITECTURES.values()) <= set(citations.entries())
    assert all(re.fullmatch(r"[^{}\\]+\d\S*\.", citations.reference(key)) for key in citations.entries())


def test_strategies_are_read_from_the_settings_that_ran():
    saved = {
        "none": "lr=1 lr=0.1",
        "two_stage": "lr=1 two_stage(first=['none'], second=['smote'], healthy=focal)",
        "mine": "lr=1 mine(times=3) lr=0.1",
        "focal": "lr=1 weights 0.50 0.50",
    }
    text = " ".join(strategy_sentences(pd.DataFrame({"strategy": list(saved), "settings": saved.values()}), ["lr=1"]))
    assert "SMOTE added points" in text and "mine was our own" in text and "for mine, times=3." in text
    assert "focal loss" not in text and "lr=" not in text and "weights" not in text


def test_further_sets_subgroups_and_confidence_are_reported(run, comparison):
    folder = FinishedRun(run.path)
    record, sets = folder.record, folder.record.audit["sets"]
    before = {row[0]: row[2] for row in checklist(study_of(comparison, True, record.experiment))}
    assert len(before) == 53 and before["17"] == before["14"] == "you" and before["21"] == "the run"
    sets["more"] = sets[SITE] | {"images": 77, "has_patients": False}
    data = record.experiment.data.model_copy(update={"subgroups": ["sex", "age"]})
    changed = record.experiment.model_copy(update={"also_train_on": {"more": Data(root="x")}, "data": data})
    folder.record = record.model_copy(update={"experiment": changed})
    text = methods(folder, comparison)
    assert "The set more had 77 images (" in text and "external set more" not in text and "by sex and age" in text
    assert [flow.uses[0][0] for flow in set_flows(folder, comparison)][1:] == ["External evaluation", "Training only"]
    after = {row[0]: row[2] for row in checklist(study_of(comparison, False, changed))}
    assert after["14"] == after["21"] == "both"

    metrics = type(comparison.metrics)(TWO, Evaluation(decision=Decision(sensitivity=0.9, confidence=0.95)))
    assert tuning_aim(metrics).endswith("a sensitivity of at least 0.9 with 95% confidence")
    assert citations.cited_in(decision_sentences(metrics)) == ["tong2018"]


@needs_latex
def test_the_paper_with_every_table_and_reference_compiles(run, tmp_path):
    for name in ("paper", "tables"):
        shutil.copytree(run.path / name, tmp_path / name)
    paper, tables = tmp_path / "paper", sorted(tmp_path.glob("tables/*.tex"))
    draft = (paper / "paper.tex").read_text()
    others = [f"\\input{{../tables/{x.name}}}\\clearpage" for x in tables if x.name not in draft]
    others += [*(f"\\ref{{tab:{x.stem}}}" for x in tables), r"\ref{fig:flow}\nocite{*}\end{document}"]
    (paper / "paper.tex").write_text(draft.replace(r"\end{document}", "\n".join(others)))
    (paper / "references.bib").write_text(citations.bibtex(list(citations.entries())))
    latex = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper"]
    for command in ([*latex[:-1], "-draftmode", "paper"], ["bibtex", "paper"], latex, latex):
        done = subprocess.run(command, cwd=paper, capture_output=True, text=True, errors="replace", timeout=120)
        assert done.returncode == 0 and "Warning--" not in done.stdout, done.stdout[-2000:]
    assert not re.search("undefined|multiply|Missing character|too large", done.stdout) and len(tables) > 10
    assert all(r"\toprule" in x.read_text() and r"\hline" not in x.read_text() for x in tables)


@pytest.mark.parametrize("saved", ["saved_run", "saved_run_2"])
def test_an_old_run_gets_a_paper_in_which_stale_files_go_and_edits_stay(saved, tmp_path, unrendered, monkeypatch):
    monkeypatch.setattr(figures, "svg", lambda figure: "<svg/>")
    path = shutil.copytree(Path(__file__).parent / saved, tmp_path / "run")
    dr_lab.report(path)
    written = (path / "paper/methods.md").read_text()
    assert "We studied 40 images" in written and "There was no external set" in written and "flow" in unrendered
    FinishedRun(path).inventory.write_text("paper/roc_gone.pdf", "stale")
    (path / "paper/methods.md").write_text("edited")
    dr_lab.report(path)
    assert (path / "paper/methods.kept1.md").read_text() == "edited" and not (path / "paper/roc_gone.pdf").exists()
    assert (path / "paper/methods.md").read_text() == written


def test_score_draws_the_winner_beside_the_baseline_and_nothing_undefined(tmp_path, unrendered, monkeypatch):
    monkeypatch.setattr(figures, "svg", lambda figure: "<svg/>")
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    for name, skill in {"_new": 3, "old": 0.3}.items():
        outputs = softmax(skill * np.eye(3)[labels] + rng.normal(size=(300, 3)), 1)
        table = pd.DataFrame(outputs, columns=["p_cat", "p_dog", "p_fox"])
        table = table.assign(image=range(300), label=np.array(["cat", "dog", "fox"])[labels], set="held_out")
        no_fox = table[labels < 2].assign(set="site", image=lambda rows: rows.image + 300)
        pd.concat([table, no_fox]).to_csv(tmp_path / f"{name}.csv", index=False)
    results = dr_lab.score(tmp_path / "_new.csv", tmp_path / "old.csv", baseline="old", out=tmp_path / "out")
    without_roc = {f"{kind}_{name}" for kind in ("reliability", "confusion") for name in ("held_out", "site")}
    assert set(unrendered) == {"roc_held_out", *without_roc}
    auc = results.summary.query("set == 'held_out' and metric == 'auc'").groupby("strategy").value.first()
    legend = [text.get_text() for text in unrendered["roc_held_out"].legends[0].texts][::2]
    assert [text.partition(" (")[0] for text in legend] == [f"{x}\nmacro AUC {auc[x]:.3f}" for x in ("_new", "old")]
    text = (tmp_path / "out/paper/methods.md").read_text()
    assert "200 images of the external set site" in text and "Decision curves" not in text


def test_sets_with_like_names_get_files_of_their_own():
    assert list(file_stems(["Site A", "site_a", "北京", "上海"]).values()) == ["site_a", "site_a_2", "set", "set_2"]

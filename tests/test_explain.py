"""`dr-lab explain`, on synthetic images with planted lesions and planted mistakes in their labels."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import dr_lab
from dr_lab import DrLabError
from dr_lab.analysis.comparison import Question
from dr_lab.base.classes import Classes
from dr_lab.cli import app
from dr_lab.config.evaluation import Evaluation
from dr_lab.explaining import pictures, saliency
from dr_lab.explaining.errors import sides_of, worst_of_each_kind
from dr_lab.explaining.labels import doubted_labels
from dr_lab.explaining.saliency import prepare_for_maps, saliency_maps
from dr_lab.reporting.results import comparison_of
from dr_lab.run_folder.records import SavedModel
from tests.helpers import experiment, of, probabilities, save, saved

SIDE, ILL = 32, np.array([False, True])
SICK = "x<b>sick"
FLIPPED = ["secret003", "secret004", "secret050"]
VIT = {"vit": {"model": "test_vit", "weights": "random", "size": 32, "options": {"patch_size": 4, "depth": 4}}}


def eye(rng, lesion=None):
    """Each has a blue spot that means nothing, so that a map of mere edges cannot find the lesion."""
    image = rng.normal(100, 4, (SIDE, SIDE, 3))
    row, column = (np.array(lesion or rng.integers(4, 28, 2)) + rng.integers(6, 18, 2) - 4) % 24 + 4
    image[row - 2 : row + 2, column - 2 : column + 2, 0] = 250
    if lesion:
        image[lesion[0] - 2 : lesion[0] + 2, lesion[1] - 2 : lesion[1] + 2, 2] = 250
    return image.astype(np.uint8)


def write_eyes(root, count, seed, flipped=()):
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        name, is_ill = f"secret{number:03d}", number % 3 == 0
        save(root / "images" / f"{name}.png", eye(rng, tuple(rng.integers(4, 28, 2)) if is_ill else None))
        rows.append((name, SICK if is_ill != (name in flipped) else "well"))
    pd.DataFrame(rows, columns=["image", "label"]).to_csv(root / "labels.csv", index=False)
    return root


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explain")
    root = write_eyes(folder / "eyes", 120, 0, FLIPPED)
    shutil.copy(root / "images/secret001.png", root / "images/secret&copy.png")
    with (root / "labels.csv").open("a") as labels:
        labels.write(f"secret&copy,{SICK}\n")
    data = {"root": str(root), "positive": SICK, "duplicates": "exact"}
    return experiment(root, folder / "run") | {"data": data, "training": {"views": 0}, "augmentation": []}


@pytest.fixture(scope="module")
def run(study):
    other = write_eyes(Path(study["output"]).with_name("other"), 12, 1, ["secret006"])
    changes = {
        "backbones": [{"small_cnn": {"weights": "random", "features": "map"}}, VIT],
        "external": {"clinic": {"root": str(other), "duplicates": "exact"}},
        "inference": {"flips": ["horizontal"], "folds": "ensemble"},
    }
    return dr_lab.run(study | changes, "evaluation.seeds=[0,1]")


@pytest.fixture(scope="module")
def explained(run):
    return dr_lab.explain(run.path)


def maps_of(model):
    """For new images with a lesion, their maps and whether each one's peak is on the lesion."""
    rng, places = np.random.default_rng(5), [(6, 6), (8, 24), (16, 12), (25, 7), (22, 26), (13, 20)]
    maps = [saliency_maps(model, [eye(rng, place)[..., ::-1].copy()], ILL, ~ILL)[0] for place in places]
    peaks = [np.unravel_index(one.argmax(), one.shape) for one in maps]
    return np.stack(maps), abs(np.array(peaks) - places).max(1) <= 2


def check_maps(model):
    maps, hits = maps_of(prepare_for_maps(model))
    assert hits.sum() >= 5
    torch.manual_seed(0)
    draws = []
    for part in (model.heads, model, model, model):  # the head first, and then all of it
        for weights in part.parameters():
            weights.data = torch.randn_like(weights) * weights.square().mean().sqrt()
        random, _ = maps_of(model)
        assert np.linalg.norm(maps - random) > 0.5 * np.linalg.norm(maps)
        draws.append(np.corrcoef(maps.ravel(), random.ravel())[0, 1])
    # Any map lies on one of the two spots, so a single random network may agree by chance.
    assert np.mean(draws[1:]) < 0.5


@pytest.mark.parametrize("backbone", ["small_cnn", "vit"])
def test_a_frozen_models_map_finds_the_lesion_until_its_weights_are_randomised(run, backbone):
    check_maps(dr_lab.load_model(run.path, backbone=backbone, strategy="none", fold=0))


@pytest.mark.parametrize(
    "backbone", [{"small_cnn": {"weights": "random"}}, pytest.param(VIT, marks=pytest.mark.slow)], ids=["cnn", "vit"]
)
def test_a_fine_tuned_models_map_does_too(study, backbone, tmp_path):
    training = {"mode": "finetune", "epochs": 16, "batch_size": 16, "lr": 0.002, "stop_metric": "log_loss"}
    changes = {"backbones": [backbone], "training": training, "strategies": ["none"], "output": str(tmp_path / "run")}
    check_maps(dr_lab.load_model(dr_lab.run(study | changes, "evaluation.split=holdout").path))


def test_a_map_adds_up_to_the_change_in_log_odds_and_is_drawn_in_its_colours():
    image = eye(np.random.default_rng(0), (16, 8))[..., ::-1].copy()

    def model(pixels):
        return torch.stack([torch.zeros(1), pixels[:, 14:18, 6:10, 0].mean((1, 2)) / 50], 1).softmax(1)

    [one] = saliency_maps(model, [image], ILL, ~ILL)
    detail = image - saliency._blurred(image.astype(np.float32), saliency.BLUR)
    assert one.sum() == pytest.approx(detail[14:18, 6:10, 0].mean() / 50, rel=1e-3)
    for sign, stronger in ((1, 0), (-1, 2)):
        assert pictures.overlays([image], [sign * one])[0][16, 8].argmax() == stronger
    for blind in (lambda pixels: model(pixels.detach()), lambda pixels: model(0 * pixels)):
        assert saliency_maps(blind, [image], ILL, ~ILL) is None


def test_the_errors_are_those_of_the_recommended_arms_predictions(run, explained):
    arm = comparison_of(saved(run)).recommended()
    for name, in_table in (("held_out", "held_out"), ("clinic", "clinic:ensemble")):
        rows = of(run, **arm._asdict(), seed=0, set=in_table).query("label != tuned").sort_values("image")
        errors = explained.errors[explained.errors.set == name]
        assert len(errors) and errors.p_label.is_monotonic_increasing
        columns = ["image", "fold", "label"]
        assert errors.sort_values("image")[columns].to_numpy().tolist() == rows[columns].to_numpy().tolist()
        assert (errors.kind == np.where(errors.label == SICK, "missed positive", "false alarm")).all()
    assert len(pd.read_csv(run.path / "errors.csv")) == len(explained.errors)


def test_each_map_is_of_the_model_that_scored_the_image(run, monkeypatch):
    seen = []
    monkeypatch.setattr(
        saliency,
        "saliency_maps",
        lambda model, images, *sides: seen.append((model(torch.tensor(images[0])[None]), sides)),
    )
    found = dr_lab.explain(run.path, strategy="class_weights", backbone="small_cnn", seed=1)
    rows = of(run, strategy="class_weights", backbone="small_cnn", seed=1).query("label != tuned and set != 'clinic'")
    assert len(seen) >= 4 and "There is no map" in found.page.read_text()
    for given, (towards, against) in seen:
        distances = abs(np.log(probabilities(rows) / given.numpy())).max(1)
        assert distances.min() < 1e-3
        assert towards[1] == against[0] == (rows.tuned.iloc[distances.argmin()] == SICK)


def test_planted_labels_and_conflicting_duplicates_are_the_candidates(run, explained):
    table = pd.read_csv(run.path / "label_candidates.csv")
    doubted, conflicts = (table[table.reason == f"{who} disagree"] for who in ("models", "duplicates"))
    assert {*FLIPPED, "secret&copy"} <= set(doubted.image) and len(doubted) <= 6
    assert (doubted.models == 8).all() and (doubted.suggested != doubted.label).all()
    assert len(table) == len(explained.candidates)
    assert set(conflicts.image) == {"secret001", "secret&copy"}


def test_doubt_needs_agreement_and_recalibration_and_spares_a_merely_rare_class():
    """The last three images have the rare label. The second seed overrates it, as its calibration knows."""
    seeds = [[0.02, 0.02, 0.02, 0.99, 0.99, 0.3, 0.3, 0.01], [0.02, 0.02, 0.02, 0.99, 0.45, 0.3, 0.3, 0.01]]
    tables, models = [], []
    for seed, shift in enumerate((0, 4)):
        odds = np.array(seeds[seed]) / (1 - np.array(seeds[seed])) * np.exp(shift)
        cell = {"variant": "", "backbone": "b", "strategy": "none", "seed": seed, "fold": 0}
        rows = {"image": list("abcdefgh"), "label": list("00000111"), "p_0": 1 / (1 + odds), "p_1": odds / (1 + odds)}
        tables.append(pd.DataFrame(cell | rows | {"set": "held_out"}))
        models.append(SavedModel.model_construct(**cell, calibration=[1, 0, -shift]))
    found = doubted_labels(pd.concat(tables), models, Question(Classes(("0", "1"), ("1",)), Evaluation()))
    assert found.image.tolist() == ["d", "h"] and found.p_label.tolist() == pytest.approx([0.01, 0.01])


def test_each_kind_of_error_is_shown_and_grades_are_split_midway():
    errors = pd.DataFrame({"kind": list("aaaabab")})
    assert worst_of_each_kind(errors, 4).index.tolist() == [0, 1, 4, 6]
    for ordinal, expected in ((True, [[3, 4], [0, 1]]), (False, [[3], [1]])):
        question = Question(Classes(tuple("01234"), ("4",), ordinal), Evaluation())
        assert [np.flatnonzero(side).tolist() for side in sides_of(question, "held_out", "3", "1")] == expected


def test_the_page_shows_images_and_the_report_still_none(run, explained):
    page = dr_lab.explain(run.path).page.read_text()
    assert page.index("Keep this page local") < page.index("<img") and 'alt="Its map"' in page
    assert "secret&amp;copy" in page and "x&lt;b&gt;sick" in page and SICK not in page
    assert "Errors on the external set clinic" in page and str(run.path.parent) not in page
    assert all(map(saved(run).inventory.is_intact, ("errors.html", "errors.csv", "label_candidates.csv")))
    report = (dr_lab.report(run.path).path / "report.html").read_text()
    assert "secret" not in report and "image/jpeg" not in report


def test_moved_data_is_found_and_changed_files_are_refused(run, study, tmp_path):
    folder, root = shutil.copytree(run.path, tmp_path / "run"), shutil.copytree(study["data"]["root"], tmp_path / "new")
    with pytest.raises(DrLabError, match=r"could not read them.*data\.root=PATH"):
        dr_lab.explain(folder, f"data.root={tmp_path / 'nowhere'}")
    with pytest.raises(DrLabError, match=r"cannot change preprocess\.size"):
        dr_lab.explain(folder, "preprocess.size=64")
    with pytest.raises(DrLabError, match="has no backbone 'vitt'"):
        dr_lab.explain(folder, backbone="vitt")

    # A label that was corrected since changes nothing: the page is about the run.
    labels = root / "labels.csv"
    labels.write_text(labels.read_text().replace("secret003,well", f"secret003,{SICK}"))
    result = CliRunner().invoke(app, ["explain", str(folder), f"data.root={root}", "--backbone", "small_cnn"])
    assert result.exit_code == 0 and "on small CNN" in result.output
    assert pd.read_csv(folder / "errors.csv").query("set == 'held_out'").set_index("image").label["secret003"] == "well"

    other = shutil.copytree(run.path.with_name("other"), tmp_path / "other")
    for changed, override in ((root, "data.root"), (other, "external.clinic.root")):
        save(changed / "images/secret010.png", eye(np.random.default_rng(9)))
        with pytest.raises(DrLabError, match="not those that"):
            dr_lab.explain(folder, f"{override}={changed}")


def test_embeddings_get_the_lists_without_pictures(study, tmp_path):
    labels = pd.read_csv(Path(study["data"]["root"], "labels.csv"))[:-1]
    values = np.random.default_rng(0).normal(np.arange(120)[:, None] % 3 == 0, 0.2, (120, 4))
    labels[["image"]].join(pd.DataFrame(values).add_prefix("f")).to_csv(tmp_path / "vectors.csv", index=False)
    (root := tmp_path / "data").mkdir()
    labels.to_csv(root / "labels.csv", index=False)
    changes = {"backbones": f"embeddings:{tmp_path}/vectors.csv", "output": str(tmp_path / "run")}
    folder = dr_lab.run(study | changes, f"data.root={root}").path
    shutil.rmtree(root)
    found = dr_lab.explain(folder)
    assert set(found.candidates.image) == set(FLIPPED)
    assert "<img" not in found.page.read_text() and FLIPPED[0] in found.page.read_text()


@pytest.mark.slow
def test_a_sweeps_blended_cascade_with_votes_a_test_set_and_a_set_with_two_labels(tiny, tmp_path):
    other = write_eyes(tmp_path / "other", 12, 1)
    changes = {
        "backbones": [{"small_cnn": {"weights": "random", "size": 48}}, VIT],
        "blends": {"both": ["small_cnn", "vit"]},
        "preprocess": {},
        "strategies": ["two_stage"],
        "external": {"clinic": {"root": str(other), "positive": SICK}},
        "inference": {"flips": ["vertical"], "average": "votes", "folds": "median"},
        "sweep": {"grid": {"preprocess.recipe": ["plain", "clahe"]}},
    }
    run = dr_lab.run(tiny | changes, "evaluation.test=0.3")
    found = dr_lab.explain(run.path, strategy="two_stage", backbone="both")
    arm = {"variant": "best", "strategy": "two_stage", "backbone": "both"}
    for name, in_table in (("held_out", "held_out"), ("test", "test:median")):
        rows = of(run, **arm, set=in_table).query("label != tuned")
        assert sorted(found.errors.image[found.errors.set == name]) == sorted(rows.image) != []
    rows = of(run, **arm, set="clinic:median")
    wrong = rows.image[(rows.tuned != "0") != (rows.label == SICK)]
    assert sorted(found.errors.image[found.errors.set == "clinic"]) == sorted(wrong) != []
    page = found.page.read_text()
    assert page.count('alt="Its map"') == 2 * page.count("and the prediction is") > 0

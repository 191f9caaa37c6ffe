"""dr-lab deletes or replaces only what it recorded as its own."""

import os
import time

import numpy as np
import pytest

import dr_lab
from dr_lab import DrLabError
from dr_lab.commands.cache import cache
from tests.helpers import FINETUNE, picture, plan_of, save, write_dataset

KEY = "000434271f63a053c4128a0ba6352c7f"


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return [folder / name for name in names]


def test_pruning_spares_other_files_and_what_was_just_used(tiny, tmp_path, own_cache):
    first = dr_lab.run(tiny).predictions
    [features] = own_cache.glob("features/*/")
    mine = put(own_cache, f"images/{KEY}.dicom", f"downloads/{KEY}/scan.dcm", f"audits/{KEY}.json", "last_error.txt")
    mine += put(features, "notes.txt")
    for path in own_cache.rglob("*"):
        os.utime(path, (time.time() - 60 * 86_400,) * 2)
    dr_lab.run(tiny, "training.lr=0.01", f"output={tmp_path / 'recent'}")
    cache(prune_days=30)
    assert any(own_cache.glob("backbones/*.safetensors")) and (features / "records").exists()
    cache(prune_days=0)
    assert {path for path in own_cache.rglob("*") if path.is_file() and path.suffix != ".lock"} == set(mine)
    assert dr_lab.run(tiny, f"output={tmp_path / 'again'}").predictions.equals(first)


@pytest.mark.parametrize("name", ["config.yaml", "run.json", "work/locks/x", "audit/left_out.csv", "work/plan.json"])
def test_another_tools_folder_is_not_written_into(tiny, tmp_path, name):
    [mine] = put(tmp_path / "run", name)
    for command in (dr_lab.run, dr_lab.inspect, lambda _: dr_lab.report(tmp_path / "run")):
        with pytest.raises(DrLabError, match=r"holds other files|run\.json"):
            command(tiny)
    assert [path for path in (tmp_path / "run").rglob("*") if path.is_file()] == [mine]


def test_files_added_to_a_run_stay_and_edited_ones_are_kept(tiny, tmp_path):
    clinic = write_dataset(tmp_path / "clinic", (4, 4, 4), seed=1)
    path = dr_lab.run(tiny, f"external.x.root={clinic}").path
    added = put(path, "figures/curves_for_paper.svg", "figures/forest_small_cnn_edited.svg", "tables/set_up.tex")
    put(path, "figures/forest_small_cnn.svg")
    dr_lab.report(path)
    assert (path / "figures/forest_small_cnn.kept1.svg").read_text() == "mine"
    assert (path / "figures/forest_small_cnn.svg").read_text() != "mine" and (path / "tables/set_1.md").exists()
    dr_lab.run(tiny)
    assert all(file.read_text() == "mine" for file in added) and not (path / "tables/set_1.md").exists()


def test_predict_replaces_its_own_output_and_no_other(tiny, graded, tmp_path):
    run, [table] = dr_lab.run(tiny).path, put(tmp_path, "labels.csv")
    with pytest.raises(DrLabError, match=r"labels\.csv exists"):
        dr_lab.predict(run, graded / "images", table)
    assert table.read_text() == "mine"
    for submission in (True, True, False, False):
        dr_lab.predict(run, graded / "images", tmp_path / "out.csv", submission=submission)
    (tmp_path / "out.csv").write_text(checked := (tmp_path / "out.csv").read_text() + "checked by a reader")
    dr_lab.predict(run, graded / "images", tmp_path / "out.csv")
    assert [path.read_text() for path in tmp_path.glob("out.kept*")] == [checked]


def test_a_runs_audit_survives_inspect_and_moves_with_its_results(tiny, tmp_path):
    other = f"data.root={write_dataset(tmp_path / 'other', (12, 12, 12), seed=2)}"
    path = dr_lab.run(tiny, "data.exclude=secret0001").path
    dr_lab.inspect(tiny, other)
    assert "secret0001" in (path / "audit/left_out.csv").read_text()
    assert "secret0001" not in (path / "inspect_audit/left_out.csv").read_text()
    dr_lab.run(tiny, other)
    [earlier] = (path / "earlier").iterdir()
    assert "secret0001" in (earlier / "audit/left_out.csv").read_text() and any(earlier.glob("figures/*.svg"))


def test_an_output_folder_and_a_cache_inside_the_data_are_no_classes(tiny, tmp_path, monkeypatch):
    rng, root = np.random.default_rng(0), tmp_path / "data"
    for number in range(30):
        save(root / ("healthy", "ill")[number % 2] / f"{number}.png", picture(rng, number % 2))
    monkeypatch.setenv("DR_LAB_CACHE", str(root / "cache"))
    tiny |= {"data": {"root": str(root)}, "output": str(root / "runs/first")}
    dr_lab.run(tiny, *FINETUNE, "wandb.mode=offline", "strategies=none")
    dr_lab.predict(tiny["output"], root / "ill", root / "said.csv", submission=True)
    manifest = plan_of(tiny, f"output={root / 'second'}").first.dataset.manifests["data"]
    assert (manifest.classes.names, len(manifest.rows), manifest.left_out) == (("healthy", "ill"), 30, [])


def test_an_edited_config_is_kept_and_does_not_pass_for_the_earlier_runs(tiny):
    config = dr_lab.run(tiny).path / "config.yaml"
    config.write_text(edited := "# mine\n" + config.read_text().replace("epochs: 3", "epochs: 2"))
    dr_lab.run(config)
    [earlier] = config.parent.glob("earlier/*")
    assert (
        "epochs: 3" in (earlier / "config.yaml").read_text() and config.with_stem("config.kept1").read_text() == edited
    )
    with pytest.raises(DrLabError, match="an earlier run's results"):
        dr_lab.run(tiny, f"output={earlier}")

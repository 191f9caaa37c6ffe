"""A damaged or missing file is noticed, and is rebuilt or named. It never changes a result."""

import random
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dr_lab
from dr_lab import DrLabError
from dr_lab.base.keys import key_of
from dr_lab.data.store import RecordStore
from dr_lab.training.trainer import _resumable
from tests.helpers import FINETUNE, experiment, of, plan_of, probabilities, write_dataset

DAMAGES = ("delete", "cut", "cut at a line", "empty", "flip", "zero")


def damage(path, how, rng):
    content = bytearray(path.read_bytes())
    place = rng.randrange(len(content))
    match how:
        case "delete":
            return path.unlink()
        case "cut":
            del content[place:]
        case "cut at a line":
            del content[content.rfind(b"\n", 0, place) + 1 :]
        case "empty":
            content.clear()
        case "flip":  # a digit if there is one, so that a text file still parses
            content[next((i for i in range(place, len(content)) if content[i] in b"2345"), place)] ^= 1
        case "zero":
            content[place:] = bytes(len(content) - place) if any(content[place:]) else b"x" * (len(content) - place)
    path.write_bytes(content)


def kinds_of_file(folder):
    """Files whose names differ only in their keys are one kind."""
    kinds = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.stat().st_size:
            name = re.sub("[0-9a-f]{32}", "KEY", path.relative_to(folder).as_posix())
            kinds.setdefault(re.sub(r"(tables|figures|paper|synthetic/KEY)/\w+\.", r"\1/*.", name), []).append(path)
    return kinds


@pytest.fixture
def finished(tmp_path, own_cache):
    settings = experiment(write_dataset(tmp_path / "data", (20, 12)), tmp_path / "run")
    settings |= {"strategies": ["prior_shift"], "evaluation": {"split": "holdout", "seeds": [0]}}
    results, images = dr_lab.run(settings), tmp_path / "data/images"
    return settings, results, images, dr_lab.predict(results.path, images)


def restore(folder):
    backup = folder.with_name(f"{folder.name}.whole")
    if not backup.exists():
        shutil.copytree(folder, backup)
    shutil.rmtree(folder)
    shutil.copytree(backup, folder)


@pytest.mark.slow
def test_each_kind_of_file_in_the_run_folder(finished):
    settings, first, images, said = finished
    rng, kinds = random.Random(0), kinds_of_file(first.path)
    assert len(kinds) > 20
    named, said_by_none = set(), dr_lab.predict(first.path, images, strategy="none")
    for number, (kind, paths) in enumerate(kinds.items()):
        for turn in range(3):
            restore(first.path)
            damage(path := rng.choice(paths), DAMAGES[(number + 2 * turn) % len(DAMAGES)], rng)
            checks = [lambda: dr_lab.predict(first.path, images, strategy="none").equals(said_by_none)]
            checks += [lambda: dr_lab.report(first.path).summary.equals(first.summary)] * (turn == 0)
            for check in checks:
                try:
                    assert check(), kind
                except DrLabError as error:
                    assert path.name in str(error), kind
                    named.add(kind)
        assert dr_lab.run(settings).predictions.equals(first.predictions), kind
        assert dr_lab.predict(first.path, images).equals(said), kind
        if kind.startswith("work/features"):  # only cells that are still to train need it
            dr_lab.run(settings, "strategies=focal")
        assert path.stat().st_size, kind
    read = {"predictions.csv", "history.csv", "run.json", "models.json", "summary.csv", "weights/KEY.safetensors"}
    assert named >= read


@pytest.mark.slow
def test_each_kind_of_file_in_the_cache(finished, own_cache, tmp_path):
    settings, first, _, _ = finished
    rng, kinds = random.Random(1), kinds_of_file(own_cache)
    assert len(kinds) > 12
    for number, (kind, paths) in enumerate(kinds.items()):
        restore(own_cache)
        for path in paths:
            damage(path, DAMAGES[number % len(DAMAGES)], rng)
        if kind.startswith("images"):  # or the pixels would not be needed
            shutil.rmtree(own_cache / "features")
        again = dr_lab.run(settings, f"output={tmp_path / str(number)}")
        assert again.predictions.equals(first.predictions), kind


def test_a_damaged_generated_image_is_drawn_again(tiny, own_cache):
    tiny["data"] = {"synthetic": {"patients": 20, "size": 32}, "map": {2: 1, 3: 1, 4: 1}}
    before = plan_of(tiny).by_key.keys()
    first, second = sorted(own_cache.glob("synthetic/*/*.jpg"))[:2]
    shutil.copy(first, second)
    assert plan_of(tiny).by_key.keys() == before


@given(st.sampled_from(["keys", "records"]), st.sampled_from(DAMAGES), st.integers(0, 10**6))
def test_a_store_gives_the_right_record_or_none(name, how, seed):
    values = {key_of(number): np.int64(-number) for number in range(1, 10)}
    store = RecordStore("tests", key_of(name, how, seed), np.dtype(np.int64))
    store.add(values)
    damage(store.folder / name, how, random.Random(seed))
    store = RecordStore("tests", store.folder.name, store.record)
    held = [key for key in values if key in store]
    assert len(held) < len(values) and store.get(held).tolist() == [values[key] for key in held]
    store.add(values)
    assert RecordStore("tests", store.folder.name, store.record).get(list(values)).tolist() == list(values.values())


def test_a_store_ignores_what_a_killed_writer_left_and_notices_a_prune():
    first, second = (RecordStore("tests", key_of("killed"), np.dtype(np.int64)) for _ in range(2))
    first.add({key_of(1): np.int64(1)})
    for name in ("records", "keys"):
        with (first.folder / name).open("ab") as file:
            file.write(b"half")
    second.add({key_of(2): np.int64(2), key_of(1): np.int64(9)})
    assert RecordStore("tests", key_of("killed"), first.record).get([key_of(1), key_of(2)]).tolist() == [1, 2]
    (first.folder / "records").write_bytes(b"")
    with pytest.raises(DrLabError, match="while it was in use"):
        first.add({key_of(3): np.int64(3)})


def test_a_checkpoint_with_one_wrong_byte_is_not_resumed(tmp_path):
    torch.save({"weights": torch.ones(9999)}, path := tmp_path / "last.ckpt")
    assert _resumable(path) == path
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert _resumable(path) is None


def test_a_lost_network_is_named_and_trained_again(tiny, fits, capsys):
    overrides = *FINETUNE, "strategies=crt", "evaluation.split=holdout"
    first, plan = dr_lab.run(tiny, *overrides), plan_of(tiny, *overrides)
    network = plan.folder.weights(plan.cells[0].setup.network_key(plan.cells[0].tasks[0]))
    network.unlink()
    assert set(dr_lab.status(first.path).state) == {"failed"}
    fits.clear()
    again = dr_lab.run(tiny, *overrides)
    assert f"3 finished cells must be trained again, because {network} is missing" in capsys.readouterr().out
    # On a CPU the network comes back the same, so the heads on it still hold.
    assert len(fits) == 1 and np.array_equal(
        probabilities(of(again, strategy="crt")), probabilities(of(first, strategy="crt"))
    )

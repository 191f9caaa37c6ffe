import itertools
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dr_lab import DrLabError
from dr_lab.base.grid import grid_point, grid_size, sample_grid
from dr_lab.config.loading import load_experiment, shipped_experiments
from dr_lab.config.sweep import expand_sweep
from dr_lab.config.yaml_files import dump_experiment
from dr_lab.strategies.catalogue import strategy_trials
from tests.helpers import cli


def load(tmp_path, text, *overrides):
    (tmp_path / "study.yaml").write_text(text)
    return load_experiment(tmp_path / "study.yaml", overrides)


def test_text_stays_text_and_numbers_are_numbers(tmp_path):
    experiment = load(tmp_path, "data: {root: x, classes: [00123, no, None, 2]}\ntraining: {lr: 1e-4}")
    assert experiment.data.classes == ["00123", "no", "None", "2"]
    assert experiment.training.lr == 0.0001
    assert load(tmp_path, dump_experiment(experiment)) == experiment


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    experiment = load(tmp_path, "data: {root: pictures, labels: grades.csv}\noutput: out")
    assert (experiment.data.labels, experiment.output) == (tmp_path / "pictures/grades.csv", tmp_path / "out")
    experiment = load(tmp_path, "data: {root: pictures, labels: grades.csv}", "data.root=a: [b]")
    assert experiment.data.labels == tmp_path / "elsewhere/a: [b]/grades.csv"


def test_extends_merges_blocks_but_keeps_its_own_run_folder(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: aptos\noutput: theirs")
    experiment = load(tmp_path, "extends: base.yaml\ndata: {root: x}\nevaluation: {folds: 3}")
    assert (experiment.evaluation.folds, experiment.evaluation.metric, experiment.output.name) == (3, "kappa", "study")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainig: {}", "Did you mean 'training'"),
        ("training: {epoch: 3}", "training: unknown key 'epoch'. Did you mean 'epochs'"),
        ("training: {layer_decay: 0.5}", "needs training.mode=finetune"),
        ("training: {mode: finetune}\nbackbones: {vgg16: {frozen: true}}", "none to fine-tune"),
        ("epoch: 3", "Did you mean 'training.epochs'"),
        ("folds: 3", "Did you mean 'inference.folds' or 'evaluation.folds'"),
        ("training: {epochs: many}", "training.epochs: Input should be a valid integer"),
        ("evaluation: {seeds: [1, 1]}", "1 is listed twice"),
        ("head: {}\nhead: {}", "line 3: 'head' is given twice"),
        ("head:\n\tdropout: 0", "line 3"),
        ("extends: study.yaml", "extends itself"),
        ("strategies: [smoat]", "Did you mean 'smote'"),
        ("strategies: [{fn_penalty: {cots: 2}}]", "Did you mean 'cost'"),
        ("strategies: [{both: {parts: [focal, logit_adjusted]}}]", "both set the loss"),
        ("strategies: [focal, focal]", "listed twice"),
        ("sweep: {grid: {training.rate: [1]}}", "unknown key 'rate'"),
        ("sweep: {grid: {evaluation.metric: [auc]}}", "cannot vary"),
    ],
)
def test_mistakes_name_their_key(tmp_path, text, message):
    with pytest.raises(DrLabError, match=message):
        for variant in expand_sweep(load(tmp_path, f"data: {{root: x}}\n{text}")).values():
            strategy_trials(variant)


@pytest.mark.parametrize("name", shipped_experiments())
def test_shipped_experiments_are_valid(name):
    needs = ["data.root=x"] * (name not in ("demo", "quick"))
    for variant in expand_sweep(load_experiment(name, needs)).values():
        assert next(iter(strategy_trials(variant))) == "none"


def test_a_sweep_is_a_grid_or_a_seeded_sample_and_names_no_path(tmp_path):
    text = "data: {root: x}\nsweep: {grid: {training.lr: [0.1, 0.2, 0.3], data.root: [/a/b, /a/c]}}"
    grid = expand_sweep(load(tmp_path, text))
    assert {(v.training.lr, v.data.root.name) for v in grid.values()} == {(r, d) for r in (0.1, 0.2, 0.3) for d in "bc"}
    assert not any("/" in name for name in grid)
    samples = [list(expand_sweep(load(tmp_path, text, "sweep.sample=3", f"sweep.seed={seed}"))) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2] and len(samples[0]) == 3


def test_settings_are_listed_tried_and_given_equal_trials(tmp_path):
    text = "data: {root: x}\nstrategies: [{fn_penalty: {cost: 2}}, {fn_penalty: {cost: {try: [4, 5, 6]}}}, focal]"
    strategies = strategy_trials(load(tmp_path, text))
    none, fixed, tried, focal = strategies.values()
    assert list(strategies)[1] == "fn_penalty(cost=2)"
    assert [trial.parts[0].cost for trial in (*fixed, *tried)] == [2, 2, 2, 4, 5, 6]
    assert len(none) == len({trial.parts[0].gamma for trial in focal}) == 3


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(1, 20), st.booleans())
def test_a_grid_is_numbered_as_itertools_lists_it_and_sampled_without_repeats(lengths, count, keep_first):
    grid = {key: range(length) for key, length in enumerate(lengths)}
    points = [tuple(grid_point(grid, number).values()) for number in range(grid_size(grid))]
    assert points == list(itertools.product(*grid.values()))
    sample = sample_grid(len(points), count, 0, keep_first)
    assert len(set(sample)) == min(count, len(points)) and max(sample) < len(points) and not (keep_first and sample[0])


def test_retraining_the_head_brings_its_control(tmp_path):
    experiment = load(tmp_path, "data: {root: x}\nstrategies: [crt]\ntraining: {mode: finetune}")
    assert list(strategy_trials(experiment)) == ["none", "crt", "retrain_head"]


def test_an_error_is_a_message_and_a_failure():
    result = cli("run", "aptos")
    assert result.returncode == 1
    assert "DATA=PATH" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "arguments", [["--help"], ["run", "demo", "epochs=3"], ["run", "demo", "strategies=smoat"], ["list"]]
)
def test_help_and_mistakes_do_not_import_torch(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dr_lab", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and "torch" not in imported


def test_null_takes_away_what_was_inherited(tmp_path):
    text = "extends: aptos_best\ndata: {root: x}\nexternal: {a: {root: a}, b: {root: b}}"
    experiment = load(
        tmp_path, text, "blends=null", "external.a=null", "evaluation.seeds=null", "training.patience=null"
    )
    assert (experiment.blends, list(experiment.external), experiment.evaluation.seeds) == ({}, ["b"], [0, 1, 2])


def test_usual_lists_need_no_brackets_and_other_text_keeps_its_comma(tmp_path):
    experiment = load(tmp_path, "data: {root: x}", "strategies=focal,smote", "evaluation.seeds=4, 5", "data.label=a,b")
    assert (experiment.strategies, experiment.evaluation.seeds) == (["focal", "smote"], [4, 5])
    assert experiment.data.label == "a,b"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tests"], "write: compare data.root=tests"),
        (["data.root=my images"], "write: compare 'data.root=my images'"),
        (["missing.yml"], "missing.yml does not exist"),
        (["compare", "DATA=x"], "write data.root=x"),
        (["demo", "--epochs=3"], "Did you mean 'training.epochs'"),
        (["demo", "strategies=[focal,", "smote]"], "Put quotes around"),
    ],
)
def test_usual_slips_on_the_command_line_get_their_mend(arguments, message):
    result = cli("run", *arguments)
    assert result.returncode == 1 and message in result.stderr


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 20))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: " + "[" * 5000 + "]" * 5000, "nested over 30"),
        ("a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 900)), "nested over 30"),
        ("data: &me {root: x, map: *me}", "line 1: an alias refers to the block that it is in"),
        (LAUGHS, "aliases written out"),
        (
            "a0: &a0 {k: v}\n" + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1}, ' * 9}]}}\n" for n in range(1, 12)),
            "aliases",
        ),
        ("data: {root: x}\nsweep: {grid: {" + "a." * 400 + "a: [1]}}", "nested over 30"),
        ("name: !!int x", "does not fit its type"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_without_bounds_is_refused(tmp_path, text, message):
    with pytest.raises(DrLabError, match=message):
        load(tmp_path, text)


def test_an_alias_may_repeat_a_block_with_paths(tmp_path):
    experiment = load(
        tmp_path, "data: &all {root: x, labels: a.csv}\nexternal: {same: *all, other: {<<: *all, root: y}}"
    )
    assert [block.labels for block in experiment.data_blocks.values()] == [tmp_path / f"{x}/a.csv" for x in "xxy"]

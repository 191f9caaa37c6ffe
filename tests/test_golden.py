"""Keys hold version numbers, so behaviour may not change without one."""

import json

import pytest

from dr_lab.analysis import decisions
from dr_lab.base.versions import VERSIONS
from dr_lab.models import module
from tests.golden import CASES, FILE, agree, output_of
from tests.helpers import plan_of

KNOWN = json.loads(FILE.read_text())


@pytest.mark.parametrize("case", CASES)
def test_the_output_is_that_of_its_version(case, tmp_path, own_cache):
    assert KNOWN.get(case, {}).get("versions") == CASES[case][1], "Record the new version: python -m tests.golden"
    assert agree(output_of(case, tmp_path), KNOWN[case]["output"]), (
        "Behaviour changed. If that is meant, raise the version in dr_lab/base/versions.py, or the strategy's own."
    )


def test_every_version_has_a_known_output():
    assert VERSIONS.keys() <= CASES.keys()


@pytest.mark.parametrize(
    ("case", "owner", "name", "value"),
    [("decisions", decisions, "LABEL_SOFTENING", 0.3), ("training", module, "BIAS_LR", 0.04)],
)
def test_a_small_change_is_seen(case, owner, name, value, tmp_path, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    assert not agree(output_of(case, tmp_path), KNOWN[case]["output"])


def test_a_version_changes_the_keys_of_the_cells_that_depend_on_it(tiny, monkeypatch):
    def changed_by(product, *overrides):
        before = plan_of(tiny, *overrides).by_key.keys()
        with monkeypatch.context() as patch:
            patch.setitem(VERSIONS, product, 99)
            return before.isdisjoint(plan_of(tiny, *overrides).by_key)

    fitted = {"augmentation", "backbones", "features", "training", "inference", "metrics"}
    assert set(filter(changed_by, VERSIONS)) == fitted
    assert changed_by("decisions", "training.trials=2")

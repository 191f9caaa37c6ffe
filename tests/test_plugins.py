"""Users' strategies: an edit is noticed, and a fault stays in its own cells."""

import sys

import pytest

import dr_lab
from dr_lab import DrLabError
from dr_lab.strategies import PARTS
from tests.helpers import of, plan_of, probabilities

PLUGIN = """
from dr_lab.strategies import Cost, register, weighted
{top}

@register("mine")
class Mine(Cost):
    "{docstring}"

    def adjust(self, losses, logits, labels, context):
        {inside}
        return weighted(losses, labels, context.prior ** -POWER, context)
"""
FAULTY = """
import numpy as np
from dr_lab.strategies import *

@register("mine")
class Mine({})"""


@pytest.fixture(autouse=True)
def importable(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield
    PARTS.pop("mine", None)
    for name in [name for name in sys.modules if name.startswith(("lab_", "dr_lab_plugin"))]:
        del sys.modules[name]


def write(folder, top="", inside="", docstring="Weighs.", name="lab_mine.py"):
    (folder / name).write_text(PLUGIN.format(top=top, inside=inside, docstring=docstring))
    return f"plugins={folder / name}"


def test_an_edit_to_a_module_that_it_imports_is_trained_and_explained(tiny, tmp_path, capsys):
    (beside := tmp_path / "beside").mkdir()
    plugin = write(tmp_path, top=f"import sys; sys.path.append({str(beside)!r}); from lab_helper import POWER")
    (beside / "lab_helper.py").write_text("from lab_deeper import POWER")
    for power, twin in ((1, "class_weights"), (0, "none")):  # the same size, within a second or two
        (beside / "lab_deeper.py").write_text(f"POWER = {power}")
        results = dr_lab.run(tiny, plugin, "strategies=[mine, class_weights, {fn_penalty: {cost: 1}}]")
        mine, expected = (probabilities(of(results, strategy=name)) for name in ("mine", twin))
        assert mine == pytest.approx(expected, abs=1e-6)
    assert (
        "2 finished cells must be trained again, because of a change in the code of the strategy"
        in capsys.readouterr().out
    )
    assert (probabilities(of(results, strategy="fn_penalty")) == probabilities(of(results, strategy="none"))).all()


@pytest.mark.parametrize(
    "imports",
    [
        {"inside": "from lab_package.values import POWER"},
        {"top": "from .values import POWER"},
        {"top": "from . import values; POWER = values.POWER"},
        {"top": "import importlib; POWER = importlib.import_module('lab_package.values').POWER"},
    ],
)
def test_any_way_to_import_counts_and_comments_do_not(tiny, tmp_path, imports):
    def keys(values, docstring="Weighs."):
        write(package, docstring=docstring, **imports)
        (package / "values.py").write_text(values)
        return plan_of(tiny, "plugins=lab_package.lab_mine", "strategies=mine").by_key.keys()

    (package := tmp_path / "lab_package").mkdir()
    (package / "__init__.py").touch()
    first = keys("POWER = 1")
    assert keys('"""The values."""\n\nPOWER=1  # mended', docstring="Weighs classes.") == first
    assert len(keys("POWER = 2") - first) == 2


def test_a_notebooks_strategy_is_known_by_what_it_uses(tiny):
    notebook = {"__name__": "__main__"}
    exec(PLUGIN.format(top="POWER = 1", inside="", docstring=""), notebook)
    first = plan_of(tiny, "strategies=mine").by_key.keys()
    assert plan_of(tiny, "strategies=mine").by_key.keys() == first
    notebook["POWER"] = 2
    assert len(plan_of(tiny, "strategies=mine").by_key.keys() - first) == 2

    top = "import types; SETTINGS = types.SimpleNamespace(power=1)"
    exec(PLUGIN.format(top=top, inside="POWER = SETTINGS.power", docstring=""), notebook)
    first = plan_of(tiny, "strategies=mine").by_key.keys()
    notebook["SETTINGS"].power = 2
    assert len(plan_of(tiny, "strategies=mine").by_key.keys() - first) == 2


@pytest.mark.parametrize(
    "part",
    [
        "Correction): correct = lambda self, head, context: {k: v * np.nan for k, v in head.items()}",
        "Correction): correct = lambda self, head, context: head | {'offset': head['offset'] + [np.inf, 0, 0]}",
        "Start): bias = lambda self, context: np.full(3, np.nan)",
        "Resampling): resample = lambda self, features, labels, seed: (features * np.nan, labels)",
        "Sampling): draw = lambda self, rows, once, fresh: Draw.of(once.choice(2, 9, p=[np.nan, 1]))",
    ],
)
def test_a_number_that_is_not_finite_fails_its_own_cells_only(tiny, tmp_path, part):
    (tmp_path / "lab_mine.py").write_text(FAULTY.removesuffix(")").format(part))
    with pytest.raises(DrLabError, match="2 cells failed"):
        dr_lab.run(tiny, f"plugins={tmp_path / 'lab_mine.py'}", "strategies=[mine, focal]")
    assert set(dr_lab.report(tiny["output"]).summary.strategy) == {"none", "focal"}

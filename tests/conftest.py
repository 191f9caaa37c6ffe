import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from dr_lab.base.machine import collect_garbage_seldom
from dr_lab.models.spec import OWN_BACKBONES
from tests.helpers import write_dataset

collect_garbage_seldom()

settings.register_profile(
    "quick", derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test may use the developer's cache or W&B login."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each subprocess would compile dr-lab anew
        for name in ("DR_LAB_CACHE", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "NETRC"):
            patch.setenv(name, str(home / name.lower()))
        yield


@pytest.fixture(scope="module", autouse=True)
def figures_only_where_they_matter(request):
    """Rendering is half of a tiny run's time. The other tests still plot their figures, but do not render them."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.stem not in ("test_report", "test_paper", "test_answer", "test_score", "test_docstrings"):
            patch.setattr("dr_lab.reporting.figures.svg", lambda figure: "<svg/>")
        if request.path.stem != "test_paper":  # these would double the time again, so they are not even plotted
            patch.setattr("dr_lab.reporting.paper.journal.rendered", lambda figure: {"svg": b"<svg/>", "pdf": b"%PDF"})
        yield


@pytest.fixture(autouse=True)
def no_own_backbones():
    yield
    OWN_BACKBONES.clear()


@pytest.fixture(scope="session")
def shared():
    """Real data that may not be redistributed, if it lies beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("no ../shared/data")
    return folder


@pytest.fixture(scope="session")
def graded(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("graded"), (80, 36, 24))


@pytest.fixture
def tiny(graded, tmp_path):
    """A whole experiment that takes a second."""
    from tests.helpers import experiment

    return experiment(graded, tmp_path / "run")


@pytest.fixture
def fits(monkeypatch):
    """Each module that gets trained."""
    from dr_lab.training import fitting

    trained, train = [], fitting.train
    monkeypatch.setattr(fitting, "train", lambda module, *rest: trained.append(module) or train(module, *rest))
    return trained


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DR_LAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"

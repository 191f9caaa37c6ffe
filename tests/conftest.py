import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.helpers import write_dataset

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
        for name in ("DR_LAB_CACHE", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "NETRC"):
            patch.setenv(name, str(home / name.lower()))
        yield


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

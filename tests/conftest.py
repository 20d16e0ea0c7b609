import gc
import os

# Until the tests are collected, nearly every object belongs to a module and stays.
gc.disable()

# Before any library reads them: tests use no network, and two of them run at a time.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

from pathlib import Path

import pytest
from huggingface_hub import constants
from hypothesis import HealthCheck, settings

from benchmarks.simulated_device import find_device
from tests.conformance.local_hub import TOKEN, local_hub

DEVICE = find_device()
# Only a power cut would show the difference, and a tiny run waits for the disk some 300 times.
os.fsync = lambda descriptor: None

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

REAL_DATA = Path(os.environ.get("HF_RLFT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop():
    # Every trainer collects garbage as it starts, and would walk through all the imported modules each time.
    gc.freeze()
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE.type == "cpu":
        pytest.skip("needs an accelerator; tests/test_gpu_check.py runs it on the simulated one")


@pytest.fixture(scope="session")
def device():
    """For tests marked `gpu`: CUDA, MPS, or the simulated device."""
    return DEVICE


@pytest.fixture
def host_waits():
    """`with host_waits() as waits:` counts them, by kind and line."""
    if DEVICE.type != "sim":
        pytest.skip("only the simulated device counts waits for the host")
    from benchmarks.simulated_device.install import host_waits

    return host_waits


@pytest.fixture(scope="session")
def real_data():
    def find(name):
        if not (REAL_DATA / name).exists():
            pytest.skip(f"needs {name} under HF_RLFT_TEST_DATA, whose licence keeps it out of the repository")
        return REAL_DATA / name

    return find


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """A local server, which this process's client of the Hub is pointed at."""
    with local_hub() as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path_factory.mktemp("cache")),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        # transformers keeps a client, with the address that was set when it was made.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server

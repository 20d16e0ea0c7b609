import shutil

import pytest
from huggingface_hub import constants

from tests.conformance.local_hub import TOKEN, local_hub
from tests.runs import toy
from tests.test_cli import call


@pytest.fixture(scope="session")
def toy_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("toy")
    with pytest.MonkeyPatch.context() as monkeypatch:
        toy.install(monkeypatch)
        call("run", toy.write_recipe(home), "--output_dir", home / "A")
    return home


@pytest.fixture
def again(toy_home, tmp_path, monkeypatch):
    """The command of the toy run `A`, a finished copy of which is in the working directory."""
    toy.install(monkeypatch)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(toy_home / "A", tmp_path / "A")
    return ["run", toy_home / "toy.yaml", "--output_dir", "A"]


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
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server

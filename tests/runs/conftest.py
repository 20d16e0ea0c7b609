import shutil

import pytest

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

"""What every system must do. A system joins with a `conformance_cases.py` among its tests."""

import os
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path

import pytest
import yaml
from filelock import FileLock

from hf_rlft.cli import main
from tests.conformance.runs import few_resamples

# Each case has a maker of a tiny recipe, the flags that fix its stages' data, and an input for `generate` with an
# output's name.
CASES = {
    name: case
    for path in sorted(Path(__file__).parents[1].glob("*/conformance_cases.py"))
    for name, case in import_module(f"tests.{path.parent.name}.conformance_cases").CASES.items()
}


@dataclass
class Case:
    recipe: dict
    path: Path
    fixed_data: dict
    example: tuple

    @property
    def system(self):
        return self.recipe["system"]

    @cached_property
    def unbroken(self):
        folder = self.path.parent / "unbroken"
        with FileLock(self.path.parent.with_suffix(".lock")):
            if not (folder / "report.html").exists():
                main(self.command(folder))
        return folder

    def command(self, folder, *flags):
        return ["run", str(self.path), "--output_dir", str(folder), *map(str, flags)]


@pytest.fixture(scope="module", autouse=True)
def _few_resamples():
    """As in the processes that import `preload`."""
    with few_resamples():
        yield


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """Each case's files and its unbroken run are made once, by whichever of xdist's workers needs them first."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cases"

    @cache
    def make(name):
        make_recipe, fixed_data, example = CASES[name]
        (home := shared / name).mkdir(parents=True, exist_ok=True)
        with FileLock(home.with_suffix(".lock")):
            if not (path := home / "recipe.yaml").exists():
                path.write_text(yaml.safe_dump(make_recipe(home), sort_keys=False))
        return Case(yaml.safe_load(path.read_text()), path, fixed_data, example(home) if callable(example) else example)

    return make


def leaving_to_test_all(*names):
    return [pytest.param(name, marks=[pytest.mark.exhaustive] if name in names else []) for name in CASES]


def in_make_test(*names):
    """Of a slow test that every system takes, leave the others to `make test-all`."""
    return pytest.mark.parametrize(
        "name", leaving_to_test_all(*CASES.keys() - set(names)), indirect=True, scope="module"
    )


# Captioning has motion's trainers and files, and `test_scale_out.py` shows that it resumes.
@pytest.fixture(scope="module", params=leaving_to_test_all("motion_captioning"))
def name(request):
    return request.param


@pytest.fixture(scope="module")
def case(cases, name):
    return cases(name)


@pytest.fixture(scope="module")
def chosen(request, cases):
    """The cases that this module will be asked for, so that they can share processes, which are slow to start."""
    items = [item for item in request.session.items if item.module is request.module and "chosen" in item.fixturenames]
    return {name: cases(name) for name in dict.fromkeys(item.callspec.params.get("name") for item in items) if name}

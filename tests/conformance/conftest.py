"""What every system must do. A system joins with one line in `SYSTEMS`."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import pytest
import yaml

from hf_rlft.cli import main
from tests.conformance.runs import without_curves
from tests.geo import scenes
from tests.motion import clips
from tests.summarization import chats

# A maker of a tiny recipe, the flags that fix its stages' data, and an input for `generate` with an output's name.
SYSTEMS = {
    "motion": (clips.conformance_recipe, clips.FIXED_DATA, ("a person jumps", "out.npy")),
    "motion_captioning": (clips.captioning_recipe, {"sft": {}}, lambda home: (str(home / clips.A_CLIP), "out.txt")),
    "summarization": (chats.conformance_recipe, {"sft": {}}, ("Ada: Shall we meet at the park?", "out.jsonl")),
    "geo": (scenes.conformance_recipe, scenes.FIXED_DATA, scenes.EXAMPLE),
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
        main(self.command(folder := self.path.parent / "unbroken"))
        return folder

    def command(self, folder, *flags):
        return ["run", str(self.path), "--output_dir", str(folder), *map(str, flags)]


@pytest.fixture(scope="module", autouse=True)
def _quick_reports():
    with without_curves():
        yield


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    @cache
    def make(name):
        make_recipe, fixed_data, example = SYSTEMS[name]
        recipe = make_recipe(home := tmp_path_factory.mktemp(name))
        (home / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
        return Case(recipe, home / "recipe.yaml", fixed_data, example(home) if callable(example) else example)

    return make


@pytest.fixture(scope="session", params=SYSTEMS)
def name(request):
    return request.param


@pytest.fixture(scope="session")
def case(cases, name):
    return cases(name)

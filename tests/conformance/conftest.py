"""What every system must do. A system joins with one line in `SYSTEMS`."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from hf_rlft.cli import main
from tests.motion import clips

# A maker of a tiny recipe, the flags that fix its stages' data, and an input for `generate` with an output's name.
SYSTEMS = {
    "motion": (clips.conformance_recipe, clips.FIXED_DATA, ("a person jumps", "out.npy")),
}


@dataclass
class Case:
    name: str
    recipe: dict
    path: Path
    fixed_data: dict
    example: tuple
    unbroken: Path

    def command(self, folder, *flags):
        return ["run", str(self.path), "--output_dir", str(folder), *map(str, flags)]


@pytest.fixture(scope="session", params=SYSTEMS)
def case(request, tmp_path_factory):
    make_recipe, fixed_data, example = SYSTEMS[request.param]
    home = tmp_path_factory.mktemp(request.param)
    case = Case(request.param, make_recipe(home), home / "recipe.yaml", fixed_data, example, home / "unbroken")
    case.path.write_text(yaml.safe_dump(case.recipe, sort_keys=False))
    main(case.command(case.unbroken))
    return case

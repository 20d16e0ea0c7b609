"""Showing the recipes that come with the package."""

from itertools import takewhile
from pathlib import Path

from hf_rlft.data.storage import write_output
from hf_rlft.errors import InputError, suggest
from hf_rlft.runs.recipe import packaged_recipes


def list_recipes(system: str | None = None) -> str:
    """Return a line for each recipe, with the first sentence of its opening comment."""
    recipes = {
        name: path for name, path in packaged_recipes().items() if (system or "").lower() in ("", path.parent.name)
    }
    width = max(map(len, recipes), default=0)
    return "\n".join(f"{name:<{width}}  {_summary(path)}" for name, path in recipes.items())


def find_recipe(name: str) -> Path:
    recipes = packaged_recipes()
    if (path := recipes.get(name.lower().removesuffix(".yaml"))) is None:
        raise InputError(f"There is no packaged recipe '{name}'. {suggest(name, recipes)}")
    return path


def copy_recipe(name: str | None, output: Path) -> None:
    if name is None:
        raise InputError("Name the recipe to copy, as in: hf-rlft recipes motion/small --output mine.yaml")
    content = find_recipe(name).read_bytes()
    if output.exists():
        raise InputError(f"{output} is there already. Give `--output` the name of a new file.")
    write_output(output, content)


def _summary(path: Path) -> str:
    comment = takewhile(lambda line: line.startswith("# ") and line[2] != " ", path.read_text("utf-8").splitlines())
    return " ".join(line[2:] for line in comment).partition(". ")[0].removesuffix(".")

"""The command `recipes`, which shows the recipes that come with the package. It needs no torch."""

import logging
import shlex
from itertools import takewhile
from pathlib import Path

from hf_rlft.catalog import SYSTEMS
from hf_rlft.data.storage import write_output
from hf_rlft.errors import InputError, suggest
from hf_rlft.runs.recipe import packaged_recipes

logger = logging.getLogger("hf_rlft")


def show_recipes(name: str | None, output: Path | None) -> str:
    if output is None:
        if name is not None and name.lower() not in SYSTEMS:
            return _find_recipe(name).read_text(encoding="utf-8").rstrip()
        logger.info("To copy one out: hf-rlft recipes NAME --output mine.yaml")
        return _list_recipes(name)
    if name is None:
        raise InputError("Name the recipe to copy, as in: hf-rlft recipes motion/small --output mine.yaml")
    content = _find_recipe(name).read_bytes()
    if output.exists():
        raise InputError(f"{output} is there already. Give `--output` the name of a new file.")
    write_output(output, content)
    logger.info("Edit it, and then: hf-rlft run %s --output_dir DIR", shlex.quote(str(output)))
    return str(output)


def _list_recipes(system: str | None) -> str:
    """Return a line for each recipe, with the first sentence of its opening comment."""
    recipes = {
        name: path for name, path in packaged_recipes().items() if (system or "").lower() in ("", path.parent.name)
    }
    width = max(map(len, recipes), default=0)
    return "\n".join(f"{name:<{width}}  {_summary(path)}" for name, path in recipes.items())


def _find_recipe(name: str) -> Path:
    recipes = packaged_recipes()
    if (path := recipes.get(name.lower().removesuffix(".yaml"))) is None:
        raise InputError(f"There is no packaged recipe '{name}'. {suggest(name, recipes)}")
    return path


def _summary(path: Path) -> str:
    comment = takewhile(lambda line: line.startswith("# ") and line[2] != " ", path.read_text("utf-8").splitlines())
    return " ".join(line[2:] for line in comment).partition(". ")[0].removesuffix(".")

"""The systems by name, and what can be done with a saved model of any of them."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from hf_rlft.errors import InputError, suggest
from hf_rlft.runs.configs import build_config, check_split
from hf_rlft.runs.data import open_data, require_splits
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.pipeline import describe_results
from hf_rlft.runs.report import write_report
from hf_rlft.runs.saved import find_model
from hf_rlft.runs.storage import FORMAT_VERSION
from hf_rlft.runs.system import System

SYSTEMS = ("motion",)


def get_system(name: object) -> System:
    if str(name).lower() not in SYSTEMS:
        raise InputError(f"There is no system '{name}'. {suggest(str(name), SYSTEMS)}")
    return import_module(f"hf_rlft.{str(name).lower()}.system").SYSTEM


def load(model: str | Path) -> Callable[..., Any]:
    """Return a callable for a model's job, as `transformers.pipeline` does.

    Args:
        model: A run folder, a model folder or a Hub id.
    """
    saved = find_model(model)
    return get_system(saved.system).load(saved.folder)


def evaluate(model: str, data: str | None, split: str | None, skip_invalid: bool) -> dict[str, Any]:
    """Measure a model, or all the models of a run, as `results.json` does."""
    saved = find_model(model)
    system, recipe = get_system(saved.system), saved.recipe()
    split = check_split(split or recipe.split)
    config = build_config(system.evaluation_config, recipe.evaluation, "evaluation", {})
    splits = open_data(system, data or recipe.data, skip_invalid or recipe.skip_invalid).splits
    require_splits(splits, {split}, data or recipe.data)
    models = (saved.run.models(recipe, system) if saved.run else {}) | {saved.stage: saved.folder}
    results = system.evaluate(models, splits, split, config, recipe.seed)
    return {"format_version": FORMAT_VERSION, **describe_results(recipe, split, results)}


def report(directory: str, data: str | None) -> RunFolder:
    """Write a finished run's report again."""
    saved = find_model(directory)
    if saved.run is None:
        raise InputError(f"{directory} is a model folder. Name the run folder, which holds the results and the curves.")
    system, recipe = get_system(saved.system), saved.recipe()
    splits = open_data(system, data or recipe.data, recipe.skip_invalid).splits
    require_splits(splits, {recipe.split}, data or recipe.data)
    write_report(saved.run, recipe, system.samples(saved.run.models(recipe, system), splits[recipe.split]))
    return saved.run

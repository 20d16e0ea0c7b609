"""The systems by name, and what can be done with a saved model of any of them."""

import json
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from hf_rlft.catalog import SYSTEMS
from hf_rlft.errors import InputError, suggest
from hf_rlft.runs.configs import build_config, check_split
from hf_rlft.runs.data import open_data, require_splits
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.pipeline import describe_results
from hf_rlft.runs.report import compare_runs, write_report
from hf_rlft.runs.saved import find_model
from hf_rlft.runs.storage import FORMAT_VERSION, write_output
from hf_rlft.runs.system import System
from hf_rlft.runs.user_scores import PREFIXES, UserScoreKeys


def get_system(name: object) -> System:
    if (plain := str(name).lower().replace("-", "_")) not in SYSTEMS:
        raise InputError(f"There is no system '{name}'. {suggest(str(name), SYSTEMS)}")
    return import_module(f"hf_rlft.{plain}.system").SYSTEM


def load(model: str | Path) -> Callable[..., Any]:
    """Return a callable for a model's job, as `transformers.pipeline` does.

    Args:
        model: A run folder, a model folder or a Hub id.
    """
    saved = find_model(model)
    return get_system(saved.system).load(saved.folder)


def evaluate(
    model: str,
    data: str | None,
    split: str | None,
    skip_invalid: bool,
    settings: dict[str, Any] | None = None,
    reading: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Measure a model, or all the models of a run, as `results.json` does.

    Args:
        settings: Changes to the recipe's `evaluation`, as `reading` are to its `prepare`.
    """
    saved = find_model(model)
    system, recipe = get_system(saved.system), saved.recipe()
    split = check_split(split or recipe.split)
    is_own_run = saved.run is not None and Path(model).expanduser().exists()
    for name, value in recipe.evaluation.items():
        # A model may come from anyone, so only its user may ask for a `module:function` to be imported.
        if not is_own_run and name not in (settings or {}) and isinstance(value, dict) and ":" in "".join(value):
            raise InputError(f"{model} asks for Python functions in `{name}`: {value}. Give `--{name}` yourself.")
    saved_settings = {name: value for name, value in recipe.evaluation.items() if name not in PREFIXES}
    config = build_config(system.evaluation_config, saved_settings | (settings or {}), "evaluation", {})
    if isinstance(config, UserScoreKeys):
        config.check_user_scorers()
        config.stages = recipe.stages
    splits = open_data(
        system, data or recipe.data, skip_invalid or recipe.skip_invalid, recipe.prepare | (reading or {})
    ).splits
    require_splits(splits, {split}, data or recipe.data)
    models = (saved.run.models(recipe, system) if saved.run else {}) | {saved.stage: saved.folder}
    results = system.evaluate(models, splits, split, config, recipe.seed)
    return {"format_version": FORMAT_VERSION, **describe_results(recipe, split, results)}


def generate(model: str, text: str, output: Path | None, seed: int | None, settings: dict[str, Any]) -> str:
    saved = find_model(model)
    system = get_system(saved.system)
    config = build_config(system.generate_config, settings, "generate", {})
    return system.generate(saved.folder, text, output, seed, config)


def annotate(model: str, data: str | None, split: str, output: Path) -> int:
    """Write a JSONL file of reasoning for a split's examples, and return its number of lines."""
    saved = find_model(model)
    system, recipe, split = get_system(saved.system), saved.recipe(), check_split(split)
    if system.annotate is None:
        raise InputError(f"{model} is a {system.name} model, but only motion models train on reasoning.")
    if output.exists():
        raise InputError(f"{output} is there already. Delete it, or choose another `--output`.")
    splits = open_data(system, data or recipe.data, recipe.skip_invalid, recipe.prepare).splits
    require_splits(splits, {split}, data or recipe.data)
    records = system.annotate(saved.folder, splits[split])
    write_output(output, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode())
    return len(records)


def report(directory: str, data: str | None) -> RunFolder:
    """Write a finished run's report again."""
    saved = find_model(directory)
    if saved.run is None:
        raise InputError(f"{directory} is a model folder. Name the run folder, which holds the results and the curves.")
    system, recipe = get_system(saved.system), saved.recipe()
    splits = open_data(system, data or recipe.data, recipe.skip_invalid, recipe.prepare).splits
    require_splits(splits, {recipe.split}, data or recipe.data)
    write_report(saved.run, system, system.samples(saved.run.models(recipe, system), splits[recipe.split]))
    return saved.run


def compare(directories: list[str], output: Path) -> None:
    """Write a page of some runs of one system. It needs neither their data nor their models."""
    folders = [RunFolder(Path(directory).expanduser()) for directory in directories]
    for folder in folders:
        if not folder.recipe.exists():
            raise InputError(
                f"{folder.path} is not a run folder: it has no recipe.yaml. Name an `--output_dir` of a run."
            )
    if len({folder.path.resolve() for folder in folders}) < len(folders):
        raise InputError("A run is named twice. Name each once.")
    if len(names := {folder.recorded()["system"] for folder in folders}) > 1:
        raise InputError(f"These are runs of {' and '.join(sorted(names))}. Compare runs of one system.")
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output}: a report is a web page. Give `--output` a name that ends in .html.")
    write_output(output, compare_runs(folders, get_system(*names)).encode())

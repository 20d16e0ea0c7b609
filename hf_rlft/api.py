"""What can be done with a recipe or a saved model of any system, from Python and from the command."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

from transformers import AutoModel

from hf_rlft.catalog import SYSTEM_MODULES, SYSTEMS
from hf_rlft.data.receipts import our_files
from hf_rlft.data.splits import check_split, require_splits
from hf_rlft.data.storage import FORMAT_VERSION, MANIFEST, require_apart, write_output
from hf_rlft.data.textfiles import read_text
from hf_rlft.errors import InputError, suggest
from hf_rlft.models.adapters import ADAPTER_CONFIG, TextGenerator, export_merged
from hf_rlft.models.saving import TEXT
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.data import open_data
from hf_rlft.runs.folder import RunFolder, find_model
from hf_rlft.runs.pipeline import describe_results, run_recipe
from hf_rlft.runs.recipe import Recipe, read_recipe, texts_in
from hf_rlft.runs.report import compare_runs, is_report, write_report
from hf_rlft.runs.system import System
from hf_rlft.runs.user_code import asked_for, is_trusted, require_trust
from hf_rlft.runs.user_scores import PREFIXES, UserScoreKeys


def get_system(name: object) -> System:
    if (plain := str(name).lower().replace("-", "_")) not in SYSTEMS:
        raise InputError(f"There is no system '{name}'. {suggest(str(name), SYSTEMS)}")
    return import_module(SYSTEM_MODULES[plain]).SYSTEM


def run(
    recipe: str | Path | Mapping[str, Any],
    output_dir: str | Path,
    data: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Sequence[Any] | None = None,
    overwrite: bool = False,
) -> dict[str, Any] | None:
    """Train and evaluate a recipe, as `hf-rlft run` does. The same call again resumes.

    Args:
        recipe: The name of a packaged recipe, a YAML file, or what such a file holds.
        data: In place of the recipe's.
        overrides: Values by their flags' names, such as `{"seed": 1, "sft.max_steps": 10}`.
        callbacks: For every stage's trainer. A class is made anew for each stage, and an instance is shared.
        overwrite: Whether to redo the stages whose settings have changed.

    Returns:
        What `results.json` holds, or `None` if no stage makes a model.
    """
    resolved = read_recipe(recipe, {**(overrides or {}), **({} if data is None else {"data": data})})
    system = get_system(resolved.system)
    resolved.system = system.name
    with asked_for(resolved.as_dict()):
        return run_recipe(resolved, system, Path(output_dir).expanduser(), overwrite, callbacks or ())


def load(model: str | Path, revision: str | None = None) -> Any:
    """Return a callable for a model's job, as `transformers.pipeline` does.

    Args:
        model: A run folder, a Hub id, or a folder that `save_model` or `save_pretrained` wrote. For a part of a
            system, such as a VQ-VAE, the model itself is returned.
        revision: A branch, a tag or a commit of a Hub model.
    """
    config = Path(model).expanduser() / "config.json"
    if not (config.parent / MANIFEST).exists() and config.exists() and '"hf_rlft_' in read_text(config):
        return AutoModel.from_pretrained(config.parent)
    saved = find_model(model, revision)
    return TextGenerator(saved.folder) if saved.system == TEXT else get_system(saved.system).load(saved.folder)


def evaluate(
    model: str,
    data: str | None,
    split: str | None,
    skip_invalid: bool,
    settings: dict[str, Any] | None = None,
    reading: dict[str, Any] | None = None,
    revision: str | None = None,
) -> dict[str, Any]:
    """Measure a model, or all the models of a run, as `results.json` does.

    Args:
        settings: Changes to the recipe's `evaluation`, as `reading` are to its `prepare`.
    """
    saved = find_model(model, revision)
    system, recipe = get_system(saved.system), saved.recipe()
    split = check_split(split or recipe.split)
    config = build_config(system.evaluation_config, _evaluation_settings(recipe, system, settings), "evaluation", {})
    if isinstance(config, UserScoreKeys):
        config.check_user_scorers()
        config.stages = recipe.stages
    with asked_for([data, reading]):
        splits = open_data(
            system, data or recipe.data, skip_invalid or recipe.skip_invalid, recipe.prepare | (reading or {})
        ).splits
        require_splits(splits, {split}, data or recipe.data)
        models = (saved.run.models(recipe, system) if saved.run else {}) | {saved.stage: saved.folder}
        results = system.evaluate(models, splits, split, config, recipe.seed)
    return {"format_version": FORMAT_VERSION, **describe_results(recipe, split, results)}


def _evaluation_settings(recipe: Recipe, system: System, flags: dict[str, Any] | None) -> dict[str, Any]:
    """A saved recipe may come from anyone, so on its word no code is imported and no file is written."""
    outputs = {setting.name for setting in fields(system.evaluation_config) if setting.metadata.get("is_output")}
    saved = {name: value for name, value in recipe.evaluation.items() if name not in {*outputs, *(flags or {})}}
    for name, value in saved.items():
        if name in PREFIXES:
            saved[name] = [function for function in value if is_trusted(function)]
        elif isinstance(value, dict):
            for function in filter(lambda key: ":" in str(key), value):
                require_trust(function, flag=name)
    return saved | (flags or {})


def generate(
    model: str, text: str, output: Path | None, seed: int | None, settings: dict[str, Any], revision: str | None = None
) -> str:
    saved = find_model(model, revision)
    if output is not None:
        of_the_run = [saved.run.recipe, saved.run.results, saved.run.metrics.path] if saved.run else []
        of_the_model = (saved.folder / name for name in our_files(saved.folder))
        require_apart(output, [text, *(given for _, given in texts_in(settings)), *of_the_model, *of_the_run])
    system = get_system(saved.system)
    config = build_config(system.generate_config, settings, "generate", {})
    return system.generate(saved.folder, text, output, seed, config)


def export(model: str, output_dir: Path, subfolder: str = "", revision: str | None = None) -> None:
    """Merge an adapter into its base model. A trainer's checkpoint will do as well as a model of a run."""
    is_adapter = ((folder := Path(model).expanduser()) / ADAPTER_CONFIG).exists() and revision is None
    export_merged(folder if is_adapter else find_model(model, revision).folder, output_dir, subfolder)


def annotate(model: str, data: str | None, split: str, output: Path, revision: str | None = None) -> int:
    """Write a JSONL file of reasoning for a split's examples, and return its number of lines."""
    saved = find_model(model, revision)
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
    if saved.run.report.exists() and not is_report(saved.run.report):
        raise InputError(f"{saved.run.report} is not from hf-rlft, and would be overwritten. Move it.")
    write_report(saved.run, system, system.samples(saved.run.models(recipe, system), splits[recipe.split]))
    return saved.run


def compare(directories: list[str], output: Path | None) -> Path:
    """Write a page of some runs of one system, and return its path. It needs neither their data nor their models."""
    is_named, output = output is not None, output or Path("comparison.html")
    if not is_named and output.exists() and not is_report(output):
        raise InputError(f"{output} is not from hf-rlft, and would be overwritten. Name a file with `--output`.")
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
    return output

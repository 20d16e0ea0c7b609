"""What each command that needs torch does, other than `generate`. Each returns the text for stdout."""

import argparse
import json
import logging
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from datasets import DatasetDict
from rich.console import Console
from rich.table import Table

from hf_rlft import api
from hf_rlft.data.splits import check_split, require_splits
from hf_rlft.data.storage import FORMAT_VERSION, write_output
from hf_rlft.errors import InputError
from hf_rlft.models.adapters import ADAPTER_CONFIG, export_merged
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.data import open_data
from hf_rlft.runs.data import prepare as prepare_data
from hf_rlft.runs.folder import RunFolder, find_model
from hf_rlft.runs.hub import push_data, push_model
from hf_rlft.runs.pipeline import describe_results
from hf_rlft.runs.recipe import Recipe, flag_values, section_values
from hf_rlft.runs.report import compare_runs, is_report, write_report
from hf_rlft.runs.results import tabulate
from hf_rlft.runs.summary import judge
from hf_rlft.runs.system import System
from hf_rlft.runs.user_code import asked_for, is_trusted, require_trust
from hf_rlft.runs.user_scores import PREFIXES, UserScoreKeys

logger = logging.getLogger("hf_rlft")


def run(args: argparse.Namespace) -> str | None:
    overrides = flag_values(args.settings) | ({"skip_invalid": True} if args.skip_invalid else {})
    results = api.run(args.recipe, args.output_dir, args.data, overrides, overwrite=args.overwrite)
    if results is None:
        return None
    folder = RunFolder(args.output_dir)
    _show_results(results, "results.json has the intervals and any breakdowns")
    _show_verdict(folder, results)
    logger.info("Next, open %s. %s shows how to use the model.", folder.report, folder.model / "README.md")
    return None if _is_terminal() else json.dumps(results, indent=2)


def prepare(args: argparse.Namespace) -> str:
    system, settings = api.get_system(args.system), section_values(args.settings, "prepare")
    data = prepare_data(system, args.source, args.output_dir, args.skip_invalid, args.overwrite, settings)
    return json.dumps({"rows": data.splits.num_rows, "left_out": data.left_out}, indent=2)


def evaluate(args: argparse.Namespace) -> str | None:
    """Measure a model, or all the models of a run, as `results.json` does."""
    settings = section_values(args.settings, "evaluation")
    reading = {
        name.removeprefix("prepare."): settings.pop(name) for name in list(settings) if name.startswith("prepare.")
    }
    saved = find_model(args.model, args.revision)
    system, recipe = api.get_system(saved.system), saved.recipe()
    split = check_split(args.split or recipe.split)
    config = build_config(system.evaluation_config, _evaluation_settings(recipe, system, settings), "evaluation", {})
    if isinstance(config, UserScoreKeys):
        config.check_user_scorers()
        config.stages = recipe.stages
    recipe.skip_invalid, recipe.prepare = args.skip_invalid or recipe.skip_invalid, recipe.prepare | reading
    with asked_for([args.data, reading]):
        splits = _open_splits(system, recipe, args.data, split)
        models = saved.run.models(recipe, system) if saved.run else {}
        models.setdefault(saved.stage, saved.folder)
        measured = system.evaluate(models, splits, split, config, recipe.seed)
    results = {"format_version": FORMAT_VERSION, **describe_results(recipe, split, measured)}
    if not _is_terminal():
        return json.dumps(results, indent=2)
    _show_results(results, "redirect the output for JSON with the intervals and any breakdowns")
    return None


def _evaluation_settings(recipe: Recipe, system: System, flags: dict[str, Any]) -> dict[str, Any]:
    """A saved recipe may come from anyone, so on its word no code is imported and no file is written."""
    outputs = {setting.name for setting in fields(system.evaluation_config) if setting.metadata.get("is_output")}
    saved = {name: value for name, value in recipe.evaluation.items() if name not in {*outputs, *flags}}
    for name, value in saved.items():
        if name in PREFIXES:
            saved[name] = [function for function in value if ":" not in function or is_trusted(function)]
        elif isinstance(value, dict):
            for function in filter(lambda key: ":" in str(key), value):
                require_trust(function, flag=name)
    return saved | flags


def app(args: argparse.Namespace) -> None:
    from hf_rlft.motion import launch_app

    launch_app(args.model, args.host, args.port, args.revision)


def export(args: argparse.Namespace) -> str:
    """Merge an adapter into its base model. A trainer's checkpoint will do as well as a model of a run."""
    is_adapter = ((folder := Path(args.model).expanduser()) / ADAPTER_CONFIG).exists() and args.revision is None
    folder = folder if is_adapter else find_model(args.model, args.revision).folder
    export_merged(folder, args.output_dir, args.subfolder)
    return str(args.output_dir)


def annotate(args: argparse.Namespace) -> str:
    saved = find_model(args.model, args.revision)
    system, recipe, split = api.get_system(saved.system), saved.recipe(), check_split(args.split)
    if system.annotate is None:
        raise InputError(f"{args.model} is a {system.name} model, but only motion models train on reasoning.")
    if args.output.exists():
        raise InputError(f"{args.output} is there already. Delete it, or choose another `--output`.")
    records = system.annotate(saved.folder, _open_splits(system, recipe, args.data, split)[split])
    write_output(args.output, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode())
    logger.info("Wrote %d lines of templated reasoning.", len(records))
    return str(args.output)


def report(args: argparse.Namespace) -> str:
    """Write a finished run's report again, or compare runs."""
    directory, *others = args.directory
    if others or args.output is not None:
        if args.data is not None:
            raise InputError("A comparison has no samples, so reads no data. Leave out `--data`.")
        return str(_compare(args.directory, args.output))
    saved = find_model(directory)
    if saved.run is None:
        raise InputError(f"{directory} is a model folder. Name the run folder, which holds the results and the curves.")
    system, recipe = api.get_system(saved.system), saved.recipe()
    splits = _open_splits(system, recipe, args.data, recipe.split)
    if saved.run.report.exists() and not is_report(saved.run.report):
        raise InputError(f"{saved.run.report} is not from hf-rlft, and would be overwritten. Move it.")
    samples = system.samples(saved.run.models(recipe, system), splits[recipe.split])
    write_report(saved.run, system, samples, splits.num_rows if args.data is None else {})
    return str(saved.run.report)


def _compare(directories: list[str], output: Path | None) -> Path:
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
    write_output(output, compare_runs(folders, api.get_system(*names)).encode())
    return output


def push(args: argparse.Namespace) -> str:
    if not args.directory.is_dir():
        raise InputError(f"{args.directory}: there is no such folder.")
    if (args.directory / "dataset_dict.json").exists():
        return push_data(args.directory, args.repo, private=not args.public)
    return push_model(find_model(args.directory).folder, args.repo, private=not args.public)


def _open_splits(system: System, recipe: Recipe, data: str | None, needed: str) -> DatasetDict:
    splits = open_data(system, data or recipe.data, recipe.skip_invalid, recipe.prepare).splits
    require_splits(splits, {needed}, data or recipe.data)
    return splits


def _show_results(results: dict, intervals: str) -> None:
    header, *lines = tabulate(results["results"])
    system = api.get_system(results["system"])
    lines = [line for line in lines if not system.metric(line[0]).is_detail]
    values = [header, *([metric, *(cell.split(" ")[0] for cell in cells)] for metric, *cells in lines)]
    # Only the main process logs progress.
    if logger.isEnabledFor(logging.INFO):
        console = Console(stderr=True, markup=False)
        for title, table in {"": values, **results.get("tables", {})}.items():
            if title:
                console.print(f"\n{title}")
            for part in _parts_that_fit(table, console.width):
                shown = Table(*part[0], box=None)
                for line in part[1:]:
                    shown.add_row(*line)
                console.print(shown)
    logger.info("On the %s split; %s. %s", results["split"], intervals, results.get("note", ""))


def _show_verdict(folder: RunFolder, results: dict) -> None:
    system, stages = api.get_system(results["system"]), folder.recorded()["stages"]
    if verdict := judge(results["results"], folder.metrics.read(), system, stages):
        findings = (f"  {finding.label}: {'; '.join(finding.items)}" for finding in verdict.findings)
        logger.info("\n".join(["", verdict.headline, *findings, ""]))


def _parts_that_fit(table: list[list[str]], width: int) -> list[list[tuple[str, ...]]]:
    """Split a table by its columns, so that no number is cut short. Each part has the first column too."""
    labels, *columns = zip(*table, strict=True)
    parts = [[labels]]
    for column in (column for column in columns if any(column[1:])):
        if len(parts[-1]) > 1 and sum(max(map(len, one)) + 2 for one in (*parts[-1], column)) > width:
            parts.append([labels])
        parts[-1].append(column)
    return [[line for line in zip(*part, strict=True) if any(line[1:] or line)] for part in parts]


def _is_terminal() -> bool:
    # stdout is redirected to stderr while a command runs.
    return sys.__stdout__ is not None and sys.__stdout__.isatty()

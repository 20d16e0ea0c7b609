"""What each command does. Each returns the text for stdout, and imports what it needs so that `--help` is quick."""

import argparse
import json
import logging
import os
import shlex
import sys

from hf_rlft.catalog import SYSTEMS
from hf_rlft.errors import InputError

logger = logging.getLogger("hf_rlft")


def recipes(args: argparse.Namespace) -> str:
    from hf_rlft.runs.packaged import copy_recipe, find_recipe, list_recipes

    if args.output is not None:
        copy_recipe(args.recipe, args.output)
        logger.info("Edit it, and then: hf-rlft run %s --output_dir DIR", shlex.quote(str(args.output)))
        return str(args.output)
    if args.recipe is None or args.recipe.lower() in SYSTEMS:
        logger.info("To copy one out: hf-rlft recipes NAME --output mine.yaml")
        return list_recipes(args.recipe)
    return find_recipe(args.recipe).read_text(encoding="utf-8").rstrip()


def run(args: argparse.Namespace) -> str | None:
    from hf_rlft import api
    from hf_rlft.runs.recipe import flag_values

    overrides = flag_values(args.settings) | ({"skip_invalid": True} if args.skip_invalid else {})
    results = api.run(args.recipe, args.output_dir, args.data, overrides, overwrite=args.overwrite)
    if results is None:
        return None
    _show_results(results, "results.json has the intervals")
    logger.info(
        "Next, open %s, or try: hf-rlft generate %s INPUT",
        args.output_dir / "report.html",
        shlex.quote(str(args.output_dir)),
    )
    return None if _is_terminal() else json.dumps(results, indent=2)


def prepare(args: argparse.Namespace) -> str:
    from hf_rlft import api
    from hf_rlft.runs.data import prepare as prepare_data

    system, settings = api.get_system(args.system), _settings(args.settings, "prepare")
    data = prepare_data(system, args.source, args.output_dir, args.skip_invalid, args.overwrite, settings)
    return json.dumps({"rows": data.splits.num_rows, "left_out": data.left_out}, indent=2)


def evaluate(args: argparse.Namespace) -> str | None:
    from hf_rlft import api

    settings = _settings(args.settings, "evaluation")
    reading = {
        name.removeprefix("prepare."): settings.pop(name) for name in list(settings) if name.startswith("prepare.")
    }
    results = api.evaluate(args.model, args.data, args.split, args.skip_invalid, settings, reading, args.revision)
    if not _is_terminal():
        return json.dumps(results, indent=2)
    _show_results(results, "redirect the output for JSON with the intervals")
    return None


def generate(args: argparse.Namespace) -> str:
    from hf_rlft import api

    settings = _settings(args.settings, "generate")
    return api.generate(args.model, args.input, args.output, args.seed, settings, args.revision)


def export(args: argparse.Namespace) -> str:
    from hf_rlft import api

    api.export(args.model, args.output_dir, args.subfolder, args.revision)
    return str(args.output_dir)


def annotate(args: argparse.Namespace) -> str:
    from hf_rlft import api

    lines = api.annotate(args.model, args.data, args.split, args.output, args.revision)
    logger.info("Wrote %d lines of templated reasoning.", lines)
    return str(args.output)


def report(args: argparse.Namespace) -> str:
    from hf_rlft import api

    if len(args.directory) == 1 and args.output is None:
        return str(api.report(args.directory[0], args.data).report)
    if args.data is not None:
        raise InputError("A comparison has no samples, so reads no data. Leave out `--data`.")
    return str(api.compare(args.directory, args.output))


def push(args: argparse.Namespace) -> str:
    from hf_rlft.runs.folder import find_model
    from hf_rlft.runs.hub import push_data, push_model

    if not args.directory.is_dir():
        raise InputError(f"{args.directory}: there is no such folder.")
    if (args.directory / "dataset_dict.json").exists():
        return push_data(args.directory, args.repo, private=not args.public)
    return push_model(find_model(args.directory).folder, args.repo, private=not args.public)


def _settings(flags: dict[str, str], section: str) -> dict[str, object]:
    """Read `--KEY VALUE` flags as the keys of one section of a recipe."""
    from hf_rlft.runs.recipe import flag_value

    return {name.removeprefix(f"{section}.").replace("-", "_"): flag_value(text) for name, text in flags.items()}


def _show_results(results: dict, intervals: str) -> None:
    from rich.console import Console
    from rich.table import Table

    from hf_rlft.runs.results import tabulate

    header, *lines = tabulate(results["results"])
    table = Table(*header, box=None)
    for metric, *cells in lines:
        table.add_row(metric, *(cell.split(" ")[0] for cell in cells))
    if is_main_process():
        console = Console(stderr=True, markup=False)
        console.print(table)
        for title, (header, *lines) in results.get("tables", {}).items():
            table = Table(*header, box=None)
            for line in lines:
                table.add_row(*line)
            console.print(f"\n{title}", table)
    logger.info("On the %s split; %s. %s", results["split"], intervals, results.get("note", ""))


def _is_terminal() -> bool:
    # stdout is redirected to stderr while a command runs.
    return sys.__stdout__ is not None and sys.__stdout__.isatty()


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"

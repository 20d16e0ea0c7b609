"""The `hf-rlft` command. Data goes to stdout and progress to stderr. Heavy imports wait until they are needed."""

import argparse
import errno
import json
import logging
import os
import shlex
import sys
import textwrap
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from hf_rlft import __version__
from hf_rlft.catalog import SYSTEMS, generate_help
from hf_rlft.errors import Diverged, InputError, Stopped

logger = logging.getLogger("hf_rlft")

_DATA_HELP = "raw files, prepared data or a Hub dataset id"
_MODEL_HELP = "a run folder, a model folder or a Hub id"
_SKIP_HELP = "go on without the examples that cannot be read, and list them"


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    words, settings = _part_settings(parser, list(sys.argv[1:] if argv is None else argv))
    args, extra = parser.parse_known_args(words)
    args.extra = settings + extra
    if args.extra and args.command not in (_run, _prepare, _evaluate, _generate):
        parser.error(f"unrecognized arguments: {' '.join(args.extra)}")
    _set_up_logging()
    try:
        # Libraries print too, and stdout is for data alone.
        with redirect_stdout(sys.stderr):
            if args.command is not _recipes:
                _hide_loading_bars()
            output = args.command(args)
    except InputError as error:
        print(f"hf-rlft: {error}", file=sys.stderr)
        sys.exit(2)
    except (Exception, KeyboardInterrupt) as error:
        if (stopped := _as_stop(error)) is None:
            raise
        resumes = args.command is _run and not isinstance(stopped, Diverged)
        advice = " The same command goes on from the last checkpoint." if resumes else ""
        print(f"hf-rlft: {stopped}{advice}", file=sys.stderr)
        sys.exit(stopped.status)
    if output is not None and _is_main_process():
        print(output)


def _part_settings(parser: argparse.ArgumentParser, words: list[str]) -> tuple[list[str], list[str]]:
    """Take out each flag that argparse does not know, with its value, which argparse would take for a positional."""
    own, settings = words[:1], []
    rest, unknown = words[1:], False
    commands = next(action for action in parser._actions if isinstance(action, argparse._SubParsersAction)).choices
    command = commands.get(words[0]) if words else None
    while command and rest and rest[0] != "--":
        word = rest.pop(0)
        name = word.partition("=")[0]
        fits = str.startswith if command.allow_abbrev else str.__eq__
        is_flag = word.startswith("--") and " " not in name
        if is_flag and not any(fits(option, name) for option in command._option_string_actions):
            settings.append(word)
            unknown = "=" not in word
        else:
            (settings if unknown and not is_flag else own).append(word)
            unknown = False
    return own + rest, settings


def _as_stop(error: BaseException) -> Stopped | None:
    if isinstance(error, Stopped):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Stopped("Stopped.", status=130)
    # Python, safetensors and torch each have their own way to say that a write failed.
    signs = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "file write failed", "unexpected pos")
    if any(sign in str(error) for sign in signs):
        return Stopped("A file could not be written, as the disk or a quota is full. Free some space.")
    return None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-rlft", description="RL fine-tuning on the Hugging Face stack.")
    parser.add_argument("--version", action="version", version=f"hf-rlft {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    recipes = commands.add_parser("recipes", help="list the packaged recipes, or copy one out to edit")
    recipes.add_argument(
        "recipe", nargs="?", help="the one to print, such as motion/small; or a system, to list its own"
    )
    recipes.add_argument("--output", type=Path, help="a new file to copy it to")
    recipes.set_defaults(command=_recipes)

    run = commands.add_parser(
        "run",
        help="train and evaluate a recipe; the same command again resumes",
        epilog="Any key of the recipe is a flag too: --seed 1, --split validation, --grpo.learning_rate 1e-5. "
        "--grpo null drops a stage.",
        allow_abbrev=False,
    )
    run.add_argument("recipe", help="a YAML file, or a packaged recipe such as motion/demo")
    run.add_argument("--output_dir", "--output-dir", type=Path, required=True, help="the run folder")
    run.add_argument("--data", help=_DATA_HELP)
    run.add_argument("--skip_invalid", "--skip-invalid", action="store_true", help=_SKIP_HELP)
    run.add_argument("--overwrite", action="store_true", help="redo the stages whose settings have changed")
    run.set_defaults(command=_run)

    prepare = commands.add_parser(
        "prepare",
        help="check raw files once, and save them as a DatasetDict",
        epilog="Any key of a recipe's `prepare` is a flag too, such as --mirror for motion, or --summary_column "
        "for summarization, whose lengths are in words.",
    )
    prepare.add_argument("system", help=", ".join(SYSTEMS))
    prepare.add_argument("source", help="the system's raw files")
    prepare.add_argument("--output_dir", "--output-dir", type=Path, required=True)
    prepare.add_argument("--skip_invalid", "--skip-invalid", action="store_true", help=_SKIP_HELP)
    prepare.add_argument("--overwrite", action="store_true", help="replace prepared data that is there")
    prepare.set_defaults(command=_prepare)

    evaluate = commands.add_parser(
        "evaluate",
        help="measure a model, and print a table or, if redirected, JSON",
        epilog="Any key of a recipe's `evaluation` is a flag too, such as --chain_of_motion; "
        "those of `prepare` are --prepare.KEY.",
    )
    evaluate.add_argument("model", help=_MODEL_HELP)
    evaluate.add_argument("--data", help=f"{_DATA_HELP}; by default, the run's")
    evaluate.add_argument("--split", help="train, validation or test; by default, the run's")
    evaluate.add_argument("--skip_invalid", "--skip-invalid", action="store_true", help=_SKIP_HELP)
    evaluate.set_defaults(command=_evaluate)

    inputs = [textwrap.fill(f"{name}: {text}", 78, subsequent_indent="  ") for name, text in generate_help().items()]
    generate = commands.add_parser(
        "generate",
        help="use a model on one input",
        epilog="\n".join(inputs),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    generate.add_argument("model", help=_MODEL_HELP)
    generate.add_argument("input", help="as below, by the model's system")
    generate.add_argument("--output", type=Path, help="its extension picks the format")
    generate.add_argument("--seed", type=int, help="for the same output every time")
    generate.set_defaults(command=_generate)

    annotate = commands.add_parser("annotate", help="write templated reasoning for captioned clips, as JSONL")
    annotate.add_argument("model", help=f"whose VQ-VAE gives the codes: {_MODEL_HELP}")
    annotate.add_argument("--output", type=Path, required=True)
    annotate.add_argument("--data", help=f"{_DATA_HELP}; by default, the run's")
    annotate.add_argument("--split", default="train")
    annotate.set_defaults(command=_annotate)

    export = commands.add_parser("export", help="merge an adapter into a plain model, which transformers opens")
    export.add_argument("model", help=f"{_MODEL_HELP}, or a folder with an adapter and its tokenizer")
    export.add_argument("--output_dir", "--output-dir", type=Path, required=True, help="a new or empty folder")
    export.add_argument("--subfolder", default="", help="for a second adapter, such as a motion model's captioning")
    export.set_defaults(command=_export)

    for command in (evaluate, generate, annotate, export):
        command.add_argument("--revision", help="a branch, a tag or a commit of a Hub model")

    report = commands.add_parser("report", help="write a run's report.html again, or compare runs")
    report.add_argument("directory", nargs="+", help="a run folder, or several")
    report.add_argument(
        "--output",
        type=Path,
        help="for a page without samples, of runs that need not have finished; for several runs, comparison.html",
    )
    report.add_argument("--data", help="where the run's data is, if it has moved")
    report.set_defaults(command=_report)

    push = commands.add_parser("push", help="upload a model or prepared data to the Hugging Face Hub")
    push.add_argument("directory", type=Path, help="a run folder, a model folder or prepared data")
    push.add_argument("repo", help="such as user/name")
    push.add_argument("--public", action="store_true", help="make a new repository public, or push to a public one")
    push.set_defaults(command=_push)
    return parser


def _recipes(args: argparse.Namespace) -> str:
    from hf_rlft.runs.packaged import copy_recipe, find_recipe, list_recipes

    if args.output is not None:
        copy_recipe(args.recipe, args.output)
        logger.info("Edit it, and then: hf-rlft run %s --output_dir DIR", shlex.quote(str(args.output)))
        return str(args.output)
    if args.recipe is None or args.recipe.lower() in SYSTEMS:
        logger.info("To copy one out: hf-rlft recipes NAME --output mine.yaml")
        return list_recipes(args.recipe)
    return find_recipe(args.recipe).read_text(encoding="utf-8").rstrip()


def _run(args: argparse.Namespace) -> str | None:
    from hf_rlft.api import run
    from hf_rlft.runs.recipe import flag_values

    overrides = flag_values(_recipe_flags(args.extra)) | ({"skip_invalid": True} if args.skip_invalid else {})
    results = run(args.recipe, args.output_dir, args.data, overrides, overwrite=args.overwrite)
    if results is None:
        return None
    _show_results(results, "results.json has the intervals")
    logger.info(
        "Next, open %s, or try: hf-rlft generate %s INPUT",
        args.output_dir / "report.html",
        shlex.quote(str(args.output_dir)),
    )
    return None if _is_terminal() else json.dumps(results, indent=2)


def _prepare(args: argparse.Namespace) -> str:
    from hf_rlft.api import get_system
    from hf_rlft.runs.data import prepare

    system, settings = get_system(args.system), _settings(args.extra, "prepare")
    data = prepare(system, args.source, args.output_dir, args.skip_invalid, args.overwrite, settings)
    return json.dumps({"rows": data.splits.num_rows, "left_out": data.left_out}, indent=2)


def _evaluate(args: argparse.Namespace) -> str | None:
    from hf_rlft.api import evaluate

    settings = _settings(args.extra, "evaluation")
    reading = {
        name.removeprefix("prepare."): settings.pop(name) for name in list(settings) if name.startswith("prepare.")
    }
    results = evaluate(args.model, args.data, args.split, args.skip_invalid, settings, reading, args.revision)
    if not _is_terminal():
        return json.dumps(results, indent=2)
    _show_results(results, "redirect the output for JSON with the intervals")
    return None


def _generate(args: argparse.Namespace) -> str:
    from hf_rlft.api import generate

    return generate(args.model, args.input, args.output, args.seed, _settings(args.extra, "generate"), args.revision)


def _export(args: argparse.Namespace) -> str:
    from hf_rlft.api import export

    export(args.model, args.output_dir, args.subfolder, args.revision)
    return str(args.output_dir)


def _annotate(args: argparse.Namespace) -> str:
    from hf_rlft.api import annotate

    lines = annotate(args.model, args.data, args.split, args.output, args.revision)
    logger.info("Wrote %d lines of templated reasoning.", lines)
    return str(args.output)


def _report(args: argparse.Namespace) -> str:
    from hf_rlft.api import compare, report

    if len(args.directory) == 1 and args.output is None:
        return str(report(args.directory[0], args.data).report)
    if args.data is not None:
        raise InputError("A comparison has no samples, so reads no data. Leave out `--data`.")
    return str(compare(args.directory, args.output))


def _push(args: argparse.Namespace) -> str:
    from hf_rlft.runs.folder import find_model
    from hf_rlft.runs.hub import push_data, push_model

    if not args.directory.is_dir():
        raise InputError(f"{args.directory}: there is no such folder.")
    if (args.directory / "dataset_dict.json").exists():
        return push_data(args.directory, args.repo, private=not args.public)
    return push_model(find_model(args.directory).folder, args.repo, private=not args.public)


def _recipe_flags(words: list[str]) -> dict[str, str]:
    flags, rest = {}, list(words)
    while rest:
        word = rest.pop(0)
        name, has_value, value = word.removeprefix("--").partition("=")
        if not word.startswith("--"):
            raise InputError(f"'{word}' follows no flag. Write a setting as --STAGE.KEY VALUE, and a list as '[a, b]'.")
        if not has_value:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else "true"
        flags[name] = value
    return flags


def _settings(words: list[str], section: str) -> dict[str, object]:
    """Read `--KEY VALUE` flags as the keys of one section of a recipe."""
    from hf_rlft.runs.recipe import flag_value

    flags = _recipe_flags(words).items()
    return {name.removeprefix(f"{section}.").replace("-", "_"): flag_value(text) for name, text in flags}


def _show_results(results: dict, intervals: str) -> None:
    from rich.console import Console
    from rich.table import Table

    from hf_rlft.runs.results import tabulate

    header, *lines = tabulate(results["results"])
    table = Table(*header, box=None)
    for metric, *cells in lines:
        table.add_row(metric, *(cell.split(" ")[0] for cell in cells))
    if _is_main_process():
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


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _set_up_logging() -> None:
    # Each can be turned back on by setting its variable.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # On import, DeepSpeed warns that it found no GPU, and sets its own logger's level.
    logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in record.getMessage())
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO if _is_main_process() else logging.ERROR)


def _hide_loading_bars() -> None:
    """transformers draws a bar for every model that it loads or saves, however small. Downloads keep theirs."""
    from transformers.utils.logging import set_tqdm_hook

    set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))

"""The arguments of each command, and their help."""

import argparse
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_rlft import __version__
from hf_rlft.catalog import SYSTEMS, generate_help

_DATA = "a folder of raw files, a folder of prepared data, or a Hub dataset id"
_MODEL = "a run folder, a model folder, or a Hub model id"


class _Command(argparse.ArgumentParser):
    """A command's parser. If the command has a `settings` default, flags that it does not declare are put there."""

    def __init__(self, **options: Any) -> None:
        self.flags: list[str] = []
        super().__init__(**options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        spellings = dict.fromkeys([*names, *(name.replace("_", "-") for name in names)])
        self.flags += spellings
        return super().add_argument(*spellings, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.get_default("settings") is None:
            return super().parse_known_args(args, namespace)
        # argparse would take the value of an unknown flag for a positional argument.
        declared, settings, rest = [], {}, list(args)
        fits = str.startswith if self.allow_abbrev else str.__eq__
        while rest and rest[0] != "--":
            name, equals, value = (word := rest.pop(0)).partition("=")
            if not _is_flag(word) or any(fits(flag, name) for flag in self.flags):
                declared.append(word)
            else:
                settings[name[2:]] = value if equals else rest.pop(0) if rest and not _is_flag(rest[0]) else "true"
        namespace, stray = super().parse_known_args(declared + rest, namespace)
        if stray:
            self.error(f"'{stray[0]}' follows no flag. Write a setting as --STAGE.KEY VALUE, and a list as '[a, b]'.")
        namespace.settings = settings
        return namespace, []


def _is_flag(word: str) -> bool:
    return word.startswith("--") and " " not in word.partition("=")[0]


def parse_args(words: Sequence[str]) -> argparse.Namespace:
    """Return a command line's arguments, with its name as `command`."""
    return build_parsers()[0].parse_args(words)


def build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the parser of `hf-rlft`, and the parser of each of its commands by name."""
    parser = argparse.ArgumentParser(prog="hf-rlft", description="RL fine-tuning on the Hugging Face stack.")
    parser.add_argument("--version", action="version", version=f"hf-rlft {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_Command)

    def command(name: str, summary: str, settings: str | None = None, **options: Any) -> Any:
        """Add a command, and return its `add_argument`. `settings` is the help for the undeclared flags it takes."""
        added = subparsers.add_parser(name, help=summary, description=summary, epilog=settings, **options)
        added.set_defaults(command=name, settings=None if settings is None else {})
        return added.add_argument

    skip_invalid = {"action": "store_true", "help": "Leave out the examples that cannot be read, and list them."}
    revision = "The branch, tag or commit to use, if the model is on the Hub."
    run_data = f"The data to use in place of the run's: {_DATA}."

    add = command("recipes", "List the packaged recipes, or copy one out to edit.")
    add("recipe", nargs="?", help="A recipe to print, such as motion/small, or a system whose recipes to list.")
    add("--output", type=Path, help="Copy the recipe to this new file.")

    settings = (
        "Every key of the recipe is also a flag, as in --seed 1, --split validation or --grpo.learning_rate 1e-5. "
        "To drop a stage, set it to null, as in --grpo null. The exit status is 2 for a mistake in files or flags, "
        "3 if training diverges, 1 if the disk is full, and 130 or 143 after Ctrl-C or SIGTERM."
    )
    add = command("run", "Train and evaluate a recipe. Repeat the command to resume.", settings, allow_abbrev=False)
    add("recipe", help="The recipe to run: a YAML file, a packaged recipe such as motion/demo, or a TRL config.")
    add("--output_dir", type=Path, required=True, help="The run folder, for checkpoints, the model and the results.")
    add("--data", help=f"The data to use in place of the recipe's: {_DATA}.")
    add("--skip_invalid", **skip_invalid)
    add("--overwrite", action="store_true", help="Redo each changed stage from its start, and those that use it.")

    settings = (
        "Every key of a recipe's `prepare` section is also a flag, such as --mirror for motion, or --summary_column "
        "for summarization. Summarization's `length` column counts words."
    )
    add = command("prepare", "Check raw files once, and save them as a DatasetDict.", settings)
    add("system", help=f"The system that the data is for: {', '.join(SYSTEMS)}.")
    add("source", help="The raw files to read, laid out as the system's page of the manual describes.")
    add("--output_dir", type=Path, required=True, help="The folder in which to save the prepared data.")
    add("--skip_invalid", **skip_invalid)
    add("--overwrite", action="store_true", help="Replace prepared data that is already in the output folder.")

    settings = (
        "Every key of a recipe's `evaluation` section is also a flag, such as --chain_of_motion. "
        "Write a key of the `prepare` section as --prepare.KEY."
    )
    add = command("evaluate", "Measure a model. Prints a table, or JSON if stdout is redirected.", settings)
    add("model", help=f"The model to measure: {_MODEL}.")
    add("--data", help=run_data)
    add("--split", help="The split to measure on: train, validation or test. The default is the run's split.")
    add("--skip_invalid", **skip_invalid)
    add("--revision", help=revision)

    inputs = [textwrap.fill(f"{name}: {text}", 78, subsequent_indent="  ") for name, text in generate_help().items()]
    raw = argparse.RawDescriptionHelpFormatter
    add = command("generate", "Use a trained model on one input.", "\n".join(inputs), formatter_class=raw)
    add("model", help=f"The model to use: {_MODEL}.")
    add("input", help="What to give the model. The list below says what each system takes.")
    add("--output", type=Path, help="The file to write. Its extension chooses the format.")
    add("--seed", type=int, help="A random seed, which makes the output the same every time.")
    add("--revision", help=revision)

    add = command("app", "Serve a web page on which to try a motion model.")
    add("model", help=f"The motion model to try: {_MODEL}.")
    add("--host", default="127.0.0.1", help="The address to listen on. By default, only this machine can connect.")
    add("--port", type=int, help="The port to listen on. The default is the first free one from 7860.")
    add("--revision", help=revision)

    add = command("annotate", "Write templated reasoning for captioned motion clips, as JSONL.")
    add("model", help=f"The motion model whose VQ-VAE encodes the clips: {_MODEL}.")
    add("--output", type=Path, required=True, help="The JSONL file to write.")
    add("--data", help=run_data)
    add("--split", default="train", help="The split whose clips to annotate. The default is train.")
    add("--revision", help=revision)

    add = command("export", "Merge an adapter into a plain model that transformers can load.")
    add("model", help=f"The model to merge: {_MODEL}. A folder with an adapter and its tokenizer also works.")
    add("--output_dir", type=Path, required=True, help="A new or empty folder for the merged model.")
    add("--subfolder", default="", help="The subfolder of a second adapter to merge, such as motion's captioning.")
    add("--revision", help=revision)

    add = command("report", "Write a run's report.html again, or compare several runs.")
    add("directory", nargs="+", help="The run folder to report on, or several run folders to compare.")
    page = "Write a page without samples to this file, even if a run has not finished."
    add("--output", type=Path, help=f"{page} For several runs, the default is comparison.html.")
    add("--data", help="The new location of the run's data, if the data has moved.")

    add = command("push", "Upload a model or prepared data to the Hugging Face Hub.")
    add("directory", type=Path, help="What to upload: a run folder, a model folder, or a folder of prepared data.")
    add("repo", help="The Hub repository to upload to, such as user/name.")
    add("--public", action="store_true", help="Make a new repository public, or allow a push to a public repository.")
    return parser, dict(subparsers.choices)

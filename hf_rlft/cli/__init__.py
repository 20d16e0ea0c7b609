"""The `hf-rlft` command. Data goes to stdout and progress to stderr. Heavy imports wait until they are needed."""

import errno
import gc
import logging
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module

from hf_rlft.catalog import importing
from hf_rlft.cli.arguments import parse_args
from hf_rlft.errors import Diverged, InputError, Stopped

logger = logging.getLogger("hf_rlft")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(sys.argv[1:] if argv is None else argv)
    _set_up_logging(is_main_process := os.environ.get("RANK", "0") == "0")
    try:
        # Libraries print too, and stdout is for data alone.
        with redirect_stdout(sys.stderr):
            output = _carry_out(args, owns_process=argv is None)
    except InputError as error:
        print(f"hf-rlft: {error}", file=sys.stderr)
        sys.exit(2)
    except (Exception, KeyboardInterrupt) as error:
        if (stopped := _as_stop(error)) is None:
            raise
        resumes = args.command == "run" and not isinstance(stopped, Diverged)
        advice = " The same command goes on from the last checkpoint." if resumes else ""
        print(f"hf-rlft: {stopped}{advice}", file=sys.stderr)
        sys.exit(stopped.status)
    if output is not None and is_main_process:
        print(output)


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


class _EachWarningOnce(logging.Filter):
    """Every stage of a run would otherwise repeat what is true of its data."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        is_new = (message := record.getMessage()) not in self.said
        self.said.add(message)
        return is_new


def _set_up_logging(is_main_process: bool) -> None:
    # Each can be turned back on by setting its variable.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # On import, DeepSpeed warns that it found no GPU, and sets its own logger's level.
    logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in record.getMessage())
    # On import, on some CPUs, bitsandbytes warns of an optional kernel that it may not load, and works without it.
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit" not in record.getMessage())
    # PEFT corrects this itself for GPT-2's layers, and a recipe has no key with which to set it.
    warnings.filterwarnings("ignore", "fan_in_fan_out is set to False")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.handlers[0].addFilter(_EachWarningOnce())
    logger.setLevel(logging.INFO if is_main_process else logging.ERROR)


def _carry_out(args: Namespace, owns_process: bool) -> str | None:
    if args.command == "recipes":
        from hf_rlft.cli.recipes import show_recipes

        return show_recipes(args.recipe, args.output)
    with importing():
        from hf_rlft.api import without_loading_bars

        commands = import_module("hf_rlft.cli.generate" if args.command == "generate" else "hf_rlft.cli.commands")
        if owns_process:
            # The modules stay until the end, so no collection need walk through them: not a trainer's, nor the exit's.
            gc.freeze()

    with without_loading_bars():
        return getattr(commands, args.command)(args)

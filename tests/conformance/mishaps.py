"""Running the command in a process of its own, in which something goes wrong at a chosen moment."""

import multiprocessing
import os
import re
import resource
import signal
import sys
from pathlib import Path

from hf_rlft import cli
from hf_rlft.runs.metrics import MetricsFile
from tests.conformance.runs import without_samples

# Forked from a process that has done the imports, so that each of the many lives of a run starts at once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.conformance.preload", __name__])


def live(command, mishap, scratch):
    """Return the exit status and stderr of one life of the command."""
    process = _CONTEXT.Process(target=_live, args=(command, mishap, scratch))
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode, (scratch / "stderr").read_text()


def history(scratch):
    """Return every life's events: `log STAGE STEP`, and `name PATH` and `named PATH` around a rename."""
    return (scratch / "history").read_text().splitlines() if (scratch / "history").exists() else []


def _live(command, mishap, scratch):
    sys.stderr = (scratch / "stderr").open("w", buffering=1)
    folder = Path(command[command.index("--output_dir") + 1])
    append, replace = MetricsFile.append, Path.replace

    def event(text):
        is_new = text not in history(scratch)
        with (scratch / "history").open("a") as file:
            file.write(text + "\n")
        if is_new:
            mishap(text, folder)

    def logging(self, record):
        append(self, record)
        event(f"log {record['stage']} {record['step']}")

    def naming(self, target):
        event(f"name {Path(target).relative_to(folder)}")
        replace(self, target)
        event(f"named {Path(target).relative_to(folder)}")

    MetricsFile.append, Path.replace = logging, naming
    with without_samples():
        cli.main(command)


def kill(event, folder):
    """Die in the middle of a line that follows a checkpoint, in the middle of each save, and after the last step's."""
    if re.fullmatch(r"log \w+ 4", event):
        with (folder / "metrics.jsonl").open("a") as file:
            file.write('{"stage": "cut sh')
    elif not re.fullmatch(r"name (\w+/(checkpoint-\d+|final)|results.json|model)|named \w+/checkpoint-5", event):
        return
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt(event, folder):
    """In turn SIGTERM and Ctrl-C, between two checkpoints."""
    if event.startswith("log") and event.endswith((" 2", " 4")):
        os.kill(os.getpid(), signal.SIGTERM if event.endswith(" 2") else signal.SIGINT)


def fill_disk(event, folder):
    """After a stage's first checkpoint, no file can grow past the size of the log."""
    if event.startswith("log") and event.endswith(" 4"):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max(8000, (folder / "metrics.jsonl").stat().st_size + 2000),) * 2)

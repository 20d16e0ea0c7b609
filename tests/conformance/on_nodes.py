"""Commands in turn, each printing its status. Usage: on_nodes JSON_COMMANDS [STAGE]

With a stage, the second node is killed in that stage of the last command, one step after a checkpoint.
"""

from tests.conformance import preload  # noqa: F401

# isort: split
import json
import os
import signal
import sys

from hf_rlft import cli
from hf_rlft.runs import processes
from hf_rlft.runs.interrupts import SaveOnSignal
from tests.conformance.runs import without_samples


def die_in(stage):
    def on_step_begin(self, args, state, control, **kwargs):
        if args.output_dir.endswith(stage) and state.global_step == 4 and os.environ["GROUP_RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)

    SaveOnSignal.on_step_begin = on_step_begin


def main():
    commands, processes._SECONDS_TO_SEE_A_FILE = json.loads(sys.argv[1]), 0
    for command in commands:
        if command is commands[-1] and sys.argv[2:]:
            die_in(sys.argv[2])
        try:
            cli.main(command)
        except SystemExit as stopped:
            print(f"status {stopped.code}", flush=True)


if __name__ == "__main__":
    with without_samples():
        main()

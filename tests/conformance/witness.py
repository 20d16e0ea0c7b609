"""Commands in turn, with each process noting beside each run what it printed and held.

Usage: witness JSON_JOBS FOLDER [JOB_OF_ON_PROCESSES ...]
"""

from tests.conformance import preload  # noqa: F401

# isort: split
import gc
import hashlib
import io
import json
import os
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

from accelerate import PartialState
from transformers import TrainerCallback

from hf_rlft import cli
from hf_rlft.runs.run import Run
from hf_rlft.trainers.sharding import trained_weights
from tests.conformance.runs import without_samples
from tests.trainers import on_processes


class _Start(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.step = state.global_step


def main():
    notes, train, replace = {}, Run.train, Path.replace

    def noting(run, trainer):
        trainer.add_callback(start := _Start())
        train(run, trainer)
        state = [*trained_weights(trainer).values(), *trainer.model.buffers()]
        deepspeed = trainer.accelerator.state.deepspeed_plugin
        notes["stages"][run.stage] = {
            "started_at": start.step,
            "world_size": trainer.accelerator.num_processes,
            "engine": f"deepspeed_zero{deepspeed.zero_stage}"
            if trainer.is_deepspeed_enabled
            else "fsdp2" * trainer.is_fsdp_enabled,
            "fallbacks": trainer.rollouts.fallbacks if hasattr(trainer, "rollouts") else None,
            "state": hashlib.sha256(b"".join(x.float().cpu().numpy().tobytes() for x in state)).hexdigest(),
        }

    def counting(path, target):
        notes["wrote"] += 1
        return replace(path, target)

    def watch(command):
        notes.update(stages={}, wrote=0)
        with redirect_stdout(io.StringIO()) as printed, without_samples():
            cli.main(command)
        path = _folder(command).parent / f"notes-{os.environ['RANK']}.json"
        path.write_text(json.dumps({**notes, "printed": printed.getvalue()}))
        # DeepSpeed collects garbage several times a stage, and need not walk through what earlier runs left.
        gc.collect()
        gc.freeze()
        PartialState().wait_for_everyone()

    on_processes.skip_deepspeeds_build()
    on_processes.main(sys.argv[2], sys.argv[3:])
    Run.train, Path.replace = noting, counting
    for job in json.loads(sys.argv[1]):
        unbroken, resumed, *_ = *job["commands"], None
        watch(unbroken)
        if resumed is None:
            continue
        if PartialState().is_main_process:
            # Back to the first checkpoint, as a kill would have left it.
            shutil.copytree(_folder(unbroken), _folder(resumed))
            for part in ("final", "checkpoint-5"):
                shutil.rmtree(_folder(resumed) / job["last_stage"] / part)
        PartialState().wait_for_everyone()
        watch(resumed)


def _folder(command):
    return Path(command[command.index("--output_dir") + 1])


if __name__ == "__main__":
    main()

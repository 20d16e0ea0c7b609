"""Commands in turn, with each process noting beside each run what it printed and held. Usage: witness JSON_COMMANDS"""

import hashlib
import io
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

from transformers import TrainerCallback

from hf_rlft import cli
from hf_rlft.runs.run import Run
from hf_rlft.trainers.sharding import trained_weights
from tests.conformance.runs import without_curves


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
            "engine": f"zero{deepspeed.zero_stage}"
            if trainer.is_deepspeed_enabled
            else "fsdp" * trainer.is_fsdp_enabled,
            "fallbacks": trainer.rollouts.fallbacks if hasattr(trainer, "rollouts") else None,
            "state": hashlib.sha256(b"".join(x.float().cpu().numpy().tobytes() for x in state)).hexdigest(),
        }

    def counting(path, target):
        notes["wrote"] += 1
        return replace(path, target)

    Run.train, Path.replace = noting, counting
    for command in json.loads(sys.argv[1]):
        notes.update(stages={}, wrote=0)
        with redirect_stdout(io.StringIO()) as printed, without_curves():
            cli.main(command)
        home = Path(command[command.index("--output_dir") + 1]).parent
        (home / f"notes-{os.environ['RANK']}.json").write_text(json.dumps({**notes, "printed": printed.getvalue()}))


if __name__ == "__main__":
    main()

"""The command, with each process noting what it holds after each stage. Usage: witness NOTES_FOLDER ARGUMENTS..."""

import hashlib
import json
import os
import sys
from pathlib import Path

from hf_rlft import cli
from hf_rlft.runs.run import Run
from hf_rlft.trainers.sharding import trained_weights


def main():
    notes, train, replace = {"stages": {}, "wrote": 0}, Run.train, Path.replace

    def noting(run, trainer):
        train(run, trainer)
        state = [*trained_weights(trainer).values(), *trainer.model.buffers()]
        deepspeed = trainer.accelerator.state.deepspeed_plugin
        notes["stages"][run.stage] = {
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
    cli.main(sys.argv[2:])
    (Path(sys.argv[1]) / f"notes-{os.environ['RANK']}.json").write_text(json.dumps(notes))


if __name__ == "__main__":
    main()

"""Seconds a step and peak memory of our GRPO trainer beside stock TRL's. Run it on an idle machine.

    python benchmarks/grpo.py                      # the four standard shapes
    python benchmarks/grpo.py --shapes scaling     # ten times the prompt, the completion and the group
    python benchmarks/grpo.py --shapes 256,64,8,1  # prompt, completion, group, accumulation[, allowed tokens]

Each trainer runs in a process of its own, with the same model, prompts and token counts.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

SHAPES = {
    "standard": ["384,32,8,1", "128,16,8,4", "24,48,8,1,520", "32,128,8,1"],
    "scaling": ["32,16,4,1", "320,16,4,1", "32,160,4,1", "32,16,40,1"],
}
TRL_SETTINGS = ["default", "eager", "static_cache", "continuous_batching"]
PHASES = ["sampling", "reference", "forward", "backward", "other"]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["standard"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="or a folder with only a config.json")
    parser.add_argument("--random_weights", action="store_true", help="build the model from its config alone")
    parser.add_argument("--layers", type=int, help="keep only this many layers")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--lora_r", type=int, default=16, help="0 is full fine-tuning")
    parser.add_argument("--beta", type=float, default=0.0)
    parser.add_argument("--checkpointing", action="store_true", help="turn activation checkpointing on in both")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument(
        "--trl", nargs="*", choices=TRL_SETTINGS, default=["default"], help="settings to try; the fastest is the peer"
    )
    return parser.parse_args()


def measure(args: argparse.Namespace, shape: str, trainer: str) -> dict | None:
    job = json.dumps({**vars(args), "shape": shape, "trainer": trainer})
    worker = subprocess.run(
        [sys.executable, Path(__file__).with_name("grpo_worker.py"), job], capture_output=True, text=True
    )
    if worker.returncode == 0:
        return json.loads(worker.stdout.splitlines()[-1])
    if trainer in ("ours", "default"):
        sys.exit(f"{trainer} failed on {shape} with status {worker.returncode}:\n{worker.stderr[-3000:]}")
    print(f"  trl {trainer} failed: {(worker.stderr.strip().splitlines() or ['killed'])[-1][:200]}")
    return None


def line(name: str, result: dict) -> str:
    phases = "".join(f"{result['phases'][phase]:>11.2f}" for phase in PHASES)
    steps = f"{result['seconds']:.2f} ({result['fastest']:.2f}-{result['slowest']:.2f})"
    return f"  {name:<24}{steps:>22}{result['peak_gb']:>9.2f}{phases}"


def main() -> None:
    args = parse_args()
    for shape in [shape for name in args.shapes for shape in SHAPES.get(name, [name])]:
        prompt, completion, group, accumulation, *allowed = shape.split(",")
        vocabulary = f"{allowed[0]} allowed tokens" if allowed else "whole vocabulary"
        print(f"\nprompt {prompt}, completion {completion}, group {group}, accumulation {accumulation}, {vocabulary}")
        print(f"  {'':<24}{'s a step (range)':>22}{'peak GB':>9}" + "".join(f"{phase:>11}" for phase in PHASES))
        peers = {name: result for name in args.trl if (result := measure(args, shape, name))}
        for name, result in peers.items():
            print(line(f"trl {name}", result), flush=True)
        ours = measure(args, shape, "ours")
        print(line("hf_rlft", ours))
        for job, reason in ours["fallbacks"].items():
            print(f"  {job} fell back: {reason}")
        print(
            f"  floor on {ours['device']}: {ours['floor']:.2f} s of matrix products at {ours['gflops']:.0f} GFLOPS; "
            f"we take {ours['seconds'] / ours['floor']:.1f}× that ({ours['seconds'] / ours['memory_floor']:.1f}× "
            "counting one read of the weights for each sampled token)"
        )
        if peers:
            peer = min(peers.values(), key=lambda result: result["seconds"])
            if peer["tokens"] != ours["tokens"]:
                sys.exit(f"The two did not handle the same number of tokens: {peer['tokens']} and {ours['tokens']}.")
            without_head = (peer["seconds"] - peer["prompt_head_seconds"]) / ours["seconds"]
            print(
                f"  {peer['seconds'] / ours['seconds']:.2f}× faster in {ours['peak_gb'] / peer['peak_gb']:.2f} of the "
                f"memory; {without_head:.2f}× without TRL's head at prompt positions, which it skips on a GPU",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""Seconds a step and peak memory of our GRPO trainer beside stock TRL's. Run it on an idle machine.

    python benchmarks/grpo.py                      # the standard jobs
    python benchmarks/grpo.py --shapes hybrid tools
    python benchmarks/grpo.py --shapes scaling     # ten times the prompt, the completion and the group
    python benchmarks/grpo.py --shapes 256,64,8,1  # prompt, completion, group, accumulation[, allowed tokens]
    python benchmarks/grpo.py --shapes json        # our step with and without a JSON schema, at 150,000 tokens
    python benchmarks/grpo.py --shapes long_prompt --config fsdp2   # both trainers, each on two processes

Each trainer runs in a process of its own, with the same model, prompts and token counts.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
QWEN3_0_6B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
# Qwen3.5-0.8B and Granite 3.1 1B-A400M, with 4 of their 24 layers.
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
GRANITE_MOE = {
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "router_aux_loss_coef": 0.001,
    "tie_word_embeddings": True,
}
JOBS: dict[str, dict] = {
    "long_prompt": {"shape": "384,32,8,1"},
    "bf16": {"shape": "384,32,8,1", "dtype": "bfloat16", "checkpointing": True},
    "long_completion": {"shape": "32,128,8,1"},
    "common_prefix": {"shape": "544,16,4,4", "common": 512},
    "hybrid": {"shape": "384,32,8,1", "config": QWEN3_5},
    "experts": {"shape": "384,32,8,1", "config": GRANITE_MOE},
    "tools": {"shape": "384,16,8,1", "turns": 3},
    "accumulation": {"shape": "128,16,8,4"},
    "grammar": {"shape": "24,48,8,1,520"},
}
SHAPES = {"standard": list(JOBS), "scaling": ["32,16,4,1", "320,16,4,1", "32,160,4,1", "32,16,40,1"]}
JOBS["json"] = {"shape": "128,64,8,1", "config": QWEN3_0_6B | {"vocab_size": 150_000}, "json": True, "floors": False}
TRL_SETTINGS = ["default", "eager", "static_cache", "continuous_batching"]
PHASES = ["sampling", "reference", "forward", "backward", "other"]


def parse_args(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["standard"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="or a folder with only a config.json")
    parser.add_argument("--random_weights", action="store_true", help="build the model from its config alone")
    parser.add_argument("--layers", type=int, help="keep only this many layers")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--lora_r", type=int, default=16, help="0 is full fine-tuning")
    parser.add_argument("--beta", type=float, default=0.0)
    parser.add_argument("--checkpointing", action="store_true", help="turn activation checkpointing on in both")
    parser.add_argument("--sampler_dtype", help="for our trainer only")
    parser.add_argument("--cuda_graphs", action="store_true", help="for our trainer only")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument(
        "--trl", nargs="*", choices=TRL_SETTINGS, default=["default"], help="settings to try; the fastest is the peer"
    )
    parser.add_argument(
        "--config",
        dest="launcher",
        choices=sorted(path.stem for path in ROOT.glob("accelerate_configs/*") if path.stem != "multi_node"),
        help="run both trainers under this Accelerate config; the figures are the first process's",
    )
    parser.add_argument("--processes", type=int, default=2, help="under --config; each takes a whole batch")
    return parser.parse_args(words)


def worker_settings(args: argparse.Namespace, job: dict, trainer: str) -> dict:
    defaults = {"common": 0, "turns": 1, "config": None, "json": False, "floors": not args.launcher}
    return {**vars(args), **defaults, **job, "trainer": trainer}


def launcher(args: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """Return the command before the worker's `-m`, and its environment."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    # DeepSpeed looks for ninja on the PATH.
    programs = [str(Path(sys.executable).parent), os.environ["PATH"]]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PATH": os.pathsep.join(programs)}
    if not args.launcher:
        return [sys.executable], environment

    import torch

    if not torch.accelerator.is_available():
        environment |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
        environment.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // args.processes)))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = {
        "config_file": ROOT / f"accelerate_configs/{args.launcher}.yaml",
        "num_processes": args.processes,
        "main_process_ip": "127.0.0.1",
        "main_process_port": port,
    }
    command = [sys.executable, "-m", "accelerate.commands.launch"]
    return [*command, *(f"--{name}={value}" for name, value in flags.items())], environment


def measure(args: argparse.Namespace, job: dict, trainer: str) -> dict | None:
    command, environment = launcher(args)
    command += ["-m", "benchmarks.grpo_worker", json.dumps(worker_settings(args, job, trainer))]
    worker = subprocess.run(command, env=environment, capture_output=True, text=True)
    if worker.returncode == 0:
        return json.loads(next(line for line in worker.stdout.splitlines() if line.startswith('{"seconds"')))
    if trainer in ("ours", "json", "default"):
        sys.exit(f"{trainer} failed on {job} with status {worker.returncode}:\n{worker.stderr[-3000:]}")
    print(f"  trl {trainer} failed: {(worker.stderr.strip().splitlines() or ['killed'])[-1][:200]}")
    return None


def line(name: str, result: dict) -> str:
    phases = "".join(f"{result['phases'][phase]:>11.2f}" for phase in PHASES)
    steps = f"{result['seconds']:.2f} ({result['fastest']:.2f}-{result['slowest']:.2f})"
    fallbacks = "".join(f"\n  {part} fell back: {reason}" for part, reason in result.get("fallbacks", {}).items())
    return f"  {name:<24}{steps:>22}{result['peak_gb']:>9.2f}{phases}{fallbacks}"


def speedup(peer: dict, ours: dict) -> float:
    if peer["tokens"] != ours["tokens"]:
        raise ValueError(f"The two did not handle the same number of tokens: {peer['tokens']} and {ours['tokens']}.")
    return peer["seconds"] / ours["seconds"]


def compare_grammars(args: argparse.Namespace, job: dict) -> None:
    print(line("hf_rlft", free := measure(args, job, "ours")), flush=True)
    print(line("hf_rlft, JSON schema", constrained := measure(args, job, "json")))
    print(f"  with the grammar, a step takes {speedup(constrained, free):.2f}× as long, on {free['device']}")


def compare_trainers(args: argparse.Namespace, job: dict) -> None:
    peers = {name: result for name in args.trl if (result := measure(args, job, name))}
    for name, result in peers.items():
        print(line(f"trl {name}", result), flush=True)
    print(line("hf_rlft", ours := measure(args, job, "ours")))
    if "floor" in ours:
        print(
            f"  floor on {ours['device']}: {ours['floor']:.2f} s of matrix products at {ours['gflops']:.0f} GFLOPS; "
            f"we take {ours['seconds'] / ours['floor']:.1f}× that ({ours['seconds'] / ours['memory_floor']:.1f}× "
            "counting one read of the weights for each sampled token)"
        )
    if peers:
        peer = min(peers.values(), key=lambda result: result["seconds"])
        without_head = (peer["seconds"] - peer["prompt_head_seconds"]) / ours["seconds"]
        print(
            f"  {speedup(peer, ours):.2f}× faster in {ours['peak_gb'] / peer['peak_gb']:.2f} of the "
            f"memory; {without_head:.2f}× without TRL's head at prompt positions, which it skips on a GPU",
            flush=True,
        )


def main() -> None:
    args = parse_args()
    for shape in [shape for name in args.shapes for shape in SHAPES.get(name, [name])]:
        job = JOBS.get(shape, {"shape": shape})
        prompt, completion, group, accumulation, *allowed = job["shape"].split(",")
        vocabulary = f"{allowed[0]} allowed tokens" if allowed else "whole vocabulary"
        print(f"\n{shape}: prompt {prompt}, completion {completion}, group {group} × {accumulation}, {vocabulary}")
        print(f"  {'':<24}{'s a step (range)':>22}{'peak GB':>9}" + "".join(f"{phase:>11}" for phase in PHASES))
        (compare_grammars if job.get("json") else compare_trainers)(args, job)


if __name__ == "__main__":
    main()

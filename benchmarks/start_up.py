"""Time one generation from the start of a new process to its end, which is mostly imports.

    python -m benchmarks.start_up outputs/demo
    python -m benchmarks.start_up outputs/demo --against ../another-checkout

The checkouts take turns. A first run of each, which caches the bytecode, is not counted.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

SENTENCE = "a person walks"


def measure(arguments: list[str], checkout: Path) -> tuple[float, float]:
    """Return the seconds of wall time and of CPU time."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryDirectory() as scratch:
        started, before = time.monotonic(), os.times()
        subprocess.run(
            [sys.executable, *arguments], cwd=scratch, env=environment, check=True, stdout=subprocess.DEVNULL
        )
        wall, after = time.monotonic() - started, os.times()
    return wall, after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="the folder of a motion run or model")
    parser.add_argument("--against", type=Path, nargs="*", default=[], help="other checkouts of hf_rlft")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    model, checkouts = str(args.model.resolve()), [Path(__file__).parents[1], *map(Path.resolve, args.against)]
    generate = ["-m", "hf_rlft", "generate", model, SENTENCE, "--seed", "0", "--output"]
    jobs = {
        "generate to .glb": [*generate, "walk.glb"],
        "generate to .gif": [*generate, "walk.gif"],
        "hf_rlft.load": ["-c", f"import hf_rlft; hf_rlft.load({model!r})({SENTENCE!r}, seed=0)"],
    }
    for checkout in checkouts:
        measure(jobs["generate to .gif"], checkout)
    print("| job | checkout | wall seconds | CPU seconds |\n|---|---|--:|--:|")
    for name, arguments in jobs.items():
        turns = [[measure(arguments, checkout) for checkout in checkouts] for _ in range(args.repeats)]
        for checkout, runs in zip(checkouts, zip(*turns, strict=True), strict=True):
            wall, cpu = map(median, zip(*runs, strict=True))
            print(f"| {name} | {checkout.name} | {wall:.1f} | {cpu:.1f} |", flush=True)


if __name__ == "__main__":
    main()

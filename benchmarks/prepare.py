"""CPU time and peak memory of `hf-rlft prepare`, on made-up files and on ten times as many. It needs Linux.

    OMP_NUM_THREADS=1 python benchmarks/prepare.py
    OMP_NUM_THREADS=1 python benchmarks/prepare.py jsonl geo --scale 3

Each measurement is a process that is forked after the imports, so their time and memory are not counted. Memory is what
the process allocates. Pages of mapped files are left out, since the system takes them back when it needs them.
"""

import argparse
import csv
import json
import logging
import multiprocessing
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import datasets
import numpy as np
import psutil
from PIL import Image

from hf_rlft.api import get_system
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.data.output import to_bvh
from hf_rlft.motion.data.procedural import procedural_clips
from hf_rlft.runs.data import prepare


def clips() -> list[np.ndarray]:
    return list(iter_features(procedural_clips({"train": 1})["train"]))


def write_humanml3d(folder: Path, count: int) -> None:
    pool = clips()
    (folder / "new_joint_vecs").mkdir()
    (folder / "texts").mkdir()
    for number in range(count):
        np.save(folder / "new_joint_vecs" / f"{number}.npy", pool[number % len(pool)])
        (folder / "texts" / f"{number}.txt").write_text("a person moves#a/DET person/NOUN move/VERB#0.0#0.0\n" * 3)
    for split, digits in {"train": "01234567", "val": "8", "test": "9"}.items():
        (folder / f"{split}.txt").write_text("".join(f"{n}\n" for n in range(count) if str(n)[-1] in digits))


def write_bvh(folder: Path, count: int) -> None:
    pool = [to_bvh(features_to_joints(clip)) for clip in clips()]
    for number in range(count):
        (folder / f"{number}.bvh").write_text(pool[number % len(pool)])
    (folder / "captions.csv").write_text("file,caption\n" + "".join(f"{n},a person moves\n" for n in range(count)))


def articles(count: int) -> Iterator[dict[str, str]]:
    """Yield texts as long as a news article and its highlights."""
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnop", k=generator.randint(2, 9))) for _ in range(5000)]
    for _ in range(count):
        document = generator.choices(words, k=700)
        yield {"document": " ".join(document), "summary": " ".join(document[:25] + generator.choices(words, k=25))}


def write_jsonl(folder: Path, count: int) -> None:
    with (folder / "all.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in articles(count))


def write_json(folder: Path, count: int) -> None:
    (folder / "all.json").write_text(json.dumps(list(articles(count))))


def write_csv(folder: Path, count: int) -> None:
    with (folder / "all.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["document", "summary"])
        writer.writeheader()
        writer.writerows(articles(count))


def write_images(folder: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(generator.integers(1, 255, (64, 64, 3), dtype=np.uint8))
        coarse.resize((640, 640), Image.Resampling.BILINEAR).save(folder / f"{number}.jpg")


# The system, the writer of its files, and the number of examples at 1×.
CASES: dict[str, tuple[str, Callable[[Path, int], None], int]] = {
    "humanml3d": ("motion", write_humanml3d, 1000),
    "bvh": ("motion", write_bvh, 50),
    "jsonl": ("summarization", write_jsonl, 1000),
    "json": ("summarization", write_json, 1000),
    "csv": ("summarization", write_csv, 1000),
    "geo": ("geo", write_images, 40),
}


def measure(work: Callable[..., object], *args: object) -> tuple[float, float]:
    """Return the CPU seconds of a call in a process of its own, and the most MiB that it added."""

    def allocated(process: psutil.Process) -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared

    before, start = os.times(), allocated(psutil.Process())
    child = multiprocessing.get_context("fork").Process(target=work, args=args)
    child.start()
    watched, peak = psutil.Process(child.pid), start
    while child.is_alive():
        peak = max(peak, allocated(watched))
        child.join(0.005)
    if child.exitcode:
        raise SystemExit(child.exitcode)
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return seconds, (peak - start) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies both sizes")
    args = parser.parse_args()
    datasets.disable_progress_bars()
    logging.disable(logging.WARNING)

    print("| files | examples | MiB on disk | CPU seconds | peak MiB |\n|---|---|---|---|---|")
    for case in args.cases:
        name, write, count = CASES[case]
        system = get_system(name)
        for size in (round(count * args.scale), 10 * round(count * args.scale)):
            with tempfile.TemporaryDirectory() as home:
                (source := Path(home, "source")).mkdir()
                # Apart too, or `prepare` would reuse the memory that writing has freed.
                measure(write, source, size)
                seconds, peak = measure(prepare, system, str(source), Path(home, "prepared"), False, False)
                on_disk = sum(path.stat().st_size for path in source.rglob("*")) / 2**20
            print(f"| {case} | {size:,} | {on_disk:.0f} | {seconds:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()

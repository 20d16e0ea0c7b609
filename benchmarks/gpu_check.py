"""Check hf_rlft on this machine's GPU or Mac, with no network, and write one table for a bug report.

    make gpu-check
    make gpu-check ARGS=--simulated     # on a CPU: the simulated device, and tiny shapes

It runs the tests marked `gpu`, among them every demo shortened, and then `grpo.py` in bf16 on random weights.
Whatever fails is a row of the table, and makes the exit status 1.
"""

import argparse
import multiprocessing
import os
import platform
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import grpo
from benchmarks.simulated_device import VARIABLE, find_device

MODELS = {
    "0.6B (Qwen3)": grpo.QWEN3_0_6B,
    "4B (Qwen3)": grpo.QWEN3_0_6B
    | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
    "0.8B hybrid (Qwen3.5)": grpo.QWEN3_5 | {"num_hidden_layers": 24},
}
# The model, and the tokens of a prompt and of a completion.
JOBS = [("0.6B (Qwen3)", 384, 32), *((model, 2048, 256) for model in MODELS)]
TINY = {
    "vocab_size": 1024,
    **dict.fromkeys(["hidden_size", "intermediate_size"], 16),
    **dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_hidden_layers"], 2),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
LIBRARIES = ["hf-rlft", "torch", "transformers", "trl", "peft", "accelerate"]
DEMO_TEST = "test_a_demo_runs_resumes_and_generates"


class Row(NamedTuple):
    check: str
    result: str
    seconds: float
    details: str


@dataclass
class Workers:
    """Runs each part in a new process, so that a crash or a full GPU spoils no other part."""

    context: Any
    log: Path

    def call(self, function: Callable, *arguments: Any) -> Any:
        with ProcessPoolExecutor(1, self.context, _write_to, (self.log,)) as pool:
            return pool.submit(function, *arguments).result()

    def failure(self, check: str, error: Exception, started: float) -> Row:
        with self.log.open("a") as file:
            traceback.print_exception(error, file=file)
        return Row(check, "FAILED", time.monotonic() - started, f"{type(error).__name__}: {error}")


def _write_to(log: Path) -> None:
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)


class Outcomes:
    """A pytest plugin that makes a row of each demo, of each file's other tests, and of each failure."""

    def __init__(self) -> None:
        self.failures: list[Row] = []
        self.counts: dict[str, Counter] = defaultdict(Counter)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.failures.append(Row(report.nodeid, "FAILED", 0, report.longreprtext.splitlines()[-1]))

    def pytest_runtest_logreport(self, report: Any) -> None:
        file, _, test = report.nodeid.partition("::")
        check = file
        if test.startswith(DEMO_TEST):
            check = "{}/demo, {}".format(*test.removeprefix(DEMO_TEST).strip("[]").split("-"))
        if report.failed:
            message = getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext)
            self.failures.append(Row(report.nodeid if check == file else check, "FAILED", report.duration, message))
        elif report.when == "call" or report.skipped:
            self.counts[check].update({report.outcome: 1, "seconds": report.duration})

    def rows(self) -> Iterator[Row]:
        for check, counts in self.counts.items():
            details = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "skipped") if counts[outcome])
            yield Row(check, "ok" if counts["passed"] else "skipped", counts["seconds"], details)
        yield from self.failures


def run_tests(files: list[Path], is_quick: bool = False) -> list[Row]:
    import pytest

    marks = "gpu and not exhaustive" if is_quick else "gpu"
    # The tests on two GPUs alone would take longer than all the rest.
    options = ["-m", marks, "-k", "not two_gpus", "--tb=short", "-p", "no:cacheprovider"]
    status = pytest.main([*options, *map(str, files)], plugins=[outcomes := Outcomes()])
    if status and not outcomes.failures:
        raise RuntimeError(f"pytest ended with status {int(status)}.")
    return list(outcomes.rows())


def run_benchmark(settings: dict) -> dict:
    from benchmarks.grpo_worker import run

    return run(settings)


def describe_device() -> str | None:
    import torch

    if (kind := find_device().type) == "cuda":
        card = torch.cuda.get_device_properties()
        memory, runtime = card.total_memory / 2**30, torch.version.cuda or f"by ROCm {torch.version.hip}"
        return f"{card.name}, {memory:.0f} GiB, CUDA {runtime}, {torch.cuda.device_count()} visible"
    return {"cpu": None, "sim": "simulated on a CPU, with tiny models: the times mean nothing"}.get(kind, kind)


def rows_of_tests(workers: Workers, is_quick: bool) -> list[Row]:
    files = [path for path in sorted(grpo.ROOT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in path.read_text()]
    started = time.monotonic()
    try:
        return workers.call(run_tests, files, is_quick)
    except Exception as error:
        return [workers.failure("the tests", error, started)]


def benchmark_row(workers: Workers, model: str, prompt: int, completion: int, is_tiny: bool) -> Row:
    check, config, started = f"GRPO, {model}, prompt {prompt}, completion {completion}", MODELS[model], time.monotonic()
    job = {"shape": f"{prompt},{completion},8,1", "config": config, "floors": False, "steps": 2}
    if is_tiny:
        layers = {"layer_types": ["linear_attention", "full_attention"]} if "hybrid" in model else {}
        job |= {"shape": f"{prompt // 64},{completion // 64 + 2},2,1", "config": config | TINY | layers, "steps": 1}
    args, measured = grpo.parse_args(["--dtype", "bfloat16", "--checkpointing"]), {}
    try:
        # Ours first, so that its figures are kept on a card that is too small for TRL.
        for name, trainer in (("hf_rlft", "ours"), ("TRL", "default")):
            measured[name] = workers.call(run_benchmark, grpo.worker_settings(args, job, trainer))
        if not is_tiny and sys.platform != "darwin":
            with_graphs = grpo.worker_settings(args, job | {"cuda_graphs": True}, "ours")
            measured["hf_rlft with cuda_graphs"] = workers.call(run_benchmark, with_graphs)
        ratio = grpo.speedup(measured["TRL"], measured["hf_rlft"])
    except Exception as error:
        row = workers.failure(check, error, started)
        return row._replace(details="; ".join([*_figures(measured), row.details]))
    fallbacks = [f"{part} fell back: {reason}" for part, reason in measured["hf_rlft"]["fallbacks"].items()]
    details = "; ".join([f"{ratio:.2f}× TRL's speed", *_figures(measured), *fallbacks])
    return Row(check, "FAILED" if fallbacks else "ok", time.monotonic() - started, details)


def _figures(measured: dict[str, dict]) -> list[str]:
    return [f"{name} {one['seconds']:.2f} s a step in {one['peak_gb']:.1f} GB" for name, one in measured.items()]


def table(about: dict[str, str], rows: list[Row]) -> str:
    lines = [("check", "result", "seconds", "details"), ("---", "---", "--:", "---")]
    lines += [(name, "", "", text) for name, text in about.items()]
    lines += [(row.check, row.result, f"{row.seconds:.0f}", row.details) for row in rows]
    cells = ([" ".join(cell.split())[:400].replace("|", "\\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--simulated", action="store_true", help="use the simulated device; needs a C++ compiler")
    parser.add_argument("--quick", action="store_true", help="run the demos in bf16 only")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check.md"), help="its log is beside it")
    args, started = parser.parse_args(words), time.monotonic()

    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", VARIABLE: str(int(args.simulated))}
    # A real device does not survive a fork. The simulated one does, and its processes then share their imports.
    context = multiprocessing.get_context("forkserver" if args.simulated else "spawn")
    if args.simulated:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        context.set_forkserver_preload(["tests.conformance.preload", "benchmarks.grpo_worker"])
    args.output.parent.mkdir(parents=True, exist_ok=True)
    workers = Workers(context, args.output.with_suffix(".log"))
    workers.log.write_text("")
    if (device := workers.call(describe_device)) is None:
        parser.error("torch finds no GPU. Install a build of torch for yours, or add --simulated.")

    print(f"Running the tests. {workers.log} shows how far they are.", file=sys.stderr)
    rows = rows_of_tests(workers, args.quick)
    for number, job in enumerate(JOBS, start=1):
        print(f"Running benchmark {number} of {len(JOBS)}.", file=sys.stderr)
        rows.append(benchmark_row(workers, *job, is_tiny=args.simulated))
    failed = sum(row.result == "FAILED" for row in rows)
    rows.append(Row("all", "FAILED" if failed else "ok", time.monotonic() - started, f"{failed} failed"))

    versions = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    about = {"device": device, "system": f"{platform.platform()}, Python {platform.python_version()}"}
    args.output.write_text(text := table(about | {"versions": versions}, rows), encoding="utf-8")
    print(text)
    print(f"The table is in {args.output}, and every traceback in {workers.log}.", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

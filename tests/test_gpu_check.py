import multiprocessing
import os
import re
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.simulated_device.build import has_compiler
from hf_rlft.catalog import SYSTEMS
from tests.launching import ROOT


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="transformers would take MPS; run `make gpu-check`")
@pytest.mark.skipif(not has_compiler(), reason="the simulated device needs a C++ compiler")
@pytest.mark.parametrize(
    "precisions", [["bf16"], pytest.param(["fp32", "bf16"], marks=pytest.mark.exhaustive)], ids="-".join
)
def test_everything_passes_on_the_simulated_device(precisions, tmp_path):
    """On a machine with no accelerator, this is the one run of every test marked `gpu`."""
    output = tmp_path / "table.md"
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--simulated", "--output", output]
    command += [] if "fp32" in precisions else ["--quick"]

    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)

    log = output.with_suffix(".log").read_text()
    assert finished.returncode == 0, finished.stdout + finished.stderr + log.partition("= FAILURES =")[2][:20000]
    rows = dict(re.findall(r"^\| (.*?) \| (.*?) \|", table := output.read_text(), re.MULTILINE))
    demos = [f"{system}/demo, {precision}" for system in SYSTEMS for precision in precisions]
    assert {rows[check] for check in [*demos, "tests/test_simulated_device.py", "all"]} == {"ok"}
    assert table.count("TRL's speed") == len(gpu_check.JOBS) and re.search(r"\| versions .* torch 2\.", table)


def test_a_failed_test_and_a_crashed_benchmark_are_rows_and_fail_the_check(tmp_path, monkeypatch):
    (tests := tmp_path / "test_two.py").write_text(
        "import pytest\npytestmark = pytest.mark.gpu\n"
        "def test_good(): pass\ndef test_bad(): raise OSError('no | kernel')\n"
    )
    run_tests = gpu_check.run_tests
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(multiprocessing, "get_context", lambda method, get=multiprocessing.get_context: get("fork"))
    monkeypatch.setattr(gpu_check, "describe_device", platform_name)
    monkeypatch.setattr(gpu_check, "rows_of_tests", lambda workers, is_quick: workers.call(run_tests, [tests]))
    monkeypatch.setattr(gpu_check, "run_benchmark", crash)

    status = gpu_check.main(["--output", str(tmp_path / "table.md")])

    table = (tmp_path / "table.md").read_text()
    assert status == 1 and re.search(r"test_two.py \| ok \| \d+ \| 1 passed", table)
    assert re.search(r"test_bad \| FAILED \| \d+ \| OSError: no \\\| kernel \|", table)
    assert table.count("BrokenProcessPool") == len(gpu_check.JOBS) and "| all | FAILED" in table


def platform_name():
    return "a card"


def crash(settings):
    os._exit(1)

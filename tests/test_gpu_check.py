import os
import subprocess
import sys

import pytest

from benchmarks.simulated_device import VARIABLE
from benchmarks.simulated_device.build import has_compiler
from tests.launching import ROOT


@pytest.mark.skipif(not has_compiler(), reason="the simulated device needs a C++ compiler")
def test_the_gpu_tests_pass_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "tests/test_simulated_device.py"]
    finished = subprocess.run(command, cwd=ROOT, env={**os.environ, VARIABLE: "1"}, capture_output=True, text=True)

    assert finished.returncode == 0, finished.stdout[-12000:]

"""The real client against a local server. The client reads its settings on import, so it runs in other processes."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hf_rlft.cli import main
from tests.conformance.local_hub import TOKEN, local_hub
from tests.conformance.runs import results

DRIVER = """
import contextlib, io, json, os, sys
from hf_rlft.cli import main
outcomes = []
for step in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            status = exec(step) if isinstance(step, str) else main(step)
        except SystemExit as stopped:
            status = stopped.code
    outcomes.append([status or 0, out.getvalue(), err.getvalue()])
print(json.dumps(outcomes))
"""


@pytest.fixture
def hub():
    with local_hub() as server:
        yield server


def as_user(hub, home, steps, **variables):
    """Take each step, a command or some Python, and return its status, stdout and stderr."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(home / "cache"), "HF_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1"}
    # Left on, these would call hosts other than the local one.
    environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    command = [sys.executable, "-c", DRIVER, json.dumps(steps, default=str)]
    finished = subprocess.run(
        command, env=environment | variables, cwd=home, capture_output=True, text=True, timeout=300
    )
    assert finished.returncode == 0, finished.stderr[-4000:]
    return json.loads(finished.stdout.splitlines()[-1])


def test_a_model_and_its_data_make_the_round_trip_and_then_work_offline(case, hub, tmp_path):
    run, (text, output) = shutil.copytree(case.unbroken, tmp_path / "run"), case.example
    main(["prepare", case.system, case.recipe["data"], "--output_dir", str(tmp_path / "prepared")])
    main(["generate", str(run), text, "--output", str(tmp_path / "local" / output), "--seed", "0"])
    evaluate = ["evaluate", "user/model", "--data", "user/data"]
    hub.failures_left = 1

    failed, pushed, pushed_data, evaluated = as_user(
        hub,
        tmp_path,
        [
            case.command(run, "--push_to_hub", "--hub_model_id", "user/model"),
            ["push", run, "user/model"],
            ["push", tmp_path / "prepared", "user/data", "--public"],
            evaluate,
        ],
    )

    assert failed[0] == 1 and "hf-rlft push" in failed[2] and results(run) == results(case.unbroken)
    assert [pushed[:2], pushed_data[:2]] == [[0, f"{hub.url}/user/model\n"], [0, f"{hub.url}/datasets/user/data\n"]]
    assert hub.private == {"user/model": True, "datasets/user/data": False}
    files = hub.repos["user/model"]
    assert {Path(name).suffix for name in files} == {".json", ".md", ".safetensors"}
    assert not any(str(case.path.parent).encode() in content for content in files.values()), "a local path got out"
    assert evaluated[0] == 0, evaluated[2]
    row, metrics = list(json.loads(evaluated[1])["results"].items())[-1]
    assert all(cell["value"] == results(run)["results"][row][name]["value"] for name, cell in metrics.items())

    card = files["README.md"].decode()
    snippet = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    assert '"user/model"' in snippet and "## Results" in card and "## Recipe" in card
    hub.repos.clear()
    generate = ["generate", "user/model", text, "--output", output, "--seed", "0"]
    offline = as_user(hub, tmp_path, [snippet, generate, evaluate], HF_HUB_OFFLINE="1")

    assert [outcome[0] for outcome in offline] == [0, 0, 0], offline
    assert (tmp_path / output).read_bytes() == (tmp_path / "local" / output).read_bytes()
    assert offline[2][1] == evaluated[1]


def test_the_token_is_checked_before_training_and_a_recipe_pushes_when_it_ends(cases, hub, tmp_path):
    case = cases("motion")
    new, finished = tmp_path / "new", shutil.copytree(case.unbroken, tmp_path / "finished")
    steps = [case.command(new, "--push_to_hub"), "os.environ['HF_TOKEN'] = 'wrong'", case.command(new, "--push_to_hub")]
    steps += [f"os.environ['HF_TOKEN'] = {TOKEN!r}", case.command(finished, "--push_to_hub")]

    missing, _, wrong, _, pushed = as_user(hub, tmp_path, steps, HF_TOKEN="")

    assert missing[0] == wrong[0] == 2 and not new.exists()
    assert "needs a token" in missing[2] and "did not accept" in wrong[2]
    assert pushed[0] == 0 and "hf_rlft.json" in hub.repos["user/finished"]

"""The real client against a local server. The client reads its settings on import, so it runs in other processes."""

import json
import os
import re
import shutil
import subprocess
import sys
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest

from hf_rlft.cli import main
from tests.conformance.conftest import in_make_test
from tests.conformance.local_hub import TOKEN, local_hub
from tests.conformance.runs import results

DRIVER = """
import contextlib, io, json, os, sys
from hf_rlft.cli import main
from hf_rlft.runs import results
results._RESAMPLES = 40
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
        command, env=environment | variables, cwd=home, capture_output=True, text=True, timeout=900
    )
    assert finished.returncode == 0, finished.stderr[-4000:]
    return json.loads(finished.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def round_trips(chosen, tmp_path_factory):
    """Push and evaluate each case; then, with the server emptied, use it offline. Returns what each step gave."""
    home, online, offline = tmp_path_factory.mktemp("hub"), {}, {}
    for name, case in chosen.items():
        main(["prepare", case.system, case.recipe["data"], "--output_dir", str(home / name / "prepared")])
        # A recipe for a raw Hub dataset may name its configuration, which pushed data has no use for.
        hub_config = ["--prepare.hub_config", "3.0.0"] if case.system == "summarization" else []
        online[name] = [
            ["push", case.unbroken, f"user/{name}"],
            ["push", home / name / "prepared", f"user/{name}-data", "--public"],
            ["evaluate", f"user/{name}", "--data", f"user/{name}-data", *hub_config],
        ]
    with local_hub() as hub:
        outcomes = in_threes(online, as_user(hub, home, list(chain(*online.values()))))
        repos = dict(hub.repos)
        hub.repos.clear()
        for name, case in chosen.items():
            card, (text, output) = repos.get(f"user/{name}", {}).get("README.md", b"").decode(), case.example
            generate = ["generate", f"user/{name}", text, "--output", home / name / output, "--seed", "0"]
            offline[name] = ["".join(re.findall(r"```python\n(.*?)```", card, re.DOTALL)), generate, online[name][-1]]
        later = in_threes(offline, as_user(hub, home, list(chain(*offline.values())), HF_HUB_OFFLINE="1"))
    return SimpleNamespace(home=home, url=hub.url, private=hub.private, repos=repos, online=outcomes, offline=later)


def in_threes(names, outcomes):
    return {name: outcomes[3 * n : 3 * n + 3] for n, name in enumerate(names)}


@in_make_test("motion", "text", "geo")
def test_a_model_and_its_data_make_the_round_trip_and_then_work_offline(name, case, round_trips, tmp_path):
    trip, repo, data_repo = round_trips, f"user/{name}", f"datasets/user/{name}-data"
    (pushed, pushed_data, evaluated), offline, (text, output) = trip.online[name], trip.offline[name], case.example
    main(["generate", str(case.unbroken), text, "--output", str(tmp_path / output), "--seed", "0"])

    assert [pushed[:2], pushed_data[:2]] == [[0, f"{trip.url}/{repo}\n"], [0, f"{trip.url}/{data_repo}\n"]]
    assert [trip.private[repo], trip.private[data_repo]] == [True, False]
    files = trip.repos[repo]
    assert {Path(path).suffix for path in files if not path.startswith("sample.")} == {".json", ".md", ".safetensors"}
    assert not any(str(case.path.parent).encode() in content for content in files.values()), "a local path got out"
    assert evaluated[0] == 0, evaluated[2]
    row, metrics = list(json.loads(evaluated[1])["results"].items())[-1]
    assert all(cell["value"] == results(case.unbroken)["results"][row][key]["value"] for key, cell in metrics.items())

    card = files["README.md"].decode()
    assert re.search(rf'```python\n[^`]*"{repo}"', card) and "## Results" in card and "## Recipe" in card
    assert [outcome[0] for outcome in offline] == [0, 0, 0], offline
    assert (trip.home / name / output).read_bytes() == (tmp_path / output).read_bytes()
    assert offline[2][1] == evaluated[1]


def test_the_token_is_checked_before_training_and_a_recipe_pushes_when_it_ends(cases, hub, tmp_path):
    case = cases("motion")
    new, finished = tmp_path / "new", shutil.copytree(case.unbroken, tmp_path / "finished")
    steps = [case.command(new, "--push_to_hub"), "os.environ['HF_TOKEN'] = 'wrong'", case.command(new, "--push_to_hub")]
    steps += [f"os.environ['HF_TOKEN'] = {TOKEN!r}", *[case.command(finished, "--push_to_hub")] * 2]
    hub.failures_left = 1

    missing, _, wrong, _, failed, pushed = as_user(hub, tmp_path, steps, HF_TOKEN="")

    assert missing[0] == wrong[0] == 2 and not new.exists()
    assert "needs a token" in missing[2] and "did not accept" in wrong[2]
    assert failed[0] == 1 and "hf-rlft push" in failed[2] and results(finished) == results(case.unbroken)
    assert pushed[0] == 0 and "hf_rlft.json" in hub.repos["user/finished"]

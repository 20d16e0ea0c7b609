"""The shipped configs that `test_scale_out.py` does not use."""

import json
import shutil

import pytest
import yaml
from torch.testing import assert_close

from tests.conformance.runs import final_weights, results, untimed_metrics
from tests.launching import launch, try_launching

pytestmark = pytest.mark.exhaustive


def test_two_nodes_refuse_what_they_do_not_share_and_resume_after_one_is_killed(cases, tmp_path):
    case, shared = cases("summarization"), tmp_path / "shared"
    shared.mkdir()
    for rank in range(2):
        (node := tmp_path / f"node-{rank}").mkdir()
        (node / "mounted").symlink_to(shared)
        shutil.copytree(case.recipe["data"], node / "copied")
    stale = next((tmp_path / "node-1/copied").glob("train*"))
    stale.write_text("".join(stale.read_text().splitlines(keepends=True)[:-1]))
    unshared_run, unshared_data = case.command("run"), case.command("mounted/stale", "--data", "copied")
    unbroken, killed = case.command("mounted/unbroken"), case.command("mounted/killed")

    def run(commands, *stage):
        return try_launching("multi_node", "tests.conformance.on_nodes", [json.dumps(commands), *stage], tmp_path)

    first = run([unshared_run, unshared_data, unbroken, killed], "constrained")
    assert all(node.returncode and node.stdout.count("status 2") == 2 for node in first), first
    assert "SIGKILL" in first[1].stderr and not (shared / "killed/constrained/final").exists()
    assert all(f"{tmp_path}/node-1/run" in node.stderr and "different data" in node.stderr for node in first)
    second = run([killed])

    assert [node.returncode for node in second] == [0, 0], second
    assert "constrained: resuming from checkpoint-3" in second[0].stderr
    assert [node.stdout.count('"results"') for node in second] == [1, 0]
    assert yaml.safe_load((shared / "killed/recipe.yaml").read_text())["world_size"] == 2
    assert_close(final_weights(shared / "killed"), final_weights(shared / "unbroken"), atol=0, rtol=0)
    assert untimed_metrics(shared / "killed") == untimed_metrics(shared / "unbroken")
    assert results(shared / "killed") == results(shared / "unbroken")
    assert {path.name for path in (tmp_path / "node-1").iterdir()} == {"mounted", "copied"}


def test_single_device_gives_the_run_of_the_plain_command(cases, tmp_path):
    case = cases("online_dt")

    launch("single_device", "hf_rlft", *case.command(tmp_path))

    assert_close(final_weights(tmp_path), final_weights(case.unbroken), atol=0, rtol=0)

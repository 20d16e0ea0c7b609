from functools import cache

import pytest
import torch

from tests.launching import launch
from tests.trainers.on_processes import JOBS, train

SHARDING = ["deepspeed_zero3", "fsdp2"]
CASES = [("multi_cpu", "lora"), ("deepspeed_zero2", "lora"), *((config, job) for config in SHARDING for job in JOBS)]


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    @cache
    def run(config):
        folder, jobs = tmp_path_factory.mktemp(config), [job for name, job in CASES if name == config]
        launch(config, "tests.trainers.on_processes", folder, *jobs)
        return {job: [torch.load(folder / f"{job}-{rank}.pt", weights_only=True) for rank in range(2)] for job in jobs}

    return run


@pytest.fixture(scope="module")
def on_one(tmp_path_factory):
    return cache(lambda job: train(tmp_path_factory.mktemp("alone"), job, batch_size=8))


@pytest.mark.parametrize(("config", "job"), CASES)
def test_two_processes_give_the_update_of_one_with_twice_the_batch(config, job, on_two, on_one):
    if "deepspeed" in config:
        pytest.importorskip("deepspeed")
    (first, second), alone = on_two(config)[job], on_one(job)

    assert (first["world_size"], first["engine"]) == (2, None if config == "multi_cpu" else config)
    assert torch.equal(first["change"], second["change"])
    assert (first["change"] - alone["change"]).norm() < 1e-4 * alone["change"].norm()
    assert first["multipliers"] == second["multipliers"] == alone["multipliers"] != [0]
    assert job == "ppo" or (first["advantages"].all() and not second["advantages"].any())
    assert first["counted"] == second["counted"] == ([5 * 4, 5] if job == "lora" else [])
    assert first["greedy"] == second["greedy"] == alone["greedy"]
    if job == "not gathered":
        assert list(first["fallbacks"]) == ["sampling"]
    else:
        assert first["fallbacks"] == {} and first["sampled"] != second["sampled"]
    if job == "by name":
        assert [result["has_own_copy"] for result in (first, second, alone)] == [False, False, True]

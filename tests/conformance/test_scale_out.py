import json
import shutil

import pytest
import torch
import yaml
from torch.testing import assert_close

from hf_rlft.cli import main
from hf_rlft.systems import get_system
from tests.conformance.runs import final_weights, results, untimed_metrics
from tests.launching import launch


def fixed_data_flags(case, batch_size):
    """Plain SGD, since Adam would blow rounding up and hide a gradient of the wrong scale."""
    common = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "per_device_train_batch_size": batch_size}
    stages = {stage: {**common, **own} for stage, own in case.fixed_data.items()}
    return [word for stage, own in stages.items() for key, value in own.items() for word in (f"--{stage}.{key}", value)]


def run_on_two(case, config, folder, on_gpu=False):
    printed = launch(
        config,
        "tests.conformance.witness",
        folder,
        *case.command(folder / "run", *fixed_data_flags(case, 2)),
        on_gpu=on_gpu,
    )
    first, second = (json.loads((folder / f"notes-{rank}.json").read_text()) for rank in range(2))

    assert [stage["world_size"] for stage in first["stages"].values()] == [2] * len(case.recipe["stages"])
    assert yaml.safe_load((folder / "run/recipe.yaml").read_text())["world_size"] == 2
    assert first["stages"] == second["stages"], "weights and statistics must be equal on every process"
    assert first["wrote"] > 0 == second["wrote"]
    assert printed.stdout.count('"results"') == 1
    return first["stages"]


@pytest.fixture(scope="module")
def on_one(case, tmp_path_factory):
    main(case.command(folder := tmp_path_factory.mktemp("one"), *fixed_data_flags(case, 4)))
    return folder


def assert_same_as_on_one(case, folder, on_one, capsys):
    for stage in case.fixed_data:
        assert_close(final_weights(folder, stage), final_weights(on_one, stage), atol=2e-5, rtol=1e-4)
    steps = [[(line["stage"], line["step"]) for line in untimed_metrics(run)] for run in (folder, on_one)]
    assert steps[0] == steps[1]
    # One process reloads what two saved, and counts the same examples to the same figures.
    capsys.readouterr()
    main(["evaluate", str(folder)])
    assert json.loads(capsys.readouterr().out) == results(folder)


def assert_resumes(case, config, folder):
    """Take the last stage back to its first checkpoint, as a kill would have left it."""
    run, last = folder / "run", list(case.recipe["stages"])[-1]
    weights, metrics = final_weights(run), untimed_metrics(run)
    for name in ("final", "checkpoint-5"):
        shutil.rmtree(run / last / name)

    printed = launch(config, "hf_rlft", *case.command(run, *fixed_data_flags(case, 2)))

    assert "resuming from checkpoint-3" in printed.stderr
    assert_close(final_weights(run), weights, atol=0, rtol=0)
    assert untimed_metrics(run) == metrics


def test_two_processes_give_the_update_of_one_with_twice_the_batch(case, on_one, tmp_path, capsys):
    stages = run_on_two(case, "multi_cpu", tmp_path)

    assert not any(stage["fallbacks"] for stage in stages.values())
    assert_same_as_on_one(case, tmp_path / "run", on_one, capsys)
    assert_resumes(case, "multi_cpu", tmp_path)


@pytest.mark.parametrize("engine", ["zero2", "zero3"])
def test_deepspeed(engine, case, on_one, tmp_path, capsys):
    pytest.importorskip("deepspeed")

    stages = run_on_two(case, f"deepspeed_{engine}", tmp_path)

    for name, stage in stages.items():
        shards = get_system(case.name).stages[name].shards
        assert stage["engine"] == (engine if shards else "")
        assert bool(stage["fallbacks"]) == (shards and engine == "zero3")
    assert_same_as_on_one(case, tmp_path / "run", on_one, capsys)
    assert_resumes(case, f"deepspeed_{engine}", tmp_path)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("config", ["multi_gpu", "fsdp2", "deepspeed_zero2", "deepspeed_zero3"])
def test_on_two_gpus(config, case, tmp_path):
    run_on_two(case, config, tmp_path, on_gpu=True)

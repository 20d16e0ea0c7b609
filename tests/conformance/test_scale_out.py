import json
import shutil
from functools import cache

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


def run_on_two(cases, config, home, on_gpu=False):
    """Run the cases in one launch, since starting its processes takes longer than a run. Returns each one's notes."""
    commands = [case.command(home / name / "run", *fixed_data_flags(case, 2)) for name, case in cases.items()]
    launch(config, "tests.conformance.witness", json.dumps(commands), on_gpu=on_gpu)
    return {name: [json.loads((home / name / f"notes-{n}.json").read_text()) for n in range(2)] for name in cases}


def assert_in_step(case, run, first, second):
    assert [stage["world_size"] for stage in first["stages"].values()] == [2] * len(case.recipe["stages"])
    assert yaml.safe_load((run / "recipe.yaml").read_text())["world_size"] == 2
    assert first["stages"] == second["stages"], "weights and statistics must be equal on every process"
    assert first["wrote"] > 0 == second["wrote"]
    assert [notes["printed"].count('"results"') for notes in (first, second)] == [1, 0]


@pytest.fixture(scope="module")
def on_two(request, cases, tmp_path_factory):
    """For a config: a folder of runs with their notes, and the same after their last stages were resumed."""
    items = [item for item in request.session.items if "on_two" in item.fixturenames]
    chosen = {name: cases(name) for name in dict.fromkeys(item.callspec.params["name"] for item in items)}

    @cache
    def run(config):
        home, unbroken = tmp_path_factory.mktemp(config), tmp_path_factory.mktemp("unbroken")
        notes = run_on_two(chosen, config, home)
        shutil.copytree(home, unbroken, dirs_exist_ok=True)
        # Back to the first checkpoint, as a kill would have left it.
        for name, case in chosen.items():
            for part in ("final", "checkpoint-5"):
                shutil.rmtree(home / name / "run" / list(case.recipe["stages"])[-1] / part)
        return (unbroken, notes), (home, run_on_two(chosen, config, home))

    return run


@pytest.fixture(scope="module")
def on_one(case, tmp_path_factory):
    main(case.command(folder := tmp_path_factory.mktemp("one"), *fixed_data_flags(case, 4)))
    return folder


@pytest.mark.parametrize("engine", ["", "zero2", "zero3"], ids=["ddp", "zero2", "zero3"])
def test_two_processes_give_the_update_of_one_with_twice_the_batch_and_resume(
    engine, name, case, on_one, on_two, capsys
):
    if engine:
        pytest.importorskip("deepspeed")
    (home, notes), (resumed_home, resumed_notes) = on_two(f"deepspeed_{engine}" if engine else "multi_cpu")
    run, resumed = home / name / "run", resumed_home / name / "run"

    assert_in_step(case, run, *notes[name])
    for stage, noted in notes[name][0]["stages"].items():
        shards = get_system(case.system).stages[stage].shards
        assert noted["engine"] == (engine if shards else "")
        assert bool(noted["fallbacks"]) == (shards and engine == "zero3")
    for stage in case.fixed_data:
        assert_close(final_weights(run, stage), final_weights(on_one, stage), atol=2e-5, rtol=1e-4)
    steps = [[(line["stage"], line["step"]) for line in untimed_metrics(own)] for own in (run, on_one)]
    assert steps[0] == steps[1]
    # One process reloads what two saved, and counts the same examples to the same figures.
    capsys.readouterr()
    main(["evaluate", str(resumed)])
    assert json.loads(capsys.readouterr().out) == results(run)

    assert [noted["started_at"] for noted in resumed_notes[name][0]["stages"].values()] == [3]
    assert_close(final_weights(resumed), final_weights(run), atol=0, rtol=0)
    assert untimed_metrics(resumed) == untimed_metrics(run)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("config", ["multi_gpu", "fsdp2", "deepspeed_zero2", "deepspeed_zero3"])
def test_on_two_gpus(config, name, case, tmp_path):
    notes = run_on_two({name: case}, config, tmp_path, on_gpu=True)

    assert_in_step(case, tmp_path / name / "run", *notes[name])

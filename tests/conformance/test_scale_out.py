import json
from functools import cache

import pytest
import torch
import yaml
from torch.testing import assert_close

from hf_rlft.api import get_system
from hf_rlft.cli import main
from tests.conformance.conftest import CASES
from tests.conformance.runs import final_weights, results, untimed_metrics, without_samples
from tests.launching import ROOT, launch
from tests.trainers import on_processes

CONFIGS = ["multi_gpu", "deepspeed_zero2", "deepspeed_zero3", "fsdp2"]
# The engines that `make test` puts each case through, beside DDP. A case that is not named here gets them all.
ENGINES = {
    "motion": ["deepspeed_zero3"],
    "motion_captioning": [],
    "summarization": ["fsdp2"],
    "text": ["deepspeed_zero3"],
    # These shard no stage, and so only have to turn the engine off.
    "dialog": [],
    "geo": [],
    "online_dt": ["deepspeed_zero3"],
}
PAIRS = [
    pytest.param(
        name, config, marks=[] if config in ["multi_gpu", *ENGINES.get(name, CONFIGS)] else [pytest.mark.exhaustive]
    )
    for name in CASES
    for config in CONFIGS
]
# They share the recipes' processes, which are slow to start.
TRAINER_JOBS = {
    "multi_gpu": ["lora"],
    "deepspeed_zero2": ["lora"],
    "deepspeed_zero3": [
        "lora",
        "added tokens",
        "added tokens in text",
        "by name",
        "ppo",
        "hybrid",
        "bart",
        "not gathered",
    ],
    "fsdp2": list(on_processes.JOBS),
}
JOBS_IN_MAKE_TEST = ["lora", "added tokens", "by name", "ppo", "bart"]
JOB_PAIRS = [
    pytest.param(
        config, job, marks=[] if job in JOBS_IN_MAKE_TEST and "zero2" not in config else [pytest.mark.exhaustive]
    )
    for config in CONFIGS
    for job in TRAINER_JOBS[config]
]


def fixed_data_flags(case, batch_size):
    """Plain SGD, since Adam would blow rounding up and hide a gradient of the wrong scale."""
    common = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "per_device_train_batch_size": batch_size}
    stages = {stage: {**common, **own} for stage, own in case.fixed_data.items()}
    return [word for stage, own in stages.items() for key, value in own.items() for word in (f"--{stage}.{key}", value)]


def shards(case):
    return any(stage.shards for stage in get_system(case.system).stages.values())


def run_on_two(cases, config, home, trainer_jobs=(), on_gpu=False):
    """Run each case, and resume a copy from its last stage's first checkpoint. Returns both, with their notes."""
    # A system that shards no stage turns the engine off, and so resumes as under DDP.
    lives = {name: ["unbroken", "resumed"][: 1 + (shards(x) or "multi" in config)] for name, x in cases.items()}
    jobs = [
        {
            "commands": [case.command(home / name / life / "run", *fixed_data_flags(case, 2)) for life in lives[name]],
            "last_stage": list(case.recipe["stages"])[-1],
        }
        for name, case in cases.items()
    ]
    launch(config, "tests.conformance.witness", json.dumps(jobs), home, *trainer_jobs, on_gpu=on_gpu)
    return {name: [with_notes(home / name / life) for life in lives[name]] for name in cases}


def with_notes(home):
    return home / "run", [json.loads((home / f"notes-{n}.json").read_text()) for n in range(2)]


def assert_in_step(case, run, first, second):
    assert [stage["world_size"] for stage in first["stages"].values()] == [2] * len(case.recipe["stages"])
    assert yaml.safe_load((run / "recipe.yaml").read_text())["world_size"] == 2
    assert first["stages"] == second["stages"], "weights and statistics must be equal on every process"
    assert first["wrote"] > 0 == second["wrote"]
    assert [notes["printed"].count('"results"') for notes in (first, second)] == [1, 0]


@pytest.fixture(scope="module")
def on_two(cases, tmp_path_factory, request):
    """Returns the folder of a config's trainer jobs, and its runs."""

    started = set()

    @cache
    def run(config):
        if "deepspeed" in config:
            pytest.importorskip("deepspeed")
        assert config not in started, "its processes have failed, as an earlier test shows"
        started.add(config)
        asked = [item.callspec.params for item in request.session.items if "on_two" in item.fixturenames]
        asked = [params for params in asked if params["config"] == config]
        chosen = {params["name"]: cases(params["name"]) for params in asked if "name" in params}
        jobs = [params["job"] for params in asked if "job" in params]
        return (home := tmp_path_factory.mktemp(config)), run_on_two(chosen, config, home, jobs)

    return run


@pytest.fixture(scope="module")
def on_one(cases, tmp_path_factory):
    @cache
    def run(name):
        with without_samples():
            main(cases(name).command(folder := tmp_path_factory.mktemp("one"), *fixed_data_flags(cases(name), 4)))
        return folder

    return run


@pytest.mark.parametrize(("name", "config"), PAIRS)
def test_two_processes_give_the_update_of_one_with_twice_the_batch_and_resume(
    name, config, cases, on_one, on_two, capsys
):
    case, alone = cases(name), on_one(name)
    (run, notes), *later_lives = on_two(config)[1][name]

    assert_in_step(case, run, *notes)
    for stage, noted in notes[0]["stages"].items():
        uses_engine = get_system(case.system).stages[stage].shards and "multi" not in config
        assert noted["engine"] == (config if uses_engine else "")
        assert not noted["fallbacks"]
    for stage in case.fixed_data:
        assert_close(final_weights(run, stage), final_weights(alone, stage), atol=2e-5, rtol=1e-4)
    steps = [[(line["stage"], line["step"]) for line in untimed_metrics(own)] for own in (run, alone)]
    assert steps[0] == steps[1]
    for resumed, resumed_notes in later_lives:
        # One process reloads what two saved, and counts the same examples to the same figures.
        capsys.readouterr()
        main(["evaluate", str(resumed)])
        assert json.loads(capsys.readouterr().out) == results(run)

        assert [noted["started_at"] for noted in resumed_notes[0]["stages"].values()] == [3]
        assert_close(final_weights(resumed), final_weights(run), atol=0, rtol=0)
        assert untimed_metrics(resumed) == untimed_metrics(run)


@pytest.fixture(scope="module")
def trained_alone(tmp_path_factory):
    return cache(lambda job: on_processes.train(tmp_path_factory.mktemp("alone"), job, batch_size=8))


@pytest.mark.parametrize(("config", "job"), JOB_PAIRS)
def test_rl_on_two_processes_gives_the_update_of_one_on_the_fast_path(config, job, on_two, trained_alone):
    first, second = (torch.load(on_two(config)[0] / f"{job}-{rank}.pt", weights_only=True) for rank in range(2))
    alone = trained_alone(job)

    assert (first["world_size"], first["engine"]) == (2, None if config == "multi_gpu" else config)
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


def test_multi_cpu_launches_as_multi_gpu_does():
    """So the runs above stand for it, with the number of processes and the address that they are given."""
    on_cpus, on_gpus = (
        yaml.safe_load((ROOT / f"accelerate_configs/multi_{x}.yaml").read_text()) for x in ("cpu", "gpu")
    )

    assert on_cpus == on_gpus | {"num_processes": 2, "main_process_ip": "127.0.0.1"}


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("config", ["multi_gpu", "fsdp2", "deepspeed_zero2", "deepspeed_zero3"])
def test_on_two_gpus(config, name, case, tmp_path):
    (run, notes), *_ = run_on_two({name: case}, config, tmp_path, on_gpu=True)[name]

    assert_in_step(case, run, *notes)

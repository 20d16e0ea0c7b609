"""Every demo and every kind of trainer, on a real or a simulated accelerator. `make gpu-check` runs these."""

import json
import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close
from transformers import TrainerCallback

import hf_rlft
from hf_rlft.catalog import SYSTEMS
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.runs.recipe import read_recipe
from hf_rlft.summarization.extensions.countdown import Countdown
from hf_rlft.trainers import base
from tests import tiny
from tests.conformance.conftest import CASES
from tests.conformance.runs import few_resamples, untimed_metrics, without_samples
from tests.demos import shorten
from tests.test_cli import call
from tests.trainers.setups import PLAIN_SGD, PROMPTS, logged, make_trainer, odd_share

pytestmark = pytest.mark.gpu
precisions = pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])


@pytest.fixture(autouse=True)
def two_visible_gpus(device, monkeypatch):
    """`Trainer` would then use `DataParallel`, and twice the batch."""
    if device.type == "sim":
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


class Preempted(Exception):
    pass


class PreemptEachStage(TrainerCallback):
    """Ends a run once in each stage, between its two steps, and notes where and how each step ran."""

    def __init__(self):
        self.steps, self.preempted = [], set()

    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step == 1 and args.output_dir not in self.preempted:
            self.preempted.add(args.output_dir)
            raise Preempted
        assert args.train_batch_size == args.per_device_train_batch_size
        self.steps.append((state.global_step, {weight.device.type for weight in model.parameters()}, args.bf16))


@pytest.mark.parametrize("bf16", [pytest.param(False, marks=pytest.mark.exhaustive), True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", SYSTEMS)
def test_a_demo_runs_resumes_and_generates(name, bf16, device, tmp_path, monkeypatch, capsys):
    recipe, witness = read_recipe(f"{name}/demo"), PreemptEachStage()
    arguments = {"overrides": shorten(name, monkeypatch, bf16=bf16), "callbacks": [witness]}
    run = tmp_path / "run"

    for _ in recipe.stages:
        with pytest.raises(Preempted):
            hf_rlft.run(f"{name}/demo", run, **arguments)
    # The report's samples do not depend on the precision of training.
    with few_resamples(), nullcontext() if bf16 else without_samples():
        results = hf_rlft.run(f"{name}/demo", run, **arguments)["results"]

    assert witness.steps == [(step, {device.type}, bf16) for _ in recipe.stages for step in (0, 1)]
    losses = [line["loss"] for line in untimed_metrics(run) if "loss" in line]
    assert len(losses) == len(witness.steps) and all(map(math.isfinite, losses))
    assert list(recipe.stages)[-1] in results and (run / "report.html").exists()
    example = CASES[name][2]
    text, output = example(tmp_path) if callable(example) else example
    call("generate", run, text, "--output", tmp_path / output)
    assert (tmp_path / output).stat().st_size and callable(hf_rlft.load(run))
    if bf16:
        capsys.readouterr()
        with few_resamples():
            call("evaluate", run / "model")
        assert json.loads(capsys.readouterr().out)["results"].keys() <= results.keys()


@precisions
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (hf_rlft.GRPOTrainer, {"beta": 0.1}),
        (hf_rlft.GRPOTrainer, {"reward_normalization": ["batch"]}),
        (hf_rlft.PPOTrainer, {}),
    ],
    ids=["grpo", "normalized", "ppo"],
)
def test_an_rl_trainer_with_a_cost_and_a_grammar_trains_and_resumes(kind, settings, bf16, device, tmp_path):
    sampled = set()

    def length(completion_ids, **columns):
        sampled.update(token for ids in completion_ids for token in ids)
        return [float(len(ids)) for ids in completion_ids]

    def train(checkpoint=None):
        trainer = make_trainer(
            tmp_path,
            {"use_cpu": False, "bf16": bf16, "save_strategy": "steps", "save_steps": 1, **settings},
            kind,
            model=tiny.with_lora(tiny.model()),
            reward_funcs=odd_share,
            costs=[hf_rlft.Cost(length, limit=2.0)],
            grammar=hf_rlft.Grammar(tiny.tokenizer(), [(tiny.WORDS[3:9], 2, 6)]),
        )
        trainer.train(checkpoint)
        return trainer

    unbroken, resumed = train(), train(str(tmp_path / "checkpoint-1"))

    assert unbroken.model.device.type == device.type and unbroken.rollouts.fallbacks == {}
    assert sampled == {tiny.EOS, *range(3, 9)} and all(norm > 0 for norm in logged(unbroken, "grad_norm"))
    assert unbroken.multipliers.values > 0
    # A GPU adds in no fixed order.
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=2e-3 if bf16 else 1e-5, rtol=0)


def test_a_process_that_sees_several_gpus_uses_one_and_says_once_how_to_use_both(tmp_path, caplog):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    base._say_how_to_use_all_gpus.cache_clear()

    trainers = [make_trainer(tmp_path, {"use_cpu": False}) for _ in range(2)]

    assert [trainer.args.n_gpu for trainer in trainers] == [1, 1] and caplog.text.count("accelerate launch") == 1


def test_the_countdown_waits_for_the_host_only_when_its_prompts_change(device, host_waits):
    prompts = SimpleNamespace(controls=SimpleNamespace(density_edges=[]), is_encoder_decoder=True)
    prompts.read = lambda text: (len(text.split()), None)
    countdown = Countdown(tiny.tokenizer(), prompts, (len(tiny.WORDS), 4), scale=1.0).to(device)
    torch.nn.init.ones_(countdown.weight)
    rows = RolloutBatch.from_lists([[4], [4, 5, 6]], [[7, 8], [7, 8]], device)
    whole, shorter = countdown(rows), rows.with_completions(rows.completion_ids[:, :1])

    with host_waits() as waits:
        first = countdown(shorter)

    assert not waits and not torch.equal(*whole)
    assert_close(first, whole[:, :1])
    assert_close(countdown(rows.select(torch.tensor([1], device=device))), whole[1:])


def test_the_self_check_leaves_no_cast_of_a_weight_in_autocasts_cache(device):
    """It runs under `no_grad`, in SFT's autocast region. Older torch would reuse such a cast, which has no gradient."""
    model, ones = tiny.model().to(device), torch.ones(1, 32, device=device)
    layer = model.model.layers[0].mlp.up_proj

    with torch.autocast(device.type, torch.bfloat16):
        assert Rollouts(model, None).is_fast("scoring", RolloutBatch.from_lists([[4, 5]], [[6]], device))
        layer.weight.data.zero_()

        assert not layer(ones).any()


def test_the_first_sft_step_under_a_grammar_and_autocast_moves_every_weight(tmp_path):
    rows = Dataset.from_dict({"prompt": PROMPTS, "completion": [" w1 w2"] * len(PROMPTS)})
    args = hf_rlft.WeightedSFTConfig(tmp_path, **{**PLAIN_SGD, "use_cpu": False, "bf16": True, "max_steps": 1})
    grammar = hf_rlft.Grammar(tiny.tokenizer(), [(tiny.WORDS[3:9], 1, 6)])
    trainer = hf_rlft.WeightedSFTTrainer(
        tiny.model(), args, train_dataset=rows, processing_class=tiny.tokenizer(), grammar=grammar
    )

    trainer.train()

    before, after = tiny.model().state_dict(), trainer.model.state_dict()
    assert trainer.rollouts.fallbacks == {}
    assert [name for name in before if torch.equal(before[name], after[name].cpu())] == []

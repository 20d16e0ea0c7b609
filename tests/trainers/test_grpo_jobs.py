"""Tools, rows with no advantage, refilled groups and a sampler in lower precision."""

import pytest
import torch
import trl
from datasets import Dataset
from torch.testing import assert_close

import hf_rlft
from hf_rlft import Cost, PPOTrainer
from hf_rlft.compat.patching import patched
from hf_rlft.errors import InputError
from hf_rlft.rollouts import reuse
from hf_rlft.trainers import memory
from hf_rlft.trainers.sharding import trained_weights
from tests import families, tiny
from tests.trainers import tools
from tests.trainers.replay import ACCUMULATE, Recording, Replaying, compare, distance, lora, train
from tests.trainers.setups import PROMPTS, logged, make_trainer, odd_share


def count_tokens(model):
    """Return two lists, of the tokens that each pass reads without and with gradients."""
    read = [], []
    model.get_input_embeddings().register_forward_hook(
        lambda module, inputs, output: read[torch.is_grad_enabled()].append(inputs[0].numel())
    )
    return read


@pytest.mark.parametrize(
    ("make", "with_environment", "settings"),
    [
        (lora(), False, {"beta": 0.1, "num_iterations": 2}),
        (lambda: families.model("qwen3_5_text"), True, ACCUMULATE | {"max_steps": 1}),
    ],
    ids=["tools", "environment"],
)
def test_tools_give_trls_update(make, with_environment, settings, tmp_path):
    ours, _ = compare(tmp_path, make, tools.SETTINGS | settings, lambda: tools.arguments(PROMPTS, with_environment))

    assert logged(ours, "tools/call_frequency")[0] > 0.5


@pytest.mark.parametrize("name", ["gemma3_text", "lfm2", "granitemoehybrid"])
def test_later_turns_are_generates_and_read_only_what_is_new(name, tmp_path):
    def converse(kind):
        settings = {**tools.SETTINGS, "generation_kwargs": {"max_new_tokens": 5, "do_sample": False}}
        trainer = make_trainer(tmp_path, settings, kind, model=families.model(name), **tools.arguments(PROMPTS))
        examples = [row for row in trainer.train_dataset for _ in range(4)][::3]
        trainer._generate_and_score_completions(examples)
        read, _ = count_tokens(trainer.model)
        return trainer._generate_and_score_completions(examples), sum(read)

    (ours, read), (theirs, _) = converse(hf_rlft.GRPOTrainer), converse(trl.GRPOTrainer)

    assert torch.equal(ours["completion_ids"], theirs["completion_ids"]) and not ours["tool_mask"].all()
    assert read < ours["completion_mask"].sum() + ours["prompt_mask"].sum() / 2


def test_ppo_with_tools_and_a_cost_trains_only_on_what_the_policy_wrote(tmp_path):
    class Noting(PPOTrainer):
        def compute_advantages(self, *scores):
            self.noted = super().compute_advantages(*scores), self.rollout_batch
            return self.noted[0]

    settings = {**tools.SETTINGS, "max_steps": 1, "kl_coef": 0.0, "gamma": 0.5, "lam": 1.0, "whiten_advantages": False}
    calls = Cost(lambda completions, **_: [len(turns) // 2 for turns in completions], 0.1, name="calls")
    rewards = {"reward_funcs": lambda prompts, **_: [1.0] * len(prompts), "costs": calls}
    trainer = make_trainer(tmp_path, settings, Noting, **rewards, **tools.arguments(PROMPTS * 2))
    trainer.train()

    advantages, batch = trainer.noted
    written = (batch["completion_mask"] * batch["tool_mask"]).bool()
    assert not batch["tool_mask"].all() and trainer.rollouts.fallbacks == {}
    # The reward is halved for each token that the policy wrote after this one, and not for the tool's.
    assert_close(advantages, written * 0.5 ** (written.sum(dim=1, keepdim=True) - written.cumsum(dim=1)))
    assert trainer.multipliers.values[0] > 0


def only_some_prompts(prompts, completion_ids, **columns):
    return [share if "w4" in prompt else 1.0 for prompt, share in zip(prompts, odd_share(completion_ids), strict=True)]


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lora(), {**ACCUMULATE, "num_iterations": 2, "importance_sampling_level": "sequence", "loss_type": "grpo"}),
        (lora("gpt2"), {"loss_type": "cispo"}),
        (lambda: families.model("lfm2"), ACCUMULATE),
        (lambda: tiny.model("mixtral"), {}),
        # A step with no advantage at all must still apply the momentum.
        (tiny.model, {"per_device_train_batch_size": 4, "max_steps": 6, "optim_args": "momentum=0.9"}),
    ],
)
def test_leaving_out_rows_with_no_advantage_gives_trls_update(make, settings, tmp_path):
    ours, theirs = compare(tmp_path, make, {"max_steps": 3, **settings}, lambda: {"reward_funcs": only_some_prompts})

    assert max(logged(ours, "frac_reward_zero_std")) > 0
    if "gradient_accumulation_steps" not in settings and not ours.model.config.model_type.startswith("gpt2"):
        assert logged(ours, "entropy") == pytest.approx(logged(theirs, "entropy"), rel=1e-3)


class OwnLoss(hf_rlft.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs)


@pytest.mark.parametrize(
    ("kind", "settings", "is_skipped"),
    [
        (hf_rlft.GRPOTrainer, {}, True),
        (hf_rlft.GRPOTrainer, {"skip_zero_advantages": False}, False),
        (hf_rlft.GRPOTrainer, {"beta": 0.1}, False),
        (hf_rlft.GRPOTrainer, {"entropy_coef": 0.1}, False),
        (OwnLoss, {}, False),
    ],
)
def test_rows_with_no_advantage_run_only_if_something_needs_them(kind, settings, is_skipped, tmp_path):
    equal = {"reward_funcs": lambda prompts, **_: [1.0] * len(prompts)}
    trainer = make_trainer(tmp_path, {"max_steps": 1, **settings}, kind, model=lora()(), **equal)
    _, in_the_update = count_tokens(trainer.model)

    trainer.train()

    assert (in_the_update == [1]) == is_skipped


def test_a_refilled_batch_gives_trls_update_on_the_groups_that_were_kept(tmp_path):
    class Noting(hf_rlft.GRPOTrainer):
        def batch_from(self, rows):
            self.kept = rows
            return super().batch_from(rows)

    settings = {"max_steps": 1, "per_device_train_batch_size": 16, "scale_rewards": "batch", "shuffle_dataset": False}
    dataset = Dataset.from_dict({"prompt": PROMPTS})
    arguments = {"reward_funcs": only_some_prompts, "train_dataset": dataset}
    ours, change = train(Noting, [], tmp_path, lora(), {**settings, "refill_rounds": 8, "beta": 0.1}, lambda: arguments)

    prompts = [row.example["prompt"] for row in ours.kept[::4]]
    tape = [([row.generated[1] for row in ours.kept], None, None)]
    arguments["train_dataset"] = Dataset.from_dict({"prompt": prompts})
    _, expected = train(Replaying, tape, tmp_path, lora(), {**settings, "beta": 0.1}, lambda: arguments)

    assert all("w4" in prompt for prompt in prompts) and distance(change, expected) < 1e-4
    # The log is of the first draw, in which two of the four prompts teach nothing.
    assert logged(ours, "refill/replaced") == [0.5] and logged(ours, "reward")[0] > 0.65
    assert logged(ours, "refill/left_idle") == [0]


def test_a_refill_gives_up_after_its_rounds_and_resumes_exactly(tmp_path):
    def run(folder, **resume):
        settings = {**tools.SETTINGS, "refill_rounds": 2, "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
        rare = {"reward_funcs": lambda completion_ids, **_: [float(ids[0] in (5, 9)) for ids in completion_ids]}
        trainer = make_trainer(folder, settings, model=lora()(), **rare, **tools.arguments(PROMPTS, True))
        trainer.train(**resume)
        return trainer

    whole = run(tmp_path / "whole")
    resumed = run(tmp_path / "resumed", resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-2"))

    assert_close(trained_weights(resumed), trained_weights(whole), atol=0, rtol=0)
    assert 0 < max(logged(whole, "refill/drawn")) <= 2


def test_a_sampler_in_lower_precision_gets_trls_correction(tmp_path):
    class AsWithVLLM(Replaying):
        def compute_loss(self, *args, **kwargs):
            self.use_vllm = True
            loss, self.use_vllm = super().compute_loss(*args, **kwargs), False
            return loss

    ours, change = train(Recording, [], tmp_path, lora(), {"sampler_dtype": "bfloat16"}, dict)
    _, corrected = train(AsWithVLLM, list(ours.tape), tmp_path, lora(), {}, dict)
    _, uncorrected = train(Replaying, list(ours.tape), tmp_path, lora(), {}, dict)

    assert distance(change, corrected) < 1e-4 < 1e-3 < distance(change, uncorrected)
    assert 1e-4 < logged(ours, "sampling/sampling_logp_difference/mean")[0] < 0.05


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"sampler_dtype": "int3"}, {}, "Choose from"),
        ({"sampler_dtype": "bfloat16", "fast_path": False}, {}, "our sampler"),
        ({"sampler_dtype": "bfloat16"}, {"model": tiny.model().bfloat16()}, "an fp32 model"),
        ({"refill_rounds": -1}, {}, "refill_rounds"),
        (
            {"refill_rounds": 1},
            {"train_dataset": Dataset.from_dict({"prompt": PROMPTS}).to_iterable_dataset()},
            "stream",
        ),
    ],
)
def test_what_cannot_work_is_refused(settings, arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        make_trainer(tmp_path, settings, **arguments)


@pytest.mark.parametrize(
    ("make", "settings", "arguments", "least_reused"),
    [
        (lora(), {"beta": 0.1, **ACCUMULATE}, dict, 0.5),
        (lambda: tiny.model("phi"), {}, dict, 0.95),
        (lambda: tiny.with_lora(families.model("lfm2")), tools.SETTINGS, lambda: tools.arguments(PROMPTS), 0.95),
        # TRL scores a padded prompt at other positions than it samples, so those outputs must be computed again.
        (lora("gpt2"), {}, dict, 0.3),
    ],
)
def test_an_update_from_the_samplers_outputs_is_trls(make, settings, arguments, least_reused, tmp_path, monkeypatch):
    counts, apply = {"all": 0, "again": 0}, reuse._reuse

    def counting(forward, table, places, *rest):
        def again(rows):
            counts["again"] += len(rows)
            return forward(rows)

        counts["all"] += len(places)
        return apply(again, table, places, *rest)

    monkeypatch.setattr(memory, "_WIDTH_TO_REPAY_KEEPING", 0)
    monkeypatch.setattr(reuse, "_reuse", counting)

    compare(tmp_path, make, settings, arguments)

    assert 1 - counts["again"] / counts["all"] >= least_reused


def test_nothing_is_kept_of_a_pass_that_is_too_large():
    model, kept, ids = tiny.model(), reuse.KeptOutputs(), torch.ones(1, 9, dtype=torch.long)
    kept.clear(8)

    with patched(kept.noting(model)), kept.keeping(ids):
        model(ids)
        assert not kept._in_this_pass


def test_a_rollout_funcs_placeholders_stay_out_of_the_loss_and_idle_steps_log_an_entropy(tmp_path, monkeypatch):
    def rollout(prompts, trainer):
        completions = [[4 + row, 9, 0] for row in range(len(prompts))]
        ids = trainer.processing_class(prompts)["input_ids"]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": [[]] * len(prompts)}

    def at_first(completion_ids, trainer_state, **columns):
        return [float(ids[0] * (trainer_state.global_step == 0)) for ids in completion_ids]

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    arguments = {"rollout_func": rollout, "reward_funcs": at_first}

    ours, _ = compare(tmp_path, lora(), {}, lambda: arguments, fallbacks=["sampling"])

    first, second = logged(ours, "entropy")
    assert second == pytest.approx(first)


def test_a_subclass_that_edits_micro_batches_has_its_way_though_they_could_share_a_pass(tmp_path):
    class Silenced(hf_rlft.GRPOTrainer):
        def _prepare_inputs(self, batch):
            return (inputs := super()._prepare_inputs(batch)) | {"advantages": 0 * inputs["advantages"]}

    dataset = Dataset.from_dict({"prompt": [" ".join([*tiny.WORDS[3:] * 3, text]) for text in PROMPTS]})

    _, change = train(Silenced, [], tmp_path, lora(), ACCUMULATE, lambda: {"train_dataset": dataset})

    assert not change.any()


def test_the_length_may_be_set_in_generation_kwargs_alone(tmp_path):
    trainer = make_trainer(tmp_path, {"max_completion_length": None, "generation_kwargs": {"max_new_tokens": 3}})

    trainer.train()

    assert logged(trainer, "completions/max_length") == [3, 3]


@pytest.mark.parametrize("kind", [hf_rlft.GRPOTrainer, PPOTrainer])
def test_a_router_loss_under_a_grammar_is_the_same_on_either_path(kind, tmp_path):
    def step(**settings):
        grammar = hf_rlft.Grammar(tiny.tokenizer(), [(tiny.WORDS[3:], 2, 2)])
        settings = {"max_steps": 1, "beta": 0.0, **settings}
        trainer = make_trainer(
            tmp_path, settings, kind, model=tiny.model("mixtral", num_local_experts=4), grammar=grammar
        )
        trainer.sample_completions = lambda prompts: [[4 + row, 9, 0] for row in range(len(prompts))]
        trainer.train()
        return trained_weights(trainer)

    fast = step()

    assert_close(step(fast_path=False), fast, atol=1e-5, rtol=1e-4)
    with pytest.raises(AssertionError):
        assert_close(step(router_aux_loss_coef=0.0), fast, atol=1e-5, rtol=1e-4)

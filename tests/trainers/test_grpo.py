import json
import math

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel

import hf_rlft
from hf_rlft import Cost, Grammar, add_codebook_tokens
from hf_rlft.errors import InputError
from hf_rlft.trainers.multipliers import Multipliers
from tests import tiny
from tests.trainers.setups import DEFAULTS, PROMPTS, logged, make_trainer, odd_share

CODES = [f"<c{number}>" for number in range(4)]
LEARN = {"optim": "adamw_torch", "learning_rate": 3e-3}
HELD_OUT = Dataset.from_dict({"prompt": ["w11 w12", "w13", "w14 w15 w16"], "topic": ["a", "b", "c"]})


def with_codes(name="llama"):
    tokenizer = tiny.tokenizer()
    model = tiny.disturb(add_codebook_tokens(tiny.model(name), tokenizer, CODES))
    return {"model": model, "processing_class": tokenizer, "grammar": Grammar(tokenizer, [(CODES, 2, 6)])}


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("use_grammar", [True, False])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_reference_is_the_starting_model_with_its_token_rows(name, use_grammar, fast_path, tmp_path):
    arguments = with_codes(name) | ({} if use_grammar else {"grammar": None})
    trainer = make_trainer(tmp_path, {"beta": 0.1, "fast_path": fast_path}, **arguments)

    trainer.train()

    first, second = logged(trainer, "kl")
    assert abs(first) < 1e-9 and second > 1e-6


def test_rows_that_train_through_peft_config_leave_the_reference_alone(tmp_path):
    config = LoraConfig(r=1, lora_alpha=0, target_modules=["q_proj"], trainable_token_indices={"lm_head": [3, 4, 5]})
    trainer = make_trainer(tmp_path, {"beta": 0.1, "learning_rate": 1.0}, peft_config=config)

    trainer.train()

    assert logged(trainer, "kl")[1] > 1e-6


def test_a_model_with_added_tokens_also_trains_in_stock_trl(tmp_path):
    arguments = with_codes("gpt2")
    del arguments["grammar"]
    trainer = make_trainer(
        tmp_path, kind=trl.GRPOTrainer, reward_funcs=hf_rlft.Reward(odd_share, columns=["completion_ids"]), **arguments
    )

    trainer.train()

    assert min(logged(trainer, "grad_norm")) > 0
    assert len(logged(trainer, "rewards/odd_share/mean")) == 2


def test_it_learns_under_a_grammar_and_the_best_checkpoint_follows_compute_metrics(tmp_path):
    seen = []

    def first_code_share(completions, **columns):
        return [text.count("<c0>") / text.count("<c") for text in completions]

    def metrics(prompts, completions, completion_ids, topic):
        seen.append(sorted(topic))
        assert all(2 <= len(text.split()) <= 6 and set(text.split()) <= set(CODES) for text in completions)
        return {"share": np.mean(first_code_share(completions))}

    steps = {"eval_strategy": "steps", "eval_steps": 10, "save_strategy": "steps", "save_steps": 10, "max_steps": 30}
    best = {"eval_on_start": True, "metric_for_best_model": "share", "load_best_model_at_end": True}
    arguments = {"reward_funcs": first_code_share, "eval_dataset": HELD_OUT, "compute_metrics": metrics}
    trainer = make_trainer(tmp_path, {**LEARN, **steps, **best, "learning_rate": 1e-2}, **arguments, **with_codes())

    trainer.train()

    shares = logged(trainer, "eval_share")
    assert shares[0] < 0.5 < 0.8 < shares[-1]
    assert trainer.state.best_metric == max(shares[1:])
    assert seen == [["a"] * 4 + ["b"] * 4 + ["c"] * 4] * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_completion_length": 6}, "max_completion_length.*7 tokens"),
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams"),
        ({"generation_kwargs": {"min_new_tokens": 7}}, "min_new_tokens"),
        ({"use_transformers_continuous_batching": True}, "continuous batching"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        make_trainer(tmp_path, settings, **with_codes())


@pytest.mark.parametrize("beta", [0.0, 0.1])
def test_an_adapter_loaded_frozen_is_refused(beta, tmp_path):
    tiny.with_lora(tiny.model()).save_pretrained(tmp_path / "adapter")

    with pytest.raises(InputError, match="is_trainable=True"):
        make_trainer(tmp_path, {"beta": beta}, model=PeftModel.from_pretrained(tiny.model(), tmp_path / "adapter"))


def test_trls_own_config_and_positional_arguments_work(tmp_path):
    dataset = Dataset.from_dict({"prompt": PROMPTS})
    trainer = hf_rlft.GRPOTrainer(
        tiny.model(), odd_share, trl.GRPOConfig(tmp_path, **DEFAULTS), dataset, None, tiny.tokenizer()
    )

    assert trainer.train().global_step == 2
    assert trainer.rollouts.fallbacks == {}


def test_sampling_and_the_self_check_are_free_of_dropout_and_leave_it_on(tmp_path):
    trainer = make_trainer(tmp_path, model=tiny.model("gpt2", resid_pdrop=0.3, attn_pdrop=0.3))

    trainer.train()

    assert trainer.rollouts.fallbacks == {}
    assert all(module.training for module in trainer.model.modules())


def train_against_cost(folder, cost, steps=300, **arguments):
    """The reward is the share of odd tokens, and so is the cost: they pull straight against each other."""
    settings = {**LEARN, "learning_rate": 1e-3, "max_steps": steps, "per_device_train_batch_size": 16}
    trainer = make_trainer(folder, settings, model=tiny.model(num_hidden_layers=1), costs=[cost], **arguments)
    trainer.train()
    return np.array(logged(trainer, f"costs/{cost.name}/mean")), np.array(
        logged(trainer, f"costs/{cost.name}/multiplier")
    )


def in_thousands(**columns):
    return [1000 * share for share in odd_share(**columns)]


def often_none(**columns):
    return [None if row % 4 == 0 else share for row, share in enumerate(odd_share(**columns))]


@pytest.mark.parametrize(
    "cost",
    [pytest.param(Cost(odd_share, 0.3), marks=pytest.mark.exhaustive), Cost(in_thousands, 700), Cost(often_none, 0.2)],
    ids=lambda cost: cost.name,
)
def test_a_cost_settles_within_a_fifth_of_its_limit(cost, tmp_path, caplog):
    means, _ = train_against_cost(tmp_path, cost)

    assert np.abs(means[200:].reshape(-1, 25).mean(axis=1) / cost.limit - 1).max() < 0.2
    assert "has not met" not in caplog.text


def test_a_limit_that_cannot_be_met_is_reported_and_does_not_blow_up(tmp_path, caplog):
    def always_over(**columns):
        return [1 + share for share in odd_share(**columns)]

    means, multipliers = train_against_cost(tmp_path, Cost(always_over, 0.5, max_multiplier=2), steps=100)

    assert multipliers.max() == multipliers[-1] == 2
    assert means[-10:].mean() < means[:10].mean()
    assert caplog.text.count("out of reach") == 1
    assert "Cost 'always_over' has not met its limit of 0.5" in caplog.records[-1].message


def test_a_multiplier_that_starts_at_its_cap_is_not_called_out_of_reach(caplog):
    multipliers = Multipliers([Cost(odd_share, 0.1, initial_multiplier=2, max_multiplier=2)])

    multipliers.update(torch.tensor([[0.9], [1.0]]))

    assert multipliers.unmet_limits() and not caplog.text


def test_a_cost_that_never_applies_changes_nothing(tmp_path):
    plain = make_trainer(tmp_path)
    plain.train()
    costed = make_trainer(
        tmp_path, costs=Cost(lambda completions, **columns: [None] * len(completions), 0, name="never")
    )
    costed.train()

    torch.testing.assert_close(costed.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)
    assert logged(costed, "reward") == logged(plain, "reward")


def test_a_multiplier_moves_once_for_each_batch_of_rollouts_and_resumes_by_name(tmp_path):
    def one(completions, **columns):
        return [1.0] * len(completions)

    def trainer(costs):
        settings = {"num_iterations": 2, "max_steps": 4, "eval_strategy": "steps", "eval_steps": 1}
        return make_trainer(
            tmp_path, {**settings, "save_strategy": "steps", "save_steps": 2}, costs=costs, eval_dataset=HELD_OUT
        )

    costs = [Cost(one, 0.0, learning_rate=0.25, damping=0, relative=False), Cost(odd_share, 0.1)]
    (unbroken := trainer(costs)).train()
    stored = json.loads((tmp_path / "checkpoint-2" / "multipliers.json").read_text())
    (resumed := trainer(costs[::-1])).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))

    assert logged(unbroken, "costs/one/multiplier") == logged(resumed, "costs/one/multiplier") == [0.25, 0.5]
    assert logged(unbroken, "costs/odd_share/multiplier") == logged(resumed, "costs/odd_share/multiplier")
    assert stored["format_version"] == 1


def test_costs_need_limits_and_names_of_their_own(tmp_path):
    with pytest.raises(InputError, match="needs a limit"):
        make_trainer(tmp_path, costs=[odd_share])
    with pytest.raises(InputError, match="Give each its own"):
        make_trainer(tmp_path, costs=[Cost(odd_share, 1), Cost(odd_share, 2)])


@pytest.mark.parametrize("role", ["reward_funcs", "costs"])
def test_an_infinite_score_is_named_with_its_sample(role, tmp_path):
    def broken(prompts, **columns):
        return [math.inf if prompt == "w4" else 0.0 for prompt in prompts]

    trainer = make_trainer(
        tmp_path, {"shuffle_dataset": False}, **{role: Cost(broken, 1) if role == "costs" else broken}
    )

    with pytest.raises(InputError, match=r"'broken'.*'w4'"):
        trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)


def divides_by_zero(prompts, **columns):
    return [1 / (prompt != "w4") for prompt in prompts]


async def divides_by_zero_later(**columns):
    return divides_by_zero(**columns)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (divides_by_zero, r"'divides_by_zero' raised ZeroDivisionError.*test_grpo.py, line \d+\) on the prompt 'w4'"),
        (divides_by_zero_later, "'divides_by_zero_later' raised ZeroDivisionError.*a batch that begins with"),
        (lambda **columns: [1.0], "returned 1 scores for a batch of 8 that begins with the prompt 'w1 w2"),
        (lambda **columns: 1.0, "returned 1.0 for a batch of 8"),
    ],
)
def test_a_faulty_reward_is_named_with_its_sample(reward, message, tmp_path):
    trainer = make_trainer(tmp_path, {"shuffle_dataset": False}, reward_funcs=reward)

    with pytest.raises(InputError, match=message):
        trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)


def test_nans_are_counted_and_reported_but_none_is_not(tmp_path, caplog):
    def patchy(prompts, **columns):
        return [math.nan, None, math.nan, *range(len(prompts) - 3)]

    trainer = make_trainer(tmp_path, {"logging_steps": 2}, reward_funcs=[patchy, odd_share])
    trainer.train()

    assert (logged(trainer, "nans/patchy"), logged(trainer, "nans/odd_share")) == ([4], [])
    assert caplog.text.count("'patchy' returned NaN") == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"num_iterations": 2},
        {"steps_per_generation": 3, "per_device_train_batch_size": 4},
        # An epoch ends within an optimiser step.
        {"steps_per_generation": 1, "gradient_accumulation_steps": 4, "num_iterations": 2},
    ],
    ids=str,
)
def test_a_resume_from_any_step_of_any_epoch_is_exact(settings, tmp_path):
    def trainer():
        saving = {**LEARN, **settings, "max_steps": 9, "save_strategy": "steps", "save_steps": 1, "beta": 0.1}
        model, data = tiny.with_lora(tiny.model(), lora_dropout=0.2), Dataset.from_dict({"prompt": PROMPTS})
        return make_trainer(tmp_path, saving, model=model, train_dataset=data, costs=Cost(odd_share, 0.3))

    (unbroken := trainer()).train()

    for step in (7, 6, 3, 1):
        (resumed := trainer()).train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
        torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)


def test_a_resume_with_other_batches_samples_anew(tmp_path):
    make_trainer(tmp_path, {"max_steps": 1, "save_strategy": "steps", "gradient_accumulation_steps": 2}).train()

    resumed = make_trainer(tmp_path, {"max_steps": 2, "gradient_accumulation_steps": 4})

    assert resumed.train(resume_from_checkpoint=True).global_step == 2


def test_sampling_follows_later_changes_to_the_generation_config(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.generation_config.max_new_tokens = 3

    trainer.train()

    assert logged(trainer, "completions/max_length") == [3, 3]


def test_compute_metrics_sees_a_streamed_set(tmp_path):
    def count(prompts, **columns):
        return {"rows": len(prompts)}

    trainer = make_trainer(tmp_path, eval_dataset=HELD_OUT.to_iterable_dataset(), compute_metrics=count)

    assert trainer.evaluate()["eval_rows"] == 12

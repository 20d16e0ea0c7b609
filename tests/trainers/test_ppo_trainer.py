import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from torch.testing import assert_close

from hf_rlft import Cost, Grammar, PPOConfig, PPOTrainer
from hf_rlft.errors import InputError
from hf_rlft.trainers.sharding import trained_weights
from tests import tiny
from tests.trainers.setups import PROMPTS, logged, make_trainer

ONE_PASS = {"num_generations": 1, "num_ppo_epochs": 1, "kl_coef": 0.0}
ADAM = {"optim": "adamw_torch", "learning_rate": 3e-3, "value_learning_rate": 3e-2}


class Scripted(PPOTrainer):
    """Keeps each batch of rollouts. The first row ends at once, and the second never does."""

    def sample_completions(self, prompt_ids):
        return [[0], [3, 5, 7], *([4 + row, 5, 0] for row in range(len(prompt_ids) - 2))]

    def compute_advantages(self, *scores):
        advantages = super().compute_advantages(*scores)
        self.batches = [*getattr(self, "batches", []), {**self.rollout_batch, "advantages": advantages}]
        return advantages


def trained(folder, settings, kind=PPOTrainer, **arguments):
    trainer = make_trainer(folder, {**ONE_PASS, **settings}, kind, **arguments)
    trainer.train()
    return trainer


def test_the_first_advantages_and_loss_by_hand(tmp_path):
    settings = {"per_device_train_batch_size": 3, "max_steps": 1, "gamma": 0.5, "lam": 1.0, "whiten_advantages": False}

    trainer = trained(
        tmp_path, {**settings, "missing_eos_penalty": 5.0, "vf_coef": 2.0}, Scripted, reward_funcs=lambda **_: [1, 1, 8]
    )

    # Values start at 0, so an advantage is the last token's reward, halved for each step before it.
    expected = torch.tensor([[1.0, 0, 0], [-1, -2, -4], [2, 4, 8]])
    assert_close(trainer.batches[0]["advantages"], expected)
    assert logged(trainer, "loss") == pytest.approx([(-expected.sum() + expected.square().sum()).item() / 7], rel=1e-4)


def test_the_kl_penalty_is_charged_once_in_the_rewards(tmp_path):
    (reference := tiny.with_lora(tiny.model())).save_pretrained(tmp_path / "reference")
    model = tiny.disturb(tiny.with_lora(tiny.model()))
    settings = {"kl_coef": 0.5, "max_steps": 1, "gamma": 0.0, "whiten_advantages": False, "vf_coef": 0.0}
    settings |= {"reference_adapter": str(tmp_path / "reference"), "learning_rate": 0.0}

    trainer = trained(tmp_path, settings, Scripted, model=model, reward_funcs=lambda prompts, **_: [0] * len(prompts))

    batch = trainer.batches[0]
    ids = torch.cat([batch["prompt_ids"][1][batch["prompt_mask"][1].bool()], torch.tensor([3, 5, 7])])[None]
    mine, theirs = (own(ids).logits[0, -4:-1].log_softmax(-1)[range(3), [3, 5, 7]] for own in (model, reference))
    assert_close(batch["advantages"][1], -0.5 * (mine - theirs).detach(), atol=1e-5, rtol=0)
    # At a ratio of 1 the policy's loss is minus the mean advantage. A KL term of its own would add to that.
    assert logged(trainer, "loss")[0] == pytest.approx(0.5 * logged(trainer, "kl")[0], rel=1e-3)
    assert abs(logged(trainer, "kl")[0]) > 1e-3


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_either_path_and_any_accumulation_take_the_same_steps(name, tmp_path):
    def weights(**settings):
        settings = {"max_steps": 3, "num_ppo_epochs": 2, "kl_coef": 0.1, "value_learning_rate": 1.0, **settings}
        trainer = trained(tmp_path, settings, Scripted, model=tiny.with_lora(tiny.model(name)))
        assert bool(trainer.rollouts.fallbacks) == ("fast_path" in settings) and trainer.value_head.weight.any()
        return trained_weights(trainer)

    fast = weights()

    assert_close(weights(fast_path=False), fast, atol=1e-5, rtol=1e-3)
    assert_close(weights(per_device_train_batch_size=2, gradient_accumulation_steps=4), fast, atol=1e-5, rtol=1e-3)


def test_held_out_reward_rises_and_the_critic_explains_it(tmp_path):
    def first_is_odd(prompts, completion_ids, **columns):
        # Some prompts pay more whatever follows, which only a critic can tell from luck.
        return [ids[0] % 2 + ("w1" in text.split()) for text, ids in zip(prompts, completion_ids, strict=True)]

    grammar = Grammar(tiny.tokenizer(), [(tiny.WORDS[3:], 4, 4)])
    settings = {**ADAM, "max_steps": 40, "num_ppo_epochs": 2, "per_device_train_batch_size": 24, "eval_on_start": True}
    settings |= {
        "eval_strategy": "steps",
        "eval_steps": 40,
        "per_device_eval_batch_size": 32,
        "learning_rate": 1e-2,
        "value_learning_rate": 0.03,
    }
    held_out = Dataset.from_dict({"prompt": [f"w{a} w{b}" for a in range(10, 18) for b in range(22, 26)]})

    trainer = trained(tmp_path, settings, reward_funcs=first_is_odd, grammar=grammar, eval_dataset=held_out)

    before, after = logged(trainer, "eval_reward")
    assert after > before + 0.2
    assert logged(trainer, "explained_variance")[-1] > 0.2


def test_a_cost_is_pushed_towards_its_limit_with_one_completion_for_a_prompt(tmp_path):
    cost = Cost(lambda completion_ids, **_: [len(ids) for ids in completion_ids], 3, name="length")
    settings = {**ADAM, "learning_rate": 1e-3, "max_steps": 40, "per_device_train_batch_size": 24}

    trainer = trained(tmp_path, settings, costs=cost)

    lengths = logged(trainer, "costs/length/mean")
    assert lengths[0] > 6 and sum(lengths[-5:]) / 5 < 4.5


@pytest.mark.parametrize("adapt", [tiny.with_lora, lambda model: model], ids=["adapter", "whole"])
def test_a_resume_restores_the_value_head_and_ends_as_an_unbroken_run(adapt, tmp_path):
    settings = {**ONE_PASS, **ADAM, "num_ppo_epochs": 2, "max_steps": 5, "save_strategy": "steps", "save_steps": 3}
    unbroken = trained(tmp_path, settings, model=adapt(tiny.model()))
    resumed = make_trainer(tmp_path, settings, PPOTrainer, model=adapt(tiny.model()))

    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    resumed.save_model(str(tmp_path / "final"))

    assert_close(trained_weights(resumed), trained_weights(unbroken), atol=0, rtol=0)
    assert_close(load_file(tmp_path / "final/value_head.safetensors"), dict(unbroken.value_head.state_dict()))


def test_the_old_names_and_grpos_are_one_setting(tmp_path):
    common = {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "per_device_train_batch_size": 3}
    old = PPOConfig(**common, kl_coef=0.1, cliprange=0.3, num_ppo_epochs=2, response_length=len(PROMPTS))

    assert (old.beta, old.epsilon, old.num_iterations, old.max_completion_length) == (0.1, 0.3, 2, len(PROMPTS))
    assert (PPOConfig(**common, beta=0.0).kl_coef, PPOConfig(**common).kl_coef) == (0.0, 0.05)
    assert type(old.num_generations) is int
    with pytest.raises(InputError, match="one setting"):
        PPOConfig(**common, kl_coef=0.1, beta=0.2)

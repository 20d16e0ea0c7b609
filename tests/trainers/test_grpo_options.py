"""What `GRPOTrainer` does beyond TRL for rewards, references and encoder-decoders."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from hf_rlft import Cost, GRPOTrainer, Reward, add_codebook_tokens
from hf_rlft.errors import InputError
from hf_rlft.trainers.multipliers import Multipliers
from tests import tiny
from tests.trainers.setups import PROMPTS, logged, make_trainer, odd_share


@pytest.mark.parametrize(
    ("reset", "misses", "total_misses"),
    [
        ("never", [2, 2, 0, 0], [2, 4, 4, 4]),
        ("counters", [2, 2, 0, 0], [2, 4, 0, 0]),
        ("scores", [2] * 4, [2, 4, 2, 4]),
    ],
)
def test_a_cache_is_logged_for_each_interval_and_in_total(reset, misses, total_misses, tmp_path):
    # Two epochs of two steps, each of two prompts with four completions.
    reward = Reward(lambda prompts: [len(text) for text in prompts], name="size", columns=["prompts"])
    data = Dataset.from_dict({"prompt": PROMPTS[:4]})
    trainer = make_trainer(
        tmp_path, {"max_steps": 4, "reset_reward_cache": reset}, reward_funcs=reward, train_dataset=data
    )

    trainer.train()

    assert logged(trainer, "cache/size/misses") == misses
    assert logged(trainer, "cache/size/total_misses") == total_misses
    assert logged(trainer, "cache/size/hit_rate") == [1 - count / 8 for count in misses]
    assert logged(trainer, "cache/size/size") == ([2, 4, 2, 4] if reset == "scores" else [2, 4, 4, 4])


def test_a_reward_normalised_in_its_group_trains_the_same_in_any_unit(tmp_path):
    def weights(scale, kind):
        def length(completion_ids, **columns):
            return [scale * sum(ids) for ids in completion_ids]

        trainer = make_trainer(
            tmp_path, {"reward_normalization": ["none", kind], "max_steps": 1}, reward_funcs=[odd_share, length]
        )
        trainer.train()
        return trainer.model.lm_head.weight

    assert torch.allclose(weights(1, "group"), weights(1000, "group"), atol=1e-5)
    assert not torch.allclose(weights(1, "group"), weights(1, "none"), atol=1e-3)


def with_codes(disturbance, rank=4):
    tokenizer = tiny.tokenizer()
    model = add_codebook_tokens(
        tiny.model(), tokenizer, ["<a>", "<b>"], LoraConfig(r=rank, target_modules="all-linear")
    )
    torch.manual_seed(disturbance)
    return tiny.disturb(model), tokenizer


def test_the_kl_term_is_to_the_chosen_reference(tmp_path):
    def first_kl(reference):
        with_codes(*reference)[0].save_pretrained(tmp_path / "reference")
        model, tokenizer = with_codes(0)
        settings = {"beta": 0.1, "max_steps": 1, "reference_adapter": str(tmp_path / "reference")}
        (trainer := make_trainer(tmp_path, settings, model=model, processing_class=tokenizer)).train()
        rows = trainer.model.get_input_embeddings().token_adapter.trainable_tokens_delta["ref"]
        assert torch.equal(
            rows, with_codes(*reference)[0].get_input_embeddings().token_adapter.trainable_tokens_delta["default"]
        )
        return logged(trainer, "kl")[0]

    assert first_kl([0]) == pytest.approx(0, abs=1e-8)
    assert first_kl([1]) > 1e-3
    with pytest.raises(InputError, match="rank"):
        first_kl([0, 2])


@pytest.mark.parametrize(("hinge", "expected"), [(False, 0.0), (True, 0.015)])
def test_under_the_hinge_rows_below_the_limit_do_not_pay_for_those_above(hinge, expected):
    cost = Cost(odd_share, 0.3, initial_multiplier=0.01, learning_rate=0.1, damping=0, relative=False, hinge=hinge)

    (multipliers := Multipliers([cost])).update(torch.tensor([[0.0], [0.4]]))

    assert multipliers.values.item() == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("name", ["flan", "bart"])
def test_an_encoder_decoder_takes_the_same_step_on_either_path(name, tmp_path):
    class Scripted(GRPOTrainer):
        def sample_completions(self, prompt_ids):
            assert len(super().sample_completions(prompt_ids)) == len(prompt_ids)
            return [[3 + row, *range(5, 5 + row), 0] for row in range(len(prompt_ids))]

    def step(fast_path):
        model = tiny.model(name, **{"flan": {"dropout_rate": 0.3}, "bart": {"dropout": 0.3}}[name])
        # As a summarizer's checkpoint does.
        model.generation_config.update(num_beams=4, no_repeat_ngram_size=3, min_length=5)
        model.save_pretrained(tmp_path / "base")
        # As facebook/bart-base does, it names a class with no head.
        config = tmp_path / "base/config.json"
        config.write_text(config.read_text().replace("BartForConditionalGeneration", "BartModel"))
        settings = {"fast_path": fast_path, "beta": 0.1, "disable_dropout": True}
        (trainer := make_trainer(tmp_path, settings, Scripted, model=str(tmp_path / "base"))).train()
        assert (
            bool(trainer.rollouts.fallbacks) != fast_path and logged(trainer, "kl")[0] < 1e-8 < logged(trainer, "kl")[1]
        )
        return torch.cat(
            [(a - b).flatten() for a, b in zip(trainer.model.parameters(), model.parameters(), strict=True)]
        )

    fast, slow = step(True), step(False)

    assert (fast - slow).norm() < 1e-3 * slow.norm()


def test_an_encoder_decoder_learns_and_refuses_what_only_trl_could_sample(tmp_path):
    settings = {"max_steps": 20, "optim": "adamw_torch", "learning_rate": 1e-2, "per_device_train_batch_size": 16}
    (trainer := make_trainer(tmp_path, settings, model=tiny.model("t5"))).train()

    assert sum(logged(trainer, "reward")[-3:]) / 3 > 0.85
    with pytest.raises(InputError, match="num_beams"):
        make_trainer(tmp_path, {"generation_kwargs": {"num_beams": 2}}, model=tiny.model("t5"))

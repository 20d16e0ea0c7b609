"""Whatever stops a completion ends it there, and only a completion that was cut off counts as truncated."""

import pytest
import torch
import transformers
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models

from hf_rlft import Grammar, GRPOTrainer, PPOTrainer
from hf_rlft.errors import InputError
from tests import tiny
from tests.trainers.setups import logged, make_trainer

LETTERS = ["<eos>", "<pad>", "<unk>", *"abcdefghijklmnopqrstuvwxyz.,!"]
A, B, C = 3, 4, 5
LENGTH = 6
# Only these are sampled, so that every way of ending shows in one batch.
SUPPRESSED = [token for token in range(len(LETTERS)) if token not in (tiny.EOS, A, B, C)]
PATHS = {
    "fast": ("llama", {}),
    "trl": ("llama", {"fast_path": False}),
    "seq2seq": ("t5", {}),
    "plain": ("t5", {"fast_path": False}),
}


def letters():
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(LETTERS)}, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>")


def rollouts(folder, path, given, stored=None, kind=GRPOTrainer, **settings):
    """Take a step. Return the completions that the reward saw, and the trainer."""
    seen = []

    def reward(completion_ids, **columns):
        seen.extend(completion_ids)
        return [0.0] * len(completion_ids)

    name, of_path = PATHS[path]
    model = tiny.model(name)
    torch.nn.init.zeros_(model.get_output_embeddings().weight)
    model.generation_config.update(**stored or {})
    settings = {"mask_truncated_completions": True, "generation_kwargs": {"suppress_tokens": SUPPRESSED, **given}} | {
        **{"max_steps": 1, "max_completion_length": LENGTH, "per_device_train_batch_size": 48, **of_path, **settings}
    }
    data = Dataset.from_dict({"prompt": ["x", "yz"] * 24})
    trainer = make_trainer(
        folder, settings, kind, model=model, reward_funcs=reward, processing_class=letters(), train_dataset=data
    )
    trainer.train()
    return seen, trainer


def check(completions, trainer, endings):
    def has_ended(ids):
        return any(ids[-len(ending) :] == ending for ending in endings)

    assert not any(has_ended(ids[:length]) for ids in completions for length in range(1, len(ids)))
    assert all(any(ids[-len(ending) :] == ending for ids in completions) for ending in endings)
    counted = [len(ids) * has_ended(ids) for ids in completions]
    assert trainer.rollout_batch["completion_mask"].sum(dim=1).tolist() == counted
    assert trainer.rollout_batch["num_items_in_batch"] == sum(counted)
    assert logged(trainer, "completions/clipped_ratio") == [pytest.approx(counted.count(0) / len(counted))]
    mean = sum(counted) / sum(map(bool, counted))
    assert logged(trainer, "completions/mean_terminated_length") == [pytest.approx(mean)]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("place", ["given", "stored"])
def test_end_tokens_and_stop_strings_end_a_completion(path, place, tmp_path):
    stops = {"eos_token_id": [tiny.EOS, C], "stop_strings": ["ab"]}

    completions, trainer = rollouts(tmp_path, path, *((stops, {}) if place == "given" else ({}, stops)))

    check(completions, trainer, [[tiny.EOS], [C], [A, B]])
    assert bool(trainer.rollouts.fallbacks) == (path in ("trl", "plain"))


def test_an_end_token_that_is_given_alone_adds_to_the_models(tmp_path):
    check(*rollouts(tmp_path, "trl", {"eos_token_id": C}), [[tiny.EOS], [C]])


def test_a_forced_end_is_a_truncation_and_is_not_trained_on(tmp_path):
    completions, trainer = rollouts(tmp_path, "trl", {"forced_eos_token_id": tiny.EOS})

    check(completions, trainer, [[tiny.EOS]])
    assert max(map(len, completions)) == LENGTH - 1


def test_a_sampled_pad_is_no_end(tmp_path):
    suppressed = [token for token in SUPPRESSED if token != tiny.PAD] + [B, C]
    completions, trainer = rollouts(tmp_path, "fast", {"suppress_tokens": suppressed}, max_completion_length=2)

    check(completions, trainer, [[tiny.EOS]])


@pytest.mark.parametrize("path", PATHS)
def test_running_out_of_time_truncates(path, tmp_path):
    completions, trainer = rollouts(tmp_path, path, {"max_time": 1e-9})

    check(completions, trainer, [[tiny.EOS]])
    assert set(map(len, completions)) == {1}


def test_ppo_penalises_only_the_completions_that_no_stop_ended(tmp_path):
    settings = {"missing_eos_penalty": 1.0, "kl_coef": 0.0, "lam": 1.0, "mask_truncated_completions": False}
    completions, trainer = rollouts(
        tmp_path, "fast", {"eos_token_id": [tiny.EOS, C]}, None, PPOTrainer, max_completion_length=2, **settings
    )

    returns = trainer.rollout_batch["own_returns"][:, 0]
    assert returns.tolist() == [0 if ids[-1] in (tiny.EOS, C) else -1 for ids in completions]


@pytest.mark.parametrize("given", [{"stop_strings": "ab"}, {"max_time": 1.0}, {"eos_token_id": [tiny.EOS, A]}], ids=str)
def test_nothing_may_stop_a_grammar_early(given, tmp_path):
    grammar = Grammar(letters(), [([A, B], 1, 3)])

    with pytest.raises(InputError, match="grammar cannot be enforced"):
        make_trainer(tmp_path, {"generation_kwargs": given}, processing_class=letters(), grammar=grammar)

"""Encoder-decoders, and models that steer their own inputs: the fast path against the plain one and the model."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch.testing import assert_close

from hf_rlft import Grammar
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts import plain, scoring
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.rollouts.settings import SamplingSettings, ScoringSettings
from hf_rlft.rollouts.support import causal_lm
from tests import tiny
from tests.rollouts.samplers import as_batch, sample_fast, sample_plain
from tests.rollouts.test_fast_path import CPU, PROMPTS, assert_scores_agree, batches

LONG = [*PROMPTS, [7, 8] * 20, [7, 8] * 20, *([number, 7] for number in range(10, 20))]


class RunningSum(nn.Module):
    """Depends on the prompt and on every token so far, so a row or a position that is mixed up shows."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, generator=torch.Generator().manual_seed(0)))

    def forward(self, rows):
        total = (rows.prompt_ids * rows.prompt_mask).sum(dim=1, keepdim=True) + rows.completion_ids.cumsum(dim=1)
        return total.sin()[..., None] * self.weight


@cache
def make(name):
    kind, *extras = name.split("+")
    model = tiny.with_lora(tiny.model(kind)) if "lora" in extras else tiny.model(kind)
    if "steering" in extras:
        causal_lm(model).steering = RunningSum(64 if "head" in extras else 32)
    return model


MODELS = [*tiny.SEQ2SEQ, "t5+lora+steering", "bart+steering+head", "gpt2+steering+head", "llama+lora+steering"]


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=6)
@given(batches())
def test_scores_and_gradients_are_the_plain_paths(name, rows):
    assert_scores_agree(make(name), rows, None, ScoringSettings(0.7))


@pytest.mark.parametrize("name", tiny.SEQ2SEQ)
def test_scores_are_the_models_own_loss_on_each_row_alone(name):
    model, completions = make(name), [row[:5][::-1] for row in LONG]

    scores = scoring.score(model, model, RolloutBatch.from_lists(LONG, completions, CPU), None, ScoringSettings())

    for prompt, completion, own in zip(LONG, completions, scores.log_probs, strict=True):
        loss = model(input_ids=torch.tensor([prompt]), labels=torch.tensor([completion])).loss
        assert_close(-own.sum() / len(completion), loss, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_greedy_completions_are_generates_and_the_likeliest_under_scoring(name):
    model = make(name)
    how = SamplingSettings(12, [0, 5, 11, 25, 7, 19], tiny.PAD, do_sample=False, repetition_penalty=4.0)

    completions = sample_fast(causal_lm(model), LONG, None, how, 0)
    unpenalised = sample_fast(causal_lm(model), LONG, None, SamplingSettings(6, [0], tiny.PAD, do_sample=False), 0)
    rows = RolloutBatch.from_lists(LONG, unpenalised, CPU)

    assert completions == sample_plain(model, LONG, None, how, 0)
    assert plain.score(model, rows, None, ScoringSettings()).is_top1[rows.completion_mask].all()
    assert (rollouts := Rollouts(model, None)).is_fast("sampling", as_batch(LONG)) and not rollouts.fallbacks


def test_rows_that_end_early_leave_the_others_as_they_would_be():
    model, ending = make("t5+lora+steering"), list(range(0, 32, 5))

    whole = sample_fast(causal_lm(model), LONG, None, SamplingSettings(12, [99], tiny.PAD, temperature=3.0), 0)
    ended = sample_fast(causal_lm(model), LONG, None, SamplingSettings(12, ending, tiny.PAD, temperature=3.0), 0)

    assert len(set(map(len, ended))) > 3
    assert ended == [long[: len(short)] for long, short in zip(whole, ended, strict=True)]


def test_a_source_is_encoded_and_projected_once_for_its_group():
    model, seen = tiny.model("t5"), []
    for layer in (model.encoder.final_layer_norm, model.decoder.block[0].layer[1].EncDecAttention.k):
        layer.register_forward_hook(lambda module, args, output: seen.append(len(output)))
    prompts = [[3, 4, 5]] * 4 + [[6, 7]] * 4

    completions = sample_fast(model, prompts, None, SamplingSettings(5, [99], tiny.PAD), 0)
    scoring.score(model, model, RolloutBatch.from_lists(prompts, completions, CPU), None, ScoringSettings())

    assert seen == [2] * 4


def test_activation_checkpointing_and_a_grammar_change_nothing():
    model, grammar = tiny.model("flan").train(), Grammar(tiny.tokenizer(), ["w0", (["w1", "w2", "w3"], 1, 4)])
    model.activation_checkpointing_enable()
    how = SamplingSettings(grammar.max_length, [tiny.EOS], tiny.PAD)

    for sample in (sample_fast, sample_plain):
        completions = sample(model, LONG, grammar, how, 0)
        assert all(row[0] == 3 and row[-1] == tiny.EOS for row in completions)
        assert_scores_agree(model, RolloutBatch.from_lists(LONG, completions, CPU), grammar, ScoringSettings())

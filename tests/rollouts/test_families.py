"""Hybrids, vision towers, sinks and prefix trees on the fast path, against the plain one."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts import attention, mixers, scoring
from hf_rlft.rollouts.backbone import backbone_of
from hf_rlft.rollouts.packing import pack_rollouts
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.rollouts.settings import SamplingSettings, ScoringSettings
from tests import families, tiny
from tests.rollouts.samplers import as_batch, sample_plain
from tests.rollouts.test_fast_path import CPU, assert_scores_agree, tokens

SYSTEM = list(range(3, 15))
PROMPTS = [[*SYSTEM, 20, 21, 22]] * 3 + [[*SYSTEM, 25, 26, 27, 28, 29]] * 2 + [SYSTEM, [9, 8, 7], [5]]
made = cache(lambda name: families.model(name).eval())


@st.composite
def trees(draw):
    """Each prompt continues a prefix of an earlier one."""
    prompts = [draw(st.lists(tokens, min_size=1, max_size=24))]
    for _ in range(draw(st.integers(0, 4))):
        earlier = draw(st.sampled_from(prompts))
        prompts.append(earlier[: max(1, len(earlier) - draw(st.integers(0, 6)))] + draw(st.lists(tokens, max_size=14)))
    rows = draw(st.lists(st.tuples(st.sampled_from(prompts), st.lists(tokens, max_size=6)), min_size=1, max_size=6))
    return RolloutBatch.from_lists(*zip(*rows, (prompts[-1], [3, 4]), strict=True), CPU)


@settings(max_examples=100)
@given(trees(), st.booleans())
def test_a_tree_holds_every_row_whole(rows, count_padding):
    packing, ends = pack_rollouts(rows, count_padding, read_last=True)

    for end, prompt, completion in zip(ends, rows.prompts(), rows.completions(), strict=True):
        start = rows.prompt_ids.size(1) - len(prompt) if count_padding else 0
        assert packing.input_ids[0, end.path].tolist() == prompt + completion
        assert packing.position_ids[0, end.path].tolist() == list(range(start, start + end.end))


@pytest.mark.parametrize("name", ["gemma3_text", "gpt_oss", "olmo_hybrid", "lfm2", "nemotron_h", "jamba"])
@settings(max_examples=6)
@given(trees())
def test_scores_and_gradients_over_a_tree_are_the_plain_paths(name, rows):
    assert_scores_agree(made(name), rows, None, ScoringSettings())


@pytest.mark.parametrize(
    ("name", "changes", "hands_on_state"),
    [
        *((name, {}, True) for name in ("qwen3_5", "lfm2", "falcon_h1", "mamba2", "gpt_oss", "gemma4", "deepseek_v3")),
        ("phi3", families.LONG_ROPE, True),
        ("llama", families.DYNAMIC_ROPE, True),
        ("jamba", {}, False),
    ],
)
def test_greedy_completions_are_generates(name, changes, hands_on_state):
    model = families.model(name, **changes).eval()
    rollouts, how = Rollouts(model, None), SamplingSettings(10, [0, 5, 11], tiny.PAD, do_sample=False, min_new_tokens=2)

    completions = rollouts.sample(PROMPTS, how, 0)

    assert completions == sample_plain(families.model(name, **changes), PROMPTS, None, how, 0)
    assert rollouts.fallbacks == {}
    assert backbone_of(model).hands_on_state == hands_on_state != rollouts.sampler.uses_own_cache


def test_a_prefix_common_to_prompts_of_any_lengths_is_read_once():
    model, read = tiny.model(), []
    prompts = [[3 + place % 20 for place in range(235)] + [25 + row] * (10 + row) for row in range(4)]
    rollouts = Rollouts(model, None)
    assert rollouts.is_fast("scoring", as_batch(prompts))
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: read.append(inputs[0].numel()))

    completions = rollouts.sample(prompts * 2, SamplingSettings(1, [tiny.EOS], tiny.PAD), 0)
    rows = RolloutBatch.from_lists(prompts * 2, completions, CPU)
    rollouts.score(model, model, rows, ScoringSettings(count_padding=True))

    assert read == [235 + 10 + 11 + 12 + 13] * 2


def test_a_mixer_whose_state_has_no_gradient_is_given_whole_rows(monkeypatch):
    update = mixers.MixerState.update_recurrent_state
    monkeypatch.setattr(mixers.MixerState, "update_recurrent_state", lambda self, x, *a: update(self, x.detach(), *a))
    model = families.model("mamba2")

    assert not backbone_of(model).hands_on_state
    assert_scores_agree(model, RolloutBatch.from_lists(PROMPTS, PROMPTS, CPU), None, ScoringSettings())


@pytest.mark.parametrize("name", ["llama", "gemma3"])
@pytest.mark.parametrize("spread", [0.05, 0.2])
def test_in_bf16_the_self_check_passes_the_right_mask_and_catches_one_that_is_off_by_one(name, spread, monkeypatch):
    def fallbacks():
        rollouts = Rollouts(tiny.model(name, initializer_range=spread).bfloat16(), None)
        rollouts.is_fast("scoring", as_batch(PROMPTS))
        return rollouts.fallbacks | rollouts.partial_fallbacks

    def hiding_itself(self, queries, keys):
        return hides(self, queries, keys) | ((queries == keys) & (keys > 0))

    assert fallbacks() == {}
    hides = attention.LayerSettings.hides
    monkeypatch.setattr(attention.LayerSettings, "hides", hiding_itself)
    monkeypatch.setattr(attention.LayerSettings, "is_local", lambda self, width: True)
    assert "off by" in fallbacks()["scoring"]


def test_only_what_leads_to_a_needed_token_is_read():
    model, read = tiny.model(), []
    rows = RolloutBatch.from_lists([[3, 4], [5, 6, 7], [5, 6, 7]], [[8, 9, 10, 11]] * 3, CPU)
    needed = torch.tensor([[0, 0, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]]).bool()
    whole = scoring.score(model, model, rows, None, ScoringSettings()).log_probs
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: read.append(inputs[0].numel()))

    some = scoring.score(model, model, rows, None, ScoringSettings(needed=needed)).log_probs

    torch.testing.assert_close(some, whole * needed)
    assert read == [3 + 2]

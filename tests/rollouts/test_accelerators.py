"""Sampling as an accelerator needs it: static shapes, no wait at each token, and steps that a graph can replay."""

import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_rlft import Grammar
from hf_rlft.compat.patching import patched
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts import graphs
from hf_rlft.rollouts.decoding import History
from hf_rlft.rollouts.graphs import CapturedStep
from hf_rlft.rollouts.layers import decoding_layers
from hf_rlft.rollouts.sampling import Sampler, Turn
from hf_rlft.rollouts.settings import Guidance, SamplingSettings
from hf_rlft.rollouts.support import causal_lm
from tests import families, tiny
from tests.rollouts.test_fast_path import with_codes
from tests.tokens import tokenizers_of_text as texts

# Two groups with long prompts of different lengths, so that prefixes are shared and padded, and one row by itself.
PROMPTS = [[*range(3, 30)] * 4] * 4 + [[*range(29, 3, -1)] * 3] * 4 + [[5, 6]]
KINDS = ["llama", "gpt2", "gemma2", "mistral", "qwen3_5_text"]
GREEDY = SamplingSettings(36, [99], tiny.PAD, do_sample=False, repetition_penalty=1.2)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **(kwargs or {}))
        assert all(isinstance(part, torch.Tensor | None) for part in tree_leaves(output)), f"{operation} waits"
        self.calls.append((operation, args, kwargs or {}, output))
        return output

    def replay(self):
        for operation, args, kwargs, output in self.calls:
            for old, new in zip(tree_leaves(output), tree_leaves(operation(*args, **kwargs)), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapedStep(CapturedStep):
    """As a CUDA graph does, it runs the recorded operations on the recorded memory, and none of the Python."""

    recordings = 0

    def rehearse(self, run):
        return run(), False

    def record(self, run):
        TapedStep.recordings += 1
        with Tape() as tape:
            return run(), tape.replay


def lm_of(name):
    if name in tiny.CONFIGS | tiny.SEQ2SEQ:
        return causal_lm(tiny.with_lora(tiny.model(name)))
    return families.model(name)


def sample(lm, prompts, settings=GREEDY, grammar=None, turn=None, **options):
    batch = RolloutBatch.from_prompts(prompts, lm.device)
    return Sampler(lm, grammar, **options).sample(batch, settings, 0, turn=turn).completions()


def two_turns(lm, **options):
    # Rows end at other times, on both sides of a wait for the device.
    first = sample(lm, PROMPTS, turn=(turn := Turn(History(), budgets=[3, 36, 9, 5, 20, 1, 2, 34, 7])), **options)
    turn.budgets = [4] * len(PROMPTS)
    prompts = [[*prompt, *written, 9, 8] for prompt, written in zip(PROMPTS, first, strict=True)]
    return first, sample(lm, prompts, turn=turn, **options), turn.scores.cpu()


@pytest.mark.parametrize("name", [*KINDS, "gpt_oss"])
def test_replaying_a_recorded_step_gives_the_same_completions_through_two_turns(name):
    lm, TapedStep.recordings = lm_of(name), 0

    *found, scores = two_turns(lm, capture=TapedStep)

    *expected, expected_scores = two_turns(lm)
    assert found == expected
    assert_close(scores, expected_scores, atol=1e-4, rtol=1e-4)
    # Once in each turn, and again each time that the rows are halved.
    assert 2 <= TapedStep.recordings <= 2 * 4


def test_a_recorded_step_does_not_keep_its_decoders_cache_until_a_collection(monkeypatch):
    made, make = [], Sampler.decoder
    monkeypatch.setattr(Sampler, "decoder", lambda *args: made.append(weakref.ref(new := make(*args))) or new)

    with graphs._without_collection():
        sample(lm_of("llama"), [[4, 5]], SamplingSettings(4, [99], tiny.PAD), capture=TapedStep)

        assert [decoder() for decoder in made] == [None]


def test_a_step_is_recorded_again_when_the_cache_grows(monkeypatch):
    for name in ("_GROWTH", "_STATIC_GROWTH"):
        monkeypatch.setattr(f"hf_rlft.rollouts.decoding.{name}", 8)
    lm, settings, TapedStep.recordings = lm_of("llama"), SamplingSettings(20, [99], tiny.PAD), 0

    assert sample(lm, [[4, 5], [6]], settings, capture=TapedStep) == sample(lm, [[4, 5], [6]], settings)
    assert TapedStep.recordings == 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*KINDS[1:], "t5"])
def test_an_accelerator_writes_what_a_cpu_does(name, device):
    *expected, expected_scores = two_turns(lm := lm_of(name))

    *found, scores = two_turns(lm.to(device))

    assert found == expected
    assert_close(scores, expected_scores, atol=2e-3, rtol=2e-3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", [*KINDS, "waits"])
def test_a_cuda_graph_writes_what_plain_steps_do_and_a_model_that_waits_goes_without(name, device, monkeypatch):
    monkeypatch.setattr(graphs, "_LATEST_GRAPHS", {})
    lm = lm_of("llama" if name == "waits" else name).to(device)
    if name == "waits":
        lm.model.norm.register_forward_hook(lambda module, inputs, output: output * bool(output.any()))

    assert two_turns(lm, capture=CapturedStep)[:2] == two_turns(lm)[:2]
    assert bool(graphs._LATEST_GRAPHS) != (name == "waits")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_graphs_that_take_turns_for_guidance_keep_their_results_and_use_their_memory_again(device):
    lm, batch = lm_of("llama").to(device), RolloutBatch.from_prompts(PROMPTS, device)
    guidance = [Guidance(2.0, [[7]] * len(PROMPTS)), Guidance(3.0, [[8, 9]] * len(PROMPTS))]
    expected, reserved = Sampler(lm).sample(batch, GREEDY, 0, guidance).completions(), []

    for _ in range(6):
        assert Sampler(lm, capture=CapturedStep).sample(batch, GREEDY, 0, guidance).completions() == expected
        reserved.append(torch.cuda.memory_reserved())

    assert reserved[-1] == reserved[2]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "qwen3_5_text", "t5", "bart", "added tokens"])
def test_sampling_waits_for_the_device_at_most_once_in_16_tokens(name, device, host_waits):
    lm, tokenizer = causal_lm(with_codes("qwen3")[0]) if name == "added tokens" else lm_of(name), tiny.tokenizer()
    lm.to(device)

    def count_waits(length):
        grammar = Grammar(tokenizer, [(range(3, 20), length - 1, length - 1)]) if name == "added tokens" else None
        filters = {"top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}
        settings = SamplingSettings(length, [tiny.EOS], tiny.PAD, min_new_tokens=0 if grammar else length, **filters)
        with host_waits() as waits:
            assert len(sample(lm, PROMPTS[2:6], settings, grammar, Turn())[0]) == length
        return waits

    count_waits(2)
    extra = count_waits(35) - count_waits(3)
    assert extra.total() <= 32 / 16, extra


@pytest.mark.gpu
def test_a_bf16_lora_layer_samples_as_pefts_does_in_fewer_operations(device):
    lm = causal_lm(tiny.with_lora(tiny.model().bfloat16())).to(device).eval()
    layer, rows = lm.model.layers[0].mlp.up_proj, torch.randn(4, 1, 32).to(device, torch.bfloat16)
    torch.nn.init.normal_(layer.lora_B["default"].weight)

    with torch.no_grad():
        with Tape() as pefts:
            expected = layer(rows)
        with patched(decoding_layers(lm, fold_adapters=False)), Tape() as ours:
            found = layer(rows)

        assert (found - expected).float().norm() < 0.02 * (expected - layer.base_layer(rows)).float().norm()
    assert sum(not call[0].is_view for call in ours.calls) < sum(not call[0].is_view for call in pefts.calls)


@pytest.mark.gpu
def test_a_grammar_over_text_is_followed_on_an_accelerator(device):
    lm, grammar = texts.model("byte-level"), Grammar.from_regex(texts.tokenizer("byte-level"), "([a-z]+ is good, ){3}")
    settings = SamplingSettings(30, [tiny.EOS], tiny.PAD, do_sample=False)
    expected = sample(lm, PROMPTS, settings, grammar)

    assert sample(lm.to(device), PROMPTS, settings, grammar) == expected


@pytest.mark.gpu
def test_an_accelerator_draws_by_the_probabilities_and_reports_nan(device):
    lm, settings = tiny.model().to(device), SamplingSettings(1, [tiny.EOS], tiny.PAD, top_k=3)
    top = lm(torch.tensor([[4, 5]], device=device)).logits[0, -1].detach().cpu().topk(3)

    drawn = sample(lm, [[4, 5]] * 4000, settings)

    shares = torch.tensor([drawn.count([token]) / 4000 for token in top.indices.tolist()])
    assert_close(shares, top.values.softmax(0), atol=0.03, rtol=0)
    lm.lm_head.weight.data[9] = torch.nan
    with pytest.raises(RuntimeError, match="NaN"):
        sample(lm, [[4, 5]], SamplingSettings(3, [tiny.EOS], tiny.PAD))

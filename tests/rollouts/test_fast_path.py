"""The fast path against the plain one."""

import copy
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from hf_rlft import Grammar, add_codebook_tokens
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts import head, plain, scoring
from hf_rlft.rollouts.layers import decoding_layers
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.rollouts.products import HalfCopies, linear_for_few_rows, widened_linear
from hf_rlft.rollouts.sampling import Sampler
from hf_rlft.rollouts.settings import Guidance, SamplingSettings, ScoringSettings
from hf_rlft.rollouts.support import causal_lm
from tests import families, tiny
from tests.rollouts.samplers import as_batch, sample_fast, sample_plain

CPU = torch.device("cpu")
PROMPTS = [[3, 4, 5, 6, 7, 8, 9]] * 3 + [[9, 8]] + [[3, 4, 5, 6, 7, 8, 9], [5], [9, 8]]
tokens = st.integers(3, 31)


@cache
def adapted(name):
    return tiny.with_lora(tiny.model(name))


@st.composite
def batches(draw):
    prompts = draw(st.lists(st.lists(tokens, min_size=1, max_size=12), min_size=1, max_size=3))
    rows = draw(st.lists(st.tuples(st.sampled_from(prompts), st.lists(tokens, max_size=9)), min_size=1, max_size=6))
    return RolloutBatch.from_lists(*zip(*rows, (prompts[0], [3]), strict=True), CPU)


def scores_and_gradients(score, model, with_entropy):
    model.zero_grad()
    scores = score()
    weights = torch.linspace(-1, 2, scores.log_probs.numel()).view_as(scores.log_probs)
    ((scores.log_probs + (scores.entropies if with_entropy else 0)) * weights).sum().backward()
    return (
        scores.log_probs,
        scores.entropies,
        torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]),
    )


def assert_scores_agree(model, rows, grammar, how):
    fast = scores_and_gradients(
        lambda: scoring.score(model, causal_lm(model), rows, grammar, how), model, how.entropy_gradient
    )
    slow = scores_and_gradients(lambda: plain.score(model, rows, grammar, how), model, how.entropy_gradient)
    assert_close(fast[:2], slow[:2], atol=1e-4, rtol=0)
    assert (fast[2] - slow[2]).norm() <= 1e-4 * slow[2].norm()


@pytest.mark.parametrize("name", tiny.FAST)
@settings(max_examples=12)
@given(batches(), st.booleans(), st.booleans())
def test_scores_and_gradients_are_the_plain_paths(name, rows, count_padding, entropy_gradient):
    assert_scores_agree(adapted(name), rows, None, ScoringSettings(0.7, count_padding, entropy_gradient))


@pytest.mark.parametrize("model", [tiny.model("phi"), adapted("llama")], ids=["trained head", "frozen head"])
def test_the_head_gives_the_same_in_small_chunks(model, monkeypatch):
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 3 * len(tiny.WORDS))

    assert_scores_agree(model, RolloutBatch.from_lists(PROMPTS, PROMPTS[::-1], CPU), None, ScoringSettings())


@pytest.mark.parametrize("name", ["phi", "cohere", "gemma2"])
def test_the_head_gives_the_same_by_blocks_of_the_vocabulary(name, monkeypatch):
    monkeypatch.setattr(head, "_BLOCK", 5)
    monkeypatch.setattr(head, "_BLOCK_ROWS", 7)
    model, rows, how = adapted(name), RolloutBatch.from_lists(PROMPTS, PROMPTS[::-1], CPU), ScoringSettings(0.7)

    assert_scores_agree(model, rows, None, how)
    with torch.no_grad():
        assert_close(scoring.score(model, causal_lm(model), rows, None, how), plain.score(model, rows, None, how))


@pytest.mark.parametrize("name", ["phi", "gemma3", "gpt2"])
def test_greedy_completions_from_half_copies_are_generates(name):
    model, halves = tiny.model(name).bfloat16().float(), HalfCopies()
    targets = ["c_attn"] if name == "gpt2" else ["q_proj", "v_proj", "up_proj"]
    model, how = tiny.with_lora(model, target_modules=targets), SamplingSettings(12, [0], tiny.PAD, do_sample=False)

    for _ in range(2):
        completions = Sampler(causal_lm(model), halves=halves).sample(as_batch(PROMPTS), how, 0).completions()
        assert completions == sample_plain(model, PROMPTS, None, how, 0)
        tiny.disturb(model)


@pytest.mark.parametrize("fold_adapters", [False, True])
@pytest.mark.parametrize("name", tiny.FAST)
def test_greedy_completions_are_generates(name, fold_adapters):
    model = adapted(name)
    # Many end tokens, so that rows finish at different times.
    how = SamplingSettings(40, [0, 5, 11, 25], tiny.PAD, do_sample=False, repetition_penalty=1.5, min_new_tokens=2)
    prompts = PROMPTS + [[number, 7] for number in range(10, 20)]
    weights = copy.deepcopy(model.state_dict())

    completions = sample_fast(causal_lm(model), prompts, None, how, 0, fold_adapters)

    assert completions == sample_plain(model, prompts, None, how, 0)
    assert len(set(map(len, completions))) > 1
    assert_close(model.state_dict(), weights, atol=0, rtol=0)


def with_codes(name):
    tokenizer, codes = tiny.tokenizer(), [f"<c{number}>" for number in range(6)]
    model = tiny.disturb(add_codebook_tokens(tiny.model(name), tokenizer, [*codes, "</m>"]))
    return model, Grammar(tokenizer, ["w0", (codes, 2, 7), "</m>"])


@pytest.mark.parametrize("name", ["gpt2", "llama", "phi", "gemma2"])
def test_added_tokens_under_a_grammar_are_sampled_and_scored_as_on_the_plain_path(name):
    model, grammar = with_codes(name)
    greedy = SamplingSettings(grammar.max_length, [tiny.EOS], tiny.PAD, do_sample=False)
    random = SamplingSettings(grammar.max_length, [tiny.EOS], tiny.PAD)

    assert sample_fast(causal_lm(model), PROMPTS, grammar, greedy, 0, True) == sample_plain(
        model, PROMPTS, grammar, greedy, 0
    )
    for sample in (sample_fast, sample_plain):
        completions = sample(causal_lm(model), PROMPTS, grammar, random, 0)
        assert all(row[0] == 3 and row[-2:] == [38, tiny.EOS] and 5 <= len(row) <= 10 for row in completions)
        assert_scores_agree(
            model, RolloutBatch.from_lists(PROMPTS, completions, CPU), grammar, ScoringSettings(0.8, False, True)
        )


def test_completions_are_drawn_with_the_probabilities_that_are_trained():
    model, tokenizer = adapted("gpt2"), tiny.tokenizer()
    grammar = Grammar(tokenizer, [(["w1", "w2"], 1, 2)])
    every = [[4, 0], [5, 0], [4, 4, 0], [4, 5, 0], [5, 4, 0], [5, 5, 0]]
    rows = RolloutBatch.from_lists([[7, 8]] * 6, every, CPU)
    trained = scoring.score(model, causal_lm(model), rows, grammar, ScoringSettings(1.5)).log_probs.sum(dim=1).exp()

    how = SamplingSettings(3, [tiny.EOS], tiny.PAD, temperature=1.5)
    drawn = sample_fast(causal_lm(model), [[7, 8]] * 4000 + [[3, 4, 5, 6]], grammar, how, 0)[:-1]

    assert trained.sum().item() == pytest.approx(1)
    assert_close(torch.tensor([drawn.count(row) / len(drawn) for row in every]), trained, atol=0.025, rtol=0)


def test_the_model_reads_each_prompt_once_and_no_padding_or_finished_row():
    model, read = tiny.model(), []
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: read.append(inputs[0].numel()))

    completions = sample_fast(model, PROMPTS, None, SamplingSettings(12, [0, 5, 6, 7], tiny.PAD), 0)
    in_sampling = sum(read)
    scoring.score(model, model, RolloutBatch.from_lists(PROMPTS, completions, CPU), None, ScoringSettings())

    assert in_sampling == read[-1] == 7 + 2 + 1 + sum(len(row) - 1 for row in completions)


@given(st.integers(1, 70), st.integers(1, 100), st.booleans())
def test_the_product_for_few_rows_is_a_linear_layers(rows, outputs, has_bias):
    layer, inputs = torch.nn.Linear(5, outputs, has_bias).requires_grad_(False), torch.randn(rows, 5)

    assert_close(linear_for_few_rows(layer.weight, layer.bias)(inputs), layer(inputs))


@pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="needs FBGEMM")
def test_a_half_copy_is_made_only_of_what_it_holds_exactly_and_follows_a_merge():
    halves, layer, inputs = HalfCopies(), torch.nn.Linear(40, 70).requires_grad_(False), torch.randn(3, 40)
    assert halves.product([layer.weight], layer.bias) is None

    for scale in (1, 2):
        layer.weight.data.copy_(scale * layer.weight.bfloat16())
        assert_close(halves.product([layer.weight], layer.bias)(inputs), layer(inputs), atol=1e-6, rtol=1e-6)
    assert halves.product([layer.weight.requires_grad_()], layer.bias) is None


def test_a_widened_product_is_the_bf16_one_to_within_a_rounding():
    layer, inputs = torch.nn.Linear(40, 70).bfloat16(), torch.randn(2, 30, 40).bfloat16().requires_grad_()

    def trace(outputs):
        return outputs, *torch.autograd.grad(outputs.float().sin().sum(), [inputs, layer.bias])

    assert_close(trace(widened_linear(layer, inputs)), trace(layer(inputs)), atol=0.01, rtol=0.01)


def test_adapters_are_folded_in_only_in_fp32():
    def folded(model):
        return len(list(decoding_layers(causal_lm(model), fold_adapters=True)))

    assert folded(adapted("llama")) == 14
    assert folded(tiny.with_lora(tiny.model().to(torch.bfloat16))) == 0
    with torch.autocast("cpu"):
        assert folded(adapted("llama")) == 0


def test_an_adapters_dropout_still_acts_in_the_update():
    model, rows = tiny.with_lora(tiny.model(), lora_dropout=0.5).train(), RolloutBatch.from_lists(PROMPTS, PROMPTS, CPU)

    first, second = (scoring.score(model, causal_lm(model), rows, None, ScoringSettings()).log_probs for _ in range(2))

    assert not torch.allclose(first, second)


@pytest.mark.parametrize("name", tiny.FAST)
def test_common_models_pass_the_self_check(name):
    rollouts = Rollouts(adapted(name), None, fold_adapters=True)

    assert rollouts.is_fast("sampling", as_batch(PROMPTS))
    assert rollouts.fallbacks == {}


def scales_its_logits_unannounced():
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda module, inputs, output: 1.1 * output)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (scales_its_logits_unannounced, "off by"),
        (lambda: families.model("bert"), "not plainly causal"),
    ],
)
def test_other_models_fall_back_and_say_why_once(make, reason, caplog):
    model, rows = make(), RolloutBatch.from_lists(PROMPTS, PROMPTS, CPU)
    rollouts, how = Rollouts(model, None), SamplingSettings(4, [tiny.EOS], tiny.PAD)

    for _ in range(2):
        assert rollouts.sample(PROMPTS, how, 3) == sample_plain(model, PROMPTS, None, how, 3)
        assert_close(
            rollouts.score(model, model, rows, ScoringSettings()), plain.score(model, rows, None, ScoringSettings())
        )

    assert reason in rollouts.fallbacks["scoring"]
    assert caplog.text.count("scoring:") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", tiny.FAST)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_passes_on_an_accelerator(name, dtype, device):
    rollouts = Rollouts(tiny.with_lora(tiny.model(name).to(dtype)).to(device), None)

    assert len(rollouts.sample(PROMPTS, SamplingSettings(8, [tiny.EOS], tiny.PAD), 0)) == len(PROMPTS)
    assert rollouts.fallbacks == {}


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("with_grammar", [False, True])
def test_guidance_gives_what_transformers_own_does(name, with_grammar):
    model, settings = adapted(name), SamplingSettings(9, [tiny.EOS], tiny.PAD, do_sample=False)
    grammar = Grammar(tiny.tokenizer(), [(tiny.WORDS[3:9], 1, 7), "w20"]) if with_grammar else None

    def fast(prompts, guidance=()):
        return sample_fast(causal_lm(model), prompts, grammar, settings, 0, guidance=guidance)

    guidance = [Guidance(2.0, PROMPTS[::-1]), Guidance(3.0, [[7, 3]] * len(PROMPTS))]
    guided = fast(PROMPTS, guidance)

    assert guided == sample_plain(model, PROMPTS, grammar, settings, 0, guidance=guidance) != fast(PROMPTS)
    assert fast(PROMPTS, [Guidance(0.0, PROMPTS[::-1])]) == fast(PROMPTS[::-1])

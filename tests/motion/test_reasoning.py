import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig

from hf_rlft.errors import InputError
from hf_rlft.motion import rewards
from hf_rlft.motion.configs import ChainConfig
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.evaluation.captions import bleu, bleu_counts
from hf_rlft.motion.extensions import describe
from hf_rlft.motion.modeling.language import Layout, is_valid, read_codes, split_reasoning
from hf_rlft.motion.modeling.lm import MotionLM, untrained_base
from hf_rlft.motion.modeling.vqvae import MotionVQVAE, MotionVQVAEConfig
from hf_rlft.motion.pipeline import search
from hf_rlft.motion.rewards import cider
from hf_rlft.motion.trainer.examples import check_codes, read_records
from tests import tiny
from tests.motion.clips import splits

CODES = [3, 1, 4, 1]
LINE = {"caption": "a jump", "motion_tokens": CODES}
LAYOUTS = [Layout("t2m", 6), Layout("m2t", 0, 5), Layout("m2t", 6, 5)]


@pytest.fixture(scope="module")
def policy():
    torch.manual_seed(0)
    vqvae = MotionVQVAE(MotionVQVAEConfig(hidden_size=8, codebook_size=8, codebook_dim=4))
    vqvae.quantizer.codebook.normal_()
    adapter = LoraConfig(r=2, target_modules="all-linear")
    return MotionLM.from_base(*untrained_base(["a jump", "it rises"]), vqvae, adapter, "{caption}")


def laid_out(policy, layout):
    return replace(policy, layout=layout, prompt_template="{caption}" if layout.task == "t2m" else "{motion}")


def read(folder, *lines, task="t2m"):
    (folder / "cot.jsonl").write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
    return read_records(folder / "cot.jsonl", task)


def test_the_task_filter_keeps_lines_with_no_task_and_a_null_score_gives_way_to_the_next(tmp_path):
    lines = [
        {**LINE, "task": "m2t"},
        {**LINE, "task": "T2M", "sample_weight": None, "reward": 2, "advantage": 3},
        "",
        {"Caption": " a jump ", "motion_tokens": "3 1 4 1", "reasoning": "up", "advantage": -1},
        {**LINE, "sample_weight": 0, "reward": 2},
        LINE,
    ]

    records = read(tmp_path, *lines)

    assert [record.score for record in records] == [2, -1, 0, None]
    assert (records[1].caption, records[1].codes, records[1].reasoning) == ("a jump", CODES, "up")
    assert len(read(tmp_path, *lines, task="m2t")) == 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "not JSON"),
        ([1], "object"),
        ({"motion_tokens": CODES}, "caption"),
        ({**LINE, "motion_tokens": []}, "has 0 codes"),
        ({**LINE, "motion_tokens": "1 2 x 4"}, "whole numbers"),
        ({**LINE, "task": "t2t"}, "task"),
        ({**LINE, "reasoning": "up \ud83d"}, "half of a character"),
        ({**LINE, "reward": "high"}, "reward"),
        ({**LINE, "motion_tokens": [1, 2, 3, 8]}, "VQ-VAE"),
        ({**LINE, "codebook": "another"}, "VQ-VAE"),
    ],
)
def test_a_wrong_line_is_named(line, message, policy, tmp_path):
    with pytest.raises(InputError, match=f"cot.jsonl, line 2.*{message}"):
        check_codes(read(tmp_path, LINE, line), policy.vqvae)


def test_an_example_teaches_the_codes_own_tokens_and_every_closing_tag_with_a_weight_for_each_part(policy):
    model = laid_out(policy, LAYOUTS[0])

    example = model.example("a jump", CODES, "it rises", weights=(0.5, 2.0))

    tokens = model.tokenizer.convert_ids_to_tokens(example["input_ids"])
    parts = {w: [t for t, own in zip(tokens, example["token_weights"], strict=True) if own == w] for w in (0, 0.5, 2)}
    assert parts[0] == model.tokenizer.tokenize(model.prompt("a jump")) == ["Ġa", "Ġjump", "<think>"]
    assert parts[0.5] == ["Ġit", "Ġrises", "</think>", "<answer>", "<Motion>"]
    assert parts[2] == [*(f"<Motion_{code}>" for code in CODES), "</Motion>", "</answer>", "<eos>"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_is_taught_follows_the_grammar_and_what_is_sampled_parses(layout, policy):
    model = laid_out(policy, layout)
    taught = torch.tensor([[token for token in model.example("a jump", CODES, "it rises")["labels"] if token >= 0]])

    model.grammar.trace(taught, torch.ones_like(taught))
    samples = model.sample(["a jump" if layout.task == "t2m" else CODES] * 8, seed=0)

    assert model.grammar.max_length == layout.max_completion_length
    reasoning, answer = split_reasoning(model.tokenizer.decode(taught[0], skip_special_tokens=True))
    assert reasoning == ("it rises" if layout.max_reasoning_length else "")
    assert read_codes(answer) == CODES if layout.task == "t2m" else answer == "a jump"
    assert all(is_valid(text, 8) if layout.task == "t2m" else text.endswith("</answer>") for text in samples)


@given(st.text("ab <>/", max_size=8), st.text("ab ", max_size=8))
def test_the_reasoning_never_holds_the_answer(reasoning, answer):
    assert split_reasoning("".join(LAYOUTS[2].completion(reasoning, answer))) == (reasoning.strip(), answer.strip())
    assert read_codes("".join(LAYOUTS[0].completion(f"{reasoning}<Motion_7>", CODES))) == CODES


def test_text_rewards_read_only_their_own_parts_and_an_empty_one_scores_zero(tmp_path):
    coherence = rewards.Coherence(model=tiny.save_nli(tmp_path / "nli"))
    semantic = rewards.Semantic(model=tiny.save_encoder(tmp_path / "encoder"))
    texts = [
        "".join(LAYOUTS[2].completion(*parts)) for parts in [("it rises", "a jump"), ("", "a jump"), ("it rises", "")]
    ]

    assert coherence(texts, texts) == pytest.approx([*coherence.entailment(["it rises"], ["a jump"]), 0, 0])
    half = (1 + semantic.similarity(["a jump"], ["x"])[0]) / 2
    assert semantic(texts, texts, captions=[["a jump"], ["a jump", "x"], ["x"]]) == pytest.approx(
        [1, half, 0], abs=1e-5
    )


def test_templated_reasoning_says_what_the_joints_do():
    clips = splits()["train"]
    said = {own[0]: describe(clip) for own, clip in zip(clips["captions"], iter_features(clips), strict=True)}
    one_handed = {
        text: side for text in said for side in ("left", "right") if f"{side} hand" in text or f"{side} arm" in text
    }

    assert one_handed and all(f"the {side} hand" in said[text] for text, side in one_handed.items())
    assert any("walks forward" in text for text in said.values()) and any("in place" in text for text in said.values())


def test_chain_of_motion_refines_the_best_reasoning_and_keeps_the_best_of_all_rounds(monkeypatch):
    rounds, asked = iter([["b1", "c5", "d2", "e3"], ["f4", "g0", "h1", "i9"]]), []

    def sample(subjects, seed, temperature, drafts, **options):
        asked.append((subjects, drafts))
        return [f"{text[0]}</think><answer>{text[1]}</answer>" for text in next(rounds)]

    def reward(prompts, completions, codes):
        return [float(split_reasoning(text)[1]) for text in completions]

    monkeypatch.setattr(search, "build_scorer", lambda *_: reward)
    model = SimpleNamespace(
        layout=LAYOUTS[2], sample=sample, prompt=str, vqvae=SimpleNamespace(device="cpu", config=None, normalize=None)
    )

    model.require_reward_encoder = None

    best = search.ChainOfMotion(model, ChainConfig(True, candidates=2)).sample([[1], [2]], seed=0)

    assert [split_reasoning(text) for text in best] == [("c", "5"), ("i", "9")]
    assert asked == [([[1], [1], [2], [2]], [""] * 4), ([[1], [1], [2], [2]], ["c", "c", "e", "e"])]
    with pytest.raises(InputError, match="right answer"):
        search.ChainOfMotion(model, ChainConfig(True, chain_rewards={"semantic": 1}))


def test_bleu_by_hand():
    counts = bleu_counts(["The cat, the cat.", "a b c d"], [["the cat sat", "a cat"], ["a b c d e f"]])

    # Matches are clipped: 2 + 4 of 8 words. The nearest references have 3 + 6 words.
    assert bleu(counts, 1) == pytest.approx(6 / 8 * np.exp(1 - 9 / 8))
    assert bleu(counts, 4) == pytest.approx((6 / 8 * 4 / 6 * 2 / 4 * 1 / 2) ** 0.25 * np.exp(1 - 9 / 8))


def test_cider_by_hand():
    references = [["a b c d"], ["a f g h"], ["a j"]]

    scores = cider(["a b c d", "a", "j j"], references)

    # "a" is in every clip, so weighs nothing. A repeated word is clipped: half a cosine, in one of four orders.
    assert scores == pytest.approx([10, 0, 10 * 0.5 / 4])
    assert rewards.Consensus(references)([""], ["x</think><answer>j j</answer>"], captions=[["a j"]]) == [scores[2]]
    assert cider(["j", "", ""], references[::-1])[0] == pytest.approx(10 / 4 * np.exp(-1 / 72))

"""The bots, and that their cached and shared passes agree with one plain pass."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hf_rlft.dialog import DialogBots
from hf_rlft.dialog.data.tokens import ANSWERER, QUESTIONER, UNKNOWN, first_rounds, join_turns, pad, split_turns
from hf_rlft.dialog.evaluation.answers import OptionScorer, answer_rank, score_by_likelihood
from hf_rlft.dialog.modeling.language_model import pretrained_lm_config
from hf_rlft.dialog.modeling.play import play
from hf_rlft.errors import InputError
from hf_rlft.tokens.text import learn_tokenizer
from tests import tiny
from tests.dialog.worlds import ROUNDS, bots_and_corpus, splits

ROWS = range(6)
SEEDS = [(7, row) for row in ROWS]


def starts(corpus):
    return [first_rounds(corpus.dialogs[row], row % 2) for row in ROWS]


def plain_score(bots, dialog, regions, number, option):
    turns = [*split_turns(dialog)[: 2 * number + 2], option]
    return bots(pad([join_turns(turns)], "cpu"), regions).log_probs[0, -len(option) - 1 :].sum().item()


@pytest.mark.parametrize("shared_lm", [False, True])
def test_games_are_the_same_in_a_batch_alone_and_with_the_history_read_again(shared_lm):
    bots, corpus = bots_and_corpus(shared_lm=shared_lm, max_turn_tokens=20)

    games = play(bots, starts(corpus), corpus.regions(ROWS), 2 * ROUNDS, SEEDS)

    assert len(set(map(len, games))) > 2 and max(map(len, games)) > 80, "rows must end apart, and the cache must grow"
    for row in (0, 5):
        assert play(bots, [starts(corpus)[row]], corpus.regions([row]), 2 * ROUNDS, [SEEDS[row]]) == [games[row]]
    greedy, reread = play(bots, starts(corpus), corpus.regions(ROWS), 4), starts(corpus)
    for turn in range(1, 5):
        reread = play(bots, reread, corpus.regions(ROWS), turn)
    assert greedy == reread


def test_self_play_reads_each_token_once():
    bots, corpus = bots_and_corpus()
    read = []
    bots.questioner.lm.body.register_forward_pre_hook(lambda module, inputs: read.extend(inputs[0][0].tolist()))

    (game,) = play(bots, starts(corpus)[:1], corpus.regions([0]), 2 * ROUNDS)

    assert read == game[:-1]


def test_the_policy_that_is_scored_is_the_one_that_played():
    bots, corpus = bots_and_corpus(max_turn_tokens=2)
    count, regions, start = 1500, corpus.regions([0]), first_rounds(corpus.dialogs[0], 1)
    asked = join_turns(split_turns(corpus.dialogs[0])[:4])

    for begun in (start, asked):
        seeds = [(row,) for row in range(count)]
        turn = len(split_turns(begun))
        games = play(bots, [begun] * count, regions.expand(count, -1, -1), turn, seeds, temperature=0.4)

        ((likeliest, times),) = Counter(map(tuple, games)).most_common(1)
        whole = list(likeliest) + [ANSWERER] * (turn % 2)
        log_probs = bots(pad([whole], "cpu"), regions, torch.tensor([1]), temperature=0.4).log_probs
        chance = log_probs[0, len(begun) : len(likeliest)].sum().exp().item()
        assert times / count == pytest.approx(chance, abs=4 * math.sqrt(chance / count))
        assert all(1 <= len(said) <= 2 and UNKNOWN not in said for *_, said in map(split_turns, games))


def test_only_the_answer_depends_on_the_image_and_attention_not_on_that_answer():
    bots, corpus = bots_and_corpus()
    turns, regions = split_turns(corpus.dialogs[0])[:3], corpus.regions([0, 1])

    output = bots(pad([join_turns(turns), join_turns(turns)], "cpu"), regions)
    answered_otherwise = bots(pad([join_turns([*turns[:2], turns[1]])], "cpu"), regions[:1])

    by_turn = output.layout.by_turn(output.log_probs)
    assert by_turn[0, 1] == by_turn[1, 1] and abs(by_turn[0, 2] - by_turn[1, 2]) > 1e-3
    assert_close(output.guesses[0], output.guesses[1])
    assert_close(answered_otherwise.attention[0], output.attention[0])


@pytest.mark.parametrize("feature_head", ["state", "words"])
def test_padded_regions_and_longer_neighbours_change_nothing(feature_head):
    bots, corpus = bots_and_corpus(feature_head=feature_head)
    short, regions = first_rounds(corpus.dialogs[0], 1), corpus.regions([0])
    padded = torch.nn.functional.pad(corpus.regions([0, 1]), (0, 0, 0, 3))

    alone, beside = bots(pad([short], "cpu"), regions), bots(pad([short, corpus.dialogs[1]], "cpu"), padded)

    assert_close(beside.log_probs[0].sum(), alone.log_probs[0].sum())
    assert_close(beside.guesses[0, [0, 1, -1]], alone.guesses[0, [0, 1, 1]])
    assert_close(beside.attention[0, 0, : regions.size(1)], alone.attention[0, 0])
    assert not beside.attention[0, :, regions.size(1) :].any()


def test_a_missing_answer_is_not_imitated():
    bots, corpus = bots_and_corpus()
    turns = split_turns(corpus.dialogs[0])
    turns[2] = []

    output = bots(pad([join_turns(turns)], "cpu"), corpus.regions([0]))

    assert (output.layout.by_turn(output.log_probs)[0] < 0).tolist() == [False, True, False] + [True] * 8


def test_the_word_head_gains_nothing_from_a_repeat_or_fillers_and_tells_yes_from_no():
    bots, _ = bots_and_corpus(feature_head="words")
    head, encode = bots.questioner.head, bots.vocabulary.encode
    head.weight[-ROUNDS:] = 0
    talk = ["a picture", "is there a cat", "yes", "is the cat in the picture", "yes it is", "is there a cat", "no"]

    (guesses,) = head([join_turns(encode(talk))])
    (denied,) = head([join_turns(encode([*talk[:2], "no"]))])

    assert (guesses.diff(dim=0).abs().sum(dim=1) > 0).tolist() == [True, False, True]
    assert not torch.allclose(denied[1], guesses[1])


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", "opt"])
def test_a_pretrained_lm_starts_both_bots_and_its_tree_of_options_scores_as_plain_passes(kind, tmp_path):
    texts = [text for row in splits()["train"] for text in [row["caption"], *row["questions"], *row["answers"]]]
    (tokenizer := learn_tokenizer(texts, lowercase=True)).save_pretrained(tmp_path / "lm")
    tiny.model(kind, vocab_size=len(tokenizer)).save_pretrained(tmp_path / "lm")
    bots, corpus = bots_and_corpus(model_name_or_path=str(tmp_path / "lm"))
    bots.save_pretrained(tmp_path / "bots")
    options = bots.vocabulary.encode(["yes", "yes it is", "yes it", "no", "yes", "yes zebra"])
    rounds, regions = [1, 1, 1, 1, 2, 0], corpus.regions([0, 1])

    scorer = OptionScorer(DialogBots.from_pretrained(tmp_path / "bots"), corpus.dialogs[0], regions)
    scorer(options[:2], [3, 3])

    plain = [
        [plain_score(bots, corpus.dialogs[0], own[None], *pair) for pair in zip(rounds, options, strict=True)]
        for own in regions
    ]
    shares = np.array([option.count(UNKNOWN) for option in options]) * math.log(bots.vocabulary.num_unknown)
    assert shares[-1] and scorer(options, rounds) == pytest.approx(np.array(plain) - shares, abs=1e-3)
    assert bots.lm_of(QUESTIONER) is not bots.lm_of(ANSWERER) and bots.config.lm["vocab_size"] < len(tokenizer)
    assert not any(str(tmp_path) in path.read_text() for path in (tmp_path / "bots").rglob("*.json"))


def test_skipping_hopeless_options_changes_no_rank():
    bots, corpus = bots_and_corpus()
    # Keen to stop, so that some first tokens are less likely than a whole answer.
    bots.answerer.lm.body.final_layer_norm.bias.data += 2
    bots.answerer.lm.head.weight.data[ANSWERER] = 1
    skipped = 0

    for place, scores in enumerate(score_by_likelihood(bots, corpus, 4, seed=0)):
        row, scorer = corpus.rows[place], OptionScorer(bots, corpus.dialogs[place], corpus.regions([place]))
        for number, (seen, shuffled) in scores.items():
            options = bots.vocabulary.encode(row["options"][number])
            (whole,) = scorer(options, [number] * len(options))
            assert answer_rank(seen, row["gt_index"][number]) == answer_rank(whole, row["gt_index"][number])
            assert not np.allclose(seen, shuffled)
            skipped += (abs(seen - whole) > 1e-3).sum()
    assert skipped


@pytest.mark.parametrize(
    ("kind", "layers", "message"), [("t5", 1, "causal"), ("bloom", 1, "ALiBi"), ("gpt2", 3, "has 2")]
)
def test_an_lm_that_cannot_work_is_refused(kind, layers, message, tmp_path):
    tiny.model(kind).config.save_pretrained(tmp_path)

    with pytest.raises(InputError, match=message):
        pretrained_lm_config(str(tmp_path), layers)

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_rlft.summarization import Controls, make_scorer
from hf_rlft.summarization.data.text import find_open_words, repeated_trigram_share
from hf_rlft.summarization.rewards import (
    breaks,
    copies,
    copying_blame,
    fault_finders,
    padding,
    repeats,
    tokens_at_fault,
)
from hf_rlft.tokens.text import learn_tokenizer

CHAT = "Ada: I will be hiking at 5.\nBenjamin: Take water!"
padded = partial(padding, {"will"}, CHAT)


def test_open_words_are_the_common_ones_that_never_end_a_sentence():
    references = ["Ada walks to the park. Ben walks."] * 50 + ["Rare words end here."]

    assert find_open_words(references) == ["ada", "ben", "the", "to"]


@pytest.mark.parametrize(
    ("marked", "find"),
    [
        ("Ada will come. Ben said Ada will ^come!", repeats),
        ("a a a - ^a ^a", repeats),
        ("Ada goes to the park. Ben stays at home.", partial(breaks, {"the"})),
        ("Ada goes to the^. Ben stays at home.", partial(breaks, {"the"})),
        ("Ada goes to the park. Ben^.", partial(breaks, {"the"})),
        ("Ada goes to the park^", partial(breaks, {"the"})),
        ("J. K. Lee comes at 5 p.m. tomorrow.", partial(breaks, {"the"})),
        ("Ada - ^will ^come, so Ben ^stays. Will", partial(copies, "ben stays and ada will come")),
        ("come will Ada", partial(copies, "ada will come")),
        ("^", partial(breaks, {"the"})),
        ("Nothing here is so.", padded),
        ("Ada is hiking. Benjamin ^will ^be ^glad.", padded),
        ("Ada is hiking. She ^is ^HIKING. She takes a bottle.", padded),
        ("Ada is hiking. It is at 5. It ^is ^at ^5.", padded),
    ],
)
def test_a_fault_is_found_at_its_own_character(marked, find):
    marks = [place for place, character in enumerate(marked) if character == "^"]

    assert find(marked.replace("^", "")) == [place - earlier for earlier, place in enumerate(marks)]


@given(st.lists(st.sampled_from(["a", "B", "b,", "-", "\n"]), max_size=14).map(" ".join))
def test_words_are_blamed_just_when_the_cost_counts_a_repeat(text):
    assert bool(repeats(text)) == bool(repeated_trigram_share(text))


def test_blame_falls_on_the_token_that_wrote_the_fault_and_a_missing_stop_on_the_end():
    texts = ["we go home we go home", "we go to the."]
    tokenizer = learn_tokenizer(texts * 20, lowercase=False)
    rows = [[*tokenizer(text, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id] for text in texts]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=-1)
    finders = fault_finders(Controls([], open_words=["the"]), ["repeated_trigrams", "fragments", "unfinished"])

    faults = tokens_at_fault(tokenizer, ids, ids >= 0, [{}, {}], finders)

    blamed = [(row, kind, tokenizer.decode(rows[row][t]).strip()) for row, t, kind in faults.nonzero().tolist()]
    assert blamed == [(0, 0, "home"), (0, 1, tokenizer.eos_token), (1, 1, ".")]
    assert faults[0, :, 0].argmax() == len(rows[0]) - 2


@pytest.mark.parametrize(("asked", "blame"), [(0, -0.25), (1, 0), (2, 0.25), (None, 0)])
def test_copying_is_credited_or_blamed_towards_the_requested_bin(asked, blame):
    # Runs of 2 and 1 in four words: a density of 1.25, which is the middle bin.
    text, documents = "we go far home", ["we go home", "nothing alike"]
    tokenizer = learn_tokenizer([text] * 20, lowercase=False)
    ids = tokenizer([text] * 2, add_special_tokens=False, return_tensors="pt")["input_ids"]
    rows = [{"document": document, "abstractiveness": asked} for document in documents]
    finders = fault_finders(Controls(["abstractiveness"], density_edges=[1, 2]), ["abstractiveness"])

    faults = tokens_at_fault(tokenizer, ids, ids >= 0, rows, finders)

    assert faults[..., 0].tolist() == [[0, blame, 0, 0], [0, 0, 0, 0]]


@given(st.lists(st.sampled_from(["Ada", "will", "water.", "glad.", "5", "\n"]), max_size=10).map(" ".join))
def test_words_are_blamed_just_when_the_cost_finds_filler(text):
    controls = Controls([], open_words=["will"])
    cost, (find,) = make_scorer("filler", controls), fault_finders(controls, ["filler"])

    assert cost([CHAT], [text], document=[CHAT]) == [bool(padded(text))]
    assert find(text, {"document": CHAT}) == dict.fromkeys(padded(text), 1)


def test_a_copied_phrase_earns_no_credit_once_it_is_a_repeat():
    controls, row = Controls(["abstractiveness"], density_edges=[9]), {"document": "a b c", "abstractiveness": 0}

    assert sorted(copying_blame(controls, "a b c a b c", row)) == [2, 4, 8]

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_rlft.summarization.faults import breaks, find_open_words, repeats, tokens_at_fault
from hf_rlft.summarization.text import repeated_trigram_share
from hf_rlft.tokens.untrained import learn_tokenizer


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
        ("^", partial(breaks, {"the"})),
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

    faults = tokens_at_fault(tokenizer, ids, ids >= 0, [repeats, partial(breaks, {"the"})])

    blamed = [(row, kind, tokenizer.decode(rows[row][t]).strip()) for row, t, kind in faults.nonzero().tolist()]
    assert blamed == [(0, 0, "home"), (0, 1, tokenizer.eos_token), (1, 1, ".")]
    assert faults[0, :, 0].argmax() == len(rows[0]) - 2

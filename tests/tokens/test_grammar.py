import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_rlft import Grammar
from hf_rlft.errors import InputError
from tests import tiny

TOKENIZER = tiny.tokenizer()
GRAMMAR = Grammar(TOKENIZER, ["w0", (["w1", "w2"], 1, 2), (["w3"], 0, 1), (["w0", "w4"], 1, 1)])


def accepts(words):
    ids = torch.tensor([TOKENIZER.convert_tokens_to_ids([f"w{word}" for word in words] + ["<eos>"])])
    try:
        GRAMMAR.trace(ids, torch.ones_like(ids))
    except InputError:
        return False
    return True


@settings(max_examples=150)
@given(st.from_regex(r"0?[12]{0,3}3{0,2}[045]{0,2}", fullmatch=True))
def test_a_grammar_accepts_what_its_regular_expression_does(words):
    assert accepts(words) == bool(re.fullmatch("0[12]{1,2}3?[04]", words))


def test_the_allowed_tokens_follow_the_counts():
    ids = torch.tensor([TOKENIZER.convert_tokens_to_ids(["w0", "w1", "w2", "w4", "<eos>"])])

    _, states = GRAMMAR.trace(ids, torch.ones_like(ids))

    allowed = [" ".join(TOKENIZER.convert_ids_to_tokens(GRAMMAR.token_ids[row])) for row in GRAMMAR.allowed(states[0])]
    assert allowed == ["w0", "w1 w2", "w0 w1 w2 w3 w4", "w0 w3 w4", "<eos>"]
    assert GRAMMAR.max_length == 6


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (["nope"], "cannot write 'nope'"),
        ([(["w1 w2"], 1, 2)], "'w1 w2' is not one token"),
        ([999], "999 is not one token"),
        ([(["w1"], 3, 2)], "least ≤ most"),
        ([["w1", "w2"]], r"\(tokens, least, most\)"),
        ([(["w1", "w2"], 1, 3), "w2"], "parts 1 and 2 share tokens"),
        (["w1", "<eos>"], "end-of-sequence"),
        ([], "list of parts"),
    ],
)
def test_a_grammar_that_cannot_work_is_refused(parts, message):
    with pytest.raises(InputError, match=message):
        Grammar(TOKENIZER, parts)


@pytest.mark.parametrize(
    "parts",
    [
        {"w1": "w2", "w3": {}},
        {"w1", "w2"},
        b"\x05\x06",
        5,
        [None],
        [True],
        [{"tokens": ["w1"], "least": 1, "most": 2}],
        [({"w1": "w2"}, 1, 2)],
        [([3.7], 1, 2)],
        [(b"\x05", 1, 2)],
        [(None, 1, 2)],
    ],
    ids=lambda parts: type(parts).__name__,
)
def test_what_is_not_a_list_of_parts_is_refused(parts):
    with pytest.raises(InputError, match="part"):
        Grammar(tiny.tokenizer(), parts)


def test_a_run_takes_its_tokens_from_any_collection():
    for tokens in ({"w1", "w2"}, range(4, 6), torch.tensor([4, 5]), {"w1": 4, "w2": 5}):
        assert Grammar(tiny.tokenizer(), [(tokens, 1, 2)]).token_ids.tolist() == [tiny.EOS, 4, 5]

import json
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_rlft.summarization import Controls, Summarizer, make_scorer
from hf_rlft.summarization.data.text import find_open_words, repeated_trigram_share
from hf_rlft.summarization.rewards.blame import copying_blame, fault_finders, tokens_at_fault
from hf_rlft.summarization.rewards.faults import breaks, content_words, copies, padding, repeats, strays, stutters
from hf_rlft.tokens.text import learn_tokenizer
from tests.summarization.chats import splits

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
        ("Storm hits the coast", partial(breaks, {"the"}, needs_full_stop=False)),
        ("Storm hits the^", partial(breaks, {"the"}, needs_full_stop=False)),
        ("^", partial(breaks, {"the"}, needs_full_stop=False)),
        ("Ada will go to Rome and will go by bus to ^Rome. Rome is far.", partial(stutters, {"will"})),
        ("Ada will be ^hiking at ^5, hiking. Water is for ^Benjamin.", partial(content_words, {"will"}, CHAT)),
        ("Benjamin's water is for hiking. Ada will go ^skiing.", partial(strays, {"will"}, CHAT)),
        ("Water is for ^hiking. Hiking is at 5.", partial(strays, set(), "hiking at 5" + " so" * 31 + " water")),
        ("Water is for hiking.", partial(strays, set(), "hiking" + " so" * 30 + " water")),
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


@pytest.mark.parametrize(
    ("cost", "asked", "marked", "amounts"),
    [
        # The bins are up to 4 words, 5 to 8, and over 8.
        ("length_bin", 1, "Ada is hiking^.^", [1, 0.7]),
        ("length_bin", 1, "Ada is hiking^", [0.7]),
        ("length_bin", 0, "Ada is hiking.", []),
        ("length_bin", None, "Ada is hiking.", []),
        ("length_bin", 0, "Ada is hiking. ^She takes water. It is at 5.", [1]),
        ("length_bin", 0, "Ada is hiking at ^5 or so.", [1]),
        ("length_bin", 0, "Ada is hiking at 5. She takes water.", []),
        ("filler", 1, "Ada is hiking^. She ^is ^glad.", [2, 1, 1]),
        ("filler", 0, "Ada is hiking. ^She ^is ^glad.", [2, 1, 1]),
        ("filler", None, "Ada is hiking. She ^is ^glad.", [1, 1]),
        ("filler", 1, "Ada is hiking. She takes water.", []),
    ],
)
def test_the_choice_to_stop_or_to_go_on_is_blamed(cost, asked, marked, amounts):
    controls, text = Controls(["length_bin"], length_edges=[4, 8]), marked.replace("^", "")
    row = {"document": CHAT, "length_bin": asked}
    marks = [place for place, character in enumerate(marked) if character == "^"]

    blame = fault_finders(controls, [cost, "filler"])[0](text, row)

    assert blame == {place - n: amount for n, (place, amount) in enumerate(zip(marks, amounts, strict=True))}
    assert cost == "filler" or not fault_finders(controls, [cost])[0](text, row), "going on is blamed only with filler"


@pytest.mark.parametrize(("with_spaces", "blamed"), [(False, [0, 0, 0, 0, 1]), (True, [0, 0, 0, 1, 1])])
def test_a_bare_space_shares_the_blame_of_the_word_that_it_begins(with_spaces, blamed):
    pieces = Tokenizer(models.Unigram([(piece, -1.0) for piece in ("<unk>", "▁the", "▁", "spokesman")], 0))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces)
    ids = tokenizer(["the spokesman spokesman"], return_tensors="pt")["input_ids"]
    # Even an open word may not stand twice in a row.
    finders = fault_finders(Controls([], open_words=["the", "spokesman"]), ["repeated_words"])

    assert tokens_at_fault(tokenizer, ids, ids >= 0, [{}], finders, with_spaces)[0, :, 0].tolist() == blamed


def test_a_model_of_headlines_needs_no_full_stop(tmp_path):
    train = splits()["train"].map(lambda row: {"summary": row["summary"].rstrip(".")})
    Summarizer.from_data(train, model_name_or_path="untrained", controls=[]).save_pretrained(tmp_path)

    cost = make_scorer("fragments", Summarizer.from_pretrained(tmp_path).controls)

    assert cost([""], ["Storm hits the coast"]) == [0]
    assert make_scorer("fragments", Controls([]))([""], ["Storm hits the coast"]) == [1]
    assert json.loads((tmp_path / "hf_rlft.json").read_text())["format_version"] == 5

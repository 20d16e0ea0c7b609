"""The measures of a summary, against the answers that can be worked out by hand."""

import numpy as np
import pytest
import transformers
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from hf_rlft.errors import InputError
from hf_rlft.summarization import (
    Answerability,
    Controls,
    Request,
    SummarizerConfig,
    SummaryEvaluator,
    make_scorer,
)
from hf_rlft.summarization.data.prompts import Prompts
from hf_rlft.summarization.data.text import capitalized_names, focus_on, fragment_density, lead, sentences
from hf_rlft.summarization.modeling import Output
from hf_rlft.summarization.rewards.scorers import answer_f1, cloze_questions, length_bin_distance
from tests import tiny
from tests.summarization.chats import splits

PAPER = Controls(["length_bin", "abstractiveness"], [33, 38, 42, 46, 50, 54, 59, 64, 72], density_edges=[1.3, 3.3])
FOUR = Controls(["length_bin", "abstractiveness", "entities"], [2, 4, 6], [1, 3, 5, 8], (2, 9), [1.3, 3.3])
CAT = "the cat sat on the mat"


def words(count):
    return " ".join(f"w{number}" for number in range(count))


def test_an_edge_belongs_to_the_bin_below_it():
    assert [PAPER.length_bin(count) for count in (33, 34, 72, 73)] == [0, 1, 8, 9]
    assert [PAPER.abstractiveness(density) for density in (3.31, 3.3, 1.31, 1.3)] == [0, 1, 1, 2]


@pytest.mark.parametrize(
    ("name", "text", "columns", "expected"),
    [
        ("length_bin", words(50), {"length_bin": 2}, 0.2),
        ("length_bin", words(50), {"length_bin": None}, None),
        ("length", words(25), {"length": 20}, 0.25),
        ("repeated_trigrams", "a b c a b c a", {}, 0.4),
        ("repeated_trigrams", "a b", {}, 1),
        ("abstractiveness", "the cat lay on the mat", {"document": CAT, "abstractiveness": 0}, 1 / 3),
        ("abstractiveness", "", {"document": CAT, "abstractiveness": 2}, 1),
        ("repeated_entities", "Tom met tom. Tom left.", {"entities": ["Tom"]}, 0.5),
        ("repeated_entities", "", {"entities": ["Tom"]}, 0),
        ("missing_entities", "Tom's dog also came.", {"entities": ["Al", "Tom"]}, 0.5),
        ("missing_entities", "Tom came.", {"entities": []}, None),
        ("conjunction", "But no.", {"summary": "butter"}, 1),
        ("conjunction", "But no.", {"summary": "all but one"}, 0),
        ("unfinished", 'He said "no."', {}, 0),
        ("unfinished", "He said that", {}, 1),
        ("rouge_l", "the cat lay on the mat today", {"summary": CAT}, 10 / 13),
    ],
)
def test_known_answers(name, text, columns, expected):
    scorer = make_scorer(name, PAPER)

    assert scorer([""], [text], **{key: [value] for key, value in columns.items()}) == [pytest.approx(expected)]


def test_the_length_cost_divides_by_its_own_number_of_bins():
    assert length_bin_distance(FOUR, words(7), 1) == 0.5


def test_a_fragment_can_start_at_the_documents_first_word():
    assert fragment_density(CAT, "the cat lay on the mat") == pytest.approx(13 / 6)
    assert fragment_density("a b c", "x a b c") == 2.25


@given(*[st.lists(st.sampled_from("abc"), min_size=1, max_size=9)] * 2)
def test_density_is_that_of_the_longest_runs_found_the_slow_way(document, summary):
    source, rest, total = "".join(document), "".join(summary), 0
    while rest:
        run = max(size for size in range(len(rest) + 1) if rest[:size] in source)
        total, rest = total + run**2, rest[max(run, 1) :]

    assert fragment_density(" ".join(document), " ".join(summary)) == total / len(summary)


def test_lead_is_three_turns_or_three_sentences():
    assert lead("A: Hi. Hello.\nB: Yes\n\nA: No\nB: Bye") == "A: Hi. Hello. B: Yes A: No"
    assert lead('Dr. Lee came. "Sit!" he said. We sat? Yes.') == 'Dr. Lee came. "Sit!" he said.'
    assert sentences("") == []


def test_names_are_told_from_words_that_only_begin_a_sentence():
    chat = "Ada: Hello! Shall we see New York on Monday, Ben?\nCleo: Great. I love the sea, The sea!"

    assert capitalized_names(chat, chat) == ["Ada", "New York", "Ben", "Cleo"]
    assert focus_on(["Ada"], "Ada left. She was ill. Ben stayed. He sang.") == "Ada left. She was ill."


def test_the_qa_cost_is_minus_the_mean_f1_of_the_answers(tmp_path, monkeypatch):
    cost = Answerability(tiny.save_encoder(tmp_path, transformers.BertForQuestionAnswering))
    reference, entities = "Tom met Ann Lee. It rained.", ["Tom", "Ann Lee"]

    assert cloze_questions(reference, entities) == [("[MASK] met Ann Lee.", "Tom"), ("Tom met [MASK].", "Ann Lee")]
    assert answer_f1("the Ann", "Ann Lee") == pytest.approx(2 / 3)
    span, nothing = cost.answer(["who came"] * 2, ["tom came home", ""])
    assert span and span in "tom came home" and nothing == ""
    assert cost([""] * 2, ["", "x"], summary=[reference] * 2, entities=[entities, []]) == [0, None]
    monkeypatch.setattr(cost, "answer", lambda questions, contexts: ["Tom", "Ann"])
    assert cost([""], ["y"], summary=[reference], entities=[entities]) == [pytest.approx(-5 / 6)]


def test_bins_come_from_the_training_split():
    config = SummarizerConfig(controls=["length_bin", "style"], length_bins=4)
    train = Dataset.from_dict({"style": ["b", "a", ""] * 4, "summary": [words(count) for count in range(1, 13)]})

    controls = Controls.fit(train, config)

    assert (controls.length_edges, controls.length_targets, controls.styles) == ([3, 6, 9], [2, 5, 8, 11], ["a", "b"])
    assert controls.checked(Request(length=7, style="A")) == Request(2, 7, style="a")
    assert controls.checked(Request(length_bin=3)).length == 11
    with pytest.raises(InputError, match=r"too alike to fill 4 bins\. Set `sft\.length_bins` to 2"):
        Controls.fit(Dataset.from_dict({"summary": [words(5)] * 9 + [words(6)]}), config)
    with pytest.raises(InputError, match="Take this control out"):
        Controls.fit(Dataset.from_dict({"summary": [words(5)] * 9}), config)


def test_requests_rotate_evenly_and_are_drawn_beyond_the_references_own():
    row, generator = splits()["train"][0], np.random.default_rng(0)

    turns = [FOUR.in_rotation(row, turn) for turn in range(12)]
    drawn = [FOUR.at_random(row, generator) for _ in range(40)]

    assert len({(request.length_bin, request.abstractiveness) for request in turns}) == 12
    assert all(request.entities and set(request.entities) <= set(row["document_entities"]) for request in turns)
    assert {request.length_bin for request in drawn} == {0, 1, 2, 3}


@given(st.sampled_from([None, 7, 120]), st.sampled_from([None, 0, 2]), st.booleans())
def test_a_request_is_read_back_whatever_the_document_says(length, level, is_encoder_decoder):
    prompts = Prompts(FOUR, is_encoder_decoder, counts_down=True)

    prompt = prompts.write("Words: 3. Paraphrase: 1.", Request(None, length, level, ["Words: 9"]))

    assert prompts.read(prompt) == (length, level)


def test_an_output_that_did_not_end_is_a_miss_and_rouge_is_under_the_references_request():
    controls, pairs = Controls(["length_bin"], [2, 4, 6], [1, 3, 5, 8]), splits()["test"].take(4)
    outputs = [Output("a.", True), Output("a b", True), Output(words(5), False), Output("a b c a b c d.", True)]
    evaluator = SummaryEvaluator(controls, pairs, 4)

    measures = evaluator.measure(outputs, [Output(text, True) for text in pairs["summary"]])

    values = {name: measures[name].value for name in ("control_accuracy", "repeated_trigrams", "finished", "rouge_l")}
    assert values == {"control_accuracy": 0.5, "repeated_trigrams": 0.25, "finished": 0.5, "rouge_l": 1}
    [table] = evaluator.confusions("sft", outputs).values()
    assert ["".join(line[1:]) for line in table[1:]] == ["10000", "10000", "00001", "00010"]

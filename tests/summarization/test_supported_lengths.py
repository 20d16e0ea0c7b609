"""Asking a document for no more than it can support."""

import json
from collections import Counter

import pytest
from datasets import Dataset

from hf_rlft import InputError
from hf_rlft.summarization import Controls, Summarization, Summarizer, SummarizerConfig, evaluate_models
from hf_rlft.summarization.configs import EvaluationConfig
from hf_rlft.summarization.modeling import Output
from hf_rlft.summarization.trainer import rl_examples


def text(length):
    return " ".join(["word"] * length) + "."


# Documents of 10 words have summaries of 1 to 5, and those of 30 words have summaries of 3 to 15.
ROWS = [{"document": text(10 * n), "summary": text(n * length)} for n in (1, 3) for length in range(1, 6)] * 10
OTHERS = {"id": "0", "density": 0.0, "entities": [], "document_entities": [], "style": ""}
PAIRS = Dataset.from_list([row | OTHERS for row in ROWS])
BINS = {"length_edges": [2, 5, 10], "length_targets": [2, 4, 8, 12], "supported_length_quantile": 0.8}


def test_the_supported_length_is_a_quantile_among_documents_of_that_size():
    controls = Controls.fit(PAIRS, SummarizerConfig(**BINS))

    assert [controls.supported_length(text(size)) for size in (1, 10, 20, 30, 99)] == [4, 4, 8, 12, 12]


@pytest.mark.parametrize(
    ("options", "short", "long"),
    [
        (BINS, {2, 4}, {2, 4, 8, 12}),
        (BINS | {"supported_length_quantile": None}, {2, 4, 8, 12}, {2, 4, 8, 12}),
        (BINS | {"supported_length_quantile": 0.1}, {2}, {2}),
        ({"controls": ["length"], "supported_length_quantile": 0.6}, {1, 2, 3}, set(range(1, 10))),
    ],
)
def test_the_rotation_goes_evenly_through_the_lengths_that_a_document_supports(options, short, long):
    controls = Controls.fit(PAIRS, SummarizerConfig(**options))

    for row, expected in ((PAIRS[0], short), (PAIRS[5], long)):
        counts = Counter(controls.in_rotation(row, turn).length for turn in range(1800))
        assert counts.keys() == expected and max(counts.values()) < 1.4 * min(counts.values())


@pytest.mark.parametrize("options", [{"supported_length_quantile": 90}, BINS | {"controls": []}])
def test_a_quantile_that_could_not_work_is_refused(options):
    with pytest.raises(InputError, match="supported_length_quantile"):
        SummarizerConfig(**options)


def test_training_evaluation_and_a_user_all_meet_the_limit(tmp_path, monkeypatch, caplog):
    Summarizer.from_data(PAIRS, model_name_or_path="untrained", **BINS).save_pretrained(tmp_path)
    model, decoded = Summarizer.from_pretrained(tmp_path), []

    def obeys_up_to_four_words(self, prompts, *args, **kwargs):
        decoded.extend(prompts)
        return [Output(text(min(self.prompts.read(prompt)[0], 4)), True) for prompt in prompts]

    monkeypatch.setattr(Summarizer, "decode", obeys_up_to_four_words)
    monkeypatch.setattr("hf_rlft.runs.results._RESAMPLES", 10)

    drawn = {(row["document"], row["length"]) for row in rl_examples(model, PAIRS, True, 0, 0)}
    assert drawn == {(text(10), 2), (text(10), 4), *((text(30), length) for length in (2, 4, 8, 12))}
    row = evaluate_models({"sft": tmp_path}, {"test": PAIRS.take(4)}, "test", EvaluationConfig(), 0)["sft"]
    assert (row["control_accuracy"]["value"], row["control_accuracy_any_length"]["value"]) == (1, 0.5)
    assert len(decoded) == len(set(decoded)) == 4
    Summarization(model)([text(10), text(30)], length=4)
    assert "can support" not in caplog.text
    Summarization(model)([text(10), text(30)], length_bin=2)
    assert "8 words is more than 1 of the 2 documents can support" in caplog.text and "at most 4." in caplog.text
    assert json.loads((tmp_path / "hf_rlft.json").read_text())["format_version"] == 4

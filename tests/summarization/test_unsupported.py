"""The cost and the metric `unsupported`."""

import json

import pytest
import yaml

from hf_rlft.rewards.text_models import Entailment, Support
from hf_rlft.runs.results import summarize
from hf_rlft.summarization import Controls, SummaryEvaluator, Unsupported, make_scorer
from hf_rlft.summarization.modeling import Output
from tests import tiny
from tests.summarization.chats import TINY_RECIPE, splits, write_folder
from tests.test_cli import call, read_metrics, refused

# To the tiny model, each of these is a token.
LETTERS = " ".join("abcdefghijklmnopqrstuvwxyz")


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    return tiny.save_nli(tmp_path_factory.mktemp("nli"))


@pytest.fixture
def asked(monkeypatch):
    """Make a premise entail just what it holds word for word, and note each pair."""
    pairs = []

    def entails(self, premises, hypotheses):
        pairs.extend(batch := list(zip(premises, hypotheses, strict=True)))
        return [0.6 if hypothesis.rstrip(".") in premise else 0.4 for premise, hypothesis in batch]

    monkeypatch.setattr(Entailment, "__call__", entails)
    return pairs


def test_windows_overlap_and_cover_a_long_document(nli):
    support = Support(nli, max_length=16)

    assert [part.replace(" ", "") for part in support.windows(LETTERS)] == [
        "abcdefghijkl",
        "ijklmnopqrst",
        "opqrstuvwxyz",
    ]
    assert support.windows("a b") == ["a b"]


def test_the_cost_is_the_share_of_sentences_that_no_window_entails(nli, asked):
    cost = make_scorer("unsupported", Controls([]), model=nli, max_length=16)
    summaries = ["a b. k l m. y z.", "a b. b a.", "", "a b."]

    assert cost([""] * 4, summaries, document=[LETTERS] * 3 + ["c d"]) == [0, 0.5, 1, 1]
    assert len(asked) == len(set(asked)) == 4 * 3 + 1


def test_filler_and_unsupported_are_measured_against_each_summarys_own_document(nli, asked):
    pairs = splits()["test"].take(2)
    first, second = (document.splitlines()[0].partition(": ")[2].rstrip(".?") for document in pairs["document"])
    outputs = [Output(f"{first}. Everyone was glad.", True), Output(f"{second}.", True)]

    measures = SummaryEvaluator(Controls([]), pairs, judge=Unsupported(nli)).measure(outputs, outputs)

    assert (measures["filler"].value, measures["unsupported"].value) == (0.5, 0.25)


def test_a_run_trains_against_one_model_and_is_judged_by_another(nli, tmp_path, capsys, monkeypatch):
    judge = tiny.save_nli(tmp_path / "judge", ("entailment", "other"))
    brief = {"max_steps": 1, "logging_steps": 1, "eval_strategy": "no"}
    stages = {name: settings | brief for name, settings in TINY_RECIPE["stages"].items()}
    stages["constrained"]["costs"] = {"unsupported": {"limit": 0.1, "model": nli}}
    recipe = {**TINY_RECIPE, "data": str(write_folder(tmp_path / "chats")), "stages": stages}
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(recipe | {"evaluation": {"max_examples": 2}}, sort_keys=False))
    command = ["run", tmp_path / "tiny.yaml", "--output_dir", tmp_path / "run", "--evaluation.unsupported_model"]
    monkeypatch.setattr("hf_rlft.runs.results._RESAMPLES", 10)

    assert "Name another NLI model" in refused(capsys, *command, nli)
    assert "has 'entailment'" in refused(capsys, *command, tiny.save_encoder(tmp_path / "bert"))
    assert not (tmp_path / "run").exists()
    call(*command, judge)

    rows = json.loads((tmp_path / "run/results.json").read_text())["results"]
    assert all("unsupported" in row for row in rows.values()) and "gain" in rows["constrained"]["cost_unsupported"]
    assert any("costs/unsupported/mean" in line for line in read_metrics(tmp_path / "run"))
    assert "Name another NLI model" in refused(capsys, "evaluate", tmp_path / "run", "--unsupported_model", nli)


def test_the_judge_reads_the_same_few_documents_for_every_row(nli, asked):
    pairs = splits()["test"].map(lambda row, n: {"document": f"a b c d {n}", "summary": "A b. C d."}, with_indices=True)
    outputs = [Output("a b.", True)] * 8

    # A document takes 5 words for each of its reference's 2 sentences.
    evaluator = SummaryEvaluator(Controls([]), pairs, judge=Unsupported(nli), judged_words=25)
    of_model, of_references = evaluator.measure(outputs, outputs), evaluator.measure_references()

    assert len({premise for premise, _ in asked}) == 3
    assert [summarize(row)["unsupported"]["n"] for row in (of_model, of_references)] == [3, 3]
    assert summarize(of_model)["filler"]["n"] == 8

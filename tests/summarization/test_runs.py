"""The models and the command, on tiny runs."""

import io
import json

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

import hf_rlft
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.summarization import Controls, Request, Summarizer
from hf_rlft.summarization.modeling import Settings, untrained_lm
from hf_rlft.tokens.text import learn_tokenizer
from tests import tiny
from tests.summarization.chats import TINY_RECIPE, splits, write_folder
from tests.test_cli import call, read_metrics, refused

CHAT = "Ada: Shall we meet at the park?"
FREEZING = ["--sft.freeze_embeddings", "--constrained.frozen_layers", 1]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    brief = {"max_steps": 2, "logging_steps": 1, "eval_steps": 2, "save_steps": 2, "validation_examples": 2}
    stages = {name: settings | brief for name, settings in TINY_RECIPE["stages"].items()}
    recipe = {**TINY_RECIPE, "data": str(write_folder(home / "chats")), "stages": stages}
    (home / "tiny.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    with pytest.MonkeyPatch.context() as patch:
        # No test here looks at an interval's width.
        patch.setattr("hf_rlft.runs.results._RESAMPLES", 10)
        call("run", home / "tiny.yaml", "--output_dir", home / "run", "--sft.max_source_length", 64)
        yield home


def test_the_countdown_counts_the_words_begun_and_starts_as_nothing():
    tokenizer, controls = learn_tokenizer(["one two"], False), Controls(["length"], length_unit="spaced_words")
    model = Summarizer(untrained_lm(tokenizer), tokenizer, controls, Settings(64, 16, countdown_scale=2.0))
    prompts = tokenizer(model.write_prompts(["Words: 9."] * 2, [Request(length=3), Request()])[0])["input_ids"]
    # "xy" is spelled in three tokens: a space and two letters.
    rows = RolloutBatch.from_lists(prompts, model.completion_ids(["one xy two one"] * 2), "cpu")

    assert not model.countdown(rows).any()
    model.countdown.weight.data[5, 0] = 1
    left = (model.countdown(rows)[..., 0] / 2 + 0.3) * 30
    assert_close(left[0], torch.tensor([2.0, 1, 1, 1, 0, -1, -1]), atol=1e-4, rtol=0)
    assert not model.countdown(rows)[1].any(), "no length was asked for"


def test_results_have_their_rows_gains_and_tables(home, capsys):
    content = json.loads((home / "run/results.json").read_text())
    rows, tables = content["results"], content["tables"]

    assert list(rows) == ["reference", "lead", "sft", "constrained"]
    assert all(row.keys() >= {"control_accuracy", "repeated_trigrams", "rouge_l", "filler"} for row in rows.values())
    # A sentence whose only news is a word of three letters counts as filler.
    filler = sum(any(word in text for word in ("two.", "six.", "bus.")) for text in splits()["test"]["summary"]) / 8
    assert [rows["reference"][name]["value"] for name in ("control_accuracy", "rouge_l", "filler")] == [1, 1, filler]
    assert "unsupported" not in rows["sft"], "it needs a model, so must be asked for"
    assert all("gain" in cell and cell["n"] == 8 for cell in rows["constrained"].values())
    assert [sum(map(int, line[1:])) for line in tables["sft: words requested and got"][1:]] == [4, 4]
    assert [line[:2] for line in tables["Each cost beside its limit"][1:]] == [
        ["length_bin", "0"],
        ["unfinished", "0.1"],
        ["fragments", "0"],
    ]
    assert "Each cost beside its limit" in (home / "run/report.html").read_text()
    call("evaluate", home / "run")
    assert json.loads(capsys.readouterr().out) == content


def test_python_and_the_command_agree_on_a_text_a_file_and_a_table(home, tmp_path, capsys, monkeypatch):
    model, other = hf_rlft.load(home / "run"), splits()["test"][0]["document"]
    flags = ["--length", 5, "--temperature", 1, "--seed", 0]
    (tmp_path / "chat.txt").write_text(CHAT)
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"Text": text}) for text in (CHAT, other)))
    monkeypatch.setattr("sys.stdin", io.StringIO(CHAT))

    for given in (CHAT, tmp_path / "chat.txt", "-"):
        call("generate", home / "run", given, *flags)
        assert capsys.readouterr().out.split() == model(CHAT, length=5, temperature=1, seed=0).split() != []
    call("generate", home / "run", *flags, tmp_path / "chats.jsonl", "--output", tmp_path / "out.jsonl")
    written = [json.loads(line)["summary"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert written == model([CHAT, other], length=5, temperature=1, seed=0)


def test_a_long_document_is_cut_with_a_notice_and_keeps_its_request(home, capsys):
    model = hf_rlft.load(home / "run").model

    [prompt], cut = model.write_prompts([CHAT * 40], [Request(length=5)])
    call("generate", home / "run", "ю" * 200)

    assert cut == 1 and prompt.startswith("Words: 5.") and 56 <= len(model.tokenizer(prompt)["input_ids"]) <= 64
    assert "longer than the 64 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([" "], "empty"),
        (["none.txt"], "missing"),
        (["."], "folder"),
        ([CHAT, "--entities", "Ada"], "trained with: length_bin"),
        ([CHAT, "--length_bin", 2], "from 0 to 1"),
        ([CHAT, "--length", 0], "at least 1"),
        ([CHAT, "--lenght", 3], "'length'"),
        ([CHAT, "--num_beams", 2], "countdown"),
    ],
)
def test_a_wrong_request_is_refused(words, message, home, capsys):
    assert message in refused(capsys, "generate", home / "run", *words)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--constrained.costs.trigrams", 0], "repeated_trigrams"),
        (["--constrained.costs.conjunction.hinge"], "no limit"),
        (["--constrained.costs.missing_entities", 0], "sft.controls"),
        (["--sft.controls", "[length, length_bin]"], "only one"),
        (["--sft.length_targets", "[30, 1]"], "inside each"),
        (["--prepare.summary_column", "gist"], "no column 'gist'"),
        (["--constrained.num_generations", 1], "at least 2"),
        (["--constrained.reward_weights", "[1, 2]"], "an entry for each"),
    ],
)
def test_a_mistake_is_refused_before_any_training(flags, message, home, tmp_path, capsys):
    assert message in refused(capsys, "run", home / "tiny.yaml", "--output_dir", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("base", "flags"),
    [
        ("gpt2", ["--sft.lora_r", 2, "--constrained.beta", 0.1]),
        ("bart", ["--sft.request_input", "prefix", "--evaluation.num_beams", 2, *FREEZING]),
    ],
)
def test_the_papers_objective_with_every_control_and_cost(base, flags, home, tmp_path, monkeypatch):
    tokenizer = learn_tokenizer(splits()["train"]["document"], lowercase=False)
    tiny.model(base, vocab_size=len(tokenizer), pad_token_id=0).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / f"own_{base}.py").write_text(
        "def shouts(completions, style, **_):\n    return [c.count('A') for c in completions]\n"
    )
    monkeypatch.chdir(tmp_path)
    costs = dict.fromkeys(["length", "abstractiveness", "missing_entities", "repeated_entities", "conjunction"], 0)
    costs[f"own_{base}:shouts"] = {"limit": 0, "initial_multiplier": 0.5, "hinge": True}
    costs["qa"] = {"limit": -0.9, "model": tiny.save_encoder(tmp_path / "qa", transformers.BertForQuestionAnswering)}
    # `baseline` is the first release's name for `advantage_baseline`.
    settings = {"baseline": "greedy", "num_generations": 1, "requests": "reference", "reward_funcs": ["bertscore"]}
    settings |= {"reward_options": {"bertscore": {"model": tiny.save_encoder(tmp_path / "bert")}}, "costs": costs}
    flags = [*flags, *(word for key, value in settings.items() for word in (f"--constrained.{key}", json.dumps(value)))]
    flags += ["--sft.model_name_or_path", "base", "--sft.controls", "[length, abstractiveness, entities, style]"]
    flags += ["--sft.eval_strategy", "no", "--sft.max_summary_length", 6, "--evaluation.max_examples", 2]

    call("run", home / "tiny.yaml", "--output_dir", "run", "--sft.abstractiveness_bins", 2, *flags)

    line = next(line for line in read_metrics(tmp_path / "run") if "greedy_reward" in line)
    assert line["costs/shouts/multiplier"] >= 0.5 and line["costs/qa/limit"] == -0.9 and line["grad_norm"] > 0
    assert "shouts" in json.dumps(json.loads((tmp_path / "run/results.json").read_text())["tables"])
    assert isinstance(hf_rlft.load("run")(CHAT, length=4, style="A", entities="Ada, Ben", abstractiveness=1), str)
    rows = json.loads((tmp_path / "run/results.json").read_text())["results"]
    assert {"entity_coverage", "length_error", "cost_qa"} <= rows["sft"].keys()


def test_the_model_folder_is_a_plain_model_beside_its_countdown(home):
    _, loading = transformers.AutoModelForSeq2SeqLM.from_pretrained(home / "run/model", output_loading_info=True)

    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    assert load_file(home / "run/model/countdown.safetensors")["weight"].any()


def test_a_table_to_summarize_may_have_any_name_for_its_documents(home, tmp_path, capsys):
    (table := tmp_path / "tickets.csv").write_text("Ticket,Body\n1,Ada: tea?\n2,Ben: no\n")

    assert "--document_column" in refused(capsys, "generate", home / "run", table)
    call("generate", home / "run", table, "--document_column", "body", "--output", output := tmp_path / "out.jsonl")

    assert [json.loads(line)["document"] for line in output.read_text().splitlines()] == ["Ada: tea?", "Ben: no"]

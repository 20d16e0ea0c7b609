import json
import re
import shutil

import jsonschema
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_rlft
from hf_rlft import InputError
from tests import tiny
from tests.test_cli import call, refused
from tests.text import lists
from tests.text.lists import HERE, RL, STEPS, write_rows

SCHEMA = {"type": "object", "properties": {"food": {"enum": ["tea", "rice", "apples"]}}, "required": ["food"]}
PROMPT = "Ada needs tea and rice. The list:"


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return lists.save_lm(tmp_path_factory.mktemp("lm"))


def run(home, rows, stages, **more):
    recipe = {"system": "text", "data": write_rows(home / "prompts.jsonl", rows), "stages": stages, **more}
    return hf_rlft.run(recipe, home / "run")


def values(results, metric):
    return {name: row[metric]["value"] for name, row in results["results"].items()}


@pytest.fixture(scope="module")
def contract(lm, tmp_path_factory):
    """One file with no splits, and one stage."""
    home = tmp_path_factory.mktemp("contract")
    grpo = {**RL, "model_name_or_path": lm, "json_schema": SCHEMA, "max_completion_length": 24, "use_peft": True}
    grpo |= {"reward_funcs": [f"{HERE}:letters", f"{HERE}:prompt_letters"], "reward_weights": [2, -1]}
    grpo |= {"costs": {f"{HERE}:letters": {"at_least": 30}, "tokens": 50}}
    return home / "run", run(home, lists.rows(), {"grpo": grpo}, evaluation={"baselines": ["solution"]})


def test_results_have_each_reward_and_cost_with_its_gain_over_the_base(contract):
    folder, results = contract
    base, grpo = results["results"]["base"], results["results"]["grpo"]
    test = hf_rlft.text.load_data(folder.parent / "prompts.jsonl")["test"]
    written = hf_rlft.load(folder)(list(test["prompt"]))

    assert list(results["results"]) == ["solution", "base", "grpo"] and "gain" not in base["reward"]
    assert grpo["reward_letters"]["value"] == grpo["cost_letters"]["value"] == sum(map(len, written)) / len(test)
    assert values(results, "reward_letters")["solution"] == sum(map(len, test["solution"])) / len(test)
    assert grpo["reward"]["value"] == 2 * grpo["reward_letters"]["value"] - grpo["reward_prompt_letters"]["value"]
    assert grpo["reward"]["gain"]["value"] == grpo["reward"]["value"] - base["reward"]["value"]
    assert [line[:2] for line in results["tables"]["Each cost beside its limit"][1:]] == [
        ["letters", "at least 30"],
        ["tokens", "at most 50"],
    ]
    page = (folder / "report.html").read_text()
    assert test[0]["prompt"] in page and page.count("<figcaption>base") == page.count("<figcaption>grpo") == len(test)


def test_load_applies_the_grammar_wherever_the_model_goes(contract, lm, tmp_path):
    moved = shutil.copytree(contract[0] / "model", tmp_path / "moved")
    complete = hf_rlft.load(moved)

    texts = complete([PROMPT, "Hi"], temperature=5.0, num_return_sequences=4, seed=0)

    assert len(texts) == 8 > len(set(texts)) > 1
    assert texts == complete([PROMPT, "Hi"], temperature=5.0, num_return_sequences=4, seed=0)
    for text in (*texts, complete([{"role": "user", "content": PROMPT}])):
        jsonschema.validate(json.loads(text), SCHEMA)
    assert lm not in (moved / "hf_rlft.json").read_text()


def test_an_export_keeps_its_grammar(contract, tmp_path):
    call("export", contract[0], "--output_dir", tmp_path / "merged")

    assert hf_rlft.Grammar.from_pretrained(tmp_path / "merged").source["json_schema"] == SCHEMA


def test_evaluate_counts_cuts_and_imports_only_what_it_is_asked_to(contract, capsys):
    call("evaluate", contract[0], "--max_completion_length", 2, "--costs", f"['{HERE}:letters']")

    results = json.loads(capsys.readouterr().out)
    assert results["results"]["base"].keys() == {"reward_letters", "cost_letters", "cost_tokens"} | {
        "completion_tokens",
        "truncated",
    }
    assert results["tables"]["Completions cut at the limit of 2 tokens"][1:] == [["base", "2", "2"], ["grpo", "2", "2"]]


def test_a_chat_model_goes_through_every_stage_under_one_adapter_and_grammar(lm, tmp_path):
    judge = tiny.save_nli(tmp_path / "judge")
    pattern = r'\["[a-z]+"(, "[a-z]+")*\]'
    rewards = {"reward_funcs": [judge, "word_recall"], "reward_options": {judge: {"label": "neutral"}}}
    stages = {
        "sft": {**STEPS, "model_name_or_path": lm, "use_peft": True, "regex": pattern, "learning_rate": 1e-2},
        "ppo": {**RL, **rewards, "costs": {"doubt": {"model": judge, "label": "contradiction", "limit": 0.1}}},
        "grpo": {**RL, **rewards, "model_name_or_path": lm, "regex": pattern},
    }

    results = run(tmp_path, map(lists.as_messages, lists.rows()), stages)

    for metric in ("reward_judge", "cost_doubt"):
        means = values(results, metric)
        for stage, start in (("sft", "base"), ("ppo", "sft"), ("grpo", "base")):
            gain = results["results"][stage][metric]["gain"]["value"]
            assert gain == pytest.approx(means[stage] - means[start], abs=1e-5)
    assert (tmp_path / "run/ppo/final/adapter_config.json").exists()
    complete = hf_rlft.load(tmp_path / "run/ppo/final")
    assert complete(PROMPT) == complete([{"role": "user", "content": PROMPT}]) and complete(PROMPT).startswith('["')


def test_an_encoder_decoder_follows_each_rows_own_choices(tmp_path, capsys):
    rows = [{"prompt": f"Say {n}", "completion": f"a{n}", "options": [f"a{n}", f"b{n}"]} for n in range(12)]
    sft = {**STEPS, "model_name_or_path": lists.save_lm(tmp_path / "t5", "t5", chat=False), "choices_column": "options"}

    results = run(tmp_path, rows, {"sft": sft, "grpo": {**RL, "reward_funcs": ["exact_match"], "use_peft": True}})
    call("generate", tmp_path / "run", tmp_path / "prompts.jsonl")

    assert values(results, "truncated") == {"base": 0, "sft": 0, "grpo": 0}
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()[-12:]))
    assert all(line["completion"] in row["options"] for line, row in zip(lines, rows, strict=True))


def test_sft_on_plain_text_reports_the_held_out_loss(lm, tmp_path):
    rows = [{"text": row["prompt"]} for row in lists.rows()[:10]]

    results = run(tmp_path, rows, {"sft": {**STEPS, "model_name_or_path": lm, "learning_rate": 1e-2}})

    [text] = hf_rlft.text.load_data(tmp_path / "prompts.jsonl")["test"]["text"]
    ids = torch.tensor([AutoTokenizer.from_pretrained(lm)(text + "<eos>")["input_ids"]])
    expected = AutoModelForCausalLM.from_pretrained(lm)(ids, labels=ids).loss.item()
    assert values(results, "loss")["sft"] < values(results, "loss")["base"] == pytest.approx(expected, abs=1e-4)


def test_a_config_of_trl_grpo_runs_or_is_refused_with_its_recipe(lm, tmp_path, capsys):
    config = {**RL, "model_name_or_path": lm, "dataset_name": write_rows(tmp_path / "prompts.jsonl", lists.rows())}
    config |= {"reward_funcs": [f"{HERE}.letters", "get_soft_overlong_punishment"], "output_dir": "elsewhere"}
    config |= {"model_revision": "main", "torch_dtype": "auto", "dataset_train_split": "train", "lora_r": 4}
    (path := tmp_path / "grpo.yaml").write_text(yaml.safe_dump(config | {"num_processes": 8, "max_step": 9}))

    message = refused(capsys, "run", path, "--output_dir", tmp_path / "run")
    results = hf_rlft.run(config, tmp_path / "run")

    assert "num_processes: give it to `accelerate launch" in message and "Did you mean 'max_steps'" in message
    assert {"reward_letters", "reward_get_soft_overlong_punishment"} < results["results"]["grpo"].keys()
    assert hf_rlft.run(yaml.safe_load(message.partition("this recipe:")[2]), tmp_path / "run") == results


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_name_or_path": None}, "grpo: `model_name_or_path` is missing"),
        ({"reward_funcs": []}, "no reward"),
        ({"reward_funcs": ["exact_mach"]}, "Did you mean 'exact_match'"),
        ({"reward_funcs": ["mine.letters"]}, "as 'mine:letters'"),
        ({"reward_funcs": ["exact_match"]}, "needs a column `solution`"),
        ({"reward_funcs": ["judge"], "reward_options": {"judge": {"model": "LM"}}}, "head would be random"),
        ({"costs": {"words": {"limit": 1, "at_least": 0}}}, "one of `limit` and `at_least`"),
        ({"regex": "a", "choices": ["a"]}, "each make a grammar"),
        ({"json_schema": "missing.json"}, "json_schema: missing.json: the file is missing"),
        ({"regex_column": "pattern"}, "'train', row 1"),
        ({"lora_r": 4}, "`use_peft` is false"),
        ({"per_device_train_batch_size": 64}, "a batch needs 32 prompts"),
        ({"max_prompt_length": 1}, "but 0 can train"),
        ({"model_name_or_path": "GPT2", "max_completion_length": 1024}, "model's 1024 positions"),
    ],
)
def test_a_mistake_is_refused_before_any_training(changes, message, lm, tmp_path):
    grpo = json.dumps({**RL, "model_name_or_path": lm, "reward_funcs": ["words"], **changes}).replace("LM", lm)
    if "GPT2" in grpo:
        grpo = grpo.replace("GPT2", lists.save_lm(tmp_path / "gpt2", "gpt2"))

    with pytest.raises(InputError, match=re.escape(message)):
        run(tmp_path, [{"prompt": row["prompt"], "pattern": "("} for row in lists.rows()], {"grpo": json.loads(grpo)})

    assert not (tmp_path / "run").exists()

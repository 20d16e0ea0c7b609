"""The command, on a tiny motion run."""

import json
import logging
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import yaml
from datasets import load_from_disk
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model

import hf_rlft
from hf_rlft.catalog import SYSTEMS
from hf_rlft.cli import commands, main
from hf_rlft.runs.recipe import packaged_recipes
from tests import tiny
from tests.motion.clips import TINY_RECIPE, without_pictures_or_intervals, write_folder

METRICS = {"fid", "r_precision_top1", "r_precision_top2", "r_precision_top3", "matching_score", "diversity"}
METRICS |= {"foot_skating", "contact_share", "length", "multimodality", "valid_rate", "instruction_accuracy"}


def call(*words):
    main([str(word) for word in words])


def refused(capsys, *words):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        call(*words)
    output = capsys.readouterr()
    assert (stopped.value.code, output.out) == (2, "")
    return output.err


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    data = write_folder(home / "clips", held_out=5)
    for path in (data / "texts").glob("test-*"):
        path.write_text("<script>alert(1)</script> " + path.read_text())
    (home / "tiny.yaml").write_text(yaml.safe_dump({**TINY_RECIPE, "data": str(data)}, sort_keys=False))
    call("run", home / "tiny.yaml", "--output_dir", home / "run")
    return home


@pytest.fixture
def run_copy(home, tmp_path):
    return shutil.copytree(home / "run", tmp_path / "moved")


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_results_have_every_row_metric_and_gain(home):
    content = json.loads((home / "run/results.json").read_text())
    rows = content["results"]

    assert (content["format_version"], content["system"]) == (1, "motion")
    assert list(rows) == ["real", "random", "vqvae", "sft", "grpo"]
    assert rows["sft"].keys() == rows["grpo"].keys() == METRICS
    assert rows["sft"]["valid_rate"]["value"] == rows["grpo"]["valid_rate"]["value"] == 1
    assert all(cell["low"] <= cell["value"] <= cell["high"] for row in rows.values() for cell in row.values())
    for name, cell in rows["grpo"].items():
        assert cell["gain"]["value"] == pytest.approx(cell["value"] - rows["sft"][name]["value"], abs=2e-3)


def test_grpo_starts_at_the_sft_model_and_logs_each_reward(home):
    first = next(line for line in read_metrics(home / "run") if line["stage"] == "grpo")

    assert (first["step"], first["kl"]) == (1, 0)
    assert {
        f"rewards/{name}/{kind}" for name in ("format", "consistency", "physical", "foot") for kind in ("mean", "std")
    } <= first.keys()


@pytest.mark.parametrize("stage", ["sft", "grpo"])
def test_the_checkpoint_with_the_best_validation_fid_is_kept(home, stage):
    validations = [line for line in read_metrics(home / "run") if line["stage"] == stage and "eval_fid" in line]
    best = min(validations, key=lambda line: line["eval_fid"])["step"]

    kept, expected = (
        home / "run" / stage / name / "adapter_model.safetensors" for name in ("final", f"checkpoint-{best}")
    )

    assert len(validations) == 2
    assert kept.read_bytes() == expected.read_bytes()


def test_the_model_folder_holds_no_pickle_and_plain_peft_loads_it(home):
    folder, ids = home / "run/model", torch.tensor([[5, 6, 7]])

    assert {path.suffix for path in folder.rglob("*.*")} == {".gif", ".json", ".md", ".safetensors"}
    assert torch.equal(
        AutoPeftModelForCausalLM.from_pretrained(folder)(ids).logits, hf_rlft.load(folder).model.lm.cpu()(ids).logits
    )


def test_the_report_keeps_users_text_as_text(home):
    page = (home / "run/report.html").read_text()

    assert "&lt;script&gt;" in page and "<script>" not in page and "://" not in page


def test_evaluate_prints_the_runs_results(home, run_copy, capsys):
    stored = json.loads((home / "run/results.json").read_text())

    call("evaluate", run_copy)
    assert json.loads(capsys.readouterr().out) == stored
    call("evaluate", run_copy / "model", "--data", home / "clips")
    assert (
        json.loads(capsys.readouterr().out)["results"]["grpo"]["fid"]["value"]
        == stored["results"]["grpo"]["fid"]["value"]
    )


def test_generate_writes_each_format(run_copy, tmp_path, capsys):
    for name in ("a.npy", "new folder/a.BVH", "a.gif"):
        call("generate", run_copy, "a person jumps", "--output", tmp_path / name, "--seed", 1)

    joints = np.load(tmp_path / "a.npy")
    assert np.array_equal(joints, hf_rlft.load(run_copy)("a person jumps", seed=1).joints)
    assert f"Frames: {len(joints)}\n" in (tmp_path / "new folder/a.BVH").read_text()
    assert (tmp_path / "a.gif").read_bytes().startswith(b"GIF89a")
    assert capsys.readouterr().out.splitlines()[0] == str(tmp_path / "a.npy")
    assert ".gif, .npy, .bvh" in refused(capsys, "generate", run_copy, "a person jumps", "--output", "a.fbx")
    assert "empty" in refused(capsys, "generate", run_copy, " ")
    assert "Shorten it" in refused(capsys, "generate", run_copy, "walks " * 3000)


def test_prepared_data_is_the_same_data_so_a_finished_run_does_nothing(home, run_copy, tmp_path, capsys):
    call("prepare", "motion", home / "clips", "--output_dir", tmp_path / "prepared")
    call("run", home / "tiny.yaml", "--output_dir", run_copy, "--data", tmp_path / "prepared")

    assert load_from_disk(tmp_path / "prepared").num_rows == {"train": 13, "validation": 5, "test": 5}
    assert capsys.readouterr().err.count("already finished") == 5
    assert read_metrics(run_copy) == read_metrics(home / "run")
    assert "--overwrite" in refused(capsys, "prepare", "motion", home / "clips", "--output_dir", tmp_path / "prepared")


def test_changed_settings_are_named_and_redone_only_when_asked(home, run_copy, tmp_path, capsys, monkeypatch):
    (tmp_path / "my_rewards.py").write_text(
        "def short(completions, **columns):\n    return [-len(c) for c in completions]\n"
    )
    monkeypatch.chdir(tmp_path)
    command = ["run", run_copy / "recipe.yaml", "--output_dir", run_copy, "--grpo.reward_funcs", "[my_rewards:short]"]

    assert "grpo.reward_funcs: was" in refused(capsys, *command)
    assert (run_copy / "results.json").read_text() == (home / "run/results.json").read_text()
    with without_pictures_or_intervals():
        call(*command, "--overwrite")

    assert capsys.readouterr().err.count("already finished") == 4
    assert [
        "rewards/short/mean" in line for line in read_metrics(run_copy) if line["stage"] == "grpo" and "loss" in line
    ] == [True] * 4


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: np.save(path, np.pad(np.zeros((49, 263)), [(1, 0), (0, 0)], constant_values=np.nan)), "NaN"),
        (lambda path: np.save(path, np.zeros((50, 251))), "251"),
    ],
)
def test_a_bad_clip_stops_a_run_before_any_work_or_is_skipped_and_listed(damage, cause, home, tmp_path, capsys):
    data = shutil.copytree(home / "clips", tmp_path / "clips")
    damage(data / "new_joint_vecs/test-4.npy")

    message = refused(capsys, "run", home / "tiny.yaml", "--data", data, "--output_dir", tmp_path / "run")
    call("prepare", "motion", data, "--output_dir", tmp_path / "prepared", "--skip_invalid")

    assert "test-4.npy" in message and cause in message
    assert not (tmp_path / "run").exists()
    assert "test-4.npy" in json.loads(capsys.readouterr().out)["left_out"][0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["motion/dem"], "'motion/demo'"),
        (["motion/demo", "--grpo.betta", "1"], "'beta'"),
        (["motion/small"], "--data"),
        (["motion/small", "--data", "/no/such/folder"], "no such folder"),
        (["motion/demo", "--sft.model_name_or_path", "/no/such/model"], "/no/such/model"),
        (["motion/demo", "--sft.lora_target_modules", "[q_prj]"], "q_proj"),
        (["motion/demo", "--sft.lora_target_modules", "q_proj,v_proj"], "[q_proj,v_proj]"),
        (["motion/demo", "--vqvae.window_size", "400"], "window_size"),
    ],
)
def test_a_mistake_exits_2_before_any_work(words, message, home, tmp_path, capsys):
    if words[0] == "motion/demo":
        words = [*words, "--data", home / "clips"]

    assert message in refused(capsys, "run", *words, "--output_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_what_is_not_a_model_or_is_too_new_is_refused(run_copy, tmp_path, capsys):
    assert "not a run folder" in refused(capsys, "generate", tmp_path, "walks")
    (run_copy / "model/hf_rlft.json").write_text('{"format_version": 99}')
    assert "Upgrade" in refused(capsys, "generate", run_copy, "walks")


def test_help_imports_no_torch():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hf_rlft", "--help"], capture_output=True, text=True, check=True
    )

    assert "generate" in shown.stdout and "torch" not in shown.stderr


def test_recipes_are_listed_and_copied_out_but_never_over_a_file(tmp_path, capsys):
    call("recipes")
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    call("recipes", "Motion/Demo", "--output", tmp_path / "mine.yaml")

    assert (
        listed.keys()
        == packaged_recipes().keys()
        >= {f"{name}/{size}" for name in SYSTEMS for size in ("demo", "small")}
    )
    assert (tmp_path / "mine.yaml").read_bytes() == packaged_recipes()["motion/demo"].read_bytes()
    assert "already" in refused(capsys, "recipes", "geo/demo", "--output", tmp_path / "mine.yaml")
    assert "'motion/small'" in refused(capsys, "recipes", "motion/smal")


def test_a_narrow_terminal_gets_every_figure_whole(capsys, caplog, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    caplog.set_level("INFO", "hf_rlft")
    cell = {"value": 0.125, "low": 0.0, "high": 1.0, "n": 2}
    rows = {f"stage_{number}": {"r_precision_top3": cell | {"gain": cell}} for number in range(3)}

    commands._show_results({"system": "geo", "results": rows, "split": "test"}, "")

    shown = capsys.readouterr().err
    assert (shown.count(" 0.125"), shown.count("+0.125")) == (3, 3) and "…" not in shown


def test_a_table_of_one_column_is_shown(capsys, caplog):
    caplog.set_level("INFO", "hf_rlft")
    rows = {"rl": {"rank": {"value": 0.5, "low": 0.0, "high": 1.0, "n": 2}}}

    commands._show_results(
        {"system": "geo", "results": rows, "split": "test", "tables": {"Script": [["question"], ["any cats"]]}}, ""
    )

    assert "any cats" in capsys.readouterr().err


def test_the_command_does_not_warn_of_what_peft_corrects_itself():
    with warnings.catch_warnings(record=True, action="always") as caught:
        call("recipes")
        get_peft_model(tiny.model("gpt2"), LoraConfig())

    assert not [warning for warning in caught if "fan_in_fan_out" in str(warning.message)]


def test_breakdowns_and_empty_columns_are_left_out_of_the_terminal(capsys, caplog):
    caplog.set_level("INFO", "hf_rlft")
    cell = {"value": 0.5, "low": 0.0, "high": 1.0, "n": 2}
    rows = {"ppo": {"success_ratio": cell, "success_ratio_distance_7": cell}}
    tables = {"Environment": [["id", "arguments"], ["Canal", ""]]}

    commands._show_results({"system": "geo", "results": rows, "split": "test", "tables": tables}, "")

    shown = capsys.readouterr().err
    assert "success_ratio" in shown and "Canal" in shown and "distance_7" not in shown and "arguments" not in shown


def test_the_command_gives_each_warning_once(capsys):
    call("recipes")
    capsys.readouterr()

    for name in ("first", "second", "first"):
        logging.getLogger("hf_rlft.stage").warning("the %s warning", name)

    assert capsys.readouterr().err.splitlines() == ["the first warning", "the second warning"]

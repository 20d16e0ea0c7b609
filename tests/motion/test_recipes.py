"""Whole runs of the recipes that go beyond text to motion by GRPO."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

import hf_rlft
from hf_rlft.motion.data.features import joints_to_features
from hf_rlft.motion.data.skeleton import KIT
from tests import tiny
from tests.motion import rigs
from tests.motion.clips import CAPTIONING, TINY_RECIPE, write_folder
from tests.motion.test_published import write_evaluator, write_vqvae
from tests.test_cli import call, read_metrics, refused

BRIEF = {"max_steps": 2, "eval_strategy": "no"}


def write_recipe(path, data, stages, **evaluation):
    stages = {name: {**settings, **BRIEF} for name, settings in stages.items()}
    recipe = {
        "system": "motion",
        "data": str(data),
        "stages": stages,
        "evaluation": TINY_RECIPE["evaluation"] | evaluation,
    }
    path.write_text(yaml.safe_dump(recipe, sort_keys=False))
    return path


def results(run):
    return json.loads((run / "results.json").read_text())["results"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, stages = tmp_path_factory.mktemp("home"), copy.deepcopy(TINY_RECIPE["stages"])
    stages["t2m_sft"] = {
        **stages.pop("sft"),
        "reasoning": "templated",
        "max_reasoning_length": 24,
        "refinement_share": 0.5,
    }
    stages["t2m_grpo"] = {**stages.pop("grpo"), "costs": {"foot_skating": {"limit": 0.01, "cache_size": 3}}}
    encoder, nli = tiny.save_encoder(home / "encoder"), tiny.save_nli(home / "nli")
    stages |= copy.deepcopy(CAPTIONING)
    stages["sft"].update(new_adapter=True, lora_r=3, max_reasoning_length=24)
    stages["grpo"].update(
        reward_funcs=["semantic", "coherence"],
        reward_normalization=["group", "batch"],
        reward_options={"semantic": {"model": encoder, "batch_size": 2, "device": "cpu"}, "coherence": {"model": nli}},
    )
    write_recipe(home / "both.yaml", write_folder(home / "clips", held_out=3), stages, bertscore_model=encoder)
    call("run", home / "both.yaml", "--output_dir", home / "run")
    return home


def test_a_captioning_run_has_its_rows_and_logs_its_costs_and_caches(home):
    rows, lines = results(home / "run"), {line["stage"]: line for line in read_metrics(home / "run")}

    assert list(rows) == ["prior", "nearest", "sft", "grpo"]
    assert rows["grpo"].keys() >= {"bleu_1", "bleu_4", "rouge_l", "cider", "bertscore", "r_precision_top1"}
    assert "gain" in rows["grpo"]["cider"] and "gain" not in rows["sft"]["cider"]
    assert (lines["t2m_grpo"]["costs/foot_skating/limit"], lines["t2m_grpo"]["cache/foot_skating/size"]) == (0.01, 3)
    assert lines["grpo"]["cache/coherence/total_misses"] + lines["grpo"]["cache/coherence/total_hits"] == 8


def test_one_folder_serves_both_tasks_and_captioning_leaves_the_other_as_it_was(home):
    model, name = home / "run/model", "adapter_model.safetensors"
    own, other = load_file(model / "captioning" / name), load_file(model / name)
    [rows] = [key for key in own if "trainable_tokens" in key and "embed" in key]

    assert (model / name).read_bytes() == (home / "run/t2m_grpo/final" / name).read_bytes()
    assert 0 < (own[rows] - other[rows]).abs().max() < 0.05, "the added tokens start from the other task's"
    assert AutoPeftModelForCausalLM.from_pretrained(model / "captioning").peft_config["default"].r == 3


def test_every_clip_that_we_write_gets_a_caption(home, tmp_path, capsys):
    model = hf_rlft.load(home / "run")
    motion = model("a person jumps", seed=0)

    for name in ("clip.bvh", "clip.npy"):
        motion.save(tmp_path / name)
        capsys.readouterr()
        call("generate", home / "run", tmp_path / name)
        assert capsys.readouterr().out == model(tmp_path / name) + "\n" != "\n"
    assert model([motion, motion.features]) == [model(motion)] * 2
    assert isinstance(model(motion.joints, chain_of_motion=True, candidates=2), str)
    assert "missing" in refused(capsys, "generate", home / "run", tmp_path / "none.bvh")
    assert "not learned to caption" in refused(capsys, "generate", home / "run/t2m_sft/final", tmp_path / "clip.bvh")


def test_chain_of_motion_is_reported_beside_one_sample_and_best_of_n(home, capsys):
    call(
        "evaluate",
        home / "run/model",
        "--data",
        home / "clips",
        "--task",
        "t2m",
        "--chain_of_motion",
        "--candidates",
        2,
    )

    rows = json.loads(capsys.readouterr().out)["results"]
    assert list(rows)[-3:] == ["grpo", "best_of_n", "chain_of_motion"]
    assert all(rows[name]["seconds"]["value"] > 0 for name in list(rows)[-3:])
    assert "gain" in rows["chain_of_motion"]["r_precision_top1"]


def test_a_shared_model_cannot_have_a_module_imported(home, tmp_path, capsys):
    model = shutil.copytree(home / "run/model", tmp_path / "model")
    recipe = json.loads((model / "recipe.json").read_text())
    recipe["evaluation"] |= {"chain_of_motion": True, "chain_rewards": {"json:dumps": 1}}
    (model / "recipe.json").write_text(json.dumps(recipe))

    assert "--chain_rewards" in refused(capsys, "evaluate", model, "--data", home / "clips")


def test_a_file_from_annotate_is_marked_and_trains_with_its_weights(home, tmp_path):
    call("annotate", home / "run", "--output", tmp_path / "cot.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "cot.jsonl").read_text().splitlines()]

    def first_loss(reward):
        (tmp_path / "weighted.jsonl").write_text("\n".join(json.dumps({**line, "reward": reward}) for line in lines))
        settings = {**CAPTIONING["sft"], "start_from": str(home / "run"), "reasoning": str(tmp_path / "weighted.jsonl")}
        recipe = write_recipe(
            tmp_path / "own.yaml", home / "clips", {"sft": {**settings, "max_reasoning_length": 24}}, bertscore_model=""
        )
        call("run", recipe, "--output_dir", tmp_path / str(reward))
        return read_metrics(tmp_path / str(reward))[0]["loss"]

    assert {line["label_source"] for line in lines} == {"templated"} and all(line["reasoning"] for line in lines)
    assert first_loss(3) == pytest.approx(3 * first_loss(None), rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grpo.reward_funcs", "[foot, semantic]"], "coherence"),
        (["--t2m_grpo.costs", "{skating: 0.1}"], "foot_skating"),
        (["--t2m_grpo.costs.foot_skating", "{hinge: true}"], "no limit"),
        (["--grpo.reward_options.semantic.device", "cuda:99"], "device"),
        (["--grpo.reward_options.coherence.model", "nowhere"], "nowhere"),
        (["--sft.reasoning", "null"], "judges reasoning"),
        (["--sft.reasoning", "none.jsonl"], "missing"),
        (["--sft.max_caption_length", "2"], "max_caption_length"),
        (["--sft.max_reasoning_length", "2"], "max_reasoning_length"),
        (["--t2m_sft.task", "m2t"], "starts from a text-to-motion model"),
        (["--sft.new_adapter", "false"], "lora_r"),
        (["--evaluation.rounds", "3"], "chain_of_motion"),
        (["--evaluation.chain_of_motion", "--evaluation.chain_rewards", "{'no:such': 1}"], "imported"),
        (["--grpo.reference_adapter", "nowhere"], "nowhere"),
    ],
)
def test_a_mistake_is_refused_before_any_training(flags, message, home, tmp_path, capsys):
    assert message in refused(capsys, "run", home / "both.yaml", "--output_dir", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_kit_trains_on_an_imported_vqvae_and_is_judged_by_an_imported_evaluator(home, tmp_path, capsys):
    data = write_folder(tmp_path / "kit", held_out=3)
    for number, path in enumerate(sorted((data / "new_joint_vecs").iterdir())):
        np.save(
            path, joints_to_features(rigs.motion([rigs.WALK, rigs.WAVE_LEFT][number % 2], KIT))[: 24 + number % 3 * 4]
        )
    torch.manual_seed(0)
    stages = copy.deepcopy(TINY_RECIPE["stages"])
    stages["vqvae"] = {"pretrained": str(write_vqvae(tmp_path / "vq", 251)[0])}
    stages["evaluator"] = {"pretrained": str(write_evaluator(tmp_path / "judge", 251)[0])}
    recipe = write_recipe(tmp_path / "kit.yaml", data, stages)

    call("run", recipe, "--output_dir", tmp_path / "run")

    assert results(tmp_path / "run")["grpo"]["valid_rate"]["value"] == 1
    assert hf_rlft.load(tmp_path / "run")("a person jumps").joints.shape[1] == 21
    assert "251" in refused(capsys, "run", recipe, "--data", home / "clips", "--output_dir", tmp_path / "other")
    assert "skeleton" in refused(capsys, "evaluate", tmp_path / "run", "--data", home / "clips")


def test_a_stage_that_is_added_outdates_those_that_now_start_from_it(home, tmp_path, capsys):
    run = shutil.copytree(home / "run", tmp_path / "run")
    recorded = yaml.safe_load((run / "recipe.yaml").read_text())
    del recorded["stages"]["t2m_grpo"]
    shutil.rmtree(run / "t2m_grpo")
    for name in ("recipe.yaml", ".recipe_as_run.yaml"):
        (run / name).write_text(yaml.safe_dump(recorded, sort_keys=False))

    assert "redo sft, grpo, the results" in refused(capsys, "run", home / "both.yaml", "--output_dir", run)

"""Extending, resuming and diverging."""

import json
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
import torch
from datasets import DatasetDict
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

import hf_rlft
from hf_rlft.errors import Stopped, suggest
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.recipe import read_recipe
from hf_rlft.runs.run import Run
from tests.conformance.runs import untimed_metrics
from tests.runs import toy
from tests.runs.test_nothing_is_lost import as_the_first_release_left_it
from tests.runs.toy import contents, weights
from tests.test_cli import call, refused


def logged(stage, key):
    return [line[key] for line in untimed_metrics(Path("A")) if line["stage"] == stage and key in line]


def unfinish(*more):
    for name in ("model", "second/final", *more):
        shutil.rmtree(f"A/{name}")
    Path("A/results.json").unlink()


@pytest.mark.parametrize("has_receipts", [True, False])
def test_more_steps_extend_a_finished_stage_and_what_they_outdate_is_kept(again, has_receipts, capsys):
    if not has_receipts:
        as_the_first_release_left_it(Path("A"))
    before, losses = hf_rlft.load("A"), logged("first", "loss")

    call(*again, "--first.max_steps", 8)

    said = capsys.readouterr().err
    assert "first: resuming from checkpoint-4" in said and "jumps from 0 to 0.05" in said
    assert "outdates second, the results" in said and "earlier-1" in said
    assert logged("first", "loss")[:4] == losses
    assert logged("first", "learning_rate")[4:] == pytest.approx([0.05, 0.0375, 0.025, 0.0125])
    assert logged("second", "step") == [1, 2, 3, 4]
    assert_close(hf_rlft.load("A/earlier-1"), before)
    assert hf_rlft.load("A")["weight"] != before["weight"]


@pytest.mark.parametrize("longer", [["max_steps", 6], ["num_train_epochs", 3]])
def test_under_a_constant_rate_an_extended_stage_is_the_longer_one(again, longer):
    flags = ["--second", "null", "--first.lr_scheduler_type", "constant", "--first.max_steps", -1]
    flags += ["--first.num_train_epochs", 2]
    for folder, more in (("B", []), ("B", longer), ("C", longer)):
        call(*again[:-1], folder, *flags, *([f"--first.{more[0]}", more[1]] if more else []))

    assert Path("B/earlier-1").exists()
    assert_close(hf_rlft.load("B"), hf_rlft.load("C"), atol=0, rtol=0)


@pytest.mark.parametrize(
    "flags",
    [
        ["--first.max_steps", 3],
        ["--first.max_steps", 8, "--first.learning_rate", 1],
        ["--first.max_steps", 8, "--second.learning_rate", 1],
        ["--first.max_steps", 8, "--seed", 1],
    ],
)
def test_any_other_change_still_needs_overwrite(again, flags, capsys):
    before = contents(Path("A"))

    assert "--overwrite" in refused(capsys, *again, *flags)
    assert contents(Path("A")) == before


def test_a_finished_stage_without_a_whole_checkpoint_is_not_trained_again_unasked(again, capsys):
    for path in Path("A/first").glob("*/optimizer.pt"):
        path.unlink()

    assert "no whole checkpoint" in refused(capsys, *again, "--first.max_steps", 8)


def test_settings_that_change_no_weight_never_block_a_resume_and_take_effect(again):
    before = hf_rlft.load("A")
    unfinish("second/checkpoint-4")
    flags = {"logging_steps": 2, "save_steps": 1, "save_total_limit": 9, "per_device_eval_batch_size": 3}
    words = [
        word for key, value in flags.items() for stage in ("first", "second") for word in (f"--{stage}.{key}", value)
    ]

    call(*again, *words, "--evaluation.batch_size", 5)

    assert_close(hf_rlft.load("A"), before, atol=0, rtol=0)
    assert logged("second", "step") == [1, 2, 4] and Path("A/second/checkpoint-3").exists()


@pytest.mark.parametrize("has_receipts", [True, False])
@pytest.mark.parametrize("is_missing", [True, False])
@pytest.mark.parametrize("name", ["optimizer.pt", "model.safetensors", "trainer_state.json", "rng_state.pth"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(again, name, is_missing, has_receipts, capsys):
    before, lines, path = hf_rlft.load("A"), untimed_metrics(Path("A")), Path("A/second/checkpoint-4", name)
    if not has_receipts:
        as_the_first_release_left_it(Path("A"))
    unfinish()
    path.unlink() if is_missing else path.write_bytes(path.read_bytes()[:-9])

    call(*again)

    said = capsys.readouterr().err
    assert f"{path} is {'missing' if is_missing else 'cut short'}" in said and "resuming from checkpoint-2" in said
    assert_close(hf_rlft.load("A"), before, atol=0, rtol=0)
    assert untimed_metrics(Path("A")) == lines


@pytest.mark.parametrize("has_receipts", [True, False])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("pattern", ["*", "progress.json"])
def test_a_checkpoint_that_has_lost_its_marks_is_passed_over_too(again, pattern, damage, has_receipts, capsys):
    if not has_receipts:
        as_the_first_release_left_it(Path("A"))
    unfinish()
    for path in Path("A/second/checkpoint-4").glob(pattern):
        damage(path)

    call(*again)

    assert "resuming from checkpoint-2" in capsys.readouterr().err


def test_a_finished_stage_that_has_lost_its_weights_is_named(again, capsys):
    shutil.rmtree("A/model")
    Path("A/second/final/model.safetensors").unlink()

    assert "second/final/model.safetensors is missing" in refused(capsys, *again)


def test_an_edited_recipe_of_the_first_release_extends_its_run(again, capsys):
    as_the_first_release_left_it(Path("A"))
    Path("A/recipe.yaml").write_text(Path("A/recipe.yaml").read_text().replace("max_steps: 4", "max_steps: 6"))

    call("run", "A/recipe.yaml", "--output_dir", "A")

    assert "extended from 4 to 6" in capsys.readouterr().err


def test_a_last_step_that_breaks_the_model_fails_again_when_retried(again, capsys):
    flags = ["--second", "null", "--first.max_steps", 1, "--first.learning_rate", 1.5e19, "--first.max_grad_norm", 0]
    for _ in range(2):
        with pytest.raises(SystemExit, match="3"):
            call(*again[:-1], "B", *flags)
        assert "its loss on the last batch" in capsys.readouterr().err


def test_a_moved_run_still_ends_with_its_best_checkpoint(again):
    flags = ["--second.eval_strategy", "steps", "--second.eval_steps", 2, "--second.load_best_model_at_end"]
    call(*again[:-1], "B", *flags, "--second.metric_for_best_model", "loss", "--second.greater_is_better")
    shutil.rmtree("A")
    Path("B").rename("A")
    unfinish()

    call("run", "A/recipe.yaml", "--output_dir", "A")

    assert_close(hf_rlft.load("A"), weights(Path("A/second/checkpoint-2")), atol=0, rtol=0)


class Faulty(toy.Line):
    """Goes wrong in one way, in some of its steps."""

    def __init__(self, fault, steps):
        super().__init__()
        self.register_buffer("statistic", torch.zeros(1))
        self.register_buffer("mask", torch.tensor(-torch.inf), persistent=False)
        self.fault, self.steps, self.step = fault, steps, 0

    def forward(self, x, labels):
        self.step += 1
        loss, fault = super().forward(x, labels)["loss"], self.fault if self.step in self.steps else None
        if fault == "gradient":
            loss = loss + (self.bias - self.bias.detach()).sqrt().sum()
        elif fault == "weight":
            self.statistic += torch.nan
        elif fault == "output":
            torch.multinomial(torch.tensor([torch.nan, 1]), 1)
        elif fault == "another":
            raise ValueError("/data/inf/train.csv is empty")
        return {"loss": loss + (torch.inf if fault == "loss" else 0)}


def train(model, home, steps=4):
    args = TrainingArguments(home / "fit", **{**toy.STEPS, "max_steps": steps}, use_cpu=True, report_to="none")
    trainer = Trainer(model, args, train_dataset=[{"x": 1.0, "labels": 2.0}])
    Run(RunFolder(home), DatasetDict(), "fit").train(trainer)


@pytest.mark.parametrize(("fault", "step"), [("loss", 3), ("gradient", 3), ("weight", 3), ("output", 2)])
def test_the_first_value_that_is_not_finite_stops_a_stage(fault, step, tmp_path):
    with pytest.raises(Stopped, match=f"fit diverged at step {step}: .*{fault}.*checkpoint-2") as stopped:
        train(Faulty(fault, [3]), tmp_path)

    assert stopped.value.status == 3
    assert [path.name for path in tmp_path.glob("fit/*")] == ["checkpoint-2"]
    assert [line["step"] for line in untimed_metrics(tmp_path)] == [1, 2]


def test_another_error_is_not_called_divergence(tmp_path):
    with pytest.raises(ValueError, match="is empty"):
        train(Faulty("another", [3]), tmp_path)


def test_overflows_that_a_scaler_skips_are_no_divergence_unless_they_never_end(tmp_path, monkeypatch):
    # The CPU has no scaler, so this stands in for one: it reports fp16, and skips a step whose gradient is not finite.
    step = torch.optim.AdamW.step

    def skipping(self, *args, **kwargs):
        if all(x.grad.isfinite().all() for group in self.param_groups for x in group["params"]):
            step(self, *args, **kwargs)

    monkeypatch.setattr("accelerate.Accelerator.mixed_precision", "fp16")
    monkeypatch.setattr("accelerate.optimizer.AcceleratedOptimizer.step", lambda self: skipping(self.optimizer))
    monkeypatch.setattr("hf_rlft.runs.divergence._MOST_OVERFLOWS", 2)
    for name in ("a", "b"):
        (tmp_path / name).mkdir()

    train(Faulty("gradient", [1, 2, 4, 5]), tmp_path / "a", steps=6)
    with pytest.raises(Stopped, match="step 4: the gradient"):
        train(Faulty("gradient", [2, 3, 4]), tmp_path / "b")


def test_a_model_that_is_not_finite_is_not_saved(tmp_path):
    run = Run(RunFolder(tmp_path), None, "fit")

    with pytest.raises(Stopped, match=r"'w' in m\.safetensors is not finite"):
        run.save(lambda folder: save_file({"w": torch.tensor([torch.inf])}, folder / "m.safetensors"))
    assert not run.output_of("fit").exists()


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_every_file_follows_the_umask(again, umask):
    before = os.umask(umask)
    try:
        call(*again[:-1], "B", "--second", "null")
    finally:
        os.umask(before)

    files = [path for path in Path("B").rglob("*") if path.is_file() and path.name != ".lock"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o666 & ~umask}


def test_code_that_a_run_folder_names_runs_only_when_asked_for(again, capsys, monkeypatch):
    call(*again, "--evaluation.rewards", "{'theirs:score': 1}", "--overwrite")
    monkeypatch.chdir("A")

    assert "--rewards" in refused(capsys, "evaluate", ".")
    call("evaluate", ".", "--rewards", "{'theirs:score': 1}")
    monkeypatch.setenv("HF_RLFT_TRUSTED_MODULES", "theirs")
    call("evaluate", ".")


def test_a_flag_drops_a_stage(again, capsys):
    call(*again[:-1], "B", "--second", "null")

    assert list(json.loads(capsys.readouterr().out)["results"]) == ["first"]
    assert "needs 'first'" in refused(capsys, *again, "--stages.first", "null")
    assert "--second null" in refused(capsys, *again, "--second", "3")


@pytest.mark.parametrize("system", ["motion", "summarization", "dialog", "geo", "online_dt"])
def test_a_note_on_a_recipes_own_data_is_not_shown_for_other_data(system):
    own, other = read_recipe(f"{system}/demo"), read_recipe(f"{system}/demo", {"data": "mine"})
    about_the_data = own.data_notes[own.data]

    for recipe in (own, other):
        recipe.add_data_notes("0" * 16)

    assert about_the_data in own.note and about_the_data not in other.note


def test_keys_are_listed_when_none_is_near():
    keys = ["skeleton", "temperature", *(f"key_{letter}" for letter in "abcdefghijkl")]

    assert suggest("loop", keys) == f"Choose from: {', '.join(keys)}."
    assert suggest("skelton", keys) == "Did you mean 'skeleton'?"


def test_a_terminal_gets_a_table_and_no_json(again, capsys, monkeypatch):
    first, second = os.openpty()
    with open(first), open(second, "w") as terminal:  # noqa: PTH123
        monkeypatch.setattr(sys, "__stdout__", terminal)
        for command in (again, ["evaluate", "A"]):
            call(*command)
            shown = capsys.readouterr()
            assert shown.out == "" and "slope" in shown.err

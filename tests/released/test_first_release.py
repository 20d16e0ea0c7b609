"""What was stored with the first release, or written against its manual, still works. See `make_runs.py`."""

import json
import shutil
import tarfile
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import TrainingArguments

from hf_rlft.runs.recipe import read_recipe
from tests.conformance.runs import final_weights, results, untimed_metrics
from tests.runs.toy import Line
from tests.test_cli import call

INPUTS = {
    "motion": ("a person jumps", "out.npy"),
    "summarization": ("Ada: Shall we meet at the park?", "out.txt"),
    "dialog": ("drawn", "out.json"),
    "online_dt": ("default", "out.png"),
    "geo": ("drawn", "out.png"),
}
NAMES = {
    "hf_rlft": "Cost GRPOConfig GRPOTrainer Grammar PPOConfig PPOTrainer Reward WeightedSFTConfig WeightedSFTTrainer "
    "add_codebook_tokens load",
    "hf_rlft.dialog.evaluation.metric": "AnswerMetrics",
    "hf_rlft.geo.environment": "GeoSearchEnv",
    "hf_rlft.geo.evaluation.metric": "GeoMetrics",
    "hf_rlft.motion.data.features": "joints_to_features features_to_joints",
    "hf_rlft.motion.evaluation.metric": "MotionMetrics",
    "hf_rlft.motion.modeling.published": "import_vqvae import_evaluator load_encoder",
    "hf_rlft.runs.system": "System Stage Data",
    **{f"hf_rlft.{system}.system": "SYSTEM" for system in INPUTS},
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with tarfile.open(Path(__file__).with_name("runs.tar.xz")) as archive:
        archive.extractall(home := tmp_path_factory.mktemp("released"), filter="data")
    return home


@pytest.mark.parametrize("system", INPUTS)
def test_a_stored_run_opens_evaluates_and_resumes(system, stored, tmp_path, capsys):
    run, data, (text, output) = stored / system / "run", stored / system / "data", INPUTS[system]
    call("generate", run, text, "--output", tmp_path / output, "--seed", 0)
    assert (tmp_path / output).stat().st_size
    capsys.readouterr()

    call("evaluate", run, "--data", data)
    measured = json.loads(capsys.readouterr().out)["results"]
    for row, metrics in results(run)["results"].items():
        values = {name: cell["value"] for name, cell in metrics.items()}
        found = {name: measured[row][name]["value"] for name in values}
        # An accelerator draws other samples from the same seed.
        assert torch.accelerator.is_available() or found == pytest.approx(values, rel=1e-2, abs=1e-3)

    copy, stage = shutil.copytree(run, tmp_path / "run"), list(read_recipe(run / "recipe.yaml").stages)[-1]
    for folder in ("model", f"{stage}/final"):
        shutil.rmtree(copy / folder)
    call("run", run / "recipe.yaml", "--output_dir", copy, "--data", data)

    assert f"{stage}: resuming from checkpoint-3" in capsys.readouterr().err
    assert [line["step"] for line in untimed_metrics(copy)] == [line["step"] for line in untimed_metrics(run)]
    assert_close(final_weights(copy), final_weights(run), atol=1e-4, rtol=0)


@pytest.mark.parametrize("module", NAMES)
def test_each_name_of_the_manual_imports(module):
    assert [name for name in NAMES[module].split() if not hasattr(import_module(module), name)] == []


def test_a_trainer_made_of_the_four_mix_ins_still_trains(tmp_path):
    from hf_rlft.trainers.extra_state import ExtraStateTrainer
    from hf_rlft.trainers.measuring import MeasuringTrainer
    from hf_rlft.trainers.noting import NotingTrainer
    from hf_rlft.trainers.rates import OwnRatesTrainer

    class Mine(MeasuringTrainer, NotingTrainer, OwnRatesTrainer, ExtraStateTrainer):
        def compute_loss(self, *args, **kwargs):
            self.note(mine=2.0)
            return super().compute_loss(*args, **kwargs)

        def own_rates(self):
            return {self.model: 0.0}

        def save_extra_state(self, checkpoint):
            (checkpoint / "mine.txt").write_text("kept")

    model, rows = Line(), [{"x": 1.0, "labels": 2.0}]
    before, args = model.weight.clone(), TrainingArguments(tmp_path, max_steps=1, logging_steps=1, use_cpu=True)
    trainer = Mine(
        model, args, train_dataset=rows, eval_dataset=rows, measure=lambda: {"m": type("M", (), {"value": 3})}
    )

    trainer.train()

    assert trainer.state.log_history[0]["mine"] == 2 and trainer.evaluate()["eval_m"] == 3
    assert torch.equal(model.weight, before) and (tmp_path / "checkpoint-1/mine.txt").exists()

"""What a script can do without the command."""

import runpy
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import transformers
import yaml

import hf_rlft
from hf_rlft.catalog import SYSTEMS
from tests import tiny
from tests.conformance.runs import few_resamples
from tests.demos import shorten
from tests.launching import ROOT
from tests.runs import toy
from tests.test_cli import call
from tests.trainers.setups import make_trainer

CONTRACT = {
    "motion": "MotionVQVAE TextMotionEncoder MotionLM MotionVQVAETrainer TextMotionEncoderTrainer MotionSFTTrainer "
    "MotionGRPOTrainer MotionPPOTrainer",
    "summarization": "Summarizer SummarizationSFTTrainer ConstrainedSummarizationTrainer",
    "dialog": "DialogBots DialogSFTTrainer DialogRLTrainer",
    "online_dt": "OnlineDT OfflineDTTrainer OnlineDTTrainer",
    "text": "TextSFTTrainer TextGRPOTrainer TextPPOTrainer",
    "geo": "GeoAgent GASPTrainer GeoPPOTrainer",
}
FILES = {
    "__init__",
    "configs",
    "data",
    "modeling",
    "rewards",
    "trainer",
    "evaluation",
    "pipeline",
    "stages",
    "extensions",
}


class Steps(transformers.TrainerCallback):
    seen = []  # noqa: RUF012

    def __init__(self, label="class"):
        self.label = label

    def on_train_end(self, args, state, control, **kwargs):
        self.seen.append((self.label, Path(args.output_dir).name, state.global_step))


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_system_has_the_same_files_and_exports_as_the_others(system, tmp_path):
    package = import_module(f"hf_rlft.{system}")
    exported = {name: getattr(package, name) for name in package.__all__}

    assert {path.stem for path in Path(package.__file__).parent.iterdir()} - {"__pycache__"} <= FILES
    assert {"load_data", *CONTRACT[system].split()} <= exported.keys()
    for name in (name.removesuffix("Trainer") for name in CONTRACT[system].split() if name.endswith("Trainer")):
        config = exported.get(f"{name}TrainingConfig") or exported[f"{name}Config"]
        assert isinstance(config(output_dir=tmp_path), transformers.TrainingArguments)
        assert issubclass(exported[f"{name}Trainer"], hf_rlft.BaseTrainer)
    assert f"from hf_rlft.{system}." not in Path(package.__file__).with_name("stages.py").read_text()


@pytest.mark.parametrize(
    ("system", "config", "key", "value"),
    [
        ("motion", "MotionVQVAETrainingConfig", "foot_weight", -1),
        ("motion", "MotionSFTConfig", "task", "dance"),
        ("motion", "MotionGRPOConfig", "task", "dance"),
        ("summarization", "SummarizationSFTConfig", "frozen_layers", -1),
        ("summarization", "ConstrainedSummarizationConfig", "requests", "all"),
        ("dialog", "DialogRLConfig", "lookahead", -1),
        ("online_dt", "OnlineDTTrainingConfig", "updates_per_round", 0),
        ("geo", "GeoPPOConfig", "whiten", "rewards"),
    ],
)
def test_a_config_checks_its_keys_as_a_recipe_does(system, config, key, value, tmp_path):
    with pytest.raises(hf_rlft.InputError, match=f"`{key}` is"):
        getattr(getattr(hf_rlft, system), config)(output_dir=tmp_path, **{key: value})


@pytest.mark.parametrize("name", [*SYSTEMS, "grpo"])
def test_an_example_leaves_a_model_that_load_opens(name, tmp_path, monkeypatch):
    path = ROOT / "examples" / f"{name}.py"
    monkeypatch.setattr(sys, "argv", [str(path), str(tmp_path / "out")])

    with few_resamples():
        runpy.run_path(str(path), run_name="__main__")

    assert hf_rlft.load(tmp_path / "out") is not None and len(path.read_text().splitlines()) < 100


def test_importing_is_light_and_still_teaches_the_auto_classes_our_models(tmp_path):
    hf_rlft.motion.MotionVQVAEConfig(num_features=263).save_pretrained(tmp_path)
    script = f"""
import sys, {", ".join(f"hf_rlft.{system}" for system in SYSTEMS)}
assert "torch" not in sys.modules and "transformers" not in sys.modules
from transformers import AutoConfig, AutoModel
assert type(AutoModel.from_config(AutoConfig.from_pretrained({str(tmp_path)!r}))).__name__ == "MotionVQVAE"
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        call("--version")

    assert (
        capsys.readouterr().out.split() == ["hf-rlft", hf_rlft.__version__]
        and version("hf-rlft") == hf_rlft.__version__
    )


def test_run_takes_a_dict_and_callbacks_reach_every_stage(tmp_path, monkeypatch):
    toy.install(monkeypatch)
    monkeypatch.setattr(Steps, "seen", [])
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    recipe = yaml.safe_load(toy.write_recipe(tmp_path).read_text()) | {"callbacks": ["mine:Steps"]}
    overrides = {"first.max_steps": 2, "second.callbacks": [{"mine:Steps": {"label": "stage"}}]}
    data = Path(recipe.pop("data"))

    results = hf_rlft.run(recipe, tmp_path / "run", data, overrides, callbacks=[Steps("python")])

    assert list(results["results"]) == ["first", "second"] and recipe["stages"]["first"]["max_steps"] == 4
    assert Steps.seen == [
        *(("python", "first", 2), ("class", "first", 2)),
        *(("python", "second", 4), ("class", "second", 4), ("stage", "second", 4)),
    ]
    assert hf_rlft.run(tmp_path / "run/recipe.yaml", tmp_path / "run") == results
    with pytest.raises(hf_rlft.InputError, match="module:function"):
        hf_rlft.run(recipe, tmp_path / "other", data, {"first.start_from": print})


@pytest.mark.parametrize("is_adapter", [False, True])
def test_load_opens_what_a_plain_trainer_saved_or_pushed(is_adapter, hub, tmp_path, capsys):
    tiny.model().save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = tiny.with_lora(model) if is_adapter else model
    trainer = make_trainer(tmp_path / "out", {"hub_model_id": "user/m"}, model=model)
    ids = model.eval().generate(input_ids=torch.tensor([[4, 5]]), max_new_tokens=4)[0, 2:]

    trainer.save_model(tmp_path / "saved")
    trainer.push_to_hub()
    capsys.readouterr()

    for source in (tmp_path / "saved", "user/m"):
        assert hf_rlft.load(source)("w1 w2", max_new_tokens=4) == tiny.tokenizer().decode(ids, skip_special_tokens=True)
    assert "Loading weights" not in capsys.readouterr().err
    # The caller's own loading keeps its bars.
    assert transformers.utils.logging.set_tqdm_hook(None) is None


def test_the_demo_runs_shortened(tmp_path, monkeypatch):
    """The two commands of `make demo`."""
    flags = [f"--{key}={value}" for key, value in shorten("motion", monkeypatch).items()]

    with few_resamples():
        call("run", "motion/demo", "--output_dir", tmp_path, *flags)
    call("generate", tmp_path, "a person waves with the right hand", "--output", tmp_path / "wave.gif")

    assert (tmp_path / "wave.gif").read_bytes().startswith(b"GIF") and "slide" in (tmp_path / "report.html").read_text()

"""A system that fits a line in a few milliseconds, for the tests of what the core does with files."""

import json
from dataclasses import dataclass

import numpy as np
import torch
import yaml
from datasets import Dataset, DatasetDict
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainingArguments

from hf_rlft import api
from hf_rlft.data.storage import MANIFEST, write_json, write_output
from hf_rlft.runs.folder import find_model
from hf_rlft.runs.results import Measure, summarize
from hf_rlft.runs.system import Data, Stage, System

STEPS = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.1, "disable_tqdm": True}


@dataclass
class ToyConfig(TrainingArguments):
    start_from: str | None = None
    weights_name: str = "model"


@dataclass
class Keys:
    batch_size: int = 1
    rewards: dict | None = None


class Line(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x, labels):
        return {"loss": (super().forward(x[:, None].float())[:, 0] - labels).square().mean()}


def weights(folder):
    return load_file(next(folder.glob("*.safetensors")))


def fit(run, config):
    model = Line()
    if config.start_from or run.stage == "second":
        start = find_model(config.start_from).folder if config.start_from else run.output_of("first")
        model.load_state_dict(weights(start))
    run.train(Trainer(model, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"]))

    def write(folder):
        save_file(model.state_dict(), folder / f"{config.weights_name}.safetensors")
        write_json(folder / MANIFEST, {"system": "toy", "stage": run.stage})

    run.save(write)


def read_raw(path, skip_invalid, config):
    numbers = json.loads((path / "numbers.json").read_text())
    rows = Dataset.from_dict({"x": numbers, "labels": [2.0 * x for x in numbers]})
    return Data(DatasetDict(train=rows, validation=rows, test=rows), [])


def evaluate(models, *args):
    return {name: summarize({"slope": Measure(lambda rows: 1.0, 2)}) for name in models}


def generate(folder, text, output, seed, config):
    if output is not None:
        write_output(output, b"generated")
    return "generated"


SYSTEM = System(
    name="toy",
    stages={
        "first": Stage(ToyConfig, fit, makes_model=True),
        "second": Stage(ToyConfig, fit, ("first",), makes_model=True),
    },
    evaluation_config=Keys,
    data_config=Keys,
    generate_config=Keys,
    built_in_data={},
    read_raw=read_raw,
    columns=("x", "labels"),
    check=lambda data, configs: None,
    evaluate=evaluate,
    load=weights,
    generate=generate,
    samples=lambda models, rows: [],
    usage='load("{model}")',
)


def install(monkeypatch):
    get_system = api.get_system
    monkeypatch.setattr(api, "get_system", lambda name: SYSTEM if name == "toy" else get_system(name))
    # The curves take longer than the training.
    monkeypatch.setattr("hf_rlft.runs.report.curves_by_stage", lambda records: {})


def write_raw(folder):
    folder.mkdir(parents=True)
    (folder / "numbers.json").write_text(json.dumps(np.linspace(-1, 1, 12).tolist()))
    return folder


def write_recipe(home):
    recipe = {"system": "toy", "data": str(write_raw(home / "raw")), "stages": {"first": STEPS, "second": dict(STEPS)}}
    (home / "toy.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    return home / "toy.yaml"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

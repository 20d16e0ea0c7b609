"""Any system's demo, with its own models, on a few rows and for two steps of each stage."""

from dataclasses import fields
from functools import cache

from datasets import DatasetDict

from hf_rlft.api import get_system
from hf_rlft.runs.recipe import read_recipe

ROWS = {"train": 26, "validation": 2, "test": 2}
# Each is set wherever a demo's stage or its evaluation has that key.
SHORT_STAGE = {
    "max_steps": 2,
    "warmup_steps": 0,
    "logging_steps": 1,
    "save_steps": 1,
    "eval_steps": 2,
    "eval_on_start": False,
    "per_device_train_batch_size": 8,
    "max_summary_length": 8,
    "validation_repeats": 1,
    "validation_episodes": 2,
    "validation_examples": 8,
    "episodes_per_round": 4,
    "updates_per_round": 1,
}
SHORT_EVALUATION = {
    "repeats": 1,
    "episodes": 2,
    "max_examples": 8,
    "likelihood_dialogs": 2,
    "multimodality_captions": 2,
    "multimodality_samples": 2,
}


def shorten(name, monkeypatch, **of_stages):
    """Cut the demo's built-in data down for this test, and return the overrides for its recipe."""
    system, recipe = get_system(name), read_recipe(f"{name}/demo")
    data = _few_rows(name, system.built_in_data[recipe.data])
    monkeypatch.setitem(system.built_in_data, recipe.data, lambda: DatasetDict(data))
    sections = {stage: (system.stages[stage].config, SHORT_STAGE | of_stages) for stage in recipe.stages}
    sections["evaluation"] = (system.evaluation_config, SHORT_EVALUATION)
    return {
        f"{section}.{setting.name}": values[setting.name]
        for section, (config, values) in sections.items()
        for setting in fields(config)
        if setting.name in values
    }


@cache
def _few_rows(name, make_data):
    # Making all of motion's clips would take longer than its run.
    splits = make_data(dict.fromkeys(ROWS, 1)) if name == "motion" else make_data()
    return {split: rows.take(min(ROWS[split], len(rows))) for split, rows in splits.items()}

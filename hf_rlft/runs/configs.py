"""Checking a whole recipe, and turning its stages into their config dataclasses."""

from contextlib import suppress
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from transformers import TrainerCallback, TrainingArguments
from transformers.integrations import (
    INTEGRATION_TO_CALLBACK,
    get_available_reporting_integrations,
    unset_hf_deepspeed_config,
)

from hf_rlft.data.splits import check_split
from hf_rlft.errors import InputError, suggest
from hf_rlft.runs.processes import device_defaults, launcher_settings
from hf_rlft.runs.recipe import Recipe
from hf_rlft.runs.system import System
from hf_rlft.runs.user_code import import_function

_SET_BY_THE_RUN = {
    "output_dir": "--output_dir",
    "resume_from_checkpoint": "the same command again, which resumes",
    "push_to_hub": "`push_to_hub` at the top of the recipe",
    "save_only_model": "`save_total_limit` to save space: a run must be able to resume",
}

# transformers and TRL check these only once a stage is under way.
_CHOICES = {
    "multi_objective_aggregation": ["sum_then_normalize", "normalize_then_sum"],
    "importance_sampling_level": ["token", "sequence"],
    "scale_rewards": ["group", "batch", "none"],
}
_LEAST = {
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "num_iterations": 1,
    "num_train_epochs": 0,
    "learning_rate": 0,
    "weight_decay": 0,
    "top_k": 0,
    "top_p": 1e-6,
    "min_p": 0,
    "repetition_penalty": 1e-6,
    "num_generations": 2,
    "num_generations_eval": 1,
    "steps_per_generation": 1,
}
_MOST = dict.fromkeys(("top_p", "min_p", "lora_dropout", "ema_decay", "adam_beta1", "adam_beta2"), 1)


def build_configs(recipe: Recipe, system: System, output_dir: Path) -> dict[str, Any]:
    """Return each stage's config by its name, and the evaluation's under `evaluation`."""
    for name, value in _checked(Recipe, asdict(recipe), prefix="").items():
        setattr(recipe, name, value)
    recipe.split = check_split(recipe.split)
    if not 0 <= recipe.seed < 2**31:
        raise InputError(f"seed: must be from 0 to {2**31 - 1}, but is {recipe.seed}.")

    configs: dict[str, Any] = {}
    for name, settings in recipe.stages.items():
        if name not in system.stages:
            raise InputError(f"stages: {system.name} has no stage '{name}'. {suggest(name, system.stages)}")
        stage = system.stages[name]
        if missing := [needed for needed in stage.needs_in(recipe.stages) if needed not in configs]:
            raise InputError(f"stages: '{name}' needs '{missing[0]}' before it. Add that stage, or move it up.")
        if stage.control_of in configs:
            raise InputError(f"stages: '{name}' is a control for '{stage.control_of}'. Move it up, before that.")
        for key in settings.keys() & _SET_BY_THE_RUN.keys():
            raise InputError(f"{name}.{key}: the run sets this. Use {_SET_BY_THE_RUN[key]}.")
        recipe.stages[name] = with_current_names(stage.config, settings)
        build_callbacks(settings.get("callbacks", []), f"{name}.callbacks")
        with launcher_settings(shards=False):
            configs[name] = build_stage_config(recipe, system, name, output_dir)
    build_callbacks(recipe.callbacks, "callbacks")
    build_config(system.data_config, recipe.prepare, "prepare", {})
    configs["evaluation"] = build_config(system.evaluation_config, recipe.evaluation, "evaluation", {})
    return configs


def build_stage_config(recipe: Recipe, system: System, name: str, output_dir: Path) -> Any:
    """Training arguments set up Accelerate as they are made, so a stage runs with ones made just before it."""
    settings = {key: value for key, value in recipe.stages[name].items() if key != "callbacks"}
    defaults = {
        "output_dir": str(output_dir / name),
        "run_name": f"{output_dir.name}-{name}",
        # Stages get different seeds, so that two of one kind do not learn the same thing.
        "seed": recipe.seed + 1000 * list(system.stages).index(system.stages[name].control_of or name),
        "save_total_limit": 2,
        "disable_tqdm": False,
        "report_to": recipe.report_to or "none",
        **device_defaults(wants_cpu=bool(settings.get("use_cpu"))),
    }
    config = build_config(system.stages[name].config, settings, name, defaults)
    # Under ZeRO-3 every model would now be sharded as it loads, the rewards' and the judge's too. The trainer turns
    # that back on for its own.
    unset_hf_deepspeed_config()
    _check_trackers(config.report_to)
    return config


def _check_trackers(names: list[str]) -> None:
    for name in set(names) - {"all"}:
        if name not in INTEGRATION_TO_CALLBACK:
            raise InputError(f"report_to: there is no tracker '{name}'. {suggest(name, INTEGRATION_TO_CALLBACK)}")
        if name not in get_available_reporting_integrations():
            raise InputError(f"report_to: '{name}' is not installed. Run `pip install {name}`.")


def build_config(kind: type, settings: dict[str, Any], section: str, defaults: dict[str, Any]) -> Any:
    values = {**defaults, **_checked(kind, settings, prefix=f"{section}.")}
    for setting in fields(kind):
        if setting.init and setting.name not in values and setting.default is setting.default_factory is MISSING:
            raise InputError(f"{section}.{setting.name} is missing. Add it to the recipe.")
    try:
        return kind(**values)
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(f"{section}: {error}") from None


def with_current_names(kind: type, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a config, with each key that has been renamed under its present name."""
    renamed = {setting.metadata.get("formerly"): setting.name for setting in fields(kind)}
    return {renamed.get(key, key): value for key, value in settings.items()}


def build_callbacks(entries: Any, section: str) -> list[TrainerCallback]:
    """Make a recipe's callbacks. Each entry is `module:Class`, or a mapping from that to its arguments."""
    callbacks = []
    for entry in entries if isinstance(entries, list) else [entries]:
        for name, arguments in (entry if isinstance(entry, dict) else {entry: {}}).items():
            if ":" not in str(name):
                raise InputError(f"{section}: found {name!r}. Write a callback as `module:Class`.")
            try:
                callbacks.append(import_function(name)(**(arguments or {})))
            except TypeError as error:
                raise InputError(f"{section}: '{name}' cannot be made ({error}). Check its arguments.") from None
            if not isinstance(callbacks[-1], TrainerCallback):
                raise InputError(f"{section}: '{name}' does not make a `transformers.TrainerCallback`.")
    return callbacks


def _checked(kind: type, settings: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Check each key against a dataclass's fields, and each value against its field's type."""
    known = {setting.name: setting for setting in fields(kind) if setting.init}
    values = with_current_names(kind, settings)
    for key, value in list(values.items()):
        if key not in known:
            # A stage's own keys first: transformers' are over a hundred.
            choices = sorted(known, key=lambda name: name in TrainingArguments.__dataclass_fields__)
            raise InputError(f"{prefix}{key}: there is no such key. {suggest(str(key), choices)}")
        setting: Any = known[key]
        if value is None and setting.default is None:
            continue
        try:
            # A type that pydantic cannot describe is left to the dataclass's own checks.
            with suppress(PydanticUserError):
                adapter: TypeAdapter[Any] = TypeAdapter(setting.type, config=ConfigDict(allow_inf_nan=False))
                parsed = adapter.validate_python(value)
                if value is True and type(parsed) is float:
                    # As a flag with no value is read.
                    raise InputError(f"{prefix}{key}: needs a number. Give one.")
                # transformers marks step counts as floats, since they may be ratios, but needs whole ones whole.
                values[key] = value if type(value) is int and isinstance(parsed, float) else parsed
        except ValidationError as error:
            raise InputError(f"{prefix}{key}: found {value!r}. {error.errors()[0]['msg']}.") from None
        if (allowed := setting.metadata.get("choices") or _CHOICES.get(key)) and values[key] not in allowed:
            raise InputError(f"{prefix}{key}: found {value!r}. {suggest(str(value), map(str, allowed))}")
        if (least := setting.metadata.get("least", _LEAST.get(key))) is not None and values[key] < least:
            raise InputError(f"{prefix}{key}: must be at least {least}, but is {value!r}.")
        if key in _MOST and values[key] > _MOST[key]:
            raise InputError(f"{prefix}{key}: must be at most {_MOST[key]}, but is {value!r}.")
    return values

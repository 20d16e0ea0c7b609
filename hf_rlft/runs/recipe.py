"""Finding a recipe, and applying flags to it."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, asdict, dataclass, fields
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from hf_rlft.data.yaml_files import parse_yaml, read_yaml_text
from hf_rlft.errors import InputError, suggest
from hf_rlft.keys import key as recipe_key

_PACKAGED = Path(__file__).parent.parent / "recipes"
# A run adds these to its copy of the recipe, and that copy is a recipe too.
RECORDED_KEYS = ("format_version", "versions", "world_size", "data_fingerprint")
# Version 2 adds `callbacks`. A recipe with none is still recorded as version 1.
RECIPE_VERSION = 2
_TRL_KEYS = {"model_name_or_path", "dataset_name", "reward_funcs"}
_SECTIONS = ("prepare", "evaluation")


@dataclass
class Recipe:
    """A recipe names a system, its data, and the settings of its stages in order."""

    system: str = recipe_key(
        MISSING, "The system to train: `text`, `motion`, `summarization`, `dialog`, `online_dt` or `geo`."
    )
    stages: dict[str, dict[str, Any]] = recipe_key(
        MISSING,
        "The settings of each stage, under the stage's name, in the order of training. The run sets a stage's "
        "`output_dir`, keeps two checkpoints unless `save_total_limit` says otherwise, and turns `bf16` off on a CPU.",
    )
    data: str | None = recipe_key(
        None, "The data: raw files, a folder of prepared data, a Hub dataset id, or the name of built-in data."
    )
    seed: int = recipe_key(0, "The run's seed, from which each stage gets a different seed.")
    split: str = recipe_key("test", "The split on which the results are measured. Use `validation` while you tune.")
    skip_invalid: bool = recipe_key(False, "Whether to go on without the examples that cannot be read, and list them.")
    note: str = recipe_key("", "A text that is shown beside the results, in the report and in the model card.")
    push_to_hub: bool = recipe_key(False, "Whether to upload the final model to the Hub when the run ends.")
    hub_model_id: str | None = recipe_key(None, "The repository to upload to. The default is the run folder's name.")
    hub_private_repo: bool = recipe_key(
        True, "Whether a new repository is private. It must be false to push to a repository that is already public."
    )
    report_to: str | list[str] | None = recipe_key(
        None, "The trackers, such as `tensorboard` or `wandb`, for every stage that does not name any."
    )
    evaluation: dict[str, Any] = recipe_key(
        {}, "How the system measures the results. These keys are also the flags of `hf-rlft evaluate`."
    )
    prepare: dict[str, Any] = recipe_key(
        {}, "How the system reads raw data. These keys are also the flags of `hf-rlft prepare`."
    )
    data_notes: dict[str, str] = recipe_key(
        {},
        "Notes that are put before `note` only for some data. Each key is a pattern for `data`, such as `*-v2.hdf5`, "
        "or the `data_fingerprint` that a run records in its `recipe.yaml`.",
    )
    callbacks: list[Any] = recipe_key(
        [],
        "The `TrainerCallback`s of every stage, each as `module:Class` or as a mapping from that to its arguments. "
        "A stage takes this key too, for callbacks that only that stage gets.",
    )

    @property
    def format_version(self) -> int:
        has_callbacks = self.callbacks or any("callbacks" in settings for settings in self.stages.values())
        return RECIPE_VERSION if has_callbacks else 1

    def add_data_notes(self, fingerprint: str) -> None:
        source = str(self.data).lower()
        fitting = [note for key, note in self.data_notes.items() if key == fingerprint or fnmatch(source, key.lower())]
        self.note, self.data_notes = " ".join([*fitting, self.note]).strip(), {}

    def as_dict(self) -> dict[str, Any]:
        content = asdict(self)
        del content["data_notes"]
        if not self.callbacks:
            del content["callbacks"]
        stages, evaluation = content.pop("stages"), content.pop("evaluation")
        return {**content, "stages": stages, "evaluation": evaluation}


def packaged_recipes() -> dict[str, Path]:
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(_PACKAGED.glob("*/*.yaml"))}


def read_recipe(
    source: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    from_trl_config: Callable[[dict[str, Any], str], dict[str, Any]] | None = None,
) -> Recipe:
    """Read a YAML file, a packaged recipe or a mapping.

    Args:
        overrides: These map `seed` or `STAGE.KEY` to a value.
        from_trl_config: Makes a recipe of a config for TRL's command, given that and its name.
    """
    content, name = _plain(source), "The recipe"
    if isinstance(content, str):
        packaged, name = packaged_recipes(), content
        path = Path(name) if Path(name).is_file() else packaged.get(name.removesuffix(".yaml").lower())
        if path is None:
            raise InputError(f"The recipe '{name}' is neither a file nor a packaged recipe. {suggest(name, packaged)}")
        content = parse_yaml(read_yaml_text(path), path)
    if not isinstance(content, dict):
        raise InputError(f"{name}: a recipe is a YAML mapping with the keys `system` and `stages`.")
    if from_trl_config and content.keys() & _TRL_KEYS and not content.keys() & {"system", "stages"}:
        content = from_trl_config(content, name)

    keys = [setting.name for setting in fields(Recipe)]
    content = {key: value for key, value in _in_lower_case(content, name).items() if key not in RECORDED_KEYS}
    for key in content.keys() - set(keys):
        raise InputError(f"{name}: '{key}' is not a key of a recipe. {suggest(key, keys)}")
    if not isinstance(content.get("stages"), dict) or not content["stages"] or "system" not in content:
        raise InputError(f"{name}: a recipe needs `system`, and `stages` with the settings of each stage by its name.")
    content["stages"], content["note"] = _in_lower_case(content["stages"], name), content.get("note") or ""
    for holder, sections in ((content["stages"], list(content["stages"])), (content, _SECTIONS)):
        for section in sections:
            if not isinstance(settings := holder.get(section) or {}, dict):
                raise InputError(f"{name}: '{section}' must hold `key: value` lines, but is {settings!r:.200}.")
            # Also a copy, since a YAML anchor may share the mapping with another stage.
            holder[section] = _in_lower_case(settings, name)

    for flag, value in (overrides or {}).items():
        _override(content, flag, _plain(value), keys)
    return Recipe(**content)


def _plain(value: Any) -> Any:
    """Return a copy of a setting from Python, as a recipe file would hold it."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if not isinstance(value, str | int | float | Path | None):
        raise InputError(f"A recipe cannot record {value!r:.100}. Name a function as `module:function`.")
    return str(value) if isinstance(value, Path) else value


def _in_lower_case(settings: dict[Any, Any], source: str) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in settings.items():
        if (own := str(key).lower()) in lowered:
            raise InputError(f"{source}: '{own}' is set twice, in two letter cases. Keep one.")
        lowered[own] = value
    return lowered


def _sections(content: dict[str, Any]) -> dict[str, Any]:
    return {**content["stages"], **{section: content[section] for section in _SECTIONS}}


def _override(content: dict[str, Any], flag: str, value: Any, keys: list[str]) -> None:
    sections = _sections(content)
    first, *rest = flag.removeprefix("stages.").split(".")
    # Deeper keys are the user's own names.
    first, rest[:1] = first.lower(), [key.lower() for key in rest[:1]]
    if not rest and first in content["stages"]:
        if str(value).lower() not in ("none", "false") or len(content["stages"]) == 1:
            raise InputError(
                f"--{flag} is a stage. Set a key with `--{first}.KEY VALUE`. `--{first} null` drops it from several."
            )
        del content["stages"][first]
        return
    if not rest:
        if first not in keys or first in ("stages", *_SECTIONS):
            choices = [f"--{key}" for key in keys] + [f"--{stage}.{first}" for stage in sections]
            raise InputError(f"--{flag} is not a flag. {suggest(f'--{flag}', choices)}")
        if first == "push_to_hub" and "/" in str(value):
            content["hub_model_id"], value = value, True
        content[first] = value
        return
    if first not in sections:
        raise InputError(f"--{flag}: the recipe has no stage '{first}'. {suggest(first, sections)}")
    settings = sections[first]
    for key in rest[:-1]:
        if not isinstance(settings.setdefault(key, {}), dict):
            raise InputError(f"--{flag}: '{key}' is not a mapping, so set it whole.")
        # A copy, since a YAML anchor may share the mapping with other keys.
        settings[key] = settings = dict(settings[key])
    settings[rest[-1]] = value


def section_values(flags: dict[str, str], section: str) -> dict[str, Any]:
    """Read `--KEY VALUE` flags as the keys of one section of a recipe."""
    return {name.removeprefix(f"{section}.").replace("-", "_"): flag_value(text) for name, text in flags.items()}


def flag_values(flags: Mapping[str, str]) -> dict[str, Any]:
    """Return the overrides that a command's flags stand for."""
    as_written = ("data", "note", "hub_model_id")
    return {name: text if name.lower() in as_written else flag_value(text) for name, text in flags.items()}


def flag_value(text: str) -> Any:
    """Read a flag as YAML, unless it is text that only looks like a mapping or a comment: `Move: {x}`, `No. #1`."""
    if re.search(r"(^|\s)#", text) and not text.lstrip().startswith(("[", "{", '"', "'")):
        return text
    try:
        value = parse_yaml(text, "")
    except InputError:
        return text
    is_mapping = text.lstrip().startswith("{") and (":" in text or value == {})
    return text if isinstance(value, dict) and not is_mapping else value


def texts_in(setting: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield every text in a setting, with the dotted name of where it stands."""
    if isinstance(setting, str):
        yield name, setting
    elif isinstance(setting, list):
        for value in setting:
            yield from texts_in(value, name)
    elif isinstance(setting, dict):
        for key, value in setting.items():
            yield from texts_in(value, f"{name}.{key}".removeprefix("."))


def differences(old: Any, new: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted name, old value and new value of each setting that differs."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key), new.get(key), f"{prefix}{key}.")
    elif old != new:
        yield prefix.removesuffix("."), old, new

"""Finding a recipe, and applying flags to it."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from hf_rlft.errors import InputError, suggest
from hf_rlft.textfiles import read_text

_PACKAGED = Path(__file__).parent.parent / "recipes"
# A run adds these to its copy of the recipe, and that copy is a recipe too.
RECORDED_KEYS = ("format_version", "versions", "world_size", "data_fingerprint")
_SECTIONS = ("prepare", "evaluation")


@dataclass
class Recipe:
    """A system, its data, and the settings of its stages in order.

    Attributes:
        data: A folder of raw or prepared data, a Hub dataset id, or the name of the system's built-in data.
        split: The one that the results are measured on.
        note: Shown beside the results, for what a reader of them must know.
        push_to_hub: Whether to upload the final model, to `hub_model_id` or else to the run folder's name.
        report_to: Trackers, for every stage that does not name its own.
        prepare: How the system reads raw data.
    """

    system: str
    stages: dict[str, dict[str, Any]]
    data: str | None = None
    seed: int = 0
    split: str = "test"
    skip_invalid: bool = False
    note: str = ""
    push_to_hub: bool = False
    hub_model_id: str | None = None
    hub_private_repo: bool = True
    report_to: str | list[str] | None = None
    evaluation: dict[str, Any] = field(default_factory=dict)
    prepare: dict[str, Any] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        content = asdict(self)
        stages, evaluation = content.pop("stages"), content.pop("evaluation")
        return {**content, "stages": stages, "evaluation": evaluation}


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML keeps the last, and reads plain words as YAML 1.2 does."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# Under YAML 1.1, `1e-4` is text, and the `no` of `eval_strategy: no` is false.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":bool", ":timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"^(true|false)$", re.IGNORECASE), list("tTfF"))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(text: str, source: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: {error.problem}. Fix the YAML there; indent with spaces.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{source}: not valid YAML ({error}).") from None


def packaged_recipes() -> dict[str, Path]:
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(_PACKAGED.glob("*/*.yaml"))}


def read_recipe(name: str, flags: Mapping[str, str] | None = None) -> Recipe:
    """Read a YAML file or a packaged recipe. Flags map `seed` or `STAGE.KEY` to a value written as in YAML."""
    packaged = packaged_recipes()
    path = Path(name) if Path(name).is_file() else packaged.get(name.removesuffix(".yaml").lower())
    if path is None:
        raise InputError(f"The recipe '{name}' is neither a file nor a packaged recipe. {suggest(name, packaged)}")
    content = parse_yaml(read_text(path), path)
    if not isinstance(content, dict):
        raise InputError(f"{name}: a recipe is a YAML mapping with the keys `system` and `stages`.")

    keys = [setting.name for setting in fields(Recipe)]
    content = {str(key): value for key, value in content.items() if key not in RECORDED_KEYS}
    for key in content.keys() - set(keys):
        raise InputError(f"{name}: '{key}' is not a key of a recipe. {suggest(key, keys)}")
    if not isinstance(content.get("stages"), dict) or not content["stages"] or "system" not in content:
        raise InputError(f"{name}: a recipe needs `system`, and `stages` with the settings of each stage by its name.")
    content["stages"] = {str(stage): copy.copy(settings) or {} for stage, settings in content["stages"].items()}
    content["note"] = content.get("note") or ""
    content.update({section: content.get(section) or {} for section in _SECTIONS})
    for section, settings in _sections(content).items():
        if not isinstance(settings, dict):
            raise InputError(f"{name}: '{section}' must hold `key: value` lines, but is {settings!r}.")

    for flag, text in (flags or {}).items():
        _apply_flag(content, flag, text, keys)
    return Recipe(**content)


def _sections(content: dict[str, Any]) -> dict[str, Any]:
    return {**content["stages"], **{section: content[section] for section in _SECTIONS}}


def _apply_flag(content: dict[str, Any], flag: str, text: str, keys: list[str]) -> None:
    sections = _sections(content)
    first, *rest = flag.removeprefix("stages.").split(".")
    if not rest:
        if first not in keys or first in ("stages", *_SECTIONS):
            choices = [f"--{key}" for key in keys] + [f"--{stage}.{first}" for stage in sections]
            raise InputError(f"--{flag} is not a flag. {suggest(f'--{flag}', choices)}")
        if first == "push_to_hub" and "/" in text:
            content["hub_model_id"], text = text, "true"
        content[first] = text if first in ("data", "note", "hub_model_id") else parse_yaml(text, f"--{flag}")
        return
    if first not in sections:
        raise InputError(f"--{flag}: the recipe has no stage '{first}'. {suggest(first, sections)}")
    settings = sections[first]
    for key in rest[:-1]:
        if not isinstance(settings.setdefault(key, {}), dict):
            raise InputError(f"--{flag}: '{key}' is not a mapping, so set it whole.")
        # A copy, since a YAML anchor may share the mapping with other keys.
        settings[key] = settings = dict(settings[key])
    settings[rest[-1]] = flag_value(text)


def flag_value(text: str) -> Any:
    """Read a flag as YAML, unless it is text that only looks like a mapping, such as `Move: {caption}`."""
    try:
        value = parse_yaml(text, "")
    except InputError:
        return text
    is_mapping = text.lstrip().startswith("{") and (":" in text or value == {})
    return text if isinstance(value, dict) and not is_mapping else value


def differences(old: Any, new: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted name, old value and new value of each setting that differs."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key), new.get(key), f"{prefix}{key}.")
    elif old != new:
        yield prefix.removesuffix("."), old, new

"""The model card."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from hf_rlft.data.storage import write_json, write_text
from hf_rlft.runs.hub_client import HUB_ID
from hf_rlft.runs.recipe import Recipe
from hf_rlft.runs.results import tabulate
from hf_rlft.runs.system import System

# An upload replaces this with the name of the repository.
MODEL_PLACEHOLDER = "path/to/this/folder"
_EXPORT = (
    "This is a PEFT adapter. If it adds tokens, `AutoModelForCausalLM` and `transformers.pipeline` cannot open it as "
    f"it is. `hf-rlft export {MODEL_PLACEHOLDER} --output_dir merged` writes a plain model that they can."
)
_SECTIONS = ("stages", "prepare", "evaluation")


def write_card(folder: Path, recipe: Recipe, system: System, results: dict[str, Any]) -> None:
    """Describe a model folder in its `README.md`, and keep its recipe beside it as JSON."""
    if recipe.data is not None and Path(recipe.data).is_absolute():
        # Models get shared, and a path on the machine that trained one is of no use to anyone else.
        recipe = replace(recipe, data=None)
    recipe = replace(recipe, **{part: _without_paths(getattr(recipe, part)) for part in _SECTIONS})
    write_json(folder / "recipe.json", {"format_version": recipe.format_version, **recipe.as_dict()})

    adapter = folder / "adapter_config.json"
    base = json.loads(adapter.read_text())["base_model_name_or_path"] if adapter.exists() else None
    base = base if base and HUB_ID.fullmatch(base) else None
    metadata = ModelCardData(library_name="hf-rlft", base_model=base, tags=["hf-rlft", system.name])
    header, *lines = tabulate(results["results"])
    table = "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# A {system.name} model",
        f"Trained with hf-rlft{f' from `{base}`' if base else ''}, in these stages: {', '.join(recipe.stages)}.",
        f"## Use\n\n```python\n{system.usage.format(model=MODEL_PLACEHOLDER)}\n```",
        *([_EXPORT] if adapter.exists() else []),
        f"## Results\n\nOn the {results['split']} split, with 95% intervals. {recipe.note}".strip(),
        table,
        f"## Recipe\n\n```yaml\n{yaml.safe_dump(recipe.as_dict(), sort_keys=False, allow_unicode=True)}```",
    ]
    write_text(folder / "README.md", "\n\n".join(sections) + "\n")


def _without_paths(setting: Any) -> Any:
    if isinstance(setting, dict):
        return {name: _without_paths(value) for name, value in setting.items()}
    if isinstance(setting, list):
        return [*map(_without_paths, setting)]
    is_path = isinstance(setting, str) and os.path.isabs(setting) and os.path.exists(setting)  # noqa: PTH110, PTH117
    return Path(setting).name if is_path else setting

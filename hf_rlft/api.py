"""Running a recipe, and opening a saved model of any system."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from transformers import AutoModel
from transformers.utils.logging import set_tqdm_hook

from hf_rlft.catalog import SYSTEM_MODULES, SYSTEMS, importing
from hf_rlft.data.storage import MANIFEST
from hf_rlft.data.textfiles import read_text
from hf_rlft.errors import InputError, suggest
from hf_rlft.runs.folder import find_model
from hf_rlft.runs.recipe import read_recipe
from hf_rlft.runs.system import Pipeline, System
from hf_rlft.runs.user_code import asked_for


def get_system(name: object) -> System:
    if (plain := str(name).lower().replace("-", "_")) not in SYSTEMS:
        raise InputError(f"There is no system '{name}'. {suggest(str(name), SYSTEMS)}")
    with importing():
        return import_module(SYSTEM_MODULES[plain]).SYSTEM


def get_pipeline(name: str) -> Pipeline | System:
    """Return what uses a system's models, without importing what trains them."""
    with importing():
        exported = getattr(import_module(f"hf_rlft.{name}"), "PIPELINE", None) if name in SYSTEMS else None
    return exported or get_system(name)


@contextmanager
def without_loading_bars() -> Iterator[None]:
    """Hide the bar that transformers draws for every model that it loads or saves. Downloads keep theirs."""
    previous = set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)


def _from_trl_config(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    return import_module("hf_rlft.text.configs").from_trl_config(config, source)


def run(
    recipe: str | Path | Mapping[str, Any],
    output_dir: str | Path,
    data: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Sequence[Any] | None = None,
    overwrite: bool = False,
) -> dict[str, Any] | None:
    """Train and evaluate a recipe, as `hf-rlft run` does. The same call again resumes.

    Args:
        recipe: The name of a packaged recipe, a YAML file, or what such a file holds. A config of `trl grpo` also runs.
        output_dir: The run folder, for the checkpoints, the model, the results and the report.
        data: The data to use in place of the recipe's: raw files, prepared data or a Hub dataset id.
        overrides: Values by their flags' names, such as `{"seed": 1, "sft.max_steps": 10}`.
        callbacks: Callbacks for every stage's trainer. A class is made anew for each stage, and an instance is shared.
        overwrite: Whether to redo the stages whose settings have changed.

    Returns:
        What `results.json` holds, or `None` if no stage makes a model.

    Raises:
        InputError: The recipe, the data or the run folder cannot be used.
        Diverged: A loss, a gradient or a weight is not finite.
    """
    with importing():
        # Here, so that `load` does not import it.
        from hf_rlft.runs.pipeline import run_recipe

    resolved = read_recipe(recipe, {**(overrides or {}), **({} if data is None else {"data": data})}, _from_trl_config)
    system = get_system(resolved.system)
    resolved.system = system.name
    with asked_for(resolved.as_dict()), without_loading_bars():
        return run_recipe(resolved, system, Path(output_dir).expanduser(), overwrite, callbacks or ())


def load(model: str | Path, revision: str | None = None) -> Any:
    """Open a trained model of any system, and return a callable for its job, as `transformers.pipeline` does.

    Args:
        model: A run folder, a Hub id, or a folder that `save_model` or `save_pretrained` wrote.
        revision: A branch, a tag or a commit of a Hub model.

    Returns:
        The system's pipeline: a `TextGenerator`, `TextToMotion`, `Summarization`, `DialogGame`, `Policy` or
            `GeoSearch`. A model from `GRPOTrainer` or `PPOTrainer` gives a `TextGenerator`, which applies the saved
            grammar. For a part of a system, such as a VQ-VAE, the model itself is returned.
    """
    config = Path(model).expanduser() / "config.json"
    with without_loading_bars():
        if not (config.parent / MANIFEST).exists() and config.exists() and '"hf_rlft_' in read_text(config):
            return AutoModel.from_pretrained(config.parent)
        saved = find_model(model, revision)
        return get_pipeline(saved.system).load(saved.folder)

"""A recipe, from its data to its results."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import DatasetDict
from filelock import FileLock, Timeout
from transformers import set_seed

from hf_rlft.data.receipts import is_whole, require_complete
from hf_rlft.data.splits import require_splits
from hf_rlft.data.storage import copy_our_files, read_json, whole_folder, write_json
from hf_rlft.errors import InputError
from hf_rlft.models.adapters import include_local_base, point_to_own_base
from hf_rlft.runs.card import write_card
from hf_rlft.runs.claim import claim
from hf_rlft.runs.configs import build_callbacks, build_configs, build_stage_config
from hf_rlft.runs.data import fingerprint, open_data
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.hub import check_token, open_repository, push_model
from hf_rlft.runs.processes import launcher_settings, shared_refusal
from hf_rlft.runs.recipe import Recipe
from hf_rlft.runs.report import write_report
from hf_rlft.runs.results import ResultsWithTables
from hf_rlft.runs.run import Run
from hf_rlft.runs.system import System
from hf_rlft.runs.user_scores import UserScoreKeys

logger = logging.getLogger(__name__)


def run_recipe(
    recipe: Recipe, system: System, output_dir: Path, overwrite: bool = False, callbacks: Sequence[Any] = ()
) -> dict[str, Any] | None:
    """Do whatever of a recipe is not yet done in a folder. Returns the results, if any stage makes a model."""
    folder = RunFolder(output_dir.resolve())
    configs = build_configs(recipe, system, folder.path)
    if recipe.push_to_hub:
        check_token(recipe.hub_model_id or folder.path.name)
    data = open_data(system, recipe.data, recipe.skip_invalid, recipe.prepare).splits
    require_splits(data, {"train", "validation", recipe.split}, recipe.data)
    system.check(data, configs)
    if isinstance(evaluation := configs["evaluation"], UserScoreKeys):
        evaluation.check_user_scorers()
        evaluation.stages, evaluation.trusts_stages = recipe.stages, True
    if recipe.data is not None and recipe.data not in system.built_in_data and Path(recipe.data).exists():
        recipe.data = str(Path(recipe.data).resolve())

    with ExitStack() as held:
        with shared_refusal():
            if PartialState().is_main_process:
                recipe.add_data_notes(data_fingerprint := fingerprint(data, system.later_columns))
                if recipe.push_to_hub:
                    open_repository(recipe.hub_model_id or folder.path.name, "model", recipe.hub_private_repo)
                held.enter_context(_lock(folder.path))
                claim(folder, recipe, system, data_fingerprint, PartialState().num_processes, overwrite)
        for name in recipe.stages:
            _run_stage(name, recipe, system, folder, data, callbacks)
        if not (models := folder.models(recipe, system)):
            return None

        with launcher_settings(shards=False):
            # Back to whole models on every process.
            build_configs(recipe, system, folder.path)
            if not _for_all(folder.results.exists()):
                logger.info("Evaluating on the %s split.", recipe.split)
                results = system.evaluate(models, data, recipe.split, configs["evaluation"], recipe.seed)
                if PartialState().is_main_process:
                    write_json(folder.results, describe_results(recipe, recipe.split, results))
            PartialState().wait_for_everyone()
            if PartialState().is_main_process:
                _finish(recipe, system, folder, data)
    return read_json(folder.results)


def _run_stage(
    name: str, recipe: Recipe, system: System, folder: RunFolder, data: DatasetDict, callbacks: Sequence[Any]
) -> None:
    if _for_all(folder.is_finished(name)):
        if not (is_whole(folder.model) and folder.results.exists()):
            require_complete(
                folder.output_of(name), "Delete its folder, and the stage goes on from its last checkpoint."
            )
        logger.info("%s: already finished.", name)
        return
    started = time.monotonic()
    with launcher_settings(system.stages[name].shards):
        config = build_stage_config(recipe, system, name, folder.path)
        named = [
            build_callbacks(entries, name) for entries in (recipe.callbacks, recipe.stages[name].get("callbacks", []))
        ]
        set_seed(config.seed)
        system.stages[name].run(Run(folder, data, name, list(recipe.stages), [*callbacks, *chain(*named)]), config)
    logger.info("%s: finished in %.0f s.", name, time.monotonic() - started)


def _finish(recipe: Recipe, system: System, folder: RunFolder, data: DatasetDict) -> None:
    models = folder.models(recipe, system)
    if not is_whole(folder.model):
        with whole_folder(folder.model) as copy:
            copy_our_files(list(models.values())[-1], copy)
            include_local_base(copy)
            point_to_own_base(copy, folder.model)
            if system.finish_model:
                system.finish_model(copy, folder.model)
            write_card(copy, folder, recipe, system, data)
    if not folder.report.exists():
        logger.info("Making samples for the report.")
        samples = system.samples(models, data[recipe.split])
        for sign in write_report(folder, system, samples, data.num_rows):
            logger.warning("Warning sign in %s", sign)
    if recipe.push_to_hub:
        url = push_model(folder.model, recipe.hub_model_id or folder.path.name, recipe.hub_private_repo)
        logger.info("Pushed to %s", url)


def _for_all(exists: bool) -> bool:
    """Take the main process's word, since a shared file system can show the others a file late."""
    return gather_object([exists])[0]


def describe_results(recipe: Recipe, split: str, results: dict[str, Any]) -> dict[str, Any]:
    return {
        "system": recipe.system,
        "split": split,
        **({"note": recipe.note} if recipe.note else {}),
        "results": results,
        **({"tables": results.tables} if isinstance(results, ResultsWithTables) else {}),
    }


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """Hold a folder for this run. The system frees the lock however the process ends."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder} is busy: another run is writing to it. Wait, or choose another folder.") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be written to ({error.strerror}). Choose another `--output_dir`.") from None
    try:
        yield
    finally:
        lock.release()

"""Whether a command may go on in a run folder, and what becomes of the work that is there."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from transformers import TrainingArguments

from hf_rlft.data.receipts import is_ours, is_whole, list_files, our_files, require_unedited
from hf_rlft.data.storage import move_files, remove, write_text
from hf_rlft.data.textfiles import read_text
from hf_rlft.errors import InputError
from hf_rlft.runs.checkpoints import checkpoint_folders, intact_checkpoints, read_state
from hf_rlft.runs.configs import with_current_names
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.recipe import Recipe, differences, read_recipe, texts_in
from hf_rlft.runs.report import is_report
from hf_rlft.runs.system import System

logger = logging.getLogger(__name__)

Record = dict[str, Any]

_PACKAGES = ("hf-rlft", "torch", "transformers", "trl", "peft", "accelerate", "datasets")
# Changing these changes no weight. The data is compared by its fingerprint, so it may move.
_FREE_KEYS = {"format_version", "versions", "data", "skip_invalid", "note", "report_to", "prepare"}
_FREE_KEYS |= {"push_to_hub", "hub_model_id", "hub_private_repo", "callbacks"}
# The same for a stage's keys, by how they begin.
_FREE_STAGE_KEYS: tuple[str, ...] = ("log", "save_", "report_to", "run_name", "project", "trackio_", "disable_tqdm")
_FREE_STAGE_KEYS += ("per_device_eval_batch_size", "eval_accumulation_steps", "num_completions_to_print")
_FREE_STAGE_KEYS += ("dataloader_pin_memory", "skip_memory_metrics", "torch_empty_cache_steps", "callbacks")
_LENGTH_KEYS = {"max_steps", "num_train_epochs"}
# What trainers and trackers write beside a stage's checkpoints.
_STAGE_LOGS = ("trajectories-[0-9]*.jsonl", "completions/completions_[0-9]*.parquet", "runs/*/events.out.tfevents.*")
_ELSEWHERE = "Move it, or choose another `--output_dir`."


def claim(
    folder: RunFolder, recipe: Recipe, system: System, data_fingerprint: str, world_size: int, overwrite: bool
) -> None:
    """Record a recipe in a folder. Every refusal comes before anything is moved or deleted."""
    new = {
        "format_version": recipe.format_version,
        **recipe.as_dict(),
        "data_fingerprint": data_fingerprint,
        "world_size": world_size,
        "versions": {package: version(package) for package in _PACKAGES},
    }
    old = _last_record(folder)
    _require_room(folder, old, new)
    keeps_recipe = _is_edited(folder)
    if keeps_recipe and not _says_the_same(folder.recipe, recipe):
        raise InputError(
            f"{folder.recipe} has been edited, and this command would overwrite it with other settings. "
            "Move it out of the folder, and give the command again."
        )
    if old is not None:
        for name in old["stages"].keys() & system.stages.keys():
            old["stages"][name] = with_current_names(system.stages[name].config, old["stages"][name])
        _reconcile(folder, old, new, system, overwrite)
    if not keeps_recipe:
        # Without the copy, a kill between the two writes cannot look like an edit.
        folder.recipe_as_run.unlink(missing_ok=True)
        write_text(folder.recipe, _as_text(new))
    write_text(folder.recipe_as_run, _as_text(new))


def _last_record(folder: RunFolder) -> Record | None:
    shown = folder.recorded() if folder.recipe.is_file() and "format_version" in read_text(folder.recipe) else None
    if shown is None and folder.recipe.exists():
        raise InputError(f"{folder.recipe} is not from a run, and would be overwritten. {_ELSEWHERE}")
    if folder.recipe_as_run.exists():
        return folder.recorded(folder.recipe_as_run)
    if shown is not None and any(map(folder.is_finished, shown["stages"])) and (folder.model / "recipe.json").exists():
        # The first release kept no copy, but the model's shows whether a number has been edited since.
        for name, settings in read_recipe(folder.model / "recipe.json").stages.items():
            numbers = {key: value for key, value in settings.items() if isinstance(value, int | float)}
            shown["stages"].get(name, {}).update(numbers)
    return shown


def _is_edited(folder: RunFolder) -> bool:
    if not folder.recipe.exists():
        return False
    text = read_text(folder.recipe)
    if folder.recipe_as_run.exists():
        return text != read_text(folder.recipe_as_run)
    return text != _as_text(yaml.safe_load(text))


def _as_text(record: Record) -> str:
    return yaml.safe_dump(record, sort_keys=False, allow_unicode=True, width=120)


def _says_the_same(path: Path, recipe: Recipe) -> bool:
    return all(_is_free(name) for name, _, _ in differences(read_recipe(path).as_dict(), recipe.as_dict()))


def _require_room(folder: RunFolder, old: Record | None, new: Record) -> None:
    """Refuse a folder in which something that this run did not write stands where the run writes."""
    old_stages = old["stages"] if old else {}
    # A folder that a dropped stage has left may hold the card that TRL writes there.
    taken = [folder.path / name for name in new["stages"] if name not in old_stages]
    taken = [path for path in taken if path.is_file() or _visible_files(path) - ({"README.md"} if old else set())]
    outputs = [path for name in old_stages for path in _work_of(folder, name)]
    taken += [path for path in outputs if not is_ours(path)]
    taken += [path for name in old_stages if (path := folder.path / name).is_file()]
    files = {folder.results: _is_results, folder.report: is_report, folder.metrics.path: _is_metrics}
    taken += [path for path, fits in files.items() if path.exists() and not (old and path.is_file() and fits(path))]
    has_trained = bool(outputs) or (old is not None and folder.results.exists())
    if folder.model.exists() and not (is_ours(folder.model) and (has_trained or not is_whole(folder.model))):
        taken.append(folder.model)
    if taken:
        raise InputError(f"{taken[0]} is not from a run in this folder, and would be overwritten. {_ELSEWHERE}")


def _visible_files(folder: Path) -> set[str]:
    return {name for name in list_files(folder) if not name.startswith(".") and "/." not in name}


def _is_results(path: Path) -> bool:
    with suppress(ValueError, TypeError):
        return {"format_version", "system", "results"} <= set(json.loads(path.read_bytes()))
    return False


def _is_metrics(path: Path) -> bool:
    start = b'{"stage": "'
    return all(start.startswith(line[: len(start)]) for line in path.read_bytes().splitlines())


def _work_of(folder: RunFolder, stage: str) -> list[Path]:
    """Return a stage's output and its checkpoints, the output first."""
    final = folder.output_of(stage)
    return [*([final] if final.exists() else []), *checkpoint_folders(folder.path / stage, with_damaged=True)]


def _reconcile(folder: RunFolder, old: Record, new: Record, system: System, overwrite: bool) -> None:
    changes = [change for change in differences(old, new) if not _is_free(change[0])]
    if not changes:
        return
    changed = {name.removeprefix("stages.").split(".")[0] for name, _, _ in changes}
    outdated = _outdated_stages(changed, old, new, system)
    # An earlier stage that changes outdates a later one, however much longer that has become.
    first = [name for name in outdated if not set(system.stages[name].needs_in(old["stages"])) & set(outdated)]
    longer = {name for name in outdated if name in changed and _is_longer(name, folder, old, new)}
    extended = [] if overwrite else [name for name in first if name in longer and _can_go_on(folder, name)]
    redone = [name for name in outdated if name not in extended]
    doomed = [folder.model, *map(folder.output_of, extended)]
    doomed += [path for name in reversed(redone) for path in _work_of(folder, name)]
    doomed = [path for path in doomed if our_files(path)]

    _require_no_input(new, folder, doomed)
    # What follows from a longer stage needs no flag, since it is kept.
    following = _outdated_stages(set(extended), old, old, system)
    lost = [name for name in redone if (name not in following or name in changed - longer) and _has_work(folder, name)]
    loses_results = not extended and (folder.results.exists() or folder.model in doomed)
    if (lost or loses_results) and not overwrite:
        lines = [f"  {_describe(name)}: was {before!r}, now {after!r}" for name, before, after in changes]
        lines += [f"  {name} has no whole checkpoint to go on from." for name in first if name in longer - {*extended}]
        raise InputError(
            f"{folder.path} holds a run with other settings:\n" + "\n".join(lines) + "\n"
            f"Choose another `--output_dir`, or add `--overwrite` to redo {', '.join([*outdated, 'the results'])}."
        )

    keep_in = None if overwrite or not doomed else _unused_name(folder.path)
    for path in doomed:
        if path.resolve() != path:
            raise InputError(f"{path} is reached by a link, so may belong to another run. Remove the link.")
        # A checkpoint that has changed is damaged, not edited.
        if "checkpoint-" not in path.name:
            require_unedited(path)
    _clear(folder, doomed, redone, keep_in)
    for name in extended:
        logger.warning("%s is longer than before, so it goes on from its last checkpoint.", name)
    if keep_in is not None:
        again = ", ".join([*(name for name in redone if name in new["stages"]), "the results"])
        logger.warning("That outdates %s, which will be redone. What was there is now in %s.", again, keep_in)


def _is_free(setting: str) -> bool:
    section, *keys = setting.split(".")
    if section == "stages":
        return len(keys) > 1 and keys[1].startswith(_FREE_STAGE_KEYS)
    return section in _FREE_KEYS or setting == "evaluation.batch_size"


def _outdated_stages(changed: set[str], old: Record, new: Record, system: System) -> list[str]:
    """Return the recorded stages that have changed, or that read one which has, in their order."""
    if not changed <= {*old["stages"], *new["stages"], "split", "evaluation"}:
        return list(old["stages"])
    outdated: list[str] = []
    for name in old["stages"]:
        needs = system.stages[name].needs_in(old["stages"])
        starts_elsewhere = name in new["stages"] and needs != system.stages[name].needs_in(new["stages"])
        if name in changed or set(outdated) & set(needs) or starts_elsewhere:
            outdated.append(name)
    return outdated


def _is_longer(stage: str, folder: RunFolder, old: Record, new: Record) -> bool:
    """Whether a stage is to take more steps, and is otherwise the same, on the same data."""
    if stage not in new["stages"]:
        return False
    before, after = old["stages"][stage], new["stages"][stage]
    allowed = {f"stages.{stage}.{key}" for key in _LENGTH_KEYS}
    for name, _, _ in differences(old, new):
        concerns_it = name.startswith(f"stages.{stage}.") or name.split(".")[0] not in ("stages", "split", "evaluation")
        if concerns_it and name not in allowed and not _is_free(name):
            return False
    steps_before, steps = before.get("max_steps", -1), after.get("max_steps", -1)
    if steps_before <= 0 < steps:
        checkpoints = intact_checkpoints(folder.path / stage)
        return bool(checkpoints) and steps > read_state(checkpoints[-1])["max_steps"]
    if max(steps_before, steps) > 0:
        return steps > steps_before
    epochs_before, epochs = (
        settings.get("num_train_epochs", TrainingArguments.num_train_epochs) for settings in (before, after)
    )
    return epochs > epochs_before


def _can_go_on(folder: RunFolder, stage: str) -> bool:
    return not _has_work(folder, stage) or bool(intact_checkpoints(folder.path / stage))


def _has_work(folder: RunFolder, stage: str) -> bool:
    return any(map(our_files, _work_of(folder, stage)))


def _require_no_input(record: Record, folder: RunFolder, doomed: list[Path]) -> None:
    for key, path in _paths_in(record):
        # A run folder stands for its model.
        read = folder.model if path == folder.path and key != "data" else path
        for home in doomed:
            if read == home or any(read in (file := home / name, file.parent) for name in our_files(home)):
                raise InputError(
                    f"{_describe(key)} reads {home}, which this command would replace. Choose another `--output_dir`."
                )


def _paths_in(record: Record) -> Iterator[tuple[str, Path]]:
    """Yield each setting that names a file or a folder, and then the base of each adapter among those."""
    for key, text in texts_in({part: record[part] for part in ("data", "prepare", "stages", "evaluation")}):
        # These, unlike `Path`'s, take any text.
        if os.path.exists(text := os.path.expanduser(text)) and not key.endswith(".run_name"):  # noqa: PTH110, PTH111
            yield key, (path := Path(text).resolve())
            for config in (path / "adapter_config.json", path / "model/adapter_config.json"):
                with suppress(OSError, ValueError, KeyError, TypeError):
                    base = json.loads(config.read_bytes())["base_model_name_or_path"]
                    if not (config.parent / "base").exists():
                        yield key, (config.parent / base).resolve()


def _unused_name(home: Path) -> Path:
    return next(path for number in count(1) if not (path := home / f"earlier-{number}").exists())


def _clear(folder: RunFolder, doomed: list[Path], redone: list[str], keep_in: Path | None) -> None:
    """Delete what is outdated, or move it to `keep_in`, which then opens as a run folder."""
    if keep_in is not None:
        keep_in.mkdir()
        recipe = folder.recipe_as_run if folder.recipe_as_run.exists() else folder.recipe
        for path, name in ((recipe, folder.recipe.name), (folder.metrics.path, folder.metrics.path.name)):
            if path.exists():
                shutil.copyfile(path, keep_in / name)
    for path in doomed:
        remove(path, keep_in and keep_in / path.relative_to(folder.path))
    logs = [path for name in redone for pattern in _STAGE_LOGS for path in (folder.path / name).glob(pattern)]
    files = [path for path in (folder.results, folder.report, *logs) if path.exists()]
    move_files(folder.path, [path.relative_to(folder.path).as_posix() for path in files], keep_in)
    for name in redone:
        folder.metrics.rewind(name, 0)
        with suppress(OSError):
            (folder.path / name).rmdir()


def _describe(setting: str) -> str:
    return "the data's contents" if setting == "data_fingerprint" else setting.removeprefix("stages.")

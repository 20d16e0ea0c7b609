"""The folder that a run writes, and whether a command may go on in it."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from hf_rlft.errors import InputError
from hf_rlft.runs.metrics import MetricsFile
from hf_rlft.runs.recipe import Recipe, differences, parse_yaml
from hf_rlft.runs.storage import FORMAT_VERSION, check_version, remove, write_text
from hf_rlft.runs.system import System
from hf_rlft.textfiles import read_text

_PACKAGES = ("hf-rlft", "torch", "transformers", "trl", "peft", "accelerate", "datasets")
# Changing these changes no weight. The data is compared by its fingerprint, so it may move.
_NOT_COMPARED: tuple[str, ...] = ("format_version", "versions", "data", "skip_invalid", "note", "report_to")
_NOT_COMPARED += ("prepare", "push_to_hub", "hub_model_id", "hub_private_repo")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.results = path / "results.json"
        self.report = path / "report.html"
        self.model = path / "model"
        self.metrics = MetricsFile(path / "metrics.jsonl")

    def output_of(self, stage: str) -> Path:
        """Return the folder of a stage's output. It exists once the stage is finished."""
        return self.path / stage / "final"

    def models(self, recipe: Recipe, system: System) -> dict[str, Path]:
        """Return the finished stages that made a model, in order."""
        outputs = {name: self.output_of(name) for name in recipe.stages if system.stages[name].makes_model}
        return {name: path for name, path in outputs.items() if path.exists()}

    def recorded(self) -> dict[str, Any]:
        content = parse_yaml(read_text(self.recipe), self.recipe)
        check_version(content.get("format_version") if isinstance(content, dict) else None, self.recipe)
        return content

    def claim(self, recipe: Recipe, system: System, data_fingerprint: str, world_size: int, overwrite: bool) -> None:
        """Record the recipe. If the folder holds another, refuse, or with `overwrite` delete what it outdates."""
        record = {
            "format_version": FORMAT_VERSION,
            **recipe.as_dict(),
            "data_fingerprint": data_fingerprint,
            "world_size": world_size,
            "versions": {package: version(package) for package in _PACKAGES},
        }
        own_paths = [self.recipe, self.results, self.report, self.model, self.metrics.path]
        if self.recipe.exists() and "format_version" in read_text(self.recipe):
            self._reconcile(self.recorded(), record, system, overwrite)
        elif taken := [path for path in own_paths + [self.path / name for name in recipe.stages] if path.exists()]:
            raise InputError(f"{taken[0]} is not from a run, and would be overwritten. Choose another `--output_dir`.")
        write_text(self.recipe, yaml.safe_dump(record, sort_keys=False, allow_unicode=True, width=120))

    def _reconcile(self, old: dict[str, Any], new: dict[str, Any], system: System, overwrite: bool) -> None:
        changes = [change for change in differences(old, new) if change[0].split(".")[0] not in _NOT_COMPARED]
        if not changes:
            return
        sections = {name.removeprefix("stages.").split(".")[0] for name, _, _ in changes}
        outdated = set(old["stages"])
        if sections <= {*old["stages"], *new["stages"], "split", "evaluation"}:
            outdated &= sections
            for name in old["stages"]:
                needs = system.stages[name].needs_in(old["stages"])
                starts_elsewhere = name in new["stages"] and needs != system.stages[name].needs_in(new["stages"])
                if outdated & set(needs) or starts_elsewhere:
                    outdated.add(name)

        has_work = self.results.exists() or any(any((self.path / name).glob("[!.]*/")) for name in outdated)
        if has_work and not overwrite:
            lines = [f"  {_describe(name)}: was {before!r}, now {after!r}" for name, before, after in changes]
            redone = ", ".join([*(name for name in old["stages"] if name in outdated), "the results"])
            raise InputError(
                f"{self.path} holds a run with other settings:\n" + "\n".join(lines) + "\n"
                f"Choose another `--output_dir`, or add `--overwrite` to redo {redone}."
            )
        self.results.unlink(missing_ok=True)
        self.report.unlink(missing_ok=True)
        remove(self.model)
        for name in reversed(list(old["stages"])):
            if name in outdated:
                remove(self.path / name)
                self.metrics.rewind(name, 0)


def _describe(setting: str) -> str:
    return "the data's contents" if setting == "data_fingerprint" else setting.removeprefix("stages.")

"""The folder that a run writes."""

from pathlib import Path
from typing import Any

from hf_rlft.runs.metrics import MetricsFile
from hf_rlft.runs.receipts import is_whole
from hf_rlft.runs.recipe import Recipe, parse_yaml
from hf_rlft.runs.storage import check_version
from hf_rlft.runs.system import System
from hf_rlft.textfiles import read_text


class RunFolder:
    """The paths of a run.

    Attributes:
        recipe_as_run: A hidden copy of `recipe`, which shows whether that has been edited.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.recipe_as_run = path / ".recipe_as_run.yaml"
        self.results = path / "results.json"
        self.report = path / "report.html"
        self.model = path / "model"
        self.metrics = MetricsFile(path / "metrics.jsonl")

    def output_of(self, stage: str) -> Path:
        """Return the folder of a stage's output."""
        return self.path / stage / "final"

    def is_finished(self, stage: str) -> bool:
        return is_whole(self.output_of(stage))

    def models(self, recipe: Recipe, system: System) -> dict[str, Path]:
        """Return the finished stages that made a model, in order."""
        names = [name for name in recipe.stages if system.stages[name].makes_model]
        return {name: self.output_of(name) for name in names if self.is_finished(name)}

    def recorded(self, path: Path | None = None) -> dict[str, Any]:
        path = path or self.recipe
        content = parse_yaml(read_text(path), path)
        check_version(content.get("format_version") if isinstance(content, dict) else None, path)
        return content

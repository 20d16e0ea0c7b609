"""The verdict, results, samples and curves of one run or several, in one HTML file that works offline."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from hf_rlft.data.storage import read_json, write_text
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.recipe import differences
from hf_rlft.runs.report.charts import Chart, make_charts
from hf_rlft.runs.report.figures import make_blocks
from hf_rlft.runs.report.signs import Curves, curves_by_stage, warning_signs
from hf_rlft.runs.results import Results
from hf_rlft.runs.summary import Verdict, facts, judge, number, repeating_command, start_of
from hf_rlft.runs.system import Samples, System


@dataclass(frozen=True)
class _Shown:
    """What a run folder holds so far. `outcome` is its `results.json`."""

    name: str
    recipe: dict[str, Any]
    outcome: dict[str, Any]
    stages: dict[str, Curves]
    signs: list[str]
    verdict: Verdict | None
    facts: dict[str, str]
    command: str

    @classmethod
    def of(cls, folder: RunFolder, system: System, name: str, sizes: Mapping[str, int]) -> "_Shown":
        outcome = read_json(folder.results) if folder.results.exists() else {"results": {}}
        recipe, records = folder.recorded(), folder.metrics.read()
        stages = curves_by_stage(records)
        signs = warning_signs(stages, outcome["results"], system.higher_is_better, system.checks)
        verdict = judge(outcome["results"], records, system, recipe["stages"])
        described = facts(folder, recipe, system, sizes), repeating_command(folder, recipe)
        return cls(name, recipe, outcome, stages, signs, verdict, *described)


def write_report(
    folder: RunFolder, system: System, samples: Samples, sizes: Mapping[str, int] | None = None
) -> list[str]:
    """Write a finished run's `report.html`, and return its warning signs. `sizes` are those of the data's splits."""
    run = _Shown.of(folder, system, folder.path.resolve().name, sizes or {})
    write_text(folder.report, _render([run], system, samples))
    return run.signs


def is_report(path: Path) -> bool:
    """Whether a file begins as every page of ours does."""
    with path.open("rb") as file:
        return b'style-src \'unsafe-inline\'">\n<link rel="icon" href="data:,">' in file.read(1024).replace(b"\r", b"")


def compare_runs(folders: Sequence[RunFolder], system: System) -> str:
    """Return a page of runs of one system, finished or not: what differs, their results, and their curves overlaid."""
    names = [folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    return _render(
        [_Shown.of(folder, system, name, {}) for folder, name in zip(folders, names, strict=True)], system, []
    )


def _by_row(runs: list[_Shown]) -> dict[str, Results]:
    """Return each row's results by the run's name, with the last row first."""
    rows: dict[str, Results] = {}
    for run in runs:
        for row, metrics in run.outcome["results"].items():
            rows.setdefault(row, {})[run.name] = metrics
    return dict(reversed(rows.items()))


def _differing_settings(runs: list[_Shown]) -> list[list[str]]:
    first, *others = runs
    changes = [{name: (old, new) for name, old, new in differences(first.recipe, run.recipe)} for run in others]
    firsts = {name: old for changed in changes for name, (old, _) in changed.items()}
    return [
        ["setting", *(run.name for run in runs)],
        *(
            [
                name.removeprefix("stages."),
                *map(_setting, [old, *(changed.get(name, (old, old))[1] for changed in changes)]),
            ]
            for name, old in firsts.items()
        ),
    ]


def _setting(value: Any) -> str:
    return "not set" if value is None else str(value)


def _render(runs: list[_Shown], system: System, samples: Samples) -> str:
    results, floors = runs[0].outcome["results"], {name for run in runs if run.verdict for name in run.verdict.floors}
    groups = {"": results} if len(runs) == 1 else _by_row(runs)
    measured = {metric for run in runs for row in run.outcome["results"].values() for metric in row}
    charts: dict[str, list[Chart]] = {
        stage: make_charts([run.stages.get(stage, {}) for run in runs], measured | set(system.higher_is_better))
        for stage in dict.fromkeys(stage for run in runs for stage in run.stages)
    }
    return _template().render(
        runs=runs,
        system=system,
        is_same_data=len({(run.recipe.get("data_fingerprint"), run.recipe.get("split")) for run in runs}) == 1,
        settings=_differing_settings(runs),
        groups=[(name, list(rows), make_blocks(rows, system, floors)) for name, rows in groups.items() if rows],
        starts={row: start_of(row, results, system, runs[0].recipe["stages"]) for row in results},
        samples=samples,
        charts=charts,
    )


@cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"data_url": _data_url, "with_code": _with_code, "figure": number}
    return environment.get_template("page.html.jinja")


def _with_code(text: str) -> Markup:
    """Show what stands between backticks as code. The text is escaped first, so a user's stays text."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _data_url(picture: bytes) -> str:
    return f"data:image/{'gif' if picture.startswith(b'GIF') else 'png'};base64,{base64.b64encode(picture).decode()}"

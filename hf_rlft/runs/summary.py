"""A run in words, for its report and its model card: the verdict, and what was run. Backticks mark names."""

import json
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from hf_rlft.data.splits import SPLITS
from hf_rlft.models.adapters import ADAPTER_CONFIG
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.hub_client import HUB_ID
from hf_rlft.runs.results import Results
from hf_rlft.runs.system import Metric, System
from hf_rlft.runs.timing import read_timings
from hf_rlft.tokens.text import UNTRAINED

Cell = dict[str, Any]
IMPROVED, WORSE, SAME, CHANGED = "improved", "worse", "same", "changed"
NOT_RECORDED = "Not recorded."
# Beyond so many decimals, a difference is rounding noise.
_DECIMALS = 9
# Over fewer examples, a bootstrap interval is much narrower than it should be.
_ENOUGH_EXAMPLES = 20


class Finding(NamedTuple):
    """One part of a verdict. `kind` is `IMPROVED`, `WORSE`, `SAME` or `CHANGED`, and gives it its colour."""

    kind: str
    label: str
    items: list[str]


class Limit(NamedTuple):
    """A cost's limit, and its mean over the last quarter of a stage's log."""

    value: float
    is_floor: bool
    in_training: float


@dataclass(frozen=True)
class Verdict:
    """What the last RL stage did, or the last stage that has results if none is RL.

    Attributes:
        start: The row that its gains are from.
        floors: The metrics of costs whose limit is a floor, for which higher is better.
    """

    stage: str
    start: str | None
    headline: str
    findings: list[Finding]
    floors: set[str]


def number(value: float, signed: bool = False) -> str:
    """Three decimals, but fewer for a large number, and enough that a tiny one does not read as 0."""
    value = round(value, _DECIMALS)
    spec = ".1f" if abs(value) >= 100 else ".1g" if 0 < abs(value) < 5e-4 else ".3f"
    return format(value or 0.0, "+" * signed + spec)


def with_interval(cell: Cell, signed: bool = False) -> str:
    return f"{number(cell['value'], signed)} [{number(cell['low'], signed)}, {number(cell['high'], signed)}]"


def change_of(gain: Cell, better: str | None) -> str:
    """A gain counts only if its whole interval is on one side of zero."""
    if round(gain["low"], _DECIMALS) <= 0 <= round(gain["high"], _DECIMALS):
        return SAME
    return CHANGED if better is None else IMPROVED if (gain["low"] > 0) == (better == "higher") else WORSE


def describe_metric(system: System, name: str, floors: set[str]) -> Metric:
    if name in floors:
        return Metric("higher", f"The mean of the cost `{name.removeprefix('cost_')}`, whose limit is a floor.")
    return system.metric(name)


def importance(system: System, metric: str) -> int:
    """Return a key that sorts the main metrics first, in the system's order."""
    return [*system.higher_is_better, metric].index(metric)


def start_of(row: str, results: Results, system: System, stages: dict[str, Any]) -> str | None:
    """Return the row that a row's gains are from. The results do not name it, but its values give it away."""
    gains = {name: cell for name, cell in results[row].items() if "gain" in cell}

    def fits(other: Mapping[str, Cell]) -> bool:
        # Stored numbers have six digits.
        return all(
            name in other
            and math.isclose(
                other[name]["value"] + cell["gain"]["value"],
                cell["value"],
                abs_tol=2e-5 * max(abs(other[name]["value"]), abs(cell["value"])) + 1e-9,
            )
            for name, cell in gains.items()
        )

    earlier = list(results)[: list(results).index(row)]
    needs = system.stages[row].needs_in(stages) if row in stages and row in system.stages else ()
    fitting = [name for name in reversed(earlier) if gains and fits(results[name])]
    return max(fitting, key=lambda name: (name in needs, name in stages), default=None)


def judge(
    results: Results, records: list[dict[str, Any]], system: System, stages: dict[str, Any], only: str | None = None
) -> Verdict | None:
    """Return `None` if no stage has results. `records` are the lines of `metrics.jsonl`, and `only` picks a stage."""
    measured = [name for name in stages if name in results and only in (None, name)]
    rewarded = {record["stage"] for record in records if "reward" in record}
    of_rl = [name for name in measured if name in rewarded and not system.stages[name].control_of]
    if not measured:
        return None
    stage = (of_rl or measured)[-1]
    row, start = results[stage], start_of(stage, results, system, stages)
    limits = _limits([record for record in records if record["stage"] == stage])
    floors = {f"cost_{name}" for name, limit in limits.items() if limit.is_floor}
    metrics = {name: describe_metric(system, name, floors) for name in sorted(row, key=partial(importance, system))}

    changes: dict[str, list[str]] = {IMPROVED: [], WORSE: [], SAME: [], CHANGED: []}
    for name, metric in metrics.items():
        if (gain := row[name].get("gain")) and not metric.is_detail and not metric.rival:
            before = results[start][name]["value"] if start else row[name]["value"] - gain["value"]
            kind = change_of(gain, metric.better)
            figures = "" if kind == SAME else f" from {number(before)} to {number(row[name]['value'])}"
            changes[kind].append(f"`{name}`{figures}")
    labels = {IMPROVED: "Improved", WORSE: "Got worse", SAME: "Did not move", CHANGED: "Also changed"}
    # A system's own cost may be measured as the metric of its name.
    checked = [_check_limit(name, limit, row.get(f"cost_{name}", row.get(name))) for name, limit in limits.items()]
    rivals = list(_against_rivals(row, metrics))
    findings = [Finding(kind, labels[kind], items) for kind, items in changes.items()]
    findings += [
        Finding(kind, label, [text for of_kind, text in checked if of_kind == kind])
        for kind, label in ((IMPROVED, "Limits held"), (SAME, "Limits in doubt"), (WORSE, "Limits not held"))
    ]
    findings += [*rivals, _beside_others(stage, start, results, metrics)]

    subject = f"RL (`{stage}`)" if of_rl else f"The stage `{stage}`"
    headline = [_headline(subject, start, changes)]
    if start and (examples := row[next(iter(metrics))]["n"]) < _ENOUGH_EXAMPLES:
        headline.append(f"That may be chance, since the held-out examples number only {examples}.")
    if unbeaten := [finding.label.rpartition(" ")[2] for finding in rivals if finding.kind != IMPROVED]:
        headline.append(f"It does not clearly beat {' or '.join(unbeaten)}.")
    if checked:
        held = sum(kind == IMPROVED for kind, _ in checked)
        alone = (
            "Its limit held."
            if held
            else "Its limit is in doubt."
            if checked[0][0] == SAME
            else "Its limit did not hold."
        )
        headline.append(alone if len(checked) == 1 else f"{held} of its {len(checked)} limits held.")
    if not checked and stages[stage].get("costs"):
        headline.append("Its limits are not judged, since it logged no step. Lower `logging_steps`.")
    return Verdict(stage, start, " ".join(headline), [finding for finding in findings if finding.items], floors)


def _headline(subject: str, start: str | None, changes: dict[str, list[str]]) -> str:
    if not any(changes.values()):
        return f"{subject} has no earlier model to be compared with."
    subject = f"Compared with `{start}`, {subject.replace('The', 'the')}" if start else subject
    improved, worse, same = (len(changes[kind]) for kind in (IMPROVED, WORSE, SAME))
    if not improved and not worse:
        return f"{subject} made no metric clearly better or worse."
    counted = f"{improved or 'no'} metric{'s' * (improved > 1)}"
    rest = f" Another {same} did not move." if same else ""
    return f"{subject} improved {counted} and made {worse or 'none'} worse.{rest}"


def _limits(records: list[dict[str, Any]]) -> dict[str, Limit]:
    limits = {}
    for key, value in {key: value for record in records for key, value in record.items()}.items():
        if found := re.fullmatch(r"costs/(.+)/(limit|at_least)", key):
            means = [mean for record in records if (mean := record.get(f"costs/{found[1]}/mean")) is not None]
            if means:
                limits[found[1]] = Limit(value, found[2] == "at_least", fmean(means[-max(1, len(means) // 4) :]))
    return limits


def _check_limit(name: str, limit: Limit, cell: Cell | None) -> tuple[str, str]:
    """Go by the held-out mean where there is one. A miss is in doubt if the interval still reaches the limit."""
    mean = limit.in_training if cell is None else cell["value"]
    is_held = mean >= limit.value if limit.is_floor else mean <= limit.value
    bound = f"`{name}` {'at least' if limit.is_floor else 'at most'} {limit.value:g}"
    in_training = f"{number(limit.in_training)} at the end of training"
    if cell is None:
        return IMPROVED if is_held else WORSE, f"{bound}: {in_training}, not measured on held-out data"
    kind = IMPROVED if is_held else SAME if cell["low"] <= limit.value <= cell["high"] else WORSE
    return kind, f"{bound}: {with_interval(cell)} on held-out data, {in_training}"


def _against_rivals(row: dict[str, Cell], metrics: dict[str, Metric]) -> Iterator[Finding]:
    for name, metric in metrics.items():
        if metric.rival:
            kind, measured = change_of(row[name], metric.better), name.removesuffix(f"_over_{metric.rival}")
            label = {IMPROVED: "Beats", WORSE: "Falls behind"}.get(kind, "No clear difference from")
            yield Finding(kind, f"{label} `{metric.rival}`", [f"`{measured}` {with_interval(row[name], signed=True)}"])


def _beside_others(stage: str, start: str | None, results: Results, metrics: dict[str, Metric]) -> Finding:
    """Set the first main metric beside that of the baselines and controls."""
    name = next((name for name, metric in metrics.items() if metric.is_main), "")
    values = {row: f"{number(cells[name]['value'])} for `{row}`" for row, cells in results.items() if name in cells}
    # A later row may be of another job, on only some of the examples.
    later = list(results)[list(results).index(stage) :]
    apart = [row for row in later if row in values and results[row][name]["n"] != results[stage][name]["n"]]
    others = [text for row, text in values.items() if row not in (stage, start, *apart)]
    return Finding(CHANGED, f"For scale, `{name}` is", [values[stage], *others] if others else [])


def is_hub_id(name: object) -> bool:
    return isinstance(name, str) and bool(HUB_ID.fullmatch(name)) and not Path(name).exists()


def base_model(stages: dict[str, Any], system: System, model: Path) -> str | None:
    """Return the name or the path of the pretrained model that a run's last model began with, if there is one."""
    # A later stage that names a model starts afresh from it.
    named = [name for name in stages if stages[name].get("model_name_or_path") or stages[name].get("start_from")]
    for name in [*named[-1:], *stages]:
        settings = stages[name]
        default = getattr(system.stages[name].config, "model_name_or_path", None)
        if settings.get("start_from"):
            adapter = json.loads(path.read_bytes()) if (path := model / ADAPTER_CONFIG).exists() else {}
            return base if is_hub_id(base := adapter.get("base_model_name_or_path")) else str(settings["start_from"])
        if base := settings.get("model_name_or_path", default):
            return None if base == UNTRAINED else str(base)
    return None


def facts(
    folder: RunFolder,
    recipe: dict[str, Any],
    system: System,
    sizes: Mapping[str, int],
    is_shared: bool = False,
    model: Path | None = None,
) -> dict[str, str]:
    """Return a sentence for each thing that was run, by its label.

    Args:
        is_shared: Whether the text may be published, so must name no path.
        model: The last stage's output, if the run's model is not in its place yet.
    """

    def named(source: str, kind: str) -> str:
        is_local = os.path.exists(os.path.expanduser(source)) or source.startswith(("/", "~", "."))  # noqa: PTH110, PTH111
        return f"A local {kind}, which is not named here." if is_shared and is_local else f"`{source}`"

    base, data = base_model(recipe["stages"], system, model or folder.model), str(recipe.get("data") or "")
    recorded = read_timings(folder.timing)
    timings = {name: recorded.get(name) if folder.is_finished(name) else None for name in recipe["stages"]}
    known = [timing for timing in timings.values() if timing]
    stages = [
        f"`{name}`" + (f" ({_steps(timing.steps)}{_duration(timing.seconds)})" if timing else "")
        for name, timing in timings.items()
    ]
    is_whole = len(known) == len(timings) and all(timing.is_whole for timing in known)
    total = f"{_duration(sum(timing.seconds for timing in known))}, without the final evaluation."
    versions = [f"{package} {version}" for package, version in recipe.get("versions", {}).items()]
    return {
        "Base model": named(base, "model") if base else "None: the weights started at random.",
        "Data": f"`{data}`, which is made up and built in."
        if data in system.built_in_data
        else (named(data, "dataset") if data else NOT_RECORDED),
        "Examples": ", ".join(f"{sizes[split]:,} {split}" for split in SPLITS if split in sizes)
        or "Not read for this page.",
        "Stages": ", ".join(stages),
        "Seed": str(recipe.get("seed", 0)),
        "Training time": (total if is_whole else f"At least {total} A part was not recorded.")
        if known
        else NOT_RECORDED,
        "Hardware": "; ".join(dict.fromkeys(name for timing in known for name in timing.hardware)) or NOT_RECORDED,
        "Versions": ", ".join(versions) or NOT_RECORDED,
    }


def repeating_command(folder: RunFolder, recipe: dict[str, Any]) -> str:
    """A run's copy of its recipe has every flag in it. The repeat must not replace the model on the Hub."""
    home, processes = folder.path.resolve(), recipe.get("world_size", 1)
    launcher = ["accelerate", "launch", "--num_processes", str(processes), "-m", "hf_rlft"]
    words = [*(launcher if processes > 1 else ["hf-rlft"]), "run", str(home / folder.recipe.name)]
    return shlex.join(
        [*words, "--output_dir", f"{home}-again", *["--push_to_hub", "false"] * bool(recipe.get("push_to_hub"))]
    )


def _steps(count: int) -> str:
    return f"{count:,} step{'s' * (count > 1)}, " if count else ""


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"

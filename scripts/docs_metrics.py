"""The reference page of metrics, from what each system declares in its `stages.py`."""

from hf_rlft.api import get_system
from hf_rlft.catalog import SYSTEMS
from hf_rlft.runs.system import COMMON_METRICS, Metric
from hf_rlft.trainers.card import markdown_table

_INTRODUCTION = """# Metrics

A run's `results.json` has a row for each model and baseline, and each row has these metrics. The report and the model
card show the same meanings.

Each figure has a `value`, a 95% interval from `low` to `high`, and `n`, the number of examples. The interval comes from
resampling the examples, so it covers the luck of the split and not the luck of the training seed. A `gain` is the
difference from the model that a stage started with, paired on the same examples.

A name with `METRIC`, `NAME` or `NUMBER` in it stands for a family of names. A metric in **bold** is a main one: a run
warns if it gets worse while the reward rises."""
_TITLES = {"dialog": "Visual dialog", "geo": "Geo-localization", "online_dt": "Online Decision Transformer"}


def page() -> str:
    """Return the Markdown of `docs/reference/metrics.md`."""
    sections = [_INTRODUCTION, "## Your own rewards and costs", _metrics_table(COMMON_METRICS)]
    sections += ["For a cost whose limit is a floor (`at_least`), higher is better."]
    for system in map(get_system, SYSTEMS):
        rows = [["row", "what it is"], *([f"`{name}`", meaning] for name, meaning in system.rows.items())]
        title = _TITLES.get(system.name, system.name.capitalize())
        sections += [f"## {title}", _metrics_table(system.metrics), markdown_table(rows)]
    return "\n\n".join(sections) + "\n"


def _metrics_table(metrics: dict[str, Metric]) -> str:
    table = [["metric", "better", "meaning"]]
    for name, metric in metrics.items():
        better = "as `METRIC`" if "METRIC" in name else metric.better or "neither"
        table.append([f"**`{name}`**" if metric.is_main else f"`{name}`", better, metric.meaning])
    return markdown_table(table)


if __name__ == "__main__":
    print(page(), end="")

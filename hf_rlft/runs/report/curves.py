"""The lines of `metrics.jsonl`, as a series for each metric of each stage."""

from collections import defaultdict
from typing import Any

# Pairs of a step and a value.
Series = list[tuple[float, float]]
Curves = dict[str, Series]


def curves_by_stage(records: list[dict[str, Any]]) -> dict[str, Curves]:
    stages: dict[str, Curves] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for name, value in record.items():
            if name != "step" and isinstance(value, int | float):
                stages[record["stage"]][name].append((record["step"], value))
    return {stage: dict(curves) for stage, curves in stages.items()}


def names_under(curves: Curves, group: str) -> list[str]:
    """Return each NAME that has a curve `GROUP/NAME/mean`."""
    found = [name for name in curves if name.startswith(f"{group}/") and name.endswith("/mean")]
    return [name.removeprefix(f"{group}/").removesuffix("/mean") for name in found]

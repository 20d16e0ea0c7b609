"""Laying out the results: a block for each metric, with a figure for each row, and every gain drawn on one scale."""

from collections.abc import Mapping
from dataclasses import dataclass

from hf_rlft.runs.results import Results
from hf_rlft.runs.summary import Cell, change_of, describe_metric, importance
from hf_rlft.runs.system import Metric, System

# In percent of a drawing's width: where zero is, and how far the largest gain reaches from there.
_ZERO, _REACH = 50, 46


@dataclass(frozen=True)
class Gain:
    """A gain, with the places of its interval's ends and of its value, in percent of the drawing's width."""

    cell: Cell
    change: str
    low: float
    value: float
    high: float


@dataclass(frozen=True)
class Block:
    """One metric. `n` is `None` if the rows differ in it."""

    name: str
    metric: Metric
    n: int | None
    cells: dict[str, Cell]
    gains: dict[str, Gain]


def make_blocks(results: Results, system: System, floors: set[str]) -> list[Block]:
    """Return the main metrics first."""
    blocks = []
    for name in dict.fromkeys(name for row in results.values() for name in row):
        metric = describe_metric(system, name, floors)
        cells = {row: of_row[name] for row, of_row in results.items() if name in of_row}
        sizes = {cell["n"] for cell in cells.values()}
        blocks.append(Block(name, metric, sizes.pop() if len(sizes) == 1 else None, cells, _gains(cells, metric)))
    return sorted(blocks, key=lambda block: (importance(system, block.name), not block.gains))


def _gains(cells: Mapping[str, Cell], metric: Metric) -> dict[str, Gain]:
    gains = {row: cell["gain"] for row, cell in cells.items() if "gain" in cell}
    largest = max((abs(gain[end]) for gain in gains.values() for end in ("low", "high")), default=0) or 1
    return {
        row: Gain(
            gain,
            change_of(gain, metric.better),
            *(round(_ZERO + _REACH * gain[key] / largest, 1) for key in ("low", "value", "high")),
        )
        for row, gain in gains.items()
    }

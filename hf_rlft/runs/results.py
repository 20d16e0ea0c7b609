"""Measurements with intervals, as `results.json` holds them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from hf_rlft.runs.processes import track

Results = dict[str, dict[str, dict[str, Any]]]
RATE = (0.0, 1.0)
_RESAMPLES = 1000
_MOST_EXAMPLES_KEPT = 500


class ResultsWithTables(Results):
    """Results, and further tables by their titles. Each is a header and then its lines."""

    def __init__(self, results: Results, tables: dict[str, list[list[str]]]) -> None:
        super().__init__(results)
        self.tables = tables


@dataclass
class Measure:
    """A statistic of `n` examples. Its interval comes from resampling the examples, so covers the split's own luck.

    Attributes:
        statistic: Takes the indices of some examples, with repeats.
        bounds: The range that it can lie in.
    """

    statistic: Callable[[np.ndarray], float]
    n: int
    bounds: tuple[float, float] = (0.0, math.inf)

    @classmethod
    def mean(cls, values: np.ndarray, bounds: tuple[float, float] = (0.0, math.inf)) -> "Measure":
        """The mean of one value for each example."""
        return cls(lambda rows: float(values[rows].mean()), len(values), bounds)

    @classmethod
    def ratio(cls, sums: np.ndarray, counts: np.ndarray, bounds: tuple[float, float] = (0.0, math.inf)) -> "Measure":
        """The mean of some values, of which each example has a sum and a count. A count may be 0."""
        overall = float(sums.sum() / counts.sum())

        def statistic(rows: np.ndarray) -> float:
            return float(sums[rows].sum() / count) if (count := counts[rows].sum()) else overall

        return cls(statistic, len(sums), bounds)

    def minus(self, other: "Measure") -> "Measure":
        """The paired difference from a measure of the same examples."""
        return Measure(lambda rows: self.statistic(rows) - other.statistic(rows), self.n, (-math.inf, math.inf))

    @cached_property
    def value(self) -> float:
        return self.statistic(np.arange(self.n))

    @cached_property
    def resampled(self) -> np.ndarray:
        draws = _kept_draws(self.n) if self.n <= _MOST_EXAMPLES_KEPT else _draws(self.n)
        return np.array(list(map(self.statistic, draws)))


def _draws(n: int) -> Iterator[np.ndarray]:
    """The same draws for every measure of this size, which is what pairs them."""
    generator = np.random.default_rng(0)
    return (generator.integers(n, size=n) for _ in range(_RESAMPLES))


@lru_cache(maxsize=4)
def _kept_draws(n: int) -> list[np.ndarray]:
    """For few examples, drawing takes longer than most statistics do."""
    return list(_draws(n))


def summarize(measures: dict[str, Measure], start: dict[str, Measure] | None = None) -> dict[str, dict[str, Any]]:
    """Return one row of results. With `start`, measured on the same examples, each metric also has its paired gain."""
    row = {}
    for name, measure in track(measures.items(), "Intervals"):
        row[name] = _interval(measure.value, measure.resampled, measure.n, measure.bounds)
        if start is not None and name in start:
            gain, resampled = measure.value - start[name].value, measure.resampled - start[name].resampled
            row[name]["gain"] = _interval(gain, resampled, measure.n, (-math.inf, math.inf))
    return row


def _interval(value: float, resampled: np.ndarray, n: int, bounds: tuple[float, float]) -> dict[str, Any]:
    # Centred on the value, since repeats bias some statistics: they make FID larger.
    below, above = np.percentile(resampled - resampled.mean(), [2.5, 97.5])
    low, high = np.clip([value + min(below, 0), value + max(above, 0)], *bounds)
    return {"value": _round(np.clip(value, *bounds)), "low": _round(low), "high": _round(high), "n": n}


def _round(number: float) -> float:
    return float(f"{number:.6g}")


def format_cell(result: dict[str, Any] | None, signed: bool = False) -> str:
    if result is None:
        return ""
    spec = "+.3f" if signed else ".3f"
    return f"{result['value']:{spec}} [{result['low']:{spec}}, {result['high']:{spec}}]"


def tabulate(results: Results) -> list[list[str]]:
    """Return a header and then a line for each metric, with a column for each row, followed by one for its gain."""
    metrics = list(dict.fromkeys(metric for row in results.values() for metric in row))
    columns = [["metric", *metrics]]
    for name, row in results.items():
        columns.append([name, *(format_cell(row.get(metric)) for metric in metrics)])
        if any("gain" in result for result in row.values()):
            columns.append([f"{name} gain", *(format_cell(row.get(x, {}).get("gain"), signed=True) for x in metrics)])
    return list(map(list, zip(*columns, strict=True)))

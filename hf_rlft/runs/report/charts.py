"""Laying out curves for the page's SVG. Drawn by matplotlib, a run's charts would take seconds and megabytes."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

from hf_rlft.runs.report.signs import Curves, Series

# The plot's edges inside a picture of 320 by 170.
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 308, 8, 148
_MOST_POINTS = 240
_MOST_DOTS = 20
_MAIN = re.compile(r"loss|reward|kl|entropy|rewards/.*/mean|costs/.*/(mean|multiplier)")
_LEFT_OUT = re.compile(r"epoch|num_tokens|runtime|.*_per_second|costs/.*/(limit|at_least)|cache/.*/total_.*")


@dataclass(frozen=True)
class Line:
    """One run's `train` or `held-out` values, or its `limit`."""

    run: int
    kind: str
    points: list[tuple[float, float]]

    @property
    def has_dots(self) -> bool:
        return self.kind != "limit" and len(self.points) <= _MOST_DOTS


@dataclass(frozen=True)
class Chart:
    """Lines and ticks, in the picture's coordinates."""

    title: str
    is_main: bool
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def make_charts(runs: list[Curves], measured: Collection[str]) -> list[Chart]:
    """Return a chart for each metric of one stage, with every run's training and held-out values, and a cost's limit.

    Args:
        measured: The metrics of the results, whose charts are among the main ones.
    """
    charts = []
    for name in dict.fromkeys(name.removeprefix("eval_") for curves in runs for name in curves):
        sources = {"train": name} if name.endswith("/multiplier") else {"train": name, "held-out": f"eval_{name}"}
        if name.startswith("costs/") and name.endswith("/mean"):
            floor = name.removesuffix("mean") + "at_least"
            sources["limit"] = floor if any(floor in curves for curves in runs) else name.removesuffix("mean") + "limit"
        found = [
            (n, kind, curves[key]) for n, curves in enumerate(runs) for kind, key in sources.items() if key in curves
        ]
        if not _LEFT_OUT.fullmatch(name) and any(len(series) > 1 for _, _, series in found):
            charts.append(_lay_out(name, name in measured or bool(_MAIN.fullmatch(name)), found))
    return charts


def _lay_out(title: str, is_main: bool, found: list[tuple[int, str, Series]]) -> Chart:
    thinned = [_thinned(series) for _, _, series in found]
    steps, values = np.concatenate(thinned).T
    x_ticks = np.asarray(MaxNLocator(4, integer=True).tick_values(0, max(steps.max(), 1)))
    # Else rounding noise would fill the chart, under ticks that all read the same.
    margin = max(0.0, (abs(values).max() or 1) * 0.01 - np.ptp(values))
    y_ticks = np.asarray(MaxNLocator(4).tick_values(values.min() - margin, values.max() + margin))

    def across(x: np.ndarray) -> list[float]:
        return np.interp(x, x_ticks[[0, -1]], [_LEFT, _RIGHT]).round(1).tolist()

    def down(y: np.ndarray) -> list[float]:
        return np.interp(y, y_ticks[[0, -1]], [_BOTTOM, _TOP]).round(1).tolist()

    lines = [
        Line(run, kind, list(zip(across(points[:, 0]), down(points[:, 1]), strict=True)))
        for (run, kind, _), points in zip(found, thinned, strict=True)
    ]
    return Chart(
        title.removesuffix("/mean"),
        is_main,
        lines,
        list(zip(across(x_ticks), (f"{tick:g}" for tick in x_ticks), strict=True)),
        list(zip(down(y_ticks), (f"{tick:.4g}" for tick in y_ticks), strict=True)),
    )


def _thinned(series: Series) -> np.ndarray:
    parts = np.array_split(np.array(series, dtype=float), min(len(series), _MOST_POINTS))
    return np.array([part.mean(axis=0) for part in parts])

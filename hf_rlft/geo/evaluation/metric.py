"""The search metrics as an `evaluate` module. It stands alone so that training need not import `evaluate`."""

import datasets
import evaluate
import numpy as np

from hf_rlft.geo.data.atlas import grid_of


class GeoMetrics(evaluate.Metric):
    """Success ratio, steps and deviation, for the paths of any agent."""

    def _info(self) -> evaluate.MetricInfo:
        cell = datasets.Value("int64")
        return evaluate.MetricInfo(
            description="Active geo-localization. Steps and deviation are over the successes, if there are any.",
            citation="Sarkar et al., GOMAA-Geo: GOal Modality Agnostic Active Geo-localization, NeurIPS 2024.",
            inputs_description="Each episode's cells from its start to its end, and its goal's cell.",
            features=datasets.Features({"predictions": datasets.List(cell), "references": cell}),
        )

    def _compute(self, predictions: list[list[int]], references: list[int], grid_size: int = 5) -> dict[str, float]:
        successes = [path for path, goal in zip(predictions, references, strict=True) if path[-1] == goal]
        metrics = {"success_ratio": len(successes) / len(predictions)}
        if successes:
            metrics["steps"] = float(np.mean([len(path) - 1 for path in successes]))
            shortest = np.mean([int(grid_of(grid_size).distances[path[0], path[-1]]) for path in successes])
            metrics["deviation"] = metrics["steps"] - float(shortest)
        return metrics

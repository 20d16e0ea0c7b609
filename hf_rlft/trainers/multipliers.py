"""The multipliers of a trainer's costs, from one batch of rollouts to the next."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from hf_rlft.data.storage import read_json, write_json
from hf_rlft.errors import InputError
from hf_rlft.objectives.duals import relative_violations, update_multipliers
from hf_rlft.rewards.cost import Cost

logger = logging.getLogger(__name__)

_FILE = "multipliers.json"
_RECENT_BATCHES = 20


class Multipliers:
    """One multiplier for each cost. Every process updates its own from the same gathered costs, so they stay equal."""

    def __init__(self, costs: Sequence[Cost]) -> None:
        if not all(isinstance(cost, Cost) for cost in costs):
            raise InputError("Every one of `costs` needs a limit: pass `Cost(fn, limit=...)`.")
        self.costs = list(costs)
        self.names = [cost.name for cost in costs]
        if len(set(self.names)) < len(costs):
            raise InputError(f"The costs are named {self.names}. Give each its own, with `Cost(..., name=...)`.")
        self.values, self._integrals = self._setting("initial_multiplier"), self._setting("initial_multiplier")
        # Each cost's mean and variance in the latest batches, oldest first.
        self._recent = torch.full((_RECENT_BATCHES, 2, len(costs)), torch.nan, dtype=torch.float64)
        self._reported: set[str] = set()

    def update(self, costs: Tensor) -> None:
        """Move once, given every process's costs of shape `(B, K)`."""
        costs, limits, caps = costs.cpu().double(), self._setting("ceiling"), self._setting("max_multiplier")
        hinged = self._setting("hinge").bool()
        costs = torch.where(hinged, costs.maximum(limits), costs)
        mean = costs.nanmean(dim=0)
        moments = torch.stack([mean, (costs - mean).square().nanmean(dim=0)])
        self._recent = torch.cat([self._recent[1:], moments[None]])
        latest, smoothed = (
            torch.where(self._setting("relative").bool(), violation, mean - limits)
            for violation in relative_violations(self._recent[:, 0], self._recent[:, 1], limits)
        )
        increments, proportional = (
            self._setting("learning_rate") * smoothed,
            self._setting("damping") * ~hinged * latest,
        )
        self.values, self._integrals = update_multipliers(self.values, self._integrals, increments, proportional, caps)
        for name, message in self.unmet_limits().items():
            index = self.names.index(name)
            # One that starts at its cap has yet to show what it can do there.
            has_risen = self.costs[index].initial_multiplier < caps[index]
            if has_risen and self._integrals[index] >= caps[index] and name not in self._reported:
                self._reported.add(name)
                logger.warning("%s Its multiplier is at its cap, so the limit may be out of reach.", message)

    def describe(self, costs: Tensor) -> dict[str, float]:
        """Return what to log of each cost, given every process's costs of shape `(B, K)`."""
        metrics: dict[str, float] = {}
        for cost, values, multiplier in zip(self.costs, costs.T, self.values.tolist(), strict=True):
            known = cost.sign * values[~values.isnan()]
            figures = {"mean": float(known.mean()), "std": float(known.std()) if len(known) > 1 else torch.nan}
            figures |= {**cost.bound, "multiplier": multiplier}
            metrics |= {f"costs/{cost.name}/{kind}": value for kind, value in figures.items()}
        return metrics

    def recent_means(self) -> list[float]:
        """Return each cost's mean over the latest batches, in its function's own sign."""
        return (self._recent[:, 0].nanmean(dim=0) * self._setting("sign")).tolist()

    def unmet_limits(self) -> dict[str, str]:
        """Describe each cost whose recent mean is beyond its limit by more than a fifth."""
        return {
            cost.name: f"Cost '{cost.name}' has not met its limit of {cost.sign * cost.ceiling:g}: "
            f"its recent mean is {mean:.4g}."
            for cost, mean in zip(self.costs, self.recent_means(), strict=True)
            if cost.sign * mean > cost.ceiling + 0.2 * abs(cost.ceiling)
        }

    def save(self, checkpoint: Path) -> None:
        states = {
            name: {
                "multiplier": float(self.values[index]),
                "integral": float(self._integrals[index]),
                "recent": [None if pair.isnan().any() else pair.tolist() for pair in self._recent[..., index]],
            }
            for index, name in enumerate(self.names)
        }
        checkpoint.mkdir(parents=True, exist_ok=True)
        write_json(checkpoint / _FILE, {"costs": states})

    def load(self, checkpoint: Path) -> None:
        """Restore each multiplier by its cost's name. A cost that the checkpoint lacks starts afresh."""
        stored = read_json(checkpoint / _FILE) if (checkpoint / _FILE).exists() else {}
        for index, name in enumerate(self.names):
            if (state := stored.get("costs", {}).get(name)) is None:
                logger.warning("%s has no multiplier for cost '%s', which starts afresh.", checkpoint, name)
                continue
            self.values[index], self._integrals[index] = state["multiplier"], state["integral"]
            for back, pair in enumerate(reversed(state["recent"]), start=1):
                self._recent[-back, :, index] = self._recent.new_tensor(pair or [torch.nan] * 2)

    def _setting(self, name: str) -> Tensor:
        return torch.tensor([getattr(cost, name) for cost in self.costs], dtype=torch.float64)

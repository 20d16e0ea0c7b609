"""What the caches of a trainer's rewards have done."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerState

from hf_rlft.data.storage import read_json, write_json
from hf_rlft.rewards.reward import Reward

_FILE = "reward_caches.json"


class CacheLog(TrainerCallback):
    """Counts the lookups of training, over all processes, since the last log and in total.

    Args:
        reset: What a new epoch resets: `never`, the totals (`counters`), or the cached scores too (`scores`).
    """

    def __init__(self, scorers: Mapping[str, Any], reset: str) -> None:
        self.rewards = {
            name: scorer for name, scorer in scorers.items() if isinstance(scorer, Reward) and scorer.cache_size
        }
        self.reset = reset
        self._seen = self._counts()
        self._interval: Counter[str] = Counter()
        self._total: Counter[str] = Counter()
        self._epoch = 0

    def count(self, is_training: bool) -> None:
        """Take in the lookups since the last call. Every process must call this."""
        new, self._seen = self._counts() - self._seen, self._counts()
        if self.rewards and is_training:
            new = sum(gather_object([new]), Counter())
            self._interval += new
            self._total += new

    def take(self) -> dict[str, float]:
        """Return a log's metrics, and begin a new interval. Every process must call this."""
        metrics: dict[str, float] = {}
        for name, reward in self.rewards.items():
            for prefix, counts in (("", self._interval), ("total_", self._total)):
                hits, misses = counts[f"{name}/hits"], counts[f"{name}/misses"]
                figures = {"hits": hits, "misses": misses, "hit_rate": hits / max(hits + misses, 1)}
                metrics |= {f"cache/{name}/{prefix}{kind}": value for kind, value in figures.items()}
            metrics[f"cache/{name}/size"] = sum(gather_object([reward.cache_info().size]))
        self._interval.clear()
        return metrics

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        # Not `on_epoch_begin`, which a resume also calls in the middle of an epoch.
        previous, self._epoch = self._epoch, int(state.epoch or 0)
        if self._epoch != previous and self.reset != "never":
            self._total.clear()
            for reward in self.rewards.values():
                reward.reset_cache(keep_scores=self.reset == "counters")
            self._seen = self._counts()

    def save(self, checkpoint: Path) -> None:
        """Keep the counts but not the scores, which a reward that is edited before the resume would make stale."""
        state = {"interval": self._interval, "total": self._total, "epoch": self._epoch}
        write_json(checkpoint / _FILE, state)

    def load(self, checkpoint: Path) -> None:
        if (path := checkpoint / _FILE).exists():
            state = read_json(path)
            self._interval, self._total = Counter(state["interval"]), Counter(state["total"])
            self._epoch = state["epoch"]

    def _counts(self) -> Counter[str]:
        infos = {name: reward.cache_info() for name, reward in self.rewards.items()}
        return Counter({f"{name}/{kind}": getattr(infos[name], kind) for name in infos for kind in ("hits", "misses")})

"""A score with a limit."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import PreTrainedModel

from hf_rlft.errors import InputError
from hf_rlft.rewards.classifier import ClassifierScore
from hf_rlft.rewards.reward import NOT_SCORES, awaited


@dataclass
class Cost:
    """Asks that the mean of `fn` stay at or below `limit`. The trainer learns a multiplier to make it so.

    Each cost is z-scored within its group, and a completion's advantage is (A_reward − Σ λ · A_cost) / (1 + Σ λ), where
    λ is a cost's multiplier. Normalising the sum instead would cancel the multipliers. So at λ = 1 a cost weighs as
    much as the reward does under `scale_rewards="group"`.

    λ moves once after each batch of rollouts, and never in evaluation. It is equal on every process, and checkpoints
    keep it under the cost's name. The controller is proportional-integral (Stooke et al., 2020, arXiv 2007.03964),
    since plain dual ascent swings without end under normalised advantages.

    The trainer logs `costs/NAME/mean`, `std`, `multiplier`, and `limit` or `at_least`. When training ends, a warning
    names each cost whose mean over the last 20 batches is more than 20% beyond its limit.

    Args:
        fn: Called as TRL calls a reward, and may be async. A row whose cost is `None` is neither helped nor hurt by
            it. `fn` may also be a sequence classifier, loaded or by its name, as in Safe RLHF (arXiv 2310.12773), which
            is read as `ClassifierScore` reads it.
        limit: The most that the mean may be, in the units of `fn`.
        at_least: A floor for the mean, in place of `limit`.
        label: The label whose probability is the cost, if `fn` is a classifier that has several.
        name: The name in logs and checkpoints. By default, the function's.
        initial_multiplier: The value of λ at the start of training.
        learning_rate: The integral gain: how far the multiplier moves in one batch of rollouts, for a violation of 1.
        damping: The proportional gain: a part of the multiplier that follows the violation at once.
        max_multiplier: The cap, which keeps a limit that cannot be met from growing the multiplier for ever.
            Reaching it logs that the limit may be out of reach.
        relative: Whether violations are divided by the larger of the limit and the cost's spread, and then clipped, so
            that the gains suit any unit. `relative=False, damping=0` is plain dual ascent.
        hinge: Whether rows under the limit count as just at it, so cannot make up for those over it. The multiplier
            then never falls, and so is not damped.
    """

    fn: Any
    limit: float | None = None
    _: KW_ONLY
    at_least: float | None = None
    label: str | None = None
    name: str = ""
    initial_multiplier: float = 0.0
    learning_rate: float = 0.06
    damping: float = 4.0
    max_multiplier: float = 10.0
    relative: bool = True
    hinge: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.fn, str | Path | PreTrainedModel | PeftModel):
            self.fn = ClassifierScore(self.fn, self.label)
        elif self.label is not None and not isinstance(self.fn, ClassifierScore):
            raise InputError(f"Cost: `label` is for a classifier, but {self.fn!r:.100} is none. Remove it.")
        if not callable(self.fn):
            raise InputError(f"Cost needs a function, called as TRL calls a reward, but got {self.fn!r}.")
        named = self.fn.func if isinstance(self.fn, partial) else self.fn
        self.name = self.name or getattr(named, "__name__", type(named).__name__)
        if (self.limit is None) == (self.at_least is None):
            raise InputError(f"Cost '{self.name}' needs one of `limit` and `at_least`. For both, make two costs.")
        if not math.isfinite(self.ceiling):
            [(kind, value)] = self.bound.items()
            raise InputError(f"Cost '{self.name}': `{kind}` must be a finite number, but is {value}.")
        if not (self.learning_rate >= 0 and self.damping >= 0 and 0 <= self.initial_multiplier <= self.max_multiplier):
            raise InputError(
                f"Cost '{self.name}': `learning_rate`, `damping` and `initial_multiplier` must be 0 or more, and "
                "`initial_multiplier` at most `max_multiplier`."
            )

    @property
    def sign(self) -> int:
        """A floor on a score is a limit on its negative, so trainers see `sign` times each score."""
        return 1 if self.at_least is None else -1

    @property
    def ceiling(self) -> float:
        """The limit on what calling the cost returns."""
        return -self.at_least if self.at_least is not None else float(self.limit or 0)

    @property
    def bound(self) -> dict[str, float]:
        """The `limit` or the `at_least`, under that key."""
        return {"limit" if self.at_least is None else "at_least": self.sign * self.ceiling}

    def __call__(self, **columns: Any) -> list[float | None]:
        scores = awaited(self.fn(**columns))
        if self.at_least is None or isinstance(scores, NOT_SCORES):
            return scores
        return [None if score is None else -float(score) for score in scores]

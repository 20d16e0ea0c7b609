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

    Args:
        fn: Called as TRL calls a reward. A row whose cost is `None` is neither helped nor hurt by it.
            It may also be a sequence classifier, loaded or by its name, as in Safe RLHF (arXiv 2310.12773).
        limit: In the units of `fn`.
        at_least: A floor for the mean, in place of `limit`.
        label: The label whose probability is the cost, if `fn` is a classifier that has several.
        name: The name in logs and checkpoints. By default, the function's.
        initial_multiplier: At 1, the cost weighs as much as the reward.
        learning_rate: How far the multiplier moves in one batch of rollouts, for a violation of 1.
        damping: The proportional gain: a part of the multiplier that follows the violation at once.
        max_multiplier: The cap, which keeps a limit that cannot be met from growing the multiplier for ever.
        relative: Whether violations are measured against the cost's own scale, so that the gains suit any unit.
            `relative=False, damping=0` is plain dual ascent.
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

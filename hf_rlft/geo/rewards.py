"""Rewards for moves. Each takes the distances to the goal before and after, and whether the move is a revisit."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_rlft.errors import InputError, suggest
from hf_rlft.runs.user_code import import_function

MoveReward = Callable[[Tensor, Tensor, Tensor], Tensor]
_ARRIVAL = 2.0


def dense(before: Tensor, after: Tensor, revisited: Tensor) -> Tensor:
    """The paper's: +2 on the goal, +1 for a new cell that is nearer to it, and −1 for any other."""
    return torch.where(after == 0, _ARRIVAL, torch.where((after < before) & ~revisited, 1.0, -1.0))


def sparse(before: Tensor, after: Tensor, revisited: Tensor) -> Tensor:
    """+2 on the goal, and 0 elsewhere."""
    return torch.where(after == 0, _ARRIVAL, 0.0)


REWARDS: dict[str, MoveReward] = {"dense": dense, "sparse": sparse}


def find_reward(name: str) -> MoveReward:
    """Return a built-in reward, or a user's `module:function` once it has scored some moves."""
    if name in REWARDS:
        return REWARDS[name]
    if ":" not in name:
        raise InputError(f"`reward` is '{name}', which is not built in nor `module:function`. {suggest(name, REWARDS)}")
    reward = import_function(name)
    advice = "It must take the tensors `before`, `after` and `revisited`, and return a finite tensor of their shape."
    try:
        scores = reward(torch.tensor([1, 2, 1]), torch.tensor([0, 1, 2]), torch.tensor([False, False, True]))
    except TypeError as error:
        raise InputError(f"The reward '{name}' cannot be called ({error}). {advice}") from None
    if not isinstance(scores, Tensor) or scores.shape != (3,) or not scores.isfinite().all():
        raise InputError(f"The reward '{name}' gave {scores!r} for three moves. {advice}")
    return reward

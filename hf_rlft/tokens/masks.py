"""What sampling and scoring ask of a grammar, whatever kind it is.

"Columns" are the head's outputs: indices into a grammar's `token_ids`, or token ids where it has none.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

ALL_COLUMNS = slice(None)
# Takes states `(...)` and a range of columns. Returns shape `(..., V)`, true where a column cannot come next.
Forbidden = Callable[[Tensor, slice], Tensor]


class Trace(NamedTuple):
    """Whole completions under a grammar. The tensors have shape `(B, T)`.

    Attributes:
        states: The state before each token. A token keeps only this number, and its mask is made when it is needed.
        is_forced: Whether the token was the only one allowed, so that its probability is 1 whatever the model says.
    """

    columns: Tensor
    states: Tensor
    is_forced: Tensor
    forbidden: Forbidden


class Follower(Protocol):
    """Where each row of a batch stands in its grammar. After its end, or a forbidden token, a row can only end.

    Attributes:
        device: Where its state is, and so the tensors that it takes and gives.
    """

    device: torch.device

    def forbidden(self, device: torch.device) -> Tensor:
        """Return which columns cannot come next, shape `(B, V)`, on the device of the logits."""

    def forced(self) -> Tensor:
        """Return the only column that may come next in each row, or −1 where there is a choice."""

    def advance(self, columns: Tensor, moves: Tensor) -> None:
        """Take one column in each of the rows that `moves` marks."""

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows, in this order. A row may be named twice."""


def unpack(packed: Tensor, width: int) -> Tensor:
    """Turn masks with a bit for each allowed token into shape `(..., width)`, true for the forbidden ones."""
    eights = _unset_bits(packed.device).index_select(0, packed.flatten().int())
    return eights.view(torch.bool).view(*packed.shape[:-1], 8 * packed.size(-1))[..., :width]


@cache
def _unset_bits(device: torch.device) -> Tensor:
    """For each byte, eight booleans in one integer, so that one lookup unpacks it."""
    with torch.inference_mode(False):
        return (torch.arange(256)[:, None] >> torch.arange(8) & 1 == 0).view(torch.int64)[:, 0].to(device)

"""A head that scores an option by a dot product, so that ranking needs no pass of the LM over the options."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_rlft.dialog.turns import PADDING

_LONGEST = 12


class Ranker(nn.Module):
    def __init__(self, vocab_size: int, state_size: int, context_size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocab_size, state_size)
        self.lengths = nn.Embedding(_LONGEST + 1, state_size)
        self.option = _network(3 * state_size, state_size)
        self.query = _network(2 * state_size + context_size, state_size)

    def options(self, tokens: Tensor) -> Tensor:
        """Return a vector `(N, H)` for each option `(N, L)`, from its words, its first word and its length."""
        counts = (real := tokens != PADDING).sum(dim=1)
        bags = functional.embedding_bag(tokens[real], self.words.weight, counts.cumsum(dim=0) - counts, mode="mean")
        parts = [
            _standard(bags),
            _standard(self.words(tokens[:, 0].clamp(min=0))),
            self.lengths(counts.clamp(max=_LONGEST)),
        ]
        return self.option(torch.cat(parts, dim=-1))

    def queries(self, states: Tensor, questions: Tensor, contexts: Tensor) -> Tensor:
        """Return a vector `(N, H)` for each question `(N, L)`, given the LM's state after it and what was seen."""
        bags = (self.words(questions.clamp(min=0)) * (questions != PADDING)[..., None]).sum(dim=1)
        return self.query(torch.cat([_standard(states), _standard(bags), contexts], dim=-1))


def _network(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 2 * outputs), nn.GELU(), nn.Linear(2 * outputs, outputs))


def _standard(vectors: Tensor) -> Tensor:
    return functional.layer_norm(vectors, vectors.shape[-1:])

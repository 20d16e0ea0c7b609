"""A head that scores an option by a dot product, so that ranking needs no pass of the LM over the options."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_rlft.dialog.turns import PADDING

_LONGEST = 12
# What an option's word starts out earning for being in the question, and in the history. Common words learn their own.
_ECHO_START = (1.0, 0.4)
_ECHO_UNIT = 3.0


class Ranker(nn.Module):
    def __init__(self, vocab_size: int, state_size: int, context_size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocab_size, state_size)
        self.lengths = nn.Embedding(_LONGEST + 1, state_size)
        self.echoes = nn.Parameter(torch.tensor(_ECHO_START)[:, None].repeat(1, vocab_size) / _ECHO_UNIT)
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

    def queries(self, states: Tensor, questions: Tensor, histories: Tensor, contexts: Tensor) -> Tensor:
        """Return a vector, and then what each word of the vocabulary earns, `(N, H + V)`.

        Args:
            states: Shape `(N, H)`: the LM's after each question.
            questions: Shape `(N, L)`, padded, as are the `histories` before them.
            contexts: What was seen.
        """
        bags = (self.words(questions.clamp(min=0)) * (questions != PADDING)[..., None]).sum(dim=1)
        vectors = self.query(torch.cat([_standard(states), _standard(bags), contexts], dim=-1))
        nothing = self.echoes.new_zeros(len(states), self.echoes.size(1))
        said = torch.stack([nothing.scatter(1, tokens.clamp(min=0), 1) for tokens in (questions, histories)], dim=1)
        return torch.cat([vectors, _ECHO_UNIT * (said * self.echoes).sum(dim=1)], dim=-1)


def option_scores(queries: Tensor, vectors: Tensor, tokens: Tensor, choices: Tensor) -> Tensor:
    """Return the scores `(N, C)` of `choices` among options with `vectors` `(U, H)` and `tokens` `(U, L)`."""
    own, echoes, words = queries[:, None, : vectors.size(1)], queries[:, vectors.size(1) :], tokens[choices]
    echoed = echoes.gather(1, words.clamp(min=0).flatten(1)).view_as(words) * (words != PADDING)
    return (own * vectors[choices]).sum(dim=-1).float() + echoed.sum(dim=-1)


def _network(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 2 * outputs), nn.GELU(), nn.Linear(2 * outputs, outputs))


def _standard(vectors: Tensor) -> Tensor:
    return functional.layer_norm(vectors, vectors.shape[-1:])

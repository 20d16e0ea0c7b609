"""A learned gate on copying from the prompt, after the pointer-generator's (See et al., arXiv 1704.04368).

A small decoder cannot keep track of how much it has copied, or of which entities it has still to name. Taught that
through its own weights, it forgets what the document says, or writes on and on. `copy_gate=False` leaves the gate out.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from hf_rlft.data.batches import RolloutBatch
from hf_rlft.data.segmentation import is_unspaced
from hf_rlft.summarization.data.controls import ABSTRACTIVENESS, ENTITIES
from hf_rlft.summarization.data.prompts import Prompts
from hf_rlft.summarization.data.text import copied_runs, count_mentions, plain_words

# A weight of 1 moves a logit by this much, so that the countdown's learning rate suits the gate.
_LOGITS_PER_WEIGHT = 4.0
# So many imagined words in the middle of the bin keep the first real ones from swinging the density.
_IMAGINED_WORDS = 2
_SHARPNESS = 8
_WORDS_PER_WEIGHT = 20
_MOST_ROWS, _RIDGE = 32_768, 1e-2

Ids = tuple[int, ...]


class Reading(NamedTuple):
    """How a summary stands to the requested bin, after one of its tokens.

    Attributes:
        too_much: From 0 to 1, whether one more copied word would take its density over the bin.
        too_little: From 0 to 1, whether its density is under the bin.
        copying_tokens: Those that would begin a word which goes on with the run being copied.
    """

    too_much: float
    too_little: float
    copying_tokens: list[int]


class _Row(NamedTuple):
    """What a prompt holds, and the features `(F, D)` of each token so far."""

    words: list[str]
    level: int | None
    entities: list[str]
    features: list[Tensor]


class CopyGate(nn.Module):
    """Gives an offset `(B, T, D)` for the head's input, which moves the logits of a few tokens by learned amounts.

    For abstractiveness, these are the words that would go on copying, with a weight for each level and for both sides
    of a `Reading`. For entities, they are the names that are still missing, with a second weight that counts for
    more as the summary grows, and the end token while any is. The weights start from zero. The head must stay frozen.
    """

    def __init__(self, lm: Any, tokenizer: PreTrainedTokenizerBase, prompts: Prompts) -> None:
        super().__init__()
        self.tokenizer, self.prompts, controls = tokenizer, prompts, prompts.controls
        # By level, of which 0 copies most.
        self.bins = [*pairwise([0.0, *controls.density_edges, math.inf])][::-1]
        self._of_copying = (2 + len(self.bins)) * controls.takes(ABSTRACTIVENESS)
        self.weight = nn.Parameter(torch.zeros(self._of_copying + 3 * controls.takes(ENTITIES)))
        # Not buffers: they stay on the host, and whole when the model is sharded.
        self._head = lm.get_output_embeddings().weight.detach().cpu()
        rows = self._head[:: len(self._head) // _MOST_ROWS + 1].float()
        covariance = rows.T.cov()
        ridge = _RIDGE * covariance.diagonal().mean() * torch.eye(len(covariance))
        self._mean_row, self._precision = rows.mean(dim=0), torch.linalg.inv(covariance + ridge)
        # T5 with a tied head scales its states down first.
        self._scale = math.sqrt(rows.size(1)) if getattr(lm.config, "scale_decoder_outputs", False) else 1.0
        self._shape = len(self.weight), rows.size(1)
        self._latest: dict[tuple[Ids, Ids], _Row] = {}

    def forward(self, rows: RolloutBatch) -> Tensor:
        keys = list(zip(map(tuple, rows.prompts()), map(tuple, rows.completions()), strict=True))
        self._latest = {key: self._follow(*key) for key in set(keys)}
        features = torch.zeros(*rows.completion_ids.shape, *self._shape)
        for number, key in enumerate(keys):
            if of_tokens := self._latest[key].features:
                features[number, : len(of_tokens)] = torch.stack(of_tokens)
        return _LOGITS_PER_WEIGHT * torch.einsum("btfd,f->btd", features.to(self.weight), self.weight)

    def _follow(self, prompt: Ids, written: Ids) -> _Row:
        # In decoding, all but the last token were read a step ago.
        if (row := self._latest.get((prompt, written[:-1]))) is None:
            text = self._text(prompt)
            level = self.prompts.read(self.tokenizer.decode(prompt))[1]
            row = _Row(plain_words(text), level, self.prompts.read_entities(text), [])
        starts = (self._text(written[: place + 1]) for place in range(len(row.features), len(written)))
        return row._replace(features=[*row.features, *(self._features(row, text) for text in starts)])

    def _features(self, row: _Row, text: str) -> Tensor:
        """Return `(F, D)`: the offset that each weight gives after this text."""
        features, words = torch.zeros(self._shape), plain_words(text)
        if row.level is not None and row.level < len(self.bins):
            too_much, too_little, tokens = self.read(row.words, words, row.level)
            inputs = torch.tensor([too_much, too_little, *(row.level == level for level in range(len(self.bins)))])
            features[: self._of_copying] = inputs[:, None] * self.direction(tokens)
        if missing := [entity for entity in row.entities if not count_mentions(entity, text)]:
            features[-3] = self.direction(self._first_tokens(_next_word(entity, words) for entity in missing))
            # A model that has begun to loop is too sure of itself for any fixed amount.
            features[-2] = features[-3] * len(words) / _WORDS_PER_WEIGHT
            features[-1] = self.direction([self.tokenizer.eos_token_id])
        return features

    def read(self, source: list[str], words: list[str], level: int) -> Reading:
        (low, high), runs = self.bins[level], copied_runs(source, words)
        run = words[runs[-1].start :] if runs and runs[-1].stop == len(words) else []
        imagined = _IMAGINED_WORDS * (low + (2 * low if high == math.inf else high)) / 2
        total, count = imagined + sum(len(copied) ** 2 for copied in runs), _IMAGINED_WORDS + len(words)
        ends = range(len(run), len(source)) if run else ()
        following = {source[end] for end in ends if source[end - len(run) : end] == run}
        tokens = self._first_tokens(spelling for word in following for spelling in (word, word.capitalize()))
        return Reading(_exceeds((total + 2 * len(run) + 1) / (count + 1), high), _exceeds(low, total / count), tokens)

    def direction(self, tokens: list[int]) -> Tensor:
        """Return what adds about 1 to each of these tokens' logits, and as little as it can to the others'."""
        with torch.autocast("cpu", enabled=False):
            rows = self._head[tokens].float() - self._mean_row
            duals = rows @ self._precision
            return self._scale * (duals / (duals * rows).sum(dim=1, keepdim=True)).sum(dim=0)

    def _first_tokens(self, words: Iterable[str]) -> list[int]:
        texts = [word if is_unspaced(word) else f" {word}" for word in words]
        rows = self.tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []
        return sorted({ids[0] for ids in rows if ids})

    def _text(self, ids: Ids) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)


def _next_word(entity: str, written: list[str]) -> str:
    """Return an entity's first word, or the one after those of its words that the summary ends with."""
    words = entity.split()
    begun = (count for count in range(1, len(words)) if written[-count:] == plain_words(" ".join(words[:count])))
    return words[max(begun, default=0)]


def _exceeds(value: float, edge: float) -> float:
    """A soft step: 0.5 at the edge, and 0.81 a fifth above it."""
    return value and value**_SHARPNESS / (value**_SHARPNESS + edge**_SHARPNESS)

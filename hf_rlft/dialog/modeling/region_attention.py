"""How the answerer looks at an image."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_rlft.dialog.data.dataset import real_regions
from hf_rlft.dialog.data.tokens import PADDING, Vocabulary

_MOST_COUNTED = 8
# How far the logit of a present object's name can rise, at the start.
_MOST_MENTION = 6.0
# A region counts as named by a word once their cosine passes this, and the score is this steep there.
_MATCH_THRESHOLD, _MATCH_SHARPNESS = 0.35, 15.0


class Scene(NamedTuple):
    """Images as the answerer keeps them through a game. The last has shape `(B, H)`, and the others `(B, K, ...)`."""

    regions: Tensor
    names: Tensor
    real: Tensor
    mentions: Tensor

    def select(self, rows: Tensor) -> "Scene":
        return Scene(*(part[rows] for part in self))


class RegionAttention(nn.Module):
    """The paper's additive attention, plus how well each region matches a word of the question.

    Attention sums to 1, so cannot say "none" or "three". The same scores therefore also gate a sum and a count.
    `naming` maps a region to the words that ask for it, and `mentioning` to a state that says its name.
    """

    def __init__(self, vocab_size: int, feature_size: int, state_size: int, size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocab_size, state_size)
        self.naming = nn.Linear(feature_size, state_size, bias=False)
        self.mentioning = nn.Linear(feature_size, state_size, bias=False)
        self.region = nn.Linear(feature_size, size)
        self.from_region = nn.Linear(size, size, bias=False)
        self.from_state = nn.Linear(state_size, size)
        self.score = nn.Linear(size, 1, bias=False)
        self.context = nn.Sequential(nn.Linear(state_size + 3 * size + 2 * _MOST_COUNTED, size), nn.GELU())
        self.fusion = nn.Sequential(nn.Linear(state_size + size, size), nn.GELU(), nn.Linear(size, state_size + 1))
        # Regions have length 1, however many features they have.
        nn.init.normal_(self.region.weight, std=0.7)
        nn.init.normal_(self.naming.weight, std=0.1 * state_size**-0.5)
        for weight in (*self.fusion[-1].parameters(), self.mentioning.weight):
            nn.init.zeros_(weight)

    @torch.no_grad()
    def name_regions(self, table: Tensor, outputs: Tensor, vocabulary: Vocabulary, categories: list[str]) -> None:
        """Start each category's feature as its name, so that a question finds its regions and an answer can name them.

        `table` and `outputs` are the input and output embeddings of the LM that the bots start from.
        """
        # Without their common part, which would make all words alike.
        table = functional.normalize(table - table[vocabulary.token_ids].mean(dim=0), dim=-1)
        outputs = outputs - outputs[vocabulary.token_ids].mean(dim=0)
        self.words.weight.copy_(functional.normalize(vocabulary.rows_of(table), dim=-1))
        for feature, name in enumerate(categories):
            [tokens] = vocabulary.text_tokenizer.ids([f" {name.lower()}"], add_special_tokens=False)
            self.naming.weight[:, feature] = functional.normalize(table[tokens].mean(dim=0), dim=0)
            self.mentioning.weight[:, feature] = outputs[tokens[0]] / outputs[tokens[0]].square().sum()

    def see(self, regions: Tensor) -> Scene:
        names = functional.normalize(self.naming(regions), dim=-1)
        mentions = self.mentioning(regions.amax(dim=1).clamp(min=0))
        return Scene(self.region(regions).tanh(), names, real_regions(regions), mentions)

    def attend(self, scene: Scene, states: Tensor, questions: Tensor) -> tuple[Tensor, Tensor]:
        """Look once for each row.

        Args:
            states: Shape `(B, H)`: the LM's after the question, so of the question and the history.
            questions: Shape `(B, L)`: its tokens, padded.

        Returns:
            The attention `(B, K)`, and a context to answer from, `(B, size + H)`.
        """
        states = functional.layer_norm(states, states.shape[-1:])
        cosines = functional.normalize(self.words(questions.clamp(min=0)), dim=-1) @ scene.names.mT
        matches = cosines.masked_fill((questions == PADDING)[..., None], -1).amax(dim=1)
        scores = self.score((self.from_region(scene.regions) + self.from_state(states)[:, None]).tanh()).squeeze(-1)
        scores = (scores + _MATCH_SHARPNESS * (matches - _MATCH_THRESHOLD)).float().masked_fill(~scene.real, -torch.inf)
        attention, gates, everything = scores.softmax(dim=-1), scores.sigmoid(), scene.real.float()
        # The root keeps the sum of a crowd in range.
        summed = [weights / weights.sum(dim=-1, keepdim=True).clamp(min=1).sqrt() for weights in (gates, everything)]
        pooled = torch.stack([attention, *summed], dim=1) @ scene.regions
        parts = [states, pooled.flatten(1), _thermometer(gates), _thermometer(everything)]
        return attention, torch.cat([self.context(torch.cat(parts, dim=-1)), scene.mentions], dim=-1)

    def fuse(self, states: Tensor, contexts: Tensor) -> Tensor:
        """Return the LM's states within an answer, moved by what was seen."""
        width = states.size(-1)
        seen, mentions = contexts.split([contexts.size(-1) - width, width], dim=-1)
        inputs = torch.cat([functional.layer_norm(states, (width,)), seen], dim=-1)
        move, gate = self.fusion(inputs).split(width, dim=-1)
        # In the states' own unit, which differs tenfold between LMs.
        unit = states.detach().square().mean(dim=-1, keepdim=True).sqrt()
        return states + unit * move + _MOST_MENTION * gate.sigmoid() * mentions


def _thermometer(gates: Tensor) -> Tensor:
    """Return, for each of 1, 2, 3 and so on, whether the gates add up to that much, from −2 to 2."""
    steps = torch.arange(_MOST_COUNTED, device=gates.device)
    return 4 * (gates.sum(dim=-1, keepdim=True) - steps).clamp(0, 1) - 2

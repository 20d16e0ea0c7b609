"""The answerer's summed log-probability of each option, given the human history.

The history is read once. A round's options then go through in one pass as a tree, in which a common start is read once.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.modeling.cache import new_cache
from hf_rlft.dialog.turns import ANSWERER, UNKNOWN, Dialog, Layout, pad

Option = Sequence[int]


class OptionScorer:
    """Scores the options of one dialog under each of `V` images, `regions` of shape `(V, K, D)`."""

    @torch.no_grad()
    def __init__(self, bots: DialogBots, dialog: Dialog, regions: Tensor) -> None:
        self.bots, self.lm, self.cache, views = bots, bots.lm_of(ANSWERER), new_cache(), len(regions)
        tokens = pad([dialog], bots.device)
        self.states = self.lm.read(tokens, cache=self.cache)[0]
        layout = Layout(tokens := tokens.expand(views, -1))
        self.contexts = bots.look(tokens, layout, self.states.expand(views, -1, -1), regions.to(bots.device))[1]
        self.question_ends = layout.ends[0, 1::2]

    @torch.no_grad()
    def __call__(self, options: Sequence[Option], rounds: Sequence[int]) -> np.ndarray:
        """Return shape `(V, N)`, for options that each answer the question of its own round, from 0."""
        # The first nodes are the ends of the questions.
        roots, device = len(self.question_ends), self.bots.device
        nodes: dict[tuple[int, int], int] = {}
        paths = []
        for option, number in zip(options, rounds, strict=True):
            paths.append(path := [number])
            for token in option:
                path.append(nodes.setdefault((path[-1], token), roots + len(nodes)))
        lineage, own_rounds = np.eye(roots + len(nodes), dtype=bool), list(range(roots))
        for (parent, _), node in nodes.items():
            lineage[node] |= lineage[parent]
            own_rounds.append(own_rounds[parent])

        states, node_rounds = self.states[self.question_ends], torch.tensor(own_rounds, device=device)
        if nodes:
            tokens = torch.tensor([[token for _, token in nodes]], device=device)
            ancestors = torch.from_numpy(lineage[roots:, roots:]).to(device)
            states = torch.cat([states, self._read_tree(tokens, ancestors, node_rounds[roots:])])
        steps, said = pad(paths, device), pad([[*option, ANSWERER] for option in options], device)
        scores = self._log_probs(states, node_rounds)[:, steps, said]
        return scores.masked_fill(steps < 0, 0).double().sum(dim=-1).cpu().numpy()

    @torch.no_grad()
    def upper_bounds(self, options: Sequence[Option], number: int) -> np.ndarray:
        """Return the log-probabilities `(V, N)` of the options' first tokens, which need no pass of the LM."""
        rounds = torch.tensor([number], device=self.bots.device)
        log_probs = self._log_probs(self.states[self.question_ends[rounds]], rounds)
        return log_probs[:, 0, [option[0] if option else ANSWERER for option in options]].double().cpu().numpy()

    def _read_tree(self, tokens: Tensor, ancestors: Tensor, rounds: Tensor) -> Tensor:
        ends = self.question_ends[rounds]
        history = torch.arange(len(self.states), device=ends.device) <= ends[:, None]
        visible = torch.cat([history, ancestors], dim=1)[None, None]
        mask = torch.zeros_like(visible, dtype=torch.float32).masked_fill(~visible, torch.finfo(torch.float32).min)
        positions = (ends + ancestors.sum(dim=1))[None]
        states = self.lm.read(tokens, cache=self.cache, attention_mask=mask, position_ids=positions)
        self.cache.crop(-tokens.size(1))
        return states[0]

    def _log_probs(self, states: Tensor, rounds: Tensor) -> Tensor:
        fused = self.bots.answerer.sight.fuse(states.expand(len(self.contexts), -1, -1), self.contexts[:, rounds])
        log_probs = self.lm.logits(fused.flatten(0, 1), ANSWERER).log_softmax(dim=-1).unflatten(0, fused.shape[:2])
        # One rare token must not get the probability of them all.
        log_probs[..., UNKNOWN] -= math.log(self.bots.vocabulary.num_unknown)
        return log_probs

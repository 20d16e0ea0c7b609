"""Self-play in batches, with each token read once.

Rows do not wait for each other's turns. At every step each row says one token, by whichever bot's turn it is there, so
the caches hold no padding but the first.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hf_rlft.dialog.data.tokens import ANSWERER, PADDING, QUESTIONER, Dialog, join_turns, pad, speaker_of, split_turns
from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.modeling.language_model import new_cache

# Dropping finished rows copies the caches, so it waits until they are this share of the batch.
_DROPPED_AT = 0.25


class _Game:
    def __init__(self, dialog: Dialog, last_turn: int, seed: Sequence[int] | None) -> None:
        finished = split_turns(dialog)
        self.tokens, self.last_turn = list(dialog), last_turn
        self.turn, self.spoken = len(finished), len(dialog) - len(join_turns(finished))
        self.generator = None if seed is None else np.random.default_rng(list(seed))

    @property
    def speaker(self) -> int | None:
        return None if self.turn > self.last_turn else speaker_of(self.turn)

    def say(self, token: int) -> None:
        self.turn, self.spoken = (self.turn + 1, 0) if token == self.speaker else (self.turn, self.spoken + 1)
        self.tokens.append(token)

    def question(self) -> list[int]:
        return [*split_turns(self.tokens)[-1], QUESTIONER]


@torch.no_grad()
def play(
    bots: DialogBots,
    dialogs: Sequence[Dialog],
    regions: Tensor,
    last_turn: int | Sequence[int],
    seeds: Sequence[Sequence[int]] | None = None,
    temperature: float = 1.0,
) -> list[Dialog]:
    """Go on with each dialog, from wherever it is, to the end of its `last_turn`. Nothing blocks a repeat.

    Args:
        regions: Shape `(B, K, D)`.
        seeds: Numbers from which all of a row's samples follow, whatever its batch. Without them, play is greedy.
    """
    lasts = [last_turn] * len(dialogs) if isinstance(last_turn, int) else last_turn
    games = [_Game(dialog, lasts[row], seeds[row] if seeds else None) for row, dialog in enumerate(dialogs)]
    device, sight, live = bots.device, bots.answerer.sight, games
    caches = {bots.lm_of(bot): new_cache() for bot in (QUESTIONER, ANSWERER)}
    scene = sight.see(regions.to(device))
    contexts = torch.zeros(len(games), bots.config.sight_size + bots.config.state_size, device=device)
    unread = pad(dialogs, device, side="left")
    mask = unread != PADDING

    while any(game.speaker is not None for game in live):
        positions = (mask.cumsum(dim=1)[:, -unread.size(1) :] - 1).clamp(min=0)
        inputs = {"attention_mask": mask, "position_ids": positions}
        states = {lm: lm.read(unread, cache=cache, **inputs) for lm, cache in caches.items()}

        answering = [row for row, game in enumerate(live) if game.speaker == ANSWERER]
        if asked := [row for row in answering if live[row].spoken < unread.size(1)]:
            at_question = states[bots.lm_of(ANSWERER)][asked, [-1 - live[row].spoken for row in asked]]
            questions = pad([live[row].question() for row in asked], device)
            images = scene.select(torch.tensor(asked, device=device))
            contexts[asked] = sight.attend(images, at_question, questions)[1].float()

        asking = [row for row, game in enumerate(live) if game.speaker == QUESTIONER]
        for bot, rows in ((QUESTIONER, asking), (ANSWERER, answering)):
            if rows:
                latest = states[bots.lm_of(bot)][rows, -1]
                latest = sight.fuse(latest, contexts[rows]) if bot == ANSWERER else latest
                _speak(bots, bot, latest / temperature, [live[row] for row in rows])

        playing = [row for row, game in enumerate(live) if game.speaker is not None]
        if 0 < len(playing) <= (1 - _DROPPED_AT) * len(live):
            kept = torch.tensor(playing, device=device)
            for cache in caches.values():
                cache.batch_select_indices(kept)
            live, scene, contexts, mask = [live[row] for row in playing], scene.select(kept), contexts[kept], mask[kept]
        unread = torch.tensor([game.tokens[-1:] for game in live], device=device)
        mask = torch.cat([mask, torch.ones_like(unread, dtype=torch.bool)], dim=1)
    return [game.tokens for game in games]


def _speak(bots: DialogBots, bot: int, states: Tensor, games: list[_Game]) -> None:
    spoken = torch.tensor([game.spoken for game in games], device=states.device)
    logits = bots.lm_of(bot).logits(states, bot, torch.ones_like(spoken, dtype=torch.bool), spoken)
    if draws := [game.generator.random() for game in games if game.generator is not None]:
        below = logits.softmax(dim=-1).cumsum(dim=-1)
        tokens = torch.searchsorted(below, below.new_tensor(draws)[:, None] * below[:, -1:], right=True)
        tokens = tokens.squeeze(1).clamp(max=logits.size(1) - 1)
    else:
        tokens = logits.argmax(dim=-1)
    for game, token in zip(games, tokens.tolist(), strict=True):
        game.say(bot if game.spoken >= bots.config.max_turn_tokens else token)

"""Greedy self-play on a split, and where the questioner then ranks each image."""

from collections.abc import Sequence

import numpy as np
import torch

from hf_rlft.dialog.data.corpus import Corpus
from hf_rlft.dialog.evaluation.questions import measure_repeats
from hf_rlft.dialog.evaluation.ranks import percentile_ranks
from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.play import play
from hf_rlft.dialog.turns import Dialog, first_rounds, pad
from hf_rlft.runs.processes import map_batches
from hf_rlft.runs.results import RATE, Measure


def self_play(bots: DialogBots, corpus: Corpus, batch_size: int) -> list[Dialog]:
    def games(places: Sequence[int], first: int) -> list[Dialog]:
        captions = [first_rounds(corpus.dialogs[place], 0) for place in places]
        return play(bots, captions, corpus.regions(places), 2 * bots.config.rounds)

    return map_batches(games, range(len(corpus)), batch_size, bots)


@torch.no_grad()
def ranks_by_round(bots: DialogBots, dialogs: Sequence[Dialog], targets: np.ndarray, batch_size: int) -> np.ndarray:
    """Return percentile ranks `(N, T + 1)`, from the caption's on. A short dialog keeps its last."""

    def guesses(some: Sequence[Dialog], first: int) -> list[np.ndarray]:
        own = bots.guess(pad(some, bots.device))
        return list(own[:, torch.arange(bots.config.rounds + 1).clamp(max=own.size(1) - 1)].cpu().numpy())

    return percentile_ranks(np.stack(map_batches(guesses, dialogs, batch_size, bots)), targets)


def questions_of(bots: DialogBots, games: Sequence[Dialog]) -> list[list[str]]:
    return [bots.vocabulary.decode_turns(game)[1::2] for game in games]


def measure_games(bots: DialogBots, games: Sequence[Dialog], targets: np.ndarray, size: int) -> dict[str, Measure]:
    ranks = ranks_by_round(bots, games, targets, size)
    return {"percentile_rank": Measure.mean(ranks[:, -1], RATE), **measure_repeats(questions_of(bots, games))}

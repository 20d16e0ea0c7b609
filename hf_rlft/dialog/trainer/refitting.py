"""How a head that reads words goes on learning in self-play."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback

from hf_rlft.data.tensor_files import load_buffer, save_buffer
from hf_rlft.dialog.data.corpus import Corpus
from hf_rlft.dialog.turns import Dialog, first_rounds

_FILE = "games.safetensors"


class LatestGames(TrainerCallback):
    """Keeps each image's latest game, and every `refit_steps` solves for the head on those and the human dialogs.

    With the human ones, a question that the bots have not yet taken up still earns what it is worth.
    """

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self.games = corpus, [first_rounds(dialog, 0) for dialog in corpus.dialogs]

    def add(self, places: Sequence[int], games: Sequence[Dialog]) -> None:
        for place, game in gather_object(list(zip(places, games, strict=True))):
            self.games[place] = game

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if state.global_step % args.refit_steps == 0 or state.global_step == state.max_steps:
            model.questioner.head.fit(self.corpus.dialogs, self.corpus.targets, model.config.word_penalties, self.games)

    def save(self, checkpoint: Path) -> None:
        tokens = torch.tensor(list(chain.from_iterable(self.games)), dtype=torch.int32)
        save_buffer(checkpoint / _FILE, [{"tokens": tokens, "lengths": torch.tensor(list(map(len, self.games)))}], 0)

    def load(self, checkpoint: Path) -> None:
        (stored,), _ = load_buffer(checkpoint / _FILE, torch.device("cpu"))
        self.games = [game.tolist() for game in stored["tokens"].split(stored["lengths"].tolist())]

"""Playing one game with trained bots, with or without a person."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from datasets import Dataset
from PIL import Image

from hf_rlft.data.textfiles import refuse_file_name
from hf_rlft.dialog.configs import GenerateConfig
from hf_rlft.dialog.data.rows import RegionSettings, regions_of, targets_of
from hf_rlft.dialog.evaluation.ranks import image_ranks
from hf_rlft.dialog.finding import Secret, SecretFinder
from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.modeling.saving import load_bots
from hf_rlft.dialog.play import play
from hf_rlft.dialog.transcripts import Transcript, as_lines, check_output
from hf_rlft.dialog.turns import BOTS, join_turns, pad, speaker_of, split_turns
from hf_rlft.errors import InputError
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.system import Samples

_SAMPLES = 6

# Takes the turns so far, from the caption on, and returns the next. No text ends the game.
Person = Callable[[list[str]], str | None]


class DialogGame:
    """Plays a game about an image."""

    def __init__(self, folder: Path) -> None:
        self.bots = load_bots(folder).to(PartialState().device)
        self.settings = RegionSettings(**self.bots.config.regions)
        self._finder = SecretFinder(folder, self.settings, self.bots.gallery.cpu().numpy())

    def __call__(
        self,
        image: int | str | Path | Image.Image | np.ndarray,
        seed: int | None = None,
        person: Person | None = None,
        **settings: Any,
    ) -> Transcript:
        """
        Args:
            image: An id in the data, a picture, an array of regions, the path of either, or `drawn` for a made-up one.
            seed: For that made-up one, and for sampling.
            person: Speaks for `seat`, in place of the terminal.
            settings: The fields of `GenerateConfig`, such as `caption` and `seat`.
        """
        config = build_config(GenerateConfig, settings, "generate", {})
        if person is not None and config.seat is None:
            raise InputError("A `person` needs a `seat`: questioner or answerer.")
        refuse_file_name(config.caption or "", "caption")
        generator = np.random.default_rng(None if seed is None else abs(seed))
        secret = self._finder.find(image, config, generator)
        if config.seat and person is None:
            person = _Terminal(_describe(secret.regions, self.settings) if config.seat == "answerer" else "")
        return _play_one(self.bots, secret, config, int(generator.integers(2**31)), person)


@torch.no_grad()
def _play_one(
    bots: DialogBots, secret: Secret, config: GenerateConfig, seed: int = 0, person: Person | None = None
) -> Transcript:
    vocabulary, regions = bots.vocabulary, torch.tensor(secret.regions).float()[None]
    texts, turns = [secret.caption], vocabulary.encode([secret.caption])
    last = 2 * (config.rounds or bots.config.rounds)
    while len(turns) <= last:
        if person is not None and BOTS[speaker_of(len(turns))] == config.seat:
            if not (text := (person(list(texts)) or "").strip().rstrip("? ")):
                break
            texts, turns = [*texts, text], turns + vocabulary.encode([text])
        else:
            seeds = [(seed, len(turns))] if config.temperature else None
            until = last if person is None else len(turns)
            (game,) = play(bots, [join_turns(turns)], regions, until, seeds, config.temperature or 1)
            texts, turns = texts + vocabulary.decode_turns(game)[len(turns) :], split_turns(game)
    rounds = (len(turns) - 1) // 2
    guesses = bots.guess(pad([join_turns(turns[: 2 * rounds + 1])], bots.device))[0].cpu().numpy()
    ranks = image_ranks(guesses, secret.pool, np.full(len(guesses), secret.place)).tolist()
    return Transcript(secret.caption, texts[1::2][:rounds], texts[2::2], ranks, len(secret.pool))


class _Terminal:
    """A person at the keyboard. Prompts go to stderr, so that stdout holds only the transcript."""

    def __init__(self, contents: str) -> None:
        self._shown = 0
        print(f"An empty line ends the game.{f' The image has {contents}.' if contents else ''}", file=sys.stderr)

    def __call__(self, turns: list[str]) -> str:
        print(*as_lines(turns)[self._shown :], sep="\n", file=sys.stderr)
        print("Q: " if len(turns) % 2 else "A: ", end="", file=sys.stderr, flush=True)
        self._shown = len(turns) + 1
        return sys.stdin.readline()


def _describe(regions: np.ndarray, settings: RegionSettings) -> str:
    return ", ".join(f"{count} × {name}" for name, count in Counter(settings.objects_in(regions)).most_common())


def generate(folder: Path, image: str, output: Path | None, seed: int | None, config: GenerateConfig) -> str:
    if output is not None:
        check_output(output)
    transcript = DialogGame(folder)(image, seed, **asdict(config))
    if output is not None:
        transcript.save(output)
    return str(transcript)


def samples(models: dict[str, Path], dialogs: Dataset) -> Samples:
    """Show each stage's game about a few images."""
    all_bots, pool, shown = {name: load_bots(folder) for name, folder in models.items()}, targets_of(dialogs), Samples()
    settings = RegionSettings(**next(iter(all_bots.values())).config.regions)
    for place in np.unique(np.linspace(0, len(dialogs) - 1, _SAMPLES).astype(int)).tolist():
        row = dialogs[place]
        secret = Secret(row["caption"], regions_of(row, settings), pool, place)
        label = f"Image {row['image_id']}: {_describe(secret.regions, settings)}".rstrip(": ")
        shown.append((label, {name: str(_play_one(bots, secret, GenerateConfig())) for name, bots in all_bots.items()}))
    return shown

"""Playing one game with trained bots, with or without a person: finding its image, playing, and the transcript."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from datasets import Dataset, DatasetDict
from PIL import Image

from hf_rlft.data.images import read_photo
from hf_rlft.data.storage import FORMAT_VERSION, output_suffix, write_output
from hf_rlft.data.textfiles import refuse_file_name
from hf_rlft.dialog.configs import GenerateConfig
from hf_rlft.dialog.data.dataset import (
    BOX_SIZE,
    DRAWN,
    RegionSettings,
    draw_scene,
    regions_of,
    settings_of,
    targets_of,
    unit_regions,
)
from hf_rlft.dialog.data.english import as_lines
from hf_rlft.dialog.data.sources import IMAGE_SUFFIXES, READER, RegionEncoder, image_id_of
from hf_rlft.dialog.data.tokens import BOTS, join_turns, pad, speaker_of, split_turns
from hf_rlft.dialog.evaluation.games import image_ranks
from hf_rlft.dialog.extensions.photo_answerer import PhotoAnswerer
from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.modeling.play import play
from hf_rlft.errors import InputError
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.data import open_data
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.processes import track
from hf_rlft.runs.recipe import Recipe, read_recipe
from hf_rlft.runs.system import Pipeline, Samples

logger = logging.getLogger(__name__)

_SAMPLES = 6
_FORMATS = (".txt", ".json")
_VERSION_WITH_PICK = 2
# A vision-language model describes each, which takes seconds on a CPU.
_MOST_PHOTOS = 200
# Takes the turns so far, from the caption on, and returns the next. No text ends the game.
Person = Callable[[list[str]], str | None]


@dataclass
class Transcript:
    """A game as people read it.

    Attributes:
        ranks: The image's, from 1, among `pool_size` images: after the caption, and after each round.
        picked: In a folder of pictures, the one that is nearest to the last guess.
    """

    caption: str
    questions: list[str]
    answers: list[str]
    ranks: list[int]
    pool_size: int
    picked: str | None = None

    def __str__(self) -> str:
        lines = [f"Caption: {self.caption}  [rank {self.ranks[0]} of {self.pool_size}]"]
        for number, (question, answer) in enumerate(zip(self.questions, self.answers, strict=True), start=1):
            lines.append(f"{number:>2}. Q: {question}?  A: {answer}  [rank {self.ranks[number]}]")
        return "\n".join([*lines, f"Picked: {self.picked}"] if self.picked else lines)

    def as_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if value is not None}
        return {"format_version": _VERSION_WITH_PICK if self.picked else FORMAT_VERSION, **fields}

    def save(self, path: str | Path) -> None:
        as_json = output_suffix(path := Path(path).expanduser(), _FORMATS, "a transcript") == ".json"
        write_output(path, f"{json.dumps(self.as_dict(), ensure_ascii=False) if as_json else self}\n".encode())


@dataclass
class GameImage:
    """An image with its caption, and the pool of mean regions in which it is at `place`. A folder's have `names`."""

    caption: str
    regions: np.ndarray
    pool: np.ndarray
    place: int
    names: list[str] | None = None


class _ImageFinder:
    """An image of the data is ranked within its split, and any other among the model's `gallery`."""

    def __init__(self, folder: Path, bots: DialogBots) -> None:
        self.folder, self.bots, self.settings = folder, bots, RegionSettings(**bots.config.regions)
        self.gallery, self.answerer = bots.gallery.cpu().numpy(), cache(PhotoAnswerer)
        self._encoder, self._splits = cache(RegionEncoder), cache(self._open)

    def find(self, image: Any, config: GenerateConfig, generator: np.random.Generator) -> GameImage:
        found = (
            self._among_photos(image, config)
            if config.answerer or config.gallery
            else self._find(image, config, generator)
        )
        if config.caption is None and not found.caption:
            logger.warning("The bots learned with captions, but this image has none. Add `--caption TEXT`.")
        return found if config.caption is None else replace(found, caption=config.caption)

    def _find(self, image: Any, config: GenerateConfig, generator: np.random.Generator) -> GameImage:
        if isinstance(image, np.ndarray):
            return self._new(unit_regions(image, "The array"), "The array")
        if isinstance(image, Image.Image):
            if image.mode.startswith(("I", "F")):
                raise InputError(f"The image has deep pixels (mode {image.mode}). Give its path, or an 8-bit image.")
            return self._pictured(image, "The picture", config)
        if (path := Path(str(image)).expanduser()).is_file():
            if path.suffix.lower() == ".npy":
                return self._new(unit_regions(_read_array(path), path), path)
            is_of_data = path.name.lower().startswith(("coco_", "visualdialog_"))
            if is_of_data and not self.settings.encoder and (image_id := image_id_of(path)) is not None:
                logger.info("This model reads no pixels, so it takes the data's features for image %d.", image_id)
                return self._in_data(image_id, config.data)
            return self._pictured(read_photo(path), path, config)
        if str(image).strip().isdecimal():
            return self._in_data(int(image), config.data)
        if str(image).lower() != DRAWN:
            raise InputError(f"'{image}' is no file. Name a picture, a .npy file of regions, an image id or `drawn`.")
        if self.settings.size != len(self.settings.categories) + BOX_SIZE:
            raise InputError("`drawn` needs a model whose regions are a category and a box. Name a picture or an id.")
        caption, regions = draw_scene(generator, self.settings.categories)
        return replace(self._new(regions, DRAWN), caption=caption)

    def _among_photos(self, image: Any, config: GenerateConfig) -> GameImage:
        """The pool is a folder's pictures, with this one first."""
        photo, own = _photo(image), None if isinstance(image, Image.Image) else Path(image).expanduser()
        if (folder := Path(config.gallery).expanduser() if config.gallery else own and own.parent) is None:
            raise InputError("A picture in memory has no folder to be picked from. Add `gallery`.")
        others = [path for path in _photos_in(folder) if not (own and path.samefile(own))]
        if not others:
            raise InputError(f"{folder}: holds no other picture to pick from. Name a folder of them with `--gallery`.")
        # A file that cannot be read is refused before any is described.
        for path in others:
            read_photo(path)
        photos = chain([photo], map(read_photo, track(others, "Looking at the pictures")))
        regions = [self._regions(picture, config) for picture in photos]
        pool = np.stack([some.astype(np.float32).mean(axis=0) for some in regions])
        caption = self.answerer(config.answerer).caption(photo) if config.answerer and config.caption is None else ""
        return GameImage(caption, regions[0], pool, 0, [own.name if own else "the picture", *(x.name for x in others)])

    @torch.no_grad()
    def _regions(self, photo: Image.Image, config: GenerateConfig) -> np.ndarray:
        """Bots that read no pixels know a picture by what they would guess from a description of it."""
        if self.settings.encoder or not config.answerer:
            return self._pictured(photo, "The picture", config).regions
        words = self.bots.vocabulary.encode([self.answerer(config.answerer).describe(photo)])
        return self.bots.guess(pad([join_turns(words)], self.bots.device))[0].cpu().numpy()

    def _pictured(self, picture: Image.Image, name: object, config: GenerateConfig) -> GameImage:
        if not (made := self.settings).encoder:
            raise InputError(
                f"{name}: this model learned on a file's features, so reads no pixels. Name an image id, or add "
                "`--answerer HuggingFaceTB/SmolVLM-256M-Instruct` to have that model look at the picture."
            )
        encoder = self._encoder(config.encoder or made.encoder, made.grid_size, made.image_size)
        return self._new(unit_regions(encoder(picture), name), name)

    def _new(self, regions: np.ndarray, name: object) -> GameImage:
        if (size := regions.shape[1]) != self.settings.size:
            raise InputError(f"{name}: has {size} features a region, but the model has {self.settings.size}.")
        return GameImage("", regions, np.vstack([regions.astype(np.float32).mean(axis=0), self.gallery]), 0)

    def _in_data(self, image_id: int, source: str | None) -> GameImage:
        for dialogs in reversed(self._splits(source).values()):
            if image_id in (ids := dialogs["image_id"][:]):
                settings_of(dialogs).require_same(self.settings, "The data", "the model")
                row = dialogs[place := ids.index(image_id)]
                return GameImage(row["caption"], regions_of(row, self.settings), targets_of(dialogs), place)
        some = [first for dialogs in self._splits(source).values() for first in dialogs["image_id"][:1]]
        raise InputError(f"The data has no image {image_id}. Name one of its ids, such as {some[-1]}.")

    def _open(self, source: str | None) -> DatasetDict:
        paths = [path for path in (RunFolder(self.folder.parent).recipe, self.folder / "recipe.json") if path.exists()]
        recipe = read_recipe(str(paths[0])) if paths else Recipe(READER.name, stages={})
        return open_data(READER, source or recipe.data, recipe.skip_invalid, recipe.prepare).splits


def _photo(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image.convert("RGB")
    if not isinstance(image, str | Path) or not (path := Path(image).expanduser()).is_file():
        raise InputError(f"`answerer` and `gallery` need a picture, but '{str(image)[:200]}' is no file. Name one.")
    return read_photo(path)


def _photos_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"gallery: {folder} is no folder. Name a folder of pictures.")
    paths = sorted(x for x in folder.iterdir() if x.suffix.lower() in IMAGE_SUFFIXES and not x.name.startswith("."))
    if len(paths) > _MOST_PHOTOS:
        raise InputError(f"{folder}: holds {len(paths)} pictures. Name a `--gallery` of at most {_MOST_PHOTOS}.")
    return paths


def _read_array(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, allow_pickle=False))
    except (EOFError, OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Save a plain array; pickles are not loaded.") from None


class DialogGame:
    """Plays a game about an image. This is what `hf_rlft.load` returns.

    An image of the data is ranked within its split. Any other image needs a `caption`, and is ranked among up to 999
    validation images whose mean features the model keeps, or among a `gallery`. Captions, questions and answers are
    always text, even where they spell a control token.
    """

    def __init__(self, folder: str | Path) -> None:
        self.bots = DialogBots.from_pretrained(folder).to(PartialState().device)
        self.settings = RegionSettings(**self.bots.config.regions)
        self._finder = _ImageFinder(Path(folder), self.bots)

    def __call__(
        self,
        image: int | str | Path | Image.Image | np.ndarray,
        seed: int | None = None,
        person: Person | None = None,
        **settings: Any,
    ) -> Transcript:
        """Play one game.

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
        found = self._finder.find(image, config, generator)
        if config.seat and person is None:
            person = _Terminal(_describe(found.regions, self.settings) if config.seat == "answerer" else "")
        players = {str(config.seat): person} if person else {}
        if config.answerer:
            answerer, photo = self._finder.answerer(config.answerer), _photo(image)
            players["answerer"] = lambda turns: answerer.answer(photo, turns[-1])
        return _play_one(self.bots, found, config, int(generator.integers(2**31)), players)


@torch.no_grad()
def _play_one(
    bots: DialogBots, found: GameImage, config: GenerateConfig, seed: int = 0, players: dict[str, Person] | None = None
) -> Transcript:
    """`players` take the bots' seats, by name."""
    vocabulary, regions = bots.vocabulary, torch.tensor(found.regions).float()[None]
    texts, turns = [found.caption], vocabulary.encode([found.caption])
    last = 2 * (config.rounds or bots.config.rounds)
    while len(turns) <= last:
        if players and (person := players.get(BOTS[speaker_of(len(turns))])):
            if not (text := (person(list(texts)) or "").strip().rstrip("? ")):
                break
            texts, turns = [*texts, text], turns + vocabulary.encode([text])
        else:
            seeds = [(seed, len(turns))] if config.temperature else None
            until = len(turns) if players else last
            (game,) = play(bots, [join_turns(turns)], regions, until, seeds, config.temperature or 1)
            texts, turns = texts + vocabulary.decode_turns(game)[len(turns) :], split_turns(game)
    rounds = (len(turns) - 1) // 2
    guesses = bots.guess(pad([join_turns(turns[: 2 * rounds + 1])], bots.device))[0].cpu().numpy()
    ranks = image_ranks(guesses, found.pool, np.full(len(guesses), found.place)).tolist()
    # The last of equals, since a tie counts against the true picture, which is the first.
    picked = found.names[::-1][np.square(found.pool[::-1] - guesses[-1]).sum(axis=1).argmin()] if found.names else None
    return Transcript(found.caption, texts[1::2][:rounds], texts[2::2], ranks, len(found.pool), picked)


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
    """Run `hf-rlft generate`: save the game if there is an `output`, and return it as text."""
    output_suffix(output, _FORMATS, "a transcript")
    transcript = DialogGame(folder)(image, seed, **asdict(config))
    if output is not None:
        transcript.save(output)
    return str(transcript)


def report_samples(models: dict[str, Path], dialogs: Dataset) -> Samples:
    """Show each stage's game about a few images."""
    all_bots = {name: DialogBots.from_pretrained(folder) for name, folder in models.items()}
    settings, pool, shown = settings_of(dialogs), targets_of(dialogs), Samples()
    for place in np.unique(np.linspace(0, len(dialogs) - 1, _SAMPLES).astype(int)).tolist():
        row = dialogs[place]
        found = GameImage(row["caption"], regions_of(row, settings), pool, place)
        label = f"Image {row['image_id']}: {_describe(found.regions, settings)}".rstrip(": ")
        shown.append((label, {name: str(_play_one(bots, found, GenerateConfig())) for name, bots in all_bots.items()}))
    return shown


PIPELINE = Pipeline(GenerateConfig, load=DialogGame, generate=generate)

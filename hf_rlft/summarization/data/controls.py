"""What a user can ask of a summary, and whether a summary obeys."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import Any

import numpy as np
from datasets import Dataset

from hf_rlft.data.segmentation import count_characters, is_unspaced
from hf_rlft.errors import InputError, suggest
from hf_rlft.summarization.data.text import (
    count_mentions,
    count_words,
    find_open_words,
    first_words,
    fragment_density,
    is_finished,
)
from hf_rlft.tokens.text import TextTokenizer

NAMES = ("length_bin", "length", "abstractiveness", "entities", "style")
LENGTH_BIN, LENGTH, ABSTRACTIVENESS, ENTITIES, STYLE = NAMES
# A drawn request names at most this many entities.
_MOST_ENTITIES = 3
_REFERENCES_FOR_OPEN_WORDS = 20_000
UNITS = ("words", "characters", "tokens")
WORDS, CHARACTERS, TOKENS = UNITS
# Whatever lies between white space. It is the unit of a model whose folder names none.
SPACED_WORDS = "spaced_words"
# What the fields of `Controls` are if a model's folder leaves them out, as one of version 1 does.
LATER_CONTROLS: dict[str, Any] = {"length_unit": SPACED_WORDS, "units_per_word": 1.0}
LATER_CONTROLS |= {"document_sizes": (), "supported_lengths": (), "needs_full_stop": True}
_MOST_SIZES, _FEWEST_DOCUMENTS_OF_A_SIZE = 16, 50


@dataclass(frozen=True)
class Request:
    """What is asked of one summary. A control that is unset is left to the model.

    Attributes:
        length_bin: The bin that the length should be in. Bin 0 is the shortest.
        length: The length, in the model's unit. With `length_bin`, it is the length within that bin to aim for.
        abstractiveness: The bin that the density of copied fragments should be in. Bin 0 copies most.
        entities: Names that should each appear, as whole words in any letter case.
        style: A label of the training data. Nothing measures a style, so it is learned from the references alone.
    """

    length_bin: int | None = None
    length: int | None = None
    abstractiveness: int | None = None
    entities: Sequence[str] = ()
    style: str | None = None

    def columns(self) -> dict[str, Any]:
        """Return the request as the cells of a dataset's row, where rewards and costs read it."""
        return {**vars(self), "entities": list(self.entities)}


@dataclass(frozen=True)
class Controls:
    """A model's controls, with the bins and lengths that were fitted to its training split.

    Get them from a `Summarizer`, as its `controls`. An edge belongs to the bin below it. Lengths have one of three
    units:

    - `words` are whatever lies between white space, so `well-known` is one. In Chinese, Japanese, Thai, Lao, Khmer and
      Burmese, they are the words of [ICU](https://icu.unicode.org)'s dictionaries: 我们明天去北京。 has four. That is a
      convention, by which Japanese particles are words and a compound or a name may be split, so Chinese and Japanese
      lengths are usually given in characters. A text with under 5% of its letters in such scripts is split at white
      space alone.
    - `characters` are what a reader sees as one: a letter with its accents or vowel signs, a punctuation mark or a
      space.
    - `tokens` are those of the model's tokenizer, without special tokens.

    A model counts words by spaces on any text if its references all had spaces between their words, or if its
    `hf_rlft.json` is of version 1 or 2. A countdown of characters or of dictionary words runs on the host, so sampling
    on a GPU waits for it at each token.

    Attributes:
        names: The controls that a request can set.
        length_edges: The longest length in each bin but the last.
        length_targets: For each bin, the length to aim for.
        length_range: The shortest and the longest exact length that is drawn.
        density_edges: The rising edges of the bins of abstractiveness. The lowest densities are the last bin.
        styles: The style labels of the training split.
        entity_window: Entities are drawn from this many of a document's first words, so that the model reads them.
        open_words: The words that leave a sentence hanging if it ends on them, such as "the".
        length_unit: One of the three units, or `spaced_words` for words that are counted by spaces alone, which can be
            done token by token.
        units_per_word: The mean number of units in a word of the references, which scales a countdown.
        document_sizes: Rising sizes of documents, in words. It is empty if any document can be asked for any length.
        supported_lengths: The most that a document of each of those sizes is asked for.
        needs_full_stop: Whether most references end as a sentence does. Headlines do not.
        tokenizer: The model's tokenizer, which counts a length in tokens. It is not stored with the controls.
    """

    names: Sequence[str]
    length_edges: Sequence[int] = ()
    length_targets: Sequence[int] = ()
    length_range: Sequence[int] = (1, 1)
    density_edges: Sequence[float] = ()
    styles: Sequence[str] = ()
    entity_window: int = 400
    open_words: Sequence[str] = ()
    length_unit: str = WORDS
    units_per_word: float = 1.0
    document_sizes: Sequence[int] = ()
    supported_lengths: Sequence[int] = ()
    needs_full_stop: bool = True
    tokenizer: TextTokenizer | None = field(default=None, compare=False, repr=False)

    @classmethod
    def fit(cls, train: Dataset, config: Any, tokenizer: TextTokenizer | None = None) -> "Controls":
        """Cut bins of about equal share, where `config`, a `SummarizerConfig`, gives no edges."""
        unit = config.length_unit
        if unit == WORDS and not any(map(is_unspaced, train["summary"])):
            unit = SPACED_WORDS
        lengths = np.array([*map(cls([], length_unit=unit, tokenizer=tokenizer).length_of, train["summary"])])
        fitted: dict[str, Any] = {"length_unit": unit, "tokenizer": tokenizer}
        if unit in (CHARACTERS, TOKENS):
            fitted["units_per_word"] = float(lengths.sum() / sum(map(count_words, train["summary"])))
        if config.supported_length_quantile is not None:
            sizes = np.array([*map(count_words, train["document"])])
            fitted |= _support(sizes, lengths, config.supported_length_quantile)
        if LENGTH_BIN in config.controls:
            edges = config.length_edges or _edges(lengths, config.length_bins, "length_bins")
            bins = np.searchsorted(edges, lengths)
            # A bin that no reference falls in is aimed at by its nearest edge.
            nearest = enumerate([*edges, edges[-1] + 1])
            middles = [np.median(lengths[bins == n]) if n in bins else edge for n, edge in nearest]
            targets = config.length_targets or [int(middle) for middle in middles]
            if [bisect_left(edges, target) for target in targets] != list(range(len(edges) + 1)):
                raise InputError(f"length_targets: give one length inside each of the bins with the edges {edges}.")
            fitted |= {"length_edges": edges, "length_targets": targets}
        if ABSTRACTIVENESS in config.controls:
            densities = np.array(train["density"])
            edges = config.density_edges or _edges(densities, config.abstractiveness_bins, "abstractiveness_bins")
            fitted["density_edges"] = edges
        styles = sorted({style for style in train["style"] if style}) if STYLE in config.controls else []
        if STYLE in config.controls and not styles:
            raise InputError("controls: `style` needs labels, and the data has none. Set `prepare.style_column`.")
        if ENTITIES in config.controls and not any(train["entities"]):
            raise InputError("controls: no summary names an entity. Set `prepare.entity_model` or `entities_column`.")
        return cls(
            list(config.controls),
            **fitted,
            styles=styles,
            entity_window=config.max_source_length // 2,
            length_range=np.quantile(lengths, [0.05, 0.95], method="lower").tolist(),
            open_words=find_open_words(references := [*islice(train["summary"], _REFERENCES_FOR_OPEN_WORDS)]),
            needs_full_stop=2 * sum(map(is_finished, references)) >= len(references),
        )

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Controls":
        """Return the controls that a model's manifest holds, of any version."""
        return cls(**{**LATER_CONTROLS, **stored})

    @property
    def unit_name(self) -> str:
        """The unit of length as a user sees it: `words`, `characters` or `tokens`."""
        return WORDS if self.length_unit == SPACED_WORDS else self.length_unit

    def takes(self, name: str) -> bool:
        """Whether a request can set this. A model with length bins takes a `length` too, and aims for it."""
        return name in self.names or (name == LENGTH and LENGTH_BIN in self.names)

    def length_of(self, summary: str) -> int:
        """Count a summary in the model's unit."""
        if self.length_unit == TOKENS:
            if self.tokenizer is None:
                raise InputError("A length in tokens needs the model's tokenizer. Use the `controls` of a Summarizer.")
            return len(self.tokenizer.ids([summary.strip()], add_special_tokens=False)[0])
        if self.length_unit == CHARACTERS:
            return count_characters(summary.strip())
        return count_words(summary) if self.length_unit == WORDS else len(summary.split())

    def supported_length(self, document: str) -> float:
        """Return the most that a document is asked for. The shortest request is always allowed."""
        if not self.supported_lengths:
            return math.inf
        shortest = self.length_targets[0] if LENGTH_BIN in self.names else self.length_range[0]
        return max(shortest, int(np.interp(count_words(document), self.document_sizes, self.supported_lengths)))

    def for_any_length(self) -> "Controls":
        """Return controls that draw lengths with no regard to the document."""
        return replace(self, document_sizes=(), supported_lengths=())

    def length_bin(self, length: int) -> int:
        """Return the bin that a length is in."""
        return bisect_left(self.length_edges, length)

    def abstractiveness(self, density: float) -> int:
        """Return the bin that a density of copied fragments is in."""
        return len(self.density_edges) - bisect_left(self.density_edges, density)

    def length_labels(self) -> list[str]:
        """Return each length bin's range as text, such as `13 to 18`."""
        closed = [f"{low + 1} to {high}" for low, high in pairwise([0, *self.length_edges])]
        return [*closed, f"over {self.length_edges[-1]}"]

    def of_reference(self, example: Mapping[str, Any], exact: bool = False) -> Request:
        """Return the request that an example's own summary obeys. With `exact`, a bin aims for its very length."""
        length = self.length_of(example["summary"])
        asked = {
            LENGTH_BIN: self.length_bin(length),
            LENGTH: length,
            ABSTRACTIVENESS: self.abstractiveness(example["density"]),
            ENTITIES: example["entities"],
            STYLE: example["style"] if example["style"] in self.styles else None,
        }
        request = Request(**{name: asked[name] for name in self.names})
        keeps_length = exact and LENGTH_BIN in self.names
        return replace(request, length=length) if keeps_length else self._aimed(request)

    def in_rotation(self, example: Mapping[str, Any], turn: int) -> Request:
        """Return a request such that consecutive turns go evenly through every combination of bins.

        A length that the document does not support gives way to one that it does, drawn evenly.
        """
        lengths, levels = len(self.length_edges) + 1, len(self.density_edges) + 1
        low, high = self.length_range
        generator = np.random.default_rng(turn)
        start = first_words(example["document"], self.entity_window) if ENTITIES in self.names else ""
        candidates = [entity for entity in example["document_entities"] if count_mentions(entity, start)]
        count = min(len(candidates), int(generator.integers(1, _MOST_ENTITIES + 1)))
        asked: dict[str, Any] = {
            LENGTH_BIN: turn % lengths,
            LENGTH: low + turn % (high - low + 1),
            ABSTRACTIVENESS: turn // lengths % levels,
            ENTITIES: [candidates[n] for n in sorted(generator.choice(len(candidates), count, replace=False))],
        }
        most = self.supported_length(example["document"])
        if LENGTH_BIN in self.names and self.length_targets[asked[LENGTH_BIN]] > most:
            asked[LENGTH_BIN] = int(generator.integers(bisect_right(self.length_targets, most)))
        elif LENGTH in self.names and asked[LENGTH] > most:
            asked[LENGTH] = int(generator.integers(low, int(most) + 1))
        # No cost can tell a style, so it stays the reference's.
        return self._aimed(replace(self.of_reference(example), **{n: asked[n] for n in self.names if n != STYLE}))

    def at_random(self, example: Mapping[str, Any], generator: np.random.Generator) -> Request:
        """Draw a request for an example, among those that `in_rotation` gives.

        A model that never meets a long request for a short document falls short of such a request later.
        """
        return self.in_rotation(example, int(generator.integers(2**31)))

    def checked(self, request: Request) -> Request:
        """Return a user's request with its length and its bin filled in, or refuse one that the model cannot take."""
        for name in NAMES:
            if getattr(request, name) not in (None, (), []) and not self.takes(name):
                known = ", ".join(self.names) or "no controls"
                raise InputError(f"This model takes no `{name}`. It was trained with: {known}.")
        for name, count in ((LENGTH_BIN, len(self.length_edges)), (ABSTRACTIVENESS, len(self.density_edges))):
            if not 0 <= (getattr(request, name) or 0) <= count:
                raise InputError(f"`{name}` must be from 0 to {count}, but is {getattr(request, name)}.")
        if request.style is not None:
            styles = {style.casefold(): style for style in self.styles}
            if request.style.casefold() not in styles:
                raise InputError(f"There is no style '{request.style}'. {suggest(request.style, self.styles)}")
            request = replace(request, style=styles[request.style.casefold()])
        if request.length is None:
            return self._aimed(request)
        if request.length_bin is not None:
            raise InputError("Give `length` or `length_bin`, not both.")
        return replace(request, length_bin=self.length_bin(request.length)) if LENGTH_BIN in self.names else request

    def obeyed(self, request: Request, document: str, summary: str) -> dict[str, bool]:
        """Say whether a summary meets each control that was asked for and can be measured."""
        length, met = self.length_of(summary), {}
        if request.length_bin is not None:
            met[LENGTH_BIN] = length > 0 and self.length_bin(length) == request.length_bin
        elif request.length is not None:
            met[LENGTH] = length == request.length
        if request.abstractiveness is not None:
            level = self.abstractiveness(fragment_density(document, summary))
            met[ABSTRACTIVENESS] = length > 0 and level == request.abstractiveness
        if request.entities:
            met[ENTITIES] = all(count_mentions(entity, summary) for entity in request.entities)
        return met

    def omitting(self, request: Request, share: float, generator: np.random.Generator) -> Request:
        """Leave out each control with the probability `share`."""
        omitted = [name for name in self.names if generator.random() < share]
        omitted += [LENGTH] * (LENGTH_BIN in omitted)
        return replace(request, **{name: getattr(Request(), name) for name in omitted})

    def _aimed(self, request: Request) -> Request:
        asked = request.length_bin
        return request if asked is None else replace(request, length=self.length_targets[asked])


def _support(sizes: np.ndarray, lengths: np.ndarray, quantile: float) -> dict[str, list[int]]:
    """Group the documents by size, and take a quantile of each group's reference lengths, which may never fall."""
    count = min(max(len(sizes) // _FEWEST_DOCUMENTS_OF_A_SIZE, 1), _MOST_SIZES)
    # By edges, so that documents of one size stay together.
    bins = np.searchsorted(np.quantile(sizes, np.arange(1, count) / count, method="lower"), sizes)
    groups = [bins == number for number in np.unique(bins)]
    most = np.maximum.accumulate([np.quantile(lengths[rows], quantile, method="lower") for rows in groups])
    return {"document_sizes": [int(np.median(sizes[rows])) for rows in groups], "supported_lengths": most.tolist()}


def _edges(values: np.ndarray, bins: int, setting: str) -> list[Any]:
    for count in range(bins, 0, -1):
        edges = np.quantile(values, np.arange(1, count) / count, method="lower").tolist()
        if len({*edges, values.max()}) == count:
            break
    if count < bins:
        fix = f"Set `sft.{setting}` to {count}" if count > 1 else "Take this control out of `sft.controls`"
        raise InputError(f"{setting}: the training summaries are too alike to fill {bins} bins. {fix}.")
    return edges

"""The table that every source becomes: a document, its summary, and the controls that the summary obeys."""

import hashlib
import logging
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict, Features, List, Value

from hf_rlft.data.split_files import Located, find_splits, read_rows, split_named
from hf_rlft.data.splits import assign_splits, check_shares
from hf_rlft.data.streaming import stream_to_dataset
from hf_rlft.data.tables import column_name
from hf_rlft.data.textfiles import composed, plain_phrase
from hf_rlft.errors import InputError, listing, suggest, unusable
from hf_rlft.runs.data import load_splits
from hf_rlft.runs.keys import key
from hf_rlft.runs.processes import track
from hf_rlft.runs.system import Data, DataReader
from hf_rlft.summarization.data.text import (
    capitalized_names,
    count_mentions,
    count_words,
    fragment_density,
    opening,
    tagger,
)

logger = logging.getLogger(__name__)

COLUMNS = Features(
    {
        "id": Value("string"),
        "document": Value("string"),
        "summary": Value("string"),
        "length": Value("int32"),
        "density": Value("float64"),
        # Those of the summary that the document's opening has too, and all of that opening's.
        "entities": List(Value("string")),
        "document_entities": List(Value("string")),
        "style": Value("string"),
    }
)
_USUAL_NAMES = {
    "document": ("document", "article", "dialogue", "text", "source"),
    "summary": ("summary", "highlights", "abstract", "target"),
    "style": ("style", "news_src"),
    "entities": ("entities", "reference_entity_list_non_numerical"),
}
_NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana"]
# For each matter, in the order of their weight: a turn, the sentence that sums it up, and what fills both.
_MATTERS = [
    ("Shall we meet at the {}?", "{name} suggests the {}.", ["park", "library", "station", "market", "harbour"]),
    ("I can be there at {}.", "{name} can come at {}.", ["noon", "two", "four", "six", "eight"]),
    ("I will bring some {}.", "{name} will bring {}.", ["bread", "apples", "tea", "cheese", "lemonade"]),
    ("I am coming by {}.", "{name} plans to travel by {}.", ["bus", "bike", "train", "boat", "taxi"]),
]
_SIZES = {"train": 4000, "validation": 100, "test": 200}


@dataclass
class SummaryDataConfig:
    """A recipe's `prepare`, and the options of `load_data`: how documents and summaries are read and split."""

    document_column: str | None = key(
        None, "This column holds the documents. The default is `document`, `article`, `dialogue`, `text` or `source`."
    )
    summary_column: str | None = key(
        None, "This column holds the summaries. The default is `summary`, `highlights`, `abstract` or `target`."
    )
    style_column: str | None = key(None, "This column holds style labels. The default is `style` or `news_src`.")
    entities_column: str | None = key(
        None,
        "This column holds each summary's entities, as a list or as names between semicolons. The default is "
        "`entities`, or the paper's `reference_entity_list_non_numerical`.",
    )
    entity_model: str | None = key(
        None,
        "This Hub model, such as `dslim/bert-base-NER`, tags named entities. Without it, names are told by their "
        "capitals, so German and any script without capitals need this or `entities_column`.",
    )
    hub_config: str | None = key(None, "This configuration of a Hub dataset is loaded, such as 3.0.0.")
    validation_share: float = key(
        0.05, "This share of the training documents is held out if there is no validation split.", least=0
    )
    test_share: float = key(
        0.05, "This share of the training documents is held out if there is no test split.", least=0
    )

    def __post_init__(self) -> None:
        check_shares(self.validation_share, self.test_share)


def load_data(source: str | Path, **options: Any) -> DatasetDict:
    """Return the `train`, `validation` and `test` splits of documents and their summaries.

    A folder has files or folders named for each split, which covers the paper's `train/0.json` layout. A single file
    may have a `split` column. A missing split is taken from `train`, and a document's repeats stay in one split. An
    empty document or summary is an error, unless `skip_invalid` is true.

    Args:
        source: A JSONL, JSON, CSV, TSV or Parquet file, a folder, prepared data, a Hub dataset's id, or
            `made_up_chats`.
        options: `skip_invalid`, and the keys of a recipe's `prepare`, such as `summary_column`.
    """
    return load_splits(READER, source, **options)


def sample_pairs(pairs: Dataset, count: int | None) -> Dataset:
    """Return at most `count` of the pairs, the same ones every time."""
    return pairs if count is None or count >= len(pairs) else pairs.shuffle(0, keep_in_memory=True).take(count)


def read_raw(path: Path, skip_invalid: bool, config: SummaryDataConfig) -> Data:
    """Read one file, a folder with a file for each split, or the paper's folders of numbered JSON files."""
    splits, left_out = find_splits(path)
    named = [column_name(name) for role in _USUAL_NAMES if (name := getattr(config, f"{role}_column"))]
    known = {*named, *(name for names in _USUAL_NAMES.values() for name in names)}

    def rows(files: list[Path]) -> Iterator[Located]:
        return (row for file in files for row in read_rows(file, known))

    # A first pass finds a file that cannot be read before the slow work starts, and gives the bars their lengths.
    by_split: dict[str, Iterator[Located]] = {}
    sizes: Counter[str] = Counter()
    for split, files in splits.items():
        checked = track(rows(files), f"Checking {split}")
        counts = Counter((_split_in_row(*row) or split) if len(splits) == 1 else split for row in checked)
        if not counts:
            raise InputError(f"{files[0]}: holds no row. Write a document and its summary on each.")
        by_split |= {name: _only(name, split, rows(files)) if len(counts) > 1 else rows(files) for name in counts}
        sizes += counts
    data = to_pairs(by_split, skip_invalid, config, sizes)
    return Data(data.splits, left_out + data.left_out)


def _split_in_row(origin: str, row: Any) -> str | None:
    """Return the split that a row's `split` column names."""
    cell = next((row[name] for name in row if column_name(name) == "split"), None) if isinstance(row, dict) else None
    if cell and not split_named(str(cell)):
        raise InputError(f"{origin}: the split is {cell!r:.40}. Write train, validation or test.")
    return split_named(str(cell)) if cell else None


def _only(split: str, default: str, rows: Iterable[Located]) -> Iterator[Located]:
    return (row for row in rows if (_split_in_row(*row) or default) == split)


def convert(splits: DatasetDict, skip_invalid: bool, config: SummaryDataConfig) -> Data:
    """Read a Hub dataset."""

    def rows(names: list[str]) -> Iterator[Located]:
        return ((f"'{name}', row {number}", row) for name in names for number, row in enumerate(splits[name], start=1))

    groups = {split: [name for name in splits if split_named(name) == split] for split in map(split_named, splits)}
    others = [f"the split '{name}'" for name in groups.pop(None, [])]
    if not groups:
        raise InputError(f"The dataset has only the splits {list(splits)}, but needs one called train.")
    sizes = {str(split): sum(len(splits[name]) for name in names) for split, names in groups.items()}
    data = to_pairs({str(split): rows(names) for split, names in groups.items()}, skip_invalid, config, sizes)
    return Data(data.splits, others + data.left_out)


def read_documents(path: Path, column: str | None = None) -> list[str]:
    """Read a file of documents, which need have no summaries."""
    documents, names = [], (column_name(column),) if column else _USUAL_NAMES["document"]
    for origin, row in read_rows(path, names):
        if isinstance(row, InputError):
            raise row
        cells = {column_name(name): value for name, value in row.items()} if isinstance(row, dict) else {names[0]: row}
        if (name := next((name for name in names if name in cells), None)) is None:
            raise InputError(
                f"{origin}: there is no column '{column or 'document'}'. {suggest(names[0], cells)} "
                "Name it with `--document_column NAME`."
            )
        documents.append(_text(cells[name], "document", origin))
    if not documents:
        raise InputError(f"{path}: holds no document. Write one on each row.")
    return documents


def to_pairs(
    splits: Mapping[str, Iterable[Located]], skip_invalid: bool, config: SummaryDataConfig, sizes: Mapping[str, int]
) -> Data:
    reader, pairs = _Reader(config), DatasetDict()
    for split, rows in splits.items():
        tracked = track(rows, f"Reading {split}", sizes[split])
        pairs[split] = stream_to_dataset(reader.pairs(tracked), COLUMNS)
    if reader.invalid and not skip_invalid:
        raise unusable("rows", reader.invalid)
    for split, count in pairs.num_rows.items():
        if count == 0:
            raise InputError(listing(f"The '{split}' split has no usable row.", reader.invalid))
    if reader.invalid:
        kept = sum(pairs.num_rows.values())
        logger.warning("Skipped %d of %d rows, which cannot be used.", len(reader.invalid), len(reader.invalid) + kept)
    return Data(_with_held_out(pairs, config), reader.invalid)


class _Reader:
    def __init__(self, config: SummaryDataConfig) -> None:
        self.config = config
        self.find_entities = tagger(config.entity_model) if config.entity_model else capitalized_names
        self.invalid: list[str] = []

    def pairs(self, rows: Iterable[Located]) -> Iterator[dict[str, Any]]:
        has_columns = False
        for number, (origin, row) in enumerate(rows):
            if not isinstance(row, dict):
                problem = row if isinstance(row, InputError) else f"{origin}: write an object with named keys."
                self.invalid.append(str(problem))
                continue
            cells = {column_name(name): value for name, value in row.items()}
            try:
                values = {role: self._cell(role, cells, origin, must_be_there=not has_columns) for role in _USUAL_NAMES}
                has_columns = True
                row_id = str(number if cells.get("id") in (None, "") else cells["id"])
                yield {"id": composed(row_id, f"{origin}: the id"), **self._pair(origin, **values)}
            except InputError as error:
                # A column that the first row lacks is a wrong name, which skipping rows would not mend.
                if not has_columns:
                    raise
                self.invalid.append(str(error))

    def _cell(self, role: str, cells: dict[str, Any], origin: str, must_be_there: bool) -> Any:
        named = getattr(self.config, f"{role}_column")
        names = [column_name(named)] if named else _USUAL_NAMES[role]
        found = next((name for name in names if name in cells), None)
        if found is None and must_be_there and (named or role in ("document", "summary")):
            raise InputError(
                f"{origin}: there is no column '{named or role}'. {suggest(names[0], cells)} "
                f"Name it with `--prepare.{role}_column NAME`."
            )
        return cells.get(found or "")

    def _pair(self, origin: str, document: Any, summary: Any, style: Any, entities: Any) -> dict[str, Any]:
        document, summary = _text(document, "document", origin), " ".join(_text(summary, "summary", origin).split())
        start = opening(document)
        if entities is None:
            entities = self.find_entities(summary, f"{start}\n{summary}")
        elif isinstance(entities, str):
            entities = entities.split(";")
        if not isinstance(entities, list) or not all(isinstance(entity, str) for entity in entities):
            raise InputError(f"{origin}: the entities must be a list of names, or names between semicolons.")
        names = (composed(entity, f"{origin}: an entity").strip() for entity in entities)
        entities = [name for name in dict.fromkeys(names) if name and count_mentions(name, start)]
        return {
            "document": document,
            "summary": summary,
            "length": count_words(summary),
            "density": fragment_density(document, summary),
            "entities": entities,
            "document_entities": self.find_entities(start, start) or entities,
            "style": "" if style is None else plain_phrase(str(style), f"{origin}: the style"),
        }


def _text(value: Any, role: str, origin: str) -> str:
    """The paper's files hold lists of sentences."""
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = "\n".join(value)
    if value is not None and not isinstance(value, str):
        raise InputError(f"{origin}: the {role} is {value!r:.40}, but must be text.")
    if not (text := (value or "").replace("\r\n", "\n").replace("\r", "\n").strip()):
        raise InputError(f"{origin}: the {role} is empty. Write it, or delete the row.")
    return composed(text, f"{origin}: the {role}")


def _with_held_out(pairs: DatasetDict, config: SummaryDataConfig) -> DatasetDict:
    """Take any missing split out of `train`, by a digest of the document, so that its repeats stay together."""
    shares = {split: getattr(config, f"{split}_share") for split in ("validation", "test") if split not in pairs}
    if "train" not in pairs or not shares:
        return pairs
    train = pairs["train"]
    documents = (text for batch in train.select_columns("document").iter(256) for text in batch["document"])
    digests = np.fromiter((hashlib.sha256(document.encode()).digest() for document in documents), "S32", len(train))
    distinct, ranks = np.unique(digests, return_inverse=True)
    assigned = np.array(assign_splits(len(distinct), shares, least=2))[ranks]
    for split in ("train", *shares):
        if len(rows := np.flatnonzero(assigned == split)):
            pairs[split] = train.select(rows)
            if split != "train":
                logger.warning("The data has no '%s' split, so %d rows of 'train' are set aside.", split, len(rows))
    return pairs


def made_up_chats(sizes: Mapping[str, int] = _SIZES) -> DatasetDict:
    """Return made-up chats, with summaries of one to four sentences. They need no download.

    Args:
        sizes: The number of chats in each split, by the split's name.
    """
    splits = {split: _chats(split, size) for split, size in sizes.items()}
    return to_pairs(splits, False, SummaryDataConfig(), sizes).splits


def _chats(split: str, count: int) -> Iterator[Located]:
    generator = random.Random(split)
    for number in range(count):
        turns, facts = [], []
        for name, (turn, fact, fillers) in zip(generator.sample(_NAMES, len(_MATTERS)), _MATTERS, strict=True):
            filler = generator.choice(fillers)
            turns.append(f"{name}: {turn.format(filler)}")
            facts.append(fact.format(filler, name=name))
        generator.shuffle(turns)
        summary = " ".join(facts[: generator.randint(1, len(facts))])
        yield f"{split} {number}", {"document": "\n".join(turns), "summary": summary}


READER = DataReader(
    "summarization", SummaryDataConfig, {"made_up_chats": made_up_chats}, read_raw, tuple(COLUMNS), convert
)
"""Tells `hf-rlft run` and `hf-rlft prepare` how to read this system's data. A script calls `load_data`."""

"""Reading rows from files or the Hub into splits, with every column kept for the rewards."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import numpy as np
from datasets import Dataset, DatasetDict, Features, Json, List, Value

from hf_rlft.data.split_files import Located, find_splits, read_rows, split_named
from hf_rlft.data.splits import SPLITS, assign_splits, check_shares
from hf_rlft.data.streaming import stream_to_dataset
from hf_rlft.data.tables import column_name
from hf_rlft.errors import InputError, listing, prefixed, suggest, unusable
from hf_rlft.runs.data import load_splits
from hf_rlft.runs.keys import key
from hf_rlft.runs.processes import track
from hf_rlft.runs.system import Data, DataReader
from hf_rlft.runs.user_code import import_function, require_trust
from hf_rlft.text.data.formats import KNOWN_COLUMNS, Row, check_row, format_of, with_prompt, with_usual_names
from hf_rlft.text.data.tasks import TASKS, made_up_lists

logger = logging.getLogger(__name__)

_RENAMED = ("prompt", "completion", "solution")
# With fewer distinct prompts, holding some out whole would leave too little of the task to train on.
_FEWEST_PROMPTS = 10
_SCALARS = {str: "string", bool: "bool", int: "int64", float: "float64"}


@dataclass
class TextDataConfig:
    """A recipe's `prepare`, and the options of `load_data`: how rows are read and split."""

    prompt_column: str | None = key(None, "This column, such as `question`, becomes `prompt`.")
    completion_column: str | None = key(None, "This column becomes `completion`, which SFT learns.")
    solution_column: str | None = key(
        None,
        "This column becomes `solution`, which the built-in rewards compare a completion with. By default, the "
        "solution is the text of the row's completion.",
    )
    task: str | None = key(
        None,
        "This `module:function` takes a raw row and returns a row in one of TRL's formats. The built-in task "
        "`speakers` asks who speaks in a chat.",
    )
    hub_config: str | None = key(None, "This configuration of a Hub dataset is loaded.")
    train_split: str | None = key(
        None, "This split of a Hub dataset is for training. Set it if the splits' names do not say."
    )
    validation_split: str | None = key(
        None, "This split of a Hub dataset is for validation. Set it if the splits' names do not say."
    )
    test_split: str | None = key(
        None, "This split of a Hub dataset is for testing. Set it if the splits' names do not say."
    )
    validation_share: float = key(
        0.05, "This share of the training prompts is held out if there is no validation split.", least=0
    )
    test_share: float = key(0.1, "This share of the training prompts is held out if there is no test split.", least=0)

    def __post_init__(self) -> None:
        check_shares(self.validation_share, self.test_share)
        if self.task is not None and ":" not in self.task and self.task not in TASKS:
            raise InputError(f"there is no task '{self.task}'. Write `module:function`. {suggest(self.task, TASKS)}")

    def renamed(self) -> dict[str, str]:
        return {name: given for name in _RENAMED if (given := getattr(self, f"{name}_column"))}


def load_data(source: str | Path, **options: Any) -> DatasetDict:
    """Return the `train`, `validation` and `test` splits of a dataset in one of TRL's formats.

    Each text is plain, or is a list of messages with `role` and `content`. Images are not supported.

    | columns | SFT learns | RL prompts with |
    |---|---|---|
    | `prompt` | | `prompt` |
    | `prompt`, `completion` | `completion` | `prompt` |
    | `messages`, or ShareGPT's `conversations` | The chat, or its last answer under a grammar | All but that answer |
    | `chosen`, `rejected` | | `prompt`, or else what both begin with |
    | `text` | `text` | |

    Every other column reaches the rewards by its name. In a CSV or TSV file every cell is text, and a column `Right
    Answer` is called `right_answer`.

    A single file may have a `split` column. A missing split is taken from `train`, and a prompt's repeats stay in one
    split, unless there are fewer than ten distinct prompts.

    Args:
        source: A JSONL, JSON, CSV, TSV or Parquet file, a folder with such files for each split, a folder from
            `save_to_disk`, prepared data, a Hub dataset's id, or `made_up_lists`.
        options: `skip_invalid`, and the keys of a recipe's `prepare`, such as `prompt_column`.
    """
    return load_splits(READER, source, **options)


def read_raw(path: Path, skip_invalid: bool, config: TextDataConfig) -> Data:
    """Read one file, or a folder with files for each split."""
    for name in SPLITS:
        if getattr(config, f"{name}_split"):
            raise InputError(f"prepare.{name}_split is for a Hub dataset. Name the file `{name}`, and remove the key.")
    files, left_out = find_splits(path)
    known = {*KNOWN_COLUMNS, *map(column_name, config.renamed().values())}
    splits = {split: (row for file in paths for row in read_rows(file, known)) for split, paths in files.items()}
    data = _to_splits(splits, skip_invalid, config, path)
    return Data(data.splits, left_out + data.left_out)


def convert(splits: DatasetDict, skip_invalid: bool, config: TextDataConfig) -> Data:
    """Read a Hub dataset, or one that `save_to_disk` wrote."""
    named = {split: name for split in SPLITS if (name := getattr(config, f"{split}_split"))}
    for split, name in named.items():
        if name not in splits:
            raise InputError(f"prepare.{split}_split: the dataset has no split '{name}'. {suggest(name, splits)}")
    others = [name for name in splits if name not in named.values()]
    for split in (split for split in SPLITS if split not in named):
        fitting = [split] if split in others else [name for name in others if split_named(name) == split]
        if len(fitting) > 1 or (not fitting and split == "train" and not any(map(split_named, splits))):
            raise InputError(f"Say which of the splits {list(splits)} is for '{split}', with `prepare.{split}_split`.")
        named |= dict(zip([split], fitting, strict=False))

    def rows(name: str) -> Iterator[Located]:
        return ((f"'{name}', row {number}", row) for number, row in enumerate(splits[name], start=1))

    data = _to_splits({split: rows(name) for split, name in named.items()}, skip_invalid, config, "The dataset")
    return Data(data.splits, [f"the split '{name}'" for name in splits if name not in named.values()] + data.left_out)


def read_prompts(path: Path) -> list[Row]:
    """Read a file of prompts to complete."""
    reader = _Reader(TextDataConfig())
    rows = [with_prompt(row) for row in reader.rows(read_rows(path, KNOWN_COLUMNS))]
    if reader.invalid:
        raise InputError(listing(f"{len(reader.invalid)} of the rows cannot be used:", reader.invalid))
    if not rows or "prompt" not in rows[0]:
        raise InputError(f"{path}: holds no prompt. Write one on each row, in a column `prompt`.")
    return rows


def _to_splits(sources: dict[str, Any], skip_invalid: bool, config: TextDataConfig, source: object) -> Data:
    """Rows wait in a file until the last has been seen, since any of them may change a column's type."""
    reader, names, digests = _Reader(config), [], []
    labels: dict[str, str | None] = {}
    with tempfile.TemporaryFile("w+", encoding="utf-8", prefix="hf-rlft-") as waiting:
        for split, located in sources.items():
            for row in reader.rows(track(located, f"Reading {split}")):
                in_row = split_named(str(row.get("split"))) if len(sources) == 1 else None
                names.append(in_row or split)
                if len(sources) == 1 and row.get("split"):
                    labels[str(row["split"])] = in_row
                asked = with_prompt(row)
                digests.append(hashlib.sha256(json.dumps(asked.get("prompt", asked.get("text"))).encode()).digest())
                waiting.write(json.dumps(row) + "\n")
        if reader.invalid and not skip_invalid:
            raise unusable("rows", reader.invalid)
        if any(labels.values()) and (unknown := [label for label, split in labels.items() if split is None]):
            raise InputError(f"{source}: a row's `split` is {unknown[0]!r:.40}. Write train, validation or test.")
        if not names:
            raise InputError(listing(f"{source}: holds no usable row. Write a prompt on each.", reader.invalid))
        assigned = _with_held_out(np.array(names, dtype=object), np.array(digests, "S32"), config)
        features = Features({name: _feature(shape) for name, shape in reader.shapes.items()})
        splits = {split: _dataset(waiting, assigned == split, features) for split in SPLITS if split in assigned}
    return Data(DatasetDict(splits), reader.invalid)


def _dataset(lines: IO[str], chosen: np.ndarray, features: Features) -> Dataset:
    def cell(value: Any, feature: Any) -> Any:
        return json.dumps(value) if isinstance(feature, Json) and value is not None else value

    lines.seek(0)
    rows = (json.loads(line) for line, is_chosen in zip(lines, chosen, strict=True) if is_chosen)
    return stream_to_dataset(
        ({name: cell(row.get(name), features[name]) for name in features} for row in rows), features
    )


def _with_held_out(names: np.ndarray, digests: np.ndarray, config: TextDataConfig) -> np.ndarray:
    """Take any missing split out of `train`, by a digest of the prompt, so that its repeats stay together."""
    shares = {split: getattr(config, f"{split}_share") for split in ("validation", "test") if split not in names}
    if not shares or not (train := names == "train").any():
        return names
    distinct, ranks = np.unique(digests[train], return_inverse=True)
    if len(distinct) < min(_FEWEST_PROMPTS, len(ranks)):
        logger.warning("There are only %d distinct prompts, so held-out rows repeat those of training.", len(distinct))
        ranks = np.random.default_rng(0).permutation(len(ranks))
    names[train] = np.array(assign_splits(int(ranks.max()) + 1, shares, least=1))[ranks]
    for split in shares:
        logger.warning("The data has no %s split, so %d rows are held out for it.", split, (names == split).sum())
    return names


class _Reader:
    """Checks rows one by one.

    Attributes:
        invalid: A line about each row that cannot be used.
        shapes: What each column has held so far.
    """

    def __init__(self, config: TextDataConfig) -> None:
        self.renamed, self.invalid, self.shapes = config.renamed(), list[str](), dict[str, Any]()
        self.format: tuple[str, str] | None = None
        self.task: Callable[[Row], Any] | None = TASKS.get(config.task or "")
        if config.task and self.task is None:
            require_trust(config.task, flag="prepare.task")
            self.task = import_function(config.task)

    def rows(self, located: Iterable[Located]) -> Iterator[Row]:
        for origin, raw in located:
            if not isinstance(raw, dict):
                problem = f'{origin}: write an object with named keys, such as {{"prompt": "..."}}.'
                self.invalid.append(str(raw) if isinstance(raw, InputError) else problem)
                continue
            row = None
            try:
                with prefixed(f"{origin}:"):
                    row = self._named(raw)
                    self.format = self.format or format_of(row)
                    row = self._checked(row)
            except InputError as error:
                # A column that the first row lacks is a wrong name, which skipping rows would not mend.
                if self.format is None and (row is not None or self.task is None):
                    raise
                self.invalid.append(str(error))
                continue
            for name, value in row.items():
                self.shapes[name] = _widened(self.shapes.get(name), value)
            yield row

    def _named(self, row: Row) -> Row:
        if self.task is not None:
            try:
                row = self.task(row)
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"`prepare.task` raised {type(error).__name__}: {error}.") from None
            if not isinstance(row, dict):
                raise InputError(f"`prepare.task` returned {row!r:.60}. Return the new row, as a dict.")
        for name, given in self.renamed.items():
            found = given if given in row else next((n for n in row if column_name(n) == column_name(given)), None)
            if found is None:
                raise InputError(f"there is no column '{given}'. {suggest(given, row)}")
            row = row | {name: row[found]}
        # The old name stays for the rewards, unless it is one that they are called with.
        return with_usual_names(
            {
                name: row[name]
                for name in row
                if name not in ("prompts", "completions") or name not in self.renamed.values()
            }
        )

    def _checked(self, row: Row) -> Row:
        try:
            row = json.loads(json.dumps(row, ensure_ascii=False, default=_as_json).encode())
        except UnicodeEncodeError:
            raise InputError("holds half of a character, such as a cut emoji. Remove it.") from None
        if self.format is not None and row.get(self.format[0]) and (found := format_of(row)) != self.format:
            raise InputError(
                f"has {found[1]} under `{found[0]}`, but the first row has {self.format[1]} under `{self.format[0]}`. "
                "Write all the rows in one format."
            )
        check_row(row | {self.format[0]: row.get(self.format[0])} if self.format else row)
        return row


def _as_json(value: Any) -> str:
    if isinstance(value, date | time | Decimal):
        return str(value)
    raise InputError(f"holds a {type(value).__name__}, but a text recipe takes only what JSON can. Remove the column.")


def _widened(shape: Any, value: Any) -> Any:
    """Return the shape of a column that also holds this value: a scalar's type, `[item]`, `{key: shape}` or `Json`.

    Arrow would give every object the keys of all the others, which changes what a JSON Schema means.
    """
    if value is None or shape is Json:
        return shape
    if isinstance(value, list) and isinstance(shape, list | None):
        [item] = shape or [None]
        for inner in value:
            item = _widened(item, inner)
        return Json if item is Json else [item]
    if isinstance(value, dict) and value and (shape is None or (isinstance(shape, dict) and [*shape] == [*value])):
        fields = {name: _widened((shape or {}).get(name), inner) for name, inner in value.items()}
        return Json if Json in fields.values() else fields
    if (kind := type(value)) in _SCALARS and shape in (None, kind) and not (kind is int and abs(value) >= 2**63):
        return kind
    return float if (shape, kind) in ((int, float), (float, int)) else Json


def _feature(shape: Any) -> Any:
    if isinstance(shape, list):
        return List(_feature(shape[0]))
    if isinstance(shape, dict):
        return {name: _feature(inner) for name, inner in shape.items()}
    return Json() if shape is Json else Value(_SCALARS.get(shape, "string"))


READER = DataReader("text", TextDataConfig, {"made_up_lists": made_up_lists}, read_raw, columns=(), convert=convert)
"""Tells `hf-rlft run` and `hf-rlft prepare` how to read this system's data. A script calls `load_data`."""

"""Reading VisDial's files: dialogs and dense annotations in JSON, and region features in HDF5 or NumPy files."""

import json
import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hf_rlft.data.textfiles import plain_phrase, read_text
from hf_rlft.errors import InputError, prefixed

Annotations = dict[int, dict[int, list[float]]]

FEATURE_SUFFIXES = (".h5", ".hdf5", ".npz", ".npy")


def read_any_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path), strict=False)
    except (json.JSONDecodeError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{path}{line}: not JSON ({error}). Mend the file, or download it again.") from None


def whole_number(value: Any, name: str) -> int:
    """Take 7, 7.0 or "7", as spreadsheets and scripts write it."""
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 2**63 or value != int(value):
        raise InputError(f"`{name}` must be a whole number, but is {value!r}.")
    return int(value)


class DialogFile:
    """One split's file. Iterating gives each dialog as a row without regions, or an `InputError` in its place."""

    def __init__(self, path: Path, annotations: Annotations | None = None, with_options: bool = True) -> None:
        content = _lowered(read_any_json(path))
        data = _lowered(content.get("data", content))
        for name in ("questions", "answers", "dialogs"):
            if not isinstance(data.get(name), list):
                raise InputError(f"{path}: `data` has no list `{name}`. Give a file in VisDial's format.")
        self.path, self._data, self._with_options = path, data, with_options
        self._annotations = annotations or {}

    def __len__(self) -> int:
        return len(self._data["dialogs"])

    def __iter__(self) -> Iterator[dict[str, Any] | InputError]:
        for number, dialog in enumerate(self._data["dialogs"], start=1):
            try:
                yield self._row(_lowered(dialog))
            except InputError as error:
                yield InputError(f"{self.path}, dialog {number}: {error}")

    def _row(self, dialog: dict[str, Any]) -> dict[str, Any]:
        image_id = whole_number(dialog.get("image_id"), "image_id")
        if not isinstance(dialog.get("caption"), str):
            raise InputError(f'`caption` must be text, but is {dialog.get("caption")!r}. Write "" for none.')
        if not isinstance(dialog.get("dialog"), list) or not dialog["dialog"]:
            raise InputError("`dialog` must be a list of one round or more.")
        annotated, rounds = self._annotations.get(image_id, {}), []
        if max(annotated, default=0) > len(dialog["dialog"]):
            raise InputError(f"it has {len(dialog['dialog'])} rounds, but round {max(annotated)} is annotated.")
        for number, entry in enumerate(dialog["dialog"], start=1):
            with prefixed(f"round {number}:"):
                rounds.append(self._round(_lowered(entry), annotated.get(number, [])))
        columns = {name: [entry[name] for entry in rounds] for name in rounds[0]}
        return {"image_id": image_id, "caption": plain_phrase(dialog["caption"], "`caption`"), **columns}

    def _round(self, entry: dict[str, Any], relevance: list[float]) -> dict[str, Any]:
        question = self._text("questions", entry.get("question"), "question")
        answer = "" if entry.get("answer") is None else self._text("answers", entry["answer"], "answer")
        if not self._with_options:
            return {"questions": question, "answers": answer, "options": [], "gt_index": -1, "relevance": []}
        if not isinstance(indices := entry.get("answer_options") or [], list):
            raise InputError(f"`answer_options` must be a list of places in `answers`, but is {indices!r}.")
        options, place = [self._text("answers", index, "answer_options") for index in indices], -1
        if options and entry.get("gt_index") is not None:
            place = whole_number(entry["gt_index"], "gt_index")
            if not 0 <= place < len(options) or options[place] != (answer or options[place]):
                raise InputError(f"`gt_index` is {place}, but that option is not the answer. Count options from 0.")
        elif answer in options:
            place = options.index(answer)
        elif answer and options:
            raise InputError("the answer is not among `answer_options`. Add it, or remove the options.")
        if relevance and len(relevance) != len(options):
            raise InputError(f"it has {len(options)} options, but its annotation has {len(relevance)} relevances.")
        return {"questions": question, "answers": answer, "options": options, "gt_index": place, "relevance": relevance}

    def _text(self, table: str, index: Any, name: str) -> str:
        texts, place = self._data[table], index if type(index) is int else whole_number(index, name)
        if not 0 <= place < len(texts):
            raise InputError(f"`{name}` has {place}, but `{table}` has the places 0 to {len(texts) - 1}.")
        if isinstance(texts[place], bool) or not isinstance(texts[place], str | int):
            raise InputError(f"`{table}` has {texts[place]!r} at place {place}. Write it as text.")
        text = str(texts[place])
        return text.strip() if text.isascii() else plain_phrase(text, f"`{table}` at place {place}")


def read_annotations(path: Path) -> Annotations:
    """Return the options' relevances by image and round. Any share of the dialogs may have them."""
    content, annotations = read_any_json(path), Annotations()
    if not isinstance(content, list):
        raise InputError(f"{path}: dense annotations are a list of `image_id`, `round_id` and `gt_relevance`.")
    for number, entry in enumerate(map(_lowered, content), start=1):
        with prefixed(f"{path}, item {number}:"):
            image_id, round_id = (whole_number(entry.get(name), name) for name in ("image_id", "round_id"))
            # The annotations of the training split call it `relevance`.
            relevance = entry.get("gt_relevance", entry.get("relevance"))
            if round_id < 1:
                raise InputError(f"`round_id` counts from 1, but is {round_id}.")
            if not isinstance(relevance, list) or not all(map(_is_relevance, relevance)):
                raise InputError("`gt_relevance` must be a list of numbers, none below 0.")
            if annotations.setdefault(image_id, {}).setdefault(round_id, relevance) != relevance:
                raise InputError(f"round {round_id} of image {image_id} is annotated twice. Keep one.")
    return annotations


def _is_relevance(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _lowered(content: Any) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in content.items()} if isinstance(content, dict) else {}


class FeatureFile:
    """A `features` array with a row for each image, or the paper's `image_features` with `pos_boxes`.

    Attributes:
        rows: By image id. `None` if the file names no ids, and so follows the order of the dialogs.
    """

    def __init__(self, path: Path, held: ExitStack) -> None:
        self.path = path
        try:
            arrays = self._open(held)
            names = {name.lower(): name for name in arrays}
            if not (name := names.get("features") or names.get("image_features")):
                raise InputError(f"{path}: has {list(arrays)}, but no `features` or `image_features`. Rename one.")
            self._features = arrays[name]
            self._spans = np.asarray(arrays[names["pos_boxes"]]) if "pos_boxes" in names else None
            ids = next(
                (np.asarray(arrays[names[alias]]) for alias in ("image_id", "image_ids") if alias in names), None
            )
        except InputError:
            raise
        except (EOFError, OSError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: cannot be read ({error}). Save plain arrays; pickles are not loaded.") from None
        shape: tuple[int, ...] = getattr(self._features, "shape", ())
        if len(shape) not in ((2, 3) if self._spans is None else (2,)):
            raise InputError(f"{path}: `{name}` has the shape {shape}. Give (images, regions, size) or (images, size).")
        if self._spans is not None and (self._spans.shape[1:] != (2,) or self._spans.max(initial=0) > shape[0]):
            raise InputError(f"{path}: `pos_boxes` must hold each image's start and end among the {shape[0]} regions.")
        self.rows = self._rows(None if ids is None else ids.astype(str if ids.dtype.kind in "OS" else ids.dtype))

    def __len__(self) -> int:
        return len(self._features if self._spans is None else self._spans)

    def __getitem__(self, row: int) -> np.ndarray:
        try:
            return np.asarray(self._features[row if self._spans is None else slice(*map(int, self._spans[row]))])
        except OSError as error:
            raise InputError(f"{self.path}, row {row}: cannot be read ({error}). Copy the file again.") from None

    def _open(self, held: ExitStack) -> Any:
        if self.path.suffix.lower() in (".npy", ".npz"):
            arrays = np.load(self.path, mmap_mode="r", allow_pickle=False)
            return {"features": arrays} if isinstance(arrays, np.ndarray) else held.enter_context(arrays)
        try:
            import h5py
        except ModuleNotFoundError:
            raise InputError(f"{self.path} needs h5py. Run `pip install 'hf-rlft[dialog]'`.") from None
        return held.enter_context(h5py.File(self.path, "r"))

    def _rows(self, stored: np.ndarray | None) -> dict[int, int] | None:
        beside = self.path.with_name(f"{self.path.stem}_ids.json")
        if stored is None and not beside.exists():
            if self._spans is not None:
                raise InputError(
                    f"{self.path} names no image ids, and their pickle is not loaded, since a pickle can run code. "
                    f'If you trust it, save its mapping as {beside.name}: {{"IMAGE_ID": ROW, ...}}.'
                )
            return None
        origin, ids = (beside, read_any_json(beside)) if stored is None else (self.path, stored.ravel().tolist())
        if not isinstance(ids, list | dict) or len(ids) != len(self):
            raise InputError(f"{origin}: must give an image id for each of the {len(self)} rows of features.")
        rows: dict[int, int] = {}
        with prefixed(f"{origin}:"):
            for image, row in ids.items() if isinstance(ids, dict) else zip(ids, range(len(ids)), strict=True):
                image, row = whole_number(image, "image_id"), whole_number(row, "row")
                if not 0 <= row < len(self):
                    raise InputError(f"image {image} has row {row}, but the rows are 0 to {len(self) - 1}.")
                if rows.setdefault(image, row) != row:
                    raise InputError(f"image {image} has two rows, {rows[image]} and {row}. Keep one.")
        return rows

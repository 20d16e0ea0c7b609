"""Reading VisDial's JSON files of dialogs and of dense annotations."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_rlft.data.textfiles import plain_phrase, read_text
from hf_rlft.errors import InputError

Annotations = dict[int, dict[int, list[float]]]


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
        for number, own in enumerate(dialog["dialog"], start=1):
            try:
                rounds.append(self._round(_lowered(own), annotated.get(number, [])))
            except InputError as error:
                raise InputError(f"round {number}: {error}") from None
        columns = {name: [own[name] for own in rounds] for name in rounds[0]}
        return {"image_id": image_id, "caption": plain_phrase(dialog["caption"], "`caption`"), **columns}

    def _round(self, own: dict[str, Any], relevance: list[float]) -> dict[str, Any]:
        question = self._text("questions", own.get("question"), "question")
        answer = "" if own.get("answer") is None else self._text("answers", own["answer"], "answer")
        if not self._with_options:
            return {"questions": question, "answers": answer, "options": [], "gt_index": -1, "relevance": []}
        if not isinstance(indices := own.get("answer_options") or [], list):
            raise InputError(f"`answer_options` must be a list of places in `answers`, but is {indices!r}.")
        options, place = [self._text("answers", index, "answer_options") for index in indices], -1
        if options and own.get("gt_index") is not None:
            place = whole_number(own["gt_index"], "gt_index")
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
        try:
            image_id, round_id = (whole_number(entry.get(name), name) for name in ("image_id", "round_id"))
            # The annotations of the training split call it `relevance`.
            relevance = entry.get("gt_relevance", entry.get("relevance"))
            if round_id < 1:
                raise InputError(f"`round_id` counts from 1, but is {round_id}.")
            if not isinstance(relevance, list) or not all(map(_is_relevance, relevance)):
                raise InputError("`gt_relevance` must be a list of numbers, none below 0.")
            if annotations.setdefault(image_id, {}).setdefault(round_id, relevance) != relevance:
                raise InputError(f"round {round_id} of image {image_id} is annotated twice. Keep one.")
        except InputError as error:
            raise InputError(f"{path}, item {number}: {error}") from None
    return annotations


def _is_relevance(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _lowered(content: Any) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in content.items()} if isinstance(content, dict) else {}

"""A game as people read it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_rlft.data.storage import FORMAT_VERSION, write_output
from hf_rlft.errors import InputError


def as_lines(turns: Sequence[str]) -> list[str]:
    said = [f"A: {text}" if number % 2 else f"Q: {text}?" for number, text in enumerate(turns[1:])]
    return [f"Caption: {turns[0]}", *said]


def as_prompt(turns: Sequence[str]) -> str:
    return "\n".join(as_lines(turns))


def check_output(path: Path) -> None:
    if path.suffix.lower() not in (".txt", ".json"):
        raise InputError(f"{path}: a transcript is saved as .txt or .json. Change the extension.")


@dataclass
class Transcript:
    """
    Attributes:
        ranks: The image's, from 1, among `pool_size` images: after the caption, and after each round.
    """

    caption: str
    questions: list[str]
    answers: list[str]
    ranks: list[int]
    pool_size: int

    def __str__(self) -> str:
        lines = [f"Caption: {self.caption}  [rank {self.ranks[0]} of {self.pool_size}]"]
        for number, (question, answer) in enumerate(zip(self.questions, self.answers, strict=True), start=1):
            lines.append(f"{number:>2}. Q: {question}?  A: {answer}  [rank {self.ranks[number]}]")
        return "\n".join(lines)

    def as_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **vars(self)}

    def save(self, path: str | Path) -> None:
        check_output(path := Path(path).expanduser())
        as_json = path.suffix.lower() == ".json"
        write_output(path, f"{json.dumps(self.as_dict(), ensure_ascii=False) if as_json else self}\n".encode())

"""Chain-of-thought JSONL: a caption, its motion's codes and the reasoning between them, on each line."""

import hashlib
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_rlft.data.jsonrows import read_json_rows
from hf_rlft.data.storage import check_version
from hf_rlft.data.textfiles import plain_phrase
from hf_rlft.errors import InputError
from hf_rlft.motion.modeling.language import M2T, MAX_CODES, MIN_CODES, T2M
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.runs.processes import track

logger = logging.getLogger(__name__)

_SCORES = ("sample_weight", "reward", "advantage")


@dataclass(frozen=True)
class Record:
    """One supervised pair.

    Attributes:
        origin: Where it came from, for errors.
        score: The first that it has of `sample_weight`, `reward` and `advantage`.
        codebook: The `codebook_digest` of the VQ-VAE behind its codes, if it says.
    """

    origin: str
    caption: str
    codes: list[int]
    reasoning: str = ""
    score: float | None = None
    codebook: str | None = field(default=None, compare=False)


def read_records(path: Path, task: str) -> list[Record]:
    """Read the lines that are for a task, or for no task in particular."""
    records, lines = [], 0
    for origin, row in track(read_json_rows(path), f"Reading {path.name}"):
        lines += 1
        if isinstance(row, InputError):
            raise row
        if not isinstance(row, dict):
            raise InputError(f"{origin}: write a JSON object with `caption` and `motion_tokens`.")
        row = {name.strip().lower(): value for name, value in row.items()}
        check_version(row.get("format_version", 1), origin)
        if (own_task := str(row.get("task") or task).strip().lower()) not in (T2M, M2T):
            raise InputError(f"{origin}: `task` is {row['task']!r:.40}. Write {T2M} or {M2T}, or leave it out.")
        if own_task == task:
            records.append(_record(row, origin))
    if not lines:
        raise InputError(f"{path}: is empty. Write a JSON object with `caption` and `motion_tokens` on each line.")
    if not records:
        raise InputError(f"{path}: no line is for the task {task}. Add some, or change the stage's `task`.")
    if len(records) < lines:
        logger.info("%s: %d of %d lines are for the other task.", path, lines - len(records), lines)
    return records


def check_codes(records: list[Record], vqvae: MotionVQVAE) -> None:
    """Refuse codes of another VQ-VAE, as far as that can be told."""
    digest, size = codebook_digest(vqvae), vqvae.config.codebook_size
    for record in records:
        if record.codebook not in (None, digest) or max(record.codes) >= size:
            raise InputError(
                f"{record.origin}: its codes are not of this model's VQ-VAE, which has {size}. "
                "Set `start_from` to the model that they are of, or make the file again with `hf-rlft annotate`."
            )


def codebook_digest(vqvae: MotionVQVAE) -> str:
    return hashlib.sha256(vqvae.quantizer.codebook.float().cpu().numpy().tobytes()).hexdigest()[:12]


def _record(row: dict[str, Any], origin: str) -> Record:
    caption, reasoning, codes = row.get("caption"), row.get("reasoning") or "", row.get("motion_tokens")
    if not (isinstance(caption, str) and caption.strip() and isinstance(reasoning, str)):
        raise InputError(f"{origin}: `caption` must be some text, and `reasoning` text or absent.")
    if isinstance(codes, str):
        words = codes.replace(",", " ").split()
        codes = [int(word) if word.isdecimal() and len(word) < 10 else word for word in words]
    if not isinstance(codes, list) or not all(type(code) is int and code >= 0 for code in codes):
        raise InputError(f'{origin}: `motion_tokens` must be whole numbers from 0, as [3, 17] or "3 17".')
    if not MIN_CODES <= len(codes) <= MAX_CODES:
        raise InputError(f"{origin}: `motion_tokens` has {len(codes)} codes, but needs {MIN_CODES} to {MAX_CODES}.")
    caption, reasoning = (
        plain_phrase(caption, f"{origin}: `caption`"),
        plain_phrase(reasoning, f"{origin}: `reasoning`"),
    )
    return Record(origin, caption, codes, reasoning, _score(row, origin), row.get("codebook"))


def _score(row: dict[str, Any], origin: str) -> float | None:
    for name in _SCORES:
        try:
            score = math.nan if row.get(name) in (None, "") else float(row[name])
        except (OverflowError, TypeError, ValueError):
            score = math.inf
        if math.isinf(score):
            raise InputError(f"{origin}: `{name}` is {row[name]!r:.40}, but needs a finite number or null.")
        if not math.isnan(score):
            return score
    return None

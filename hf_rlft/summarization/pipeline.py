"""Using a trained summarizer."""

import json
import logging
import os
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset

from hf_rlft.data.split_files import SUFFIXES
from hf_rlft.data.storage import output_suffix, write_output
from hf_rlft.data.textfiles import has_file_ending, is_file, looks_like_file, read_text, refuse_file_name
from hf_rlft.errors import InputError
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.system import Pipeline, Samples
from hf_rlft.summarization.configs import GenerateConfig
from hf_rlft.summarization.data.controls import Controls, Request
from hf_rlft.summarization.data.reading import read_documents, sample_pairs
from hf_rlft.summarization.modeling import Summarizer

logger = logging.getLogger(__name__)

_REPORT_SAMPLES = 8


class Summarization:
    """What `hf_rlft.load` returns for a summarization model. It also wraps a `Summarizer` that is in memory.

    Call it with a text or a list of texts, and with the keys of `GenerateConfig`, as in `summarize(text, length=10)`. A
    document longer than the model reads is cut, with a warning. A text that looks like a file's name is refused, so
    read the file first.
    """

    def __init__(self, model: Summarizer | str | Path) -> None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        self.model = model if isinstance(model, Summarizer) else Summarizer.from_pretrained(model).to(device)

    def __call__(self, text: str | Sequence[str], *, seed: int | None = None, **settings: Any) -> Any:
        """Return a summary for a text, or a list of them for a list.

        Args:
            seed: For the same samples every time, if `temperature` is above 0.
            settings: `length` in the model's unit, `length_bin`, `abstractiveness`, `entities` and `style`, as far as
                the model was trained with them; and `temperature`, `num_beams` and `batch_size`.
        """
        config = build_config(GenerateConfig, settings, "generate", {})
        documents = [text] if isinstance(text, str | Path) else list(text)
        # Among real documents, a short one that looks like a name is a document too.
        if documents and all(looks_like_file(str(given), is_document=True) for given in documents):
            refuse_file_name(str(documents[0]), "The document")
        summaries = self.generate(documents, config, seed)
        return summaries[0] if isinstance(text, str) else summaries

    def generate(self, documents: Sequence[str], config: GenerateConfig, seed: int | None = None) -> list[str]:
        """Return a summary of each document, under the request in `config`."""
        for number, document in enumerate(documents, start=1):
            if not isinstance(document, str) or not document.strip():
                which = "The document" if len(documents) == 1 else f"Document {number}"
                raise InputError(f"{which} is empty, or is not text. Give the text to summarize.")
        model, seed = self.model.eval(), secrets.randbits(31) if seed is None else seed
        texts = [document.replace("\r\n", "\n").strip() for document in documents]
        names = config.entities.split(",") if isinstance(config.entities, str) else config.entities
        entities = [name.strip() for name in names if name.strip()]
        style = None if config.style is None else str(config.style)
        asked = Request(config.length_bin, config.length, config.abstractiveness, entities, style)
        request = model.controls.checked(asked)
        for entity in request.entities:
            if has_file_ending(entity) and not any(entity in text for text in texts):
                refuse_file_name(entity, "entities")
        prompts, cut = model.write_prompts(texts, [request] * len(texts))
        model.report_cuts(cut, len(texts))
        _report_long_request(model.controls, request.length or 0, texts)
        outputs = []
        for start in range(0, len(prompts), config.batch_size):
            batch = prompts[start : start + config.batch_size]
            outputs += model.decode(batch, config.temperature, (seed + start) % 2**32, config.num_beams)
        if unended := sum(not output.has_ended for output in outputs):
            limit = model.settings.max_summary_length
            logger.warning("%d of the summaries stopped at the limit of %d tokens.", unended, limit)
        return [output.text for output in outputs]


def generate(folder: Path, text: str, output: Path | None, seed: int | None, config: GenerateConfig) -> str:
    """Do the work of `hf-rlft generate`, and return what it prints: a line for each document.

    `text` is a document, a text file, `-` for standard input, or a table with a document on each row. A text that looks
    like a file's name is never summarized, so a missing file is an error.
    """
    suffix = output_suffix(output, (".txt", ".jsonl"), "summaries")
    documents = _documents(text, config.document_column)
    summaries = Summarization(folder).generate(documents, config, seed)
    lines = "\n".join(" ".join(summary.split()) for summary in summaries)
    if output is not None and suffix == ".jsonl":
        rows = ({"document": given, "summary": summary} for given, summary in zip(documents, summaries, strict=True))
        write_output(output, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
    elif output is not None:
        write_output(output, f"{lines}\n".encode())
    return lines


def report_samples(models: dict[str, Path], pairs: Dataset) -> Samples:
    """Show a few documents, picked at random, beside each model's summary under the next request in the rotation."""
    pairs = sample_pairs(pairs, _REPORT_SAMPLES)
    columns = {"document": list(pairs["document"]), "reference": list(pairs["summary"])}
    for name, folder in models.items():
        model = Summarization(folder).model
        requests = [model.controls.in_rotation(row, turn) for turn, row in enumerate(pairs)]
        columns[name] = [output.text for output in model.decode(model.write_prompts(columns["document"], requests)[0])]
    labels = [model.prompts.describe(request) for request in requests]
    return [(label, {name: column[row] for name, column in columns.items()}) for row, label in enumerate(labels)]


def _report_long_request(controls: Controls, length: int, documents: list[str]) -> None:
    if short := [most for most in map(controls.supported_length, documents) if most < length]:
        which = "this document" if len(documents) == 1 else f"{len(short)} of the {len(documents)} documents"
        logger.warning(
            "%d %s is more than %s can support, so a summary may be padded, made up or too short. Ask for at most %d.",
            length,
            controls.unit_name,
            which,
            min(short),
        )


def _documents(given: str, column: str | None) -> list[str]:
    if given == "-":
        return [sys.stdin.read()]
    # This, unlike `Path`'s, takes text of any length.
    if os.path.isdir(given):  # noqa: PTH112
        raise InputError(f"{given} is a folder. Name a text file, or a table with a document on each row.")
    if not (is_file(given) or looks_like_file(given, is_document=True)):
        return [given]
    path = Path(os.path.expanduser(given))  # noqa: PTH111
    return read_documents(path, column) if path.suffix.lower() in SUFFIXES else [read_text(path)]


PIPELINE = Pipeline(GenerateConfig, load=Summarization, generate=generate)
"""Tells `hf_rlft.load` and `hf-rlft generate` how to open and use a summarizer."""

"""Using a trained language model."""

import json
import logging
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from hf_rlft.data.split_files import SUFFIXES
from hf_rlft.data.storage import output_suffix, write_output
from hf_rlft.data.textfiles import is_file, looks_like_file, read_text
from hf_rlft.errors import InputError
from hf_rlft.models.saving import model_folder
from hf_rlft.runs.system import Pipeline
from hf_rlft.text.configs import GenerateConfig
from hf_rlft.text.data.formats import Row, Text, check_row
from hf_rlft.text.data.reading import read_prompts
from hf_rlft.text.modeling import DEFAULT_LENGTH, Source, Trained, end_tokens, positions, prompt_ids

logger = logging.getLogger(__name__)


class TextGenerator:
    """What `hf_rlft.load` returns for a language model, from a text recipe or from one of the core's trainers.

    Call it with a text, a list of messages, or a list of either, and with any options of transformers' `generate`. A
    model that learned from messages takes a text as a user's message, unless you pass `chat=False`. If the grammar came
    from a column, pass the row as `example={"COLUMN": ...}`. A warning counts the completions that `max_new_tokens`
    cuts, and those need not fit the grammar.

    Attributes:
        grammar: The grammar that was saved with the model, which every completion follows. Set it to `None` for free
            text.
    """

    def __init__(self, folder: str | Path) -> None:
        folder = model_folder(folder)
        source, self.trained = Source.saved_in(folder), Trained.read(folder)
        self.model, self.tokenizer, self.grammar = source.load(), source.tokenizer(), source.grammar()
        self.model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")

    def __call__(
        self,
        prompt: Text | Sequence[Text],
        max_new_tokens: int | None = None,
        *,
        chat: bool | None = None,
        example: Row | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Any:
        """Return the completion of a text or of messages. Several prompts, or `num_return_sequences`, give a list.

        Args:
            max_new_tokens: By default 256, or the limit in training if that is more.
            chat: Whether a text is a user's message. By default, if the model learned from messages.
            example: The row that holds the grammar, for a model whose grammar is in a column.
            seed: For the same samples every time.
            options: Those of transformers' `generate`.
        """
        is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], dict)
        prompts: list[Any] = [prompt] if is_one else list(prompt)
        is_chat = self.trained.is_conversational if chat is None else chat
        for given in prompts:
            check_row({"prompt": given})
        prompts = [[{"role": "user", "content": p}] if is_chat and isinstance(p, str) else p for p in prompts]
        ids = [prompt_ids(self.tokenizer, [given], self.trained.chat_template_kwargs)[0] for given in prompts]
        with nullcontext() if seed is None else torch.random.fork_rng():
            if seed is not None:
                torch.manual_seed(seed)
            texts = self._generate(ids, max_new_tokens, example or {}, options)
        return texts[0] if is_one and len(texts) == 1 else texts

    def _generate(self, ids: list[list[int]], limit: int | None, example: Row, options: dict[str, Any]) -> list[str]:
        model, tokenizer, ends = self.model, self.tokenizer, end_tokens(self.model, self.tokenizer)
        side = "right" if model.config.is_encoder_decoder else "left"
        inputs = tokenizer.pad({"input_ids": ids}, padding_side=side, return_attention_mask=True, return_tensors="pt")
        start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].size(1)
        limit = limit or max(self.trained.max_completion_length or 0, DEFAULT_LENGTH)
        if room := positions(model.config):
            if (longest := inputs["input_ids"].size(1)) >= room:
                raise InputError(f"The prompt has {longest} tokens, but the model has {room} positions. Shorten it.")
            limit = min(limit, room - start)

        settings: dict[str, Any] = {
            "eos_token_id": ends,
            "pad_token_id": tokenizer.pad_token_id,
            "tokenizer": tokenizer,
        }
        settings |= {"stop_strings": self.trained.stop_strings} if self.trained.stop_strings else {}
        settings |= {"do_sample": options["temperature"] > 0} if options.get("temperature") is not None else {}
        settings |= options
        if not settings.get("temperature", 1):
            del settings["temperature"]
        if self.grammar is not None and self.grammar.varies_by_row and example.keys() <= {"prompt"}:
            raise InputError(
                f"Each prompt has its own grammar. Pass it as `example={{'{self.grammar.source['column']}': ...}}`, "
                "or give the command a file of prompts that has this column."
            )
        if self.grammar is not None and (grammar := self.grammar.for_example(example)) is not None:
            settings["logits_processor"] = [*options.get("logits_processor", []), grammar.logits_processor()]
        rows = model.generate(**inputs.to(model.device), max_new_tokens=limit, **settings)[:, start:].tolist()
        if cut := sum(len(row) == limit and not {*ends, tokenizer.pad_token_id} & set(row) for row in rows):
            logger.warning("%d of the completions stopped at the limit of %d tokens.", cut, limit)
        return tokenizer.batch_decode(rows, skip_special_tokens=True)


def generate(folder: Path, text: str, output: Path | None, seed: int | None, config: GenerateConfig) -> str:
    """Do the work of `hf-rlft generate`, and return what it prints.

    `text` is a prompt, a text file, `-` for standard input, or a table of prompts, which gives a JSON line for each
    row.
    """
    suffix, (rows, is_table) = output_suffix(output, (".txt", ".jsonl"), "completions"), _rows(text)
    complete, completions = TextGenerator(folder), []
    settings: dict[str, Any] = {"chat": config.chat, "temperature": config.temperature}
    for number, row in enumerate(rows):
        row_seed = None if seed is None else seed + number
        completions.append(complete(row["prompt"], config.max_new_tokens, example=row, seed=row_seed, **settings))
    pairs = zip(rows, completions, strict=True)
    lines = "\n".join(
        json.dumps({"prompt": row["prompt"], "completion": text}, ensure_ascii=False) for row, text in pairs
    )
    if output is not None:
        write_output(output, ((lines if suffix == ".jsonl" else "\n".join(completions)) + "\n").encode())
    return lines if is_table else completions[0]


def _rows(given: str) -> tuple[list[Row], bool]:
    if given == "-":
        return [{"prompt": sys.stdin.read().removesuffix("\n")}], False
    if not (is_file(given) or looks_like_file(given, is_document=True)):
        return [{"prompt": given}], False
    if (path := Path(given).expanduser()).suffix.lower() in SUFFIXES:
        return read_prompts(path), True
    return [{"prompt": read_text(path).removesuffix("\n")}], False


PIPELINE = Pipeline(GenerateConfig, load=TextGenerator, generate=generate)
"""Tells `hf_rlft.load` and `hf-rlft generate` how to open and use a language model."""

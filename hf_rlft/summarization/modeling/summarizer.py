"""A model with its tokenizer, its controls and its countdown."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedTokenizerBase

from hf_rlft.data.storage import MANIFEST, read_json, write_json
from hf_rlft.data.tensor_files import restore_part, save_part
from hf_rlft.errors import InputError
from hf_rlft.models.adapters import base_of
from hf_rlft.rollouts import plain
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.rollouts.settings import SamplingSettings
from hf_rlft.rollouts.support import causal_lm
from hf_rlft.summarization.controls import Controls, Request
from hf_rlft.summarization.modeling.base import load_base
from hf_rlft.summarization.modeling.countdown import Countdown
from hf_rlft.summarization.modeling.prompts import Prompts
from hf_rlft.tokens.text import TextTokenizer, load_tokenizer

logger = logging.getLogger(__name__)

COUNTDOWN = "countdown"
# Tokens may part differently where a cut document meets the request.
_SLACK = 4


class Output(NamedTuple):
    text: str
    # Whether the model ended it, and not the limit on tokens.
    has_ended: bool


@dataclass
class Settings:
    """What a model folder's manifest holds beside the controls.

    Attributes:
        countdown_scale: `None` for a model that has its request only as text.
        costs: By a cost's name, its limit, its options and its mean at the end of training.
    """

    max_source_length: int
    max_summary_length: int
    countdown_scale: float | None = None
    dtype: str = "float32"
    costs: dict[str, dict[str, Any]] = field(default_factory=dict)


class Summarizer:
    def __init__(self, lm: Any, tokenizer: PreTrainedTokenizerBase, controls: Controls, settings: Settings) -> None:
        self.lm, self.tokenizer, self.controls, self.settings = lm, tokenizer, controls, settings
        self.prompts = Prompts(controls, lm.config.is_encoder_decoder, settings.countdown_scale is not None)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        if settings.countdown_scale is not None:
            size = lm.get_input_embeddings().weight.shape
            causal_lm(lm).steering = Countdown(tokenizer, self.prompts, size, settings.countdown_scale)

    @classmethod
    def from_pretrained(cls, folder: Path, is_trainable: bool = False) -> "Summarizer":
        manifest = read_json(folder / MANIFEST)
        settings, has_adapter = Settings(**manifest["settings"]), (folder / "adapter_config.json").exists()
        for name in ["tokenizer_config.json", "adapter_model.safetensors" if has_adapter else "config.json"]:
            if not (folder / name).exists():
                raise InputError(f"{folder / name}: the file is missing. Copy the model's folder whole.")
        base = base_of(folder) if has_adapter else folder
        lm = load_base(str(base), settings.dtype, disable_dropout=True)
        if has_adapter:
            lm = PeftModel.from_pretrained(lm, str(folder), is_trainable=is_trainable)
        model = cls(lm, load_tokenizer(folder), Controls(**manifest["controls"]), settings)
        if model.countdown is not None:
            restore_part(COUNTDOWN, model.countdown, folder)
        return model

    def save_pretrained(self, folder: Path, stage: str, weights: dict[str, torch.Tensor]) -> None:
        """Write a model folder with these weights. But for the countdown, it is a plain model or adapter."""
        own = {name: weight for name, weight in weights.items() if "steering." not in name}
        adapters = {"selected_adapters": ["default"]} if isinstance(self.lm, PeftModel) else {}
        self.lm.save_pretrained(str(folder), state_dict=own, **adapters)
        (folder / "README.md").unlink(missing_ok=True)
        self.tokenizer.save_pretrained(folder)
        for name in filter(lambda name: "steering." in name, weights):
            save_part(COUNTDOWN, {"weight": weights[name]}, folder)
        described = {"controls": asdict(self.controls), "settings": asdict(self.settings)}
        write_json(folder / MANIFEST, {"system": "summarization", "stage": stage, **described})

    def own_weights(self) -> dict[str, torch.Tensor]:
        """Return those that a model folder holds, frozen or not. Tied ones have one name."""
        if isinstance(self.lm, PeftModel):
            return {name: x for name, x in self.lm.named_parameters() if ".default." in name or "steering." in name}
        stored = self.lm.state_dict()
        return {name: x for name, x in [*self.lm.named_parameters(), *self.lm.named_buffers()] if name in stored}

    @property
    def countdown(self) -> nn.Module | None:
        return getattr(causal_lm(self.lm), "steering", None)

    @cached_property
    def text_tokenizer(self) -> TextTokenizer:
        """For prompts and summaries, which are text throughout."""
        return TextTokenizer(self.tokenizer)

    @cached_property
    def rollouts(self) -> Rollouts:
        return Rollouts(self.lm, None)

    def write_prompts(self, documents: Sequence[str], requests: Sequence[Request]) -> tuple[list[str], int]:
        """Return the prompts, and how many of their documents had to be cut."""
        prompts, cut = [], 0
        for start in range(0, len(documents), 1024):
            batch, asked = list(documents[start : start + 1024]), requests[start : start + 1024]
            tokens = self.text_tokenizer(batch, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            taken = self.text_tokenizer.ids([self.prompts.write("", request) for request in asked])
            for document, request, spans, others in zip(batch, asked, tokens["offset_mapping"], taken, strict=True):
                if (room := self.settings.max_source_length - len(others) - _SLACK) < 1:
                    raise InputError(f"The request {request!r:.100} leaves no room for the document. Ask for less.")
                cut += len(spans) > room
                prompts.append(
                    self.prompts.write(document[: spans[room][0]].rstrip() if len(spans) > room else document, request)
                )
        return prompts, cut

    def report_cuts(self, cut: int, total: int) -> None:
        if cut:
            which = "The document is" if total == 1 else f"{cut} of {total} documents are"
            logger.warning(
                "%s longer than the %d tokens that the model reads, so cut there.",
                which,
                self.settings.max_source_length,
            )

    def completion_ids(self, summaries: Sequence[str]) -> list[list[int]]:
        """Return the tokens to learn, with the end. A space leads, so that the first word looks like any other."""
        texts, end = [f" {summary}" for summary in summaries], self.tokenizer.eos_token_id
        rows = self.text_tokenizer.ids(texts, add_special_tokens=self.prompts.is_encoder_decoder)
        return [row if row[-1:] == [end] else [*row, end] for row in rows]

    def decode(
        self, prompts: Sequence[str], temperature: float = 0.0, seed: int = 0, num_beams: int = 1
    ) -> list[Output]:
        """Let the model write until it ends by itself. A temperature of 0 takes the likeliest token each time."""
        ids, end = self.text_tokenizer.ids(prompts), self.tokenizer.eos_token_id
        limit, padding = self.settings.max_summary_length, self.tokenizer.pad_token_id
        settings = SamplingSettings(limit, [end], padding, temperature > 0, temperature or 1.0)
        if num_beams == 1:
            rows = self.rollouts.sample(ids, settings, seed)
        elif self.countdown is None:
            rows = plain.sample(self.lm, ids, None, settings, seed, num_beams)
        else:
            raise InputError(
                "`num_beams`: a countdown cannot follow beams. Use 1, or train with `request_input: prefix`."
            )
        texts = self.tokenizer.batch_decode(rows, skip_special_tokens=True)
        return [Output(text.strip(), row[-1] == end) for text, row in zip(texts, rows, strict=True)]


def with_adapter(base: Any, config: LoraConfig) -> PeftModel:
    config.task_type = "SEQ_2_SEQ_LM" if base.config.is_encoder_decoder else "CAUSAL_LM"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        return get_peft_model(base, config)

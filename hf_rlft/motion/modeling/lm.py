"""A language model that answers a caption with motion codes."""

import copy
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from peft import LoraConfig, PeftModel
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from hf_rlft.errors import InputError
from hf_rlft.motion.modeling import language
from hf_rlft.motion.modeling.base import load_base
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.rollouts.batches import SamplingSettings
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.runs.storage import MANIFEST, check_version, read_json, write_json
from hf_rlft.tokens.codebook import add_codebook_tokens
from hf_rlft.tokens.grammar import Grammar
from hf_rlft.tokens.rows import mend_token_rows

_ADAPTER_CONFIG = "adapter_config.json"
_BASE = "base"
Part = TypeVar("Part", bound=PreTrainedModel)


@dataclass
class MotionLM:
    """The LM with its adapter, its tokenizer and the VQ-VAE behind its codes.

    Attributes:
        prompt_template: Holds `{caption}`. Training and sampling both use it.
        own_base: The base model as it was, if it exists nowhere else and so is saved in the model's folder.
    """

    lm: PeftModel
    tokenizer: PreTrainedTokenizerBase
    vqvae: MotionVQVAE
    prompt_template: str
    own_base: PreTrainedModel | None = None

    @classmethod
    def from_base(
        cls,
        base: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        vqvae: MotionVQVAE,
        peft_config: LoraConfig,
        prompt_template: str,
    ) -> "MotionLM":
        # Some tokenizers, such as Qwen3's, have a few of the tags already.
        tags = [tag for tag in language.TAGS if tag not in tokenizer.get_vocab()]
        tokens = language.code_tokens(vqvae.config.codebook_size) + tags
        own_base = None if base.name_or_path else copy.deepcopy(base)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            lm = add_codebook_tokens(base, tokenizer, tokens, peft_config, vectors=vqvae.quantizer.codebook)
        return cls(lm, tokenizer, vqvae, prompt_template, own_base)

    @classmethod
    def from_pretrained(cls, folder: Path, is_trainable: bool = False) -> "MotionLM":
        manifest = read_json(folder / MANIFEST)
        for name in (_ADAPTER_CONFIG, "adapter_model.safetensors", "tokenizer_config.json"):
            if not (folder / name).exists():
                raise InputError(f"{folder / name}: the file is missing. Copy the model's folder whole.")
        keeps_base = (folder / _BASE).exists()
        adapter = json.loads((folder / _ADAPTER_CONFIG).read_text())
        base = load_base(folder / _BASE if keeps_base else adapter["base_model_name_or_path"], manifest["dtype"])
        own_base = copy.deepcopy(base) if keeps_base else None
        tokenizer = AutoTokenizer.from_pretrained(folder)
        if len(tokenizer) > base.get_input_embeddings().weight.size(0):
            base.resize_token_embeddings(len(tokenizer))
        lm = PeftModel.from_pretrained(base, str(folder), is_trainable=is_trainable)
        mend_token_rows(lm)
        return cls(lm, tokenizer, load_part(MotionVQVAE, folder / "vqvae"), manifest["prompt_template"], own_base)

    def save_pretrained(self, folder: Path, stage: str, weights: dict[str, torch.Tensor]) -> None:
        """Write a model folder, with these weights for the adapter and the added tokens."""
        self.lm.save_pretrained(str(folder), selected_adapters=["default"], state_dict=weights)
        (folder / "README.md").unlink(missing_ok=True)
        self.tokenizer.save_pretrained(folder)
        self.vqvae.save_pretrained(folder / "vqvae")
        if self.own_base is not None:
            self.own_base.save_pretrained(folder / _BASE)
        dtype = str(self.lm.get_base_model().config.dtype or torch.float32).removeprefix("torch.")
        write_json(
            folder / MANIFEST,
            {"system": "motion", "stage": stage, "prompt_template": self.prompt_template, "dtype": dtype},
        )

    def to(self, device: torch.device) -> "MotionLM":
        self.lm.to(device)
        self.vqvae.to(device)
        return self

    @cached_property
    def grammar(self) -> Grammar:
        return language.motion_grammar(self.tokenizer, self.vqvae.config.codebook_size)

    @cached_property
    def rollouts(self) -> Rollouts:
        return Rollouts(self.lm, self.grammar, fold_adapters=self.lm.device.type == "cpu")

    def prompt(self, caption: str) -> str:
        return write_prompt(self.prompt_template, caption)

    def example(self, caption: str, codes: Sequence[int]) -> dict[str, list[int]]:
        """Return a supervised example. Its prompt is tokenized alone, exactly as it is for sampling."""
        prompt = self.tokenizer(self.prompt(caption))["input_ids"]
        completion = self.tokenizer(language.write_codes(codes), add_special_tokens=False)["input_ids"]
        completion.append(self.tokenizer.eos_token_id)
        return {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}

    def sample(self, captions: Sequence[str], seed: int, temperature: float = 1.0) -> list[str]:
        """Return one completion for each caption. A temperature of 0 takes the likeliest token each time."""
        prompts = self.tokenizer([self.prompt(caption) for caption in captions])["input_ids"]
        for caption, prompt in zip(captions, prompts, strict=True):
            check_length(caption, len(prompt), self.lm.config)
        end = self.tokenizer.eos_token_id
        settings = SamplingSettings(self.grammar.max_length, [end], end, temperature > 0, temperature or 1.0)
        return self.tokenizer.batch_decode(self.rollouts.sample(prompts, settings, seed), skip_special_tokens=True)


def write_prompt(template: str, caption: str) -> str:
    return template.replace("{caption}", caption) + language.START


def check_length(caption: str, prompt_length: int, config: Any) -> None:
    room = getattr(config.get_text_config(), "max_position_embeddings", None)
    if room and prompt_length + language.MAX_COMPLETION_LENGTH > room:
        raise InputError(
            f"The caption '{caption[:60]}…' takes {prompt_length} tokens, but the model has room for "
            f"{room - language.MAX_COMPLETION_LENGTH}. Shorten it."
        )


def load_part(kind: type[Part], folder: Path) -> Part:
    """Load a VQ-VAE or an encoder from its folder."""
    for name in ("config.json", "model.safetensors"):
        if not (folder / name).exists():
            raise InputError(f"{folder / name}: the file is missing. Copy the model's folder whole.")
    model = kind.from_pretrained(folder, dtype=torch.float32)
    check_version(model.config.format_version, folder / "config.json")
    return model


def point_to_own_base(folder: Path, final_path: Path) -> None:
    """If a model folder holds its own base model, tell PEFT where that will be, so that plain PEFT can load it too."""
    if (folder / _BASE).exists():
        adapter = json.loads((folder / _ADAPTER_CONFIG).read_text())
        adapter["base_model_name_or_path"] = str(final_path / _BASE)
        (folder / _ADAPTER_CONFIG).write_text(json.dumps(adapter, indent=2))

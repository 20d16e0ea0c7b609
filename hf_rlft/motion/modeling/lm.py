"""A language model that answers a caption with motion codes, or codes with a caption."""

import copy
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_rlft.compat.peft import mend_token_rows
from hf_rlft.data.storage import MANIFEST, MANIFEST_VERSION, read_json, write_json
from hf_rlft.errors import InputError
from hf_rlft.models.adapters import ADAPTER_CONFIG, BASE, base_of
from hf_rlft.models.saving import load_model
from hf_rlft.motion.data.mirror import mirror_words
from hf_rlft.motion.modeling import language
from hf_rlft.motion.modeling.base import load_base
from hf_rlft.motion.modeling.language import M2T, T2M, Layout
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.rollouts.settings import Guidance, SamplingSettings
from hf_rlft.runs.folder import find_model
from hf_rlft.tokens.codebook import add_codebook_tokens
from hf_rlft.tokens.grammar import Grammar
from hf_rlft.tokens.text import TextTokenizer, load_tokenizer

# On validation, 2 to 4 got the side right about equally often, and 2 cost the least R-precision.
_SIDE_SCALE = 2.0
_CAPTIONING = "captioning"
Subject = str | Sequence[int]


@dataclass
class MotionLM:
    """The LM with one task's adapter, its tokenizer and the VQ-VAE behind its codes.

    Attributes:
        prompt_template: Holds `{caption}`, or under `m2t` `{motion}`. Training and sampling both use it.
        own_base: The base model as it was, if it is on no disk yet and so is to be saved in the model's folder.
        source: The model folder that it was loaded from, if any.
        guidance_scale: What `sample` uses unless it is given another.
    """

    lm: PeftModel
    tokenizer: PreTrainedTokenizerBase
    vqvae: MotionVQVAE
    prompt_template: str
    own_base: PreTrainedModel | None = None
    layout: Layout = field(default_factory=Layout)
    source: Path | None = None
    guidance_scale: float = 1.0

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
    def from_pretrained(cls, folder: Path, is_trainable: bool = False, task: str = T2M) -> "MotionLM":
        """Load a model folder's adapter for one task."""
        manifest = read_json(folder / MANIFEST)
        if task == M2T and _CAPTIONING not in manifest:
            raise InputError(
                f"{folder} has not learned to caption. Train that with a recipe such as motion/small_captioning."
            )
        settings, home = manifest[_CAPTIONING] if task == M2T else manifest, adapter_folder(folder, task)
        for path in (home / ADAPTER_CONFIG, home / "adapter_model.safetensors", folder / "tokenizer_config.json"):
            if not path.exists():
                raise InputError(f"{path}: the file is missing. Copy the model's folder whole.")
        base = load_base(base_of(folder), manifest["dtype"])
        tokenizer = load_tokenizer(folder)
        if len(tokenizer) > base.get_input_embeddings().weight.size(0):
            # The adapter holds the added rows, so how they start here is of no account.
            base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        lm = PeftModel.from_pretrained(base, str(home), is_trainable=is_trainable)
        mend_token_rows(lm)
        vqvae, layout = load_model(MotionVQVAE, folder / "vqvae"), Layout(**settings.get("layout", {}))
        return cls(
            lm,
            tokenizer,
            vqvae,
            settings["prompt_template"],
            layout=layout,
            source=folder,
            guidance_scale=settings.get("guidance_scale", 1.0),
        )

    def with_new_adapter(self, peft_config: LoraConfig) -> "MotionLM":
        """Return a model with this one's rows for the added tokens, and a LoRA that starts from zero."""
        weights = get_peft_model_state_dict(self.lm, save_embedding_layers=False)
        rows = {name: weight.clone() for name, weight in weights.items() if "trainable_tokens" in name}
        tokens = self.lm.peft_config["default"].trainable_token_indices
        assert self.source is not None
        base = load_base(base_of(self.source), read_json(self.source / MANIFEST)["dtype"])
        base.resize_token_embeddings(self.lm.get_input_embeddings().weight.size(0))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            lm = get_peft_model(base, replace(peft_config, task_type="CAUSAL_LM", trainable_token_indices=tokens))
        set_peft_model_state_dict(lm, get_peft_model_state_dict(lm, save_embedding_layers=False) | rows)
        mend_token_rows(lm)
        return replace(self, lm=lm)

    def save_pretrained(self, folder: Path, stage: str, weights: dict[str, torch.Tensor]) -> None:
        """Write a model folder, with these weights for this task's adapter and the added tokens."""
        manifest: dict[str, Any] = {}
        if self.source is not None:
            # The other task's adapter and the encoders come along. The card and the recipe were of another model.
            outdated = shutil.ignore_patterns("README.md", "recipe.json", ".*")
            shutil.copytree(self.source, folder, ignore=outdated, copy_function=shutil.copyfile, dirs_exist_ok=True)
            manifest = read_json(self.source / MANIFEST)
        home = adapter_folder(folder, self.layout.task)
        self.lm.save_pretrained(str(home), selected_adapters=["default"], state_dict=weights)
        (home / "README.md").unlink(missing_ok=True)
        # Beside each adapter, since plain PEFT sizes the embeddings by it.
        for place in {folder, home}:
            self.tokenizer.save_pretrained(place)
        self.vqvae.save_pretrained(folder / "vqvae")
        if self.own_base is not None:
            self.own_base.save_pretrained(folder / BASE)
        dtype = str(self.lm.get_base_model().config.dtype or torch.float32).removeprefix("torch.")
        settings = {"prompt_template": self.prompt_template, "layout": asdict(self.layout)}
        if self.layout.task == T2M:
            manifest = {key: own for key, own in manifest.items() if key not in ("format_version", "guidance_scale")}
            if self.guidance_scale != 1:
                manifest |= {"format_version": MANIFEST_VERSION, "guidance_scale": self.guidance_scale}
        manifest |= {"system": "motion", "stage": stage, "task": self.layout.task, "dtype": dtype}
        write_json(folder / MANIFEST, manifest | ({_CAPTIONING: settings} if self.layout.task == M2T else settings))

    def to(self, device: torch.device) -> "MotionLM":
        self.lm.to(device)
        self.vqvae.to(device)
        return self

    @property
    def code_ids(self) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(language.code_tokens(self.vqvae.config.codebook_size))

    @cached_property
    def text_tokenizer(self) -> TextTokenizer:
        return language.text_tokenizer(self.tokenizer)

    @cached_property
    def grammar(self) -> Grammar:
        return self.layout.grammar(self.tokenizer, self.vqvae.config.codebook_size)

    @cached_property
    def rollouts(self) -> Rollouts:
        return Rollouts(self.lm, self.grammar, fold_adapters=self.lm.device.type == "cpu")

    def prompt(self, caption: Subject, draft: str = "") -> str:
        """Return the prompt for a caption or, under `m2t`, for a motion's codes. `prompt_ids` gives its tokens."""
        return self.layout.prompt(self.prompt_template, caption, draft)

    def prompt_ids(self, captions: Sequence[Subject], drafts: Sequence[str] | None = None) -> list[list[int]]:
        """Return the prompts' tokens. The template may hold control tokens, but a caption or a draft is text."""
        text, pairs = self.text_tokenizer, zip(captions, drafts or [""] * len(captions), strict=True)
        return text.ids([self.layout.prompt(self.prompt_template, *pair, text.markup) for pair in pairs])

    def completion_ids(self, completions: Sequence[str]) -> list[list[int]]:
        """Return the tokens of decoded completions, with the end of the sequence."""
        texts = [self.layout.marked_up(completion, self.text_tokenizer.markup) for completion in completions]
        return [[*ids, self.tokenizer.eos_token_id] for ids in self.text_tokenizer.ids(texts, add_special_tokens=False)]

    def example(
        self,
        caption: str,
        codes: Sequence[int],
        reasoning: str = "",
        draft: str = "",
        weights: tuple[float, float] | None = None,
    ) -> dict[str, list[Any]]:
        """Return a supervised example. Its prompt is tokenized alone, exactly as it is for sampling.

        Args:
            weights: Of the loss on the reasoning, and on the answer.
        """
        subject, answer = (caption, codes) if self.layout.task == T2M else (codes, caption)
        [prompt], text = self.prompt_ids([subject], [draft]), self.text_tokenizer
        check_length(subject, len(prompt), self.lm.config, self.layout)
        thought, rest = text.ids(self.layout.completion(reasoning, answer, text.markup), add_special_tokens=False)
        rest.append(self.tokenizer.eos_token_id)
        labels = [-100] * len(prompt) + thought + rest
        example: dict[str, list[Any]] = {"input_ids": prompt + thought + rest, "labels": labels}
        if weights is not None:
            example["token_weights"] = [0.0] * len(prompt) + [weights[0]] * len(thought) + [weights[1]] * len(rest)
        return example

    def sample(
        self,
        captions: Sequence[Subject],
        seed: int,
        temperature: float = 1.0,
        drafts: Sequence[str] | None = None,
        guidance_scale: float | None = None,
    ) -> list[str]:
        """Return one completion for each caption or, under `m2t`, each motion's codes. Repeats share one pass.

        A temperature of 0 takes the likeliest token each time. A `guidance_scale` above 1 pushes each token away from
        what the model writes for an empty caption.
        """
        prompts = self.prompt_ids(captions, drafts)
        for caption, prompt in zip(captions, prompts, strict=True):
            check_length(caption, len(prompt), self.lm.config, self.layout)
        end = self.tokenizer.eos_token_id
        settings = SamplingSettings(self.grammar.max_length, [end], end, temperature > 0, temperature or 1.0)
        guidance = self._guidance(captions, drafts, self.guidance_scale if guidance_scale is None else guidance_scale)
        return self.tokenizer.batch_decode(
            self.rollouts.sample(prompts, settings, seed, guidance), skip_special_tokens=True
        )

    def _guidance(self, captions: Sequence[Subject], drafts: Sequence[str] | None, scale: float) -> list[Guidance]:
        """Push away from the caption with its sides swapped, which an LM hardly tells from it, then from no caption."""
        if scale == 1:
            return []
        if self.guidance_scale == 1:
            warnings.warn("Guidance helps only if this model was trained with `caption_dropout`.", stacklevel=1)
        guidance = [Guidance(scale, self.prompt_ids([""] * len(captions)))]
        if (swapped := [mirror_words(str(caption)) for caption in captions]) != list(captions):
            guidance.insert(0, Guidance(_SIDE_SCALE, self.prompt_ids(swapped, drafts)))
        return guidance


def task_of(folder: Path) -> str:
    """Return the task that a model folder's last stage trained."""
    return read_json(folder / MANIFEST).get("task", T2M)


def adapter_folder(folder: Path, task: str) -> Path:
    return folder / _CAPTIONING if task == M2T else folder


def find_adapter(name: str, task: str) -> Path:
    """Return the folder with a task's adapter, given a checkpoint, a run folder, a model folder or a Hub id."""
    is_checkpoint = (Path(name) / ADAPTER_CONFIG).exists() and not (Path(name) / MANIFEST).exists()
    folder = Path(name) if is_checkpoint else adapter_folder(find_model(name).folder, task)
    if not folder.exists():
        raise InputError(f"{name} has not learned to caption, so has no adapter for {task}.")
    return folder


def check_length(caption: Subject, prompt_length: int, config: Any, layout: Layout | None = None) -> None:
    room = getattr(config.get_text_config(), "max_position_embeddings", None)
    reserved = (layout or Layout()).max_completion_length
    if room and prompt_length + reserved > room:
        what = f"The caption '{caption[:60]}…'" if isinstance(caption, str) else "The motion"
        raise InputError(
            f"{what} takes {prompt_length} tokens, but the model has room for {room - reserved}. Shorten it."
        )

"""A language model that answers a caption with motion codes, or codes with a caption."""

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from hf_rlft.compat.peft import mend_token_rows
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.data.storage import MANIFEST, following_the_umask, read_json
from hf_rlft.errors import InputError
from hf_rlft.models.adapters import BASE, base_of, load_with_adapter, point_to_own_base
from hf_rlft.models.pretrained import lm_config, load_lm
from hf_rlft.models.saving import model_folder, write_manifest
from hf_rlft.motion.data.clips import mirror_words
from hf_rlft.motion.modeling import language
from hf_rlft.motion.modeling.encoder import ContrastiveEncoder
from hf_rlft.motion.modeling.folder import (
    CAPTIONING,
    EVALUATOR,
    REWARD_ENCODER,
    adapter_folder,
    copy_other_parts,
    load_reward_encoder,
)
from hf_rlft.motion.modeling.language import M2T, T2M, Layout, Request, Subject, as_request
from hf_rlft.motion.modeling.published import load_encoder
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.rollouts.sampling import Turn
from hf_rlft.rollouts.settings import Guidance, SamplingSettings
from hf_rlft.tokens.codebook import add_codebook_tokens
from hf_rlft.tokens.grammar import Grammar
from hf_rlft.tokens.text import UNTRAINED, TextTokenizer, learn_tokenizer, load_tokenizer

if TYPE_CHECKING:
    from datasets import Dataset

# On validation, 2 to 4 got the side right about equally often, and 2 cost the least R-precision.
_SIDE_SCALE = 2.0
# As `MotionLM.sample`: subjects, a seed and a temperature.
Sampler = Callable[[Sequence[Subject], int, float], list[str]]


@dataclass
class MotionLM:
    """A causal language model with a token for each motion code, with its tokenizer and the VQ-VAE behind the codes.

    Make one with `from_clips`, or load one with `from_pretrained`. To make motions with a trained model, use
    `hf_rlft.load`.

    A prompt is the caption and `<Motion>`. A completion is 4 to 52 tokens `<Motion_i>`, and then `</Motion>`. A grammar
    restricts sampling, the loss and the log-probabilities to that form, so every output decodes and the LM head skips
    the text vocabulary. A caption is always text: if it contains `<Motion_3>` or `</s>`, the model reads those
    characters and not the control token.

    A model that reasons has `<think>` at the end of its prompt, and writes `reasoning</think><answer>…</answer>`.
    Rewards split a completion at its last `</think><answer>`, so a caption that spells those two tags side by side is
    cut there.

    Attributes:
        lm: The PEFT model, with the adapter of one task.
        prompt_template: Holds `{caption}`, or for captioning `{motion}`. Training and sampling both use it.
        own_base: The base model as it was, if it is on no disk yet and so is to be saved in the model's folder.
        layout: The task, and which kinds of prompt the model has learned.
        source: The model folder that it was loaded from, if any.
        guidance_scale: The scale of classifier-free guidance that `sample` uses by default.
        evaluator: The encoder that judges its samples, if one was given. That of `source` is loaded only when needed.
        reward_encoder: The encoder behind the reward `consistency`, likewise. The model samples without either.
    """

    lm: PeftModel
    tokenizer: PreTrainedTokenizerBase
    vqvae: MotionVQVAE
    prompt_template: str
    own_base: PreTrainedModel | None = None
    layout: Layout = field(default_factory=Layout)
    source: Path | None = None
    guidance_scale: float = 1.0
    evaluator: ContrastiveEncoder | None = None
    reward_encoder: ContrastiveEncoder | None = None

    @classmethod
    def from_clips(
        cls,
        clips: "Dataset",
        vqvae: MotionVQVAE,
        model_name_or_path: str | Path = UNTRAINED,
        peft_config: LoraConfig | None = None,
        dtype: str = "float32",
        num_hidden_layers: int | None = None,
        extra_texts: Iterable[str] = (),
    ) -> "MotionLM":
        """Return a causal LM with a new token for each code of a trained VQ-VAE, and a LoRA adapter.

        The new embeddings start from a random projection of the codebook, so codes that are alike start alike.

        Args:
            clips: The training split, from `load_data`.
            vqvae: A trained `MotionVQVAE`.
            model_name_or_path: A Hub id or a folder. `untrained` is a tiny random LM, whose tokenizer learns the words
                of the clips' captions and of `extra_texts`.
            peft_config: The adapter. By default, it has rank 16 on every linear layer.
            dtype: The data type of a pretrained LM's weights.
            num_hidden_layers: If set, only this many of a pretrained LM's lowest layers are kept.
            extra_texts: More text for an untrained LM's tokenizer, such as that from `reasoning_texts`.
        """
        if (name := model_name_or_path) == UNTRAINED:
            base, tokenizer = untrained_base([*chain.from_iterable(clips["captions"]), *extra_texts])
        else:
            base, tokenizer = load_lm(name, dtype, lm_config(name, num_hidden_layers)), load_tokenizer(name)
            if num_hidden_layers is not None:
                # The name would load every layer. With none, the base is saved in the model's folder.
                base.name_or_path = base.config.name_or_path = ""
        return cls.from_base(base, tokenizer, vqvae, peft_config)

    @classmethod
    def from_base(
        cls,
        base: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        vqvae: MotionVQVAE,
        peft_config: LoraConfig | None = None,
        prompt_template: str = "{caption}",
    ) -> "MotionLM":
        """Do as `from_clips` does, with an LM that is loaded already. The LM and its tokenizer are changed in place."""
        # Some tokenizers, such as Qwen3's, have a few of the tags already.
        tags = [tag for tag in language.TAGS if tag not in tokenizer.get_vocab()]
        tokens = language.code_tokens(vqvae.config.codebook_size) + tags
        own_base = None if base.name_or_path else copy.deepcopy(base)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            lm = add_codebook_tokens(base, tokenizer, tokens, peft_config, vectors=vqvae.quantizer.codebook)
        return cls(lm, tokenizer, vqvae, prompt_template, own_base)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | Path, is_trainable: bool = False, task: str = T2M, **hub_options: Any
    ) -> "MotionLM":
        """Load a model from a model folder, a run folder or the Hub.

        Args:
            is_trainable: Whether the adapter's weights get gradients. Our trainers turn that on themselves.
            task: `t2m` loads the text-to-motion adapter, and `m2t` the captioning adapter.
        """
        folder = model_folder(pretrained_model_name_or_path, **hub_options).absolute()
        manifest = read_json(folder / MANIFEST)
        if manifest.get("system") != "motion":
            raise InputError(f"{folder} holds a {manifest.get('system')} model, not a MotionLM.")
        if task == M2T and CAPTIONING not in manifest:
            raise InputError(
                f"{folder} has not learned to caption. Train that with a recipe such as motion/small_captioning."
            )
        settings, subfolder = (manifest[CAPTIONING], CAPTIONING) if task == M2T else (manifest, "")
        lm, tokenizer = load_with_adapter(folder, subfolder, manifest["dtype"], is_trainable)
        vqvae, layout = MotionVQVAE.from_pretrained(folder / "vqvae"), Layout(**settings.get("layout", {}))
        template, scale = settings["prompt_template"], settings.get("guidance_scale", 1.0)
        return cls(lm, tokenizer, vqvae, template, layout=layout, source=folder, guidance_scale=scale)

    def with_new_adapter(self, peft_config: LoraConfig) -> "MotionLM":
        """Return a model with this one's rows for the added tokens, and a LoRA that starts from zero."""
        weights = get_peft_model_state_dict(self.lm, save_embedding_layers=False)
        rows = {name: weight.clone() for name, weight in weights.items() if "trainable_tokens" in name}
        tokens = self.lm.peft_config["default"].trainable_token_indices
        if self.source is None:
            raise InputError("A new adapter needs the saved base model. Save the model, and load it again.")
        base = load_lm(base_of(self.source), read_json(self.source / MANIFEST)["dtype"])
        base.resize_token_embeddings(self.lm.get_input_embeddings().weight.size(0))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            lm = get_peft_model(base, replace(peft_config, task_type="CAUSAL_LM", trainable_token_indices=tokens))
        set_peft_model_state_dict(lm, get_peft_model_state_dict(lm, save_embedding_layers=False) | rows)
        mend_token_rows(lm)
        return replace(self, lm=lm)

    def save_pretrained(
        self, save_directory: str | Path, is_main_process: bool = True, state_dict: dict[str, Any] | None = None
    ) -> None:
        """Write a folder that `hf_rlft.load` opens, and that is also a plain PEFT adapter.

        A captioning adapter goes in the subfolder `captioning`. The other task's adapter and the encoders are copied
        from the folder that the model was loaded from.

        Args:
            state_dict: The adapter's gathered weights, if the model is sharded.
        """
        if not is_main_process:
            return
        folder = Path(save_directory).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        manifest = {} if self.source is None else copy_other_parts(self.source, folder)
        home = adapter_folder(folder, self.layout.task)
        weights = state_dict or {name: weight for name, weight in self.lm.named_parameters() if ".default" in name}
        had_card = (home / "README.md").exists()
        with following_the_umask(folder):
            self.lm.save_pretrained(str(home), selected_adapters=["default"], state_dict=weights)
            parts = {"vqvae": self.vqvae, EVALUATOR: self.evaluator, REWARD_ENCODER: self.reward_encoder}
            for name, part in (parts | {BASE: self.own_base}).items():
                if part is not None:
                    part.save_pretrained(folder / name)
        if not had_card:
            (home / "README.md").unlink(missing_ok=True)
        # Beside each adapter, since plain PEFT sizes the embeddings by it.
        for place in {folder, home}:
            self.tokenizer.save_pretrained(place)
        point_to_own_base(folder, folder.resolve())

        dtype = str(self.lm.get_base_model().config.dtype or torch.float32).removeprefix("torch.")
        settings = {"prompt_template": self.prompt_template, "layout": self.layout.to_dict()}
        if self.layout.task == T2M:
            manifest = {key: manifest[key] for key in manifest if key not in ("format_version", "guidance_scale")}
            if self.guidance_scale != 1:
                manifest |= {"format_version": 2, "guidance_scale": self.guidance_scale}
            if self.layout.seconds_per_code:
                manifest["format_version"] = 3
        manifest |= {"system": "motion", "stage": "model", "task": self.layout.task, "dtype": dtype}
        write_manifest(folder, **manifest | ({CAPTIONING: settings} if self.layout.task == M2T else settings))

    def saved_evaluator(self) -> ContrastiveEncoder | None:
        """Load the evaluator of the folder that the model came from, if there is one."""
        return load_encoder(self.source / EVALUATOR) if self.source and (self.source / EVALUATOR).exists() else None

    def require_reward_encoder(self) -> ContrastiveEncoder:
        """Return the reward encoder that was given, or else load the saved one. It is an error to have neither."""
        return (self.reward_encoder or load_reward_encoder(self.source)).eval()

    def make_trainable(self) -> None:
        """Unfreeze an adapter that was loaded for sampling, and drop what an earlier RL trainer has added."""
        if "ref" in self.lm.peft_config:
            self.lm.delete_adapter("ref")
        if hasattr(self.lm.get_base_model(), "value_head"):
            del self.lm.get_base_model().value_head
        if not any(weight.requires_grad for weight in self.lm.parameters()):
            self.lm.set_adapter("default")

    def set_layout(self, layout: Layout, prompt_template: str) -> None:
        """Change the task or its prompts, and with them the grammar."""
        self.layout, self.prompt_template = layout, prompt_template
        for name in ("grammar", "rollouts"):
            vars(self).pop(name, None)

    def to(self, device: torch.device) -> "MotionLM":
        """Move the LM and the VQ-VAE to a device, and return the model."""
        self.lm.to(device)
        self.vqvae.to(device)
        return self

    @property
    def code_ids(self) -> list[int]:
        """The token id of each code, in the codebook's order."""
        return self.tokenizer.convert_tokens_to_ids(language.code_tokens(self.vqvae.config.codebook_size))

    @cached_property
    def text_tokenizer(self) -> TextTokenizer:
        """A wrapper of the tokenizer that reads a control token in a user's text as plain characters."""
        return language.text_tokenizer(self.tokenizer)

    @cached_property
    def grammar(self) -> Grammar:
        """The grammar of the completions that the model may write."""
        return self.layout.grammar(self.tokenizer, self.vqvae.config.codebook_size)

    @cached_property
    def _grammar_of_codes(self) -> Grammar:
        return language.motion_grammar(self.tokenizer, self.vqvae.config.codebook_size)

    @cached_property
    def rollouts(self) -> Rollouts:
        """The sampler that `sample` uses."""
        return Rollouts(self.lm, self.grammar, fold_adapters=self.lm.device.type == "cpu")

    def prompt(self, caption: Subject, draft: str = "") -> str:
        """Return the prompt for a caption or, in captioning, for a motion's codes. `prompt_ids` gives its tokens."""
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
        caption: str | Request,
        codes: Sequence[int],
        reasoning: str = "",
        draft: str = "",
        weights: tuple[float, float] | None = None,
    ) -> dict[str, list[Any]]:
        """Return a supervised example. Its prompt is tokenized alone, exactly as it is for sampling.

        Args:
            draft: Reasoning that the prompt asks the model to improve.
            weights: The weight of the loss on the reasoning, and that of the loss on the answer.
        """
        subject, answer = (caption, codes) if self.layout.task == T2M else (codes, str(caption))
        # After reasoning, the start codes are in the completion, where they get no weight.
        given = list(as_request(caption).start_codes) if self.layout.max_reasoning_length else []
        answer = [*given, *codes] if given else answer
        [prompt], text = self.prompt_ids([subject], [draft]), self.text_tokenizer
        check_length(subject, len(prompt), self.lm.config, self.layout)
        thought, rest = text.ids(self.layout.completion(reasoning, answer, text.markup), add_special_tokens=False)
        rest.append(self.tokenizer.eos_token_id)
        labels = [-100] * len(prompt) + thought + rest
        example: dict[str, list[Any]] = {"input_ids": prompt + thought + rest, "labels": labels}
        if weights is not None:
            of_answer = [0.0] * len(given) + [weights[1]] * (len(rest) - len(given))
            example["token_weights"] = [0.0] * len(prompt) + [weights[0]] * len(thought) + of_answer
        return example

    def sample(
        self,
        captions: Sequence[Subject],
        seed: int,
        temperature: float = 1.0,
        drafts: Sequence[str] | None = None,
        guidance_scale: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
    ) -> list[str]:
        """Return one completion, as text, for each caption or `Request` or, in captioning, for each motion's codes.

        Prompts that repeat share one forward pass. A temperature of 0 takes the likeliest token each time. A
        `guidance_scale` above 1 pushes each token away from what the model writes for an empty caption.
        """
        prompts = self.prompt_ids(captions, drafts)
        for caption, prompt in zip(captions, prompts, strict=True):
            check_length(caption, len(prompt), self.lm.config, self.layout)
        end = self.tokenizer.eos_token_id
        settings = SamplingSettings(
            self.grammar.max_length, [end], end, temperature > 0, temperature or 1.0, top_k, top_p
        )
        guidance = self._guidance(captions, drafts, self.guidance_scale if guidance_scale is None else guidance_scale)
        is_free = not any(isinstance(one, Request) and (one.num_codes or one.start_codes) for one in captions)
        completions = [""] * len(captions)
        if is_free or self.layout.max_reasoning_length:
            completions = self._decode(self.rollouts.sample(prompts, settings, seed, guidance))
        if is_free:
            return completions

        requests, reasoning = list(map(as_request, captions)), [language.split_reasoning(x)[0] for x in completions]
        if self.layout.max_reasoning_length:
            # The reasoning stays, and the codes after it are written again, to fit.
            text = self.text_tokenizer
            openings = [
                self.layout.completion(thought, [], text.markup)[0] + text.markup(language.spell_codes(one.start_codes))
                for thought, one in zip(reasoning, requests, strict=True)
            ]
            for rows in (prompts, *(bases for _, bases in guidance)):
                for row, opening in zip(rows, text.ids(openings, add_special_tokens=False), strict=True):
                    row.extend(opening)  # type: ignore[attr-defined]
        codes = self._sample_codes(prompts, [request.num_codes for request in requests], settings, seed, guidance)
        return ["".join(self.layout.completion(*pair)) for pair in zip(reasoning, codes, strict=True)]

    def _sample_codes(
        self,
        prompts: list[list[int]],
        lengths: list[int],
        settings: SamplingSettings,
        seed: int,
        guidance: list[Guidance],
    ) -> list[list[int]]:
        """Write so many codes after each prompt, or where that is 0 as many as the model likes."""
        free = replace(settings, max_new_tokens=language.MAX_COMPLETION_LENGTH)
        closing_tag = self.tokenizer.convert_tokens_to_ids(language.END)
        exact = replace(settings, max_new_tokens=max(lengths), suppress_tokens=[closing_tag])
        codes: dict[int, list[int]] = {}
        for is_exact in dict.fromkeys(map(bool, lengths)):
            rows = [row for row, length in enumerate(lengths) if bool(length) == is_exact]
            written = self.rollouts.sample_batch(
                RolloutBatch.from_prompts([prompts[row] for row in rows], self.lm.device, settings.pad_token_id),
                exact if is_exact else free,
                seed,
                [Guidance(scale, [bases[row] for row in rows]) for scale, bases in guidance],
                turn=Turn(budgets=[lengths[row] for row in rows]) if is_exact else None,
                grammar=self._grammar_of_codes,
            )
            codes.update(zip(rows, map(language.read_codes, self._decode(written.completions())), strict=True))
        return [codes[row][: length or None] for row, length in enumerate(lengths)]

    def _decode(self, completions: list[list[int]]) -> list[str]:
        return self.tokenizer.batch_decode(completions, skip_special_tokens=True)

    def _guidance(self, captions: Sequence[Subject], drafts: Sequence[str] | None, scale: float) -> list[Guidance]:
        """Push away from the caption with its sides swapped, which an LM hardly tells from it, then from no caption."""
        if scale == 1:
            return []
        if self.guidance_scale == 1:
            warnings.warn("Guidance helps only if this model was trained with `caption_dropout`.", stacklevel=1)
        requests = list(map(as_request, captions))
        guidance = [Guidance(scale, self.prompt_ids([replace(request, caption="") for request in requests]))]
        if (swapped := [replace(one, caption=mirror_words(one.caption)) for one in requests]) != requests:
            guidance.insert(0, Guidance(_SIDE_SCALE, self.prompt_ids(swapped, drafts)))
        return guidance


def check_length(caption: Subject, prompt_length: int, config: Any, layout: Layout | None = None) -> None:
    """Refuse a prompt that leaves the model too few positions for its longest completion."""
    room = getattr(config.get_text_config(), "max_position_embeddings", None)
    reserved = (layout or Layout()).max_completion_length
    if room and prompt_length + reserved > room:
        what = f"The caption '{str(caption)[:60]}…'" if isinstance(caption, str | Request) else "The motion"
        raise InputError(
            f"{what} takes {prompt_length} tokens, but the model has room for {room - reserved}. Shorten it."
        )


def untrained_base(texts: Iterable[str]) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Make a two-layer LM with random weights, and a tokenizer that has learned the words of these texts."""
    tokenizer = learn_tokenizer(texts, lowercase=True)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        # The words' rows and the final norm never train, so they must start large enough to be told apart.
        initializer_range=0.08,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config), tokenizer

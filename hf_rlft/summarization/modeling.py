"""The summarizer: an encoder-decoder or a causal LM, with its tokenizer, its controls and its countdown."""

import logging
import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedTokenizerBase, T5Config, T5ForConditionalGeneration

from hf_rlft.compat.patching import patched
from hf_rlft.data.storage import MANIFEST, following_the_umask, read_json
from hf_rlft.data.tensor_files import restore_part, save_part
from hf_rlft.errors import InputError
from hf_rlft.models.adapters import ADAPTER_CONFIG, load_with_adapter
from hf_rlft.models.pretrained import lm_config, load_lm, turn_off_dropout
from hf_rlft.models.saving import model_folder, require_files, write_manifest
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.rollouts.settings import SamplingSettings
from hf_rlft.rollouts.support import causal_lm
from hf_rlft.runs.configs import build_config
from hf_rlft.summarization.configs import SummarizerConfig
from hf_rlft.summarization.data.controls import LATER_CONTROLS, TOKENS, Controls, Request
from hf_rlft.summarization.data.prompts import CHAT_PROMPT, Prompts, read_chat_template
from hf_rlft.summarization.extensions.copy_gate import CopyGate
from hf_rlft.summarization.extensions.countdown import Countdown, length_counter
from hf_rlft.tokens.text import UNTRAINED, TextTokenizer, learn_tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

COUNTDOWN = "countdown"
# Tokens may part differently where a cut document meets the request.
_SLACK = 4
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# What the fields of `Settings` are if a model's folder leaves them out. One that has any of these, or of
# `LATER_CONTROLS`, is of version 4 or later.
_LATER_SETTINGS: dict[str, Any] = {"prompt_template": None, "chat_markup": [], "copy_gate": False}
_OF_VERSION_5 = {"copy_gate", "needs_full_stop"}
_MOST_UNKNOWN_TOKENS = 0.05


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
        chat_markup: What the chat template put around the user's message when the model was made. It is kept as text,
            since a template may write today's date.
    """

    max_source_length: int
    max_summary_length: int
    countdown_scale: float | None = None
    dtype: str = "float32"
    costs: dict[str, dict[str, Any]] = field(default_factory=dict)
    prompt_template: str | None = None
    chat_markup: list[str] = field(default_factory=list)
    copy_gate: bool = False


class Summarizer(nn.Module):
    """A language model that summarizes as it is asked to. Make one with `from_data` or `from_pretrained`.

    Documents, summaries, entities and styles are always text, so `</s>` in one is read as characters and not as the end
    token. A character that the tokenizer lacks is unknown to the model, as `<` is to T5.

    Attributes:
        lm: The transformers or PEFT model.
        tokenizer: That model's tokenizer.
        controls: What a request can ask of this model, with the bins.
        is_as_saved: Whether the folder that `lm` names still holds its weights. Training makes this false.
    """

    def __init__(self, lm: Any, tokenizer: PreTrainedTokenizerBase, controls: Controls, settings: Settings) -> None:
        super().__init__()
        self.lm, self.tokenizer, self.settings, self.is_as_saved = lm, tokenizer, settings, False
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self.controls = replace(controls, tokenizer=self.text_tokenizer) if controls.length_unit == TOKENS else controls
        counts_down, layout = settings.countdown_scale is not None, (settings.prompt_template, settings.chat_markup)
        self.prompts = Prompts(self.controls, lm.config.is_encoder_decoder, counts_down, *layout)
        base = causal_lm(lm)
        # Beams, least lengths and blocked repeats were for the checkpoint's own task.
        tokens = {name: getattr(base.generation_config, name) for name in _SPECIAL_TOKENS}
        if settings.chat_markup:
            tokens["eos_token_id"] = tokenizer.eos_token_id
        base.generation_config = GenerationConfig(**tokens)
        if settings.countdown_scale is not None:
            size = lm.get_input_embeddings().weight.shape
            count, scale = length_counter(tokenizer, self.prompts, size[0]), settings.countdown_scale
            gate = CopyGate(base, tokenizer, self.prompts) if settings.copy_gate else None
            base.steering = Countdown(tokenizer, self.prompts, size, scale, count, controls.units_per_word, gate)
            self.freeze(embeddings=settings.copy_gate, layers=0)

    @classmethod
    def from_data(cls, train: Dataset, config: SummarizerConfig | None = None, **options: Any) -> Self:
        """Return a new summarizer from a base model, with bins that fit a training split.

        Args:
            train: The `train` split from `load_data`.
            config: The base model, the controls and the prompt.
            options: Fields of `SummarizerConfig`, which take the place of those in `config`.
        """
        given = {setting.name: getattr(config, setting.name) for setting in fields(SummarizerConfig) if config}
        chosen: SummarizerConfig = build_config(SummarizerConfig, given | options, "SummarizerConfig", {})
        chosen.check_base_model()
        (prompts, tokenizer), name = cls.plan(train, chosen), chosen.model_name_or_path
        lm = untrained_lm(tokenizer) if name == UNTRAINED else _load_base(name, chosen.dtype, chosen.disable_dropout)
        _report_unknown_tokens(tokenizer, name, train[:256]["summary"])
        settings = Settings(chosen.max_source_length, chosen.max_summary_length, dtype=chosen.dtype)
        settings.prompt_template, settings.chat_markup = prompts.template, list(prompts.chat_markup)
        if chosen.counts_down:
            settings.copy_gate = chosen.copy_gate
            settings.countdown_scale = float(lm.get_input_embeddings().weight.detach().float().std())
        if chosen.lora_r:
            lora = LoraConfig(r=chosen.lora_r, lora_alpha=chosen.lora_alpha, target_modules="all-linear")
            lora.task_type = "SEQ_2_SEQ_LM" if lm.config.is_encoder_decoder else "CAUSAL_LM"
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")
                lm = get_peft_model(lm, lora)
        return cls(lm, tokenizer, prompts.controls, settings)

    @staticmethod
    def plan(train: Dataset, config: SummarizerConfig) -> tuple[Prompts, PreTrainedTokenizerBase]:
        """Return the prompts, with their controls, and the tokenizer that `from_data` gives. It loads no weights."""
        name, unfitted = config.model_name_or_path, Controls(config.controls, length_unit=config.length_unit)
        is_encoder_decoder = name == UNTRAINED or lm_config(name, encoder_decoders=True).is_encoder_decoder
        prompts = Prompts(unfitted, is_encoder_decoder, config.counts_down, config.prompt_template)
        if name == UNTRAINED:
            texts = (f"{prompts.write(row['document'], Request())} {row['summary']}" for row in train)
            tokenizer = learn_tokenizer(texts, lowercase=False)
        else:
            tokenizer = load_tokenizer(name)
        if config.use_chat_template and tokenizer.chat_template and not is_encoder_decoder:
            markup, end_of_turn = read_chat_template(tokenizer, config.system_prompt)
            prompts = replace(prompts, template=config.prompt_template or CHAT_PROMPT, chat_markup=markup)
            tokenizer.eos_token = end_of_turn or tokenizer.eos_token
        elif config.system_prompt:
            raise InputError(
                f"`system_prompt` needs a chat template, and none is used for '{name}'. Put its text into "
                "`prompt_template`, before {document}."
            )
        prompts.check(config.copy_gate)
        counting = TextTokenizer(tokenizer) if config.length_unit == TOKENS else None
        return replace(prompts, controls=Controls.fit(train, config, counting)), tokenizer

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | Path, is_trainable: bool = True, subfolder: str = "", **options: Any
    ) -> Self:
        """Open a model folder, a run folder or a Hub id, with dropout off. `options` are `snapshot_download`'s."""
        folder = model_folder(pretrained_model_name_or_path, **options) / subfolder
        if "controls" not in (manifest := read_json(folder / MANIFEST)):
            raise InputError(f"{folder} holds a '{manifest.get('system')}' model, not a Summarizer.")
        settings, has_adapter = Settings(**manifest["settings"]), (folder / ADAPTER_CONFIG).exists()
        require_files(folder, "tokenizer_config.json", "adapter_model.safetensors" if has_adapter else "config.json")
        tokenizer = load_tokenizer(folder)
        if has_adapter:
            lm, _ = load_with_adapter(folder, dtype=settings.dtype, is_trainable=is_trainable)
            turn_off_dropout(lm)
        else:
            lm = _load_base(folder, settings.dtype, disable_dropout=True)
        model = cls(lm, tokenizer, Controls.from_stored(manifest["controls"]), settings)
        if model.countdown is not None:
            restore_part(COUNTDOWN, model.countdown, folder)
        model.is_as_saved = True
        return model.eval()

    def save_pretrained(
        self,
        save_directory: str | Path,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        """Write a folder that `hf_rlft.load` opens. But for the countdown, it is a plain model or adapter."""
        if not is_main_process:
            return
        folder, weights = Path(save_directory), dict(state_dict or self.stored_weights())
        countdown = {
            name.partition("steering.")[2]: weights.pop(name).detach() for name in [*weights] if "steering." in name
        }
        if isinstance(self.lm, PeftModel):
            options["selected_adapters"] = ["default"]
        # PEFT would write an empty model card, or edit a user's.
        with following_the_umask(folder), patched([(self.lm, "create_or_update_model_card", lambda folder: None)]):
            self.lm.save_pretrained(str(folder), state_dict=weights, **options)
            if countdown:
                save_part(COUNTDOWN, countdown, folder)
        self.tokenizer.save_pretrained(folder)
        controls = _without(vars(replace(self.controls, tokenizer=None)), LATER_CONTROLS | {"tokenizer": None})
        settings = _without(asdict(self.settings), _LATER_SETTINGS)
        later = {*controls.keys() & LATER_CONTROLS, *settings.keys() & _LATER_SETTINGS}
        version = 5 if later & _OF_VERSION_5 else 4 if later else 1
        write_manifest(folder, "summarization", format_version=version, controls=controls, settings=settings)

    def stored_weights(self) -> dict[str, Tensor]:
        """Return the weights that a model folder holds, frozen or not. Tied ones have one name."""
        if isinstance(self.lm, PeftModel):
            return {name: x for name, x in self.lm.named_parameters() if ".default." in name or "steering." in name}
        stored = self.lm.state_dict()
        return {name: x for name, x in [*self.lm.named_parameters(), *self.lm.named_buffers()] if name in stored}

    def freeze(self, embeddings: bool, layers: int, encoder: bool = False) -> None:
        """Freeze the token embeddings with the head, the lowest layers of each stack, and the encoder if it has one."""
        if encoder and self.lm.config.is_encoder_decoder:
            # The decoder reads the same table of embeddings.
            table = self.lm.get_input_embeddings().weight
            for weight in self.lm.get_encoder().parameters():
                weight.requires_grad_(weight.requires_grad and weight is table)
        for module in (self.lm.get_input_embeddings(), self.lm.get_output_embeddings()) if embeddings else ():
            module.requires_grad_(False)
        for name, weight in self.lm.named_parameters():
            if (number := re.search(r"\.(\d+)\.", name)) and int(number[1]) < layers:
                weight.requires_grad_(False)

    @property
    def countdown(self) -> nn.Module | None:
        """The module that tells the decoder how much length is left, or `None` if the model has none."""
        return getattr(causal_lm(self.lm), "steering", None)

    @cached_property
    def text_tokenizer(self) -> TextTokenizer:
        """A tokenizer that reads control tokens as plain characters, for prompts and summaries."""
        return TextTokenizer(self.tokenizer)

    @cached_property
    def rollouts(self) -> Rollouts:
        """What samples and scores the language model's completions."""
        return Rollouts(self.lm, None)

    def write_prompts(self, documents: Sequence[str], requests: Sequence[Request]) -> tuple[list[str], int]:
        """Return the prompts, and how many of their documents had to be cut."""
        prompts, cut = [], 0
        for start in range(0, len(documents), 1024):
            batch, asked = list(documents[start : start + 1024]), requests[start : start + 1024]
            tokens = self.text_tokenizer(batch, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            taken = self.prompt_ids([self.prompts.write("", request) for request in asked])
            for document, request, spans, others in zip(batch, asked, tokens["offset_mapping"], taken, strict=True):
                if (room := self.settings.max_source_length - len(others) - _SLACK) < 1:
                    raise InputError(
                        f"The prompt {self.prompts.write('', request)!r:.200} leaves no room for the document. Ask for "
                        "less, or train with a higher `max_source_length`."
                    )
                cut += len(spans) > room
                kept = document[: spans[room][0]].rstrip() if len(spans) > room else document
                prompts.append(self.prompts.write(kept, request))
        return prompts, cut

    def prompt_ids(self, prompts: Sequence[str]) -> list[list[int]]:
        """Tokenize what `write_prompts` wrote. Only the chat template's own control tokens count as such."""
        if not self.prompts.chat_markup:
            return self.text_tokenizer.ids(prompts)
        before, after = self.prompts.chat_markup
        head, tail = map(self.text_tokenizer.markup, (before, after))
        texts = [head + prompt.removeprefix(before).removesuffix(after) + tail for prompt in prompts]
        return self.text_tokenizer.ids(texts, add_special_tokens=False)

    def report_cuts(self, cut: int, total: int) -> None:
        """Warn that `cut` of `total` documents were longer than the model reads, if any were."""
        if cut:
            which = "The document is" if total == 1 else f"{cut} of {total} documents are"
            limit = self.settings.max_source_length
            logger.warning("%s longer than the %d tokens that the model reads, so cut there.", which, limit)

    def completion_ids(self, summaries: Sequence[str]) -> list[list[int]]:
        """Return the tokens to learn, with the end. Outside a chat, a space leads, as it does any other word."""
        space = "" if self.prompts.chat_markup else " "
        texts, end = [space + summary for summary in summaries], self.tokenizer.eos_token_id
        rows = self.text_tokenizer.ids(texts, add_special_tokens=self.prompts.is_encoder_decoder)
        return [row if row[-1:] == [end] else [*row, end] for row in rows]

    def decode(
        self, prompts: Sequence[str], temperature: float = 0.0, seed: int = 0, num_beams: int = 1
    ) -> list[Output]:
        """Let the model write until it ends by itself. A temperature of 0 takes the likeliest token each time."""
        ids, end = self.prompt_ids(prompts), self.tokenizer.eos_token_id
        limit, padding = self.settings.max_summary_length, self.tokenizer.pad_token_id
        settings = SamplingSettings(limit, [end], padding, temperature > 0, temperature or 1.0)
        if num_beams > 1 and self.countdown is not None:
            raise InputError("`num_beams`: a countdown cannot follow beams. Use 1, or `request_input: prefix`.")
        rows = self.rollouts.sample(ids, settings, seed, (), num_beams)
        texts = self.tokenizer.batch_decode(rows, skip_special_tokens=True)
        return [Output(text.strip(), row[-1] == end) for text, row in zip(texts, rows, strict=True)]


def _load_base(name: str | Path, dtype: str, disable_dropout: bool) -> Any:
    config = lm_config(name, encoder_decoders=True)
    # Through the config, so that a reference model and the saved model have no dropout either.
    for setting, rate in config.to_dict().items() if disable_dropout else []:
        if re.search("dropout|pdrop|layerdrop", setting) and isinstance(rate, float):
            setattr(config, setting, 0.0)
    return load_lm(name, dtype, config)


def _without(stored: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in stored.items() if name not in defaults or value != defaults[name]}


def _report_unknown_tokens(tokenizer: PreTrainedTokenizerBase, name: str, summaries: list[str]) -> None:
    rows = TextTokenizer(tokenizer).ids(summaries, add_special_tokens=False)
    share = sum(row.count(tokenizer.unk_token_id) for row in rows) / max(sum(map(len, rows)), 1)
    if share > _MOST_UNKNOWN_TOKENS:
        logger.warning(
            "%.0f%% of the references' tokens are unknown to '%s', so it cannot learn to write them. Set "
            "`model_name_or_path` to a model that knows their script.",
            100 * share,
            name,
        )


def untrained_lm(tokenizer: PreTrainedTokenizerBase) -> Any:
    """Make a two-layer T5 with random weights."""
    sizes = {"vocab_size": len(tokenizer), "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    ends = dict.fromkeys(_SPECIAL_TOKENS[1:], tokenizer.eos_token_id)
    return T5ForConditionalGeneration(T5Config(**sizes, **ends, dropout_rate=0.0))

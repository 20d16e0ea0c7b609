"""vLLM as the sampler: starting it for a model with added tokens, passing on grammars, and checking a server.

It is tested only against `tests/vllm_stand_in.py`, whose names match the source of vLLM 0.28.0, 0.31.0, 0.35.0 and
0.36.0. Nothing shows vLLM's speed, memory or rounding, its tensor parallelism, the transfer over NCCL, or that each of
its models takes every weight after a start with dummy ones.
"""

import logging
import re
from contextlib import AbstractContextManager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import llguidance.hf
from accelerate.utils import broadcast_object_list
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import AutoConfig, PreTrainedModel, TrainerCallback

from hf_rlft.compat.peft import has_token_rows
from hf_rlft.compat.trl_vllm import DIFFERENCE_KEY, VLLMSeams, forget_sent_weights, generating_with
from hf_rlft.errors import InputError
from hf_rlft.rollouts.input_hook import has_input_hook
from hf_rlft.rollouts.settings import SamplingSettings
from hf_rlft.rollouts.support import causal_lm
from hf_rlft.tokens.grammar import Grammar
from hf_rlft.trainers.checks import require_enforceable, require_our_sampler
from hf_rlft.trainers.generation import clashes_with_grammar

logger = logging.getLogger(__name__)

# Scoring restricts the log-probabilities by llguidance's masks, so vLLM must sample by the same ones. With a reasoning
# parser, which some models get unasked, it would otherwise leave all before the answer free.
_BY_LLGUIDANCE = {"backend": "guidance", "enable_in_reasoning": True}
# Those of vLLM's sampling parameters that could end a completion early, or take away all that a grammar allows.
_CLASHING = ("allowed_token_ids", "bad_words", "ignore_eos", "min_tokens", "stop", "structured_outputs")
_NO_SUCH_TOKEN = 2**31 - 1
# In nats a token. It is meant to be far above what rounding to bf16 causes.
_MOST_DIFFERENCE = 0.2


def sampling_with_vllm(trainer: Any, grammar: Grammar | None) -> AbstractContextManager[None]:
    """Around TRL's `__init__`, which starts vLLM or connects to it if `use_vllm` is set."""
    return generating_with(partial(VLLMSampler, trainer, grammar))


class VLLMSampler(VLLMSeams):
    """A `GRPOTrainer`'s `vllm_generation`. After the trainer and its grammar, it takes TRL's arguments."""

    def __init__(self, trainer: Any, grammar: Grammar | None, **arguments: Any) -> None:
        self.trainer, self.grammar = trainer, grammar
        self.lm = causal_lm(arguments["model"])
        self.vocab_size: int = self.lm.config.get_text_config().vocab_size
        # First, since vLLM takes minutes to start.
        require_our_sampler({"vLLM": self.lm.config.is_encoder_decoder or has_input_hook(self.lm)})
        if isinstance(self.lm.get_input_embeddings(), LoraLayer) and _is_tied(self.lm):
            # TRL would merge it into the one matrix that vLLM holds for both.
            raise InputError(
                "vLLM cannot hold a LoRA on an embedding that is tied to the head. Remove the embedding from "
                "`target_modules`."
            )
        if grammar is not None:
            self._require_enforceable(grammar, arguments["generation_kwargs"])
        super().__init__(**arguments)
        if self.mode == "server":
            [problem] = broadcast_object_list([self._server_problem() if self.accelerator.is_main_process else None])
            if problem:
                raise InputError(problem)
        trainer.add_callback(_KeepInStep(trainer))

    def engine_options(self) -> dict[str, Any]:
        if not self.lm.name_or_path:
            raise InputError("vLLM opens a model by its name, and this one has none. Save it, and load it from there.")
        options: dict[str, Any] = {}
        if overrides := _config_overrides(self.lm, self.trust_remote_code):
            # The checkpoint no longer fits. Nothing is lost, since every weight is sent before the first sample.
            options |= {"hf_overrides": overrides, "load_format": "dummy"}
        if self.grammar is not None:
            options["structured_outputs_config"] = _BY_LLGUIDANCE
        if options or has_token_rows(self.model):
            # The checkpoint's tokenizer lacks the added tokens, and may have another end token.
            self._tokenizer_folder = TemporaryDirectory(prefix="hf-rlft-tokenizer-")
            self.trainer.text_tokenizer.save_pretrained(self._tokenizer_folder.name)
            options["tokenizer"] = self._tokenizer_folder.name
        return options

    def grammars(self) -> list[str | None] | None:
        return None if self.grammar is None else self.grammar.larks_of(self.trainer.rollout_inputs)

    def is_sent(self, name: str) -> bool:
        return name.partition(".")[0] not in self.trainer.extra_parts()

    def _require_enforceable(self, grammar: Grammar, given: dict[str, Any]) -> None:
        trainer, tokenizer = self.trainer, self.trainer.text_tokenizer
        obstacles = {f"`{name}` in `generation_kwargs`": given.get(name) for name in _CLASHING}
        obstacles["`vllm_structured_outputs_regex`"] = trainer.args.vllm_structured_outputs_regex is not None
        require_enforceable(grammar, self.lm, obstacles)
        # vLLM stops at the checkpoint's end tokens, whichever others it is given.
        ends = [*trainer.eos_token_ids, *(given["stop_token_ids"] or [])]
        length = given.get("max_tokens", trainer.max_completion_length) or grammar.max_length or 0
        settings = SamplingSettings(length, ends, tokenizer.pad_token_id)
        require_enforceable(grammar, self.lm, clashes_with_grammar(grammar, settings, []))
        try:
            llguidance.hf.from_tokenizer(tokenizer, self.vocab_size, slices=[])
        except ValueError as error:
            raise InputError(
                f"vLLM cannot follow a grammar with this tokenizer, which llguidance does not read: {error}. "
                "Turn off `use_vllm`."
            ) from None

    def _server_problem(self) -> str | None:
        """Say why the server cannot stand for this model, and what to do, before any weight is sent."""
        where = f"The vLLM server at {self.vllm_client.base_url}"
        export = (
            "run `hf-rlft export FOLDER --output_dir MERGED`, and restart the server with `vllm serve MERGED`"
            if isinstance(self.model, PeftModel)
            else "and restart the server with `vllm serve FOLDER`"
        )
        fix = f"Save the model and its tokenizer to one FOLDER with `save_pretrained`, {export}."
        if (size := self._server_vocab_size()) not in (None, self.vocab_size):
            return f"{where} has a vocabulary of {size} tokens, but the model has {self.vocab_size}. {fix}"
        if self.grammar is None:
            return None
        config = self.vllm_client.get_server_info()["structured_outputs_config"]
        if config["backend"] != "guidance" or (config["reasoning_parser"] and not config["enable_in_reasoning"]):
            return (
                f"{where} would not follow the grammar as the trainer does. Restart it with "
                """`--structured-outputs-config '{"backend": "guidance", "enable_in_reasoning": true}'`."""
            )
        if (end := self._server_end_token()) != self.grammar.eos_token_id:
            return f"{where} ends a grammar with token {end}, but the trainer with {self.grammar.eos_token_id}. {fix}"
        return None

    def _server_vocab_size(self) -> int | None:
        """`/server_info` leaves the model's config out, but the server names the size when it refuses a token."""
        client = self.vllm_client
        request = {"model": client.model, "prompt": [0], "max_tokens": 1, "logit_bias": {_NO_SUCH_TOKEN: 1}}
        reply = client.session.post(f"{client.base_url}/v1/completions", json=request)
        return int(found[1]) if (found := re.search(r"Vocabulary size: (\d+)", reply.text)) else None

    def _server_end_token(self) -> int:
        """Return what the server writes once a grammar is complete, which its own tokenizer decides."""
        token = next(token for token in range(self.vocab_size) if token not in self.trainer.eos_token_ids)
        settings = {"structured_outputs": {"grammar": f"start: <[{token}]>"}, "ignore_eos": True}
        reply = self.vllm_client.generate([[token]], top_k=1, max_tokens=2, generation_kwargs=settings)
        return reply["completion_ids"][0][-1]


class _KeepInStep(TrainerCallback):
    """Has the weights sent whenever they may be new, and warns once if vLLM still samples another policy."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.has_warned = trainer, False

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        # They can change while the step's number does not: in a second `train`, or as the best model is loaded.
        forget_sent_weights(self.trainer)

    on_train_end = on_train_begin

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if not self.has_warned and (difference := logs.get(DIFFERENCE_KEY) or 0.0) > _MOST_DIFFERENCE:
            self.has_warned = True
            logger.warning(
                "vLLM's log-probabilities differ from the policy's by %.2f a token, so it samples another policy, and "
                "the importance correction will discard much of each batch. Compare with a run without `use_vllm`.",
                difference,
            )


def _is_tied(lm: PreTrainedModel) -> bool:
    layers = (lm.get_input_embeddings(), lm.get_output_embeddings())
    embedding, head = (getattr(layer, "original_module", layer).weight for layer in layers)
    return embedding is head


def _config_overrides(lm: PreTrainedModel, trust_remote_code: bool) -> dict[str, Any]:
    """Return vLLM's `hf_overrides` for a model whose vocabulary is no longer its checkpoint's."""
    stored = AutoConfig.from_pretrained(lm.name_or_path, trust_remote_code=trust_remote_code)
    text = stored.get_text_config()
    sizes = {
        name: size
        for name, size in lm.config.get_text_config().to_dict().items()
        if name.startswith("vocab_size") and size != getattr(text, name, size)
    }
    if not sizes:
        return {}
    nested = {name: sizes for name in stored.sub_configs if getattr(stored, name, None) is text}
    # Some checkpoints claim a tie that their weights do not have, which vLLM notices only by reading them.
    return (nested or sizes) | {"tie_word_embeddings": _is_tied(lm)}

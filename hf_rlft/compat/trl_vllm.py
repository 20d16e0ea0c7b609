"""Every use of the private names of TRL's bridge to vLLM, turned into hooks with names of our own.

When TRL moves one of these, `tests/trainers/test_vllm.py` fails, and only this file changes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from trl.generation import vllm_generation
from trl.trainer import grpo_trainer

from hf_rlft.compat.patching import patched
from hf_rlft.errors import InputError

# What TRL logs for the mean distance between the log-probabilities of vLLM and of the policy.
DIFFERENCE_KEY = "sampling/sampling_logp_difference/mean"
_TOKEN_ROWS = ".token_adapter."
# As many as TRL's client keeps connections for.
_CONCURRENT_REQUESTS = 64


class _Prompt(list[int]):
    """Token ids that keep their grammar with them, while TRL gathers them from the processes and drops repeats."""

    def __init__(self, ids: list[int], lark: str | None) -> None:
        super().__init__(ids)
        self.lark = lark


def generating_with(make: Callable[..., "VLLMSeams"]) -> AbstractContextManager[None]:
    """Around a trainer's `__init__`, which then calls `make` with the arguments of TRL's `VLLMGeneration`."""
    return patched([(grpo_trainer, "VLLMGeneration", make)])


def forget_sent_weights(trainer: Any) -> None:
    """TRL sends the weights only when the step's number has changed."""
    trainer._last_loaded_step = -1


class VLLMSeams(vllm_generation.VLLMGeneration):
    """TRL's bridge, calling the hooks below. It also sends the rows that PEFT trains for added tokens."""

    _sends_buffers = False

    # Hooks

    def engine_options(self) -> dict[str, Any]:
        """Return more arguments for a colocated `vllm.LLM`."""
        raise NotImplementedError

    def grammars(self) -> list[str | None] | None:
        """Return the Lark text for each of this process's prompts. Every process must agree on a plain `None`."""
        raise NotImplementedError

    def is_sent(self, name: str) -> bool:
        """Whether vLLM's model has this weight."""
        raise NotImplementedError

    # TRL's seams

    def _init_vllm(self) -> None:
        if not vllm_generation.is_vllm_available():
            raise InputError("`use_vllm` needs vLLM. Install it with `pip install 'trl[vllm]'`.")
        options = self.engine_options() if self.mode == "colocate" else {}
        # TRL sends only parameters, and leaves the rest to the checkpoint.
        self._sends_buffers = options.get("load_format") == "dummy"
        with patched([(vllm_generation, "LLM", partial(vllm_generation.LLM, **options))]):
            super()._init_vllm()

    def _iter_named_params(self) -> Iterator[tuple[str, Tensor]]:
        lm = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        modules = {self._fix_param_name_to_vllm(name): module for name, module in lm.named_modules()}
        # Under ZeRO-3, TRL keeps a PEFT model gathered for the whole of this loop.
        for name, weight in super()._iter_named_params():
            layer, has_rows, rest = name.partition(_TOKEN_ROWS)
            if not has_rows:
                if self.is_sent(name):
                    yield name, weight
            elif rest == "weight":
                yield f"{layer}.weight", _with_token_rows(weight, modules[layer])
            elif rest == "bias":
                yield f"{layer}.bias", weight
        for layer, module in modules.items() if self._sends_buffers else []:
            if _TOKEN_ROWS not in f"{layer}.":
                yield from _stored_buffers(layer, module)

    def generate(self, prompts: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        if (grammars := self.grammars()) is None:
            return super().generate(prompts, *args, **kwargs)
        patches = []
        if self.mode == "colocate":
            patches.append((self.llm, "generate", partial(_generate_in_process, self.llm.generate)))
        elif self.accelerator.is_main_process:
            patches.append((self.vllm_client, "generate", partial(_generate_on_server, self.vllm_client.generate)))
        with patched(patches):
            return super().generate([_Prompt(*pair) for pair in zip(prompts, grammars, strict=True)], *args, **kwargs)


@torch.no_grad()
def _with_token_rows(weight: Tensor, layer: TrainableTokensWrapper) -> Tensor:
    """Return a copy of a whole matrix with the active adapter's rows, since PEFT's own merge changes the model."""
    adapter = layer.token_adapter
    for name in adapter.active_adapters:
        if name in adapter.trainable_tokens_delta:
            rows = adapter.trainable_tokens_delta[name].to(weight.device)
            rows = rows.full_tensor() if isinstance(rows, DTensor) else rows
            indices = torch.tensor(adapter.token_indices[name], device=weight.device)
            weight = weight.index_copy(0, indices, rows.to(weight.dtype))
    return weight


def _stored_buffers(layer: str, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield a module's buffers that a checkpoint holds, such as the bias with which a router balances its experts."""
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            yield f"{layer}.{name}".removeprefix("."), buffer


def _generate_in_process(generate: Callable[..., Any], rows: list[Any], sampling_params: Any, **options: Any) -> Any:
    """TRL gives all rows the same `SamplingParams`, but vLLM also takes one for each."""
    of_rows = []
    for row in rows:
        of_rows.append(params := sampling_params.clone())
        if (lark := row["prompt_token_ids"].lark) is not None:
            params.structured_outputs = vllm_generation.StructuredOutputsParams(grammar=lark)
    plain_rows = [{**row, "prompt_token_ids": list(row["prompt_token_ids"])} for row in rows]
    return generate(plain_rows, sampling_params=of_rows, **options)


def _generate_on_server(
    generate: Callable[..., Any], prompts: list[_Prompt], generation_kwargs: dict[str, Any], **options: Any
) -> dict[str, Any]:
    """A request has one grammar. Those for different grammars go at once, so that the server batches them."""
    places = defaultdict(list)
    for place, prompt in enumerate(prompts):
        places[prompt.lark].append(place)

    def request(lark: str | None) -> dict[str, Any]:
        settings = generation_kwargs | ({} if lark is None else {"structured_outputs": {"grammar": lark}})
        return generate([list(prompts[place]) for place in places[lark]], generation_kwargs=settings, **options)

    with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
        replies = list(pool.map(request, places))
    asked = [place for group in places.values() for place in group]
    order = sorted(range(len(asked)), key=asked.__getitem__)

    def in_order(key: str) -> list[Any]:
        values = [value for reply in replies for value in reply[key]]
        # One for each prompt, or one for each of its completions.
        count = len(values) // len(prompts)
        return [value for index in order for value in values[index * count : (index + 1) * count]]

    return {key: None if first is None else in_order(key) for key, first in replies[0].items()}

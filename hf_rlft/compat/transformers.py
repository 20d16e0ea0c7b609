"""Every use of the private names of transformers' models, turned into hooks and functions of our own.

When transformers moves one, `tests/test_compat.py` fails with its name, and only this file changes.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from hf_rlft.compat.patching import Patch, patched

# Keys of a `GenerationConfig` that say where it came from.
GENERATION_BOOKKEEPING = {"_commit_hash", "_from_model_config"}


class ModelSeams(PreTrainedModel):
    """`PreTrainedModel`, whose layers keep the values that their constructors drew."""

    def initialize_module(self, module: nn.Module) -> None:
        """Override to start some layers otherwise."""

    def initialize_as_transformers_does(self, module: nn.Module) -> None:
        super()._init_weights(module)

    def _init_weights(self, module: nn.Module) -> None:
        self.initialize_module(module)


def attention_implementation(config: PreTrainedConfig, name: str) -> Patch:
    """Return a patch that sends a model's attention to a registered implementation, with none of the usual checks."""
    return config, "_attn_implementation_internal", name


def router_loss(lm: PreTrainedModel, output: Any, counts: Tensor) -> Tensor:
    """Return the load-balancing loss that TRL adds, with each token of a pass counted so many times."""
    if not (logits := output.router_logits):
        return torch.zeros((), device=counts.device)
    # It weighs each token by its entry in the mask.
    return load_balancing_loss_func(logits, logits[0].size(-1), lm.config.get_text_config().num_experts_per_tok, counts)


def is_dispatched(layer: nn.Module) -> bool:
    """Whether a `device_map` moves the layer's inputs or weights as it runs."""
    return hasattr(layer, "_hf_hook")


def patched_through_backward(model: nn.Module, patches: Sequence[Patch]) -> AbstractContextManager[None]:
    """Like `patched`, but the patches also hold when a checkpointed layer is run again in the backward pass."""

    def remembering(checkpoint: Callable[..., Any]) -> Callable[..., Any]:
        return lambda forward, *args, **kwargs: checkpoint(patched(patches)(forward), *args, **kwargs)

    name = "_gradient_checkpointing_func"
    layers = [module for module in model.modules() if name in module.__dict__]
    return patched([*patches, *((layer, name, remembering(layer.__dict__[name])) for layer in layers)])

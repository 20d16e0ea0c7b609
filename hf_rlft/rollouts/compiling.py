"""`torch_compile` on the fast path: the parts of a model that treat tokens one by one are compiled, for any length.

The rest depends on each batch's tree of prefixes, so compiling it would start again at every step.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_rlft.compat.patching import Patch

_MLP_NAMES = ("mlp", "feed_forward", "DenseReluDense")


class Regions:
    """Compiles each class of MLP and norm once, with these options of `torch.compile`."""

    def __init__(self, **options: Any) -> None:
        options.update(dynamic=True)
        self._compiled: Callable[[type], Callable[..., Any]] = cache(
            lambda kind: torch.compile(kind.forward, **options)
        )

    def patches(self, lm: PreTrainedModel) -> list[Patch]:
        return [(part, "forward", partial(_run, self._compiled(type(part)), part)) for part in _regions(lm)]


def only_regions(regions: Regions | None) -> AbstractContextManager[Any]:
    """Around a call of a model that `Trainer` has compiled whole, to run all but our regions as they are."""
    return torch.compiler.set_stance("force_eager") if regions else nullcontext()


def _run(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.compiler.set_stance("default"):
        return compiled(*args, **kwargs)


def _regions(module: nn.Module) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        # Which experts a token goes to decides the shapes.
        is_dense = not any("expert" in part for part, _ in child.named_modules()) if name in _MLP_NAMES else False
        if is_dense or type(child).__name__.endswith("RMSNorm"):
            yield child
        else:
            yield from _regions(child)

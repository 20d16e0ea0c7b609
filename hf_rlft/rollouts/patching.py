"""Changing a model for the length of one call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

Patch = tuple[object, str, Any]
_ABSENT = object()


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Set each `(object, attribute, value)`, and put back what was there."""
    originals = []
    try:
        for target, name, value in patches:
            originals.append((target, name, target.__dict__.get(name, _ABSENT)))
            target.__dict__[name] = value
        yield
    finally:
        for target, name, original in reversed(originals):
            if original is _ABSENT:
                del target.__dict__[name]
            else:
                target.__dict__[name] = original


def patched_through_backward(model: nn.Module, patches: Sequence[Patch]) -> AbstractContextManager[None]:
    """Like `patched`, but the patches also hold when a checkpointed layer is run again in the backward pass."""

    def remembering(checkpoint: Callable[..., Any]) -> Callable[..., Any]:
        return lambda forward, *args, **kwargs: checkpoint(patched(patches)(forward), *args, **kwargs)

    name = "_gradient_checkpointing_func"
    layers = [module for module in model.modules() if name in module.__dict__]
    return patched([*patches, *((layer, name, remembering(layer.__dict__[name])) for layer in layers)])


def without_dropout(model: nn.Module) -> AbstractContextManager[None]:
    """Like `eval()`, but quantised layers keep their mode: some repack their weights for good when they leave it."""
    return patched(
        (module, "training", False)
        for module in model.modules()
        if not type(module).__module__.startswith("bitsandbytes")
    )

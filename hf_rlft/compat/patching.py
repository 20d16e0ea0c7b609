"""Changing a model for the length of one call."""

from collections.abc import Iterable, Iterator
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


def without_dropout(model: nn.Module) -> AbstractContextManager[None]:
    """Like `eval()`, but quantised layers keep their mode: some repack their weights for good when they leave it."""
    return patched(
        (module, "training", False)
        for module in model.modules()
        if not type(module).__module__.startswith("bitsandbytes")
    )

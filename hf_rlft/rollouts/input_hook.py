"""The one hook by which a model adds something of its own to the embedding of each completion token.

Such a model has a module `steering`. It takes a `RolloutBatch` and returns shape `(B, C, D)`, where position `t`
depends only on the prompt and on the completion up to and with token `t`. If it returns `(B, C, 2 · D)`, the second
half is added to the decoder's last state there, which the head reads. For any other model, nothing here has effect.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hf_rlft.data.batches import RolloutBatch

Layout = Callable[[Tensor, int], Tensor]


def has_input_hook(lm: nn.Module) -> bool:
    return hasattr(lm, "steering")


def hooked_pass(lm: Any, batch: RolloutBatch, layout: Layout | None = None) -> AbstractContextManager[None]:
    """Around one pass over whole completions.

    Args:
        layout: Takes the hook's output and the width of the pass's input, and lays the one out as the other. By
            default each row's input ends with its completion, of which an encoder-decoder's lacks the last token.
    """

    def at_the_end(added: Tensor, width: int) -> Tensor:
        added = added[:, :-1] if lm.config.is_encoder_decoder else added
        return nn.functional.pad(added, (0, 0, width - added.size(1), 0))

    return _adding(lm, lambda ids: (layout or at_the_end)(lm.steering(batch), ids.size(1)))


@contextmanager
def hooked_decoding(lm: Any, prompts: RolloutBatch) -> Iterator[Callable[[Tensor], None]]:
    """Around decoding, whose first pass reads the prompts, and each later one the next token of every row.

    It yields a function to call with the rows that go on, when some have ended.
    """
    batch: RolloutBatch | None = None

    def added(ids: Tensor) -> Tensor | None:
        nonlocal batch
        if batch is None:
            batch = prompts.with_completions(prompts.completion_ids[:, :0])
            return None
        batch = batch.with_completions(torch.cat([batch.completion_ids, ids[:, -1:]], dim=1))
        return lm.steering(batch)[:, -1:]

    def keep(rows: Tensor) -> None:
        nonlocal batch
        batch = None if batch is None else batch.select(rows)

    with _adding(lm, added):
        yield keep


@contextmanager
def _adding(lm: Any, addition: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """On each pass of the decoder, add `addition(input_ids)` to its embeddings."""
    if not has_input_hook(lm):
        yield
        return
    decoder, for_the_head = lm.get_decoder(), list[Tensor]()

    def embed(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        ids = args[0] if args else kwargs["input_ids"]
        if (added := addition(ids)) is None:
            return None
        embeddings = decoder.get_input_embeddings()(ids)
        added, *second_half = added.split(embeddings.size(2), dim=2)
        for_the_head[:] = second_half
        args, kwargs = ((None, *args[1:]), kwargs) if args else (args, {**kwargs, "input_ids": None})
        return args, {**kwargs, "inputs_embeds": embeddings + added.to(embeddings.dtype)}

    def shift(module: nn.Module, args: tuple, output: Any) -> None:
        if for_the_head:
            output["last_hidden_state"] = output[0] + for_the_head.pop().to(output[0].dtype)

    with decoder.register_forward_pre_hook(embed, with_kwargs=True), decoder.register_forward_hook(shift):
        yield

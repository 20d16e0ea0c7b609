"""The fast path of encoder-decoders: each distinct source is encoded once, and has one copy of its keys and values."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from hf_rlft.compat.patching import patched
from hf_rlft.compat.sharding import is_sharded
from hf_rlft.data.batches import RolloutBatch, pad_on_the_right
from hf_rlft.rollouts.attention import Unsupported

_CROSS_ATTENTIONS = ("EncDecAttention", "encoder_attn", "cross_attn")
# On a CPU, sources are read in bands of like length, each at most this much longer than its shortest.
_BAND_RATIO, _BAND_SLACK = 1.25, 16


def start_token(lm: PreTrainedModel) -> int:
    for config in (lm.generation_config, lm.config):
        if (token := getattr(config, "decoder_start_token_id", None)) is not None:
            return token
    return lm.generation_config.bos_token_id


def decoder_inputs(lm: PreTrainedModel, completion_ids: Tensor) -> Tensor:
    return nn.functional.pad(completion_ids[:, :-1], (1, 0), value=start_token(lm))


def predicting_states(lm: PreTrainedModel, forward: Callable[..., Any], batch: RolloutBatch) -> Tensor:
    """Return what the head reads to predict each completion token that counts, shape `(N, D)`, row by row."""
    states, _ = _Sources(lm, forward, batch).decode(decoder_inputs(lm, batch.completion_ids), use_cache=False)
    return states[batch.completion_mask]


class Seq2SeqDecoder:
    """As `decoding.Decoder`, for an encoder-decoder."""

    def __init__(self, lm: PreTrainedModel, prompts: RolloutBatch) -> None:
        self._sources = _Sources(lm, lm.forward, prompts)
        self._first = torch.full_like(prompts.prompt_ids[:, 0], start_token(lm))
        self._cache: Any = None
        self._length = 0

    def start(self) -> Tensor:
        return self.step(self._first)

    def step(self, tokens: Tensor, moves: Tensor | None = None) -> Tensor:
        self._length += 1
        # Ready-made, since the model would wait for the device to learn that it hides nothing.
        mask = self._sources.states.new_zeros(len(tokens), 1, 1, self._length) if self._sources.attentions else None
        options = {"cache": self._cache, "use_cache": True, "decoder_attention_mask": mask}
        states, self._cache = self._sources.decode(tokens[:, None], **options)
        return states[:, 0]

    def keep(self, rows: Tensor) -> None:
        self._cache.self_attention_cache.batch_select_indices(rows)
        if (kept := self._sources.keep(rows)) is not None:
            self._cache.cross_attention_cache.batch_select_indices(kept)


class _Sources:
    """The distinct sources of a batch, encoded, and which of them each row reads."""

    def __init__(self, lm: PreTrainedModel, forward: Callable[..., Any], batch: RolloutBatch) -> None:
        self.lm, self.forward = lm, forward
        self._slots: tuple[Tensor, int] | None = None
        ids = batch.prompt_ids.masked_fill(~batch.prompt_mask.bool(), -1)
        distinct, self.owners = torch.unique(ids, dim=0, return_inverse=True)
        ids, self.mask = pad_on_the_right(distinct.clamp(min=0), distinct >= 0)
        self.states = torch.zeros(())
        for band in length_bands(lm, self.mask.sum(dim=1)):
            width = int(self.mask[band].sum(dim=1).max())
            states = lm.get_encoder()(input_ids=ids[band, :width], attention_mask=self.mask[band, :width].long())[0]
            self.states = self.states if self.states.ndim else states.new_zeros(*ids.shape, states.size(2))
            self.states[band, :width] = states
        modules = lm.get_decoder().named_modules()
        self.attentions = [module for name, module in modules if name.rpartition(".")[2] in _CROSS_ATTENTIONS]
        # A layer that is run again in the backward pass would miss the hooks of `_grouped`.
        if not self.attentions or (lm.is_activation_checkpointing and torch.is_grad_enabled()):
            self.states, self.mask, self.attentions = self.states[self.owners], self.mask[self.owners], []
            self.owners = torch.arange(len(self.owners), device=ids.device)

    def decode(self, ids: Tensor, **kwargs: Any) -> tuple[Tensor, Any]:
        """Return the head's input `(B, T, D)` and the cache. The head itself is skipped."""
        seen = []

        def note(states: Tensor) -> Tensor:
            seen.append(states)
            return states.new_zeros(1, 1, 1)

        mask = self.mask.long()
        if self.attentions:
            # Ready-made, since the model would make one for each row.
            blocked = torch.finfo(self.states.dtype).min
            mask = torch.zeros_like(self.mask, dtype=self.states.dtype).masked_fill(~self.mask, blocked)[:, None, None]
        with self._grouped(), patched([(self.lm.get_output_embeddings(), "forward", note)]):
            encoded = BaseModelOutput(last_hidden_state=self.states)
            output = self.forward(encoder_outputs=encoded, attention_mask=mask, decoder_input_ids=ids, **kwargs)
        if len(seen) != 1:
            raise Unsupported("the model does not call its head once in a pass")
        return seen[0], output.cache

    def keep(self, rows: Tensor) -> Tensor | None:
        """Go on with these rows. If that drops sources, which waits until a quarter are spare, return those left."""
        self.owners, self._slots = self.owners[rows], None
        kept, owners = (self.owners.unique(return_inverse=True)) if self.attentions else (rows, rows.argsort())
        if self.attentions and len(kept) > 0.75 * len(self.states):
            return None
        self.owners, self.states, self.mask = owners, self.states[kept], self.mask[kept]
        return kept

    @contextmanager
    def _grouped(self) -> Iterator[None]:
        """Cross-attention treats each query alone, so the rows of one source can pass through it as one long row."""
        count = len(self.states)
        if self._slots is None:
            ranks = nn.functional.one_hot(self.owners, count).cumsum(dim=0).gather(1, self.owners[:, None])[:, 0] - 1
            size = int(ranks.max()) + 1
            self._slots = self.owners * size + ranks, size
        slots, size = self._slots

        def join(states: Tensor) -> Tensor:
            grouped = states.new_zeros(count * size, *states.shape[1:]).index_copy(0, slots, states)
            return grouped.view(count, -1, states.size(2))

        def before(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            if args:
                return (join(args[0]), *args[1:]), kwargs
            return args, {**kwargs, "hidden_states": join(kwargs["hidden_states"])}

        def after(module: nn.Module, args: tuple, output: tuple) -> tuple:
            return output[0].reshape(count * size, -1, output[0].size(2)).index_select(0, slots), *output[1:]

        with ExitStack() as hooks:
            for attention in self.attentions:
                hooks.enter_context(attention.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(attention.register_forward_hook(after))
            yield


def length_bands(lm: PreTrainedModel, lengths: Tensor) -> list[Tensor]:
    """Split the rows by length, so that little padding is read. A GPU is quicker with them all at once."""
    # With sharded weights, every process must make as many passes.
    if lengths.device.type != "cpu" or is_sharded(lm):
        return [torch.arange(len(lengths), device=lengths.device)]
    bands: list[list[int]] = []
    for row in lengths.argsort(stable=True).tolist():
        if not bands or lengths[row] > _BAND_RATIO * lengths[bands[-1][0]] + _BAND_SLACK:
            bands.append([])
        bands[-1].append(row)
    return [torch.tensor(band) for band in bands]

"""A bot's causal LM: what it may say, its key-value cache, and which pretrained models can be one."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, GPTNeoXConfig
from transformers.cache_utils import Cache, DynamicLayer

from hf_rlft.dialog.data.tokens import ANSWERER, FIRST_WORD, QUESTIONER, UNKNOWN
from hf_rlft.errors import InputError
from hf_rlft.models.pretrained import lm_config

_SPARE_TOKENS = 64

_UNTRAINED_HEAD_SIZE = 16


class Speaker(nn.Module):
    """A causal LM over the bots' vocabulary."""

    def __init__(self, config: dict[str, Any], state_size: int) -> None:
        super().__init__()
        self.body = AutoModel.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
        self.head = nn.Linear(state_size, self.body.config.vocab_size, bias=False)

    def read(self, tokens: Tensor, **inputs: Any) -> Tensor:
        """Return the states `(B, L, H)`. `inputs` are the LM's own: a mask, positions and a cache."""
        positions, limit = inputs.get("position_ids"), getattr(self.body.config, "max_position_embeddings", None)
        length = tokens.size(1) if positions is None else int(positions.max()) + 1
        if limit and length > limit:
            raise InputError(f"A dialog has {length} tokens, but the LM reads {limit}. Shorten it, or use another LM.")
        return self.body(tokens.clamp(min=0), use_cache="cache" in inputs, **inputs).last_hidden_state

    def logits(self, states: Tensor, bot: int, sampled: Tensor | None = None, spoken: Tensor | None = None) -> Tensor:
        """Return a bot's logits `(N, V)`, the same for sampling and for learning from the sample.

        No bot closes the other's turn. Where `sampled`, it says no unknown token, and does not stop with none `spoken`.
        """
        logits = self.head(states).float()
        barred = torch.zeros(len(logits), FIRST_WORD, dtype=torch.bool, device=logits.device)
        barred[:, ANSWERER if bot == QUESTIONER else QUESTIONER] = True
        if sampled is not None and spoken is not None:
            barred[:, UNKNOWN], barred[:, bot] = sampled, sampled & (spoken == 0)
        markers, words = logits.split([FIRST_WORD, logits.size(1) - FIRST_WORD], dim=1)
        return torch.cat([markers.masked_fill(barred, -torch.inf), words], dim=1)


class _RoomyLayer(DynamicLayer):
    """Grows in place, since copying at every token would cost more than a small LM does.

    `keys` and `values` are views of the start of two larger tensors.
    """

    keys: Tensor
    values: Tensor
    _rooms: tuple[Tensor, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        start, added = self.get_seq_length(), (key_states, value_states)
        end = start + key_states.size(2)
        if not self._rooms or end > self._rooms[0].size(2):
            self._rooms = tuple(new.new_empty(*new.shape[:2], end + _SPARE_TOKENS, new.size(3)) for new in added)
            for room, old in zip(self._rooms, (self.keys, self.values), strict=True) if start else ():
                room[:, :, :start] = old
        for room, new in zip(self._rooms, added, strict=True):
            room[:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self._rooms)
        return self.keys, self.values

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._rooms = ()


def new_cache() -> Cache:
    return Cache(layer_class_to_replicate=_RoomyLayer)


def pretrained_lm_config(name: str, num_layers: int | None) -> Any:
    """Return a pretrained LM's config, cut to its lowest layers."""
    config = lm_config(name, num_layers)
    uses_alibi = config.model_type in ("bloom", "mpt") or getattr(config, "alibi", False)
    only_attends = all(kind.endswith("attention") for kind in getattr(config, "layer_types", None) or [])
    if uses_alibi or not only_attends or not hasattr(config, "num_attention_heads"):
        raise InputError(
            f"sft.model_name_or_path: '{name}' cannot score a tree of answers in one pass, as it has ALiBi or layers "
            "other than attention. Name a model like GPT-2, Pythia, Llama or Qwen."
        )
    return config


def untrained_lm_config(vocab_size: int, width: int, num_layers: int | None = None) -> GPTNeoXConfig:
    return GPTNeoXConfig(
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=num_layers or 2,
        num_attention_heads=width // _UNTRAINED_HEAD_SIZE,
        initializer_range=0.5 * width**-0.5,
    )

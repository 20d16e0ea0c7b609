"""A causal LM over the bots' vocabulary, and what it may say."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from hf_rlft.dialog.turns import ANSWERER, FIRST_WORD, QUESTIONER, UNKNOWN
from hf_rlft.errors import InputError


class Speaker(nn.Module):
    def __init__(self, lm_config: dict[str, Any], state_size: int) -> None:
        super().__init__()
        self.body = AutoModel.from_config(AutoConfig.for_model(**lm_config), dtype=torch.float32)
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

"""What the GRPO trainer spends memory on to save time. Each is taken only where TRL would have held more."""

import math

import torch

from hf_rlft.compat.sharding import is_sharded
from hf_rlft.compat.trl_batches import Batch, batch_of, join
from hf_rlft.rollouts.layers import projections
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.rollouts.products import HalfCopies
from hf_rlft.rollouts.reuse import KeptOutputs

_TOKENS_TO_REPAY_A_FOLD = 16
_WIDTH_TO_REPAY_KEEPING = 512
# Micro-batches share a pass if it has at most this many times the tokens of one, and this share of theirs in all.
_MOST_GROWTH, _MOST_LEFT = 2, 0.8


class Copies:
    """Copies of the weights for the sampler, and of its outputs for the update. Only a CPU gains from them."""

    def __init__(self, rollouts: Rollouts) -> None:
        self.rollouts = rollouts
        self.release()

    def release(self) -> None:
        self._halves, self._kept, self._kept_at = HalfCopies(), KeptOutputs(), -1
        self.rollouts.sampler.halves = None

    def equip_sampler(self, tokens_in_trls_pass: int, new_tokens: int) -> None:
        """Let the sampler copy the weights, if they are smaller than TRL's activations for this many tokens."""
        sampler, has_room = self.rollouts.sampler, False
        if sampler.lm.device.type == "cpu" and "sampling" not in self.rollouts.fallbacks and not is_sharded(sampler.lm):
            shapes = [layer.weight.shape for layer in projections(sampler.lm.get_decoder())]
            has_room = sum(map(math.prod, shapes)) <= tokens_in_trls_pass * sum(map(sum, shapes))
        sampler.fold_adapters = has_room and new_tokens > _TOKENS_TO_REPAY_A_FOLD
        sampler.halves = self._halves if has_room else None

    def keep_outputs(self, tokens_in_trls_pass: int, step: int) -> KeptOutputs | None:
        """Return where this step's sampling should keep its outputs, if that pays."""
        rollouts, sampler, config = self.rollouts, self.rollouts.sampler, self.rollouts.sampler.lm.config
        is_usual = not (rollouts.fallbacks or rollouts.partial_fallbacks or config.is_encoder_decoder or sampler.dtype)
        is_usual = is_usual and rollouts.regions is None
        is_wide = getattr(config.get_text_config(decoder=True), "hidden_size", 0) >= _WIDTH_TO_REPAY_KEEPING
        if not (is_usual and is_wide and sampler.halves):
            return None
        self._kept.clear(tokens_in_trls_pass)
        self._kept_at = step
        return self._kept

    def kept_outputs(self, step: int) -> KeptOutputs | None:
        """Return what sampling has kept, for the update that follows it with the same weights."""
        return self._kept if torch.is_grad_enabled() and self._kept_at == step else None


def joint_passes(rollouts: Rollouts, micro_batches: list[Batch], span: int, count_padding: bool) -> set[int]:
    """Return each divisor of `span` for which so many consecutive micro-batches are better scored at once."""

    def largest_pass(size: int) -> tuple[int, int]:
        passes = (join(micro_batches[start : start + size]) for start in range(0, len(micro_batches), size))
        return max(rollouts.count_tokens(batch_of(batch), count_padding) for batch in passes)

    in_trls_pass = max(batch["prompt_ids"].numel() + batch["completion_ids"].numel() for batch in micro_batches)
    alone, _ = largest_pass(1)
    sizes = {size: largest_pass(size) for size in range(2, span + 1) if span % size == 0}
    return {
        size
        for size, (tokens, memory) in sizes.items()
        if tokens <= alone * min(_MOST_GROWTH, _MOST_LEFT * size) and memory <= in_trls_pass
    }

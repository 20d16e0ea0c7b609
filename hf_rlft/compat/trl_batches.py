"""The dicts in which TRL's GRPO trainer holds rollouts. Their keys are its own, and not public."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_rlft.data.batches import RolloutBatch

Batch = dict[str, Any]
# A hook may add keys that begin with this. Each holds a tensor with one entry for each row.
EXTRA_PREFIX = "own_"
# Each row's mean entropy as it was sampled, which stands in for that of a row that the update does not run.
ENTROPY_KEY = f"{EXTRA_PREFIX}entropy"
# Each row's grammar, if that varies by row.
LARK_KEY = f"{EXTRA_PREFIX}lark"
SAMPLER_KEY = "sampling_per_token_logps"
CANDIDATES_KEY = "sampling_mask"
PER_TOKEN_KEYS = (
    "completion_ids",
    "completion_mask",
    "tool_mask",
    "old_per_token_logps",
    "ref_per_token_logps",
    SAMPLER_KEY,
    CANDIDATES_KEY,
)
_PER_ROW_KEYS = ("prompt_ids", "prompt_mask", "advantages", "row")


def batch_of(batch: Batch) -> RolloutBatch:
    return RolloutBatch(*(batch[key] for key in RolloutBatch._fields))


def loss_mask(batch: Batch) -> Tensor:
    """Return which completion tokens the policy wrote, and not a tool."""
    return (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()


def has_advantage(batch: Batch) -> Tensor:
    """Return whether each row has any token that counts, and has an advantage."""
    mask = loss_mask(batch)
    return (batch["advantages"].view(len(mask), -1)[:, : mask.size(1)] * mask).any(dim=1)


def is_text(batch: Batch) -> bool:
    """Whether a batch has only keys that `join` knows, and so nothing of images."""
    known = {*PER_TOKEN_KEYS, *_PER_ROW_KEYS, "num_items_in_batch"}
    return all(key in known or key.startswith(EXTRA_PREFIX) for key in batch)


def join(parts: list[Batch]) -> Batch:
    """Put micro-batches of one batch of rollouts together again. TRL has cut each to its longest completion."""
    width = max(part["completion_ids"].size(1) for part in parts)

    def widened(key: str, values: Tensor) -> Tensor:
        if key not in PER_TOKEN_KEYS:
            return values
        return nn.functional.pad(values, (0, 0) * (values.ndim - 2) + (0, width - values.size(1)))

    return {
        key: torch.cat([widened(key, part[key]) for part in parts]) for key in parts[0] if key != "num_items_in_batch"
    }


def regroup(micro_batches: list[Batch], span: int) -> list[Batch]:
    """Sort the rows of each `span` consecutive micro-batches into their original order, where groups are whole.

    The gradient is the same if those micro-batches are in one optimiser step, and the loss is a sum over rows.
    """
    if span == 1 or not is_text(micro_batches[0]):
        return micro_batches
    regrouped = []
    for start in range(0, len(micro_batches), span):
        joined = join(parts := micro_batches[start : start + span])
        for rows in joined["row"].argsort().chunk(len(parts)):
            regrouped.append({**parts[0], **{key: values[rows] for key, values in joined.items()}})
    return regrouped

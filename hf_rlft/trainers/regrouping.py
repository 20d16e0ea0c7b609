"""Putting the rows of a prompt back together after TRL has shuffled them."""

import torch
from torch import nn

from hf_rlft.trainers.trl_seams import OWN_PREFIX, PER_TOKEN_KEYS, Batch

_PER_ROW_KEYS = ("prompt_ids", "prompt_mask", "advantages", "row")
_VLLM_KEY = "sampling_per_token_logps"


def regroup(micro_batches: list[Batch], span: int) -> list[Batch]:
    """Sort the rows of each `span` consecutive micro-batches into their original order, where groups are whole.

    The gradient is the same if those micro-batches are in one optimiser step, and the loss is a sum over rows.
    """
    keys = micro_batches[0].keys()
    per_row_keys = [*_PER_ROW_KEYS, *(key for key in keys if key.startswith(OWN_PREFIX))]
    if span == 1 or not keys <= {*PER_TOKEN_KEYS, *per_row_keys, _VLLM_KEY, "num_items_in_batch"}:
        return micro_batches
    per_token_keys = keys & {*PER_TOKEN_KEYS, _VLLM_KEY}
    regrouped = []
    for start in range(0, len(micro_batches), span):
        parts = micro_batches[start : start + span]
        width = max(part["completion_ids"].size(1) for part in parts)
        joined = {key: torch.cat([part[key] for part in parts]) for key in per_row_keys}
        for key in per_token_keys:
            joined[key] = torch.cat([nn.functional.pad(part[key], (0, width - part[key].size(1))) for part in parts])
        for rows in joined["row"].argsort().chunk(len(parts)):
            regrouped.append({**parts[0], **{key: values[rows] for key, values in joined.items()}})
    return regrouped

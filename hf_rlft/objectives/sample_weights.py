"""Weights for supervised samples."""

from torch import Tensor

from hf_rlft.objectives.centering import center, population_std


def sample_weights(scores: Tensor, clip: float, normalize: bool, floor: float) -> Tensor:
    """Turn a batch's scores into loss weights, as MoRL does (arXiv 2602.14534).

    Args:
        scores: Shape `(B,)`. NaN where a sample has none, which counts as 1.
        clip: Scores are clipped to ± this. 0 is off.
        normalize: Whether to z-score the clipped scores, unless they are all alike.
        floor: The least weight.
    """
    weights = scores.masked_fill(scores.isnan(), 1.0)
    if clip > 0:
        weights = weights.clamp(-clip, clip)
    if normalize and (std := population_std(weights)) > 1e-6:
        weights = center(weights) / std
    return weights.clamp(min=floor)

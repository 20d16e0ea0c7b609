"""Scores that agree say nothing, so must move nothing: AdamW makes a full step of the least rounding."""

import pytest
import torch
from torch import nan

from hf_rlft.dialog.rewards import standardize
from hf_rlft.objectives.advantages import component_advantages, group_z_scores, sample_weights
from hf_rlft.objectives.ppo import explained_variance, whiten


def equal_scores(dtype=torch.float32):
    """Yield columns of one value, of many sizes and magnitudes."""
    generator = torch.Generator().manual_seed(0)
    for size in range(2, 40):
        value = torch.randn((), generator=generator, dtype=dtype) * 10.0 ** (size % 9 - 3)
        yield value.repeat(size, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "advantages",
    [
        lambda scores: group_z_scores(scores, len(scores)),
        lambda scores: standardize(scores, scores),
        *(
            lambda scores, kind=kind: component_advantages(scores, torch.ones(1), [kind], len(scores))
            for kind in ("group", "batch", "none")
        ),
    ],
    ids=["costs", "dialog", "group", "batch", "none"],
)
def test_equal_scores_have_no_advantage(advantages, dtype):
    for scores in equal_scores(dtype):
        assert not advantages(scores).any()
        assert not advantages(torch.cat([torch.tensor([[nan]]), scores])).any()


def test_equal_scores_are_not_normalised_into_sample_weights():
    for scores in equal_scores():
        assert torch.equal(sample_weights(scores[:, 0].abs(), 0, True, 0), scores[:, 0].abs())


def test_equal_returns_have_no_variance_to_explain():
    assert all(explained_variance(torch.zeros(len(scores)), scores[:, 0]).isnan() for scores in equal_scores())


def test_whitening_does_not_amplify_the_last_bit():
    for scores in equal_scores():
        values = torch.cat([scores[:, 0], scores[0].nextafter(torch.zeros(1))])

        assert not whiten(values, values).any()

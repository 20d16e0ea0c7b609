from math import nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from hf_rlft.objectives.advantages import constrained_advantages, group_z_scores, sample_weights
from hf_rlft.objectives.duals import relative_violations, update_multipliers

columns = st.lists(st.integers(-50, 50) | st.just(nan), min_size=8, max_size=8).map(
    lambda values: tensor(values, dtype=torch.float64)[:, None]
)


@pytest.mark.parametrize(
    ("scores", "clip", "normalize", "expected"),
    [
        ([2, nan, -1, 9], 5, False, [2, 1, 0.05, 5]),
        ([2, nan, -1, 9], 5, True, [0.1155, 0.05, 0.05, 1.5011]),
        ([2, nan, -1, 9], 0, False, [2, 1, 0.05, 9]),
        ([3.0, 3.0], 5, True, [3.0, 3.0]),
    ],
)
def test_sample_weights_are_clipped_normalised_and_floored(scores, clip, normalize, expected):
    assert_close(sample_weights(tensor(scores), clip, normalize, 0.05), tensor(expected), atol=1e-4, rtol=0)


def test_a_missing_score_neither_helps_nor_hurts_its_row():
    scores = tensor([1.0, 2, 3, nan, nan, 7, nan, nan, 0.1, 0.1, 0.1, 0.1])[:, None]

    assert_close(group_z_scores(scores, 4)[:, 0], tensor([-1.0, 0, 1, 0, *[0] * 8]))


@given(columns, st.sampled_from([1e-9, 1e-3, 1e6]), st.integers(-20, 20))
def test_advantages_and_violations_do_not_depend_on_the_unit(costs, unit, limit):
    limits = tensor([limit], dtype=torch.float64)

    assert_close(group_z_scores(costs * unit, 4), group_z_scores(costs, 4))
    scaled = relative_violations(costs * unit, (costs * unit).square(), limits * unit)
    assert_close(scaled, relative_violations(costs, costs.square(), limits), equal_nan=True)


def test_a_rare_cost_at_its_limit_does_not_move_the_integral():
    # One row in eight fails in every fifth batch: 1/40 in all.
    means = tensor([0, 0, 0, 0, 1 / 8])[:, None]

    latest, smoothed = relative_violations(means, means * (1 - means), tensor([1 / 40]))

    assert latest > 0.5
    assert_close(smoothed, torch.zeros(1))


def test_a_multiplier_still_counts_under_a_flat_reward():
    def advantage(multiplier):
        return constrained_advantages(torch.zeros(1), torch.ones(1, 1), tensor([multiplier])).item()

    assert [advantage(0.0), advantage(1.0), advantage(3.0)] == [0, -0.5, -0.75]


def test_multiplier_rises_only_while_its_limit_is_broken():
    # Columns: over the limit, far under it, never applied.
    violations, before = tensor([0.2, -0.1, nan]), tensor([1.0, 0.1, 0.5])

    after, _ = update_multipliers(before, before, 2 * violations, 0 * violations, caps=torch.full((3,), 9.0))

    # 1 + 2 × 0.2; 0.1 − 0.2 stops at zero; unchanged.
    assert_close(after, tensor([1.4, 0.0, 0.5]))


def test_damping_follows_the_violation_without_being_remembered_and_the_cap_holds():
    integrals, ones = tensor([1.0, 2.9]), torch.ones(2)

    multipliers, integrals = update_multipliers(integrals, integrals, 0.2 * ones, ones, caps=3 * ones)

    assert_close(integrals, tensor([1.2, 3.0]))
    assert_close(multipliers, tensor([2.2, 3.0]))

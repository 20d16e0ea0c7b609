from math import nan

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hf_rlft.objectives.advantages import component_advantages, self_critical_advantages

T = torch.tensor


def test_each_component_is_normalised_its_own_way_and_then_weighted():
    # Two groups of two. Deviations are ∓1 and ∓7, and the batch's population std is 5.
    rewards = T([-1.0, 1, -7, 7])[:, None].repeat(1, 3)
    kinds = ["group", "batch", "none"]

    alone = [component_advantages(rewards, weights, kinds, 2) for weights in torch.eye(3)]

    assert_close(torch.stack(alone), T([[-1, 1, -1, 1], [-0.2, 0.2, -1.4, 1.4], [-1, 1, -7, 7]]))
    assert_close(component_advantages(rewards, T([2.0, 5, 0]), kinds, 2), T([-3.0, 3, -9, 9]))


def test_a_component_that_agrees_or_does_not_apply_adds_nothing():
    rewards = T([[1.0, nan], [1, 2], [1, 4]])

    assert_close(component_advantages(rewards, torch.ones(2), ["group", "group"], 3), T([0.0, -1, 1]))


def test_the_greedy_baseline_carries_no_costs():
    advantages = self_critical_advantages(T([0.5, 0.5]), T([0.4, 0.4]), T([[0.2, 0.1], [nan, 0.1]]), T([0.3, 0.2]))

    assert_close(advantages, T([0.02, 0.08]))


@given(st.floats(-100, 100, width=32), st.integers(2, 9))
def test_rounding_gives_a_group_that_agrees_no_advantage(reward, size):
    assert component_advantages(torch.full((size, 1), reward), torch.ones(1), ["group"], size).abs().max() < 1e-6

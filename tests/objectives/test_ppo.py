import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hf_rlft.objectives.ppo import (
    clipped_policy_loss,
    clipped_value_loss,
    explained_variance,
    generalized_advantages,
    whiten,
)

T = torch.tensor


def test_gae_by_hand_and_padding_is_ignored():
    rewards, values = T([[1.0, 0, 2], [3, 9, 9]]), T([[0.5, 1, 1], [1, 9, 9]])

    advantages, returns = generalized_advantages(rewards, values, T([[1, 1, 1], [1, 0, 0]]), gamma=0.5, lam=0.5)

    # Errors: 1 + 0.5 − 0.5, 0 + 0.5 − 1, 2 − 1. Each then gains a quarter of the next advantage.
    assert_close(advantages, T([[0.9375, -0.25, 1], [2, 0, 0]]))
    assert_close(returns, T([[1.4375, 0.75, 2], [3, 0, 0]]))


def test_an_episode_that_is_cut_short_goes_on_from_its_last_value():
    # A reward of 1 for ever is worth 1 / (1 − γ), and a critic that knows it has nothing to learn.
    rewards, values, mask = torch.ones(2, 3), torch.full((2, 3), 10.0), T([[1, 1, 0], [1, 1, 0]])

    advantages, _ = generalized_advantages(rewards, values, mask, 0.9, 0.95, last_values=T([10.0, 0.0]))

    assert_close(advantages, T([[0.0, 0, 0], [-9 * 0.9 * 0.95, -9, 0]]))


@given(st.lists(st.tuples(st.floats(-3, 3), st.floats(-3, 3)), min_size=1, max_size=8), st.floats(0, 1))
def test_at_lambda_one_returns_are_the_discounted_sums_whatever_the_values(steps, gamma):
    rewards, values = T(steps).T[:, None]

    _, returns = generalized_advantages(rewards, values, torch.ones_like(values), gamma, 1.0)

    expected = [sum(reward * gamma**k for k, (reward, _) in enumerate(steps[t:])) for t in range(len(steps))]
    assert_close(returns[0], T(expected), atol=1e-4, rtol=0)


def test_the_policy_gains_nothing_past_the_clip_but_can_lose():
    log_probs = T([1.5, 0.5, 1.5, 0.5, 1.1]).log().requires_grad_()

    losses = clipped_policy_loss(log_probs, torch.zeros(5), T([1.0, 1, -1, -1, 2]), clip=0.2)

    assert_close(losses, T([-1.2, -0.5, 1.5, 0.8, -2.2]))
    assert_close(torch.autograd.grad(losses.sum(), log_probs)[0], T([0, -0.5, 1.5, 0, -2.2]))


def test_a_value_gains_nothing_past_the_clip_but_can_lose():
    values, old, returns = T([0.9, -1.0, 0.1]), torch.zeros(3), torch.ones(3)

    assert_close(clipped_value_loss(values, old, returns, 0.2), T([0.32, 2.0, 0.405]))
    assert_close(clipped_value_loss(values, old, returns, None), T([0.005, 2.0, 0.405]))


def test_whitening_and_explained_variance():
    population = T([1.0, 5.0])

    assert_close(whiten(T([1.0, 7.0]), population), T([-1.0, 2.0]))
    assert_close(whiten(T([1.0, 7.0]), population, shift_mean=False), T([2.0, 5.0]))
    assert explained_variance(T([2.0, 4.0]), population) == pytest.approx(0.75)
    assert explained_variance(population, torch.ones(2)).isnan()

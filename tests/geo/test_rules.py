"""The grid, the rewards, the tasks and the baselines, against answers worked out apart from this code."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hf_rlft.errors import InputError
from hf_rlft.geo.data.atlas import Tasks, draw_tasks, episode_draws, fixed_tasks, grid_of
from hf_rlft.geo.evaluation import baselines
from hf_rlft.geo.evaluation.baselines import best_sweeps, blind, random_walk
from hf_rlft.geo.evaluation.metric import GeoMetrics
from hf_rlft.geo.evaluation.results import Outcomes
from hf_rlft.geo.rewards import Episodes, dense_reward, draw_actions, find_reward, sparse_reward
from hf_rlft.objectives.ppo import generalized_advantages
from hf_rlft.runs.results import summarize
from tests.geo import scenes

UP, RIGHT, DOWN, LEFT = range(4)
GRID = grid_of(5)


def scripted(starts, goals, actions, budget=10):
    actions = torch.tensor(actions)
    episodes = Episodes(GRID, budget, torch.tensor(starts), torch.tensor(goals))
    return episodes.play(lambda playing: actions[playing.active, playing.step])


def exact_success(policy, distances, budget=10, grid=GRID, repeats=1):
    """Play every pair, and weigh it by its chance."""
    starts, goals = (grid.distances > 0).nonzero().repeat(repeats, 1).T
    arrived = Episodes(grid, budget, starts, goals).play(policy).terminated.numpy()
    return (grid.pair_probabilities(distances)[starts, goals] * arrived).sum() / repeats


def test_the_pairs_at_each_distance():
    assert GRID.distances.flatten().bincount().tolist() == [25, 80, 124, 136, 120, 80, 40, 16, 4]


def test_legal_actions_and_labels():
    assert GRID.legal[0].tolist() == [False, True, True, False]
    labels = GRID.best_actions(torch.tensor([12, 12, 12]), torch.tensor([4, 22, 12]))
    assert labels.int().tolist() == [[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]]


@given(st.integers(2, 9), st.integers(0, 80), st.integers(0, 80))
def test_distances_and_labels_follow_the_grid_size(size, cell, goal):
    cell, goal = cell % size**2, goal % size**2
    down, right = goal // size - cell // size, goal % size - cell % size

    assert grid_of(size).distances[cell, goal] == abs(down) + abs(right)
    labels = grid_of(size).best_actions(torch.tensor(cell), torch.tensor(goal))
    assert labels.tolist() == [down < 0, right > 0, down > 0, right < 0]


def test_the_rewards_and_returns_of_a_known_episode():
    episodes = scripted([0], [6], [[RIGHT, LEFT, DOWN, RIGHT]])
    rewards = episodes.rewards(dense_reward)

    assert rewards.tolist() == [[1, -1, 1, 2, 0, 0, 0, 0, 0, 0]]
    assert episodes.rewards(sparse_reward)[0, :5].tolist() == [0, 0, 0, 2, 0]
    _, returns = generalized_advantages(rewards, torch.zeros(1, 10), episodes.mask, gamma=0.93, lam=1)
    assert_close(returns[0, :4], torch.tensor([2.543614, 1.6598, 2.86, 2]))
    metrics = GeoMetrics().compute(predictions=[*episodes.paths(), [3, 4]], references=[6, 9])
    assert metrics == {"success_ratio": 0.5, "steps": 4, "deviation": 2}


def test_a_step_towards_a_far_goal_earns_one_unless_it_is_a_revisit():
    assert scripted([0], [24], [[RIGHT, LEFT, RIGHT]], budget=3).rewards(dense_reward).tolist() == [[1, -1, -1]]


def test_arriving_with_the_last_move_is_not_running_out():
    episodes = scripted([0, 0, 0], [1, 2, 3], [[RIGHT, RIGHT]] * 3, budget=2)

    assert episodes.terminated.tolist() == [True, True, False]
    assert episodes.truncated.tolist() == [False, False, True]
    assert episodes.paths() == [[0, 1], [0, 1, 2], [0, 1, 2]]


def test_no_draw_picks_a_move_off_the_grid():
    for draw in (0.0, 0.5, np.nextafter(1, 0)):
        actions = draw_actions(GRID.legal / 3, torch.full((25,), draw, dtype=torch.float64))
        assert GRID.legal[torch.arange(25), actions].all()


@pytest.mark.parametrize(("distances", "words"), [([9], "1 to 8, but not 9"), ([0], "not 0"), ([], "empty")])
def test_a_distance_that_the_grid_cannot_hold_is_refused(distances, words):
    with pytest.raises(InputError, match=words):
        draw_tasks(scenes.atlas(), distances, torch.zeros(1, 2))


def test_training_draws_a_distance_and_then_a_pair():
    tasks = draw_tasks(scenes.atlas(), [1, 8], episode_draws(0, torch.arange(8000), 2))
    pairs = Counter(zip(tasks.starts.tolist(), tasks.goals.tolist(), strict=True))

    assert len(pairs) == 80 + 4 and set(tasks.areas.tolist()) == set(range(2 * 8 * 8))
    assert [pairs[pair] for pair in [(0, 24), (24, 0), (4, 20), (20, 4)]] == pytest.approx([1000] * 4, abs=100)


def test_an_episodes_draws_depend_on_its_number_alone():
    assert torch.equal(episode_draws(3, torch.tensor([7, 5]), 4), episode_draws(3, torch.arange(9), 4)[[7, 5]])


def test_fixed_tasks_give_each_image_every_pair_once():
    atlas = scenes.atlas()
    tasks, again = fixed_tasks(atlas, None, 1199, seed=0), fixed_tasks(atlas, None, 1199, seed=0)
    rows = torch.stack([atlas.images[tasks.areas], tasks.starts, tasks.goals], dim=1)

    assert len(rows.unique(dim=0)) == len(rows) == 1200 and (tasks.starts != tasks.goals).all()
    assert torch.equal(tasks.areas, again.areas) and torch.equal(tasks.goals, again.goals)


def test_the_random_walk_scores_what_its_markov_chain_gives():
    policy = random_walk(episode_draws(0, torch.arange(600 * 100), 10))
    starts, goals = (GRID.distances > 0).nonzero().repeat(100, 1).T
    arrived = Episodes(GRID, 10, starts, goals).play(policy).terminated.float()
    by_distance = [arrived[GRID.distances[starts, goals] == distance].mean().item() for distance in range(1, 9)]

    assert by_distance == pytest.approx([0.5658, 0.3835, 0.2178, 0.1446, 0.0736, 0.0544, 0.0220, 0.0177], abs=0.015)
    assert arrived.mean().item() == pytest.approx(0.2471, abs=0.005)
    assert exact_success(policy, None, budget=5, repeats=100) == pytest.approx(0.1468, abs=0.005)


@pytest.mark.parametrize(
    ("distances", "budget", "best"),
    [
        (None, 10, 10 / 24),
        (None, 5, 5 / 24),
        ([4, 5, 6, 7, 8], 10, 0.7967),
        ([1, 2, 3, 4, 5, 6, 7, 8], 10, 0.6039),
        ([1, 2, 3, 4], 10, 0.5878),
        ([4], 10, 0.8167),
        ([5], 10, 0.8),
    ],
)
def test_the_best_blind_sweep(distances, budget, best, caplog):
    assert exact_success(blind(distances), distances, budget) == pytest.approx(best, abs=5e-5)
    assert "too many sweeps" not in caplog.text


def test_the_best_sweep_for_the_papers_protocol_at_each_distance():
    scores = [exact_success(blind([4, 5, 6, 7, 8]), [distance]) for distance in range(4, 9)]

    assert scores == pytest.approx([0.4833, 0.6, 0.9, 1, 1], abs=5e-5)


def test_the_sweep_is_the_best_of_all_action_sequences_on_another_grid():
    grid, chances = grid_of(4), grid_of(4).pair_probabilities([2, 5])
    ways, best = grid.neighbours.tolist(), 0.0
    for start in range(16):
        walks = (itertools.accumulate(way, lambda at, to: ways[at][to], initial=start) for way in np.ndindex((4,) * 4))
        best += max(chances[start, list(set(walk))].sum() for walk in walks)

    assert exact_success(blind([2, 5]), [2, 5], budget=4, grid=grid) == pytest.approx(best)


def test_a_search_for_sweeps_that_is_cut_short_says_so(monkeypatch, caplog):
    monkeypatch.setattr(baselines, "_SEARCH_LIMIT", 1)

    sweeps = best_sweeps.__wrapped__(7, 14, (5, 9))

    assert (grid_of(7).distances[sweeps[:, :-1], sweeps[:, 1:]] == 1).all() and "too many sweeps" in caplog.text


def outcomes(paths, goals, areas):
    starts = torch.tensor([path[0] for path in paths])
    return Outcomes(scenes.atlas(), Tasks(torch.tensor(areas), starts, torch.tensor(goals)), paths)


def test_steps_and_deviation_count_only_successes_by_distance():
    played = outcomes([[0, 1, 0, 5, 6], [0, 1, 2], [0, 1], [0, 5]], goals=[6, 2, 1, 24], areas=[0, 0, 64, 64])

    measures = {name: (measure.value, measure.episodes) for name, measure in played.measures(True).items()}

    assert measures["success_ratio"] == (0.75, 4) and measures["steps"] == (7 / 3, 3)
    assert measures["steps_distance_2"] == (3, 2) and measures["deviation_distance_2"] == (1, 2)
    assert measures["success_ratio_distance_8"] == (0, 1) and "steps_distance_8" not in measures


def test_the_interval_resamples_images_and_not_episodes():
    played = outcomes([[0, 1]] * 200, goals=[1] * 100 + [2] * 100, areas=[0] * 100 + [64] * 100)

    cell = summarize(played.measures())["success_ratio"]

    assert cell["value"] == 0.5 and cell["low"] < 0.05 and cell["high"] > 0.95


def lingering(before, after, revisited):
    return -after.float()


def test_a_users_reward_is_found_and_tried():
    reward = find_reward("tests.geo.test_rules:lingering")

    assert scripted([0], [2], [[RIGHT, RIGHT]], budget=2).rewards(reward).tolist() == [[-1, 0]]
    with pytest.raises(InputError, match="Did you mean 'sparse'"):
        find_reward("spares")
    with pytest.raises(InputError, match="`before`, `after` and `revisited`"):
        find_reward("math:sqrt")

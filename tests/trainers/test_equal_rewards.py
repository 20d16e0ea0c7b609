"""A group whose rewards agree has advantages of exactly zero, whatever the other groups hold."""

import pytest
import torch

from hf_rlft import Cost, GRPOTrainer, PPOTrainer
from tests.trainers.setups import logged, make_trainer

ONE_BATCH = {"num_generations": 8, "per_device_train_batch_size": 16, "max_steps": 1, "max_completion_length": 2}


def advantages(folder, columns, settings, kind=GRPOTrainer, **arguments):
    class Noting(kind):
        def compute_advantages(self, *args):
            self.noted = super().compute_advantages(*args)
            return self.noted

    rewards = [lambda column=column, **_: column for column in columns]
    (trainer := make_trainer(folder, ONE_BATCH | settings, Noting, reward_funcs=rewards, **arguments)).train()
    return trainer.noted, trainer


@pytest.mark.parametrize(
    "settings",
    [{"scale_rewards": kind} for kind in ("group", "batch", "none")]
    + [{"multi_objective_aggregation": "normalize_then_sum"}],
    ids=str,
)
def test_equal_rewards_have_no_advantage_beside_a_group_that_differs(settings, tmp_path):
    columns = [[1000.1] * 7 + [None, *range(8)], [0.35] * 7 + [None] + [0.35] * 8]
    cost = Cost(lambda **_: [0.35] * 16, limit=0.1, initial_multiplier=1)

    found, _ = advantages(tmp_path, columns, settings, costs=cost)

    assert not found[:8].any() and (found[8:].diff() > 0).all()


def test_totals_that_differ_only_by_rounding_are_equal_and_are_logged_so(tmp_path):
    columns = [[0.35] * 8 + [0.1, 0.7] * 4, [0.0] * 8 + [0.8, 0.2] * 4]

    found, trainer = advantages(tmp_path, columns, {})

    assert not found.any() and logged(trainer, "frac_reward_zero_std") == [1]


def test_ppo_gives_an_unscored_row_exactly_the_reward_of_the_others(tmp_path):
    settings = {"lam": 1.0, "kl_coef": 0.0, "whiten_advantages": False}

    found, _ = advantages(tmp_path, [[None] + [1000.1] * 15], settings, PPOTrainer)

    assert found[:, 0].tolist() == [torch.tensor(1000.1).item()] * 16


def test_rewards_that_a_subclass_reshapes_are_the_ones_trained_on(tmp_path):
    class Negating(GRPOTrainer):
        def _calculate_rewards(self, *args):
            return -super()._calculate_rewards(*args)

    found, _ = advantages(tmp_path, [[0, 1] * 8], {"scale_rewards": "none"}, Negating)

    assert found.tolist() == [0.5, -0.5] * 8

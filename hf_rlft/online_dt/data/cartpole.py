"""The demo's data: CartPole, played by a controller with a flaw."""

from typing import Any

import numpy as np
from datasets import DatasetDict

from hf_rlft.online_dt.acting import Act
from hf_rlft.online_dt.data.config import EpisodeDataConfig
from hf_rlft.online_dt.data.recording import recorded
from hf_rlft.online_dt.data.rows import to_data
from hf_rlft.online_dt.environments import Environment

CARTPOLE = "drifting_cartpole"
_EPISODES = 100
# On the pole's angle and its rate. The controller never looks at the cart.
_GAINS = np.array([0.0, 0.0, 20.0, 3.0])
# It holds the pole this far from upright, so the cart speeds up and leaves the track, with or without the noise.
_LEAN = 0.12


def drifting_cartpole() -> DatasetDict:
    environment = Environment.describe("CartPole-v1")
    episodes = recorded(environment, _drifting, _EPISODES, at_once=_EPISODES)
    return to_data(episodes, environment, CARTPOLE, False, EpisodeDataConfig()).splits


def _drifting(seeds: range) -> Act:
    generator = np.random.default_rng(seeds[0]).spawn(1)[0]

    def act(rows: list[int], observations: Any, states: np.ndarray, rewards: Any) -> np.ndarray:
        pushes = states @ _GAINS - _GAINS[2] * _LEAN + generator.logistic(size=len(rows))
        return (pushes > 0).astype(np.float32)[:, None]

    return act

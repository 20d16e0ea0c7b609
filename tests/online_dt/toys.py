"""Tiny environments, episodes, models and recipes."""

import copy
from functools import cache

import gymnasium
import h5py
import numpy as np
import torch
import yaml
from gymnasium import spaces

from hf_rlft.online_dt.data.dataset import EpisodeDataConfig, to_data
from hf_rlft.online_dt.modeling import OnlineDT, OnlineDTConfig
from hf_rlft.online_dt.rewards.environment import Environment
from hf_rlft.online_dt.rewards.episodes import Episode
from hf_rlft.runs.processes import device_defaults

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "dropout": 0, "context_length": 3}
_STAGE = {"max_steps": 5, "logging_steps": 2, "save_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 0.01}
_VALIDATING = {"eval_strategy": "steps", "eval_steps": 3, "validation_episodes": 2}
_ROUNDS = {"replay_size": 3, "episodes_per_round": 2, "updates_per_round": 2, "per_device_eval_batch_size": 1}
TINY_RECIPE = {
    "system": "online_dt",
    "stages": {
        "offline": {**_STAGE, **SIZES},
        # Its checkpoint falls in the middle of a round.
        "online": {**_STAGE, **_VALIDATING, **_ROUNDS, "load_best_model_at_end": False},
    },
    "evaluation": {"episodes": 3, "batch_size": 2},
}


class Counting(gymnasium.Env):
    """Pays 1, 2, 3 and so on. It ends after `seed % 4 + 2` steps, unless the time limit of 4 comes first."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(np.float32([-2, 0]), np.float32([2, 10]))

    def reset(self, *, seed=None, options=None):
        self.steps, self.length = 0, seed % 4 + 2
        return np.float32([0, self.length]), {}

    def step(self, action):
        assert self.action_space.contains(action) and self.steps < min(self.length, 4)
        self.steps += 1
        return np.float32([self.steps, self.length]), self.steps, self.steps == self.length, False, {}


class Matching(gymnasium.Env):
    """Pays 1 for naming the cue, which is 1, 2 or 3."""

    action_space = spaces.Discrete(3, start=1)
    # Not in sorted order.
    observation_space = spaces.Dict([("noise", spaces.Box(0, 1, (2, 1))), ("cue", action_space)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(action == self.cue)
        return self._show(), reward, False, False, {}

    def _show(self):
        self.cue = int(self.np_random.integers(1, 4))
        return {"noise": self.np_random.random((2, 1), np.float32), "cue": self.cue}


class Dial(gymnasium.Env):
    """Pays the action itself, once."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), float(action[0]), True, False, {}


for _kind in (Counting, Matching, Dial):
    gymnasium.register(f"{_kind.__name__}-v0", f"{__name__}:{_kind.__name__}", max_episode_steps=4)


@cache
def environment(name="Counting-v0"):
    return Environment.describe(name)


def episode(*rewards):
    """One of Counting's shapes, whose first state and first action are random."""
    generator = np.random.default_rng(len(rewards))
    states, actions = generator.random((2, len(rewards), 2), np.float32)
    return Episode(states, actions, np.float32(rewards))


def split(episodes, name="Counting-v0"):
    return to_data(episodes, environment(name), name, False, EpisodeDataConfig(held_out_episodes=1)).splits["train"]


def model(name="Counting-v0", **settings):
    torch.manual_seed(0)
    settings = {**SIZES, "eval_context_length": 2, "return_scale": 0.1, "eval_rtg": 10, **settings}
    return OnlineDT(OnlineDTConfig(environment=environment(name).to_json(), **settings)).eval()


def arguments(kind, folder, on_cpu=True, **settings):
    device = {"use_cpu": True} if on_cpu else device_defaults(wants_cpu=False)
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "lr_scheduler_type": "constant"}
    return kind(str(folder), **{**_STAGE, **quiet, **device, **settings})


def write_d4rl(path, rows=9, env_id="Counting-v0", **changes):
    """Episodes of 3, 2 and 4 steps. An array that is `None` is left out."""
    steps = np.arange(rows, dtype=np.float32)
    arrays = {"observations": np.stack([steps, -steps], axis=1), "actions": np.ones((rows, 2)), "rewards": steps}
    arrays |= {"terminals": steps == 2, "timeouts": steps == 4}
    with h5py.File(path, "w") as file:
        for name, values in (arrays | changes).items():
            if values is not None:
                file[name] = values
        if env_id:
            file.attrs["env_id"] = env_id
    return path


def write_recipe(folder, data, **stages):
    recipe = copy.deepcopy(TINY_RECIPE) | {"data": str(data), "prepare": {"held_out_episodes": 20}}
    recipe["stages"] = stages or recipe["stages"]
    (path := folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    return str(path)

"""Recording episodes from an environment."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hf_rlft.errors import InputError
from hf_rlft.online_dt.acting import Act, Actor, run_episodes
from hf_rlft.online_dt.data.config import EpisodeDataConfig
from hf_rlft.online_dt.data.rows import to_data
from hf_rlft.online_dt.environments import Environment
from hf_rlft.online_dt.episodes import Episode
from hf_rlft.online_dt.modeling.saving import load_policy
from hf_rlft.online_dt.spaces import Spaces
from hf_rlft.runs.folder import find_model
from hf_rlft.runs.system import Data
from hf_rlft.runs.user_code import import_function, require_trust

# Takes the seeds of some episodes, and returns what acts in them.
Behaviour = Callable[[range], Act]


def record(env_id: str, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    """Play `config.episodes` episodes, from the reset seeds 0, 1, 2 and so on."""
    environment = config.environment(env_id, env_id)
    behaviour, at_once = _behaviour(config.policy, environment)
    return to_data(
        recorded(environment, behaviour, config.episodes, at_once), environment, env_id, skip_invalid, config
    )


def recorded(environment: Environment, behaviour: Behaviour, count: int, at_once: int) -> Iterator[Episode]:
    for start in range(0, count, at_once):
        seeds = range(start, min(start + at_once, count))
        yield from run_episodes(environment, seeds, behaviour(seeds))


def _behaviour(policy: str, environment: Environment) -> tuple[Behaviour, int]:
    """Also returns how many episodes it can play at once."""
    if policy == "random":
        return lambda seeds: _at_random(environment.spaces, seeds), 16
    if ":" in policy and not policy[1:].startswith((":\\", ":/")):
        require_trust(policy)
        act = _by_function(import_function(policy), policy, environment.spaces)
        # One at a time, since a user's function may keep a state.
        return lambda seeds: act, 1
    saved = find_model(policy)
    model = load_policy(saved.folder) if saved.system == "online_dt" else None
    if model is None or model.environment.spaces != environment.spaces:
        raise InputError(
            f"prepare.policy: {policy} cannot act in {environment.id}. Name a model that was trained there."
        )
    return lambda seeds: Actor(model, len(seeds), model.config.eval_rtg, seeds), 16


def _at_random(spaces: Spaces, seeds: range) -> Act:
    generators = [np.random.default_rng(seed).spawn(1)[0] for seed in seeds]
    low, high = np.array(spaces.action.low), np.array(spaces.action.high) + spaces.action.discrete

    def act(rows: list[int], *seen: Any) -> np.ndarray:
        draws = np.array([generators[row].uniform(low, high) for row in rows])
        return (np.floor(draws) if spaces.action.discrete else draws).astype(np.float32)

    return act


def _by_function(function: Callable[[Any], Any], name: str, spaces: Spaces) -> Act:
    def act(rows: list[int], observations: list[Any], *seen: Any) -> np.ndarray:
        chosen = [function(observation) for observation in observations]
        try:
            actions = spaces.action.rows(chosen, "its action")
            if spaces.action.discrete:
                spaces.action.one_hot(actions, "its action")
            elif not np.isfinite(actions).all():
                raise InputError("its action is NaN or infinite")
        except InputError as error:
            raise InputError(f"prepare.policy, {name}: {error}. Return an action of the environment.") from None
        # What is stored is what the environment is given.
        return actions.clip(spaces.action.low, spaces.action.high).astype(np.float32)

    return act

"""Checking that an environment begins as the logged episodes do. Equal spaces do not show that it is the same world."""

import logging
from collections.abc import Sequence

import numpy as np

from hf_rlft.online_dt.rewards.environment import Environment
from hf_rlft.online_dt.rewards.episodes import Episode

logger = logging.getLogger(__name__)

# Enough for a body that is dropped at the start to land.
STEPS = 10
MOST_EPISODES, _FEWEST_EPISODES, _PROBES = 200, 10, 8
_ROUNDING = 1e-4


def unlike_columns(environment: Environment, logged: Sequence[Episode]) -> list[int]:
    """Replay some episodes' first actions, and return the columns that leave the data's range, if any do every time."""
    seen = np.concatenate([episode.states[:STEPS] for episode in logged])
    low, high = seen.min(axis=0), seen.max(axis=0)
    margin, strayed = (high - low) / 2 + _ROUNDING, []
    with environment.make() as env:
        for seed, episode in enumerate(logged[:_PROBES]):
            observations = [env.reset(seed=seed)[0]]
            for action in episode.actions[: min(STEPS, len(episode)) - 1]:
                observation, _, ended, truncated, _ = env.step(environment.spaces.to_action(action.copy()))
                if ended or truncated:
                    break
                observations.append(observation)
            states = environment.spaces.states(observations)
            strayed.append(((states < low - margin) | (states > high + margin)).any(axis=0))
    # Not always the same ones: a walker lands on any of its feet.
    return np.flatnonzero(np.any(strayed, axis=0)).tolist() if np.any(strayed, axis=1).all() else []


def warn_if_unlike(environment: Environment, logged: Sequence[Episode], source: object) -> None:
    # A user's own object may be a real machine, which reading data must not move.
    if environment.source is not None or len(logged) < _FEWEST_EPISODES:
        return
    if columns := unlike_columns(environment, logged):
        logger.warning(
            "%s does not begin as the episodes of %s do: in its first %d steps, %d of the state's columns (%s) leave "
            "the data's range. A policy would be trained in one world and play in another. Check `prepare.env_id` and "
            "`prepare.env_kwargs`.",
            *(environment.id, source, STEPS, len(columns)),
            ", ".join([*map(str, columns[:8]), *["…"] * (len(columns) > 8)]),
        )

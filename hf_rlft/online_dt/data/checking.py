"""From an episode as any source holds it, to one that fits its environment."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hf_rlft.errors import InputError
from hf_rlft.online_dt.data.config import EpisodeDataConfig
from hf_rlft.online_dt.environments import Environment
from hf_rlft.online_dt.episodes import Episode
from hf_rlft.online_dt.spaces import Part

_REWARD = Part((), (), discrete=False)
# Of an action's range: more than rounding can explain.
_TOLERANCE = 1e-3


@dataclass
class Logged:
    """An episode as it was read.

    Attributes:
        place: Where a message sends its reader.
        observations: One for each step, and perhaps the one after the last.
    """

    place: str
    observations: Any
    actions: Any
    rewards: Any
    terminated: bool = False
    seed: int | None = None


class Checker:
    """Checks episodes as they stream past, and keeps a line in `left_out` about whatever it does not pass on."""

    def __init__(self, environment: Environment, config: EpisodeDataConfig, skip_invalid: bool) -> None:
        self.environment, self.config, self.skip_invalid = environment, config, skip_invalid
        self.left_out: list[str] = []

    def __call__(self, episodes: Iterable[Logged | Episode | InputError]) -> Iterator[Episode]:
        counts: Counter[str] = Counter()
        for episode in episodes:
            if not isinstance(episode, Episode):
                try:
                    if isinstance(episode, InputError):
                        raise episode
                    episode = self._fit(episode)
                except InputError as error:
                    if not self.skip_invalid:
                        raise InputError(f"{error} To go on without such episodes, add `--skip_invalid`.") from None
                    self.left_out.append(str(error))
                    continue
            if self.config.end_at_success and (successes := np.flatnonzero(episode.rewards > 0)).size:
                end = int(successes[0]) + 1
                counts["steps after an episode's first success (`end_at_success`)"] += len(episode) - end
                cut = {name: getattr(episode, name)[:end] for name in ("states", "actions", "rewards")}
                episode = replace(episode, terminated=True, **cut)
            if len(episode) < self.config.min_episode_length:
                counts["episodes that are shorter than `min_episode_length`"] += 1
            else:
                yield episode
        self.left_out += [f"{count} {what}." for what, count in counts.items() if count]

    def _fit(self, logged: Logged) -> Episode:
        spaces = self.environment.spaces
        try:
            if np.size(logged.rewards) == 0:
                raise ValueError
            rewards = _REWARD.rows(logged.rewards, "`rewards`")[:, 0]
            states, actions = spaces.states(logged.observations), spaces.action.rows(logged.actions, "`actions`")
        except InputError as error:
            advice = f"Is {self.environment.id} the right one? `prepare.env_id` and `prepare.env_kwargs` choose it."
            raise InputError(f"{logged.place}: {error}. {advice}") from None
        except ValueError:
            raise InputError(f"{logged.place}: `rewards` must be a number for each of one or more steps.") from None
        if len(actions) != len(rewards) or len(states) - len(rewards) not in (0, 1):
            raise InputError(
                f"{logged.place}: has {len(states)} observations, {len(actions)} actions and {len(rewards)} rewards. "
                "Give one of each for every step."
            )
        episode = Episode(states[: len(rewards)], actions, rewards, logged.terminated, logged.seed)
        require_finite(episode, logged.place)
        return replace(episode, actions=self._within_bounds(actions, logged.place))

    def _within_bounds(self, actions: np.ndarray, place: str) -> np.ndarray:
        space = self.environment.spaces.action
        low, high = np.array(space.low, np.float32), np.array(space.high, np.float32)
        clipped = actions.clip(low, high)
        if space.discrete:
            wrong, advice = clipped.round() != actions, "Use whole numbers in that range."
        else:
            wrong = (abs(clipped - actions) > _TOLERANCE * (high - low)) & (not self.config.clip_actions)
            advice = "If the environment clipped it, set `prepare.clip_actions`."
        if wrong.any():
            step = int(wrong.any(axis=1).argmax())
            raise InputError(
                f"{place}: the action of step {step} is {actions[step]}, but {self.environment.id} takes {low} to "
                f"{high}. {advice}"
            )
        return clipped


def require_finite(episode: Episode, place: str) -> None:
    for name, values in {
        "observations": episode.states,
        "actions": episode.actions,
        "rewards": episode.rewards,
    }.items():
        if not np.isfinite(values).all():
            step = np.argwhere(~np.isfinite(values))[0, 0]
            raise InputError(f"{place}: `{name}` is NaN or infinite at step {step}. Mend or remove the episode.")

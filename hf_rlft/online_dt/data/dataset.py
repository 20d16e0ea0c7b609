"""From episodes as any source holds them, to splits whose episodes fit their environment."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from typing import Any

import numpy as np
from datasets import DatasetDict

from hf_rlft.data.streaming import stream_to_dataset
from hf_rlft.errors import InputError
from hf_rlft.online_dt.data.first_steps import MOST_EPISODES, STEPS, warn_if_unlike
from hf_rlft.online_dt.rewards.environment import Environment, Part
from hf_rlft.online_dt.rewards.episodes import ARRAYS, COLUMNS, FIRST_HELD_OUT, Episode
from hf_rlft.runs.keys import key
from hf_rlft.runs.processes import track
from hf_rlft.runs.system import Data

_REWARD = Part((), (), discrete=False)
# Of an action's range: more than rounding can explain.
_TOLERANCE = 1e-3


@dataclass
class EpisodeDataConfig:
    """The keys of a recipe's `prepare`, and the options of `load_data`. Prepared data and models carry the environment.

    In a D4RL file, an episode ends at `terminals` or `timeouts`, or where `next_observations` is not the next row. With
    no `timeouts`, it also ends at the time limit. An unfinished last episode is kept, and `infos` and `metadata` are
    not read. A Minari id is looked for under `MINARI_DATASETS_PATH` and then downloaded. A local dataset is never
    replaced, and the entry points and wrappers that it names are never imported. A table's row may have one more
    observation than actions. An episode that does not fit the spaces, or that holds NaN, is an error unless
    `skip_invalid` is set.
    """

    env_id: str | None = key(None, "This Gymnasium id names the environment, in place of the id in the data.")
    env_kwargs: dict[str, Any] = key({}, "The environment gets these arguments, on top of those in the data.")
    max_episode_steps: int | None = key(None, "This time limit replaces that of the data or environment.", least=1)
    reference_scores: tuple[float, float] | None = key(None, "These returns count as 0 and 100, in place of D4RL's.")
    held_out_episodes: int = key(100, "The validation and test splits each hold this many reset seeds.", least=1)
    clip_actions: bool = key(False, "If true, actions outside the space are clipped. Otherwise they are refused.")
    min_episode_length: int = key(1, "Episodes with fewer steps than this are left out.", least=1)
    end_at_success: bool = key(False, "If true, an episode ends at its first positive reward, as AntMaze's should.")
    hub_config: str | None = key(None, "This names the configuration of a Hub dataset that has several.")
    episodes: int = key(100, "This many episodes are recorded, if the source is an environment.", least=1)
    policy: str = key("random", "Recorded actions come from `random`, a model, or `module:function` of an observation.")

    def __post_init__(self) -> None:
        if self.reference_scores and self.reference_scores[0] >= self.reference_scores[1]:
            raise ValueError("`reference_scores` must be a low return and then a higher one.")

    def environment(
        self,
        source: object,
        id: Any = None,
        kwargs: dict[str, Any] | None = None,
        max_episode_steps: int | None = None,
        reference_scores: tuple[float, float] | None = None,
    ) -> Environment:
        """Lay these settings over what a source says of its environment."""
        if not (chosen := self.env_id or id):
            raise InputError(
                f"{source} does not name its environment. Name it, as in `--prepare.env_id Hopper-v5` "
                "(`--env_id` for `hf-rlft prepare`, and `env=` for `load_data`)."
            )
        if id and str(chosen).rpartition(":")[2] != str(id).rpartition(":")[2]:
            kwargs = max_episode_steps = reference_scores = None
        limit, scores = self.max_episode_steps or max_episode_steps, self.reference_scores or reference_scores
        return Environment.describe(chosen, (kwargs or {}) | self.env_kwargs, limit, scores)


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


def to_data(
    episodes: Iterable[Logged | Episode | InputError],
    environment: Environment,
    source: object,
    skip_invalid: bool,
    config: EpisodeDataConfig,
    is_recorded: bool = False,
) -> Data:
    checker, description, used = _Checker(environment, config, skip_invalid), environment.to_json(), set()
    beginnings: list[Episode] = []

    def rows(episodes: Iterable[Episode]) -> Iterator[dict[str, Any]]:
        for episode in episodes:
            used.add(episode.seed)
            if len(episode) and len(beginnings) < MOST_EPISODES:
                beginnings.append(Episode(*(getattr(episode, name)[:STEPS].copy() for name in ARRAYS)))
            arrays = {name: getattr(episode, name).ravel() for name in ARRAYS}
            yield vars(episode) | arrays | {"environment": description}

    checked = checker(track(episodes, "Episodes"))
    if (first := next(checked, None)) is None:
        raise InputError(f"{source} has no episode to learn from. {' '.join(checker.left_out[:1])}".strip())
    splits, empty = {"train": stream_to_dataset(rows(chain([first], checked)), COLUMNS)}, np.zeros(0, np.float32)
    if not is_recorded:
        warn_if_unlike(environment, beginnings, source)
    for name, start in FIRST_HELD_OUT.items():
        seeds = islice((seed for seed in count(start) if seed not in used), config.held_out_episodes)
        splits[name] = stream_to_dataset(rows(Episode(empty, empty, empty, seed=seed) for seed in seeds), COLUMNS)
    for split in splits.values():
        split.environment = environment
    return Data(DatasetDict(splits), checker.left_out)


class _Checker:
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
                cut = {name: getattr(episode, name)[:end] for name in ARRAYS}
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
        episode.require_finite(logged.place)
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

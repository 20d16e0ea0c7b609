"""The settings for reading and recording episodes."""

from dataclasses import dataclass
from typing import Any

from hf_rlft.errors import InputError
from hf_rlft.online_dt.environments import Environment
from hf_rlft.runs.keys import key


@dataclass
class EpisodeDataConfig:
    env_id: str | None = key(None, "A Gymnasium id. By default, the one that the data names.")
    env_kwargs: dict[str, Any] = key({}, "Arguments of the environment, over the data's own.")
    max_episode_steps: int | None = key(None, "The time limit. By default, the data's or the environment's.")
    reference_scores: tuple[float, float] | None = key(None, "Returns that count as 0 and 100. By default, D4RL's.")
    held_out_episodes: int = key(100, "Reset seeds in the validation split, and in the test split.", least=1)
    clip_actions: bool = key(False, "Whether to clip actions that lie outside the space, and not refuse them.")
    min_episode_length: int = key(1, "Shorter episodes are left out.", least=1)
    end_at_success: bool = key(False, "Whether an episode ends at its first positive reward, as AntMaze's should.")
    hub_config: str | None = key(None, "The configuration of a Hub dataset that has several.")
    episodes: int = key(100, "How many to record, where the source is an environment.", least=1)
    policy: str = key("random", "What acts in them: `random`, a model, or `module:function` of an observation.")

    def __post_init__(self) -> None:
        if self.max_episode_steps is not None and self.max_episode_steps < 1:
            raise ValueError(f"`max_episode_steps` must be at least 1, but is {self.max_episode_steps}.")
        if self.reference_scores and self.reference_scores[0] >= self.reference_scores[1]:
            raise ValueError("`reference_scores` must be a low return and then a higher one.")

    def environment(
        self,
        source: object,
        id: str | None = None,
        kwargs: dict[str, Any] | None = None,
        max_episode_steps: int | None = None,
        reference_scores: tuple[float, float] | None = None,
    ) -> Environment:
        """Lay these settings over what a source says of its environment."""
        if not (chosen := self.env_id or id):
            raise InputError(
                f"{source} does not name its environment. Name it, as in `--prepare.env_id Hopper-v5` "
                "(`--env_id` for `hf-rlft prepare`)."
            )
        if id and chosen.rpartition(":")[2] != id.rpartition(":")[2]:
            kwargs = max_episode_steps = reference_scores = None
        limit, scores = self.max_episode_steps or max_episode_steps, self.reference_scores or reference_scores
        return Environment.describe(chosen, (kwargs or {}) | self.env_kwargs, limit, scores)

"""The keys of a geo recipe, beside those of transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hf_rlft.geo.grid import check_distances
from hf_rlft.geo.rewards import find_reward
from hf_rlft.runs.keys import HIGHER, LOWER, BestCheckpointKeys, keeping_the_best, key
from hf_rlft.runs.user_scores import UserScoreKeys

_PAPER_DISTANCES = [4, 5, 6, 7, 8]


@dataclass
class EpisodeKeys(BestCheckpointKeys):
    """What both stages share. A batch size counts episodes."""

    distances: list[int] | None = key(None, "Draw one of these, then a pair that far apart. Unset: a uniform goal.")
    validation_distances: list[int] | None = key(None, "By default, `distances`.")
    validation_episodes: int = key(2400, "Fixed start-goal pairs, rounded up to as many for each image.", least=1)
    logged_trajectories: int = key(32, "Episodes written to a file at each validation.", least=0)
    max_steps: int = key(1000, "Optimiser steps. Episodes are drawn afresh, so there are no epochs.", least=1)
    per_device_train_batch_size: int = key(128, "Episodes in one pass.", least=1)
    per_device_eval_batch_size: int = key(1024, "Episodes played at once.", least=1)

    def __post_init__(self: Any) -> None:
        if self.num_train_epochs != TrainingArguments.num_train_epochs or "epoch" in self.strategies:
            raise ValueError("episodes are drawn afresh, so there are no epochs. Use `max_steps` and `steps`.")
        if self.gradient_checkpointing or self.activation_checkpointing or self.auto_find_batch_size:
            raise ValueError(
                "checkpointing activations and `auto_find_batch_size` are not supported. Use accumulation."
            )
        self.remove_unused_columns, self.prediction_loss_only = False, True
        # An example is only an episode's number, so there is nothing to shuffle.
        self.train_sampling_strategy = "sequential"
        if self.validation_distances is None:
            self.validation_distances = self.distances
        with keeping_the_best(self, self.validation_metrics):
            super().__post_init__()  # type: ignore[misc]

    @property
    def strategies(self: Any) -> tuple[str, ...]:
        return self.eval_strategy, self.save_strategy, self.logging_strategy


@dataclass
class GASPConfig(EpisodeKeys, TrainingArguments):
    grid_size: int | None = key(None, "Cells along each side of an area. By default, the data's.", least=2)
    budget: int = key(10, "Moves in an episode.", least=1)
    hidden_size: int = key(64, "Width of the transformer.", least=2)
    num_hidden_layers: int = key(2, "Of the transformer.", least=1)
    num_attention_heads: int = key(2, "Of the transformer.", least=1)
    state_size: int | None = key(None, "Project the transformer's output to this size for the heads.", least=1)
    head_size: int = key(128, "Width of the actor and of the critic.", least=1)
    sight_size: int = key(32, "Width of the part that compares each patch with the goal. 0 leaves it out.", least=0)
    action_tokens: bool = key(False, "Whether a token for each action stands between the patches, as in the paper.")

    validation_metrics = {"loss": LOWER, "success_ratio": HIGHER}  # noqa: RUF012

    def __post_init__(self) -> None:
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("`hidden_size` must be a multiple of twice `num_attention_heads`.")
        super().__post_init__()


@dataclass
class GeoPPOConfig(EpisodeKeys, TrainingArguments):
    reward: str = key("dense", "The paper's `dense` one, `sparse`, or `module:function`.")
    learning_rate: float = key(1e-3, "Of the backbone. 0 freezes it.", least=0)
    actor_learning_rate: float | None = key(None, "By default, `learning_rate`.", least=0)
    critic_learning_rate: float | None = key(None, "By default, `learning_rate`.", least=0)
    learning_rate_decay: float | None = key(None, "A factor for each round, in place of `lr_scheduler_type`.", least=0)
    num_mini_batches: int = key(1, "A round plays the episodes of this many optimiser steps.", least=1)
    num_ppo_epochs: int = key(1, "Passes over each round.", least=1)
    gamma: float = key(0.93, "The discount.", least=0)
    lam: float = key(0.9, "GAE's λ. 1 gives Monte Carlo returns.", least=0)
    whiten: str = key("advantages", "What is standardised over a round.", choices=["advantages", "returns", "none"])
    cliprange: float = key(0.2, "How far the probability ratio may move from 1.", least=0)
    cliprange_value: float | None = key(None, "How far a value may move. By default, freely.", least=0)
    vf_coef: float = key(0.5, "Weight of half the critic's squared error.", least=0)
    entropy_coef: float = key(0.01, "Weight of the entropy bonus.", least=0)

    validation_metrics = {"success_ratio": HIGHER}  # noqa: RUF012

    def __post_init__(self) -> None:
        for name in ("gamma", "lam", "learning_rate_decay"):
            if (getattr(self, name) or 0) > 1:
                raise ValueError(f"`{name}` must be at most 1, but is {getattr(self, name)}.")
        for name in ("actor_learning_rate", "critic_learning_rate"):
            if getattr(self, name) is None:
                setattr(self, name, self.learning_rate)
        if not (self.learning_rate or self.actor_learning_rate):
            raise ValueError("with `learning_rate: 0`, the policy would not learn. Set `actor_learning_rate`.")
        find_reward(self.reward)
        super().__post_init__()


def _holds_episodes(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline(64).startswith(b'{"policy": "random", "protocol": ')


@dataclass
class EvaluationConfig(UserScoreKeys):
    episodes: int = key(9600, "For each protocol, rounded up to as many for each image.", least=1)
    distances: list[int] | None = key(None, "Of the main protocol. By default, the goal is uniform.")
    paper_distances: list[int] | None = key(None, "Of the `paper_` metrics. By default 4 to 8, if those fit. []: none.")
    by_distance: bool = key(True, "Whether to report each distance too.")
    trajectories: str | None = key(None, "A JSONL file to write every episode to.", is_output=True)
    batch_size: int = key(1024, "Episodes played at once.", least=1)

    def __post_init__(self) -> None:
        if self.trajectories and (path := Path(self.trajectories).expanduser()).exists() and not _holds_episodes(path):
            raise ValueError(f"`trajectories` would overwrite {path}, which is not from hf-rlft. Name a new file.")

    def check_user_scorers(self) -> None:
        super().check_user_scorers()
        for name in (*self.reward_funcs, *self.costs):
            find_reward(name)

    def check(self, grid_size: int, budget: int) -> None:
        check_distances(self.distances, grid_size, budget, "evaluation.distances")
        check_distances(self.paper_distances or None, grid_size, budget, "evaluation.paper_distances")

    def paper_distances_on(self, grid_size: int, budget: int) -> list[int]:
        if self.paper_distances is not None:
            return self.paper_distances
        return _PAPER_DISTANCES if min(2 * (grid_size - 1), budget) >= max(_PAPER_DISTANCES) else []


@dataclass
class GenerateConfig:
    row: int | None = key(None, "The area's top row, in patches of the image. By default, at random.", least=0)
    column: int | None = key(None, "Its left column, likewise.", least=0)
    start: int | None = key(None, "A cell: row × grid size + column, within the area. By default, at random.", least=0)
    goal: int | None = key(None, "Likewise. With a photo or a text it may stay unknown.", least=0)
    goal_photo: str | None = key(None, "A ground photo to show the agent, in place of the goal's patch.")
    goal_text: str | None = key(None, "A description to show it instead.")
    encoder: str | None = key(None, "Where the model's encoder is, if it has moved.")
    goal_encoder: str | None = key(None, "The dual encoder for a photo or a text. By default, the data's.")

    def __post_init__(self) -> None:
        if self.goal_photo is not None and self.goal_text is not None:
            raise ValueError("give `goal_photo` or `goal_text`, but not both.")
        if self.start is not None and self.start == self.goal:
            raise ValueError(f"`start` and `goal` are both {self.goal}. Choose two cells.")

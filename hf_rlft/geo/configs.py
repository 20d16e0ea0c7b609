"""The settings of the trainers, of the evaluation and of `generate`, and the check of a recipe against its data."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import DatasetDict
from transformers import TrainingArguments

from hf_rlft.errors import InputError
from hf_rlft.geo.data.atlas import blanks_of, check_distances, find_areas
from hf_rlft.geo.data.goals import Alteration
from hf_rlft.geo.data.settings import require_same_embedding, settings_of
from hf_rlft.geo.rewards import find_reward
from hf_rlft.runs.keys import HIGHER, LOWER, BestCheckpointKeys, key
from hf_rlft.runs.user_scores import UserScoreKeys
from hf_rlft.tokens.text import load_tokenizer

logger = logging.getLogger(__name__)

_PAPER_DISTANCES = [4, 5, 6, 7, 8]


@dataclass
class EpisodeKeys(BestCheckpointKeys):
    """What both stages share. A batch size counts episodes, and `max_steps` sets the length.

    An episode's randomness follows from the seed and its number, so more processes play the same episodes as one with a
    larger batch. With `eval_strategy: steps`, `gasp` keeps its lowest loss and `ppo` its highest success ratio.
    """

    distances: list[int] | None = key(None, "Goals lie one of these distances from the start. By default, anywhere.")
    goal_shift: float = key(0.0, "A training goal is moved by up to this share of a patch, along each axis.", least=0)
    goal_light: float = key(0.0, "A goal's light changes by up to this share, and its tint by a quarter.", least=0)
    goal_blur: float = key(0.0, "A goal is blurred by up to this share of the way to its 3×3 mean.", least=0)
    altered_share: float = key(
        0.75, "This share of training and validation goals is moved, relit and blurred.", least=0
    )
    validation_distances: list[int] | None = key(None, "Validation uses these distances in place of `distances`.")
    validation_episodes: int = key(2400, "Each validation plays at least this many fixed episodes.", least=1)
    logged_trajectories: int = key(
        32, "Each validation writes this many episodes to `trajectories-STEP.jsonl`.", least=0
    )
    max_steps: int = key(1000, "Training takes this many optimiser steps. There are no epochs.", least=1)
    per_device_train_batch_size: int = key(128, "A training batch holds this many episodes.", least=1)
    per_device_eval_batch_size: int = key(1024, "Validation plays this many episodes at once.", least=1)

    def __post_init__(self: Any) -> None:
        strategies = self.eval_strategy, self.save_strategy, self.logging_strategy
        if self.num_train_epochs != TrainingArguments.num_train_epochs or "epoch" in strategies:
            raise ValueError("episodes are drawn afresh, so there are no epochs. Use `max_steps` and `steps`.")
        if self.gradient_checkpointing or self.activation_checkpointing or self.auto_find_batch_size:
            raise ValueError("activation checkpointing and `auto_find_batch_size` are not supported. Use accumulation.")
        for name, most in {"goal_shift": 0.5, "goal_light": 0.75, "goal_blur": 1, "altered_share": 1}.items():
            if getattr(self, name) > most:
                raise ValueError(f"`{name}` must be at most {most}, but is {getattr(self, name)}.")
        self.remove_unused_columns, self.prediction_loss_only = False, True
        # Each episode is drawn at random from its number, so there is nothing to shuffle.
        self.train_sampling_strategy = "sequential"
        if self.validation_distances is None:
            self.validation_distances = self.distances
        super().__post_init__()

    @property
    def alteration(self) -> Alteration:
        return Alteration(self.goal_shift, self.goal_light, self.goal_light / 4, self.goal_blur, self.altered_share)


@dataclass
class GASPConfig(EpisodeKeys, TrainingArguments):
    """The settings of `GASPTrainer`, and of a recipe's `gasp` stage. A batch size counts episodes.

    A recipe builds its agent from these keys. A script gives the grid, the budget and the sizes to
    `GeoAgent.from_dataset` instead. `sight_size: 0` with `action_tokens: true` is the paper's model.
    """

    grid_size: int | None = key(None, "An area is this many cells wide. By default, the data decides.", least=2)
    budget: int = key(10, "An episode ends after this many moves.", least=1)
    hidden_size: int = key(64, "The transformer is this wide.", least=2)
    num_hidden_layers: int = key(2, "The transformer has this many layers.", least=1)
    num_attention_heads: int = key(2, "Each layer has this many attention heads.", least=1)
    state_size: int | None = key(None, "The transformer's output is projected to this size for the heads.", least=1)
    head_size: int = key(128, "The actor and the critic are this wide.", least=1)
    sight_size: int = key(32, "The network that compares patches with the goal is this wide. 0 omits it.", least=0)
    action_tokens: bool = key(False, "If true, a token for each action stands between patches, as in the paper.")
    max_shift: int = key(0, "Sight also tries the goal up to this many pixels off. 0 tries only its place.", least=0)
    direction_weight: float = key(
        0.0, "Sight also learns, at this weight, which way the goal's neighbours lie.", least=0
    )

    validation_metrics = {"loss": LOWER, "success_ratio": HIGHER}  # noqa: RUF012

    def __post_init__(self) -> None:
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("`hidden_size` must be a multiple of twice `num_attention_heads`.")
        super().__post_init__()

    @property
    def agent_settings(self) -> dict[str, Any]:
        """The keys that describe the agent, for `GeoAgent.from_dataset`."""
        return {name: getattr(self, name) for name in GASPConfig.__annotations__ if name != "direction_weight"}


@dataclass
class GeoPPOConfig(EpisodeKeys, TrainingArguments):
    """The settings of `GeoPPOTrainer`. A round is a set of episodes that are played together and then learnt from.

    The `dense` reward is +2 on the goal, +1 for a new cell that is nearer to it, and −1 otherwise. The `sparse` reward
    is +2 on the goal. Your own function takes three tensors with a value for each move: the distances to the goal
    `before` and `after` it, and whether the new cell is `revisited`.
    """

    reward: str = key("dense", "Moves are scored by `dense` (the paper's reward), `sparse` or a `module:function`.")
    learning_rate: float = key(1e-3, "The backbone learns at this rate. 0 freezes it.", least=0)
    actor_learning_rate: float | None = key(None, "The actor uses this in place of `learning_rate`.", least=0)
    critic_learning_rate: float | None = key(None, "The critic uses this in place of `learning_rate`.", least=0)
    learning_rate_decay_per_round: float | None = key(
        None,
        "The learning rates are multiplied by this after each round, in place of `lr_scheduler_type`.",
        least=0,
        formerly="learning_rate_decay",
    )
    num_mini_batches: int = key(1, "A round plays the episodes of this many optimiser steps.", least=1)
    num_ppo_epochs: int = key(1, "Training passes over each round this many times.", least=1)
    gamma: float = key(0.93, "Later rewards are discounted by this factor for each move.", least=0)
    lam: float = key(0.9, "GAE uses this λ. 1 gives Monte Carlo returns.", least=0)
    whiten: str = key(
        "advantages", "This quantity is standardised over each round.", choices=["advantages", "returns", "none"]
    )
    cliprange: float = key(0.2, "The probability ratio is clipped at this distance from 1.", least=0)
    cliprange_value: float | None = key(None, "A value is clipped at this distance from its old value.", least=0)
    vf_coef: float = key(0.5, "Half the critic's squared error has this weight in the loss.", least=0)
    entropy_coef: float = key(0.01, "The entropy bonus has this weight in the loss.", least=0)

    validation_metrics = {"success_ratio": HIGHER}  # noqa: RUF012

    def __post_init__(self) -> None:
        for name in ("gamma", "lam", "learning_rate_decay_per_round"):
            if (getattr(self, name) or 0) > 1:
                raise ValueError(f"`{name}` must be at most 1, but is {getattr(self, name)}.")
        for name in ("actor_learning_rate", "critic_learning_rate"):
            if getattr(self, name) is None:
                setattr(self, name, self.learning_rate)
        if not (self.learning_rate or self.actor_learning_rate):
            raise ValueError("with `learning_rate: 0`, the policy would not learn. Set `actor_learning_rate`.")
        if not isinstance(self.reward, str):
            raise ValueError("`reward` must be a name here. Pass a function as `GeoPPOTrainer(reward=...)`.")
        find_reward(self.reward)
        super().__post_init__()


def _holds_episodes(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline(64).startswith(b'{"policy": "random", "protocol": ')


@dataclass
class EvaluationConfig(UserScoreKeys):
    """The keys of a recipe's `evaluation`. Agents take their likeliest action, and intervals resample images."""

    episodes: int = key(9600, "Each protocol plays at least this many episodes, as many on each image.", least=1)
    distances: list[int] | None = key(None, "Goals lie one of these distances from the start. By default, anywhere.")
    paper_distances: list[int] | None = key(None, "The `paper_` metrics use these distances: 4 to 8 by default.")
    by_distance: bool = key(True, "If true, the metrics are also reported for each distance.")
    trajectories: str | None = key(None, "Every episode is written to this JSONL file.", is_output=True)
    batch_size: int = key(1024, "This many episodes are played at once.", least=1)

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
    """The flags of `hf-rlft generate`, and the settings of a `GeoSearch` call. The seed picks what is left out."""

    row: int | None = key(None, "The area begins at this row of patches. By default, it is random.", least=0)
    column: int | None = key(None, "The area begins at this column. By default, it is random.", least=0)
    start: int | None = key(None, "The agent starts in this cell of the area: row × grid size + column.", least=0)
    goal: int | None = key(None, "The goal is in this cell. With a picture or a text, it may stay unknown.", least=0)
    goal_image: str | None = key(None, "The agent looks for this aerial picture, which covers one patch of ground.")
    goal_photo: str | None = key(None, "The agent is shown this ground photo in place of the goal's patch.")
    goal_text: str | None = key(None, "The agent is shown this description in place of the goal's patch.")
    encoder: str | None = key(None, "The model's vision encoder is loaded from here, if it has moved.")
    goal_encoder: str | None = key(None, "This dual encoder embeds the photo or the text, in place of the data's.")

    def __post_init__(self) -> None:
        if self.goal_photo is not None and self.goal_text is not None:
            raise ValueError("give `goal_photo` or `goal_text`, but not both.")
        if self.goal_image is not None and self.describes_goal:
            raise ValueError("give `goal_image`, or else a `goal_photo` or a `goal_text`, but not both.")
        if self.start is not None and self.start == self.goal:
            raise ValueError(f"`start` and `goal` are both {self.goal}. Choose two cells.")

    @property
    def describes_goal(self) -> bool:
        return self.goal_photo is not None or self.goal_text is not None


def check(splits: DatasetDict, configs: dict[str, Any]) -> None:
    """Refuse, before any training, a recipe that could not work on its data."""
    embedding, prepared_for = settings_of(splits["train"])
    grid_size, budget = configs["gasp"].grid_size or prepared_for, configs["gasp"].budget
    for stage in ("gasp", "ppo"):
        for name in ("distances", "validation_distances") if stage in configs else ():
            check_distances(getattr(configs[stage], name), grid_size, budget, f"{stage}.{name}")
    configs["evaluation"].check(grid_size, budget)
    if embedding.goal_encoder:
        try:
            load_tokenizer(embedding.goal_encoder, "prepare.goal_encoder")
        except InputError as error:
            # The data holds its goals' embeddings, so it can be trained on where the encoder is not.
            logger.warning("%s Training does not need it, but `generate --goal_text` will.", error)
    for split, images in splits.items():
        if len(images):
            require_same_embedding(settings_of(images)[0], embedding, f"The {split} split", "the train split")
            for name, blank in zip(images["id"], blanks_of(images), strict=True):
                find_areas(name, blank, grid_size)

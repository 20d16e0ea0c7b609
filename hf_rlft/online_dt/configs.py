"""The trainers' arguments, and the other keys of an online_dt recipe."""

import math
from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from hf_rlft.runs.keys import HIGHER, BestCheckpointKeys, key

AUTO = "auto"


@dataclass
class OfflineDTConfig(BestCheckpointKeys, TrainingArguments):
    """The arguments of `OfflineDTTrainer`. An example is a window: some consecutive steps of one episode.

    Windows, noise and episodes follow from the seed and the step, so more processes make the updates of one with a
    larger batch. With `eval_strategy: steps`, a stage keeps the weights of its highest validation return. Entropies are
    measured with actions scaled to (−1, 1), and the temperature rises while the entropy is under its target.
    """

    max_steps: int = key(5000, "Training makes this many updates. Windows are drawn afresh, not in epochs.", least=1)
    per_device_train_batch_size: int = key(256, "One forward pass takes this many windows.", least=1)
    per_device_eval_batch_size: int = key(32, "A process plays this many episodes at once.", least=1)
    learning_rate: float = key(1e-4, "This is the peak rate. Rates that suit LAMB do not suit AdamW.", least=0)
    max_grad_norm: float = key(0.25, "The gradient is clipped to this norm, unless it is 0.", least=0)
    optim: str = key("adamw_torch_fused", "The optimiser is `lamb`, as in the paper, or one of transformers'.")
    target_entropy: float | None = key(
        None, "The entropy is held above this. The default is −1 for each dimension, or 0.3 log n for n choices."
    )
    entropy_from_data: bool = key(False, "If true, the default entropy target follows the logged actions' spread.")
    initial_temperature: float = key(0.1, "The temperature, which weighs the entropy in the loss, starts here.")
    temperature_learning_rate: float = key(1e-4, "The temperature learns at this rate, and 0 fixes it.", least=0)
    validation_episodes: int = key(10, "Each evaluation plays this many episodes.", least=1)
    may_keep_start: bool = key(False, "If true, the starting weights stay unless a validation beats them.")
    validation_metrics = {"return": HIGHER}  # noqa: RUF012

    def __post_init__(self: Any) -> None:
        strategies = (self.eval_strategy, self.save_strategy, self.logging_strategy)
        if self.num_train_epochs != TrainingArguments.num_train_epochs or "epoch" in strategies:
            raise ValueError("there are no epochs, as windows are drawn afresh. Use `max_steps` and `steps`.")
        if self.auto_find_batch_size:
            raise ValueError("`auto_find_batch_size` is not supported. Use `gradient_accumulation_steps`.")
        if self.may_keep_start and not self.eval_on_start:
            raise ValueError("`may_keep_start` needs the start's validation. Set `eval_on_start: true`.")
        _require_positive("initial_temperature", self.initial_temperature)
        # A batch follows from its number, so skipping to it on a resume costs nothing.
        self.remove_unused_columns = self.ignore_data_skip = False
        # transformers refuses a name that it does not know.
        self.uses_lamb = self.optim == "lamb"
        self.optim = "adamw_torch" if self.uses_lamb else self.optim
        super().__post_init__()


OfflineDTTrainingConfig = OfflineDTConfig


@dataclass
class OnlineDTTrainingConfig(OfflineDTConfig):
    """The arguments of `OnlineDTTrainer`. A round plays some episodes, and then makes some updates.

    The buffer starts with the best logged episodes. With `replay_keeps: latest`, keep it small enough that new episodes
    replace those within the run. In a recipe, the stage goes on with the temperature and the optimiser of `offline`,
    and its schedule counts those updates as made. The log has `environment_steps`, `reward` (the return of the latest
    exploration), `buffer_return` and `truncated_ratio`.
    """

    replay_size: int = key(1000, "The replay buffer holds this many episodes.", least=1)
    episodes_per_round: int = key(1, "Each round begins by playing this many episodes.", least=1)
    updates_per_round: int = key(300, "Each round then makes this many updates.", least=1)
    steps_per_round: int | None = key(None, "A round plays more episodes, to take about this many steps.", least=1)
    replay_keeps: str = key("latest", "A full buffer keeps the latest or the best.", choices=["latest", "best"])
    online_rtg: float | None = key(
        None, "Exploration aims for this return. The default is `eval_rtg`, plus its size with no policy gradient."
    )
    policy_gradient_weight: float = key(0.0, "PPO's loss on the latest round has this weight. 0 is off.", least=0)
    played_steps_per_window: int = key(8, "PPO's loss takes this many steps for each window of a batch.", least=1)
    gamma: float = key(0.995, "PPO's critic discounts rewards by this factor for each step.", least=0)
    lam: float = key(0.9, "PPO's advantages use this λ of GAE.", least=0)
    cliprange: float = key(0.2, "PPO's probability ratio is clipped at this distance from 1.", least=0)
    critic_steps: int = key(150, "Each round fits the critic in two sweeps of this many updates.", least=1)

    def __post_init__(self) -> None:
        if self.episodes_per_round > self.replay_size:
            raise ValueError("a round's episodes would not fit the buffer. Raise `replay_size`, or play fewer.")
        if max(self.gamma, self.lam) > 1:
            raise ValueError(f"`gamma` and `lam` must be at most 1, but are {self.gamma} and {self.lam}.")
        super().__post_init__()


@dataclass
class ModelKeys:
    """The settings of `OnlineDT.from_dataset`."""

    hidden_size: int = key(512, "The transformer has this width.", least=1)
    num_hidden_layers: int = key(4, "The transformer has this many layers.", least=1)
    num_attention_heads: int = key(4, "Each layer has this many attention heads.", least=1)
    dropout: float = key(0.1, "The transformer's dropout has this rate.", least=0)
    ordering: bool = key(False, "If true, the model embeds each step's index in its episode.")
    context_length: int = key(20, "A training window has this many steps: the paper's K.", least=1)
    eval_context_length: int | None = key(None, "The model acts on this many steps. The default is up to 5.", least=1)
    eval_rtg: float | None = key(None, "The model aims for this return. The default is the best in the data.")
    extend_eval_rtg: bool = key(False, "If true, the default `eval_rtg` extends the best episode to the time limit.")
    action_head: str = key(
        "tanh",
        "Continuous actions are a Gaussian through `tanh`, or `clipped` to their bounds. `auto` follows the data.",
        choices=["tanh", "clipped", AUTO],
    )
    return_scale: float | None = key(None, "Returns are multiplied by this. By default, the largest becomes 1.")

    def __post_init__(self) -> None:
        self.eval_context_length = self.eval_context_length or min(5, self.context_length)
        if self.eval_context_length > self.context_length:
            raise ValueError(f"`eval_context_length` must be at most `context_length`, {self.context_length}.")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("`hidden_size` must be a multiple of `num_attention_heads`.")
        if self.dropout >= 1:
            raise ValueError(f"`dropout` must be under 1, but is {self.dropout}.")
        _require_positive("return_scale", self.return_scale)


@dataclass
class OfflineStageConfig(ModelKeys, OfflineDTConfig):
    """The `offline` stage. In Python, the model's keys go to `OnlineDT.from_dataset` and the rest to the trainer."""

    def __post_init__(self) -> None:
        ModelKeys.__post_init__(self)
        OfflineDTConfig.__post_init__(self)


@dataclass
class FurtherOfflineStageConfig(OfflineDTConfig):
    """The control that goes on from `offline` without acting."""

    replay_size: int | None = key(None, "The stage learns from this many best episodes, or from all.", least=1)


@dataclass
class CloningStageConfig(OfflineDTConfig):
    """The baseline that imitates the best episodes, with no return to aim for."""

    best_share: float = key(0.1, "The stage learns from this share of the episodes, the best first.", least=0)


@dataclass
class EvaluationConfig:
    """The keys of a recipe's `evaluation`. Models take their likeliest actions."""

    episodes: int = key(20, "Each model plays this many episodes, from the split's first seeds.", least=1)
    eval_rtg: float | None = key(None, "Each model aims for this return. The default is the model's `eval_rtg`.")
    batch_size: int = key(32, "A process plays this many episodes at once.", least=1)


@dataclass
class GenerateConfig:
    """The flags of `hf-rlft generate`."""

    sample: bool = key(False, "If true, the actions are sampled. Otherwise they are the likeliest.")


def _require_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"`{name}` must be above 0, but is {value}.")

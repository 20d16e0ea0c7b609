"""Settings of the GRPO, PPO and weighted SFT trainers."""

from dataclasses import dataclass, field

import trl

from hf_rlft.compat.trl import allowing_one_generation
from hf_rlft.errors import InputError, suggest

_NORMALIZATIONS = ["group", "batch", "none"]
_RESETS = ["never", "counters", "scores"]


@dataclass
class GRPOConfig(trl.GRPOConfig):
    """TRL's `GRPOConfig`, with a few more fields. The trainer takes TRL's own as well."""

    fast_path: bool = field(
        default=True,
        metadata={"help": "Whether to read each prompt once for its whole group. Turn it off to compare."},
    )
    reward_normalization: list[str] | None = field(
        default=None,
        metadata={
            "help": "For each reward, what its deviation from the group's mean is divided by before it is weighted: "
            "its std in the `group` or the `batch`, or `none`. It replaces `scale_rewards` and "
            "`multi_objective_aggregation`."
        },
    )
    reset_reward_cache: str = field(
        default="never",
        metadata={
            "help": "What each new epoch resets in the rewards' caches: their `counters`, or their `scores` too.",
            "choices": _RESETS,
        },
    )
    reference_adapter: str | None = field(
        default=None,
        metadata={"help": "A folder with the adapter that the KL term stays close to. By default, the starting one."},
    )

    def __post_init__(self) -> None:
        for kind in set(self.reward_normalization or []) - set(_NORMALIZATIONS):
            raise InputError(f"`reward_normalization` has '{kind}'. {suggest(str(kind), _NORMALIZATIONS)}")
        if self.reset_reward_cache not in _RESETS:
            raise InputError(f"`reset_reward_cache` is '{self.reset_reward_cache}'. Choose from {_RESETS}.")
        if self.reference_adapter and not self.beta:
            raise InputError("`reference_adapter` does nothing while `beta` is 0. Raise `beta`, or remove it.")
        super().__post_init__()


# Settings of GRPO that PPO has its own way to do, and what to set instead.
_REPLACED = {
    "reward_normalization": "`reward_weights`",
    "use_vllm": "sampling in the training process",
    "off_policy_mask_threshold": "`cliprange`",
}


@dataclass
class PPOConfig(GRPOConfig):
    """`GRPOConfig`, with the fields of TRL's former `PPOConfig` that mean the same here.

    Each of those that GRPO has too, under another name, can be given by either.
    """

    num_generations: int = field(
        default=1, metadata={"help": "Completions for each prompt. One is enough.", "least": 1}
    )
    kl_coef: float | None = field(
        default=None, metadata={"help": "Of the KL penalty in each token's reward. GRPO's `beta`; 0.05 by default."}
    )
    beta: float | None = field(default=None, metadata={"help": "Another name for `kl_coef`."})
    num_ppo_epochs: int | None = field(
        default=None, metadata={"help": "Passes over each batch of rollouts. GRPO's `num_iterations`; 4 by default."}
    )
    num_iterations: int | None = field(default=None, metadata={"help": "Another name for `num_ppo_epochs`."})
    cliprange: float | None = field(
        default=None, metadata={"help": "How far the probability ratio may move. GRPO's `epsilon`; 0.2 by default."}
    )
    epsilon: float | None = field(default=None, metadata={"help": "Another name for `cliprange`."})
    response_length: int | None = field(default=None, metadata={"help": "If set, the `max_completion_length`."})
    kl_estimator: str = field(
        default="k1", metadata={"help": "`k1` is −log r, and `k3` is r − 1 − log r.", "choices": ["k1", "k3"]}
    )
    vf_coef: float = field(default=0.1, metadata={"help": "Weight of the value loss."})
    cliprange_value: float | None = field(default=0.2, metadata={"help": "How far a value may move. `None` is off."})
    gamma: float = field(default=1.0, metadata={"help": "The discount, for each token."})
    lam: float = field(default=0.95, metadata={"help": "GAE's λ."})
    whiten_rewards: bool = field(
        default=False, metadata={"help": "Whether to scale the tokens' rewards to a std of 1."}
    )
    whiten_advantages: bool = field(default=True, metadata={"help": "Whether to give them mean 0 and std 1."})
    missing_eos_penalty: float | None = field(
        default=None, metadata={"help": "Taken off the score of a completion that does not end by itself."}
    )
    value_learning_rate: float = field(default=1e-3, metadata={"help": "Of the value head, which starts from zero."})
    disable_dropout: bool = field(
        default=True, metadata={"help": "Dropout would move the probability ratio from 1 before any step."}
    )

    def __post_init__(self) -> None:
        for old, new, default in (
            ("kl_coef", "beta", 0.05),
            ("num_ppo_epochs", "num_iterations", 4),
            ("cliprange", "epsilon", 0.2),
        ):
            given = {getattr(self, name) for name in (old, new)} - {None}
            if len(given) > 1:
                raise InputError(f"`{old}` and `{new}` are one setting, but differ. Give only one of them.")
            setattr(self, old, value := given.pop() if given else default)
            setattr(self, new, value)
        if self.response_length is not None:
            self.max_completion_length = self.response_length
        if not (0 <= self.gamma <= 1 and 0 <= self.lam <= 1 and self.kl_estimator in ("k1", "k3")):
            raise InputError("`gamma` and `lam` must be from 0 to 1, and `kl_estimator` must be k1 or k3.")
        for name, instead in _REPLACED.items():
            if getattr(self, name):
                raise InputError(f"PPO does not take `{name}`. Use {instead}.")
        with allowing_one_generation(self):
            super().__post_init__()


@dataclass
class WeightedSFTConfig(trl.SFTConfig):
    """TRL's `SFTConfig`, with the rules that turn a dataset's scores into sample weights."""

    use_sample_weights: bool = field(
        default=True,
        metadata={"help": "Whether to weigh each sample by its `sample_weight`, else `reward`, else `advantage`."},
    )
    reward_clip: float = field(default=5.0, metadata={"help": "Scores are clipped to ± this. 0 is off."})
    normalize_reward: bool = field(
        default=False, metadata={"help": "Whether to z-score the clipped scores within each batch."}
    )
    min_sample_weight: float = field(default=0.05, metadata={"help": "The least weight that a sample gets."})

"""Settings of the PPO trainer."""

from dataclasses import dataclass, field

from hf_rlft.errors import InputError
from hf_rlft.trainers.grpo_config import GRPOConfig
from hf_rlft.trainers.trl_seams import allowing_one_generation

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

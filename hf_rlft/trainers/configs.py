"""Settings of the GRPO, PPO and weighted SFT trainers."""

from dataclasses import dataclass

import trl

from hf_rlft.compat.trl import allowing_one_generation
from hf_rlft.errors import InputError, suggest
from hf_rlft.keys import check_keys, key

_NORMALIZATIONS = ["group", "batch", "none"]
_SAMPLER_DTYPES = ["bfloat16", "float16"]
_RESETS = ["never", "counters", "scores"]


@dataclass
class GRPOConfig(trl.GRPOConfig):
    """TRL's `GRPOConfig`, with a few more fields. `GRPOTrainer` takes TRL's own config as well.

    **Rows with no advantage.** With right-or-wrong rewards, a group's rewards are often equal, and it then adds nothing
    to the gradient. Under `skip_zero_advantages` the update leaves such rows out, but still counts their tokens in the
    loss's normaliser. They do run when something else reads them: a KL term, an entropy bonus, `top_entropy_quantile`,
    a router loss, PPO's critic, or a subclass's own `_compute_loss`.

    **Refills.** `refill_rounds` is DAPO's dynamic sampling. Other prompts are drawn at random from the dataset, and
    their groups take the place of those with no advantage. The logged rewards, costs and lengths, and the costs'
    multipliers, follow the first draw, which no filter has chosen. `refill/replaced`, `refill/left_idle` and
    `refill/drawn` are shares of the batch's groups.

    **A sampler in lower precision.** With `sampler_dtype`, the loss gets the importance correction that TRL applies to
    vLLM, under the same `vllm_importance_sampling_*` settings and `sampling/*` metrics. It can pay only on hardware
    that computes in that precision, and has not been timed on any.

    **CUDA graphs.** With `cuda_graphs`, rows that have ended are dropped only once they are half of all. The setting
    has no effect on encoder-decoders, dynamic or long RoPE, models that keep their own cache, or layers that wait for
    the device. It has not run on a real GPU.
    """

    fast_path: bool = key(True, "Whether to read each prompt once for its whole group. Turn it off to compare.")
    reward_normalization: list[str] | None = key(
        None,
        "For each reward, what its deviation from the group's mean is divided by before it is weighted: its standard "
        "deviation in the `group` or in the `batch`, or `none`. This replaces `scale_rewards` and "
        "`multi_objective_aggregation`.",
    )
    reset_reward_cache: str = key(
        "never",
        "What each new epoch resets in the rewards' caches: nothing (`never`), the `counters` of hits and misses, or "
        "the cached `scores` too.",
        choices=_RESETS,
    )
    reference_adapter: str | None = key(
        None,
        "A folder with the adapter that the KL term stays close to, in place of the starting one. The model must be a "
        "`PeftModel` of the same shape, and `beta` must be above 0.",
    )
    skip_zero_advantages: bool = key(
        True, "Whether the update leaves out the rows that cannot change the gradient, since their advantage is zero."
    )
    refill_rounds: int = key(
        0,
        "The most times in one batch that other prompts are sampled in place of groups whose advantages are all zero. "
        "This takes neither a streamed dataset nor images.",
        least=0,
    )
    sampler_dtype: str | None = key(
        None,
        "A lower precision, `bfloat16` or `float16`, for a copy of the linear layers that an fp32 model samples from.",
        choices=_SAMPLER_DTYPES,
    )
    cuda_graphs: bool = key(False, "Whether, on CUDA, to record a step of sampling as a graph and replay it.")

    def __post_init__(self) -> None:
        for kind in set(self.reward_normalization or []) - set(_NORMALIZATIONS):
            raise InputError(f"`reward_normalization` has '{kind}'. {suggest(str(kind), _NORMALIZATIONS)}")
        check_keys(self)
        if self.sampler_dtype and self.loss_type == "vespo" and "sequence" in self.vllm_importance_sampling_mode:
            raise InputError("With `sampler_dtype` and vespo, set `vllm_importance_sampling_mode` to `token_truncate`.")
        if self.reference_adapter and not self.beta:
            raise InputError("`reference_adapter` does nothing while `beta` is 0. Raise `beta`, or remove it.")
        super().__post_init__()


def check_batch_fills(config: GRPOConfig, found: int, prompts: str) -> None:
    """TRL drops a batch that is not full, so with too few `prompts`, such as "captions", nothing would train."""
    if (needed := config.generation_batch_size // config.num_generations) > found:
        raise InputError(
            f"a batch needs {needed} {prompts}, but {found} can train. Lower the batch size, "
            f"`per_device_train_batch_size`, until a batch has at most {found * config.num_generations} completions. "
            f"It has {config.generation_batch_size} now."
        )


# Settings of GRPO that PPO has its own way to do, and what to set instead.
_REPLACED = {
    "reward_normalization": "`reward_weights`",
    "off_policy_mask_threshold": "`cliprange`",
    "refill_rounds": "GRPO, whose groups can have no advantage",
    "sampler_dtype": "`bf16`",
}


@dataclass
class PPOConfig(GRPOConfig):
    """`GRPOConfig`, with the fields of TRL's former `PPOConfig` that mean the same here.

    A setting that GRPO has under another name can be given by either name. `refill_rounds`, `sampler_dtype`,
    `reward_normalization` and `off_policy_mask_threshold` are refused. `scale_rewards` and
    `multi_objective_aggregation` have no effect.
    """

    num_generations: int = key(
        1,
        "Number of completions for each prompt. PPO needs only one, but more hold a cost's limit more closely.",
        least=1,
    )
    kl_coef: float | None = key(
        None, "Weight of the KL penalty in each token's reward, 0.05 by default. With 0, no reference is needed."
    )
    beta: float | None = key(None, "Another name for `kl_coef`.")
    num_ppo_epochs: int | None = key(
        None, "Number of passes over each batch of rollouts, 4 by default. Each pass counts towards `max_steps`."
    )
    num_iterations: int | None = key(None, "Another name for `num_ppo_epochs`.")
    cliprange: float | None = key(None, "How far the probability ratio may move from 1, 0.2 by default.")
    epsilon: float | None = key(None, "Another name for `cliprange`.")
    response_length: int | None = key(None, "Another name for `max_completion_length`.")
    kl_estimator: str = key(
        "k1",
        "The KL estimator: `k1` is −log r, and `k3` is r − 1 − log r, where r is a token's probability under the "
        "reference divided by that under the policy.",
        choices=["k1", "k3"],
    )
    vf_coef: float = key(0.1, "Weight of the value loss beside the policy loss.")
    cliprange_value: float | None = key(
        0.2, "How far a token's value may move from its value at sampling time. `None` turns this clipping off."
    )
    gamma: float = key(1.0, "The discount factor from one token to the next.")
    lam: float = key(0.95, "The λ of generalized advantage estimation.")
    whiten_rewards: bool = key(False, "Whether to scale the tokens' rewards to a standard deviation of 1.")
    whiten_advantages: bool = key(True, "Whether to standardise the advantages over the tokens of all processes.")
    missing_eos_penalty: float | None = key(
        None, "What is taken off the reward of a completion that is cut off before it ends by itself."
    )
    value_learning_rate: float = key(1e-3, "Learning rate of the value head, which shares the policy's optimiser.")
    disable_dropout: bool = key(True, "Whether to turn off dropout, which would move the probability ratio from 1.")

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
    """TRL's `SFTConfig`, with the rules that turn a dataset's scores into sample weights.

    A score is clipped, then standardised if that is asked for, then raised to the least weight. A null counts as 1. So
    by default the scores `[2, null, -1, 9]` give the weights `[2, 1, 0.05, 5]`.
    """

    use_sample_weights: bool = key(
        True, "Whether to weigh each sample by its column `sample_weight`, else `reward`, else `advantage`."
    )
    reward_clip: float = key(5.0, "Each sample's score is clipped to plus or minus this number. 0 turns clipping off.")
    normalize_reward: bool = key(
        False, "Whether to z-score the clipped scores within each batch, across all processes."
    )
    min_sample_weight: float = key(0.05, "The least weight that a sample gets.")

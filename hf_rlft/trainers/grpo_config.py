"""Settings of the GRPO trainer."""

from dataclasses import dataclass, field

import trl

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

"""RL fine-tuning on the Hugging Face stack, for when one scalar reward on plain text is not enough."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_rlft.rewards.cost import Cost
    from hf_rlft.rewards.reward import Reward
    from hf_rlft.systems import load
    from hf_rlft.tokens.codebook import add_codebook_tokens
    from hf_rlft.tokens.grammar import Grammar
    from hf_rlft.trainers.grpo import GRPOTrainer
    from hf_rlft.trainers.grpo_config import GRPOConfig
    from hf_rlft.trainers.ppo import PPOTrainer
    from hf_rlft.trainers.ppo_config import PPOConfig
    from hf_rlft.trainers.sft import WeightedSFTTrainer
    from hf_rlft.trainers.sft_config import WeightedSFTConfig

__all__ = [
    "Cost",
    "GRPOConfig",
    "GRPOTrainer",
    "Grammar",
    "PPOConfig",
    "PPOTrainer",
    "Reward",
    "WeightedSFTConfig",
    "WeightedSFTTrainer",
    "add_codebook_tokens",
    "load",
]

# Imported on first use, so that `hf-rlft --help` does not wait for torch.
_HOMES = {
    "Cost": "rewards.cost",
    "GRPOConfig": "trainers.grpo_config",
    "GRPOTrainer": "trainers.grpo",
    "Grammar": "tokens.grammar",
    "PPOConfig": "trainers.ppo_config",
    "PPOTrainer": "trainers.ppo",
    "Reward": "rewards.reward",
    "WeightedSFTConfig": "trainers.sft_config",
    "WeightedSFTTrainer": "trainers.sft",
    "add_codebook_tokens": "tokens.codebook",
    "load": "systems",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)

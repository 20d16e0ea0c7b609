"""RL fine-tuning on the Hugging Face stack, for when one scalar reward on plain text is not enough."""

from typing import TYPE_CHECKING

from hf_rlft import aliases
from hf_rlft.catalog import lazy_exports, register_with_auto_classes

if TYPE_CHECKING:
    from hf_rlft.api import load, run
    from hf_rlft.errors import Diverged, InputError
    from hf_rlft.rewards.classifier import ClassifierScore
    from hf_rlft.rewards.cost import Cost
    from hf_rlft.rewards.reward import Reward
    from hf_rlft.tokens.codebook import add_codebook_tokens
    from hf_rlft.tokens.grammar import Grammar
    from hf_rlft.trainers.base import BaseTrainer
    from hf_rlft.trainers.configs import GRPOConfig, PPOConfig, WeightedSFTConfig
    from hf_rlft.trainers.grpo import GRPOTrainer
    from hf_rlft.trainers.ppo import PPOTrainer
    from hf_rlft.trainers.sft import WeightedSFTTrainer

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_exports(__name__, __file__)

aliases.install()
register_with_auto_classes()

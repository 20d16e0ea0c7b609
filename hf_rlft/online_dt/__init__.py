"""The Online Decision Transformer: a policy pretrained on logged episodes, which then improves by acting.

INPUT is the return to aim for, or `default`, to an episode as .gif or .png. It takes --sample.
"""

from typing import TYPE_CHECKING

from hf_rlft.catalog import lazy_exports

if TYPE_CHECKING:
    from hf_rlft.online_dt.configs import OfflineDTConfig, OfflineDTTrainingConfig, OnlineDTTrainingConfig
    from hf_rlft.online_dt.data.sources import READER, load_data
    from hf_rlft.online_dt.evaluation import evaluate_models, measure_episodes
    from hf_rlft.online_dt.modeling import OnlineDT, OnlineDTConfig
    from hf_rlft.online_dt.pipeline import PIPELINE, Policy, generate, report_samples
    from hf_rlft.online_dt.rewards.environment import Environment
    from hf_rlft.online_dt.rewards.episodes import Episode, best_episodes
    from hf_rlft.online_dt.trainer import OfflineDTTrainer, OnlineDTTrainer, check_recipe

__getattr__, __dir__, __all__ = lazy_exports(__name__, __file__)

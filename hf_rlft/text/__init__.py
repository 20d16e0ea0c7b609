"""SFT, GRPO and PPO for any language model, on TRL's dataset formats, with costs and structured outputs.

INPUT is a prompt, a text file, a table of prompts, or - for stdin, to .txt or .jsonl. It takes --max_new_tokens N,
--temperature T, and --chat true or false for whether a text is a user's message.
"""

from typing import TYPE_CHECKING

from hf_rlft.catalog import lazy_exports

if TYPE_CHECKING:
    from hf_rlft.text.configs import TextGRPOConfig, TextPPOConfig, TextSFTConfig
    from hf_rlft.text.data.reading import READER, load_data
    from hf_rlft.text.data.tasks import made_up_lists
    from hf_rlft.text.evaluation import TextEvaluator, evaluate_models, report_samples
    from hf_rlft.text.modeling import forget_local_base
    from hf_rlft.text.pipeline import PIPELINE, TextGenerator, generate
    from hf_rlft.text.rewards import make_scorer
    from hf_rlft.text.trainer import TextGRPOTrainer, TextPPOTrainer, TextSFTTrainer, check_stages

__getattr__, __dir__, __all__ = lazy_exports(__name__, __file__)

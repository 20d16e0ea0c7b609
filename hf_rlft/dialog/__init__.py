"""Visual dialog: a questioner and an answerer learn together to pick out an image (arXiv 2107.05250).

INPUT is an image id, a picture, a .npy file of regions, or `drawn`, to a game as text, .txt or .json. It takes --seat
questioner or answerer, --answerer MODEL, --gallery FOLDER, --caption TEXT, --data PATH, --rounds N and --temperature T.
"""

from typing import TYPE_CHECKING

from hf_rlft.catalog import lazy_exports

if TYPE_CHECKING:
    from hf_rlft.dialog.configs import DialogRLConfig, DialogSFTConfig, EvaluationConfig, GenerateConfig
    from hf_rlft.dialog.data.sources import READER, load_data
    from hf_rlft.dialog.data.tokens import Vocabulary, collate_dialogs
    from hf_rlft.dialog.evaluation.metric import AnswerMetrics
    from hf_rlft.dialog.evaluation.results import evaluate_models
    from hf_rlft.dialog.modeling.bots import DialogBots, DialogBotsConfig
    from hf_rlft.dialog.pipeline import PIPELINE, DialogGame, Transcript, generate, report_samples
    from hf_rlft.dialog.rewards import (
        diversity_rewards,
        informativity_rewards,
        novel_questions,
        question_words,
        repeated_questions,
        repeated_topics,
        task_rewards,
    )
    from hf_rlft.dialog.trainer import DialogRefitTrainer, DialogRLTrainer, DialogSFTTrainer, check_recipe

__getattr__, __dir__, __all__ = lazy_exports(__name__, __file__)

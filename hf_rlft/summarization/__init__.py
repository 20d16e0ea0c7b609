"""Summaries whose length, entities, abstractiveness and style are as asked.

INPUT is a text, a file of them, or - for stdin, to .txt or .jsonl. It takes --length N (in words, or the model's own
unit), --length_bin N, --abstractiveness N, --entities 'A, B' and --style NAME, as far as the model has those controls.
"""

from typing import TYPE_CHECKING

from hf_rlft.catalog import lazy_exports

if TYPE_CHECKING:
    from hf_rlft.summarization.configs import ConstrainedSummarizationConfig, SummarizationSFTConfig, SummarizerConfig
    from hf_rlft.summarization.data.controls import Controls, Request
    from hf_rlft.summarization.data.reading import READER, load_data, made_up_chats
    from hf_rlft.summarization.evaluation import SummaryEvaluator, evaluate_models
    from hf_rlft.summarization.modeling import Summarizer
    from hf_rlft.summarization.pipeline import PIPELINE, Summarization, generate, report_samples
    from hf_rlft.summarization.rewards.scorers import Answerability, Unsupported, make_scorer, warn_if_only_english
    from hf_rlft.summarization.trainer import ConstrainedSummarizationTrainer, SummarizationSFTTrainer

__getattr__, __dir__, __all__ = lazy_exports(__name__, __file__)

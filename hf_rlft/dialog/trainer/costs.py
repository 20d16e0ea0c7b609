"""Costs on the questions that the questioner samples."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_rlft.dialog.modeling.vocabulary import Vocabulary
from hf_rlft.dialog.rewards import plain
from hf_rlft.dialog.transcripts import as_prompt
from hf_rlft.dialog.turns import UNKNOWN, Dialog, split_turns
from hf_rlft.errors import InputError
from hf_rlft.objectives.centering import exact_mean, population_std
from hf_rlft.rewards.cost import Cost


def count_questions(vocabulary: Vocabulary, dialogs: Sequence[Dialog]) -> Counter[str]:
    """Count the questions that a bot can say, as it would spell them, made `plain`."""
    counts = Counter[str]()
    for words, times in Counter(tuple(words) for dialog in dialogs for words in split_turns(dialog)[1::2]).items():
        if UNKNOWN not in words:
            counts[plain(vocabulary.decode(words))] += times
    return counts


def question_columns(so_far: Sequence[list[str]], asked: Counter[str]) -> dict[str, list[Any]]:
    """Return what a cost is called with.

    Args:
        so_far: Each row's turns, which end with the question to charge.
        asked: `count_questions` of the human dialogs.
    """
    return {
        "prompts": [as_prompt(turns[:-1]) for turns in so_far],
        "completions": [turns[-1] for turns in so_far],
        "earlier_questions": [turns[1:-1:2] for turns in so_far],
        "times_asked": [asked[plain(turns[-1])] for turns in so_far],
    }


def question_costs(costs: Sequence[Cost], so_far: Sequence[list[str]], asked: Counter[str]) -> Tensor:
    """Return shape `(N, K)`, NaN where a cost does not apply."""
    columns, scores = question_columns(so_far, asked), []
    for cost in costs:
        scores.append(torch.tensor([torch.nan if score is None else float(score) for score in cost(**columns)]))
        if len(scores[-1]) != len(so_far) or scores[-1].isinf().any():
            raise InputError(f"The cost '{cost.name}' must give a finite number, or None, for each question.")
    return torch.stack(scores, dim=1)


def standardize(costs: Tensor, everyones: Tensor) -> Tensor:
    """Return z-scores among all processes' costs. One that does not apply, or does not vary, is 0."""
    mean, deviation = exact_mean(everyones.to(costs)), population_std(everyones.to(costs))
    return torch.where(deviation > 0, (costs - mean) / deviation, 0).nan_to_num(0)

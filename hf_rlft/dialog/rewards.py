"""What a round earns: the drop in feature error, the two explicit concerns, and the costs of its question.

`attention` has shape `(B, T, K)`, over `K` regions, and `real` has shape `(B, K)` and is false on padding.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_rlft.dialog.data.english import FILLERS, as_lines, plain
from hf_rlft.dialog.data.tokens import UNKNOWN, Dialog, Vocabulary, split_turns
from hf_rlft.errors import InputError
from hf_rlft.objectives.centering import exact_mean, population_std
from hf_rlft.rewards.cost import Cost

MARKED_FROM = 0.7


def feature_errors(guesses: Tensor, targets: Tensor) -> Tensor:
    """Return the squared distances `(B, T + 1)` of guesses `(B, T + 1, D)` from targets `(B, D)`."""
    return (guesses - targets[:, None]).square().sum(dim=-1)


def task_rewards(errors: Tensor) -> Tensor:
    """Return e_{t−1} − e_t, shape `(B, T)`."""
    return errors[:, :-1] - errors[:, 1:]


def diversity_rewards(attention: Tensor, real: Tensor) -> Tensor:
    """Return KL(α_t ‖ α_{t−1}) / the number of real regions, shape `(B, T)`. α_0 is uniform."""
    count = real.sum(dim=-1, keepdim=True)
    before = torch.cat([(real / count)[:, None], attention[:, :-1]], dim=1)
    # The floor is for a weight that has underflowed. `xlogy` makes 0 · log 0 nothing.
    ratio = attention / before.clamp(min=torch.finfo(attention.dtype).tiny)
    return torch.xlogy(attention, ratio).sum(dim=-1) / count


def marked_regions(attention: Tensor, real: Tensor) -> Tensor:
    """Scale each round's attention to [0, 1] over the real regions, and return those near the top, `(B, T, K)`."""
    lowest = attention.masked_fill(~real[:, None], torch.inf).amin(dim=-1, keepdim=True)
    scaled = (attention - lowest) / (attention.amax(dim=-1, keepdim=True) - lowest + 1e-8)
    return (scaled >= MARKED_FROM) & real[:, None]


def informativity_rewards(attention: Tensor, real: Tensor) -> Tensor:
    """Return 1 for a round that marks a region that no earlier round marked, else 0. Shape `(B, T)`."""
    marked = marked_regions(attention, real)
    return (marked & (marked.cumsum(dim=1) == 1)).any(dim=-1).to(attention.dtype)


def updated_baseline(baseline: float, mean_reward: float, dialogs: int) -> float:
    return (dialogs * baseline + mean_reward) / (dialogs + 1)


def repeated_questions(completions: list[str], earlier_questions: list[list[str]], **columns: Any) -> list[float]:
    """Return 1 for a question that its dialog has asked before, else 0."""
    pairs = zip(completions, earlier_questions, strict=True)
    return [float(plain(question) in map(plain, earlier)) for question, earlier in pairs]


def repeated_topics(completions: list[str], earlier_questions: list[list[str]], **columns: Any) -> list[float]:
    """Return 1 for a question with no word that is new to its dialog's questions, `FILLERS` aside.

    Where only the same words count as a repeat, "any trees" is followed by "any trees in the photo".
    """

    def topics(text: str) -> set[str]:
        return set(plain(re.sub(r" ?['’] ?[sS]\b", "", text)).split()) - FILLERS

    pairs = zip(completions, earlier_questions, strict=True)
    return [float(topics(question) <= topics(" ".join(earlier))) for question, earlier in pairs]


def question_words(completions: list[str], **columns: Any) -> list[float]:
    """Return each question's length. Without a limit on it, padding is the easy way not to repeat."""
    return [float(len(question.split())) for question in completions]


def novel_questions(times_asked: list[int], **columns: Any) -> list[float]:
    """Return 1 for a question that nobody asked in training. Nonsense is another easy way not to repeat."""
    return [float(times == 0) for times in times_asked]


COSTS: dict[str, Callable[..., Any]] = {
    cost.__name__: cost for cost in (repeated_questions, repeated_topics, question_words, novel_questions)
}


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
        "prompts": ["\n".join(as_lines(turns[:-1])) for turns in so_far],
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


def standardize(costs: Tensor, all_costs: Tensor) -> Tensor:
    """Return z-scores among all processes' costs. One that does not apply, or does not vary, is 0."""
    mean, deviation = exact_mean(all_costs.to(costs)), population_std(all_costs.to(costs))
    return torch.where(deviation > 0, (costs - mean) / deviation, 0).nan_to_num(0)

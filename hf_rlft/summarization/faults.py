"""Where a summary repeats itself, breaks off, pads or copies, so that RL can blame the very token.

A missed length is no token's fault. Blaming an early end teaches a model to add filler.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_rlft.summarization.text import copied_runs, is_finished, plain_words, sentences

# Takes a summary and its row of the data, and gives the blame at each character. Below 0, that is credit.
Finder = Callable[[str, Mapping[str, Any]], Mapping[int, float]]

_FEWEST_WORDS_IN_A_SENTENCE = 3
_FEWEST_USES = 50
_MOST_ENDINGS = 0.02
# So many letters stand for a word in any of its forms. A shorter word tells little, unless it is a number.
_STEM_LETTERS = 4


def find_open_words(references: Iterable[str]) -> list[str]:
    """Return the common words that hardly ever end a reference's sentence, such as "the", in any language."""
    uses: Counter[str] = Counter()
    endings: Counter[str] = Counter()
    for reference in references:
        for words in map(plain_words, sentences(reference)):
            uses.update(words)
            endings.update(words[-1:])
    return sorted(
        word for word, count in uses.items() if count >= _FEWEST_USES and endings[word] <= _MOST_ENDINGS * count
    )


def repeats(summary: str) -> list[int]:
    """Return the place of each word that completes a trigram which was there before."""
    found, seen, places = _placed_words(summary), set(), []
    for (first, _), (second, _), (third, place) in zip(found, found[1:], found[2:], strict=False):
        places += [place] * ((first, second, third) in seen)
        seen.add((first, second, third))
    return places


def breaks(open_words: Collection[str], summary: str) -> list[int]:
    """Return the place of each full stop that comes too early, and the summary's length if it lacks its last."""
    places, end = [], 0
    words: list[str] = []
    for sentence in sentences(summary):
        end, words = summary.index(sentence, end) + len(sentence), words + plain_words(sentence)
        # An initial or a "p.m." need not end its sentence.
        if re.search(r"(?<![\w'’])[^\W\d]\.$", sentence) and summary[end:].strip():
            continue
        if is_finished(sentence) and (len(words) < _FEWEST_WORDS_IN_A_SENTENCE or words[-1] in open_words):
            places.append(end - 1)
        words = []
    return places if is_finished(summary) else [*places, len(summary)]


def padding(open_words: Collection[str], document: str, summary: str) -> list[int]:
    """Return the place of each word of a later sentence that tells nothing more of the document.

    A sentence's first word is left out: a new name there tells nothing yet, and blame there would end a summary early.
    """

    def stems(words: Iterable[str]) -> set[str]:
        telling = (word for word in words if len(word) >= _STEM_LETTERS or any(map(str.isdigit, word)))
        return {word[:_STEM_LETTERS] for word in telling if word not in open_words}

    untold, places, end = stems(plain_words(document)), [], 0
    for number, sentence in enumerate(sentences(summary)):
        start = summary.index(sentence, end)
        end, rest = start + len(sentence), _placed_words(sentence)[1:]
        if number and not untold & stems(word for word, _ in rest):
            places += [start + place for _, place in rest]
        untold -= stems(plain_words(sentence))
    return places


def copies(document: str, summary: str) -> list[int]:
    """Return the place of each word that goes on with a run of copied words."""
    found = _placed_words(summary)
    runs = copied_runs(plain_words(document), [word for word, _ in found])
    return [found[number][1] for run in runs for number in run[1:]]


def tokens_at_fault(
    tokenizer: PreTrainedTokenizerBase,
    ids: Tensor,
    mask: Tensor,
    rows: Sequence[Mapping[str, Any]],
    finders: Sequence[Finder],
) -> Tensor:
    """Return `(B, T, K)`: each finder's blame, at the token that wrote the character or ended the text."""
    faults = torch.zeros(*ids.shape, len(finders))
    for number, (tokens, count, row) in enumerate(zip(ids.tolist(), mask.sum(dim=1).tolist(), rows, strict=True)):
        text = tokenizer.decode(tokens[:count], skip_special_tokens=True)
        found = [(column, *own) for column, find in enumerate(finders) for own in find(text, row).items()]
        if found and count:
            starts = tokenizer.batch_decode([tokens[: n + 1] for n in range(count)], skip_special_tokens=True)
            ends = [len(start) for start in starts]
            for column, place, blame in found:
                faults[number, min(bisect_right(ends, place), count - 1), column] = blame
    return faults.to(ids.device)


def _placed_words(summary: str) -> list[tuple[str, int]]:
    return [(plain[0], word.start()) for word in re.finditer(r"\S+", summary) if (plain := plain_words(word[0]))]

"""ROUGE, as Google's `rouge-score` counts it, with stemming, in any script."""

import unicodedata
from functools import cache, lru_cache
from typing import Any

import regex

from hf_rlft.data.segmentation import MARK, words

_LETTERS = regex.compile(rf"[\p{{L}}\p{{Nd}}][\p{{L}}\p{{Nd}}{MARK}]*", regex.V1)


class _Words:
    """`rouge-score`'s own tokenizer on English. That one drops other letters, so scores most other scripts 0."""

    def __init__(self) -> None:
        from nltk.stem.porter import PorterStemmer

        self._stem = lru_cache(maxsize=2**16)(PorterStemmer().stem)

    def tokenize(self, text: str) -> list[str]:
        found = _LETTERS.findall(" ".join(words(unicodedata.normalize("NFC", text).lower())))
        return [self._stem(word) if len(word) > 3 else word for word in found]


@cache
def _scorer(kind: str) -> Any:
    # Imported here, as NLTK takes a second to load.
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer([kind], tokenizer=_Words())


def rouge(text: str, reference: str, kind: str = "rougeL") -> float:
    """Return the F1, from 0 to 1. `kind` is `rouge1`, `rouge2` or `rougeL`."""
    return float(_scorer(kind).score(reference, text)[kind].fmeasure)

"""What can be measured in a summary. A word is whatever lies between white space."""

import re
from collections import defaultdict

_EDGE_MARKS = re.compile(r"^[\W_]+|[\W_]+$")
_SENTENCE_END = re.compile(
    r"""(?<!\bMr\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bMrs\.)(?<=[.!?])\s+|(?<=[.!?]["'”’)])\s+|\s*\n\s*"""
)
_TURN = re.compile(r"[^:\n]{1,40}:")


def count_words(text: str) -> int:
    return len(text.split())


def plain_words(text: str) -> list[str]:
    """Return the words in lower case, without the punctuation around them."""
    return [plain for word in text.split() if (plain := _EDGE_MARKS.sub("", word).casefold())]


def sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text.strip()) if sentence]


def lead(document: str) -> str:
    """Return the first three turns of a dialogue, or the first three sentences of any other text."""
    lines = [line.strip() for line in document.splitlines() if line.strip()]
    is_dialogue = len(lines) > 1 and 2 * sum(bool(_TURN.match(line)) for line in lines) > len(lines)
    return " ".join((lines if is_dialogue else sentences(document))[:3])


def is_finished(summary: str) -> bool:
    """Whether it ends as a sentence does."""
    return re.search(r"""[.!?。！？]["'”’)]*$""", summary.strip()) is not None


def repeated_trigram_share(summary: str) -> float | None:
    """Return 1 − distinct / all trigrams, or `None` if there are none."""
    words = plain_words(summary)
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else None


def copied_runs(source: list[str], words: list[str]) -> list[range]:
    """Return the places in `words` of each run that is also in `source`, taking the longest from left to right."""
    places = defaultdict(list)
    for place, word in enumerate(source):
        places[word].append(place)
    start, runs = 0, []
    while start < len(words):
        length, matching = 0, places[words[start]]
        while matching:
            length += 1
            following = words[start + length : start + length + 1]
            matching = [at for at in matching if following and source[at + length : at + length + 1] == following]
        runs += [range(start, start + length)] if length else []
        start += max(length, 1)
    return runs


def fragment_density(document: str, summary: str) -> float:
    """Return Σ (length of each run of copied words)² / the summary's length (Grusky et al., arXiv 1804.11283)."""
    words = plain_words(summary)
    return sum(len(run) ** 2 for run in copied_runs(plain_words(document), words)) / len(words) if words else 0.0


def mention_pattern(entity: str) -> re.Pattern[str]:
    """Match an entity by whole words, in any letter case."""
    return re.compile(r"(?<!\w)" + r"\s+".join(map(re.escape, entity.split())) + r"(?!\w)", re.IGNORECASE)


def count_mentions(entity: str, text: str) -> int:
    return len(mention_pattern(entity).findall(text))

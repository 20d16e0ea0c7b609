"""Finding the words of a summary that repeat, break off, pad or copy. A place is the index of a character."""

import re
from collections.abc import Collection, Iterator

import regex

from hf_rlft.summarization.data.text import (
    copied_runs,
    count_mentions,
    is_finished,
    placed_words,
    plain_words,
    sentence_spans,
)

_FEWEST_WORDS_IN_A_SENTENCE = 3
_PASSAGE_WORDS = 32
# So many letters stand for a word in any of its forms. A shorter word tells little, unless it is a number.
_STEM_LETTERS = 4
# In Chinese, Japanese and Korean, a letter is a syllable or a whole word.
_SYLLABLE, _STEM_SYLLABLES = regex.compile(r"[\p{Han}\p{Katakana}\p{Hangul}]"), 2


def missing_entities(text: str, entities: list[str]) -> float | None:
    return sum(not count_mentions(entity, text) for entity in entities) / len(entities) if entities else None


def repeats(summary: str) -> list[int]:
    """Return the place of each word that completes a trigram which was there before."""
    found, seen, places = placed_words(summary), set(), []
    for (first, _), (second, _), (third, place) in zip(found, found[1:], found[2:], strict=False):
        places += [place] * ((first, second, third) in seen)
        seen.add((first, second, third))
    return places


def stutters(open_words: Collection[str], summary: str) -> list[int]:
    """Return the place of each telling word that its sentence has already used, and of any word said twice in a row.

    In a narrow corpus, even "spokesman" can be an open word.
    """
    places = []
    for start, end in sentence_spans(summary):
        seen: list[str] = []
        for word, place in placed_words(summary[start:end]):
            is_telling = word not in open_words and _stem(word) is not None
            places += [start + place] * (word in (seen if is_telling else seen[-1:]))
            seen.append(word)
    return places


def breaks(open_words: Collection[str], summary: str, needs_full_stop: bool = True) -> list[int]:
    """Return the place of each full stop that comes too early, and the summary's length if it breaks off."""
    places, words = [], list[str]()
    for start, end in sentence_spans(summary):
        words += plain_words(sentence := summary[start:end])
        # An initial or a "p.m." need not end its sentence.
        if re.search(r"(?<![\w'’])[^\W\d]\.$", sentence) and summary[end:].strip():
            continue
        if is_finished(sentence) and (len(words) < _FEWEST_WORDS_IN_A_SENTENCE or words[-1] in open_words):
            places.append(end - 1)
        words = []
    can_end_here = not needs_full_stop and any(word not in open_words for word in plain_words(summary)[-1:])
    return places if is_finished(summary) or can_end_here else [*places, len(summary)]


def padding(open_words: Collection[str], document: str, summary: str) -> list[int]:
    """Return the place of each word of a later sentence that tells nothing more of the document."""
    later = [*_news(open_words, document, summary)][1:]
    return [place for is_news in later if not any(is_news.values()) for place in is_news]


def content_words(open_words: Collection[str], document: str, summary: str) -> list[int]:
    """Return the place of each word of the document that the summary had not yet used."""
    return [place for is_news in _news(open_words, document, summary) for place in is_news if is_news[place]]


def _news(open_words: Collection[str], document: str, summary: str) -> Iterator[dict[int, bool]]:
    """Yield, for each sentence, whether the word at each place is one of the document's that was still untold.

    A sentence's first word is left out: a new name there tells nothing yet, and blame there would end a summary early.
    """

    def stem(word: str) -> str | None:
        return None if word in open_words else _stem(word)

    untold = {*map(stem, plain_words(document))} - {None}
    for start, end in sentence_spans(summary):
        found, is_news = placed_words(summary[start:end]), {}
        for word, place in found[1:]:
            is_news[start + place] = stem(word) in untold
            untold.discard(stem(word))
        yield is_news
        untold -= {stem(word) for word, _ in found[:1]}


def strays(open_words: Collection[str], document: str, summary: str) -> list[int]:
    """Return the place of each telling word that is not in the passage of the document which its sentence draws on.

    A sentence that joins distant passages, or brings words of its own, is more often untrue.
    """

    def stem(word: str) -> str | None:
        return None if word in open_words else _stem(re.split("['’]", word)[0])

    source, places = [*map(stem, plain_words(document))], []
    for start, end in sentence_spans(summary):
        stems = {start + place: told for word, place in placed_words(summary[start:end]) if (told := stem(word))}
        wanted = set(stems.values())
        passages = [wanted.intersection(source[n : n + _PASSAGE_WORDS]) for n, x in enumerate(source) if x in wanted]
        # Of equal passages, the one that the sentence began with: later words are the ones that stray from it.
        best = max(passages, key=lambda has: (len(has), [x in has for x in stems.values()]), default=set())
        places += [place for place, told in stems.items() if told not in best]
    return places


def _stem(word: str) -> str | None:
    """Return what stands for a word in any of its forms, or `None` if it is too short to tell anything."""
    if _SYLLABLE.match(word):
        return word[:_STEM_SYLLABLES]
    return word[:_STEM_LETTERS] if len(word) >= _STEM_LETTERS or any(map(str.isdigit, word)) else None


def copies(document: str, summary: str) -> list[int]:
    """Return the place of each word that goes on with a run of copied words."""
    found = placed_words(summary)
    runs = copied_runs(plain_words(document), [word for word, _ in found])
    return [found[number][1] for run in runs for number in run[1:]]

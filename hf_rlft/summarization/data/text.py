"""What can be measured in a text, and the names that it mentions."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import regex

from hf_rlft.data import segmentation
from hf_rlft.data.segmentation import MARK, UNSPACED, sentences, word_spans
from hf_rlft.models.pretrained import read_config
from hf_rlft.tokens.text import TextTokenizer, load_tokenizer

_PLAIN = regex.compile(rf"[\p{{L}}\p{{N}}](?:.*[\p{{L}}\p{{N}}])?{MARK}*", regex.V1)
_FULL_STOP = regex.compile(r"""\p{Sentence_Terminal}["')[[\p{Pi}\p{Pf}\p{Pe}]--\p{ASCII}]]*$""", regex.V1)
_NO_FULL_STOPS = regex.compile(r"[\p{Thai}\p{Lao}]")
# Korean has spaces, but joins its particles to a name.
_JOINS = regex.compile(rf"[{UNSPACED}\p{{Hangul}}]", regex.V1)
_IN_A_WORD = regex.compile(rf"[[\p{{L}}\p{{N}}_{MARK}]--{_JOINS.pattern}]", regex.V1)
_TURN = re.compile(r"[^:：\n]{1,40}[:：]")
# Words that are common in English, and in few other languages.
_ENGLISH = {"the", "and", "to", "of", "with", "for", "that", "it", "at", "by", "from", "can", "she", "they", "you"}
_FEWEST_ENGLISH = 0.04
_WORDS_TO_TELL_A_LANGUAGE = 50
_FEWEST_USES = 50
_MOST_ENDINGS = 0.02
# The paper looks no further into a document.
_FIRST_WORDS = 400
_NUMERICAL = {"DATE", "TIME", "PERCENT", "MONEY", "QUANTITY", "ORDINAL", "CARDINAL"}
_DATES = (
    "monday tuesday wednesday thursday friday saturday sunday january february march april may june july august "
    "september october november december"
)
_NOT_NAMES = {*_DATES.split(), "i", "ok", "mr", "mrs", "ms", "dr"}
_PRONOUNS = ("he", "she", "they", "it", "his", "her", "their", "its")
_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")


def count_words(text: str) -> int:
    return len(segmentation.words(text))


def plain_words(text: str) -> list[str]:
    """Return the words in lower case, without the punctuation around them."""
    return [plain[0].casefold() for word in segmentation.words(text) if (plain := _PLAIN.search(word))]


def placed_words(text: str) -> list[tuple[str, int]]:
    """Return each of `plain_words` with the place where it starts."""
    found = ((_PLAIN.search(text[start:end]), start) for start, end in word_spans(text))
    return [(plain[0].casefold(), start) for plain, start in found if plain]


def sentence_spans(text: str) -> list[tuple[int, int]]:
    spans, end = [], 0
    for sentence in sentences(text):
        start = text.index(sentence, end)
        spans.append((start, end := start + len(sentence)))
    return spans


def first_words(text: str, count: int) -> str:
    """Return the text as far as the start of the word after these."""
    following = next(islice(word_spans(text), count, None), None)
    return text[: following[0]] if following else text


def is_english(texts: Iterable[str]) -> bool:
    """Tell by the commonest words, or by the alphabet alone if there are too few words for that."""
    found = [word for text in texts for word in plain_words(text)]
    if len(found) < _WORDS_TO_TELL_A_LANGUAGE:
        return 2 * sum(word.isascii() for word in found) >= len(found)
    return sum(word in _ENGLISH for word in found) >= _FEWEST_ENGLISH * len(found)


def lead(document: str) -> str:
    """Return the first three turns of a dialogue, or the first three sentences of any other text."""
    lines = [line.strip() for line in document.splitlines() if line.strip()]
    is_dialogue = len(lines) > 1 and 2 * sum(bool(_TURN.match(line)) for line in lines) > len(lines)
    return " ".join((lines if is_dialogue else sentences(document))[:3])


def is_finished(summary: str) -> bool:
    """Whether it ends as a sentence does. Thai and Lao mark no end, so there any letter can be the last."""
    summary = summary.strip()
    return bool(_FULL_STOP.search(summary) or _NO_FULL_STOPS.match(summary[-1:]))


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


def find_open_words(references: Iterable[str]) -> list[str]:
    """Return the common words that hardly ever end a reference's sentence, such as "the", in any language."""
    uses: Counter[str] = Counter()
    endings: Counter[str] = Counter()
    for reference in references:
        for words in map(plain_words, sentences(reference)):
            uses.update(words)
            endings.update(words[-1:])
    return sorted(word for word, n in uses.items() if n >= _FEWEST_USES and endings[word] <= _MOST_ENDINGS * n)


def mentions(entity: str, text: str) -> list[tuple[int, int]]:
    """Find an entity by whole words, in any letter case. In a script without spaces, it can stand anywhere."""
    pattern, spans, place = re.compile(r"\s+".join(map(re.escape, entity.split())), re.IGNORECASE), [], 0
    while pattern.pattern and (found := pattern.search(text, place)):
        start, end = found.span()
        edges = (text[start], text[:start][-1:]), (text[end - 1], text[end : end + 1])
        if all(_JOINS.match(inside) or not _IN_A_WORD.match(outside) for inside, outside in edges):
            spans.append((start, end))
            place = end
        else:
            place = start + 1
    return spans


def count_mentions(entity: str, text: str) -> int:
    return len(mentions(entity, text))


def opening(document: str) -> str:
    """Return the first 400 words, with their line breaks."""
    return first_words(document, _FIRST_WORDS)


def capitalized_names(text: str, context: str) -> list[str]:
    """Return the runs of capitalised words in a text that the context shows to be names.

    Such a word is capitalised inside a sentence or stands before a speaker's colon, and is never in lower case.
    """
    words = list(_WORD.finditer(context))
    lowercase = {word[0] for word in words if word[0].islower()}

    def shows_a_name(word: re.Match[str]) -> bool:
        before, after = context[max(0, word.start() - 2) : word.start()], context[word.end() : word.end() + 1]
        return after == ":" or (len(before) == 2 and before[1] == " " and (before[0].isalnum() or before[0] == ","))

    capitalized = (word for word in words if word[0][0].isupper() and not word[0].isupper() and shows_a_name(word))
    names = {word[0] for word in capitalized if word[0].lower() not in lowercase and word[0].lower() not in _NOT_NAMES}
    spans: list[list[int]] = []
    for word in _WORD.finditer(text):
        if word[0] in names and spans and text[spans[-1][1] : word.start()] == " ":
            spans[-1][1] = word.end()
        elif word[0] in names:
            spans.append([word.start(), word.end()])
    return list(dict.fromkeys(text[start:end] for start, end in spans))


def tagger(name: str) -> Callable[[str, str], list[str]]:
    """Return a finder that asks a Hub model for named entities, other than dates and numbers."""
    from transformers import pipeline

    read_config(name)
    tokenizer = TextTokenizer(load_tokenizer(name, "entity_model", needs_offsets=True)).renamed
    tag = pipeline("token-classification", name, tokenizer=tokenizer, aggregation_strategy="first", stride=32)

    def find(text: str, context: str) -> list[str]:
        found = (entity for entity in tag(text) if entity["entity_group"].upper() not in _NUMERICAL)
        return list(dict.fromkeys(text[entity["start"] : entity["end"]] for entity in found))

    return find


def focus_on(entities: Sequence[str], summary: str) -> str:
    """Keep the sentences that mention an entity, and those that go on from one of them with a pronoun."""
    kept, was_kept = [], False
    for sentence in sentences(summary):
        goes_on = was_kept and sentence.split()[0].lower() in _PRONOUNS
        if was_kept := goes_on or any(count_mentions(entity, sentence) for entity in entities):
            kept.append(sentence)
    return " ".join(kept) or summary

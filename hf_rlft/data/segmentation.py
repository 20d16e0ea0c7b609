"""Words, sentences and characters in any script.

White space and full stops decide wherever a script uses them. The rest is left to ICU, which has dictionaries for the
scripts that are written without spaces. Unicode's rules alone would make a word of each Chinese or Thai letter.
"""

import re
from collections.abc import Iterator

import regex
from icu4py.breakers import CharacterBreaker, SentenceBreaker, WordBreaker

# These two are sets in the syntax of `regex.V1`. `Line_Break=SA` is Thai, Lao, Khmer, Burmese and their relatives.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Line_Break=SA}]"
# Vowel signs and accents are part of a word, though `re` does not take them for letters.
MARK = r"[[\p{Mn}\p{Mc}]--\p{Variation_Selector}]"

_UNSPACED = regex.compile(UNSPACED, regex.V1)
# A smaller share of a text's letters is an emoticon or a quoted name.
_LEAST_UNSPACED = 0.05
_TITLES = "Mr|Mrs|Ms|Dr|Prof|Sen|Gov|Rep|Gen|Lt|Col|Sgt|Capt|Rev|St|Mt|vs"
_MONTHS = "Jan|Feb|Aug|Sept|Oct|Nov|Dec"
_SENTENCE_END = regex.compile(
    rf"""
    (?<!\b(?:{_TITLES})\.)
    (?!(?<=\b(?:\p{{L}}\.){{2,}}|\b(?:Inc|Corp|Co|Ltd|Jr)\.)\ \p{{Ll}})  # "at 5 p.m. today"
    (?!(?<=\bU\.[SKN]\.)\ )  # "the U.S. Senate" is commoner than a sentence that ends so.
    (?!(?<=\b(?:{_MONTHS})\.)\ \d)
    (?<=[.!?])\s+ | (?<=[.!?]["'”’“«»)])\s+ | \s*\n\s*
    """,
    regex.VERBOSE,
)
_OTHER_FULL_STOP = regex.compile(r"[\p{Sentence_Terminal}--\p{ASCII}]", regex.V1)
# ICU picks its dictionaries by the script, so needs no language.
_LOCALE = "und"


def is_unspaced(text: str) -> bool:
    """Whether the text is in a script that puts no spaces between its words, wholly or in part."""
    count = 0 if text.isascii() else len(_UNSPACED.findall(text))
    return count > 0 and count >= _LEAST_UNSPACED * sum(map(str.isalpha, text))


def word_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each word starts and ends. Punctuation stays with the word that it touches."""
    needs_dictionary = is_unspaced(text)
    for run in re.finditer(r"\S+", text):
        starts = [run.start()]
        if needs_dictionary and _UNSPACED.search(run[0]):
            segments = WordBreaker(run[0], _LOCALE).segments()
            starts += [run.start() + start for start, end in segments if any(map(str.isalnum, run[0][start:end]))][1:]
        yield from zip(starts, [*starts[1:], run.end()], strict=True)


def words(text: str) -> list[str]:
    return [text[start:end] for start, end in word_spans(text)] if is_unspaced(text) else text.split()


def sentences(text: str) -> list[str]:
    """Split at line breaks, at `.`, `!` or `?` before a space, and at the full stops of other scripts."""
    found: list[str] = []
    for part in _SENTENCE_END.split(text.strip()):
        found.append("")
        for piece in SentenceBreaker(part, _LOCALE) if _OTHER_FULL_STOP.search(part) else [part]:
            found[-1] += piece
            # ICU also breaks after "Dr.", which the pattern has kept whole.
            if _OTHER_FULL_STOP.search(piece):
                found.append("")
    return [sentence for sentence in map(str.strip, found) if sentence]


def count_characters(text: str) -> int:
    """Count what a reader sees as characters: a letter with its accents or vowel signs is one, and so is a space."""
    return len(text) if text.isascii() else sum(1 for _ in CharacterBreaker(text, _LOCALE).segments())

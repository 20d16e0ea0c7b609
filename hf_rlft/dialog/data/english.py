"""Dialogs as text, and the few English words that the costs, the extensions and the check of answers know."""

import re
import unicodedata
from collections.abc import Sequence

_FILLERS = (
    "a an the this that these those it its they them there is are be 's do does can could would you i see seen have "
    "has any anything of in on at to with or and what how visible present around nearby shown picture photo image pic "
    "photograph scene look like else , ."
)
# They name no topic of a question.
FILLERS = frozenset(_FILLERS.split())
# After `NO`, each kind counts one more. The last is any greater number too.
ANSWER_KINDS = (
    "",
    "yes yeah yep yup",
    "no nope not none 0 zero nobody",
    "1 one",
    "2 two",
    "3 three",
    "4 5 6 7 8 9 10 four five six seven eight nine ten few several many lots",
)
OTHER, YES, NO = range(3)
KIND_OF_WORD = {word: kind for kind, words in enumerate(ANSWER_KINDS) for word in words.split()}
# So that "i see 2" is of the kind of "2".
WORDS_THAT_DECIDE = 3
_IRREGULAR_PLURALS = {"person": "people", "knife": "knives", "mouse": "mice", "sheep": "sheep", "broccoli": "broccoli"}


def plural(name: str) -> str:
    """It is right for COCO's categories, and for most regular nouns."""
    name = name.lower()
    if name in _IRREGULAR_PLURALS:
        return _IRREGULAR_PLURALS[name]
    if name.endswith(("us", "ss", "ch", "sh", "x")):
        return f"{name}es"
    return name if name.endswith("s") else re.sub(r"(?<=[^aeiou])y$", "ie", name) + "s"


def plain(text: str) -> str:
    """Return a text as it is compared with others: in lower case, and with no punctuation."""
    # To `re`, a vowel sign or an accent that stands by itself is no part of a word.
    kept = re.sub(r"[^\w\s]", lambda sign: sign[0] * unicodedata.category(sign[0]).startswith("M"), text.lower())
    return " ".join(kept.split())


def as_lines(turns: Sequence[str]) -> list[str]:
    said = [f"A: {text}" if number % 2 else f"Q: {text}?" for number, text in enumerate(turns[1:])]
    return [f"Caption: {turns[0]}", *said]

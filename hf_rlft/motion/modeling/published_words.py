"""Captions as the published evaluator reads them: `lemma/POS` words, each in one of 15 classes."""

import re
from collections.abc import Container

CLASSES = (
    "VERB",
    "NOUN",
    "DET",
    "ADP",
    "NUM",
    "AUX",
    "PRON",
    "ADJ",
    "ADV",
    "Loc",
    "Body",
    "Obj",
    "Act",
    "Desc",
    "OTHER",
)
MAX_WORDS = 20
UNKNOWN = "unk"


def _by_word(classes: dict[str, str]) -> dict[str, str]:
    return {word: name for name, words in classes.items() for word in words.split()}


# The evaluator was trained with these words' tags overridden.
_OWN_CLASS = _by_word(
    {
        "Loc": "left right clockwise counterclockwise anticlockwise forward back backward up down straight curve",
        "Body": "arm chin foot feet face hand mouth leg waist eye knee shoulder thigh",
        "Obj": "stair dumbbell chair window floor car ball handrail baseball basketball",
        "Act": "walk run swing pick bring kick put squat throw hop dance jump turn stumble stop sit lift lower raise "
        "wash stand kneel stroll rub bend balance flap jog shuffle lean rotate spin spread climb",
        "Desc": "slowly carefully fast careful slow quickly happy angry sad happily angrily sadly",
    }
)
# What can be known of plain text with no tagger.
_LIKELY_TAG = _by_word(
    {
        "DET": "a an the this that these those both each another some his her their its",
        "ADP": "in on at to of with from into onto over under around across behind by for off out through toward "
        "towards above below before after along against like during",
        "NUM": "one two three four five six seven eight nine ten",
        "AUX": "is are was were be been being has",
        "PRON": "he she it they him them someone somebody something anything himself herself themselves itself who",
        "ADJ": "other same few several small large big high low short long wide quick opposite",
        "ADV": "then again twice once forwards backwards sideways upwards downwards ahead away forth together still",
        "OTHER": "and or but while as if not",
    }
)
_IRREGULAR_VERBS = _by_word(
    {
        "run": "ran",
        "sit": "sat",
        "stand": "stood",
        "throw": "threw thrown",
        "bend": "bent",
        "kneel": "knelt",
        "swing": "swung",
        "spin": "spun",
        "bring": "brought",
        "take": "took taken",
        "hold": "held",
        "fall": "fell fallen",
        "go": "goes going went gone",
        "do": "does doing did done",
        "lie": "lying",
    }
)


def classed_words(caption: str, vocabulary: Container[str]) -> list[tuple[str, int]]:
    """Return the words that the evaluator sees, with their classes, for `lemma/POS` words or for plain text."""
    parts = [token.rpartition("/") for token in caption.split()]
    is_tagged = all(slash and tag.isupper() for _, slash, tag in parts)
    words = [(word, tag) for word, _, tag in parts] if is_tagged else guess_tags(caption, vocabulary)
    classed = []
    for word, tag in [("sos", "OTHER"), *words[:MAX_WORDS], ("eos", "OTHER")]:
        word, tag = (word, _OWN_CLASS.get(word, tag)) if word in vocabulary else (UNKNOWN, "OTHER")
        classed.append((word, CLASSES.index(tag if tag in CLASSES else "OTHER")))
    return classed


def guess_tags(caption: str, vocabulary: Container[str]) -> list[tuple[str, str]]:
    """Stand in for spaCy, with which HumanML3D cut its nouns and verbs to their lemmas, by suffixes and word lists."""
    words: list[tuple[str, str]] = []
    for word in re.findall(r"[^\W\d_]+", re.sub(r"-|['’]s\b", "", caption.lower())):
        if word in _LIKELY_TAG or word.endswith("ly"):
            words.append((word, _LIKELY_TAG.get(word, "ADV")))
        elif word == "feet":
            words.append(("foot", "NOUN"))
        elif word in _IRREGULAR_VERBS:
            words.append((_IRREGULAR_VERBS[word], "VERB"))
        else:
            lemma = next((stem for stem in _stems(word) if stem in vocabulary), word)
            follows_subject = bool(words) and words[-1][1] in ("NOUN", "PRON", "ADV", "OTHER")
            words.append((lemma, "VERB" if lemma != word and (word[-1] != "s" or follows_subject) else "NOUN"))
    return words


def _stems(word: str) -> list[str]:
    if word in _OWN_CLASS or word.endswith("ss") or not (match := re.fullmatch(r"(.{2,}?)(ie[sd]|es|s|ed|ing)", word)):
        return []
    stem, suffix = match.groups()
    if suffix.startswith("ie"):
        return [stem + "y", stem + "ie"]
    return [stem] if suffix == "s" else [stem + "e", stem, *([stem[:-1]] if stem[-1] == stem[-2] else [])]

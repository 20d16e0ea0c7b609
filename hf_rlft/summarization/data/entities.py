"""Finding the names that a summary can be asked to mention."""

import re
from collections.abc import Callable, Sequence

from hf_rlft.models.pretrained import read_config
from hf_rlft.summarization.text import count_mentions, sentences
from hf_rlft.tokens.text import TextTokenizer, load_tokenizer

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
Finder = Callable[[str, str], list[str]]


def opening(document: str) -> str:
    """Return the first 400 words, with their line breaks."""
    return re.match(rf"\s*(?:\S+\s*){{0,{_FIRST_WORDS}}}", document)[0]  # type: ignore[index]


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


def tagger(name: str) -> Finder:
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

"""Which tokens of a summary take the blame for each cost."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_rlft.summarization.data.controls import LENGTH_BIN, Controls
from hf_rlft.summarization.data.text import fragment_density, is_finished, placed_words, sentence_spans
from hf_rlft.summarization.rewards.faults import (
    breaks,
    content_words,
    copies,
    padding,
    repeats,
    strays,
    stutters,
)

# Takes a summary and its row of the data, and gives the blame at each character. Below 0, that is credit.
Finder = Callable[[str, Mapping[str, Any]], Mapping[int, float]]

# A repeated word has a blame of 1. A copied one has less, since many words share it.
_COPYING_BLAME = 0.25
# More of it on the end token buys obedience with stub sentences, and less buys longer sentences that fall short.
_EARLY_END_BLAME = 0.7
# One token chooses to write a sentence of filler, which has several words.
_CHOICE_BLAME = 2.0


def copying_blame(controls: Controls, text: str, row: Mapping[str, Any]) -> dict[int, float]:
    """Blame the copied words of a summary that copies more than was asked, and credit those of one that copies less."""
    if (asked := row["abstractiveness"]) is None:
        return {}
    got = controls.abstractiveness(fragment_density(row["document"], text))
    places = set(copies(row["document"], text)) if got != asked else set()
    if got < asked:
        return dict.fromkeys(places, _COPYING_BLAME)
    # With credit for a repeat, the model copies one phrase for ever.
    return dict.fromkeys(places - set(repeats(text)), -_COPYING_BLAME)


def _excess(controls: Controls, text: str, row: Mapping[str, Any]) -> int:
    """By how many bins a text is longer than was asked."""
    asked = row.get(LENGTH_BIN)
    return 0 if asked is None else controls.length_bin(controls.length_of(text)) - asked


def length_blame(controls: Controls, text: str, row: Mapping[str, Any]) -> dict[int, float]:
    """Blame the last full stop of a summary that is too short, and in a long one the sentence that was one too many.

    With only the end token blamed, a model learns to add a stub such as "Ada will come." A single sentence that is too
    long is blamed where it overruns, or else only ending would ever be blamed, and the model would learn to run on.
    """
    if (excess := _excess(controls, text, row)) < 0:
        return {len(text): _EARLY_END_BLAME} | ({len(text.rstrip()) - 1: 1.0} if is_finished(text) else {})
    if len(spans := sentence_spans(text) if excess else []) == 1:
        overruns = (
            place for word, place in placed_words(text) if _excess(controls, text[: place + len(word)], row) > 0
        )
        return dict.fromkeys(islice(overruns, 1), 1.0)
    places = [start for (_, before), (start, _) in pairwise(spans) if _excess(controls, text[:before], row) == 0]
    return dict.fromkeys(places[-1:], 1.0)


def filler_blame(
    controls: Controls, open_words: Collection[str], text: str, row: Mapping[str, Any]
) -> dict[int, float]:
    """Blame each word of filler, and the choice that led to it: to go on, or to stop a sentence short of the length."""
    words = padding(open_words, row["document"], text)
    blame = dict.fromkeys(words, 1.0)
    for (_, before), (start, end) in pairwise(sentence_spans(text) if row.get(LENGTH_BIN) is not None else []):
        if any(start <= place < end for place in words):
            blame[before - 1 if _excess(controls, text[:before], row) < 0 else start] = _CHOICE_BLAME
    return blame


def content_finder(controls: Controls) -> Finder:
    open_words = set(controls.open_words)
    return lambda text, row: dict.fromkeys(content_words(open_words, row["document"], text), 1)


def fault_finders(controls: Controls, costs: list[str]) -> list[Finder]:
    """Return, for each cost, what finds the characters of a summary that cause it, if any do."""
    open_words = set(controls.open_words)
    known: dict[str, Finder] = {
        "repeated_trigrams": lambda text, row: dict.fromkeys(repeats(text), 1),
        "repeated_words": lambda text, row: dict.fromkeys(stutters(open_words, text), 1),
        "stray_words": lambda text, row: dict.fromkeys(strays(open_words, row["document"], text), 1),
        "fragments": lambda text, row: dict.fromkeys(breaks(open_words, text, controls.needs_full_stop), 1),
        "filler": partial(filler_blame, controls, open_words),
        "abstractiveness": partial(copying_blame, controls),
    }
    # Unless filler is charged, blame for an early end teaches a model to add some.
    if "filler" in costs:
        known[LENGTH_BIN] = partial(length_blame, controls)
    return [known.get(name, lambda text, row: {}) for name in costs]


def tokens_at_fault(
    tokenizer: PreTrainedTokenizerBase,
    ids: Tensor,
    mask: Tensor,
    rows: Sequence[Any],
    finders: Sequence[Finder],
    with_spaces: bool = False,
) -> Tensor:
    """Return `(B, T, K)`: each finder's blame, at the token that wrote the character or ended the text.

    Args:
        with_spaces: Whether a bare space before that token shares its blame. SentencePiece begins a rare word so. If
            that choice went free, a model would learn to write such words, and then loose letters, in place of others.
    """
    faults = torch.zeros(*ids.shape, len(finders))
    for number, (tokens, count, row) in enumerate(zip(ids.tolist(), mask.sum(dim=1).tolist(), rows, strict=True)):
        text = tokenizer.decode(tokens[:count], skip_special_tokens=True)
        found = [(column, *fault) for column, find in enumerate(finders) for fault in find(text, row).items()]
        if found and count:
            starts = tokenizer.batch_decode([tokens[: n + 1] for n in range(count)], skip_special_tokens=True)
            ends = [len(start) for start in starts]
            for column, place, blame in found:
                faults[number, at := min(bisect_right(ends, place), count - 1), column] = blame
                if with_spaces and at and not starts[at - 1][ends[at - 2] if at > 1 else 0 :].strip():
                    faults[number, at - 1, column] = blame
    return faults.to(ids.device)

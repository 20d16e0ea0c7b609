"""Rewards and costs, as TRL reward functions. A cost is `None` where its control was not asked for.

They read the columns `document` and `summary`, and the fields of `Request`.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from hf_rlft.rewards.reward import Reward, Scores
from hf_rlft.rewards.rouge import rouge
from hf_rlft.rewards.text_models import BERTScore
from hf_rlft.runs.scorers import Makers, Options
from hf_rlft.summarization import controls as names
from hf_rlft.summarization.answers import Answerability
from hf_rlft.summarization.controls import Controls
from hf_rlft.summarization.faults import Finder, breaks, copies, padding, repeats
from hf_rlft.summarization.text import (
    count_mentions,
    count_words,
    fragment_density,
    is_finished,
    plain_words,
    repeated_trigram_share,
    sentences,
)

# Each name, with the options that it takes beside the common ones.
REWARDS: dict[str, tuple[str, ...]] = {"rouge_l": (), "bertscore": ("model", "layer", "baseline", "max_length")}
# Each cost, with the control that it needs, if any.
CONTROL_OF = {
    "length_bin": names.LENGTH_BIN,
    "length": names.LENGTH,
    "abstractiveness": names.ABSTRACTIVENESS,
    **dict.fromkeys(["missing_entities", "repeated_entities", "qa"], names.ENTITIES),
    **dict.fromkeys(["repeated_trigrams", "conjunction", "unfinished", "fragments", "filler"]),
}
COSTS: dict[str, tuple[str, ...]] = {**dict.fromkeys(CONTROL_OF, ()), "qa": ("model", "max_length")}
_BERTSCORE_WORDS = 200
# Less than that of a repeat, since many words share it.
_COPYING_BLAME = 0.25


def length_bin_distance(controls: Controls, text: str, asked: int | None) -> float | None:
    return (
        None
        if asked is None
        else abs(controls.length_bin(count_words(text)) - asked) / (len(controls.length_edges) + 1)
    )


def length_distance(text: str, asked: int | None) -> float | None:
    return None if asked is None else abs(count_words(text) - asked) / asked


def abstractiveness_distance(controls: Controls, text: str, document: str, asked: int | None) -> float | None:
    if asked is None or not text.strip():
        return None if asked is None else 1.0
    return abs(controls.abstractiveness(fragment_density(document, text)) - asked) / (len(controls.density_edges) + 1)


def repeated_trigrams(text: str) -> float:
    """1 under three words, so that saying nothing is no way to avoid repeats."""
    return 1.0 if (share := repeated_trigram_share(text)) is None else share


def missing_entities(text: str, entities: list[str]) -> float | None:
    return sum(not count_mentions(entity, text) for entity in entities) / len(entities) if entities else None


def repeated_entities(text: str, entities: list[str]) -> float | None:
    """The share of sentences that name one of the entities twice."""
    twice = [any(count_mentions(entity, sentence) > 1 for entity in entities) for sentence in sentences(text)]
    return sum(twice) / max(len(twice), 1) if entities else None


def conjunction(text: str, reference: str) -> float:
    """Joining two copied clauses with "but" is a cheap way to look abstractive, and often untrue."""
    return float("but" in plain_words(text) and "but" not in plain_words(reference))


def unfinished(text: str) -> float:
    return float(not is_finished(text))


def fragments(open_words: Collection[str], text: str) -> float:
    """A full stop in mid-sentence is the cheapest way to meet a length."""
    return float(bool(breaks(open_words, text)))


def filler(open_words: Collection[str], text: str, document: str) -> float:
    """Once repeats are charged, a stock sentence is the cheapest way to meet a length."""
    return float(bool(padding(open_words, document, text)))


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


def fault_finders(controls: Controls, costs: list[str]) -> list[Finder]:
    """Return, for each cost, what finds the characters of a summary that cause it, if any do."""
    open_words = set(controls.open_words)
    known: dict[str, Finder] = {
        "repeated_trigrams": lambda text, row: dict.fromkeys(repeats(text), 1),
        "fragments": lambda text, row: dict.fromkeys(breaks(open_words, text), 1),
        "filler": lambda text, row: dict.fromkeys(padding(open_words, row["document"], text), 1),
        "abstractiveness": partial(copying_blame, controls),
    }
    return [known.get(name, lambda text, row: {}) for name in costs]


def makers(controls: Controls) -> Makers:
    """Return what makes each reward and cost. A model is loaded only if it is asked for."""
    of_rows: dict[str, tuple[Any, ...]] = {
        "rouge_l": (rouge, "summary"),
        "length_bin": (partial(length_bin_distance, controls), "length_bin"),
        "length": (length_distance, "length"),
        "abstractiveness": (partial(abstractiveness_distance, controls), "document", "abstractiveness"),
        "repeated_trigrams": (repeated_trigrams,),
        "missing_entities": (missing_entities, "entities"),
        "repeated_entities": (repeated_entities, "entities"),
        "conjunction": (conjunction, "summary"),
        "unfinished": (unfinished,),
        "fragments": (partial(fragments, set(controls.open_words)),),
        "filler": (partial(filler, set(controls.open_words)), "document"),
    }
    return {
        **{name: partial(_row_by_row, name, function, columns) for name, (function, *columns) in of_rows.items()},
        "bertscore": _bertscore,
        "qa": lambda options: Answerability(**options.of_model()),
    }


def _row_by_row(name: str, function: Callable[..., float | None], columns: list[str], options: Options) -> Reward:
    def score(**given: list[Any]) -> Scores:
        return [function(*row) for row in zip(*given.values(), strict=True)]

    # These take less time than a cache would.
    return Reward(score, name=name, columns=["completions", *columns], cache_size=0)


def _bertscore(options: Options) -> Reward:
    model = BERTScore(**options.of_model())

    def score(completions: list[str], summary: list[str]) -> list[float]:
        return model(*([" ".join(text.split()[:_BERTSCORE_WORDS]) for text in side] for side in (completions, summary)))

    return Reward(score, name="bertscore", columns=["completions", "summary"])

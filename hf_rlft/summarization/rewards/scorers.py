"""Rewards and costs, as TRL reward functions. A cost is `None` where its control was not asked for."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForQuestionAnswering

from hf_rlft.data.segmentation import sentences
from hf_rlft.errors import InputError, suggest
from hf_rlft.rewards.reward import Reward, Scores
from hf_rlft.rewards.rouge import rouge
from hf_rlft.rewards.text_models import BERTScore, Support, TextModel
from hf_rlft.runs.scorers import Makers, Options, build_scorer
from hf_rlft.summarization.data.controls import ABSTRACTIVENESS, ENTITIES, LENGTH, LENGTH_BIN, Controls
from hf_rlft.summarization.data.text import (
    count_mentions,
    first_words,
    fragment_density,
    is_english,
    is_finished,
    mentions,
    plain_words,
    repeated_trigram_share,
)
from hf_rlft.summarization.rewards.faults import breaks, missing_entities, padding, strays, stutters

logger = logging.getLogger(__name__)

# Each name, with the options that it takes beside the common ones.
REWARDS: dict[str, tuple[str, ...]] = {"rouge_l": (), "bertscore": ("model", "layer", "baseline", "max_length")}
# Each cost, with the control that it needs, if any.
CONTROL_OF = {
    **{control: control for control in (LENGTH_BIN, LENGTH, ABSTRACTIVENESS)},
    **dict.fromkeys(["missing_entities", "repeated_entities", "qa"], ENTITIES),
    **dict.fromkeys(["repeated_trigrams", "repeated_words", "conjunction", "unfinished", "fragments", "filler"]),
    **dict.fromkeys(["stray_words", "unsupported"]),
}
COSTS: dict[str, tuple[str, ...]] = dict.fromkeys(CONTROL_OF, ())
COSTS |= dict.fromkeys(["qa", "unsupported"], ("model", "max_length"))
# What knows only English unless it is given a `model`, and what to do about that.
_ONLY_ENGLISH = {
    "conjunction": 'It looks for the word "but", so remove it.',
    **dict.fromkeys(["bertscore", "qa", "unsupported"], "Set its `model` to one that knows the language."),
}
_OF_WORDING = ("repeated_trigrams", "repeated_words", "unfinished", "fragments", "filler", "stray_words")
_REFERENCES_JUDGED = 500
_BERTSCORE_WORDS = 200
_MOST_ANSWER_TOKENS = 15
_MASK = "[MASK]"
_ENTAILED = 0.5


def make_scorer(name: str, controls: Controls, **options: Any) -> Callable[..., Scores]:
    """Return a built-in reward or cost as a TRL reward function. A recipe takes the same names.

    The rewards are `rouge_l` and `bertscore`, which takes the options `model`, `layer` and `baseline`. Each cost is
    `None` where its control was not asked for.

    | cost | value |
    |---|---|
    | `length_bin`, `abstractiveness` | The distance from the requested bin, over the number of bins. |
    | `length` | The distance from the requested length, over that length. |
    | `missing_entities` | The share of the requested entities that are absent. |
    | `repeated_entities` | The share of sentences that name a requested entity twice. |
    | `qa` | How badly the summary answers questions about the entities. See `Answerability`. |
    | `repeated_trigrams` | 1 − distinct trigrams / all trigrams, and 1 under three words. |
    | `repeated_words` | 1 if a sentence uses a telling word twice, or any word twice in a row. |
    | `conjunction` | 1 if the summary has "but" and the reference has not. |
    | `unfinished` | 1 if the summary does not end as a sentence does. |
    | `fragments` | 1 if it is unfinished, or a sentence has under three words or ends on an open word. |
    | `filler` | 1 if a later sentence has, after its first word, no telling word of the document not yet used. |
    | `stray_words` | 1 if a sentence's telling words do not all come from one passage of 32 words in the document. |
    | `unsupported` | The share of sentences that the document does not entail. See `Unsupported`. |

    An *open word* is one that the training references use at least 50 times and hardly ever end a sentence on, such as
    "the". A corpus of a few hundred pairs has few of them. A *telling word* is any other word of four letters or more,
    or a number, and it matches by its first four letters. In Chinese characters, katakana or Hangul, any word counts,
    and matches by its first two. So `filler` also flags a sentence that paraphrases, or whose news is a short word such
    as "bus". If most references have no full stop, as with headlines, `fragments` asks for none.

    A *sentence* ends at a line break, at `.`, `!` or `?` before a space, and at another script's full stop, such as
    `。`, `।` or `؟`. Only common English abbreviations are known, so the German `z. B.` ends a sentence. Thai and Lao
    have no full stop: a line is one sentence, `filler` finds nothing in it, and it always counts as finished.

    `conjunction` knows only English, and so do the default models of `bertscore`, `qa` and `unsupported`. Each warns on
    other text.

    Args:
        name: One of the names above.
        controls: The `controls` of the `Summarizer` that is trained.
        options: What a recipe would give for that name, such as `model` or `batch_size`.
    """
    if name not in (known := makers(controls)):
        raise InputError(f"There is no reward or cost '{name}'. {suggest(name, known)}")
    return build_scorer(name, Options(**options), known, torch.get_default_device())


def costs_of_references(names: Iterable[str], controls: Controls, pairs: Dataset) -> dict[str, float]:
    """Return the mean, on some references, of each of these costs that judges wording alone."""
    some = pairs.select(range(0, len(pairs), max(1, len(pairs) // _REFERENCES_JUDGED)))
    columns = {"prompts": some["document"][:], "completions": some["summary"][:], "document": some["document"][:]}
    costs = {name: make_scorer(name, controls)(**columns) for name in names if name in _OF_WORDING}
    return {name: float(np.nanmean(np.array(values, float))) for name, values in costs.items()}


def makers(controls: Controls) -> Makers:
    """Return what makes each reward and cost. A model is loaded only if it is asked for."""
    open_words = set(controls.open_words)
    # A function of one summary, and the further columns that it takes.
    of_rows: dict[str, tuple[Any, ...]] = {
        "rouge_l": (rouge, "summary"),
        "length_bin": (partial(length_bin_distance, controls), "length_bin"),
        "length": (partial(length_distance, controls), "length"),
        "abstractiveness": (partial(abstractiveness_distance, controls), "document", "abstractiveness"),
        # It is 1 under three words, so that saying nothing is no way to avoid repeats.
        "repeated_trigrams": (lambda text: 1 if (share := repeated_trigram_share(text)) is None else share,),
        "missing_entities": (missing_entities, "entities"),
        "repeated_entities": (repeated_entities, "entities"),
        "unfinished": (lambda text: not is_finished(text),),
        # A full stop in mid-sentence is the cheapest way to meet a length.
        "fragments": (lambda text: bool(breaks(open_words, text, controls.needs_full_stop)),),
        # Once repeats are charged, a stock sentence is the cheapest way to meet a length.
        "filler": (lambda text, document: bool(padding(open_words, document, text)), "document"),
        # Once filler is charged, saying a word again is the cheapest way to lengthen a sentence.
        "repeated_words": (lambda text: bool(stutters(open_words, text)),),
        "stray_words": (lambda text, document: bool(strays(open_words, document, text)), "document"),
    }
    return {
        **{name: partial(_row_by_row, name, function, columns) for name, (function, *columns) in of_rows.items()},
        "conjunction": _conjunction,
        "bertscore": _bertscore,
        "qa": lambda options: Answerability(**options.of_model()),
        "unsupported": lambda options: Unsupported(**options.of_model()),
    }


def _row_by_row(name: str, function: Callable[..., float | None], columns: list[str], options: Options) -> Reward:
    def score(**given: list[Any]) -> Scores:
        return [function(*row) for row in zip(*given.values(), strict=True)]

    # These take less time than a cache would.
    return Reward(score, name=name, columns=["completions", *columns], cache_size=0)


def warn_if_only_english(name: str, model: str | None, texts: Iterable[str]) -> None:
    """Warn if the reward or cost `name` knows only English, and these texts are in another language.

    There is no warning if the user has named a `model` for it.
    """
    if name in _ONLY_ENGLISH and model is None and not is_english(texts):
        logger.warning("'%s' knows only English, and this text is in another language. %s", name, _ONLY_ENGLISH[name])


class _LanguageCheck:
    """Looks at the first batch of a scorer, which may be used with no recipe."""

    def __init__(self, name: str, model: str | None) -> None:
        self.name, self.model, self.is_done = name, model, False

    def __call__(self, texts: list[str]) -> None:
        if not self.is_done:
            warn_if_only_english(self.name, self.model, set(texts))
        self.is_done = True


def _conjunction(options: Options) -> Reward:
    """Joining two copied clauses with "but" is a cheap way to look abstractive, and often untrue."""
    check_language = _LanguageCheck("conjunction", None)

    def score(completions: list[str], summary: list[str]) -> list[float]:
        check_language(summary)
        pairs = zip(completions, summary, strict=True)
        return ["but" in {*plain_words(text)} - {*plain_words(reference)} for text, reference in pairs]

    return Reward(score, name="conjunction", columns=["completions", "summary"], cache_size=0)


def _bertscore(options: Options) -> Reward:
    model, check_language = BERTScore(**options.of_model()), _LanguageCheck("bertscore", options.model)

    def start(text: str) -> str:
        return " ".join(first_words(text, _BERTSCORE_WORDS).split())

    def score(completions: list[str], summary: list[str]) -> list[float]:
        check_language(summary)
        return model([*map(start, completions)], [*map(start, summary)])

    return Reward(score, name="bertscore", columns=["completions", "summary"])


def length_distance(controls: Controls, text: str, asked: int | None) -> float | None:
    return None if asked is None else abs(controls.length_of(text) - asked) / asked


def length_bin_distance(controls: Controls, text: str, asked: int | None) -> float | None:
    bins = len(controls.length_edges) + 1
    return None if asked is None else abs(controls.length_bin(controls.length_of(text)) - asked) / bins


def abstractiveness_distance(controls: Controls, text: str, document: str, asked: int | None) -> float | None:
    if asked is None or not text.strip():
        return None if asked is None else 1.0
    return abs(controls.abstractiveness(fragment_density(document, text)) - asked) / (len(controls.density_edges) + 1)


def repeated_entities(text: str, entities: list[str]) -> float | None:
    """The share of sentences that name one of the entities twice."""
    twice = [any(count_mentions(entity, sentence) > 1 for entity in entities) for sentence in sentences(text)]
    return sum(twice) / max(len(twice), 1) if entities else None


class Unsupported(Reward):
    """The cost `unsupported`: the share of a summary's sentences that the document does not entail.

    An NLI (natural language inference) model reads each sentence beside the document. The sentence is supported if the
    probability of entailment is 0.5 or more. A long document is read in overlapping windows, and the best window
    counts, so evidence that lies in two distant windows is not found. An empty summary costs 1, so that saying nothing
    is no way to avoid the cost.

    Small NLI models reject many good sentences, so set the limit near what the model gives your references, and not
    near 0. No shipped recipe uses this cost: on chats the small models do not see who did what, and a larger one is
    several times slower than the rest of a step. It has been trained against only on tiny models, in the tests.

    Args:
        model: The NLI model, as a Hub id or a folder.
        max_length: The most tokens that the model reads at once. A window takes three quarters of them.
        device: The device of the NLI model.
    """

    DEFAULT = Support.DEFAULT

    def __init__(self, model: str = DEFAULT, max_length: int = 512, device: str | None = None) -> None:
        super().__init__(name="unsupported", columns=["completions", "document"])
        self.support = Support(model, max_length, device)
        self._check_language = _LanguageCheck("unsupported", None if model == self.DEFAULT else model)

    def score(self, completions: list[str], document: list[str]) -> Scores:  # type: ignore[override]
        """Return the cost of each summary in `completions`."""
        self._check_language(document)
        claims = list(map(sentences, completions))
        premises = [whole for whole, of_row in zip(document, claims, strict=True) for _ in of_row]
        entailed = iter(self.support(premises, [claim for of_row in claims for claim in of_row]))
        return [float(np.mean([next(entailed) < _ENTAILED for _ in of_row])) if of_row else 1.0 for of_row in claims]


class Answerability(Reward):
    """The cost `qa`: can the reference's facts about each entity be read out of the summary?

    Each question is a sentence of the reference with a requested entity masked. The cost is minus the mean F1 of an
    extractive model's answers, 0 for an empty summary, and `None` with no questions.

    Args:
        model: The question-answering model. The default, a stock SQuAD model, only stands in for the paper's, which was
            tuned on such questions.
        max_length: The most tokens that the model reads at once.
        device: The device of that model.
    """

    DEFAULT = "distilbert/distilbert-base-cased-distilled-squad"

    def __init__(self, model: str = DEFAULT, max_length: int = 256, device: str | None = None) -> None:
        super().__init__(name="qa", columns=["completions", "summary", "entities"])
        self.reader = TextModel(AutoModelForQuestionAnswering, model, max_length, device)
        self._check_language = _LanguageCheck("qa", None if model == self.DEFAULT else model)

    def score(self, completions: list[str], summary: list[str], entities: list[list[str]]) -> Scores:  # type: ignore[override]
        """Return the cost of each summary in `completions`."""
        self._check_language(summary)
        mask = self.reader.text_tokenizer.markup(_MASK)
        quizzes = [cloze_questions(*pair, mask) for pair in zip(summary, entities, strict=True)]
        asked = [(question, text) for text, quiz in zip(completions, quizzes, strict=True) for question, _ in quiz]
        answers = iter(self.answer([question for question, _ in asked], [text for _, text in asked]))
        f1s = ([answer_f1(next(answers), truth) for _, truth in quiz] for quiz in quizzes)
        return [-float(np.mean(of_quiz)) if of_quiz else None for of_quiz in f1s]

    def answer(self, questions: list[str], contexts: list[str]) -> list[str]:
        """Return the likeliest span of each context."""
        answers = [""] * len(questions)
        for rows, tokens in self.reader.batches(questions, contexts):
            output = self.reader.model(**tokens)
            for index, row in enumerate(rows):
                places = [place for place, side in enumerate(tokens.sequence_ids(index)) if side == 1]
                if not places:
                    continue
                scores = output.start_logits[index, places, None] + output.end_logits[index, None, places]
                is_span = torch.ones_like(scores, dtype=torch.bool).triu().tril(_MOST_ANSWER_TOKENS - 1)
                first, last = divmod(int(scores.masked_fill(~is_span, -torch.inf).argmax()), len(places))
                start, end = (tokens.token_to_chars(index, places[token]) for token in (first, last))
                answers[row] = contexts[row][start.start : end.end]
        return answers


def cloze_questions(reference: str, entities: Sequence[str], mask: str = _MASK) -> list[tuple[str, str]]:
    """Return each sentence of the reference with one entity masked, and that entity."""
    return [
        (sentence[:start] + mask + sentence[end:], entity)
        for sentence in sentences(reference)
        for entity in entities
        for start, end in mentions(entity, sentence)[:1]
    ]


def answer_f1(answer: str, truth: str) -> float:
    """SQuAD's F1 of words, which ignores case, punctuation and articles."""
    got, wanted = (Counter(w for w in plain_words(text) if w not in ("a", "an", "the")) for text in (answer, truth))
    return 2 * (got & wanted).total() / max(got.total() + wanted.total(), 1)

"""The question-answering check: can the reference's facts about an entity be read out of the summary?"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModelForQuestionAnswering

from hf_rlft.rewards.reward import Reward, Scores
from hf_rlft.rewards.text_models import TextModel
from hf_rlft.summarization.text import mention_pattern, plain_words, sentences

DEFAULT_MODEL = "distilbert/distilbert-base-cased-distilled-squad"
_MOST_ANSWER_TOKENS = 15
_MASK = "[MASK]"


def cloze_questions(reference: str, entities: Sequence[str], mask: str = _MASK) -> list[tuple[str, str]]:
    """Return each sentence of the reference with one entity masked, and that entity."""
    pairs = ((sentence, entity) for sentence in sentences(reference) for entity in entities)
    masked = ((mention_pattern(entity).subn(mask, sentence, count=1), entity) for sentence, entity in pairs)
    return [(question, entity) for (question, count), entity in masked if count]


def answer_f1(answer: str, truth: str) -> float:
    """SQuAD's F1 of words, which ignores case, punctuation and articles."""
    mine, theirs = (
        Counter(word for word in plain_words(text) if word not in ("a", "an", "the")) for text in (answer, truth)
    )
    return 2 * (mine & theirs).total() / max(mine.total() + theirs.total(), 1)


class Answerability(Reward):
    """A cost: minus the mean F1 of an extractive model's answers. 0 for an empty summary; `None` with no questions."""

    def __init__(self, model: str = DEFAULT_MODEL, max_length: int = 256, device: str | None = None) -> None:
        super().__init__(name="qa", columns=["completions", "summary", "entities"])
        self.reader = TextModel(AutoModelForQuestionAnswering, model, max_length, device)

    def score(self, completions: list[str], summary: list[str], entities: list[list[str]]) -> Scores:  # type: ignore[override]
        mask = self.reader.text_tokenizer.markup(_MASK)
        quizzes = [cloze_questions(*pair, mask) for pair in zip(summary, entities, strict=True)]
        asked = [(question, text) for text, quiz in zip(completions, quizzes, strict=True) for question, _ in quiz]
        answers = iter(self.answer([question for question, _ in asked], [text for _, text in asked]))
        return [
            -float(np.mean([answer_f1(next(answers), truth) for _, truth in quiz])) if quiz else None
            for quiz in quizzes
        ]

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

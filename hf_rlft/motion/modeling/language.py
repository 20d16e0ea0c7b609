"""How motions, captions and reasoning are written as text.

This differs from MoRL's code, which scores a code without its token's offset, has different prompts for training and
sampling, never teaches `</answer>`, and leaves the answer in the reasoning, which then entails itself.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_rlft.tokens.grammar import Grammar
from hf_rlft.tokens.text import TextTokenizer

START, END = "<Motion>", "</Motion>"
THINK, END_THINK, ANSWER, END_ANSWER = "<think>", "</think>", "<answer>", "</answer>"
TAGS = (START, END, THINK, END_THINK, ANSWER, END_ANSWER)
T2M, M2T = "t2m", "m2t"
# What each task's prompt template holds.
PLACEHOLDERS = {T2M: "{caption}", M2T: "{motion}"}
MIN_CODES, MAX_CODES = 4, 52
# With the closing tag and the end of the sequence.
MAX_COMPLETION_LENGTH = MAX_CODES + 2
# How many codes a model reads of the motion before its own, and of the motion after it.
START_CODES, END_CODES = 4, 3
# `TextTokenizer.markup`, for a string that is to be tokenized. It is applied to all but the user's text.
Markup = Callable[[str], str]

_REFINE = "\nImprove this reasoning: "
_CODE = re.compile(r"<Motion_([0-9]+)>")
_MOTION = re.compile(rf"(?:{_CODE.pattern})+{END}")
# Reasoning and captions are text, and may spell a tag. So a tag counts only beside what the layout puts next to it.
_REASONING = re.compile(rf"(.*)({END_THINK}\s*{ANSWER})", re.DOTALL)
_BEFORE_CODES = re.compile(rf"\A(?:{ANSWER}\s*)?{START}(?=\s*<Motion_[0-9])")


@dataclass(frozen=True)
class Request:
    """A caption, and what else a motion has to fit.

    Attributes:
        num_codes: How many codes to write. 0 leaves that to the model.
        start_codes: The last codes of a motion to go on from.
        end_codes: The first codes of a motion to lead into.
    """

    caption: str
    num_codes: int = 0
    start_codes: Sequence[int] = ()
    end_codes: Sequence[int] = ()

    def __str__(self) -> str:
        return self.caption

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Request":
        return cls(**{column.name: row[column.name] for column in fields(cls) if column.name in row})


# What a prompt is about: a caption or a request, or a motion's codes.
Subject = str | Request | Sequence[int]


def as_request(caption: Subject) -> Request:
    return caption if isinstance(caption, Request) else Request(str(caption))


def code_tokens(codebook_size: int) -> list[str]:
    return [f"<Motion_{code}>" for code in range(codebook_size)]


def write_codes(codes: Sequence[int]) -> str:
    """Return a completion. It has no spaces, since each would be a token."""
    return spell_codes(codes) + END


def spell_codes(codes: Sequence[int]) -> str:
    return "".join(f"<Motion_{code}>" for code in codes)


def split_reasoning(completion: str) -> tuple[str, str]:
    """Return the reasoning, which may be empty, and the answer without its opening tags or `</answer>`.

    `<think>` is in the prompt, so the reasoning is all that comes before the last `</think><answer>`.
    """
    reasoning, _, answer = _partition(completion)
    return reasoning.strip(), _BEFORE_CODES.sub("", answer.strip()).removesuffix(END_ANSWER).strip()


def _partition(completion: str) -> tuple[str, str, str]:
    found = _REASONING.match(completion)
    return (found[1], found[2], completion[found.end() :]) if found else ("", "", completion)


def read_codes(completion: str) -> list[int]:
    """Return every code in the answer, whether or not it is in the codebook."""
    return [int(code) for code in _CODE.findall(split_reasoning(completion)[1])]


def is_valid(completion: str, codebook_size: int) -> bool:
    """Whether a completion is a whole motion that can be decoded, and nothing else."""
    codes = read_codes(completion)
    is_whole = _MOTION.fullmatch(split_reasoning(completion)[1].replace(" ", "")) is not None
    return is_whole and MIN_CODES <= len(codes) <= MAX_CODES and max(codes) < codebook_size


def motion_grammar(tokenizer: PreTrainedTokenizerBase, codebook_size: int) -> Grammar:
    return Grammar(tokenizer, [(code_tokens(codebook_size), MIN_CODES, MAX_CODES), END])


@dataclass(frozen=True)
class Layout:
    """How one task's prompts end, and what follows them.

    Attributes:
        max_reasoning_length: In tokens. 0 is a model that answers at once.
        max_caption_length: In tokens, for `m2t`.
        text_token_ids: Those that reasoning and captions may use. `None` is all of the base model's.
        seconds_per_code: Prompts state durations by this. It is 0 for a model that has not learned to read them.
        max_clip_codes: The longest duration that it has learned, in codes.
        reads_end_codes: Whether it has learned to lead into a given motion. If not, it is not shown that motion.
        changes_actions: Whether it has learned to follow its caption after the codes of another action.
    """

    task: str = T2M
    max_reasoning_length: int = 0
    max_caption_length: int = 64
    text_token_ids: Sequence[int] | None = None
    seconds_per_code: float = 0.0
    max_clip_codes: int = MAX_CODES
    reads_end_codes: bool = False
    changes_actions: bool = False

    def to_dict(self) -> dict[str, Any]:
        """A model that reads captions alone is stored as the first release can open it."""
        of_requests = ("seconds_per_code", "max_clip_codes", "reads_end_codes", "changes_actions")
        return {name: value for name, value in asdict(self).items() if self.seconds_per_code or name not in of_requests}

    @property
    def max_completion_length(self) -> int:
        answer = MAX_COMPLETION_LENGTH if self.task == T2M else self.max_caption_length + 2
        tags = 4 if self.task == T2M else 2
        return answer + (self.max_reasoning_length + tags if self.max_reasoning_length else 0)

    def prompt(self, template: str, subject: Subject, draft: str = "", markup: Markup = str) -> str:
        """Return the prompt for a subject. With a `draft`, it asks for better reasoning than that.

        Start codes follow `<Motion>`, as if the model had written them, so the duration counts them too. A model that
        reasons is given them only after its reasoning.
        """
        if isinstance(subject, str | Request):
            written, request = str(subject), as_request(subject)
        else:
            written, request = markup(START + write_codes(subject)), Request("")
        text = markup(template).replace(PLACEHOLDERS[self.task], written)
        if self.max_reasoning_length and draft:
            text += _REFINE + draft
        if self.seconds_per_code and request.num_codes:
            text += f"\n {(len(request.start_codes) + request.num_codes) * self.seconds_per_code:.1f}"
        opening = START + spell_codes(request.start_codes) if self.task == T2M else ANSWER
        ending = spell_codes(request.end_codes) if self.reads_end_codes else ""
        return text + markup(ending + (THINK if self.max_reasoning_length else opening))

    def completion(self, reasoning: str, answer: str | Sequence[int], markup: Markup = str) -> tuple[str, str]:
        """Return a completion in its two regions: up to and with the answer's opening tags, and the rest."""
        written = answer + markup(END_ANSWER) if isinstance(answer, str) else markup(write_codes(answer))
        if not self.max_reasoning_length:
            return "", written
        if self.task == T2M:
            return reasoning + markup(END_THINK + ANSWER + START), written + markup(END_ANSWER)
        return reasoning + markup(END_THINK + ANSWER), written

    def marked_up(self, completion: str, markup: Markup) -> str:
        """Return a decoded completion as `completion` would have written it."""
        reasoning, tags, answer = _partition(completion) if self.max_reasoning_length else ("", "", completion)
        caption = answer.removesuffix(END_ANSWER) if self.task == M2T else ""
        return reasoning + markup(tags) + caption + markup(answer[len(caption) :])

    def grammar(self, tokenizer: PreTrainedTokenizerBase, codebook_size: int) -> Grammar:
        if self.task == T2M and not self.max_reasoning_length:
            return motion_grammar(tokenizer, codebook_size)
        words = self.text_token_ids or sorted(text_token_ids(tokenizer))
        thought = [(words, 0, self.max_reasoning_length), END_THINK, ANSWER] if self.max_reasoning_length else []
        motion = [START, (code_tokens(codebook_size), MIN_CODES, MAX_CODES), END]
        answer = motion if self.task == T2M else [(words, 1, self.max_caption_length)]
        return Grammar(tokenizer, [*thought, *answer, END_ANSWER])  # type: ignore[list-item]


def text_tokenizer(tokenizer: PreTrainedTokenizerBase) -> TextTokenizer:
    return TextTokenizer(tokenizer, [*TAGS, *filter(_CODE.fullmatch, tokenizer.get_added_vocab())])


def text_token_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Return the tokens of plain text: no code, tag or special token."""
    added = tokenizer.added_tokens_decoder.items()
    ours = {i for i, token in added if token.special or token.content in TAGS or _CODE.fullmatch(token.content)}
    return set(tokenizer.get_vocab().values()) - ours - set(tokenizer.all_special_ids)

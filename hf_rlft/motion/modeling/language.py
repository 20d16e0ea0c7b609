"""How motions are written as text."""

import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from hf_rlft.tokens.grammar import Grammar

START, END = "<Motion>", "</Motion>"
TAGS = (START, END, "<think>", "</think>", "<answer>", "</answer>")
MIN_CODES, MAX_CODES = 4, 52
# With the closing tag and the end of the sequence.
MAX_COMPLETION_LENGTH = MAX_CODES + 2

_CODE = re.compile(r"<Motion_([0-9]+)>")
_MOTION = re.compile(rf"(?:{_CODE.pattern})+{END}")


def code_tokens(codebook_size: int) -> list[str]:
    return [f"<Motion_{code}>" for code in range(codebook_size)]


def write_codes(codes: Sequence[int]) -> str:
    """Return a completion. It has no spaces, since each would be a token."""
    return "".join(f"<Motion_{code}>" for code in codes) + END


def read_codes(completion: str) -> list[int]:
    """Return every code that a text mentions, whether or not it is in the codebook."""
    return [int(code) for code in _CODE.findall(completion)]


def is_valid(completion: str, codebook_size: int) -> bool:
    """Whether a completion is a whole motion that can be decoded, and nothing else."""
    codes = read_codes(completion)
    is_whole = _MOTION.fullmatch(completion.replace(" ", "")) is not None
    return is_whole and MIN_CODES <= len(codes) <= MAX_CODES and max(codes) < codebook_size


def motion_grammar(tokenizer: PreTrainedTokenizerBase, codebook_size: int) -> Grammar:
    return Grammar(tokenizer, [(code_tokens(codebook_size), MIN_CODES, MAX_CODES), END])

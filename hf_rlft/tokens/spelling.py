"""The bytes that each of a tokenizer's tokens stands for, as llguidance needs them."""

import re
from functools import lru_cache
from weakref import WeakKeyDictionary, proxy

import llguidance
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_ANSWER = "the answer"
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}
_SPELLINGS: WeakKeyDictionary[PreTrainedTokenizerBase, "Spelling"] = WeakKeyDictionary()


class Spelling:
    """Reads a tokenizer through what it decodes, so that a grammar holds for the text that a reward is given.

    llguidance's own reader refuses T5's tokenizer, and takes every added token in angle brackets for a special one.
    Get one from `spelling_of`.

    Attributes:
        size: The number of the tokenizer's ids.
        tokens: The bytes of each id. After them come the bytes that no token writes alone, which are never sampled.
        drops_first_space: Whether decoding drops a space that begins the text, as SentencePiece does.
        end_token_ids: The end-of-sequence token, and the one with which the chat template ends a turn, as Gemma's does.
    """

    bos_token_id = None

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.eos_token_id, self.length = proxy(tokenizer), tokenizer.eos_token_id, len(tokenizer)
        vocabulary, to_text = tokenizer.get_vocab(), tokenizer.convert_tokens_to_string
        special = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        special.update(tokenizer.all_special_ids)
        # A token is read after a letter, since at the start it may lose its space.
        letter = next(name for name in sorted(vocabulary, key=len) if name.isalnum() and name.isascii())
        self.size = max(vocabulary.values()) + 1
        self.tokens = [b""] * self.size
        start = len(to_text([letter]))
        for name, id_ in vocabulary.items():
            if id_ not in special:
                self.tokens[id_] = _as_bytes(name, to_text([letter, name])[start:])
        # Where two tokens have one spelling, the tokenizer's own choice is not one of its `<0x41>`.
        by_preference = sorted(vocabulary, key=lambda name: (not name.startswith("<0x"), -vocabulary[name]))
        self._ids = {self.tokens[vocabulary[name]]: vocabulary[name] for name in by_preference}
        spaced = [name for name, id_ in vocabulary.items() if re.fullmatch(rb" \w+", self.tokens[id_])]
        self.drops_first_space = bool(spaced) and not to_text(spaced[:1]).startswith(" ")

        self.special_token_ids = [id_ for id_, spelled in enumerate(self.tokens) if not spelled]
        for id_ in self.special_token_ids:
            self.tokens[id_] = f"<{id_}>".encode()
        for missing in (bytes([byte]) for byte in range(256) if bytes([byte]) not in self._ids):
            self._ids[missing] = len(self.tokens)
            self.tokens.append(missing)
        self.end_token_ids = {self.eos_token_id, *special.intersection(_after_a_turn(tokenizer)[:1])}
        self._longest = max(map(len, self._ids))
        self.encode = lru_cache(maxsize=4096)(self._encode)
        self.for_engine = llguidance.LLTokenizer(llguidance.TokenizerWrapper(proxy(self)))

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)

    def _encode(self, text: bytes) -> list[int]:
        """Return tokens that spell exactly these bytes: the tokenizer's own if it has any, and else the longest."""
        # SentencePiece puts a space before a text, so it is also asked for the end of a longer one.
        for lead in ("", "\n", "0"):
            whole = lead + text.decode(errors="replace")
            ids = self.tokenizer.encode(whole, add_special_tokens=False, split_special_tokens=True, verbose=False)
            for start in range(min(len(ids), 4)):
                is_text = not set(ids[start:]).intersection(self.special_token_ids)
                if is_text and b"".join(self.tokens[id_] for id_ in ids[start:]) == text:
                    return ids[start:]
        ids = []
        while text:
            length = next(n for n in range(min(len(text), self._longest), 0, -1) if text[:n] in self._ids)
            ids.append(self._ids[text[:length]])
            text = text[length:]
        return ids


def spelling_of(tokenizer: PreTrainedTokenizerBase) -> Spelling:
    known = _SPELLINGS.get(tokenizer)
    if known is None or (known.length, known.eos_token_id) != (len(tokenizer), tokenizer.eos_token_id):
        known = _SPELLINGS[tokenizer] = Spelling(tokenizer)
    return known


def _after_a_turn(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _ANSWER}]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except (TemplateError, TypeError, ValueError):
        return []
    return tokenizer.encode(text.partition(_ANSWER)[2].strip(), add_special_tokens=False)


def _as_bytes(name: str, decoded: str) -> bytes:
    """A token that is part of a character does not decode, so its bytes are read from its name."""
    if "\N{REPLACEMENT CHARACTER}" in decoded:
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        if _BYTE_OF.keys() >= set(name):
            return bytes(map(_BYTE_OF.__getitem__, name))
    return decoded.encode()

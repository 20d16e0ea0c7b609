"""Tokenizers: loading one, learning a tiny one, and reading a user's text so that none of it is a control token."""

import json
import re
import secrets
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hf_rlft.errors import InputError

_SECRET = secrets.token_hex(8)
_ALIAS = re.compile(rf"<{_SECRET}:(\d+)>")


class TextTokenizer:
    """Calls a tokenizer so that `</s>` in a text is spelled out, as any other characters are.

    It keeps a copy of the tokenizer whose control tokens have names that no text holds. `split_special_tokens` is not
    enough: it misses added tokens that are not special, and T5's own vocabulary still turns `</s>` into the end.

    Args:
        tags: Added tokens that control the model, though they are not special.

    Attributes:
        renamed: That copy, for a library that needs a real tokenizer. Decode with the original.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tags: Iterable[str] = ()) -> None:
        named = {*tags, *tokenizer.all_special_tokens}
        self._aliases = {
            token.content: f"<{_SECRET}:{number}>"
            for number, token in tokenizer.added_tokens_decoder.items()
            # Some CLIP models pad with "!", which is also a word of ordinary text.
            if (token.special or token.content in named) and len(token.content.strip()) > 1
        }
        self._controls = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)")
        self.renamed = _renamed(tokenizer, self._aliases) if tokenizer.is_fast else tokenizer

    def markup(self, template: str) -> str:
        """Return a string in which the control tokens do count. Join it with text, and tokenize the whole."""
        return self._controls.sub(lambda found: self._aliases[found[0]], template)

    def __call__(self, *sides: Sequence[str], **options: Any) -> Any:
        """Tokenize a batch of texts, or with two sides of pairs. The options are those of the tokenizer."""
        if self.renamed.is_fast:
            return self.renamed(*map(list, sides), **options)
        # A tokenizer that is written in Python can only spell all of its added tokens, or none.
        spelled = next(filter(None, (self._controls.search(text) for side in sides for text in side)), None)
        restored = [
            [_ALIAS.sub(lambda alias: self.renamed.convert_ids_to_tokens(int(alias[1])), text) for text in side]
            for side in sides
        ]
        if spelled and restored != list(map(list, sides)):
            raise InputError(
                f"'{spelled.string[:60]}' holds {spelled[0]}, which {type(self.renamed).__name__} cannot read as text. "
                "Remove it, or name a model that has a tokenizer.json."
            )
        return self.renamed(*restored, split_special_tokens=bool(spelled), **options)

    def ids(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        return self(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"] if texts else []


def load_tokenizer(name: str | Path, key: str = "", needs_offsets: bool = False) -> PreTrainedTokenizerBase:
    """Load a model's tokenizer. `key` is the setting that names the model, for errors."""
    subject = f"{key}: the tokenizer of '{name}'" if key else f"The tokenizer of '{name}'"
    no_files = InputError(f"{subject} has no vocabulary. Save the tokenizer's files beside the model.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    # The `tokenizers` library raises a bare `Exception` for a broken file.
    except Exception as error:
        reason = str(error).strip()
        # This message also suggests libraries, but comes when there is no file for them to read.
        if reason.startswith("Couldn't instantiate the backend tokenizer"):
            raise no_files from None
        if command := _install_command(reason):
            raise InputError(f"{subject} needs a library that is not installed. Run `{command}`.") from None
        first_line = reason.partition("\n")[0]
        raise InputError(f"{subject} cannot be loaded: {first_line}") from None
    # With no files, transformers makes a tokenizer of little but the special tokens, to which every word is unknown.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise no_files
    if needs_offsets and not tokenizer.is_fast:
        raise InputError(f"{subject} cannot say where its tokens are in a text. Name a model with a tokenizer.json.")
    return tokenizer


def _install_command(reason: str) -> str | None:
    # Without these two, transformers takes a SentencePiece file for tiktoken's, and asks for that library.
    has_both = all(map(find_spec, ("sentencepiece", "google", "google.protobuf")))
    if not has_both and re.search("sentencepiece|protobuf|tiktoken", reason, re.IGNORECASE):
        return "pip install sentencepiece protobuf"
    return found[0] if (found := re.search(r"pip install [\w-]+", reason)) else None


def _renamed(tokenizer: PreTrainedTokenizerBase, aliases: dict[str, str]) -> PreTrainedTokenizerBase:
    """Return a copy in which every token has its id, and some have other names."""
    saved = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    for token in saved["added_tokens"]:
        if token["content"] in aliases:
            token.update(content=aliases[token["content"]], normalized=False, single_word=False)
    model = saved["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {aliases.get(piece, piece): number for piece, number in model["vocab"].items()}
        model["unk_token"] = aliases.get(model["unk_token"], model["unk_token"])
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if aliases.keys().isdisjoint([*pair, "".join(pair)])]
    roles = {role: getattr(tokenizer, role) for role in ("pad_token", "unk_token")}
    kept = ("model_input_names", "model_max_length", "padding_side", "truncation_side")
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(saved)),
        **{role: aliases.get(token, token) for role, token in roles.items() if token},
        **{setting: getattr(tokenizer, setting) for setting in kept},
    )


# In place of a model's name: a tiny one with random weights, which needs no download.
UNTRAINED = "untrained"


def learn_tokenizer(texts: Iterable[str], lowercase: bool) -> PreTrainedTokenizerFast:
    """Learn the words of these texts. Any other text is spelled in bytes."""
    backend = Tokenizer(models.BPE())
    if lowercase:
        backend.normalizer = normalizers.Lowercase()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1024, special_tokens=["<eos>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>")

"""Small tokenizers of each kind, trained on a few lines, and random models for them."""

import json
import string
from functools import cache

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests import tiny

_LINES = [
    '{"name": "Ada", "age": 36, "tags": ["red", "green"], "ok": true, "next": null}',
    '{"speakers": ["Ada", "Bo"], "last": "Bo", "score": -0.25}',
    "The answer is positive, not negative or neutral. Café, 東京 and 12:30 too.\n\nyes no maybe",
]
KINDS = ["byte-level", "sentencepiece", "added tokens"]


@cache
def tokenizer(kind):
    """Also `t5`, which has no token for a byte, nor for a brace."""
    special = ["<eos>", "<pad>", "<unk>"]
    if kind in ("byte-level", "added tokens"):
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
        alphabet = list(string.ascii_letters + string.digits + ".,-:")
    lines = _LINES[2:] if kind == "t5" else _LINES
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(lines * 3, trainer)
    if kind == "sentencepiece":
        merges = [tuple(pair) for pair in json.loads(backend.to_str())["model"]["merges"]]
        vocabulary = backend.get_vocab()
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        backend.model = models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>", unk_token="<unk>", padding_side="left"
    )
    if kind == "added tokens":
        made.add_tokens(["<think>", "</think>", "<code_1>", "Zed", '"id"'])
        made.add_special_tokens({"additional_special_tokens": ["<|turn|>"]})
    made.chat_template = (
        "{% for m in messages %}{{ m.role }}\n{{ m.content }}<eos>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant\n{% endif %}"
    )
    return made


def model(kind, name="llama", spare_rows=5):
    """With rows that no token has, as many real models."""
    return tiny.model(name, vocab_size=len(tokenizer(kind)) + spare_rows)

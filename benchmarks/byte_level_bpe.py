"""A byte-level BPE tokenizer as large as today's, made with no download from the Python source that is installed."""

import sysconfig
import tempfile
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"


def byte_level_bpe(size: int) -> transformers.PreTrainedTokenizerFast:
    """Return `size` tokens, of which the last is the end. Training takes a while, so the result is kept."""
    path = Path(tempfile.gettempdir()) / f"hf_rlft_bpe_{size}.json"
    if not path.exists():
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        folders = [Path(sysconfig.get_path("stdlib")), Path(transformers.__file__).parent]
        files = sorted(file for folder in folders for file in folder.rglob("*.py"))
        trainer = trainers.BpeTrainer(
            vocab_size=size - 1, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), max_token_length=32
        )
        backend.train_from_iterator((file.read_text("utf-8", "replace") for file in files), trainer)
        backend.add_special_tokens([END])
        if backend.get_vocab_size() != size:
            raise ValueError(f"The source that is installed gives only {backend.get_vocab_size()} of {size} tokens.")
        path.write_text(backend.to_str(), encoding="utf-8")
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(path), eos_token=END, padding_side="left")

"""The bots' model folder."""

from pathlib import Path

from transformers import AutoTokenizer

from hf_rlft.data.storage import MANIFEST, read_json, write_json
from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.modeling.vocabulary import Vocabulary
from hf_rlft.errors import InputError
from hf_rlft.models.saving import load_model

_VOCABULARY = "vocabulary.json"


def save_bots(bots: DialogBots, folder: Path, stage: str) -> None:
    bots.save_pretrained(folder)
    # The bots have no use for one, and it would be a file of its own kind.
    bots.vocabulary.tokenizer.chat_template = None
    bots.vocabulary.tokenizer.save_pretrained(folder / "tokenizer")
    write_json(folder / _VOCABULARY, {"token_ids": bots.vocabulary.token_ids})
    write_json(folder / MANIFEST, {"system": "dialog", "stage": stage})


def load_bots(folder: Path) -> DialogBots:
    bots, token_ids = load_model(DialogBots, folder), read_json(folder / _VOCABULARY)["token_ids"]
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer", local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}: cannot be loaded ({str(error).splitlines()[0]}). Copy the folder whole.") from None
    bots.vocabulary = Vocabulary(tokenizer, token_ids)
    return bots

"""Refusing, before any training, a recipe that could not work on its data."""

from typing import Any

from datasets import DatasetDict

from hf_rlft.dialog.data.rows import settings_of
from hf_rlft.dialog.modeling.building import lm_config
from hf_rlft.errors import InputError
from hf_rlft.tokens.text import UNTRAINED, load_tokenizer


def check(splits: DatasetDict, configs: dict[str, Any]) -> None:
    for split, dialogs in splits.items():
        if len(dialogs):
            settings_of(dialogs).require_same(settings_of(splits["train"]), f"The {split} split", "the train split")
    _require_disjoint(splits)
    sft = configs["sft"]
    if "rl" in configs and configs["rl"].most_human_rounds >= sft.rounds:
        raise InputError(
            f"rl.most_human_rounds: is {configs['rl'].most_human_rounds}, which leaves no self-play in a game of "
            f"{sft.rounds} rounds. Lower it."
        )
    if sft.model_name_or_path != UNTRAINED:
        lm_config(sft.model_name_or_path, sft.num_hidden_layers)
        load_tokenizer(sft.model_name_or_path, "sft.model_name_or_path")


def _require_disjoint(splits: DatasetDict) -> None:
    """By the caption too, since VisDial's own images reuse COCO's ids."""
    homes: dict[tuple[int, str], str] = {}
    for split, dialogs in splits.items():
        for image_id, caption in zip(dialogs["image_id"][:], dialogs["caption"][:], strict=True):
            if (home := homes.setdefault((image_id, caption), split)) != split:
                raise InputError(
                    f"Image {image_id} is in both the {home} and the {split} split. Keep it in one. "
                    "VisDial v1.0's train split holds all of v0.9's val split, so do not mix their files."
                )

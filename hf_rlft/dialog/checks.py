"""Refusing, before any training, a recipe that could not work on its data."""

from typing import Any

from datasets import DatasetDict

from hf_rlft.dialog.data.rows import settings_of
from hf_rlft.dialog.modeling.building import lm_config
from hf_rlft.errors import InputError
from hf_rlft.tokens.untrained import UNTRAINED


def check(splits: DatasetDict, configs: dict[str, Any]) -> None:
    for split, dialogs in splits.items():
        if len(dialogs):
            settings_of(dialogs).require_same(settings_of(splits["train"]), f"The {split} split", "the train split")
    sft = configs["sft"]
    if "rl" in configs and configs["rl"].most_human_rounds >= sft.rounds:
        raise InputError(
            f"rl.most_human_rounds: is {configs['rl'].most_human_rounds}, which leaves no self-play in a game of "
            f"{sft.rounds} rounds. Lower it."
        )
    if sft.model != UNTRAINED:
        lm_config(sft.model, sft.num_hidden_layers)

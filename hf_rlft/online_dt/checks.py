"""Refusing, before any training, a recipe that could not work on its data."""

import logging
import math
from typing import Any

from datasets import DatasetDict

from hf_rlft.errors import InputError
from hf_rlft.online_dt.data.rows import environment_of, episodes_of, seeds_of

logger = logging.getLogger(__name__)


def check(splits: DatasetDict, configs: dict[str, Any]) -> None:
    environment = environment_of(splits["train"])
    environment.make().close()
    episodes_of(splits["train"])
    action = environment.spaces.action
    # That of a uniform policy. Short of its target for ever, the temperature would grow without end.
    most = sum(map(math.log, action.choices or [2] * action.size))
    for name, config in configs.items():
        if name == "evaluation":
            for split in {"validation", "test"} & splits.keys():
                seeds_of(splits[split], config.episodes, "evaluation.episodes")
            continue
        if config.target_entropy is not None and config.target_entropy >= most:
            raise InputError(f"{name}.target_entropy: no policy in {environment.id} can pass {most:.3f}. Lower it.")
        if config.eval_strategy != "no" or config.eval_on_start:
            seeds_of(splits["validation"], config.validation_episodes, f"{name}.validation_episodes")
    if len({configs[name].max_steps for name in ("further_offline", "online") if name in configs}) > 1:
        logger.warning("`further_offline` and `online` differ in `max_steps`, so the first is no fair control.")

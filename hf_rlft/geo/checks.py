"""Refusing, before any training, a recipe that could not work on its data."""

import logging
from typing import Any

from datasets import DatasetDict

from hf_rlft.errors import InputError
from hf_rlft.geo.data.atlas import blanks_of, find_areas
from hf_rlft.geo.data.embedding import require_same_embedding, settings_of
from hf_rlft.geo.grid import check_distances
from hf_rlft.tokens.text import load_tokenizer

logger = logging.getLogger(__name__)


def check(splits: DatasetDict, configs: dict[str, Any]) -> None:
    embedding, prepared_for = settings_of(splits["train"])
    grid_size, budget = configs["gasp"].grid_size or prepared_for, configs["gasp"].budget
    for stage in ("gasp", "ppo"):
        for name in ("distances", "validation_distances") if stage in configs else ():
            check_distances(getattr(configs[stage], name), grid_size, budget, f"{stage}.{name}")
    configs["evaluation"].check(grid_size, budget)
    if embedding.goal_encoder:
        try:
            load_tokenizer(embedding.goal_encoder, "prepare.goal_encoder")
        except InputError as error:
            # The data holds its goals' embeddings, so it can be trained on where the encoder is not.
            logger.warning("%s Training does not need it, but `generate --goal_text` will.", error)
    for split, images in splits.items():
        if len(images):
            require_same_embedding(settings_of(images)[0], embedding, f"The {split} split", "the train split")
            for name, blank in zip(images["id"], blanks_of(images), strict=True):
                find_areas(name, blank, grid_size)

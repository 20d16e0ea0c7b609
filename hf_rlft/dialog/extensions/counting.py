"""Rounds that count a category, written from the regions and put among a human dialog's.

People seldom ask how many chairs there are. So the answerer cannot count, the head does not know what a count is worth,
and self-play never tries it. The bots then settle on a code instead, in which idle questions get false answers.

The trainers call `with_counting_rounds` on their training split.
"""

import logging
from collections import Counter

import numpy as np
from datasets import Dataset, concatenate_datasets

from hf_rlft.dialog.data.dataset import objects_of
from hf_rlft.dialog.data.english import plural

logger = logging.getLogger(__name__)

_MOST_COUNTED = 8
# The others are about any image's categories, so mostly have the answer "none".
_SHARE_ABOUT_OWN_IMAGE = 0.4


def counting_question(category: str) -> str:
    return f"how many {plural(category)} are there"


def with_counting_rounds(dialogs: Dataset, rounds: int, seed: int) -> Dataset:
    """Add so many rounds to each dialog, at random places and about distinct categories. The options are left out."""
    if not rounds:
        return dialogs
    if not (objects := [Counter(names) for names in objects_of(dialogs)]):
        logger.warning(
            "The regions have no categories (`categories.json`), so the recipe's `counting_rounds` adds nothing. "
            "That is expected with pictures."
        )
        return dialogs
    images_with = Counter(name for counts in objects for name in counts)
    names, overall = list(images_with), np.array(list(images_with.values())) / images_with.total()

    generator, talks = np.random.default_rng(seed), dialogs.select_columns(["questions", "answers"]).to_dict()
    for counts, questions, answers in zip(objects, talks["questions"], talks["answers"], strict=True):
        present = np.array([name in counts for name in names]) / len(counts)
        chances = _SHARE_ABOUT_OWN_IMAGE * present + (1 - _SHARE_ABOUT_OWN_IMAGE) * overall
        for name in generator.choice(names, min(rounds, len(names)), replace=False, p=chances).tolist():
            place = generator.integers(len(questions) + 1)
            questions.insert(place, counting_question(name))
            answers.insert(place, "lots" if counts[name] > _MOST_COUNTED else str(counts[name] or "none"))
    rest = dialogs.remove_columns([*talks, "options", "gt_index", "relevance"])
    return concatenate_datasets([rest, Dataset.from_dict(talks)], axis=1)

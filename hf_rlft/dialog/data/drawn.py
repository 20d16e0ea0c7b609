"""A made-up world: a few things placed in a scene, a caption that names one, and talk that is mostly idle."""

from collections import Counter
from itertools import cycle, islice
from typing import Any

import numpy as np
from datasets import DatasetDict

from hf_rlft.data.splits import stream_to_dataset
from hf_rlft.dialog.data.rows import COLUMNS, RegionSettings, unit_regions, with_regions

DRAWN = "drawn"
BOX_SIZE = 4
THINGS = ["cat", "dog", "bird", "tree", "car", "boat", "kite", "chair", "ball", "horse"]

_SIZES = {"train": 2000, "validation": 200, "test": 500}
_ROUNDS = 5
_IDLE_SHARE = 0.7
# No answer to these depends on the scene.
_IDLE = {
    "is it sunny": ["yes", "no", "i can't tell"],
    "is it daytime": ["yes", "yes it is", "no"],
    "is the picture in color": ["yes", "yes it is"],
    "what is the weather like": ["sunny", "cloudy", "i can't tell"],
    "does it look old": ["no", "not really", "maybe"],
    "what color is the sky": ["blue", "grey", "white"],
}
_ANSWERS = sorted({*"123456", "none", *(answer for answers in _IDLE.values() for answer in answers)})


def draw_scene(generator: np.random.Generator, categories: list[str]) -> tuple[str, np.ndarray]:
    """Return a caption, and regions that are each a category and a box: its centre and its size."""
    things = generator.integers(len(categories), size=generator.integers(3, 7))
    boxes = np.hstack([generator.uniform(0.2, 0.8, (len(things), 2)), generator.uniform(0.1, 0.4, (len(things), 2))])
    regions = unit_regions(np.hstack([np.eye(len(categories))[things], boxes]), DRAWN)
    return f"a picture with a {categories[things[0]]}", regions


def drawn_dialogs(sizes: dict[str, int] = _SIZES) -> DatasetDict:
    splits, first = DatasetDict(), 0
    for split, count in sizes.items():
        splits[split] = stream_to_dataset(map(_dialog, range(first, first + count)), COLUMNS)
        first += count
    return splits


def _dialog(image_id: int) -> dict[str, Any]:
    generator, settings = np.random.default_rng(image_id), RegionSettings(len(THINGS) + BOX_SIZE, THINGS)
    caption, regions = draw_scene(generator, THINGS)
    counts, talk = Counter(settings.objects_in(regions)), dict[str, str]()
    # When they do ask about a thing, the scripted people go down the list, from the one that the caption names.
    things = islice(cycle(THINGS), THINGS.index(caption.split()[-1]) + 1, None)
    for idle in generator.permutation(list(_IDLE))[:_ROUNDS].tolist():
        if generator.random() < _IDLE_SHARE:
            talk[idle] = str(generator.choice(_IDLE[idle]))
            continue
        thing = next(things)
        if generator.random() < 0.5:
            talk[f"is there a {thing}"] = "yes" if counts[thing] else "no"
        else:
            talk[f"how many {thing}s are there"] = str(counts[thing] or "none")
    rounds = {
        "questions": list(talk),
        "answers": list(talk.values()),
        "options": [_ANSWERS] * _ROUNDS,
        "gt_index": [_ANSWERS.index(answer) for answer in talk.values()],
        "relevance": [[]] * _ROUNDS,
    }
    return with_regions({"image_id": image_id, "caption": caption, **rounds}, regions, settings)

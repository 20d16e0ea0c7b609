"""Made-up chats with summaries of one to four sentences, so that the demo needs no data."""

import random
from collections.abc import Iterator, Mapping

from datasets import DatasetDict

from hf_rlft.summarization.data.config import SummaryDataConfig
from hf_rlft.summarization.data.files import Located
from hf_rlft.summarization.data.pairs import to_pairs

_NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana"]
# For each matter, in the order of their weight: a turn, the sentence that sums it up, and what fills both.
_MATTERS = [
    ("Shall we meet at the {}?", "{name} suggests the {}.", ["park", "library", "station", "market", "harbour"]),
    ("I can be there at {}.", "{name} can come at {}.", ["noon", "two", "four", "six", "eight"]),
    ("I will bring some {}.", "{name} will bring {}.", ["bread", "apples", "tea", "cheese", "lemonade"]),
    ("I am coming by {}.", "{name} plans to travel by {}.", ["bus", "bike", "train", "boat", "taxi"]),
]
_SIZES = {"train": 4000, "validation": 100, "test": 200}


def made_up_chats(sizes: Mapping[str, int] = _SIZES) -> DatasetDict:
    splits = {split: _chats(split, size) for split, size in sizes.items()}
    return to_pairs(splits, False, SummaryDataConfig()).splits


def _chats(split: str, count: int) -> Iterator[Located]:
    generator = random.Random(split)
    for number in range(count):
        turns, facts = [], []
        for name, (turn, fact, fillers) in zip(generator.sample(_NAMES, len(_MATTERS)), _MATTERS, strict=True):
            filler = generator.choice(fillers)
            turns.append(f"{name}: {turn.format(filler)}")
            facts.append(fact.format(filler, name=name))
        generator.shuffle(turns)
        summary = " ".join(facts[: generator.randint(1, len(facts))])
        yield f"{split} {number}", {"document": "\n".join(turns), "summary": summary}

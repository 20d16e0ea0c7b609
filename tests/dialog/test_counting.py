"""The rounds that are written from an image's regions."""

from collections import Counter

import pytest

from hf_rlft.dialog.data.dataset import THINGS, regions_of, settings_of
from hf_rlft.dialog.data.english import plural
from hf_rlft.dialog.extensions.counting import with_counting_rounds
from tests.dialog import worlds


def test_plurals():
    names = ["Cat", "person", "bus", "wine glass", "bench", "skis", "strawberry", "toy"]

    assert ", ".join(map(plural, names)) == "cats, people, buses, wine glasses, benches, skis, strawberries, toys"


@pytest.mark.parametrize(("rounds", "seed"), [(1, 0), (4, 1), (len(THINGS) + 2, 2)])
def test_the_added_rounds_are_true_and_distinct_and_the_human_ones_stay_in_order(rounds, seed):
    dialogs = worlds.splits()["train"].select([5, 3, *range(8, 24)])
    human = dialogs.map(lambda row: {"questions": [f"human: {text}" for text in row["questions"]]}, keep_in_memory=True)

    for before, after in zip(human, with_counting_rounds(human, rounds, seed), strict=True):
        talk = list(zip(after["questions"], after["answers"], strict=True))
        added = {question: answer for question, answer in talk if not question.startswith("human")}
        counts = Counter(settings_of(human).objects_in(regions_of(after, settings_of(human))))
        truth = {f"how many {thing}s are there": str(counts[thing] or "none") for thing in THINGS}
        assert len(added) == min(rounds, len(THINGS)) and added.items() <= truth.items()
        assert [own for own in talk if own[0] not in added] == list(
            zip(before["questions"], before["answers"], strict=True)
        )
        assert (after["caption"], after["target"]) == (before["caption"], before["target"])


@pytest.mark.parametrize("seed, is_same", [(0, True), (1, False)])
def test_the_rounds_follow_the_seed(seed, is_same):
    first, second = (with_counting_rounds(worlds.splits()["train"], 2, own)["questions"][:] for own in (0, seed))

    assert (first == second) == is_same

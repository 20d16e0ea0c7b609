import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_rlft import Cost, Reward
from hf_rlft.errors import InputError


def overlap(prompts, completions):
    return [len(set(p) & set(c)) if c else None for p, c in zip(prompts, completions, strict=True)]


texts = st.text("abc", max_size=2)


@given(st.lists(st.lists(st.tuples(texts, texts), min_size=1, max_size=6)), st.integers(0, 4), st.integers(1, 3))
def test_cached_scores_equal_uncached_ones(batches, cache_size, batch_size):
    reward = Reward(overlap, cache_size=cache_size, batch_size=batch_size)

    for batch in batches:
        prompts, completions = map(list, zip(*batch, strict=True))
        assert reward(prompts, completions) == overlap(prompts, completions)


def test_only_new_inputs_are_scored_and_the_least_recently_used_is_forgotten():
    calls = []

    def length(completions):
        calls.append(completions)
        return [len(text) for text in completions]

    reward = Reward(length, columns=["completions"], batch_size=2, cache_size=3)

    assert reward(["p", "q", "r", "s"], ["a", "bb", "a", "ccc"], trainer_state=object()) == [1, 2, 1, 3]
    for text in ("a", "dddd", "a", "bb"):
        reward(["p"], [text])

    assert calls == [["a", "bb"], ["ccc"], ["dddd"], ["bb"]]
    assert reward.__name__ == "length"


def test_conversations_can_key_the_cache():
    reward = Reward(lambda prompts, completions: [len(turns[0]["content"]) for turns in completions])
    say = lambda text: [{"role": "assistant", "content": text}]  # noqa: E731

    assert reward([say("p")] * 2, [say("a"), say("bb")]) == [1, 2]


def test_mistakes_name_the_reward():
    with pytest.raises(InputError, match=r"'mine' needs a column 'answer'.*'answers'"):
        Reward(overlap, name="mine", columns=["answer"])(["p"], ["c"], answers=["a"])
    with pytest.raises(InputError, match="'mine' gave 0 scores for 1 rows"):
        Reward(lambda **columns: [], name="mine")(["p"], ["c"])


@pytest.mark.parametrize(
    "settings", [{"limit": float("nan")}, {"limit": 1, "damping": -1}, {"limit": 1, "initial_multiplier": 99}]
)
def test_a_cost_refuses_impossible_settings(settings):
    with pytest.raises(InputError, match="overlap"):
        Cost(overlap, **settings)


def test_a_cost_may_be_async():
    async def slow(completions):
        return [len(text) for text in completions]

    assert Cost(slow, limit=1)(completions=["abc"]) == [3]

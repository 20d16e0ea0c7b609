import asyncio

import pytest
import torch
import trl
from hypothesis import given
from hypothesis import strategies as st

from hf_rlft import Cost, GRPOTrainer, Reward
from hf_rlft.errors import InputError
from hf_rlft.rewards.guards import Guards
from tests.trainers.setups import logged, make_trainer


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


async def slow_length(completions):
    await asyncio.sleep(0)
    return [len(text) for text in completions]


class SlowLength(Reward):
    async def score(self, completions):
        assert not torch.is_grad_enabled()
        return await slow_length(completions)


@pytest.mark.parametrize("kind", [GRPOTrainer, trl.GRPOTrainer], ids=["ours", "trl"])
def test_an_async_function_and_an_async_score_are_awaited(kind, tmp_path):
    def length(completions, **columns):
        return [len(text) for text in completions]

    rewards = [length, Reward(slow_length, columns=["completions"], batch_size=3), SlowLength(columns=["completions"])]

    (trainer := make_trainer(tmp_path, kind=kind, reward_funcs=rewards)).train()

    means = [logged(trainer, f"rewards/{name}/mean") for name in ("length", "slow_length", "SlowLength")]
    assert means[0] == means[1] == means[2] != []


@pytest.mark.parametrize("wrap", [Reward, lambda fn: Cost(fn, limit=1)], ids=["reward", "cost"])
def test_an_async_client_can_be_kept_from_one_batch_to_the_next(wrap):
    # As a client's connections do, it belongs to the first loop that waits on it.
    slots = asyncio.Semaphore(1)

    async def ask(text):
        async with slots:
            return (await slow_length([text]))[0]

    async def judge(prompts, completions):
        return await asyncio.gather(*map(ask, completions))

    scorer = wrap(judge)

    assert scorer(prompts=["", ""], completions=["a", "bb"]) == [1, 2]
    assert scorer(prompts=["", ""], completions=["ccc", "dddd"]) == [3, 4]


def test_an_async_reward_can_call_another_from_within_a_running_loop():
    inner = Reward(slow_length, columns=["completions"])

    async def outer(prompts, completions):
        return inner(prompts, completions)

    async def notebook():
        return Reward(outer)([""], ["abc"])

    assert asyncio.run(notebook()) == [3]


@pytest.mark.parametrize("scores", [{0: 0.5, 1: 0.7}, {0.5, 0.7}, "12"], ids=["dict", "set", "text"])
def test_scores_that_are_not_one_for_each_row_in_order_are_refused(scores):
    for scorer in (Reward(lambda **columns: scores), Guards().guard("judge", lambda **columns: scores)):
        with pytest.raises(InputError, match="Return a list"):
            scorer(prompts=["a", "b"], completions=["c", "d"])

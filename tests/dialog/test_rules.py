"""The rewards, penalties and metrics, against answers that can be checked by hand."""

from collections import Counter

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch.testing import assert_close

from hf_rlft import Cost
from hf_rlft.dialog import rewards
from hf_rlft.dialog.data.tokens import FIRST_WORD, Layout, join_turns, pad, split_turns
from hf_rlft.dialog.data.visdial import DialogFile, read_annotations
from hf_rlft.dialog.evaluation.answers import answer_rank, measure_answers, ndcg
from hf_rlft.dialog.evaluation.games import (
    measure_novelty,
    measure_overlap,
    measure_repeats,
    measure_truth,
    percentile_ranks,
)
from hf_rlft.dialog.evaluation.metric import AnswerMetrics
from hf_rlft.dialog.evaluation.results import score_by_frequency
from hf_rlft.dialog.extensions.word_head import fit_ridge, indicators
from hf_rlft.dialog.rewards import question_costs, standardize
from hf_rlft.dialog.trainer import cosine_penalty, huber_penalty
from hf_rlft.errors import InputError


def attending(*rounds, padding=0):
    attention = torch.nn.functional.pad(torch.tensor([rounds]), (0, padding))
    return attention, torch.tensor([[True] * len(rounds[0]) + [False] * padding])


def test_the_task_reward_is_the_papers_in_terms_of_squared_distance():
    guesses = torch.tensor([0.0030, 0.0028]).sqrt()[None, :, None].expand(1, 2, 2048)

    reward = 4.88 * rewards.task_rewards(rewards.feature_errors(guesses, torch.zeros(1, 2048)))

    assert reward.item() == approx(2, abs=2e-3)


@given(st.lists(st.floats(0, 4), min_size=2, max_size=11))
def test_a_games_task_rewards_add_up_to_its_whole_drop(errors):
    assert rewards.task_rewards(torch.tensor([errors])).sum().item() == approx(errors[0] - errors[-1], abs=1e-5)


@pytest.mark.parametrize("padding", [0, 3])
def test_faults_5_and_6_diversity_is_the_same_with_padding_and_has_no_nan(padding):
    diversity = rewards.diversity_rewards(*attending([0.5, 0.5], [0.9, 0.1], padding=padding))

    # The first round is against uniform attention. The reversed KL would give 0.25541.
    assert diversity[0].tolist() == approx([0, 0.18403], abs=1e-5)


def test_diversity_stays_finite_when_attention_has_underflowed():
    assert rewards.diversity_rewards(*attending([1.0, 0.0], [0.0, 1.0])).isfinite().all()


def test_fault_1_informativity_pays_only_for_a_region_not_marked_before():
    seen = attending([0.6, 0.3, 0.1], [0.5, 0.4, 0.1], [0.45, 0.5, 0.05])

    assert rewards.marked_regions(*seen)[0].int().tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 0]]
    assert rewards.informativity_rewards(*seen).tolist() == [[1, 1, 0]]


def test_fault_5_padding_is_not_the_least_attended_region():
    assert rewards.marked_regions(*attending([0.40, 0.32, 0.28], padding=1))[0, 0].int().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("weights", [[0.25] * 4, [1.0]])
def test_uniform_attention_marks_nothing(weights):
    assert rewards.informativity_rewards(*attending(weights, padding=2)).tolist() == [[0]]


def test_the_baseline_moves_by_one_part_in_the_batch_and_one():
    assert rewards.updated_baseline(0, 3.3, dialogs=32) == approx(0.1)


def test_the_penalties_fall_as_states_part():
    assert huber_penalty(torch.tensor([[[0, 0], [0.05, 0.3]]])).item() == approx(-0.02625)
    assert cosine_penalty(torch.tensor([[[1.0, 0], [2, 0], [0, 1]]])).tolist() == [[1, 0]]


def test_answer_metrics():
    scores = [-float(place) for place in range(10)]
    relevance = [[0.5, 1] + [0] * 8, None, None]

    found = AnswerMetrics().compute(predictions=[scores] * 3, references=[0, 1, 9], relevance=relevance)

    wanted = {"mrr": 0.5333, "recall_at_1": 1 / 3, "recall_at_5": 2 / 3, "recall_at_10": 1, "mean_rank": 4.3333}
    assert found == approx({**wanted, "ndcg": 0.85972}, abs=1e-4)
    assert ndcg(np.array([0, 2, 1]), np.array([1, 0.5, 0])) == approx(0.38009, abs=1e-5)


def test_ties_and_nan_never_favour_the_true_item():
    assert answer_rank(np.zeros(5), 0) == answer_rank(np.full(5, np.nan), 0) == 5
    assert ndcg(np.zeros(3), np.array([1.0, 0, 0])) == 0
    twins = np.array([[0.1, 0.7], [0.1, 0.7], [5, 5], [9, 9]])
    assert percentile_ranks(twins, twins).tolist() == [0.5, 0.5, 0.75, 0.75]


def test_rank_three_of_ten_is_the_seventieth_percentile():
    images = np.arange(10.0)[:, None]

    # From 1.2, images 1 and 2 are nearer than image 0.
    assert percentile_ranks(np.full((10, 1), 1.2), images)[0] == approx(0.7)


def test_questions_are_compared_without_case_or_punctuation():
    asked = [[*"abcdefg", "A?", "b.", " a "]]

    assert [measure.value for measure in measure_repeats(asked).values()] == approx([0.3, 7])
    assert measure_novelty(asked, {"a"}).value == approx(0.7)
    assert measure_overlap([["is it red", "Is it red?", "any cats"], ["alone"]]).value == approx(1 / 3)
    assert rewards.repeated_questions(["Any cats?", "any dogs"], [["any cats"], ["any cats"]]) == [1, 0]


@pytest.mark.parametrize(
    ("question", "cost"),
    [
        ("Can you see any TREES in the photo?", 1),
        ("is the tall man's hat red", 1),
        ("what's in the picture", 1),
        ("is the man’s hat 'red'", 1),
        ("are the trees green", 0),
        ("any cars", 0),
    ],
)
def test_a_topic_is_repeated_unless_the_question_has_a_new_word(question, cost):
    assert rewards.repeated_topics([question], [["any trees", "is the man tall", "is the hat red"]]) == [cost]


@pytest.mark.parametrize("cost", [rewards.repeated_questions, rewards.repeated_topics])
def test_words_that_differ_only_in_their_vowel_signs_are_no_repeat(cost):
    assert cost(["मेला है", "माली है?"], [["माली है"]] * 2) == [0, 1]


def test_a_question_is_novel_if_no_human_asked_it():
    so_far = [["a dog", "Any cats?"], ["a dog", "any cats", "no", "cats cats"]]

    assert question_costs([Cost(rewards.novel_questions, 0)], so_far, Counter(["any cats"])).tolist() == [[0], [1]]


def test_a_users_cost_sees_the_dialog_so_far_and_may_not_apply():
    def told(prompts, completions, **columns):
        return [len(prompts[0].splitlines()), None]

    so_far = [["a dog", "is it big", "no", "any cats"], ["a cat", "is it a big one"]]

    costs = question_costs([Cost(told, 1), Cost(rewards.question_words, 5)], so_far, Counter())

    assert costs.nan_to_num(-1).tolist() == [[3, 2], [-1, 5]]
    assert standardize(costs, costs).tolist() == [[0, -1], [0, 1]]
    with pytest.raises(InputError, match="for each question"):
        question_costs([Cost(lambda **columns: [1], 1)], so_far, Counter())


def test_the_shuffled_check_counts_only_questions_that_name_an_object():
    questions = ["any People", "are there buses", "is it a business"]
    rows = Dataset.from_list(
        [{"questions": questions, "options": [[]] * 3, "gt_index": [0] * 3, "relevance": [[]] * 3}]
    )
    looks, blind = np.array([[1, 0], [0, 1]]), np.array([[0, 1], [0, 1]])

    found = measure_answers(rows, [{0: looks, 1: looks, 2: blind}], ["person", "bus"])

    names = ("mrr", "mrr_shuffled", "object_mrr", "object_mrr_shuffled", "object_mrr_over_shuffled")
    assert [found[name].value for name in names] == approx([2.5 / 3, 0.5, 1, 0.5, 0.5])


@pytest.mark.parametrize(
    "rounds, true, false",
    [
        (["Are there any people?", "Yes, lots"], 1, 0),
        (["how many people are there", "about 10"], 1, 0),
        (["how many buses", "i see 2", "is there a hot dog", "nope"], 2, 0),
        (["how many buses", "3", "any dogs", "yes", "do you see a bus", "no"], 0, 3),
        (["any buses", "yes", "is there a bus", "yeah"], 1, 0),
        (["is the bus red", "no", "any other people", "no", "any trees", "yes", "any dogs", "i can't tell"], 0, 0),
    ],
)
def test_answers_about_a_category_are_checked_against_the_regions(rounds, true, false):
    objects, categories = ["bus"] * 2 + ["person"] * 7, ["person", "bus", "dog", "hot dog"]
    measures = measure_truth([["a street", *rounds]], [objects], categories)
    assert (measures["true_answers"].value, measures["false_answers"].value) == (true, false)
    assert measure_truth([["a street", *rounds]], [[]], []) == {}


def test_the_prior_breaks_its_ties_at_random():
    train = Dataset.from_dict({"answers": [["Yes", "yes", "no"]]})
    row = {"options": [["red", "no", "yes", "blue"]], "gt_index": [0], "relevance": [[]]}

    scores = score_by_frequency(train, Dataset.from_list([row] * 20), seed=0)

    assert {tuple(np.argsort(-own[0][0])) for own in scores} == {(2, 1, 0, 3), (2, 1, 3, 0)}


def test_the_official_sample_in_file_order(real_data):
    folder = real_data("dialog/official_sample")
    annotations = read_annotations(folder / "visdial_1.0_val_dense_annotations.json")
    rows = Dataset.from_list(list(DialogFile(folder / "visdial_1.0_val.json", annotations)))

    found = measure_answers(rows, [dict.fromkeys(range(10), -np.arange(100.0)[None])] * len(rows), [])

    assert (found["mrr"].value, found["ndcg"].value) == approx((0.08762, 0.15233), abs=1e-5)


@given(st.integers(0, 1000))
def test_ridge_agrees_with_the_normal_equations(seed):
    generator = np.random.default_rng(seed)
    inputs = indicators([np.flatnonzero(generator.random(6) < 0.4) for _ in range(30)], 7)
    targets, weights, penalties = generator.normal(size=(30, 3)), generator.uniform(0.1, 1, 30), np.arange(1.0, 8)
    targets[:, 2] = 0

    weight, bias = fit_ridge(inputs, targets, penalties, weights)

    dense = np.hstack([inputs.toarray(), np.ones((30, 1))])
    exact = np.linalg.solve((dense.T * weights) @ dense + np.diag([*penalties, 0]), (dense.T * weights) @ targets)
    assert np.vstack([weight, bias]) == approx(exact, abs=5e-3)


_TURN = st.lists(st.integers(FIRST_WORD, 9), max_size=3)
_DIALOG = st.integers(1, 3).flatmap(lambda rounds: st.lists(_TURN, min_size=2 * rounds + 1, max_size=2 * rounds + 1))


@given(st.lists(_DIALOG, min_size=1, max_size=3))
def test_a_layout_finds_the_turns_of_ragged_dialogs(dialogs):
    tokens = pad([join_turns(turns) for turns in dialogs], "cpu")

    layout = Layout(tokens)

    assert [split_turns(join_turns(turns)) for turns in dialogs] == dialogs
    assert layout.rounds.sum(dim=1).tolist() == [len(turns) // 2 for turns in dialogs]
    sums = pad([[sum(turn) for turn in turns] for turns in dialogs], "cpu").clamp(min=0)
    assert_close(layout.by_turn(tokens * (tokens >= FIRST_WORD)), sums)
    for turns, spoken in zip(dialogs, layout.spoken.tolist(), strict=True):
        wanted = [place for turn in turns for place in range(len(turn) + 1)]
        assert spoken[: len(wanted)] == wanted

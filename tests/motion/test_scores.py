"""Rewards and metrics, against answers that can be worked out by hand."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from hf_rlft.motion import rewards
from hf_rlft.motion.data.features import contact_share, contact_speed, foot_skating
from hf_rlft.motion.evaluation.metric import MotionMetrics
from hf_rlft.motion.evaluation.motions import frechet_distance, retrieval_hits
from hf_rlft.motion.modeling.language import is_valid, read_codes, write_codes
from hf_rlft.motion.modeling.vqvae import MotionVQVAE, MotionVQVAEConfig


@given(st.lists(st.integers(0, 9), max_size=60))
def test_codes_survive_being_written_and_are_valid_only_when_decodable(codes):
    assert read_codes(write_codes(codes)) == codes
    assert is_valid(write_codes(codes), 9) == (4 <= len(codes) <= 52 and 9 not in codes)
    assert not is_valid(write_codes(codes) + "and more", 10)


def test_the_format_reward():
    completions = ["no codes", *map(write_codes, ([1] * 3, [1] * 53, [1, 2, 3, 8], [1, 2, 3, 7]))]

    assert rewards.Format(8)([""] * 5, completions) == pytest.approx([-1, -0.5, -0.5, -0.075, 1])


def test_the_physical_reward():
    assert rewards.physical_score(np.full((8, 263), 5.0)) == pytest.approx(-0.45696, abs=1e-5)
    # Steps of 1 and second differences of 2.
    zigzag = np.arange(8)[:, None] % 2
    assert rewards.physical_score(zigzag) == pytest.approx(-0.25 * np.tanh(0.75) - 0.15 * np.tanh(1.55))


def test_a_completion_that_cannot_be_decoded_gets_no_score_rather_than_a_good_one():
    vqvae = MotionVQVAE(MotionVQVAEConfig(hidden_size=4, codebook_size=8, codebook_dim=2)).eval()

    scores = rewards.Foot(vqvae)([""] * 3, ["", write_codes([1, 2, 3, 4]), write_codes([1, 2, 3, 8])])

    assert [score is None for score in scores] == [True, False, True]


@pytest.mark.parametrize(
    ("speed", "height", "expected"),
    # At 0.7 m/s the zero-padded mean is under 0.5 at each end.
    [(1.0, 0.0, (1, 1, 1.0)), (0.7, 0.0, (0.8, 1, 0.7)), (0.4, 0.0, (0, 1, 0.4)), (1.0, 0.06, (0, 0, 0))],
)
def test_a_toe_skates_when_it_is_low_and_fast(speed, height, expected):
    joints = np.ones((11, 22, 3))
    joints[:, 10, 0], joints[:, 10, 1] = np.arange(11) * speed / 20, height

    assert (foot_skating(joints), contact_share(joints), contact_speed(joints)) == pytest.approx(expected)


@given(st.integers(0, 100))
def test_fid_follows_its_formula(seed):
    generator = np.random.default_rng(seed)
    first, second = (generator.normal(size=(50, 4)) @ generator.normal(size=(4, 4)) for _ in range(2))
    one, other = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(
        one + other - 2 * scipy.linalg.sqrtm(one @ other).real
    )

    assert frechet_distance(first, second) == pytest.approx(expected, abs=1e-5)
    # Also with too few rows to fill the covariance.
    assert frechet_distance(first[:3], first[:3] + 0.5) == pytest.approx(1, abs=1e-4)


def test_r_precision_counts_every_caption_and_gives_a_collapsed_model_only_chance():
    texts, generator = np.arange(40.0)[:, None], np.random.default_rng(0)

    assert retrieval_hits(texts, texts, generator, 2).tolist() == [[1, 1, 1]] * 40
    assert retrieval_hits(texts, 0 * texts, generator, 2) == pytest.approx(np.tile([1 / 32, 2 / 32, 3 / 32], (40, 1)))
    assert retrieval_hits(texts[:3], texts[[1, 0, 2]] * 0.9, generator, 1).tolist() == [[0, 1, 1], [0, 0, 1], [1, 1, 1]]


def test_the_evaluate_module_needs_no_network():
    rows = np.array([[0.0, 0], [3, 0], [0, 4]])

    scores = MotionMetrics(keep_in_memory=True).compute(predictions=rows, references=rows + 1, captions=rows)

    assert (scores["fid"], scores["r_precision_top1"], scores["diversity"]) == pytest.approx((2, 1, 4))

import numpy as np
import pytest

from hf_rlft.runs.results import Measure, summarize


def test_the_interval_of_a_mean_is_about_two_standard_errors():
    result = summarize({"rate": Measure.mean(np.arange(400) % 2)})["rate"]

    assert result == pytest.approx({"value": 0.5, "low": 0.451, "high": 0.549, "n": 400}, abs=0.006)


def test_a_gain_is_paired_so_a_small_sure_one_shows_through_a_wide_spread():
    before = np.random.default_rng(0).uniform(0, 100, size=50)

    result = summarize({"score": Measure.mean(before + 0.5)}, start={"score": Measure.mean(before)})["score"]

    assert result["high"] - result["low"] > 10
    assert result["gain"] == pytest.approx({"value": 0.5, "low": 0.5, "high": 0.5, "n": 50})


def test_an_interval_holds_its_value_even_where_resampling_is_biased():
    result = summarize({"distinct": Measure(lambda rows: len(set(rows)) / 100, 100, (0, 1))})["distinct"]

    assert 0.9 < result["low"] < result["value"] == result["high"] == 1

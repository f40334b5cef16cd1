import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from woulda.experiments.results import statistics


@pytest.mark.parametrize("count", [8, 41, 400])
def test_intervals_agree_with_scipy(count):
    values, baseline = np.random.default_rng(count).exponential(size=(2, count))
    paired = statistics.paired(values, baseline, sign=1)
    interval = stats.ttest_rel(values, baseline).confidence_interval()
    assert (paired["difference_low"], paired["difference_high"]) == pytest.approx(tuple(interval))
    wilson = stats.binomtest(int((values > baseline).sum()), count).proportion_ci(method="wilson")
    assert (paired["improvement_low"], paired["improvement_high"]) == pytest.approx(tuple(wilson), abs=1e-6)
    assert statistics.interquartile_mean(values).value == pytest.approx(stats.trim_mean(values, 0.25))


def test_the_interval_of_the_interquartile_mean_covers_it():
    samples = np.random.default_rng(0).standard_t(2, size=(1000, 40))
    covered = np.mean([low <= 0 <= high for _, low, high in map(statistics.interquartile_mean, samples)])
    assert 0.93 <= covered <= 0.97


@given(st.lists(st.integers(-2, 2), min_size=1, max_size=30))
def test_improvement_and_its_reverse_sum_to_one(gains):
    forward, reverse = (statistics.probability_of_improvement(side * np.array(gains)) for side in (1, -1))
    assert forward.value + reverse.value == pytest.approx(1)
    assert 0 <= forward.low <= forward.value <= forward.high <= 1


def win_shares(scores):
    return statistics.win_shares([statistics.ProblemScores(scores, [0] * len(scores), 0)])


def test_a_ranking_is_sure_of_wide_gaps_and_unsure_of_ties():
    noise = np.random.default_rng(0).normal(size=(3, 3000))
    noise -= noise.mean(axis=1, keepdims=True)
    shares = win_shares({"best": noise[0] + 1, "twin": noise[1] + 1e-6, "other twin": noise[2]})
    assert shares["best"] == ((1, 1, 1), 1)
    assert shares["twin"][0] == (0.5, 0, 0.5)


def test_resampling_ignores_the_global_generator():
    scores = dict(zip("abcdef", np.random.default_rng(0).normal(size=(6, 30)), strict=True))
    first = win_shares(scores)
    statistics._weights.cache_clear()
    np.random.random()  # noqa: NPY002
    assert win_shares(scores) == first


def test_agents_that_tie_beat_half_of_each_other():
    shares = win_shares({"a": np.ones(4), "b": np.ones(4), "c": np.zeros(4)})
    assert {agent: share.value for agent, (share, _) in shares.items()} == {"a": 0.75, "b": 0.75, "c": 0}

import itertools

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


@given(st.lists(st.integers(-2, 2), min_size=2, max_size=30))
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


@given(st.lists(st.sampled_from([0, 0.01, 0.04, 1]) | st.floats(0, 1), min_size=1, max_size=6))
def test_holm_is_the_closure_of_bonferroni(p_values):
    """A hypothesis is rejected once Bonferroni's test rejects every set that holds it."""
    sets = [one for size in range(len(p_values)) for one in itertools.combinations(range(len(p_values)), size + 1)]
    closed = [
        max(min(1, len(one) * min(p_values[other] for other in one)) for one in sets if test in one)
        for test in range(len(p_values))
    ]
    assert statistics.holm(np.array([np.nan, *p_values]))[1:] == pytest.approx(closed)


@pytest.mark.parametrize("law", ["normal", "exponential"])
def test_holm_keeps_the_family_wise_error(law):
    """Six agents are as good as the baseline, and one is better."""
    races = getattr(np.random.default_rng(1), law)(size=(600, 8, 20))
    races[:, 7] += 2
    raw = np.array([[statistics.paired(one, race[0], 1)["p_value"] for one in race[1:]] for race in races])
    rejected = np.array(list(map(statistics.holm, raw))) < 0.05
    assert raw[0] == pytest.approx(stats.ttest_rel(races[0, 1:], races[0, :1], axis=1).pvalue)
    assert (raw[:, :6] < 0.05).any(axis=1).mean() > 0.15
    assert rejected[:, :6].any(axis=1).mean() < 0.065
    assert rejected[:, 6].mean() > 0.95


def test_rounding_is_no_difference():
    assert statistics.paired(np.full(9, 0.1 + 0.2), np.full(9, 0.3), 1)["p_value"] == 1
    assert win_shares({"a": np.full(9, 0.1 + 0.2), "b": np.full(9, 0.3)})["a"][0] == (0.5, 0.5, 0.5)


def test_few_runs_do_not_make_a_ranking_sure():
    """The first agent is the better by a hair, so an interval that ends at 0 is wrong."""
    races = np.random.default_rng(0).normal(size=(200, 2, 4))
    assert np.mean([win_shares({"a": a + 1e-6, "b": b})["a"][0].high == 0 for a, b in races]) <= 0.05
    assert np.isnan(win_shares({"a": np.ones(1), "b": np.zeros(5)})["b"][0].low)


@pytest.mark.parametrize("runs", [4, 8, 12])
def test_the_interval_of_the_interquartile_mean_covers_it_where_runs_tie(runs):
    samples = (np.random.default_rng(runs).random((500, runs)) < 0.4).astype(float)  # whose IQM is 0.3
    rows = [statistics.spread(values) for values in samples if np.ptp(values)]
    assert np.mean([row["iqm_low"] <= 0.3 <= row["iqm_high"] for row in rows]) > 0.95


def test_many_runs_that_tie_leave_no_doubt_of_the_interquartile_mean():
    row = statistics.spread(np.r_[np.zeros(90), np.ones(10)])
    assert (row["iqm_low"], row["iqm_high"]) == (0, 0)

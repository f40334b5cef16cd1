import numpy as np
import pytest
from scipy import stats

from woulda._base.compiled import inplace_kernel
from woulda.agents.gamma import GammaPairs, draw_betas, draw_gammas

KEY = np.int64(11)


@pytest.mark.parametrize("shape", [0.3, 1, 1.5, 4, 100, 1e6])
def test_gamma_draws_follow_their_law_into_the_tails(shape):
    pairs = GammaPairs.of(np.arange(1000, dtype=np.int32), 500)
    pairs.shapes[:] = shape
    draw_betas(pairs, KEY, 0, np.empty((500, 1000)))
    probability = stats.gamma.cdf(pairs.draws.ravel().astype(float), shape)
    assert stats.kstest(probability, "uniform").pvalue > 0.001
    for tail in (probability < 2e-4, probability > 1 - 2e-4):
        assert 145 < tail.sum() < 255
    assert abs(np.corrcoef(pairs.draws)[0, 1]) < 0.006


@inplace_kernel
def draw_for_one_run(shapes, out):
    draw_gammas(shapes, 0, KEY, 0, 0, out)


@pytest.mark.parametrize("shape", [1.0, 2.0, 1000.0])
def test_the_gamma_draws_of_one_run_follow_their_law(shape):
    draws = np.empty(200_000)
    draw_for_one_run(np.full(len(draws), shape), draws)
    assert stats.kstest(draws, stats.gamma(shape).cdf).pvalue > 0.001


@pytest.mark.parametrize(("wins", "losses"), [(1, 1), (1, 30), (0.5, 2), (4000, 6000)])
def test_beta_draws_follow_their_law(wins, losses):
    pairs, draws = GammaPairs.of(np.arange(1000, dtype=np.int32), 200), np.empty((200, 1000))
    pairs.shapes[:] = [[wins], [losses]]
    draw_betas(pairs, KEY, 1, draws)
    assert stats.kstest(draws.ravel(), stats.beta(wins, losses).cdf).pvalue > 0.001


def test_no_wins_at_all_is_a_point_mass_at_zero():
    pairs, draws = GammaPairs.of(np.arange(50, dtype=np.int32), 1), np.empty((1, 50))
    pairs.shapes[:] = [[0], [100]]
    draw_betas(pairs, KEY, 1, draws)
    assert not draws.any()

import numba
import numpy as np
import pytest
from scipy import stats

from woulda.scm_core.noise import AddressedNoise
from woulda.scm_core.philox import philox


def rows(count, run=0, step=0):
    return np.array([[run] * count, range(count), [step] * count], np.int32)


def test_the_generator_gives_the_published_known_answers():
    block = numba.njit(lambda key, a, b, c, d: philox(key, a, b, c, d))
    assert block(0, 0, 0, 0, 0) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert block(-1, -1, -1, -1, -1) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)
    digits_of_pi = (0x299F31D0 << 32 | 0xA4093822, 0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)
    assert block(*digits_of_pi) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


@pytest.mark.parametrize(
    ("law", "oracle"), [("uniform", stats.uniform), ("normal", stats.norm), ("gumbel", stats.gumbel_r)]
)
def test_draws_follow_their_law_into_the_tails(law, oracle):
    probability = oracle.cdf(AddressedNoise(1, "world", rows(2_000_000))("X#0", law, ()))
    assert stats.kstest(probability[:200_000], "uniform").pvalue > 0.001
    for tail in (probability < 1e-4, probability > 1 - 1e-4):
        assert 150 < tail.sum() < 250


def test_gumbel_draws_are_the_transform_of_the_uniform_ones():
    noise = AddressedNoise(1, "world", rows(100_000))
    assert np.allclose(noise("X#0", "gumbel", ()), -np.log(-np.log(noise("X#0", "uniform", ()))), rtol=0, atol=1e-14)


def test_every_part_of_the_address_gives_independent_draws():
    def draws(seed=0, stream="world", site="X#0", element=0, **address):
        return AddressedNoise(seed, stream, rows(20_000, **address))(site, "normal", (2,))[:, element]

    changes = [{}, {"seed": 1}, {"stream": "agent"}, {"site": "X#1"}, {"run": 1}, {"step": 1}, {"element": 1}]
    assert np.abs(np.corrcoef([draws(**change) for change in changes]) - np.eye(7)).max() < 0.03


@pytest.mark.parametrize("law", ["uniform", "normal", "gumbel"])
def test_a_draw_has_the_same_bits_alone_as_in_a_batch(law):
    batch = AddressedNoise(3, "world", rows(100))("X#0", law, ())
    alone = [AddressedNoise(3, "world", rows(100)[:, [row]].copy())("X#0", law, ())[0] for row in range(100)]
    assert batch.tolist() == alone

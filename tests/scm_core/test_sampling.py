import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_equations import finite_equations
from scipy import stats

from woulda import SCM, WouldaError
from woulda.scm_core.sampling import RowNoise

MIXED = {
    "label": "['a', 'b', 'c'][2 * bernoulli(0.5) or V0]",
    "linear": "1 + V1 / 2 - normal(V0, 3)",
    "plain": "2 * linear",
    "curved": "tanh(plain) + uniform(0, 1)",
    "again": "curved - 0.5 * plain + normal(0, 1)",
    "late": "bernoulli(sigmoid(again)) + (label == 'c')",
    "wide": f"categorical({[0.025] * 40})",
}


def by_evaluator(scm, rows, seed):
    values = {}
    scm.system.run(values, rows, RowNoise(seed, 0, rows))
    return values


@given(finite_equations(), st.integers(0, 2**64))
def test_kernels_draw_what_the_evaluator_does(equations, seed):
    scm = SCM(equations=equations | MIXED)
    table = scm.sample(1500, seed)
    for name, expected in by_evaluator(scm, 1500, seed).items():
        found = table[name].to_list()
        assert np.allclose(found, expected, atol=1e-12) if expected.dtype.kind == "f" else found == expected.tolist()


def test_a_draw_that_ties_with_a_cut_is_settled_by_its_low_bits():
    draw = float(RowNoise(0, 0, 1)("X#0", "uniform", ())[0])
    assert SCM(equations={"X": f"bernoulli({draw + 1e-14})"}).sample(1, 0)["X"][0] == 1
    assert SCM(equations={"X": f"bernoulli({draw - 1e-14})"}).sample(1, 0)["X"][0] == 0


@pytest.mark.parametrize(
    ("law", "known"), [("uniform", stats.uniform), ("normal", stats.norm), ("gumbel", stats.gumbel_r)]
)
def test_noise_has_its_law_and_rows_that_share_a_block_are_independent(law, known):
    draws = known.cdf(RowNoise(1, 0, 2**19)("X#0", law, ()))
    assert stats.kstest(draws, "uniform").pvalue > 0.001
    assert stats.binomtest(int((abs(draws - 0.5) > 0.4999).sum()), len(draws), 0.0002).pvalue > 0.001
    for lag in (1, 256, 512):
        counts = np.histogram2d(draws[:-lag], draws[lag:], 8, [[0, 1], [0, 1]])[0]
        assert stats.chi2_contingency(counts).pvalue > 0.001


def test_a_longer_sample_starts_with_a_shorter_one_and_never_repeats():
    scm = SCM(equations={"V0": "bernoulli(0.5)", "V1": "V0", **MIXED})
    long = scm.sample(140_000, 3)
    assert long.head(1100).equals(scm.sample(1100, 3))
    assert long["linear"].n_unique() == long["curved"].n_unique() == len(long)


def test_overflow_is_an_error():
    with pytest.raises(WouldaError, match="equation of Y"):
        SCM(equations={"X": "normal(0, 1)", "Y": "6e307 * X"}).sample(10_000, 0)


def test_the_sample_command(cli):
    printed = cli("sample", "coin-bet", "-n", 2, "--given", "bet=heads, win=0", "--do", "bet=tails", "--hidden")
    assert printed.out.splitlines() == ["coin,bet,win", "tails,tails,1", "tails,tails,1"]
    assert cli("sample", "greedy-casino", "--do", "X=7").status == 2

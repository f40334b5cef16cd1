import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_equations import finite_equations, mixed_problems
from sample_noise import sample_noise
from scipy import stats

from woulda import SCM, WouldaError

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
    scm.system.run(values, rows, sample_noise(seed, rows))
    return values


@given(finite_equations(), st.integers(0, 2**64))
def test_kernels_draw_what_the_evaluator_does(equations, seed):
    scm = SCM(equations=equations | MIXED)
    table = scm.sample(1500, seed)
    for name, expected in by_evaluator(scm, 1500, seed).items():
        found = table[name].to_list()
        assert np.allclose(found, expected, atol=1e-12) if expected.dtype.kind == "f" else found == expected.tolist()


@given(mixed_problems(), st.integers(0, 99))
def test_continuous_and_python_equations_give_the_evaluators_values_and_types(parts, seed):
    scm = SCM(**parts[0]).unroll(1)
    table = dataclasses.replace(scm, evidence=()).sample(1100, seed, hidden=True)
    for name, expected in by_evaluator(scm, 1100, seed).items():
        if expected.dtype.kind == "U":
            assert table[name].to_list() == expected.tolist()
        else:
            assert np.allclose(table[name].to_numpy(), expected, rtol=1e-9, atol=1e-9)
            assert table[name].to_numpy().dtype == expected.dtype


@pytest.mark.parametrize("name", ["sin", "cos", "exp", "tanh", "log"])
def test_functions_are_as_precise_as_the_librarys_at_every_size(name):
    largest = {"exp": 2.84, "log": 308}.get(name, 9)
    size = f"10 ** uniform({-320 if name == 'log' else -30}, {largest})"
    sign = "1" if name == "log" else "(2 * bernoulli(0.5) - 1)"
    near = "uniform(0.01, 7)" if name in ("exp", "log") else "uniform(-7, 7)"
    table = SCM(equations={"X": f"{sign} * {size} if bernoulli(0.5) else {near}", "Y": f"{name}(X)"}).sample(50_000, 0)
    np.testing.assert_array_max_ulp(table["Y"].to_numpy(), getattr(np, name)(table["X"].to_numpy()), 4)


def test_functions_are_exact_where_users_expect_it():
    zero = "0 * normal(0, 1)"
    calls = {"sin": 0, "cos": 1, "exp": 1, "tanh": 0}
    equations = {f"{name}_": f"{name}({zero})" for name in calls} | {"log_": f"log(1 + {zero})"}
    assert SCM(equations=equations).sample(1, 0).row(0) == (*calls.values(), 0)


def test_a_python_equation_may_give_labels_that_nobody_listed():
    equations = {"U": "uniform(0, 1)", "L": lambda U: np.where(U > 0.999, "rare", "usual"), "Y": "L == 'rare'"}
    table = SCM(equations=equations).sample(20_000, 0)
    assert table["Y"].to_list() == (table["L"] == "rare").to_list() == (table["U"] > 0.999).to_list()
    assert table["Y"].sum()


def test_whole_numbers_are_never_silently_rounded():
    equations = {
        "U": "uniform(0, 1)",
        "N": lambda U: (U * 2**31).astype(int),
        "M": "(N * 1103515245 + 12345) % 2 ** 31",
    }
    for n, m in SCM(equations=equations).sample(50, 0).select("N", "M").rows():
        assert m == (n * 1103515245 + 12345) % 2**31
    with pytest.raises(WouldaError, match=r"equation of N: a whole number is past 2 \*\* 53"):
        SCM(equations={"U": "uniform(0, 1)", "N": lambda U: (U * 2**62).astype(int) + 1}).sample(5, 0)


def test_a_draw_is_compared_with_a_cut_in_full_precision():
    draw = float(sample_noise(0, 1)("X#0", "uniform", ())[0])
    assert SCM(equations={"X": f"bernoulli({draw + 1e-14})"}).sample(1, 0)["X"][0] == 1
    assert SCM(equations={"X": f"bernoulli({draw - 1e-14})"}).sample(1, 0)["X"][0] == 0


@pytest.mark.parametrize(
    ("law", "known"), [("uniform", stats.uniform), ("normal", stats.norm), ("gumbel", stats.gumbel_r)]
)
def test_noise_has_its_law_and_nearby_rows_are_independent(law, known):
    draws = known.cdf(sample_noise(1, 2**19)("X#0", law, ()))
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


def test_a_variable_may_hold_no_numbers():
    equations = {"A": lambda U: np.zeros((len(U), 0)), "B": lambda A: A.sum(axis=1) + 1}
    scm = SCM(noise={"U": "normal(0, 1)"}, equations=equations, hidden=["A"])
    assert scm.sample(2)["B"].to_list() == [1, 1]

"""Queries on continuous and mixed models, posterior models, and queries across time."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from woulda import SCM, WouldaError

PAIR = SCM.load("linear-pair")
GRID = np.linspace(-8, 8, 16_001)
density = stats.norm.pdf


def agrees(answer, expected):
    return 0 < answer.stderr < 0.05 and abs(answer.value - expected) < 4 * answer.stderr


@given(st.integers(0, 2**32))
def test_linear_gaussian_answers_equal_the_matrix_formula(seed):
    weights = np.tril(np.random.default_rng(seed).uniform(-1, 1, (5, 5)).round(2), -1)
    means = [" + ".join([*(f"{w} * V{j}" for j, w in enumerate(row[:i])), "1"]) for i, row in enumerate(weights)]
    scm = SCM(equations={f"V{i}": f"normal({mean}, 2)" for i, mean in enumerate(means)})
    mixing = np.linalg.inv(np.eye(5) - weights)
    mean, covariance = mixing.sum(axis=1), 4 * mixing @ mixing.T
    gain = covariance[:, 3:] @ np.linalg.inv(covariance[3:, 3:])
    mean, covariance = mean + gain @ ([1, -2] - mean[3:]), covariance - gain @ covariance[3:]
    law = stats.norm(mean[1], math.sqrt(covariance[1, 1]))
    for text, expected in [
        ("E[V1 | {}]", law.mean()),
        ("Var[V1 | {}]", law.var()),
        ("P(0 < V1 <= 1 | {})", law.cdf(1) - law.cdf(0)),
        ("E[V4[V1=3] | {}]", -2 + mixing[4, 1] * (3 - mean[1])),
    ]:
        answer = scm.query(text.format("V3=1, V4=-2"))
        assert (answer.value, answer.stderr) == (pytest.approx(expected, abs=1e-9), 0)


def test_a_continuous_variable_can_be_set_again():
    assert PAIR.do(C=2).do(C=3).query("E[E]").value == PAIR.do(C=2).query("E[E | do(C=3)]").value == 12


def test_redundant_linear_evidence_must_agree():
    scm = SCM(equations={"A": "normal(0, 1)", "B": "2 * A", "Y": "B + normal(0, 1)"})
    assert scm.query("E[Y | A=1, B=2]").value == 2
    with pytest.raises(WouldaError, match="probability zero"):
        scm.query("E[Y | A=1, B=3]")


def cubic(X, U):
    return np.sin(X) + U**3


cubic.abduct = lambda Y, X: np.cbrt(Y - np.sin(X))


@pytest.mark.parametrize("equation", ["sin(X) + 2 * U", "sin(X) + normal(0, 1)", lambda X, U: np.sin(X) - U, cubic])
def test_full_evidence_fixes_additive_noise(equation):
    scm = SCM(noise={"U": "normal(0, 1)"}, equations={"X": "normal(0, 1)", "Y": equation})
    answer = scm.query("E[Y[X=0] | X=1, Y=2]", samples=1000)
    assert (answer.value, answer.stderr, answer.method) == (pytest.approx(2 - math.sin(1)), 0, "inverting the noise")
    assert scm.query("P(Y[X=1] > Y | X=1, Y=2)", samples=1000).value == 0


@pytest.mark.parametrize(
    ("equation", "seen", "likelihood"),
    [
        ("X**2 + normal(0, 1) + X", 1, lambda x: density(1 - x**2 - x)),
        ("exp(X) * U", 1, lambda x: density(np.exp(-x)) * np.exp(-x)),
        ("exp(X + U / 2)", 2, lambda x: density(2 * (math.log(2) - x))),
        ("sigmoid(X - U)", 0.8, lambda x: density(math.log(4) - x)),
        ("exp(X) / exp(U)", 2, lambda x: density(x - math.log(2))),
        ("uniform(X, X + 1 + abs(X))", 1, lambda x: ((x <= 1) & (x + abs(x) >= 0)) / (1 + abs(x))),
        ("U if X > 0 else 3 * U", 1, lambda x: np.where(x > 0, density(1), density(1 / 3) / 3)),
        ("(X > 0) * U + (X <= 0) * normal(0, 3)", 1, lambda x: np.where(x > 0, density(1), density(1, 0, 3))),
        ("max(0, X + U)", 1, lambda x: density(1 - x)),
        ("max(0, X + U)", 0, lambda x: stats.norm.cdf(-x)),
        ("0 if X > 1 else U", 0, lambda x: x > 1),
        ("X + U**3", 9, lambda x: density(np.cbrt(9 - x)) / np.cbrt(9 - x) ** 2),
        (cubic, 2, lambda x: density(np.cbrt(2 - np.sin(x))) / np.cbrt(2 - np.sin(x)) ** 2),
        ("bernoulli(sigmoid(2 * X))", 1, lambda x: 1 / (1 + np.exp(-2 * x))),
        ("X + U > 1", 1, lambda x: stats.norm.sf(1 - x)),
    ],
)
def test_weights_are_the_likelihood(equation, seen, likelihood):
    scm = SCM(noise={"U": "normal(0, 1)"}, equations={"X": "normal(0, 1)", "Y": equation})
    weights = density(GRID) * likelihood(GRID)
    assert agrees(scm.query(f"E[X | Y={seen}]", samples=40_000), weights @ GRID / weights.sum())


def test_a_censored_value_does_not_fix_its_noise():
    scm = SCM(noise={"U": "normal(0, 1)"}, equations={"X": "normal(0, 1)", "Y": "max(0, X + U)"})
    assert scm.query("E[Y[X=1e-9] | X=0, Y=0]", samples=1000).stderr > 0
    assert scm.query("E[Y[X=1] | X=0, Y=2]", samples=1000).stderr == 0


def test_shared_noise_is_solved_in_an_order_that_works():
    scm = SCM(noise={"U": "normal(0, 1)"}, equations={"X": "U + normal(0, 1)", "Y": "tanh(X) + U"})
    answer = scm.query("E[Y[X=0] | X=1, Y=2]", samples=1000)
    assert (answer.value, answer.stderr) == (pytest.approx(2 - math.tanh(1)), 0)


def test_of_two_observations_of_one_draw_the_solvable_one_is_solved():
    scm = SCM(noise={"U": "normal(0, 1)"}, equations={"A": "U + U**2", "B": "exp(U)", "C": "U * U"})
    assert scm.query("E[U | A=0, B=1, C=0]", samples=100).value == 0


@pytest.mark.parametrize("equation", ["U + tanh(U)", "U if X > 0 else U * exp(U)", lambda X, U: X**2 + U**2])
def test_evidence_that_cannot_be_solved_for_is_refused(equation):
    scm = SCM(noise={"U": "normal(0, 1)"}, equations={"X": "normal(0, 1)", "Y": equation})
    with pytest.raises(WouldaError, match="cannot be solved"):
        scm.query("E[X | Y=1]", samples=1000)


def test_too_few_effective_samples_are_an_error():
    scm = SCM(equations={"X": "normal(0, 1)", "Y": "X**3 + normal(0, 0.00001)"})
    with pytest.raises(WouldaError, match="too few to trust"):
        scm.query("E[X | Y=8]")


def test_an_event_never_seen_is_not_called_impossible():
    answer = PAIR.query("P(C * C > 50)", samples=1000)
    assert answer.value == 0 < answer.stderr


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("E[C * C | E=2]", 1 / 17 + (8 / 17) ** 2),
        ("P(C > 1 | C > 0)", 2 * stats.norm.sf(1)),
        ("Var[abs(C)]", 1 - 2 / math.pi),
    ],
)
def test_intervals_cover_95_times_in_100(text, expected):
    answers = [PAIR.query(text, samples=2000, seed=seed) for seed in range(300)]
    assert 0.92 < np.mean([abs(answer.value - expected) < 1.96 * answer.stderr for answer in answers]) < 0.98


@pytest.mark.parametrize(("draw", "expected"), [("gumbel_max", [0, 10 / 13, 0, 3 / 13]), ("categorical", [0, 0, 1, 0])])
def test_the_coupling_decides_a_counterfactual(draw, expected):
    table = [[0.25, 0.25, 0.3, 0.2], [0, 0.25, 0.25, 0.5]]
    answer = SCM(equations={"A": "bernoulli(0.5)", "S": f"{draw}({table}[A])"}).query("P(S[A=1] | A=0, S=1)")
    assert list(answer.value.values()) == pytest.approx(expected, abs=4 * answer.stderr + 1e-12)
    assert [probability == 0 for probability in answer.value.values()] == [probability == 0 for probability in expected]


def test_gumbel_noise_between_two_outcomes_is_exact():
    scm = SCM(equations={"A": "bernoulli(0.5)", "S": "gumbel_max([[0.5, 0.5], [0.2, 0.8]][A])"})
    assert (answer := scm.query("P(S[A=1]=0 | A=0, S=0)")).value == pytest.approx(0.4)
    assert answer.stderr == 0


def test_a_posterior_model_samples_very_unlikely_finite_evidence():
    flips = {f"Y{i}": f"H ^ N{i}" for i in range(40)}
    scm = SCM(noise={f"N{i}": "bernoulli(0.1)" for i in range(40)}, equations={"H": "bernoulli(0.5)", **flips})
    posterior = scm.abduct({f"Y{i}": i % 2 for i in range(1, 40)})
    assert posterior.query("P(H=1)").value == pytest.approx(0.9)
    factual, forced = posterior.sample(4000, 0), posterior.do(H=1).sample(4000, 0)
    assert factual["H"].mean() == pytest.approx(0.9, abs=0.02)
    assert (forced["Y1"] == factual["H"]).all()


@pytest.mark.parametrize("scm", [PAIR, SCM(equations={"C": "normal(0, 1)", "E": "4 * clip(C, -9, 9) + normal(0, 1)"})])
def test_a_continuous_posterior_keeps_its_noise_under_do(scm):
    posterior = pickle.loads(pickle.dumps(scm.abduct("E=2")))
    factual, forced = posterior.sample(5000, 1), posterior.do(C=0).sample(5000, 1)
    assert set(factual["E"]) == {2}
    assert stats.kstest(factual["C"], stats.norm(8 / 17, 17**-0.5).cdf).statistic < 0.03
    assert np.allclose(forced["E"], 2 - 4 * factual["C"])


def test_evidence_after_an_intervention_holds_in_that_world():
    posterior = SCM.load("eye-disease").abduct("T=1").do(T=0).abduct("B=0")
    assert posterior.query("P(N=1, T=0)").value == 1
    assert posterior.graph.parents("B") == ("T",)


WALK = SCM(
    initial={"S": "categorical([0.2, 0.3, 0.5])", "require": "S > 0"},
    noise={"U": "bernoulli(0.5)"},
    equations={"S": "(prev(S) + U) % 3", "R": "bernoulli([0, 0.5, 0.25][S]) * (t + 1) / prev(S) if t < 1 else S"},
)


def test_unrolling_conditions_on_require_before_any_intervention():
    unrolled = WALK.unroll(3)
    assert unrolled.query("P(S_init)").value == pytest.approx({0: 0, 1: 0.375, 2: 0.625})
    assert unrolled.query("P(S_1=0)").value == pytest.approx(0.375 / 4 + 0.625 / 2)
    assert unrolled.query("E[R_0]").value == pytest.approx(0.375 * 0.375 + 0.625 / 16)
    assert unrolled.query("P(S_2[S_0=0]=2 | S_0=1, S_2=0)").value == 1
    assert unrolled.do(S_init=2).query("P(S_0=0)").value == 0.5
    assert unrolled.sample(500, 0)["S_init"].min() == 1
    with pytest.raises(WouldaError, match="unroll"):
        WALK.query("P(S=1)")


def test_unrolling_renames_labels_and_functions():
    scm = SCM(
        initial={"mood": "'calm'", "x": "0.0"},
        noise={"U": "normal(0, 1)"},
        equations={
            "mood": "'t' if prev(mood) == 'calm' and bernoulli(p=0.5) else 'calm' if prev(mood) == 't' else prev(mood)",
            "clock": lambda t: 2 * t,
            "x": lambda prev_x, U, t: np.sin(prev_x) + U + t,
        },
        values={"mood": ["calm", "t"]},
    ).unroll(3)
    assert scm.query("P(mood_1='t')").value == 0.25
    assert scm.query("E[clock_2]").value == 4
    assert scm.query("E[x_1[x_0=0] | x_0=1, x_1=3]", samples=500).value == pytest.approx(3 - math.sin(1))


def test_a_dict_of_evidence_means_what_its_text_does(tmp_path):
    scm = SCM(
        values={"the dose": ["1,5 mg", "it's none"], "ward": ["0", "1"]},
        equations={
            "the dose": "bernoulli(0.5)",
            "ward": "bernoulli(0.3)",
            "X": "normal([2, 0][`the dose`], 1)",
            "Y": "tanh(X) + normal([0, 1][ward], 1)",
        },
    )
    by_dict = scm.abduct({"the dose": "it's none", "ward": 1}).do(X="X + 1").abduct({"Y": np.float64(-0.25)})
    by_text = scm.abduct("""`the dose`="it's none", ward='1'""").do(X="X + 1").abduct("Y=-0.25")
    by_dict.save(tmp_path / "posterior.toml")
    for posterior in (by_dict, pickle.loads(pickle.dumps(by_dict)), SCM.load(tmp_path / "posterior.toml")):
        assert posterior.query("E[Y[X=0]]", samples=2000) == by_text.query("E[Y[X=0]]", samples=2000)
    with pytest.raises(WouldaError, match="Did you mean 'ward'"):
        scm.abduct({"wrad": "1"})

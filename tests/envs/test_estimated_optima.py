"""Optima and regret of bandits without tables, against closed forms and quadrature."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

import woulda
from woulda import SCM, Problem

GRID = (np.arange(2000) + 0.5) / 2000

# Each has the chance `p`, and some leave noise that can only be sampled.
EXACT_EVENTS = [
    "bernoulli({p})",
    "uniform(0, 1) < {p}",
    "3 * uniform(-1, 1) + 3 <= 6 * ({p})",
    "categorical([1 - ({p}), {p}])",
    "gumbel_max([{p}, 1 - ({p})]) == 0",
    "bernoulli(0.5) and bernoulli(2 * ({p}))",
    "not (bernoulli(0.75) or uniform(0, 1) > 4 * ({p}))",
    "bernoulli(2 * ({p})) if normal(1, 2) > 1 else 0",
]
SAMPLED_EVENTS = ["sqrt(uniform(0, 1)) < sqrt({p})", "max(uniform(0, 1), uniform(0, 1)) < sqrt({p})"]


def advertising(event, base, slope, context="uniform(0, 1)", tag=""):
    """Arm k is clicked with the chance base[k] + slope[k] * age. The `tag` renames the noise, and so draws it anew."""
    chance = f"base[ad] + slope[ad] * age{tag}"
    equations = {f"age{tag}": context, "ad": "0", f"click{tag}": event.format(p=chance), "paid": f"2 * click{tag}"}
    scm = SCM(constants={"base": base, "slope": slope}, values={"ad": list(range(len(base)))}, equations=equations)
    return Problem(scm, action="ad", reward="paid", observe=[f"age{tag}"])


def regret_of(problem, arm, **size):
    results = woulda.run(problem, {"name": "fixed", "policy": f"always:{arm}"}, progress=False, **size)
    return results.summary().filter(metric="counterfactual_regret").select("mean", "stderr").row(0)


@pytest.mark.parametrize("event", EXACT_EVENTS)
def test_a_chance_of_one_in_a_million_counts_as_exactly_that(event):
    problem = advertising(event, [1e-6, 3e-6], [1e-6, 1e-6])
    assert problem.optimum.interventional == pytest.approx(7e-6, abs=4 * problem.optimum.stderr)
    assert problem.optimum.stderr < 1e-8
    assert regret_of(problem, 0, runs=2, steps=100)[0] == pytest.approx(4e-4)
    assert regret_of(problem, 1, runs=2, steps=100)[0] == 0


@pytest.mark.parametrize("event", SAMPLED_EVENTS)
def test_sampled_rare_rewards_rank_the_arms_rightly(event):
    problem = advertising(event, [0.001, 0.003], [0.001, 0.001])
    (worse, error), (better, _) = (regret_of(problem, arm, runs=4, steps=250) for arm in (0, 1))
    assert worse == pytest.approx(1, abs=4 * error)
    assert error < 0.05
    assert abs(better) < 0.05


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(-2, 2), st.floats(-3, 3), st.sampled_from(["<", "<=", ">", ">="]), st.sampled_from([0.0, 0.5, 2.0]))
def test_a_threshold_on_noise_has_an_exact_optimum(cut, factor, comparison, sd):
    equations = {"X": "bernoulli(0.5)", "M": f"X + ({factor}) * N", "Y": f"M {comparison} {cut}"}
    optimum = Problem(SCM(noise={"N": f"normal(0, {sd})"}, equations=equations), action="X", reward="Y").optimum
    spread = abs(factor) * sd
    if spread > 1e-300:
        means = (norm.cdf if "<" in comparison else norm.sf)(cut, [0, 1], spread)
    else:
        means = [float(eval(f"{x} {comparison} {cut}")) for x in (0, 1)]
    assert optimum.kind == "exact"
    assert (optimum.observational, optimum.interventional) == pytest.approx((np.mean(means), max(means)), abs=1e-9)


def test_noise_that_two_thresholds_share_stays_shared():
    equations = {"F": "uniform(0, 1)", "X": "bernoulli(0.5)", "Y": "(U < 0.5) * (U > 0.4 * F * X) + (0.2 < U < 0.3)"}
    optimum = Problem(
        SCM(noise={"U": "uniform(0, 1)"}, equations=equations), action="X", reward="Y", observe="F"
    ).optimum
    assert (optimum.observational, optimum.interventional) == pytest.approx((0.5, 0.6), abs=4 * optimum.stderr)


def test_an_impossible_outcome_is_never_evaluated():
    equations = {"F": "uniform(0, 1)", "X": "bernoulli(0.5)", "K": "categorical([0, F, 1 - F])", "Y": "X / K ** 2"}
    optimum = Problem(SCM(equations=equations), action="X", reward="Y", observe="F").optimum
    assert optimum.interventional == pytest.approx(0.625, abs=4 * optimum.stderr)


@pytest.mark.parametrize(
    ("context", "ages", "problems"), [("uniform(0, 1)", GRID, 24), ("bernoulli(0.5)", np.arange(2), 8)]
)
def test_the_intervals_of_optima_and_regret_cover(context, ages, problems):
    """Rewards are as rare as 1 in 1,000, and in a third of the problems all arms are equal."""
    rng, optima, regrets = np.random.default_rng(0), [], []
    for number in range(problems):
        rarity = 10 ** rng.uniform(-3, -1)
        base, slope = rarity * rng.uniform(1, 2, (2, 3))
        if number % 3 == 0:
            base, slope = np.full((2, 3), rarity)
        event = ["uniform(0, 1, shape=[3])[ad] < {p}", *SAMPLED_EVENTS][number // 3 % 3]
        problem = advertising(event, base, slope, context, tag=number)
        means = 2 * (base + slope * ages[:, None])
        best = means.max(axis=1).mean()
        optima.append(abs(problem.optimum.interventional - best) / problem.optimum.stderr)
        regret, error = regret_of(problem, 0, runs=16, steps=25)
        regrets.append(abs(regret - 25 * (best - means[:, 0].mean())) / max(error, 1e-12))
    for distances in np.array([optima, regrets]):
        assert (distances < 2.1).mean() >= 0.85
        assert distances.max() < 4
        assert distances.max() > 0.3  # The errors are not idly wide.


def test_equal_arms_in_many_contexts_have_no_regret_and_no_winner():
    equations = {"C": "categorical(even)", "X": "0", "Y": "normal(0, 1, shape=[3])[X] > 0"}
    scm = SCM(values={"X": [0, 1, 2]}, constants={"even": [1 / 300] * 300}, equations=equations)
    problem = Problem(scm, action="X", reward="Y", observe="C")
    assert problem.optimum.interventional == pytest.approx(0.5, abs=0.001)
    agents = [{"name": "fixed", "policy": f"always:{arm}", "label": str(arm)} for arm in range(3)]
    results = woulda.run(problem, agents, runs=8, progress=False)
    regrets = results.summary().filter(metric="counterfactual_regret")
    assert (regrets["mean"].abs() < regrets["stderr"].clip(upper_bound=1)).all()
    assert (results.compare("0")["difference_low"] < 0).all()
    assert (results.ranking()["beats_low"] == 0).all()


def test_the_error_of_an_estimated_regret_is_stored_with_it(tmp_path):
    problem = advertising(SAMPLED_EVENTS[0], [0.1, 0.3], [0, 0], "bernoulli(0.5)")
    results = woulda.run(problem, "natural", runs=3, steps=100, out=tmp_path, progress=False)
    mean, error = results.summary().filter(metric="counterfactual_regret").select("mean", "stderr").row(0)
    assert mean == pytest.approx(40, abs=3 * error)
    assert 0.01 < error < 1
    assert woulda.load(tmp_path).summary().equals(results.summary())
    assert woulda.load(tmp_path).curves().equals(results.curves())


@pytest.mark.parametrize(
    ("context", "rare", "share"), [("uniform(0, 1)", "C < 0.001", 0.001), ("bernoulli(0.0002)", "C", 0.0002)]
)
def test_simple_regret_meets_a_rare_context_where_much_is_at_stake(context, rare, share):
    equations = {"C": context, "X": "bernoulli(0.5)", "Y": f"X * ({rare}) / {share} + tanh(normal(0, 1))"}
    problem = Problem(SCM(equations=equations), action="X", reward="Y", observe="C")
    results = woulda.run(problem, {"name": "fixed", "policy": "always:0"}, runs=2, steps=1, progress=False)
    mean, error = results.summary().filter(metric="simple_regret").select("mean", "stderr").row(0)
    assert mean == pytest.approx(1, abs=3 * error)
    assert error < 0.25

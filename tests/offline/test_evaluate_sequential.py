import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from woulda import SCM, Log, Problem, collect
from woulda.envs.truth import dynamic
from woulda.offline.offpolicy.api import evaluate

ROLES = {"action": "a", "reward": "r", "episode": "e", "terminated": "done"}


def walk(seed, episodes=400, steps=3, ends=True, jitter=0.0, sway=0.0):
    """Two states. Action 1 tends to lead to state 1, which pays 1; `sway` lets a hidden coin move action and reward."""
    rng, parts = np.random.default_rng(seed), []
    s = rng.integers(0, 2, episodes)
    for step in range(steps):
        u = rng.choice([-1, 1], episodes)
        chance = 0.5 + 0.2 * s + sway * u
        a = (rng.random(episodes) < chance).astype(int)
        after = (rng.random(episodes) < 0.2 + 0.6 * a).astype(int)
        rows = {"e": np.arange(episodes), "s": s + jitter * rng.random(episodes), "a": a, "next_s": after * 1.0}
        paid = s + rng.uniform(-0.5, 0.5, episodes) + 2 * sway * u
        parts.append(pl.DataFrame(rows | {"r": paid, "p": np.where(a, chance, 1 - chance)}))
        parts[-1] = parts[-1].with_columns(done=ends and step == steps - 1)
        s = after
    return Log(pl.concat(parts), context="s", **ROLES)


def test_a_time_limit_is_not_an_ending():
    found = evaluate({"e": [1] * 3, "a": [0] * 3, "r": [1] * 3, "done": [0] * 3}, "always:0", discount=0.9, **ROLES)
    assert (found["fitted-q"].value, found["logged"].value) == approx((10, 2.71))
    assert "3 of 3 transitions" in found["fitted-q"].note


def test_a_log_that_never_ends_needs_a_discount():
    found = evaluate(walk(0, ends=False), "always:1")
    assert found["fitted-q"].value is None
    assert "discount" in found["fitted-q"].note


def test_one_step_episodes_count():
    rows = {"e": [1, 1, 2], "a": [0] * 3, "r": [1, 2, 5], "done": [0, 1, 1]}
    found = evaluate(rows, "uniform", discount=0.5, **ROLES)
    assert [found[name].value for name in ("logged", "ipw", "snipw", "per-decision")] == approx([3.5] * 4)


@pytest.mark.parametrize("episodes", [2, 50])
def test_weighting_agrees_with_a_plain_loop(episodes):
    log = walk(0, episodes, steps=5).replace(propensity="p")
    whole, each = [], []
    for episode in log.table.partition_by("e"):
        ratios = np.cumprod(np.where(episode["a"], 0.7, 0.3) / episode["p"].to_numpy())
        paid = 0.9 ** np.arange(5) * episode["r"].to_numpy()
        whole.append(ratios[-1] * paid.sum())
        each.append(ratios @ paid)
    found = evaluate(log, "bernoulli(0.7)", discount=0.9)
    assert (found["ipw"].value, found["per-decision"].value) == approx((np.mean(whole), np.mean(each)))


@pytest.mark.parametrize("propensity", ["p", None])
def test_intervals_cover_a_finite_horizon_value(propensity):
    names, hits = ["ipw", "snipw", "per-decision", "fitted-q"], []
    for seed in range(150):
        found = evaluate(walk(seed).replace(propensity=propensity), "always:1", estimators=names)
        hits.append([found[name].low < 0.5 + 2 * 0.8 < found[name].high for name in names])
    assert np.mean(hits, axis=0) == approx(0.95, abs=0.045)


@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_fitted_q_values_the_steps_after_a_cut_off(jitter):
    hits = []
    for seed in range(60):
        row = evaluate(walk(seed, ends=False, jitter=jitter), "always:1", discount=0.8, estimators=["fitted-q"])[
            "fitted-q"
        ]
        hits.append(row.low < 0.5 + 4 * 0.8 < row.high)
        assert row.high - row.low < 1
    assert np.mean(hits) > 0.86


def test_episodes_too_long_to_weight_are_not_valued_at_zero():
    found = evaluate(walk(0, 100, steps=200).replace(propensity="p"), "bernoulli(0.9)")
    assert (found["ipw"].value, found["snipw"].reliable, found.best.estimator) == (None, False, "fitted-q")


def test_the_iterative_solver_agrees_with_the_direct_one(monkeypatch):
    direct = evaluate(walk(0, ends=False), "s", discount=0.8)["fitted-q"]
    monkeypatch.setattr(dynamic, "_DIRECT_STATES", 0)
    iterated = evaluate(walk(0, ends=False), "s", discount=0.8)["fitted-q"]
    assert (iterated.value, iterated.stderr) == approx((direct.value, direct.stderr))


@pytest.mark.parametrize(("ends", "discount", "truth"), [(True, 1, 2.1), (False, 0.8, 3.7)])
def test_under_confounding_the_estimates_miss_and_the_bounds_hold(ends, discount, truth):
    found = evaluate(walk(0, 4000, ends=ends, sway=0.25), "always:1", discount=discount, sensitivity=[9])
    assert found["fitted-q"].low > truth
    for name in ("manski", "bellman", "sensitivity"):
        assert found[name].low <= found[name].bound_low < truth < found[name].bound_high <= found[name].high


@given(st.integers(0, 2**32 - 1), st.sampled_from([{"horizon": 3}, {"time_limit": 3}]))
@settings(max_examples=12)
def test_bounds_contain_the_truth_on_random_problems_that_can_end_early(seed, length):
    rng = np.random.default_rng(seed)
    tables = {"logger": rng.uniform(0.1, 0.9, (2, 2)), "moves": rng.random((2, 2, 2)), "pays": rng.random((2, 2, 2))}
    equations = {
        "A": "bernoulli(logger[prev(S)][U])",
        "S": "bernoulli(moves[prev(S)][U][A])",
        "R": "3 * bernoulli(pays[prev(S)][U][A]) - 1",
        "E": "bernoulli(0.3 * U * A)",
    }
    scm = SCM(constants=tables, noise={"U": "bernoulli(0.5)"}, equations=equations, initial={"S": "bernoulli(0.5)"})
    problem = Problem(scm, action="A", reward="R", observe="prev(S)", terminal="E", **length)
    endless = problem if problem.horizon else problem.with_parameters(time_limit=25)
    truth = collect(endless, "prev(S)", 5000, seed=0).returns(0.7).mean()
    found = evaluate(collect(problem, "natural", 2000, seed=0), "prev(S)", discount=0.7, sensitivity=[9])
    for name in ("manski", "bellman", "sensitivity"):
        assert found[name].low < truth < found[name].high


def exact_log(outcomes, scale, **roles):
    """Episodes repeated in proportion to their probabilities, so that the log's frequencies are exact."""
    episodes = [rows for chance, rows in outcomes for _ in range(round(chance * scale))]
    return Log(pl.DataFrame([row | {"e": e} for e, rows in enumerate(episodes) for row in rows]), **ROLES, **roles)


def test_the_inventory_model_has_its_known_sensitivity_bounds():
    outcomes = []
    for s, u1, u2, u3, flip in itertools.product((0, 1), repeat=5):
        a, chance = s ^ u1 ^ flip, (0.1, 0.9)[u1] * (0.9, 0.1)[u2] * (0.9, 0.1)[u3] * (0.8, 0.2)[flip]
        outcomes.append((chance, [{"s": s, "a": a, "r": s ^ a ^ u1 ^ u3, "next_s": (s | a) ^ u1 ^ u2, "done": 0}]))
    log = exact_log(outcomes, 5000, context="s")
    found = evaluate(log, "s", discount=0.9, sensitivity=[1, 2, 4, 148 / 13, 1e8])
    bounds = found.table().filter(estimator="sensitivity").select("bound_low", "bound_high").to_numpy()
    known = [(6.53846, 6.53846), (4.11923, 7.81923), (2.90962, 8.45962), (2.125, 8.875), (1.7, 9.1)]
    assert bounds == approx(np.array(known), abs=1e-5)
    assert (found["bellman"].bound_low, found["bellman"].bound_high) == approx((1.7, 9.1))
    tipping = evaluate(log, "s", discount=0.9, sensitivity=True)
    assert tipping["tipping-point"].bound_low == approx(tipping["fitted-q"].value - tipping["fitted-q"].difference)


def test_proximal_evaluation_finds_the_value_that_weighting_misses():
    rng, count, parts = np.random.default_rng(0), 100_000, []
    u = rng.integers(0, 2, count)
    before = u ^ (rng.random(count) < 0.2)
    for step in range(3):
        z, a = u ^ (rng.random((2, count)) < 0.2)
        rows = {"e": np.arange(count), "z": z, "a": a, "r": a == u, "before": before}
        parts.append(pl.DataFrame(rows).with_columns(done=step == 2))
        u = (rng.random(count) < np.array([[0.1, 0.4], [0.7, 0.9]])[u, a]).astype(int)
    log = Log(pl.concat(parts), context="z", **ROLES)
    found = evaluate(log, "z", proxy="before", estimators=["proximal", "per-decision"])
    assert 2.3 < found["proximal"].low < 2.4 < found["proximal"].high < 2.5
    assert found["per-decision"].low > 2.7
    noise = log.replace(table=log.table.with_columns(before=rng.integers(0, 2, len(log))))
    assert not evaluate(noise, "z", proxy="before", estimators=["proximal"])["proximal"].reliable


@pytest.mark.parametrize("ends", [True, False])
def test_two_policies_are_paired_over_many_steps(ends):
    names, truth = (["ipw", "snipw", "per-decision", "fitted-q"], 0.6 * 1.44) if ends else (["fitted-q"], 0.6 * 4)
    hits = []
    for seed in range(60):
        found = evaluate(walk(seed, 2000, ends=ends), "always:1", against="always:0", discount=0.8, estimators=names)
        hits.append([found[name].difference_low < truth < found[name].difference_high for name in names])
    assert np.min(np.mean(hits, axis=0)) > 0.86
    found = evaluate(walk(0, 2000, ends=ends, sway=0.25), "always:1", against="always:0", discount=0.8, sensitivity=[9])
    for row in (found[name] for name in ("manski", "bellman", "sensitivity")):
        assert row.difference_low <= row.difference_bound_low < truth < row.difference_bound_high <= row.difference_high


@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_episodes_may_have_missing_states_and_rewards(jitter):
    log = walk(0, 1500, ends=False, jitter=jitter)
    states = [pl.when(pl.col(name) > 0.5).then(name) for name in ("s", "next_s")]
    lost = (np.random.default_rng(0).random(len(log)) < 0.5) & (log.table["s"] > 0.5).to_numpy()
    holed = log.replace(log.table.with_columns(*states, r=pl.when(pl.Series(~lost)).then("r")))
    row = evaluate(holed, "always:1", discount=0.8, missing_rewards="weight")["fitted-q"]
    assert row.value == approx(3.7, abs=0.15)
    dropped = evaluate(holed, "always:1", discount=0.8, missing_rewards="drop")
    assert dropped["logged"].ess == (~lost.reshape(-1, 3).any(axis=1)).sum()

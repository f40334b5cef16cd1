import itertools
import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.optimize import linprog

from woulda.envs.logs.log import Log
from woulda.errors import WouldaError
from woulda.offline.causation import causation_bounds
from woulda.offline.offpolicy.api import evaluate
from woulda.offline.offpolicy.proximal import Recursion

ROLES = {"action": "a", "reward": "r"}
seeds = st.integers(0, 2**32 - 1)


def test_the_sensitivity_bounds_of_a_worked_example():
    rows = {"a": [1] * 10 + [0] * 10, "r": [0, 1, 1, 2, 2, 2, 3, 3, 3, 3] + [0] * 10}
    row = evaluate(rows, "always:1", sensitivity=[2], **ROLES)["sensitivity"]
    assert (row.bound_low, row.bound_high) == approx((1.7, 2.25))


@given(seeds, st.floats(1, 20))
def test_the_sensitivity_bounds_solve_their_linear_programme(seed, odds):
    rng = np.random.default_rng(seed)
    a, r = rng.permutation(np.arange(40) < rng.integers(2, 38)), rng.normal(size=40).round(1)
    row, p = evaluate({"a": a, "r": r}, "always:1", sensitivity=[odds], **ROLES)["sensitivity"], a.mean()
    limits = {"A_eq": np.ones((1, a.sum())), "b_eq": [a.sum()], "bounds": (p + (1 - p) / odds, p + (1 - p) * odds)}
    solved = [sign * linprog(sign * r[a], **limits).fun / a.sum() for sign in (1, -1)]
    assert [row.bound_low, row.bound_high] == approx(solved, abs=1e-7)


def test_at_the_tipping_point_a_bound_meets_the_logged_value():
    a = np.arange(400) % 2
    found = evaluate({"a": a, "r": np.random.default_rng(0).normal(a)}, "always:1", sensitivity=True, **ROLES)
    assert found["tipping-point"].bound_low == approx(found["logged"].value, abs=1e-5)
    assert f"{found['tipping-point'].odds_ratio:.3g}-fold" in found.headline
    assert any("flips at" in line.get_label() for line in found.plot().axes[0].lines)


@given(seeds)
def test_bounds_contain_the_truth_on_random_confounded_models(seed):
    rng, count = np.random.default_rng(seed), 5000
    chance, pay = rng.uniform(0.05, 0.95, (2, 2, 3)), rng.random((2, 3, 2))  # by [x, z, u] and [x, u, a]
    x, z, u = rng.integers(0, 2, count), rng.integers(0, 2, count), rng.integers(0, 3, count)
    a = (rng.random(count) < chance[x, z, u]).astype(int)
    rows = {"x": x, "z": z, "a": a, "r": rng.random(count) < pay[x, u, a]}
    truth = (pay[0, :, 0].mean() + pay[1, :, 1].mean()) / 2
    given_u, overall = (p / (1 - p) for p in (chance.mean(1), chance.mean((1, 2))[:, None]))
    odds = float(np.exp(np.abs(np.log(given_u / overall)).max()))
    found = evaluate(rows, "x", instrument="z", sensitivity=[odds], **ROLES)
    for name in ("manski", "balke-pearl", "sensitivity"):
        assert found[name].low - 0.01 <= truth <= found[name].high + 0.01


def test_the_balke_pearl_bounds_of_the_vitamin_a_trial():
    """Counts from Sommer and others (1986). Balke and Pearl (1997) bound the effect by -0.1946 and 0.0054."""
    counts = {(0, 0, 0): 74, (0, 0, 1): 11514, (1, 0, 0): 34, (1, 0, 1): 2385, (1, 1, 0): 12, (1, 1, 1): 9663}
    rows = pl.DataFrame(np.repeat(list(counts), list(counts.values()), axis=0), schema=["z", "a", "r"])
    none, treated = (evaluate(rows, f"always:{a}", instrument="z", **ROLES)["balke-pearl"] for a in (0, 1))
    assert (treated.bound_low - none.bound_high, treated.bound_high - none.bound_low) == approx(
        (-0.1946, 0.0054), abs=1e-4
    )


def test_a_column_that_cannot_be_an_instrument_is_rejected():
    rows = {"z": [0, 1] * 200, "a": [0] * 398 + [1] * 2, "r": [0, 1] * 200}
    found = evaluate(rows, "always:0", instrument="z", **ROLES)
    assert "instrumental inequality" in found["balke-pearl"].note
    assert not found["balke-pearl"].reliable and not found["iv-linear"].reliable


@pytest.mark.parametrize("continuous", [False, True])
def test_the_linear_instrument_estimate_covers_the_truth(continuous):
    hits = []
    for seed in range(100):
        rng = np.random.default_rng(seed)
        x, u, noise = rng.normal(size=(3, 1000))
        x = x if continuous else np.sign(x)
        z = x + rng.normal(size=1000)
        a = z + u > 0
        rows = {"x": x, "z": z, "a": a, "r": 2 * a + x + u + noise}
        row = evaluate(rows, "always:1", instrument="z", context="x", estimators=["iv-linear"], **ROLES)["iv-linear"]
        hits.append(row.low < 2 < row.high)
    assert 0.89 < np.mean(hits) < 1


def test_the_linear_estimate_uses_the_prices_behind_the_bins():
    z, u = np.random.default_rng(0).normal(size=(2, 5000))
    rows = {"z": z, "a": z + u, "r": 3 * u - 2 * (z + u)}
    row = evaluate(rows, "always:1", bins=[-9, 0.9, 1.1, 9], instrument="z", **ROLES)["iv-linear"]
    assert -2.3 < row.low < -2 < row.high < -1.7


def test_the_proximal_formula_is_exact_on_exact_frequencies():
    def reads(u, value):
        return 0.8 if value == u else 0.2

    rows, joint = [], {(u, z): 0.5 * reads(u, z) for u in (0, 1) for z in (0, 1)}  # of the state and earlier reading
    for step in range(3):
        following = dict.fromkeys(joint, 0.0)
        for a, earlier, z, after, u, u_next in itertools.product((0, 1), repeat=6):
            moves = [[0.1, 0.4], [0.7, 0.9]][u][a]
            chance = joint[u, earlier] * reads(u, z) * reads(u, a) * (1 - moves, moves)[u_next] * reads(u_next, after)
            following[u_next, z] += chance
            rows.append((step, a, earlier, z + 2 * step, after + 2 * step + 2 if step < 2 else -1, chance, a == u))
        joint = following
    *kinds, chance, reward = map(np.array, zip(*rows, strict=True))
    weights, _ = Recursion(np.tile(np.eye(2), (3, 1)), *kinds).weights(chance)
    assert weights @ (chance * reward) == approx(2.4, abs=1e-9)


def log_of(counts, **roles):
    rows = pl.DataFrame(np.repeat([(0, 0), (0, 1), (1, 0), (1, 1)], np.ravel(counts), axis=0), schema=["a", "r"])
    return Log(rows.with_columns(p=0.5), **ROLES, **roles)


def test_the_drug_lawsuit_of_tian_and_pearl(cli, tmp_path):
    pooled = Log.pool(log_of([972, 28, 998, 2]), log_of([986, 14, 984, 16], propensity="p"))
    pooled.save(tmp_path / "log.csv")
    flags = "--action", "a", "--reward", "r", "--imposed", "imposed", "--policy", "always:1", "--causation", "--json"
    rows = json.loads(cli("evaluate", tmp_path / "log.csv", *flags).out)
    assert [row[end] for row in rows for end in ("low", "high")] == approx([1, 1, 0.002, 0.031, 0.002, 0.016], abs=2e-4)
    with pytest.raises(WouldaError, match="one population"):
        causation_bounds(Log.pool(log_of([10, 900, 80, 10]), log_of([990, 10, 500, 500], propensity="p")), 1)


@given(seeds, st.booleans())
def test_the_causation_bounds_are_the_extremes_over_all_response_types(seed, experiment):
    people = np.random.default_rng(seed).integers(1, 20, 8)
    a, y0, y1 = np.array(list(itertools.product((0, 1), repeat=3))).T
    seen = [(a == act) & (np.where(a, y1, y0) == paid) for act in (0, 1) for paid in (0, 1)]
    tried = [y == paid for y in (y0, y1) for paid in (0, 1)]
    log, rules = log_of(seen @ people), np.array(seen + tried * experiment)
    log = Log.pool(log, log_of(tried @ people, propensity="p")) if experiment else log
    helped = (y1 > y0).astype(float)
    asked = [helped * a / (seen[3] @ people), helped * (1 - a) / (seen[0] @ people), helped / people.sum()]
    solved = [[sign * linprog(sign * cost, A_eq=rules, b_eq=rules @ people).fun for sign in (1, -1)] for cost in asked]
    assert causation_bounds(log, 1).select("low", "high").to_numpy() == approx(np.array(solved), abs=1e-7)


@pytest.mark.parametrize("values", [4, 1000])
def test_an_instrument_that_the_context_fixes_gives_no_estimate(values):
    rng = np.random.default_rng(0)
    x = rng.integers(values, size=2000)
    rows = {"x": x, "z": 0.3 * x + 7, "a": rng.random(2000) < x / values, "r": rng.random(2000)}
    found = evaluate(rows, "always:1", context="x", instrument="z", **ROLES)["iv-linear"]
    assert (found.value, found.note) == (None, "The instrument does not move the action at all.")

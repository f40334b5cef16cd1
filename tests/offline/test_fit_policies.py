"""A policy that is written for a table means the same on a model fitted to that table."""

import numpy as np
import polars as pl
import pytest
from pytest import approx

import woulda
from woulda import Problem, WouldaError, fit

ROLES = {"action": "a", "reward": "y", "context": "x"}
GRAPH = "x -> y; a -> y"
ROWS = 1500


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def trial(x, helps, rng):
    """The action gains 2 where it `helps`, and loses 1 elsewhere."""
    a = rng.integers(2, size=ROWS)
    return pl.DataFrame({"x": x, "a": a, "y": a * np.where(helps, 2, -1) + rng.normal(0, 0.5, ROWS)})


def reloaded(problem, folder):
    problem.save(folder / "model.toml")
    return Problem.load(folder / "model.toml")


@pytest.mark.parametrize("values", [np.linspace(0, 1, 500), [1, 2, 3], ["u", "v"], ["u", "missing"], [True, False]])
def test_a_policy_finds_the_cells_that_were_missing(values, rng, tmp_path):
    is_missing = rng.random(ROWS) < 0.3
    table = trial(pl.Series(rng.choice(values, ROWS)).scatter(np.flatnonzero(is_missing), None), is_missing, rng)
    model = reloaded(fit(table, GRAPH, **ROLES), tmp_path)
    rule = "1 if missing(x) else 0"
    value = model.value(rule)
    assert value == approx(0.6, abs=0.1)
    assert 0.01 < value.stderr < 0.06
    assert woulda.collect(model, rule, 2000, seed=0).rewards.mean() == approx(0.6, abs=0.15)
    log = woulda.collect(model, "uniform", 1000, seed=0)
    assert woulda.replay(model, log, rule, seed=0).value == approx(0.6, abs=0.15)


def test_a_rule_that_names_ranges_plays_their_actions(rng, tmp_path):
    x, a = rng.integers(2, size=ROWS), rng.uniform(5, 30, ROWS).round(2)
    table = {"x": x, "a": a, "y": np.where(x, a, -a) + rng.normal(size=ROWS)}
    rule = woulda.learn_policy(woulda.Log(table, **ROLES), bins=5)
    assert "'[" in rule.policy
    model = reloaded(fit(table, GRAPH, bins=5, **ROLES), tmp_path)
    assert model.value(rule) == approx(model.optimum.interventional, abs=0.05)
    with pytest.raises(WouldaError, match="Fit it with the policy's bins"):
        fit(table, GRAPH, bins=3, **ROLES).value(rule)


@pytest.mark.parametrize("hours", [24, 72])
def test_a_time_or_a_duration_may_be_written_in_quotes(hours, rng, tmp_path):
    hour = rng.integers(hours, size=ROWS)
    table = trial([f"{each}:30:00" for each in hour], hour >= hours // 2, rng)
    model = reloaded(fit(table, GRAPH, **ROLES), tmp_path)
    text, days = f"'{hours // 2}:00:00'", hours / 48
    assert model.value(f"x > {text}") == model.value(f"x > {days}") == approx(1, abs=0.15)
    assert model.scm.query(f"P(x > {text})").value == model.scm.query(f"P(x > {days})").value
    assert model.scm.do(x=text).query("E[x]").value == approx(days)
    with pytest.raises(WouldaError, match="x holds times"):
        model.value("x > 'noon'")

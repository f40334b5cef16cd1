"""`fit` on logs of several decisions."""

import numpy as np
import polars as pl
import pytest
from regime_models import FULL, chain, curved, finite, labelled, null_paradox

import woulda
from woulda import SCM, Log, Problem, WouldaError, collect, fit

MATCH = "X1 = S1; X2 = S2"
RELAPSE = Problem.load("relapse-regime")


def is_near(estimate, truth):
    return abs(estimate - truth) < 3 * estimate.stderr < 0.15


@pytest.mark.parametrize("problem", [finite(), labelled(), chain(3)])
def test_it_recovers_the_optimum_and_the_regime(problem):
    fitted = fit(collect(problem, "natural", 60_000, seed=0))
    assert fitted.roles.decisions == problem.roles.decisions and fitted.optimum.kind == "fitted"
    best = problem.optimum.interventional
    assert abs(fitted.optimum.interventional - best) < 3 * fitted.optimum.stderr < 0.05
    assert problem.value(fitted.optimum.policy) == pytest.approx(best)


def test_the_error_of_a_value_covers():
    problem = finite()
    log = collect(problem, "natural", 12 * 1500, seed=0)
    values = [fit(log.replace(part)).value(MATCH) for part in log.table.iter_slices(1500)]
    errors = [(value - problem.value(MATCH)) / value.stderr for value in values]
    assert 0.6 < np.sqrt(np.mean(np.square(errors))) < 1.4


@pytest.mark.parametrize("has_graph", [True, False])
def test_a_hidden_cause_of_the_covariates_makes_no_effect(has_graph):
    problem = null_paradox()
    fitted = fit(collect(problem, "natural", 20_000, seed=0), problem if has_graph else None)
    assert is_near(fitted.value("always:0"), 1) and is_near(fitted.value("X1 = 1; X2 = S"), 1)


def test_continuous_covariates():
    problem = curved()
    policy = "X1 = abs(S1) < 1; X2 = S2 > 0.3"
    assert fit(collect(problem, "natural", 4000, seed=0)).value(policy) == pytest.approx(problem.value(policy), abs=0.1)


@pytest.mark.parametrize("kind", ["auto", "tables"])
def test_covariates_that_are_seen_together_go_together_but_get_no_order(kind):
    equations = {"X1": "bernoulli(0.5)", "A": "bernoulli(0.2 + 0.5 * X1)", "B": "A ^ bernoulli(0.1)"}
    equations |= {"X2": "bernoulli(0.5)", "Y": "X2 * (A == B)"}
    problem = Problem(SCM(equations=equations), decisions={"X1": [], "X2": ["B", "A"]}, reward="Y")
    fitted = fit(collect(problem, "natural", 5000, seed=0), kind=kind)
    assert is_near(fitted.value("always:1"), 0.9)
    assert fitted.graph.spouses("A") == ("B",) and "B" not in fitted.graph.parents("A")


def test_it_is_saved_loaded_and_run(tmp_path):
    fitted = fit(collect(labelled(), "natural", 3000, seed=0))
    fitted.save(tmp_path / "fitted.toml")
    loaded = Problem.load(tmp_path / "fitted.toml")
    assert loaded.optimum.interventional == fitted.optimum.interventional and loaded.optimum.stderr > 0
    assert "natural" in str(woulda.run(loaded, ["natural"], runs=2, steps=20, seed=0, progress=False))


def test_a_confounded_decision_is_refused_unless_it_was_randomised():
    seen = collect(RELAPSE, "natural", 20_000, seed=0)
    with pytest.raises(WouldaError, match="Hidden causes link 'X2'"):
        fit(seen, RELAPSE)
    pooled = Log.pool(seen, collect(RELAPSE, "uniform", 20_000, seed=1))
    partly = collect(RELAPSE, "X1 = natural; X2 = uniform", 20_000, seed=2)
    for log in (pooled, partly):
        assert is_near(fit(log, RELAPSE).value(MATCH), 0.69) and is_near(fit(log).value(MATCH), 0.69)
    with pytest.raises(WouldaError, match="may still be confounded"):
        fit(collect(RELAPSE, "X1 = uniform; X2 = 1 - intent", 2000, seed=0))


def test_a_column_that_no_list_places_needs_a_graph():
    problem = finite()
    table = collect(problem, "natural", 20_000, seed=0).table
    roles = {"decisions": {"X1": [], "X2": ["S2"]}, "reward": "Y"}
    with pytest.raises(WouldaError, match="No decision's list has 'S1'"):
        fit(table, **roles)
    assert is_near(fit(table, problem, **roles).value("X1 = 1; X2 = S2"), problem.value("X1 = 1; X2 = S2"))
    with pytest.raises(WouldaError, match="X2 affects 'S2'"):
        fit(table, "X1 -> X2 -> S2 -> Y", **roles)
    with pytest.raises(WouldaError, match="needs a causal graph"):
        fit(table, action="X1", reward="Y")


@pytest.mark.parametrize("logger", ["X1 = uniform; X2 = bernoulli(0.5) * X1", "X1 = bernoulli(0.5) * S1; X2 = uniform"])
def test_each_decision_needs_overlap(logger):
    log = collect(finite(), logger, 3000, seed=0)
    with pytest.raises(WouldaError, match=r"X. is all but never 1"):
        fit(log)
    with pytest.raises(WouldaError, match="meet a case with no rows"):
        fit(log, kind="tables")


def test_an_amount_is_bounded_or_binned_and_warns_beyond_its_rows(caplog):
    rng = np.random.default_rng(0)
    first, state = rng.integers(0, 2, (2, 3000))
    dose = rng.uniform(0, 1 + state)
    rows = {"X1": first, "S": state, "X2": dose, "Y": rng.normal(first + dose, 0.3)}
    roles = {"decisions": {"X1": [], "X2": ["S"]}, "reward": "Y"}
    fitted = fit(rows, kind="linear", **roles)
    caplog.clear()
    assert fitted.value("X1 = 1; X2 = 1.8") == pytest.approx(2.8, abs=0.05)
    assert "The policy takes X2 beyond" in caplog.text
    rows["X2"] = dose / (1 + state)
    assert [len(arms) for arms in fit(rows, bins=3, **roles).arms.stages] == [2, 3]


def test_a_missing_covariate_is_flagged_in_each_list_that_has_it():
    table = collect(finite(), "natural", 3000, seed=0).table
    table = table.with_columns(S2=pl.when(pl.int_range(pl.len()) % 5 > 0).then("S2"))
    fitted = fit(table, decisions=FULL, reward="Y")
    assert fitted.roles.decisions == {"X1": ("S1",), "X2": ("S1", "X1", "S2", "S2_missing")}
    policy = "X1 = S1; X2 = 0 if missing(S2) else S2"
    assert is_near(fitted.value(policy), woulda.evaluate(table, policy, decisions=FULL, reward="Y").best.value)

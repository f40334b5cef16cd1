"""A fitted model answers what its table could be asked, and says where an answer lies beyond the rows."""

import json
from datetime import date, timedelta

import numpy as np
import pytest
from pytest import approx

from woulda import SCM, Problem, WouldaError, fit, replay

ROLES = {"action": "a", "reward": "y", "context": "x"}
GRAPH = "x -> a -> y; x -> y"
BEYOND = "beyond what like rows show"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def capped_prices(rng, rows=3000):
    """One segment never pays over 22, and the other does in a fifth of its rows."""
    x = rng.choice(["low", "high"], rows)
    a = np.where((x == "low") | (rng.random(rows) < 0.8), rng.uniform(5, 22, rows), rng.uniform(22, 40, rows))
    return {"x": x, "a": a, "y": rng.normal(a)}


@pytest.mark.parametrize("form", [lambda a: a, np.negative, np.round], ids=["ceiling", "floor", "whole"])
def test_prices_that_stop_short_in_one_segment_are_refused(rng, form):
    rows = capped_prices(rng)
    with pytest.raises(WouldaError, match=r"a is all but never .* of the rows, which differ most in x"):
        fit(rows | {"a": form(rows["a"])}, GRAPH, **ROLES)


def test_a_line_that_carries_on_past_them_says_so_in_its_optimum(rng):
    note = fit(capped_prices(rng), GRAPH, kind="linear", **ROLES).optimum.note
    assert int(note.split(f"{BEYOND} in ")[1].split("%")[0]) == approx(50, abs=5)


@pytest.mark.parametrize("dose", [lambda z: z, lambda z: np.exp(0.6 * z), lambda z: np.round(20 + 5 * z)])
def test_thin_tails_are_fitted_and_only_answers_that_lie_in_them_warn(rng, dose, caplog, cli, tmp_path):
    x = rng.normal(size=3000)
    a = dose(rng.normal(0.6 * x))
    middle = np.median(a)
    problem = fit({"x": x, "a": a, "y": rng.normal(x - (a - middle) ** 2 / a.var())}, GRAPH, **ROLES)
    problem.value(str(middle))
    problem.scm.query(f"E[y | do(a={middle})]", samples=1000)
    assert BEYOND not in problem.optimum.note
    assert not caplog.text
    problem.value(str(a.max()))
    assert f"The policy takes a {BEYOND}" in caplog.text
    fit({"x": x, "a": a, "y": rng.normal(x + a)}, GRAPH, **ROLES).save(tmp_path / "more.toml")
    assert f"The best policy takes a {BEYOND}" in cli("show", tmp_path / "more.toml").out


@pytest.mark.parametrize("roles", [ROLES, {}])
def test_a_shift_beyond_the_rows_warns(rng, roles, caplog):
    x, a = rng.random((2, 1000))
    model = fit({"x": x, "a": a, "y": rng.normal(x + a)}, GRAPH, **roles)
    scm = model.scm if roles else model
    for shift, warnings in ((0.01, 0), (0.5, 3)):
        scm.query(f"E[y | do(a=a + {shift})]", samples=1000)
        scm.query(f"E[y[x=x + {shift}] - y]", samples=1000)
        scm.do(a=f"a - {shift}")
        assert caplog.text.count(BEYOND) == warnings


def test_a_value_with_no_tables_is_simulated_and_has_the_error_of_the_fit(rng):
    x, a = rng.random((2, 1000))
    problem = fit({"x": x, "a": a, "y": rng.normal(x + a)}, GRAPH, **ROLES)
    with pytest.raises(WouldaError, match=r"Invalid action 2\. Keep it from 0\.00.* wider `bounds`"):
        problem.value("2")
    value = problem.with_parameters(bounds={"a": [-1, 2]}).value("1 - x")
    assert value == approx(1, abs=3.5 * value.stderr)
    assert value.stderr == approx(1000**-0.5, rel=0.45)
    assert "simulated episodes in a model fitted to 1,000 rows" in str(value)


def test_a_simulated_value_is_discounted_and_follows_the_intent():
    scm = SCM(equations={"a": "bernoulli(0.25)", "s": "normal(prev(s) + a, 1)"}, initial={"s": 0.0})
    value = Problem(scm, action="a", reward="s", horizon=2, discount=0.5).value("1 - intent")
    assert value == approx(0.75 + 0.5 * 1.5, abs=3.5 * value.stderr)
    assert value.stderr < 0.01


@pytest.mark.parametrize("days", [300, 3000])
def test_dates_are_written_as_dates(rng, days, cli, tmp_path):
    since, a = rng.integers(-days // 2, days // 2, 2000), rng.integers(2, size=2000)
    rows = {"x": [date(2025, 7, 1) + timedelta(int(day)) for day in since], "a": a}
    fit(rows | {"y": rng.normal(a * since / days, 0.05)}, "x -> y; a -> y", **ROLES).save(tmp_path / "model.toml")
    problem = Problem.load(tmp_path / "model.toml")
    value = problem.value("1 if x >= '2025-07-01' else 0")
    assert value == approx(1 / 8, abs=3.5 * value.stderr)
    later = problem.scm.query("E[y | do(a=1), x >= '2025-07-01']", samples=10_000, seed=0)
    assert later.value == approx(1 / 4, abs=3.5 * later.stderr)
    for answer in (problem.scm.query("E[y | do(a=1, x='2025-07-01')]"), problem.scm.do(x="2025-07-01").query("E[y]")):
        assert answer.value == approx(0, abs=0.01)
    assert "'2025-0" in json.loads(cli("show", tmp_path / "model.toml", "--json").out)["best_policy"][-1]
    with pytest.raises(WouldaError, match="x holds dates"):
        problem.scm.query("E[y | x > 'July']")


def test_a_model_with_bins_replays_its_own_table(rng):
    a = rng.uniform(0, 10, 400)
    rows = {"a": a, "y": 1 * (rng.random(400) < a / 10)}
    problem = fit(rows, "a -> y", action="a", reward="y", bins=[0, 5, 10])
    replayed = replay(problem, rows, kind="natural", seed=0)
    assert replayed.returns[:, 0].tolist() == rows["y"].tolist()
    assert replayed.history.action.tolist() == (a >= 5).tolist()
    with pytest.raises(WouldaError, match="only in bins from 0 to 10"):
        replay(problem, {"a": [11], "y": [1]})


def test_a_count_beyond_the_rows_gets_a_remedy_that_works(rng):
    x, a = rng.integers(8, size=800), rng.integers(2, size=800)
    rows = {"x": x, "a": a, "y": rng.normal(x)}
    problem = fit(rows, "x -> y; a -> y", **ROLES)
    with pytest.raises(WouldaError, match=r"clip\(x, low, high\).*kind 'linear'"):
        problem.scm.query("E[y | do(x=x + 1)]")
    assert problem.scm.query("E[y[x=clip(x + 1, 0, 7)] - y]").value == approx(7 / 8, abs=0.1)
    assert fit(rows, "x -> y", kind="linear").query("E[y[x=x + 1] - y]").value == approx(1, abs=0.1)
    with pytest.raises(WouldaError, match=r"episode 1, x is 8, .* Fit both logs together"):
        replay(problem, {"x": [3, 8], "a": [0, 1], "y": [3.0, 8.0]})

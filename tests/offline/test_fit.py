import itertools
import json

import numpy as np
import polars as pl
import pytest
from pytest import approx

import woulda
from woulda import SCM, Log, Problem, WouldaError
from woulda.envs.logs.collect import collect
from woulda.envs.rollout import rollout
from woulda.offline.fitting.api import fit

ROLES = {"action": "X", "reward": "Y"}


def earned(problem, policy, episodes=20_000):
    return collect(problem, policy, episodes, seed=1).returns(problem.discount).mean()


def front_door():
    """Exact frequencies of a model in which setting X to 1 pays 0.7, while those who chose it got 0.79."""
    rows = []
    for u, x, k, y in itertools.product((0, 1), repeat=4):
        chances = 0.5, 0.2 + 0.6 * u, 0.1 + 0.8 * x, 0.1 + 0.5 * k + 0.3 * u
        rows += [(u, x, k, y)] * round(
            1000 * np.prod([p if v else 1 - p for p, v in zip(chances, (u, x, k, y), strict=True)])
        )
    return pl.DataFrame(rows, schema=list("UXKY"), orient="row")


@pytest.mark.parametrize("graph", ["X <- U -> Y; X -> K -> Y", "X -> K -> Y; X <-> Y"])
def test_a_fit_gets_an_identified_effect_exactly(graph):
    optimum = fit(front_door(), graph, **ROLES).optimum
    assert (optimum.observational, optimum.interventional) == approx((0.5, 0.7))


@pytest.mark.parametrize("graph", ["X -> Y; X <-> Y", "X -> K -> Y; X <-> U; U <-> K"])
@pytest.mark.parametrize("roles", [ROLES, {}])
def test_a_fit_that_confounding_leaves_undetermined_is_refused(graph, roles):
    with pytest.raises(WouldaError, match="gives bounds"):
        fit(front_door(), graph, **roles)


def test_confounded_variables_stay_correlated_without_causing_each_other():
    scm = fit(front_door(), "X <-> Y")
    assert scm.do(X=1).sample(20_000, seed=0)["Y"].mean() == approx(0.5, abs=0.015)
    assert scm.sample(20_000, seed=0).filter(X=1)["Y"].mean() == approx(0.79, abs=0.015)
    assert scm.graph == woulda.Graph.parse("X <-> Y")


def test_an_experiment_lifts_the_confounding_of_the_action():
    pooled = Log.pool(*(collect("greedy-casino", policy, 10_000, seed=0) for policy in ("natural", "uniform")))
    problem = fit(pooled, "X -> Y; X <-> Y")
    assert (problem.optimum.interventional, problem.reveals_intent) == (approx(0.3, abs=0.02), False)


def test_a_model_fitted_to_a_collected_log_numbers_labels_as_its_source_does():
    equations = {"S": "categorical([0.5, 0.5])", "X": "'up'", "Y": "bernoulli(0.2 + 0.5 * (X == 'down'))"}
    scm = SCM(equations=equations, values={"S": ["wet", "dry"], "X": ["up", "down"]})
    log = collect(Problem(scm, action="X", reward="Y", observe=["S"]), "uniform", 200, seed=0)
    fitted = fit(Log.pool(log, log), "S -> Y; X -> Y")
    assert (list(fitted.arms.values["X"]), list(fitted.observations.values["S"])) == (["up", "down"], ["wet", "dry"])


def test_a_variable_with_no_column_does_not_become_hidden():
    with pytest.raises(WouldaError, match="'Z', 'W' of the graph have no column"):
        fit({"z": [0, 1], "X": [0, 1], "Y": [0, 1]}, "Z -> X -> Y; Z -> W -> Y; Z -> Y")


@pytest.mark.parametrize("kind", ["auto", "linear"])
def test_an_action_that_the_context_fixed_is_refused(kind):
    with pytest.raises(WouldaError, match="bounds"):
        fit(front_door().with_columns(X="U"), "X <- U -> Y; X -> Y", kind=kind, **ROLES)


def test_a_mediator_that_copies_the_action_opens_no_front_door():
    with pytest.raises(WouldaError, match=r"(49|50|51)% of the steps"):
        fit(front_door().with_columns(K="X"), "X -> K -> Y; X <-> Y", **ROLES)


def test_a_linear_fit_recovers_its_coefficients_whatever_the_scale():
    truth = SCM(equations={"Z": "normal(1e6, 2)", "X": "normal(Z - 1e6, 1)", "Y": "normal(3 * X - 2 * (Z - 1e6), 0.5)"})
    problem = fit(truth.sample(5000, seed=0), "X <- Z -> Y; X -> Y", kind="linear", **ROLES)
    paid = problem.scm.do(X=1).sample(50_000, seed=0)["Y"]
    assert (paid.mean(), paid.std()) == approx((3, 16.25**0.5), abs=0.15)
    assert problem.arms.bounds is not None


def test_the_best_action_may_depend_on_a_continuous_context():
    truth = SCM(
        values={"X": ["a", "b", "c"]},
        equations={
            "Z": "normal(0, 1)",
            "X": "categorical([0.2, 0.3, 0.5])",
            "Y": "bernoulli(sigmoid([-2, 0, 2][X] * Z))",
        },
    )
    problem, policy = (
        fit(truth.sample(8000, seed=0), "X <- Z -> Y; X -> Y", context="Z", **ROLES),
        "'c' if Z > 0 else 'a'",
    )
    assert earned(problem, policy) == approx(earned(Problem(truth, observe="Z", **ROLES), policy), abs=0.02)
    shares = problem.scm.sample(20_000, seed=0)["X"].value_counts(normalize=True).sort("X")["proportion"]
    assert shares.to_list() == approx([0.2, 0.3, 0.5], abs=0.02)


def test_a_neural_fit_finds_a_curve_that_a_line_misses():
    rows = SCM(equations={"X": "uniform(-3, 3)", "Y": "normal(sin(2 * X), 0.2)"}).sample(1500, seed=0)
    curve, line = (fit(rows, "X -> Y", kind=kind).do(X=0.8).sample(5000, seed=0)["Y"] for kind in ("neural", "linear"))
    assert (curve.mean(), curve.std()) == approx((1, 0.2), abs=0.06)
    assert line.mean() < 0.2


@pytest.mark.filterwarnings("error")
def test_a_network_and_a_separable_logit_give_no_warning_and_are_saved_as_plain_equations(tmp_path):
    x = np.random.default_rng(0).uniform(-3, 3, 500)
    scm = fit({"X": x, "Y": np.sin(2 * x), "Z": (x > 0).astype(int)}, "Y <- X -> Z", kind="neural")
    scm.save(tmp_path / "model.toml")
    rows = SCM.load(tmp_path / "model.toml").do(X=0.8).sample(200, seed=0)
    assert rows.equals(scm.do(X=0.8).sample(200, seed=0))
    assert (rows["Y"].mean(), rows["Z"].mean()) == approx((1, 1), abs=0.05)


def test_a_value_that_only_the_first_step_shows_is_all_but_impossible_later():
    rng = np.random.default_rng(0)
    first = np.arange(600) % 3 == 0
    rows = {"e": np.arange(600) // 3, "X": rng.integers(0, 2, 600), "Y": rng.random(600), "S": first.astype(int)}
    problem = fit(rows, "prev(Y) -> S; X -> Y", episode="e", **ROLES)
    played = collect(problem, "uniform", 100, seed=0, record=["S"]).table
    assert played["S"].to_list() == [1, 0, 0] * 100


def walk(**roles):
    equations = {
        "A": "bernoulli(0.3 + 0.4 * prev(S))",
        "S": "bernoulli(0.1 + 0.5 * A + 0.3 * prev(S))",
        "R": "S - 0.5 * A",
    }
    scm = SCM(equations=equations | {"E": "bernoulli(0.3 * S)"}, initial={"S": "bernoulli(0.8)"})
    return Problem(scm, action="A", reward="R", observe="prev(S)", **roles)


WALK = "prev(S) -> A -> S -> R; prev(S) -> S; A -> R"


@pytest.mark.parametrize("roles", [{"horizon": 4}, {"time_limit": 4}, {"horizon": 4, "terminal": "E"}])
def test_a_sequential_fit_plays_like_the_problem_that_made_its_log(roles):
    truth = walk(**roles)
    log = collect(truth, "natural", 6000, seed=0)
    if "terminal" in roles:
        with pytest.raises(WouldaError, match="must say why"):
            fit(log, WALK)
    problem = fit(log, WALK + "; S -> terminated" * ("terminal" in roles))
    assert (problem.horizon, problem.time_limit) == (truth.horizon, truth.time_limit)
    assert earned(problem, "1 - prev(S)") == approx(earned(truth, "1 - prev(S)"), abs=0.05)


def test_a_models_own_graph_is_fitted_unless_a_hidden_cause_lasts():
    equations = {"A": "bernoulli(0.5)", "S": "bernoulli(0.2 + 0.6 * A)", "R": "prev(S) * prev(A)"}
    truth = Problem(
        SCM(equations=equations, initial={"S": 0, "A": 0}),
        action="A",
        reward="R",
        observe=["prev(S)", "prev(A)"],
        horizon=3,
    )
    assert ("prev(A)", "prev(S)") in truth.graph.directed
    log = collect(truth, "natural", 3000, seed=0)
    assert fit(log, truth.graph).optimum.interventional == approx(1.6, abs=0.05)
    with pytest.raises(WouldaError, match="hidden cause that lasts"):
        fit(log, truth.graph.with_edges("prev(S) <-> R"))


def test_prev_columns_are_derived_and_the_first_step_has_its_own_equation():
    truth = walk(horizon=3)
    rows = collect(truth, "natural", 8000, seed=0).table.select("episode", "A", "R", state="prev(S)")
    graph = "prev(state) -> state; prev(A) -> state; state -> A -> R; state -> R"
    problem = fit(rows, graph, action="A", reward="R", context="state", episode="episode")
    assert earned(problem, "1 - state") == approx(earned(truth, "1 - prev(S)"), abs=0.05)
    assert np.bincount(rollout(problem, "natural", range(10), 0).episode).tolist() == [3] * 10


def save_as_windows_does(path, text):
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")


def test_from_a_spreadsheet_to_a_model_file_to_a_race(cli, tmp_path):
    rng = np.random.default_rng(0)
    segment, price = rng.choice(["1,5 mg", "[2, 4)"], 4000), rng.uniform(0, 9, 4000)
    margin = rng.normal(np.where(segment == "1,5 mg", price, 9 - price))
    pl.DataFrame({"segment": segment, "unit price": price, "margin": margin}).write_csv(tmp_path / "sales.csv")
    graph = "segment -> unit price -> margin; segment -> margin"
    flags = "--action", "unit price", "--reward", "margin", "--context", "segment", "--bins", "0,3,6,9"
    assert cli("fit", tmp_path / "sales.csv", "--graph", graph, *flags, "-o", tmp_path / "shop.toml").status == 0
    save_as_windows_does(tmp_path / "shop.toml", (tmp_path / "shop.toml").read_text(encoding="utf-8"))
    problem = Problem.load(tmp_path / "shop.toml")
    assert problem.scm.values["segment"] == ["1,5 mg", "[2, 4)"]
    assert problem.optimum.interventional == approx(7.5, abs=0.1)
    policy = f"always:{problem.scm.values['unit price'][1]}"
    save_as_windows_does(
        tmp_path / "race.toml", f'problem = "shop.toml"\nagents = [{{ name = "fixed", policy = "{policy}" }}]'
    )
    rows = json.loads(cli("run", tmp_path / "race.toml", "--runs", 20, "--steps", 100, "--jobs", 1, "--json").out)
    assert {row["metric"]: row["mean"] for row in rows}["reward"] == approx(4.5, abs=0.15)


def test_the_order_of_labels_which_csv_loses_changes_no_answer(tmp_path):
    rng, labels = np.random.default_rng(0), ["low", "medium", "high"]
    x = rng.integers(0, 2, 5000)
    y = np.array(labels)[np.searchsorted([0.3, 0.7], 0.8 * rng.random(5000) + 0.2 * x)]
    table = pl.DataFrame({"x": x, "y": pl.Series(y, dtype=pl.Enum(labels))})
    table.write_csv(tmp_path / "rows.csv")
    question = "P(y[x=1]='high' | x=0, y='low')"
    for kind in ("auto", "linear"):
        kept, lost = (fit(rows, "x -> y", kind=kind).query(question) for rows in (table, tmp_path / "rows.csv"))
        assert kept.value == pytest.approx(lost.value, abs=5 * kept.stderr + 1e-9)
    assert fit(table, "x -> y", coupling="categorical").query(question).value == 0

import json

import numpy as np
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

import woulda
from woulda.envs.logs import collect as collecting
from woulda.envs.logs.collect import collect
from woulda.offline.offpolicy.api import evaluate

SHOP = woulda.Problem(
    woulda.SCM(
        values={"dose": ["1,5 mg", "[2, 4)"]},
        equations={"old": "bernoulli(0.5)", "dose": "bernoulli(0.5)", "Y": "(dose == '1,5 mg') == old"},
    ),
    action="dose",
    reward="Y",
    observe="old",
)
WALK = woulda.Problem(
    woulda.SCM(equations={"A": "bernoulli(0.5)", "S": "bernoulli(0.2 + 0.6 * A)", "R": "prev(S)"}, initial={"S": 0}),
    action="A",
    reward="R",
    observe="prev(S)",
    time_limit=4,
    discount=0.8,
)


def test_a_natural_log_is_confounded_and_an_experiment_is_not():
    seen, tried = (collect("greedy-casino", policy, 20_000, seed=0) for policy in ("natural", "uniform"))
    assert (seen.natural.all(), seen.table.columns, tried.natural.any()) == (True, ["X", "Y", "imposed"], False)
    assert [evaluate(log, "always:1")["ipw"].value for log in (seen, tried)] == approx([0.15, 0.3], abs=0.015)


def test_a_logged_intent_lets_a_counterfactual_policy_be_evaluated():
    found = evaluate(collect("greedy-casino", "uniform", 20_000, seed=0, intent=True), "1 - intent")
    assert found.best.low < 0.45 < found.best.high


def test_with_a_model_a_confounded_log_is_replayed(cli, tmp_path):
    collect("greedy-casino", "natural", 5000, seed=0).save(tmp_path / "log.csv")
    flags = "--action", "X", "--reward", "Y", "--model", "greedy-casino", "--policy", "1 - intent", "--json"
    rows = {row["estimator"]: row for row in json.loads(cli("evaluate", tmp_path / "log.csv", *flags).out)}
    assert rows["cf-pe"]["low"] < 0.45 < rows["cf-pe"]["high"]
    assert rows["ipw"]["value"] is None
    found = evaluate(collect(WALK, "natural", 2000, seed=0), "always:1", model=WALK)
    assert (found.best.estimator, found.best.value) == ("cf-pe", approx(0.8 * (0.8 + 0.64 + 0.512), abs=0.05))
    assert "no column for the model's 'S'" in found.best.note


def test_a_log_does_not_depend_on_its_batches(monkeypatch):
    whole = collect(WALK, "bernoulli(0.3 + 0.1 * t)", 2500, seed=1)
    monkeypatch.setattr(collecting, "_BATCH_STEPS", 1)
    assert_frame_equal(collect(WALK, "bernoulli(0.3 + 0.1 * t)", 2500, seed=1).table, whole.table)


def test_labels_survive_a_saved_log(tmp_path):
    log = collect(SHOP, "categorical([0.9, 0.1]) if old else 1", 500, seed=0)
    log.save(tmp_path / "log.csv")
    assert woulda.Log(tmp_path / "log.csv", **log.roles).table.rows() == log.table.rows()
    assert set(log.table.select("old", "dose", "propensity").rows()) == {
        (0, "[2, 4)", 1),
        (1, "1,5 mg", 0.9),
        (1, "[2, 4)", 0.1),
    }


def test_a_time_limit_is_logged_as_a_cut_off_with_its_next_observation():
    log = collect(WALK, "uniform", 3000, seed=0)
    assert not log.ended.any()
    row = evaluate(log, "always:1", discount=0.8)["fitted-q"]
    assert row.low < 0.8 * 4 < row.high


def test_arms_that_set_subsets_and_continuous_actions_are_logged():
    scm = woulda.SCM(equations={"X": "bernoulli(0.5)", "Z": "bernoulli(0.5)", "Y": "X + Z"})
    log = collect(woulda.Problem(scm, intervene=["X", "Z"], reward="Y"), "uniform", 900, seed=0)
    assert (log.feedback, evaluate(log, "always:do(X=1, Z=1)")["snipw"].value) == (("X", "Z"), approx(2))
    dial = woulda.Problem(
        woulda.SCM(equations={"Z": "uniform(0, 1)", "X": 0.0, "Y": "X"}),
        action="X",
        reward="Y",
        observe="Z",
        bounds={"X": [0, 2]},
    )
    log = collect(dial, "2 * Z", 5, seed=0)
    assert (log.rewards, log.natural.any()) == (approx(2 * log.table["Z"].to_numpy()), False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "drunk"}, "nothing called 'drunk'"),
        ({"policy": "always:7"}, "action '7', which is none"),
        ({"record": ["drunk"]}, "not an observed variable"),
        ({"episodes": 0}, "episodes must be a whole number from 1"),
    ],
)
def test_a_wrong_request_is_refused(options, message):
    with pytest.raises(woulda.WouldaError, match=message):
        collect("greedy-casino", **options)


def test_the_command_pools_policies_and_prints_the_flags_that_read_the_log(cli, tmp_path):
    path = tmp_path / "log.csv.gz"
    done = cli("collect", "greedy-casino", "--policy", "natural", "--policy", "uniform", "-n", 5000, "-o", path)
    flags = done.err.partition("columns: ")[2].split()
    rows = json.loads(cli("evaluate", path, *flags, "--policy", "always:0", "--json").out)
    assert {row["estimator"]: row["value"] for row in rows}["snipw"] == approx(0.3, abs=0.03)


@pytest.mark.parametrize("problem", [WALK, None])
def test_minari_reads_back_every_step(tmp_path, monkeypatch, problem):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    log = collect(WALK, "uniform", 5, seed=0)
    log.to_minari("woulda/walk-v0", problem)
    for episode, rows in zip(minari.load_dataset("woulda/walk-v0"), log.table.partition_by("episode"), strict=True):
        assert episode.observations.tolist() == [0, *rows["next_prev(S)"]]
        assert (episode.actions.tolist(), episode.rewards.tolist()) == (rows["A"].to_list(), rows["R"].to_list())
        assert (episode.truncations.tolist(), np.any(episode.terminations)) == ([False] * 3 + [True], False)
    with pytest.raises(woulda.WouldaError, match="new id"):
        log.to_minari("woulda/walk-v0", problem)


def test_the_fixed_agent_plays_the_same_policies():
    policies = {
        "'1,5 mg' if old else '[2, 4)'": 1,
        "always:[2, 4)": 0.5,
        "uniform": 0.5,
        "bernoulli(0.8 - 0.6 * old)": 0.8,
    }
    agents = [{"name": "fixed", "policy": policy} for policy in policies]
    summary = woulda.run(SHOP, agents, runs=20, steps=200, seed=0, jobs=1).summary()
    assert summary.filter(metric="reward")["mean"].to_list() == approx(list(policies.values()), abs=0.03)


def test_a_log_drifts_as_a_run_does_and_replays_in_its_own_phases():
    scm = woulda.SCM(constants={"p": 0.0}, noise={"U": "normal(0, 1)"}, equations={"X": "U > 0", "Y": "p * X + U"})
    problem = woulda.Problem(scm, action="X", reward="Y", drift={"every": 2, "p": [-1.0, 5.0]})
    treated, untreated = (collect(problem, f"always:{x}", 6, seed=0) for x in (1, 0))
    assert (treated.table["Y"] - untreated.table["Y"]).to_list() == approx([-1, -1, 5, 5, -1, -1])
    assert woulda.replay(problem, treated, "always:0").value == approx(untreated.table["Y"].mean())


@pytest.mark.parametrize("unlogged", ["T", "x", "y"])
def test_a_column_never_stands_for_another_variable_that_differs_by_case(unlogged):
    equations = {unlogged: "bernoulli(0.9)", "X": "bernoulli(0.5)", "Y": f"X * {unlogged}"}
    problem = woulda.Problem(woulda.SCM(equations=equations), action="X", reward="Y", horizon=2)
    log = collect(problem, "always:0", 2000, seed=0)
    assert evaluate(log, "always:1", model=problem)["cf-pe"].value == approx(1.8, abs=0.05)
    assert woulda.replay(problem, log.table, "always:1").value == approx(1.8, abs=0.05)
    with pytest.raises(woulda.WouldaError, match="nothing called 'T'"):
        collect(problem, "1 if T else 0")


@pytest.mark.parametrize("roles", [{}, {"bounds": {"X": (0, 1)}}])
def test_a_state_that_starts_whole_keeps_its_fractions(roles):
    equations = {"X": "bernoulli(0.5)", "S": "0.9 * prev(S) + X", "T": "prev(S)", "Y": "prev(T) + prev(X)"}
    scm = woulda.SCM(equations=equations, initial={"S": 1, "T": 0, "X": 0})
    problem = woulda.Problem(
        scm, action="X", reward="Y", observe=["prev(S)", "prev(T)", "prev(X)"], horizon=20, **roles
    )
    log = collect(problem, "uniform", 5, seed=0)
    rows = {column.name: column.to_numpy() for column in log.table}
    assert rows["next_prev(S)"] == approx(0.9 * rows["prev(S)"] + rows["X"])
    assert rows["next_prev(T)"] == approx(rows["prev(S)"])
    assert rows["next_prev(X)"] == approx(rows["X"])
    assert rows["Y"] == approx(rows["prev(T)"] + rows["prev(X)"])
    assert woulda.replay(problem, log, seed=0).returns.ravel() == approx(log.returns())

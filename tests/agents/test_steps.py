"""Tabular agents where the step of an episode matters, and the logs of each step."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import woulda
from woulda import SCM, Briefing, Problem, WouldaError

LEARNERS = ["q-learning", "ucbvi", "posterior-sampling"]
PAYS = "bernoulli(0.8 if X == {} else 0.2)"
TIMED = {
    "read": {"equations": {"Y": PAYS.format("t % 2")}},
    "hidden": {"equations": {"H": "t % 2", "Y": PAYS.format("H")}, "hidden": ["H"]},
    "carried": {"initial": {"H": "0"}, "equations": {"H": "1 - t % 2", "Y": PAYS.format("prev(H)")}, "hidden": ["H"]},
    "counted": {"initial": {"K": "0"}, "equations": {"K": "1 - prev(K)", "Y": PAYS.format("prev(K)")}, "hidden": ["K"]},
}


def model(equations, **parts):
    return SCM(equations={"X": "bernoulli(0.5)", **equations}, **parts)


def policy(agent, steps, obs=0):
    return agent.recommend(np.full(steps, obs), None, np.arange(steps)).tolist()


@pytest.mark.parametrize("way", TIMED)
@pytest.mark.parametrize("roles", [{"horizon": 4}, {"time_limit": 4, "discount": 0.5}], ids=str)
def test_each_step_gets_its_own_action(way, roles):
    problem = Problem(model(**TIMED[way]), action="X", reward="Y", **roles)
    for agent in [*LEARNERS, "naive-planning", "causal-ucbvi"]:
        assert policy(woulda.train(problem, agent, 4000, logs={"observational": 200}), 4) == [0, 1, 0, 1]


def test_planners_earn_the_optimum_of_a_model_that_reads_t():
    problem = Problem(model({"Y": "bernoulli(0.9 if X == t else 0.1)"}), action="X", reward="Y", horizon=2)
    results = woulda.run(problem, LEARNERS, runs=8, steps=1000)
    assert [results.mean(agent, "final_return") for agent in LEARNERS] == approx([1.8] * 3)


@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), limited=st.booleans())
def test_a_plan_on_ample_logs_is_that_of_backward_induction(seed, limited):
    """Rewards, moves and endings all depend on the step. Past a time limit, the last step repeats."""
    rng = np.random.default_rng(seed)
    pay, go, end = rng.random((3, 2, 2)), rng.uniform(0.2, 0.8, (3, 2, 2)), rng.uniform(0, 0.5, (3, 2, 2))
    equations = {
        name: f"bernoulli({table}[t][prev(S)][X])" for name, table in [("Y", "pay"), ("S", "go"), ("E", "end")]
    }
    scm = model(equations, constants={"pay": pay, "go": go, "end": end}, initial={"S": "bernoulli(0.5)"})
    roles = {"time_limit" if limited else "horizon": 3, "discount": 0.9, "terminal": "E"}
    problem = Problem(scm, action="X", reward="Y", observe="prev(S)", **roles)
    agent = woulda.train(problem, "naive-planning", 1, logs={"observational": 60_000})
    values = np.zeros(2)
    for t in [2] * (200 if limited else 1) + [1, 0]:
        q = pay[t] + 0.9 * (1 - end[t]) * (go[t] * values[1] + (1 - go[t]) * values[0])
        values = q.max(axis=1)
        if t < 2 or not limited:
            chosen = agent.recommend([0, 1], None, [t, t])
            assert q[[0, 1], chosen] == approx(values, abs=0.05)


@pytest.mark.parametrize(
    ("parts", "observe", "state"),
    [
        *((TIMED[way], [], ("t",)) for way in TIMED),
        ({"equations": {"Y": "X", "age": "t"}}, [], ()),
        ({"equations": {"Y": "X", "sum": "prev(sum) + Y"}, "initial": {"sum": "0"}}, [], ()),
        ({"equations": {"now": "t", "Y": "X * t"}}, ["now"], ("now",)),
        ({"equations": {"S": "X", "Y": "prev(S)"}, "initial": {"S": "0"}}, [], ("prev(S)",)),
        ({"equations": {"K": "1 - prev(K)", "Y": "X == K"}, "initial": {"K": "0"}}, ["K"], ("K",)),
        ({"equations": {"G": "prev(G)", "Y": "X == G"}, "initial": {"G": "1"}}, [], ()),
        (
            {"equations": {"G": "prev(G)", "Y": "G"}, "initial": {"G": "bernoulli(0.5)"}, "hidden": ["G"]},
            [],
            ("prev(?)",),
        ),
        ({"equations": {"K": "1 - prev(K)", "Y": "K"}, "initial": {"K": "bernoulli(0.1)"}}, [], ("prev(K)", "t")),
    ],
)
def test_the_briefing_names_what_a_step_takes_from_earlier_ones(parts, observe, state):
    problem = Problem(model(**parts), action="X", reward="Y", observe=observe, horizon=3)
    assert Briefing.of(problem, 1, 1).state == state


@pytest.mark.parametrize("agent", LEARNERS)
def test_an_agent_that_ignores_an_observed_t_still_tells_the_steps_apart(agent):
    problem = Problem(model(**TIMED["read"]), action="X", reward="Y", observe="t", horizon=2)
    assert policy(woulda.train(problem, {"name": agent, "observe": False}, 2000), 2) == [0, 1]


@pytest.mark.parametrize("agent", LEARNERS)
def test_steps_that_matter_and_have_no_limit_are_refused(agent):
    problem = Problem(model({"Y": PAYS.format("t % 2"), "E": "bernoulli(0.2)"}), action="X", reward="Y", terminal="E")
    with pytest.raises(WouldaError, match=r"reads t.*time_limit"):
        woulda.train(problem, agent, 10)


def test_the_last_step_s_logs_bound_it_however_the_problem_is_written():
    """Only the last of three steps pays. Logs, which never vary, show that the habit is the worse action."""
    counted = {"X": "0", "K": "min(prev(K) + 1, 2)", "E": "prev(K) == 2", "Y": "bernoulli(0.1 + 0.15 * X) * E"}
    timed = {"X": "0", "Y": "bernoulli(0.1 + 0.15 * X) * (t == 2)"}
    with_count, with_t = (
        SCM(values={"X": [0, 1]}, initial={"K": "0"}, equations=counted),
        SCM(values={"X": [0, 1]}, equations=timed),
    )
    gains = []
    for scm, roles in [
        (with_count, {"observe": "prev(K)", "terminal": "E", "time_limit": 3}),
        (with_count, {"observe": "prev(K)", "horizon": 3}),
        (with_t, {"observe": "t", "horizon": 3}),
        (with_t, {"horizon": 3}),
    ]:
        problem = Problem(scm, action="X", reward="Y", **roles)
        results = woulda.run(problem, ["ucbvi", "causal-ucbvi"], runs=30, steps=3000, logs={"observational": 10_000})
        plain, bounded = (results.mean(agent, "counterfactual_regret") for agent in ("ucbvi", "causal-ucbvi"))
        gains.append(1 - bounded / plain)
    assert min(gains) > 0.7
    assert max(gains) - min(gains) < 0.1


def test_bounds_are_not_drawn_from_other_steps():
    """The habit is worse at the first two steps, and better at the last. Pooled logs would cap it there too."""
    scm = SCM(values={"X": [0, 1]}, equations={"X": "0", "Y": "bernoulli(0.5 if X else 0.9 * (t == 2))"})
    problem = Problem(scm, action="X", reward="Y", horizon=3)
    assert policy(woulda.train(problem, "causal-ucbvi", 600, logs={"observational": 2000}), 3) == [1, 1, 0]


def test_bounds_are_refused_where_a_hidden_cause_lasts():
    with pytest.raises(WouldaError, match=r"a hidden variable.*'ucbvi'"):
        woulda.train(Problem.load("treatment-regime", points=10), "causal-ucbvi", 10, logs={"observational": 10})

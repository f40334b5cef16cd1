"""DOVI and reward shaping: tabular learners that take what is sound from confounded logs."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import woulda
from woulda import SCM, Graph, Problem, WouldaError
from woulda.agents.bandits.counts import PLAYS, TOTAL
from woulda.agents.registry import AgentSpec
from woulda.agents.tabular.adjustment import Door, _open_door, find_door
from woulda.agents.tabular.shaping import potential
from woulda.agents.tabular.values import action_values
from woulda.envs.briefing import Briefing
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, check, play
from woulda.experiments.play.match import Match
from woulda.experiments.play.setting import Player

CROSSING = Problem.load("crossing")
WALK = Problem.load("robot-walk")
SHAPED = {"name": "q-learning", "logs": True, "shaping": "causal"}
REGRET = "interventional_regret"


def setting(problem, agent, steps=0, **logs):
    return Setting(problem, AgentSpec.parse(agent), steps, seed=5, logs=LogSizes(**logs))


def built(problem, agent, **logs):
    return Player.of(setting(problem, agent, **logs), range(1)).agent


def confounded(seed, feedback, sequential=False, sway=None, **roles):
    """U sways X and its outcomes, which X affects only through M. Tables are random, unless U is to `sway` much."""
    rng = np.random.default_rng(seed)
    constants = {name: rng.uniform(0.1, 0.9, (2, 2, 2)) for name in "uxmys"}
    if sway:
        constants["x"] = np.broadcast_to(0.5 + np.array([[-sway], [sway]]), (2, 2, 2))
        constants["y"] = np.sort(constants["y"], axis=1) * [[0.3], [1]]
    state = "prev(S)" if sequential else "S"
    equations = {
        "S": "bernoulli(s[prev(S)][U][M])" if sequential else "bernoulli(0.4)",
        "U": f"bernoulli(u[{state}][0][0])",
        "X": f"bernoulli(x[{state}][U][0])",
        "M": f"bernoulli(m[{state}][X][0])",
        "Y": f"bernoulli(y[{state}][U][M])",
    }
    scm = SCM(constants=constants, equations=equations, initial={"S": "bernoulli(0.5)"} if sequential else {})
    return Problem(scm, action="X", reward="Y", observe=state, feedback=feedback, **roles)


def test_the_problems_have_their_reference_values():
    assert CROSSING.scm.query("E[arrived | ford=1]").value == approx(0.735294, abs=1e-6)
    assert [CROSSING.value([action]) for action in (0, 1)] == approx([0.6, 0.34])
    assert [WALK.optimum.interventional, WALK.optimum.observational] == approx([3.450318, 3.543352], abs=1e-6)


def test_dovi_loses_nothing_on_the_crossing_where_trusted_logs_mislead():
    def regret(agent, problem=CROSSING):
        return play(setting(problem, agent, 2000, observational=1000), range(200)).finals[REGRET].mean()

    alone = regret("ucbvi")
    assert regret("dovi") <= 1 < 5 < alone < 50 < regret({"name": "ucbvi", "logs": True})
    assert 5 < regret("dovi", Problem.load("crossing", flip=0.0)) < 1.3 * alone


def test_dovi_recommends_nothing_on_the_strength_of_what_logs_leave_open():
    no_flips = Problem.load("crossing", flip=0.0)
    scores = play(setting(no_flips, "dovi", observational=1000), range(20))
    assert scores.finals["final_return"] == approx(0.6)
    assert [
        runs for text, runs in scores.concluded.items() if "ford = 1 is never logged with low_tide = 0" in text
    ] == [20]
    assert not play(setting(CROSSING, "dovi", observational=1000), range(20)).concluded


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from("UM"))
def test_either_door_gives_the_true_means_from_endless_logs(seed, shown):
    problem = confounded(seed, shown)
    cells = built(problem, "dovi", observational=10**6, expected=True).state.known.counts.cells[0]
    truth = [[problem.scm.query(f"E[Y | do(X={x}), S={s}]").value for x in (0, 1)] for s in (0, 1)]
    assert cells[..., TOTAL] / cells[..., PLAYS] == approx(np.array(truth))


@pytest.mark.parametrize("shown", "UM")
def test_either_door_gives_the_values_that_experiments_give(shown):
    problem = confounded(3, shown, sway=0.35, sequential=True, horizon=3)

    def values(agent, **logs):
        planner = built(problem, agent, **logs)
        return action_values(planner.state.known, planner.neutral, 3)

    truth = values("naive-planning", experimental=20_000)
    assert values("dovi", observational=20_000) == approx(truth, abs=0.035)
    assert values("naive-planning", observational=20_000) != approx(truth, abs=0.07)


def test_dovi_is_least_squares_value_iteration_with_the_papers_features():
    """A logged step has the feature of its (state, action, confounder), and an own step their mean over confounders."""
    problem = confounded(1, "U", sequential=True, time_limit=5, discount=0.5)
    match = Match(setting(problem, "dovi", 50, observational=60), range(1))
    agent = match.player.agent
    logged = agent.briefing.logs.observational.steps
    shown = logged.feedback["U"].astype(int)
    logged_feature = np.eye(8).reshape(2, 2, 2, 8)
    law = np.array([np.bincount(shown[logged.obs == s]) / (logged.obs == s).sum() for s in (0, 1)])
    own_feature = np.einsum("su,sauf->saf", law, logged_feature)
    rows = list(zip(logged_feature[logged.obs, logged.action, shown], logged.reward, logged.next_obs, strict=True))
    for _ in range(50):
        step = match.step(agent.act(*match.seen()))
        agent.update(step)
        rows.append((own_feature[step.obs[0], step.action[0]], step.reward[0], step.next_obs[0]))
    features, rewards, following = map(np.array, zip(*rows, strict=True))
    inverse = np.linalg.inv(features.T @ features)
    q = np.zeros((2, 2))
    for _ in range(agent.neutral.depth):
        q = own_feature @ inverse @ features.T @ (rewards + 0.5 * q.max(axis=1)[following])
    assert action_values(agent.state.known, agent.neutral, 1)[0, 0] == approx(q)
    variance = np.einsum("saf,fg,sag->sa", own_feature, inverse, own_feature)
    assert agent.state.known.counts.cells[0, ..., PLAYS] == approx(1 / variance)


@pytest.mark.parametrize("shown", "UM")
def test_an_action_that_was_never_logged_stays_untried(shown):
    scm = SCM(
        values={"X": [0, 1, 2]},
        equations={"U": "bernoulli(0.5)", "X": "U ^ bernoulli(0.2)", "M": "X > bernoulli(0.3)", "Y": "U & M"},
    )
    known = built(Problem(scm, action="X", reward="Y", feedback=shown), "dovi", observational=500).state.known
    assert (known.counts.cells[0, 0, :, PLAYS] > 0).tolist() == [True, True, False]


@settings(max_examples=150)
@given(st.lists(st.integers(0, 4), min_size=15, max_size=15))
def test_a_door_is_found_just_where_a_search_of_all_sets_finds_one(kinds):
    nodes = ["A", "X", "B", "C", "Y", "the outcome"]
    pairs = [(pair, kind) for pair, kind in zip(itertools.combinations(nodes[:-1], 2), kinds, strict=False)]
    directed = [pair for pair, kind in pairs if kind < 2] + [("Y", nodes[-1])]
    graph = Graph(nodes, directed, [pair for pair, kind in pairs if kind == 2] + [("X", "Y")] * (kinds[-1] < 3))
    sets = [each for size in range(4) for each in itertools.combinations("ABC", size)]
    valid = [Door(each) for each in sets if graph.is_backdoor("X", "Y", each)]
    valid = valid or [Door(each, True) for each in sets if graph.is_frontdoor("X", "Y", each)]
    found = _open_door(graph, "X", frozenset(), frozenset("ABC"))
    assert found in valid if valid else found is None


def test_a_confounder_of_the_next_state_alone_is_adjusted_for():
    assert find_door(Briefing.of(WALK, 1, 1)) == Door(("sway",))
    scm = SCM(initial={"S": "0"}, equations={"U": "bernoulli(0.5)", "X": "U", "S": "U ^ X", "Y": "prev(S)"})
    problem = Problem(scm, action="X", reward="Y", observe="prev(S)", feedback="U", horizon=3)
    assert find_door(Briefing.of(problem, 1, 1)) == Door(("U",))


def test_an_observation_that_opens_a_path_is_not_overlooked():
    lamp = Problem.load("warning-lamp")
    check(setting(Problem.load("warning-lamp", observe="Z"), "dovi", observational=9))
    with pytest.raises(WouldaError, match="show neither"):
        check(setting(lamp, "dovi", observational=9))


HIDDEN_STATE = SCM(
    noise={"U": "bernoulli(0.5)"},
    hidden=["W"],
    initial={"W": "0"},
    equations={"S": "prev(W)", "X": "U", "W": "U ^ X", "Y": "S"},
)


@pytest.mark.parametrize(
    ("problem", "agent", "reason"),
    [
        (Problem.load("crossing", feedback=[]), "dovi", "show neither. Put 'low_tide' under `feedback`"),
        (Problem.load("greedy-casino"), "dovi", "show neither. Use 'causal-ucbvi'"),
        (Problem.load("crossing", graph="unknown"), "dovi", "a graph"),
        (Problem.load("robot-walk", observe="prev(cell)"), "dovi", "does not see prev.stable"),
        (Problem(HIDDEN_STATE, action="X", reward="Y", observe="S", horizon=3), "dovi", "only a copy"),
        (Problem.load("pomis-1"), "dovi", "interventions"),
        (Problem.load("relapse-regime"), "dovi", "several decisions"),
        (WALK, SHAPED | {"logs": False}, "logs = true"),
        (WALK, SHAPED | {"shaping": None}, "shaping = 'causal'"),
        (WALK, SHAPED | {"initial": 1}, "either"),
        (WALK, SHAPED | {"intent": True}, "blind"),
        (Problem.load("robot-walk", observe="prev(cell)"), SHAPED, "does not see"),
    ],
)
def test_logs_that_cannot_serve_are_refused_with_the_reason(problem, agent, reason):
    with pytest.raises(WouldaError, match=reason):
        check(setting(problem, agent, observational=9))


@pytest.mark.parametrize("agent", ["dovi", SHAPED])
def test_a_run_does_not_depend_on_its_batch(agent):
    whole, part = (play(setting(WALK, agent, 200, observational=5), runs).finals for runs in (range(4), range(3, 4)))
    assert whole[REGRET][3] == part[REGRET][0]


def test_dovi_reads_a_table_and_needs_no_feedback_of_its_own():
    rows = CROSSING.scm.sample(2000, seed=0)
    agent = woulda.train(CROSSING, "dovi", 0, logs={"observational": rows})
    assert agent.recommend(0, None) == 0
    agent.update(woulda.Step(0, None, 1, 1.0, {}, 0, None, True, False, 0))


def test_the_potential_is_the_reference_bound():
    def start(problem, shaping="causal", **logs):
        briefing = built(problem, SHAPED, observational=4000, **logs).briefing
        return potential(briefing, shaping)[0, 0, 1]  # cell 0, stable

    steady, timid = (Problem.load("robot-walk", flip=0.0, timid=each) for each in (False, True))
    second = {"problem": timid, "differs": ["move"], "observational": 10}
    assert start(steady) == approx(10, abs=0.02)
    assert start(steady, sources=[second]) == approx(6.203874, abs=0.05)
    assert start(steady, sources=[second | {"differs": ["move", "pay"]}]) == approx(10, abs=0.02)
    assert start(WALK, "naive") == approx(3.684770, abs=0.05)
    assert start(steady, experimental=4000) == approx(3.450318, abs=0.05)


@pytest.mark.parametrize("problem", [WALK, Problem.load("robot-walk", terminal=None, time_limit=None, horizon=4)])
def test_starting_at_the_potential_is_learning_from_shaped_rewards(problem):
    """Wiewiora (2003). Without an early ending, rewards count from the least."""
    match = Match(setting(problem, SHAPED | {"rate": 0.5}, 150, observational=30), range(1))
    agent = match.player.agent
    phi = potential(agent.briefing, "causal")[0]
    q = np.zeros((*phi.shape, 2))
    for _ in range(150):
        step = match.step(agent.act(*match.seen()))
        agent.update(step)
        here, there = (min(step.t[0], len(q) - 1), step.obs[0]), (min(step.t[0] + 1, len(q) - 1), step.next_obs[0])
        later = 0 if step.terminated[0] else 0.9 * (phi[there] + q[there].max())
        q[here][step.action[0]] += 0.5 * (
            step.reward[0] + (not problem.can_end) + later - phi[here] - q[here][step.action[0]]
        )
    assert agent.state.q.reshape(q.shape) == approx(q + phi[..., None])

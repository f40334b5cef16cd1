"""Regrets are those of an independent implementation of each paper, with their standard errors."""

import numpy as np
import pytest
from bandit_checks import assert_matches, scores

import woulda
from woulda import SCM, Briefing, Problem, Step, WouldaError
from woulda.agents.protocol import BatchRng
from woulda.agents.registry import AgentSpec
from woulda.agents.structural.importance import best_shares
from woulda.envs.offline_data import LogSizes
from woulda.envs.parent_laws import parent_laws
from woulda.experiments.play import Setting, play
from woulda.experiments.play.match import Match

BOTH_LOGS = LogSizes(observational=40_000, experimental=40_000)
MISLED = {"graph": "A -> Z -> Y"}


@pytest.mark.parametrize(
    ("casino", "steps", "seeded", "regret", "error"),
    [
        ("greedier-casino", 3000, False, 40.6, 1.0),
        ("paradoxical-switching-4", 3000, True, 16.1, 0.2),
        ("mixed-casino", 300, False, 15.5, 0.2),
        ("mixed-casino", 300, True, 8.7, 0.2),
    ],
)
def test_data_fusion(casino, steps, seeded, regret, error):
    agent = {"name": "data-fusion", "seeded": seeded}
    assert_matches(scores(Problem.load(casino), agent, 400, steps, logs=BOTH_LOGS), regret, error)


def test_data_fusion_learns_from_logs_that_miss_most_arms():
    thin = LogSizes(observational=1, experimental=1)
    assert scores(Problem.load("greedier-casino"), "data-fusion", 100, 3000, "simple_regret", logs=thin).mean() < 0.03


@pytest.mark.parametrize(
    ("arms", "regret", "error"),
    [("pomis", 15.9, 0.4), ("mis", 20.8, 0.4), ("all", 42.3, 0.7), ("all-at-once", 272.2, 0.2)],
)
def test_thompson_on_each_set_of_arms(arms, regret, error):
    assert_matches(scores(Problem.load("pomis-2"), {"name": "thompson", "arms": arms}, 300, 1000), regret, error)


@pytest.mark.parametrize(("gap", "regret", "error"), [(0.1, 44.2, 1.0), (0.3, 0.3, 0)])
def test_kl_ucb_within_exact_bounds(gap, regret, error):
    problem, logs = Problem.load("misleading-logs", gap=gap), LogSizes(observational=5000, expected=True)
    assert_matches(scores(problem, "b-kl-ucb", 100, 10_000, "interventional_regret", logs=logs), regret, error)


def test_bounds_from_a_few_rows_never_lose_the_best_arm():
    equations = {"X": "bernoulli(0.5)", "Y": "bernoulli(0.3 + 0.4 * X)"}
    problem, logs = Problem(SCM(equations=equations), action="X", reward="Y"), LogSizes(observational=2)
    assert scores(problem, "b-kl-ucb", 500, 1000, logs=logs).max() < 60


@pytest.mark.parametrize(
    ("name", "changes", "steps", "agent", "regret", "error"),
    [
        ("email", {}, 5000, {"name": "ucb", "anytime": False, "c": 2}, 685.8, 0.7),
        ("email", {}, 5000, {"name": "c-ucb", "c": 2}, 426.7, 2.3),
        ("email", {}, 5000, "c-thompson", 40.2, 1.2),
        ("benign", {}, 3000, "c-ucb", 23.3, 0.5),
        ("benign", {}, 3000, "hac-ucb", 24.1, 0.4),
        ("not-benign", MISLED, 5000, "c-ucb", 1348.6, 1.3),
        ("not-benign", MISLED, 5000, "hac-ucb", 361.0, 2.2),
    ],
)
def test_agents_told_the_law_of_the_parents(name, changes, steps, agent, regret, error):
    assert_matches(scores(Problem.load(name, **changes), agent, 100, steps, "interventional_regret"), regret, error)


def test_the_parents_learn_from_logs_and_from_a_menu_of_arms():
    email, agent = Problem.load("email"), {"name": "c-thompson", "arms": "mis", "logs": True}
    assert scores(email, agent, 50, 1000, logs=LogSizes(observational=10**6)).mean() < 0.1


@pytest.mark.parametrize(("m", "regret"), [(2, 0.0154), (10, 0.1283)])
def test_importance_weights_on_the_parallel_bandit(m, regret):
    agent = {"name": "importance-bandit", "watch": 0.5}
    assert_matches(scores(Problem.load("parallel", m=m), agent, 1500, 400, "simple_regret"), regret, 0.0015)


def test_clipped_weights_see_through_a_common_cause():
    agent = {"name": "importance-bandit", "clip": True}
    assert scores(Problem.load("parallel-xor"), agent, 1000, 85, "simple_regret").mean() < 0.001


def test_importance_weights_ignore_a_shift_of_the_reward():
    def regret(shift):
        scm = SCM(equations={"X": "bernoulli(0.5)", "Y": f"{shift} + bernoulli(0.4 + 0.2 * X)"})
        return scores(Problem(scm, intervene=["X"], reward="Y"), "importance-bandit", 50, 50, "simple_regret")

    assert regret(100) == pytest.approx(regret(0))


def test_the_best_shares_reach_the_known_hardness():
    """With m rare arms, each takes 1 / (m + 2) of the rounds."""
    problem = Problem.load("parallel", n=8, m=3)
    shares, hardness = best_shares(parent_laws(problem))
    assert hardness == pytest.approx(5, rel=0.01)
    assert shares[problem.arms.index(X2=1)] == pytest.approx(0.2, rel=0.01)
    assert best_shares(parent_laws(Problem.load("parallel-xor")))[1] == pytest.approx(4.3, abs=0.1)


@pytest.mark.parametrize(
    ("name", "agent"),
    [("mixed-casino", "data-fusion"), ("benign", "c-thompson"), ("parallel-xor", "importance-bandit")],
)
def test_a_run_is_the_same_in_any_batch(name, agent):
    setting = Setting(Problem.load(name), AgentSpec.parse(agent), 60, logs=LogSizes(observational=50, experimental=50))
    together, alone = play(setting, range(5)).finals, play(setting, range(3, 4)).finals
    assert {metric: values[3] for metric, values in together.items()} == {m: v[0] for m, v in alone.items()}


def test_forgetting_ages_every_arm_in_every_round():
    briefing, zero = Briefing.of(Problem.load("no-confounding"), 1, 4), np.zeros(1, int)
    agent = AgentSpec.parse({"name": "ucb", "forgetting": 0.5}).build(briefing, BatchRng(np.int64(0), zero))
    for arm, reward in [(0, 1), (1, 0), (1, 1), (1, 1)]:
        agent.update(Step(zero, None, zero + arm, zero + reward, {}, zero, None, zero + 1, zero, zero))
    assert agent.plays.ravel().tolist() == [0.125, 1.75]
    assert agent.means.ravel() == pytest.approx([1, 6 / 7])


def test_forgetting_follows_a_drifting_casino():
    casino, aware = Problem.load("drifting-casino"), {"name": "thompson", "intent": True}
    stale, fresh = (scores(casino, {**aware, "forgetting": each}, 100, 4000).mean() for each in (1, 0.995))
    assert fresh < 0.75 * stale


@pytest.mark.parametrize(("drift", "regret"), [({}, 0.8), ({"every": 3, "means": [[0.3, 0.7], [0.7, 0.3]]}, 1.6)])
def test_regret_uses_the_true_means_of_each_round(drift, regret):
    scm = SCM(constants={"means": [0.3, 0.7]}, equations={"X": "bernoulli(0.5)", "Y": "bernoulli(means[X])"})
    match = Match(Setting(Problem(scm, action="X", reward="Y", drift=drift), AgentSpec.parse("random"), 5), range(20))
    for arm in (0, 1, 0, 1, 1):
        match.step(np.full(20, arm))
    assert match.curves()["counterfactual_regret"][:, -1] == pytest.approx(regret)


@pytest.mark.parametrize(
    ("problem", "agent", "message"),
    [
        ("greedier-casino", "data-fusion", "both kinds of logs"),
        ("misleading-logs", "b-kl-ucb", "Grant logs"),
        ("pomis-2", "c-thompson", "no hidden cause"),
        ("greedy-casino", "hac-ucb", "under feedback"),
        ("parallel", "c-ucb", "importance-bandit"),
        ("contextual", "c-ucb", "finite"),
        ("benign", {"name": "importance-bandit", "watch": 0.5}, "sets nothing"),
    ],
)
def test_an_unmet_assumption_is_refused(problem, agent, message):
    with pytest.raises(WouldaError, match=message):
        woulda.run(problem, [agent], runs=2, steps=50)

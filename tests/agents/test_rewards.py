"""Agents do not depend on the level or the scale of rewards, and abandon no arm on a small sample."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import woulda
from woulda import SCM, Problem

PLANNERS = ["ucbvi", "posterior-sampling"]
LINEAR = ["linucb", "linear-thompson"]
ANY_RANGE = ["thompson", "ucb", "epsilon-greedy", "successive-rejects", "auto", "c-thompson", *LINEAR, *PLANNERS]
KNOWN_RANGE = ["kl-ucb", "exp3", "c-ucb", "hac-ucb", "importance-bandit"]
LOGS = {"observational": 30, "experimental": 10}
CHANGES = [(1e9, 1), (-1e9, 1), (0, 1e-6), (0, 1e6)]  # a shift and a scale
REWARDS = {
    "wins": "bernoulli(pay[{}])",
    "grades": "bernoulli(pay[{}]) + bernoulli(0.5)",
    "normal": "normal(pay[{}], 0.5)",
}


def bandit(reward, arms):
    return Problem(SCM(values={"X": list(range(arms))}, equations={"X": "0", "Y": reward}), action="X", reward="Y")


def assert_invariant(build, agents, changes, steps=120):
    """On the same noise, the same choices earn the same. Rounding may tip a near tie, and so part a rare run."""

    def earned(shift, scale):
        results = woulda.run(build(f"{shift} + {scale} * ({{}})"), agents, runs=8, steps=steps, logs=LOGS)
        rows = results.per_run().filter(metric="reward")
        return (rows["value"].to_numpy().reshape(len(agents), 8) - shift) / scale

    plain = earned(0, 1)
    for change in changes:
        same = np.isclose(earned(*change), plain, rtol=0, atol=1e-5).sum(axis=1)
        assert not [(agent, change) for agent, runs in zip(agents, same, strict=True) if runs < 7]


@pytest.mark.parametrize("kind", REWARDS)
@settings(max_examples=2)
@given(seed=st.integers(0, 10**6))
def test_bandit_agents_ignore_the_level_and_scale_of_rewards(kind, seed):
    rng = np.random.default_rng(seed)
    constants = {"pay": rng.uniform(0.1, 0.9, 3), "go": rng.dirichlet([1] * 3, 4)}

    def build(change):
        equations = {"X": "categorical([0.4, 0.3, 0.2, 0.1])", "Z": "categorical(go[X])"}
        scm = SCM(constants=constants, equations=equations | {"Y": change.format(REWARDS[kind].format("Z"))})
        return Problem(scm, action="X", reward="Y", feedback=["Z"])

    logged = [{"name": name, "logs": name != "auto"} for name in ("thompson", "ucb", "auto", "linucb", "c-thompson")]
    more = ["q-learning"] if kind == "normal" else [*KNOWN_RANGE, "b-kl-ucb", "causal-ucbvi"]
    assert_invariant(build, [*ANY_RANGE, *logged, *more], CHANGES)


@pytest.mark.parametrize("kind", REWARDS)
def test_agents_that_use_intent_or_watch_ignore_the_level_and_scale_of_rewards(kind):
    def confounded(change):
        equations = {"X": "U", "Y": change.format(REWARDS[kind].format("X ^ U"))}
        scm = SCM(constants={"pay": [0.3, 0.6]}, noise={"U": "bernoulli(0.4)"}, equations=equations)
        return Problem(scm, action="X", reward="Y")

    def parallel(change):
        equations = {"A": "bernoulli(0.1)", "B": "bernoulli(0.5)", "Y": change.format(REWARDS[kind].format("A + B"))}
        scm = SCM(constants={"pay": [0.2, 0.5, 0.7]}, equations=equations)
        return Problem(scm, intervene=["A", "B"], max_targets=1, reward="Y", objective="simple")

    assert_invariant(confounded, ["auto", {"name": "auto", "intent": False}], CHANGES)
    assert_invariant(parallel, ["auto", "parallel-bandit"], CHANGES)


@pytest.mark.parametrize("kind", ["wins", "normal"])
@pytest.mark.parametrize(
    "roles", [{"horizon": 3}, {"time_limit": 5, "discount": 0.8}, {"horizon": 4, "terminal": "E"}], ids=str
)
def test_tabular_agents_ignore_the_scale_of_rewards_and_their_level_unless_episodes_can_end(kind, roles):
    rng = np.random.default_rng(0)
    constants = {"pay": rng.random((3, 2)), "go": rng.dirichlet([1] * 3, (3, 2))}

    def build(change):
        equations = {"X": "bernoulli(0.3)", "S": "categorical(go[prev(S)][X])", "E": "bernoulli(0.3 * X)"}
        reward = change.format(REWARDS[kind].format("prev(S)][X"))
        scm = SCM(constants=constants, initial={"S": "0"}, equations=equations | {"Y": reward})
        return Problem(scm, action="X", reward="Y", observe="prev(S)", **roles)

    changes = CHANGES[2:] if "terminal" in roles else CHANGES
    agents = [*PLANNERS, "naive-planning", "q-learning" if kind == "normal" else "causal-ucbvi"]
    assert_invariant(build, agents, changes)
    if kind == "wins":  # Its start is optimistic for costs alone, so only a shift away from 0 changes nothing.
        assert_invariant(build, ["q-learning"], [change for change in changes if change[0] >= 0])


def test_bayesian_optimisation_ignores_the_level_and_scale_of_rewards():
    def chosen(shift, scale):
        scm = SCM(equations={"X": "uniform(0, 1)", "Y": f"{shift} + {scale} * normal(-((X - 0.3) ** 2), 0.01)"})
        problem = Problem(scm, action="X", reward="Y", bounds={"X": [0, 1]})
        return woulda.train(problem, {"name": "bo", "trials": 6}, 24).recommend(0, None, 0).item()

    assert [chosen(*change) for change in CHANGES] == approx([chosen(0, 1)] * 4, abs=0.02)


def test_means_are_shown_as_rewards_are_paid():
    for reward in ("1e9 + 3 * X", "1e9 + 3 * X + normal(0, 1e-3)"):
        assert woulda.train(bandit(reward, 2), "thompson", 50).means.ravel() - 1e9 == approx([0, 3], abs=0.01)


def test_thompson_recommends_the_best_mean_however_wide_the_range():
    problem = bandit("[1, 1.5, 1000 * bernoulli(1e-9)][X]", 3)
    assert woulda.run(problem, ["thompson"], runs=20, steps=300).mean("thompson", "simple_regret") == 0


def regrets(problem, agents, runs, steps):
    """Each agent's regret in the last tenth of the steps, as a share of what random play loses."""
    curves = woulda.run(problem, [*agents, "random"], runs=runs, steps=steps).curves()
    curves = curves.filter(curves["step"].is_in([steps * 9 // 10, steps]), metric="counterfactual_regret")
    late = np.diff(curves["mean"].to_numpy().reshape(len(agents) + 1, 2))
    return dict(zip(agents, late[:-1, 0] / late[-1, 0], strict=True))


@pytest.mark.parametrize(
    "reward",
    [
        "40 * bernoulli(0.1) if X == 2 else normal(1 + 0.2 * X, 0.1)",
        "normal(30 * bernoulli(0.15) * (X == 0) + (X > 0), 0.05)",
        "[-1, 0][X] if X < 2 else normal(0.5, 3)",
        "normal(3 - X, 0.1) - 60 * bernoulli([0.05, 0.005, 0][X])",
        "[1, 2, 1.5][X] + uniform(0, 1) ** -0.4",
    ],
    ids=["jackpot", "noisy jackpot", "constant arms", "rare losses", "heavy tails"],
)
def test_regret_dies_away_whatever_the_law_of_rewards(reward):
    found = regrets(bandit(reward, 3), ["thompson", "ucb", "auto", *PLANNERS, *LINEAR], 24, 6000)
    assert {agent: share for agent, share in found.items() if share > 0.3} == {}


def test_a_jackpot_within_a_known_range_is_not_missed():
    found = regrets(bandit("10 * bernoulli(0.12) if X else 1", 2), ["thompson", "auto", *PLANNERS], 200, 20_000)
    assert {agent: share for agent, share in found.items() if share > 0.1} == {}


@pytest.mark.parametrize("agent", ["thompson", "ucb", "auto"])
def test_a_hopeless_arm_costs_only_the_square_root_of_its_share(agent):
    problem = bandit("[normal(0, 0.01), 0, normal(1, 0.01)][X]", 3)
    regret = woulda.run(problem, [agent], runs=4, steps=2800).mean(agent, "counterfactual_regret")
    assert regret == approx(int((2800 / 3) ** 0.5) + int(3 * (2800 / 3) ** 0.5))


def test_logs_of_one_arm_force_no_plays_of_another():
    agent = woulda.train(
        bandit("normal(-X, 0.01)", 2), {"name": "thompson", "logs": True}, 200, logs={"observational": 10**4}
    )
    assert agent.plays[0, 0, 1] <= 10


@pytest.mark.parametrize("agent", ["ucb", "ucbvi"])
def test_with_no_bonus_an_agent_is_greedy(agent):
    results = woulda.run(bandit("normal(X, 0.01)", 2), [{"name": agent, "c": 0, "label": "greedy"}], runs=4, steps=900)
    assert results.mean("greedy", "counterfactual_regret") <= 3


def test_planners_go_out_of_their_way_to_a_jackpot():
    """Waiting pays 1 a step. The jackpot, worth 12, takes three steps that pay nothing."""
    equations = {"X": "0", "S": "prev(S) + X if prev(S) < 2 else 0"}
    reward = "80 * bernoulli(0.15) if prev(S) == 2 and X else normal(1 - X, 0.1)"
    scm = SCM(values={"X": [0, 1], "S": [0, 1, 2]}, initial={"S": "0"}, equations=equations | {"Y": reward})
    problem = Problem(scm, action="X", reward="Y", observe="prev(S)", horizon=3)
    results = woulda.run(problem, PLANNERS, runs=24, steps=15_000)
    assert min(results.mean(agent, "reward") for agent in PLANNERS) > 3


def test_c_thompson_finds_a_jackpot_that_an_arm_reaches_only_at_times():
    equations = {"X": "0", "Z": "[0, 1 + bernoulli(0.3)][X]", "Y": "[normal(1, 0.1), -1, 100 * bernoulli(0.1)][Z]"}
    problem = Problem(SCM(values={"X": [0, 1]}, equations=equations), action="X", reward="Y", feedback=["Z"])
    assert regrets(problem, ["c-thompson"], 24, 6000)["c-thompson"] < 0.3

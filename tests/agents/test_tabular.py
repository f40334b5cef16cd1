import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

import woulda
from woulda import SCM, Problem, Step, WouldaError, train
from woulda.agents.registry import AgentSpec
from woulda.agents.tabular.planning import causal_ceiling
from woulda.agents.tabular.values import action_values
from woulda.envs.briefing import Briefing
from woulda.envs.offline_data import LogSizes, grant_logs
from woulda.envs.truth import dynamic
from woulda.experiments.play import Setting, play
from woulda.experiments.play.match import Match

LEARNERS = ["q-learning", "ucbvi", "posterior-sampling"]
MEDICAL = Problem.load("medical")


def setting(problem, agent, steps, logs=0, **options):
    return Setting(problem, AgentSpec.parse({"name": agent, **options}), steps, logs=LogSizes(observational=logs))


def scores(*arguments, runs=range(8), **options):
    return play(setting(*arguments, **options), runs).finals


@pytest.mark.parametrize("agent", LEARNERS)
def test_only_intent_passes_the_best_blind_policy(agent):
    blind, aware = (scores(MEDICAL, agent, 1500, intent=intent)["final_return"] for intent in (False, True))
    assert blind.max() <= MEDICAL.optimum.interventional + 1e-9
    assert aware == approx(MEDICAL.optimum.counterfactual, abs=1e-3)


@pytest.mark.parametrize("agent", LEARNERS)
def test_under_a_horizon_the_best_action_depends_on_the_step(agent):
    """Saving pays 3 a step later, so it is right at every step but the last, in the very same states."""
    scm = SCM(initial={"X": "bernoulli(0.5)"}, equations={"X": "bernoulli(0.5)", "Y": "3 * prev(X) + 1 - X"})
    problem = Problem(scm, action="X", reward="Y", observe="prev(X)", horizon=3)
    assert scores(problem, agent, 3000)["final_return"] == approx(8.5)


@pytest.mark.parametrize("agent", LEARNERS)
def test_a_time_limit_is_not_an_ending(agent):
    """Staying is worth 10 and leaving 5, though the limit cuts every episode at its first step."""
    scm = SCM(equations={"X": "bernoulli(0.5)", "Y": "5 if X else 1"})
    problem = Problem(scm, action="X", reward="Y", terminal="X", time_limit=1, discount=0.9)
    assert [problem.value(train(problem, agent, 1500, run=run).recommend) for run in range(8)] == approx([10] * 8)


@pytest.mark.parametrize("agent", LEARNERS)
def test_unbounded_rewards_and_bandits(agent):
    scm = SCM(equations={"X": "bernoulli(0.5)", "Y": "normal(100 + 3 * X, 1)"})
    options = {"initial": 200} if agent == "q-learning" else {}
    assert not scores(Problem(scm, action="X", reward="Y"), agent, 300, **options)["simple_regret"].any()


def test_q_learning_matches_a_plain_loop():
    match = Match(setting(Problem.load("medical", time_limit=7), "q-learning", 200, intent=True), range(1))
    agent, q, visits = match.player.agent, np.zeros((2, 2, 2)), np.zeros((2, 2, 2))
    for _ in range(200):
        step = match.step(agent.act(*match.seen()))
        agent.update(step)
        cell = step.obs[0], step.intent[0], step.action[0]
        visits[cell] += 1
        target = step.reward[0] + 0.9 * q[step.next_obs[0], step.next_intent[0]].max()
        q[cell] += 11 / (10 + visits[cell]) * (target - q[cell])
    assert agent.state.q.ravel() == approx(q.ravel())


def dense_plan(steps, briefing, c):
    """Q[stage, context, arm] by value iteration on dense counts: with a bonus, or at its worst if `c` is None."""
    states, intents, arms, discount = (
        briefing.observations.count,
        briefing.intents,
        len(briefing.arms),
        briefing.discount,
    )
    plays, paid, squares = np.zeros((3, states * intents, arms))
    moves, (low, high) = np.zeros((states * intents, arms, states + 1)), briefing.reward_range
    for step in steps:
        cell, reward = (briefing.context(step.obs, step.intent)[0], step.action[0]), step.reward[0]
        plays[cell], paid[cell], squares[cell] = plays[cell] + 1, paid[cell] + reward, squares[cell] + reward**2
        moves[*cell, states if step.terminated[0] else step.next_obs[0]] += step.t[0] + 1 != briefing.horizon
    met = plays.sum(axis=1).reshape(states, intents) + (1e-9 if c is None else 1)
    reward, transitions = paid / np.maximum(plays, 1), moves / np.maximum(moves.sum(axis=2, keepdims=True), 1)
    values, stages = np.zeros(states + 1), []
    for left in range(briefing.horizon or 66):
        evidence = plays if briefing.horizon and not left else moves.sum(axis=2)
        q, later = reward + discount * transitions @ values, sum(discount**k for k in range(1, left + 1))
        extreme = low + min(low, 0) * later if c is None else high + max(high, 0) * later
        if c is not None:
            noise = squares / np.maximum(plays, 1) - reward**2
            noise += discount**2 * (transitions @ values**2 - (transitions @ values) ** 2)
            rate = c * np.log(2 + len(steps)) / np.maximum(evidence, 1)
            q = np.minimum(q + np.sqrt(noise.clip(0) * rate) + (high - low) * rate, extreme)
        stages.insert(0, np.where(evidence > 0, q, extreme))
        values[:-1] = np.average(stages[0].max(axis=1).reshape(met.shape), axis=1, weights=met)
    return np.array(stages[: briefing.horizon or 1]), plays.any(axis=1)


@pytest.mark.parametrize("roles", [{"horizon": 4}, {"time_limit": 6, "discount": 0.9}])
@pytest.mark.parametrize("c", [None, 0.1])
def test_plans_match_value_iteration_on_dense_counts(roles, c):
    rng = np.random.default_rng(0)
    equations = {"X": "bernoulli(0.3)", "Y": "bernoulli(pay[prev(S)][X]) - 0.25", "S": "categorical(go[prev(S)][X])"}
    scm = SCM(
        constants={"pay": rng.random((40, 2)), "go": rng.dirichlet([0.1] * 40, (40, 2))},
        values={"S": list(range(40))},
        initial={"S": "0"},
        equations=equations | {"E": "bernoulli(0.1)"},
    )
    problem = Problem(scm, action="X", reward="Y", observe="prev(S)", terminal="E", **roles)
    match, steps = Match(setting(problem, "ucbvi", 900, intent=True, c=c or 0), range(1)), []
    agent = match.player.agent
    while not match.finished:
        steps.append(match.step(agent.act(*match.seen())))
        agent.update(steps[-1])
    expected, met = dense_plan(steps, match.player.briefing, c)
    planned = action_values(agent.state.known, agent.neutral if c is None else agent.optimistic, agent.stages)
    assert planned[:, 0, met] == approx(expected[:, met], abs=1e-6)


def test_drawn_models_follow_the_posterior():
    """Three of four logged moves from the one state ended the episode, and the prior adds one that does not."""
    scm = SCM(equations={"X": "bernoulli(0.5)", "Y": "bernoulli(0.5)", "E": "bernoulli(0.5)"})
    agent = Match(
        setting(Problem(scm, action="X", reward="Y", terminal="E", discount=0.9), "posterior-sampling", 9), range(4000)
    ).player.agent
    zero = np.zeros(4000, int)
    for ended in (1, 0, 1, 1):
        agent.update(Step(zero, None, zero, zero + 1.0, {}, zero, None, zero + ended, zero, zero))
    drawn = agent.state.known.sampled(agent.turn)
    prior, ending, going_on = drawn.weight[:, [0, 2, 3]].T
    assert stats.kstest(ending / (prior + ending + going_on), stats.beta(3, 2).cdf).pvalue > 0.001
    assert stats.kstest(drawn.counts.cells[:, 0, 0, 1], stats.norm(0.9, 0.45**0.5 / 5).cdf).pvalue > 0.001


@pytest.mark.parametrize("agent", [*LEARNERS, "naive-planning", "causal-ucbvi"])
def test_a_run_is_the_same_alone_as_in_a_batch(agent):
    problem = Problem.load("windy-grid", map="S.L\n..G", discount=0.7, success=None)
    alone, together = (scores(problem, agent, 200, 5, runs=runs) for runs in (range(2, 3), range(4)))
    assert {name: values[0] for name, values in alone.items()} == {name: values[2] for name, values in together.items()}


def test_a_stale_hope_is_not_followed_until_the_next_plan():
    """With a patience of 1, a plan stands for as long as the run so far. One arm always pays 1, and the other 0."""
    problem = Problem(SCM(equations={"X": "bernoulli(0.5)", "Y": "X"}), action="X", reward="Y")
    assert scores(problem, "ucbvi", 4000, patience=1, c=1)["counterfactual_regret"].max() <= 20


def test_naive_planning_is_misled_by_confounding_alone():
    confounded, clean = (Problem.load("treatment-regime", strength=strength, points=100) for strength in (3, 0))
    misled, sound = (scores(each, "naive-planning", 2, 100_000, runs=range(1)) for each in (confounded, clean))
    assert (misled["final_return"][0], sound["final_return"][0]) == approx((0.47508, 0.48130), abs=1e-5)


def test_with_its_intent_an_agent_counts_natural_steps_as_its_own():
    fresh, seeded = (scores(MEDICAL, "causal-ucbvi", 500, logs, intent=True) for logs in (0, 20))
    assert seeded["counterfactual_regret"].mean() < fresh["counterfactual_regret"].mean() / 2


def test_bounds_that_bind_cut_regret():
    problem = Problem.load("inventory", discount=0.7)
    plain, clipped = (scores(problem, agent, 1000, 100)["counterfactual_regret"] for agent in ("ucbvi", "causal-ucbvi"))
    assert (clipped < plain).all()


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([{"horizon": 4}, {"time_limit": 10, "discount": 0.7}]), st.booleans())
def test_the_causal_ceiling_holds_on_random_models(seed, roles, ends):
    rng = np.random.default_rng(seed)
    lean, pay, go = rng.random((3, 2)).round(), rng.beta(0.3, 0.3, (3, 2, 2)), rng.dirichlet([0.3] * 3, (3, 2, 2))
    scm = SCM(
        constants={"lean": lean, "pay": pay, "go": go, "cost": rng.random()},
        noise={"U": "bernoulli(0.3)"},
        initial={"S": "categorical([0.4, 0.3, 0.3])"},
        equations={
            "X": "bernoulli(lean[prev(S)][U])",
            "Y": "bernoulli(pay[prev(S)][U][X]) - cost",
            "S": "categorical(go[prev(S)][U][X])",
            "E": "bernoulli(0.5 * U * X)",
        },
    )
    problem = Problem(scm, action="X", reward="Y", observe="prev(S)", terminal="E" if ends else None, **roles)
    natural, mdp = (
        grant_logs(problem, LogSizes(observational=1000), range(1), 0).observational,
        problem.tables.blind.mdp,
    )
    truth = dynamic.plan(mdp, 4, 4) if problem.horizon else dynamic.solve(mdp)
    ceiling = causal_ceiling(Briefing.of(problem, 1, 1), [natural], 0.95)[:, 0]
    if not ends:  # It counts from the least reward.
        left = np.arange(4, 0, -1)[:, None, None] if problem.horizon else (0.7 ** np.arange(20)).sum()
        ceiling = ceiling + left * problem.reward_range[0]
    assert (ceiling >= truth - 1e-9).all()


@pytest.mark.parametrize(
    ("problem", "agent", "options", "message"),
    [
        (MEDICAL, "naive-planning", {}, "logs to plan on"),
        (Problem.load("windy-cartpole"), "ucbvi", {}, "finite observations"),
        (Problem.load("windy-cartpole"), "q-learning", {}, "finite observations"),
        (MEDICAL, "q-learning", {"rate": 0}, "rate"),
    ],
)
def test_unsuitable_settings_are_named(problem, agent, options, message):
    with pytest.raises(WouldaError, match=message):
        scores(problem, agent, 10, **options)


@pytest.mark.parametrize("agent", ["ucbvi", "posterior-sampling", "q-learning", "model-planning"])
def test_with_no_discount_an_agent_arrives_and_does_not_dawdle(agent):
    equations = {"X": "categorical([0.3, 0.3, 0.4])", "S": "min(max(prev(S) + X - 1, 0), 4)", "Y": "S == 4"}
    scm = woulda.SCM(initial={"S": "0"}, values={"S": [0, 1, 2, 3, 4]}, equations=equations)
    walk = woulda.Problem(scm, action="X", reward="Y", observe="prev(S)", terminal="Y", time_limit=40)
    results = woulda.run(walk, agent, runs=10, steps=5000)
    assert results.mean(agent, "final_return") == pytest.approx(1)
    assert results.mean(agent, "episode_regret") < 0.3

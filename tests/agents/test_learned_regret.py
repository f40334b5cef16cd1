"""Counterfactual regret in a model that the agent fits."""

import numpy as np
import pytest

import woulda
from woulda import SCM, Problem
from woulda.agents.registry import AgentSpec
from woulda.experiments.play import Setting, play

LEARNED = {"name": "counterfactual-regret", "model": "learned"}


def scores(problem, agent, steps, runs, **options):
    return play(Setting(problem, AgentSpec.parse(agent), steps, **options), runs)


def test_a_learned_model_loses_far_less_than_importance_weights():
    problem = Problem.load("medical", horizon=3)
    learned, weighted = (
        scores(problem, LEARNED | {"model": model}, 1500, range(2)).finals["counterfactual_regret"].mean()
        for model in ("learned", False)
    )
    assert learned < 0.6 * weighted


def test_a_run_is_the_same_alone_as_in_a_batch():
    problem = Problem.load("medical", horizon=3, terminal="Y")
    together, alone = (scores(problem, LEARNED, 50, runs, delay=1).curves["reward"] for runs in (range(2), range(1, 2)))
    assert np.array_equal(together[1], alone[0])


@pytest.mark.parametrize("reward", ["bernoulli({})", "normal({}, 0.3)"])
def test_it_learns_from_experiments_and_not_from_confounded_logs(reward):
    """Arm 1 is better, but it comes naturally just where rewards are low."""
    equations = {"X": "U ^ bernoulli(0.02)", "Y": reward.format("0.7 - 0.6 * U + 0.25 * X")}
    problem = Problem(SCM(noise={"U": "bernoulli(0.5)"}, equations=equations), action="X", reward="Y", intent=False)
    agent = woulda.train(problem, LEARNED, 1, logs={"observational": 5000, "experimental": 500})
    assert agent.recommend(np.zeros(1, int), None, np.zeros(1, int)) == 1


def test_it_keeps_to_a_mask():
    equations = {"S": "bernoulli(0.5)", "X": "0", "Y": "bernoulli(0.1 + 0.4 * X)"}
    problem = Problem(
        SCM(equations=equations, values={"X": [0, 1, 2]}), action="X", reward="Y", observe="S", allowed="X < 2 or S"
    )
    agent = woulda.train(problem, LEARNED | {"intent": False}, 300)
    assert [agent.recommend(np.array([obs]), None, np.zeros(1, int)) for obs in (0, 1)] == [1, 2]


def test_a_trained_agent_has_its_model_once_it_has_fitted_one():
    problem = Problem(SCM(equations={"X": "bernoulli(0.5)", "Y": "X"}), action="X", reward="Y", intent=False)
    assert woulda.train(problem, LEARNED, 1).models == [None]
    (model,) = woulda.train(problem, LEARNED, 100).models
    assert model.optimum.interventional == pytest.approx(1, abs=0.05)

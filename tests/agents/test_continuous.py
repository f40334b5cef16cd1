import numpy as np
import pytest
from bandit_checks import scores

import woulda
from woulda import SCM, Briefing, Problem, Step, WouldaError
from woulda.agents.continuous._surface import adjusted_effect
from woulda.agents.protocol import BatchRng
from woulda.agents.registry import AgentSpec
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, play


def test_linucb_is_finite_on_thin_data():
    scm = SCM(equations={"F": "normal(0, 1, shape=[2])", "X": "bernoulli(0.5)", "Y": "F[X]"})
    briefing, zero, x = (
        Briefing.of(Problem(scm, action="X", reward="Y", observe=["F"]), 1, 9),
        np.zeros(1, int),
        [[1, 2]],
    )
    agent = AgentSpec.parse({"name": "linucb", "alpha": 1, "intercept": False}).build(
        briefing, BatchRng(np.int64(0), zero)
    )
    agent.update(Step(np.array(x), None, zero, zero + 1, {}, x, None, zero + 1, zero, zero))
    assert agent.scores(np.array(x), None, 1.0).ravel() == pytest.approx([1.746204, 2.236068], abs=1e-6)


@pytest.mark.parametrize("alpha", [None, 0.7])
@pytest.mark.parametrize("logged", [0, 25])
def test_linucb_scores_as_ridge_regression_on_all_its_rows_would(alpha, logged):
    rng, options = np.random.default_rng(0), {"name": "linucb", "alpha": alpha, "ridge": 2, "logs": True}
    briefing = woulda.train("contextual", options, 1, logs={"experimental": logged}).briefing
    agent = AgentSpec.parse(options).build(briefing, BatchRng(np.int64(0), np.zeros(1, int)))
    seen, arms, rewards = rng.normal(size=(40, 3)), rng.integers(4, size=40), rng.normal(5, 1, 40)
    for obs, arm, reward in zip(seen, arms, rewards, strict=True):
        agent.update(Step(obs, None, arm, reward, {}, obs, None, True, False, 0))
    if logged:
        steps = briefing.logs.experimental.steps
        seen, arms, rewards = map(np.concatenate, [(steps.obs, seen), (steps.action, arms), (steps.reward, rewards)])
    rows, paid = np.insert(seen, 0, 1, 1), rewards - rewards[0]
    for arm, score in enumerate(agent.scores(seen[:1], None, 1.5)[0]):
        own, earned = rows[arms == arm], paid[arms == arm]
        inverse = np.linalg.inv(own.T @ own + 2 * np.eye(4))
        residuals = earned @ earned - earned @ own @ inverse @ own.T @ earned
        noise = alpha or np.sqrt((residuals + (np.ptp(paid) / 2) ** 2) / len(own))
        mean = paid.mean() + rows[0] @ inverse @ own.T @ (earned - paid.mean())
        assert score == pytest.approx(mean + 1.5 * noise * np.sqrt(rows[0] @ inverse @ rows[0]))


@pytest.mark.parametrize("agent", ["linucb", "linear-thompson"])
def test_linear_agents_learn_from_features_labels_intent_and_logs(agent):
    contextual = Problem.load("contextual")
    assert scores(contextual, agent, 20, 600, "simple_regret").mean() < 0.02
    assert (
        scores(
            contextual, {"name": agent, "logs": True}, 5, 1, "simple_regret", logs=LogSizes(observational=3000)
        ).max()
        < 0.01
    )
    assert scores(Problem.load("greedy-casino"), {"name": agent, "intent": True}, 20, 600, "simple_regret").max() == 0
    equations = {"day": "['wet', 'dry', 'icy'][categorical([0.3, 0.4, 0.3])]", "X": "bernoulli(0.5)"}
    labelled = Problem(
        SCM(equations={**equations, "Y": "X == (day == 'dry')"}), action="X", reward="Y", observe=["day"]
    )
    assert scores(labelled, agent, 10, 200, "simple_regret").max() == 0


def test_the_causal_prior_adjusts_for_a_confounder():
    rng = np.random.default_rng(0)
    cause = rng.normal(size=(150, 1))
    setting = cause + rng.normal(size=(150, 1))
    reward = (3 * cause - setting).ravel() + rng.normal(0, 0.2, 150)  # It rises with the setting, in the logs.
    mean, covariance = adjusted_effect(setting, cause, reward, np.array([[-1.0], [1.0], [30.0]]))
    assert mean[1] - mean[0] == pytest.approx(-2, abs=0.2)
    assert covariance[2, 2] > 100 * covariance[0, 0] > 0


@pytest.mark.parametrize("logs", [0, 100])
def test_cbo_finds_the_toy_optimum_by_setting_one_variable(logs):
    agent = AgentSpec.parse({"name": "cbo", "trials": 16})
    finals = play(Setting(Problem.load("cbo-toy"), agent, 1600, logs=LogSizes(observational=logs)), range(3)).finals
    assert np.median(finals["simple_regret"]) < 0.05
    assert finals["cost"].tolist() == [1600 if logs else 1500] * 3


@pytest.mark.parametrize("agent", ["bo", "cbo"])
def test_the_scale_of_a_lone_action_and_its_reward_does_not_matter(agent):
    def regret(size):
        scm = SCM(equations={"X": f"uniform(0, {size})", "Y": f"{size} * normal(5 - (X / {size} - 0.3) ** 2, 0.01)"})
        problem = Problem(scm, action="X", reward="Y", bounds={"X": [0, size]})
        return scores(problem, {"name": agent, "trials": 12}, 2, 48, "simple_regret").max() / size

    assert max(regret(1), regret(1000)) < 0.01


@pytest.mark.parametrize(("problem", "agent"), [("email", "cbo"), ("cbo-toy", "linucb")])
def test_the_wrong_kind_of_action_is_refused(problem, agent):
    with pytest.raises(WouldaError, match="actions"):
        woulda.run(problem, [agent], runs=1, steps=5)

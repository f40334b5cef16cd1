import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pytest import approx

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.agents.offline_q import _network
from woulda.agents.registry import AgentSpec
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, check
from woulda.experiments.play.setting import Player
from woulda.offline.bounds import bellman_bounds

QUICK = {"updates": 400, "period": 20, "hidden": [32], "rate": 0.02}
EXACT = {"updates": 30, "period": 1, "hidden": [8]}


def setting(problem, name, options=QUICK, **logs):
    return Setting(problem, AgentSpec.parse({"name": name, **options}), 0, logs=LogSizes(**logs))


def small(**roles):
    """Two states and rewards from -1 to 1, which U sways along with the action, the next state and the ending."""
    equations = {
        "U": "bernoulli(0.4)",
        "X": "U ^ bernoulli(0.1 + 0.3 * prev(S))",
        "S": "bernoulli(0.2 + 0.3 * U + 0.4 * X)",
        "Y": "2 * bernoulli(0.2 + 0.3 * (X == U) + 0.45 * prev(S)) - 1",
        "E": "bernoulli(0.1 + 0.2 * U)",
    }
    scm = SCM(initial={"S": "bernoulli(0.5)"}, equations=equations)
    return Problem(scm, action="X", reward="Y", observe="prev(S)", **roles)


@pytest.mark.parametrize("name", ["offline-dqn", "causal-dqn"])
@pytest.mark.parametrize("roles", [{"time_limit": 3}, {"time_limit": 3, "terminal": "E"}, {"horizon": 3}])
@pytest.mark.parametrize("merged", [False, True])
def test_the_network_reaches_the_exact_plan_on_its_logs(name, roles, merged, monkeypatch):
    if not merged:
        monkeypatch.setattr(_network, "_MOST_SITUATIONS", 0)
    problem = small(discount=0.6, **roles)
    agent = Player.of(setting(problem, name, EXACT if merged else QUICK, observational=3000), range(1)).agent
    logged = agent.briefing.logs.observational
    steps = logged.at(np.flatnonzero(logged.steps.t + 1 != problem.horizon)).steps
    counts, totals, moves = np.zeros((2, 2)), np.zeros((2, 2)), np.zeros((2, 2, 2))
    np.add.at(counts, (steps.obs, steps.action), 1)
    np.add.at(totals, (steps.obs, steps.action), steps.reward)
    np.add.at(moves, (steps.obs, steps.action, steps.next_obs), ~steps.terminated)
    if name == "causal-dqn":
        ends = {"horizon": problem.horizon, "can_end": problem.can_end}
        exact = bellman_bounds(counts, totals, moves, (-1, 1), discount=0.6, **ends)[0].reshape(-1, 2, 2)[0]
    else:
        exact = np.zeros((2, 2))
        for _ in range(problem.horizon or 50):
            exact = (totals + 0.6 * moves @ exact.max(axis=1)) / counts
    assert agent.network.values(np.array([[0], [1]]), np.zeros((2, 1), int))[:, 0] == approx(
        exact, abs=0.01 if merged and not problem.horizon else 0.1
    )


@pytest.mark.parametrize(
    ("problem", "episodes", "best"),
    [
        ({"gym": "FrozenLake-v1", "is_slippery": False}, 1000, 1),
        ({"gym": "CliffWalking-v1", "max_episode_steps": 200}, 100, -15),  # These logs lack a step of the shortest way.
        ("windy-grid", 500, -0.97),
    ],
)
def test_experiments_lead_to_the_goal(problem, episodes, best):
    agents = [{"name": "offline-dqn", "label": "q", **EXACT, "updates": 60}, "naive-planning"]
    results = woulda.run(problem, agents, 1, 0, logs=woulda.collect(problem, "uniform", episodes, seed=0))
    assert [results.mean("q"), results.mean("naive-planning")] == approx([best, best], abs=0.02)


def test_a_clone_that_nobody_asked_for_joins_only_where_it_can():
    results = woulda.run("crossing", {"name": "causal-dqn", **EXACT}, 1, 0, logs={"experimental": 1000})
    assert results.summary()["mean"].to_list() == approx([0.6])
    assert not results.notes.skipped
    with pytest.raises(WouldaError, match="interventions") as refusal:
        woulda.run("pomis-1", "causal-dqn", 1, 0, logs={"observational": 9})
    assert "'cloning" not in str(refusal.value)


def test_experiments_need_no_pessimism():
    """The logger mostly takes action 1, which only an experiment shows to be worse."""
    scm = SCM(equations={"U": "bernoulli(0.9)", "X": "U", "Y": "bernoulli(0.4 if X else 0.9)"})
    problem = Problem(scm, action="X", reward="Y")
    for trials, best in (0, 1), (5000, 0):
        logs = {"observational": 100, "experimental": trials}
        assert (
            woulda.train(problem, {"name": "causal-dqn", **QUICK, "updates": 60}, 0, logs=logs).recommend(0, None)
            == best
        )


def test_a_race_shows_a_clone_beside_pessimism():
    def means(*agents):
        forms = [{"name": name, "label": name} | ({"updates": 60} if "dqn" in name else {}) for name in agents]
        summary = woulda.run("crossing", forms, 2, 0, logs={"observational": 1000}).summary()
        return dict(summary.filter(metric="final_return").select("agent", "mean").rows())

    assert means("offline-dqn", "causal-dqn") == approx(
        {"offline-dqn": 0.34, "causal-dqn": 0.6, "cloning (sample=False)": 0.6}
    )
    assert list(means("causal-dqn", "cloning")) == ["causal-dqn", "cloning"]
    assert list(means("offline-dqn")) == ["offline-dqn"]


def test_a_run_does_not_depend_on_its_batch():
    def values(runs):
        chosen = setting(small(horizon=2), "causal-dqn", QUICK | {"updates": 30}, observational=20)
        zeros = np.zeros((1, len(runs)), int)
        return Player.of(chosen, runs).agent.network.values(zeros, zeros)[0, -1]

    assert values(range(3)) == approx(values(range(2, 3)), abs=1e-4)


def test_an_action_that_is_ruled_out_is_neither_played_nor_counted_on():
    scm = SCM(initial={"S": "bernoulli(0.5)"}, equations={"X": "prev(S)", "S": "1 - prev(S)", "Y": "X - 5"})
    roles = {"observe": "prev(S)", "allowed": "X <= prev(S)", "horizon": 2}
    chosen = setting(
        Problem(scm, action="X", reward="Y", **roles), "offline-dqn", QUICK | {"updates": 150}, experimental=99
    )
    agent = Player.of(chosen, range(1)).agent
    obs, t = np.array([[0], [1]]), np.zeros((2, 1), int)
    assert agent.recommend_each(obs, None, t).ravel().tolist() == [0, 1]
    assert agent.network.values(obs, t)[1, 0] == approx([-1, 0], abs=0.05)


class Signs(gymnasium.Env):
    """One step, which pays for naming which of two observations is shown. The natural action is a coin toss."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space
        space.seed(1)
        self.points = [space.sample(), space.sample()]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.shown, natural = self.np_random.integers(2, size=2)
        return self.points[self.shown], {"natural_action": natural}

    def step(self, action):
        return self.points[self.shown], float(action == self.shown), True, False, {"natural_action": 0}


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(1000),
        spaces.Box(-1000, 1000, (3,)),
        spaces.Box(0, 255, (16, 16, 1), np.uint8),
        spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2,))),
    ],
)
def test_any_observation_of_a_gymnasium_environment_serves(space):
    agents = [{"name": "causal-dqn", "label": "q", "updates": 40}, {"name": "cloning", "updates": 1}]
    results = woulda.run({"gym": lambda: Signs(space)}, agents, 1, 0, logs={"observational": 80})
    assert results.mean("q") == 1
    assert "least logged reward" in results.conclusions()["conclusion"][0]


@pytest.mark.parametrize(
    ("problem", "name", "logs", "reason"),
    [
        ("crossing", "offline-dqn", {}, "logs to learn from"),
        ("crossing", "causal-dqn", {}, "logs to learn from"),
        ("relapse-regime", "offline-dqn", {"observational": 9}, "one decision"),
        ("pomis-1", "causal-dqn", {"observational": 9}, "interventions"),
    ],
)
def test_what_it_cannot_learn_from_is_refused(problem, name, logs, reason):
    with pytest.raises(WouldaError, match=reason):
        check(setting(Problem.load(problem), name, **logs))


@pytest.mark.parametrize("name", ["offline-dqn", "causal-dqn"])
def test_logs_without_rewards_are_refused(name):
    rows = {"ford": [0, 1, 1, 0], "low_tide": [0, 1, 0, 1]}
    with pytest.raises(woulda.WouldaError, match="the logs' rewards"):
        woulda.run("crossing", [name], runs=1, steps=0, logs={"observational": rows}, progress=False)

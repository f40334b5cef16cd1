"""LinSEM-TS and LinSEM-UCB, against plain versions and against flat agents."""

import itertools

import numpy as np
import pytest

import woulda
from woulda import SCM, Briefing, Problem, WouldaError
from woulda.agents.continuous.linear_sem import RIDGE, LinearSemAgent
from woulda.agents.protocol import BatchRng

AGENTS = ["linsem-thompson", "linsem-ucb"]


def regret(results, agent):
    return results.curves().filter(agent=agent, metric="counterfactual_regret")["mean"].to_numpy()


class Plain:
    """Every regression from all its rows, and every arm's value."""

    def __init__(self, problem, steps):
        self.arms = problem.arms
        rows = {name: np.array([step.feedback[name][0] for step in steps]) for name in problem.feedback}
        choices = self.arms.choices(np.array([step.action[0] for step in steps]))
        self.fits = {}
        for name in rows:
            parents = list(problem.graph.parents(name))
            chosen = choices[:, self.arms.targets.index(name)] if name != "Y" else np.zeros(len(steps), int)
            for choice in np.unique(chosen):
                kept = chosen == choice
                x = np.column_stack([np.ones(len(steps)), *(rows[each] for each in parents)])[kept]
                y = rows[name][kept]
                prior = np.diag([0, *(RIDGE * rows[each].var() for each in parents)])
                inverse = np.linalg.inv(x.T @ x + prior)
                weights = inverse @ x.T @ y
                noise = (y @ y - weights @ x.T @ y + RIDGE * rows[name].var()) / (len(y) - len(weights))
                self.fits.setdefault(name, []).append((parents, weights, noise * inverse))

    def value(self, arm, deviations):
        """With each variable's mean moved by so many standard errors."""
        choices = dict(zip(self.arms.targets, self.arms.table[arm] + 1, strict=True))
        means = {}
        for (name, fits), deviation in zip(self.fits.items(), deviations, strict=True):
            parents, weights, covariance = fits[choices.get(name, 0)]
            x = np.array([1, *(means[each] for each in parents)])
            means[name] = x @ weights + deviation * np.sqrt(x @ covariance @ x)
        return means["Y"]

    def draw(self, rng):
        """The best arm of one posterior draw."""
        means = {}
        choices = dict(zip(self.arms.targets, self.arms.table.T + 1, strict=True))
        for name, fits in self.fits.items():
            x = np.column_stack([np.ones(len(self.arms)), *(means[each] for each in fits[0][0])])
            drawn = np.array([rng.multivariate_normal(weights, covariance) for _, weights, covariance in fits])
            means[name] = (x * drawn[choices.get(name, 0)]).sum(axis=1)
        return means["Y"].argmax()


def taught(seed, radius, rounds=30):
    """An agent and its plain twin, after the same rounds of arms in turn."""
    problem = Problem.load("linear-soft", nodes=4, width=2, seed=seed)
    agent = LinearSemAgent(Briefing.of(problem, 1, 100), BatchRng(np.int64(seed), np.arange(1)), 1.0, radius, 10_000)
    simulator = problem.simulate([0], seed)
    steps = [simulator.step([number % 16]) for number in range(rounds + 2)]
    for step in steps:
        agent.update(step)
    return agent, Plain(problem, steps)


@pytest.mark.parametrize("seed", range(3))
def test_thompson_plays_each_arm_as_often_as_the_plain_version(seed):
    agent, plain = taught(seed, None)
    assert agent.recommend(0, None).item() == np.argmax([plain.value(arm, [0] * 5) for arm in range(16)])
    rng = np.random.default_rng(0)
    ours = np.bincount([agent.act(0, None).item() for _ in range(3000)], minlength=16) / 3000
    assert ours == pytest.approx(np.bincount([plain.draw(rng) for _ in range(600)], minlength=16) / 600, abs=0.07)


def test_ucb_mostly_plays_the_highest_bound_of_all_arms_and_edges():
    hits = []
    for seed in range(8):
        agent, plain = taught(seed, 1.0, rounds=94)
        edges = list(itertools.product([-1, 1], repeat=5))
        bounds = [max(plain.value(arm, edge) for edge in edges) for arm in range(16)]
        hits += [agent.act(0, None).item() == np.argmax(bounds) for _ in range(20)]
    assert np.mean(hits) > 0.85


def test_they_are_far_ahead_of_flat_agents_with_or_without_delay():
    results = woulda.run("linear-soft", [*AGENTS, "thompson", "ucb"], runs=8, steps=1000)
    late = woulda.run("linear-soft", AGENTS, runs=8, steps=1000, delay=20)
    flat = min(regret(results, name)[-1] for name in ("thompson", "ucb"))
    assert max(regret(each, name)[-1] for each in (results, late) for name in AGENTS) < flat / 8


@pytest.mark.parametrize("agent", AGENTS)
def test_regret_is_sublinear_on_twenty_nodes_and_the_same_in_any_batch(agent):
    problem = Problem.load("linear-soft", nodes=20)
    curve = woulda.run(problem, [agent], runs=3, steps=1500).curves().filter(metric="counterfactual_regret")
    halfway, whole = np.interp([750, 1500], curve["step"], curve["mean"])
    assert whole < 1.4 * halfway
    assert whole < 0.1 * 1500 * (problem.optimum.interventional - problem.truth.random_value)
    simulator = problem.simulate(range(3), 0)
    batch = LinearSemAgent(Briefing.of(problem, 3, 30), BatchRng(np.int64(1), np.arange(3)), 1.0, 1.0, 1000)
    last = LinearSemAgent(Briefing.of(problem, 1, 30), BatchRng(np.int64(1), np.array([2])), 1.0, 1.0, 1000)
    own = problem.simulate([2], 0)
    for _ in range(30):
        batch.update(simulator.step(batch.act(np.zeros(3, int), None)))
        last.update(own.step(last.act(0, None)))
    assert np.array_equal(batch.moments.products[2], last.moments.products[0])


@pytest.mark.parametrize("unit", [1e-4, 1e5])
def test_they_learn_in_any_units_with_plain_values_shifts_and_a_cap(unit):
    equations = {"Z": "k * normal(1000, 1)", "V": "k * (1000 + normal(0, 1)) - Z", "W": "bernoulli(0.2)"}
    scm = SCM(constants={"k": unit}, equations={**equations, "Y": "V / k + 1.5 * W + normal(0, 1)", "idle": "Y"})
    listed = {"Z": ["Z - k", 998 * unit], "V": ["V + k * W"], "W": [], "idle": [0]}
    problem = Problem(scm, intervene=listed, reward="Y", max_targets=2)
    assert problem.optimum.interventional == pytest.approx(3.5)
    results = woulda.run(problem, AGENTS, runs=4, steps=600)
    assert [results.mean(name, "simple_regret") for name in AGENTS] == [0, 0]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"assume_edges": "X1 <-> Y"}, {}, "no hidden confounder"),
        ({"feedback": ["X1"]}, {}, "to see every cause of Y. List 'X2'"),
        ({"horizon": 2}, {}, "a bandit"),
        ({"intervene": ["X1"], "bounds": {"X1": [0, 1]}}, {}, "finite arms from `intervene`"),
        ({}, {"arms": "all-at-once"}, "all the arms"),
    ],
)
def test_they_refuse_what_would_mislead_them(changes, options, message):
    with pytest.raises(WouldaError, match=message):
        woulda.train(Problem.load("linear-soft", nodes=2, **changes), {"name": "linsem-ucb", **options}, steps=5)


@pytest.mark.parametrize("name", ["linsem-thompson", "linsem-ucb"])
def test_an_observation_is_not_ignored_unless_that_is_asked_for(name):
    scm = SCM(equations={"S": "normal(6, 2)", "W": "normal(2, 1)", "Y": "S + W + normal(0, 1)"})
    problem = Problem(scm, intervene={"W": ["0.5 * S", 3]}, observe=["S"], reward="Y")
    with pytest.raises(WouldaError, match=r"does not suit .* has observations"):
        woulda.train(problem, name, steps=5)
    woulda.train(problem, {"name": name, "observe": False}, steps=5)

"""`graph = "unknown"`, and the empty graph that is written for it by mistake."""

import math
from collections import Counter, defaultdict
from itertools import product

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.agents.auto.parent_sets import (
    SPREAD,
    Columns,
    Rounds,
    RunRounds,
    add_round,
    draw_means,
    draw_networks,
    evidence,
)
from woulda.agents.registry import AgentSpec
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, play

READERS = [
    ("pomis-2", {"name": "thompson", "arms": "pomis"}),
    ("pomis-2", {"name": "thompson", "arms": "mis"}),
    ("benign", "importance-bandit"),
    ("linear-soft", "linsem-thompson"),
    ("cbo-toy", "cbo"),
]


def test_an_unknown_graph_briefs_agents_with_none():
    problem = Problem.load("pomis-2", graph="unknown")
    assert problem.graph is None
    assert not woulda.Briefing.of(problem, runs=1, steps=1).graph.nodes
    assert problem.optimum.interventional == Problem.load("pomis-2").optimum.interventional


def test_an_unknown_graph_already_allows_the_edges_that_a_problem_assumes():
    assert Problem.load("pomis-2", graph="unknown", assume_edges="X -> Y").graph is None


@pytest.mark.parametrize(("name", "agent"), READERS)
def test_agents_that_need_a_graph_refuse_an_unknown_one(name, agent):
    with pytest.raises(WouldaError, match=r"is unknown\. Give one, or"):
        woulda.train(Problem.load(name, graph="unknown"), agent, steps=2)


@pytest.mark.parametrize("graph", ["", "Y"])
@pytest.mark.parametrize(("name", "agent"), [*READERS, ("pomis-2", "auto"), ("greedy-casino", "auto")])
def test_agents_that_read_the_graph_refuse_an_empty_one(name, agent, graph):
    problem = Problem.load(name, graph=graph)
    with pytest.raises(WouldaError, match='write graph = "unknown"'):
        woulda.train(problem, agent, steps=2)


def test_other_agents_play_under_an_empty_graph():
    plain, blank = (Problem.load("pomis-2", **roles) for roles in ({}, {"graph": ""}))
    rewards = [woulda.run(each, ["thompson"], runs=2, steps=20).mean("thompson", "reward") for each in (plain, blank)]
    assert rewards[0] == rewards[1]


def played(problem, agent="auto", runs=range(12), steps=1500, **logs):
    return play(Setting(problem, AgentSpec.parse(agent), steps, 0, LogSizes(**logs)), runs)


def regret(*arguments, **options):
    return played(*arguments, **options).finals["interventional_regret"]


def chain(rounds, seed=0):
    """Columns Y, M, X and X's setting, where X -> M -> Y, with random rounds of them."""
    rng = np.random.default_rng(seed)
    setting = rng.integers(3, size=rounds)
    x = np.where(setting, setting - 1, rng.random(rounds) < 0.3)
    m = rng.binomial(2, 0.3 + 0.4 * x)
    reward = rng.normal(0.5 * m)
    codes = np.array([0 * x, m, x, setting], np.uint8).T.copy()
    cases = np.array([[0, 0, 0, each] for each in range(3)], np.uint8)
    columns = Columns(np.array([2, 3, 2, 3]), np.array([-1, -1, 3]), cases, 0.5)
    counted = Rounds.of(1, 4, 20)
    for row, paid in zip(codes, reward, strict=True):
        add_round(counted, 0, row, 1.0, paid)
    return columns, counted, codes, reward


def test_rounds_are_counted_once_for_each_distinct_row():
    _, counted, codes, reward = chain(300)
    totals = defaultdict(float)
    for row, paid in zip(codes.tolist(), reward, strict=True):
        totals[tuple(row)] += paid
    rows = [tuple(row) for row in counted.codes[0, :, : counted.filled[0]].T.tolist()]
    assert dict(zip(rows, counted.rewards[0, 0], strict=False)) == Counter(map(tuple, codes.tolist()))
    assert dict(zip(rows, counted.rewards[0, 1], strict=False)) == pytest.approx(totals)


def slow_evidence(columns, codes, reward, node, parents):
    """A variable's values are foretold one by one. The reward's are Gaussian, with the noise that fits best."""
    keys = [tuple(row[parents]) for row in codes]
    if node == 0:
        low, high = reward.min(), reward.max()
        centred = np.append(reward, [low, high])
        shape = np.eye(len(centred))
        shape[:-2, :-2] += SPREAD * np.array([[one == other for other in keys] for one in keys])
        centred -= centred.mean()
        noise = centred @ np.linalg.solve(shape, centred) / len(centred)
        return multivariate_normal(cov=noise * shape).logpdf(centred) - columns.edge_cost * parents.sum()
    seen, total, setting = Counter(), 0.0, columns.setting[node]
    for key, row in zip(keys, codes, strict=True):
        if setting < 0 or row[setting] == 0:
            total += math.log((seen[key, row[node]] + 2 / columns.sizes[node]) / (seen[key] + 2))
            seen.update([key, (key, row[node])])
    return total - columns.edge_cost * parents.sum()


def parent_sets(columns, node):
    each = map(np.array, product([False], *[[False, True]] * 3))
    return [parents for parents in each if not parents[node] and not (node == 2 and parents[3])]


@pytest.mark.parametrize("node", range(3))
def test_evidence_is_the_marginal_likelihood(node):
    columns, counted, codes, reward = chain(60)
    sample = RunRounds.of(counted, 0, reward.min(), reward.max())
    sets = parent_sets(columns, node)
    gaps = [evidence(columns, sample, node, each) - slow_evidence(columns, codes, reward, node, each) for each in sets]
    assert np.ptp(gaps) < 1e-8


def test_networks_are_drawn_from_their_posterior():
    columns, counted, codes, reward = chain(25)
    sample = RunRounds.of(counted, 0, reward.min(), reward.max())
    scored = [
        [(each, slow_evidence(columns, codes, reward, node, each)) for each in parent_sets(columns, node)]
        for node in range(3)
    ]
    networks, weights = [], []
    for choice in product(*scored):
        edges = np.array([parents for parents, _ in choice])
        if not (edges[1, 2] and edges[2, 1]):
            networks.append(edges)
            weights.append(math.exp(sum(score for _, score in choice)))
    edges, generator, drawn = np.zeros((3, 4), bool), np.random.default_rng(0), []
    for _ in range(4000):
        draw_networks(columns, sample, edges, generator, np.zeros((1, 3)), np.zeros((3, 4)))
        drawn.append(edges.copy())
    assert np.mean(drawn, axis=0) == pytest.approx(np.average(networks, 0, weights), abs=0.05)


def test_a_network_gives_each_arm_its_mean():
    columns, counted, _, reward = chain(40_000)
    sample, means = RunRounds.of(counted, 0, reward.min(), reward.max()), np.zeros((50, 3))
    edges, generator = np.eye(3, 4, 1, dtype=bool) & [True, True, True, False], np.random.default_rng(0)
    for out in means:
        draw_means(columns, sample, edges, generator, out)
    assert means.mean(axis=0) == pytest.approx([0.3 + 0.4 * 0.3, 0.3, 0.7], abs=0.02)


def test_arms_share_a_mean_only_if_the_network_reads_the_same_of_them():
    cases = np.array([[0, *each] for each in product(range(3), repeat=6)], np.uint8)
    columns, counted = Columns(np.array([2, *[3] * 6]), np.array([-1]), cases, 0.5), Rounds.of(1, 7, 1)
    edges, means = np.array([[0, 1, 0, 0, 1, 0, 1]], bool), np.zeros(len(cases))
    draw_means(columns, RunRounds.of(counted, 0, 0.0, 1.0), edges, np.random.default_rng(0), means)
    read = cases[:, edges[0]]
    assert ((means == means[:, None]) == (read == read[:, None]).all(axis=2)).all()


def levers(reward, count=5, **roles):
    equations = {f"X{number}": "bernoulli(0.02)" for number in range(count)}
    scm = SCM(equations={**equations, "M": "bernoulli(0.1 + 0.8 * X0)", "Y": f"bernoulli({reward})"})
    return Problem(scm, intervene=list(equations), max_targets=2, reward="Y", graph="unknown", **roles)


def test_it_finds_what_matters_and_beats_thompson_sampling():
    problem = levers("0.2 + 0.3 * M + 0.3 * X1")
    scores = played(problem)
    assert scores.finals["interventional_regret"].mean() < 0.5 * regret(problem, "thompson").mean()
    assert "Y depends on 'X1', 'M'." in scores.concluded.most_common(1)[0][0]


def test_it_finds_an_arm_that_no_other_foretells():
    problem = levers("0.9 if X3 == 1 and X4 == 1 else 0.3 + 0.3 * M")
    assert regret(problem, steps=6000).mean() < regret(problem, "thompson", steps=6000).mean()


def test_confounded_logs_do_not_mislead_it():
    equations = {"U": "bernoulli(0.5)", "X": "U", "M": "X ^ bernoulli(0.1)", "Y": "bernoulli(0.3 + 0.6 * U - 0.2 * M)"}
    problem = Problem(SCM(equations=equations, hidden=["U"]), intervene=["X"], reward="Y", graph="unknown")
    assert regret(problem, observational=5000).mean() < 1.5 * regret(problem, "thompson").mean()


@pytest.mark.parametrize("objective", ["cumulative", "simple"])
def test_a_run_with_no_graph_is_the_same_in_any_batch(objective):
    problem = levers("0.2 + 0.5 * M", 3, objective=objective)
    together, alone = (regret(problem, runs=runs, steps=200, observational=30) for runs in (range(4), range(2, 3)))
    assert together[2] == alone[0] != together[1]

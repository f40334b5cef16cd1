"""`graph = "unknown"`, and the empty graph that is written for it by mistake."""

import pytest

import woulda
from woulda import Problem, WouldaError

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
    with pytest.raises(WouldaError, match="is unknown. Give one, or"):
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

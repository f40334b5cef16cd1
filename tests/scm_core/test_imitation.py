"""The π-backdoor against a search over every set of inputs."""

from itertools import chain, combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import graphs

from woulda import Graph, WouldaError
from woulda.scm_core.graphs.imitation import pi_backdoor


def meets_criterion(graph, inputs, reward):
    for decision in reversed(inputs):
        own = set(inputs[decision])
        if decision in graph.ancestors(reward) and not graph.is_backdoor(decision, reward, own):
            return False
        cut = graph.cut(into=decision)
        graph = Graph(cut.nodes, [*cut.directed, *((name, decision) for name in own)], cut.bidirected)
    return True


def subsets(names):
    return chain.from_iterable(combinations(names, size) for size in range(len(names) + 1))


def check(graph, sees, must):
    reward = graph.nodes[-1]
    choices = [[{*extra, *must[name]} for extra in subsets(set(sees[name]) - set(must[name]))] for name in sees]
    exists = any(meets_criterion(graph, dict(zip(sees, each, strict=True)), reward) for each in product(*choices))
    if not exists:
        with pytest.raises(WouldaError, match=rf"back door \w .*{reward} stays open"):
            pi_backdoor(graph, sees, reward, must)
        return
    found = pi_backdoor(graph, sees, reward, must)
    assert meets_criterion(graph, found, reward)
    for name, inputs in found.items():
        assert set(must[name]) <= set(inputs) <= set(sees[name])
        for spare in set(inputs) - set(must[name]):
            assert not meets_criterion(graph, found | {name: set(inputs) - {spare}}, reward)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(graphs(), st.randoms(use_true_random=True))
def test_inputs_are_found_exactly_where_some_meet_the_criterion(graph, rng):
    turns = sorted(rng.sample(range(len(graph.nodes) - 1), rng.randint(1, min(3, len(graph.nodes) - 1))))
    sees = {graph.nodes[turn]: [name for name in graph.nodes[:turn] if rng.random() < 0.8] for turn in turns}
    check(graph, sees, {name: [each for each in seen if rng.random() < 0.1] for name, seen in sees.items()})


@pytest.mark.parametrize(
    ("edges", "sees", "expected"),
    [
        ("X0 -> X1 -> Y; Z <-> X0; Z <-> X1; Z <-> Y", {"X0": "Z", "X1": ["Z", "X0"]}, {"X0": (), "X1": ()}),
        ("X0 -> X1 -> Y; Z -> Y; Z <-> X0", {"X0": "Z", "X1": ["Z", "X0"]}, {"X0": (), "X1": ("Z",)}),
        ("X0 -> X1 -> Y; Z -> Y; Z <-> X0", {"X0": [], "X1": ["Z", "X0"]}, {"X0": (), "X1": ("Z",)}),
    ],
)
def test_the_papers_graphs_are_imitable(edges, sees, expected):
    assert Graph.parse(edges).pi_backdoor(sees, "Y") == expected


def test_the_refusal_names_the_decision_and_the_path():
    graph = Graph.parse("X0 -> Y; Z -> X1 -> Y; Z <-> X0; Z <-> Y")
    with pytest.raises(WouldaError, match="X0 sees nothing that could help, and the back door X0 <-> Z -> X1 -> Y"):
        graph.pi_backdoor({"X0": [], "X1": ["X0", "Z"]}, "Y")
    with pytest.raises(WouldaError, match="cannot then be known before"):
        Graph.parse("X0 -> X1 -> Y").pi_backdoor({"X1": [], "X0": []}, "Y")


@pytest.mark.parametrize(
    ("method", "decisions", "reward", "message"),
    [
        *((method, ["X"], "Y", "is a dict") for method in ("pi_backdoor", "editable", "requisite")),
        ("pi_backdoor", {"X": []}, ["Y", "W"], "one name"),
        ("pi_backdoor", {"X": "W"}, "Y", "its own effect"),
        ("editable", {"X": []}, [], "at least one"),
    ],
)
def test_a_malformed_decision_problem_is_refused(method, decisions, reward, message):
    with pytest.raises(WouldaError, match=message):
        getattr(Graph.parse("X -> Y; X -> W"), method)(decisions, reward)

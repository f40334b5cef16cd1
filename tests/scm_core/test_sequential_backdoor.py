"""The sequential back-door test, against the g-formula on exact distributions."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from woulda import Graph, WouldaError
from woulda.scm_core.graphs.regimes import open_path, sequential_backdoor

ORDER = ["A", "X1", "B", "C", "X2", "Y"]
PAIRS = list(itertools.combinations(ORDER, 2))


def random_graph(rng):
    directed = [pair for pair in PAIRS if rng.random() < 0.45]
    return Graph(ORDER, directed, [PAIRS[place] for place in rng.choice(len(PAIRS), rng.integers(4), replace=False)])


def random_model(graph, rng):
    """Every combination of the variables and the hidden causes, and each one's factor of its probability."""
    hidden = sorted(map(graph.in_order, graph.bidirected))
    grid = np.array(list(itertools.product([0, 1], repeat=len(ORDER) + len(hidden))))
    cells = dict(zip([*ORDER, *hidden], grid.T, strict=True))
    causes = {
        name: [*graph.parents(name), *(pair for pair in hidden if name in pair)] for name in cells if name in ORDER
    }
    return cells, {name: random_factor(cells, name, causes.get(name, []), rng) for name in cells}


def code(cells, names):
    return sum((cells[name] << place for place, name in enumerate(names)), np.zeros_like(cells["Y"]))


def random_factor(cells, name, causes, rng):
    chance = rng.uniform(0.1, 0.9, 2 ** len(causes))[code(cells, causes)]
    return np.where(cells[name], chance, 1 - chance)


def conditional(values, joint, groups):
    return (np.bincount(groups, values * joint) / np.bincount(groups, joint))[groups]


def test_the_g_formula_is_right_wherever_the_test_passes_and_mostly_wrong_elsewhere():
    errors = {True: [], False: []}
    for seed in range(300):
        rng = np.random.default_rng(seed)
        graph = random_graph(rng)
        reads = {name: [each for each in ORDER[: ORDER.index(name)] if rng.random() < 0.4] for name in ("X1", "X2")}
        found = sequential_backdoor(graph, reads, "Y")
        cells, factors = random_model(graph, rng)
        rules = {name: random_factor(cells, name, read, rng) for name, read in reads.items()}
        joint = np.prod(list(factors.values()), axis=0)
        expected = cells["Y"]
        for name in ("X2", "X1"):
            history = code(cells, found[name].given)
            means = conditional(expected, joint, 2 * history + cells[name])
            expected = 2 * conditional(means * rules[name], np.ones(len(joint)), history)
        truth = np.prod(list((factors | rules).values()), axis=0) @ cells["Y"]
        errors[not any(each.open_path for each in found.values())].append(abs(joint @ expected - truth))
    assert len(errors[True]) > 150 and max(errors[True]) < 1e-12
    assert len(errors[False]) > 30 and np.mean(np.array(errors[False]) > 1e-9) > 0.8


@settings(max_examples=100, derandomize=True)
@given(st.integers(0, 2**32))
def test_a_path_is_named_exactly_where_there_is_no_separation(seed):
    rng = np.random.default_rng(seed)
    graph = random_graph(rng)
    start, end, *others = rng.permutation(ORDER).tolist()
    held = frozenset(others[: rng.integers(5)])
    path = open_path(graph, start, end, held)
    assert bool(path) != graph.d_separated(start, end, held)
    if path:
        named = Graph.parse(path)
        assert named.directed <= graph.directed and named.bidirected <= graph.bidirected
        assert len(named.nodes) == len(path.split()[::2])


def test_what_a_later_rule_reads_can_open_a_back_door():
    graph = Graph.parse("X1 -> S; X1 <-> S; X1 -> Y; X2 -> Y")
    assert not any(each.open_path for each in sequential_backdoor(graph, {"X1": [], "X2": []}, "Y").values())
    assert sequential_backdoor(graph, {"X1": [], "X2": ["S"]}, "Y")["X1"].open_path == "X1 <-> S -> X2 -> Y"


def test_an_order_that_contradicts_the_graph_is_refused():
    with pytest.raises(WouldaError, match="X2 affects 'X1'"):
        sequential_backdoor(Graph.parse("X2 -> X1 -> Y"), {"X1": [], "X2": []}, "Y")

"""With tests that never err, FCI says nothing false, and leaves open only what the data do."""

from itertools import combinations

import networkx
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import woulda
from woulda.offline.discovery.sample import Correlations

pytest.importorskip("causallearn")

ONLY_EXACT_ZEROS = 1 - 1e-9


def exact_rows(dag, seed=0):
    """A linear model's rows, whose correlations are just those of the model. Small letters are hidden."""
    rng = np.random.default_rng(seed)
    draws = rng.normal(size=(len(dag), 100))
    draws -= draws.mean(axis=1, keepdims=True)
    columns = dict(zip(dag, np.linalg.solve(np.linalg.cholesky(draws @ draws.T), draws), strict=True))
    for name in networkx.topological_sort(dag):
        columns[name] = columns[name] + sum(rng.uniform(0.5, 1) * columns[cause] for cause in dag.predecessors(name))
    return {name: column for name, column in columns.items() if name.isupper()}


def random_dag(seed):
    rng = np.random.default_rng(seed)
    seen = rng.permutation([*"ABCDEFG"]).tolist()[: rng.integers(5, 8)]
    dag = networkx.DiGraph(pair for pair in combinations(seen, 2) if rng.random() < 0.35)
    dag.add_nodes_from(seen)
    dag.add_edges_from((hidden, str(name)) for hidden in "uvw" for name in rng.choice(seen, 2, replace=False))
    return dag


def dag_of(text):
    return networkx.DiGraph(tuple(edge) for edge in text.split())


BEYOND_NEIGHBOURS = dag_of("uA uB vD vE BE DA CB CD")  # Only B, C and D together separate A from E.


@settings(max_examples=80)
@given(st.integers(0, 2**32).map(random_dag), st.sampled_from([1, 2, 5]))
@example(BEYOND_NEIGHBOURS, 5)
def test_every_edge_and_mark_is_true(dag, depth):
    learned = woulda.discover(exact_rows(dag), "fci", alpha=ONLY_EXACT_ZEROS, depth=depth)
    joined = {frozenset((edge.left, edge.right)) for edge in learned.edges}
    for a, b in combinations(learned.nodes, 2):
        causes = (networkx.ancestors(dag, a) | networkx.ancestors(dag, b)) & set(learned.nodes) - {a, b}
        if not networkx.is_d_separator(dag, a, b, causes):
            assert {a, b} in joined
        elif {a, b} in joined:
            assert "a greater depth" in learned.notes[-1]
    for left, kind, right in learned.edges:
        assert kind in ("->", "<->", "o->", "o-o")
        if kind == "->":
            assert networkx.has_path(dag, left, right)
        if kind.endswith(">"):
            assert not networkx.has_path(dag, right, left)
        if kind == "<->":
            assert not networkx.has_path(dag, left, right)


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ("AC BC CD", "A o-> C; B o-> C; C -> D"),
        ("DA DC AB CB DB", "A o-> B; A o-o D; C o-> B; C o-o D; D o-> B"),
        ("DA BA AC BC", "A -> C; B -> C; B o-> A; D o-> A"),
        ("DA uA uB AC vB vC", "A -> C; A <-> B; B <-> C; D o-> A"),
        ("AB AC BD CD", "A o-o B; A o-o C; B -> D; C -> D"),
    ],
    ids=["R1", "R3", "R4, a cause", "R4, a collider", "R9"],
)
def test_what_can_be_settled_is(edges, expected):
    assert str(woulda.discover(exact_rows(dag_of(edges)), "fci", alpha=ONLY_EXACT_ZEROS)) == expected


@pytest.mark.parametrize("method", ["pc", "fci"])
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_no_test_holds_more_columns_fixed_than_the_depth(monkeypatch, capsys, method, depth):
    sizes, p_value = set(), Correlations.p_value

    def counted(self, x, y, fixed):
        sizes.add(len(fixed))
        return p_value(self, x, y, fixed)

    monkeypatch.setattr(Correlations, "p_value", counted)
    learned = woulda.discover(exact_rows(BEYOND_NEIGHBOURS), method, alpha=np.float64(ONLY_EXACT_ZEROS), depth=depth)
    assert max(sizes) == depth
    assert method == "pc" or f"at most {depth} columns" in learned.notes[-1]
    assert not capsys.readouterr().out

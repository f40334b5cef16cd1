"""Random causal diagrams for tests."""

from itertools import combinations

from hypothesis import strategies as st

from woulda.scm_core.graphs.graph import Graph


def random_graph(rng, size, density=0.45, confounding=0.25):
    names = rng.sample("ABCDEFGHIJKLMNOP", size)
    pairs = list(combinations(names, 2))
    directed = [pair for pair in pairs if rng.random() < density]
    return Graph(names, directed, [pair for pair in pairs if rng.random() < confounding])


def graphs(most=7):
    shares = st.sampled_from([0.3, 0.45, 0.6]), st.sampled_from([0.1, 0.2, 0.35])
    return st.builds(random_graph, st.randoms(use_true_random=True), st.sampled_from(range(3, most + 1)), *shares)


def split(graph, rng):
    """Three disjoint sets of nodes; only the last may be empty."""
    first, second, *rest = rng.sample(graph.nodes, len(graph.nodes))
    roles = [{first}, {second}, set(), set()]
    for name in rest:
        rng.choices(roles, [1, 1, 2, 6])[0].add(name)
    return roles[:3]

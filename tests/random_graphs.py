"""Random causal diagrams for tests, and models that have them."""

import itertools

import numpy as np
from hypothesis import strategies as st

from woulda.scm_core.graphs.graph import Graph


def random_graph(rng, size, density=0.45, confounding=0.25):
    names = rng.sample("ABCDEFGHIJKLMNOP", size)
    pairs = list(itertools.combinations(names, 2))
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


class RandomModel:
    """Binary variables with random tables, and a hidden coin for each bidirected edge."""

    def __init__(self, graph, seed, zeros=0.0):
        rng, dag = np.random.default_rng(seed), graph.to_networkx()
        self.nodes, self.axis = graph.nodes, {name: i for i, name in enumerate(dag)}
        self.tables = {}
        for name in dag:
            parents = list(dag.predecessors(name))
            p = rng.uniform(0.05, 0.95, [2] * len(parents))
            p = np.where(rng.random(p.shape) < zeros, p.round(), p)
            self.tables[name] = (np.stack([1 - p, p], axis=-1), [self.axis[v] for v in [*parents, name]])

    def joint(self, names, do=()):
        """P(names without do | do), one axis for each of `names`."""
        factors = [(np.ones(2), [self.axis[v]]) if v in do else table for v, table in self.tables.items()]
        return np.einsum(*itertools.chain(*factors), [self.axis[name] for name in names], optimize="greedy")

    def rows(self):
        cells = np.array(list(itertools.product([0, 1], repeat=len(self.nodes))))
        return dict(zip(self.nodes, cells.T, strict=True)) | {"p": self.joint(self.nodes).ravel()}

    def truth(self, formula):
        table = self.joint(formula.do + formula.given + formula.outcome, formula.do).reshape(
            -1, 2 ** len(formula.outcome)
        )
        with np.errstate(invalid="ignore"):
            return (table / table.sum(axis=1, keepdims=True)).ravel()

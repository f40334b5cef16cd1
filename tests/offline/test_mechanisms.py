"""Mechanisms against the exact laws of random models with hidden causes."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from random_graphs import graphs

from woulda.offline.mechanisms import TableLayout, factorise, informs, row_of


def law_under(graph, seed, fixed):
    """The joint law of binary variables, with an axis for each, when the `fixed` ones are set by fair coins."""
    rng = np.random.default_rng(seed)
    number = {name: place for place, name in enumerate([*graph.nodes, *sorted(graph.bidirected, key=sorted)])}
    operands = []
    for name in graph.nodes:
        causes = [*graph.parents(name), *(frozenset((name, spouse)) for spouse in graph.spouses(name))]
        table = rng.dirichlet([0.5, 0.5], (2,) * len(causes)) * 0.9 + 0.05
        operands += [np.full_like(table, 0.5) if name in fixed else table, [*map(number.get, causes), number[name]]]
    law = np.einsum(*operands, range(len(graph.nodes)), optimize=True)
    return law / law.sum()


def conditional(graph, law, mechanism):
    """A mechanism's table as some law has it, with an axis for every variable."""
    others = tuple(axis for axis, name in enumerate(graph.nodes) if name not in (*mechanism.given, mechanism.variable))
    margin = law.sum(axis=others, keepdims=True)
    return margin / margin.sum(axis=graph.nodes.index(mechanism.variable), keepdims=True)


@given(graphs(most=5), st.integers(0, 2**32 - 1))
def test_any_row_that_informs_a_mechanism_gives_the_factor_of_every_arm_that_has_it(graph, seed):
    *levers, reward = graph.nodes
    families = [each for size in range(3) for each in itertools.combinations(levers, size)]
    laws = {fixed: law_under(graph, seed, fixed) for fixed in families}
    for fixed, law in laws.items():
        factors = factorise(graph, [reward], fixed)
        product = np.ones((1,) * len(graph.nodes))
        for each in factors:
            table = conditional(graph, law, each)
            product = product * table
            assert informs(graph, fixed, each)
            for other in filter(lambda other: informs(graph, other, each), families):
                assert np.allclose(conditional(graph, laws[other], each), table)
        kept = {*fixed, *(each.variable for each in factors)}
        margin = law.sum(axis=tuple(axis for axis, name in enumerate(graph.nodes) if name not in kept), keepdims=True)
        assert np.allclose(product, margin * 2 ** len(fixed))


@given(graphs(most=5), st.integers(0, 2**32 - 1))
def test_each_row_of_each_table_has_a_place_of_its_own(graph, seed):
    rng = np.random.default_rng(seed)
    sizes = {name: int(rng.integers(2, 4)) for name in graph.nodes}
    factors = factorise(graph, graph.nodes)
    layout = TableLayout.of(factors, sizes)
    codes = np.array([rng.integers(size, size=1) for size in sizes.values()])
    for table, each in enumerate(factors):
        given = [codes[graph.nodes.index(name), 0] for name in each.given]
        place = np.ravel_multi_index([*given, 0], [sizes[name] for name in (*each.given, each.variable)])
        assert row_of.py_func(layout, table, codes, 0) == layout.starts[table] + place

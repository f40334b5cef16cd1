"""The graph of one step, beside the model written out over many."""

import random
from itertools import combinations, product

import networkx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import woulda
from woulda import SCM, Graph, Problem, WouldaError

STEPS = 12


def random_model(rng, with_initial_causes):
    """A model of sums, with each variable's parents now, one step earlier, and under `initial`."""
    names = rng.sample("ABCDEF", rng.randint(3, 6))
    now = {name: [other for other in names[:place] if rng.random() < 0.25] for place, name in enumerate(names)}
    before = {name: [other for other in names if rng.random() < 0.2] for name in names}
    order = rng.sample([*names, "helper"], len(names) + 1)
    density = 0.2 if with_initial_causes else 0
    first = {name: [other for other in order[:place] if rng.random() < density] for place, name in enumerate(order)}
    if with_initial_causes and rng.random() < 0.4:
        first["require"] = rng.sample(order, 2)

    def total(terms):
        return " + ".join([*terms, "normal(0, 1)"])

    scm = SCM(
        equations={name: total(now[name] + [f"prev({other})" for other in before[name]]) for name in names},
        initial={name: total(first[name]) + (" > 0" if name == "require" else "") for name in first},
        hidden=[name for name in names[:-1] if rng.random() < 0.3],
    )
    return scm, now, before, first


def written_out(now, before, first):
    """The graph of all steps, whose nodes are (name, step). The step of `initial` is -1."""
    dag = networkx.DiGraph()
    dag.add_nodes_from([(name, -1) for name in first] + [(name, step) for name in now for step in range(STEPS)])
    dag.add_edges_from(((parent, -1), (name, -1)) for name in first for parent in first[name])
    for step in range(STEPS):
        dag.add_edges_from(((parent, step), (name, step)) for name in now for parent in now[name])
        dag.add_edges_from(((parent, step - 1), (name, step)) for name in now for parent in before[name])
    return dag


def at(step, node):
    return (node[5:-1], step - 1) if node.startswith("prev(") else (node, step)


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_what_one_step_calls_independent_is_independent_at_every_step(seed):
    rng = random.Random(seed)
    scm, now, before, first = random_model(rng, with_initial_causes=True)
    graph, dag = scm.graph, written_out(now, before, first)
    selected = {("require", -1)} & set(dag)
    for a, b in combinations(graph.nodes, 2):
        condition = [node for node in graph.nodes if node not in (a, b) and rng.random() < 0.3]
        if graph.d_separated(a, b, condition):
            for step in (0, 1, 2, 3, STEPS - 1):
                held = selected | {at(step, node) for node in condition}
                assert networkx.is_d_separator(dag, {at(step, a)}, {at(step, b)}, held), (a, b, condition, step)


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_one_step_has_just_the_edges_that_some_step_has(seed):
    scm, now, before, first = random_model(random.Random(seed), with_initial_causes=False)
    dag, directed, bidirected = written_out(now, before, first), set(), set()
    for step in range(STEPS):
        shown = {at(step, node): node for node in scm.graph.nodes}
        through_hidden = dag.edge_subgraph(edge for edge in dag.edges if edge[0] not in shown)
        causes = {node: networkx.ancestors(through_hidden, node) if node in through_hidden else set() for node in shown}
        for a, b in combinations(shown, 2):
            if causes[a] & causes[b]:
                bidirected.add(frozenset((shown[a], shown[b])))
            for tail, head in ((a, b), (b, a)):
                if set(dag.successors(tail)) & (causes[head] | {head}):
                    directed.add((shown[tail], shown[head]))
    assert scm.graph.directed >= directed and scm.graph.bidirected >= bidirected
    if len(scm.hidden) <= 1:  # A chain of hidden variables also shows what it does several steps later.
        assert (scm.graph.directed, scm.graph.bidirected) == (directed, bidirected)


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_a_hidden_cause_of_two_steps_shows_however_far_apart_they_are(seed):
    scm, now, before, first = random_model(random.Random(seed), with_initial_causes=False)
    dag = written_out(now, before, first)
    dag.remove_edges_from([edge for edge in dag.edges if edge[0][0] in scm.observed])
    for a, b, step in product(scm.observed, scm.observed, range(5, STEPS)):
        if networkx.ancestors(dag, (a, 4)) & networkx.ancestors(dag, (b, step)):
            assert {f"prev({a})", b} in scm.graph.bidirected


def test_a_lasting_hidden_cause_links_the_two_treatments():
    regime = Problem.load("treatment-regime")
    assert not regime.graph.d_separated("prev(X)", "X", given="prev(S)")
    assert frozenset({"prev(X)", "X"}) in regime.graph.bidirected


def test_an_earlier_action_acts_through_a_hidden_state():
    scm = SCM(equations={"X": "bernoulli(0.5)", "H": "X", "Y": "prev(H)"}, initial={"H": "0"}, hidden=["H"])
    assert scm.graph == Graph.parse("prev(X) -> Y; X")


def test_an_action_that_is_confounded_with_a_later_reward_is_not_evaluated_as_if_it_were_not():
    equations = {"X": "bernoulli(0.1 + 0.8 * U)", "Y": "prev(U)"}
    scm = SCM(noise={"U": "bernoulli(0.5)"}, initial={"U": "0"}, equations=equations)
    log = woulda.collect(Problem(scm, action="X", reward="Y", horizon=2), "natural", 100, seed=0)
    with pytest.raises(WouldaError, match=r"prev\(X\)"):
        woulda.evaluate(log, "always:1", graph=scm)


def test_initial_may_run_against_the_arrows_of_the_step():
    scm = SCM(initial={"B": "bernoulli(0.5)", "A": "B"}, equations={"A": "0", "B": "A", "Y": "prev(A) + prev(B)"})
    assert scm.graph == Graph.parse("A -> B; prev(A) -> prev(B) -> Y; prev(A) -> Y; prev(A) <-> prev(B)")


def test_too_many_linked_variables_are_refused():
    names = [f"V{place}" for place in range(1500)]
    equations = {name: f"prev({name}) + U" for name in names}
    scm = SCM(noise={"U": "normal(0, 1)"}, initial=dict.fromkeys(names, "0.0"), equations=equations)
    with pytest.raises(WouldaError, match="confound over"):
        scm.graph.parents("V0")

"""Graphs, each fast method beside its definition."""

import pickle
import random
from itertools import chain, combinations, pairwise
from xml.etree import ElementTree

import networkx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import graphs, random_graph, split

from woulda import Graph, WouldaError
from woulda.scm_core.graphs.drawing import lay_out

many = settings(max_examples=150)


def subsets(names):
    names = sorted(names)
    return map(frozenset, chain.from_iterable(combinations(names, size) for size in range(len(names) + 1)))


def chain_of(length):
    names = [f"V{i}" for i in range(length)]
    return Graph(names, pairwise(names))


def test_text_has_chains_comments_and_any_line_ending():
    graph = Graph.parse("unit price -> b <- prev(s)  # a remark\r\n\r\nb<->c-d;; lone")
    assert graph.directed == {("unit price", "b"), ("prev(s)", "b")}
    assert graph.bidirected == {frozenset({"b", "c-d"})}
    assert graph.nodes == ("unit price", "prev(s)", "b", "c-d", "lone")


@pytest.mark.parametrize(
    "text",
    ["a ->", "-> a", "a -- b", "a o-> b", "a o-o b", "a => b", "a --> b", "a -> b, c -> d", "a - > b", '"a', "a<->a"],
)
def test_unclear_text_is_refused(text):
    with pytest.raises(WouldaError):
        Graph.parse(text)


@many
@given(st.lists(st.text(max_size=5) | st.text('-<>;"# \\o', max_size=4), min_size=4, max_size=4, unique=True))
def test_any_names_survive_text_pickle_and_networkx(names):
    graph = Graph(names, [names[:2]], [names[1:3]])
    assert Graph.parse(str(graph)) == pickle.loads(pickle.dumps(graph)) == Graph.from_networkx(graph.to_networkx())
    assert {graph} == {Graph.parse(str(graph))}


def test_mistakes_are_named():
    with pytest.raises(WouldaError, match="cycle: b -> c -> b"):
        Graph.parse("a -> b -> c -> b; c -> d")
    graph = Graph.parse("dose -> cure")
    for ask in (graph.parents, graph.ancestors, graph.pomis, graph.project, graph.with_edges):
        with pytest.raises(WouldaError, match="Did you mean 'dose'"):
            ask("dsoe")
    with pytest.raises(WouldaError, match="two roles"):
        graph.d_separated("dose", "cure", given="dose")
    with pytest.raises(WouldaError, match="DiGraph"):
        Graph.from_networkx(networkx.path_graph(3))


@many
@given(graphs(), st.randoms(use_true_random=True))
def test_d_separation_agrees_with_networkx_and_survives_projection(graph, rng):
    a, b, condition = split(graph, rng)
    expected = networkx.is_d_separator(graph.to_networkx(), a, b, condition)
    assert graph.d_separated(a, b, condition) == expected
    assert graph.project(a | b | condition).d_separated(a, b, condition) == expected


@many
@given(graphs(), st.randoms(use_true_random=True))
def test_projecting_at_once_is_projecting_one_by_one(graph, rng):
    hidden = rng.sample(graph.nodes, rng.randrange(len(graph.nodes)))
    stepwise = graph
    for name in hidden:
        stepwise = stepwise.project(set(stepwise.nodes) - {name})
    assert graph.project(stepwise.nodes) == stepwise


def test_neither_a_mediator_nor_a_collider_may_be_adjusted_for():
    graph = Graph.parse("X -> K -> Y; X -> C <- Y")
    assert [graph.is_backdoor("X", "Y", adjust) for adjust in ([], "K", "C")] == [True, False, False]
    assert graph.backdoor("X", "Y") == frozenset()


@pytest.mark.parametrize("door", ["backdoor", "frontdoor"])
def test_a_minimal_door_is_found_whenever_one_exists(door):
    rng, sizes = random.Random(0), set()
    for _ in range(500):
        graph = random_graph(rng, rng.randint(4, 7), confounding=0.1)
        x, y = graph.nodes[rng.randrange(3)], graph.nodes[-1]
        among = {name for name in graph.nodes if name not in (x, y) and rng.random() < 0.9}
        valid = [names for names in subsets(among) if getattr(graph, f"is_{door}")(x, y, names)]
        minimal = [names for names in valid if not any(other < names for other in valid)]
        found = getattr(graph, door)(x, y, among)
        assert found in (minimal or [None])
        sizes.add(None if found is None else len(found))
    assert sizes >= {None, 0, 1, 2}


def border(graph, reward):
    """The interventional border, as Lee and Bareinboim define it."""
    graph = graph.subgraph(graph.ancestors(reward))
    territory = {reward}
    for _ in graph.nodes:
        territory |= {other for name in territory for other in graph.children(name) + graph.spouses(name)}
    return frozenset(parent for name in territory for parent in graph.parents(name)) - territory


@many
@given(graphs(), st.randoms(use_true_random=True))
def test_intervention_sets_equal_their_definitions(graph, rng):
    reward = graph.nodes[-rng.randint(1, 2)]
    manipulable = {name for name in graph.nodes if name != reward and rng.random() < 0.85}
    minimal = {names for names in subsets(manipulable) if names <= graph.cut(into=names).ancestors(reward)}
    assert graph.minimal_intervention_sets(reward, manipulable) == minimal
    seen = graph.project(manipulable | {reward})
    optimal = {names for names in subsets(manipulable) if border(seen.cut(into=names), reward) == names}
    assert graph.pomis(reward, manipulable) == optimal <= minimal


def test_published_intervention_sets():
    task = Graph.parse("S -> W -> Y; T -> X -> Y; T -> Y; Z -> X; W <-> X; Z <-> Y")
    assert task.pomis("Y") == {frozenset("ST"), frozenset("TW"), frozenset("TWX")}
    assert len(task.minimal_intervention_sets("Y")) == 18
    assert Graph.parse("X -> Z -> Y; X <-> Y").pomis("Y", manipulable="X") == {frozenset(), frozenset("X")}


def test_a_chain_of_5000_variables():
    graph = chain_of(5000)
    assert graph.pomis("V4999") == {frozenset({"V4998"})}
    assert len(graph.minimal_intervention_sets("V4999")) == 5000
    assert graph.d_separated("V0", "V4999", "V2500") and not graph.d_separated("V0", "V4999")
    assert str(graph.identify("V4999", do="V0")) == "P(V4999 | do(V0)) = P(V4999 | V0)"
    assert graph.with_edges("V0 <-> V4999").identify("V4999", do="V0").method == "front door"
    assert graph.project(["V0", "V4999"]) == Graph.parse("V0 -> V4999")


def test_enumerations_that_explode_are_refused():
    edges = [(f"X{i}", "Y") for i in range(50)]
    with pytest.raises(WouldaError, match="more than 100,000 minimal"):
        Graph((), edges).minimal_intervention_sets("Y")
    with pytest.raises(WouldaError, match="more than 1,000 POMISs"):
        Graph((), edges, edges).pomis("Y", limit=1000)
    with pytest.raises(WouldaError, match="more than 1,000 POMISs"):
        Graph((), edges, [(f"X{i}", "X49") for i in range(49)] + edges[-1:]).pomis("Y", limit=1000)


@given(graphs(most=12))
def test_nodes_do_not_overlap_and_arrows_point_right(graph):
    layout = lay_out(graph)
    assert all(abs(a - b) > 40 for a, b in combinations(layout.centres.values(), 2))
    assert all(layout.centres[a].real < layout.centres[b].real for a, b in graph.directed)
    assert layout.arrows.keys() == graph.directed and set(map(frozenset, layout.arcs)) == graph.bidirected
    assert all(np.isfinite(curve).all() for curve in (layout.arrows | layout.arcs).values())


def test_names_stay_text_in_pictures(tmp_path):
    names = ["<script>&", r"$\nonsense{$", "prev(s)"]
    graph = Graph(names, [names[:2]], [names[1:]])
    svg = ElementTree.fromstring(graph._repr_html_())
    assert ["".join(text.itertext()) for text in svg.findall("{*}text")] == names
    assert len(svg.findall("*[@stroke-dasharray]")) == 1
    assert [text.get_text() for text in graph.plot(highlight="prev(s)").texts] == names
    graph.draw(tmp_path / "graph.pdf")
    assert (tmp_path / "graph.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(WouldaError, match=r"Did you mean '\.png'"):
        graph.draw(tmp_path / "graph.pgn")


def test_a_huge_graph_shows_as_text():
    assert chain_of(400)._repr_svg_() is None
    with pytest.raises(WouldaError, match="at most 300"):
        chain_of(400).plot()


def test_a_hidden_cause_of_thousands_is_refused():
    names = [f"V{i}" for i in range(3000)]
    with pytest.raises(WouldaError, match="confound over"):
        Graph((), [("U", name) for name in names]).project(names)

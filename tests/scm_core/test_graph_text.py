"""DOT and dagitty text is read as its own program draws it, or refused."""

import networkx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import graphs

import woulda
from woulda import Graph, Problem, WouldaError

DAGITTY = """dag {
bb="0,0,1,1"
"blood pressure" [adjusted,pos="0.2,-0.3"]
E [exposure,pos="-2.2,1.6"]
D [outcome,pos="1.4,1.6"]
U [latent,pos="0,0"]
"blood pressure" -> D
E -> "blood pressure" [pos="0.1,0.9"]
U -> D
U -> E
E <-> Z.1
}"""
GRAPHVIZ = r"""/* A study. */
strict DiGraph "my study" {
    graph [rankdir=LR]; node [shape=box, fontname="A;B -> C"]
    label = <<b>a -&gt; z</b>>
    // a -> y
    subgraph cluster_0 { label="first"; a; b }
    a:e -> b:w:n [label="say \"}\"", weight=-.5][color=red]
    "c" + "d" -> "long \
name"
    # a -> x
}"""


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        (DAGITTY, "E -> blood pressure -> D; E <-> D; E <-> Z.1"),
        (GRAPHVIZ, "a -> b; cd -> long name"),
        (GRAPHVIZ.replace("\n", "\r\n"), "a -> b; cd -> long name"),
        ("\ufeffdigraph{z->x;z->y;x->y}", "z -> x -> y; z -> y"),
        ("digraph { a -> b c -> d e }", "a -> b; c -> d; e"),
        ("digraph { a, b -> c }", "a -> c; b -> c"),
        ("digraph { a -> b [dir=both style=dashed]; b -> c [dir=back] }", "a <-> b; c -> b"),
        ("digraph { a -> b [dir=both arrowtail=none]; a -> c [dir=both arrowhead=none] }", "a -> b; c -> a"),
        ("digraph { { edge [dir=both] a -> b } b -> c }", "a <-> b; b -> c"),
        ("digraph { a -> b; a -> b [dir=both] }", "a -> b; a <-> b"),
        ("strict digraph { a -> b; a -> b [dir=both] }", "a <-> b"),
        ("digraph { a -> b [style=invis]; {rank=same; a b} }", "a; b"),
        ("digraph { subgraph s {a} subgraph s {b} -> c }", "a -> c; b -> c"),
        ("digraph { subgraph s {a} edge [dir=both] subgraph s {a -> b} }", "a <-> b"),
        ('digraph { u [observed="no"]; u -> {a b}; a [observed=yes] }', "a <-> b"),
        ("digraph { a; node [latent=true]; u -> a; u -> m; node [latent=false]; m -> b }", "a <-> b"),
        ('digraph { 0 [label=age]; 1 [label="dose"]; 0 -> 1; y [label="the end"]; 1 -> y }', "age -> dose -> y"),
        ('digraph { "node" -> "{" -> prev(x) -> größe }', 'node -> "{" -> prev(x) -> größe'),
        ("dag { x -> m -> y <- z; m [u] }", "x -> y; z -> y"),
        ("dag { a -> { b -> c } {d, e} <-> a }", "a -> b -> c; a -> c; d <-> a; e <-> a"),
        ("dag { node [latent] node -> a node -> edge }", "a <-> edge"),
        ("z -> {x y}\nx -> y", "z -> x -> y; z -> y"),
        ("u [latent]; x <- u -> y", "x <-> y"),
        ("a -> b [dir=both]", "a <-> b"),
        ("unit price -> b // a note\n/* c -> d\n */ b -> e# {", "unit price -> b -> e"),
        ("graph -> dag", '"graph" -> "dag"'),
        ("mass [kg] -> x_{1} -> x[0]; time [s]", '"mass [kg]" -> "x_{1}" -> "x[0]"; "time [s]"'),
    ],
)
def test_a_text_gives_the_graph_that_it_draws(text, plain):
    assert Graph.parse(text) == Graph.parse(plain)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("graph { a -- b }", "a -- b .* undetermined"),
        ("pdag { a -> b -- c }", "b -- c .* undetermined"),
        ("digraph { edge [dir=none] a -> b }", "undetermined"),
        ("digraph { a -> b [dir=both, arrowtail=odot] }", "circle"),
        ("digraph { a -> b [dir=up] }", "dir='up'"),
        ("mag { a -> b }", "a mag stands for many"),
        ("pag { a @-> b }", "a pag stands for many"),
        ("dag { a @-> b }", "undetermined"),
        ("a @-> b", "undetermined"),
        ("a <-@ b", "undetermined"),
        ("a <-o b", "undetermined"),
        ("dag { s [selected] a -> s <- b }", "s is marked as selected"),
        ("dag { a -> u [latent] }", "only a node"),
        ("dag { u [latent=maybe] }", "true or false"),
        ("dag { a -> b, c -> d }", "comma"),
        ("digraph {\na -> b\nb -> }", "line 3.*a name"),
        ("digraph { a -> b", "the text ends"),
        ("digraph { a -> b } digraph { b -> c }", "after the graph's end"),
        ("digraph { a -> b /* }", "never ends"),
        ("digraph { a-1 -> b }", "'-' stands"),
        ("digraph { 0 [label=a]; a -> 0 }", "label of another"),
        ("digraph { a -> b -> a }", "cycle"),
        ("dagitty('dag { a -> b }')", "out of place"),
        ("unit price -> {a b}", "name with spaces"),
        ("u [u]; u -> a; u -> b", "a name or a mark"),
        ("[a][b|a]", "line 1"),
        ("y ~ x + z", "out of place"),
        ("x -> y  y -> z", "parts two edges"),
        ("a -> b /* c", "out of place"),
        pytest.param("{" * 5000, "nested over", id="deep"),
        pytest.param("{NAMES} -> {NAMES}".replace("NAMES", " ".join(map(str, range(1001)))), "edges", id="wide"),
    ],
)
def test_what_has_no_one_meaning_is_refused_by_its_cause(text, cause):
    with pytest.raises(WouldaError, match=cause):
        Graph.parse(text)


@given(graphs())
def test_what_networkx_and_pydot_write_is_read_back(graph):
    pytest.importorskip("pydot")
    assert Graph.parse(networkx.nx_pydot.to_pydot(graph.to_networkx()).to_string()) == graph


PIECES = [*"{}[]/*@~-_^ o", "//", "/*", "[u]", "[latent]", "dag", "digraph", "x"]


@settings(max_examples=300)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), min_size=4, max_size=4, unique=True))
def test_names_that_look_like_syntax_survive_text(names):
    graph = Graph(names, [names[:2]], [names[1:3]])
    assert Graph.parse(str(graph)) == graph


def test_dot_is_read_wherever_a_graph_is_taken(tmp_path):
    text = "dag { U [latent] U -> {X Y} X -> Y }"
    (tmp_path / "casino.dot").write_text(text)
    assert Problem.load("no-confounding", graph=text).graph == Graph.parse("X -> Y; X <-> Y")
    assert Graph.parse("X; Y; Z").with_edges([text, "digraph { Y -> Z }"]) == Graph.parse("X -> Y -> Z; X <-> Y")
    with pytest.raises(WouldaError, match="both latent and in the graph"):
        Graph.parse("U; X; Y").with_edges(text)
    log = woulda.collect("greedy-casino", "natural", 200, seed=0)
    with pytest.raises(WouldaError, match="bounds"):
        woulda.evaluate(log, "always:1", graph=tmp_path / "casino.dot")
    with pytest.raises(WouldaError, match="Hidden causes link 'X'"):
        woulda.fit(log, text)

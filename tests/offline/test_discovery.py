"""Discovery: known graphs are found, unknown directions stay unknown, and distances match gadjid's."""

import itertools
import json
import random

import numpy as np
import polars as pl
import pytest
from random_graphs import random_graph

import woulda
from woulda.errors import WouldaError
from woulda.offline.discovery import LearnedGraph, discover, sample, work
from woulda.offline.discovery.ges import Ges
from woulda.offline.discovery.learned import Edge
from woulda.offline.discovery.sample import ContingencyTables, Correlations
from woulda.scm_core.graphs.graph import Graph

TRUTH = "Z -> X -> Y; Z -> W -> Y; Z -> Y"


def coins(rows=4000):
    uniform = np.random.default_rng(0).random((4, rows))
    z = uniform[0] < 0.3
    x, w = uniform[1] < 0.2 + 0.6 * z, uniform[2] < 0.1 + 0.8 * z
    return pl.DataFrame({"Z": z, "X": x, "W": w, "Y": uniform[3] < 0.1 + 0.4 * x + 0.2 * w + 0.2 * z}).cast(int)


def linear(noise):
    a, b, c, d = noise
    return {"A": a, "B": 1000 * (a + b), "C": c, "D": a + b + c + d}


@pytest.mark.parametrize(("method", "orders"), [("pc", 24), ("fci", 24), ("ges", 2)])
def test_the_order_of_the_columns_does_not_matter(method, orders):
    table = coins()
    found = {discover(table.select(order), method) for order in list(itertools.permutations("ZXWY"))[:: 24 // orders]}
    assert len(found) == 1
    distances = found.pop().compare(TRUTH)
    assert distances["missing"] == distances["extra"] == distances["wrong"] == 0


@pytest.mark.parametrize("method", ["pc", "ges", "lingam"])
def test_normal_noise_leaves_a_direction_open(method):
    learned = discover(linear(np.random.default_rng(0).normal(size=(4, 2000))), method)
    assert str(learned) == "A -- B; B -> D; C -> D"
    assert {str(learned.guess(seed).subgraph(["A", "B"])) for seed in range(20)} == {"A -> B", "B -> A"}


def test_uniform_noise_settles_it():
    assert str(discover(linear(np.random.default_rng(0).random((4, 2000))), "lingam")) == "A -> B; B -> D; C -> D"


def test_additive_noise_directs_a_curve_but_not_a_line():
    cause, noise = np.random.default_rng(0).normal(size=(2, 200))
    assert str(discover({"Z": cause, "A": 2 * cause**2 + noise}, "anm")) == "Z -> A"
    assert str(discover({"Z": cause, "A": cause + noise}, "anm")) == "A -- Z"


def test_fci_finds_a_hidden_cause_and_pc_does_not_take_sides():
    a, d, hidden, *noise = np.random.default_rng(0).normal(size=(5, 2000))
    table = {"A": a, "B": a + hidden + noise[0], "C": d + hidden + noise[1], "D": d}
    assert str(discover(table, "fci")) == "A o-> B; B <-> C; D o-> C"
    assert str(discover(table, "pc")) == "A -> B; B -- C; D -> C"


@pytest.mark.filterwarnings("ignore:numpy.core")
def test_distances_equal_gadjids():
    gadjid = pytest.importorskip("gadjid")
    pytest.importorskip("causallearn")
    from causallearn.graph.Dag import Dag
    from causallearn.graph.GraphNode import GraphNode
    from causallearn.utils.DAG2CPDAG import dag2cpdag

    rng = random.Random(0)
    for trial in range(60):
        true, guess = (np.triu(np.random.default_rng(2 * trial + i).random((6, 6)) < 0.4, 1) for i in range(2))
        order = rng.sample(range(6), 6)
        true, guess = true.astype(np.int8), guess[order][:, order].astype(np.int8, order="C")
        if trial % 2:
            dag = Dag([GraphNode(name) for name in "ABCDEF"])
            for i, j in np.argwhere(guess):
                dag.add_directed_edge(dag.nodes[i], dag.nodes[j])
            marks = dag2cpdag(dag).graph
            guess[(guess == 1) & (marks == marks.T)] = 2
        edges = [Edge("ABCDEF"[i], ["->", "--"][guess[i, j] - 1], "ABCDEF"[j]) for i, j in np.argwhere(guess)]
        truth = Graph([*"ABCDEF"], [("ABCDEF"[i], "ABCDEF"[j]) for i, j in np.argwhere(true)])
        distances = LearnedGraph(tuple("ABCDEF"), tuple(edges)).compare(truth)
        assert distances["shd"] == gadjid.shd(true, guess)[1]
        assert distances["sid"] == gadjid.parent_aid(true, guess, edge_direction="from row to column")[1]


def test_an_overlooked_confounder_counts_as_a_wrong_effect():
    assert LearnedGraph(("X", "Y"), (Edge("X", "->", "Y"),)).compare("X -> Y; X <-> Y")["sid"] == 1


def test_a_guess_adds_no_collider():
    def colliders(graph):
        pairs = [(a, b, c) for c in graph.nodes for a, b in itertools.permutations(graph.parents(c), 2)]
        return {(a, b, c) for a, b, c in pairs if not {(a, b), (b, a)} & graph.directed}

    for seed in range(50):
        graph = random_graph(random.Random(seed), 6, confounding=0)
        fixed = {(a, c) for a, _, c in colliders(graph)}
        edges = tuple(Edge(a, "->" if (a, b) in fixed else "--", b) for a, b in graph.directed)
        assert colliders(LearnedGraph(graph.nodes, edges).guess(seed)) == colliders(graph)


NUMBERS = np.random.default_rng(0).normal(size=100)


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        (np.ones(100), {}, "'B' never varies"),
        (2 * NUMBERS, {}, "'A', 'B' is a linear function"),
        ([None, *NUMBERS[1:]], {}, "row 1 .* 'B' is empty"),
        (["lost", *map(str, NUMBERS[1:])], {}, "row 1 .* holds 'lost'"),
        ([f"id{i}" for i in range(100)], {}, "100 labels"),
        (["a", "b", "c", "d"] * 25, {}, "'B' holds labels"),
        (NUMBERS**2, {"method": "pcc"}, "Did you mean 'pc'"),
        (NUMBERS**2, {"test": "chisq"}, "into bins"),
        (NUMBERS**2, {"columns": ["A", "C"]}, "no column 'C'"),
        (NUMBERS**2, {"alpha": 5}, "between 0 and 1"),
        (NUMBERS**2, {"alpha": "0.05"}, "between 0 and 1"),
    ],
)
def test_bad_input_is_refused(column, options, message):
    with pytest.raises(WouldaError, match=message):
        discover({"A": NUMBERS, "B": column}, **options)


def test_the_command_prints_compares_and_draws(cli, tmp_path):
    coins().write_csv(tmp_path / "rows.csv", separator=";", include_bom=True)
    ran = cli(
        "discover", tmp_path / "rows.csv", "--method", "fci", "--truth", TRUTH, "--json", "-o", tmp_path / "g.svg"
    )
    found = json.loads(ran.out)
    assert len(found["edges"]) == 5 and found["distances"]["wrong"] == 0
    assert (tmp_path / "g.svg").read_text().startswith("<svg")
    assert "X -> Y" in cli("discover", tmp_path / "rows.csv").out
    (tmp_path / "truth.dot").write_text("digraph { Z -> {X W Y}; {X W} -> Y }")
    assert "0 missing, 0 extra" in cli("discover", tmp_path / "rows.csv", "--truth", tmp_path / "truth.dot").out
    assert "'W' must be both" in cli("discover", tmp_path / "rows.csv", "--truth", "Z -> X -> Y").err


def test_the_study_ranks_the_true_graph_above_none_and_counts_lost_arms():
    from woulda.experiments.studies.learned_graph import study

    summary = study(runs=2, steps=1000)["summary"]
    true, none = summary.filter(graph="true"), summary.filter(graph="none")
    assert (true["regret"] < none["regret"]).all() and true["keeps_best"].min() == 1
    assert true["arms"].to_list() == [4, 12] and none["arms"].to_list() == [243, 243]
    assert summary.filter(rows=100)["keeps_best"].mean() < 0.5


@pytest.mark.parametrize(("rows", "values"), [(2000, 3), (60, 6)])
def test_the_tests_and_the_score_agree_with_causal_learns(rows, values):
    pytest.importorskip("causallearn")
    from causallearn.score.LocalScoreFunction import local_score_BDeu
    from causallearn.utils.cit import CIT

    numbers = np.random.default_rng(0).normal(size=(rows, 6)) @ (np.eye(6) + 0.05)
    numbers = (numbers - numbers.mean(axis=0)) / numbers.std(axis=0)
    codes = numbers.argsort(axis=0).argsort(axis=0) * values // rows
    counts = ContingencyTables(codes)
    for given in ([], [2], [2, 3], [2, 3, 4, 5]):
        assert counts.p_value(0, 1, given) == pytest.approx(CIT(codes, "chisq")(0, 1, given))
        assert Correlations(numbers).p_value(0, 1, given) == pytest.approx(CIT(numbers, "fisherz")(0, 1, given))
        gain = local_score_BDeu(codes, 0, given) - local_score_BDeu(codes, 0, [])
        assert counts.score(0, given) - counts.score(0, []) == pytest.approx(gain)


def test_ges_finds_the_edge_between_two_discrete_columns():
    assert str(discover(coins(), "ges", columns=["Z", "W"])) == "W -- Z"


@pytest.mark.filterwarnings("ignore")
def test_ges_ends_where_causal_learns_does():
    pytest.importorskip("causallearn")
    from causallearn.search.ScoreBased.GES import ges

    deletions = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        weights = np.triu(rng.uniform(0.3, 1, (7, 7)) * (rng.random((7, 7)) < 0.5), 1)
        rows = rng.normal(size=(2000, 7)) @ np.linalg.inv(np.eye(7) - weights)
        theirs = ges(rows, "local_score_BIC")
        ours = Ges(7, Correlations(rows - rows.mean(axis=0)).score, work.Work()).run()
        np.testing.assert_array_equal(ours, theirs["G"].graph)
        deletions += len(theirs["update2"])
    assert deletions > 10


@pytest.mark.parametrize(
    ("module", "budget", "size"), [(work, "MAX_OPERATIONS", 7000), (sample, "MAX_TABLE_NUMBERS", 42)]
)
def test_a_search_past_a_limit_is_refused(monkeypatch, module, budget, size):
    monkeypatch.setattr(module, budget, size)
    with pytest.raises(WouldaError, match=r"over 7 .*ower the depth"):
        discover(coins())


@pytest.mark.parametrize("policy", ["natural", "uniform", "bernoulli(0.7)"])
def test_a_collected_log_and_its_table_are_searched_without_their_own_columns(policy):
    scm = woulda.SCM(equations={"Z": "bernoulli(0.5)", "X": "bernoulli(0.5)", "Y": "bernoulli(0.1 + 0.4 * (X + Z))"})
    log = woulda.collect(woulda.Problem(scm, action="X", reward="Y", observe="Z"), policy, 2000, seed=0)
    assert repr(woulda.discover(log)) == repr(woulda.discover(log.table)) == "X -> Y; Z -> Y"

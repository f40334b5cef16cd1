"""Identified formulas, beside the true effects of models with hidden confounders."""

import itertools
import pickle
import random
from collections import Counter

import networkx
import numpy as np
import pandas as pd
import polars as pl
import pytest
from random_graphs import RandomModel, random_graph, split

from woulda import SCM, Graph, WouldaError
from woulda.scm_core.graphs.identification import NotIdentifiable

FRONT_DOOR = Graph.parse("X -> K -> Y; X <-> Y")
NAPKIN = Graph.parse("W -> Z -> X -> Y; W <-> X; W <-> Y")


def assert_is_hedge(graph, outer, inner, do):
    for part in (outer, inner):
        arcs = networkx.Graph(map(tuple, graph.subgraph(part).bidirected))
        arcs.add_nodes_from(part)
        assert networkx.is_connected(arcs)
    assert graph.subgraph(outer).ancestors(inner) == outer
    assert outer & do and not inner & do


@pytest.mark.parametrize("zeros", [0.0, 0.3])
def test_formulas_equal_the_true_effect_and_refusals_show_a_hedge(zeros):
    """With impossible events a value may be undetermined, but is never wrong."""
    rng, seen = random.Random(1), Counter()
    for seed in range(450):
        graph = random_graph(rng, rng.randint(4, 7), density=0.15, confounding=0.3)
        spine = {pair for pair in itertools.pairwise(graph.nodes) if rng.random() < 0.9}
        directed = graph.directed | spine  # bows, which are never identifiable, are left out on most seeds
        graph = Graph(graph.nodes, directed, graph.bidirected - set(map(frozenset, directed if seed % 4 else ())))
        outcome, do, given = split(graph, rng)
        if seed % 3:
            outcome, do, given = {graph.nodes[-1]}, {rng.choice(graph.nodes[:-1])}, set()
        try:
            formula = graph.identify(outcome, do, given)
        except NotIdentifiable as error:
            seen["hedge"] += 1
            if not given:
                assert_is_hedge(graph, *error.hedge, do)
            continue
        model = RandomModel(graph, seed, zeros)
        found, truth = formula.table(model.rows(), weight="p")["probability"].to_numpy(), model.truth(formula)
        known = ~np.isnan(found + truth) if zeros else slice(None)
        np.testing.assert_allclose(found[known], truth[known], atol=1e-12, err_msg=f"{graph}: {formula}")
        seen[formula.method] += 1
    assert min(seen[method] for method in ("hedge", "back door", "front door", "do-calculus", "no effect")) >= 15, seen


def test_the_napkin_needs_a_ratio():
    formula, model = NAPKIN.identify("Y", do="X"), RandomModel(NAPKIN, 0)
    assert "/" in str(formula) and r"\frac" in formula.latex
    assert formula.mean(model.rows(), {"X": 1}, "p") == pytest.approx(model.truth(formula)[3])


def front_door_rows():
    def coin(value, p):
        return p if value else 1 - p

    cells = itertools.product([0, 1], repeat=4)
    rows = [
        (x, k, y, 0.5 * coin(x, 0.2 + 0.6 * u) * coin(k, 0.1 + 0.8 * x) * coin(y, 0.1 + 0.5 * k + 0.3 * u))
        for u, x, k, y in cells
    ]
    return pl.DataFrame(rows, ["X", "K", "Y", "p"], orient="row")


def test_the_front_door_sees_past_a_hidden_confounder():
    rows, at = front_door_rows(), {"X": 1, "Y": 1}
    assert FRONT_DOOR.identify("Y", do="X").probability(rows, at, weight="p") == pytest.approx(0.7)
    assert FRONT_DOOR.identify("Y", do=(), given="X").probability(rows, at, weight="p") == pytest.approx(0.79)


def test_a_model_gives_only_its_observed_distribution():
    equations = {
        "X": "bernoulli(0.2 + 0.6 * U)",
        "K": "bernoulli(0.1 + 0.8 * X)",
        "Y": "bernoulli(0.1 + 0.5 * K + 0.3 * U)",
    }
    scm = SCM(noise={"U": "bernoulli(0.5)"}, equations=equations)
    assert scm.graph.identify("Y", do="X").mean(scm, {"X": 1}) == pytest.approx(0.7)
    assert Graph.parse("X -> Y").identify("Y", do="X").mean(scm, {"X": 1}) == pytest.approx(0.79)
    with pytest.raises(WouldaError, match="'U', which is not observed"):
        Graph.parse("X <- U -> Y; X -> Y").identify("Y", do="X").table(scm)


def test_every_kind_of_table_gives_the_same_answer(tmp_path):
    rows = front_door_rows().with_columns(X=pl.col("X").replace_strict([0, 1], ["no", "yes"]), Y=pl.col("Y") == 1)
    columns = rows.to_dict(as_series=False)
    tables = [rows, rows.lazy(), columns, pd.DataFrame(columns), pd.DataFrame(columns).astype({"X": "category"})]
    tables += [rows.cast({"X": kind}) for kind in (pl.Categorical, pl.Enum(["yes", "unused", "no"]))]
    rows.write_csv(tmp_path / "rows.csv")
    tables += [tmp_path / "rows.csv", {name: np.array(cells, object) for name, cells in columns.items()}]
    formula = pickle.loads(pickle.dumps(FRONT_DOOR.identify("Y", do="X")))
    assert [formula.mean(table, {"X": "yes"}, "p") for table in tables] == pytest.approx([0.7] * len(tables))


def test_a_stratum_that_was_never_treated_is_not_made_up():
    formula = Graph.parse("X <- Z -> Y; X -> Y").identify("Y", do="X")
    rows = {"Z": [0, 0, 1], "X": [0, 1, 0], "Y": [0, 1, 1]}
    assert formula.mean(rows, {"X": 0}) == pytest.approx(1 / 3)
    with pytest.raises(WouldaError, match="never occurs, such as X=1, Z=1"):
        formula.mean(rows, {"X": 1})
    assert formula.table(rows)["probability"].null_count() == 2


@pytest.mark.parametrize(
    ("rows", "weight", "message"),
    [
        ({"x": [0], "Y": [0]}, None, "'X', which has no column. Did you mean 'x'"),
        ({"X": [0, None], "Y": [0, 1]}, None, "'X' is empty in row 2"),
        (pd.DataFrame({"X": [0, 1], "Y": [0, np.nan]}), None, "'Y' is empty in row 2"),
        (pd.DataFrame({"X": ["a", None], "Y": [0, 1]}), None, "'X' is empty in row 2"),
        ({"X": [0, 1], "Y": [0, 1]}, [1, -1], "weight in row 2"),
        ({"X": [0, 1], "Y": [0, 1]}, [1], "1 weights for 2 rows"),
        ({"X": [], "Y": []}, None, "no rows"),
        ({"X": [0, 1], "Y": [0]}, None, "same number"),
        ({"X": [1], "Y": [0]}, None, "X=0 is never observed"),
        ({"X": np.arange(5000), "Y": np.arange(5000)}, None, "into bins"),
    ],
)
def test_bad_tables_are_refused(rows, weight, message):
    with pytest.raises(WouldaError, match=message):
        Graph.parse("X -> Y").identify("Y", do="X").mean(rows, {"X": 0}, weight)


def test_the_refusal_names_the_effect_and_the_hedge():
    with pytest.raises(WouldaError, match=r"P\(Y \| do\(X\)\) is not identifiable.*link 'X', 'Y'"):
        Graph.parse("Z -> X -> Y; X <-> Y").identify("Y", do="X")


def test_conditioning_can_make_or_break_identification():
    """Figure 1 of Shpitser and Pearl (2006)."""
    assert Graph.parse("X -> Z -> Y; X <-> Z").identify("Y", do="X", given="Z")
    with pytest.raises(NotIdentifiable):
        Graph.parse("X -> Z <- Y; X <-> Z").identify("Y", do="X", given="Z")


def test_names_stay_text_in_latex():
    latex = Graph((), [(r"\input{a}$", "b_1")]).identify("b_1", do=r"\input{a}$").latex
    assert r"\input" not in latex and r"\mathit{b\_1}" in latex and r"\$" in latex


def test_the_general_algorithm_on_a_long_chain():
    names = ["Y", *(f"V{i}" for i in range(1, 2000))]
    graph = Graph.parse(f"{NAPKIN}; {' -> '.join(names)}")
    rows = RandomModel(NAPKIN, 0).rows()
    formula = graph.identify(names[-1], do="X")
    expected = NAPKIN.identify("Y", do="X").mean(rows, {"X": 1}, "p")
    assert formula.mean(rows | dict.fromkeys(names, rows["Y"]), {"X": 1}, "p") == pytest.approx(expected)

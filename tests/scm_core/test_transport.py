"""Transported formulas, beside the true effects in targets whose sources really differ."""

import copy
import itertools
import random
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import RandomModel, graphs, random_graph, split

from woulda import SCM, Graph, SelectionDiagram, WouldaError
from woulda.scm_core.graphs.identification import NotIdentifiable

TRIAL = SelectionDiagram("W -> Y <- X; X <-> Y", {"trial": {"differs": "W", "do": "X"}})
CLINIC = SCM(
    constants={"old": 0.8},
    noise={"U": "bernoulli(0.5)"},
    equations={
        "W": "bernoulli(old)",
        "X": "(1 - U) ^ bernoulli(0.1)",
        "Y": "bernoulli(0.2 + 0.3 * (X == W) + 0.4 * U)",
    },
)


def random_sources(graph, rng, partial):
    def some(share):
        return [name for name in graph.nodes if rng.random() < share]

    sources = {f"s{k}": {"differs": some(0.25), "do": some(0.25)} for k in range(rng.randint(1, 3))}
    if partial:
        sources = {name: keys | {"measured": some(0.85)} for name, keys in sources.items()}
        sources["target"] = {"measured": some(rng.choice([0, 0.5, 0.85]))}
    return sources


def rows_of(target, keys, rng):
    """The exact distribution of a source, with new tables for what differs and uneven coins for what is randomised."""
    model = copy.copy(target)
    model.tables = dict(target.tables)
    for name in keys.get("differs", ()):
        table, axes = model.tables[name]
        p = np.random.default_rng(rng.getrandbits(32)).uniform(0.05, 0.95, table.shape[:-1])
        model.tables[name] = np.stack([1 - p, p], axis=-1), axes
    for name in keys.get("do", ()):
        p = rng.uniform(0.2, 0.8)
        model.tables[name] = np.array([1 - p, p]), [model.axis[name]]
    shown = {*keys.get("measured", target.nodes), *keys.get("do", ()), "p"}
    return {name: column for name, column in model.rows().items() if name in shown}


def check(graph, sources, question, rng):
    """How a question was answered, once its answer has proved right."""
    try:
        formula = SelectionDiagram(graph, sources).identify(*question)
    except NotIdentifiable:
        return "refused"
    target = RandomModel(graph, rng.getrandbits(32))
    data = {name: rows_of(target, keys, rng) for name, keys in ({"target": {}} | sources).items()}
    table = formula.table({name: data[name] for name in formula.sources}, weight="p")
    truth = target.truth(formula)
    every = list(itertools.product([0, 1], repeat=len(formula.do + formula.given + formula.outcome)))
    cases = pl.DataFrame(every, formula.do + formula.given + formula.outcome, orient="row")
    found = cases.join(table, on=table.columns[:-1], maintain_order="left")["probability"]
    np.testing.assert_allclose(found, truth, atol=1e-12, err_msg=f"{graph}, {sources}: {formula}")
    return formula.method if len(formula.sources) == 1 else f"{formula.method}, fused"


@settings(max_examples=150, deadline=None, derandomize=True)
@given(graphs(6), st.randoms(use_true_random=True), st.booleans())
def test_a_transported_formula_equals_the_true_effect(graph, rng, partial):
    check(graph, random_sources(graph, rng, partial), split(graph, rng), rng)


def test_every_method_is_right_where_the_target_alone_is_not_enough():
    rng, seen = random.Random(0), Counter()
    for case in range(400):
        graph = random_graph(rng, rng.randint(3, 6), density=0.5, confounding=0.25)
        treatment, outcome = rng.choice(graph.nodes[:-1]), graph.nodes[-1]
        graph = graph.with_edges([f"{treatment} -> {outcome}", f"{treatment} <-> {outcome}"])
        sources = random_sources(graph, rng, partial=case % 2)
        sources["s0"]["do"] = [treatment, *sources["s0"]["do"][: case % 3]]
        seen[check(graph, sources, (outcome, treatment), rng)] += 1
    assert min(seen[each] for each in ("refused", "transport formula, fused", "do-calculus, fused")) >= 15, seen


@settings(max_examples=100, deadline=None, derandomize=True)
@given(graphs(), st.randoms(use_true_random=True))
def test_with_no_sources_it_is_plain_identification_and_sources_never_hurt(graph, rng):
    question = split(graph, rng)
    try:
        plain = graph.identify(*question)
    except NotIdentifiable:
        with pytest.raises(NotIdentifiable, match="In 'target', hidden causes link"):
            SelectionDiagram(graph, {}).identify(*question)
        return
    assert str(SelectionDiagram(graph, {}).identify(*question)).replace("P*", "P") == str(plain)
    assert SelectionDiagram(graph, random_sources(graph, rng, partial=False)).identify(*question)


def test_the_trial_and_the_targets_logs_both_mislead_and_the_formula_does_not():
    formula = TRIAL.identify("Y", do="X")
    models = {"target": CLINIC, "trial": CLINIC.with_constants(old=0.2)}
    assert [formula.mean(models, {"X": x}) for x in (0, 1)] == pytest.approx([0.46, 0.64])
    tables = {
        "target": CLINIC.sample(20_000, 0).select("W"),
        "trial": models["trial"].do(X="bernoulli(0.3)").sample(20_000, 1),
    }
    assert [formula.mean(tables, {"X": x}) for x in (0, 1)] == pytest.approx([0.46, 0.64], abs=0.03)
    assert formula.latex == r"P^*(Y \mid \mathrm{do}(X)) = \sum_{W} P_{\mathit{trial}}(Y \mid \mathrm{do}(X), W) P^*(W)"


@pytest.mark.parametrize(
    ("graph", "sources", "written"),
    [
        ("X -> Y; X <-> Y; X -> Z", {"a": {"differs": "Z", "do": "X"}}, "P_a(Y | do(X))"),
        ("Z -> X -> Y; Z <-> X; Z <-> Y", {"a": {"differs": [], "do": "Z"}}, "P_a(Y | X)"),
        (
            "X -> M -> Y; X <-> M; X <-> Y",
            {"a": {"differs": "Y", "do": "X"}, "b": {"differs": "M", "do": "M"}, "target": {"measured": []}},
            "sum_{M} P_a(M | do(X)) P_b(Y | do(M))",
        ),
        (
            "X -> M -> Y; X <-> Y",
            {"a": {"differs": "M", "do": "X"}, "target": {"measured": ["X", "M"]}},
            "sum_{M} P*(M | X) P_a(Y | M)",
        ),
    ],
)
def test_textbook_formulas(graph, sources, written):
    assert str(SelectionDiagram(graph, sources).identify("Y", "X")) == f"P*(Y | do(X)) = {written}"


def test_a_refusal_says_why_each_source_fails():
    sources = {
        "a": {"differs": "Y", "do": "X"},
        "b": {"differs": [], "do": "Y"},
        "c": {"differs": [], "do": "X", "measured": []},
    }
    with pytest.raises(NotIdentifiable) as caught:
        SelectionDiagram("X -> Y; X <-> Y", sources).identify("Y", "X")
    for part in ("of 'Y'", "'target', hidden", "'a', 'Y' may differ", "'b', 'Y' was random", "'c', 'Y' was not"):
        assert part in str(caught.value)


def test_values_are_matched_across_sources_and_a_missing_stratum_is_refused():
    formula = TRIAL.identify("Y", do="X")
    trial = {"W": ["old", "young", "young"], "X": [1, 1, 1], "Y": [1, 0, 1]}
    assert formula.mean({"trial": trial, "target": {"W": ["young"]}}, {"X": 1}) == 0.5
    counted = {"trial": trial, "target": {"W": ["young", "old"], "n": [1, 3]}}
    assert formula.mean(counted, {"X": 1}, weight={"target": "n"}) == 0.875
    with pytest.raises(WouldaError, match="W='child' in 'trial'"):
        formula.mean({"trial": trial, "target": {"W": ["child", "old"]}}, {"X": 1})
    for data, message in [
        (trial, "for each source"),
        ({"trial": trial, "target": {"W": [0]}}, "Code it alike"),
        ({"trial": trial, "target": {"V": [0]}}, "Source 'target': The formula needs 'W'"),
        ({"trial": trial, "target": trial, "trail": trial}, "no source 'trail'"),
    ]:
        with pytest.raises(WouldaError, match=message):
            formula.mean(data, {"X": 1})


def test_a_model_with_labels_is_randomised():
    model = SCM(noise={"U": "bernoulli(0.5)"}, equations={"X": "'a' if U else 'b'", "Y": "U and X == 'a'"})
    formula = SelectionDiagram(model.graph, {"trial": {"differs": [], "do": "X"}}).identify("Y", "X")
    assert formula.mean({"trial": model}, {"X": "a"}) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([{"differs": "X"}], "dict by name"),
        ({"a": {"do": "X"}}, "say what `differs`"),
        ({"a": {"differs": "Q"}}, "Source 'a': The graph has no variable 'Q'"),
        ({"a": {"differ": "X"}}, "no key 'differ'"),
        ({"a": {"differs": None}}, "lists variables"),
        ({"a": "X"}, "must be a dict"),
        ({"target": {"do": "X"}}, "only `measured`"),
    ],
)
def test_bad_sources_are_refused(sources, message):
    with pytest.raises(WouldaError, match=message):
        SelectionDiagram("X -> Y", sources)


def test_the_diagram_has_a_node_for_each_source_that_differs():
    assert TRIAL.graph == Graph.parse("S_trial -> W -> Y <- X; X <-> Y")
    assert "S_trial" in TRIAL.draw().svg()
    assert repr(TRIAL).endswith("{'trial': {'differs': ['W'], 'do': ['X']}})")


def best_responses(model, seen, action, reward):
    """E[reward | seen, do(action)], less that of the first action."""
    table = model.joint([*seen, action, reward], do=[action])
    means = table[..., 1] / table.sum(axis=-1)
    return means[..., 1] - means[..., 0]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(graphs(6), st.randoms(use_true_random=True))
def test_an_edit_changes_the_worth_of_an_action_only_outside_the_editable_set(graph, rng):
    action, reward = rng.choice(graph.nodes[:-1]), graph.nodes[-1]
    graph = graph.with_edges(f"{action} -> {reward}")
    seen = [name for name in graph.nodes if name not in graph.descendants(action) and rng.random() < 0.6]
    editable = graph.editable({action: seen}, reward)
    model, other = RandomModel(graph, 0), RandomModel(graph, 1)

    def changes(names):
        edited = copy.copy(model)
        edited.tables = model.tables | {name: other.tables[name] for name in names}
        before, after = (best_responses(each, seen, action, reward) for each in (model, edited))
        return not np.allclose(before, after, atol=1e-12, rtol=0)

    assert not changes(editable)
    assert all(changes([name]) for name in set(graph.nodes) - editable - {action, reward})


def test_more_is_editable_for_the_last_decision_alone():
    graph = Graph.parse("S1 -> S2 -> Y; X1 -> S2; X2 -> Y")
    decisions = {"X1": ["S1"], "X2": ["S2"]}
    assert graph.editable(decisions, "Y") == {"S1"}
    assert graph.editable(decisions, "Y", taught="X2") == {"S1", "S2"}
    with pytest.raises(WouldaError, match="no decision"):
        graph.editable(decisions, "Y", taught="S1")

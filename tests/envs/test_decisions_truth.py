"""The exact truth of problems with several decisions."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_diagrams import RandomDiagram

from woulda import Problem

diagrams = st.builds(RandomDiagram, st.integers(0, 2**32), recall=st.booleans())


def axis_of(name, action):
    return f"I{action[1:]}" if name == "intent" else f"I{name[1:-7]}" if name.endswith("@intent") else name


def any_best_rules(diagram, sees_intent):
    """A random choice among the best actions of each decision."""
    rules = []
    for action, best in zip(diagram.views, diagram.problem.truth.best_actions(sees_intent), strict=True):
        scope = [*(axis_of(name, action) for name in best.seen), action]
        assert set(scope) <= set(diagram.scope(action, sees_intent))
        table = np.zeros([diagram.sizes[name] for name in scope])
        chosen = (best.is_best * (1 + diagram.rng.random(best.is_best.shape))).argmax(axis=1)
        table[(*best.seen.values(), chosen)] = 1
        rules.append(diagram.spread(scope, table))
        assert not (rules[-1] * ~diagram.allowed(action)).any()
    return rules


def rules_with_memory(diagram):
    """Random rules that read every earlier view, intent and action."""
    rules, history = [], {}
    for action in diagram.views:
        history |= dict.fromkeys(diagram.scope(action, sees_intent=True))
        table = diagram.rng.random([diagram.sizes[name] for name in history]) ** 6
        table = diagram.spread(list(history), table) * diagram.allowed(action)
        rules.append(table / table.sum(axis=diagram.axes.index(action), keepdims=True))
    return rules


def spread_regret(diagram, table):
    """Its sum over an episode, for each combination of all variables."""
    total, first = 0, 0
    for action, situation in zip(diagram.views, diagram.problem.truth.situation, strict=True):
        scope = [*(axis_of(name, action) for name in situation), action]
        shape = [diagram.sizes[name] for name in scope]
        rows = np.broadcast_to(table, (len(table), len(diagram.problem.arms)))[first : first + math.prod(shape[:-1])]
        assert (rows[:, shape[-1] :] == rows[:, shape[-1] - 1, None]).all()
        total = total + diagram.spread(scope, rows[:, : shape[-1]].reshape(shape))
        first += len(rows)
    assert first == len(table)
    return total


def check_truth(diagram):
    truth = diagram.problem.truth
    optimum = truth.optimum
    assert optimum.observational == pytest.approx(diagram.value(diagram.natural()))
    assert truth.random_value == pytest.approx(diagram.value(diagram.uniform()))
    assert optimum.counterfactual >= max(optimum.interventional, optimum.observational)
    gap = spread_regret(diagram, truth.table.gap)
    blind_gap = gap - spread_regret(diagram, truth.table.value_of_intent)
    agent = rules_with_memory(diagram)
    for sees_intent, found, lost in (False, optimum.interventional, blind_gap), (True, optimum.counterfactual, gap):
        assert diagram.value(any_best_rules(diagram, sees_intent)) == pytest.approx(found)
        assert (diagram.weights(agent) * lost).sum() == pytest.approx(found - diagram.value(agent), abs=1e-9)
    return optimum


@settings(max_examples=60)
@given(diagrams)
def test_the_truth_equals_enumeration(diagram):
    optimum = check_truth(diagram)
    for sees_intent, found in (False, optimum.interventional), (True, optimum.counterfactual):
        if (best := diagram.optimum(sees_intent)) is not None:
            assert found == pytest.approx(best)


@pytest.mark.parametrize(
    ("name", "parameters", "best"),
    [
        ("oil-wildcatter", {}, 22.5),
        ("relapse-regime", {"k": 4}, 0.69),
        ("pig-farm", {}, 726.8121),
        ("pig-farm", {"recall": True}, 729.225),
        ("pig-farm", {"months": 5}, 702.56347),
        ("pig-farm", {"months": 5, "recall": True}, 705.01246),
    ],
)
def test_published_optima(name, parameters, best):
    optimum = Problem.load(name, **parameters).optimum
    assert (optimum.interventional, optimum.kind) == (pytest.approx(best, abs=1e-9), "exact")

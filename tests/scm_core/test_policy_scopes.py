"""Requisite observations and mixed policy scopes, against every policy of small random models."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from woulda import SCM, Graph, Problem, WouldaError

seeds = st.integers(0, 2**32)


def small_graph(rng, size):
    names = list("ABCDEFG"[: size - 1])
    names.insert(size - 1 - (rng.random() < 0.2), "Y")
    pairs = list(itertools.combinations(names, 2))
    return Graph(
        names, [pair for pair in pairs if rng.random() < 0.55], [pair for pair in pairs if rng.random() < 0.25]
    )


class RandomModels:
    """Binary models with one graph, side by side. Each variable is a random function of its parents and some coins."""

    def __init__(self, graph, rng, count=12):
        self.graph = graph
        coins = [*sorted(map(sorted, graph.bidirected)), *([name] for name in graph.nodes if name != "Y")]
        tosses = np.indices([2] * len(coins)).reshape(len(coins), 1, -1).repeat(count, axis=1)
        bias = rng.choice([0, 0.1, 0.5, 0.5], size=(len(coins), count, 1))
        for place, ends in enumerate(coins):
            bias[place] = np.maximum(bias[place], 0.3 * (len(ends) == 2))
        self.probability = np.where(tosses, bias, 1 - bias).prod(axis=0)
        self.coins = {
            name: [toss for toss, ends in zip(tosses, coins, strict=True) if name in ends] for name in graph.nodes
        }
        widths = {name: 2 ** (len(graph.parents(name)) + len(self.coins[name])) for name in graph.nodes}
        self.tables = {
            name: rng.integers(2 if graph.children(name) or name != "Y" else 9, size=(count, width))
            for name, width in widths.items()
        }

    def best(self, scope):
        """In each model, the value of the best rules within a scope. Each decision's rules run along an axis."""
        values = {}
        edges = [(a, b) for a, b in self.graph.directed if b not in scope] + [(a, b) for b in scope for a in scope[b]]
        for name in Graph(self.graph.nodes, edges).nodes:
            read = [values[each] for each in scope.get(name, self.graph.parents(name))]
            if name in scope:
                rules = np.arange(2**2 ** len(read)).reshape(-1, *[1] * (2 + list(scope).index(name)))
                values[name] = rules >> index_of(read) & 1
            else:
                models = np.arange(len(self.probability))[:, None]
                values[name] = self.tables[name][models, index_of(read + self.coins[name])]
        return (values["Y"] * self.probability).sum(axis=-1).reshape(-1, len(self.probability)).max(axis=0)


def index_of(bits):
    return sum(bit << place for place, bit in enumerate(bits))


def subsets(names):
    return [chosen for size in range(len(names) + 1) for chosen in itertools.combinations(names, size)]


def every_scope(graph, manipulable, observable):
    for actions in subsets(manipulable):
        cut = graph.cut(into=actions)
        for views in itertools.product(*(subsets(sorted({*observable, *actions} - {each})) for each in actions)):
            scope = dict(zip(actions, views, strict=True))
            try:
                Graph(cut.nodes, [*cut.directed, *((a, b) for b in scope for a in scope[b])])
            except WouldaError:
                continue
            yield scope


def check_scopes(seed, size=4):
    rng = np.random.default_rng(seed)
    graph = small_graph(rng, size)
    others = [name for name in graph.nodes if name != "Y"]
    manipulable = rng.permutation(others)[:2].tolist()
    observable = rng.permutation(others)[: rng.integers(4)].tolist()
    models = RandomModels(graph, rng)
    everything = list(every_scope(graph, manipulable, observable))
    listed = graph.policy_scopes("Y", manipulable, observable)
    values = [models.best(scope) for scope in everything]
    assert np.max([models.best(scope) for scope in listed], axis=0) == pytest.approx(np.max(values, axis=0))
    for scope, value in zip(everything, values, strict=True):
        assert models.best(graph.requisite(scope, "Y")) == pytest.approx(value)
    for scope in listed:
        assert {name: tuple(sorted(view)) for name, view in scope.items()} in everything
        assert graph.requisite(scope, "Y") == scope


@settings(max_examples=40)
@given(seeds)
def test_the_listed_scopes_hold_a_best_policy_and_requisite_views_lose_nothing(seed):
    check_scopes(seed)


@given(seeds)
def test_with_nothing_to_see_the_scopes_are_the_pomiss(seed):
    graph = small_graph(np.random.default_rng(seed), 5)
    assert set(map(frozenset, graph.policy_scopes("Y", observable=[]))) == graph.pomis("Y")


def test_a_test_is_worth_setting_for_what_it_shows():
    graph = Graph.parse("test -> result <- oil -> Y; drill -> Y")
    scopes = graph.policy_scopes("Y", ["test", "drill"], observable="result")
    assert scopes == [{"test": (), "drill": ("result",)}]


def test_separate_rewards_free_more_than_their_sum():
    graph = Graph.parse("S1 -> R1 <- X1 -> S2 -> R2 <- X2; R1 -> Y <- R2")
    decisions = {"X1": "S1", "X2": ["S1", "X1", "S2"]}
    assert set(graph.requisite(decisions, "Y")["X2"]) == {"S1", "X1", "S2"}
    assert graph.requisite(decisions, ["R1", "R2"])["X2"] == ("S2",)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda graph: graph.requisite({"X": "K"}, "Y"), "own effect, as in [XK] -> [XK] -> [XK]. Take"),
        (lambda graph: graph.requisite({"X": "Z"}, "Y"), "no variable 'Z'"),
        (lambda graph: graph.requisite({"Y": "X"}, "Y"), "two roles"),
        (lambda graph: graph.policy_scopes("Z"), "no variable 'Z'"),
        (lambda graph: Graph.parse(" -> ".join("ABCDEFGHIY")).policy_scopes("Y"), "at most 8"),
    ],
)
def test_bad_questions_are_refused(ask, message):
    with pytest.raises(WouldaError, match=message):
        ask(Graph.parse("X -> K -> Y"))


def test_setting_more_can_lose():
    equations = {"C": "bernoulli(0.4)", "X1": "C ^ bernoulli(0.2)", "X2": "X1 ^ U", "Y": "X2 ^ U ^ C"}
    scm = SCM(equations=equations, noise={"U": "bernoulli(0.3)"})
    listed = scm.graph.policy_scopes("Y", ["X1", "X2"])
    assert listed == [{"X1": ("C",)}, {"X2": ("C",)}]
    scopes = [*listed, {"X1": []}, {"X2": []}, {"X1": ["C"], "X2": ["C", "X1"]}]
    values = [Problem(scm, decisions=scope, reward="Y").optimum.interventional for scope in scopes]
    assert values == pytest.approx([1, 0.7, 0.6, 0.54, 0.7])

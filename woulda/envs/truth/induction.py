"""The best rules of an influence diagram: by backward induction as far as that goes, and then by search."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS, MAX_TABLE_NUMBERS
from woulda.envs.situations import INTENT
from woulda.envs.truth.base import BestActions, near_best
from woulda.envs.truth.diagram import InfluenceDiagram, Rules
from woulda.envs.truth.joint_search import enumerate_rules, prune_rules
from woulda.envs.truth.tables import NoTablesError
from woulda.scm_core.finite.elimination import Factor, TooWideError
from woulda.scm_core.graphs.admg import ADMG, Nodes
from woulda.scm_core.graphs.requisite import Views, bearing_on, reliance, requisite, rewired

_SEARCHES = (
    functools.partial(enumerate_rules, room=2**16),
    prune_rules,
    functools.partial(enumerate_rules, room=MAX_TABLE_NUMBERS // 16),
)
_MOST_RANDOM_STARTS = 8
_SWEEP_CELLS = 2**21  # of one sweep from each random start
_CELLS_A_NODE = 500  # that take as long as its overhead
_MOST_SWEEPS = 100
_ROUNDING = 1e-11


class BestRules(NamedTuple):
    """A policy that no change to one rule improves.

    Attributes:
        rules: Each decision's rule.
        action_values: `[*view, value]`, for the decisions that backward induction solved.
        value: Its mean reward.
        is_optimal: Whether no policy at all is better.
    """

    rules: Rules
    action_values: Mapping[str, Array]
    value: float
    is_optimal: bool

    @property
    def views(self) -> Views:
        """What each rule reads."""
        return {decision: scope[:-1] for decision, (scope, _) in self.rules.items()}


class ValuesToGo:
    """A diagram's utilities, for going back through its decisions.

    A table of their mean from some decision on stands in for them, so that earlier decisions need not look past it.
    """

    def __init__(self, diagram: InfluenceDiagram) -> None:
        self._utilities = diagram.utilities
        self._stand_ins: list[tuple[Nodes, Nodes, Factor]] = []

    def tables(self, terms: Nodes, given: Sequence[str] = ()) -> list[Factor]:
        """Tables whose sum has the same mean as that of the `terms`, for any values of the `given` variables."""
        used = [(own, table) for own, known, table in self._stand_ins if own <= terms and known.issuperset(given)]
        rest = terms.difference(*(own for own, _ in used))
        return [*(table for _, table in used), *(self._utilities[name] for name in sorted(rest))]

    def add(self, terms: Nodes, known: Nodes, action_values: Array, rule: Factor) -> None:
        """Take the mean of the `terms` under a rule. Its view must tell as much of them as all that is `known`."""
        scope, probabilities = rule
        self._stand_ins = [each for each in self._stand_ins if terms.isdisjoint(each[0])]
        self._stand_ins.append((terms, known, (scope[:-1], np.einsum("...i,...i", action_values, probabilities))))


def requisite_views(diagram: InfluenceDiagram, views: Views) -> Views:
    """The requisite part of some views. It holds whatever decides which actions are allowed."""
    kept = {decision: scope[:-1] for decision, (scope, _) in diagram.allowed.items()}
    return requisite(diagram.graph, views, diagram.terms, kept)


def solve(diagram: InfluenceDiagram, views: Views, starts: Sequence[Rules] = ()) -> BestRules:
    """The best policy over some views, or else a local optimum that is no worse than any of the `starts`."""
    found = _induce(diagram, views)
    rules = found.rules
    if coupled := {decision: view for decision, view in views.items() if decision not in rules}:
        searched = _search(diagram, coupled, rules)
        rules = searched or _best_climb(diagram, views, rules, starts)
        value = diagram.value(rules)
        found = found._replace(value=value, is_optimal=bool(searched) or _meets_a_bound(diagram, views, value))
    return found._replace(rules={decision: rules[decision] for decision in views})


def best_actions(diagram: InfluenceDiagram, blind: BestRules, aware: BestRules, sees_intent: bool) -> list[BestActions]:
    """Those of each decision, in the views that some policy can lead to."""
    solution = aware if sees_intent else blind
    found = []
    for decision, view in solution.views.items():
        possible, at = diagram.possible({}, view)
        seen = {INTENT if name == diagram.intents[decision] else name: diagram.values[name][at[name]] for name in view}
        is_best = _is_best(diagram, solution, decision)[possible]
        found.append(BestActions(seen, np.arange(diagram.sizes[decision]), is_best))
    return found


def _is_best(diagram: InfluenceDiagram, solution: BestRules, decision: str) -> Array:
    """Whether each `[*view, value]` is best. Any choice among these, at all decisions at once, is as good.

    Backward induction's rules are best whatever the decisions that it solved later do, so their ties are safe. A rule
    that was searched for is free only in the views that the solution never reaches.
    """
    (*view, _), table = solution.rules[decision]
    allowed = diagram.mask(decision, view)
    if decision in solution.action_values:
        return near_best(np.where(allowed, solution.action_values[decision], -np.inf)) & allowed
    return np.where(diagram.sums(solution.rules, view).probability[..., None] > 0, table > 0, allowed)


def is_above(value: float, other: float) -> bool:
    """Whether a value is higher by more than rounding."""
    return value - other > _ROUNDING * max(abs(value), abs(other))


def histories(views: Views) -> dict[str, Nodes]:
    """All that has been seen and done when each decision is made."""
    found = {}
    before: Nodes = frozenset()
    for decision, view in views.items():
        found[decision] = before.union(view)
        before = found[decision] | {decision}
    return found


def _induce(diagram: InfluenceDiagram, views: Views) -> BestRules:
    """Solve each decision after those that it relies on. If some rely on each other, their rules are left out."""
    graph = rewired(diagram.graph, views)
    waiting = reliance(graph, views, diagram.terms)
    history = histories(views)
    to_go = ValuesToGo(diagram)
    rules: dict[str, Factor] = {}
    action_values = {}
    while decision := next((name for name in reversed(waiting) if waiting[name] <= rules.keys()), None):
        view, known = views[decision], history[decision]
        terms = diagram.terms & graph.descendants(decision)
        relied_on = {other: rules[other] for other in waiting.pop(decision)}
        q = action_values[decision] = diagram.action_values(decision, view, relied_on, to_go.tables(terms, [decision]))
        rules[decision] = _greedy(diagram, decision, view, q)
        forgotten = known.difference(view)
        if not forgotten or forgotten.isdisjoint(bearing_on(graph, decision, terms, known)):
            to_go.add(terms, known, q, rules[decision])
    if waiting:
        return BestRules(rules, action_values, math.nan, is_optimal=False)
    value = diagram.sums(rules, (), to_go.tables(diagram.terms)).payoff
    return BestRules(rules, action_values, float(value), is_optimal=True)


def _greedy(diagram: InfluenceDiagram, decision: str, view: Sequence[str], action_values: Array) -> Factor:
    best = np.where(diagram.mask(decision, view), action_values, -np.inf).argmax(axis=-1)
    return diagram.rule(decision, view, best)


def _search(diagram: InfluenceDiagram, views: Views, solved: Rules) -> dict[str, Factor] | None:
    for search in _SEARCHES:
        with contextlib.suppress(TooWideError):
            chosen = search(diagram, views, solved)
            return {**solved, **{name: diagram.rule(name, view, chosen[name]) for name, view in views.items()}}
    return None


def _best_climb(diagram: InfluenceDiagram, views: Views, solved: Rules, starts: Sequence[Rules]) -> dict[str, Factor]:
    graph = rewired(diagram.graph, views)
    coupled = {name: view for name, view in views.items() if name not in solved}
    rng = np.random.default_rng(0)

    def at_random(decision: str, view: Sequence[str]) -> Factor:
        return diagram.rule(decision, view, rng.integers(diagram.sizes[decision], size=diagram.shape(view)))

    cells = _CELLS_A_NODE * len(graph.nodes) + sum(diagram.cells([*view, name]) for name, view in views.items())
    count = min(_MOST_RANDOM_STARTS, int(_SWEEP_CELLS / cells / len(coupled)))
    drawn = [{name: at_random(name, view) for name, view in coupled.items()} for _ in range(count)]
    tops = (_climb(diagram, graph, coupled, {**start, **solved}) for start in [*starts, {}, *drawn])
    return max(tops, key=diagram.value)


def _climb(diagram: InfluenceDiagram, graph: ADMG, views: Views, rules: dict[str, Factor]) -> dict[str, Factor]:
    """Single policy updating (Lauritzen and Nilsson, 2001): each rule in turn becomes the best reply to the others."""
    value = None
    for _ in range(_MOST_SWEEPS):
        for decision, view in reversed(list(views.items())):
            q = diagram.action_values(decision, view, rules, diagram.at_stake(graph, decision))
            rules[decision] = _greedy(diagram, decision, view, q)
        before, value = value, diagram.value(rules)
        if before is not None and not is_above(value, before):
            break
    return rules


def _meets_a_bound(diagram: InfluenceDiagram, views: Views, value: float) -> bool:
    """Whether it would not help to remember everything, or even to see every cause of that."""
    recalled = {decision: diagram.graph.in_order(known) for decision, known in histories(views).items()}
    causes = {decision: diagram.graph.in_order(diagram.graph.ancestors(view)) for decision, view in recalled.items()}
    for wider in (requisite_views(diagram, each) for each in (causes, recalled)):
        if sum(map(diagram.cells, wider.values())) > MAX_COMBINATIONS:
            continue
        with contextlib.suppress(TooWideError, NoTablesError):
            bound = _induce(diagram, wider)
            if bound.is_optimal and not is_above(bound.value, value):
                return True
    return False

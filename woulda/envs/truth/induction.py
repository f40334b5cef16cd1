"""The best rules of an influence diagram: by backward induction as far as that goes, and then by search."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.envs.truth.base import near_best
from woulda.envs.truth.diagram import Diagram, Rules
from woulda.envs.truth.joint_search import enumerate_rules, prune_rules
from woulda.envs.truth.tables import NoTablesError
from woulda.scm_core.finite.elimination import Factor, TooWideError
from woulda.scm_core.graphs.requisite import Views, bearing_on, reliance, requisite, rewired

_SEARCHES = (
    functools.partial(enumerate_rules, room=2**16),
    prune_rules,
    functools.partial(enumerate_rules, room=MAX_TABLE_NUMBERS // 16),
)
_RANDOM_STARTS = 6
_MOST_SWEEPS = 100
_ROUNDING = 1e-11


class Solution(NamedTuple):
    """A policy that no change to one rule improves.

    Attributes:
        rules: Each decision's rule.
        is_best: For each decision, `[*view, value]`. Any choice among these, at all decisions at once, is as good.
        value: Its mean reward.
        is_optimal: Whether no policy at all is better.
    """

    rules: Rules
    is_best: Mapping[str, Array]
    value: float
    is_optimal: bool

    @property
    def views(self) -> Views:
        """What each rule reads."""
        return {decision: scope[:-1] for decision, (scope, _) in self.rules.items()}


def requisite_views(diagram: Diagram, views: Views) -> Views:
    """The requisite part of some views. It holds whatever decides which actions are allowed."""
    kept = {decision: scope[:-1] for decision, (scope, _) in diagram.allowed.items()}
    return requisite(diagram.graph, views, diagram.utilities, kept)


def solve(diagram: Diagram, views: Views, starts: Sequence[Rules] = ()) -> Solution:
    """The best policy over some views, or else a local optimum that is no worse than any of the `starts`."""
    rules, is_best = _induce(diagram, views)
    coupled = {decision: view for decision, view in views.items() if decision not in rules}
    is_optimal = True
    if coupled:
        searched = _search(diagram, coupled, rules)
        is_optimal = searched is not None
        rules = searched or _best_climb(diagram, coupled, rules, starts)
    for decision, view in coupled.items():
        is_unreached = diagram.sums(rules, view).probability[..., None] == 0
        is_best[decision] = np.where(is_unreached, diagram.mask(decision, view), rules[decision][1] > 0)
    value = diagram.value(rules)
    is_optimal = is_optimal or _meets_a_bound(diagram, views, value)
    return Solution({decision: rules[decision] for decision in views}, is_best, value, is_optimal)


def is_above(value: float, other: float) -> bool:
    """Whether a value is higher by more than rounding."""
    return value - other > _ROUNDING * max(abs(value), abs(other))


def sufficient(diagram: Diagram, views: Views, decision: str, known: Sequence[str]) -> tuple[str, ...]:
    """The part of `known` that tells all that it does of a decision's utilities, when later ones have these views."""
    bearing = bearing_on(rewired(diagram.graph, views), decision, diagram.utilities, known)
    return tuple(name for name in known if name in bearing)


def _induce(diagram: Diagram, views: Views) -> tuple[dict[str, Factor], dict[str, Array]]:
    """Solve each decision after those that it relies on, until all that are left rely on another of them.

    Such a rule is best whatever the unsolved ones do. So ties at several decisions cannot spoil each other.
    """
    waiting = reliance(diagram.graph, views, diagram.utilities)
    rules: dict[str, Factor] = {}
    is_best = {}
    while ready := [decision for decision, others in waiting.items() if others <= rules.keys()]:
        for decision in ready:
            relied_on = {other: rules[other] for other in waiting.pop(decision)}
            is_best[decision] = _best_values(diagram, decision, views[decision], relied_on)
            rules[decision] = diagram.rule(decision, views[decision], is_best[decision].argmax(axis=-1))
    return rules, is_best


def _best_values(diagram: Diagram, decision: str, view: Sequence[str], rules: Rules) -> Array:
    """Which of a decision's allowed values are best in each view, when the others follow `rules`."""
    allowed = diagram.mask(decision, view)
    return near_best(np.where(allowed, diagram.action_values(decision, view, rules), -np.inf)) & allowed


def _search(diagram: Diagram, views: Views, solved: Rules) -> dict[str, Factor] | None:
    for search in _SEARCHES:
        with contextlib.suppress(TooWideError):
            chosen = search(diagram, views, solved)
            return {**solved, **{name: diagram.rule(name, view, chosen[name]) for name, view in views.items()}}
    return None


def _best_climb(diagram: Diagram, views: Views, solved: Rules, starts: Sequence[Rules]) -> dict[str, Factor]:
    rng = np.random.default_rng(0)
    drawn = [
        {
            name: diagram.rule(name, view, rng.integers(diagram.sizes[name], size=diagram.shape(view)))
            for name, view in views.items()
        }
        for _ in range(_RANDOM_STARTS)
    ]
    return max((_climb(diagram, views, {**start, **solved}) for start in [*starts, {}, *drawn]), key=diagram.value)


def _climb(diagram: Diagram, views: Views, rules: dict[str, Factor]) -> dict[str, Factor]:
    """Single policy updating (Lauritzen and Nilsson, 2001): each rule in turn becomes the best reply to the others."""
    value = None
    for _ in range(_MOST_SWEEPS):
        for decision, view in reversed(list(views.items())):
            rules[decision] = diagram.rule(decision, view, _best_values(diagram, decision, view, rules).argmax(axis=-1))
        before, value = value, diagram.value(rules)
        if before is not None and not is_above(value, before):
            break
    return rules


def _meets_a_bound(diagram: Diagram, views: Views, value: float) -> bool:
    """Whether it would not help to remember everything, or even to see every cause of that."""
    history: dict[str, None] = {}
    recalled = {}
    for decision, view in views.items():
        history |= dict.fromkeys(view)
        recalled[decision] = tuple(history)
        history[decision] = None
    causes = {decision: diagram.graph.in_order(diagram.graph.ancestors(view)) for decision, view in recalled.items()}
    for wider in (causes, recalled):
        with contextlib.suppress(TooWideError, NoTablesError):
            rules, _ = _induce(diagram, requisite_views(diagram, wider))
            if len(rules) == len(views) and not is_above(diagram.value(rules), value):
                return True
    return False

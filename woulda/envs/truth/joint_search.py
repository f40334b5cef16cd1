"""Exact searches for the rules of decisions that rely on each other, so that none can be solved first.

Each takes the `views` of those decisions, in their order in time, and the `solved` rules of all others. It gives the
position of each one's best value in each of its views, or raises `TooWideError`.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS, MAX_OPERATIONS
from woulda.envs.truth.base import rounding_scale
from woulda.envs.truth.diagram import InfluenceDiagram, Rules, add_up
from woulda.scm_core.finite.elimination import Factor, TooWideError, align
from woulda.scm_core.graphs.requisite import Views

_CANDIDATE = "@candidate"
_FEW_BITS = 2  # of a rule, for which it does not pay to find the views that cannot arise
_MOST_COMPARISONS = MAX_OPERATIONS // 8
_COMPARISONS_A_CALL = 5000  # that take as long as NumPy's own overhead


def enumerate_rules(diagram: InfluenceDiagram, views: Views, solved: Rules, room: int) -> dict[str, Array]:
    """Value every combination of rules in one table of at most `room` cells. The largest rule is a best response.

    What a decision shares with all that follow it need not be enumerated. A coordinator who sees only that picks, for
    each of its values, a rule over the rest, and has perfect recall: Nayyar, Mahajan and Teneketzis (2013),
    "Decentralized Stochastic Control with Partial History Sharing".
    """
    *first, last = sorted(views, key=lambda decision: diagram.cells(views[decision]))
    common = {last: views[last]}
    for later, decision in itertools.pairwise([last, *reversed(first)]):
        common[decision] = tuple(name for name in common[later] if name in views[decision])
    private = {decision: [name for name in views[decision] if name not in common[decision]] for decision in first}
    cells = diagram.cells([*views[last], last])
    listed = {}
    for decision in first:
        listed[decision] = _every_rule(diagram, decision, private[decision], solved, room / cells)
        cells *= len(listed[decision])

    picks = {decision: _pick(decision) for decision in first} | {last: last}
    axes = list(dict.fromkeys(name for decision, pick in picks.items() for name in (*common[decision], pick)))
    rules = {decision: _any_of(diagram, decision, private[decision], listed[decision]) for decision in first}
    rules[last] = (last,), np.ones(diagram.sizes[last])
    sizes = {picks[decision]: len(listed[decision]) for decision in first}
    payoff = diagram.sums({**solved, **rules}, axes, diagram.reward, **sizes).payoff
    payoff = np.where(align(diagram.allowed[last], axes), payoff, -np.inf)
    payoff = np.where(np.isinf(payoff).all(axis=-1, keepdims=True), 0, payoff)
    best = {}
    for pick in reversed(picks.values()):
        payoff = payoff.sum(axis=tuple(range(axes.index(pick) + 1, payoff.ndim)))
        best[pick] = payoff.argmax(axis=-1)
        payoff = payoff.max(axis=-1)

    seen = tuple(dict.fromkeys(name for view in views.values() for name in view))
    at = {name: align(((name,), np.arange(diagram.sizes[name])), seen) for name in seen}
    chosen = {}
    for decision, pick in picks.items():
        at[pick] = found = best[pick][tuple(at[name] for name in axes[: axes.index(pick)])]
        if decision != last:
            found = listed[decision][(found, *(at[name] for name in private[decision]))]
        found = np.reshape(found, np.shape(found) or [1] * len(seen))
        own = [name for name in seen if name in views[decision]]
        table = found[tuple(slice(None) if name in own else 0 for name in seen)]
        chosen[decision] = np.broadcast_to(align((tuple(own), table), views[decision]), diagram.shape(views[decision]))
    return chosen


def prune_rules(diagram: InfluenceDiagram, views: Views, solved: Rules) -> dict[str, Array]:
    """Go back from the last decision, and keep only the candidates for the rules from there on that none dominates.

    A candidate is valued in each state of what the past hands on to it. That suits long chains of small decisions:
    Mauá, de Campos and Zaffalon (2012), "Solving Limited Memory Influence Diagrams".
    """
    listed = {
        decision: _every_rule(diagram, decision, view, solved, MAX_COMBINATIONS) for decision, view in views.items()
    }
    rules = {**solved, **{name: _any_of(diagram, name, views[name], listed[name]) for name in views}}
    rules |= {_pick(name): ((), np.ones(())) for name in views}
    utilities = diagram.reward
    band: dict[str, int] = {}  # of each node: the first decision that needs it
    for number, names in enumerate([*([name] for name in views), [name for scope, _ in utilities for name in scope]]):
        band = dict.fromkeys(diagram.chances(rules, names), number) | band
    chances = diagram.chances(rules, band)
    sizes = diagram.sizes | {_pick(name): len(listed[name]) for name in views}

    ahead: Factor = (_CANDIDATE,), np.zeros(1)
    origins = []  # of the candidates that each decision keeps: the later one, and its own rule
    comparisons = _MOST_COMPARISONS
    for number in reversed(range(len(views) + 1)):
        here = [factor for name, factor in chances.items() if band[name] == number]
        paid = [ahead, *(each for each in utilities if max(map(band.__getitem__, each[0]), default=0) == number)]
        read = dict.fromkeys(name for scope, _ in (*here, *paid) for name in scope)
        state = [name for name in read if band.get(name, number) < number]
        picks = [_CANDIDATE, *map(_pick, list(views)[number : number + 1])]
        sizes[_CANDIDATE] = len(ahead[1])
        if math.prod(sizes[name] for name in (*picks, *state)) > MAX_COMBINATIONS:
            raise TooWideError("Too many rules are left.")
        payoff = add_up(here, paid, [*picks, *state], sizes).payoff
        candidates = payoff.reshape(math.prod(payoff.shape[: len(picks)]), -1)
        kept, comparisons = _undominated(candidates, comparisons)
        origins.append(np.unravel_index(kept, payoff.shape[: len(picks)]))
        ahead = (_CANDIDATE, *state), candidates[kept].reshape(len(kept), *diagram.shape(state))

    candidate = 0
    chosen = {}
    for decision, (later, own) in zip(views, origins[:0:-1], strict=True):
        chosen[decision] = listed[decision][own[candidate]]
        candidate = later[candidate]
    return chosen


def _undominated(values: Array, comparisons: int) -> tuple[Array, int]:
    """The rows that no other matches or beats in every column, and how many `comparisons` are left."""
    ceilings = values + 1e-14 * (np.abs(values) + rounding_scale(values))
    waiting = np.argsort(-values.sum(axis=1), kind="stable")
    kept = []
    while len(waiting):
        comparisons -= _COMPARISONS_A_CALL + len(waiting) * values.shape[1]
        if comparisons < 0:
            raise TooWideError("Too many rules are left.")
        kept.append(waiting[0])
        waiting = waiting[(values[waiting] > ceilings[waiting[0]]).any(axis=1)]
    return np.array(kept), comparisons


def _pick(decision: str) -> str:
    """The axis that runs through a decision's rules."""
    return f"{decision}@rule"


def _every_rule(diagram: InfluenceDiagram, decision: str, view: Sequence[str], solved: Rules, room: float) -> Array:
    """`[rule, *view]`: every way to choose in the views that can arise, if that takes no more than `room` cells."""
    values = diagram.sizes[decision]
    is_small = diagram.cells(view) * math.log2(values) <= _FEW_BITS
    possible = np.ones(diagram.shape(view), bool) if is_small else diagram.possible(solved, view)[0]
    views = np.count_nonzero(possible)
    if views * math.log(values) + math.log(possible.size) > math.log(min(room, MAX_COMBINATIONS)):
        raise TooWideError("There are too many rules.")
    listed = np.zeros((values**views, *possible.shape), int)
    listed[:, possible] = np.indices([values] * views).reshape(views, -1).T
    return listed


def _any_of(diagram: InfluenceDiagram, decision: str, view: Sequence[str], listed: Array) -> Factor:
    """The rule that is told which of the `listed` to follow."""
    axes = tuple(dict.fromkeys([_pick(decision), *view, *diagram.allowed[decision][0][:-1]]))
    return diagram.rule(decision, axes, align(((_pick(decision), *view), listed), axes))

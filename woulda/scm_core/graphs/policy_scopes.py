"""Which variables are worth setting, and on seeing what.

Lee and Bareinboim (2020), "Characterizing Optimal Mixed Policies: Where to Intervene and What to Observe". A scope is
dropped only if another can do all that it does, in every model.
"""

import itertools
import math

from woulda._base.limits import MAX_OBJECTS
from woulda.errors import WouldaError
from woulda.scm_core.graphs.admg import ADMG, Nodes
from woulda.scm_core.graphs.requisite import Views, requisite, rewired
from woulda.scm_core.walks import reach

_MOST_ORDERS = 2 * MAX_OBJECTS
_MOST_VISITS = MAX_OBJECTS  # of nodes: the graph's, for each widest scope


def policy_scopes(graph: ADMG, reward: str, manipulable: Nodes, observable: Nodes) -> list[dict[str, tuple[str, ...]]]:
    """Every scope lies within one of the widest. Trim those, and keep the ones that no other can outdo."""
    observable -= {reward}
    graph = graph.subgraph(graph.ancestors(observable | {reward}))
    manipulable = manipulable.intersection(graph.nodes) - {reward}
    found: dict[str, dict[str, tuple[str, ...]]] = {}
    trimmed = []
    for widest in _widest(graph, manipulable, observable):
        scope = _trimmed(graph, widest, reward)
        found[key := str(sorted(scope.items()))] = scope
        trimmed.append((_knowledge(widest), key))

    as_good: dict[str, set[str]] = {}
    for key, scope in found.items():
        causes = rewired(graph, scope).ancestors(reward)
        natural = (manipulable & causes).difference(scope)
        tried = {frozenset(), natural, *(frozenset([name]) for name in natural)}
        as_good[key] = set()
        for same in (_taken_over(graph, scope, reward, each, observable) for each in tried):
            causes = rewired(graph, same).ancestors(reward)
            as_good[key].update(
                other
                for known, other in trimmed
                if causes.intersection(known) == causes.intersection(same)
                and all(known[name].issuperset(same[name]) for name in causes.intersection(same))
            )
    reached = {key: reach([key], as_good.__getitem__) for key in found}
    size = {key: (len(scope), sum(map(len, scope.values())), key) for key, scope in found.items()}
    kept = {
        min(equals, key=size.__getitem__)
        for key, equals in reached.items()
        if all(key in reached[each] for each in equals)
    }
    return [found[key] for key in sorted(kept, key=size.__getitem__)]


def _widest(graph: ADMG, manipulable: Nodes, observable: Nodes) -> list[Views]:
    """For each order of some actions, the scope in which each sees all that is known by its turn."""
    count = min(len(manipulable), 10)
    if sum(math.perm(count, size) for size in range(count + 1)) > _MOST_ORDERS:
        raise WouldaError(
            f"{len(manipulable)} variables have too many orders to be set in. Name at most 8 as manipulable."
        )
    found: dict[frozenset[tuple[str, Nodes]], Views] = {}
    for size in range(count + 1):
        for actions in itertools.combinations(graph.in_order(manipulable), size):
            cut = graph.cut(into=actions)
            unaffected = {action: observable.difference(actions) - cut.descendants(action) for action in actions}
            for order in itertools.permutations(actions):
                seen = list(itertools.accumulate((unaffected[action] for action in order[::-1]), Nodes.intersection))
                key = frozenset(zip(order[::-1], seen, strict=True))
                if key not in found:
                    found[key] = {name: graph.in_order([*seen[~k], *order[:k]]) for k, name in enumerate(order)}
            if len(found) * len(graph.nodes) > _MOST_VISITS:
                raise WouldaError(
                    "There are too many scopes to compare. Name fewer variables as manipulable or observable."
                )
    return list(found.values())


def _knowledge(widest: Views) -> dict[str, set[str]]:
    """What each action sees, and the actions that it can work out from that."""
    seen = {action: set(view).difference(widest) for action, view in widest.items()}
    return {action: own | {other for other in seen if seen[other] <= own} for action, own in seen.items()}


def _trimmed(graph: ADMG, scope: Views, reward: str) -> dict[str, tuple[str, ...]]:
    """The scope without its redundant parts. Some best policy draws nothing, so an action follows from its view."""
    while True:
        views = requisite(graph, scope, frozenset([reward]))
        current = rewired(graph, views)
        trimmed = {
            action: tuple(name for name in views[action] if name not in views or {*views[name]} - {*views[action]})
            for action in current.in_order(current.ancestors(reward).intersection(views))
        }
        if trimmed == scope:
            return trimmed
        scope = trimmed


def _taken_over(graph: ADMG, scope: Views, reward: str, natural: Nodes, observable: Nodes) -> Views:
    """A scope that is as good, and also sets those of the `natural` whose own values would tell a policy nothing.

    A policy that sees such a value could keep it. So if that value is not requisite, nothing is lost by setting it.
    """
    current = rewired(graph, scope)
    while natural:
        intent = {name: f"{name}@intent" for name in natural}
        directed = [(a, intent.get(b, b)) for a, b in current.directed]
        bidirected = [[intent.get(end, end) for end in edge] for edge in current.bidirected]
        actions = current.in_order(natural.union(scope))
        views = {
            name: tuple(observable.union(actions) - current.descendants(actions[turn:]))
            for turn, name in enumerate(actions)
        }
        views |= {name: (*views[name], intent[name]) for name in natural}
        views = requisite(ADMG([*current.nodes, *intent.values()], directed, bidirected), views, frozenset([reward]))
        if not (telling := [name for name in actions if intent.get(name) in views[name]]):
            return views
        natural -= {telling[-1]}
    return scope

"""The diagram of one step of a sequential model, with what the earlier steps leave behind."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from woulda.scm_core.graphs.graph import MOST_CONFOUNDED, Graph, too_confounded
from woulda.scm_core.graphs.walks import Neighbours, reach
from woulda.scm_core.language.expression import current, previous

Parents = Mapping[str, Collection[str]]
Edge = tuple[str, str]

_CAUSE = "@cause"  # a hidden common cause; no variable can have this name


def step_graph(step: Parents, initial: Parents, observed: Collection[str]) -> Graph:
    """The graph of the observed variables, and of the `prev(V)` among them that equations read.

    It has every edge that the unrolled model has at any step, once all other steps and variables are projected out.
    So what it calls independent is independent at every step.

    >>> step_graph({"U": ["prev(U)"], "X": ["U"], "Y": ["prev(X)"]}, {"U": [], "X": []}, ["X", "Y"])
    Graph.parse('prev(X) -> Y; prev(X) <-> X')
    """
    inputs = dict.fromkeys(parent for parents in step.values() for parent in parents if parent not in step)
    kept = [name for name in (*inputs, *step) if current(name) in observed]
    if not inputs:
        return Graph(step, _edges(step)).project(kept)
    start = _selected(initial)
    now = Graph([*inputs, *step], _edges(step))
    pairs = _linked_pairs(now, start, frozenset(map(current, inputs)))
    linked = [(previous(previous(a)), previous(previous(b))) for a, b in pairs]
    before = [(previous(a), previous(b)) for a, b in now.directed]
    later = Graph(now.nodes, [*before, *now.directed], linked).project(kept)
    first = _first_step(now, start, kept)
    if reversed_causes := _on_cycles(first, later):
        first = _first_step(now, _tied(start, map(current, reversed_causes)), kept)
    return Graph(kept, first.directed | later.directed, first.bidirected | later.bidirected)


def _edges(parents: Parents) -> list[Edge]:
    return [(parent, name) for name in parents for parent in parents[name]]


def _selected(initial: Parents) -> Graph:
    """The graph of `[initial]`. Drawing again until `require` holds links all its causes, as a common cause would."""
    start = Graph(initial, _edges(initial))
    if "require" not in initial:
        return start
    return Graph(initial, [*start.directed, *((_CAUSE, name) for name in start.ancestors("require"))])


def _first_step(now: Graph, start: Graph, kept: list[str]) -> Graph:
    before = [(previous(a), previous(b)) for a, b in start.directed]
    return Graph(now.nodes, [*before, *now.directed]).project(kept)


def _on_cycles(first: Graph, later: Graph) -> set[str]:
    """The heads of the arrows that only the first step has, and that would close a cycle with those of later ones."""
    parents = Neighbours(later.nodes, first.directed | later.directed)
    own = first.directed - later.directed
    causes = {tail: reach([tail], parents.__getitem__) for tail in {tail for tail, _ in own}}
    return {head for tail, head in own if head in causes[tail]}


def _tied(start: Graph, names: Iterable[str]) -> Graph:
    """A graph in which one hidden cause takes the place of the arrows into `names` and their causes."""
    block = start.ancestors(names) - {_CAUSE}
    return Graph(start.nodes, [*start.cut(into=block).directed, *((_CAUSE, name) for name in block)])


def _linked_pairs(now: Graph, start: Graph, carried: frozenset[str]) -> list[Edge]:
    """The pairs of carried variables that have a common cause at some step, where each counts as its own cause."""

    def advanced(pairs: Mapping[str, set[str]]) -> dict[str, set[str]]:
        """The pairs (c, a), where c is an effect at the next step of the b in a pair (a, b)."""
        following = defaultdict[str, set[str]](set)
        for name, others in pairs.items():
            for effect in now.descendants(map(previous, others)) & carried:
                following[effect].add(name)
        return following

    found = defaultdict[str, set[str]](set)
    for graph in (start, now.subgraph(name for name in now.nodes if current(name) == name)):
        roots = [name for name in graph.nodes if not graph.parents(name)]
        for effects in {graph.descendants(root) & carried for root in roots}:
            _require_room(len(effects) * (len(effects) - 1))
            for name in effects:
                found[name] |= effects
    linked: dict[str, set[str]] = {name: set() for name in carried}
    new: Mapping[str, set[str]] = found
    while new:
        for name, others in new.items():
            linked[name] |= others
        _require_room(sum(map(len, linked.values())) - len(linked))
        following = advanced(advanced(new))
        new = {name: others - linked[name] for name, others in following.items() if not others <= linked[name]}
    return [(a, b) for a, others in linked.items() for b in others if a < b]


def _require_room(ordered_pairs: int) -> None:
    if ordered_pairs > 2 * MOST_CONFOUNDED:
        raise too_confounded()

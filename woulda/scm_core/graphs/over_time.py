"""The diagram of one step of a sequential model, with what the earlier steps leave behind."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from woulda.scm_core.graphs.admg import Edge, Neighbours, require_few_confounded
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.walks import reach

Parents = Mapping[str, Collection[str]]

_CAUSE = "@cause"  # a hidden common cause; no variable can have this name


def step_graph(step: Parents, initial: Parents, observed: Collection[str]) -> Graph:
    """The graph of the observed variables, and of each `prev(V)` that is read or that hidden variables link to them.

    It has every edge that the unrolled model has at any step, once all other steps and variables are projected out.
    So what it calls independent is independent at every step.

    >>> step_graph({"U": [], "X": ["U"], "Y": ["prev(U)"]}, {"U": []}, ["X", "Y"])
    Graph.parse('prev(X) <-> Y; X')
    """
    inputs = dict.fromkeys(parent for parents in step.values() for parent in parents if parent not in step)
    now = Graph([*inputs, *step], _edges(step))
    shown = [name for name in step if name in observed]
    if not inputs:
        return now.project(shown)
    start = _selected(initial)
    pairs = _linked_pairs(now, start, frozenset(map(current, inputs)))
    two_steps = Graph(
        [*inputs, *map(previous, step), *step],
        [*_earlier(now.directed), *now.directed, *_delayed_effects(now, observed)],
        _earlier(_earlier(pairs)),
    )
    kept = list(dict.fromkeys([*(name for name in inputs if current(name) in observed), *_felt(two_steps, shown)]))
    kept += shown
    later = two_steps.project(kept)
    first = _first_step(now, start, kept)
    reversed_causes = _on_cycles(first, later)
    if reversed_causes:
        first = _first_step(now, _tied(start, map(current, reversed_causes)), kept)
    return Graph(kept, first.directed | later.directed, first.bidirected | later.bidirected)


def _earlier(edges: Iterable[Edge]) -> list[Edge]:
    return [(previous(a), previous(b)) for a, b in edges]


def _delayed_effects(now: Graph, observed: Collection[str]) -> list[Edge]:
    """An edge from each hidden `prev(H)` to all that it reaches through hidden variables, however many steps later.

    Without them, a hidden cause that takes several steps to act would not show.
    """

    def onward(name: str) -> list[str]:
        if name in observed:
            return []
        children = list(now.children(name))
        return [*children, previous(name)] if previous(name) in inputs else children

    inputs = {name for name in now.nodes if current(name) != name}
    hidden = [name for name in inputs if current(name) not in observed]
    return [(name, effect) for name in hidden for effect in reach([name], onward) if effect in observed]


def _felt(two_steps: Graph, shown: list[str]) -> list[str]:
    """The observed `prev(V)` that act on this step through hidden variables, or share a hidden cause with it."""
    before = [previous(name) for name in shown]
    hidden_paths = two_steps.cut(out_of=[*before, *shown])
    causes = hidden_paths.ancestors(shown).difference(shown)
    linked = [spouse for cause in causes for spouse in two_steps.spouses(cause)]
    felt = hidden_paths.descendants([*causes, *linked]).union(*map(two_steps.parents, causes))
    return [name for name in before if name in felt]


def _edges(parents: Parents) -> list[Edge]:
    return [(parent, name) for name in parents for parent in parents[name]]


def _selected(initial: Parents) -> Graph:
    """The graph of `[initial]`. Drawing again until `require` holds links all its causes, as a common cause would."""
    start = Graph(initial, _edges(initial))
    if "require" not in initial:
        return start
    return Graph(initial, [*start.directed, *((_CAUSE, name) for name in start.ancestors("require"))])


def _first_step(now: Graph, start: Graph, kept: list[str]) -> Graph:
    return Graph([*kept, *now.nodes], [*_earlier(start.directed), *now.directed]).project(kept)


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
            require_few_confounded(len(effects) * (len(effects) - 1))
            for name in effects:
                found[name] |= effects
    linked: dict[str, set[str]] = {name: set() for name in carried}
    new: Mapping[str, set[str]] = found
    while new:
        for name, others in new.items():
            linked[name] |= others
        require_few_confounded(sum(map(len, linked.values())) - len(linked))
        following = advanced(advanced(new))
        new = {name: others - linked[name] for name, others in following.items() if not others <= linked[name]}
    return [(a, b) for a, others in linked.items() for b in others if a < b]

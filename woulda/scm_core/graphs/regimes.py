"""The sequential back-door criterion: what to adjust for at each of several decisions, or the path that stays open.

Pearl and Robins (1995), "Probabilistic Evaluation of Sequential Plans from Causal Models with Hidden Variables". For
rules that read variables, Dawid and Didelez (2010), "Identifying the Consequences of Dynamic Treatment Strategies".
"""

from collections import deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

from woulda.errors import WouldaError, listing
from woulda.scm_core.graphs.admg import ADMG, Nodes
from woulda.scm_core.graphs.notation import written
from woulda.scm_core.graphs.separation import d_separated


class Adjustment(NamedTuple):
    """What is held fixed at one decision, and a back-door path that this leaves open, if any."""

    given: tuple[str, ...]
    open_path: str


def sequential_backdoor(
    graph: ADMG, reads: Mapping[str, Collection[str]], outcome: str, baseline: Collection[str] = ()
) -> dict[str, Adjustment]:
    """For each decision in order, a minimal set that closes its back doors when later ones follow their rules.

    `reads` gives what each rule reads. A set holds that, the `baseline`, and the earlier decisions and their sets.
    Where no such set will do, the largest that could help is given with its open path.

    >>> from woulda import Graph
    >>> graph = Graph.parse("X1 -> S -> X2 -> Y; S <-> Y")
    >>> sequential_backdoor(graph, {"X1": [], "X2": []}, "Y")["X2"]
    Adjustment(given=('X1', 'S'), open_path='')
    >>> sequential_backdoor(graph.with_edges("X1 <-> S"), {"X1": [], "X2": ["S"]}, "Y")["X1"].open_path
    'X1 <-> S -> X2 -> Y'
    """
    decisions = list(reads)
    ends = frozenset([outcome])
    given = frozenset(baseline)
    for turn, decision in enumerate(decisions):
        given = given.union(reads[decision])
        require_known_before(graph, given, decisions[turn:])
        given |= {decision}

    found = {}
    given = frozenset(baseline)
    for turn, decision in enumerate(decisions):
        own = frozenset([decision])
        later = decisions[turn + 1 :]
        cut = graph.cut(into=later)
        ruled = ADMG(
            cut.nodes, [*cut.directed, *((seen, each) for each in later for seen in reads[each])], cut.bidirected
        )
        needed = given.union(reads[decision])
        given = ruled.ancestors(needed | own | ends) - graph.descendants(decisions[turn:]) - graph.descendants(ends)
        given |= needed
        back_doors = ruled.cut(out_of=decision)
        path = open_path(back_doors, decision, outcome, given)
        for name in () if path else graph.in_order(given - needed):
            if d_separated(back_doors, own, ends, given - {name}):
                given -= {name}
        found[decision] = Adjustment(graph.in_order(given), path)
        given |= own
    return found


def require_known_before(graph: ADMG, known: Collection[str], decisions: list[str]) -> None:
    """Refuse an order in which something is `known` before the first of some decisions, although one causes it."""
    for decision in decisions:
        if effects := graph.in_order(graph.descendants(decision).intersection(known)):
            raise WouldaError(
                f"In the graph, {decision} affects {listing(effects)}, which cannot then be known before "
                f"{decisions[0]}. Correct the graph, or the order and the lists of the decisions."
            )


def open_path(graph: ADMG, start: str, end: str, given: Nodes) -> str:
    """A shortest path that `given` does not block, as a graph is written. It is empty if there is none."""
    opens = graph.ancestors(given)
    reached = {(start, False)}
    queue = deque([(start, False, written(start))])
    while queue:
        node, by_arrowhead, path = queue.popleft()
        if node == end:
            return path
        steps = [] if node in given else [("->", child) for child in graph.children(node)]
        if node in opens if by_arrowhead else node not in given:
            steps += [("<->", spouse) for spouse in graph.spouses(node)]
            steps += [("<-", parent) for parent in graph.parents(node)]
        for edge, other in steps:
            arrival = other, edge != "<-"
            if arrival not in reached and other != start:
                reached.add(arrival)
                queue.append((*arrival, f"{path} {edge} {written(other)}"))
    return ""

"""d-separation, and the back-door and front-door criteria that rest on it."""

from collections.abc import Set

from woulda.scm_core.graphs.admg import ADMG, Nodes
from woulda.scm_core.walks import reach


def d_separated(graph: ADMG, a: Nodes, b: Nodes, given: Nodes) -> bool:
    """Whether `given` blocks every path from `a` to `b`, in linear time."""
    return b.isdisjoint(touched_by(graph, a, given, graph.ancestors(a | b | given)))


def is_backdoor(graph: ADMG, treatment: Nodes, outcome: Nodes, adjust: Nodes) -> bool:
    """No adjusted variable is an effect of the treatment, and together they block every path into it."""
    unaffected = adjust.isdisjoint(graph.descendants(treatment))
    return unaffected and d_separated(graph.cut(out_of=treatment), treatment, outcome, adjust)


def is_adjustment(graph: ADMG, treatment: str, outcome: str, adjust: Nodes) -> bool:
    """Whether adjusting gives the effect in every model: the back-door criterion, made complete.

    Shpitser, VanderWeele and Robins (2010), "On the Validity of Covariate Adjustment for Estimating Causal Effects".
    """
    on_the_way = graph.descendants(graph.children(treatment)) & graph.ancestors(outcome)
    first_steps = {(treatment, node) for node in on_the_way}
    cut = ADMG(graph.nodes, graph.directed - first_steps, graph.bidirected)
    unaffected = adjust.isdisjoint(graph.descendants(on_the_way))
    return unaffected and d_separated(cut, frozenset([treatment]), frozenset([outcome]), adjust)


def backdoor(
    graph: ADMG, treatment: Nodes, outcome: Nodes, among: Nodes, including: Nodes = frozenset()
) -> Nodes | None:
    """A minimal back-door set, `including` some. If any will do, the allowed ancestors will; two walks trim them."""
    cut = graph.cut(out_of=treatment)
    ancestors = cut.ancestors(treatment | outcome | including)
    allowed = (among & ancestors) - graph.descendants(treatment) - outcome
    near_outcome = touched_by(cut, outcome, allowed, ancestors)
    if not treatment.isdisjoint(near_outcome):
        return None
    adjust = allowed & near_outcome | including
    return adjust & touched_by(cut, treatment, adjust, ancestors) | including


def is_frontdoor(graph: ADMG, treatment: Nodes, outcome: Nodes, mediators: Nodes) -> bool:
    """The mediators carry the whole effect, and neither half of the way is confounded."""
    return (
        treatment.isdisjoint(_upstream(graph, outcome, mediators))
        and d_separated(graph.cut(out_of=treatment), treatment, mediators, frozenset())
        and d_separated(graph.cut(out_of=mediators), mediators, outcome, treatment)
    )


def frontdoor(graph: ADMG, treatment: Nodes, outcome: Nodes, among: Nodes) -> Nodes | None:
    """A minimal front-door set."""
    cut = graph.cut(out_of=treatment)
    confounded = _connected(cut, treatment, frozenset())
    found = _frontdoor_within(graph, treatment, outcome, among - confounded - outcome)
    for node in graph.nodes:
        if found and node in found:
            smaller = _frontdoor_within(graph, treatment, outcome, found - {node})
            found = found if smaller is None else smaller
    return found


def _frontdoor_within(graph: ADMG, treatment: Nodes, outcome: Nodes, mediators: Nodes) -> Nodes | None:
    """Drop the mediators with an open back door to the outcome, and of the rest keep those next to the outcome."""
    mediators -= _connected(graph, outcome, treatment, mediators)
    upstream = _upstream(graph, outcome, mediators)
    return mediators & upstream if treatment.isdisjoint(upstream) else None


def _upstream(graph: ADMG, start: Nodes, stops: Nodes) -> set[str]:
    """What leads to `start` along arrows without passing through `stops`."""
    return reach(start, lambda node: () if node in stops else graph.parents(node))


def _connected(graph: ADMG, start: Nodes, given: Nodes, shielded: Nodes = frozenset()) -> set[str]:
    """Everything that is d-connected to `start`: the Bayes ball of Shachter (1998).

    The arrows out of a `shielded` node count as cut until the ball reaches that node by another way.
    """
    reached: set[str] = set()
    waiting: set[str] = set()

    def onward(arrival: tuple[str, bool]) -> list[tuple[str, bool]]:
        node, by_arrowhead = arrival
        reached.add(node)
        steps = [] if node in given else [(child, True) for child in graph.children(node)]
        if node in waiting:
            steps.append((node, False))
        if by_arrowhead == (node in given):
            waiting.update(shielded.intersection(graph.parents(node)))
            steps += [(parent, False) for parent in graph.parents(node) if parent in reached or parent not in shielded]
            steps += [(spouse, True) for spouse in graph.spouses(node)]
        return steps

    reach([(node, False) for node in start], onward)
    return reached


def touched_by(graph: ADMG, start: Nodes, blocking: Set[str], ancestors: Nodes) -> set[str]:
    """What `start` reaches in the moral graph of an ancestral set, up to and including the blocking nodes."""
    touched = set(start)
    frontier = list(start)
    married: set[str] = set()  # nodes whose parents, hidden ones too, have been joined
    while frontier:
        node = frontier.pop()
        families = [node, *graph.children(node)]
        while families:
            child = families.pop()
            if child in ancestors and child not in married:
                married.add(child)
                families += graph.spouses(child)
                for member in (child, *graph.parents(child)):
                    if member not in touched:
                        touched.add(member)
                        if member not in blocking:
                            frontier.append(member)
    return touched

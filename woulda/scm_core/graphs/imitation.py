"""The π-backdoor criterion: what a clone must read to earn the expert's reward, or the path that stays open.

Zhang, Kumor and Bareinboim (2020), "Causal Imitation Learning with Unobserved Confounders". For several decisions,
Kumor, Zhang and Bareinboim (2021), "Sequential Causal Imitation Learning with Unobserved Confounders".
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from woulda._base.limits import MAX_OBJECTS
from woulda.errors import WouldaError, listing
from woulda.scm_core.graphs.admg import ADMG, Nodes
from woulda.scm_core.graphs.regimes import open_path, require_known_before
from woulda.scm_core.graphs.separation import backdoor

_NODES_AN_OBJECT = 10  # that a walk passes while it counts as one


class _CloneView(NamedTuple):
    """A decision whose clone `sees` some variables and `must` read some of them."""

    decision: str
    sees: Nodes
    must: Nodes


def pi_backdoor(
    graph: ADMG, sees: Mapping[str, Collection[str]], reward: str, must: Mapping[str, Collection[str]] | None = None
) -> dict[str, tuple[str, ...]]:
    """For each decision in order, minimal inputs among those that it `sees`, with all that it `must` read.

    Once later decisions read only their inputs, each either has no effect on the reward, or its inputs are a back-door
    set. Fewer inputs never hurt an earlier decision, so a backward search over minimal sets is complete. It starts with
    those nearest to the reward, and seldom has to turn back.
    """
    decisions = list(sees)
    for turn, decision in enumerate(decisions):
        require_known_before(graph, sees[decision], decisions[turn:])
        require_known_before(graph, decisions[:turn], decisions[turn:])
    clones = [
        _CloneView(name, frozenset(sees[name]), frozenset((must or {}).get(name, ()))) for name in decisions[::-1]
    ]
    search = _BackwardSearch(reward)
    found = (
        search.run(graph, clones, search.nearest)
        or (search.run(graph, clones, search.unavoidable) and search.run(graph, clones, search.minimal))
        or {}
    )
    if search.dead_end and not found:
        raise search.dead_end
    return {name: graph.in_order(found[name]) for name in decisions}


class _BackwardSearch:
    """Chooses inputs from the last decision to the first, and remembers the first `dead_end`."""

    def __init__(self, reward: str) -> None:
        self.reward = reward
        self.dead_end: WouldaError | None = None
        self._cost = 0

    def run(
        self, graph: ADMG, clones: list[_CloneView], choices: Callable[[ADMG, _CloneView], Iterator[Nodes]]
    ) -> dict[str, Nodes]:
        """The first of the `choices` that serve all clones, or nothing."""
        chosen: dict[str, Nodes] = {}
        trail = [(graph, choices(graph, clones[0]))] if clones else []
        while trail:
            graph, remaining = trail[-1]
            clone = clones[len(trail) - 1]
            inputs = next(remaining, None)
            if inputs is None:
                self.dead_end = self.dead_end or self._refusal(graph, clone)
                trail.pop()
                continue
            chosen[clone.decision] = inputs
            if len(trail) == len(clones):
                return chosen
            cut = graph.cut(into=clone.decision)
            graph = ADMG(cut.nodes, [*cut.directed, *((name, clone.decision) for name in inputs)], cut.bidirected)
            trail.append((graph, choices(graph, clones[len(trail)])))
        return {}

    def nearest(self, graph: ADMG, clone: _CloneView) -> Iterator[Nodes]:
        """The minimal set that is nearest to the reward, if there is one."""
        if clone.decision not in graph.ancestors(self.reward):
            yield clone.must
            return
        found = backdoor(graph, frozenset([clone.decision]), frozenset([self.reward]), clone.sees, clone.must)
        if found is not None:
            yield found

    def unavoidable(self, graph: ADMG, clone: _CloneView) -> Iterator[Nodes]:
        """What all sets share. If even that leaves an earlier decision no set, there is no need to search."""
        for found in self.nearest(graph, clone):
            others = {name: clone._replace(sees=clone.sees - {name}) for name in found - clone.must}
            yield found.difference(name for name in others if list(self.nearest(graph, others[name])))

    def minimal(self, graph: ADMG, clone: _CloneView) -> Iterator[Nodes]:
        """Every minimal set. Any but the one in hand lacks one of its members."""
        views = [clone.sees]
        tried = {clone.sees}
        given = set()
        while views:
            view = views.pop()
            self._cost += 1 + len(graph.nodes) // _NODES_AN_OBJECT
            if self._cost > MAX_OBJECTS:
                raise WouldaError("There are too many sets of inputs to search. Let the decisions see fewer variables.")
            for found in self.nearest(graph, clone._replace(sees=view)):
                narrower = [view - {name} for name in graph.in_order(found - clone.must)]
                views += [each for each in narrower if each not in tried]
                tried.update(narrower)
                if found not in given:
                    given.add(found)
                    yield found

    def _refusal(self, graph: ADMG, clone: _CloneView) -> WouldaError:
        decision = clone.decision
        helpful = clone.sees & graph.ancestors([decision, self.reward, *clone.must])
        path = open_path(graph.cut(out_of=decision), decision, self.reward, helpful - {self.reward})
        seen = f"all that could help ({listing(graph.in_order(helpful))})" if helpful else "nothing that could help"
        return WouldaError(
            f"No clone is sure to earn the expert's reward: {decision} sees {seen}, and the back door {path} stays "
            "open. Let it see what closes that path, or learn from rewards."
        )

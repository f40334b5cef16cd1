"""Which tables a sequential problem needs: a mechanism for each variable that bears on some reward.

Zhang and Bareinboim (2020), "Designing Optimal Dynamic Treatment Regimes: A Causal Reinforcement Learning Approach".
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from woulda.agents.factored.shown import ENDING, REWARD, Shown, with_edges
from woulda.agents.tabular.histories import intent_of
from woulda.envs.observations import STEP
from woulda.offline.mechanisms import Mechanism, mechanism_of
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.requisite import Views, requisite, rewired

_RETURN = "the return"
_REGIME = "the way of acting"


@dataclass(frozen=True, eq=False)
class Factors:
    """The part of what is `shown` that a best policy needs.

    Attributes:
        shown: All of it.
        state: The variables of the state that matter.
        views: The requisite part of each view, and that state.
        mechanisms: In the order of `shown`, as are their conditions. Only the reward's mean matters, so nothing is
            conditioned on the reward.
    """

    shown: Shown
    state: tuple[str, ...]
    views: Views
    mechanisms: tuple[Mechanism, ...]

    @classmethod
    def of(cls, shown: Shown) -> "Factors":
        """Drop what does not matter, and factorise the rest."""
        graph = shown.graph.project(shown.sources.keys() - {STEP})
        state: tuple[str, ...] = ()
        while True:
            goals = [*({REWARD, ENDING} & shown.sources.keys()), *(shown.carried[name] for name in state)]
            ahead = with_edges(graph, [(goal, _RETURN) for goal in goals])
            views = requisite(ahead, shown.views, frozenset([_RETURN]), shown.masked_by)
            acted = rewired(graph, views)
            kept = acted.ancestors([*goals, *views])
            if kept.intersection(shown.carried).issubset(state):
                break
            state = tuple(name for name in shown.carried if name in kept or name in state)
        views = {action: tuple(dict.fromkeys([*state, *view])) for action, view in views.items()}

        earlier: set[str] = set()
        mechanisms = []
        for name in shown.sources:
            if name in kept and name not in (*state, *views):
                among = earlier & acted.ancestors([REWARD, *views]) if name == REWARD else earlier
                mechanism = mechanism_of(graph, name, among)
                given = tuple(other for other in shown.sources if other in (STEP, *mechanism.given))
                mechanisms.append(mechanism._replace(given=given))
                earlier |= {name} - {REWARD}
        return cls(shown, state, views, tuple(mechanisms))

    def coarser(self, mechanism: Mechanism) -> list[Mechanism]:
        """The smaller tables that one leans on while it has few counts: given its parents, and then the intents too."""
        parents = set(self.shown.graph.parents(mechanism.variable))
        levels = [parents, parents.union(map(intent_of, self.views))]
        givens = dict.fromkeys(tuple(name for name in mechanism.given if name in level) for level in levels)
        return [mechanism._replace(given=given) for given in givens if given != mechanism.given]

    def left_out(self, mechanism: Mechanism) -> list[tuple[str, ...]]:
        """What, by the graph, says nothing more about a table's variable.

        That is each of some earlier variables alone, and then together those that were seen or chosen.
        """
        order = list(self.shown.sources)
        given = set(mechanism.given) - {STEP}
        earlier = [name for name in order[: order.index(mechanism.variable)] if name not in {*given, STEP, REWARD}]
        idle = [name for name in earlier if self._acted.d_separated(mechanism.variable, name, given)]
        played = {name for action, view in self.shown.views.items() for name in (*view, action)}
        together = tuple(name for name in idle if name in played)
        return [(name,) for name in idle] + [together] * (len(together) > 1)

    def is_fair(self, mechanism: Mechanism, natural: Collection[str], domain: int = 0) -> bool:
        """Whether logs from a `domain`, in which some actions came `natural`ly, are fair samples of a table.

        The table must be the same if the agent played in that domain, and then again if it acted as the logs did.
        """
        moved = with_edges(self._acted, [(_REGIME, name) for name in self.shown.differs[domain]])
        logged = with_edges(self._acted, [(intent_of(action), action) for action in natural])
        return all(
            graph.d_separated(mechanism.variable, _REGIME, set(mechanism.given) - {STEP})
            for graph in (moved, logged.cut(into=self.shown.randomised[domain]))
        )

    @cached_property
    def _acted(self) -> Graph:
        """The graph while the agent plays. Its way of acting sways its actions, and the states that it reaches."""
        edges = [(name, action) for action, view in self.views.items() for name in (*view, _REGIME)]
        return with_edges(self.shown.graph, [*edges, *((_REGIME, name) for name in self.shown.carried)])

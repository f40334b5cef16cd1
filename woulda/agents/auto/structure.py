"""What the briefed graph says, worked out before the first round: what to condition on, and which arms to play."""

from dataclasses import dataclass

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.briefed import considered_arms
from woulda.envs.briefing import Briefing
from woulda.envs.observations import index_of
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import current


@dataclass(frozen=True)
class Structure:
    """`menu` lists the arms worth playing. `situation[obs]` numbers an observation by the part that matters, `context`.

    `intents` is 1 unless the intent is seen and may matter. `confounded` says that a natural action may pay otherwise
    than the same action imposed. `graph` is None where the briefed one is of no use.
    """

    menu: Array
    context: tuple[str, ...]
    situation: Array
    intents: int
    confounded: bool
    graph: Graph | None

    @classmethod
    def of(cls, briefing: Briefing) -> "Structure":
        """What is sound in every model with the briefed graph."""
        arms, observations, reward = briefing.arms, briefing.observations, briefing.reward
        graph = _usable_graph(briefing)
        context = tuple(observations.shapes)
        confounded = not arms.optional
        if graph is not None and arms.optional:
            context = _relevant(graph, reward, context)
        elif graph is not None:
            action = arms.targets[0]
            before = graph.cut(out_of=action)  # Here the action's node is the intent, and the reward is an arm's.
            confounded = not before.d_separated(action, reward, context)
            context = _relevant(before, reward, context, [action] if confounded and briefing.intent else [])
        situation = np.zeros(1, np.int32)
        if observations.count:
            seen = observations.decode(np.arange(observations.count))
            situation = index_of({name: observations.values[name] for name in context}, seen, observations.count)
        any_may_be_best = graph is None or not arms.optional or briefing.masked or arms.soft
        menu = np.arange(len(arms)) if any_may_be_best else _menu(briefing)
        return cls(menu.astype(np.int32), context, situation, briefing.intents if confounded else 1, confounded, graph)

    def places(self, arms: int) -> Array:
        """The place of each of so many arms in the menu, or -1."""
        place = np.full(arms, -1)
        place[self.menu] = np.arange(len(self.menu))
        return place

    def skipped(self, briefing: Briefing) -> str:
        """What to add to a report that the graph may be false: which arms it has cost, and the remedy."""
        count = len(briefing.arms) - len(self.menu)
        if not count:
            return ""
        return (
            f" It still never plays the {count:,} of {len(briefing.arms):,} arms that the graph rules out, though one "
            'may be the best. Mend the graph, or set graph = "unknown".'
        )

    @property
    def situations(self) -> int:
        """How many observations are told apart."""
        return int(self.situation.max()) + 1


def _usable_graph(briefing: Briefing) -> Graph | None:
    """The graph, unless it leaves out the reward, an observation, or how the values of `prev` came about."""
    graph = briefing.graph
    needed = [briefing.reward, *briefing.observations.shapes]
    whole = len(set(needed) & set(graph.nodes)) == len(needed) and all(current(node) == node for node in graph.nodes)
    return graph if whole else None


def _relevant(graph: Graph, reward: str, context: tuple[str, ...], given: list[str] | None = None) -> tuple[str, ...]:
    """The context without the variables that say nothing more of the reward than the rest do (rule 1)."""
    for name in context:
        rest = tuple(other for other in context if other != name)
        if graph.d_separated(name, reward, [*rest, *(given or [])]):
            context = rest
    return context


def _menu(briefing: Briefing) -> Array:
    """The possibly optimal arms. For simple regret also the arm that sets nothing, since watching may teach most."""
    kept = considered_arms(briefing, "pomis")
    if not len(kept):  # The option `arms` left none of them.
        return np.arange(len(briefing.arms))
    return np.union1d(kept, [0]) if briefing.objective == "simple" and not briefing.arms[0] else kept

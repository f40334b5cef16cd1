"""What the briefed graph says, worked out before the first round: what to condition on, play, and credit."""

import functools
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from woulda._base.arrays import Array
from woulda.agents.briefed import considered_arms
from woulda.envs.briefing import Briefing
from woulda.envs.observations import index_of
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import current

Family = frozenset[str]  # the variables that some arms set


class Credit(NamedTuple):
    """Which arms a round informs. The arms that set the same variables are a family, and are numbered in mixed radix.

    Lists of lists are flat: those of item k run from `starts[k]` to `starts[k + 1]`.
    """

    table: Array  # [briefed arm, target]: the position that it sets, or -1
    family: Array  # [briefed arm]
    informed: Array  # for each family, the kept families that it informs
    informed_starts: Array
    members: Array  # for each family, its targets
    member_starts: Array
    first: Array  # [family]: the place in the menu of its first arm, or -1 if it is not kept
    sizes: Array  # [target]: how many values it has
    feedback_row: Array  # [target]: where the feedback shows it, or -1


@dataclass(frozen=True)
class Structure:
    """`menu` lists the arms worth playing, and `situation[obs]` numbers an observation by the part that matters.

    `intents` is 1 unless the intent is seen and may matter. `confounded` says that a natural action may pay otherwise
    than the same action imposed.
    """

    menu: Array
    context: tuple[str, ...]
    situation: Array
    intents: int
    confounded: bool
    credit: Credit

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
        prunes = graph is not None and arms.optional and not briefing.masked  # Else any arm may be the best one left.
        menu = _menu(briefing) if prunes else np.arange(len(arms))
        credit = _credit(briefing, graph, context, menu)
        return cls(menu.astype(np.int32), context, situation, briefing.intents if confounded else 1, confounded, credit)

    @property
    def situations(self) -> int:
        """How many observations are told apart."""
        return int(self.situation.max()) + 1


def informs(graph: Graph, reward: str, played: Family, other: Family, context: tuple[str, ...] = ()) -> bool:
    """Whether a round that sets `played` is a fair sample of the arm that sets `other` to the values that they took.

    What only `played` sets must not reach the reward past `other` (rule 3 of Pearl's do-calculus, 1995), and seeing
    what only `other` sets must be as good as setting it (rule 2).

    >>> chain = Graph.parse("Z -> X -> Y")
    >>> informs(chain, "Y", frozenset("Z"), frozenset("X")), informs(chain, "Y", frozenset("X"), frozenset("Z"))
    (True, False)
    >>> informs(chain.with_edges("X <-> Y"), "Y", frozenset("Z"), frozenset("X"))
    False
    """
    if not _causes(graph, reward, other).isdisjoint(played - other):
        return False
    seen = other - played
    return not seen or graph.cut(into=played, out_of=seen).d_separated(seen, reward, [*played, *context])


@functools.lru_cache(maxsize=4096)
def _causes(graph: Graph, reward: str, fixed: Family) -> Family:
    return graph.cut(into=fixed).ancestors(reward)


def _usable_graph(briefing: Briefing) -> Graph | None:
    """The graph, unless it leaves out the reward, an observation, or how the values of `prev` came about.

    Its rules are for hard interventions, so soft arms are played as flat ones.
    """
    graph = briefing.graph
    needed = [briefing.reward, *briefing.observations.shapes]
    whole = len(set(needed) & set(graph.nodes)) == len(needed) and all(current(node) == node for node in graph.nodes)
    return graph if whole and not briefing.arms.soft else None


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


def _credit(briefing: Briefing, graph: Graph | None, context: tuple[str, ...], menu: Array) -> Credit:
    arms = briefing.arms
    sets = arms.table >= 0
    opens = np.concatenate([[True], (sets[1:] != sets[:-1]).any(axis=1)])
    family = np.cumsum(opens) - 1
    members = [np.flatnonzero(row) for row in sets[opens]]
    names = tuple(frozenset(arms.targets[target] for target in each) for each in members)
    kept, places = np.unique(family[menu], return_index=True)
    first = np.full(len(names), -1)
    first[kept] = places
    shown = list(briefing.finite_feedback)
    played = range(len(names)) if briefing.logs else kept.tolist()
    informed = _informed(graph, briefing.reward, context, frozenset(shown), names, tuple(played), tuple(kept.tolist()))
    sizes = [len(arms.values[name]) for name in arms.targets]
    rows = [shown.index(name) if name in shown else -1 for name in arms.targets]
    return Credit(
        table=_for_kernels(arms.table),
        family=_for_kernels(family),
        informed=_for_kernels([item for each in informed for item in each]),
        informed_starts=_starts(informed),
        members=_for_kernels(np.concatenate(members)),
        member_starts=_starts(members),
        first=_for_kernels(first),
        sizes=_for_kernels(sizes),
        feedback_row=_for_kernels(rows),
    )


@functools.lru_cache(maxsize=8)  # Every batch of runs asks again.
def _informed(
    graph: Graph | None,
    reward: str,
    context: tuple[str, ...],
    shown: Family,
    families: tuple[Family, ...],
    played: tuple[int, ...],
    kept: tuple[int, ...],
) -> list[list[int]]:
    """For each family that is ever `played`, the `kept` ones that it informs, given what the feedback has `shown`."""
    informed: list[list[int]] = [[] for _ in families]
    for target in kept:
        other = families[target]
        hidden = other - shown
        causes = _causes(graph, reward, other) - other if graph else frozenset()
        for source in played:
            may_inform = graph and hidden <= families[source] and causes.isdisjoint(families[source])
            if source == target or (graph and may_inform and informs(graph, reward, families[source], other, context)):
                informed[source].append(target)
    return informed


def _starts(lists: Iterable[Sized]) -> Array:
    return _for_kernels(np.cumsum([0, *map(len, lists)]))


def _for_kernels(numbers: ArrayLike) -> Array:
    return np.array(numbers, np.int32, order="C")

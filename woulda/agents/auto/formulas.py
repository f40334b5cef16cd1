"""Each arm's mean reward as a sum of products of mechanisms, and which rounds are fair samples of each mechanism.

An arm has up to two exact formulas. The fine one goes through the causes of the reward that the agent is shown. The
coarse one is a single table of the reward, given the context and what the arm sets. For simple regret it may also have
a naive one, which is what the fine one would be if no cause were hidden.
"""

import functools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS, MAX_TABLE_NUMBERS
from woulda.agents.auto.structure import Structure
from woulda.agents.briefed import differing
from woulda.envs.briefing import Briefing
from woulda.offline.mechanisms import Mechanism, cells_of, factorise, informs
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.walks import reach

INTENT = "the intent"  # as a variable
STATISTICS = 3  # the cells in a row of the reward's table: plays, total and squares
MOST_TABLE_CELLS = MAX_TABLE_NUMBERS // 2**15  # in one table
MOST_PLACES = MAX_TABLE_NUMBERS // 2**10  # pairs of context and arm
MOST_CAUSES = MAX_OBJECTS // 500  # of the reward that are shown, past which no fine formula is looked for

Names = frozenset[str]


def setting(target: str) -> str:
    """The variable that is 0 where a target is left alone, and otherwise counts its values or alternatives from 1."""
    return f"the setting of {target}"


class RoundKind(NamedTuple):
    """A kind of round: the variables that it `fixed`, those `known` afterwards, and those whose mechanisms `differ`."""

    fixed: Names
    known: Names
    differ: Names = frozenset()


class Table(NamedTuple):
    """A mechanism, and the numbers of the regimes that inform it. Those of a `naive` one need not be fair samples."""

    mechanism: Mechanism
    regimes: frozenset[int]
    naive: bool = False


@dataclass(frozen=True)
class BanditView:
    """All that decides the formulas. It can be hashed, since every batch of runs needs the same ones.

    The `graph` also has the intent, which takes over the causes of the action, and the `setting` of each `soft` target,
    as one more parent of it. The `context` comes first in its `order`. Arrays are kept as the bytes of int32.
    """

    graph: Graph
    order: tuple[str, ...]
    reward: str
    context: tuple[str, ...]
    targets: tuple[str, ...]
    soft: Names
    optional: bool
    feedback: tuple[str, ...]
    variables: tuple[tuple[str, int], ...]  # with their sizes: the context, the settings, the rest, and the reward
    simple: bool  # whether only the final recommendation matters
    has_logs: bool
    domains: tuple[tuple[Names, Names], ...]  # what differs in each other domain, and what a trial set there
    arms_bytes: bytes
    menu_bytes: bytes

    @classmethod
    def of(cls, briefing: Briefing, structure: Structure) -> "BanditView | None":
        """None where the graph cannot say what rounds have in common, or contexts and arms are too many."""
        arms, graph, reward = briefing.arms, structure.graph, briefing.reward
        unseen_mask = briefing.masked and briefing.allowed is None  # Through it, a hidden cause would sway the action.
        if graph is None or unseen_mask or not set(arms.targets) <= set(graph.nodes) - {reward}:
            return None
        places = structure.situations * structure.intents * len(structure.menu)
        if places > MOST_PLACES or not graph.descendants(arms.targets).isdisjoint(structure.context):
            return None
        sizes = {name: len(briefing.observations.values[name]) for name in structure.context}
        if structure.intents > 1:
            sizes[INTENT] = structure.intents
            graph = _with_intent(graph, arms.targets[0])
        context = tuple(sizes)
        sizes |= {setting(name): len(arms.values[name]) + 1 for name in arms.targets}
        sizes |= {name: len(arms.values[name]) for name in arms.targets if name not in arms.alternatives}
        for name, values in briefing.finite_feedback.items():
            if name in graph.nodes and name != reward:
                sizes.setdefault(name, len(values))
        switches = [(setting(name), name) for name in arms.alternatives]
        first = graph.in_order(graph.ancestors(context))
        graph = Graph([*first, *graph.nodes], [*graph.directed, *switches], graph.bidirected)
        return cls(
            graph=graph,
            order=graph.nodes,
            reward=reward,
            context=context,
            targets=arms.targets,
            soft=frozenset(arms.alternatives),
            optional=arms.optional,
            feedback=tuple(briefing.finite_feedback),
            variables=(*sizes.items(), (reward, STATISTICS)),
            simple=briefing.objective == "simple",
            has_logs=briefing.logs is not None,
            domains=tuple(_domains(briefing)),
            arms_bytes=arms.table.astype(np.int32).tobytes(),
            menu_bytes=structure.menu.tobytes(),
        )

    @property
    def arms(self) -> Array:
        """The table of the briefed arms."""
        return np.frombuffer(self.arms_bytes, np.int32).reshape(-1, len(self.targets))

    @property
    def menu(self) -> Array:
        """The arms worth playing."""
        return np.frombuffer(self.menu_bytes, np.int32)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of values of each variable."""
        return dict(self.variables)

    @cached_property
    def switches(self) -> Names:
        """The settings of the soft targets, which every round fixes."""
        return frozenset(map(setting, self.soft))

    @cached_property
    def shown(self) -> Names:
        """The variables of the graph that every round of its own shows."""
        always = () if self.optional else self.targets
        return frozenset([*self.context, *always, *self.sizes.keys() & self.feedback, self.reward]) | self.switches

    @cached_property
    def regime_of_arm(self) -> tuple[list[RoundKind], Array]:
        """The regimes of its own domain, and the number of each briefed arm's, or -1 for an arm that is never met.

        Where there is one action, regime 0 is the agent's own, 1 a logged natural action and 2 a logged experiment.
        """
        if not self.optional:
            fixed, shown = frozenset(self.targets), self.shown
            logged = [RoundKind(frozenset(), shown), RoundKind(fixed, shown - {INTENT})] if self.has_logs else []
            return [RoundKind(fixed, shown), *logged], np.zeros(len(self.arms), np.int64)
        sets = (self.arms >= 0) & [name not in self.soft for name in self.targets]
        numbers: dict[bytes, int] = {}
        regimes: list[RoundKind] = []
        of_arm = np.full(len(sets), -1)
        for arm in range(len(sets)) if self.has_logs else self.menu.tolist():
            of_arm[arm] = numbers.setdefault(sets[arm].tobytes(), len(numbers))
            if len(numbers) > len(regimes):
                fixed = self.switches.union(self.targets[target] for target in np.flatnonzero(sets[arm]))
                regimes.append(RoundKind(fixed, self.shown if fixed <= self.shown else self.shown | fixed))
        return regimes, of_arm

    @cached_property
    def regimes(self) -> list[RoundKind]:
        """Those of its own domain, and then the same for each other one."""
        own, _ = self.regime_of_arm
        return own + [
            RoundKind(fixed | trial, known, differ) for differ, trial in self.domains for fixed, known, _ in own
        ]


def _domains(briefing: Briefing) -> Iterator[tuple[Names, Names]]:
    """What differs in each other domain, and what a trial set. The equation of the action is that of the intent."""
    for domain, names in differing(briefing).items():
        assert briefing.logs
        has_other_intent = not briefing.arms.optional and briefing.arms.targets[0] in names
        yield names | {INTENT} if has_other_intent else names, briefing.logs.randomised[domain]


def _with_intent(graph: Graph, action: str) -> Graph:
    """The intent has the causes of the action, and is its only one."""
    directed = [(cause, INTENT if effect == action else effect) for cause, effect in graph.directed]
    bidirected = [[INTENT if name == action else name for name in pair] for pair in graph.bidirected]
    return Graph(graph.nodes, [*directed, (INTENT, action)], bidirected)


def formulas(view: BanditView) -> Iterator[tuple[int, list[Table]]]:
    """A regime of the menu and the tables of a formula for its arms: coarse ones, then fine ones, then naive ones."""
    every: Iterable[tuple[int, list[Table]]] = _formulas(view, coarse=view.optional)
    if view.simple and view.optional and view.graph.bidirected:
        unconfounded = _formulas(replace(view, graph=Graph(view.graph.nodes, view.graph.directed)), coarse=False)
        naive = ((number, [table._replace(naive=True) for table in formula]) for number, formula in unconfounded)
        every = chain(every, naive)
    found = set()
    for number, formula in every:
        key = number, *map(key_of, formula)
        if key not in found:
            found.add(key)
            yield number, formula


def _formulas(view: BanditView, coarse: bool) -> Iterator[tuple[int, list[Table]]]:
    """Those that are exact under the view's graph, but for any that knows no more than flat beliefs do."""
    regimes, of_arm = view.regime_of_arm
    numbers = list(dict.fromkeys(of_arm[view.menu].tolist()))
    reduced = _reduced(view)
    tables = functools.cache(functools.partial(_table, view))
    for modelled in ([Names()] if coarse else []) + ([] if reduced is None else [reduced]):
        for number in numbers:
            fixed = regimes[number].fixed
            graph = view.graph.project(modelled.union(fixed, view.context, [view.reward]))
            mechanisms = _factors(view, graph, fixed)
            if max(cells_of(each, view.sizes) for each in mechanisms) > MOST_TABLE_CELLS:
                continue
            formula = [tables(graph, each) for each in mechanisms]
            shared = formula[0].regimes - ({number} if view.optional else set(range(len(regimes))))
            if shared or len(formula) > 1:
                yield number, formula


def key_of(table: Table) -> tuple[object, ...]:
    """What tables with the same counts have in common."""
    return table.mechanism.variable, frozenset(table.mechanism.given), table.regimes


def _factors(view: BanditView, graph: Graph, fixed: Collection[str]) -> list[Mechanism]:
    """The mechanisms whose product is the law of the reward and its causes, given the context."""
    return [each for each in factorise(graph, [view.reward, *view.context], fixed) if each.variable not in view.context]


def _table(view: BanditView, graph: Graph, mechanism: Mechanism) -> Table:
    """A mechanism of a projected `graph`. It holds those of the variables that the projection left out on its way."""
    kept = frozenset(graph.nodes)
    inside = reach(mechanism.component, lambda name: set(view.graph.parents(name)) - kept)
    fair = functools.cache(lambda fixed: informs(graph, fixed, mechanism))
    return Table(
        mechanism,
        frozenset(
            number
            for number, (fixed, known, differ) in enumerate(view.regimes)
            if inside.isdisjoint(fixed | differ) and known.issuperset(mechanism.given) and fair(fixed & kept)
        ),
    )


def _reduced(view: BanditView) -> Names | None:
    """The variables of the fine formulas: the shown causes of the reward, but for those that only add parameters.

    A variable that no arm affects and all domains share is projected out if that leaves fewer cells and confounds
    nothing. If a table is then still too large, so is any other without which there are fewer cells.
    """
    causes = view.graph.ancestors(view.reward) - view.graph.ancestors(view.context)
    needed = {view.reward, *view.context, *view.switches, *(causes & view.shown).intersection(view.targets)}
    graph = view.graph.project(needed | (causes & view.shown))
    if len(graph.nodes) > MOST_CAUSES:
        return None
    fixed = view.switches if view.optional else frozenset(view.targets).intersection(graph.nodes)

    def cells(graph: Graph) -> list[int]:
        return [cells_of(each, view.sizes) for each in _factors(view, graph, fixed)]

    def without(graph: Graph, spare: Iterable[str], may_confound: bool) -> Graph:
        before = graph
        for name in graph.in_order(set(spare).intersection(graph.nodes) - needed):
            smaller = graph.project(set(graph.nodes) - {name})
            if (may_confound or smaller.bidirected <= graph.bidirected) and sum(cells(smaller)) <= sum(cells(graph)):
                graph = smaller
        return graph if graph is before else without(graph, spare, may_confound)

    changed = [differ for differ, _ in view.domains]
    graph = without(graph, causes.difference(view.graph.descendants(view.targets), *changed), may_confound=False)
    if max(cells(graph)) > MOST_TABLE_CELLS:
        graph = without(graph, causes, may_confound=True)
    return frozenset(graph.nodes)

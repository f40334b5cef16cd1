"""The search by score, over rows from any settings and under any known edges."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Protocol

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.discovery.checks import other_parents
from woulda.offline.discovery.ges import Ges, LocalScore
from woulda.offline.discovery.knowledge import Knowledge, imposed
from woulda.offline.discovery.learned import LearnedGraph, edges_of
from woulda.offline.discovery.marks import completed, in_colliders, marks_of, members, paths
from woulda.offline.discovery.orders import OrderSearch
from woulda.offline.discovery.source import SettingCodes
from woulda.offline.discovery.work import Work


class Statistics(Protocol):
    """A test and a score, on some rows."""

    def p_value(self, x: int, y: int, given: Sequence[int]) -> float: ...

    def score(self, child: int, parents: Sequence[int]) -> float: ...


class ScoreSearch:
    """The `names` are those of the variables. The `settings` follow them in the rows, and `price` is that of a score.

    A variable is scored on the rows in which it follows its own equation (Cooper and Yoo, 1999).
    """

    def __init__(
        self,
        names: tuple[str, ...],
        settings: Sequence[SettingCodes],
        rows: Array,
        statistics: Callable[[Array], Statistics],
        work: Work,
        price: int,
    ) -> None:
        self.names = names
        self.size = len(names)
        self.rows = len(rows)
        self.work = work
        self.price = price
        self.targets = {k: names.index(each.target) for k, each in enumerate(settings, self.size) if each.target}
        self.hard = [k for k, each in enumerate(settings, self.size) if each.is_hard]
        self._pooled = statistics(rows)
        self._natural = {self.targets[k]: statistics(rows[rows[:, k] == 0]) for k in self.hard}
        self._set = cache(lambda k: statistics(rows[rows[:, k] != 0]))
        self._score = cache(self._score_of)

    def observed(self) -> tuple[Array, Array]:
        """The marks of GES, which takes every row for an observation, and the arrows of one graph that has them."""
        marks = Ges(self.size, lambda child, parents: self._score_of(child, parents, self._pooled), self.work).run()
        graph = LearnedGraph(self.names, edges_of(self.names, marks)).guess()
        return marks, np.array([[(a, b) in graph.directed for b in self.names] for a in self.names])

    def refined(self, start: Array, knowledge: Knowledge, alpha: float) -> tuple[Array, Array]:
        """The same, from a search over orders that starts at that of some arrows, and heeds settings and knowledge.

        A setting directs an arrow only if its reverse scores clearly worse, so that a few rows decide nothing.
        """
        size = self.size
        order = paths(start[:size, :size]).sum(axis=0).argsort(kind="stable").tolist()
        arrows = OrderSearch(size, self._score, knowledge, self.work).run(order)
        directed = np.pad(in_colliders(marks_of(arrows, arrows)[:size, :size]), (0, len(arrows) - size))
        margin = np.log(np.sqrt(self.rows) / alpha)
        for cause, effect in np.argwhere(arrows[:size, :size]).tolist():
            directed[cause, effect] |= _lead(arrows, cause, effect, self._score, size) > margin
        marks = imposed(marks_of(arrows, directed), knowledge.marks())
        marks[:size, :size] = completed(marks[:size, :size])
        return marks, arrows

    def adapted(self, knowledge: Knowledge, context: Sequence[int], level: float = 0) -> Knowledge:
        """A hard setting only decides which rows count.

        A setting may change the equation of a variable that is not its target only if it moves that variable, by tests
        at this `level`. Or else a cause of the target could pass for its effect.

        Nothing that follows an arm may explain the `context` by which it was chosen.
        """
        required, forbidden = knowledge.required.copy(), knowledge.forbidden.copy()
        for k, v in product(self.targets, range(self.size)):
            forbidden[k, v] = not (level and self._moves(k, v, level))
        for k in self.hard:
            required[k], forbidden[k, self.targets[k]] = False, True
        if len(required) > self.size:
            forbidden[np.ix_(np.setdiff1d(range(len(required)), context), np.array(context, int))] = True
        return replace(knowledge, required=required, forbidden=forbidden & ~required)

    def misses(self, arrows: Array, context: Sequence[int], level: float) -> bool:
        """Whether some setting with a known target changes the equation of another variable."""
        pairs = [(k, v) for k, target in self.targets.items() for v in range(self.size) if v not in (target, *context)]
        return any(self.p_value(k, v, members(arrows[:, v])) < level / len(pairs) for k, v in pairs)

    def p_value(self, other: int, child: int, given: Sequence[int]) -> float:
        """Of independence, in the rows in which the child follows its equation."""
        self.work.spend(self.price)
        return self._natural.get(child, self._pooled).p_value(other, child, given)

    def _moves(self, setting: int, variable: int, level: float) -> bool:
        """Whether the variable's law changes with the setting, or with the value that it gives its target."""
        target = self.targets[setting]
        if variable == target or self.p_value(setting, variable, []) < level:
            return True
        return self._set(setting).p_value(target, variable, []) < level

    def _score_of(self, child: int, parents: Sequence[int], statistics: Statistics | None = None) -> float:
        self.work.spend(self.price, "scores")
        return (statistics or self._natural.get(child, self._pooled)).score(child, parents)


def _lead(arrows: Array, cause: int, effect: int, score: LocalScore, size: int) -> float:
    """How much better an arrow scores than its reverse. That is 0 unless the settings treat its ends unlike."""
    shared = [each for each in other_parents(arrows, cause, effect) if each < size]

    def gain(parent: int, child: int) -> float:
        others = [*shared, *(each for each in members(arrows[:, child]) if each >= size)]
        return score(child, tuple(sorted([*others, parent]))) - score(child, tuple(others))

    return gain(cause, effect) - gain(effect, cause)

"""Counterfactuals by optimal transport: the rows of one action are moved onto those of another, as little as can be.

De Lara and others (2021), "Transport-based Counterfactual Models". The cost is the squared distance, in the variables'
own units. The result is the structural counterfactual exactly where that is the gradient of a convex function.
"""

import contextlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS, MAX_TABLE_NUMBERS
from woulda._base.progress import ProgressBar
from woulda.envs.naming import arm_values
from woulda.envs.problem import Problem
from woulda.envs.replay.history import History
from woulda.errors import WouldaError, listing, suggest

_MOST_PAIRS = MAX_TABLE_NUMBERS // 32  # of distinct rows, in one plan
_MOST_PLANNED_ROWS = MAX_OBJECTS // 5  # in all plans
_FEWEST_ROWS = 30  # of each action in a context
_NEIGHBOURS = 8  # of each row, that join the programme in a round
_TEMPERATURES = 0.3 ** np.arange(1, 8)
_SWEEPS = 80  # at each
_TOLERANCE = 1e-6  # of a reduced cost, where the rows' spread is 1


def by_affine_map(source: Array, target: Array) -> Array:
    """The source's rows under the optimal map between normal laws that have the two tables' means and covariances.

    >>> by_affine_map(np.array([[0.0], [2.0]]), np.array([[10.0], [14.0]])).round(9).tolist()
    [[10.0], [14.0]]
    """
    start, end = source - source.mean(axis=0), target - target.mean(axis=0)
    first, second = _root_of_covariance(start), _root_of_covariance(end)
    left, _, right = np.linalg.svd(first @ second)
    return np.asarray(target.mean(axis=0) + start @ np.linalg.pinv(first, 1e-12) @ left @ right @ second)


def _root_of_covariance(centred: Array) -> Array:
    _, sizes, axes = np.linalg.svd(centred / np.sqrt(len(centred)), full_matrices=False)
    return np.asarray(axes.T * sizes @ axes)


def by_plan(source: Array, target: Array) -> Array:
    """Each source row's mean destination in the optimal plan. Equal rows share theirs.

    >>> by_plan(np.array([[3.0], [1.0]]), np.array([[10.0], [20.0], [30.0], [40.0]])).tolist()
    [[35.0], [15.0]]
    """
    starts, place, supply = np.unique(source, axis=0, return_inverse=True, return_counts=True)
    ends, demand = np.unique(target, axis=0, return_counts=True)
    supply, demand = supply * len(target), demand * len(source)
    rows, columns, mass = _in_order(supply, demand)
    if source.shape[1] > 1 and min(len(starts), len(ends)) > 1:
        rows, columns, mass = _cheapest(starts, ends, supply / supply.mean(), demand / supply.mean(), (rows, columns))
    totals = np.column_stack([np.bincount(rows, mass * values[columns]) for values in ends.T])
    return np.asarray((totals / np.bincount(rows, mass)[:, None])[place.ravel()])


def _in_order(supply: Array, demand: Array) -> tuple[Array, Array, Array]:
    """The plan that keeps the rows' order, which is optimal on a line: where each mass comes from and goes, and it."""
    given, taken = np.cumsum(supply), np.cumsum(demand)
    edges = np.union1d(given, taken)
    return np.searchsorted(given, edges), np.searchsorted(taken, edges), np.diff(edges, prepend=0)


def _cheapest(
    starts: Array, ends: Array, supply: Array, demand: Array, feasible: tuple[Array, Array]
) -> tuple[Array, Array, Array]:
    """The optimal plan, by a linear programme over a few pairs. Pairs join it until none would lower its cost."""
    from scipy import sparse
    from scipy.optimize import linprog
    from scipy.spatial.distance import cdist

    costs = cdist(starts - starts.mean(axis=0), ends - ends.mean(axis=0), "sqeuclidean")  # A shift changes no plan.
    costs /= costs.mean()
    listed = _least(_nearly_reduced(costs, supply, demand))
    listed[feasible] = True
    while True:
        rows, columns = np.nonzero(listed)
        pair = np.tile(np.arange(len(rows)), 2)
        sums = sparse.csr_array((np.ones(len(pair)), (np.append(rows, len(starts) + columns), pair)))
        solved = linprog(costs[rows, columns], A_eq=sums, b_eq=np.append(supply, demand), method="highs-ipm")
        if not solved.success:
            raise WouldaError(f'No transport plan was found: {solved.message} Use transport="affine".')
        prices = solved.eqlin.marginals
        reduced = np.where(listed, 0, costs - prices[: len(starts), None] - prices[len(starts) :])
        if reduced.min() > -_TOLERANCE:
            return rows, columns, solved.x
        listed |= _least(reduced) & (reduced < 0)


def _nearly_reduced(costs: Array, supply: Array, demand: Array) -> Array:
    """The costs less nearly optimal prices, by Sinkhorn's iteration at falling temperatures. Cuturi (2013)."""
    reduced = costs.copy()
    for temperature in _TEMPERATURES:
        reduced -= reduced.min(axis=1, keepdims=True)
        reduced -= reduced.min(axis=0)
        kernel = np.exp(-np.minimum(reduced / temperature, 50))
        taking = np.ones(len(demand))
        for _ in range(_SWEEPS):
            giving = supply / (kernel @ taking)
            taking = demand / (giving @ kernel)
        reduced -= temperature * (np.log(giving)[:, None] + np.log(taking))
    return reduced


def _least(table: Array) -> Array:
    """Whether each entry is among the few least of its row or of its column."""
    found = np.zeros(table.shape, bool)
    for axis, length in enumerate(table.shape):
        count = min(_NEIGHBOURS, length)
        np.put_along_axis(found, np.argpartition(table, count - 1, axis).take(range(count), axis), True, axis)
    return found


@dataclass(frozen=True, eq=False)
class Transport:
    """A log of one-step episodes, ready to be moved between actions within each context.

    Attributes:
        problem: The model, which is asked only for its roles and for whether the action is confounded.
        kind: The optimal "plan" between the rows themselves, or the "affine" map between their means and covariances.
        names: The variables that move: the reward, and then the feedback.
        values: Theirs, as `[episode, variable]`.
        action: Each episode's.
        context: The number of each episode's context.
    """

    problem: Problem
    kind: str
    names: tuple[str, ...]
    values: Array
    action: Array
    context: Array

    @classmethod
    def of(cls, problem: Problem, history: History, kind: str) -> Self:
        """Refuse a log in which the actions' rows are not alike but for the action, or have no distances."""
        if kind not in ("plan", "affine"):
            raise WouldaError(f"There is no transport {kind!r:.60}. {suggest(kind, ['plan', 'affine'])}")
        roles = problem.roles
        if problem.sequential or history.turns or not (roles.action and len(problem.arms)):
            raise WouldaError(
                f"Transport needs one step and one action with a few values, unlike {problem.name!r}. Leave it out."
            )
        fixed = {*history.observed, roles.action, roles.reward, "t"}
        names = (roles.reward, *(name for name in history.seen if name not in fixed))
        for name in names:
            if history.seen[name].ndim > 1 or history.seen[name].dtype.kind not in "biuf":
                raise WouldaError(f"Transport moves numbers, and {name} is not one. Leave its column out of the log.")
        given = [history.seen[name] for name in history.observed]
        graph = problem.scm.graph
        adjusted = [name for name in history.observed if name in graph.nodes]
        if not (set(names) <= set(graph.nodes) and graph.is_backdoor(roles.action, names, adjusted)):
            if history.natural.any():
                raise WouldaError(
                    f"Transport needs actions whose rows differ only by the action, and in the model a natural "
                    f"{roles.action} is confounded with {listing(names)}. Give a log of imposed actions."
                )
            given.append(history.intents)  # The policy that imposed them may have read it.
        codes = [np.unique(each, axis=0, return_inverse=True)[1].ravel() for each in given]
        context = np.unique(np.column_stack([np.zeros(len(history)), *codes]), axis=0, return_inverse=True)[1].ravel()
        values = np.column_stack([history.seen[name] for name in names]).astype(float)
        return cls(problem, kind, names, values, history.action, context)

    def moved(self, episodes: Array, actions: Array) -> Array:
        """The values of some episodes under some actions, one for each, as `[episode, variable]`."""
        arms = len(self.problem.arms)
        cell = self.context * arms + self.action
        members = _groups(cell)
        found = self.values[episodes]
        changed = np.flatnonzero(actions != self.action[episodes])
        moves = []
        for key, places in _groups(cell[episodes[changed]] * arms + actions[changed]).items():
            start, action = divmod(key, arms)
            pair = [self._enough(members, each) for each in (start, start - start % arms + action)]
            moves.append((changed[places], *pair))
        self._require_affordable([(source, target) for _, source, target in moves])
        move = by_plan if self.kind == "plan" else by_affine_map
        with contextlib.closing(ProgressBar(len(moves), "Transporting", shown=True)) as bar:
            for places, source, target in moves:
                arrived = move(self.values[source], self.values[target])
                found[places] = arrived[np.searchsorted(source, episodes[places])]
                bar.advance(1)
        return np.asarray(found)

    def _enough(self, members: dict[int, Array], cell: int) -> Array:
        """The episodes with some context and action."""
        rows = members.get(cell, np.zeros(0, int))
        if len(rows) < _FEWEST_ROWS:
            action = arm_values(self.problem.arms)[cell % len(self.problem.arms)]
            where = " in one context" if self.context.any() else ""
            raise WouldaError(
                f"Transport needs {_FEWEST_ROWS} rows of each action that it moves from or to, and "
                f"{self.problem.roles.action} = {action!r} has {len(rows)}{where}. Log more, with contexts that repeat."
            )
        return rows

    def _require_affordable(self, moves: list[tuple[Array, Array]]) -> None:
        if self.kind != "plan" or len(self.names) == 1 or not moves:
            return
        sizes = np.array([[len(np.unique(self.values[rows], axis=0)) for rows in move] for move in moves])
        if sizes.prod(axis=1).max() > _MOST_PAIRS or sizes.sum() > _MOST_PLANNED_ROWS:
            raise WouldaError(
                f"Transport plans take {_MOST_PAIRS:,} pairs of distinct rows each and {_MOST_PLANNED_ROWS:,} rows in "
                f"all, and these have up to {sizes.prod(axis=1).max():,} and {sizes.sum():,}. Give a sample of the "
                'log, or use transport="affine".'
            )


def _groups(keys: Array) -> dict[int, Array]:
    """The places at which each key stands, in order."""
    order = np.argsort(keys, kind="stable")
    distinct, first = np.unique(keys[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, first)[1:], strict=True))

"""Counterfactuals by optimal transport: the rows of one action are moved onto those of another, as little as can be.

De Lara and others (2021), "Transport-based Counterfactual Models". The cost is the squared distance, in the variables'
own units. The result is the structural counterfactual exactly where that is the gradient of a convex function.
"""

import contextlib
from collections.abc import Mapping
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
from woulda.offline.estimation import effective_size, mean_unless_one

_MOST_PAIRS = MAX_TABLE_NUMBERS // 8  # of distinct rows, in one plan
_MOST_PLANNED_ROWS = MAX_OBJECTS // 5  # in all plans
_FEWEST_ROWS = 30  # of each action in a context


def by_affine_map(source: Array, target: Array, given: Array | None = None, taken: Array | None = None) -> Array:
    """The source's rows under the optimal map between normal laws that have the two tables' means and covariances.

    `given` and `taken` weight the two tables' rows.

    >>> by_affine_map(np.array([[0.0], [2.0]]), np.array([[10.0], [14.0]])).round(9).tolist()
    [[10.0], [14.0]]
    """
    (start, first), (end, second) = _mean_and_root(source, given), _mean_and_root(target, taken)
    left, _, right = np.linalg.svd(first @ second)
    return np.asarray(end + (source - start) @ np.linalg.pinv(first, 1e-12) @ left @ right @ second)


def _mean_and_root(rows: Array, weights: Array | None) -> tuple[Array, Array]:
    """The rows' mean, and the square root of their covariance."""
    shares = np.full(len(rows), 1 / len(rows)) if weights is None else weights / weights.sum()
    mean = rows[0] + shares @ (rows - rows[0])  # A constant column then leaves exact zeros.
    _, sizes, axes = np.linalg.svd((rows - mean) * np.sqrt(shares)[:, None], full_matrices=False)
    return mean, axes.T * sizes @ axes


def by_plan(source: Array, target: Array, given: Array | None = None, taken: Array | None = None) -> Array:
    """Each source row's mean destination in the optimal plan. Equal rows share theirs.

    >>> by_plan(np.array([[3.0], [1.0]]), np.array([[10.0], [20.0], [30.0], [40.0]])).tolist()
    [[35.0], [15.0]]
    """
    from woulda.offline import plans

    (starts, place), (ends, other) = (np.unique(rows, axis=0, return_inverse=True) for rows in (source, target))
    weights = np.bincount(place.ravel(), given), np.bincount(other.ravel(), taken)
    rows, columns, mass = plans.on_a_line(*weights) if source.shape[1] == 1 else plans.in_space(starts, ends, *weights)
    totals = np.column_stack([np.bincount(rows, mass * values[columns]) for values in ends.astype(float).T])
    return np.asarray((totals / np.bincount(rows, mass)[:, None])[place.ravel()])


@dataclass(frozen=True, eq=False)
class Transport:
    """A log of one-step episodes, ready to be moved between actions within each context.

    Attributes:
        problem: The model, which is asked only for its roles and for whether the action is confounded.
        kind: The optimal "plan" between the rows themselves, or the "affine" map between their means and covariances.
        names: The variables that move: the reward, and then the feedback.
        values: Theirs, as `[episode, variable]`.
        action: Each episode's.
        weights: The inverse of its logged propensity, or else 1. So weighted, the rows of each action are alike.
        given: What makes up each episode's context, by name.
        context: The number of that context.
        unproven: Whether only its propensity vouches for an episode, since the policy may have read an unseen intent.
    """

    problem: Problem
    kind: str
    names: tuple[str, ...]
    values: Array
    action: Array
    weights: Array
    given: Mapping[str, Array]
    context: Array
    unproven: Array

    @classmethod
    def of(cls, problem: Problem, history: History, kind: str, propensity: Array | None = None) -> Self:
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
        given = {name: history.seen[name] for name in history.observed}
        unproven = np.zeros(len(history), bool)
        graph = problem.scm.graph
        adjusted = [name for name in history.observed if name in graph.nodes]
        if not (set(names) <= set(graph.nodes) and graph.is_backdoor(roles.action, names, adjusted)):
            if history.natural.any():
                raise WouldaError(
                    f"Transport needs actions whose rows differ only by the action, and in the model a natural "
                    f"{roles.action} is confounded with {listing(names)}. Give a log of imposed actions."
                )
            unproven = history.intents < 0
            if not unproven.all():  # The policy that imposed them may have read it.
                intents = np.array([*map(str, arm_values(problem.arms)), "unseen"])
                given["intent"] = intents[history.intents]
        codes = [np.unique(each, axis=0, return_inverse=True)[1].ravel() for each in given.values()]
        context = np.unique(np.column_stack([np.zeros(len(history)), *codes]), axis=0, return_inverse=True)[1].ravel()
        values = np.column_stack([history.seen[name] for name in names]).astype(float)
        weights = np.full(len(history), np.nan) if propensity is None else 1 / propensity
        unproven &= not np.isnan(weights).any()
        return cls(
            problem, kind, names, values, history.action, np.nan_to_num(weights, nan=1), given, context, unproven
        )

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
            first = start - start % arms
            alike = [members.get(first + each, np.zeros(0, int)) for each in range(arms)]
            pair = [self._fit_to_move(alike, each) for each in (start - first, action)]
            moves.append((changed[places], *pair))
        self._require_affordable([(source, target) for _, source, target in moves])
        move = by_plan if self.kind == "plan" else by_affine_map
        with contextlib.closing(ProgressBar(len(moves), "Transporting", shown=True)) as bar:
            for places, source, target in moves:
                arrived = move(self.values[source], self.values[target], self.weights[source], self.weights[target])
                found[places] = arrived[np.searchsorted(source, episodes[places])]
                bar.advance(1)
        return np.asarray(found)

    def _fit_to_move(self, alike: list[Array], action: int) -> Array:
        """The episodes with one action, from those with each action in a context."""
        rows = alike[action]
        some = next(each[0] for each in alike if len(each))
        size = round(effective_size(self.weights[rows])) if len(rows) else 0
        if size < _FEWEST_ROWS:
            counted = "" if size == len(rows) else ", as weighted by their propensities"
            varied = [name for name, each in self.given.items() if len(np.unique(each)) * _FEWEST_ROWS > len(each) / 2]
            remedy = "Log more of that action."
            if varied:
                remedy = f"It needs contexts that repeat: observe coarser values of {listing(varied)}, or log more."
            raise WouldaError(
                f"Transport needs {_FEWEST_ROWS} rows of each action that it moves from or to, and the log has {size} "
                f"of {self._named(action, some)}{counted}. {remedy}"
            )
        if self.unproven[some]:
            others = np.zeros(sum(map(len, alike)) - len(rows))
            if share := mean_unless_one(np.append(self.weights[rows], others), None):
                raise WouldaError(
                    f"By their propensities, the rows of {self._named(action, some)} stand for {share:.0%} of all "
                    "rows, so transport cannot make the actions' rows alike. Log the intent, or leave out the "
                    "propensities if chance alone chose the actions."
                )
        return rows

    def _named(self, action: int, episode: int) -> str:
        """An action in an episode's context."""
        context = ", ".join(f"{name} = {each[episode].tolist()!s:.20}" for name, each in self.given.items())
        return f"{self.problem.roles.action} = {arm_values(self.problem.arms)[action]!r}" + (
            context and f" with {context}"
        )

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

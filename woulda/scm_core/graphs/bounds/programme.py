"""The least value of a ratio of polynomials in events' probabilities, over all distributions that the data allow.

A ratio of linear forms is a linear programme (Charnes and Cooper, 1962). Any other is first bounded by linear
programmes, and then left to SCIP, if it is installed. Whenever time runs out, the bound so far is valid.
"""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, linprog, milp

from woulda._base.arrays import Array
from woulda.scm_core.graphs.bounds.response_types import Event, Frequencies, Limits, Marginals
from woulda.scm_core.queries.answer import impossible

Monomial: TypeAlias = tuple[Event, ...]  # the product of their probabilities
Polynomial: TypeAlias = Mapping[Monomial, float]

ONE: Polynomial = {(): 1.0}
CLOSE = 1e-6  # Values are equal if they differ by less, as a share of the query's range.
_TOLERANCES = {"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9}
_FIXED = 1e-9  # the width of a probability's range, if the data determine it
_SIMPLEX = 20_000  # unknowns, past which the interior-point method is used
_TIMED_OUT, _INFEASIBLE = 1, 2  # SciPy's statuses


class Extreme(NamedTuple):
    """A `value` that no distribution goes below, and a `point` near it. If that `attains` it, it is the least."""

    value: float
    point: Array | None = None
    attains: bool = False


class Programme:
    """The distributions of response types under which each of some `frequencies` lies within its `limits`.

    The `space` must cover their events, and those that are asked about.
    """

    def __init__(self, space: Marginals, frequencies: Sequence[Frequencies], limits: Sequence[Limits]) -> None:
        self.space = space
        events = space.matrix(event for each in frequencies for event in each.events)
        given = space.matrix(event for each in frequencies for event in each.given)
        least, most = (np.concatenate([np.zeros(0), *(each[side] for each in limits)]) for side in (0, 1))
        above = sparse.csr_array(given * least[:, None]) - events
        below = events - sparse.csr_array(given * most[:, None])
        is_exact = least == most
        self._zero = sparse.vstack([space.agreement, above[is_exact]], "csr")
        self._negative = sparse.vstack([above[~is_exact], below[~is_exact]], "csr")
        self._ranges: dict[Event, tuple[float, float]] = {}
        self.has_timed_out = False

    def is_empty(self, deadline: float) -> bool:
        """Whether it is shown in time that no distribution will do."""
        return bool(self._solved({}, ONE, deadline).status == _INFEASIBLE)

    def anywhere(self, wanted: Sequence[Event]) -> Array | None:
        """Some distribution, if there is any. Each `wanted` event that can occur at all does so in it."""
        matrix = self.space.matrix(wanted)
        total = self.linear({}, ONE, math.inf).point
        while total is not None and (lacking := list(itertools.compress(wanted, matrix @ total <= _FIXED))):
            found = self.linear({(event,): -1.0 for event in lacking}, ONE, math.inf)
            if found.point is None or -found.value <= len(lacking) * 2 * _FIXED:
                break
            total = total + found.point
        return None if total is None else total / total[0]

    def value(self, polynomial: Mapping[Monomial, Any], point: Array) -> Any:
        """A polynomial at one distribution. Its coefficients may be arrays."""
        events = events_of(polynomial)
        chance = dict(zip(events, self.space.matrix(events) @ point, strict=True))
        return sum(weight * math.prod(chance[event] for event in term) for term, weight in polynomial.items())

    def linear(self, top: Polynomial, bottom: Polynomial, deadline: float) -> Extreme:
        """The least ratio of two linear forms. It is infinite if there is no distribution to take it at."""
        scale = max(map(abs, top.values()), default=0.0) or 1.0
        size = max(bottom.values(), default=0.0) or 1.0
        found = self._solved(scaled(top, 1 / scale), scaled(bottom, 1 / size), deadline)
        if found.success:
            return Extreme(float(found.fun) * scale / size, found.x / found.x[0], True)
        return Extreme(math.inf if found.status == _INFEASIBLE else -math.inf)

    def least(self, top: Polynomial, bottom: Polynomial, span: tuple[float, float], deadline: float) -> Extreme:
        """The least of `top / bottom`, which is known to lie in the `span`."""
        if not _is_linear(top, bottom):
            self._find_ranges(events_of([*top, *bottom]), (time.monotonic() + deadline) / 2)
            top, bottom = self._simplified(top), self._simplified(bottom)
        if not _is_linear(top, bottom):
            return self._nonlinear(top, bottom, span, deadline)
        found = self.linear(top, bottom, deadline)
        if found.value == math.inf and bottom.keys() != {()} and not self.is_empty(deadline):
            raise impossible()
        return found._replace(value=float(np.clip(found.value, *span))) if found.attains else Extreme(span[0])

    def _solved(self, top: Polynomial, bottom: Polynomial, deadline: float) -> Any:
        cost, total = (
            np.array(list(form.values())) @ self.space.matrix(term[0] if term else () for term in form)
            for form in (top, bottom)
        )
        equal = sparse.vstack([sparse.csr_array(total[None]), self._zero])
        seconds = max(deadline - time.monotonic(), 0.0)
        # HiGHS's interior-point method has no time limit if that has passed before it starts, as it can in presolving.
        is_interior = self.space.size > _SIMPLEX and seconds > 1
        options = _TOLERANCES | {"time_limit": seconds, "presolve": not is_interior}
        zeros, first = np.zeros(self._negative.shape[0]), np.eye(1, equal.shape[0])[0]
        method = "highs-ipm" if is_interior else "highs-ds"
        found = linprog(cost, self._negative, zeros, equal, first, method=method, options=options)
        self.has_timed_out |= found.status == _TIMED_OUT
        return found

    def _find_ranges(self, events: Sequence[Event], deadline: float) -> None:
        """The least and the most probability of each event. A solution often shows others' least to be 0."""
        new = [event for event in events if event not in self._ranges]
        matrix = self.space.matrix(new)
        seen = np.ones(len(new))
        for place, event in enumerate(new):
            ends = [0.0, -1.0]
            for side, sign in enumerate((1.0, -1.0)):
                if (side or seen[place] > 0) and time.monotonic() < deadline:
                    found = self.linear({(event,): sign}, ONE, deadline)
                    if found.point is not None:
                        ends[side] = found.value
                        seen = np.minimum(seen, matrix @ found.point)
            self._ranges[event] = max(ends[0], 0.0), max(-ends[1], ends[0], 0.0)

    def _simplified(self, polynomial: Polynomial) -> Polynomial:
        """The same, with numbers for the probabilities that the data determine."""
        found: dict[Monomial, float] = defaultdict(float)
        for term, weight in polynomial.items():
            is_free = {event: self._ranges[event][1] - self._ranges[event][0] > _FIXED for event in term}
            weight *= math.prod(self._ranges[event][0] for event in term if not is_free[event])
            found[tuple(filter(is_free.get, term))] += weight
        return {term: weight for term, weight in found.items() if weight}

    def _relaxed(self, polynomial: Polynomial, deadline: float) -> Extreme:
        """Keep one factor of each term, and put the others at the worst end of their ranges. Try each kind in turn."""
        best = Extreme(-math.inf)
        for kind in dict.fromkeys(map(_variables, events_of(polynomial))) or [()]:
            form: dict[Monomial, float] = defaultdict(float)
            for term, weight in polynomial.items():
                ranked = sorted(term, key=lambda event: _variables(event) != kind)
                form[tuple(ranked[:1])] += weight * math.prod(
                    self._ranges[each][int(weight < 0)] for each in ranked[1:]
                )
            found = self.linear(form, ONE, deadline)
            if found.attains and found.value > best.value:
                best = found
        return best

    def _nonlinear(self, top: Polynomial, bottom: Polynomial, span: tuple[float, float], deadline: float) -> Extreme:
        value, point, _ = self._relaxed(top, deadline)
        sign = -1.0 if value >= 0 else 1.0
        divisor = bottom[()] if bottom.keys() == {()} else sign * self._relaxed(scaled(bottom, sign), deadline).value
        value = float(np.clip(value / divisor, *span)) if divisor > 0 else span[0]

        def attains(value: float, point: Array | None) -> bool:
            chance = 0.0 if point is None else self.value(bottom, point)
            if point is None or chance <= _FIXED:
                return False
            return bool(abs(self.value(top, point) / chance - value) <= 10 * CLOSE * (span[1] - span[0]))

        if not attains(value, point) and has_scip() and time.monotonic() < deadline:
            value, better = self._branched(top, bottom, (value, span[1]), deadline)
            point = point if better is None else better
        return Extreme(value, point, attains(value, point))

    def _branched(
        self, top: Polynomial, bottom: Polynomial, span: tuple[float, float], deadline: float
    ) -> tuple[float, Array | None]:
        """SCIP's dual bound, which is valid whenever it stops, and the best distribution that it found."""
        import pyscipopt

        model = pyscipopt.Model()
        model.hideOutput()
        unknowns = [model.addVar(lb=float(place == 0), ub=1.0) for place in range(self.space.size)]

        def sums(matrix: sparse.csr_array) -> Iterable[Any]:
            for row in map(slice, matrix.indptr[:-1], matrix.indptr[1:]):
                pairs = zip(matrix.data[row].tolist(), matrix.indices[row].tolist(), strict=True)
                yield pyscipopt.quicksum(weight * unknowns[place] for weight, place in pairs)

        events = events_of([*top, *bottom])
        chance = {event: model.addVar(lb=self._ranges[event][0], ub=self._ranges[event][1]) for event in events}
        model.addConss([total == 0 for total in sums(self._zero)] + [total <= 0 for total in sums(self._negative)])
        for event, total in zip(events, sums(self.space.matrix(events)), strict=True):
            model.addCons(total == chance[event])
        scale = max(map(abs, span)) or 1.0
        size = max(bottom.values(), default=0.0) or 1.0
        over, under = (
            pyscipopt.quicksum(weight * pyscipopt.quickprod(map(chance.get, term)) for term, weight in form.items())
            for form in (scaled(top, 1 / scale / size), scaled(bottom, 1 / size))
        )
        ratio = model.addVar(lb=span[0] / scale, ub=span[1] / scale)
        model.addCons(over <= ratio * under)
        model.setObjective(ratio)
        seconds = min(max(deadline - time.monotonic(), 0.0), 1e9)
        model.setParams({"limits/time": seconds, "limits/absgap": CLOSE, "numerics/feastol": 1e-7})
        model.optimizeNogil()
        if model.getStatus() == "userinterrupt":
            raise KeyboardInterrupt
        if model.getStatus() == "infeasible":  # only by rounding
            return span[0], None
        point = np.array([model.getVal(each) for each in unknowns]) if model.getNSols() else None
        return float(np.clip(model.getDualbound() * scale, *span)), point


def summed_ends(
    space: Marginals, seen: Sequence[Event], limits: Limits, asked: Sequence[Event], weights: Array
) -> tuple[float, float] | None:
    """The range of a weighted sum over strata that each have a distribution of their own, if each can have one.

    A stratum has a row of `limits` on the probabilities of the `seen` events, and of `weights` for the `asked` ones.
    """
    each = sparse.eye_array(len(weights))
    rules = [
        LinearConstraint(sparse.kron(each, space.agreement, "csr"), 0, 0),
        LinearConstraint(sparse.kron(each, space.matrix(seen), "csr"), limits[0].ravel(), limits[1].ravel()),
    ]
    unknowns = Bounds(np.tile(np.arange(space.size) == 0, len(weights)), 1)
    scale = np.abs(weights).max() or 1.0
    cost = (weights @ space.matrix(asked)).ravel() / scale
    low, high = (milp(sign * cost, bounds=unknowns, constraints=rules) for sign in (1, -1))
    return (float(low.fun * scale), -float(high.fun * scale)) if low.success and high.success else None


def has_scip() -> bool:
    """Whether the extra `bounds` is installed."""
    try:
        import pyscipopt  # noqa: F401
    except ImportError:
        return False
    return True


def events_of(terms: Iterable[Monomial]) -> list[Event]:
    """Each event of some terms, once."""
    return list(dict.fromkeys(event for term in terms for event in term))


def scaled(polynomial: Polynomial, factor: float) -> Polynomial:
    """A polynomial times a number."""
    return {term: weight * factor for term, weight in polynomial.items()}


def _is_linear(*polynomials: Polynomial) -> bool:
    return all(len(term) <= 1 for each in polynomials for term in each)


def _variables(event: Event) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for (name, _), _ in event))

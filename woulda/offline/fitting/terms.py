"""The terms that a regression may add up: lines, curves and products of its parents, each with its expression."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.fitting.variables import FittedVariable

_KNOTS = 12
_PARTS = 8
_YEAR = 365.25  # days
_FAR_FROM_ZERO = 20  # spreads. Such a number is centred, so that its products can be told from it.
_NUMBERED_GROUPS = 100  # So few whole numbers may be the names of groups.
_FEWEST_ROWS = 10  # on either side of a knot or a step
_LEAST_SHARE = 0.002  # of the rows, on either side of a step


@dataclass(frozen=True)
class Factor:
    """A function `of` the `amounts` of some parents, by name. Its `source` is the one that it reads, if only one."""

    source: str
    text: str
    of: Callable[[Mapping[str, Array]], Array] = field(compare=False)


Term: TypeAlias = tuple[Factor, ...]
"""A product."""


def written(term: Term) -> str:
    """A term's expression."""
    return " * ".join(factor.text for factor in term)


def values_of(term: Term, amounts: Mapping[str, Array]) -> Array:
    """A term's value in each row."""
    first, *others = (factor.of(amounts) for factor in term)
    return np.asarray(math.prod(others, start=first.astype(float)))


def indicators(parent: FittedVariable) -> list[Term]:
    """One for each value but the first."""
    levels = parent.levels.tolist()
    return [_equals(parent, levels[place], parent.literal(place)) for place in range(1, parent.size)]


def lines(parent: FittedVariable) -> list[Term]:
    """A number as it is, and labels as indicators."""
    if parent.categorical:
        return indicators(parent)
    numbers = parent.amounts
    spread = float(numbers.std())
    middle = _rounded(numbers.mean(), spread) if abs(numbers.mean()) > _FAR_FROM_ZERO * spread > 0 else 0
    return [_term(parent, _centred(parent, middle), lambda x: x - middle)]


def curves(parent: FittedVariable, bounded_slope: bool) -> list[Term]:
    """A square, a cube, a logarithm, hinges, and indicators of whole numbers. A chain of powers could explode."""
    if parent.categorical or parent.size == 2:
        return []
    numbers = np.sort(parent.amounts)
    spread = float(numbers.std())
    if not spread or len(numbers) < 3 * _FEWEST_ROWS:
        return []
    middle = _rounded(numbers.mean(), spread)
    terms = [] if bounded_slope else [_power(parent, middle, power) for power in (2, 3)]
    if (least := float(f"{numbers[0]:.3g}")) > 0 and numbers[-1] > 3 * least:
        terms.append(_term(parent, f"log(max({parent.text}, {least!r}))", lambda x: np.log(np.maximum(x, least))))
    share = (1 - np.cos(np.linspace(0, np.pi, _KNOTS + 2)[1:-1])) / 4 + np.linspace(0, 0.5, _KNOTS + 2)[1:-1]
    places = (share * len(numbers)).astype(int).clip(_FEWEST_ROWS, len(numbers) - _FEWEST_ROWS - 1)
    knots = dict.fromkeys(
        _rounded(knot, numbers[places[-1]] - numbers[places[0]] or spread) for knot in numbers[places]
    )
    terms += [_hinge(parent, knot) for knot in knots if numbers[0] < knot < numbers[-1]]
    distinct = numbers[np.append(True, np.diff(numbers) > 0)]
    if len(distinct) <= min(_NUMBERED_GROUPS, len(numbers) / _FEWEST_ROWS) and (distinct % 1 == 0).all():
        terms += [_equals(parent, level, f"{level:.0f}") for level in distinct.tolist()]
    return terms + (_calendar(parent) if parent.is_date else [])


def _calendar(date: FittedVariable) -> list[Term]:
    """Weekdays, from Monday at 0; and waves and steps in each day and year, if the dates go round them."""
    days = np.ptp(date.amounts)
    weekday = f"({date.text} + 3) // 1 % 7"
    terms = [_term(date, f"({weekday} >= 5)", lambda x: (x + 3) // 1 % 7 >= 5)]
    terms += [_term(date, f"({weekday} == {day})", partial(_is_weekday, day)) for day in range(7)]
    for length, parts in [(1, 24)] * bool((date.amounts % 1).any()) + [(_YEAR, 12)]:
        if days > length:
            terms += [_later_in(date, length, round(length * part / parts - 1e-6, 7)) for part in range(1, parts)]
            terms += [_wave(date, name, turns * math.tau / length) for name in ("sin", "cos") for turns in (1, 2)]
    return terms


def _is_weekday(day: int, days: Array) -> Array:
    return np.asarray((days + 3) // 1 % 7 == day)


def _later_in(date: FittedVariable, length: float, edge: float) -> Term:
    return _term(date, f"({date.text} % {length} > {edge!r})", lambda x: x % length > edge)


def _wave(date: FittedVariable, name: str, rate: float) -> Term:
    return _term(date, f"{name}({rate!r} * {date.text})", lambda x: getattr(np, name)(rate * x))


class Steps:
    """Finds where a step in a number would explain most of some residuals."""

    def __init__(self, parent: FittedVariable) -> None:
        self._parent = parent
        self._order = np.argsort(parent.amounts)
        self._numbers = parent.amounts[self._order]
        cuts = np.flatnonzero(np.diff(self._numbers) > 0)
        fewest = max(_FEWEST_ROWS, _LEAST_SHARE * len(self._numbers))
        self._cuts = cuts[(cuts >= fewest) & (cuts < len(self._numbers) - fewest)]

    def best(self, residuals: Array) -> list[Term]:
        """One step, or none if there are too few rows."""
        if not len(self._cuts):
            return []
        below = self._cuts + 1.0
        sums = np.cumsum(residuals[self._order] - residuals.mean())[self._cuts]
        return [self._after(self._cuts[np.argmax(sums**2 / (below * (len(residuals) - below)))])]

    def spaced(self) -> list[Term]:
        """Steps that cut the rows into about equal parts."""
        places = np.linspace(0, len(self._cuts), _PARTS + 1)[1:-1].astype(int)
        return [self._after(cut) for cut in np.unique(self._cuts[places[places < len(self._cuts)]])]

    def _after(self, cut: int) -> Term:
        low, high = self._numbers[cut : cut + 2]
        edge = _rounded((low + high) / 2, 10 * (high - low))
        return _term(self._parent, f"({self._parent.text} > {edge!r})", lambda x: x > edge)


class TermTable:
    """Some rows of some parents, and their terms at mean 0 and spread 1."""

    def __init__(self, parents: Sequence[FittedVariable], rows: int) -> None:
        self.parents = parents
        self.rows = rows
        self.amounts = {parent.name: parent.amounts for parent in parents}
        self._columns: dict[Term, Array] = {}
        self._scales: dict[Term, tuple[float, float]] = {}

    @cached_property
    def steps(self) -> dict[str, Steps]:
        """Those of each parent that is a number."""
        return {each.name: Steps(each) for each in self.parents if not each.categorical and each.size != 2}

    def scale(self, term: Term) -> tuple[float, float]:
        """A term's mean and spread. That of a constant is infinite, so that it gets no weight."""
        if term not in self._scales:
            values = values_of(term, self.amounts)
            middle = float(values.mean())
            values -= middle
            spread = math.sqrt(values @ values / self.rows)
            self._scales[term] = middle, spread if spread > 1e-12 * abs(middle) else math.inf
            self._columns[term] = (values / self._scales[term][1]).astype(np.float32)
        return self._scales[term]

    def rough(self, terms: Sequence[Term]) -> Array:
        """A column for each term, in single precision."""
        table = np.empty((self.rows, len(terms)), np.float32, order="F")
        for place, term in enumerate(terms):
            self.scale(term)
            table[:, place] = self._columns[term]
        return table

    def design(self, terms: Sequence[Term], others: Iterable[FittedVariable] = ()) -> Array:
        """A column of ones and one for each term: of its own rows, or of `others` of the same parents."""
        amounts = {parent.name: parent.amounts for parent in others} or self.amounts
        table = np.ones((len(next(iter(amounts.values()))), len(terms) + 1), order="F")
        for place, term in enumerate(terms, 1):
            middle, spread = self.scale(term)
            column = np.subtract(values_of(term, amounts), middle, out=table[:, place])
            column *= 1 / spread
        return table


def _term(parent: FittedVariable, text: str, function: Callable[[Array], Array]) -> Term:
    name = parent.name
    return (Factor(name, text, lambda amounts: function(amounts[name])),)


def _equals(parent: FittedVariable, level: float, literal: str) -> Term:
    return _term(parent, f"({parent.text} == {literal})", lambda x: x == level)


def _power(parent: FittedVariable, middle: float, power: int) -> Term:
    return _term(
        parent, f"{_centred(parent, middle)} ** {power}", lambda x: np.asarray(math.prod([x - middle] * power))
    )


def _hinge(parent: FittedVariable, knot: float) -> Term:
    return _term(parent, f"max({_less(parent, knot)}, 0)", lambda x: np.maximum(x - knot, 0))


def _centred(parent: FittedVariable, middle: float) -> str:
    return f"({_less(parent, middle)})" if middle else parent.text


def _less(parent: FittedVariable, number: float) -> str:
    return f"{parent.text} {'+' if number < 0 else '-'} {abs(number)!r}" if number else parent.text


def _rounded(number: float, spread: float) -> float:
    """A number to within a twentieth of a spread, in few digits."""
    rounded = round(float(number), 1 - math.floor(math.log10(spread)))
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e9 else rounded

"""A query as a ratio of polynomials in the probabilities of events, which are numbers wherever they are identified.

Given its parents, each copy of a variable in the query's worlds reads one cell of its response type. A way for all
the worlds to turn out is therefore one event in each c-component, and its probability is their product. Correa, Lee
and Bareinboim (2021), "Nested Counterfactual Identification from Arbitrary Surrogate Experiments".
"""

import contextlib
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda._base.rows import grouped
from woulda.errors import WouldaError
from woulda.scm_core.base import BaseSCM
from woulda.scm_core.finite.elimination import joint, refuse_reachable_faults
from woulda.scm_core.finite.network import Network
from woulda.scm_core.graphs.admg import ADMG
from woulda.scm_core.graphs.bounds.programme import Monomial, events_of
from woulda.scm_core.graphs.bounds.records import GraphRecords, c_components
from woulda.scm_core.graphs.bounds.response_types import Event, TooManyTypes, too_many_types
from woulda.scm_core.inversion.posterior import matches
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import Expr, Function, constant, variable
from woulda.scm_core.language.labels import position, positions
from woulda.scm_core.queries.answer import impossible
from woulda.scm_core.queries.syntax import read_query
from woulda.scm_core.queries.twin import TwinNetwork, origin
from woulda.scm_core.system import QUERY, System, blame
from woulda.scm_core.walks import causal_order, reach

Drawn: TypeAlias = dict[Monomial, Array]  # a polynomial with coefficients from the data, and from each redrawn copy

_MECHANISM = "python"  # the operation of an unknown equation, whose arguments are the parents
_TARGET = f"{QUERY}@target"


class Ratio(NamedTuple):
    """A query's value is `offset + top / bottom`, and that ratio lies in the `span`.

    It rests on the mechanisms of some `variables`, and its worlds have `settings` of some. The events in `evidence`
    bear on whether its condition can occur, even where they cancel from the ratio.
    """

    top: Drawn
    bottom: Drawn
    span: tuple[float, float]
    offset: float
    variables: frozenset[str]
    settings: frozenset[str]
    evidence: list[Event]

    @property
    def events(self) -> list[Event]:
        """Those whose probabilities are unknown."""
        return events_of([*self.top, *self.bottom])


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class _AnyModel(BaseSCM):
    """A model of which only the graph and the values are known. That is enough to lay out a query's worlds."""

    diagram: ADMG

    @cached_property
    def system(self) -> System:
        equations = {}
        for name, values in self.choices.items():
            parents = self.diagram.parents(name)
            unknown = Function(partial(_first, values), parents, {})
            equations[name] = Expr(_MECHANISM, tuple(map(variable, parents)), unknown)
        return System(equations, self.choices)

    @cached_property
    def choices(self) -> Mapping[str, Array]:
        return {name: np.asarray(values) for name, values in self.values.items()}

    @cached_property
    def network(self) -> Network:
        return Network.of_nodes({})


def _first(values: Array, /, **_: Array) -> object:
    return values[0]


def expanded(text: str, records: GraphRecords, identifies: bool = True) -> Ratio:
    """Read a query. Unless it `identifies` what it can, every event stays an unknown."""
    query = read_query(text)
    values = {name: domain.tolist() for name, domain in records.domains.items()}
    twin = TwinNetwork(_AnyModel(equations=dict.fromkeys(values, 0), values=values, diagram=records.graph), query)
    if query.kind == "P" and twin.targets:
        raise WouldaError(f"{text!r:.80} is a whole distribution. Bound one event at a time, as in P(Y=1 | do(X=0)).")
    asked = Expr("+", (constant(0), *map(variable, twin.queried)))
    worlds = _Expansion(twin, records, identifies)
    bottom = _moment(worlds.outcomes(constant(1)), 0)
    evidence = worlds.evidence(bottom)
    if not any(weights[0] for weights in evidence.values()):
        raise impossible()
    facts = worlds.variables, frozenset(name for name, _ in twin.settings), events_of(evidence)
    if query.kind == "Var":
        outcomes, _, width = _from_least(worlds.outcomes(asked))
        mean = _moment(outcomes, 1)
        top = _sum([(1, _product(_moment(outcomes, 2), bottom)), (-1, _product(mean, mean))])
        return Ratio(top, _product(bottom, bottom), (0.0, width**2 / 4), 0.0, *facts)
    terms = [(factor, *_from_least(worlds.outcomes(term))) for factor, term in _terms(asked, twin.system.equations)]
    top = _sum((factor, _moment(outcomes, 1)) for factor, outcomes, _, _ in terms)
    reaches = np.array([factor * width for factor, _, _, width in terms])
    span = float(reaches[reaches < 0].sum()), float(reaches[reaches > 0].sum())
    return Ratio(top, bottom, span, math.fsum(factor * least for factor, _, least, _ in terms), *facts)


_Outcomes: TypeAlias = list[tuple[float, Monomial, Array]]  # values, each with its probability as a term


def _terms(expr: Expr, equations: Mapping[str, Expr], factor: float = 1.0) -> Iterator[tuple[float, Expr]]:
    """A weighted sum's terms. Each has fewer worlds than the whole, and may have a formula."""
    numbers = [arg for arg in expr.args if arg.op == "constant" and arg.value.shape == (1,)]
    if expr.op == "name" and origin(expr.value) == QUERY and not equations[expr.value].sites:
        yield from _terms(equations[expr.value], equations, factor)
    elif expr.op in ("+", "neg"):
        for arg in expr.args:
            yield from _terms(arg, equations, -factor if expr.op == "neg" else factor)
    elif expr.op == "*" and len(numbers) == len(expr.args) - 1:
        other = next(arg for arg in expr.args if arg not in numbers)
        yield from _terms(other, equations, factor * math.prod(float(each.value[0]) for each in numbers))
    elif expr.op == "/" and numbers == [expr.args[-1]] and len(expr.args) == 2 and numbers[0].value[0]:
        yield from _terms(expr.args[0], equations, factor / float(numbers[0].value[0]))
    elif expr.op != "constant" or expr.value[0]:
        yield factor, expr


def _moment(outcomes: _Outcomes, power: int) -> Drawn:
    return _sum((value**power, {term: weights}) for value, term, weights in outcomes)


def _from_least(outcomes: _Outcomes) -> tuple[_Outcomes, float, float]:
    """The outcomes less their least value, that value, and their range. Solvers lose a small range of large values."""
    values = [value for value, _, _ in outcomes] or [0.0]
    least = min(values)
    return [(value - least, term, weights) for value, term, weights in outcomes], least, max(values) - least


def _sum(parts: Iterable[tuple[float, Drawn]]) -> Drawn:
    total: Drawn = {}
    for factor, polynomial in parts:
        for term, weights in polynomial.items():
            total[term] = total.get(term, 0) + factor * weights
    return {term: weights for term, weights in total.items() if weights.any()}


def _product(one: Drawn, other: Drawn) -> Drawn:
    if len(one) * len(other) > MAX_OBJECTS:
        raise too_many_types(name for term in one for event in term for (name, _), _ in event)
    return _sum((1, {tuple(sorted(a + b)): first * second}) for a, first in one.items() for b, second in other.items())


class _Ways:
    """The ways in which things have turned out so far. Each has `weights`, and a code in each of the `columns`."""

    def __init__(self, draws: int, names: Collection[str]) -> None:
        self.columns: dict[object, Array] = {}
        self.levels: dict[str, Array] = {}  # what a variable's codes stand for
        self.weights = np.ones((1, 1 + draws))
        self._names = names

    def __len__(self) -> int:
        return len(self.weights)

    def branch(self, name: str, levels: Array) -> None:
        """Each way goes on with each of a variable's values."""
        if len(self) * len(levels) > MAX_OBJECTS:
            raise too_many_types(self._names)
        codes = np.tile(np.arange(len(levels)), len(self))
        self.take(np.arange(len(self)).repeat(len(levels)))
        self.columns[name], self.levels[name] = codes, levels

    def take(self, rows: Array) -> None:
        self.columns = {key: column[rows] for key, column in self.columns.items()}
        self.weights = self.weights[rows]

    def distinct(self, keys: Iterable[object]) -> tuple[Array, Array]:
        """One way for each combination in some columns, and which of those each way is like."""
        return grouped([self.columns[key] for key in keys] or [np.zeros(len(self), int)])

    def forget(self, keys: Iterable[object]) -> None:
        """Drop some columns. Ways that differed only there become one, and impossible ones go."""
        for key in keys:
            del self.columns[key]
        self.take(np.flatnonzero(self.weights.any(axis=1)))
        first, like = self.distinct(self.columns)
        weights = np.zeros((len(first), self.weights.shape[1]))
        np.add.at(weights, like, self.weights)
        self.take(first)
        self.weights = weights


class _Expansion:
    """Sums over the ways in which a query's worlds can turn out."""

    def __init__(self, twin: TwinNetwork, records: GraphRecords, identifies: bool) -> None:
        self._twin = twin
        self._records = records
        self._graph = records.graph
        self._identifies = identifies
        self._rank = {name: rank for rank, name in enumerate(self._graph.nodes)}
        equations = twin.system.equations
        self.variables = self._graph.ancestors(map(origin, _mechanisms(equations)))
        if any(count > 1 for count in twin.sites.values()):
            raise WouldaError("One random setting acts in several of the query's worlds. Bound each world by itself.")
        seen = {name: constant(value) for name, value in twin.observed.items() if name in _mechanisms(equations)}
        bearing = self._bearing(seen)
        settled = {name: value for name, value in seen.items() if name not in bearing}
        self._settled = settled
        self._equations = {name: expr.substitute(settled) for name, expr in equations.items()}
        self._evidence = {name: value for name, value in twin.observed.items() if name in bearing}

    def _bearing(self, seen: Collection[str]) -> set[str]:
        """What is tied to the targets, other than through a value that was seen. Other evidence cancels."""
        equations = self._twin.system.equations
        ties: dict[object, list[object]] = {name: [] for name in equations}
        links: list[tuple[object, object]] = [
            (name, parent) for name, expr in equations.items() for parent in expr.names if parent not in seen
        ]
        mechanisms = _mechanisms(equations)
        groups = {name: group for group in c_components(self._graph, map(origin, mechanisms)) for name in group}
        for one, other in links + [(name, groups[origin(name)]) for name in mechanisms]:
            ties[one].append(other)
            ties.setdefault(other, []).append(one)
        start: list[object] = [name for name in self._twin.queried if name not in seen]
        return {name for name in reach(start, ties.__getitem__) if isinstance(name, str)}

    def evidence(self, bottom: Drawn) -> Drawn:
        """The probability of all the evidence, if that is cheap. Otherwise `bottom`, the part that does not cancel."""
        if self._evidence.keys() != self._twin.observed.keys():
            with contextlib.suppress(TooManyTypes):
                bottom = _moment(self._outcomes(constant(1), self._twin.system.equations, self._twin.observed), 0)
        return bottom

    def outcomes(self, target: Expr) -> _Outcomes:
        """The values of an expression, each with the probability of it and the evidence."""
        return self._outcomes(target.substitute(self._settled), self._equations, self._evidence)

    def _outcomes(self, target: Expr, every: Mapping[str, Expr], evidence: Mapping[str, object]) -> _Outcomes:
        every = {**every, _TARGET: target}
        needed = reach([_TARGET, *evidence], lambda name: every[name].names)
        ranked = sorted(needed, key=lambda name: (self._rank.get(origin(name), -1), name))
        equations = {name: every[name] for name in causal_order({name: every[name].names for name in ranked}, "")}
        ways = _Ways(self._records.draws, {origin(name) for name in _mechanisms(equations)})
        if self._identifies and self._start_by_formula(ways, equations, evidence):
            equations = {name: expr for name, expr in equations.items() if expr.op != _MECHANISM}
            for name in evidence.keys() & ways.columns.keys():
                ways.take(matches(ways.levels[name], evidence[name])[ways.columns[name]])
        unknowns = self._walk(ways, equations, evidence)
        found = []
        for row, value in enumerate(ways.levels[_TARGET][ways.columns[_TARGET]].tolist()):
            events = (listed[ways.columns[place][row]] for place, listed in enumerate(unknowns))
            found.append((float(value), tuple(sorted(filter(None, events))), ways.weights[row]))
        return found

    def _start_by_formula(self, ways: _Ways, equations: Mapping[str, Expr], evidence: Collection[str]) -> bool:
        """If all that is read lies in one world and `identify` gives its distribution, start from that."""
        mechanisms = _mechanisms(equations)
        copies = {origin(name): name for name in mechanisms}
        do: dict[str, int] = {}
        for name in mechanisms:
            for parent, arg in zip(self._graph.parents(origin(name)), equations[name].args, strict=True):
                if arg.op == "constant":
                    at = position(parent, self._records.domains[parent], arg.value[0])
                    if parent in copies or do.setdefault(parent, at) != at:
                        return False
                elif arg.value != copies.get(parent):
                    return False
        read = {parent for expr in equations.values() if expr.op != _MECHANISM for parent in expr.names}
        outcome = self._graph.in_order(own for own, name in copies.items() if name in read or name in evidence)
        table = None
        if outcome and len(copies) == len(mechanisms):
            with contextlib.suppress(TooManyTypes):
                table = self._records.effect(outcome, do)
        if table is None or np.isnan(table).any():
            return False
        for own in outcome:
            ways.branch(copies[own], self._records.domains[own])
        ways.weights = table.reshape(len(ways), -1)
        ways.forget(())
        return True

    def _walk(self, ways: _Ways, equations: Mapping[str, Expr], evidence: Mapping[str, object]) -> list[list[Event]]:
        """Go through the equations. Each c-component gets a numbered column, for its event among those returned."""
        mechanisms = _mechanisms(equations)
        groups = c_components(self._graph, map(origin, mechanisms))
        members = [[name for name in mechanisms if origin(name) in group] for group in groups]
        closes = {names[-1]: names for names in members}
        readers = Counter([_TARGET, *mechanisms, *(parent for expr in equations.values() for parent in expr.names)])
        unknowns: list[list[Event]] = []
        for name, expr in equations.items():
            if expr.op == _MECHANISM:
                self._respond(ways, name, expr)
            else:
                self._compute(ways, name, expr)
            if name in evidence:
                ways.take(matches(ways.levels[name], evidence[name])[ways.columns[name]])
            closed = closes.get(name, [])
            if closed:
                ways.columns[len(unknowns)], events = self._close(ways, closed)
                unknowns.append(events)
            readers.subtract([*expr.names, *closed])
            unread = [key for key in ways.columns if isinstance(key, str) and readers[key] <= 0]
            ways.forget([*unread, *((each,) for each in closed)])
        return unknowns

    def _respond(self, ways: _Ways, name: str, expr: Expr) -> None:
        """Give a copy each value, or that of an earlier copy that read the same cell. `(name,)` holds its cell."""
        records = self._records
        parents = self._graph.parents(origin(name))
        if math.prod(records.sizes[parent] for parent in parents) > MAX_OBJECTS:
            raise too_many_types([origin(name), *parents])
        cell = np.zeros(len(ways), int)
        for parent, arg in zip(parents, expr.args, strict=True):
            at = positions(records.domains[parent], arg.value if arg.op == "constant" else ways.levels[arg.value])
            cell = cell * records.sizes[parent] + (at if arg.op == "constant" else at[ways.columns[arg.value]])
        earlier = [key[0] for key in ways.columns if isinstance(key, tuple) and origin(key[0]) == origin(name)]
        ways.columns[name,] = cell
        ways.branch(name, records.domains[origin(name)])
        for other in earlier:
            columns = ways.columns
            ways.take((columns[other,] != columns[name,]) | (columns[other] == columns[name]))

    def _compute(self, ways: _Ways, name: str, expr: Expr) -> None:
        """Add a setting, or a part of the query."""
        if not expr.sites:
            read = {parent: ways.levels[parent][ways.columns[parent]] for parent in expr.names}
            with blame(name):
                values = Evaluator(read, len(ways)).result(expr) if len(ways) else np.zeros(0)
            ways.levels[name], ways.columns[name] = np.unique(values, return_inverse=True)
            return
        inputs = {parent: ways.levels[parent] for parent in expr.names}
        system = System({name: expr}, {})
        network = Network(system, inputs, system.probe(self._twin.probe, lenient=True))
        if not network.covers([name]):
            raise WouldaError("Bounds need finite variables. Draw by bernoulli or categorical in the query.")
        refuse_reachable_faults(network)
        table = joint(network, [*inputs, name])
        ways.branch(name, network.values[name])
        ways.weights = ways.weights * table[tuple(ways.columns[each] for each in (*inputs, name))][:, None]

    def _close(self, ways: _Ways, copies: Sequence[str]) -> tuple[Array, list[Event]]:
        """Weigh each way by its event in one c-component, if that is identified. The rest are listed after ()."""
        first, like = ways.distinct([*copies, *((name,) for name in copies)])
        filled = []
        for name in copies:
            shape = [self._records.sizes[parent] for parent in self._graph.parents(origin(name))]
            cells = np.transpose(np.unravel_index(ways.columns[name,][first], [1, *shape]))[:, 1:].tolist()
            values = ways.columns[name][first].tolist()
            filled.append([((origin(name), tuple(cell)), value) for cell, value in zip(cells, values, strict=True)])
        listed: dict[Event, int] = {(): 0}
        codes = np.zeros(len(first), int)
        weights = np.ones((len(first), ways.weights.shape[1]))
        for row, cells_read in enumerate(zip(*filled, strict=True)):
            event = tuple(sorted(set(cells_read)))
            chance = self._chance(event) if self._identifies else None
            if chance is None:
                codes[row] = listed.setdefault(event, len(listed))
            else:
                weights[row] = chance
        ways.weights = ways.weights * weights[like]
        return codes[like], list(listed)

    def _chance(self, event: Event) -> Array | None:
        """An event's probability, if it could happen in one world and `identify` gives it."""
        own = {name: value for (name, _), value in event}
        world = dict(own)
        for (name, cell), _ in event:
            for parent, value in zip(self._graph.parents(name), cell, strict=True):
                if world.setdefault(parent, value) != value:
                    return None
        table = self._records.effect(own, {name: value for name, value in world.items() if name not in own})
        chance = None if table is None else table[tuple(own[name] for name in sorted(own, key=self._rank.__getitem__))]
        return None if chance is None or np.isnan(chance).any() else chance


def _mechanisms(equations: Mapping[str, Expr]) -> list[str]:
    return [name for name, expr in equations.items() if expr.op == _MECHANISM]

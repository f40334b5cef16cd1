"""From a query and data to bounds, their interval, and the two models that attain them."""

import contextlib
import itertools
import math
import time
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import stdtrit

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS
from woulda._base.progress import ProgressBar
from woulda.errors import WouldaError, import_extra, listing
from woulda.scm_core.graphs.admg import ADMG, Nodes
from woulda.scm_core.graphs.bounds.checks import Reconciled, reconciled, require_independences
from woulda.scm_core.graphs.bounds.expansion import Drawn, Ratio, expanded
from woulda.scm_core.graphs.bounds.programme import CLOSE, Extreme, Monomial, Programme, has_scip, scaled
from woulda.scm_core.graphs.bounds.records import PRIORS, GraphRecords, c_components
from woulda.scm_core.graphs.bounds.response_types import (
    Event,
    Limits,
    TooManyTypes,
    TypeSpace,
    spaces_of,
    too_many_types,
)
from woulda.scm_core.graphs.bounds.result import QueryBounds
from woulda.scm_core.graphs.bounds.tabled import TabledModel

_GRACE = 0.5  # seconds that the quickest of several programmes always gets
_DIGITS = 12  # of a bound that are not a solver's rounding, on the scale of the query's range


def bounds(
    query: str,
    records: GraphRecords,
    confidence: float = 0.95,
    seconds: float = 20.0,
    neural: bool = False,
    seed: int = 0,
) -> QueryBounds:
    """`Graph.bounds`, once the data are read."""
    if not isinstance(confidence, Real) or not 0 < confidence < 1:
        raise WouldaError(f"confidence must lie between 0 and 1, as 0.95 does, not {confidence!r:.60}.")
    if not isinstance(seconds, Real) or not seconds >= 0:
        raise WouldaError(f"seconds must be a number, 0 or more, not {seconds!r:.60}.")
    trial = None
    if neural:
        import_extra("torch", "deep", "A neural causal model")
        from woulda.scm_core.graphs.bounds._networks import IdentifiabilityTest

        trial = IdentifiabilityTest(expanded(query, records, identifies=False), records, seed)
    deadline = time.monotonic() + seconds
    ratio = expanded(query, records)
    stand_in, is_equivalent = _with_one_cause_each(records, ratio)
    steps = (4 if records.samples else 2) * (1 if stand_in is None else 2)
    with contextlib.closing(ProgressBar(steps, "Bounding", shown=True)) as bar:
        own = _SolvedQuery(ratio, records, deadline, bar)
        solutions = [own]
        if stand_in is not None:
            with contextlib.suppress(TooManyTypes):
                others = records.on(stand_in)
                other = _SolvedQuery(expanded(query, others), others, deadline, bar)
                solutions = [other] if is_equivalent and not other.doubts() else [own, other]
        risk = (1 - confidence) / len(solutions)
        interval = _overlap([each.interval(risk) for each in solutions]) if records.samples else None
    low, high = _overlap([each.ends for each in solutions])
    note = " ".join(solutions[0].doubts())
    tested = trial.run() if trial else None
    return QueryBounds(low, high, not note, own.method, interval, confidence, note, tested, _ExtremeModels(own))


def exact_ends(query: str, records: GraphRecords) -> tuple[float, float]:
    """The bounds alone, for a small programme, with the frequencies taken as exact."""
    return _SolvedQuery(expanded(query, records), records, math.inf, ProgressBar(2, "", shown=False)).ends


def _with_one_cause_each(records: GraphRecords, ratio: Ratio) -> tuple[ADMG | None, bool]:
    """A graph that allows all that this one does, with every `<->` edge in each open c-component, if this lacks one.

    The second value says whether it allows no more. A variable with no parents, which nothing sets, may as well be a
    parent of those that share its hidden causes. That keeps it apart from the others, as an instrument must be.
    """
    graph = records.graph
    partial = set().union(*(each for each in _open_components(graph, ratio) if _missing_edges(graph, each)))
    if not partial:
        return None, True
    directed, bidirected = set(graph.directed), set(graph.bidirected)
    for name in graph.in_order(partial - ratio.settings):
        is_natural = all(name in each.nodes and name not in source.do for source, each in records.graphs.items())
        if is_natural and not any(child == name for _, child in directed):
            spouses = [other for other in graph.nodes if frozenset((name, other)) in bidirected]
            directed |= {(name, other) for other in spouses}
            bidirected = {edge for edge in bidirected if name not in edge}
            bidirected |= set(map(frozenset, itertools.combinations(spouses, 2)))
    moved = ADMG(graph.nodes, directed, bidirected)
    bidirected |= {frozenset(pair) for each in c_components(moved, partial) for pair in _missing_edges(moved, each)}
    return ADMG(graph.nodes, directed, bidirected), bidirected <= graph.bidirected


def _open_components(graph: ADMG, ratio: Ratio) -> list[Nodes]:
    """The c-components in which a query has unknowns."""
    unknown = _variables(ratio.events)
    return [members for members in c_components(graph, graph.nodes) if members & unknown]


class _SolvedQuery:
    """One query's programme, and its two `extremes`. Those that are attained are points of the last of its `spaces`."""

    def __init__(self, ratio: Ratio, records: GraphRecords, deadline: float, bar: ProgressBar) -> None:
        self.records = records
        self.ratio = ratio
        self._deadline = deadline
        self._bar = bar
        self._events = ratio.events
        degree = max(map(len, [*ratio.top, *ratio.bottom]))
        self.method = ("identification", "linear programming", "polynomial programming")[min(degree, 2)]
        graph = records.graph
        self.components = c_components(graph, graph.nodes)
        bearing = _open_components(graph, ratio)
        records.require_repeats(parent for members in bearing for name in members for parent in graph.parents(name))
        require_independences(records, graph.ancestors(ratio.variables.union(*bearing)))
        for members in self.components:
            if members & ratio.variables and members not in bearing and (len(members) > 1 or len(records.graphs) > 1):
                with contextlib.suppress(TooManyTypes):
                    reconciled(records, members, self._share(4))
        try:
            self._lay_out(bearing, is_exact=True)
        except TooManyTypes:  # Later members of a c-component can tighten the bounds, but need not be read.
            unknown = _variables(self._events)
            earlier = [members for members in c_components(graph, graph.ancestors(unknown)) if members & unknown]
            try:
                self._lay_out(earlier, is_exact=True)
            except TooManyTypes:
                self._lay_out(earlier, is_exact=False)
        self._limits = [limits for part in self.parts for limits in part.limits]
        self._is_slow = False  # whether the last space has run out of time, where there is a quicker one
        self._visited: list[tuple[Programme, Array]] = []
        self.extremes = self._extremes(self._limits)
        self.ends = self._ends(self.extremes)

    def interval(self, risk: float) -> tuple[float, float]:
        """The bounds where the frequencies move within simultaneous limits, widened by the identified parts' error."""
        ratio = self.ratio
        has_formulas = any(np.ptp(weights) for weights in (*ratio.top.values(), *ratio.bottom.values()))
        claims = sum(len(each.events) for each in self._frequencies if each.sampled)
        risk /= 2 if has_formulas and claims else 1
        low, high = self.ends
        if claims:
            pairs = zip(self._frequencies, self._limits, strict=True)
            limits = [_union(each.limits(risk / (2 * claims)), own) for each, own in pairs]
            ends = self._ends(self._extremes(limits))
            low, high = min(low, ends[0]), max(high, ends[1])
        margin = 0.0
        if has_formulas:
            error = max(itertools.starmap(self._error, self._visited), default=math.inf)
            margin = error * float(stdtrit(self.records.draws // len(PRIORS), 1 - risk / 2))
        least, most = (ratio.offset + end for end in ratio.span)
        return max(low - margin, least), min(high + margin, most)

    def doubts(self) -> list[str]:
        """Each reason why the bounds may not be sharp."""
        graph = self.records.graph
        found = []
        if any(part.is_widened for part in self.parts):
            found.append("No model gives just these frequencies, so they were widened within their sampling error.")
        if self.ends[1] - self.ends[0] <= CLOSE * (self.ratio.span[1] - self.ratio.span[0]):
            return found
        if not isinstance(self.spaces[-1], TypeSpace):
            found.append(
                "The exact programme is too large, so they are those of a looser one. Fewer values would help."
            )
        elif not all(extreme.attains for extreme in self.extremes):
            lacks_extra = self.method.startswith("polynomial") and not has_scip()
            found.append(
                "Tighter bounds need the 'bounds' extra. In a clone of woulda, run: pip install \".[bounds]\""
                if lacks_extra
                else "No model was found that attains them. More seconds may tighten them."
            )
        for part in self.parts:
            whole = next(members for members in self.components if members >= part.members)
            if others := graph.in_order(whole - part.members):
                found.append(f"They leave out what {listing(others)} may show, which would take too many types.")
            for a, b in _missing_edges(graph, part.members)[:1]:
                found.append(
                    f"They may not use that `{a} <-> {b}` is missing: one hidden cause stands for a c-component."
                )
        return found

    def _lay_out(self, components: Sequence[Nodes], is_exact: bool) -> None:
        self.parts: list[Reconciled] = [
            reconciled(self.records, members, self._share(3), self._events, is_exact) for members in components
        ]
        self._frequencies = [each for part in self.parts for each in part.frequencies]
        events = [*self._events, *(event for each in self._frequencies for event in each.events)]
        self.spaces = spaces_of(events, self.records.sizes, self._events, is_exact)
        self.spaces[-1].matrix(self._events)  # refuses too many entries

    def _share(self, parts: int) -> float:
        """The time by which one of some `parts` of what is left must be done."""
        now = time.monotonic()
        return now + (self._deadline - now) / parts

    def _extremes(self, limits: Sequence[Limits]) -> list[Extreme]:
        """The least value of the ratio, and that of its negative."""
        programmes = [Programme(space, self._frequencies, limits) for space in self.spaces]
        least, most = self.ratio.span
        return [self._least(programmes, 1, (least, most)), self._least(programmes, -1, (-most, -least))]

    def _least(self, programmes: Sequence[Programme], sign: int, span: tuple[float, float]) -> Extreme:
        """The best bound that the programmes give in their time. A loose one's solution need not be a model."""
        top, bottom = scaled(_of_data(self.ratio.top), sign), _of_data(self.ratio.bottom)
        best = Extreme(-math.inf)
        for programme in programmes[:-1] if self._is_slow else programmes:
            if self._events:
                grace = _GRACE if len(programmes) > 1 and programme is programmes[0] else 0.0
                deadline = max(self._share(self._bar.total - self._bar.done), time.monotonic() + grace)
                found = programme.least(top, bottom, span, deadline)
            else:
                found = Extreme(float(np.clip(top.get((), 0.0) / bottom[()], *span)), np.ones(1), True)
            if found.point is not None:
                self._visited.append((programme, found.point))
            is_model = found.attains and isinstance(programme.space, TypeSpace)
            best = found if is_model else Extreme(max(best.value, found.value))
            self._is_slow |= len(programmes) > 1 and programmes[-1].has_timed_out
        self._bar.advance(1)
        return best

    def _ends(self, extremes: Sequence[Extreme]) -> tuple[float, float]:
        digits = _DIGITS - math.ceil(math.log10(max(map(abs, self.ratio.span)) or 1))
        ends = self.ratio.offset + extremes[0].value, self.ratio.offset - extremes[1].value
        low, high = sorted(round(end, digits) + 0.0 for end in ends)
        return low, high

    def _error(self, programme: Programme, point: Array) -> float:
        """How far the query moves, at one distribution of types, when the identified parts are drawn again."""
        top, bottom = (programme.value(each, point) for each in (self.ratio.top, self.ratio.bottom))
        if not bottom.all():
            return math.inf
        values = top / bottom
        squares = (values[1:] - values[0]) ** 2
        return math.sqrt(max(squares[turn :: len(PRIORS)].mean() for turn in range(len(PRIORS))))


class _ExtremeModels:
    """Gives the fields of the two extreme models when asked. Each c-component has one hidden cause: its type."""

    def __init__(self, solution: _SolvedQuery) -> None:
        self._records = solution.records
        self._components = solution.components
        self._solved = {part.members for part in solution.parts}
        self._space = solution.spaces[-1]
        self._evidence = solution.ratio.evidence
        self._extremes = solution.extremes
        self._doubts = " ".join(solution.doubts())

    def __call__(self) -> list[dict[str, Any]]:
        graph = self._records.graph
        for members in self._components:
            if edges := "; ".join(map(" <-> ".join, _missing_edges(graph, members))):
                raise WouldaError(
                    f"The models would have one hidden cause for {listing(graph.in_order(members))}, which the graph "
                    f"rules out. Bound the query on graph.with_edges({edges!r}), which allows it."
                )
        if not all(each.attains for each in self._extremes) or not self._solved.issubset(self._components):
            raise WouldaError(f"No models are known to attain these bounds. {self._doubts}")
        shared = {members: self._any(members) for members in self._components if members not in self._solved}
        return [self._fields(extreme, shared) for extreme in self._extremes]

    def _any(self, members: Nodes) -> tuple[TypeSpace, Array | None]:
        """Types that give the data, for a c-component that cancels from the query. They let its condition occur."""
        part = reconciled(self._records, members, math.inf)
        wanted = [event for event in self._evidence if _variables([event]) <= members]
        space = TypeSpace(
            [*wanted, *(event for each in part.frequencies for event in each.events)], self._records.sizes
        )
        return space, Programme(space, part.frequencies, part.limits).anywhere(wanted)

    def _fields(self, extreme: Extreme, shared: dict[Nodes, tuple[TypeSpace, Array | None]]) -> dict[str, Any]:
        records = self._records
        model = TabledModel(records.graph, records.domains)
        for members in self._components:
            space, point = shared.get(members, (self._space, extreme.point))
            assert point is not None and isinstance(space, TypeSpace)
            masses, cells = space.atoms(point, members)
            cause, _ = model.add_cause(records.graph.in_order(members), masses)
            for name in records.graph.in_order(members):
                shape = [len(masses), *(records.sizes[parent] for parent in records.graph.parents(name))]
                if math.prod(shape) > MAX_COMBINATIONS:
                    raise too_many_types(members)
                table = np.zeros(shape, int)
                for (owner, cell), values in cells.items():
                    if owner == name:
                        np.moveaxis(table, 0, -1)[cell] = values
                model.add_equation(name, [cause], records.domains[name][table])
        return model.fields


def _missing_edges(graph: ADMG, members: Nodes) -> list[tuple[str, str]]:
    """The pairs in a c-component that have no hidden common cause."""
    pairs = itertools.combinations(graph.in_order(members), 2)
    return [pair for pair in pairs if frozenset(pair) not in graph.bidirected]


def _variables(events: Sequence[Event]) -> set[str]:
    return {name for event in events for (name, _), _ in event}


def _overlap(ranges: Sequence[tuple[float, float]]) -> tuple[float, float]:
    low, high = sorted((max(low for low, _ in ranges), min(high for _, high in ranges)))
    return low, high


def _of_data(polynomial: Drawn) -> dict[Monomial, float]:
    return {term: float(weights[0]) for term, weights in polynomial.items() if weights[0]}


def _union(one: Limits, other: Limits) -> Limits:
    return np.minimum(one[0], other[0]), np.maximum(one[1], other[1])

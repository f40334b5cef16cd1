"""From a query and data to bounds, their interval, and the two models that attain them."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import stdtrit

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS
from woulda._base.progress import ProgressBar
from woulda.errors import WouldaError, import_extra, listing
from woulda.scm_core.graphs.admg import ADMG, Nodes
from woulda.scm_core.graphs.bounds.checks import Reconciled, reconciled, require_independences, space_of
from woulda.scm_core.graphs.bounds.expansion import Drawn, expanded
from woulda.scm_core.graphs.bounds.programme import CLOSE, Extreme, Monomial, Programme, events_of, has_scip, scaled
from woulda.scm_core.graphs.bounds.records import PRIORS, GraphRecords, c_components
from woulda.scm_core.graphs.bounds.response_types import Limits, TooManyTypes, TypeSpace, too_many_types
from woulda.scm_core.graphs.bounds.result import QueryBounds
from woulda.scm_core.graphs.bounds.tabled import TabledModel

if TYPE_CHECKING:
    from woulda.scm_core.model import SCM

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
    with contextlib.closing(ProgressBar(4 if records.samples else 2, "Bounding", shown=True)) as bar:
        solution = _SolvedQuery(query, records, time.monotonic() + seconds, bar)
        interval = solution.interval(confidence) if records.samples else None
    low, high = solution.ends
    note = " ".join(solution.doubts())
    tested = trial.run() if trial else None
    return QueryBounds(
        low, high, not note, solution.method, interval, confidence, note, tested, _ExtremeModels(solution)
    )


def exact_ends(query: str, records: GraphRecords) -> tuple[float, float]:
    """The bounds alone, for a small programme, with the frequencies taken as exact."""
    return _SolvedQuery(query, records, math.inf, ProgressBar(2, "", shown=False)).ends


class _SolvedQuery:
    """One query's programme, and its two `extremes`."""

    def __init__(self, query: str, records: GraphRecords, deadline: float, bar: ProgressBar) -> None:
        self.records = records
        self.ratio = ratio = expanded(query, records)
        self._deadline = deadline
        self._bar = bar
        self._events = events_of([*ratio.top, *ratio.bottom])
        degree = max(map(len, [*ratio.top, *ratio.bottom]))
        self.method = ("identification", "linear programming", "polynomial programming")[min(degree, 2)]
        graph = records.graph
        unknown = {name for event in self._events for (name, _), _ in event}
        self.components = c_components(graph, graph.nodes)
        bearing = [members for members in self.components if members & unknown]
        require_independences(records, graph.ancestors(ratio.variables.union(*bearing)))
        for members in self.components:
            if members & ratio.variables and members not in bearing and (len(members) > 1 or len(records.graphs) > 1):
                with contextlib.suppress(TooManyTypes):
                    reconciled(records, members, self._share(4))
        try:
            self._lay_out(bearing)
        except TooManyTypes:  # Later members of a c-component can tighten the bounds, but need not be read.
            causes = graph.ancestors(unknown)
            self._lay_out([members for members in c_components(graph, causes) if members & unknown])
        self._limits = [limits for part in self.parts for limits in part.limits]
        self.programme = Programme(self._space, self._frequencies, self._limits)
        self.extremes = self._extremes(self.programme)
        self.ends = self._ends(self.extremes)

    def interval(self, confidence: float) -> tuple[float, float]:
        """The bounds where the frequencies move within simultaneous limits, widened by the identified parts' error."""
        ratio = self.ratio
        has_formulas = any(np.ptp(weights) for weights in (*ratio.top.values(), *ratio.bottom.values()))
        claims = sum(len(each.events) for each in self._frequencies if each.sampled)
        risk = (1 - confidence) / (2 if has_formulas and claims else 1)
        programme, extremes = self.programme, self.extremes
        if claims:
            pairs = zip(self._frequencies, self._limits, strict=True)
            limits = [_union(each.limits(risk / (2 * claims)), own) for each, own in pairs]
            programme = Programme(self._space, self._frequencies, limits)
            extremes = self._extremes(programme)
        margin = 0.0
        if has_formulas:
            points = [each.point for each in (*extremes, *self.extremes)]
            errors = [self._error(programme, point) for point in points if point is not None]
            margin = max(errors, default=math.inf) * float(stdtrit(self.records.draws // len(PRIORS), 1 - risk / 2))
        low, high = self._ends(extremes)
        least, most = ratio.span
        return max(min(low, self.ends[0]) - margin, least), min(max(high, self.ends[1]) + margin, most)

    def doubts(self) -> list[str]:
        """Each reason why the bounds may not be sharp."""
        graph = self.records.graph
        found = []
        if any(part.is_widened for part in self.parts):
            found.append("No model gives just these frequencies, so they were widened within their sampling error.")
        if self.ends[1] - self.ends[0] <= CLOSE * (self.ratio.span[1] - self.ratio.span[0]):
            return found
        if not all(extreme.attains for extreme in self.extremes):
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
            if edge := _missing_edge(graph, part.members):
                found.append(f"They hold even with `{edge}`, since one hidden cause stands for a whole c-component.")
        return found

    def _lay_out(self, components: Sequence[Nodes]) -> None:
        self.parts: list[Reconciled] = [reconciled(self.records, members, self._share(2)) for members in components]
        self._frequencies = [each for part in self.parts for each in part.frequencies]
        events = itertools.chain(self._events, *(each.events for each in self._frequencies))
        self._space = TypeSpace(events, self.records.sizes)
        self._space.matrix(self._events)  # refuses too many entries

    def _share(self, parts: int) -> float:
        """The time by which one of some `parts` of what is left must be done."""
        now = time.monotonic()
        return now + (self._deadline - now) / parts

    def _extremes(self, programme: Programme) -> list[Extreme]:
        """The least value of the query, and that of its negative."""
        top, bottom = _of_data(self.ratio.top), _of_data(self.ratio.bottom)
        least, most = self.ratio.span
        found = []
        for sign, span in ((1, (least, most)), (-1, (-most, -least))):
            if self._events:
                deadline = self._share(self._bar.total - self._bar.done)
                found.append(programme.least(scaled(top, sign), bottom, span, deadline))
            else:
                found.append(Extreme(float(np.clip(sign * top.get((), 0.0) / bottom[()], *span)), np.ones(1), True))
            self._bar.advance(1)
        return found

    def _ends(self, extremes: Sequence[Extreme]) -> tuple[float, float]:
        digits = _DIGITS - math.ceil(math.log10(max(map(abs, self.ratio.span)) or 1))
        low, high = sorted(round(value, digits) + 0.0 for value in (extremes[0].value, -extremes[1].value))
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
    """Builds the two extreme models when they are asked for. Each c-component has one hidden cause: its type."""

    def __init__(self, solution: _SolvedQuery) -> None:
        self._records = solution.records
        self._components = solution.components
        self._solved = {part.members for part in solution.parts}
        self._space = solution.programme.space
        self._extremes = solution.extremes
        self._doubts = " ".join(solution.doubts())

    def __call__(self) -> tuple[SCM, SCM]:
        records = self._records
        for members in self._components:
            if edge := _missing_edge(records.graph, members):
                raise WouldaError(
                    f"The models would have one hidden cause for {listing(records.graph.in_order(members))}, which "
                    f"the graph rules out. Bound the query on graph.with_edges({edge!r}), which allows it."
                )
        if not all(each.attains for each in self._extremes) or not self._solved.issubset(self._components):
            raise WouldaError(f"No models are known to attain these bounds. {self._doubts}")
        shared = {members: self._any(members) for members in self._components if members not in self._solved}
        low, high = self._extremes
        return self._model("lowest", low, shared), self._model("highest", high, shared)

    def _any(self, members: Nodes) -> tuple[TypeSpace, Array | None]:
        part = reconciled(self._records, members, math.inf)
        space = space_of(part.frequencies, self._records)
        return space, Programme(space, part.frequencies, part.limits).anywhere()

    def _model(self, title: str, extreme: Extreme, shared: dict[Nodes, tuple[TypeSpace, Array | None]]) -> SCM:
        from woulda.scm_core.model import SCM  # A model has a graph, so this is the one import against that order.

        records = self._records
        model = TabledModel(records.graph, records.domains)
        for members in self._components:
            space, point = shared.get(members, (self._space, extreme.point))
            assert point is not None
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
        return SCM(**model.fields, name=title)


def _missing_edge(graph: ADMG, members: Nodes) -> str:
    """A hidden common cause that two members of a c-component lack, if there is any."""
    pairs = itertools.combinations(graph.in_order(members), 2)
    return next((f"{a} <-> {b}" for a, b in pairs if frozenset((a, b)) not in graph.bidirected), "")


def _of_data(polynomial: Drawn) -> dict[Monomial, float]:
    return {term: float(weights[0]) for term, weights in polynomial.items() if weights[0]}


def _union(one: Limits, other: Limits) -> Limits:
    return np.minimum(one[0], other[0]), np.maximum(one[1], other[1])

"""The observations and experiments behind some bounds: their values, their frequencies and their sampling error."""

from __future__ import annotations

import itertools
import math
import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS, MAX_TABLE_NUMBERS
from woulda._base.rows import grouped
from woulda._base.tables import TableLike, read_table
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.base import BaseSCM, read_values
from woulda.scm_core.files import is_model_file
from woulda.scm_core.finite.elimination import TooWideError
from woulda.scm_core.graphs.admg import ADMG, Nodes
from woulda.scm_core.graphs.bounds.response_types import Frequencies, too_many_types
from woulda.scm_core.graphs.evaluation import EffectTable, EmpiricalDistribution, Known, ModelDistribution, blaming
from woulda.scm_core.graphs.identification import Experiments, NotIdentifiable, blanket_of, c_component_of, identify
from woulda.scm_core.graphs.terms import Distribution
from woulda.scm_core.language.expression import current
from woulda.scm_core.language.labels import is_text

_DRAW = "@draw"  # names the axis of the data and their redrawn copies
_DRAWS = 200
_FEWEST_DRAWS = 40  # where there are very many distinct rows
# Alternate draws add each of these counts to every cell. Agresti and Coull's 2 gives an error even to what never
# occurred, but shrinks that of many small strata, which the other keeps.
PRIORS = (0.05, 2.0)
_MANY_VALUES = 50
_OBSERVATIONS = "observations"
_HIDE = "Record it, or hide it with graph.project(keep)."


class DistinctRows(EmpiricalDistribution):
    """A table's distinct rows over some `variables`. They are `sampled`, unless their weights are probabilities."""

    def __init__(self, source: TableLike, weight: str | None, variables: Iterable[str]) -> None:
        super().__init__(source, weight)
        names = [name for name in variables if name in self.names]
        for name in names:
            self._values[name] = columns.to_array(pl.Series(name, self.values(name))).tolist()
        example, row = grouped([self._codes[name] for name in names] or [np.zeros(self._table.height, int)])
        self._codes = {name: self._codes[name][example] for name in names}
        self.counts = self._weights = np.bincount(row, self._weights).astype(float)
        self.sampled = weight is None or not math.isclose(self.counts.sum(), 1, abs_tol=1e-4)

    def redrawn(self, names: tuple[str, ...], draws: int) -> Array:
        """The joint counts in each draw of the Bayesian bootstrap (Rubin, 1981), on a last axis."""
        shape = [len(self.values(name)) for name in names]
        cells = np.ravel_multi_index([self._codes[name] for name in names], shape)
        members = (np.ones(len(cells), np.float32), (cells, np.arange(len(cells))))
        totals = sparse.csr_array(members, (math.prod(shape), len(cells))) @ self._redrawn[:, :draws]
        return np.asarray(totals.reshape(*shape, draws))

    @property
    def draws(self) -> int:
        """How many draws there is room for."""
        return min(_DRAWS, max(_FEWEST_DRAWS, MAX_TABLE_NUMBERS // 8 // len(self.counts)))

    @cached_property
    def _redrawn(self) -> Array:
        rng = np.random.default_rng(zlib.crc32(" ".join(self._codes).encode() + self.counts.tobytes()))
        return rng.standard_gamma(self.counts[:, None].astype(np.float32), (len(self.counts), self.draws), np.float32)


class GraphRecords(Known):
    """The data on a `graph`, by source. Formulas read them with one more axis: the data, and then `draws` copies."""

    axes = (_DRAW,)

    def __init__(
        self,
        graph: ADMG,
        sources: Mapping[Distribution, ModelDistribution | DistinctRows],
        values: Mapping[str, Sequence[object]],
    ) -> None:
        super().__init__({source: set(source.among(graph.nodes)) for source in sources}, sources)
        self.graph = graph
        self._data = sources
        self.graphs = {source: _graph_of(graph, source) for source in sources}
        self.samples = {name: rows for name, rows in sources.items() if isinstance(rows, DistinctRows) and rows.sampled}
        self.draws = min((rows.draws for rows in self.samples.values()), default=0)
        self.domains = {name: self._domain(name, values.get(name)) for name in graph.nodes}
        self.sizes = {name: len(domain) for name, domain in self.domains.items()}
        self._values = {name: domain.tolist() for name, domain in self.domains.items()}
        self._values[_DRAW] = list(range(1 + self.draws))
        self._effects: dict[tuple[Nodes, Nodes], tuple[tuple[str, ...], Array] | None] = {}

    @classmethod
    def read(
        cls,
        graph: ADMG,
        data: TableLike | BaseSCM | None,
        experiments: Experiments | None = None,
        weight: str | None = None,
        values: Mapping[str, Sequence[object]] | None = None,
    ) -> Self:
        """From the arguments of `Graph.bounds`."""
        if not isinstance(experiments, Mapping | None):
            raise WouldaError('experiments is a dict by what was set, such as {"X": rows} or {("X", "Z"): rows}.')
        if not isinstance(values, Mapping | None):
            raise WouldaError(f'values is a dict of lists, such as {{"Y": [0, 1, 2]}}, not {values!r:.60}.')
        if not isinstance(weight, str | None):
            raise WouldaError(f"weight is the name of a column of counts or probabilities, not {weight!r:.60}.")
        if weight in graph.nodes:
            raise WouldaError(
                f"weight is {weight!r}, a variable of the graph. Name a column of counts or probabilities."
            )
        if lagged := [name for name in graph.nodes if current(name) != name]:
            raise WouldaError(f"Bounds are for one step, but the graph has {listing(lagged)}. Use scm.unroll(steps).")
        graph.in_order(values or ())  # refuses an unknown name
        given = {} if data is None else {Distribution(_OBSERVATIONS if experiments else ""): data}
        for names, rows in (experiments or {}).items():
            if not isinstance(names, str | tuple | frozenset) or not names:
                raise WouldaError(f"An experiment's key names the variables that were set, unlike {names!r:.60}.")
            do = graph.in_order(names)
            source = Distribution(f"do({', '.join(do)})", do=frozenset(do))
            if source in given:
                raise WouldaError(f"Two experiments set {listing(do)}. Join their rows in one table.")
            given[source] = rows
        if not given:
            raise WouldaError("Bounds need data. Give observations, experiments, or both.")
        sources = {}
        for source, rows in given.items():
            with blaming(source):
                known = _distribution(rows, weight, graph, source)
            sources[source._replace(measured=frozenset(known.names.intersection(graph.nodes)))] = known
        recorded = set().union(*(known.names for known in sources.values()))
        for name in graph.nodes:
            if name not in recorded:
                raise WouldaError(
                    f"The graph has {name!r}, but the data do not. {suggest(name, sorted(recorded))} {_HIDE}"
                )
        return cls(graph, sources, values or {})

    def on(self, graph: ADMG) -> GraphRecords:
        """The same data, on another graph of the same variables."""
        return GraphRecords(graph, self._data, {name: domain.tolist() for name, domain in self.domains.items()})

    def require_repeats(self, causes: Iterable[str]) -> None:
        """Refuse a cause that is all but continuous: frequencies among one or two rows would bound nothing."""
        for name, rows in itertools.product(self.graph.in_order(causes), self.samples.values()):
            shown = len(rows.values(name)) if name in rows.names else 0
            if shown > max(_MANY_VALUES, rows.counts.sum() / 2):
                raise WouldaError(
                    f"The cause {name!r} has {shown:,} values in {rows.counts.sum():,.0f} rows, and bounds need values "
                    "that repeat. Put it into bins, or hide it with graph.project(keep), which keeps the bounds valid."
                )

    def counts(self, source: Distribution, names: tuple[str, ...]) -> Array:
        """The weight of each combination of values in one source, one axis a variable."""
        if math.prod(max(self.sizes[name], 2) for name in names) > MAX_COMBINATIONS:
            raise too_many_types(names)
        return super().joint(source, names)

    def joint(self, source: Distribution, names: tuple[str, ...]) -> Array:
        """The `counts`, and after them on the last axis, those that other samples could have given."""
        counts = self.counts(source, names)[..., None]
        if source not in self.samples:
            return np.broadcast_to(counts, (*counts.shape[:-1], 1 + self.draws))
        redrawn = self.aligned(source, names, self.samples[source].redrawn(names, self.draws))
        rng = np.random.default_rng(zlib.crc32(repr((source.name, names)).encode()))
        return np.concatenate([counts, redrawn + rng.gamma(np.resize(PRIORS, self.draws), size=redrawn.shape)], axis=-1)

    def effect(self, outcome: Collection[str], do: Mapping[str, int]) -> Array | None:
        """P(outcome | do) if it has a formula, with axes in causal order and then the draws. Gaps are NaN."""
        key = frozenset(outcome), frozenset(do)
        if key not in self._effects:
            self._effects[key] = self._identified(*key)
        found = self._effects[key]
        return None if found is None else np.asarray(found[1][tuple(do[name] for name in found[0])])

    def frequencies(self, members: Collection[str]) -> Iterator[Frequencies]:
        """All that the sources show of a c-component, or of its earlier members (Tian and Pearl, 2002)."""
        for source, graph in self.graphs.items():
            earlier: set[str] = set()
            for name in graph.nodes:
                if name in members and name not in source.do:
                    linked, blanket = blanket_of(graph, name, earlier)
                    names = (*graph.in_order(blanket), name)
                    counts = self.counts(source, names)
                    yield Frequencies.of(graph, names, counts, 1, sorted(linked - {name}), source in self.samples)
                    earlier.add(name)

    def _identified(self, outcome: Nodes, do: Nodes) -> tuple[tuple[str, ...], Array] | None:
        sources = list(self.graphs)
        if sources[0].do:  # Formulas take the first source for the observations.
            sources.insert(0, Distribution(_OBSERVATIONS, measured=frozenset()))
        try:
            formula = identify(self.graph, outcome, do, frozenset(), sources)
            return formula.do, EffectTable(formula.product, formula.do, formula.outcome, self).array
        except NotIdentifiable:
            return None
        except TooWideError as error:
            raise too_many_types(self.graph.ancestors(outcome)) from error

    def _domain(self, name: str, listed: Sequence[object] | None) -> Array:
        """A variable's values: those `listed`, or else those in the data. A lone 0 or 1 is taken to have the other."""
        domain = read_values(name, self.values(name))
        if listed is not None:
            seen, domain = domain, read_values(name, listed)
            if others := [value for value in seen.tolist() if value not in set(domain.tolist())]:
                raise WouldaError(f"The data show {name}={others[0]!r}, which its values leave out. Add it to them.")
        elif domain.tolist() in ([0], [1]):
            domain = np.arange(2)
        return domain if is_text(domain) else np.sort(domain)


def c_components(graph: ADMG, names: Iterable[str]) -> list[Nodes]:
    """The sets into which hidden causes join some variables, with no path through the others."""
    within = frozenset(names)
    found: dict[str, Nodes] = {}
    for name in graph.in_order(within):
        if name not in found:
            members = c_component_of(graph, name, within)
            found |= dict.fromkeys(members, members)
    return list(dict.fromkeys(found.values()))


def _distribution(
    rows: TableLike | BaseSCM, weight: str | None, graph: ADMG, source: Distribution
) -> ModelDistribution | DistinctRows:
    if isinstance(rows, BaseSCM):
        if rows.evidence:
            raise WouldaError("Bounds take a model with no evidence. Put the evidence into the query, after the bar.")
        fixed = {name for name, expr in rows.system.equations.items() if expr.op == "constant"}
        return ModelDistribution(rows, None, source.do - fixed)
    if isinstance(rows, str | os.PathLike) and is_model_file(Path(rows)):
        raise WouldaError(f"{rows} is a model, not a table. Pass woulda.SCM.load({str(rows)!r}).")
    table = read_table(rows)
    if weight is not None and weight not in table:
        raise WouldaError(
            f"The table has no column {weight!r}. {suggest(weight, table.columns)} Every table needs the weight, "
            "which is 1 for a plain row."
        )
    found = DistinctRows(table, weight, graph.nodes)
    if found.sampled and ((found.counts % 1).any() or not found.counts.any()):
        raise WouldaError(f"The column {weight!r} must hold counts, or probabilities that sum to 1. Give one of those.")
    return found


def _graph_of(graph: ADMG, source: Distribution) -> ADMG:
    """The graph of a source's distribution. It may leave out only variables that have no effect on the others."""
    cut = graph.cut(into=source.do) if source.do else graph
    measured = source.among(graph.nodes)
    if missing := graph.in_order(cut.ancestors(measured | source.do) - measured):
        with blaming(source):
            raise WouldaError(f"It has no {missing[0]!r}, which is set or causes what it has. {_HIDE}")
    return cut.subgraph(measured)

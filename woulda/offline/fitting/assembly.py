"""The fitted SCM: which variables each equation reads, so that it answers interventions as the graph says it must.

Variables joined by `<->` edges form a c-component. The observed distribution factorises into one term for each
variable, given its c-component so far and that component's parents. Setting a variable changes the terms of other
c-components, and leaves those of its own as they were, provided that none of its children is in it (Tian and Pearl,
2002). So a confounded variable gets a hidden copy, its natural value, and its own c-component reads that copy.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import filterfalse

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.envs.logs.log import Log
from woulda.envs.situations import STEP
from woulda.errors import WouldaError, listing
from woulda.offline.fitting.mechanisms import Fitter, WhichSteps
from woulda.offline.fitting.variables import TABLE_SIDE, FittedVariable, quoted
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import Equation, current, previous
from woulda.scm_core.model import SCM
from woulda.scm_core.walks import reach

FINITE_VALUES = {"auto": 20, "tables": 20, "linear": 2, "neural": 20}  # By kind: numbers with more are continuous.
_FINITE_ACTIONS = 100


def equation_inputs(graph: Graph, action: str | None) -> dict[str, dict[str, bool]]:
    """For each variable, in causal order: what its equation reads, and whether it reads the natural value."""
    # The fitted steps make the links among `prev` values by themselves, and no equation depends on those links.
    earlier = {name for name in graph.nodes if current(name) != name}
    directed = filterfalse(earlier.issuperset, graph.directed)
    bidirected = filterfalse(earlier.issuperset, graph.bidirected)
    graph = Graph(graph.nodes, directed, bidirected)
    if lasting := [name for name in graph.in_order(earlier) if graph.spouses(name) or graph.parents(name)]:
        raise WouldaError(
            f"{listing(lasting)} may only be a cause, as in `prev(V) -> W`: a fit has no hidden cause that lasts from "
            "one step to the next. Remove the other edges, or use `woulda evaluate`."
        )
    for name in [action] if action else graph.nodes:
        if tied := [child for child in graph.children(name) if child in _c_component(graph, name, graph.nodes)]:
            raise WouldaError(
                f"Hidden causes link {name!r} to its own effect {listing(tied)}, so many models fit the data equally "
                f"well and disagree on what setting {name!r} does. `woulda evaluate` gives bounds that hold for all."
            )
    later = graph.descendants(action) if action else frozenset()
    found: dict[str, dict[str, bool]] = {}
    for name in sorted(graph.nodes, key=lambda name: name in later):
        so_far = _c_component(graph, name, {*found, name})
        reads = {other for member in so_far for other in (member, *graph.parents(member))}
        natural = _c_component(graph, name, graph.nodes) - set(graph.parents(name))
        found[name] = {other: other in natural for other in found if other in reads}
    return {name: reads for name, reads in found.items() if current(name) == name}


def _c_component(graph: Graph, name: str, among: Collection[str]) -> set[str]:
    return set(reach([name], lambda member: [spouse for spouse in graph.spouses(member) if spouse in among]))


class FittedModel:
    """Reads a table's `variables`, and gathers their equations into an SCM."""

    def __init__(self, fitter: Fitter, table: pl.DataFrame, log: Log | None, graph: Graph) -> None:
        self._fitter = fitter
        self._log = log
        self._rows = len(table)
        self._lagged = [name for name in graph.nodes if current(name) != name]
        if self._lagged and not (log and log.episode):
            raise WouldaError(f"{listing(self._lagged)} needs a sequential log. Name its episode, action and reward.")
        if loose := [name for name in self._lagged if current(name) not in graph.nodes]:
            raise WouldaError(f"The graph has {loose[0]} but not {current(loose[0])}. Add it, with its causes.")
        if table.is_empty():
            raise WouldaError("The table has no rows. Check the file, or the filter that made it.")
        names = [name for name in graph.nodes if name not in self._lagged]
        table = columns.require_variables(table, names, "graph")
        self._derived = [name for name in self._lagged if name not in table]  # unknown at an episode's first step
        self.variables: dict[str, FittedVariable] = {}
        for name in names:
            self._read(table, name)
        self._started = fitter.fresh("started")

    def scm(self, inputs: Mapping[str, Mapping[str, bool]], title: str) -> SCM:
        """The model whose equations have these `equation_inputs`."""
        copied = {other for reads in inputs.values() for other, natural in reads.items() if natural}
        copies = {name: self._fitter.fresh(f"{name}_natural") for name in inputs if name in copied}
        equations: dict[str, Equation] = {}
        values = {}
        for name, reads in inputs.items():
            if name == STEP and self._log and self._log.episode:
                continue
            parents = [
                self.variables[other].renamed(copies[other] if natural else other) for other, natural in reads.items()
            ]
            fitted_name = copies.get(name, name)
            equations[fitted_name] = self._equation(name, parents)
            if name in copies:
                equations[name] = quoted(fitted_name)
            listed = self.variables[name].values
            if listed is not None:
                values[name] = listed.tolist()
                values[fitted_name] = listed.tolist()
        initial = self._initial()
        hidden = list(copies.values())
        if self._derived:
            initial[self._started] = 0
            equations[self._started] = 1
            hidden.append(self._started)
        constants = self._fitter.constants
        return SCM(name=title, equations=equations, values=values, constants=constants, hidden=hidden, initial=initial)

    def _read(self, table: pl.DataFrame, name: str) -> None:
        """A variable and its `prev`, which share their values."""
        column = table[name]
        most_values = self._most_values(column)
        earlier = previous(name)
        is_logged = earlier in self._lagged and earlier in table
        if is_logged:
            parts = [pl.DataFrame({name: columns.filled(table[each])}) for each in (name, earlier)]
            column = pl.concat(parts, how="vertical_relaxed")[name]
        both = FittedVariable.of(column, most_values)
        self.variables[name] = both[: self._rows]
        if is_logged:
            self.variables[earlier] = both[self._rows :].renamed(earlier)
        elif earlier in self._lagged:
            self.variables[earlier] = replace(both, name=earlier, data=np.roll(both.data, 1))

    def _most_values(self, column: pl.Series) -> int:
        """How many distinct numbers a column may have, and still be finite."""
        if self._fitter.kind == "tables" and column.dtype.is_integer():
            return TABLE_SIDE
        most = FINITE_VALUES[self._fitter.kind]
        if column.name == self._fitter.action:
            return max(most, min(_FINITE_ACTIONS, len(column) // 10))
        return most

    def _equation(self, name: str, parents: list[FittedVariable]) -> str:
        """A variable that reads a `prev` which the log lacks at the first step gets another equation for that step."""

        def fitted(steps: WhichSteps, rows: Array | slice, among: list[FittedVariable]) -> str:
            return self._fitter.equation(self.variables[name][rows], [parent[rows] for parent in among], steps)

        log = self._log
        rows = np.ones(self._rows, dtype=bool)
        if log and name == log.action and log.natural.any():
            rows = log.natural
        if log and log.episode and name == (log.terminated or "terminated") and log.horizon:
            rows = log.steps + 1 < log.horizon  # The last step ends whatever happens.
        known = [parent for parent in parents if parent.name not in self._derived]
        if log is None or len(known) == len(parents):
            return fitted("all", slice(None) if rows.all() else rows, parents)
        later = fitted("later", rows & (log.steps > 0), parents)
        first = fitted("first", rows & (log.steps == 0), known)
        return f"({later}) if prev({self._started}) else ({first})"

    def _initial(self) -> dict[str, Equation]:
        """The first rows' logged `prev` values, each given the ones before it. The others hold a value never read."""
        if self._log is None:
            return {}
        fitter = replace(self._fitter, kind="auto", action=None, gaps=[])
        initial: dict[str, Equation] = {}
        earlier: list[FittedVariable] = []
        for lagged in self._lagged:
            first = self.variables[lagged][self._log.starts].renamed(current(lagged))
            if lagged in self._derived:
                initial[first.name] = first.literal(0) if first.size else float(first.data.mean())
            else:
                initial[first.name] = fitter.equation(first, earlier)
                earlier.append(first)
        return initial

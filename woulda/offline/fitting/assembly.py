"""The fitted SCM: which variables each equation reads, so that it answers interventions as the graph says it must.

Variables joined by `<->` edges form a c-component. The observed distribution factorises into one term for each
variable, given its c-component so far and that component's parents. Setting a variable changes the terms of other
c-components, and leaves those of its own as they were, provided that none of its children is in it (Tian and Pearl,
2002). So a confounded variable gets a hidden copy, its natural value, and its own c-component reads that copy.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.envs.logs.log import Log
from woulda.envs.observations import STEP
from woulda.errors import WouldaError, listing
from woulda.offline.fitting.forms import Inputs
from woulda.offline.fitting.known import checked
from woulda.offline.fitting.mechanisms import Fitter, WhichSteps
from woulda.offline.fitting.variables import TABLE_SIDE, FittedVariable, quoted
from woulda.offline.mechanisms import c_component, mechanism_of
from woulda.scm_core.fitted import Fitted
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import Equation, current, previous
from woulda.scm_core.language.parser import parse
from woulda.scm_core.model import SCM

FINITE_VALUES = {"auto": 20, "tables": 20, "linear": 2, "neural": 20}  # By kind: numbers with more are continuous.
_FINITE_ACTIONS = 100
_RANKED_ROWS, _RANKED_GROUPS = 5000, 16
_CLEAR_LEAD = 0.1  # as a share of the variance


def equation_inputs(graph: Graph, actions: Sequence[str]) -> dict[str, dict[str, bool]]:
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
    for name in actions or graph.nodes:
        if tied := [child for child in graph.children(name) if child in c_component(graph, name, graph.nodes)]:
            raise WouldaError(
                f"Hidden causes link {name!r} to its own effect {listing(tied)}, so many models fit the data equally "
                f"well and disagree on what setting {name!r} does. `woulda evaluate` gives bounds that hold for all, "
                "and the kind 'ncm' fits one."
            )
    turns = {name: turn for turn, action in enumerate(actions, start=1) for name in graph.descendants(action)}
    found: dict[str, dict[str, bool]] = {}
    for name in sorted(graph.nodes, key=lambda name: (turns.get(name, 0), bool(graph.parents(name)))):
        reads = set(mechanism_of(graph, name, found).given)
        natural = c_component(graph, name, graph.nodes) - set(graph.parents(name))
        found[name] = {other: other in natural for other in found if other in reads}
    return {name: reads for name, reads in found.items() if current(name) == name}


def _leads(variables: Iterable[FittedVariable]) -> dict[str, float]:
    """How much better each number tells the others than they tell it, as x does its square. Such ones go first."""
    numbers = {
        each.name: each.amounts[:: len(each.data) // _RANKED_ROWS + 1]
        for each in variables
        if not each.categorical and each.size not in (1, 2)
    }
    ranks = [np.searchsorted(np.sort(each), each) / len(each) for each in numbers.values()]
    centred = np.transpose([(rank - rank.mean()) / (rank.std() or 1.0) for rank in ranks])
    told = np.zeros((len(ranks), len(ranks)))  # correlation ratios
    for place, rank in enumerate(ranks):
        groups = np.eye(_RANKED_GROUPS)[(rank * _RANKED_GROUPS).astype(int)]
        told[place] = (1 / groups.sum(axis=0).clip(1)) @ (groups.T @ centred) ** 2 / len(rank)
    leads = told - told.T
    return dict(zip(numbers, (leads * (np.abs(leads) > _CLEAR_LEAD)).sum(axis=1).tolist(), strict=True))


class FittedModel:
    """Reads a table's `variables`, and gathers their equations into an SCM.

    Some equations are `known`. `flags` names the variable that says where a column was missing.
    """

    def __init__(
        self,
        fitter: Fitter,
        table: pl.DataFrame,
        log: Log | None,
        graph: Graph,
        known: Mapping[str, str],
        flags: Mapping[str, str],
    ) -> None:
        self._fitter = fitter
        self._log = log
        self._graph = graph
        self._known = known
        self._flags = flags
        self._rows = len(table)
        self._actions = log.actions if log else ()
        self.inputs = equation_inputs(graph, self._actions)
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
        self._seen: dict[str, Array] = {}  # the rows that show a variable, if not all do
        if log and table[log.reward].has_nulls():
            self._seen[log.reward] = table[log.reward].is_not_null().to_numpy()
            self._seen[previous(log.reward)] = np.roll(self._seen[log.reward], 1) | (log.steps == 0)
            table = table.with_columns(table[log.reward].fill_null(strategy="min"))
        self.variables: dict[str, FittedVariable] = {}
        for name in names:
            self._read(table, name)
        self._started = fitter.fresh("started")

    def carry(self, lags: Mapping[str, int]) -> None:
        """Some variables hold the value of so many steps before, which an episode's first rows do not show."""
        for name, lag in lags.items():
            assert self._log is not None
            self._seen |= {name: self._log.steps >= lag, previous(name): self._log.steps > lag}

    def shown(self, names: Iterable[str]) -> Array:
        """Whether each row shows all of some variables."""
        rows = np.ones(self._rows, dtype=bool)
        for name in names:
            if name in self._seen:
                rows &= self._seen[name]
            if self._log and name in self._derived:
                rows &= self._log.steps > 0
        return rows

    def scm(self, title: str, facts: Mapping[str, object]) -> SCM:
        """The model, which remembers some more `facts` in its `Fitted`."""
        fitter = self._fitter
        inputs = {name: reads for name, reads in self.inputs.items() if name != STEP or not self._is_sequential}
        companions = self._companions(inputs)
        copied = {other for reads in inputs.values() for other, natural in reads.items() if natural}
        copies = {name: fitter.fresh(f"{name}_natural") for name in inputs if name in copied or name in companions}
        texts = {}
        for name, reads in inputs.items():
            parents = [
                self.variables[other].renamed(copies[other] if natural else other) for other, natural in reads.items()
            ]
            others = [self.variables[other].renamed(copies.get(other, other)) for other in companions.get(name, ())]
            action = next((each for each in reversed(self._actions) if each in reads), None)
            texts[name] = self._known.get(name) or self._equation(name, Inputs(parents, others, action))
        used = {other for name in companions for other in parse(texts[name]).names}
        copies = {name: copy for name, copy in copies.items() if name in copied or copy in used}

        equations: dict[str, Equation] = {}
        values = {}
        read = {current(other) for name, reads in inputs.items() if name not in self._known for other in reads}
        for name, text in texts.items():
            own = copies.get(name, name)
            equations[own] = text
            if name in copies:
                equations[name] = quoted(own)
            variable = self.variables[name]
            is_free = name in self._known and (
                variable.span or not (variable.labelled or name in {*read, *self._actions})
            )
            if (variable.size or variable.span) and not is_free:
                values[name] = values[own] = list(variable.span) if variable.span else variable.listed
        initial, first_hidden = self._initial()
        hidden = [*copies.values(), *fitter.helpers]
        equations |= fitter.helpers
        if self._derived:
            initial[self._started] = 0
            equations[self._started] = 1
            hidden.append(self._started)
        scm = SCM(
            name=title,
            equations=equations,
            noise=fitter.noise,
            values=values,
            constants=fitter.constants,
            hidden=hidden,
            initial=first_hidden | initial,
            fitted=self._record().model_copy(update=facts),
        )
        return self._with_known_checked(scm)

    @property
    def _is_sequential(self) -> bool:
        return bool(self._log and self._log.episode)

    def _companions(self, inputs: Mapping[str, Mapping[str, bool]]) -> dict[str, list[str]]:
        """For each column that precedes the action, the earlier ones without causes that it may go with.

        It reads their natural values, so they are tied as by a hidden cause, and setting one moves no other. The
        action may go with all of the context.
        """
        if self._log is None or self._fitter.kind == "tables":
            return {}
        later = self._graph.descendants(self._actions)
        roots: list[str] = []
        found = {}
        leads = _leads([self.variables[name] for name, reads in inputs.items() if not reads and name not in later])
        for name in sorted(inputs, key=lambda name: (bool(inputs[name]), -leads.get(name, 0))):
            reads = inputs[name]
            is_root = not set(reads) - {self._flags.get(name)}
            if name not in later and name not in self._known and (is_root or name in self._log.context):
                found[name] = [other for other in roots if other not in reads]
                roots += [name] * is_root
        for stage in self._log.stages:
            seen = [name for name in stage.context if name in self.variables and name not in later]
            found[stage.action] = [name for name in seen if name not in inputs[stage.action]]
        return found

    def _record(self) -> Fitted:
        fitter = self._fitter
        continuous = [each for name, each in self.variables.items() if not each.size and current(name) == name]
        return Fitted(
            rows=self._rows,
            forms=fitter.forms,
            ranges={each.name: [float(each.data.min()), float(each.data.max())] for each in continuous},
            counts=fitter.counts,
            errors=fitter.errors,
            sums=fitter.sums,
        )

    def _with_known_checked(self, scm: SCM) -> SCM:
        if not self._known or scm.fitted is None:
            return scm
        forms = dict(scm.fitted.forms)
        for name in self._known:
            rows = self.shown([name, *self.inputs[name]])
            parents = [self.variables[other][rows] for other in self.inputs[name]]
            forms[name] = checked(self.variables[name][rows], scm.system.equations[name], parents)
        return replace(scm, fitted=scm.fitted.model_copy(update={"forms": forms}))

    def _read(self, table: pl.DataFrame, name: str) -> None:
        """A variable and its `prev`, which share their values."""
        column = table[name]
        most_values = self._most_values(column)
        earlier = previous(name)
        is_logged = earlier in self._lagged and earlier in table
        if is_logged:
            parts = [pl.DataFrame({name: columns.filled(table[each])}) for each in (name, earlier)]
            column = pl.concat(parts, how="vertical_relaxed")[name]
        counts = self._fitter.kind in ("auto", "neural") and name not in self._actions
        both = FittedVariable.of(column, most_values, counts)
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
        if column.name in self._actions:
            return max(most, min(_FINITE_ACTIONS, len(column) // 10))
        return most

    def _equation(self, name: str, inputs: Inputs) -> str:
        """A variable that reads a `prev` which the log lacks at the first step gets another equation for that step."""
        child = self.variables[name]

        def fitted(steps: WhichSteps, rows: Array, among: Inputs) -> str:
            if rows.all():
                return self._fitter.equation(child, among, steps)
            return self._fitter.equation(child[rows], among[rows], steps)

        log = self._log
        rows = self.shown([name, *(other for other in self.inputs[name] if other not in self._derived)])
        for stage in log.stages if log else ():
            if name == stage.action and stage.natural.any():
                rows &= stage.natural
        if log and log.episode and name == (log.terminated or "terminated") and log.horizon:
            rows &= log.steps + 1 < log.horizon  # The last step ends whatever happens.
        absent = ""
        if flag := self._flags.get(name):
            is_missing = self.variables[flag].data == 1
            absent = f"{child.written(int(is_missing.argmax()))} if {quoted(flag)} else "
            rows &= ~is_missing
            inputs = replace(inputs, parents=[parent for parent in inputs.parents if parent.name != flag])
        at_first = [parent for parent in inputs.parents if parent.name not in self._derived]
        others = [other for other in inputs.companions if other.name not in self._derived]
        if log is None or len(at_first) + len(others) == len(inputs.variables):
            return absent + fitted("all", rows, inputs)
        later = fitted("later", rows & self.shown(self.inputs[name]) & (log.steps > 0), inputs)
        first = fitted("first", rows & (log.steps == 0), replace(inputs, parents=at_first, companions=others))
        return f"{absent}({later}) if prev({self._started}) else ({first})"

    def _initial(self) -> tuple[dict[str, Equation], dict[str, Equation]]:
        """The first rows' logged `prev` values, each given the ones before it, and the noise that those read.

        The others hold the median of the first step, which only a variable that carries a longer lag reads.
        """
        if self._log is None:
            return {}, {}
        fitter = replace(self._fitter, kind="auto", gaps=[], noise={}, helpers={})
        initial: dict[str, Equation] = {}
        earlier: list[FittedVariable] = []
        for lagged in self._lagged:
            first = self.variables[lagged][self._log.starts].renamed(current(lagged))
            if lagged in self._derived:
                first = self.variables[first.name][self._log.starts]
                initial[first.name] = first.written(int(first.data.argsort()[len(first.data) // 2]))
            else:
                initial[first.name] = fitter.equation(first, Inputs(list(earlier)), "before")
                earlier.append(first)
        return initial, {**fitter.noise, **fitter.helpers}

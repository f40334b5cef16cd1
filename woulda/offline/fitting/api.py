"""`fit`: from a table and a causal graph to a model."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.tables import read_table
from woulda.envs.logs.log import Log, spelled_as
from woulda.envs.naming import next_column
from woulda.envs.problem import Problem
from woulda.envs.situations import STEP
from woulda.errors import WouldaError, listing, suggest
from woulda.offline.fitting.gaps import Steps, refuse_deciding_gaps
from woulda.offline.fitting.mechanisms import Fitter
from woulda.offline.fitting.structure import inputs
from woulda.offline.fitting.variables import MAX_LABELS, Variable, quoted
from woulda.offline.offpolicy.estimators.identified import as_graph
from woulda.offline.offpolicy.tabulation import bin_edges
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.model import SCM

_MOST_VALUES = {"auto": 20, "tables": 20, "linear": 2, "neural": 20}
_COUPLINGS = ("auto", "categorical", "gumbel_max")
_MOST_ACTIONS = 100


def fit(
    data: Any,
    graph: Any,
    *,
    kind: str = "auto",
    bins: int | Sequence[float] | None = None,
    coupling: str = "auto",
    discount: float = 1.0,
    name: str = "fitted",
    seed: int = 0,
    **roles: Any,
) -> Any:
    """Fit one equation for each variable of `graph`. The result is a `Problem`, or with no action named, an `SCM`.

    `data` is a `Log`, or a path or table with the keywords that name a log's columns. `graph` is a `Graph` or its
    text, with `<->` for a hidden common cause and `prev(V)` for V one step earlier. A graph that leaves the action's
    effects undetermined is refused.

    `kind` is "tables", "linear" (Gaussian or logistic), "neural" (additive noise), or "auto": tables where the rows
    can fill them, and otherwise linear. `bins` cuts a many-valued action into ranges, each played as its median.
    `coupling` decides the tables' counterfactuals, which no data can: "categorical" follows the order of the values,
    "gumbel_max" ignores it, and "auto" is the first for numbers and the second for three or more labels.
    Tian and Pearl (2002), "A General Identification Condition for Causal Effects".

    >>> rows = {"price": [5, 5, 9, 9], "profit": [5, 5, 9, 0]}
    >>> fit(rows, "price -> profit", action="price", reward="profit").optimum.interventional
    5.0
    """
    for option, given, known in (("kind", kind, _MOST_VALUES), ("coupling", coupling, _COUPLINGS)):
        if given not in known:
            raise WouldaError(f"There is no {option} {given!r}. {suggest(given, known)}")
    graph = as_graph(graph)
    log = Log.of(data, **roles) if roles or isinstance(data, Log) else None
    if log is None and bins is not None:
        raise WouldaError("Bins apply to the action. Name the action and the reward.")
    if log is not None:
        log = spelled_as(log, [name for name in graph.nodes if columns.of_variable(log.table.columns, name)], "graph")
        log, graph = _usable(_with_bins(log, bins), graph)
    table = read_table(data) if log is None else _completed(log, graph)
    action = None if log is None else log.action
    reads = inputs(graph, action)
    fitter = Fitter(kind, coupling, action, seed, {*graph.nodes, *map(current, graph.nodes), STEP})
    model = _Model(fitter, table, log, graph)
    scm = model.build(reads, name)
    if log is not None:
        problem = Problem(scm, discount=discount, **_roles(log, graph, model.variables))
        refuse_deciding_gaps(problem, fitter.gaps)
    for gap in fitter.gaps:
        logging.getLogger("woulda").warning("%s", gap)
    return scm if log is None else problem


def _with_bins(log: Log, bins: int | Sequence[float] | None) -> Log:
    if bins is None:
        return log
    action = columns.numbers(log.table[log.action])
    place = np.searchsorted(bin_edges(action, bins)[1:-1], action.to_numpy(), side="right")
    medians = pl.DataFrame({"value": action, "bin": place}).select(pl.col("value").quantile(0.5).over("bin"))
    return log.replace(table=log.table.with_columns(medians["value"].alias(log.action)))


def _usable(log: Log, graph: Graph) -> tuple[Log, Graph]:
    """Imposed actions are free of the hidden causes, so where there are any, only those episodes are used."""
    needed = [log.action, log.reward, *(name for name in log.context if name != STEP)]
    if absent := [name for name in needed if name not in graph.nodes]:
        raise WouldaError(f"The graph leaves out {listing(absent)}. Add them, with their edges.")
    tried = log.experiment() if graph.spouses(log.action) else None
    if tried is None:
        return log, graph
    if log.propensity:
        causes = tried.table.select(log.action, log.propensity, *graph.parents(log.action))
        if causes.n_unique() > causes.drop(log.propensity).n_unique():
            raise WouldaError(
                "The propensities vary with something besides the action's parents in the graph, so the actions may "
                "still be confounded. Add an edge from everything that the logging policy looked at."
            )
    logging.getLogger("woulda").warning(
        "Hidden causes sway natural actions, so only the %d imposed episodes are fitted.", tried.episodes
    )
    arcs = [arc for arc in graph.bidirected if log.action not in arc]
    return tried, Graph(graph.nodes, graph.directed, arcs)


def _completed(log: Log, graph: Graph) -> pl.DataFrame:
    """The table, with the columns that a sequential log implies: the step, the ending, and V from the next prev(V)."""
    table: pl.DataFrame = log.table
    if log.episode is None:
        return table
    implied = {STEP: pl.Series(log.steps), "terminated": pl.Series(log.ended)}
    implied |= {name: log.table[after] for name in graph.nodes if (after := next_column(previous(name))) in log.table}
    return table.with_columns(**{name: column for name, column in implied.items() if name not in log.table})


def _roles(log: Log, graph: Graph, variables: Mapping[str, Variable]) -> dict[str, Any]:
    action, terminal = variables[log.action], log.terminated or "terminated"
    roles: dict[str, Any] = {"action": log.action, "reward": log.reward, "observe": log.context}
    if not log.natural.any():
        roles["intent"] = False
    if not action.size:
        roles["bounds"] = {log.action: (float(action.data.min()), float(action.data.max()))}
    if log.episode is None:
        return roles
    roles |= {"horizon": log.horizon} if log.horizon else {"time_limit": int(log.lengths.max())}
    if terminal in graph.nodes:
        return roles | {"terminal": terminal}
    if (log.ended & (log.steps + 1 != log.horizon)).any():
        raise WouldaError(
            f"Episodes end after different numbers of steps, so the graph must say why. Add an edge such as "
            f"`{log.reward} -> {terminal}`."
        )
    return roles


class _Model:
    """Gathers the parts of the fitted SCM."""

    def __init__(self, fitter: Fitter, table: pl.DataFrame, log: Log | None, graph: Graph) -> None:
        self.fitter, self.log, self.rows = fitter, log, len(table)
        self.lagged = [name for name in graph.nodes if current(name) != name]
        if self.lagged and not (log and log.episode):
            raise WouldaError(f"{listing(self.lagged)} needs a sequential log. Name its episode, action and reward.")
        if loose := [name for name in self.lagged if current(name) not in graph.nodes]:
            raise WouldaError(f"The graph has {loose[0]} but not {current(loose[0])}. Add it, with its causes.")
        if table.is_empty():
            raise WouldaError("The table has no rows. Check the file, or the filter that made it.")
        table = columns.require_variables(table, [name for name in graph.nodes if name not in self.lagged], "graph")
        self.derived = [name for name in self.lagged if name not in table]  # unknown at an episode's first step
        self.variables: dict[str, Variable] = {}
        for name in graph.nodes:
            if name not in self.lagged:
                self._read(table, name)
        self.started = fitter.fresh("started")

    def _read(self, table: pl.DataFrame, name: str) -> None:
        """A variable and its `prev`, which share their values."""
        column, most = table[name], _MOST_VALUES[self.fitter.kind]
        most = max(most, min(_MOST_ACTIONS, len(column) // 10)) if name == self.fitter.action else most
        most = MAX_LABELS if self.fitter.kind == "tables" and column.dtype.is_integer() else most
        logged = previous(name) in self.lagged and previous(name) in table
        if logged:
            parts = [pl.DataFrame({name: columns.filled(table[each])}) for each in (name, previous(name))]
            column = pl.concat(parts, how="vertical_relaxed")[name]
        both = Variable.of(column, most)
        self.variables[name] = both[: self.rows]
        if previous(name) in self.lagged:
            earlier = both[self.rows :] if logged else both[np.arange(self.rows) - 1]
            self.variables[previous(name)] = earlier.renamed(previous(name))

    def build(self, reads: Mapping[str, Mapping[str, bool]], title: str) -> SCM:
        """The model whose equations read these variables."""
        copied = {other for read in reads.values() for other, natural in read.items() if natural}
        copies = {name: self.fitter.fresh(f"{name}_natural") for name in reads if name in copied}
        equations, values = dict[str, Any](), dict[str, Any]()
        for name, read in reads.items():
            if name == STEP and self.log and self.log.episode:
                continue
            parents = [
                self.variables[other].renamed(copies[other] if natural else other) for other, natural in read.items()
            ]
            equations[copies.get(name, name)] = self._equation(name, parents)
            equations |= {name: quoted(copies[name])} if name in copies else {}
            if (listed := self.variables[name].values) is not None:
                values |= {own: listed.tolist() for own in (name, copies.get(name, name))}
        flag = {self.started: 1} if self.derived else {}
        initial = self._initial() | dict.fromkeys(flag, 0)
        constants, hidden = self.fitter.constants, [*copies.values(), *flag]
        return SCM(
            name=title, equations=equations | flag, values=values, constants=constants, hidden=hidden, initial=initial
        )

    def _equation(self, name: str, parents: list[Variable]) -> str:
        """A variable that reads a `prev` which the log lacks at the first step gets another equation for that step."""

        def fitted(steps: Steps, rows: Array | slice, among: list[Variable]) -> str:
            known = len(self.fitter.gaps)
            text = self.fitter.equation(self.variables[name][rows], [parent[rows] for parent in among])
            self.fitter.gaps[known:] = [gap._replace(steps=steps) for gap in self.fitter.gaps[known:]]
            return text

        rows, log = np.ones(self.rows, dtype=bool), self.log
        if log and name == log.action and log.natural.any():
            rows = log.natural
        if log and log.episode and name == (log.terminated or "terminated") and log.horizon:
            rows = log.steps + 1 < log.horizon  # the last step ends whatever happens
        known = [parent for parent in parents if parent.name not in self.derived]
        if log is None or len(known) == len(parents):
            return fitted("all", slice(None) if rows.all() else rows, parents)
        later, first = fitted("later", rows & (log.steps > 0), parents), fitted("first", rows & (log.steps == 0), known)
        return f"({later}) if prev({self.started}) else ({first})"

    def _initial(self) -> dict[str, Any]:
        """The first rows' logged `prev` values, each given the ones before it. The others hold a value never read."""
        initial, earlier = dict[str, Any](), list[Variable]()
        fitter = Fitter("auto", self.fitter.coupling, None, self.fitter.seed, self.fitter.taken, self.fitter.constants)
        for lagged in self.lagged if self.log else ():
            assert self.log
            first = self.variables[lagged][self.log.starts].renamed(current(lagged))
            if lagged in self.derived:
                initial[first.name] = first.literal(0) if first.size else float(first.data.mean())
            else:
                initial[first.name] = fitter.equation(first, earlier)
                earlier.append(first)
        return initial

"""`fit`: from a table and a causal graph to a model."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Unpack, overload

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.tables import TableLike, read_table
from woulda.envs.logs.log import Log, LogKeywords, spelled_as
from woulda.envs.naming import next_column
from woulda.envs.observations import STEP
from woulda.envs.problem import Problem
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options
from woulda.errors import WouldaError, listing, printable, suggest, whole
from woulda.offline.estimation import POSITIVITY_TOLERANCE, one_thread
from woulda.offline.fitting.assembly import FINITE_VALUES, FittedModel
from woulda.offline.fitting.known import known_equations
from woulda.offline.fitting.lags import with_carriers
from woulda.offline.fitting.mechanisms import Fitter, TableGap
from woulda.offline.fitting.missing import with_context_filled
from woulda.offline.fitting.support import overlap_of
from woulda.offline.fitting.variables import FittedVariable
from woulda.offline.inputs import (
    Bins,
    GraphLike,
    actions_to_bin,
    as_graph,
    bin_edges,
    bin_of,
    require_in_order,
    require_nodes,
    unplaced,
)
from woulda.offline.offpolicy import missing
from woulda.offline.offpolicy.missing import MissingRewards
from woulda.scm_core.fitted import Mark
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.language.labels import positions
from woulda.scm_core.language.parser import quoted, renamed
from woulda.scm_core.model import SCM

_COUPLINGS = ("auto", "categorical", "gumbel_max")
_NCM = "ncm"
_READING = {"categorical", "encoding", "sheet"}
_MOST_TOTAL = 1.1  # of one context's propensities, which may be rounded
_RANDOM_STEPS = 20_000  # that check positivity

_logger = logging.getLogger("woulda")


@overload
def fit(  # type: ignore[overload-overlap]  # A table with no roles fits both, and the first applies.
    data: TableLike,
    graph: GraphLike,
    *,
    known: Mapping[str, str | float] | None = ...,
    kind: str = ...,
    coupling: str = ...,
    name: str = ...,
    seed: int = ...,
    categorical: Sequence[str] = ...,
    encoding: str | None = ...,
    sheet: str | None = ...,
) -> SCM: ...


@overload
def fit(
    data: Log | TableLike,
    graph: GraphLike | None = ...,
    *,
    known: Mapping[str, str | float] | None = ...,
    missing_rewards: MissingRewards | None = ...,
    kind: str = ...,
    bins: Bins | None = ...,
    coupling: str = ...,
    discount: float = ...,
    name: str = ...,
    seed: int = ...,
    **roles: Unpack[LogKeywords],
) -> Problem: ...


def fit(
    data: Log | TableLike,
    graph: GraphLike | None = None,
    *,
    known: Mapping[str, str | float] | None = None,
    missing_rewards: MissingRewards | None = None,
    kind: str = "auto",
    bins: Bins | None = None,
    coupling: str = "auto",
    discount: float = 1.0,
    name: str = "fitted",
    seed: int = 0,
    **roles: Unpack[LogKeywords],
) -> Problem | SCM:
    """Fit one equation for each variable of a causal graph, in the form that does best on held-out rows.

    The model keeps those scores in `fitted`, and its answers include the error of the fit. Data in which some contexts
    never get some action are refused.

    Tian and Pearl (2002), "A General Identification Condition for Causal Effects".

    Args:
        data: A `Log`, or a path or table with a column for each variable.
        graph: An ADMG, as a `Graph`, its text, a file or a model: `<->` is a hidden common cause, and `prev(V)` is V
            one step earlier. One that leaves the action's effects undetermined is refused, except by the kind "ncm". A
            log of several `decisions` needs none: each variable then depends on all that their lists put before it.
        known: Expressions for some variables, which are checked against the rows and not fitted.
        missing_rewards: Needed if any are: "drop" their episodes, or "weight" the other rewards to stand for them,
            given the reward's parents.
        kind: "auto" chooses among a table, lines, curves and interactions. "tables" and "linear" (Gaussian or
            logistic) fix the form, and "neural" tries a small network. "ncm" trains a neural causal model of finite
            variables (Xia et al., 2021), with any hidden causes. It says which of its answers the rows leave open.
        bins: Cuts a many-valued action into this many ranges, or at these edges. Each is played as its median.
        coupling: Decides the tables' counterfactuals, which no data can. "categorical" follows the order of the
            values, "gumbel_max" ignores it, and "auto" is the first for numbers and the second for three or more
            labels.
        discount: The problem's discount.
        name: The model's name.
        seed: Decides the held-out rows, and a network's first weights.
        **roles: The columns of the `action`, `reward`, `context`, `decisions`, `episode` and so on, which actions were
            `allowed`, and how to read the table, as for `Log`.

    Returns:
        A `Problem`, or with no action named, an `SCM`. Either can be saved as a model file.

    Examples:
        >>> rows = {"price": [5, 5, 9, 9] * 100, "profit": [5, 5, 9, 0] * 100}
        >>> optimum = fit(rows, "price -> profit", action="price", reward="profit").optimum
        >>> round(optimum.interventional, 1), optimum.kind
        (5.0, 'fitted')
    """
    for option, given, choices in (("kind", kind, (*FINITE_VALUES, _NCM)), ("coupling", coupling, _COUPLINGS)):
        if given not in choices:
            raise WouldaError(f"There is no {option} {given!r}. {suggest(given, choices)}")
    is_assumed = graph is None
    rng = np.random.default_rng(whole("seed", seed, 2**63 - 1, least=0))
    log = Log.of(data, **roles) if roles.keys() - _READING or isinstance(data, Log) else None
    graph = _graph_of_lists(log) if graph is None else as_graph(graph)
    flags: dict[str, str] = {}
    marks: dict[str, Mark] = {}
    edges: dict[str, list[float]] = {}
    carried: dict[str, str] = {}
    lags: dict[str, int] = {}
    if log is not None:
        log = spelled_as(log, [node for node in graph.nodes if columns.of_variable(log.table.columns, node)], "graph")
        log, edges = _with_bins(_with_rewards(log, missing_rewards), bins)
        log, graph = _usable(log, graph, is_assumed)
        log, graph, flags, marks = with_context_filled(log, graph)
        table, graph, carried, lags = with_carriers(_completed(log, graph), log, graph)
    elif bins is not None or missing_rewards is not None:
        raise WouldaError("Bins and missing rewards apply to a decision problem. Name the action and the reward.")
    else:
        categorical = roles.get("categorical") or ()
        assert not isinstance(data, Log)
        table = read_table(data, encoding=roles.get("encoding"), sheet=roles.get("sheet"), categorical=categorical)

    equations = known_equations(known, graph) | carried
    schema = table.schema
    dates = [node for node in graph.nodes if schema.get(current(node)) in (pl.Date, pl.Datetime)]
    times = [node for node in graph.nodes if schema.get(current(node)) in (pl.Time, pl.Duration)]
    readings = {"dates": dates, "times": times, "bins": edges, "missing": marks}
    if kind == _NCM:
        if equations or missing_rewards == "weight" or (log is not None and log.episode is not None):
            raise WouldaError("The kind 'ncm' takes no known equations, weighted rewards or episodes. Use 'auto'.")
        return _neural_fit(table, log, graph, coupling, discount, name, seed, readings)
    fitter = Fitter(kind, coupling, rng, taken={*graph.nodes, *map(current, graph.nodes), STEP})
    model = FittedModel(fitter, table, log, graph, equations, flags)
    model.carry(lags)
    _require_actions(log, model.variables)
    with one_thread():
        unsupported, supported = overlap_of(model, graph, log, equations, refuses=kind not in ("linear", "tables"))
        scm = model.scm(name, {"unsupported": unsupported, "supported": supported, **readings})
    problem = None
    if log is not None:
        problem = _problem(scm, log, graph, model.variables, discount)
        _require_positivity(problem, [gap for gap in fitter.gaps if not gap.is_filled and gap.child not in log.actions])
    for caution in [*unsupported.values(), *fitter.gaps]:
        _logger.warning("%s", printable(str(caution)))
    return scm if problem is None else problem


def _neural_fit(
    table: pl.DataFrame,
    log: Log | None,
    graph: Graph,
    coupling: str,
    discount: float,
    name: str,
    seed: int,
    readings: Mapping[str, object],
) -> Problem | SCM:
    from woulda.offline.fitting import ncm  # It loads SciPy's solvers.

    variables = ncm.finite_variables(table, graph)
    _require_actions(log, variables)
    scm = ncm.neural_causal_model(variables, graph, coupling, seed, name, readings)
    assert scm.fitted is not None
    for caution in scm.fitted.unsupported.values():
        _logger.warning("%s", printable(caution))
    return scm if log is None else _problem(scm, log, graph, variables, discount)


def _require_actions(log: Log | None, variables: Mapping[str, FittedVariable]) -> None:
    for action in log.actions if log else ():
        if variables[action].size == 1:
            raise WouldaError(f"Column {action!r} holds one action, so no row shows what another does. Log others.")


def _with_rewards(log: Log, choice: MissingRewards | None) -> Log:
    missing.require_choice(log, choice)
    if choice != "drop" or not log.table[log.reward].has_nulls():
        return log
    notes: list[str] = []
    log = missing.dropped(log, notes)
    _logger.warning("%s", " ".join(notes))
    return log


def _with_bins(log: Log, bins: Bins | None) -> tuple[Log, dict[str, list[float]]]:
    """The log with each action as the median of its range, and by the action's name, the edges of those."""
    if bins is None:
        return log, {}
    table = log.table
    found = {}
    for name in actions_to_bin(log):
        action = columns.numbers(table[name])
        edges = bin_edges(action, bins)
        place = bin_of(action.to_numpy(), edges)
        medians = pl.DataFrame({"value": action, "bin": place}).select(pl.col("value").quantile(0.5).over("bin"))
        table = table.with_columns(medians["value"].alias(name))
        found[name] = edges.tolist()
    return log.replace(table=table), found


def _graph_of_lists(log: Log | None) -> Graph:
    """Each variable is an effect of all that comes before it. Those that are first seen together have no order."""
    if log is None or not log.decisions:
        raise WouldaError("A fit needs a causal graph, such as 'z -> x; z -> y; x -> y', or several decisions.")
    if others := unplaced(log):
        raise WouldaError(
            f"No decision's list has {listing(others)}, so nothing says when it was measured. Add it to the list of "
            "the first decision that came after it, drop it from the table, or give a graph."
        )
    earlier: list[str] = []
    directed: list[tuple[str, str]] = []
    bidirected: list[tuple[str, str]] = []
    for block in [*(each for stage in log.stages for each in (stage.context, [stage.action])), [log.reward]]:
        new = [name for name in block if name not in earlier]
        directed += itertools.product(earlier, new)
        bidirected += itertools.combinations(new, 2)
        earlier += new
    return Graph(earlier, directed, bidirected)


def _usable(log: Log, graph: Graph, is_assumed: bool) -> tuple[Log, Graph]:
    """Imposed actions are free of the hidden causes, so where there are any, only those episodes are used.

    A graph that `is_assumed` from the lists does not say that there are none.
    """
    require_nodes(graph, [*log.actions, log.reward, *(name for name in log.context if name != STEP)])
    if log.decisions:
        require_in_order(graph, log)
    swayed = [stage for stage in log.stages if (is_assumed or graph.spouses(stage.action)) and not stage.natural.all()]
    experiment = log if log.decisions and not any(stage.natural.any() for stage in swayed) else None
    if swayed and experiment is None:
        experiment = log.experiment()
    if not swayed or experiment is None:
        return log, graph
    for stage in swayed:
        if stage.propensity and (stage.intent or not is_assumed):
            read = [*graph.parents(stage.action), *(stage.context if log.decisions else ())]
            _require_unconfounded(experiment.table, stage, list(dict.fromkeys(read)))
    if not is_assumed or len(experiment) < len(log):
        verb = "may sway" if is_assumed else "sway"
        _logger.warning(
            "Hidden causes %s natural actions, so only the %d imposed episodes are fitted.", verb, experiment.episodes
        )
    imposed = {stage.action for stage in swayed}
    return experiment, Graph(graph.nodes, graph.directed, filter(imposed.isdisjoint, graph.bidirected))


def _require_unconfounded(table: pl.DataFrame, stage: Log, read: Sequence[str]) -> None:
    """Refuse propensities that show the behaviour policy to have looked at more than it may have `read`."""
    assert stage.propensity is not None
    causes = table.select(stage.action, stage.propensity, *read).unique()
    varies = len(causes) > causes.drop(stage.propensity).n_unique()
    if stage.intent and not varies:  # A rule of the intent alone gives each of several actions all the probability.
        total = pl.col(stage.propensity).sum()
        varies = causes.select((total.over(read) if read else total).max()).item() > _MOST_TOTAL
    if varies:
        raise WouldaError(
            "The propensities vary with something besides the action's parents in the graph, so the actions may "
            "still be confounded. Add an edge from everything that the behaviour policy looked at."
        )


def _completed(log: Log, graph: Graph) -> pl.DataFrame:
    """The table, with the columns that a sequential log implies: the step, the ending, and V from the next prev(V)."""
    table = log.table
    if log.episode is None:
        return table
    implied = {STEP: pl.Series(log.steps), "terminated": pl.Series(log.ended)}
    for name in graph.nodes:
        following = next_column(previous(name))
        if following in table:
            implied[name] = table[following]
    return table.with_columns(**{name: column for name, column in implied.items() if name not in table})


def _problem(scm: SCM, log: Log, graph: Graph, variables: Mapping[str, FittedVariable], discount: float) -> Problem:
    """The model, with the roles that the log shows."""
    roles: dict[str, object] = (
        {"decisions": log.decisions} if log.decisions else {"action": log.action, "observe": log.context}
    )
    if conditions := {stage.action: stage.allowed for stage in log.stages if stage.allowed}:
        roles["allowed"] = conditions
        for action, condition in conditions.items():
            scm = _obeying(scm, variables[action], condition)
    if not all(stage.natural.any() for stage in log.stages):
        roles["intent"] = False
    if amounts := {name: variables[name].data for name in log.actions if not variables[name].size}:
        roles["bounds"] = {name: (float(data.min()), float(data.max())) for name, data in amounts.items()}
    if log.episode is not None:
        roles |= _episode_roles(log, graph)
    return Problem(scm, hooks=None, discount=discount, reward=log.reward, **roles)


def _obeying(scm: SCM, action: FittedVariable, condition: str) -> SCM:
    """The model in which a natural action that is ruled out, as a smooth fit may give, is the first allowed one."""
    equations = dict(scm.equations)
    tried = []
    for place in range(action.size):
        name = f"{action.name}_try{place}"
        while name in equations or name in scm.constants:
            name += "_"
        tried.append(name)
        equations[name] = equations[action.name]
        is_allowed = renamed(condition, {action.name: name})
        equations[action.name] = f"{quoted(name)} if ({is_allowed}) else {action.literal(place)}"
    values = {**scm.values, **dict.fromkeys(tried, action.listed)}
    return replace(scm, equations=equations, values=values, hidden=(*scm.hidden, *tried))


def _episode_roles(log: Log, graph: Graph) -> dict[str, object]:
    roles: dict[str, object] = {"horizon": log.horizon} if log.horizon else {"time_limit": int(log.lengths.max())}
    terminal = log.terminated or "terminated"
    if terminal in graph.nodes:
        roles["terminal"] = terminal
    elif (log.ended & (log.steps + 1 != log.horizon)).any():
        raise WouldaError(
            "Episodes end after different numbers of steps, so the graph must say why. Add an edge such as "
            f"`{log.reward} -> {terminal}`."
        )
    return roles


def _require_positivity(problem: Problem, gaps: Sequence[TableGap]) -> None:
    """Play the fitted problem at random, and refuse it if that often lands where no row was. Rare gaps do no harm."""
    if not gaps:
        return
    names = tuple(dict.fromkeys(parent.name for gap in gaps for parent in gap.parents))
    count = max(_RANDOM_STEPS // (problem.horizon or problem.time_limit or 1), 10)
    episodes = rollout(problem, "uniform", np.arange(count), 0, Options(record=names, time_limit=1000))
    rows = episodes.ends if problem.roles.decisions else slice(None)  # Such an episode is one row of the model.
    t = episodes.steps.t[rows]
    applies = {"all": True, "first": t == 0, "later": t > 0}
    for gap in gaps:
        places = tuple(
            positions(np.asarray(parent.values), episodes.recorded[parent.name][rows]) for parent in gap.parents
        )
        met = gap.empty[places] & applies[gap.steps]
        if met.mean() > POSITIVITY_TOLERANCE:
            row = met.argmax()
            case = [f"{parent.name}={parent.literal(at[row])}" for parent, at in zip(gap.parents, places, strict=True)]
            raise WouldaError(
                f"The data do not show what other actions do to {gap.child!r}: under random actions, {met.mean():.0%} "
                f"of the steps meet a case with no rows, such as {', '.join(case)}. Log such cases, give its "
                "equation as known, extrapolate with the kind 'linear', or get bounds from `woulda evaluate`."
            )

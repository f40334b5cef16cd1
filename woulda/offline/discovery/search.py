"""The discovery methods behind one function, with undetermined edges kept undetermined."""

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from os import PathLike
from typing import NamedTuple

import numpy as np
import polars as pl

from woulda._base import columns as cells
from woulda._base.arrays import Array
from woulda._base.dtypes import is_quantity
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda._base.tables import TableLike
from woulda.envs.external import any_problem
from woulda.envs.interface import BaseProblem
from woulda.envs.logs.log import Log
from woulda.errors import WouldaError, listing, suggest, whole
from woulda.offline.discovery.knowledge import Arrows, Knowledge, imposed
from woulda.offline.discovery.learned import Edge, LearnedGraph, edges_of
from woulda.offline.discovery.marks import CIRCLE, HEAD, TAIL, arrows_of, opened, paths
from woulda.offline.discovery.methods import TESTS, Discovery
from woulda.offline.discovery.pcmci import lagged_names, lagged_rows, lasting
from woulda.offline.discovery.sample import Sample
from woulda.offline.discovery.source import Provenance, Targets
from woulda.offline.discovery.work import Work
from woulda.scm_core.language.expression import current

_KCI_COLUMNS = 12  # With so few rows, it cannot tell more apart.
_CURVED_COLUMNS = 30
_NOTEARS_COLUMNS = 50
_LAGGED_COLUMNS = 300


class _Needs(NamedTuple):
    """The `tests` that it can use, of which the first that suits the columns is the default."""

    tests: Sequence[str]
    widest: int | None = None
    takes_settings: bool = False


_LINEAR = ["fisherz"]
_CURVED = ["rcot", "kci", "fisherz"]
METHODS = {
    "pc": _Needs(list(TESTS), takes_settings=True),
    "fci": _Needs(list(TESTS), takes_settings=True),
    "ges": _Needs(["chisq", "fisherz"], takes_settings=True),
    "lingam": _Needs(_LINEAR),
    "equal-variance": _Needs(_LINEAR),
    "notears": _Needs(_LINEAR, _NOTEARS_COLUMNS),
    "anm": _Needs(_CURVED),
    "pnl": _Needs(_CURVED),
    "score": _Needs(["rcot"]),
    "diffan": _Needs(["rcot"]),
    "pcmci": _Needs(["chisq", "fisherz", "rcot"]),
}
_ELSEWHERE = {"gies": "It is 'ges', with targets.", "jci": "It is 'pc' or 'fci', with targets that are None."}


def discover(
    data: Log | TableLike,
    method: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    require: Arrows = (),
    forbid: Arrows = (),
    targets: Targets | None = None,
    problem: BaseProblem | str | PathLike[str] | None = None,
    episode: str | None = None,
    lags: int = 1,
    alpha: float = 0.01,
    test: str | None = None,
    depth: int = 4,
    seed: int = 0,
    progress: bool = True,
) -> LearnedGraph:
    """Learn a causal graph from observations, experiments or episodes.

    Args:
        data: A path, a pandas or polars table, a dict of columns, a `Log`, or a trace. The arms of a log count as
            interventions on the variables that they set.
        method: "pc" or "fci" (Spirtes, Glymour and Scheines, 2000), "ges" (Chickering, 2002), "lingam" (Shimizu et
            al., 2011), "equal-variance" (Peters and Bühlmann, 2014), "notears" (Zheng et al., 2018), "anm" (Hoyer et
            al., 2009), "pnl" (Zhang and Hyvärinen, 2009), "score" (Rolland et al., 2022), "diffan" (Sanchez et al.,
            2023) or "pcmci" (Runge et al., 2019). By default "pc", or "ges" if any target is known.
        columns: The columns to use. By default all, but for those that a log has for itself, such as `episode`.
        require: Arrows that the graph must have, such as "a -> b; b -> c".
        forbid: Arrows that it must not have. A star stands for every column, as in "* -> age".
        targets: For each column that tells experiments apart, the variables that were set where it is true (Hauser
            and Bühlmann, 2012), or None if it is unknown what its values change (Mooij, Magliacane and Claassen, 2020).
        problem: The problem that a trace was played in, or a saved log whose arms are vectors.
        episode: For "pcmci", the column that tells episodes apart. By default it is the log's, or the one of that name.
        lags: For "pcmci", how many steps back a cause may lie.
        alpha: The level of the tests.
        test: "chisq", "fisherz", "rcot" or "kci", which needs the `discover` extra. By default it is chosen from the
            method and the columns.
        depth: The most columns that a test holds fixed.
        seed: Picks the rows where not all are used, and a network's noise.
        progress: Show a progress bar once the search has proved slow.

    Returns:
        The graph. An edge is left open where the data cannot settle its direction, or where the method's assumptions
        fail a test.

    Examples:
        >>> a, b, noise = np.random.default_rng(0).normal(size=(3, 1000))
        >>> discover({"A": a, "B": b, "C": a + b + noise})
        A -> C; B -> C
        >>> discover({"A": a, "B": a + b, "C": a + b + noise}, forbid="* -> A")
        A -> B; B -> C
    """
    if method is not None and not (isinstance(method, str) and method in METHODS):
        remedy = _ELSEWHERE.get(str(method)) or suggest(method, METHODS)
        raise WouldaError(f"There is no discovery method {method!r}. {remedy}")
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise WouldaError(f"alpha is the level of a test, so it must lie between 0 and 1, unlike {alpha!r:.60}.")
    depth, seed, lags = whole("depth", depth, least=0), whole("seed", seed, least=0), whole("lags", lags)
    over_time = method == "pcmci"
    if not over_time and (episode is not None or lags != 1):
        raise WouldaError("Only the method 'pcmci' reads episodes and lags. The others take rows to be independent.")
    played_in = None if problem is None else any_problem(problem)
    source = Provenance.read(data, columns, {} if targets is None else targets, played_in, over_time)
    steps = _in_episodes(source, data, episode, bool(columns)) if over_time else None
    method = method or ("ges" if any(setting.target for setting in source.settings) else "pc")
    sample = Sample.read(source.table, source.variables)
    test = _chosen_test(test, method, sample, source)
    names, rows = sample.names, sample.codes() if test == "chisq" else sample.numbers()
    if steps is not None:
        fixed = lasting(rows, steps)
        names, rows = _lagged(names, rows, steps, lags, fixed, is_discrete=test == "chisq")
        source.keep_fixed([names[each] for each in fixed], names)
    size = len(names)
    settings = tuple(setting.name for setting in source.settings)
    nameable = [*names, *(setting.name for setting in source.settings if not setting.target)]
    knowledge = _knowledge(Knowledge.read(nameable, require, forbid), source, names, len(sample.names))
    if settings:
        rows = np.column_stack([rows, *(setting.codes for setting in source.settings)])
    context, rewards = ([names.index(n) for n in role if n in names] for role in (source.arm_context, source.rewards))
    with warnings.catch_warnings(action="ignore"), contextlib.closing(Work(method, progress)) as work:
        options = test, float(alpha), depth, seed, work, context, rewards
        search = Discovery(names + settings, rows, source.settings, knowledge, *options)
        marks = search.pcmci(len(sample.names), lags) if over_time else getattr(search, method.replace("-", "_"))()
    learned = _learned(search, marks, size, hidden_causes=method == "fci")
    if not over_time:
        return learned
    used = {*sample.names, *source.context, *(edge.left for edge in learned.edges)}
    return replace(learned, nodes=tuple(name for name in names if name in used))


def _chosen_test(test: str | None, method: str, sample: Sample, source: Provenance) -> str:
    """Also refuses a table that the method cannot take."""
    allowed, widest, takes_settings = METHODS[method]
    if source.settings and not takes_settings:
        raise WouldaError(f"{method} takes the rows of one setting, and these have interventions. Use ges, pc or fci.")
    if sample.discrete and "chisq" not in allowed:
        raise WouldaError(f"{method} needs continuous columns, and these have few values. Use pc, fci or ges.")
    test = test or next(each for each in allowed if each != "chisq" or sample.discrete)
    if test not in allowed:
        raise WouldaError(f"{method} cannot use the test {test!r}. {suggest(test, allowed)}")
    if test == "kci" and len(sample.names) > _KCI_COLUMNS:
        raise WouldaError(f"The test kci takes at most {_KCI_COLUMNS} columns. Name fewer, or use test='rcot'.")
    widest = _CURVED_COLUMNS if test == "rcot" else widest
    if widest and len(sample.names) > widest:
        subject = "The test rcot" if takes_settings else method
        raise WouldaError(f"{subject} takes at most {widest} columns, not {len(sample.names)}. Name fewer.")
    return test


def _in_episodes(source: Provenance, data: Log | TableLike, episode: str | None, is_chosen: bool) -> Array:
    """Put each episode's rows together, and return the step of each. A column of times must bear out that order."""
    table = source.table
    if isinstance(data, Log) and not (episode or data.episode):
        raise WouldaError("pcmci needs steps that follow each other, and this log has no episodes. Name their column.")
    episode = episode or (data.episode if isinstance(data, Log) else "episode" if "episode" in table else None)
    numbers = cells.encode(cells.named(table, episode, "episode"))[1] if episode else np.zeros(len(table), int)
    clocks = [each.name for each in table if each.dtype.is_temporal() or (each.name == "t" and is_quantity(each))]
    if not is_chosen:
        own = {*clocks, episode and cells.find(table.columns, episode)}
        source.variables = [name for name in source.variables if name not in own]
    is_sorted = isinstance(data, Log) and data.step
    clocks = [] if is_sorted else [name for name in clocks if name not in source.variables]
    if earlier := [name for name in source.variables if current(name) != name]:
        raise WouldaError(f"pcmci makes {listing(earlier)} itself. Name the other columns, or give a Log.")
    order = numbers.argsort(kind="stable")
    source.table = table[order]
    steps = pl.DataFrame({"n": numbers[order]}).select(pl.int_range(pl.len()).over("n")).to_series().to_numpy()
    for clock in clocks:
        times = cells.floats(source.table[clock])
        falls = np.zeros(len(table), bool)
        falls[order[1:]] = (times[1:] < times[:-1]) & (steps[1:] > 0)
        remedy = "Sort the rows by it, or name the column that tells episodes apart. If it is no time, drop it."
        cells.refuse_cells(table[clock], pl.Series(falls), f"That is earlier than in the step before. {remedy}")
    return steps


def _lagged(
    names: tuple[str, ...], rows: Array, steps: Array, lags: int, fixed: Sequence[int], is_discrete: bool
) -> tuple[tuple[str, ...], Array]:
    """The past of a `fixed` variable is blanked, since a test that held that copy fixed would hide all its effects."""
    if len(names) * (lags + 1) > _LAGGED_COLUMNS or rows.size * (2 * lags + 1) > MAX_TABLE_NUMBERS:
        raise WouldaError(
            f"pcmci takes at most {_LAGGED_COLUMNS} columns, counting each lag, and {MAX_TABLE_NUMBERS // 2:,} "
            "lagged cells. Lower the lags, or give a smaller table."
        )
    spreads = rows.std(axis=0)
    rows = lagged_rows(rows, steps, lags)
    rows[:, [lag * len(names) + each for lag in range(1, 2 * lags + 1) for each in fixed]] = 0
    if not is_discrete:
        # A variable may be an exact function of the past, or constant there. A trace of noise keeps tests defined.
        rows = rows + 1e-5 * np.tile(spreads, 2 * lags + 1) * np.random.default_rng(0).normal(size=rows.shape)
        rows -= rows.mean(axis=0)
    return lagged_names(names, lags), rows


def _knowledge(given: Knowledge, source: Provenance, names: tuple[str, ...], present: int) -> Knowledge:
    """The user's and the table's. Nothing that is searched causes a setting or the past."""
    if given.required[:, present:].any():
        raise WouldaError("A required edge must end at a variable, not at a setting or an earlier step. Drop it.")
    own = source.knowledge(names)
    own.forbidden[:, present : len(names)] = True
    return given | own


def _learned(search: Discovery, marks: Array, size: int, hidden_causes: bool) -> LearnedGraph:
    """The result, with what is known. Mistaken tests can direct edges in a circle, and all of those are left open."""
    knowledge, names = search.knowledge, search.names
    changed = marks.T == HEAD
    if not hidden_causes:
        banned = knowledge.forbidden & knowledge.forbidden.T & (marks != 0)
        outside = knowledge.chosen | [current(name) != name for name in names]
        if pairs := np.argwhere(np.triu(banned & ~np.outer(outside, outside))[:size, :size]).tolist():
            shown = "; ".join(str(Edge(names[a], "--", names[b])) for a, b in pairs)
            search.notes.append(f"The tests do not separate {shown}, but neither direction is allowed.")
        marks = np.where(banned, 0, marks)
    known = knowledge.marks(hidden_causes)
    marks = imposed(marks, np.where(marks == CIRCLE, known * hidden_causes, known))
    arrows = arrows_of(marks)
    looped = arrows & paths(arrows).T & ~knowledge.required
    marks = opened(marks, looped, CIRCLE if hidden_causes else TAIL)
    changes = [(k, v) for k in range(size, len(names)) for v in range(size) if changed[k, v]]
    targets = tuple(Edge(names[k], "->", names[v]) for k, v in changes if search.settings[k - size].target != names[v])
    if targets:
        search.notes.append(f"What the settings were found to change: {'; '.join(map(str, targets))}.")
    return LearnedGraph(names[:size], edges_of(names[:size], marks), tuple(dict.fromkeys(search.notes)), targets)

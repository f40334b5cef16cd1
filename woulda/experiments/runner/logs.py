"""The key `logs`: its tables read, its other domains loaded, and all of it checked against the problem."""

import os
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any, TypeVar

from woulda._base.files import validate
from woulda._base.quoting import brief
from woulda.envs.interface import BaseProblem
from woulda.envs.offline_data import DATA_KEYS, ONE_TABLE, GivenRows, LogDomain, LogKeys, LogSizes, is_size
from woulda.errors import WouldaError, listing

Keys = TypeVar("Keys", bound=LogKeys)


def log_sizes(logs: Any, changes: Mapping[str, Any], place: str) -> LogSizes:
    """The key as it was written, with a sweep's changes. A log, a table or a path stands for its `data`."""
    if isinstance(logs, list | tuple):
        raise WouldaError(f"{place}: logs must be a table, a file or a Log, not {brief(logs)}. {ONE_TABLE}.")
    if isinstance(logs, int | float):
        raise WouldaError(
            f"{place}: logs must be a table such as {{ observational = 200 }}, a file or a Log, not {brief(logs)}."
        )
    for key in changes.keys() & DATA_KEYS:
        if not _is_plain(changes[key]):
            raise WouldaError(f"{place}, sweep: logs.{key} takes numbers or files. Save each table, and list its path.")
    keys = dict(logs or {}) if is_keys(logs) else {"data": logs}
    keys |= dict(changes)
    if isinstance(sources := keys.get("sources"), list | tuple):
        keys["sources"] = [
            validate(LogDomain, each, f"{place}, logs, source {number}") if isinstance(each, Mapping) else each
            for number, each in enumerate(sources, 1)
        ]
    return validate(LogSizes, keys, f"{place}, logs")


def is_keys(logs: Any) -> bool:
    """Whether it holds keys, and is no table. A dict of columns has two at least, and none is named as a key."""
    if not isinstance(logs, Mapping):
        return isinstance(logs, LogKeys | None)
    is_table = len(logs) > 1 and all(isinstance(cells, Sized) for cells in logs.values())
    return not (is_table and logs.keys().isdisjoint(LogSizes.model_fields))


def _is_plain(value: object) -> bool:
    return is_size(value) or isinstance(value, str | os.PathLike)


def loaded_logs(
    logs: LogSizes,
    problem: BaseProblem,
    load: Callable[[Any], tuple[BaseProblem, Any]],
    folder: Path | None,
    place: str,
) -> tuple[LogSizes, list[Any]]:
    """The logs, ready to be granted, and the tables that would `load` the problems of their other domains again."""
    domains, tables = [], []
    for number, domain in enumerate(logs.sources, 1):
        try:
            other, table = (None, None) if domain.problem is None else load(domain.problem)
            domains.append(domain.model_copy(update={"problem": other}))
            domains[-1].check(problem)
            domains[-1] = _with_rows(domains[-1], problem, folder, logs.expected)
        except WouldaError as error:
            raise WouldaError(f"{place}, logs, source {number}: {error}") from None
        tables.append(table)
    try:
        logs = _with_rows(logs, problem, folder, logs.expected)
    except WouldaError as error:
        raise WouldaError(f"{place}, logs: {error}") from None
    return logs.model_copy(update={"sources": tuple(domains)}), tables


def restored_logs(recorded: Mapping[str, Any], problem: BaseProblem) -> LogSizes:
    """The logs that a manifest has recorded, with their files read again. Other domains' problems are loaded."""
    domains = [dict(each) for each in (recorded, *recorded["sources"])]
    kept = [{key: each[key] for key in DATA_KEYS if isinstance(each.get(key), Mapping)} for each in domains]
    for domain, tables in zip(domains, kept, strict=True):
        domain |= {key: table.get("file") for key, table in tables.items()}
        if not all(domain[key] for key in tables):
            raise WouldaError(
                "These results were made from a table of yours, which a folder does not hold. Call woulda.run again "
                "with the same `out`: it computes nothing twice, and its results can be traced."
            )
    written = log_sizes(domains[0], {"sources": domains[1:]}, "the manifest")
    logs, _ = loaded_logs(written, problem, lambda other: (other, None), None, "the manifest")
    for keys, tables in zip((logs, *logs.sources), kept, strict=True):
        for key, rows in keys.given.items():
            if rows.fingerprint != tables.get(key, {}).get("hash"):
                raise WouldaError(f"{rows.file} has changed since these results were made. Restore it.")
    return logs


def _with_rows(keys: Keys, problem: BaseProblem, folder: Path | None, expected: bool) -> Keys:
    """The keys of one domain, with `GivenRows` in place of each log, table or path."""
    given = [key for key in DATA_KEYS if not is_size(getattr(keys, key))]
    if keys.randomised and (given != ["data"] or keys.observational or keys.experimental):
        raise WouldaError(
            "`randomised` lists all that one trial set, the action included if it was. Give that trial's rows as "
            "`data`, and other logs in a source of their own."
        )
    if not given:
        if keys.columns or keys.encoding or keys.sheet:
            raise WouldaError("`columns`, `encoding` and `sheet` say how to read a table, but there is none. Add one.")
        return keys
    if expected:
        raise WouldaError("a table's rows are a sample, not expected counts. Remove expected = true.")
    return keys.model_copy(update={key: _read(keys, key, problem, folder) for key in given})


def _read(keys: LogKeys, key: str, problem: BaseProblem, folder: Path | None) -> GivenRows:
    from woulda._base.tables import read_as_written
    from woulda.envs.logs import given_columns
    from woulda.envs.logs.coding import coded_log, require_own_domain, require_trial
    from woulda.envs.logs.kinds import set_by_arms
    from woulda.envs.logs.log import Log

    rows = getattr(keys, key)
    path = ((folder or Path()) / rows).resolve() if isinstance(rows, str | os.PathLike) else None
    others = frozenset(keys.randomised) - set_by_arms(problem, keys.randomised)
    is_own = not isinstance(keys, LogDomain)
    if is_own and others:
        raise WouldaError(
            f"no action of {problem.name!r} sets just {listing(keys.randomised)}. Give that trial among the `sources`."
        )
    if isinstance(rows, Log) and (keys.columns or keys.encoding or keys.sheet):
        raise WouldaError("a Log has been read already. Leave out `columns`, `encoding` and `sheet`.")
    log = rows if isinstance(rows, Log) else None
    written = log.table if log else read_as_written(path or rows, encoding=keys.encoding, sheet=keys.sheet)
    named = given_columns.named_columns(problem, written, keys.columns)
    title = path.name if path else f"`{key}`"
    try:
        if log:
            require_trial(problem, log, others)
        if log and is_own:
            require_own_domain(problem, log)
        table = written if log else given_columns.with_columns_as(problem, written, named)
        lacking = given_columns.unlogged(problem, table, reward=not log)
        table = given_columns.with_stand_ins(problem, table, lacking)
        rows = (log.replace(table) if lacking else log) if log else table
        parts = coded_log(problem, rows, DATA_KEYS[key], keys.randomised)
    except WouldaError as error:
        raise WouldaError(f"{title} cannot be used. {given_columns.in_own_words(str(error), named)}") from None
    if problem.reward in lacking:
        parts = list(map(given_columns.without_rewards, parts))
    gaps = {name: f"{title} has no column {name!r} with values, among {listing(written.columns)}" for name in lacking}
    return GivenRows(tuple(parts), str(path) if path else None, others, gaps)

"""A user's logs or tables of several domains, as numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from woulda._base import columns, dtypes
from woulda._base.arrays import Array
from woulda._base.tables import TableLike, column_names, read_table
from woulda.envs.logs.log import LARGEST, Log
from woulda.envs.naming import next_column
from woulda.errors import WouldaError, listing

MAX_DOMAINS = 100
LEAST_ROWS = 10  # in each domain
_MOST_LABELS = 50

Domains: TypeAlias = Log | TableLike | Sequence[Log | TableLike] | Mapping[str, Log | TableLike]
"""A log or table for each domain, in a list or by name, or one for all."""

Labels: TypeAlias = Mapping[str, Sequence[object]]
"""The values of each column that holds labels."""


def table_of(source: Log | TableLike) -> pl.DataFrame:
    """A log's table, or any other as it is read."""
    return source.table if isinstance(source, Log) else read_table(source)


@dataclass(frozen=True)
class DomainRows:
    """The rows of all domains, one domain after another.

    Attributes:
        table: The target, the inputs, what is held fixed and, if they were asked for, the inputs' next values.
        domain: Each row's number.
        target: The column to predict.
        inputs: The columns that it may be predicted from.
        held: Those that every fit has: a log's actions.
    """

    table: pl.DataFrame
    domain: Array
    target: str
    inputs: tuple[str, ...]
    held: tuple[str, ...]

    @classmethod
    def read(
        cls, data: Domains, target: str | None, inputs: Sequence[str] | None, domain: str | None, with_next: bool
    ) -> "DomainRows":
        """Read and check the columns; no row is dropped."""
        named = _sources(data)
        sources = list(named.values())
        if not sources or (len(sources) > 1 and domain is not None):
            raise WouldaError("Give a list with a table for each domain, or one table and the column of its `domain`.")
        log = sources[0] if isinstance(sources[0], Log) else None
        tables = [_with_next(each) if with_next and isinstance(each, Log) else table_of(each) for each in sources]
        first = tables[0]
        if len(tables) == 1:
            domain = _domain_column(first, domain or ("source" if log and "source" in first else None))
        if target is None and log is None:
            raise WouldaError(f"Name the target, which is the column to predict, among {listing(first.columns)}.")
        target = columns.named(first, str(log.reward if log and target is None else target), "target").name
        held = log.actions if log and target not in (*log.context, *log.actions) else ()
        if inputs is not None:
            listed = [columns.named(first, name, "inputs").name for name in column_names(inputs, first.columns)]
            if target in listed or domain in listed:
                raise WouldaError(f"The inputs {listing(listed)} include the target or the domain. Leave it out.")
        else:
            listed = []
            for source, table in zip(sources, tables, strict=True):  # A column that some table lacks is refused below.
                if isinstance(source, Log):
                    own = list(source.context)
                else:
                    own = [] if log else [name for name in table.columns if not with_next or next_column(name) in table]
                listed += [name for name in own if columns.find(listed, name) is None]
        names = tuple(name for name in dict.fromkeys(listed) if name not in (target, domain, *held))
        if not names or target == domain:
            remedy = "Give each a column next_NAME" if with_next else "Name them as `inputs`"
            raise WouldaError(f"There must be a target and some inputs, besides the domain. {remedy}.")
        later = [next_column(name) for name in names if with_next and next_column(name) != target]
        parts = [
            _selected(table, [target, *names, *held], later, key) for key, table in zip(named, tables, strict=True)
        ]
        numbers = np.repeat(np.arange(len(parts)), [part.height for part in parts])
        titles: Sequence[object] = list(named)
        if domain is not None:
            values, numbers = columns.encode(first[domain])
            titles = values.to_list()
        _require_sizes(np.bincount(numbers, minlength=len(titles)), titles)
        order = np.argsort(numbers, kind="stable")
        return cls(_joined(parts)[order], numbers[order], target, names, held)

    @property
    def labels(self) -> Labels:
        """The values of the columns that hold labels, and of those that are held fixed and have few."""
        found = {}
        for column in self.table:
            has_few = columns.has_few_values(column.drop_nulls(), _MOST_LABELS)
            if not dtypes.is_quantity(column) and not has_few:
                raise WouldaError(
                    f"Column {column.name!r} has over {_MOST_LABELS} labels, like a name. Name the inputs without it."
                )
            if column.count() and (not dtypes.is_quantity(column) or (has_few and column.name in self.held)):
                found[column.name] = columns.encode(column.drop_nulls())[0].to_list()
        return found


def as_numbers(table: pl.DataFrame, names: Sequence[str], labels: Labels) -> Array:
    """Some columns as `[row, column]`, with labels as their positions."""
    numbers = np.empty((len(names), table.height))
    for row, name in zip(numbers, names, strict=True):
        column = columns.named(table, name, "inputs")
        if name in labels:
            values, codes = columns.encode(column.cast(pl.String) if isinstance(labels[name][0], str) else column)
            places = {value: place for place, value in enumerate(labels[name])}
            row[:] = np.array([places.get(value, -1) for value in values.to_list()])[codes]
            columns.refuse_cells(column, pl.Series(row < 0), f"The fit knows only {listing(labels[name])}.")
        else:
            row[:] = columns.floats(column if dtypes.is_quantity(column) else columns.numbers(column))
            if len(row) > 1 and (abs(row).max() > LARGEST or 0 < np.ptp(row) < 1 / LARGEST):
                raise WouldaError(f"Column {name!r} has numbers too large or small to square. Change its unit.")
    return numbers.T


def _sources(data: Any) -> dict[object, Log | TableLike]:
    """Each log or table, by its name or its number from 1. A dict of columns is one table."""
    kinds = Log, Mapping, str, PathLike, pl.LazyFrame
    if isinstance(data, Mapping) and all(
        isinstance(each, kinds) or hasattr(type(each), "columns") for each in data.values()
    ):
        return dict(data)
    return dict(enumerate(data if isinstance(data, Sequence) and not isinstance(data, str) else [data], 1))


def _domain_column(table: pl.DataFrame, name: str | None) -> str:
    if name is None:
        raise WouldaError(
            "Invariance is a comparison of domains. Give a list with a table for each, or name the column that tells "
            "them apart as `domain`."
        )
    return columns.named(table, str(name), "domain").name


def _with_next(log: Log) -> pl.DataFrame:
    """Its table, in which a next value that was not logged comes from the episode's following row."""
    if not log.sequential:
        return log.table
    is_last = np.zeros(len(log), bool)
    is_last[log.starts + log.lengths - 1] = True
    return log.table.with_columns(
        pl.when(pl.Series(~is_last)).then(log.table[name].shift(-1)).alias(next_column(name))
        for name in log.context
        if next_column(name) not in log.table
    )


def _selected(table: pl.DataFrame, names: Sequence[str], later: Sequence[str], title: object) -> pl.DataFrame:
    """Some columns of one table. Only the `later` ones may have empty cells."""
    try:
        found = {name: columns.named(table, name, "fit") for name in names}
        for name in later:
            own = columns.find(table.columns, name)
            if own is None:
                raise WouldaError(f"There is no column {name!r}. Add it, or give a Log of episodes.")
            found[name] = table[own].fill_nan(None) if table[own].dtype.is_float() else table[own]
        for column in found.values():
            columns.vet_text(column, missing=True)
    except WouldaError as error:
        raise WouldaError(f"Table {title!r}: {error}") from None
    return pl.DataFrame(found)


def _joined(parts: Sequence[pl.DataFrame]) -> pl.DataFrame:
    for name in parts[0].columns:
        if len({dtypes.is_quantity(part[name]) for part in parts}) > 1:
            raise WouldaError(f"Column {name!r} holds numbers in one table and labels in another. Write it one way.")
    plain = [
        part.with_columns(dtypes.numeric(each) if dtypes.is_quantity(each) else each.cast(pl.String) for each in part)
        for part in parts
    ]
    return pl.concat(plain, how="vertical_relaxed")


def _require_sizes(sizes: Array, titles: Sequence[object]) -> None:
    if not 2 <= len(sizes) <= MAX_DOMAINS:
        raise WouldaError(f"Invariance takes 2 to {MAX_DOMAINS} domains, not {len(sizes):,}. Split or merge them.")
    if sizes.min() < LEAST_ROWS:
        raise WouldaError(
            f"Domain {titles[int(sizes.argmin())]!r} has {sizes.min()} rows, and each needs {LEAST_ROWS}. Merge it "
            "with another, or leave it out."
        )

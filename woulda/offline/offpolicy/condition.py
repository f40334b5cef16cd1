"""The condition that picks the rows which a question is about, such as the treated."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.quoting import brief
from woulda._base.rows import first_rows
from woulda.envs.logs.log import Log
from woulda.envs.naming import column_for
from woulda.envs.policies import Expression
from woulda.envs.situations import Outcome, Seen, Situations
from woulda.errors import WouldaError, suggest
from woulda.offline.offpolicy.tabulation import Tabulation
from woulda.offline.offpolicy.target import known_before, reworded
from woulda.scm_core.language import parser
from woulda.scm_core.language.expression import variable

ConditionLike: TypeAlias = str | Callable[..., object]
"""An expression over a log's columns that is true or false in each row, or a vectorised function of them."""

_FORM = "Write a condition on the columns, such as 'age > 60'."


class Condition:
    """An expression over the action and the columns that are known before it.

    Attributes:
        columns: What it reads, other than the action.
        may_be_missing: Those of them that it tests by `missing(V)`.
        reads_action: Whether it reads that too.
    """

    def __init__(self, given: ConditionLike, log: Log, option: str = "among") -> None:
        self._option = option
        if not (isinstance(given, str) or callable(given)):
            raise WouldaError(
                f"Cannot use {brief(given)} for {option}. Write the condition in quotes, such as 'age > 60'. To use a "
                "mask, add it to the table as a column, and give that column's name."
            )
        self._text = given if isinstance(given, str) else "the condition holds"
        try:
            if callable(given):
                expr = parser.from_function(given, {})
            else:
                expr = variable(given) if columns.find(log.table.columns, given) else parser.parse(given, option)
        except WouldaError as error:
            raise WouldaError(f"In {option}: {error}") from error
        if expr.sites:
            raise WouldaError(f"In {option}: a condition may hold no draws. {_FORM}")
        sources = {name: column_before(log, name, option, also=log.action) for name in expr.names}
        self._expression = Expression(expr, sources, log.table.columns)
        self._action = log.action
        self.columns = [name for name in self._expression.variables if name != log.action]
        self.reads_action = log.action in self._expression.variables
        self.may_be_missing = self._expression.may_be_missing
        for name in self._expression.variables:
            columns.filled(log.table[name].drop_nulls() if name in self.may_be_missing else log.table[name])
        values = {name: _TruthOfRows(log.table).variable(name) for name in self._expression.variables}
        with reworded(self._option):
            self._expression.check_labels(values)

    def __str__(self) -> str:
        return self._text

    def holds(self, table: pl.DataFrame) -> Array:
        """Whether it is true in each row."""
        with reworded(self._option):
            return self._expression.probabilities(_TruthOfRows(table))

    def by_action(self, table: pl.DataFrame, data: Tabulation) -> Array:
        """Whether it would be true in each row after each logged action, as `[row, action]`.

        `table` has the actions as they were before any were cut into bins.
        """
        action = table[self._action]
        examples = action.gather(first_rows(data.steps.action, len(data.actions)))
        tables = (table.with_columns(examples.new_from_index(place, len(table))) for place in range(len(examples)))
        found = np.column_stack([self.holds(each) for each in tables])
        if (found[np.arange(len(table)), data.steps.action] != self.holds(table)).any():
            raise WouldaError(f"In among: {self} parts the actions within one bin. Put an edge of the bins there.")
        return found


def column_before(log: Log, name: str, option: str, also: str | None = None) -> str:
    """The column that an option names, if it is known before acting or is `also` allowed."""
    known = [*known_before(log), *filter(None, [also])]
    found = column_for(name, known)
    if found is not None:
        return found
    if column_for(name, log.table.columns):
        raise WouldaError(
            f"In {option}: {name!r} is not known before acting, and choosing rows by it would bias the answer. "
            f"{suggest(name, known)}"
        )
    raise WouldaError(f"In {option}: the log has no column {name!r}. {suggest(name, known)}")


class _TruthOfRows(Situations):
    """The rows of a table. In place of actions, an expression gives them truth values."""

    def __init__(self, table: pl.DataFrame) -> None:
        self._table = table

    @property
    def shape(self) -> tuple[int, int]:
        return len(self._table), 2

    def variable(self, name: str) -> Array:
        return columns.to_array(columns.with_stand_ins(self._table[name]))

    def missing(self, name: str) -> Array:
        return self._table[name].is_null().to_numpy()

    def dtype(self, name: str) -> pl.DataType:
        return self._table[name].dtype

    def by_value(self, outcomes: Iterable[Outcome]) -> Array:
        ((_, truth),) = outcomes
        if truth.dtype.kind not in "biuf" or not np.isin(truth, (0, 1)).all():
            raise WouldaError(f"In the policy: it is not true or false in every row. {_FORM}")
        return truth.astype(bool)

    def by_number(self, policy: Callable[[Seen], Array]) -> Array:
        raise NotImplementedError("A condition is written in the columns' values.")

"""`Log`: a table of past decisions, and the roles of its columns."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.tables import read_table, write_table
from woulda.errors import WouldaError, listing, suggest

if TYPE_CHECKING:
    from woulda.envs.problem import Problem

LARGEST = 1e50  # of a reward or a weight, so that the squares of their products stay finite
KINDS = ("natural", "imposed")
_SINGLE_ROLES = ("action", "reward", "propensity", "episode", "step", "terminated", "intent", "imposed")
_PROBLEMS: "WeakKeyDictionary[Log, tuple[Problem | None, ...]]" = WeakKeyDictionary()  # A problem may not pickle.


def next_column(name: str) -> str:
    """The column that holds what a context column showed after the step."""
    return f"next_{name}"


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Past decisions, one row a step. Bandit data is the case with no `episode`: each row is then an episode.

    `table` is a path (CSV, gzipped CSV, Parquet), a pandas or polars table, or a dict of columns, and is kept as a
    polars table with each episode's rows together. The other arguments name its columns, in any letter case:

    - `context`: what was seen before acting. A column `next_NAME` holds what `NAME` showed after the step.
    - `propensity`: the probability that the logging policy gave to the action that it took.
    - `episode`, and `step` if the rows are not in order of time.
    - `terminated`: whether the step ended the episode. An episode whose last step did not was cut off, which is
      not an ending. With no such column, every episode is taken to have ended.
    - `imposed`: true where a policy or an experiment set the action, false where it came naturally. A natural
      action is evidence about hidden causes. By default it is the column of that name, as `collect` writes it. Where
      no cell says so, actions are imposed if they have a propensity.
    - `intent`: the action that would have come naturally. `feedback`: what was revealed after acting.

    >>> rows = {"episode": [1, 1, 2], "arm": ["a", "b", "a"], "reward": [1, 2, 5], "terminated": [0, 1, 1]}
    >>> log = Log(rows, action="arm", reward="reward", episode="episode", terminated="terminated")
    >>> log.episodes, len(log), log.returns(discount=0.5).tolist()
    (2, 3, [2.0, 5.0])
    """

    table: Any
    _: dataclasses.KW_ONLY
    action: str
    reward: str
    context: Sequence[str] = ()
    propensity: str | None = None
    episode: str | None = None
    step: str | None = None
    terminated: str | None = None
    intent: str | None = None
    imposed: str | None = None
    feedback: Sequence[str] = ()

    def __post_init__(self) -> None:
        for role in ("context", "feedback"):
            names = () if getattr(self, role) is None else getattr(self, role)
            object.__setattr__(self, role, (names,) if isinstance(names, str) else tuple(dict.fromkeys(names)))
        table = self._renamed(read_table(self.table))
        object.__setattr__(self, "imposed", self.imposed or self._kind_column(table))
        object.__setattr__(self, "table", self._in_episodes(self._checked(table)))

    @classmethod
    def of(cls, source: Any, **roles: Any) -> "Log":
        """A log, perhaps with other roles, or a new one from a table and its roles."""
        known = [field.name for field in dataclasses.fields(cls)[1:]]
        for name in roles:
            if name not in known:
                raise WouldaError(f"{name!r} is neither an option nor a column's role. {suggest(name, known)}")
        if isinstance(source, Log):
            return source.replace(**roles) if roles else source
        if "action" not in roles or "reward" not in roles:
            raise WouldaError("A log needs both an action and a reward. Name their columns.")
        return cls(source, **roles)

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        roles = ", ".join(f"{role}={name!r}" for role, name in self.roles.items() if name)
        return f"<Log of {len(self):,} steps in {self.episodes:,} episodes: {roles}>"

    @property
    def roles(self) -> dict[str, Any]:
        """The keywords that name the columns: `Log(path, **log.roles)` reads a saved log again."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}

    @property
    def episodes(self) -> int:
        """How many episodes there are."""
        return len(self.starts) if self.episode else len(self)

    @property
    def sequential(self) -> bool:
        """Whether any row is less than a whole episode."""
        return self.episode is not None and not (self.episodes == len(self) and self.ended.all())

    @cached_property
    def starts(self) -> Array:
        """The row at which each episode starts."""
        if self.episode is None:
            return np.arange(len(self))
        episode = self.table[self.episode]
        return np.flatnonzero(episode.ne_missing(episode.shift()).to_numpy())

    @cached_property
    def lengths(self) -> Array:
        """The number of steps in each episode."""
        return np.diff(self.starts, append=len(self))

    @cached_property
    def ends(self) -> Array:
        """The last row of each episode."""
        return np.asarray(self.starts + self.lengths - 1)

    @cached_property
    def steps(self) -> Array:
        """Each row's step within its episode, from 0."""
        rises = np.ones(len(self), np.int64)
        rises[self.starts] = 1 - np.append(1, self.lengths[:-1])
        return np.cumsum(rises, out=rises)

    @cached_property
    def rewards(self) -> Array:
        """Each row's reward."""
        return columns.floats(self.table[self.reward])

    @cached_property
    def ended(self) -> Array:
        """Whether each row ended its episode for good."""
        if self.terminated:
            return np.asarray(self.table[self.terminated].to_numpy())
        ended = np.zeros(len(self), bool)
        ended[self.ends] = True
        return ended

    @cached_property
    def natural(self) -> Array:
        """Whether each row's action came naturally, and so is evidence about its hidden causes."""
        if not self.imposed:
            return np.full(len(self), self.propensity is None)
        return np.asarray(~self._marks.fill_null(False).to_numpy())

    @property
    def stated(self) -> Array:
        """Whether each row says how its action was chosen. If not, it is taken to be natural."""
        if not self.imposed:
            return np.full(len(self), self.propensity is not None)
        return np.asarray(self._marks.is_not_null().to_numpy())

    @property
    def is_trial(self) -> bool:
        """Whether every action was imposed, with a known propensity."""
        return bool(self.propensity) and not self.natural.any()

    @property
    def _marks(self) -> pl.Series:
        """The `imposed` column, in which a propensity fills an empty cell."""
        marks: pl.Series = self.table[self.imposed]
        if self.propensity and marks.has_nulls():
            return marks.clone().set(marks.is_null() & self.table[self.propensity].is_not_null(), True)
        return marks

    @cached_property
    def horizon(self) -> int | None:
        """The length at which episodes evidently must end: none was cut off, and several share the longest length."""
        longest = int(self.lengths.max())
        common = (self.lengths == longest).sum() >= min(self.episodes, max(5, 0.01 * self.episodes))
        return longest if common and self.ended.sum() == self.episodes else None

    def returns(self, discount: float = 1.0) -> Array:
        """Each episode's discounted sum of rewards."""
        return np.add.reduceat(self.rewards * discount**self.steps, self.starts)

    def experiment(self) -> "Log | None":
        """The episodes in which every action was imposed, if there are any."""
        imposed = ~np.logical_or.reduceat(self.natural, self.starts)
        return self.replace(table=self.table.filter(np.repeat(imposed, self.lengths))) if imposed.any() else None

    def replace(self, **changes: Any) -> "Log":
        """A log with another table, or other roles."""
        log = dataclasses.replace(self, **changes)
        return log.from_problems(*self.collected_in) if changes.keys().isdisjoint(("action", "context")) else log

    @property
    def collected_in(self) -> tuple["Problem | None", ...]:
        """The problem that each pooled part was collected in, or None. Files and pickles do not keep it."""
        return _PROBLEMS.get(self, (None,))

    def from_problems(self, *problems: "Problem | None") -> "Log":
        """Set `collected_in`, and return this log."""
        _PROBLEMS[self] = problems
        return self

    def of_kind(self, kind: str | None) -> "Log":
        """The log with its actions stated to be "natural" or "imposed". With None, it stays as it is.

        Where only some rows state their kind, it is that of the others.
        """
        if kind is None:
            return self
        if kind not in KINDS:
            raise WouldaError(f"There is no kind of action {kind!r:.60}. {suggest(kind, KINDS)}")
        if self.imposed and not self.stated.all():
            table = self.table.with_columns(self._marks.fill_null(kind == "imposed"))
            return self.replace(table=table, propensity=self.propensity if kind == "natural" else None)
        if self.imposed:
            marks = self._marks
            columns.refuse_cells(marks, marks != (kind == "imposed"), f"That is not {kind}. Leave out the kind.")
            return self
        name = "imposed"
        while columns.find(self.table.columns, name):
            name += "_"
        return self.replace(table=self.table.with_columns(pl.lit(kind == "imposed").alias(name)), imposed=name)

    def spelled_as(self, variables: Sequence[str], owner: str) -> "Log":
        """The log with a column for each of a graph's or a problem's variables, in the letter case that they have."""
        table = columns.require_variables(self.table, variables, owner)
        if table.columns == self.table.columns:
            return self
        new = dict(zip(self.table.columns, table.columns, strict=True))
        roles = {role: new.get(getattr(self, role)) for role in _SINGLE_ROLES}
        lists = {role: [new[name] for name in getattr(self, role)] for role in ("context", "feedback")}
        return self.replace(table=table, **roles, **lists)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the table as CSV, gzipped CSV or Parquet, by the suffix."""
        write_table(self.table, path)

    def to_minari(self, dataset_id: str, problem: "Problem | None" = None) -> Any:
        """Store a sequential log as a Minari data set, and return that. It needs the `minari` extra.

        Observations and actions are numbered as in the Gymnasium environment of `problem`, which defaults to the one
        that the log was collected in. With neither, numbers stay as they are, and labels count in their order.
        """
        from woulda.envs.logs.to_minari import to_minari

        return to_minari(self, dataset_id, problem)

    @staticmethod
    def pool(*logs: "Log") -> "Log":
        """One log from several, observational or experimental. The column `source` numbers them.

        Each row keeps its own propensity and whether it was imposed, which is empty if its log does not say. Other
        columns are kept if every log has them.
        """
        if len({(log.action, log.reward, frozenset(log.context), log.episode is None) for log in logs}) != 1:
            raise WouldaError(f"To be pooled, logs need the same action, reward and context. Got {listing(logs)}.")
        first = logs[0]
        known = all(log.propensity or log.natural.all() for log in logs) and any(log.propensity for log in logs)
        tables, episodes = [], 0
        for source, log in enumerate(logs):
            added: dict[str, pl.Expr | pl.Series] = {"source": pl.lit(source)}
            if any(each.stated.any() for each in logs):
                added["imposed"] = pl.when(pl.Series(log.stated)).then(pl.Series(~log.natural))
            if known:
                added["propensity"] = pl.col(log.propensity) if log.propensity else pl.lit(None, pl.Float64)
            if first.episode:
                added["episode"] = pl.Series(episodes + np.repeat(np.arange(log.episodes), log.lengths))
                added["terminated"] = pl.Series(log.ended)
            if clash := [name for name in added if name in (log.action, log.reward, *log.context, *log.feedback)]:
                raise WouldaError(f"A pooled log uses the column names {listing(clash)} itself. Rename yours.")
            tables.append(log.table.with_columns(**added))
            episodes += log.episodes
        shared = [name for name in tables[0].columns if all(name in table for table in tables)]
        unlike = [name for name in shared if len({table[name].dtype for table in tables}) > 1]
        tables = [table.cast({name: pl.String for name in unlike if table[name].dtype == pl.Enum}) for table in tables]
        return first.replace(
            table=pl.concat([table.select(shared) for table in tables], how="vertical_relaxed"),
            **{role: role if role in added else None for role in ("imposed", "propensity", "episode", "terminated")},
            step=None,
            intent=first.intent if first.intent in shared else None,
            feedback=[name for name in first.feedback if name in shared],
        ).from_problems(*(problem for log in logs for problem in log.collected_in))

    def _renamed(self, table: pl.DataFrame) -> pl.DataFrame:
        """The table with its columns spelled as the roles spell them."""
        uses = [(role, name) for role in _SINGLE_ROLES if (name := getattr(self, role)) is not None]
        uses += [("context", name) for name in self.context]
        if table.is_empty():
            raise WouldaError("The log has no rows. Check the file, or the filter that made it.")
        claimed: dict[str, tuple[str, str]] = {}
        for role, name in uses + [("feedback", name) for name in self.feedback]:
            column = columns.find(table.columns, name) or columns.named(table, name, role).name
            other, spelling = claimed.setdefault(column, (role, name))
            if spelling != name or (
                other in ("action", "reward", "propensity") and role not in (other, "feedback", "terminated")
            ):
                raise WouldaError(f"Column {column!r} is named as both the {other} and the {role}. Name another one.")
        for name in map(next_column, self.context):
            claimed.setdefault(columns.find(table.columns, name) or name, ("context", name))
        return table.rename({column: name for column, (_, name) in claimed.items()}, strict=False)

    def _kind_column(self, table: pl.DataFrame) -> str | None:
        """The column `imposed`, if it has no other role. Beside a variable of that name, it ends in `_`."""
        taken = {*(getattr(self, role) for role in _SINGLE_ROLES), *self.context, *self.feedback}
        names = [name for name in table.columns if re.fullmatch("(?i)imposed_*", name) and name not in taken]
        return max(names, key=len, default=None)

    def _checked(self, table: pl.DataFrame) -> pl.DataFrame:
        for name in filter(None, (self.action, self.episode, self.intent, self.terminated, *self.context)):
            columns.filled(table[name])
        for name in filter(None, (self.terminated, self.imposed)):
            table = table.with_columns(columns.flags(table[name]))
        reward = columns.filled(columns.numbers(table[self.reward]))
        if reward.dtype.is_float() and not -LARGEST < reward.min() <= reward.max() < LARGEST:  # type: ignore[operator]
            columns.refuse_cells(reward, reward.abs() >= LARGEST, f"The limit is {LARGEST:g}. Use a larger unit.")
        table = table.with_columns(reward)
        if self.propensity:
            given = columns.numbers(table[self.propensity])
            needed = given
            if self.imposed and given.has_nulls():  # nobody knows the probability of a natural action
                needed = given.zip_with(table[self.imposed].fill_null(False), given.fill_null(1))
            columns.filled(needed)
            if not (needed.min() > 1 / LARGEST and needed.max() <= 1):  # type: ignore[operator]
                cause = "The probability of an action that was taken is above 0 and at most 1. Correct the cell."
                columns.refuse_cells(needed, (needed <= 1 / LARGEST) | (needed > 1), cause)
            table = table.with_columns(given)
        return table

    def _in_episodes(self, table: pl.DataFrame) -> pl.DataFrame:
        """The table with each episode's rows together and in order, and the episodes in order of first appearance."""
        if self.episode is None:
            if self.terminated or self.step:
                raise WouldaError("A log with steps or endings needs a column that tells its episodes apart. Name it.")
            return table
        episode, step = table[self.episode], None
        if self.step:
            step = columns.filled(table[self.step])
            if step.dtype == pl.String and not step.str.contains(r"^\d{4}-\d\d-\d\d").all():
                dated = step.str.contains(r"^\d+[./-]\w+[./-]\d+")  # dates sort as text only from the year down
                columns.refuse_cells(
                    step, dated, "Write dates with the year first, as 2026-01-31, or number the steps."
                )
                table = table.with_columns(step := columns.numbers(step))
            repeated = ~table.select(pl.struct(self.episode, self.step).is_first_distinct()).to_series()
            columns.refuse_cells(step, repeated, "Its episode has that step already. Give each episode its own name.")
        ordered, order = table, None
        if step is not None or not episode.is_sorted():
            rows = pl.int_range(len(table), eager=True)
            keys = pl.DataFrame({"row": rows, "episode": episode, "step": rows if step is None else step})
            order = keys.sort(pl.col("row").min().over("episode"), "step")["row"]
            ordered, episode = table[order], episode[order]
        if self.terminated and (early := ordered[self.terminated] & episode.eq_missing(episode.shift(-1))).any():
            cause = "That ends the episode, but more of its rows follow. Give each episode its own name."
            columns.refuse_cells(table[self.terminated], early if order is None else early[order.arg_sort()], cause)
        return ordered

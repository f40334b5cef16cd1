"""`Log`: recorded steps as a table, and the roles of its columns."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypedDict, Unpack, cast
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from woulda._base import cells, columns, dtypes
from woulda._base.arrays import Array
from woulda._base.tables import column_names, read_as_written, with_categories, write_table
from woulda.envs.episodes import Episodes
from woulda.envs.external import any_problem
from woulda.envs.interface import BaseProblem
from woulda.envs.logs.decisions import OWN_ROLES, ByDecision, by_decision, own_column, roles_by_decision
from woulda.envs.naming import next_column
from woulda.envs.problem import Problem
from woulda.envs.step import Step
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.language.expression import current

if TYPE_CHECKING:
    from minari import MinariDataset

LARGEST = 1e50  # of a reward or a weight, so that the squares of their products stay finite
KINDS = ("natural", "imposed")
_SINGLE_ROLES = ("action", "reward", "propensity", "episode", "step", "terminated", "intent", "imposed")
_ORIGINS: "WeakKeyDictionary[Log, tuple[BaseProblem | None, ...]]" = WeakKeyDictionary()  # A problem may not pickle.


class HasColumns(Protocol):
    """A dict of columns, or a pandas table."""

    def items(self) -> Iterable[tuple[object, object]]:
        """Each column's name and cells."""


TableLike: TypeAlias = str | PathLike[str] | pl.DataFrame | pl.LazyFrame | HasColumns


class ColumnRoles(TypedDict, total=False):
    """The keywords that name a log's columns."""

    action: str
    reward: str
    context: Sequence[str]
    decisions: Mapping[str, Sequence[str]]
    propensity: ByDecision
    episode: str | None
    step: str | None
    terminated: str | None
    intent: ByDecision
    imposed: ByDecision
    allowed: ByDecision
    feedback: Sequence[str]
    categorical: Sequence[str]


class LogKeywords(ColumnRoles, total=False):
    """The keywords that name a log's columns, and those that say how to read its file."""

    encoding: str | None
    sheet: str | None


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Log:
    """Past decisions, one row a step. Bandit data is the case with no `episode`: each row is then an episode.

    Columns are named in any letter case. The context and the reward may have missing cells, which are kept as nulls.

    A log of several `decisions`, such as a treatment regime's, has one row for each episode and a column for each
    decision. Its `propensity`, `intent` and `imposed` are given by decision, as in `{"X1": "p1", "X2": "p2"}`. Where
    a column says whether X was imposed, the first two default to `propensity_X` and `intent_X`, as in `collect`.

    Args:
        table: A path (CSV, gzipped CSV, Parquet, a workbook), a pandas or polars table, or a dict of columns. It is
            kept as a polars table, with each episode's rows together.
        action: What was done.
        reward: What it earned.
        context: What was seen before acting. A column `next_NAME` holds what `NAME` showed after the step.
        decisions: Instead of `action` and `context`, each decision in order, with what was seen before it.
        propensity: The probability that the behaviour policy gave to the action that it took.
        episode: What tells the episodes apart.
        step: The order of an episode's rows, if they are not in order of time.
        terminated: Whether the step ended the episode. An episode whose last step did not was cut off, which is not
            an ending. With no such column, every episode is taken to have ended.
        intent: The action that would have come naturally.
        imposed: True where a policy or an experiment set the action, false where it came naturally. A natural action
            is evidence about hidden causes. By default it is the column of that name, as `collect` writes it. Where no
            cell says so, actions are imposed if they have a propensity. A decision X first looks for `imposed_X`.
        allowed: A condition on the action and the context that says which actions could be taken, such as
            `"dose < 2 or age > 18"`. It too is given by decision. `collect` copies it from the problem.
        feedback: What was revealed after acting.
        categorical: Columns that hold categories, even if they look like numbers or dates. A data frame's own
            categories need not be named.
        encoding: That of a CSV file, if it is not UTF-8, UTF-16 or Windows-1252.
        sheet: The name of a workbook's sheet. By default it is the first that is not hidden or empty.

    >>> rows = {"episode": [1, 1, 2], "arm": ["a", "b", "a"], "reward": [1, 2, 5], "terminated": [0, 1, 1]}
    >>> log = Log(rows, action="arm", reward="reward", episode="episode", terminated="terminated")
    >>> log.episodes, len(log), log.returns(discount=0.5).tolist()
    (2, 3, [2.0, 5.0])
    >>> rows = {"X1": [0, 1], "S": [1, 1], "X2": [1, 0], "p2": [0.5, 0.5], "Y": [3, 4]}
    >>> log = Log(rows, decisions={"X1": [], "X2": ["X1", "S"]}, reward="Y", propensity={"X2": "p2"})
    >>> [(stage.action, stage.context, stage.propensity) for stage in log.stages]
    [('X1', (), None), ('X2', ('X1', 'S'), 'p2')]
    """

    table: pl.DataFrame
    reward: str
    context: Sequence[str]
    decisions: Mapping[str, Sequence[str]]
    propensity: str | None
    episode: str | None
    step: str | None
    terminated: str | None
    intent: str | None
    imposed: str | None
    allowed: str | None
    feedback: Sequence[str]
    categorical: Sequence[str]
    _written_as: dict[str, str]
    _stages: tuple["Log", ...]
    _is_collected = False

    def __init__(
        self,
        table: TableLike,
        *,
        action: str | None = None,
        reward: str,
        context: Sequence[str] | None = (),
        decisions: Mapping[str, Sequence[str]] | None = None,
        propensity: ByDecision = None,
        episode: str | None = None,
        step: str | None = None,
        terminated: str | None = None,
        intent: ByDecision = None,
        imposed: ByDecision = None,
        allowed: ByDecision = None,
        feedback: Sequence[str] | None = (),
        categorical: Sequence[str] | None = (),
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> None:
        read = read_as_written(table, encoding=encoding, sheet=sheet)
        fields = vars(self)  # They are frozen to all but this.
        fields.update(action=action, reward=reward, propensity=propensity, intent=intent, imposed=imposed)
        fields.update(context=column_names(context, read.columns), feedback=column_names(feedback, read.columns))
        fields.update(episode=episode, step=step, terminated=terminated)
        fields.update(decisions={}, _stages=(), allowed=None)
        if decisions:
            self._divide(decisions, read.columns)
        elif action is None or any(isinstance(given, Mapping) for given in (propensity, intent, imposed)):
            raise WouldaError("A log needs an action, or else decisions. Only those have roles by decision.")
        read = self._renamed(read)
        conditions = by_decision("allowed", allowed, self.actions)
        unnamed = [role for role, given in (("propensity", propensity), ("intent", intent)) if given is None]
        for stage in self.stages:
            vars(stage)["allowed"] = conditions.get(stage.action)
            vars(stage)["imposed"] = stage.imposed or self._own_column(read, "imposed", stage.action)
            for role in unnamed if self.decisions and stage.imposed else ():
                vars(stage)[role] = self._own_column(read, role, stage.action)
        read, fields["categorical"] = self._with_categories(read, column_names(categorical, read.columns))
        read, fields["_written_as"] = self._interpreted(read)
        fields["table"] = self._in_episodes(self._checked(read))
        for stage in self._stages:
            vars(stage).update(table=self.table, categorical=self.categorical, _written_as=self._written_as)

    def _divide(self, decisions: Mapping[str, Sequence[str]], names: Sequence[str]) -> None:
        """Give each decision its own roles, in a log that is yet to get the table."""
        fields = vars(self)
        for role in ("action", "context", "episode", "step", "terminated"):
            if fields[role]:
                raise WouldaError(
                    f"A log of decisions has one row for each episode, and each decision lists what it saw. Leave out "
                    f"the {role}."
                )
        own = roles_by_decision(decisions, {role: fields[role] for role in OWN_ROLES}, self.reward, names)
        if len(own) == 1:
            fields.update(own[0])
            return
        stages = tuple(object.__new__(Log) for _ in own)
        for stage, roles in zip(stages, own, strict=True):
            vars(stage).update(fields | roles)
        seen = dict.fromkeys(name for stage in stages for name in stage.context if name not in decisions)
        fields.update(dict.fromkeys(OWN_ROLES), context=tuple(seen), _stages=stages)
        fields["decisions"] = {stage.action: stage.context for stage in stages}
        del fields["action"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        older: dict[str, object] = {
            "categorical": (),
            "_written_as": {},
            "decisions": {},
            "_stages": (),
            "allowed": None,
        }
        vars(self).update(older | state)

    @classmethod
    def of(cls, source: "Log | TableLike", **roles: Unpack[LogKeywords]) -> "Log":
        """Take a log or a table alike.

        Args:
            source: A log, or a table.
            **roles: The table's columns, or other ones for some of the log's roles. For a file, also its
                `encoding` or `sheet`.

        Returns:
            The log.
        """
        known = list(LogKeywords.__annotations__)
        for name in roles:
            if name not in known:
                raise WouldaError(f"{name!r} is neither an option nor a column's role. {suggest(name, known)}")
        if isinstance(source, Log):
            return source.replace(**roles) if roles else source
        if not ("action" in roles or "decisions" in roles) or "reward" not in roles:
            raise WouldaError("A log needs both an action and a reward. Name their columns.")
        return cls(source, **roles)

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        roles = ", ".join(f"{role}={name!r}" for role, name in self.roles.items() if name)
        if self.decisions:
            return f"<Log of {len(self):,} episodes: {roles}>"
        return f"<Log of {len(self):,} steps in {self.episodes:,} episodes: {roles}>"

    @property
    def roles(self) -> ColumnRoles:
        """The keywords that name the columns: `Log(path, **log.roles)` reads a saved log again."""
        others = ("action", "context") if self.decisions else ("decisions",)
        roles = {role: getattr(self, role) for role in ColumnRoles.__annotations__ if role not in others}
        for role in (*OWN_ROLES, "allowed") if self.decisions else ():
            roles[role] = {stage.action: getattr(stage, role) for stage in self.stages if getattr(stage, role)} or None
        return cast(ColumnRoles, roles)

    @cached_property
    def action(self) -> str:
        """The column of what was done. A log of several decisions has none: each of its `stages` has."""
        raise WouldaError(
            f"That takes a log with one action, but this one has the decisions {listing(self.decisions)}. Give it "
            "one of them, from `log.stages`."
        )

    @property
    def stages(self) -> tuple["Log", ...]:
        """For each decision, a log of the same table with that action, and what it saw as the context.

        A log with one action is its own only stage.
        """
        return self._stages or (self,)

    @property
    def actions(self) -> tuple[str, ...]:
        """The column of each decision, or of the one action."""
        return tuple(stage.action for stage in self.stages)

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
    def steps(self) -> Array:
        """Each row's step within its episode, from 0."""
        rises = np.ones(len(self), np.int64)
        rises[self.starts] = 1 - np.append(1, self.lengths[:-1])
        return np.cumsum(rises, out=rises)

    @cached_property
    def rewards(self) -> Array:
        """Each row's reward. A missing one is refused."""
        return columns.floats(columns.filled(self.table[self.reward]))

    @cached_property
    def ended(self) -> Array:
        """Whether each row ended its episode for good."""
        if self.terminated:
            return np.asarray(self.table[self.terminated].to_numpy())
        ended = np.zeros(len(self), bool)
        ended[self.starts + self.lengths - 1] = True
        return ended

    @cached_property
    def natural(self) -> Array:
        """Whether each row's action came naturally, and so is evidence about its hidden causes. Of several, any."""
        if self.decisions:
            return np.asarray(np.any([stage.natural for stage in self.stages], axis=0))
        if not self.imposed:
            return np.full(len(self), self.propensity is None)
        return np.asarray(~self._marks.fill_null(False).to_numpy())

    @property
    def stated(self) -> Array:
        """Whether each row says how its action was chosen. If not, it is taken to be natural."""
        if self.decisions:
            return np.asarray(np.all([stage.stated for stage in self.stages], axis=0))
        if not self.imposed:
            return np.full(len(self), self.propensity is not None)
        return np.asarray(self._marks.is_not_null().to_numpy())

    @property
    def is_trial(self) -> bool:
        """Whether every action was imposed, with a known propensity."""
        return all(stage.propensity for stage in self.stages) and not self.natural.any()

    @property
    def _marks(self) -> pl.Series:
        """The `imposed` column, in which a propensity fills an empty cell."""
        assert self.imposed is not None
        marks = self.table[self.imposed]
        if self.propensity and marks.has_nulls():
            return marks.clone().set(marks.is_null() & self.table[self.propensity].is_not_null(), True)
        return marks

    @cached_property
    def horizon(self) -> int | None:
        """The length at which episodes evidently must end: none was cut off, and several share the longest length."""
        longest = int(self.lengths.max())
        common = (self.lengths == longest).sum() >= min(self.episodes, max(5, 0.01 * self.episodes))
        return longest if common and self.ended.sum() == self.episodes else None

    def is_categorical(self, name: str) -> bool:
        """Tell categories from quantities.

        Args:
            name: A column.

        Returns:
            Whether it holds labels, truth values or numbered categories, and not numbers, dates or arrays.
        """
        column = self._column(name)
        return not (dtypes.is_quantity(column) or column.dtype.is_nested())

    def reading(self, name: str) -> str:
        """Say how a column was read.

        Args:
            name: A column.

        Returns:
            A few words, such as "3 ordered labels".

        >>> Log({"arm": [0, 1], "spent": ["$1,200", "NA"]}, action="arm", reward="spent").reading("spent")
        'numbers, from money, 1 missing'
        """
        column = self._column(name)
        return dtypes.described(column, self._written_as.get(column.name.casefold()))

    def returns(self, discount: float = 1.0) -> Array:
        """Add up each episode's rewards.

        Args:
            discount: The worth of a step's reward, as a share of the one before.

        Returns:
            Each episode's discounted return.
        """
        return np.add.reduceat(self.rewards * discount**self.steps, self.starts)

    def experiment(self) -> "Log | None":
        """Keep the experimental episodes.

        Returns:
            The episodes in which every action was imposed, or None if there are none.
        """
        imposed = ~np.logical_or.reduceat(self.natural, self.starts)
        return self.replace(table=self.table.filter(np.repeat(imposed, self.lengths))) if imposed.any() else None

    def replace(self, table: TableLike | None = None, **roles: Unpack[LogKeywords]) -> "Log":
        """Change the table, or some roles.

        Args:
            table: Another table.
            **roles: Other columns for some roles.

        Returns:
            A new log.
        """
        read = self.table if table is None else table
        if not isinstance(read, pl.DataFrame):
            read = read_as_written(read, encoding=roles.pop("encoding", None), sheet=roles.pop("sheet", None))
        kept = self.roles
        if roles.get("decisions"):  # They take the place of these.
            kept.pop("action", None)
            kept.pop("context", None)
        kept["categorical"] = [name for name in self.categorical if columns.find(read.columns, name)]
        actions = roles.get("decisions") or ([roles["action"]] if "action" in roles else self.actions)
        kept["allowed"] = {
            stage.action: stage.allowed for stage in self.stages if stage.allowed and stage.action in actions
        }
        given: dict[str, Any] = {**kept, **roles}
        if self.decisions and given["decisions"]:  # A role that was dropped is not looked for again.
            given |= {role: given[role] or {} for role in OWN_ROLES}
        log = Log(read, **given)
        if table is None or isinstance(table, pl.DataFrame):  # made from this log's table, which has the numbers
            log._written_as.update(self._written_as | log._written_as)
        if log.actions != self.actions:
            return log
        for each in (log, *log.stages):
            vars(each)["_is_collected"] = self._is_collected
        return with_origins(log, origins(self))

    def of_kind(self, kind: str | None) -> "Log":
        """State how the actions were chosen. Where only some rows state their kind, this is that of the others.

        Args:
            kind: "natural" or "imposed". With None, nothing changes.

        Returns:
            A log that states it.
        """
        if kind is None:
            return self
        if kind not in KINDS:
            raise WouldaError(f"There is no kind of action {kind!r:.60}. {suggest(kind, KINDS)}")
        if self.decisions:
            return self._decisions_of_kind(kind)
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

    def _decisions_of_kind(self, kind: str) -> "Log":
        """Each decision gets a column that says so. Those that state their kind keep it, unless all do."""
        table = self.table
        marked = {}
        for stage in self.stages:
            said = stage if stage.stated.all() and not self.stated.all() else stage.of_kind(kind)
            name = own_column("imposed", stage.action)
            while name != stage.imposed and columns.find(table.columns, name):
                name += "_"
            table = table.with_columns(pl.Series(name, ~said.natural))
            marked[stage.action] = name
        known = {
            stage.action: stage.propensity
            for stage in self.stages
            if stage.propensity and not (table[stage.propensity].is_null() & table[marked[stage.action]]).any()
        }
        return self.replace(table=table, imposed=marked, propensity=known)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the table.

        Args:
            path: A CSV, gzipped CSV or Parquet file, by its suffix.
        """
        write_table(self.table, path)

    def to_minari(
        self, dataset_id: str, problem: BaseProblem | str | PathLike[str] | Mapping[str, object] | None = None
    ) -> "MinariDataset":
        """Store a sequential log as a Minari data set. It needs the `minari` extra.

        Args:
            dataset_id: A new id, such as "woulda/name-v0".
            problem: The problem whose Gymnasium environment numbers the observations and actions. It defaults to the
                one that the log was collected in. With neither, numbers stay as they are, and labels count in order.

        Returns:
            The data set.
        """
        from woulda.envs.logs.to_minari import to_minari

        if self.decisions:
            raise WouldaError("Minari has no form for decisions that each see their own columns. Save it as Parquet.")
        if self.episode is None:
            raise WouldaError("Minari takes about 17 kB an episode, too much for a bandit log. Save it as Parquet.")
        problem = any_origin(self) if problem is None else any_problem(problem)
        observed = list(problem.observations.shapes if problem else self.context)
        log = spelled_as(self, observed, "problem")
        return to_minari(dataset_id, episodes_of(log), log.table, observed, log.action, problem, repr(log))

    def pool(self, *others: "Log") -> "Log":
        """Join several logs, observational or experimental. The column `source` numbers them.

        Each row keeps its own propensity and whether it was imposed, which is empty if its log does not say. Other
        columns are kept if every log has them.

        Args:
            *others: Logs with the same action, reward and context. `Log.pool(a, b)` and `a.pool(b)` are the same.

        Returns:
            One log.
        """
        logs = (self, *others)
        views = [tuple((stage.action, frozenset(stage.context)) for stage in log.stages) for log in logs]
        if len({(view, log.reward, log.episode is None) for view, log in zip(views, logs, strict=True)}) != 1:
            raise WouldaError(f"To be pooled, logs need the same action, reward and context. Got {listing(logs)}.")
        tables = []
        for source, log in enumerate(logs):
            added = _pooled_columns(logs, source)
            clashes = [name for name in added if name in (*log.actions, log.reward, *log.context, *log.feedback)]
            if clashes:
                raise WouldaError(f"A pooled log uses the column names {listing(clashes)} itself. Rename yours.")
            tables.append(log.table.with_columns(map(dtypes.plain, log.table)).with_columns(**added))
        shared = [name for name in tables[0].columns if all(name in table for table in tables)]
        unlike = [name for name in shared if len({table[name].dtype for table in tables}) > 1]
        labels = (pl.Enum, pl.Categorical)
        tables = [table.cast({name: pl.String for name in unlike if table[name].dtype in labels}) for table in tables]
        first = logs[0]
        own: dict[str, Any] = {role: {} for role in OWN_ROLES}
        for stage in first.stages:
            for role in ("imposed", "propensity"):
                if first._usual_column(role, stage.action) in added:
                    own[role][stage.action] = first._usual_column(role, stage.action)
            if stage.intent in shared:
                own["intent"][stage.action] = stage.intent
        pooled = first.replace(
            pl.concat([table.select(shared) for table in tables], how="vertical_relaxed"),
            **(own if first.decisions else {role: named.get(first.action) for role, named in own.items()}),
            episode="episode" if first.episode else None,
            terminated="terminated" if first.episode else None,
            step=None,
            allowed=first.roles["allowed"]
            if all(log.roles["allowed"] == first.roles["allowed"] for log in logs)
            else None,
            feedback=[name for name in first.feedback if name in shared],
            categorical=[name for log in logs for name in log.categorical if name in shared],
        )
        return with_origins(pooled, [problem for log in logs for problem in origins(log)])

    def _column(self, name: str) -> pl.Series:
        found = columns.find(self.table.columns, name)
        if found is None:
            raise WouldaError(f"The log has no column {name!r}. {suggest(name, self.table.columns)}")
        return self.table[found]

    def _usual_column(self, role: str, action: str) -> str:
        return own_column(role, action) if self.decisions else role

    def _single_roles(self) -> list[tuple[str, str]]:
        """Each role that is one column, for each decision, and that column."""
        uses = [(role, getattr(stage, role)) for role in _SINGLE_ROLES for stage in self.stages]
        return [(role, name) for role, name in dict.fromkeys(uses) if name is not None]

    def _renamed(self, table: pl.DataFrame) -> pl.DataFrame:
        """The table with its columns spelled as the roles spell them."""
        uses = self._single_roles() + [("context", name) for name in self.context]
        if table.is_empty():
            raise WouldaError("The log has no rows. Check the file, or the filter that made it.")
        claimed: dict[str, tuple[str, str]] = {}
        for role, name in uses + [("feedback", name) for name in self.feedback]:
            column = columns.find(table.columns, name) or columns.named(table, name, role).name
            other, spelling = claimed.setdefault(column, (role, name))
            is_taken = other in ("action", "reward", "propensity") and role not in (other, "feedback", "terminated")
            if spelling != name or is_taken:
                raise WouldaError(f"Column {column!r} is named as both the {other} and the {role}. Name another one.")
        for name in map(next_column, self.context):
            claimed.setdefault(columns.find(table.columns, name) or name, ("context", name))
        return table.rename({column: name for column, (_, name) in claimed.items()}, strict=False)

    def _own_column(self, table: pl.DataFrame, role: str, action: str) -> str | None:
        """A decision's own column for a role, or else the common `imposed`, if it has no other role.

        Beside a variable of that name, it ends in `_`.
        """
        taken = {*(name for other, name in self._single_roles() if other != role), *self.context, *self.feedback}
        own = [own_column(role, action), f"{role} {action}"] if self.decisions else []
        for usual in [*own, role] if role == "imposed" else own:
            names = [name for name in table.columns if re.fullmatch(f"(?i){re.escape(usual)}_*", name)]
            if names := [name for name in names if name not in taken]:
                return max(names, key=len)
        return None

    def _with_categories(self, table: pl.DataFrame, named: Sequence[str]) -> tuple[pl.DataFrame, tuple[str, ...]]:
        """The table with its categories marked, and their columns. A single role decides what its column is."""
        single = {name for _, name in self._single_roles()} - set(self.context)
        marked = [columns.find(table.columns, name) or name for name in named]
        marked += [column.name for column in table if column.dtype == dtypes.NUMBERED]
        for name in self.context:  # A variable has the same type at every step.
            steps = [each for each in dict.fromkeys([name, next_column(name), current(name)]) if each in table]
            if set(steps) & single:
                single.update(steps)
            elif set(steps) & set(marked):
                marked += steps
            table = table.with_columns(dtypes.in_one_order([table[each] for each in steps]))
        names = tuple(name for name in dict.fromkeys(marked) if name not in single)
        table = table.with_columns(dtypes.plain(table[name]) for name in single if name in table.columns)
        return with_categories(table, names), names

    def _interpreted(self, table: pl.DataFrame) -> tuple[pl.DataFrame, dict[str, str]]:
        """The table with money, percentages and dates as such, and how each column of amounts was written.

        The names of episodes and actions stay as they are written, also in a column of advice.
        """
        written_as = {}
        roles = self._single_roles()
        names = {name for role, name in roles if role in ("action", "intent", "episode")}
        amounts = {name for role, name in roles if role in ("reward", "propensity", "step")}
        for text in table.select(pl.col(pl.String)):
            if text.name in names:
                continue
            column, form = cells.interpreted(text)
            is_spare = column.dtype != pl.String and text.name not in (*amounts, *self.context)
            if is_spare and any(_names_actions(text, table[action]) for action in self.actions):
                continue
            table = table.with_columns(column)
            if form:
                written_as[text.name.casefold()] = form
        return table, written_as

    def _checked(self, table: pl.DataFrame) -> pl.DataFrame:
        roles = self._single_roles()
        for name in (name for role, name in roles if role in ("action", "episode", "intent", "terminated")):
            columns.filled(table[name])
        for name in (name for role, name in roles if role in ("terminated", "imposed")):
            table = table.with_columns(columns.flags(table[name]))
        table = table.with_columns(_finite_or_missing(table[name]) for name in self.context)
        reward = _finite_or_missing(columns.numbers(table[self.reward]))
        if reward.null_count() == len(reward):
            raise WouldaError(f"Column {self.reward!r} is empty in every row. Name the column that holds the rewards.")
        if reward.dtype.is_float() and not -LARGEST < reward.min() <= reward.max() < LARGEST:  # type: ignore[operator]
            columns.refuse_cells(reward, reward.abs() >= LARGEST, f"The limit is {LARGEST:g}. Use a larger unit.")
        table = table.with_columns(reward)
        for stage in self.stages:
            if not stage.propensity:
                continue
            given = columns.numbers(table[stage.propensity])
            needed = given
            if stage.imposed and given.has_nulls():  # nobody knows the probability of a natural action
                needed = given.zip_with(table[stage.imposed].fill_null(False), given.fill_null(1))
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
        episode = table[self.episode]
        step = None
        if self.step:
            step = columns.filled(table[self.step])
            if step.dtype == pl.String and not step.str.contains(r"^\d{4}-\d\d-\d\d").all():
                dated = step.str.contains(r"^\d+[./-]\w+[./-]\d+")  # dates sort as text only from the year down
                columns.refuse_cells(
                    step, dated, "Write dates with the year first, as 2026-01-31, or number the steps."
                )
                step = columns.numbers(step)
                table = table.with_columns(step)
            repeated = ~table.select(pl.struct(self.episode, self.step).is_first_distinct()).to_series()
            columns.refuse_cells(step, repeated, "Its episode has that step already. Give each episode its own name.")
        ordered = table
        order = None
        if step is not None or not episode.is_sorted():
            rows = pl.int_range(len(table), eager=True)
            keys = pl.DataFrame({"row": rows, "episode": episode, "step": rows if step is None else step})
            order = keys.sort(pl.col("row").min().over("episode"), "step")["row"]
            ordered = table[order]
            episode = episode[order]
        if self.terminated:
            early = ordered[self.terminated] & episode.eq_missing(episode.shift(-1))
            if early.any():
                cause = "That ends the episode, but more of its rows follow. Give each episode its own name."
                columns.refuse_cells(table[self.terminated], early if order is None else early[order.arg_sort()], cause)
        return ordered


def episodes_of(log: Log, *, action: Array | None = None, intent: Array | None = None) -> Episodes:
    """A log's rows as recorded steps. Actions and observations need a numbering, which is the caller's to give.

    Each part of a pooled log is a domain of its own, since nothing says that they come from one population.
    """
    rows = len(log)
    if log.episode is None:  # Such a log is often long, and these take no memory.
        lengths = np.broadcast_to(1, rows)
        t = np.broadcast_to(0, rows)
        terminated = np.broadcast_to(True, rows)
        truncated = np.broadcast_to(False, rows)
    else:
        lengths = log.lengths
        t = log.steps
        terminated = log.ended
        truncated = np.append(t[1:] == 0, True) & ~log.ended
    steps = Step(
        obs=None,
        intent=intent,
        action=action,
        reward=log.rewards,
        feedback={},
        next_obs=None,
        next_intent=None,
        terminated=terminated,
        truncated=truncated,
        t=t,
    )
    is_pooled = len(origins(log)) > 1 and "source" in log.table
    return Episodes.of(
        steps,
        lengths,
        natural=log.natural,
        domain=log.table["source"].to_numpy() if is_pooled else 0,
        propensity=columns.floats(log.table[log.propensity]) if log.propensity else None,
    )


def spelled_as(log: Log, variables: Sequence[str], owner: str) -> Log:
    """The log with a column for each of a graph's or a problem's variables, in the letter case that they have."""
    table = columns.require_variables(log.table, variables, owner)
    if table.columns == log.table.columns:
        return log
    spelling = dict(zip(log.table.columns, table.columns, strict=True))

    def spelled(named: Any) -> Any:
        if isinstance(named, Mapping):
            return {spelling[name]: spelled(each) for name, each in named.items()}
        return spelling[named] if isinstance(named, str) else named and [spelling[name] for name in named]

    roles = {role: spelled(named) for role, named in log.roles.items() if role not in ("categorical", "allowed")}
    return log.replace(table, **roles, allowed=log.roles["allowed"])


def origins(log: Log) -> tuple[BaseProblem | None, ...]:
    """The problem that each pooled part was collected in, or None. Files and pickles do not keep it."""
    return _ORIGINS.get(log, (None,))


def with_origins(log: Log, problems: Iterable[BaseProblem | None]) -> Log:
    """Set a new log's `origins`, and return it."""
    _ORIGINS[log] = tuple(problems)
    if any(problem is not None for problem in _ORIGINS[log]):
        for each in (log, *log.stages):
            vars(each)["_is_collected"] = True
    return log


def is_collected(log: Log) -> bool:
    """Whether it was collected in a problem, even one that a copy or a pickle has forgotten."""
    return log._is_collected


def origin(log: Log) -> Problem | None:
    """The one problem that all of a log was collected in, if there is one and it has a model."""
    found = any_origin(log)
    return found if isinstance(found, Problem) else None


def any_origin(log: Log) -> BaseProblem | None:
    """Likewise, with a model or without."""
    first, *others = origins(log)
    if first is None:
        return None
    for other in others:
        if other is None or (other is not first and other.fingerprint != first.fingerprint):
            return None
    return first


def _names_actions(text: pl.Series, action: pl.Series) -> bool:
    return not action.dtype.is_numeric() and bool(text.is_in(action.unique().cast(pl.String).implode()).any())


def _finite_or_missing(column: pl.Series) -> pl.Series:
    """The column with NaN as missing. An infinite cell is refused."""
    if not column.dtype.is_float() or np.isfinite(float(column.sum())):
        return column
    columns.refuse_cells(column, column.is_infinite(), "That is not a finite number. Correct it.")
    return column.fill_nan(None)


def _pooled_columns(logs: Sequence[Log], source: int) -> dict[str, pl.Expr | pl.Series]:
    """The columns that pooling writes for one of the logs."""
    log = logs[source]
    added: dict[str, pl.Expr | pl.Series] = {"source": pl.lit(source)}
    for parts in zip(*(each.stages for each in logs), strict=True):
        own = parts[source]
        if any(each.stated.any() for each in parts):
            marks = pl.when(pl.Series(own.stated)).then(pl.Series(~own.natural))
            added[log._usual_column("imposed", own.action)] = marks
        if all(each.propensity or each.natural.all() for each in parts) and any(each.propensity for each in parts):
            known = pl.col(own.propensity) if own.propensity else pl.lit(None, pl.Float64)
            added[log._usual_column("propensity", own.action)] = known
    if log.episode:
        earlier = sum(each.episodes for each in logs[:source])
        added["episode"] = pl.Series(earlier + np.repeat(np.arange(log.episodes), log.lengths))
        added["terminated"] = pl.Series(log.ended)
    return added

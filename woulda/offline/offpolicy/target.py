"""The target policy on a log: which columns it reads, and its probability of each logged action."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.envs.arms import Arms
from woulda.envs.interface import BaseProblem
from woulda.envs.logs.allowed import LogMask, UniformWithin
from woulda.envs.logs.histories import observed_columns
from woulda.envs.logs.log import Log, any_origin, is_collected, origin
from woulda.envs.naming import arm_values, by_position, matches, next_column, numbered, tabulate
from woulda.envs.observations import STEP, Observations
from woulda.envs.policies import Lottery, NumberedFunction, NumberedPolicy, Policy, PolicyLike, Uniform, parse_policy
from woulda.envs.problem import Problem
from woulda.envs.situations import INTENT, Outcome, Seen, Situations
from woulda.errors import WouldaError, listing
from woulda.offline.inputs import binned
from woulda.offline.offpolicy.tabulation import Tabulation

NO_INTENT = (
    "The policy reads the intent, which this log does not show. Name its column as the intent, or collect the log "
    "with intent=True."
)
_TRIED_INTENTS = 16


class _Numbering(NamedTuple):
    """How observations and actions are numbered, and the column of each observed variable."""

    arms: Arms
    observations: Observations
    columns: Mapping[str, str]
    is_assumed: bool = False  # from the log alone


class TargetPolicy:
    """A policy, read in the terms of a log and of any `model` that explains it.

    Attributes:
        log: The log, to which natural actions are added as their own intents if the policy may need that.
        columns: What the policy reads, which must be in the context.
        may_be_missing: Those of them that it tests by `missing(V)`.
    """

    def __init__(self, given: PolicyLike | Policy, log: Log, model: Problem | None) -> None:
        self.log = _with_intent(log) if model and model.reveals_intent else log
        self._policy = self._parse(given)
        self._numbering = None
        if self._policy.natural:
            self._policy = self._natural(model or origin(log))
        elif isinstance(self._policy, Uniform) and (mask := LogMask.of(log, model)):
            self._policy = UniformWithin(mask)
        elif isinstance(self._policy, Uniform) and model and len(model.arms):  # the model's actions, logged or not
            self._policy = Lottery(dict.fromkeys(arm_values(model.arms), 1 / len(model.arms)))
        elif isinstance(self._policy, NumberedPolicy):
            self._numbering = _numbering(log, model or any_origin(log), self._policy)
        read = list(self._policy.variables)
        if self._numbering:
            read += self._numbering.columns.values()
        if self._policy.reads_t and self.log.episode:
            read.append(STEP)
        if needs_intent(self._policy) and self.log.intent is None:
            raise WouldaError(NO_INTENT)
        if self._policy.reads_intent:
            read = [name for name in read if name != INTENT] + [str(self.log.intent)]
        self.columns = list(dict.fromkeys(read))
        self.may_be_missing = self._policy.may_be_missing

    def probabilities(self, data: Tabulation, edges: Array | None) -> tuple[Array, list[object]]:
        """Its probability of each logged action in each context, and any other actions that it takes.

        `edges` are those of the bins that the logged actions were cut into.
        """
        contexts = _Contexts(data, self.columns, self._numbering, edges)
        self._policy.check_labels({name: contexts.variable(name) for name in self._policy.variables})
        table = self._policy.probabilities(contexts)
        if isinstance(self._policy, NumberedFunction) and self._numbering:
            require_shown(self._policy, contexts.seen(self._numbering), self._numbering.is_assumed)
        return np.broadcast_to(np.asfortranarray(table), data.shape), contexts.unlogged

    def _parse(self, given: PolicyLike | Policy) -> Policy:
        log = self.log
        return parse_policy(given, known_before(log), intent=log.intent is not None, clock=log.episode is not None)

    def _natural(self, problem: Problem | None) -> Policy:
        """The same policy, as a column of actions or as the one arm that sets nothing."""
        if columns.find(known_before(self.log), "natural"):
            return self._parse("`natural`")
        if problem and problem.arms.optional and len(problem.arms):
            return Lottery({arm_values(problem.arms)[0]: 1.0})
        self.log = _with_intent(self.log)
        if self.log.intent is None:
            raise WouldaError(
                "The natural policy follows the intent, which this log does not show. Name its column as the intent."
            )
        return self._parse(self.log.intent)


class _Contexts(Situations):
    """The distinct contexts of a log. A policy that reads no column is given one row, which stands for all."""

    def __init__(self, data: Tabulation, read: list[str], numbering: _Numbering | None, edges: Array | None) -> None:
        self._data = data
        self._read = read
        self._numbering = numbering
        self._edges = edges
        self._rows = data.shape[0] if read else 1
        self._values: dict[str, Array] = {}
        self.unlogged: list[object] = []  # the actions that the policy takes and the log does not

    @property
    def shape(self) -> tuple[int, int]:
        return self._rows, len(self._data.actions)

    def variable(self, name: str) -> Array:
        if name not in self._values:
            column = name if name in self._read else str(self._data.log.intent)
            self._values[name] = columns.to_array(columns.with_stand_ins(self._data.column(column)))
        return self._values[name]

    def missing(self, name: str) -> Array:
        return self._data.column(name).is_null().to_numpy()

    def dtype(self, name: str) -> pl.DataType:
        return self._data.column(name if name in self._read else str(self._data.log.intent)).dtype

    def by_value(self, outcomes: Iterable[Outcome]) -> Array:
        table, self.unlogged = tabulate(outcomes, self._rows, self._data.actions, self._as_logged)
        return table

    def by_number(self, policy: Callable[[Seen], Array]) -> Array:
        assert self._numbering is not None
        arms = self._numbering.arms
        table = policy(self.seen(self._numbering))
        if not len(arms):
            return self.by_value([(1.0, table[:, 0])])
        values = columns.to_array(arm_values(arms))
        return self.by_value((table[:, arm], values[[arm]]) for arm in np.flatnonzero(table.any(axis=0)))

    def _as_logged(self, chosen: pl.Series) -> pl.Series:
        if self._edges is not None:
            return binned(chosen, self._edges)
        log = self._data.log
        labels = log.table.schema[log.action]
        return by_position(chosen, labels.categories) if isinstance(labels, pl.Enum) and is_collected(log) else chosen

    def seen(self, numbering: _Numbering) -> Seen:
        """The contexts, as a problem numbers them."""
        observations = numbering.observations
        intent_column = self._data.log.intent
        t = self.variable(STEP) if STEP in self._read else np.zeros(self._rows, np.int32)
        intent = None
        if intent_column in self._read:
            intent = numbered(numbering.arms, self._data.contexts[str(intent_column)])
        values = {name: self._observed(observations, name, column) for name, column in numbering.columns.items()}
        return Seen(numbering.arms, observations, observations.encode({STEP: t, **values}, self._rows), intent, t)

    def _observed(self, observations: Observations, name: str, column: str) -> Array:
        """A column's values, as the problem has them."""
        listed = observations.values.get(name)
        if listed is None:
            return self.variable(column)
        distinct, codes = columns.encode(self._data.contexts[column])
        found = matches(distinct, pl.Series(listed))
        if found.min() < 0:
            raise WouldaError(
                f"Column {column!r} holds {distinct[int(found.argmin())]!r:.60}, but the problem's values of {name} "
                f"are {listing(listed.tolist())}. Correct the log or the model."
            )
        return np.asarray(listed[found][codes])


@contextlib.contextmanager
def reworded(option: str) -> Iterator[None]:
    """Blame an option for a fault in an expression, and not the target policy."""
    try:
        yield
    except WouldaError as error:
        raise WouldaError(f"In {option}: {str(error).removeprefix('In the policy: ')}") from error


def needs_intent(policy: Policy) -> bool:
    """Whether it is known to read the intent. A bare function may or may not."""
    if isinstance(policy, NumberedFunction):
        return policy.needs_intent
    return policy.reads_intent and not policy.natural


def known_before(log: Log) -> list[str]:
    """The columns that a policy may read."""
    later = {log.action, log.reward, log.propensity, log.terminated, *log.feedback, *map(next_column, log.context)}
    return [name for name in log.table.columns if name not in later or name in log.context]


def _with_intent(log: Log) -> Log:
    """A natural action is its own intent."""
    if log.intent or INTENT in log.table or not log.natural.all():
        return log
    return log.replace(log.table.with_columns(pl.col(log.action).alias(INTENT)), intent=INTENT)


def _numbering(log: Log, problem: BaseProblem | None, policy: Policy) -> _Numbering:
    """That of the problem. With none, numbers stay as they are, if the log's count from 0 without a gap."""
    if problem is not None:
        if not policy.reads_obs:
            return _Numbering(problem.arms, Observations(), {})
        found = observed_columns(problem, log.table.columns, log.context)
        if STEP in problem.observations.shapes and log.episode:
            found[STEP] = STEP
        return _Numbering(problem.arms, problem.observations, found)
    context = log.context if policy.reads_obs else ()
    values = {name: log.table[name].unique().sort() for name in (log.action, *context)}
    if is_collected(log) or len(context) > 1 or not all(map(_counts_from_zero, values.values())):
        raise WouldaError(
            "This form of policy numbers observations and actions as a problem does, and the log does not say which. "
            "Pass that problem as the model, or write the policy in the columns' values, such as `always:VALUE`."
        )
    listed = {name: np.arange(len(values[name])) for name in context}
    arms = Arms.finite({log.action: np.arange(len(values[log.action]))}, optional=False)
    observations = Observations(dict.fromkeys(context, ()), listed)
    return _Numbering(arms, observations, {name: name for name in context}, is_assumed=True)


def require_shown(policy: NumberedFunction, seen: Seen, is_assumed: bool) -> None:
    """Refuse a function whose answers depend on an intent, or an observation, that the log does not show."""
    if seen.intent is None and not seen.arms.optional:
        aware = NumberedFunction(policy.function, intent=True)
        intents = range(min(len(seen.arms), _TRIED_INTENTS))
        if _differ(aware, [replace(seen, intent=np.full(len(seen.t), intent)) for intent in intents]):
            raise WouldaError(NO_INTENT)
    if is_assumed and not seen.observations.shapes and _differ(policy, [seen, replace(seen, obs=seen.obs + 1)]):
        raise WouldaError("The policy reads the observation, but the log has no context. Name its column as context.")


def _differ(policy: NumberedFunction, variants: list[Seen]) -> bool:
    """Whether it answers them differently. One that has no answer to a variant was not written for it."""
    try:
        answers = [policy.answer(seen) for seen in variants]
    except (WouldaError, LookupError):
        return False
    return any(not np.allclose(answer, answers[0]) for answer in answers)


def _counts_from_zero(distinct: pl.Series) -> bool:
    return distinct.dtype.is_integer() and distinct[0] == 0 and distinct[-1] == len(distinct) - 1

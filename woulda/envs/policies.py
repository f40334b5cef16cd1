"""Policies: the one class that every part of woulda plays or evaluates, and the forms in which users write one.

To add a form, subclass `Policy` or `NumberedPolicy`, recognise it in `parse_policy`, and name its type in `PolicyLike`.
"""

import contextlib
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda._base.files import read_text
from woulda._base.limits import MAX_OBJECTS
from woulda._base.quoting import brief
from woulda.envs.arms import Arms, joint_actions
from woulda.envs.observations import STEP, InformationSets, Observations
from woulda.envs.situations import INTENT, Outcome, Seen, Situations
from woulda.errors import WouldaError, suggest
from woulda.scm_core.language import labels, parser
from woulda.scm_core.language.evaluator import SUM_TOLERANCE, Evaluator, cut_points
from woulda.scm_core.language.expression import DISCRETE, DISTRIBUTIONS, Expr, constant, variable


class HasPolicy(Protocol):
    """A result that holds a policy's text, as that of `learn_policy` does."""

    @property
    def policy(self) -> str:
        """The text."""


Draw: TypeAlias = Callable[[tuple[int, ...]], Array]
"""`draw(shape)` gives uniform noise of that shape for each row."""

_FORMS = "A policy is `uniform`, `always:VALUE`, a column, an expression over the context, or a file that holds one."
_RULE_START = re.compile(r"""(?:^|[;\n])\s*(`[^`]+`|\w+)\s*=(?!=)|(?<!\w)(['"`]).*?\2""")  # or a quotation
_DRAWS = 100  # that an expression may hold. Each random outcome rewrites them all, and counts as so many objects.
_TABULATED_CELLS = 1_000_000
_CHECKED_ANSWERS = 400  # of a function, which show whether it draws at random


class ChosenActions(NamedTuple):
    """Each row's action, and the probability that the policy had of it, or its density."""

    actions: Array
    propensity: Array


class Policy(ABC):
    """A rule that gives each action a probability.

    Attributes:
        variables: What it reads by name.
        may_be_missing: Those of them that it tests by `missing(V)`. The others must have every cell filled.
        reads_obs: Whether it may read the whole observation, as a problem numbers it.
        reads_intent: Whether it may read the natural action.
        reads_t: Whether it may read the step within the episode.
        natural: Whether its actions are the natural ones, and so are evidence about their hidden causes.
    """

    variables: tuple[str, ...] = ()
    may_be_missing: tuple[str, ...] = ()
    reads_obs = False
    reads_intent = False
    reads_t = False
    natural = False

    @abstractmethod
    def probabilities(self, situations: Situations) -> Array:
        """Each action's probability, as `[row, action]`. For continuous actions, it gives their amounts instead."""

    def sample(self, seen: Seen, draw: Draw) -> ChosenActions:
        """Draw an action for each row. A form that needs no table for that overrides it."""
        table = self.probabilities(seen)
        return _drawn(table, draw) if len(seen.arms) else ChosenActions(table, np.ones(len(table)))

    def check_labels(self, values: Mapping[str, Array]) -> None:  # noqa: B027
        """Refuse a comparison with a label that is not among a variable's `values`, which is nearly always a slip."""

    def for_rows(self, rows: Array) -> "Policy":
        """The policy of some of the rows. It is another only if this one was made for a particular batch."""
        return self


PolicyLike: TypeAlias = (
    str
    | Policy
    | HasPolicy
    | PathLike[str]
    | Mapping[str, object]
    | Mapping[int, float]
    | Mapping[float, float]
    | Callable[..., object]
    | float
    | np.integer
    | Sequence[float | Sequence[float]]
    | Array
)
"""A policy in any of the forms that the manual lists."""


class Uniform(Policy):
    """Every allowed action alike."""

    def probabilities(self, situations: Situations) -> Array:
        rows, actions = situations.shape
        if not actions:
            raise WouldaError("A uniform policy over continuous actions has no fixed amounts. Give an expression.")
        if situations.mask is not None:
            return np.asarray(situations.mask / situations.mask.sum(axis=1, keepdims=True))
        return np.full((rows, actions), 1 / actions)

    def sample(self, seen: Seen, draw: Draw) -> ChosenActions:
        rows, actions = seen.shape
        if seen.mask is not None:
            return super().sample(seen, draw)
        if seen.arms.bounds is None:
            return ChosenActions((draw(()) * actions).astype(np.int32), np.full(rows, 1 / actions))
        low, high = seen.arms.bounds
        vectors = seen.arms.capped(low + (high - low) * draw(low.shape))
        return ChosenActions(vectors, np.full(rows, 1 / np.prod(high - low)))


class Lottery(Policy):
    """The same probabilities everywhere, by the actions' values."""

    def __init__(self, by_action: Mapping[Any, Any]) -> None:
        valid = all(isinstance(each, int | float) and each >= 0 for each in by_action.values())
        if not valid or abs(sum(by_action.values()) - 1) > SUM_TOLERANCE:
            raise WouldaError(f"The policy's probabilities {by_action!r:.80} must be 0 or more and sum to 1.")
        self._outcomes: list[Outcome] = [(probability, np.array([action])) for action, probability in by_action.items()]
        self._last: tuple[Arms, Array] | None = None  # the arms of the last simulator that asked, and their row

    def probabilities(self, situations: Situations) -> Array:
        if not isinstance(situations, Seen) or not all(situations.shape):
            return situations.by_value(self._outcomes)
        if self._last is None or self._last[0] is not situations.arms:
            self._last = situations.arms, situations.by_value(self._outcomes)[:1].copy()
        return self._last[1].repeat(len(situations.t), axis=0)


class Expression(Policy):
    """An expression, or a Python function, of variables. It gives the action's value.

    `sources` maps each name in it to the variable or column that it stands for. Unless they are `observed`, `t` and
    `intent` are the step and the natural action.
    """

    def __init__(self, expr: Expr, sources: Mapping[str, str], observed: Sequence[str]) -> None:
        self._expr = expr
        self._by_types: dict[object, Expr] = {}
        self._is_checked = expr.op != "python"
        self._sources = sources
        self._tests = {name: each for name, each in sources.items() if name.startswith("missing(") and name != each}
        self.variables = tuple(dict.fromkeys(sources.values()))
        self.may_be_missing = tuple(self._tests.values())
        self.reads_intent = INTENT in self.variables and INTENT not in observed
        self.reads_t = STEP in self.variables and STEP not in observed

    def probabilities(self, situations: Situations) -> Array:
        if not self._is_checked:
            _require_repeatable(self._table, situations)
            self._is_checked = True
        return self._table(situations)

    def _table(self, situations: Situations) -> Array:
        return situations.by_value(self._outcomes(situations))

    def check_labels(self, values: Mapping[str, Array]) -> None:
        read = {name: values[source] for name, source in self._sources.items() if source in values}
        listed = {name: np.unique(found) for name, found in read.items() if labels.is_text(found)}
        try:
            for part in self._expr.walk():
                if part.op in ("==", "!=") and any(map(labels.written_labels, part.args)):
                    labels.check_labels(part, listed)
        except WouldaError as error:
            raise WouldaError(f"In the policy: {error}") from error

    def _in_terms_of(self, situations: Situations) -> Expr:
        from woulda.envs.naming import in_column_terms

        types = {name: situations.dtype(source) for name, source in self._sources.items() if name not in self._tests}
        key = tuple((name, dtype) for name, dtype in types.items() if dtype is not None)
        if key not in self._by_types:
            self._by_types[key] = in_column_terms(self._expr, dict(key)).substitute(self._guards())
        return self._by_types[key]

    def _guards(self) -> dict[str, Expr]:
        """For each name whose cells may be missing, the same name, which is at fault where it reads such a cell."""
        guards = {}
        for test, column in self._tests.items():
            fault = f"it reads {column!r} where that is missing. Ask `{test}` first, before `or`, `and` or `else`."
            for name in (name for name, source in self._sources.items() if source == column):
                if name not in self._tests:
                    guards[name] = Expr("guard", (variable(name), variable(test)), (fault,))
        return guards

    def _outcomes(self, situations: Situations) -> Iterator[Outcome]:
        rows, _ = situations.shape
        most = MAX_OBJECTS // _DRAWS
        values = {name: situations.variable(each) for name, each in self._sources.items() if name not in self._tests}
        evaluator = Evaluator(values | {name: situations.missing(each) for name, each in self._tests.items()}, rows)
        try:
            expr = self._in_terms_of(situations)
            for count, (probability, certain) in enumerate(_branches(expr, evaluator)):
                chosen = evaluator.result(certain)
                if chosen.ndim > 1 or count >= most:
                    raise WouldaError(f"it must give one action a row, from at most {most:,} random outcomes.")
                yield probability, chosen
        except WouldaError as error:
            raise WouldaError(f"In the policy: {error}") from error


class NumberedPolicy(Policy):
    """A policy that is written in a problem's numbering of observations and actions."""

    @abstractmethod
    def answer(self, seen: Seen) -> Array:
        """Each row's action or, for finite arms, its row of probabilities."""

    def probabilities(self, situations: Situations) -> Array:
        return situations.by_number(self._by_arm)

    def sample(self, seen: Seen, draw: Draw) -> ChosenActions:
        answer = self.answer(seen)
        return _drawn(answer, draw) if answer.shape == seen.shape else ChosenActions(answer, np.ones(len(answer)))

    def _by_arm(self, seen: Seen) -> Array:
        answer = self.answer(seen)
        if answer.shape == seen.shape:
            return answer
        actions = seen.arms.check(answer, len(seen.t))
        return np.asarray(actions[:, None] == np.arange(len(seen.arms)), float) if len(seen.arms) else actions


class Natural(NumberedPolicy):
    """What would be done anyway: follow the intent, or set nothing."""

    reads_intent = True
    natural = True

    def answer(self, seen: Seen) -> Array:
        return seen.arms.untouched(len(seen.t)) if seen.intent is None else seen.intent


class Lookup(NumberedPolicy):
    """One action, or a table `[obs]` of actions, or `[obs, action]` of probabilities."""

    def __init__(self, table: Array) -> None:
        self._table = table
        self.reads_obs = table.ndim > 0

    def answer(self, seen: Seen) -> Array:
        if not self.reads_obs:
            return np.broadcast_to(self._table, len(seen.t))
        if seen.arms.optional and seen.arms.bounds is not None and self._table.ndim == 1:  # one vector for all
            return np.broadcast_to(self._table, (len(seen.t), len(self._table)))
        if not seen.observations.count:
            raise WouldaError("A table needs finite observations. Give the policy as an expression or a function.")
        return _checked_answer(self._table, seen.observations.count, seen.arms).take(seen.obs, axis=0)


class NumberedFunction(NumberedPolicy):
    """A function of the arrays `(obs, intent, t)`. Its `intent` is None unless it may see that.

    An agent's method is asked in the terms of that agent's briefing, which may have fewer arms or no observations,
    and tells whether it `needs_intent`.
    """

    reads_obs = True
    reads_t = True

    def __init__(self, function: Callable[..., object], intent: bool) -> None:
        self.function = function
        self.reads_intent = intent
        self._is_checked = False
        briefing = getattr(getattr(function, "__self__", None), "briefing", None)
        self.needs_intent = getattr(briefing, "intent", None) is True
        self._own_arms: Arms | None = getattr(briefing, "arms", None)
        self._own_observations: Observations | None = getattr(briefing, "observations", None)

    def probabilities(self, situations: Situations) -> Array:
        if not self._is_checked:
            _require_repeatable(super().probabilities, situations)
            self._is_checked = True
        return super().probabilities(situations)

    def answer(self, seen: Seen) -> Array:
        rows = len(seen.t)
        is_blind = self._own_observations is not None and self._own_observations.count == 1
        obs = np.zeros(rows, np.int32) if is_blind else seen.obs
        try:
            answer = np.asarray(self.function(obs, seen.intent if self.reads_intent else None, seen.t))
        except TypeError as error:
            if self.reads_intent or "NoneType" not in str(error):
                raise
            raise WouldaError(f"The policy failed: {error}. Its intent is None here, so do not read it.") from error
        own = self._own_arms
        if own is not None and own.optional and len(own) < len(seen.arms):
            chosen, places = np.unique(own.check(answer, rows), return_inverse=True)
            return np.array([seen.arms.index(**own[arm]) for arm in chosen])[places]
        return _checked_answer(answer, rows, seen.arms)


class _Tabulated(Policy):
    """A policy's probabilities in every context of a problem, worked out once."""

    def __init__(self, policy: Policy, arms: Arms, observations: Observations) -> None:
        self.variables = policy.variables
        self.reads_intent = policy.reads_intent
        self._intents = len(arms) if policy.reads_intent else 1
        obs, intent = np.divmod(np.arange(observations.count * self._intents), self._intents)
        self._table = policy.probabilities(Seen(arms, observations, obs, intent, np.zeros_like(obs)))

    def probabilities(self, situations: Situations) -> Array:
        return situations.by_number(self._look_up)

    def _look_up(self, seen: Seen) -> Array:
        context = seen.obs * self._intents + seen.intent if self.reads_intent else seen.obs
        return self._table.take(context, axis=0)


class Regime(Policy):
    """A rule for each of several decisions, by its variable. Each is written in its own decision's terms."""

    def __init__(self, rules: Mapping[str, Policy]) -> None:
        self.rules = rules
        self.variables = tuple(dict.fromkeys(name for rule in rules.values() for name in rule.variables))
        self.reads_obs = True
        self.reads_intent = any(rule.reads_intent for rule in rules.values())
        self.natural = all(rule.natural for rule in rules.values())

    def probabilities(self, situations: Situations) -> Array:
        return situations.by_number(self._table)

    def sample(self, seen: Seen, draw: Draw) -> ChosenActions:
        actions = seen.arms.untouched(len(seen.t))
        propensity = np.empty(len(seen.t))
        for stage, rows, own, rule in self._turns(seen):
            chosen, propensity[rows] = rule.sample(own, lambda shape, rows=rows: draw(shape)[rows])  # type: ignore[misc]
            actions[rows] = joint_actions(seen.arms, stage, own.arms.check(chosen, len(rows)))
        return ChosenActions(actions, propensity)

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.rules.values()))

    def _table(self, seen: Seen) -> Array:
        if not len(seen.arms):
            raise WouldaError("Some of the decisions are continuous, so their policy has no table of probabilities.")
        table = np.zeros(seen.shape)
        for _, rows, own, rule in self._turns(seen):
            table[rows, : len(own.arms)] = rule.probabilities(own)
        return table

    def _turns(self, seen: Seen) -> Iterator[tuple[int, Array, Seen, Policy]]:
        for stage, rows, own in seen.by_decision():
            yield stage, rows, own, self.rules[own.arms.targets[0]]


def parse_policy(given: PolicyLike, observed: Sequence[str], *, intent: bool, clock: bool = True) -> Policy:
    """Read a policy in any form. An expression is parsed, and never run as code.

    It may read the `observed` variables, the natural action if `intent` is set, and `t` if `clock` is.
    """
    known = list(observed)
    if clock and STEP not in known:
        known.append(STEP)
    if intent and INTENT not in known:
        known.append(INTENT)
    if isinstance(given, Policy):
        return given
    if isinstance(given, str | PathLike):
        return _from_text(given, known, observed)
    if isinstance(text := getattr(given, "policy", None), str):
        return _from_text(text, known, observed)
    if isinstance(given, Mapping):
        return Lottery(given)
    if callable(given) and _is_numbered(given, known):
        return NumberedFunction(given, intent)
    if callable(given):
        return _expression(given, known, observed)
    if hasattr(given, "recommend"):
        raise WouldaError("An agent is not a policy. Give its method, as in `agent.recommend`.")
    with contextlib.suppress(ValueError):
        table = np.array(given)
        if table.dtype.kind in "biuf":
            return Lookup(table)
    raise WouldaError(f"Cannot use {brief(given)} as a policy. {_FORMS}")


def policy_for(given: PolicyLike, arms: Arms, observations: Observations, *, intent: bool) -> Policy:
    """Read a policy that is to play these arms. `intent` says whether it may read the natural action.

    >>> arms = Arms.finite({"dose": np.array(["a", "b"])}, optional=False)
    >>> ages = Observations({"Age": ()}, {"Age": np.array([20, 40])})
    >>> policy = policy_for("'b' if age > 30 or bernoulli(0.25) else 'a'", arms, ages, intent=False)
    >>> policy.probabilities(Seen(arms, ages, obs=np.array([0, 1]), intent=None, t=np.zeros(2))).tolist()
    [[0.75, 0.25], [0.0, 1.0]]
    """
    if isinstance(observations, InformationSets):
        return _for_decisions(given, arms, observations, intent)
    is_label = any(name in listed.tolist() for name, listed in arms.values.items() if labels.is_text(listed))
    if not arms.optional and len(arms.targets) == 1 and not is_label:  # Else `{"treat": 1.0}` is a lottery.
        (given,) = rules_of(given, arms.targets).values()
    policy = parse_policy(given, list(observations.shapes), intent=intent)
    _require_known(policy, list(observations.shapes), has_intent=not arms.optional)
    if not isinstance(policy, Lottery | Expression):
        return policy
    policy.check_labels(observations.values)
    contexts = observations.count * (len(arms) if policy.reads_intent else 1)
    if not policy.reads_t and 0 < contexts * len(arms) <= _TABULATED_CELLS:
        with contextlib.suppress(WouldaError):  # The fault may lie in a context that never comes up.
            return _Tabulated(policy, arms, observations)
    return policy


def _require_known(policy: Policy, observed: Sequence[str], has_intent: bool) -> None:
    """Refuse a policy that was made for another problem, and reads what this one does not show."""
    for name in policy.variables:
        if name not in (*observed, STEP) and not (has_intent and name == INTENT):
            raise WouldaError(f"The policy reads {name}, which is not known before acting. {suggest(name, observed)}")


def rules_of(given: PolicyLike, decisions: Sequence[str]) -> dict[str, PolicyLike]:
    """Each decision's rule, from a dict of them, from text such as `X1 = S1; X2 = 0`, or from one rule for all.

    >>> rules_of("X1 = S1; X2 = S2 == 1", ["X1", "X2"]), rules_of("uniform", ["X1", "X2"])
    ({'X1': 'S1', 'X2': 'S2 == 1'}, {'X1': 'uniform', 'X2': 'uniform'})
    """
    written: Mapping[Any, Any] = {}
    if isinstance(given, Regime):
        written = given.rules
    elif isinstance(given, str | PathLike):
        written = _split_rules(_read(given, decisions))
    elif isinstance(given, Mapping) and (any(key in decisions for key in given) or not _is_lottery(given)):
        written = given
    if not written:
        return dict.fromkeys(decisions, given)
    for name in written:
        if name not in decisions:
            raise WouldaError(f"The policy has a rule for {name!r}, which is no decision. {suggest(name, decisions)}")
    for name in decisions:
        if name not in written:
            apart = ", after a semicolon" if isinstance(given, str | PathLike) else ""
            raise WouldaError(f"The policy has no rule for the decision {name}. Give it one, such as 'natural'{apart}.")
    return {name: _as_rule(written[name]) for name in decisions}


def _split_rules(text: str) -> dict[str, str]:
    """The rules that some text names, if it names any."""
    starts = [found for found in _RULE_START.finditer(text) if found[1]]
    edges = [*(found.start() for found in starts), len(text)]
    if starts and (head := text[: edges[0]].strip()):
        raise WouldaError(f"The policy starts with {head!r:.60}. Begin each rule with its decision and =.")
    rules = {}
    for found, end in zip(starts, edges[1:], strict=True):
        name = found[1].strip("` ")
        if name in rules:
            raise WouldaError(f"The policy has two rules for {name}. Keep one, or join them with `if` and `else`.")
        rules[name] = text[found.end() : end].strip("; \n")
    return rules


def _as_rule(given: PolicyLike) -> PolicyLike:
    """A number is a decision's value and not its position, since `{"X1": 5}` reads as `X1 = 5` does."""
    if isinstance(given, bool):
        return str(int(given))
    return str(given) if isinstance(given, int | float | np.integer) else given


def _is_lottery(given: Mapping[Any, Any]) -> bool:
    return all(isinstance(each, int | float) for each in given.values())


def _for_decisions(given: PolicyLike, arms: Arms, observations: InformationSets, intent: bool) -> Policy:
    """A regime, unless it is written in the problem's own numbering, which serves every decision."""
    if isinstance(given, Policy) and not isinstance(given, Uniform | Regime):
        return given
    if not isinstance(given, str | PathLike | Mapping | int | float | np.integer | Policy):
        whole = parse_policy(given, list(observations.shapes), intent=intent)
        if isinstance(whole, NumberedPolicy):
            return whole
    rules = {}
    for (name, rule), own, view in zip(
        rules_of(given, arms.targets).items(), arms.stages, observations.stages, strict=True
    ):
        try:
            rules[name] = policy_for(rule, own, view, intent=intent)
        except WouldaError as error:
            each = " Give each decision its own rule, as in `X1 = RULE; X2 = RULE`." if rule is given else ""
            raise WouldaError(f"For the decision {name}: {error}{each}") from error.__cause__
    return Regime(rules)


def names_a_file(text: str) -> bool:
    """Whether some text, which may be far too long for a path, is the path of a file."""
    try:
        return Path(text).is_file()
    except OSError:
        return False


def _from_text(given: str | PathLike[str], known: Sequence[str], observed: Sequence[str]) -> Policy:
    text = _read(given, known).strip()
    if text == "natural":
        return Natural()
    if text == "uniform":
        return Uniform()
    if text.startswith("always:"):
        return Lottery({text.removeprefix("always:").strip(): 1.0})
    return _expression(text, known, observed)


def _read(given: str | PathLike[str], known: Sequence[str]) -> str:
    """The text itself, or that of the file that it names. A keyword or a variable names none."""
    if given in ("natural", "uniform"):
        return str(given)
    from woulda._base import columns

    if isinstance(given, str) and (columns.find(known, given) or not (given.endswith(".txt") or names_a_file(given))):
        return given
    return read_text(Path(given))


def _expression(source: str | Callable[..., object], known: Sequence[str], observed: Sequence[str]) -> Expression:
    from woulda._base import columns
    from woulda.envs.naming import column_for

    try:
        if callable(source):
            expr = parser.from_function(source, {})
        else:
            expr = variable(source) if columns.find(known, source) else parser.parse(source, "policy")
        sources = {}
        for name in expr.names:
            found = column_for(name, known)
            if found is None:
                raise WouldaError(f"nothing called {name!r} is known before acting. {suggest(name, known)}")
            sources[name] = found
    except WouldaError as error:
        is_word = isinstance(source, str) and source.isidentifier()
        raise WouldaError(f"{'Unknown policy' if is_word else 'In the policy'}: {error} {_FORMS}") from error
    return Expression(expr, sources, observed)


def _is_numbered(function: Callable[..., object], known: Sequence[str]) -> bool:
    """Whether it takes `(obs, intent, t)`: by those names, or in that order by names that are not of variables."""
    try:
        signature = inspect.signature(function)
        signature.bind("obs", INTENT, STEP)
    except (TypeError, ValueError):
        return False
    names = list(signature.parameters)[:3]
    if names == ["obs", INTENT, STEP]:
        return True
    from woulda.envs.naming import column_for

    others = [name for name, usual in zip(names, ["obs", INTENT, STEP], strict=False) if name != usual]
    spelled = [f"prev({name.removeprefix('prev_')})" if name.startswith("prev_") else name for name in others]
    return not any(column_for(name, known) for name in spelled)


def _require_repeatable(probabilities: Callable[[Situations], Array], situations: Situations) -> None:
    """Refuse a function that draws its own random numbers, since each draw would pass for a certainty."""
    rows, _ = situations.shape
    first = probabilities(situations).copy()
    for _ in range(1 + _CHECKED_ANSWERS // max(rows, 4)):
        if not np.allclose(probabilities(situations), first, atol=SUM_TOLERANCE, equal_nan=True):
            raise WouldaError(
                "The policy gave two answers to one question, so it draws at random or keeps a memory, and its "
                "probabilities are unknown. Return each action's probability from a function of (obs, intent, t), or "
                "write an expression such as `bernoulli(0.1)`."
            )


def _checked_answer(answer: Array, rows: int, arms: Arms) -> Array:
    """An action for each row, or valid probabilities. The actions themselves are checked where they are played."""
    if answer.ndim == 0:
        return np.broadcast_to(answer, rows)
    if answer.shape == (rows,) or (not len(arms) and len(answer) == rows):
        return answer
    if answer.shape != (rows, len(arms)) or answer.dtype.kind not in "biuf":
        or_probabilities = f", or {rows} by {len(arms)} probabilities" if len(arms) else ""
        raise WouldaError(f"The policy has the shape {answer.shape}. Give {rows} actions{or_probabilities}.")
    if not (answer.min() >= 0 and np.abs(answer.sum(axis=1) - 1).max() <= SUM_TOLERANCE):
        raise WouldaError("The policy's probabilities are negative or do not sum to 1. Normalise each row.")
    return np.asarray(answer, float)


def _drawn(probabilities: Array, draw: Draw) -> ChosenActions:
    actions = (draw(())[:, None] >= cut_points(probabilities)).sum(axis=1)
    return ChosenActions(actions, probabilities[np.arange(len(actions)), actions])


def _branches(expr: Expr, evaluator: Evaluator) -> Iterator[tuple[Array | float, Expr]]:
    """Every way that the expression's draws can fall: its probability, and the expression with the draws filled in."""
    draws = [part for part in expr.walk() if part.op in DISTRIBUTIONS]
    if not draws:
        yield 1.0, expr
        return
    draw = draws[-1]  # the last holds no other
    if draw.op not in DISCRETE or draw.value.shape or len(draws) > _DRAWS:
        raise WouldaError("its draws cannot be listed. Use a few single draws of bernoulli(p) or categorical([...]).")
    parameters = evaluator.parameters(draw)
    if parameters.ndim != (1 if draw.op == "bernoulli" else 2):
        raise WouldaError(f"{draw.op} gets a table. Index it, so that it makes one draw.")

    def fallen(outcome: int) -> Expr:
        return expr.rewrite(lambda part: constant(outcome) if part.op == draw.op and part.value == draw.value else part)

    for outcome, probability in enumerate((1 - parameters, parameters) if draw.op == "bernoulli" else parameters.T):
        for later, certain in _branches(fallen(outcome), evaluator):
            yield probability * later, certain

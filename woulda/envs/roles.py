"""The `[problem]` table: the roles that make a model a decision problem."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

from woulda._base.files import Schema
from woulda._base.limits import MAX_COMBINATIONS
from woulda.envs.task import Decision
from woulda.errors import WouldaError, suggest
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.model import SCM


def _alternative(given: object, read: Callable[[object], object]) -> object:
    """One error, in place of one for each type that it might have had."""
    try:
        return read(given)
    except ValidationError:
        raise PydanticCustomError("alternative", "Give a finite number, a label or an expression as text") from None


Names = Annotated[tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
Listed = Annotated[
    tuple[Annotated[str | int | float, WrapValidator(_alternative)], ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str | int | float) else given),
]
Targets = Annotated[  # Errors leave out a tag that has a bracket.
    Annotated[Names, Tag("[names]")] | Annotated[dict[str, Listed], Tag("[table]")],
    Discriminator(lambda given: "[table]" if isinstance(given, Mapping) else "[names]"),
]
Steps = Annotated[int, Field(ge=1, le=MAX_COMBINATIONS)]

UNKNOWN = "unknown"  # as `graph`
BLANK_GRAPH = (  # It finishes an agent's sentence "It needs ...".
    "a graph with edges, since an empty one says that nothing affects the reward. "
    f"List them, or write graph = \"{UNKNOWN}\" and use 'auto'"
)
_NOT_WITH_DECISIONS = ("horizon", "time_limit", "terminal", "discount", "drift", "costs", "max_targets")


class Roles(Schema):
    """The keys of `[problem]`, which `docs/problems.md` describes."""

    action: str | None = None
    intervene: Targets = ()
    decisions: dict[str, Names] = {}
    allowed: str | dict[str, str] = {}
    max_targets: Annotated[int, Field(ge=1)] | None = None
    bounds: dict[str, tuple[float, float]] = {}
    costs: dict[str, Annotated[float, Field(gt=0)]] = {}
    reward: Annotated[str, Field(min_length=1)]
    observe: Names = ()
    feedback: Names | None = None
    intent: bool = True
    assume_edges: str | tuple[str | tuple[str, str], ...] = ()
    graph: str | None = None
    objective: Literal["cumulative", "simple"] = "cumulative"
    horizon: Steps | None = None
    time_limit: Steps | None = None
    terminal: str | None = None
    success: str | None = None
    discount: Annotated[float, Field(gt=0, le=1)] = 1.0
    drift: dict[str, object] = {}

    @property
    def in_turn(self) -> tuple[Decision, ...]:
        """What the agent chooses, in order. `action` and `intervene` each give one decision, which sees `observe`."""
        if self.decisions:
            return tuple(Decision((name,), sees) for name, sees in self.decisions.items())
        return (Decision(tuple(self.intervene) if self.action is None else (self.action,), self.observe),)

    @property
    def targets(self) -> tuple[str, ...]:
        """The variables that an agent may set."""
        return tuple(name for decision in self.in_turn for name in decision.variables)

    @property
    def alternatives(self) -> dict[str, tuple[str | float, ...]]:
        """Those of each target that lists any."""
        listed = self.intervene if isinstance(self.intervene, dict) else {}
        return {name: each for name, each in listed.items() if each}

    @property
    def conditions(self) -> dict[str, str]:
        """`allowed`, by target."""
        return {self.targets[0]: self.allowed} if isinstance(self.allowed, str) else self.allowed

    def shortened(self) -> "Roles":
        """The same roles, with a lone decision as `action` and `observe`."""
        if len(self.decisions) != 1:
            return self
        ((name, sees),) = self.decisions.items()
        return self.model_copy(update={"decisions": {}, "action": name, "observe": sees})

    def check(self, scm: SCM) -> None:
        """Refuse roles that do not fit the model.

        Args:
            scm: The model.
        """
        if (self.action is not None) + bool(self.intervene) + bool(self.decisions) != 1:
            raise WouldaError(
                'give exactly one of action = "X", intervene = ["X", "Z"] and decisions = { X1 = [], X2 = ["S"] }.'
            )
        if self.decisions:
            self._check_decisions(scm)
        if self.horizon and self.time_limit:
            raise WouldaError("give horizon, which ends the task, or time_limit, which only cuts it short; not both.")
        if scm.sequential and not (self.horizon or self.time_limit or self.terminal):
            raise WouldaError("the model reads prev() or t, so its episodes need an end. Add horizon or time_limit.")
        readable = [*scm.observed, "t", *(previous(name) for name in scm.observed if name in scm.initial)]
        key = "decisions" if self.decisions else "intervene" if self.intervene else "action"
        _require(scm, key, self.targets, list(scm.observed))
        _require(scm, "observe", self.observe, readable)
        for name, sees in self.decisions.items():
            _require(scm, f"what {name} sees", sees, readable if scm.sequential else list(scm.observed))
        if isinstance(self.allowed, str) and len(self.targets) > 1:
            raise WouldaError(f'say whose condition it is: allowed = {{ {self.targets[-1]} = "{self.allowed:.60}" }}.')
        _require(scm, "allowed", tuple(self.conditions), list(self.targets))
        _require(scm, "feedback", self.feedback or (), list(scm.observed))
        _require(scm, "bounds", tuple(self.bounds), list(self.targets))
        _require(scm, "costs", tuple(self.costs), list(self.targets))
        for key in ("reward", "terminal", "success"):
            name = getattr(self, key)
            if name:
                _require(scm, key, (name,), [*scm.equations, *scm.noise])
                _require_number(scm, key, name)
        for name in self.alternatives:
            if name in self.bounds or name in self.conditions:
                key = "bounds" if name in self.bounds else "allowed"
                raise WouldaError(f"{name} lists alternatives, so {key} cannot name it. Remove one of the two.")
        if self.reward in self.targets and self.reward not in self.alternatives:
            raise WouldaError(f"{self.reward} is the reward, so an agent may not set it. Name another variable.")
        if self.decisions:
            _require_order(scm, self.decisions)
        else:
            _require_known_before(scm, *self.in_turn)

    def _check_decisions(self, scm: SCM) -> None:
        if self.observe:
            raise WouldaError("with decisions, each has its own list of what it sees. Move `observe` into those lists.")
        if len(self.decisions) == 1:
            return
        if scm.sequential:
            raise WouldaError(
                "decisions are made within one step of a model, but this one reads prev() or t. Use action and "
                "horizon, or take decisions such as X_0 and X_1 from scm.unroll(steps)."
            )
        for key in _NOT_WITH_DECISIONS:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise WouldaError(
                    f"{key} does not go with decisions, whose episode has one step for each, and one reward at its "
                    "end. Remove it, and write any costs or discount into the reward."
                )
        if any("t" in sees for sees in self.decisions.values()):
            raise WouldaError("every decision sees t, its own number. Take t off the lists, or rename that variable.")


def _require_order(scm: SCM, decisions: Mapping[str, tuple[str, ...]]) -> None:
    """Refuse a decision that comes before one of its causes, or sees what it or a later one affects."""
    turn = {name: place for place, name in enumerate(decisions)}
    latest: dict[str, str] = {}  # for each variable, the last decision that can affect it
    for name, expr in scm.system.equations.items():
        causes = [latest[parent] for parent in expr.names if parent in latest]
        cause = max(causes, key=turn.__getitem__, default=None)
        if name in turn and cause and turn[cause] > turn[name]:
            raise WouldaError(
                f"decisions lists {name} before {cause}, but in the model {cause} is a cause of {name}. Put {cause} "
                f"first, or change the equation of {name}."
            )
        if name in turn or cause:
            latest[name] = name if name in turn else str(cause)
    for name, sees in decisions.items():
        for seen in sees:
            cause = latest.get(seen)
            if cause == name:
                what = "itself" if seen == name else f"{seen}, which is its own effect"
                raise WouldaError(f"the decision {name} cannot see {what}. Take {seen} off its list.")
            if cause and turn[cause] > turn[name]:
                what = f"{seen}," if seen == cause else f"{seen}, an effect of {cause},"
                raise WouldaError(
                    f"the decision {name} cannot see {what} which is decided after it. Put {cause} first, or take "
                    f"{seen} off the list."
                )


def _require_number(scm: SCM, key: str, name: str) -> None:
    example = scm.probe[name][0]
    if example.ndim or is_text(example):
        remedy = f"{name}[0]" if example.ndim else f"{name} == {example.item()!r}"
        raise WouldaError(f'{key} must be one number, but {name} is not. Try {key} = "{remedy}".')


def _require_known_before(scm: SCM, decision: Decision) -> None:
    affected = scm.system.descendants(decision.variables)
    for name in decision.sees:
        if name in affected:
            raise WouldaError(
                f"{name} is not known before the action, which affects it. Observe prev({name}), or make it feedback."
            )


def _require(scm: SCM, key: str, names: tuple[str, ...], allowed: list[str]) -> None:
    known = set(allowed)
    for name, times in Counter(names).items():
        if times > 1:
            raise WouldaError(f"{key} lists {name} twice. Remove one.")
        if name in known:
            continue
        if key not in ("bounds", "costs", "allowed") and (current(name) in scm.noise or current(name) in scm.hidden):
            raise WouldaError(f"{key} names {name}, which is hidden from agents. Make it an ordinary equation.")
        if key == "observe" and current(name) in scm.equations:
            raise WouldaError(
                f"{name} has no value at the first step. Give {current(name)} an equation under [initial]."
            )
        raise WouldaError(f"{key} cannot be {name!r}. {suggest(name, allowed)}")

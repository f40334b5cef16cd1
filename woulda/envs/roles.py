"""The `[problem]` table: the roles that make a model a decision problem."""

from collections import Counter
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from woulda._base.files import Schema
from woulda._base.limits import MAX_COMBINATIONS
from woulda.envs.task import Decision
from woulda.errors import WouldaError, suggest
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.model import SCM

Names = Annotated[tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
Steps = Annotated[int, Field(ge=1, le=MAX_COMBINATIONS)]


class Roles(Schema):
    """The keys of `[problem]`, which `docs/problems.md` describes."""

    action: str | None = None
    intervene: Names = ()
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
    def decisions(self) -> tuple[Decision, ...]:
        """What the agent chooses, in turn. `action` and `intervene` each give one decision, which sees `observe`."""
        return (Decision(self.intervene if self.action is None else (self.action,), self.observe),)

    @property
    def targets(self) -> tuple[str, ...]:
        """The variables that an agent may set."""
        return tuple(name for decision in self.decisions for name in decision.variables)

    def check(self, scm: SCM) -> None:
        """Refuse roles that do not fit the model.

        Args:
            scm: The model.
        """
        if (self.action is None) == (not self.intervene):
            raise WouldaError('give exactly one of action = "X" and intervene = ["X", "Z"].')
        if self.horizon and self.time_limit:
            raise WouldaError("give horizon, which ends the task, or time_limit, which only cuts it short; not both.")
        if scm.sequential and not (self.horizon or self.time_limit or self.terminal):
            raise WouldaError("the model reads prev() or t, so its episodes need an end. Add horizon or time_limit.")
        readable = [*scm.observed, "t", *(previous(name) for name in scm.observed if name in scm.initial)]
        _require(scm, "action" if self.action else "intervene", self.targets, list(scm.observed))
        _require(scm, "observe", self.observe, readable)
        _require(scm, "feedback", self.feedback or (), list(scm.observed))
        _require(scm, "bounds", tuple(self.bounds), list(self.targets))
        _require(scm, "costs", tuple(self.costs), list(self.targets))
        for key in ("reward", "terminal", "success"):
            name = getattr(self, key)
            if name:
                _require(scm, key, (name,), [*scm.equations, *scm.noise])
                _require_number(scm, key, name)
        if self.reward in self.targets:
            raise WouldaError(f"{self.reward} is the reward, so an agent may not set it. Name another variable.")
        for decision in self.decisions:
            _require_known_before(scm, decision)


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
        if key not in ("bounds", "costs") and (current(name) in scm.noise or current(name) in scm.hidden):
            raise WouldaError(f"{key} names {name}, which is hidden from agents. Make it an ordinary equation.")
        if key == "observe" and current(name) in scm.equations:
            raise WouldaError(
                f"{name} has no value at the first step. Give {current(name)} an equation under [initial]."
            )
        raise WouldaError(f"{key} cannot be {name!r}. {suggest(name, allowed)}")

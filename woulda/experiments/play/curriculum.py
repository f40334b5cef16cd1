"""Curricula: source problems that an agent plays, unscored, before its target."""

from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

from woulda._base.arrays import Array
from woulda.agents.base import Environment
from woulda.envs.interface import BaseProblem
from woulda.envs.step import Step
from woulda.envs.terms import require_same_terms
from woulda.errors import WouldaError


class SourceTask(NamedTuple):
    """A source problem, and the steps that each run spends on it."""

    problem: BaseProblem
    steps: int

    def rounded(self, copies: int = 1) -> int:
        """Its steps, rounded up so that so many copies play whole episodes, where all episodes are equally long."""
        unit = copies * (1 if self.problem.can_end else self.problem.horizon or 1)
        return -(-self.steps // unit) * unit


def require_fit(source: BaseProblem, target: BaseProblem) -> None:
    """Refuse a source that an agent which was briefed for the target could not play."""
    require_same_terms(source, target, _terms)
    (low, high), (least, most) = target.reward_range, source.reward_range
    if not low <= least <= most <= high:
        raise WouldaError(f"{source.name!r} can pay outside the target's range, {low:g} to {high:g}. Clip its reward.")
    if _pays_0_or_1(target) and not _pays_0_or_1(source):
        raise WouldaError(f"the target pays only 0 or 1, unlike {source.name!r}. Draw its reward with bernoulli.")
    if target.time_limit and not 0 < (source.time_limit or 0) <= target.time_limit:
        raise WouldaError(f"{source.name!r} has longer episodes than the target. Set time_limit = {target.time_limit}.")
    if source.can_end and not target.can_end:
        raise WouldaError(f"episodes of {source.name!r} can end early, unlike the target's. Remove its terminal.")
    if source.drift_cycle:
        raise WouldaError(f"{source.name!r} drifts. List its phases as sources of their own.")


def _terms(problem: BaseProblem) -> dict[str, object]:
    """What the numbers that an agent handles stand for."""
    arms, seen = problem.arms, problem.observations

    def listed(values: Array | None) -> object:
        return None if values is None else values.tolist()

    settings = {name: listed(values) for name, values in arms.values.items()}
    codes = {name: listed(values) for name, values in seen.values.items() if seen.count or values.dtype.kind == "U"}
    return {
        "actions": [arms.space(), arms.targets, arms.optional, settings, arms.alternatives, listed(arms.table)],
        "observations": [seen.space(), problem.decisions, codes],
        "allowed actions": [problem.masked, listed(problem.allowed)],
        "feedback": [(name, listed(problem.finite_values.get(name))) for name in problem.feedback],
        "horizon": problem.horizon,
        "discount": problem.discount,
    }


def _pays_0_or_1(problem: BaseProblem) -> bool:
    rewards = problem.finite_values.get(problem.reward)
    return rewards is not None and set(rewards.tolist()) <= {0, 1}


class InSequence:
    """An `Environment` that goes through others in turn, so that an agent is driven once."""

    def __init__(self, parts: Sequence[Environment]) -> None:
        self._waiting = list(reversed(parts))

    @property
    def finished(self) -> bool:
        return self._waiting[-1].finished

    @property
    def mask(self) -> Array | None:
        return self._waiting[-1].mask

    def seen(self) -> tuple[Array, Array | None, Array]:
        return self._waiting[-1].seen()

    def rest(self) -> None:
        self._waiting[-1].rest()

    def step(self, actions: ArrayLike) -> Step:
        step = self._waiting[-1].step(actions)
        if self.finished and len(self._waiting) > 1:
            self._waiting.pop()
        return step

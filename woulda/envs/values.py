"""The value of a policy: from tables where a problem has them, and otherwise from simulated episodes."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Self

import numpy as np

from woulda._base.statistics import stderr
from woulda.envs.episodes import Episodes
from woulda.envs.interface import BaseProblem
from woulda.envs.intervened import IntervenedModel
from woulda.envs.policies import Policy, Regime
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options
from woulda.envs.truth import decisions, sequential
from woulda.envs.truth.fitted import share_beyond, support_of
from woulda.envs.truth.linear import linear_model, linear_value
from woulda.envs.truth.means import reward_moments
from woulda.envs.truth.tables import NoTablesError
from woulda.errors import WouldaError, printable
from woulda.scm_core.fitted import beyond_rows, spread

_STEPS = 200_000  # that are simulated
_FEWEST_EPISODES = 200
_USUAL_LENGTH = 100  # of an episode that has no limit

_logger = logging.getLogger("woulda")


class EstimatedValue(float):
    """A number that prints its `stderr` and `how` it was found. `error` works that out when it is first needed."""

    def __new__(cls, value: float, how: str, error: Callable[[], float]) -> Self:
        return super().__new__(cls, value)

    def __init__(self, value: float, how: str, error: Callable[[], float]) -> None:
        self._how = how
        self._error = error

    @cached_property
    def stderr(self) -> float:
        """The standard error that a simulation and a fit leave in it."""
        return self._error()

    def __repr__(self) -> str:
        return f"{float(self):.6g} (standard error {self.stderr:.2g}, {self._how})"

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)


def value_of(
    problem: BaseProblem,
    model: IntervenedModel,
    policy: Policy,
    refits: Callable[[], Iterable[tuple[BaseProblem, IntervenedModel]]],
) -> float:
    """A plain float if it is exact. `refits` gives the problem and its model in each refit."""
    fitted = model.scm.fitted
    in_fit = f"in a model fitted to {fitted.rows:,} rows" if fitted else ""
    _caution(problem, model, policy)
    if fitted is None and (linear := linear_model(model)):
        return linear_value(model, linear, policy)
    with contextlib.suppress(NoTablesError):
        value = decisions.value if model.roles.decisions else sequential.value
        exact = value(model, policy)
        if fitted is None:
            return exact
        return EstimatedValue(exact, in_fit, lambda: spread([value(each, policy) for _, each in refits()]))

    if reward_moments(model) <= 2:
        raise WouldaError("A heavy tail leaves simulated returns no mean or no standard error. Clip the reward.")
    returns = _played(problem, model, policy, _STEPS).returns(model.discount)

    def error() -> float:
        """Refitted models share their noise, so fewer episodes show how they differ."""
        values = [_played(*refit, policy, _STEPS // 4).returns(model.discount).mean() for refit in refits()]
        return math.hypot(stderr(returns), spread(values) if fitted else 0)

    return EstimatedValue(returns.mean(), f"from {len(returns):,} simulated episodes {in_fit}".strip(), error)


def _played(
    problem: BaseProblem, model: IntervenedModel, policy: Policy, steps: int, record: tuple[str, ...] = ()
) -> Episodes:
    """Episodes of about so many steps in all, from each phase by turns."""
    runs = np.arange(max(steps // (model.horizon or model.time_limit or _USUAL_LENGTH), _FEWEST_EPISODES))
    options = Options("truth", runs % model.phases * model.period, policy.reads_intent, feedback=False, record=record)
    return rollout(problem, policy, runs, 0, options)


def _caution(problem: BaseProblem, model: IntervenedModel, policy: Policy) -> None:
    """Warn if a policy may take a fitted model beyond its rows."""
    fitted, roles = model.scm.fitted, model.roles
    if fitted is None or policy.natural:
        return
    cautions = []
    for action in [roles.action] if roles.action else roles.decisions:
        if isinstance(policy, Regime) and policy.rules[action].natural:
            continue
        cautions.append(fitted.unsupported.get(action, ""))
        if condition := support_of(model, action):
            played = _played(problem, model, policy, _STEPS // 20, tuple(condition.names))
            rows = played.ends if roles.decisions else slice(None)
            values = {name: recorded[rows] for name, recorded in played.recorded.items()}
            cautions.append(beyond_rows("The policy", action, share_beyond(condition, values)))
    for text in filter(None, cautions):
        _logger.warning("%s", printable(text))

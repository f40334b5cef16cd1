"""The specification of a problem: what is decided, seen and paid, and how its episodes end."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from woulda._base.arrays import Array
from woulda.envs.arms import Arms
from woulda.envs.observations import Observations

TEST_EPISODE_STEPS = 1000  # of an episode that has no limit, when a recommended policy is judged
_NEGLIGIBLE = 1e-12  # a discounted reward's weight


class Decision(NamedTuple):
    """One choice of an agent.

    Attributes:
        variables: What it may set: the `action`, or the targets of `intervene`.
        sees: The variables that are shown before it.
    """

    variables: tuple[str, ...]
    sees: tuple[str, ...]


class TaskSpec:
    """What simulators, policies and recorded steps need to know of a problem.

    Args:
        name: What results and messages call it.
        arms: Its actions.
        observations: What an agent sees before it acts.
        decisions: The choices that are made in turn, one a step, so that step `t` makes the one at
            `t % len(decisions)`. By default there is one, which sets the arms' targets and sees every observation.
        masked: Whether some arms are ruled out at some steps. Its simulator then has a `mask`.
        allowed: The mask at each observation, as `[obs, arm]`, where those are finite and decide it. It also leaves
            out the arms past a decision's last value. They are not ruled out, and stand for that value.
        reward: The name of the reward.
        feedback: The variables that are revealed after each action.
        finite_values: The values of each variable that is known to have finitely many.
        horizon: The step at which every episode terminates.
        time_limit: The step at which an episode is truncated.
        can_end: Whether an episode may terminate before its horizon.
        discount: The worth of a step's reward, as a share of the one before.
    """

    limit_key = "time_limit"  # what a user writes to set one

    def __init__(
        self,
        name: str,
        arms: Arms,
        observations: Observations,
        *,
        decisions: Sequence[Decision] = (),
        masked: bool = False,
        allowed: Array | None = None,
        reward: str = "reward",
        feedback: Sequence[str] = (),
        finite_values: Mapping[str, Array] | None = None,
        horizon: int | None = None,
        time_limit: int | None = None,
        can_end: bool = True,
        discount: float = 1.0,
    ) -> None:
        self.name = name
        self.arms = arms
        self.observations = observations
        self.decisions = tuple(decisions) or (Decision(arms.targets, tuple(observations.shapes)),)
        self.masked = masked
        self.allowed = allowed
        self.reward = reward
        self.feedback = tuple(feedback)
        self.finite_values = finite_values or {}
        self.horizon = horizon
        self.time_limit = time_limit
        self.can_end = can_end
        self.discount = discount

    @property
    def sequential(self) -> bool:
        """Whether it is more than a bandit."""
        return self.horizon != 1

    @property
    def reward_range(self) -> tuple[float, float]:
        """The least and greatest reward of one step, infinite where unknown."""
        values = self.finite_values.get(self.reward)
        return (-math.inf, math.inf) if values is None else (float(values.min()), float(values.max()))


def episode_limit(task: TaskSpec) -> int:
    """The steps after which an episode that is being judged has ended, or is cut off."""
    return task.horizon or task.time_limit or TEST_EPISODE_STEPS


def scored_steps(task: TaskSpec) -> int:
    """The steps of such an episode that can add to its return: the discount leaves nothing of later ones."""
    if task.discount == 1:
        return episode_limit(task)
    return min(episode_limit(task), math.ceil(math.log(_NEGLIGIBLE) / math.log(task.discount)))

"""Agents that learn nothing: two yardsticks, and a policy that the user wrote."""

import math
from typing import Any

import numpy as np
from pydantic import SkipValidation

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.kernel_agent import KernelAgent, Turn, ignore, roll
from woulda.agents.protocol import Agent, Dice, require
from woulda.agents.registry import agent
from woulda.envs.briefing import Briefing
from woulda.envs.policies import Natural, Policy, PolicyLike, Uniform, policy_for
from woulda.envs.situations import Seen
from woulda.envs.step import Step
from woulda.scm_core.language.evaluator import SUM_TOLERANCE


class Rule:
    """An agent that follows a policy. It can be asked several questions at once, each with a row for every run."""

    def __init__(self, policy: Policy, briefing: Briefing, dice: Dice) -> None:
        self.policy, self.briefing, self.dice = policy, briefing, dice
        self.has_drawn = False  # whether the policy has ever left an action to chance

    def act(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """Each row's action."""

        def draw(shape: tuple[int, ...]) -> Array:
            return _uniform(self.dice, len(t), math.prod(shape)).reshape(len(t), *shape)

        seen = Seen(self.briefing.arms, self.briefing.observations, obs, intent, t)
        actions, propensity = self.policy.sample(seen, draw)
        self.has_drawn = self.has_drawn or propensity.item(propensity.argmin()) < 1 - SUM_TOLERANCE
        return actions

    recommend = act

    def update(self, step: Step) -> None:
        """Nothing is learned."""


class _Random(KernelAgent):
    remembers = True  # Its recommendations are no fixed table.


def _uniform(dice: Dice, rows: int, width: int) -> Array:
    """Draws for some questions, one after another, each with a row for every run."""
    return dice.uniform(rows // len(dice.runs), width).swapaxes(0, 1).reshape(rows, width)


@agent("random", tabular=False, observe=False)
def random(briefing: Briefing, dice: Dice) -> Any:
    """Choose uniformly at random."""

    def guess(context: Array, t: Array) -> Array:
        return np.moveaxis(dice.uniform(*t.shape[:-1], len(briefing.arms)), 0, -2)

    if briefing.arms.bounds is None:
        return _Random(briefing, dice, (), _choose_any, ignore, guess)
    return Rule(Uniform(), briefing, dice)


@agent("natural", tabular=False, observe=False, intent=None)
def natural(briefing: Briefing, dice: Dice) -> Agent | Rule:
    """Do what would happen anyway: follow the intent, or set nothing. It earns the observational value."""
    arms = briefing.arms
    require(briefing.intent or arms.optional, "its intent, which this problem or its options hide. Use 'random'")
    if arms.bounds is not None:
        return Rule(Natural(), briefing, dice)
    require(not arms.optional or not arms[0], "the arm that sets nothing. Use arms = 'all'")
    intents, every = briefing.intents, np.arange(len(arms))
    return KernelAgent(
        briefing, dice, (intents,), _follow, ignore, lambda context, t: every == context[..., None] % intents
    )


@agent("fixed", tabular=False, intent=None)
def fixed(briefing: Briefing, dice: Dice, policy: SkipValidation[PolicyLike]) -> Any:
    """Play a policy in any form, learning nothing: `always:VALUE`, say, or an expression over what it sees."""
    read = policy_for(policy, briefing.arms, briefing.observations, intent=briefing.intent)
    if read.natural:
        return natural(briefing, dice)
    if isinstance(read, Uniform):
        return random(briefing, dice)
    return Rule(read, briefing, dice)


@inplace_kernel
def _choose_any(state: tuple[()], turn: Turn) -> None:
    for run in range(len(turn.action)):
        turn.action[run] = roll(turn, run, 0) * len(turn.scores)


@inplace_kernel
def _follow(state: tuple[int], turn: Turn) -> None:
    for run in range(len(turn.action)):
        turn.action[run] = np.uint32(turn.context[run]) % np.uint32(state[0])

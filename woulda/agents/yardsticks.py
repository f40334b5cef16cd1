"""Agents that learn nothing: two yardsticks, and a policy that the user wrote."""

from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.kernel_agent import KernelAgent, Turn, ignore, roll
from woulda.agents.protocol import Agent, Dice, require
from woulda.agents.registry import agent
from woulda.envs.briefing import Briefing
from woulda.envs.rollout import Policy
from woulda.envs.step import Step
from woulda.scm_core.language.evaluator import cut_points


class Rule:
    """An agent that follows a policy. It can be asked several questions at once, each with a row for every run."""

    def __init__(self, policy: Policy, briefing: Briefing, dice: Dice, reads_t: bool = False) -> None:
        self.policy, self.arms, self.dice, self.reads_t = policy, len(briefing.arms), dice, reads_t
        self.has_drawn = False  # whether the policy has ever left an action to chance

    def act(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """Each row's action."""
        chosen = np.asarray(self.policy(obs, intent, t))
        if chosen.shape != (len(t), self.arms):
            return chosen
        self.has_drawn = self.has_drawn or int(np.count_nonzero(chosen)) > len(chosen)
        return np.asarray((_uniform(self.dice, len(t), 1) >= cut_points(chosen)).sum(axis=1))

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
    low, high = briefing.arms.bounds
    return Rule(lambda obs, intent, t: low + (high - low) * _uniform(dice, len(t), len(low)), briefing, dice)


@agent("natural", tabular=False, observe=False, intent=None)
def natural(briefing: Briefing, dice: Dice) -> Agent | Rule:
    """Do what would happen anyway: follow the intent, or set nothing. It earns the observational value."""
    arms = briefing.arms
    require(briefing.intent or arms.optional, "its intent, which this problem or its options hide. Use 'random'")
    if arms.bounds is not None:
        return Rule(lambda obs, intent, t: arms.natural(None, len(t)) if intent is None else intent, briefing, dice)
    require(not arms.optional or not arms[0], "the arm that sets nothing. Use arms = 'all'")
    intents, every = briefing.intents, np.arange(len(arms))
    return KernelAgent(
        briefing, dice, (intents,), _follow, ignore, lambda context, t: every == context[..., None] % intents
    )


@agent("fixed", tabular=False, intent=None)
def fixed(briefing: Briefing, dice: Dice, policy: Any) -> Any:
    """Play a given policy, learning nothing: `always:VALUE`, or an expression over the observation, `t` or `intent`."""
    from woulda.envs.logs.acting import INTENT, playable
    from woulda.envs.logs.policy import GivenPolicy

    played, _ = playable(policy, briefing.arms, briefing.observations, briefing.intent)
    if isinstance(played, str):
        return (natural if played == "natural" else random)(briefing, dice)
    names = list(dict.fromkeys([*briefing.observations.shapes, "t", INTENT]))
    return Rule(played, briefing, dice, reads_t=played is policy or "t" in GivenPolicy.parse(policy, names).needs)


@inplace_kernel
def _choose_any(state: tuple[()], turn: Turn) -> None:
    for run in range(len(turn.action)):
        turn.action[run] = roll(turn, run, 0) * len(turn.scores)


@inplace_kernel
def _follow(state: tuple[int], turn: Turn) -> None:
    for run in range(len(turn.action)):
        turn.action[run] = np.uint32(turn.context[run]) % np.uint32(state[0])

"""Agents that learn nothing: two yardsticks, and a policy that the user wrote."""

import math

import numpy as np
from pydantic import SkipValidation

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.base import BaseAgent
from woulda.agents.inspection import global_generators
from woulda.agents.kernel_agent import KernelAgent, Turn, any_allowed, draw_uniform, ignore
from woulda.agents.protocol import BatchRng, require
from woulda.agents.registry import agent
from woulda.envs.briefing import Briefing
from woulda.envs.policies import Natural, Policy, PolicyLike, Uniform, policy_for
from woulda.envs.situations import Seen
from woulda.envs.step import Step
from woulda.scm_core.language.evaluator import SUM_TOLERANCE


class PolicyAgent(BaseAgent):
    """An agent that follows a `Policy`. It can be asked several questions at once, each with a row for every run."""

    answers_at_once = True

    def __init__(self, policy: Policy, briefing: Briefing, rng: BatchRng) -> None:
        super().__init__(briefing)
        self.policy = policy
        self.rng = rng
        self._has_drawn = False  # whether the policy has ever been stochastic

    @property
    def reads_t(self) -> bool:
        return self.policy.reads_t

    def act(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        def draw(shape: tuple[int, ...]) -> Array:
            return _uniform(self.rng, len(t), math.prod(shape)).reshape(len(t), *shape)

        seen = Seen(self.briefing.arms, self.briefing.observations, obs, intent, t, mask)
        actions, propensity = self.policy.sample(seen, draw)
        self._has_drawn = self._has_drawn or propensity.item(propensity.argmin()) < 1 - SUM_TOLERANCE
        return actions

    recommend = act

    def update(self, step: Step) -> None:
        """Nothing is learned."""

    def recommend_each(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        def flat(questions: Array) -> Array:
            return questions.reshape(t.size, *questions.shape[2:])

        allowed = None if mask is None else flat(mask)
        guesses = self.recommend(flat(obs), None if intent is None else flat(intent), flat(t), allowed)
        answers = self.briefing.arms.check(guesses, t.size)
        return answers.reshape(t.shape + answers.shape[1:])

    def tabulate(
        self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None
    ) -> tuple[Array, Array | bool]:
        before = global_generators()
        answers = self.recommend_each(obs, intent, t, mask)
        return answers, not self._has_drawn and global_generators() == before


class _Random(KernelAgent):
    remembers = True  # Its recommendations are no fixed table.

    def __init__(self, briefing: Briefing, rng: BatchRng) -> None:
        super().__init__(briefing, rng, (), _choose_any, ignore, self._guess)

    def _guess(self, context: Array, t: Array) -> Array:
        return np.moveaxis(self.rng.uniform(*t.shape[:-1], len(self.briefing.arms)), 0, -2)


def _uniform(rng: BatchRng, rows: int, width: int) -> Array:
    """Draws for some questions, one after another, each with a row for every run."""
    return rng.uniform(rows // len(rng.runs), width).swapaxes(0, 1).reshape(rows, width)


@agent("random", improves=False, tabular=False, observe=False, waits=True, masks=True)
def random(briefing: Briefing, rng: BatchRng) -> BaseAgent:
    """Choose uniformly at random among the allowed actions."""
    if briefing.arms.bounds is None:
        return _Random(briefing, rng)
    return PolicyAgent(Uniform(), briefing, rng)


@agent("natural", improves=False, tabular=False, observe=False, intent=None, waits=True, masks=True)
def natural(briefing: Briefing, rng: BatchRng) -> BaseAgent:
    """Do what would happen anyway: follow the intent, or set nothing. It earns the observational value."""
    arms = briefing.arms
    require(briefing.intent or arms.optional, "its intent, which this problem or its options hide. Use 'random'")
    if arms.bounds is not None:
        return PolicyAgent(Natural(), briefing, rng)
    require(not arms.optional or not arms[0], "the arm that sets nothing. Use arms = 'all'")

    def guess(context: Array, t: Array) -> Array:
        return np.asarray(np.arange(len(arms)) == context[..., None] % briefing.intents)

    return KernelAgent(briefing, rng, briefing.intents, _follow, ignore, guess)


@agent("fixed", improves=False, tabular=False, intent=None, waits=True, masks=True, structured=True)
def fixed(briefing: Briefing, rng: BatchRng, policy: SkipValidation[PolicyLike]) -> BaseAgent:
    """Play a policy in any form, learning nothing: `always:VALUE`, say, or an expression over what it sees."""
    read = policy_for(policy, briefing.arms, briefing.observations, intent=briefing.intent)
    if read.natural:
        return natural(briefing, rng)
    if isinstance(read, Uniform):
        return random(briefing, rng)
    return PolicyAgent(read, briefing, rng)


@inplace_kernel
def _choose_any(state: tuple[()], turn: Turn) -> None:
    for run in range(len(turn.action)):
        turn.top[run] = draw_uniform(turn, run, 0)
    for run in range(len(turn.action)):
        turn.action[run] = any_allowed(turn, run, turn.top[run])


@inplace_kernel
def _follow(intents: int, turn: Turn) -> None:
    for run in range(len(turn.action)):
        turn.action[run] = np.uint32(turn.context[run]) % np.uint32(intents)

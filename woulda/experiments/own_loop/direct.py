"""The short way from Python's own numbers to an agent's kernels, which spares every small array."""

import sys
from typing import Any

import numpy as np
from gymnasium import spaces

from woulda._base.compiled import machine_code
from woulda.agents.kernel_agent import KernelAgent
from woulda.envs.simulator.episodes import TERMINATED, TRUNCATED
from woulda.experiments.own_loop.terms import Translator

_INTEGERS = frozenset([int, np.int64, np.int32])
_NUMBERS = _INTEGERS | {float, bool, np.float64, np.bool_}
_FLAGS = frozenset([bool, np.bool_, type(None)])
_LABELS = _NUMBERS | {str, np.str_}


class DirectCalls:
    """`KernelAgent.act_checked` and `update_checked` for one run, on arguments that are plainly valid.

    Each method returns None for any others, and changes nothing. The `Translator` then takes them, or says why not.
    """

    def __init__(self, terms: Translator) -> None:
        agent, briefing, problem = terms.player.agent, terms.player.briefing, terms.problem
        assert isinstance(agent, KernelAgent)
        turn = agent.turn
        self._terms = terms
        self._agent = agent
        self._turn = turn
        self._prepares = type(agent).prepare is not KernelAgent.prepare
        self._choose = machine_code(agent.choose, agent.state, turn)
        self._learn = machine_code(agent.learn, agent.state, turn)
        self._context, self._next_context = turn.context.data, turn.next_context.data
        self._t, self._action, self._reward = turn.t.data, turn.action.data, turn.reward.data
        self._ended, self._clock, self._learned = turn.ended.data, turn.clock.data, turn.learned.data
        self._feedback = turn.feedback.reshape(-1).data
        self._observations = briefing.observations.count if terms.reads_obs else 0
        self._intents = briefing.intents if briefing.intent else 0
        self._menu = list(range(len(problem.arms))) if terms.player.menu is None else terms.player.menu.tolist()
        self._places = {arm: place for place, arm in enumerate(self._menu)}
        self._values = [
            (name, {value: place for place, value in enumerate(values.tolist())})
            for name, values in briefing.finite_feedback.items()
        ]
        low, high = briefing.reward_range
        self._low, self._high = max(low, -sys.float_info.max), min(high, sys.float_info.max)
        self._is_binary = briefing.binary_reward
        self._reward_name = briefing.reward
        self._horizon = problem.horizon
        self._length = problem.horizon or problem.time_limit or 2**31
        self._can_end = problem.can_end

    @staticmethod
    def suit(terms: Translator) -> bool:
        """Whether an agent is just its kernels, on a problem with no mask whose terms are their numbers."""
        agent, external = terms.player.agent, terms.external
        if not isinstance(agent, KernelAgent) or len(agent.turn.allowed):
            return False
        codings = (external.obs_coding, external.action_coding) if external else ()
        return (
            all(isinstance(each.space, spaces.Discrete) and each.space.start == 0 for each in codings)
            and type(agent).act_checked is KernelAgent.act_checked
            and type(agent).update_checked is KernelAgent.update_checked
            and len(agent.briefing.finite_feedback) == len(agent.briefing.feedback)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return DirectCalls, (self._terms,)

    def act(self, obs: Any, intent: Any, t: Any) -> int | None:
        """The action."""
        context = self._context_of(obs, intent)
        if context < 0 or type(t) not in _INTEGERS or not 0 <= t < self._length:
            return None
        agent = self._agent
        if agent._has_chosen:
            self._clock[0] += 1
        agent._has_chosen = True
        if self._prepares:
            agent.prepare()
        self._context[0] = context
        self._t[0] = t
        self._choose(agent.state, self._turn)
        return self._menu[self._action[0]]

    def update(
        self,
        obs: Any,
        intent: Any,
        action: Any,
        reward: Any,
        feedback: Any,
        next_obs: Any,
        next_intent: Any,
        terminated: Any,
        truncated: Any,
        t: Any,
    ) -> bool | None:
        """Learn from a step, and say whether its episode is over."""
        context = next_context = self._context_of(obs, intent)
        if not (
            context >= 0
            and type(action) in _INTEGERS
            and action in self._places
            and type(reward) in _NUMBERS
            and (reward in (0, 1) if self._is_binary else self._low <= reward <= self._high)
            and type(terminated) in _FLAGS
            and type(truncated) in _FLAGS
            and type(t) in _INTEGERS
            and 0 <= t < self._length
            and (feedback is None or type(feedback) is dict)
        ):
            return None
        ended = TERMINATED
        if self._horizon != 1:
            next_context = self._context_of(next_obs, next_intent)
            ended = self._ending(t, terminated, truncated)
            if next_context < 0 or ended < 0:
                return None
        codes = self._codes(feedback or {}, reward) if self._values else ()
        if -1 in codes:
            return None
        agent = self._agent
        if self._prepares:
            agent.prepare()
        self._context[0] = context
        self._t[0] = t
        self._action[0] = self._places[action]
        self._reward[0] = reward
        self._next_context[0] = next_context
        self._ended[0] = ended
        for variable, code in enumerate(codes):
            self._feedback[variable] = code
        self._learn(agent.state, self._turn)
        learned = self._learned[0] = self._learned[0] + 1
        if learned > self._clock[0]:
            self._clock[0] += 1
            agent._has_chosen = False
        return ended != 0

    def _context_of(self, obs: Any, intent: Any) -> Any:
        """The number of a context, or -1."""
        if not self._observations or (obs is None and self._observations == 1):
            obs = 0
        elif type(obs) not in _INTEGERS or not 0 <= obs < self._observations:
            return -1
        if not self._intents:
            return obs
        return obs * self._intents + intent if type(intent) in _INTEGERS and 0 <= intent < self._intents else -1

    def _ending(self, t: int, terminated: bool | None, truncated: bool | None) -> int:
        """How a step ends its episode, if at all, or -1."""
        if t + 1 == self._horizon:
            return TERMINATED if terminated or terminated is None else -1
        if terminated:
            return TERMINATED if self._can_end else -1
        if terminated is None and self._can_end:
            return -1
        return TRUNCATED if truncated else 0 if t + 1 < self._length else -1

    def _codes(self, feedback: dict[str, Any], reward: float) -> list[int]:
        """Where each variable's value stands among its values, or -1."""
        codes = []
        for name, places in self._values:
            value = feedback.get(name, reward if name == self._reward_name else None)
            codes.append(places.get(value, -1) if type(value) in _LABELS else -1)
        return codes

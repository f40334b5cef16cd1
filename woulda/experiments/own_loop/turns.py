"""The order of a user's calls: which steps an agent can take, and when."""

import functools
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from woulda.agents.base import BaseAgent
from woulda.agents.checked import CheckedAgent
from woulda.agents.waiting import longest_wait
from woulda.envs.episodes import join_steps
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.experiments.own_loop.direct import DirectCalls
from woulda.experiments.own_loop.relay import Relay
from woulda.experiments.own_loop.terms import ActArguments, Translator
from woulda.experiments.play import Setting, check
from woulda.experiments.play.setting import Player

_SINGLE_PRECISION = 1e-6


class TurnTaker:
    """`act`, `update` and `recommend` of one run. Their arguments are those of a `LoopAgent`'s."""

    def __init__(self, setting: Setting, player: Player) -> None:
        self.agent = agent = player.agent
        problem, briefing = setting.problem, player.briefing
        self._setting = setting
        self._terms = Translator(setting, player)
        self._name = f"Agent {setting.agent.label!r}"
        drives = not setting.agent.entry.waits and type(agent).drive not in (BaseAgent.drive, CheckedAgent.drive)
        if agent.copies > 1 and (drives or not setting.agent.is_built_in):
            option = "the option n_envs" if setting.agent.is_built_in else "its `copies`"
            raise WouldaError(
                f"{self._name} plays {agent.copies} episodes at once, but a loop has one. Remove {option}."
            )
        self._relay = Relay(agent, setting.steps, self._name) if drives else None
        self._lanes = _Lanes(agent.copies) if agent.copies > 1 else None
        has_model = briefing.model is not None or briefing.learns_model
        self._reads_episodes = problem.sequential and (has_model or len(problem.decisions) > 1)
        self._is_timeless = not problem.sequential or not (problem.horizon or agent.reads_t or agent.remembers)
        suits = DirectCalls.suit(self._terms) and not self._reads_episodes and self._can_wait
        self._direct = DirectCalls(self._terms) if suits else None
        self._t = 0  # of the step that is to be learned next
        self._waiting = 0  # actions whose steps have not come back
        self._chosen: tuple[ActArguments, Any, Any] | None = None  # the latest: as the agent, and as the user, has it

    def act(self, obs: Any, intent: Any, t: Any, mask: Any) -> Any:
        if self._waiting and not self._can_wait:
            raise self._cannot_wait("act was called twice with no update between", "or ask `recommend`")
        if t is None:
            t = self._t if self._is_timeless or not self._waiting else self._unknown_t("while steps wait for update")
        action = self._direct.act(obs, intent, t) if self._direct and mask is None else None
        if action is None:
            question = self._terms.question(obs, intent, t, mask)
            if not self._waiting:
                self._require_in_order(t)
            chosen = self._relay.act(question) if self._relay else self._terms.act_checked(*question)
            action = self._terms.answer(chosen)
            self._chosen = question, self.agent.briefing.arms.check(chosen, 1), self._terms.action(action)
        if not self._waiting:
            self._t = t
        self._waiting += 1
        return action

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
    ) -> None:
        if t is None:
            t = self._t
        ended = None
        if self._direct:
            ended = self._direct.update(
                obs, intent, action, reward, feedback, next_obs, next_intent, terminated, truncated, t
            )
        if ended is None:
            given = Step(obs, intent, action, reward, feedback, next_obs, next_intent, terminated, truncated, t)
            step = self._terms.step(given)
            self._learn(self._as_chosen(step))
            ended = bool(step.terminated[0] or step.truncated[0])
        self._t = 0 if ended else t + 1
        if self._waiting:
            self._waiting -= 1

    def recommend(self, obs: Any, intent: Any, t: Any, mask: Any) -> Any:
        if t is None:
            t = 0 if self._is_timeless else self._unknown_t("in recommend")
        if not hasattr(self.agent.unwrapped, "recommend"):
            raise WouldaError(f"{self._name} has no method recommend. Give its class one, or call act.")
        rows: list[Any] = [None if each is None else each[None] for each in self._terms.question(obs, intent, t, mask)]
        return self._terms.answer(self._terms.recommend_checked(*rows)[0])

    @functools.cached_property
    def _can_wait(self) -> bool:
        """Whether it would be admitted to an experiment with a delay. It then reads nothing that `act` left behind."""
        if longest_wait(self.agent.briefing):
            return True
        try:
            check(replace(self._setting, delay=1))
        except WouldaError:
            return False
        return True

    def _as_chosen(self, step: Step) -> Step:
        """The step, with its action as the agent gave it. Only an agent that can wait takes one that it did not."""
        if self._waiting == 1 and self._chosen:
            question, chosen, returned = self._chosen
            pairs = (step.action, returned), (step.obs, question.obs), (step.intent, question.intent)
            if all(_are_alike(*pair) for pair in pairs):
                self._require_in_order(int(step.t[0]))
                return step._replace(action=chosen)
        if not self._can_wait:
            fault = (
                "update got another obs, intent or action than act had" if self._waiting else "update follows no act"
            )
            raise self._cannot_wait(fault, "with what was played")
        self._require_in_order(int(step.t[0]))
        return step

    def _learn(self, step: Step) -> None:
        if self._relay:
            self._relay.update(step)
        elif not self._lanes:
            self._terms.update_checked(step)
        elif abreast := self._lanes.add(step):
            self._terms.update_checked(abreast)

    def _require_in_order(self, t: int) -> None:
        if t != self._t and (self._reads_episodes or not self._can_wait):
            raise WouldaError(
                f"{self._name} learns from whole episodes, and expects t = {self._t}, not {t}. Give each episode's "
                "steps in order, and the last with terminated=True or truncated=True."
            )

    def _cannot_wait(self, fault: str, remedy: str) -> WouldaError:
        return WouldaError(
            f"{self._name} must learn from each of its actions before the next, but {fault}. Call update once after "
            f"each act, {remedy}. For late feedback use an agent that can wait, such as 'thompson' or 'q-learning'."
        )

    def _unknown_t(self, when: str) -> int:
        raise WouldaError(f"{self._name} needs t, the step within the episode, {when}. Pass it.")


def _are_alike(one: Any, other: Any) -> bool:
    """Whether two fields are equal up to single precision. Dicts and images are taken on trust."""
    if one is None or one.dtype == object:
        return True
    slack = _SINGLE_PRECISION * (1 + np.abs(other)) if one.dtype.kind == "f" else 0
    return bool((np.abs(one - other) <= slack).all())


class _Lanes:
    """Episodes that were played one after another, for an agent that learns from several side by side."""

    def __init__(self, count: int) -> None:
        self._lanes = [deque[Step]() for _ in range(count)]
        self._present = self._lanes[0]

    def add(self, step: Step) -> Step | None:
        """Queue a step. Returns the next one of every lane, once each has one. An episode joins the shortest lane."""
        self._present.append(step)
        abreast = join_steps([lane.popleft() for lane in self._lanes]) if all(self._lanes) else None
        if step.terminated[0] or step.truncated[0]:
            self._present = min(self._lanes, key=len)
        return abreast

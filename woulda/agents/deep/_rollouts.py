"""The agent `fast-ppo`, which plays a rollout in every run of a batch, and then learns from them all."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from woulda._base.arrays import Array
from woulda._base.limits import MAX_STORED_NUMBERS
from woulda._base.threads import one_torch_thread
from woulda.agents.base import Environment
from woulda.agents.checked import CheckedAgent
from woulda.agents.deep._actor_critic import ActorCritic, Rollout
from woulda.agents.deep._inputs import Input, PolicyInput
from woulda.agents.deep._ppo_options import RUNS_TOGETHER, PpoOptions
from woulda.agents.protocol import BatchRng, require
from woulda.agents.state import restorable
from woulda.envs.briefing import Briefing
from woulda.envs.step import Step
from woulda.errors import WouldaError

_NUMBERS_OF_A_RUN = MAX_STORED_NUMBERS // RUNS_TOGETHER  # in a rollout and a minibatch
_ANSWERED_TOGETHER = 2**16  # numbers in the layers of one run


@restorable(skipped="_asked", of_the_run="_read _inputs")
class FastPpo(CheckedAgent):
    """It learns only in `drive`. Outside it, `act` is `recommend`: the policy's most likely action."""

    def __init__(self, briefing: Briefing, rng: BatchRng, copies: int, options: PpoOptions) -> None:
        super().__init__(briefing)
        self.copies = copies
        self._rng = rng
        self._actions = briefing.action_space
        self._asked = PolicyInput(briefing, copies * briefing.runs)
        self._space = self._asked.space
        self._read = PolicyInput(briefing, copies * briefing.runs)
        self._inputs: Tensor | None = None  # from which the next rollout starts
        self._played = 0  # in whole rollouts
        self.remembers = self._asked.remembers
        self.answers_at_once = not self.remembers
        width = 1 if isinstance(self._space, spaces.Discrete) else spaces.flatdim(self._space)
        layers = options.policy_kwargs.net_arch
        self._units = width + sum(layers.pi) + sum(layers.vf) + spaces.flatdim(self._actions)
        rows = options.n_steps * copies
        numbers = rows * (width + len(Rollout._fields)) + min(options.batch_size, rows) * self._units
        require(
            numbers <= _NUMBERS_OF_A_RUN,
            f"at most {_NUMBERS_OF_A_RUN:,} numbers in a rollout and a minibatch, not {numbers:,}. Lower n_steps or "
            "batch_size, or use 'ppo'",
        )
        generators = [rng.generator(run) for run in range(briefing.runs)]
        self.networks = ActorCritic(self._space, self._actions, generators, options)

    def drive(self, env: Environment) -> None:
        """Play rollouts, and learn from each whole one."""
        options = self.networks.options
        is_scheduled = any(map(callable, (options.learning_rate, options.clip_range, options.clip_range_vf)))
        if self._inputs is None:
            self._inputs = self._coded(self._read(*env.seen()))
        with one_torch_thread(), torch.enable_grad():
            while not env.finished:
                rollout, self._inputs = self._play(env, self._read, self._inputs)
                if rollout is not None:
                    self._played += options.n_steps * self.copies
                    self.networks.learn(rollout, max(1 - self._played / self.briefing.steps, 0) if is_scheduled else 1)
                    env.rest()
        self._inputs = None

    def act(self, obs: Any, intent: Any, t: Any = None, mask: Any = None) -> Array:
        """As `recommend`, since it explores only in `drive`."""
        return self.recommend(obs, intent, t, mask)

    def recommend(self, obs: Any, intent: Any, t: Any = None, mask: Any = None) -> Array:
        """As in `ppo`, one `t` serves many observations, and a lone observation gets an action with no axis of runs."""
        if t is None and self.briefing.horizon == 1:
            t = 0
        if t is None or isinstance(t, list | tuple) or np.ndim(t):
            return super().recommend(obs, intent, t, mask)
        questions = self._leading_axes(obs)
        answers = super().recommend(obs, intent, np.full(questions, t), mask)
        return answers if questions else answers[0]

    @property
    def played(self) -> int:
        return self._played

    def metrics(self) -> Mapping[str, Any]:
        return self.networks.reported

    def stand_in(self) -> "FastPpo":
        other = copy.copy(self)
        other._asked = PolicyInput(self.briefing, self.copies * self.briefing.runs)
        return other

    def _leading_axes(self, obs: Any) -> tuple[int, ...]:
        """The shape of an array of observations, without the axes of each."""
        seen = self.briefing.observations
        if seen.structure is not None:
            return obs.shape if isinstance(obs, np.ndarray) and obs.dtype == object else ()
        try:
            shape = np.shape(obs)
        except ValueError:  # Its rows differ in length, which the checks report.
            return ()
        return () if 0 in shape else shape if seen.count else shape[:-1]

    def act_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        return np.asarray(self._answer(obs[None], None if intent is None else intent[None], t[None])[0])

    def update_checked(self, step: Step) -> None:
        """All learning happens in `drive`."""

    def recommend_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """A user's questions are side by side, as the copies of a run are, so each has a memory of its own."""

        def abreast(given: Array) -> Array:
            return given.swapaxes(0, 1).reshape(1, t.size, *given.shape[2:])

        answers = self._answer(abreast(obs), None if intent is None else abreast(intent), abreast(t))
        return answers.reshape(*t.T.shape, *answers.shape[2:]).swapaxes(0, 1)

    def recommend_each(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        together = 1 if self.remembers else max(_ANSWERED_TOGETHER // (self._units * self.copies), 1)
        parts = [slice(first, first + together) for first in range(0, len(t), together)]
        return np.concatenate([self._answer(obs[at], None if intent is None else intent[at], t[at]) for at in parts])

    def conclude(self) -> Mapping[str, Array]:
        short = "It learned nothing, since the run is shorter than one rollout of n_steps times n_envs steps."
        return {short: np.full(self.briefing.runs, not self._played)}

    @torch.no_grad()
    def _play(self, env: Environment, read: PolicyInput, inputs: Tensor) -> tuple[Rollout | None, Tensor]:
        """One rollout from these `inputs`, unless the steps run out first, and the inputs that follow it."""
        networks, options = self.networks, self.networks.options
        gamma = options.gamma
        taken, outcomes = [], []
        for _ in range(options.n_steps):
            if env.finished:
                return None, inputs
            outputs = networks.actor(inputs)
            actions = networks.law.draw(outputs, self._rng)
            taken.append((inputs, actions, networks.law.log_probs(outputs, actions), networks.values(inputs)))
            read.last_action = self._playable(actions.flatten(0, 1).numpy(force=True))
            step = env.step(read.last_action)
            reward = step.reward.astype(np.float32)
            if step.truncated.any():  # The episode would have gone on, so its last observation has a value.
                last = self._coded(read(step.next_obs, step.next_intent, step.t + 1))
                reward += np.where(step.truncated, gamma * networks.values(last).numpy(force=True).ravel(), 0)
            outcomes.append((reward, step.terminated | step.truncated))
            inputs = self._coded(read(*env.seen()))
        seen, actions, log_probs, values = (torch.stack(field, dim=1) for field in zip(*taken, strict=True))
        by_step = torch.cat([values, networks.values(inputs)[:, None]], dim=1).transpose(0, 1).flatten(1)
        rewards, ended = map(np.array, zip(*outcomes, strict=True))
        found = advantages_of(rewards, ended, by_step.numpy(force=True), gamma, options.gae_lambda)
        advantages = values.new_tensor(found.reshape(len(found), -1, self.copies).swapaxes(0, 1))
        return Rollout(*(field.flatten(1, 2) for field in (seen, actions, log_probs, values, advantages))), inputs

    def _answer(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """The most likely actions, as `[question, row]`. Each run has as many rows as the next, side by side."""
        if self.briefing.intent and intent is None:
            raise WouldaError("This agent was trained with its intent, and was asked without it. Give the intent.")
        if self.remembers and len(self._asked.last_action) != t.size:
            self._asked = PolicyInput(self.briefing, t.size)
        intents = None if intent is None else intent.reshape(t.size, *intent.shape[2:])
        inputs = self._coded(self._asked(obs.reshape(t.size, *obs.shape[2:]), intents, t.ravel()), len(t))
        with one_torch_thread(), torch.no_grad():
            by_run = self.networks.law.likeliest(self.networks.actor(inputs)).numpy(force=True)
        entries = by_run.shape[2]
        by_question = by_run.reshape(len(by_run), len(t), -1, entries).swapaxes(0, 1)
        answers = self._asked.last_action = self.briefing.arms.check(
            self._playable(by_question.reshape(t.size, entries)), t.size
        )
        return answers.reshape(*t.shape, *answers.shape[1:])

    def _coded(self, rows: Input, questions: int = 1) -> Tensor:
        """The rows of some questions, one after another, as the networks read them: `[run, row]`."""
        if isinstance(rows, dict):
            assert isinstance(self._space, spaces.Dict)
            rows = np.concatenate([rows[name].reshape(len(rows[name]), -1) for name in self._space], axis=1)
        else:
            rows = self.networks.actor.encode(rows)
        runs, own = self.briefing.runs, rows.shape[1:]
        by_run = rows.reshape(questions, runs, -1, *own).swapaxes(0, 1).reshape(runs, -1, *own)
        return torch.tensor(by_run, device=self.networks.actor.weights.device)

    def _playable(self, actions: Array) -> Array:
        """Actions `[row, entry]` as the problem takes them. Amounts are clipped, but are learned from as drawn."""
        bounds = self.briefing.arms.bounds
        return actions[:, 0] if bounds is None else np.clip(actions, *bounds)


def advantages_of(rewards: Array, ended: Array, values: Array, gamma: float, gae_lambda: float) -> Array:
    """Generalised advantage estimates `[step, row]` (Schulman et al., 2016). The `values` have one step more."""
    discounts = np.where(ended, 0, gamma)
    advantages = rewards + discounts * values[1:] - values[:-1]
    for step in reversed(range(len(rewards) - 1)):
        advantages[step] += gae_lambda * discounts[step] * advantages[step + 1]
    return np.asarray(advantages)

"""A search by policy gradients, for long episodes and continuous actions, where a return says little of one action.

It makes PPO's update on short stretches of rollouts. The other rollouts of a scenario meet the same noise, so their
mean advantage at a step is a baseline that takes that noise out (Mao et al., 2019, "Variance Reduction for
Reinforcement Learning in Input-Driven Environments").
"""

import math
import operator
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from woulda._base.arrays import Array
from woulda._base.threads import one_torch_thread
from woulda.agents.counterfactual.learners import Reader, Reading, VectorReader, input_width
from woulda.agents.counterfactual.practice import ModelRollouts, ScenarioSource
from woulda.agents.deep._actor_critic import ActorCritic, Rollout
from woulda.agents.deep._ppo_options import PolicyOptions, PpoOptions
from woulda.agents.deep._rollouts import advantages_of
from woulda.agents.deep.algorithms import default_gamma
from woulda.agents.protocol import BatchRng
from woulda.envs.briefing import Briefing
from woulda.envs.observations import unbounded_box
from woulda.envs.simulator.episodes import TRUNCATED

_UPDATE_STEPS = 4096  # in the model, for each update
_STRETCH = 32  # steps of a rollout
_MINIBATCH = 512
_LAMBDA = 0.9
_LOG_STD = -0.5  # at first, where the bounds are -1 and 1
_EPISODES = 256  # the latest real ones, that give a round its scenarios
_ROWS = 20_000  # the most steps in those
_FRESH = (
    0.75  # of the scenarios in a learned model keep only their start, lest the policy learn the real noise by heart
)
_FEWEST_PLAYING = 0.2  # of a run's rollouts. With fewer, it starts others.
_FADED = 0.05  # the discount of a step, at which it does so too
_MEMORY = 0.8  # of the size of the rewards, from one update to the next
_VALUES = 4  # about the size of a value, once the rewards are scaled


class AdvantageSearch:
    """An `Improver` that makes so many `updates` over a run. Its networks have two layers of `hidden` units."""

    def __init__(
        self,
        briefing: Briefing,
        rng: BatchRng,
        updates: int,
        draws: int,
        rollouts: int,
        hidden: int,
        rate: float,
        device: str,
    ) -> None:
        self.briefing = briefing
        self._rng = rng
        self._updates = updates
        self._draws = draws
        self._rollouts = rollouts
        self._gamma = default_gamma(briefing)
        length = briefing.horizon or briefing.time_limit or 1
        self._stretch = math.ceil(length / math.ceil(length / _STRETCH))
        self._scenarios = math.ceil(_UPDATE_STEPS / self._stretch / rollouts)
        self.wanted = max(_EPISODES, self._scenarios)
        self._reach = max(min(length, 1 / max(1 - self._gamma, 1e-9)) / _VALUES, 1)
        self._size: Array | None = None  # of each run's rewards
        self._generators = [rng.generator(run).spawn(1)[0] for run in range(briefing.runs)]
        layers = {"net_arch": [hidden, hidden], "activation_fn": "ReLU", "log_std_init": _LOG_STD}
        options = PpoOptions(
            learning_rate=partial(operator.mul, rate),
            n_steps=self._stretch,
            batch_size=_MINIBATCH,
            n_epochs=1,
            gamma=self._gamma,
            gae_lambda=_LAMBDA,
            clip_range=0.2,
            clip_range_vf=None,
            normalize_advantage=True,
            ent_coef=0.0,
            vf_coef=0.5,
            max_grad_norm=0.5,
            policy_kwargs=PolicyOptions.model_validate(layers),
            device=device,
        )
        bounds = briefing.arms.bounds
        actions = spaces.Discrete(len(briefing.arms)) if bounds is None else spaces.Box(-1, 1, bounds.shape[1:])
        inputs = unbounded_box(input_width(briefing, self.reader(1)))
        self.networks = ActorCritic(inputs, actions, self._generators, options)

    def reader(self, rows: int) -> Reader:
        """Before a horizon, values depend on the steps that are left."""
        read, horizon = VectorReader(self.briefing, rows), self.briefing.horizon
        return read if horizon in (None, 1) else partial(_with_step, read)

    def choose(self, inputs: Array, allowed: Array | None, rng: BatchRng | None) -> Array:
        law = self.networks.law
        with one_torch_thread(), torch.no_grad():
            outputs = self.networks.actor(self._by_run(inputs))
            return self._playable(law.likeliest(outputs) if rng is None else law.draw(outputs, rng))

    def improve(self, sources: Sequence[ScenarioSource], before: float, progress: float) -> None:
        due = range(math.ceil(before * self._updates), math.ceil(progress * self._updates))
        if not due:
            return
        for each in sources:
            each.prepare(self.wanted, _ROWS, self._draws)
        rollouts = ModelRollouts(sources, self._scenarios, self._rollouts, _FRESH * self.briefing.learns_model)
        reading = Reading(self.briefing, self, len(rollouts.run))
        with one_torch_thread():
            for update in due:
                rollout = self._play(rollouts, reading)
                if update == 0:  # The policy is still uniform, so this changes no action's probability by much.
                    for network in (self.networks.actor, self.networks.critic):
                        network.standardise(list(rollout.inputs.numpy(force=True)))
                with torch.enable_grad():
                    self.networks.learn(rollout, 1 - update / self._updates)

    def metrics(self) -> dict[str, Array]:
        return self.networks.reported

    @torch.no_grad()
    def _play(self, rollouts: ModelRollouts, reading: Reading) -> Rollout:
        """One stretch of the rollouts. Its steps are drawn to the same number in each run, from those that count."""
        networks, runs = self.networks, self.briefing.runs
        for run, playing in enumerate(self._by_run(rollouts.playing)):
            if playing.mean() < _FEWEST_PLAYING or self.briefing.discount ** rollouts.simulators[run].t.max() < _FADED:
                rollouts.renew(run)
        taken, outcomes = [], []
        for _ in range(self._stretch):
            seen = self._by_run(reading(*rollouts.seen()))
            outputs = networks.actor(seen)
            actions = networks.law.draw(outputs, self._rng)
            taken.append((outputs.new_tensor(seen), outputs, actions))
            reading.action = self._playable(actions)
            outcomes.append((rollouts.playing, *rollouts.step(reading.action)))
        inputs, outputs, actions = (torch.cat(field, dim=1) for field in zip(*taken, strict=True))
        counts, rewards, ended = map(np.array, zip(*outcomes, strict=True))
        last = inputs.new_tensor(self._by_run(reading(*rollouts.seen())))
        values = networks.values(torch.cat([inputs, last], dim=1)).numpy(force=True)
        values = values.reshape(runs, -1, rollouts.lanes).swapaxes(0, 1).reshape(self._stretch + 1, -1)

        # A truncated episode would have gone on, from about where it was.
        rewards = self._scaled(rewards * counts, counts) + self._gamma * values[:-1] * (ended == TRUNCATED)
        advantages = advantages_of(rewards, ended != 0, values, self._gamma, _LAMBDA)
        shared = of_other_rollouts(advantages, counts, self._rollouts)
        fields = [inputs, actions, networks.law.log_probs(outputs, actions)]
        fields += [inputs.new_tensor(self._in_turn(each)) for each in (values[:-1] + shared, advantages - shared)]
        own = zip(self._generators, self._in_turn(counts), strict=True)
        rows = np.array([np.resize(rng.permutation(np.flatnonzero(each)), len(each)) for rng, each in own])
        return Rollout(*(field[np.arange(runs)[:, None], rows] for field in fields))

    def _scaled(self, rewards: Array, counts: Array) -> Array:
        """Rewards in a unit of each run's own, in which its values are near 1."""
        size = np.sqrt(self._in_turn(rewards**2).sum(axis=1) / self._in_turn(counts).sum(axis=1))
        self._size = size if self._size is None else _MEMORY * self._size + (1 - _MEMORY) * size
        unit = np.where(self._size > 0, self._size, 1) * self._reach
        return np.asarray(rewards / unit.repeat(rewards.shape[1] // len(unit)))

    def _by_run(self, rows: Array) -> Array:
        return rows.reshape(self.briefing.runs, -1, *rows.shape[1:])

    def _in_turn(self, steps: Array) -> Array:
        """`[step, row]` as `[run, step and lane]`."""
        return steps.reshape(len(steps), self.briefing.runs, -1).swapaxes(0, 1).reshape(self.briefing.runs, -1)

    def _playable(self, actions: Tensor) -> Array:
        """Amounts are clipped, and stretched from -1 and 1 to their bounds. They are learned from as drawn."""
        entries, arms = actions.flatten(0, 1).numpy(force=True), self.briefing.arms
        if arms.bounds is None:
            return entries[:, 0]
        low, high = arms.bounds
        return arms.check(low + (entries.clip(-1, 1) + 1) / 2 * (high - low), len(entries))


def _with_step(read: Reader, obs: Array, intent: Array | None, action: Array, t: Array) -> Array:
    return np.hstack([read(obs, intent, action, t), t[:, None]], dtype="f4")


def of_other_rollouts(advantages: Array, counts: Array, rollouts: int) -> Array:
    """For each `[step, row]`, the mean advantage of the other rollouts of its scenario. Those that ended have none.

    It does not depend on the row's own actions, so taking it off adds no bias.

    >>> of_other_rollouts(np.array([[1.0, 3.0, 8.0]]), np.array([[True, True, False]]), 3).tolist()
    [[1.5, 0.5, 2.0]]
    """
    own = np.where(counts, advantages, 0).reshape(-1, rollouts)
    return np.asarray((own.sum(axis=1, keepdims=True) - own) / (rollouts - 1)).reshape(advantages.shape)

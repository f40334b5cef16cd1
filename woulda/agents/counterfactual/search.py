"""Policy search in a granted model, by return-weighted regression.

Buesing et al. (2018), "Woulda, Coulda, Shoulda: Counterfactually-Guided Policy Search". Its three searches differ only
in how much of each real episode their scenarios are conditioned on.
"""

import math
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda.agents.counterfactual.granted import require_model
from woulda.agents.counterfactual.policies import Learner, Table
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import EpisodeBuffer
from woulda.envs.replay.history import History
from woulda.envs.scenarios import STREAM, abduct_where_possible, repeated
from woulda.envs.simulator import Options
from woulda.envs.simulator.compiled import CompiledSimulator
from woulda.envs.step import Step
from woulda.errors import import_extra
from woulda.scm_core.language.evaluator import cut_points
from woulda.scm_core.language.expression import previous

Count = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]

MAX_ROLLOUTS = 100_000  # in one round
_NEGLIGIBLE = 0.02  # of a scenario's weight
_SCENARIOS, _MOST_DRAWS = 10_000, 16  # The default number of draws gives about so many in a run.
_ROUNDS = 50  # that the default number of episodes leaves room for


class _Visit(NamedTuple):
    """One step of the lanes whose episodes have not ended."""

    inputs: Array
    actions: Array
    lanes: Array


class Search:
    """Counterfactually-guided policy search: improve a policy in the granted model, on the luck of its real episodes.

    After every few real `episodes`, each gives `draws` scenarios from its posterior, each played `rollouts` times by a
    planner: the policy, mixed with the problem's expert if it has one, whose share falls as exp(-`fading` * progress).
    The policy is then fitted to the rollouts. With `weights = "scenario"` they count by exp(return / `temperature`)
    times policy / planner, normalised within each scenario; with "batch", by the first factor, normalised over all.

    `policy` is a "table", or a "network" of `hidden` units, which needs the deep extra and is the default where
    observations are not finite. `rate` is its step size. An episode that the model calls impossible gives scenarios
    from the prior. Buesing et al. (2018).
    """

    observations: int | None = None  # of each real episode, that its scenario is conditioned on

    def __init__(
        self,
        briefing: Briefing,
        dice: Dice,
        episodes: Count | None = None,
        draws: Annotated[int, Field(ge=1, le=64)] | None = None,
        rollouts: Annotated[int, Field(ge=2, le=256)] = 4,
        weights: Literal["scenario", "batch"] = "scenario",
        temperature: Positive = 1.0,
        fading: Annotated[float, Field(ge=0)] = 2.0,
        policy: Literal["table", "network"] | None = None,
        hidden: Count = 128,
        rate: Annotated[float, Field(gt=0, le=1)] | None = None,
    ) -> None:
        self.briefing, self.model = briefing, require_model(briefing)
        self.length = briefing.horizon or briefing.time_limit or 0
        require(len(briefing.arms), "a finite set of actions. List the action's values, or use 'sac'")
        require(self.length, "episodes that surely end. Give the problem a horizon or a time limit")
        self.rng, self.seed = dice.generator(0), int(dice.key)
        self.run = int(dice.runs[0])
        self.copies = episodes or min(max(briefing.steps // self.length // _ROUNDS, 4), 256)
        self.rollouts, self.weights, self.temperature, self.fading = rollouts, weights, temperature, fading
        self.policy = self._learner(
            policy or ("table" if briefing.contexts and not briefing.features else "network"), hidden, rate
        )
        room = MAX_ROLLOUTS // (self.copies * rollouts)
        self.draws = draws or max(min(round(_SCENARIOS * self.length / briefing.steps), _MOST_DRAWS, room), 1)
        require(self.draws <= room, f"episodes times draws times rollouts of at most {MAX_ROLLOUTS:,}. Lower one")
        self.remembers = briefing.features is not None
        self.real_steps = self.model_steps = self._episodes = 0
        self._playing, self._judged = _Reading(self.policy, self.copies), _Reading(self.policy, self.copies)
        self._buffer = EpisodeBuffer(self.copies)

    def act(self, obs: Array, intent: Array | None, t: Array) -> Array:
        self._playing.action = self._drawn(self.policy.chances(self._playing(obs, intent, t)))
        return self._playing.action

    def recommend(self, obs: Array, intent: Array | None, t: Array) -> Array:
        if len(t) != len(self._judged.action):
            self._judged = _Reading(self.policy, len(t))
        self._judged.action = self.policy.chances(self._judged(obs, intent, t)).argmax(axis=1)
        return np.asarray(self._judged.action)

    def update(self, step: Step) -> None:
        self.real_steps += self.copies
        self._buffer.add(step)
        if len(self._buffer) >= self.copies:
            history = History.of(self.model, self._buffer.read())
            self._improve(history.take(np.repeat(np.arange(len(history)), self.draws)))

    def _learner(self, kind: str, hidden: int, rate: float | None) -> Learner:
        if kind == "table":
            return Table(self.briefing, rate or 0.5)
        import_extra("torch", "deep", "A policy network")
        from woulda.agents.counterfactual._network import Network

        return Network(self.briefing, rate or 0.004, hidden, self.rng)

    def _drawn(self, chances: Array) -> Array:
        return np.asarray((self.rng.random((len(chances), 1)) >= cut_points(chances)).sum(axis=1))

    def _improve(self, history: History) -> None:
        progress = min(self.real_steps / self.briefing.steps, 1)
        visits, returns, log_ratios = self._plan(self._simulator(history), math.exp(-self.fading * progress))
        scores = returns / self.temperature
        scores = (scores + log_ratios).reshape(-1, self.rollouts) if self.weights == "scenario" else scores[None]
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights = (weights / weights.sum(axis=1, keepdims=True) * len(history) / len(weights)).ravel()
        kept = [[each[weights[visit.lanes] > _NEGLIGIBLE] for each in visit] for visit in visits]
        inputs, actions, lanes = map(np.concatenate, zip(*kept, strict=True))
        self.policy.fit(inputs, actions, weights[lanes], progress)

    def _simulator(self, history: History) -> CompiledSimulator:
        """The model, about to play each scenario `rollouts` times."""
        model, numbers = self.model, self._episodes + np.arange(len(history))
        self._episodes += len(history)
        scenario = None
        if self.observations != 0:
            evidence = history if self.observations is None else history.head(self.observations - 1)
            scenario = repeated(abduct_where_possible(model, evidence, self.run, self.seed, numbers), self.rollouts)
        state = tuple(map(previous, model.scm.carried)) if model.hooks.expert else ()
        episodes = np.repeat(numbers, self.rollouts)
        options = Options(STREAM, episodes, self.briefing.intent, feedback=False, record=state, scenario=scenario)
        return model.simulate(np.full(len(episodes), self.run), self.seed, options)

    def _plan(self, simulator: CompiledSimulator, share: float) -> tuple[list[_Visit], Array, Array]:
        """Play the planner. Returns its steps, and each lane's return and log of policy / planner."""
        model, alive = self.model, np.arange(simulator.size)

        def state() -> dict[str, Array]:
            return {name: simulator.peek(previous(name)) for name in model.scm.carried}

        expert = model.hooks.expert(state()) if model.hooks.expert else None
        reading, (returns, log_ratios), visits = _Reading(self.policy, len(alive)), np.zeros((2, len(alive))), []
        for t in range(self.length):
            inputs = reading(simulator.obs, simulator.intent, simulator.t)[alive]
            own = self.policy.chances(inputs)
            planner = (1 - share) * own + share * expert(state())[alive] if expert else own
            reading.action[alive] = actions = self._drawn(planner)
            chosen = np.arange(len(alive)), actions
            log_ratios[alive] += np.log(np.maximum(own[chosen], 1e-30) / planner[chosen])
            visits.append(_Visit(inputs, actions, alive))
            step = simulator.step_checked(reading.action)
            returns[alive] += step.reward[alive] * model.discount**t
            self.model_steps += len(alive)
            alive = alive[~(step.terminated | step.truncated)[alive]]
            if not len(alive):
                break
        return visits, returns, log_ratios


class _Reading:
    """A policy's inputs for some rows, whose last `action` is kept here."""

    def __init__(self, policy: Learner, rows: int) -> None:
        self.read = policy.reader(rows)
        self.action: Array = np.zeros(rows, np.int32)

    def __call__(self, obs: Array, intent: Array | None, t: Array) -> Array:
        return self.read(obs, intent, self.action, t)


class FromFirstObservation(Search):
    """`cf-gps`, with scenarios that fit only each real episode's first observation, as in guided policy search."""

    observations = 1


class FromPrior(Search):
    """Model-based policy search: `cf-gps` with scenarios from the model's prior. Real episodes only set its pace."""

    observations = 0


for _name, _search in {"cf-gps": Search, "gps-like": FromFirstObservation, "mb-ps": FromPrior}.items():
    agent(_name, batch=1, feedback=True, model=True)(_search)

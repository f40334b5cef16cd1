"""Policies from a granted model: by search with return-weighted regression, and as a baseline by direct planning.

Buesing et al. (2018), "Woulda, Coulda, Shoulda: Counterfactually-Guided Policy Search". Its three searches differ only
in how much of each real episode their scenarios are conditioned on.
"""

import functools
import math
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda._base.limits import MAX_OBJECTS
from woulda.agents.base import BaseAgent, FirstEpisodes, allowed_arms, interact
from woulda.agents.briefed import count_stages, granted_model
from woulda.agents.counterfactual.learners import PolicyLearner, TableLearner
from woulda.agents.counterfactual.regret import matched
from woulda.agents.kernel_agent import KernelAgent, Turn, ignore
from woulda.agents.protocol import BatchRng, require, require_numbered, require_seen_mask
from woulda.agents.registry import agent
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import EpisodeBuffer
from woulda.envs.observations import InformationSets
from woulda.envs.problem import Problem
from woulda.envs.replay.history import History
from woulda.envs.scenarios import STREAM, abduct_where_possible, repeated
from woulda.envs.simulator import Options
from woulda.envs.simulator.compiled import CompiledSimulator
from woulda.envs.situations import Seen
from woulda.envs.step import Step
from woulda.errors import WouldaError, import_extra
from woulda.scm_core.language.evaluator import cut_points
from woulda.scm_core.language.expression import previous

Count = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]

_NEGLIGIBLE = 0.02  # of a scenario's weight
_SCENARIOS = 10_000  # The default number of draws gives about so many in a run,
_DRAWS = 16  # but is at most this.
_ROUNDS = 50  # that the default number of episodes leaves room for

_searches = functools.partial(
    agent, batch=1, feedback=True, logs=True, model=None, learns="unless granted", waits=True, masks=True
)


class _Visit(NamedTuple):
    """One step of the lanes whose episodes have not ended."""

    inputs: Array
    actions: Array
    lanes: Array

    def of_lanes(self, wanted: Array) -> "_Visit":
        rows = wanted[self.lanes]
        return _Visit(self.inputs[rows], self.actions[rows], self.lanes[rows])


@_searches("cf-gps")
class GuidedSearch(BaseAgent):
    """Counterfactually-guided policy search: improve a policy in the granted model, on the noise of its real episodes.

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
        rng: BatchRng,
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
        super().__init__(briefing)
        self.model = granted_model(briefing)
        self.length = briefing.horizon or briefing.time_limit or 0
        require_numbered(briefing, "List the action's values, or use 'sac'")
        require(self.length, "episodes that surely end. Give the problem a horizon or a time limit")
        self.rng = rng.generator(0)
        self.seed = int(rng.key)
        self.run = int(rng.runs[0])
        self.copies = episodes or min(max(briefing.steps // self.length // _ROUNDS, 4), 256)
        self.rollouts = rollouts
        self.weights = weights
        self.temperature = temperature
        self.fading = fading
        kind = policy or ("table" if briefing.contexts and not briefing.features else "network")
        self.learner = self._learner(kind, hidden, rate)
        room = MAX_OBJECTS // (self.copies * rollouts)
        self.draws = draws or max(min(round(_SCENARIOS * self.length / briefing.steps), _DRAWS, room), 1)
        require(self.draws <= room, f"episodes times draws times rollouts of at most {MAX_OBJECTS:,}. Lower one")
        self.remembers = briefing.features is not None
        self.real_steps = 0
        self._model_steps = 0
        self._episodes = 0
        self._playing = _Reading(self.learner, self.copies)
        self._judged = _Reading(self.learner, self.copies)
        self._buffer = EpisodeBuffer(self.copies)

    @property
    def model_steps(self) -> int:
        return self._model_steps

    def act(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        probabilities = self.learner.probabilities(self._playing(obs, intent, t))
        self._playing.action = _drawn(_within(probabilities, allowed_arms(self.briefing, obs, mask)), self.rng)
        return self._playing.action

    def recommend(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        if len(t) != len(self._judged.action):
            self._judged = _Reading(self.learner, len(t))
        probabilities = self.learner.probabilities(self._judged(obs, intent, t))
        self._judged.action = _within(probabilities, allowed_arms(self.briefing, obs, mask)).argmax(axis=1)
        return np.asarray(self._judged.action)

    def update(self, step: Step) -> None:
        self.real_steps += self.copies
        self._buffer.add(step)
        if len(self._buffer) >= self.copies:
            history = History.of(self.model, self._buffer.read())
            self._improve(history.take(np.repeat(np.arange(len(history)), self.draws)))

    def _learner(self, kind: str, hidden: int, rate: float | None) -> PolicyLearner:
        if kind == "table":
            return TableLearner(self.briefing, rate or 0.5)
        import_extra("torch", "deep", "A policy network")
        from woulda.agents.counterfactual._network import NetworkLearner

        return NetworkLearner(self.briefing, rate or 0.004, hidden, self.rng)

    def _improve(self, history: History) -> None:
        progress = min(self.real_steps / self.briefing.steps, 1)
        simulator = self._simulator(history)
        rollouts = FirstEpisodes(simulator, episodes=1, steps=self.length)
        planner = _ExpertMixture(self, simulator, rollouts, math.exp(-self.fading * progress))
        interact(rollouts, planner.act)
        scores = rollouts.returns / self.temperature
        if self.weights == "scenario":
            scores = (scores + planner.log_ratios).reshape(-1, self.rollouts)
        else:
            scores = scores[None]
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights = (weights / weights.sum(axis=1, keepdims=True) * len(history) / len(weights)).ravel()
        self._model_steps += sum(len(visit.lanes) for visit in planner.visits)
        kept = [visit.of_lanes(weights > _NEGLIGIBLE) for visit in planner.visits]
        self.learner.fit(
            inputs=np.concatenate([visit.inputs for visit in kept]),
            actions=np.concatenate([visit.actions for visit in kept]),
            weights=np.concatenate([weights[visit.lanes] for visit in kept]),
            progress=progress,
        )

    def _simulator(self, history: History) -> CompiledSimulator:
        """The model, about to play each scenario `rollouts` times."""
        model = self.model
        numbers = self._episodes + np.arange(len(history))
        self._episodes += len(history)
        scenario = None
        if self.observations != 0:
            evidence = history if self.observations is None else history.head(self.observations - 1)
            scenario = repeated(abduct_where_possible(model, evidence, self.run, self.seed, numbers), self.rollouts)
        state = tuple(map(previous, model.scm.carried)) if model.hooks.expert else ()
        episodes = np.repeat(numbers, self.rollouts)
        options = Options(STREAM, episodes, self.briefing.intent, feedback=False, record=state, scenario=scenario)
        return model.simulate(np.full(len(episodes), self.run), self.seed, options)


class _ExpertMixture:
    """The planner of some rollouts: a search's policy, mixed with a `share` of the model's expert if it has one.

    It keeps its `visits`, and for each lane the log of policy / planner.
    """

    def __init__(
        self, search: GuidedSearch, simulator: CompiledSimulator, rollouts: FirstEpisodes, share: float
    ) -> None:
        self.visits: list[_Visit] = []
        self.log_ratios = np.zeros(simulator.size)
        self._search = search
        self._simulator = simulator
        self._rollouts = rollouts
        self._share = share
        self._reading = _Reading(search.learner, simulator.size)
        make_expert = search.model.hooks.expert
        self._expert = make_expert(self._state()) if make_expert else None

    def act(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        lanes = np.flatnonzero(self._rollouts.playing)
        inputs = self._reading(obs, intent, t)[lanes]
        allowed = None if mask is None else mask[lanes]
        own = _within(self._search.learner.probabilities(inputs), allowed)
        mixed = own
        if self._expert:
            mixed = (1 - self._share) * own + self._share * _within(self._expert(self._state())[lanes], allowed)
        actions = _drawn(mixed, self._search.rng)
        chosen = np.arange(len(lanes)), actions
        self.log_ratios[lanes] += np.log(np.maximum(own[chosen], 1e-30) / mixed[chosen])
        self.visits.append(_Visit(inputs, actions, lanes))
        if mask is not None:  # The lanes that have ended play on too.
            self._reading.action = mask.argmax(axis=1)
        self._reading.action[lanes] = actions
        return self._reading.action

    def _state(self) -> dict[str, Array]:
        return {name: self._simulator.peek(previous(name)) for name in self._search.model.scm.carried}


def _within(probabilities: Array, allowed: Array | None) -> Array:
    """The probabilities given that an arm is allowed. Where none of those has any, they are equal."""
    return probabilities if allowed is None else matched(probabilities, allowed)


def _drawn(probabilities: Array, rng: np.random.Generator) -> Array:
    return np.asarray((rng.random((len(probabilities), 1)) >= cut_points(probabilities)).sum(axis=1))


class _Reading:
    """A learner's inputs for some rows, whose last `action` is kept here."""

    def __init__(self, learner: PolicyLearner, rows: int) -> None:
        self.read = learner.reader(rows)
        self.action: Array = np.zeros(rows, np.int32)

    def __call__(self, obs: Array, intent: Array | None, t: Array) -> Array:
        return self.read(obs, intent, self.action, t)


@_searches("gps-like")
class FromFirstObservation(GuidedSearch):
    """`cf-gps`, with scenarios that fit only each real episode's first observation, as in guided policy search."""

    observations = 1


@_searches("mb-ps")
class FromPrior(GuidedSearch):
    """Model-based policy search: `cf-gps` with scenarios from the model's prior. Real episodes only set its pace."""

    observations = 0


@agent("model-planning", tabular=False, intent=None, model=True, waits=True, masks=True)
def model_planning(briefing: Briefing, rng: BatchRng) -> KernelAgent:
    """Follow the granted model's best policy from the first step, and never learn. It is as wrong as the model."""
    from woulda.envs.truth.tables import NoTablesError

    require_seen_mask(briefing)
    stages = count_stages(briefing)
    model = granted_model(briefing)
    try:
        best = _best_regime(briefing, model) if model.roles.decisions else _best_by_step(briefing, model, stages)
    except NoTablesError as error:
        raise WouldaError(f"It needs a model that it can solve exactly. {error}") from None
    if briefing.allowed is not None:  # In a model, an arm that is ruled out does what the first allowed one does.
        allowed = briefing.allowed.repeat(briefing.intents, axis=0)
        best = np.where(allowed[np.arange(briefing.contexts), best], best, allowed.argmax(axis=1))
    arms = np.arange(len(briefing.arms))
    return KernelAgent(
        briefing, rng, best.astype(np.int32), _follow, ignore, lambda at, t: best[t % stages, at, None] == arms
    )


def _best_by_step(briefing: Briefing, model: Problem, stages: int) -> Array:
    """The best action of each `[stage, context]`, by dynamic programming."""
    from woulda.envs.truth import dynamic

    tables = model.tables
    situations = tables.aware if briefing.intent else tables.blind
    require(len(np.unique(situations.looks)) == len(situations.looks), "a model with no hidden state. Use 'cf-gps'")
    require(briefing.horizon or "t" not in tables.states, "a horizon, since the model reads t. Give the problem one")
    q = dynamic.plan(situations.mdp, stages, stages, None) if briefing.horizon else dynamic.solve(situations.mdp)[None]
    context = briefing.context(situations.obs, situations.intent)
    best = np.zeros((stages, briefing.contexts), np.int32)
    for t in range(stages):
        rows = situations.codes["t"] == t if "t" in tables.states else slice(None)
        best[t, context[rows]] = q[min(t, len(q) - 1), rows].argmax(axis=1)
    return best


def _best_regime(briefing: Briefing, model: Problem) -> Array:
    """The same for several decisions, which need only one stage."""
    observations = model.observations
    assert isinstance(observations, InformationSets)
    policy = model.optimum.policy_with_intent if briefing.intent else model.optimum.policy
    obs, intent = np.divmod(np.arange(briefing.contexts, dtype=np.int32), briefing.intents)
    seen = Seen(model.arms, observations, obs, intent, observations.stage_of(obs))
    return np.asarray(policy.probabilities(seen).argmax(axis=1)[None])


@inplace_kernel
def _follow(best: Array, turn: Turn) -> None:
    for run in range(len(turn.action)):
        turn.action[run] = best[min(turn.t[run], len(best) - 1), turn.context[run]]

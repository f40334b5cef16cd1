"""Policies from a model: by a search on the noise of real episodes, and as a baseline by direct planning.

Buesing et al. (2018), "Woulda, Coulda, Shoulda: Counterfactually-Guided Policy Search". Its three searches differ only
in how much of each real episode their scenarios are conditioned on.
"""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda._base.limits import MAX_OBJECTS
from woulda.agents.base import allowed_arms
from woulda.agents.briefed import count_stages, granted_model
from woulda.agents.checked import CheckedAgent
from woulda.agents.counterfactual.learners import Improver, PolicyLearner, Reading, RegretLearner, TableLearner
from woulda.agents.counterfactual.practice import ScenarioSource, of_run
from woulda.agents.counterfactual.weighting import ReturnWeighting
from woulda.agents.kernel_agent import KernelAgent, Turn, ignore
from woulda.agents.networks.options import Device
from woulda.agents.protocol import BatchRng, require, require_numbered, require_seen_mask
from woulda.agents.registry import agent
from woulda.agents.state import restorable
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import EpisodeBuffer
from woulda.envs.observations import InformationSets
from woulda.envs.problem import Problem
from woulda.envs.situations import Seen
from woulda.envs.step import Step
from woulda.errors import WouldaError, import_extra

Count = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]

_SCENARIOS = 20_000  # The default number of draws gives about so many in a run,
_DRAWS = 16  # but is at most this.
_ROUNDS = 50  # that the default number of episodes leaves room for
_GRADIENT_ROUNDS = 12  # likewise, where each makes many updates. Long episodes are cut into so many too.
_SHORTEST_ROUND = 100  # steps of each copy, unless its episodes are shorter
_STEPS_AN_UPDATE = 25  # real ones, by default,
_UPDATES = 200  # until there are so many,
_MOST_STEPS_AN_UPDATE = 1000  # and then these.

_searches = functools.partial(
    agent, batch=8, feedback=True, logs=True, model=None, learns="unless granted", waits=True, masks=True
)


@restorable(skipped="_judged", of_the_run="_playing _buffer")
@_searches("cf-gps")
class GuidedSearch(CheckedAgent):
    """Counterfactually-guided policy search: improve a policy in a model, on the noise of its real episodes.

    Unless it is granted a model, it fits one to its own episodes and its logs, and again as they grow. It plays some
    real `episodes` side by side. In each round the latest give `draws` scenarios each, from their posteriors, and each
    scenario is played `rollouts` times. An episode that the model calls impossible gives scenarios from the prior.

    With `weights = "mean"`, the default for a table or a mask, an action counts by how much more its rollout went on
    to earn than the others of its scenario. With "advantage", the default for any other network with no expert, it
    makes so many `updates` of PPO in the model, and takes continuous actions too. Both seek the best expected return.

    The paper's weights favour the action that wins most often. With "scenario", the default for a network with an
    expert or where a `temperature` is given, rollouts count by exp(return / `temperature`) times policy / planner,
    normalised within each scenario; with "batch", by the first factor, normalised over all. The planner is the policy,
    mixed with the problem's expert if it has one, whose share falls as exp(-`fading` * progress).

    `policy` is a "table", or a "network" of `hidden` units on torch's `device`, which needs the deep extra and is the
    default where observations or actions are not finite. `rate` is its step size. Buesing et al. (2018).
    """

    observations: int | None = None  # of each real episode, that its scenario is conditioned on

    def __init__(
        self,
        briefing: Briefing,
        rng: BatchRng,
        episodes: Count | None = None,
        draws: Annotated[int, Field(ge=1, le=64)] | None = None,
        rollouts: Annotated[int, Field(ge=2, le=256)] | None = None,
        weights: Literal["mean", "scenario", "batch", "advantage"] | None = None,
        temperature: Positive | None = None,
        fading: Annotated[float, Field(ge=0)] = 2.0,
        updates: Annotated[int, Field(ge=1, le=MAX_OBJECTS)] | None = None,
        policy: Literal["table", "network"] | None = None,
        hidden: Count | None = None,
        rate: Annotated[float, Field(gt=0, le=1)] | None = None,
        device: Device = "cpu",
    ) -> None:
        super().__init__(briefing)
        steps, length = briefing.steps, briefing.horizon or briefing.time_limit or 0
        require(length, "episodes that surely end. Give the problem a horizon or a time limit")
        learner = None
        if briefing.learns_model:
            from woulda.agents.counterfactual._learned import ModelLearner  # It loads polars.

            learner = ModelLearner(briefing)
        self.sources = [ScenarioSource(briefing, rng, run, learner, self.observations) for run in range(briefing.runs)]
        is_finite = briefing.contexts and len(briefing.arms) and not briefing.features
        is_table = policy == "table" or (policy is None and is_finite and weights != "advantage")
        has_expert = briefing.model is not None and briefing.model.hooks.expert is not None
        if weights is None and (temperature or (has_expert and not is_table)):
            weights = "scenario"
        weights = weights or ("mean" if is_table or briefing.masked else "advantage")
        require(
            temperature is None or weights in ("scenario", "batch"),
            "weights = 'scenario' or 'batch' to use a `temperature`. Set one, or remove the option",
        )
        if not is_table:
            import_extra("torch", "deep", "A policy network")
        self.improver: Improver
        if weights == "advantage":
            from woulda.agents.counterfactual._advantages import AdvantageSearch

            require(not is_table, "a network for weights = 'advantage'. Remove one of policy and weights")
            require(not briefing.masked, "every action to be allowed for weights = 'advantage'. Use 'mean'")
            self.copies = episodes or min(max(steps // length // _GRADIENT_ROUNDS, 1), 256)
            updates = updates or max(min(math.ceil(steps / _STEPS_AN_UPDATE), _UPDATES), steps // _MOST_STEPS_AN_UPDATE)
            self.improver = AdvantageSearch(
                briefing, rng, updates, draws or 1, rollouts or 2, hidden or 32, rate or 0.005, device
            )
        else:
            require_numbered(briefing, "Remove the options policy, weights and temperature")
            require(updates is None, "weights = 'advantage' to make `updates`. Set that, or remove the option")
            self.copies = episodes or min(max(steps // length // _ROUNDS, 4), 256)
            rollouts = rollouts or 4
            room = MAX_OBJECTS // (self.copies * rollouts)
            draws = draws or max(min(round(_SCENARIOS * length / steps), _DRAWS, room), 1)
            require(draws <= room, f"episodes times draws times rollouts of at most {MAX_OBJECTS:,}. Lower one")
            scenarios = self.copies * draws
            fitted: PolicyLearner
            if is_table:
                fitted = RegretLearner(briefing, rate) if weights == "mean" else TableLearner(briefing, rate or 0.5)
            else:
                from woulda.agents.counterfactual._network import NetworkLearner

                fitted = NetworkLearner(
                    briefing, rng, rate or 0.004, hidden or 128, device, scenarios * length, weights == "mean"
                )
            self.improver = ReturnWeighting(
                briefing, rng, fitted, scenarios, rollouts, weights, temperature or 1.0, fading
            )
        self.remembers = briefing.features is not None
        self.answers_at_once = not self.remembers
        self.real_steps = 0
        self._rng = rng
        self._period = min(length, max(steps // self.copies // _GRADIENT_ROUNDS, _SHORTEST_ROUND))
        self._used = 0.0  # the share of the steps, at the last round
        self._playing = Reading(briefing, self.improver, briefing.runs * self.copies)
        self._judged = Reading(briefing, self.improver, briefing.runs * self.copies)
        self._buffer = EpisodeBuffer(briefing.runs * self.copies)

    @property
    def model_steps(self) -> Array:
        return np.array([each.model_steps for each in self.sources])

    @property
    def models(self) -> list[Problem | None]:
        """The model of each run. A learned one is None until the first round."""
        return [each.model for each in self.sources]

    def act(self, obs: Any, intent: Any, t: Any = None, mask: Any = None) -> Array:
        """Each row's action. Every run has as many rows as the next, side by side."""
        return self.act_checked(*self._rows(obs, intent, t, mask))

    def recommend(self, obs: Any, intent: Any, t: Any = None, mask: Any = None) -> Array:
        """Each row's best guess. The rows are those of `act`, or else `[question, run]`."""
        if getattr(t, "ndim", 0) > 1:
            return super().recommend(obs, intent, t, mask)
        return self._best(*self._rows(obs, intent, t, mask))

    def update(self, step: Step) -> None:
        """Learn from one step of each copy of each run."""
        rows = self.briefing.runs * self.copies
        if not isinstance(step, Step) or np.shape(step.t) != (rows,):
            raise WouldaError(f"update takes a woulda.Step with {rows} rows, one for each episode under way.")
        self.update_checked(step)

    @property
    def played(self) -> int:
        return self.real_steps

    def begin_run(self) -> None:
        """The clock is put forward to the start of a round."""
        self.real_steps += -self.real_steps % (self._period * self.copies)

    def metrics(self) -> Mapping[str, Any]:
        return self.improver.metrics()

    def stand_in(self) -> "GuidedSearch":
        other = copy.copy(self)
        other._judged = Reading(self.briefing, self.improver, self.briefing.runs * self.copies)
        return other

    def _rows(self, obs: Any, intent: Any, t: Any, mask: Any) -> tuple[Array, Array | None, Array, Array | None]:
        t, runs = self._step(t), self.briefing.runs
        count = len(t) if isinstance(t, list | tuple) else np.size(t)
        shape = (count if count and count % runs == 0 else runs,)
        return *self._situation(obs, intent, t, shape), self._mask(mask, shape)

    def act_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        if len(t) != len(self._playing.action):
            self._playing = Reading(self.briefing, self.improver, len(t))
        allowed = allowed_arms(self.briefing, obs, mask)
        self._playing.action = self.improver.choose(self._playing(obs, intent, t), allowed, self._rng)
        return self._playing.action

    def _best(self, obs: Array, intent: Array | None, t: Array, mask: Array | None) -> Array:
        if len(t) != len(self._judged.action):
            self._judged = Reading(self.briefing, self.improver, len(t))
        allowed = allowed_arms(self.briefing, obs, mask)
        self._judged.action = self.improver.choose(self._judged(obs, intent, t), allowed, None)
        return self._judged.action

    def recommend_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        return self.recommend_each(obs, intent, t, mask)

    def recommend_each(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        if self.remembers:
            return super().recommend_each(obs, intent, t, mask)

        def abreast(given: Array) -> Array:
            return given.swapaxes(0, 1).reshape(t.size, *given.shape[2:])

        intended, allowed = (None if each is None else abreast(each) for each in (intent, mask))
        answers = self._best(abreast(obs), intended, abreast(t), allowed)
        return answers.reshape(*t.T.shape, *answers.shape[1:]).swapaxes(0, 1)

    def update_checked(self, step: Step) -> None:
        """Rounds go by the clock, so that they fall at the same steps in every run."""
        self.real_steps += self.copies
        self._buffer.add(step)
        used = min(self.real_steps / self.briefing.steps, 1)
        if self.real_steps % (self._period * self.copies) and not self._used < used == 1:
            return
        ended = self._buffer.read() if len(self._buffer) else None
        if self.briefing.arms.stages:  # Only whole episodes are evidence about several decisions.
            if ended is None:
                return
            ended = ended.take(np.flatnonzero(ended.lengths == self.briefing.horizon))
        under_way = None if self.briefing.arms.stages else self._buffer.under_way()
        for run, each in enumerate(self.sources):
            each.keep(of_run(ended, run, self.copies), of_run(under_way, run, self.copies), self.improver.wanted)
        self.improver.improve(self.sources, self._used, used)
        self._used = used


@_searches("gps-like")
class FromFirstObservation(GuidedSearch):
    """`cf-gps`, with scenarios that fit only each real episode's first observation, as in guided policy search."""

    observations = 1


@_searches("mb-ps")
class FromPrior(GuidedSearch):
    """Model-based policy search: `cf-gps` with scenarios from the model's prior. Real episodes only fit the model."""

    observations = 0


@agent("model-planning", improves=False, tabular=False, intent=None, model=True, waits=True, masks=True)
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
    from woulda.envs.truth.base import near_best

    tables = model.tables
    situations = tables.aware if briefing.intent else tables.blind
    require(len(np.unique(situations.looks)) == len(situations.looks), "a model with no hidden state. Use 'cf-gps'")
    require(briefing.horizon or "t" not in tables.states, "a horizon, since the model reads t. Give the problem one")
    q = dynamic.plan(situations.mdp, stages, stages, None) if briefing.horizon else dynamic.solve(situations.mdp)[None]
    if not briefing.horizon and briefing.discount == 1:  # Dawdling for ever can tie with arriving.
        q = np.where(near_best(q[0]), dynamic.solve(situations.mdp._replace(discount=1 - 1e-6)), -np.inf)[None]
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

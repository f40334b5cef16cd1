"""Bayesian optimisation of continuous interventions, with and without the causal graph."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda.agents.briefed import considered_sets, refuse_blank_graph
from woulda.agents.checked import CheckedAgent
from woulda.agents.protocol import BatchRng, require, require_room
from woulda.agents.registry import agent
from woulda.envs.briefing import Briefing
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.scm_core.language.labels import is_text

_NUMBERS_A_SET = 4 * 1024**2  # a prior covariance of its candidates, in each run of a batch
_OBSERVED_ROWS = 150  # rows behind a prior, as in the paper

Trials = Annotated[int, Field(ge=1, le=500)]


@agent("cbo", batch=4, observe=False, feedback=True, logs=True)
def cbo(
    briefing: Briefing,
    rng: BatchRng,
    trials: Trials = 40,
    sets: Literal["pomis", "mis", "all-at-once"] = "pomis",
    prior: bool = True,
) -> "Optimiser":
    """Causal Bayesian optimisation: one Gaussian process for each set worth setting (Aglietti et al., 2020).

    The run is cut into `trials`, each of which holds one intervention: that with the highest expected improvement for
    its cost. With `prior`, a set that has a back-door adjustment starts from the effect seen in observational logs,
    or in a first trial that sets nothing. It serves simple regret.
    """
    refuse_blank_graph(briefing)
    return Optimiser(briefing, rng, trials, sets, prior)


@agent("bo", batch=32, observe=False)
def bo(briefing: Briefing, rng: BatchRng, trials: Trials = 40) -> "Optimiser":
    """Bayesian optimisation by expected improvement (Jones, Schonlau and Welch, 1998): `cbo` without the graph.

    It sets as many variables as it may in every trial, and starts from a flat prior.
    """
    require(briefing.logs is None, "a graph to read logs. Use 'cbo' with sets = 'all-at-once'")
    return Optimiser(briefing, rng, trials, "all-at-once", False)


class Optimiser(CheckedAgent):
    """An agent that plays trials of equal length, with an `_OptimisationRun` for each run."""

    def __init__(self, briefing: Briefing, rng: BatchRng, trials: int, sets: str, prior: bool) -> None:
        super().__init__(briefing)
        arms = briefing.arms
        require(not arms.unlisted, "continuous actions. Give a target bounds, or use 'linsem-thompson'")
        require(arms.bounds is not None, "continuous actions. Give a target bounds, or use 'thompson'")
        require(briefing.horizon == 1, "a bandit, whose episodes have one step. Use 'sac'")
        chosen = considered_sets(briefing, sets if arms.optional else "all-at-once")
        require_room(
            len(chosen), "sets", _NUMBERS_A_SET, "Lower max_targets" if arms.most else "Use sets = 'all-at-once'"
        )
        in_order = sorted(tuple(name for name in arms.targets if name in each) for each in chosen)
        adjustments = {names: _adjustment(briefing, names) if prior else None for names in in_order}
        self.runs = [_OptimisationRun(briefing, adjustments, rng.generator(run)) for run in range(briefing.runs)]
        self.length = math.ceil(briefing.steps / trials)
        self.steps = list[Step]()
        self.trial: Array | None = None  # each run's intervention in the trial under way
        logs = briefing.logs.observational if briefing.logs and prior else None
        self.watching = prior and arms.optional and not (logs and len(logs.run))
        if logs and len(logs.run):
            for run, each in enumerate(self.runs):
                rows = logs.run == run
                each.observe({name: seen[rows] for name, seen in logs.steps.feedback.items()}, logs.steps.reward[rows])

    def act_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        if self.trial is None:
            self.trial = np.array([each.nothing if self.watching else each.propose() for each in self.runs])
        return self.trial.copy()

    def update_checked(self, step: Step) -> None:
        """Record a step, and learn from the trial once it is whole."""
        if not self._continues_trial(step.action):
            raise WouldaError(
                "Bayesian optimisation learns only from its own trials. Play the action that `act` gives."
            )
        self.steps.append(step)
        if len(self.steps) == self.length:
            rewards = np.stack([each.reward for each in self.steps], axis=1)
            seen = {name: np.stack([each.feedback[name] for each in self.steps], axis=1) for name in step.feedback}
            for run, each in enumerate(self.runs):
                learn = each.observe if self.watching else each.learn
                learn({name: rows[run] for name, rows in seen.items()}, rewards[run])
            self.steps = []
            self.trial = None
            self.watching = False

    def recommend_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """The intervention with the best posterior mean, among those that each run has tried."""
        return np.tile([each.incumbent().action for each in self.runs], (len(t), 1, 1))

    def _continues_trial(self, action: Array) -> bool:
        """Whether these are the actions that it chose, to single precision."""
        return self.trial is not None and bool((np.abs(action - self.trial) <= 1e-6 * np.abs(self.trial)).all())


def _adjustment(briefing: Briefing, names: tuple[str, ...]) -> list[str] | None:
    """A back-door set among the numbers that the agent sees, if the set's own variables are continuous and seen."""
    seen = {name for name, values in briefing.feedback.items() if values is None or not is_text(values)}
    seen -= set(names) & briefing.arms.values.keys()
    if not names or briefing.reward not in briefing.graph.nodes or not seen.issuperset(names):
        return None
    found = briefing.graph.backdoor(names, briefing.reward, seen - {*names, briefing.reward})
    return None if found is None else sorted(found)


class _Tried(NamedTuple):
    mean: float
    action: Array


class _OptimisationRun:
    """One run: a surface for each set, and the mean and variance of the rewards of each trial."""

    def __init__(
        self, briefing: Briefing, adjustments: Mapping[tuple[str, ...], list[str] | None], rng: np.random.Generator
    ) -> None:
        from woulda.agents.continuous._surface import Surface

        self.adjustments = adjustments
        self.moments = list[tuple[float, float]]()
        self.surfaces = [Surface(briefing.arms, names, rng) for names in adjustments]
        self.nothing = Surface(briefing.arms, (), rng).actions[0]
        self.playing: tuple[Surface, int] = self.surfaces[0], 0
        costs = {name: briefing.costs.get(name, 1.0) for name in briefing.arms.targets}
        # Setting nothing is free, but uses up a trial, so it counts as the cheapest variable.
        self.costs = [sum(costs[name] for name in names) or min(costs.values()) for names in adjustments]

    def observe(self, seen: Mapping[str, Array], rewards: Array) -> None:
        """Take the priors from rows in which nothing was set."""
        rows = min(len(rewards), _OBSERVED_ROWS)

        def columns(names: Sequence[str]) -> Array:
            return np.column_stack([np.empty((rows, 0)), *(seen[name][:rows].reshape(rows, -1) for name in names)])

        self.moments.append((rewards.mean(), rewards.var()))
        for surface in self.surfaces:
            adjustment = self.adjustments[surface.names]
            if not surface.names:
                surface.record(0, rewards)
            elif adjustment is not None and rewards[:rows].std() > 0:
                surface.observe(columns(surface.names), columns(adjustment), rewards[:rows])

    def propose(self) -> Array:
        """The action with the highest expected improvement for its cost."""
        from scipy.special import ndtr

        beliefs = self._beliefs()
        best = self.incumbent().mean
        best = best if best > -math.inf else max(mean.max() for mean, _ in beliefs)
        offers = []
        gains = []
        for surface, cost, (mean, sd) in zip(self.surfaces, self.costs, beliefs, strict=True):
            lead = (mean - best) / np.maximum(sd, 1e-300)
            gain = (mean - best) * ndtr(lead) + sd * (np.exp(-(lead.clip(-40, 40) ** 2) / 2) / math.sqrt(2 * math.pi))
            offers.append((surface, int(gain.argmax())))
            gains.append(gain.max() / cost)
        self.playing = offers[int(np.argmax(gains))]
        surface, candidate = self.playing
        return np.asarray(surface.actions[candidate])

    def learn(self, seen: Mapping[str, Array], rewards: Array) -> None:
        """Record the trial proposed last. It also informs each larger set whose effect adjustment identifies."""
        played, candidate = self.playing
        played.record(candidate, rewards)
        self.moments.append((rewards.mean(), rewards.var()))
        for surface in self.surfaces:
            if set(played.names) < set(surface.names) and self.adjustments[surface.names] is not None:
                surface.learn_from_subset(np.column_stack([seen[name] for name in surface.names]), rewards)

    def incumbent(self) -> _Tried:
        """The best posterior mean among the actions tried, and that action."""
        pairs = zip(self.surfaces, self._beliefs(), strict=True)
        tried = [_Tried(mean[at], surface.actions[at]) for surface, (mean, _) in pairs for at in surface.tried]
        return max(tried, key=lambda each: each.mean, default=_Tried(-math.inf, self.nothing))

    def _beliefs(self) -> list[tuple[Array, Array]]:
        means, variances = np.array(self.moments or [(0.0, 1.0)]).T
        scale = math.sqrt(means.var() + variances.mean()) or 1.0
        return [surface.believe(means.mean(), scale) for surface in self.surfaces]

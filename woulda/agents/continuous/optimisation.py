"""Bayesian optimisation of continuous interventions, with and without the causal graph."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from woulda.agents.arm_sets import considered_sets
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.arrays import Array
from woulda.envs.briefing import Briefing
from woulda.envs.step import Step
from woulda.errors import import_extra
from woulda.scm_core.language.labels import is_text

MAX_SETS = 64
_CANDIDATES = 256  # for each variable of a set
_MOST_OBSERVED = 150  # rows behind a prior, as in the paper

Trials = Annotated[int, Field(ge=1, le=500)]


@agent("cbo", batch=16, observe=False, feedback=True, logs=True)
def cbo(
    briefing: Briefing,
    dice: Dice,
    trials: Trials = 40,
    sets: Literal["pomis", "mis", "all-at-once"] = "pomis",
    prior: bool = True,
) -> "Optimiser":
    """Causal Bayesian optimisation: one Gaussian process for each set worth setting (Aglietti et al., 2020).

    The run is cut into `trials`, each of which holds one intervention: that with the highest expected improvement for
    its cost. With `prior`, a set that has a back-door adjustment starts from the effect seen in observational logs,
    or in a first trial that sets nothing. It serves simple regret.
    """
    return Optimiser(briefing, dice, trials, sets, prior)


@agent("bo", batch=16, observe=False)
def bo(briefing: Briefing, dice: Dice, trials: Trials = 40) -> "Optimiser":
    """Bayesian optimisation by expected improvement (Jones, Schonlau and Welch, 1998): `cbo` without the graph.

    It sets every variable in every trial, and starts from a flat prior.
    """
    require(briefing.logs is None, "a graph to read logs. Use 'cbo' with sets = 'all-at-once'")
    return Optimiser(briefing, dice, trials, "all-at-once", False)


@dataclass
class _Surface:
    """One run's belief about one set: candidate `actions`, at `points` of the unit box, and the trials made of them."""

    names: tuple[str, ...]
    actions: Array
    points: Array
    prior: tuple[Array, Array] | None = None  # a mean and a standard deviation for each candidate
    tried: list[int] = field(default_factory=list)
    results: list[float] = field(default_factory=list)
    belief: tuple[Array, Array] | None = None

    def believe(self, level: float, scale: float, noise: float) -> tuple[Array, Array]:
        """Each candidate's mean and standard deviation. With no causal prior, the mean starts at `level`."""
        from woulda.agents.continuous._process import posterior

        if self.belief is None or not self.tried:
            start, doubt = self.prior or (np.full(len(self.points), level), np.zeros(len(self.points)))
            surprises = (np.array(self.results) - start[self.tried]) / scale
            mean, sd = posterior(self.points, doubt / scale, self.tried, surprises, noise / scale**2)
            self.belief = start + scale * mean, scale * sd
        return self.belief


class Optimiser:
    """An agent that plays trials of equal length, with one `_Surface` for each run and set."""

    def __init__(self, briefing: Briefing, dice: Dice, trials: int, sets: str, prior: bool) -> None:
        import_extra("sklearn", "gp", "Bayesian optimisation")
        arms = briefing.arms
        require(arms.bounds is not None, "continuous actions. Give every target bounds, or use 'thompson'")
        require(briefing.horizon == 1, "a bandit, whose episodes have one step. Use 'sac'")
        chosen = considered_sets(briefing, sets if arms.optional else "all-at-once")
        require(len(chosen) <= MAX_SETS, f"at most {MAX_SETS} sets, not {len(chosen):,}. Use sets = 'all-at-once'")
        in_order = sorted(tuple(name for name in arms.targets if name in each) for each in chosen)
        self.briefing, self.length = briefing, math.ceil(briefing.steps / trials)
        generators = map(dice.generator, range(briefing.runs))
        self.surfaces = [[self._candidates(names, rng) for names in in_order] for rng in generators]
        self.nothing = self._candidates((), dice.generator(0)).actions.repeat(briefing.runs, axis=0)
        self.adjustments = {names: self._adjustment(names) for names in in_order} if prior else {}
        logs = briefing.logs.observational if briefing.logs and prior else None
        self.logged = logs if logs and len(logs.run) else None
        self.watching = prior and arms.optional and not self.logged
        self.actions, self.playing = self.nothing.copy(), dict[int, tuple[_Surface, int]]()
        self.steps: list[Step] = []  # of the trial under way
        self.rewards = np.empty((briefing.runs, 0, 2))  # the mean and variance of each trial

    def act(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """Each run's intervention in the trial under way."""
        if self.logged:
            for run in range(self.briefing.runs):
                rows = np.flatnonzero(self.logged.run == run)[:_MOST_OBSERVED]
                seen = {name: values[rows] for name, values in self.logged.steps.feedback.items()}
                self._set_priors(run, seen, self.logged.steps.reward[rows])
            self.logged = None
        if not self.steps and not self.watching:
            for run in range(self.briefing.runs):
                surface, candidate = self.playing[run] = self._most_promising(run)
                self.actions[run] = surface.actions[candidate]
        return self.actions.copy()

    def update(self, step: Step) -> None:
        """Record a step, and learn from the trial once it is whole."""
        self.steps.append(step)
        if len(self.steps) < self.length:
            return
        rewards = np.stack([each.reward for each in self.steps], axis=1)
        moments = np.stack([rewards.mean(axis=1), rewards.var(axis=1)], axis=1)
        self.rewards = np.concatenate([self.rewards, moments[:, None]], axis=1)
        for run, (surface, candidate) in self.playing.items():
            surface.tried.append(candidate)
            surface.results.append(moments[run, 0])
            surface.belief = None
        for run in range(self.briefing.runs if self.watching else 0):
            first = self.steps[:_MOST_OBSERVED]
            seen = {name: np.array([each.feedback[name][run] for each in first]) for name in step.feedback}
            self._set_priors(run, seen, rewards[run, :_MOST_OBSERVED])
        self.steps, self.watching = [], False

    def recommend(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """The intervention with the best posterior mean, among those that each run has tried."""
        return np.array([self._incumbent(run)[1] for run in range(self.briefing.runs)])

    def _beliefs(self, run: int) -> list[tuple[Array, Array]]:
        """The scale is that of single rewards. Trials of one step cannot show their noise, so a share is assumed."""
        means, variances = self.rewards[run].T if self.rewards.size else np.array([[0.0], [1.0]])
        scale = math.sqrt(means.var() + variances.mean()) or 1.0
        noise = np.median(variances) / (self.length - 1) if self.length > 1 else scale**2 / 4
        return [surface.believe(means.mean(), scale, noise) for surface in self.surfaces[run]]

    def _incumbent(self, run: int) -> tuple[float, Array]:
        pairs = zip(self.surfaces[run], self._beliefs(run), strict=True)
        tried = [(mean[point], surface.actions[point]) for surface, (mean, _) in pairs for point in surface.tried]
        return max(tried, key=lambda pair: pair[0], default=(-math.inf, self.nothing[0]))

    def _most_promising(self, run: int) -> tuple[_Surface, int]:
        from scipy.stats import norm

        beliefs, best = self._beliefs(run), self._incumbent(run)[0]
        best = best if best > -math.inf else max(mean.max() for mean, _ in beliefs)
        offers = []
        for surface, (mean, sd) in zip(self.surfaces[run], beliefs, strict=True):
            lead = (mean - best) / sd
            gain = sd * (lead * norm.cdf(lead) + norm.pdf(lead))
            costs = [self.briefing.costs.get(name, 1.0) for name in self.briefing.arms.targets]
            # Setting nothing is free, but uses up a trial, so it counts as the cheapest variable.
            cost = sum(self.briefing.costs.get(name, 1.0) for name in surface.names) or min(costs)
            offers.append((gain.max() / cost, surface, int(gain.argmax())))
        return max(offers, key=lambda offer: offer[0])[1:]

    def _candidates(self, names: tuple[str, ...], rng: np.random.Generator) -> _Surface:
        """Random settings, some of them on the edges of the box."""
        arms = self.briefing.arms
        assert arms.bounds is not None
        (low, high), places = arms.bounds, np.array([arms.targets.index(name) for name in names], int)
        points = rng.uniform(-0.1, 1.1, (max(_CANDIDATES * len(names), 1), len(names))).clip(0, 1)
        actions, columns = np.tile(low, (len(points), 1)), places + len(arms.targets) * arms.optional
        actions[:, places] = 1
        actions[:, columns] = low[columns] + points * (high - low)[columns]
        return _Surface(names, actions, points if names else np.zeros((1, 1)))

    def _adjustment(self, names: tuple[str, ...]) -> list[str] | None:
        """A back-door set among the numbers that the agent sees, if it sees the set's own variables too."""
        briefing = self.briefing
        seen = {name for name, values in briefing.feedback.items() if values is None or not is_text(values)}
        if briefing.reward not in briefing.graph.nodes or not seen.issuperset(names):
            return None
        found = briefing.graph.backdoor(names, briefing.reward, seen - {*names, briefing.reward}) if names else set()
        return None if found is None else sorted(found)

    def _set_priors(self, run: int, seen: dict[str, Array], rewards: Array) -> None:
        from woulda.agents.continuous._process import adjusted_effect

        def columns(names: tuple[str, ...] | list[str]) -> Array:
            return np.column_stack([np.empty((len(rewards), 0)), *(seen[n].reshape(len(rewards), -1) for n in names)])

        arms, scale = self.briefing.arms, rewards.std()
        for surface in self.surfaces[run]:
            adjustment = self.adjustments[surface.names]
            if not surface.names:
                surface.tried.append(0)
                surface.results.append(rewards.mean())
            elif adjustment is not None and scale > 0:
                places = [arms.targets.index(name) - len(arms.targets) for name in surface.names]
                settings = surface.actions[:, places]
                mean, sd = adjusted_effect(columns(surface.names), columns(adjustment), rewards / scale, settings)
                surface.prior = mean * scale, sd * scale

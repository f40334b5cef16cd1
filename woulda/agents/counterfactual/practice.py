"""Where a search practises: each run's model, the scenarios that its real episodes give, and rollouts on those."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.briefed import granted_model
from woulda.agents.protocol import BatchRng
from woulda.agents.state import restorable
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes, join_by_run
from woulda.envs.problem import Problem
from woulda.envs.replay.history import History
from woulda.envs.scenarios import STREAM, abduct_where_possible
from woulda.envs.simulator import Options, Scenario
from woulda.envs.simulator.compiled import CompiledSimulator
from woulda.scm_core.language.expression import previous

if TYPE_CHECKING:
    from woulda.agents.counterfactual._learned import ModelLearner

_FITTED_ROWS = 50_000  # The latest so many steps are kept for the next fit.


@restorable(skipped="model _seed _run _learner _scenarios", of_the_run="_under_way")
class ScenarioSource:
    """One run's `model`, and scenarios that fit so many `observations` of each real episode, or all.

    With a `learner`, the model is fitted again each time that the steps have grown by a constant factor.
    """

    def __init__(
        self, briefing: Briefing, rng: BatchRng, place: int, learner: "ModelLearner | None", observations: int | None
    ) -> None:
        self.briefing = briefing
        self.generator = rng.generator(place)
        self.model: Problem | None = None if learner else granted_model(briefing)
        self.model_steps = 0
        self._seed = int(rng.key)
        self._run = int(rng.runs[place])
        self._place = place
        self._learner = learner
        self._observations = observations
        self._logs: list[Episodes] | None = None
        self._ended: list[Episodes] = []  # the latest first
        self._under_way: list[Episodes] = []
        self._ended_rows = 0
        self._fitted_rows = 0
        self._fitted_to: tuple[list[Episodes], Mapping[str, Any]] | None = None  # with its generator's state then
        self._most_earned = -np.inf  # in one step
        self._scenarios = Scenario()
        self._count = 0  # of those
        self._numbered = 0  # Episodes in the model are numbered in turn, so that each has noise of its own.

    def keep(self, ended: Episodes | None, under_way: Episodes | None, wanted: int) -> None:
        """Take the episodes of a round. The latest `wanted` are kept, and as many more as a fit would read."""
        self._under_way = [under_way] if under_way else []
        if ended:
            self._ended_rows += ended.rows
            joined = join_by_run([ended.take(np.arange(ended.count)[::-1]), *self._ended])
            fitted = int(np.searchsorted(joined.starts, _FITTED_ROWS)) if self._learner else 0
            self._ended = [joined.take(np.arange(min(max(wanted, fitted), joined.count)))]

    def prepare(self, episodes: int, most_rows: int | None = None, draws: int = 1) -> None:
        """Bring the model up to date, and draw `draws` scenarios from each of the latest `episodes`.

        With `most_rows`, it takes no more episodes than there are, or than hold so many steps.
        """
        own = join_by_run([*self._ended, *self._under_way])
        model = self._fitted(own)
        if most_rows:
            episodes = min(episodes, int(np.searchsorted(own.starts, most_rows)))
        self._count = episodes * draws
        if self._observations == 0:
            return
        own = own.take(np.arange(self._count) % min(episodes, own.count))
        history = self._learner.history(model, own) if self._learner else History.of(model, own)
        evidence = history if self._observations is None else history.head(self._observations - 1)
        self._scenarios = abduct_where_possible(model, evidence, self._run, self._seed, self._numbers(self._count))
        if self._learner and self._observations is None:
            self._learner.forget_undrawn(model, own, self._scenarios)

    def simulator(self, scenarios: int, rollouts: int, fresh: float) -> CompiledSimulator:
        """The model, about to play some of the scenarios at random, each `rollouts` times side by side.

        A share of them keep their start, and draw `fresh` noise from the model's law.
        """
        model = self.model
        assert model is not None
        chosen = np.resize(self.generator.permutation(self._count), scenarios).repeat(rollouts)
        state = tuple(map(previous, model.scm.carried)) if model.hooks.expert else ()
        episodes = self._numbers(scenarios).repeat(rollouts)
        scenario = self._scenarios.take(chosen)
        for draws in scenario.noise.values():
            draws[: int(fresh * scenarios) * rollouts] = np.nan
        options = Options(STREAM, episodes, self.briefing.intent, feedback=False, record=state, scenario=scenario)
        return model.simulate(np.full(len(episodes), self._run), self._seed, options)

    def act(self, simulator: CompiledSimulator, actions: Array) -> Array:
        """Play the agent's actions. A learned model pays no more than was ever earned, or a search would seek that."""
        if self._learner is None:
            return simulator.act(actions)
        return np.minimum(simulator.act(self._learner.actions(actions)), self._most_earned)

    def restored(self, briefing: Briefing) -> None:
        """A learned model is code, so it is fitted again, to the same rows and with the same draws."""
        if self._learner and self._fitted_to:
            parts, state = self._fitted_to
            generator = np.random.default_rng(0)
            generator.bit_generator.state = state
            self.model = self._learner.fit(parts, generator)

    def _fitted(self, own: Episodes) -> Problem:
        rows = self._ended_rows + sum(each.rows for each in self._under_way)
        if self._learner and (self.model is None or rows >= self._learner.growth * self._fitted_rows):
            if self._logs is None:
                self._logs = self._learner.logs(self._place, self.generator)
            parts = [own, *self._logs]
            self._fitted_to = parts, self.generator.bit_generator.state
            self.model = self._learner.fit(parts, self.generator)
            self._fitted_rows = rows
        self._most_earned = max(self._most_earned, *(each.steps.reward.max() for each in [own, *(self._logs or ())]))
        assert self.model is not None
        return self.model

    def _numbers(self, count: int) -> Array:
        self._numbered += count
        return np.arange(self._numbered - count, self._numbered)


class ModelRollouts:
    """Some `scenarios` of every run, each played `rollouts` times. A row is one lane of one run.

    Attributes:
        playing: Whether each row is still in its scenario. The others play on, and do not count.
        run: Each row's place in the batch.
    """

    def __init__(self, sources: Sequence[ScenarioSource], scenarios: int, rollouts: int, fresh: float = 0.0) -> None:
        self.simulators = [each.simulator(scenarios, rollouts, fresh) for each in sources]
        self.lanes = scenarios * rollouts
        self.playing = np.ones(len(sources) * self.lanes, bool)
        self.run = np.arange(len(sources)).repeat(self.lanes)
        self._sources = sources
        self._request = scenarios, rollouts, fresh
        self._briefing = sources[0].briefing

    def renew(self, run: int) -> None:
        """Start other scenarios in one run."""
        self.simulators[run] = self._sources[run].simulator(*self._request)
        self.playing[self.run == run] = True

    def seen(self) -> tuple[Array, Array | None, Array]:
        """Each row's observation, intent and step."""
        simulators = self.simulators
        intent = np.concatenate([each.natural for each in simulators]) if self._briefing.intent else None
        return np.concatenate([each.obs for each in simulators]), intent, np.concatenate([e.t for e in simulators])

    def mask(self, obs: Array) -> Array | None:
        """Which arms are allowed. A learned model can reach an observation that allows none, and then all are."""
        if self._briefing.learns_model and self._briefing.allowed is not None:
            allowed = self._briefing.allowed[obs]
            return np.asarray(allowed | ~allowed.any(axis=1, keepdims=True))
        masks = [mask for each in self.simulators if (mask := each.mask) is not None]
        return np.concatenate(masks) if masks else None

    def step(self, actions: Array) -> tuple[Array, Array]:
        """Play valid actions. Returns each row's reward, and how its episode ended, if it did."""
        rewards = []
        for run, (source, simulator) in enumerate(zip(self._sources, self.simulators, strict=True)):
            rows = slice(run * self.lanes, (run + 1) * self.lanes)
            rewards.append(source.act(simulator, actions[rows]))
            source.model_steps += int(np.count_nonzero(self.playing[rows]))
        ended = np.concatenate([each.ended for each in self.simulators])
        self.playing = self.playing & (ended == 0)
        return np.concatenate(rewards), ended


def of_run(episodes: Episodes | None, run: int, copies: int) -> Episodes | None:
    """Those that the copies of one run played, if there are any."""
    if episodes is None:
        return None
    own = np.flatnonzero(episodes.run[episodes.starts] // copies == run)
    found = episodes.take(own)
    return replace(found, run=np.zeros(found.rows, int), runs=1) if len(own) else None

"""The flat learner that stands beside a linear model, so that a false form cannot lose to one arm for ever."""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import BoundKernel, inplace_kernel
from woulda.agents.auto.beliefs import posterior
from woulda.agents.auto.checks import differ, moments_of
from woulda.agents.auto.index import EARNING, TESTING, index
from woulda.agents.auto.residuals import Residuals
from woulda.agents.auto.structure import Structure
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL, credit
from woulda.agents.base import allowed_arms, with_mask
from woulda.agents.checked import CheckedAgent
from woulda.agents.protocol import BatchRng
from woulda.agents.rewards import Scale, is_constant, measure, undersampled
from woulda.agents.state import restorable
from woulda.envs.step import Step

FORCED = 0.02  # the most that is spent on the plays that a flat learner would force, as a share of the run
CAUTION = 2.0  # standard errors by which an arm must beat a model that has passed its tests; half as many if not
GROWTH = 1.2  # of the steps learned, from one test to the next
MEMORY = 0.8  # the share of the model's record that outlasts a test, since the model improves
_UNCOUNTED = -1
_SHOWN_EVERY = 4  # For simple regret, one round in so many plays the model's recommendation, and those make its record.


class _Records(NamedTuple):
    """An *option* is an arm of the menu, played whatever the context, or, last, whichever arm the model chooses."""

    counts: Array  # [run, intent, option, statistic]
    asked: Array  # [run, intent, option]: how often it was chosen, which is known before the rewards come
    failed: Array  # [run]
    scale: Scale
    steps: int
    eagerness: float


@restorable(skipped="_intents _options", of_the_run="_chosen")
class GuardedModel(CheckedAgent):
    """It follows `model`, which is one option among the arms. Once the `residuals` fail, they compete as equals.

    Where some arm is ruled out it always follows, since the records of two options must come from like contexts.
    """

    def __init__(self, model: CheckedAgent, residuals: Residuals, rng: BatchRng) -> None:
        super().__init__(briefing := model.briefing)
        structure = Structure.of(briefing)
        runs, options = briefing.runs, len(structure.menu) + 1
        self.model = model
        self.residuals = residuals
        self.rng = rng
        self._menu = structure.menu
        self._place = structure.places(len(briefing.arms))
        self._tests = briefing.objective == "simple"
        self.records = records = _Records(
            counts=np.zeros((runs, structure.intents, options, 3)),
            asked=np.zeros((runs, structure.intents, options)),
            failed=residuals.failed,
            scale=Scale.of(briefing),
            steps=briefing.steps,
            eagerness=TESTING if self._tests else EARNING,
        )
        self._chosen: deque[tuple[Array, Array]] = deque(maxlen=briefing.delay + briefing.batch)
        self._played = self._learned = self._due = 0
        self._runs = np.arange(runs)
        # The kernels' arguments and results stay in place, so that calling them is quick.
        self._intents, self._options = np.zeros(runs, int), np.zeros((2, runs), int)
        self._left, self._paid, self._scores = np.zeros(1), np.zeros(runs), np.zeros((runs, options))
        self._score = BoundKernel(_score, records, self._intents, self._left, self._scores)
        self._count = BoundKernel(_count, records, self._intents, self._options, self._paid, np.zeros(runs))

    def act_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        self._played += 1
        followed = self.model.act_checked(obs, intent, t, **with_mask(mask))
        is_shown = self._tests and self._played % _SHOWN_EVERY == 0
        if is_shown:
            question = obs[None], None if intent is None else intent[None], t[None]
            followed = self.model.recommend_checked(*question, **with_mask(None if mask is None else mask[None]))[0]
        option = self._choose(obs, intent, mask, max(self.briefing.steps - self._played, 1))
        self.records.asked[self._runs, self._intents, option] += option != _UNCOUNTED
        action = self._arms(option, followed)
        if self._tests and not is_shown:
            option[option == len(self._menu)] = _UNCOUNTED
        self._chosen.append((option, action.copy()))
        return action

    def recommend_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        """The model's recommendation, unless an arm's record is clearly better than the model's."""
        options = [
            self._choose(obs[row], None if intent is None else intent[row], None if mask is None else mask[row], 0)
            for row in range(len(t))
        ]
        return self._arms(np.array(options), self.model.recommend_checked(obs, intent, t, **with_mask(mask)))

    def update_checked(self, step: Step) -> None:
        """Teach the model, and credit the option that was chosen. With no context, any play is its arm's too."""
        self.model.update_checked(step)
        option, action = self._chosen.popleft() if self._chosen else (_UNCOUNTED, step.action)
        self._options[0] = np.where(action == step.action, option, _UNCOUNTED)
        self._options[1] = _UNCOUNTED if self.briefing.observations.shapes else self._place[step.action]
        self._see(step.intent)
        self._paid[:] = step.reward
        self._count()
        self._learned += 1
        if self._learned >= self._due:
            self._due = math.ceil(self._learned * GROWTH) + 2
            self._test()
            self.records.counts[:, :, -1] *= MEMORY

    def conclude(self) -> Mapping[str, Array]:
        return self.model.conclude()

    def begin_run(self) -> None:
        self.model.begin_run()

    def _see(self, intent: Array | None) -> None:
        self._intents[:] = 0 if intent is None else intent % self.records.counts.shape[1]

    def _choose(self, obs: Array, intent: Array | None, mask: Array | None, left: int) -> Array:
        self._see(intent)
        self._left[0] = left
        self._score()
        option, allowed = self.rng.best(self._scores), allowed_arms(self.briefing, obs, mask)
        return option if allowed is None else np.where(allowed.all(axis=-1), option, _UNCOUNTED)

    def _arms(self, option: Array, followed: Array) -> Array:
        is_arm = (option != _UNCOUNTED) & (option < len(self._menu))
        return np.where(is_arm, self._menu[option * is_arm], followed)

    def _test(self) -> None:
        """Has one arm paid more than the model's choices, by more than chance would?"""
        counts, scale = self.records.counts, self.records.scale
        mean, variance, _ = moments_of(counts, scale.low[:, None, None], scale.high[:, None, None])
        gap = np.maximum(mean[..., :-1] - mean[..., -1:], 0)
        beats = np.asarray(differ(gap, variance[..., :-1] + variance[..., -1:], counts[..., :-1, PLAYS]).any(axis=1))
        for run in np.flatnonzero(beats.any(axis=1) & ~self.residuals.failed).tolist():
            arm = self.briefing.arms[self._menu[beats[run].argmax()]]
            settings = ", ".join(f"{name}={value}" for name, value in arm.items())
            self.residuals.fail(
                run, f"{self.briefing.reward} is higher under do({settings}) than under its own choices"
            )


@inplace_kernel
def _score(records: _Records, intent: Array, left: Array, out: Array) -> None:
    """Fill `out[run, option]` for a round with so many `left`, or for a recommendation if that is 0.

    Before its plays, an arm is taken to pay as the model's choices do. One that has paid more, or any once the model
    has failed, gets its forced plays whatever they cost.
    """
    runs, arms = len(out), out.shape[1] - 1
    scale, explores = records.scale, left[0] > 0
    share = 1 / records.counts.shape[1]
    rounds = share * records.steps / arms
    ahead = records.eagerness * share * left[0]
    for run in range(runs):
        counts, asked = records.counts[run, intent[run]], records.asked[run, intent[run]]
        low, high = scale.low[run], scale.high[run]
        if high <= low:
            low = high = 0.0
        level, variance, noise = posterior(counts[arms, PLAYS], counts[arms, TOTAL], counts[arms, SQUARES], low, high)
        reach = math.sqrt(noise)
        out[run, arms] = index(level, variance, noise, ahead, low, high, scale.bounded)
        for arm in range(arms):
            plays, total, squares = counts[arm]
            mean, variance, noise = posterior(plays, total, squares, level - reach, level + reach)
            is_rival = total > plays * level or (records.failed[run] and not scale.bounded)
            is_owed = undersampled(asked[arm], rounds, is_constant(plays, total, squares))
            if explores and is_owed and (is_rival or asked[arm] + 1 <= FORCED * rounds):
                out[run, arm] = np.inf
            elif explores and records.failed[run]:
                out[run, arm] = index(mean, variance, noise, ahead, low, high, scale.bounded)
            else:
                out[run, arm] = mean - CAUTION * math.sqrt(variance) / (1 + records.failed[run])


@inplace_kernel
def _count(records: _Records, intent: Array, options: Array, reward: Array, paid: Array) -> None:
    """Credit each run's reward to its two `options`, or once if they are the same."""
    measure(records.scale, reward, paid)
    for run in range(len(paid)):
        first, second = options[0, run], options[1, run]
        if first != _UNCOUNTED:
            credit(records.counts[run, intent[run], first], paid[run])
        if second not in (_UNCOUNTED, first):
            credit(records.counts[run, intent[run], second], paid[run])

"""The metrics of a batch of runs: running totals, kept at checkpoints so that memory does not grow with steps."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel, machine_code
from woulda.envs.interface import BaseProblem
from woulda.envs.task import episode_limit
from woulda.envs.truth.base import Truth, rounding_scale
from woulda.experiments.play.checkpoints import episode_checkpoints, places_among, step_checkpoints
from woulda.scm_core.kernels import STEP
from woulda.scm_core.noise import AddressedNoise

(
    REWARD,
    OPTIMAL,  # the actions that lost nothing
    REGRET,
    VALUE_OF_INTENT,  # the counterfactual optimum less the interventional one
    ERROR,  # of the regret
    COST,
    RECENT_RETURN,  # of the episodes that have ended, or NaN
    EPISODE_REGRET,  # likewise
    STEPS,  # where there are episodes
    EPISODES,
    REACHED,  # checkpoints among the episodes
    WEIGHT,  # From here on, rows describe the episode under way. This is the discount so far.
    RETURN,
    LOST,  # its discounted regret
    AT_STAKE,  # what it would also lose by being cut off now
    _ROWS,
) = range(16)
_TIE = 1e-9  # as a share of the rewards' scale: the most that rounding leaves in the regret of an optimal action
_RECENT = 10  # `RECENT_RETURN` rests on about the last of so many parts of the episodes.
_STALLED = 10  # times as long as a run's finished episodes were on average
_SCORED_TOGETHER = 4096  # steps of all runs, where regret comes from the equations and each call is costly


class RunningMetrics(NamedTuple):
    """What kernels add to: `totals[metric, row]` now, and `history[metric, checkpoint, run]` for the first metrics.

    `by_episode[metric, checkpoint, row]` holds the totals as they were when a row had ended so many `episodes`. The
    four tables are a `Truth`'s, or empty.
    """

    totals: Array
    history: Array
    checkpoints: Array  # the step count of each
    by_episode: Array
    episodes: Array  # the count at each of its checkpoints, and then a 0, which no row reaches
    gaps: Array
    value_of_intent: Array
    error: Array
    future: Array
    discount: float  # 0 for a bandit, whose returns are its rewards
    time_limit: int  # or 0
    tie: float  # the most regret that counts as none

    @classmethod
    def of(cls, problem: BaseProblem, checkpoints: Array, runs: int, copies: int) -> "RunningMetrics":
        """The metrics before the first step, with a history of only those that the problem needs."""
        truth = problem.truth
        totals = np.zeros((_ROWS, runs * copies))
        totals[WEIGHT] = 1
        totals[[RECENT_RETURN, EPISODE_REGRET]] = np.nan
        if problem.sequential:
            last = EPISODE_REGRET
        elif problem.costs:
            last = COST
        else:
            last = VALUE_OF_INTENT if truth.optimum.kind == "exact" else ERROR
        episodes = episode_checkpoints(checkpoints[-1] // copies if problem.sequential else 0)
        gaps, value_of_intent, error = truth.table or (None, None, None)
        return cls(
            totals=totals,
            history=np.empty((last + 1, len(checkpoints), runs)),
            checkpoints=checkpoints,
            by_episode=np.full((STEPS + 1, len(episodes), runs * copies), np.nan),
            episodes=np.append(episodes, 0),
            gaps=_for_kernels(gaps),
            value_of_intent=_for_kernels(value_of_intent),
            error=_for_kernels(error),
            future=_for_kernels(truth.future),
            discount=float(problem.discount) if problem.sequential else 0.0,
            time_limit=problem.time_limit or 0,
            tie=_tie(truth),
        )

    def unscored(self, steps: int) -> "RunningMetrics":
        """Metrics of the same types, which score nothing and keep nothing of so many steps."""
        empty = _for_kernels(None)
        never = np.array([steps + 1], self.checkpoints.dtype)
        unkept = self._replace(totals=self.totals.copy(), checkpoints=never, episodes=np.zeros_like(self.episodes))
        return unkept._replace(gaps=empty, error=empty, future=empty)


def _tie(truth: Truth) -> float:
    values = np.array([truth.optimum.counterfactual, truth.random_value])
    size = float(np.abs(values[np.isfinite(values)]).max(initial=0))
    scale = rounding_scale(values if truth.table is None else truth.table.gap)
    return _TIE * scale + 1e-12 * size


def _for_kernels(table: Array | None) -> Array:
    return np.empty((0, 0)) if table is None else np.require(table, float, ["C", "W"])


class PlayedStep(NamedTuple):
    """What it takes to score one step of every row."""

    clock: int  # the steps of each run once this one is played
    arms: Array
    situation: Array
    address: Array  # each row's run, episode and step
    recorded: Mapping[str, Array]
    reward: Array
    ended: Array


class Scorer:
    """Adds steps to the `running` metrics from Python, and reads the curves off them."""

    def __init__(
        self, problem: BaseProblem, steps: int, seed: int, runs: int, copies: int, evaluate_every: int | None = None
    ) -> None:
        self.running = RunningMetrics.of(problem, step_checkpoints(steps, evaluate_every), runs, copies)
        self.reached = 0  # checkpoints, by the steps that it has scored
        self._problem = problem
        self._steps = steps
        self._seed = seed
        self._copies = copies
        self._waiting: list[PlayedStep] = []
        self._is_estimated = bool(self.running.error.any())  # whether the regret of single actions is
        self._together = _SCORED_TOGETHER // (runs * copies) if problem.truth.regret else 1

    def add(self, step: PlayedStep) -> None:
        """Score a step, or hold it until there are enough to score together."""
        self._waiting.append(step)
        if len(self._waiting) >= self._together or step.clock >= self._steps:
            self.flush()

    def flush(self) -> None:
        """Score the steps that are waiting."""
        steps = self._waiting
        self._waiting = []
        if steps and self._problem.truth.regret:
            for step, regret in zip(steps, self._regrets_from_equations(steps), strict=True):
                self._score(step, regret)
        else:
            for step in steps:
                self._score(step, None)

    def snapshot(self, clock: int) -> object:
        """What it has counted in so many steps, as plain data."""
        self.flush()
        running = self.running
        steps = running.checkpoints[running.checkpoints <= clock]
        return running.totals, steps, running.history[:, : len(steps)], running.by_episode, self._is_estimated

    def restore(self, snapshot: Any, clock: int) -> None:
        """Go on from that of a run which is as long or shorter."""
        running = self.running
        running.totals[:], steps, history, by_episode, self._is_estimated = snapshot
        places = places_among(running.checkpoints, steps, clock)
        self.reached = len(places)
        running.history[:, : self.reached] = history[:, places]
        running.by_episode[:, : by_episode.shape[1]] = by_episode

    def curves(self, clock: int, t: Array) -> dict[str, Array]:
        """Each metric at each checkpoint, as `[run, checkpoint]`, once the runs are over.

        `clock` is the steps played, and `t` the age of each row's episode. A metric of episodes is NaN until one has
        ended.
        """
        if self._problem.sequential:
            self._count_last_episodes(clock, t)
        return self.curves_at(slice(None))

    def curves_at(self, checkpoints: slice) -> dict[str, Array]:
        """The same, at some checkpoints that have been reached."""
        return self._named(self.running.history[:, checkpoints], self.running.checkpoints[checkpoints, None])

    def curves_by_episode(self) -> tuple[Array, dict[str, Array]]:
        """Some numbers of episodes, and each metric once a run had ended so many, or NaN if it never did."""
        totals = self.running.by_episode
        if self._copies > 1:
            totals = totals.reshape(*totals.shape[:2], self.running.history.shape[2], self._copies).sum(axis=3)
        return self.running.episodes[:-1] * self._copies, self._named(totals, totals[STEPS])

    def errors(self) -> dict[str, Array]:
        """The standard error that estimated means leave in each regret, as `[run, checkpoint]`."""
        truth = self._problem.truth
        if truth.no_regret or self._problem.sequential or truth.optimum.kind == "exact":
            return {}
        error = self.running.history[ERROR].T
        blind = error + truth.value_of_intent_error * self.running.checkpoints
        return {"counterfactual_regret": error, "interventional_regret": blind}

    def _named(self, totals: Array, steps: Array) -> dict[str, Array]:
        """The metrics that the problem has, from `totals[metric, checkpoint, run]` over so many steps."""
        problem = self._problem
        truth = problem.truth
        curves = {"reward": totals[REWARD] / steps}
        if not truth.no_regret:
            curves["counterfactual_regret"] = totals[REGRET]
            curves["interventional_regret"] = totals[REGRET] - totals[VALUE_OF_INTENT]
        if not truth.no_regret and len(problem.arms) and not self._is_estimated:
            curves["optimal_actions"] = totals[OPTIMAL] / steps
        if problem.costs:
            curves["cost"] = totals[COST]
        if problem.sequential:
            curves["episode_return"] = totals[RECENT_RETURN] / self._copies
        if truth.future is not None:
            curves["episode_regret"] = totals[EPISODE_REGRET] / self._copies
        return {name: curve.T for name, curve in curves.items()}

    def _regrets_from_equations(self, steps: list[PlayedStep]) -> list[Array]:
        """For each step, what it adds to the totals from `OPTIMAL` on."""
        truth = self._problem.truth
        assert truth.regret is not None
        recorded = {name: np.concatenate([step.recorded[name] for step in steps]) for name in truth.record}
        noise = AddressedNoise(self._seed, "regret", np.concatenate([step.address for step in steps], axis=1))
        found = truth.regret(recorded, np.concatenate([step.arms for step in steps]), noise)
        self._is_estimated |= found.error is not None
        parts = np.array([part for part in (found.gap <= self.running.tie, *found) if part is not None], float)
        return list(parts.reshape(len(parts), len(steps), -1).swapaxes(0, 1))

    def _score(self, step: PlayedStep, regret: Array | None) -> None:
        running = self.running
        totals = running.totals
        due = self.reached < len(running.checkpoints) and step.clock >= running.checkpoints[self.reached]
        before = totals.copy() if due else totals
        if len(running.gaps):
            self._add_regret(running, step.situation, step.arms, step.address[STEP])
        if regret is not None:
            totals[OPTIMAL : OPTIMAL + len(regret)] += regret
        if self._problem.costs:
            totals[COST] += self._problem.arms.cost(step.arms, self._problem.costs)
        add_reward(totals, running.by_episode, running.episodes, running.discount, step.reward, step.ended)
        if due:
            self._fill_checkpoints(before, step.clock)

    @cached_property
    def _add_regret(self) -> Callable[[RunningMetrics, Array, Array, Array], None]:
        """The kernel, without the check of a tuple's types that would take longer than its work."""
        column = np.zeros(2, np.int32)
        compiled: Callable[..., None] = machine_code(add_regret, self.running, column, column, column)
        return compiled

    def _fill_checkpoints(self, before: Array, clock: int) -> None:
        """Fill those that fall in the step up to `clock`, each with the copies that came before it."""
        history = self.running.history
        checkpoints = self.running.checkpoints
        shape = len(history), -1, self._copies
        old = before[: len(history)].reshape(shape)
        new = self.running.totals[: len(history)].reshape(shape)
        reached = int(np.searchsorted(checkpoints, clock, side="right"))
        for checkpoint in range(self.reached, reached):
            counted = np.arange(self._copies) < checkpoints[checkpoint] - (clock - self._copies)
            history[:, checkpoint] = np.where(counted, new, old).sum(axis=2)
        self.reached = reached

    def _count_last_episodes(self, clock: int, age: Array) -> None:
        """The episode under way is left out, unless it has stalled. With no other, it stands in for their regret."""
        totals = self.running.totals
        history = self.running.history
        finished = totals[EPISODES]
        stalled = age * finished > _STALLED * (clock // self._copies - age)
        if not (self._problem.horizon or self._problem.time_limit):
            stalled |= (finished == 0) & (age >= episode_limit(self._problem))
        _cut_off(totals, stalled)
        history[RECENT_RETURN, -1] = totals[RECENT_RETURN].reshape(-1, self._copies).sum(axis=1)
        _cut_off(totals, totals[EPISODES] == 0)
        history[EPISODE_REGRET, -1] = totals[EPISODE_REGRET].reshape(-1, self._copies).sum(axis=1)


@inplace_kernel
def add_regret(metrics: RunningMetrics, situation: Array, action: Array, t: Array) -> None:
    """Count the regret of the actions about to be played."""
    totals = metrics.totals
    gaps = metrics.gaps
    arms = gaps.shape[1]
    if len(gaps):
        optimal, regret, value_of_intent = totals[OPTIMAL], totals[REGRET], totals[VALUE_OF_INTENT]
        by_arm = metrics.value_of_intent.shape[1] > 1
        for run in range(len(action)):
            cell = situation[run] * arms + action[run]
            gap = gaps.flat[cell]
            optimal[run] += 1.0 if gap <= metrics.tie else 0.0
            regret[run] += gap
            value_of_intent[run] += metrics.value_of_intent.flat[cell if by_arm else situation[run]]
    if len(metrics.error):
        for run in range(len(action)):
            totals[ERROR, run] += metrics.error[situation[run], action[run]]
    if len(metrics.future):
        weight, lost, at_stake = totals[WEIGHT], totals[LOST], totals[AT_STAKE]
        for run in range(len(action)):
            cell = situation[run] * arms + action[run]
            at_stake[run] = weight[run] * metrics.future.flat[cell]
            lost[run] += weight[run] * gaps.flat[cell]
            if t[run] + 1 == metrics.time_limit:
                lost[run] += at_stake[run]


@inplace_kernel
def add_reward(totals: Array, by_episode: Array, episodes: Array, discount: float, reward: Array, ended: Array) -> None:
    """Count the rewards of a step, and each episode that it ends."""
    earned, running, weight, steps = totals[REWARD], totals[RETURN], totals[WEIGHT], totals[STEPS]
    for run in range(len(reward)):
        earned[run] += reward[run]
    if discount:
        for run in range(len(reward)):
            running[run] += weight[run] * reward[run]
            weight[run] *= discount
            steps[run] += 1
        for run in range(len(reward)):
            if ended[run]:
                _close_episode(totals, run)
                checkpoint = int(totals[REACHED, run])
                if totals[EPISODES, run] == episodes[checkpoint]:
                    for metric in range(len(by_episode)):
                        by_episode[metric, checkpoint, run] = totals[metric, run]
                    totals[REACHED, run] += 1


@inline_kernel
def _close_episode(totals: Array, run: int) -> None:
    """Add a run's episode to its averages.

    Their weights depend only on the number of episodes. A window of steps would favour the short ones.
    """
    totals[EPISODES, run] += 1
    count = totals[EPISODES, run]
    if count == 1:
        totals[RECENT_RETURN, run] = totals[RETURN, run]
        totals[EPISODE_REGRET, run] = totals[LOST, run]
    else:
        rate = _RECENT / (count + _RECENT - 1)
        totals[RECENT_RETURN, run] += rate * (totals[RETURN, run] - totals[RECENT_RETURN, run])
        totals[EPISODE_REGRET, run] += (totals[LOST, run] - totals[EPISODE_REGRET, run]) / count
    totals[WEIGHT, run] = 1
    totals[RETURN, run] = 0
    totals[LOST, run] = 0
    totals[AT_STAKE, run] = 0


@inplace_kernel
def _cut_off(totals: Array, which: Array) -> None:
    """End the episodes under way in some runs, with only what they have earned."""
    for run in range(len(which)):
        if which[run]:
            totals[LOST, run] += totals[AT_STAKE, run]
            _close_episode(totals, run)

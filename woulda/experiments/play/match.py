"""A batch of runs under way: the simulator, as its player sees it, with every step scored."""

import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import address_of, machine_code
from woulda.agents.kernel_agent import KernelAgent
from woulda.envs.simulator import Options
from woulda.envs.simulator.base import require_allowed
from woulda.envs.simulator.compiled import CompiledSimulator
from woulda.envs.simulator.episodes import advance
from woulda.envs.step import Step
from woulda.envs.task import TEST_EPISODE_STEPS
from woulda.errors import WouldaError
from woulda.experiments.play import tally as row
from woulda.experiments.play.memory import MemoryWatch
from woulda.experiments.play.setting import Player, Setting, with_mask
from woulda.experiments.play.tally import Tally, Wiring, add_regret, add_reward, cut_off, play_steps, start_tally
from woulda.scm_core.kernels.program import STEP
from woulda.scm_core.noise import AddressedNoise

CHECKPOINTS = 100
_STALLED = 10  # times as long as a run's finished episodes were on average
_SCORED_TOGETHER = 4096  # steps of all runs, where regret comes from the equations and each call is costly
_FIRST_CALL = 20_000  # arms scored by the first kernel call
_SECONDS_PER_CALL = 0.1  # of later ones, so that progress shows and Ctrl-C is heard. It changes no result.


def checkpoints(steps: int) -> Array:
    """The step counts at which curves are kept."""
    count = min(steps, CHECKPOINTS)
    return np.arange(1, count + 1) * steps // count


class _Round(NamedTuple):
    """A step that has been played but not yet scored."""

    arms: Array
    situation: Array
    address: Array  # each row's run, episode and step
    recorded: Mapping[str, Array]
    reward: Array
    ended: Array


class Match:
    """Some runs of one setting. `record` names variables for `simulator.recorded`.

    An agent that declares `copies` plays that many episodes of each run side by side, and all their steps count: with
    `steps` in all, the last round counts only for the first few copies.
    """

    def __init__(
        self, setting: Setting, runs: range, progress: Callable[[int], None] | None = None, record: tuple[str, ...] = ()
    ) -> None:
        problem = setting.problem
        self.setting, self.truth, self.progress = setting, problem.truth, progress or (lambda done: None)
        self.runs, self.player = runs, Player.of(setting, runs)
        lanes, episodes = self.player.lanes(runs)
        options = Options(
            episode=episodes,
            intent=setting.intent,
            feedback=setting.agent.access.feedback,
            record=tuple(dict.fromkeys([*record, *self.truth.record])),
            situation=self.truth.situation,
        )
        self.simulator = problem.simulate(lanes, setting.seed, options)
        self.ends, self.clock, self._reached, self._reported = checkpoints(setting.steps), 0, 0, 0
        self._unscored: list[_Round] = []
        self._patience = _SCORED_TOGETHER // self.simulator.size if self.truth.regret else 0
        self._watch = MemoryWatch(self.player.agent) if self._may_hide_a_memory() else None
        self.tally = start_tally(problem, self.ends, len(runs), self.player.copies)

    @property
    def finished(self) -> bool:
        """Whether all its steps have been played."""
        return self.clock >= self.setting.steps

    @property
    def kept_by_update(self) -> str | None:
        """An attribute in which a user's agent has been seen to keep a memory that `recommend` needs."""
        return self._watch.memory() if self._watch else None

    def seen(self) -> tuple[Array, Array | None, Array]:
        """The arguments of the agent's `act`."""
        return self.player.shown(self.simulator.obs), self.simulator.intent, self.simulator.t

    def step(self, actions: object) -> Step:
        """Play and score the agent's actions, and return what it may know of the step."""
        player, simulator = self.player, self.simulator
        try:
            arms = player.arms(actions)
            require_allowed(arms, simulator.mask)
        except WouldaError as error:
            raise WouldaError(f"Agent {self.setting.agent.label!r}, at step {self.clock}: {error}") from None
        self.clock += player.copies
        situation, address = simulator.situation, simulator.address
        step = simulator.step_checked(arms.copy())
        recorded = simulator.recorded if self.truth.record else {}
        self._unscored.append(_Round(arms, situation, address, recorded, step.reward.copy(), simulator.ended))
        if len(self._unscored) >= self._patience or self.finished:
            self._score()
        if player.menu is not None:
            step = step._replace(action=np.array(actions))
        return step if player.observes else step._replace(obs=player.shown(step.obs), next_obs=player.shown(step.obs))

    def finish(self) -> None:
        """Play all the steps: in one kernel where both the problem and the agent are kernels."""
        agent, simulator = self.player.agent, self.simulator
        from_tables = not (self.truth.regret or self.setting.problem.costs)
        if isinstance(agent, KernelAgent) and isinstance(simulator, CompiledSimulator) and from_tables:
            self._finish_in_kernel(agent, simulator)
        else:
            self.finish_by_steps()

    def finish_by_steps(self) -> None:
        """Play all the steps through `step`."""
        agent = self.player.agent
        if hasattr(agent, "drive"):
            agent.drive(self.seen, self.step, lambda: self.finished)
        update = getattr(self._watch or agent, "update", lambda step: None)
        while not self.finished:
            update(self.step(agent.act(*self.seen(), **with_mask(self.simulator.mask))))

    def curves(self) -> dict[str, Array]:
        """Each metric at each checkpoint, as `[run, checkpoint]`, and as `METRIC_error` the error of an estimated one.

        One of episodes is NaN until an episode has ended. This uses up the tally.
        """
        history, truth, problem = self.tally.history, self.truth, self.setting.problem
        curves = {"reward": np.divide(history[row.REWARD], self.ends[:, None], out=history[row.REWARD])}
        if not truth.no_regret:
            curves["counterfactual_regret"] = history[row.REGRET]
            curves["interventional_regret"] = np.subtract(history[row.REGRET], history[row.EDGE], out=history[row.EDGE])
        if not truth.no_regret and not problem.sequential and truth.optimum.kind != "exact":
            curves["counterfactual_regret_error"] = history[row.ERROR]
            curves["interventional_regret_error"] = (
                history[row.ERROR] + truth.value_of_intent_error * self.ends[:, None]
            )
        if problem.costs:
            curves["cost"] = history[row.COST]
        if problem.sequential:
            self._count_last_episodes()
            curves["episode_return"] = history[row.RECENT_RETURN] / self.player.copies
        if truth.future is not None:
            curves["episode_regret"] = history[row.EPISODE_REGRET] / self.player.copies
        return {name: curve.T for name, curve in curves.items()}

    def _may_hide_a_memory(self) -> bool:
        agent = self.player.agent
        if self.setting.agent.is_built_in or not self.setting.problem.sequential:
            return False
        return hasattr(agent, "update") and hasattr(agent, "recommend") and getattr(agent, "remembers", True)

    def _count_last_episodes(self) -> None:
        """The episode under way is left out, unless it has stalled. With no other, it stands in for their regret."""
        totals, history, problem = self.tally.totals, self.tally.history, self.setting.problem
        age, finished = self.simulator.t, totals[row.EPISODES]
        stalled = age * finished > _STALLED * (self.clock // self.player.copies - age)
        if not (problem.horizon or problem.time_limit):
            stalled |= (finished == 0) & (age >= TEST_EPISODE_STEPS)
        cut_off(totals, stalled)
        history[row.RECENT_RETURN, -1] = totals[row.RECENT_RETURN].reshape(-1, self.player.copies).sum(axis=1)
        cut_off(totals, totals[row.EPISODES] == 0)
        history[row.EPISODE_REGRET, -1] = totals[row.EPISODE_REGRET].reshape(-1, self.player.copies).sum(axis=1)

    def _finish_in_kernel(self, agent: KernelAgent, simulator: CompiledSimulator) -> None:
        player, briefing = self.player, self.player.briefing
        menu = np.empty(0, np.int32) if player.menu is None else player.menu
        wiring = Wiring(
            briefing.intents * player.observes, int(briefing.intent), menu, simulator.assembly.feedback_slots.start
        )
        world, own = (*simulator.world, True), (agent.state, agent.turn)
        kernels = address_of(advance, *world), address_of(agent.choose, *own), address_of(agent.learn, *own)
        loop = machine_code(play_steps, kernels, world, *own, wiring, self.tally, 0)
        together = 1 + _FIRST_CALL // agent.turn.scores.size
        while not self.finished:
            steps, started = min(together, agent.prepare(), self.setting.steps - self.clock), time.perf_counter()
            if status := loop(kernels, world, agent.state, agent.turn, wiring, self.tally, steps):
                raise simulator.error(status)
            together = 1 + int(steps * _SECONDS_PER_CALL / (time.perf_counter() - started + 1e-6))
            self.clock += steps
            self._report()

    def _score(self) -> None:
        """Add the unscored rounds to the tally."""
        rounds, self._unscored, tally, problem = self._unscored, [], self.tally, self.setting.problem
        if self.truth.regret:
            recorded = {name: np.concatenate([each.recorded[name] for each in rounds]) for name in self.truth.record}
            noise = AddressedNoise(self.setting.seed, "regret", np.concatenate([one.address for one in rounds], axis=1))
            found = self.truth.regret(recorded, np.concatenate([each.arms for each in rounds]), noise)
            regrets = np.array([each for each in found if each is not None])
        for number, (arms, situation, address, _, reward, ended) in enumerate(rounds):
            clock = self.clock - (len(rounds) - 1 - number) * self.player.copies
            due = self._reached < len(self.ends) and clock >= self.ends[self._reached]
            before = tally.totals.copy() if due else tally.totals
            if len(tally.gaps):
                self._add_regret(tally, situation, arms, address[STEP])
            if self.truth.regret:
                own = regrets[:, number * len(arms) : (number + 1) * len(arms)]
                tally.totals[row.REGRET : row.REGRET + len(own)] += own
            if problem.costs:
                tally.totals[row.COST] += problem.arms.cost(arms, problem.costs)
            add_reward(tally.totals, tally.discount, reward, ended)
            if due:
                self._keep(before, clock)

    @cached_property
    def _add_regret(self) -> Callable[[Tally, Array, Array, Array], None]:
        """The kernel, without the check of a tuple's types that would take longer than its work."""
        column = self.simulator.situation
        kernel: Callable[..., None] = machine_code(add_regret, self.tally, column, column, column)
        return kernel

    def _keep(self, before: Array, clock: int) -> None:
        """Fill the checkpoints that fall in the round up to `clock`, each with the copies that came before it."""
        copies, history = self.player.copies, self.tally.history
        reached = int(np.searchsorted(self.ends, clock, side="right"))
        old, new = (totals[: len(history)].reshape(len(history), -1, copies) for totals in (before, self.tally.totals))
        for checkpoint in range(self._reached, reached):
            counted = np.arange(copies) < self.ends[checkpoint] - (clock - copies)
            history[:, checkpoint] = np.where(counted, new, old).sum(axis=2)
        self._reached = reached
        self._report()

    def _report(self) -> None:
        played = min(self.clock, self.setting.steps)
        self.progress((played - self._reported) * len(self.runs))
        self._reported = played

"""A batch of runs under way: the simulator, as its player sees it, with every step scored."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from woulda.agents.kernel_agent import KernelAgent
from woulda.arrays import Array
from woulda.compiled import address_of, machine_code
from woulda.envs.simulator import simulate
from woulda.envs.simulator.compiled import CompiledSimulator
from woulda.envs.simulator.episodes import advance
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.experiments.play import tally as row
from woulda.experiments.play.setting import Player, Setting
from woulda.experiments.play.tally import Tally, Wiring, add_regret, add_reward, play_steps

CHECKPOINTS = 100
_RECENT = 10  # checkpoints, over which `episode_return` is averaged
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
        self.simulator = simulate(
            problem,
            seed=setting.seed,
            **self.player.lanes(runs),
            intent=setting.intent,
            feedback=setting.agent.access.feedback,
            record=tuple(dict.fromkeys([*record, *self.truth.record])),
            situation=self.truth.situation,
        )
        self.ends, self.clock, self._reached, self._reported = checkpoints(setting.steps), 0, 0, 0
        self._unscored: list[_Round] = []
        self._patience = _SCORED_TOGETHER // self.simulator.size if self.truth.record else 0
        gaps = np.empty((0, 0)) if self.truth.gaps is None else np.require(self.truth.gaps, float, ["C", "W"])
        edge = (
            gaps if self.truth.edge is None else np.require(self.truth.edge.reshape(len(gaps), -1), float, ["C", "W"])
        )
        totals = np.zeros((row.WEIGHT + 1, self.simulator.size))
        totals[row.WEIGHT] = 1
        kept = row.RETURN if problem.sequential else row.COST if problem.roles.costs else row.EDGE
        history = np.empty((kept + 1, len(self.ends), len(runs)))
        self.tally = Tally(totals, history, self.ends, gaps, edge, float(problem.discount * problem.sequential))

    @property
    def finished(self) -> bool:
        """Whether all its steps have been played."""
        return self.clock >= self.setting.steps

    def seen(self) -> tuple[Array, Array | None, Array]:
        """The arguments of the agent's `act`."""
        return self.player.shown(self.simulator.obs), self.simulator.intent, self.simulator.t

    def step(self, actions: object) -> Step:
        """Play and score the agent's actions, and return what it may know of the step."""
        player, simulator = self.player, self.simulator
        try:
            arms = player.arms(actions)
        except WouldaError as error:
            raise WouldaError(f"Agent {self.setting.agent.label!r}, at step {self.clock}: {error}") from None
        self.clock += player.copies
        situation, step = simulator.situation, simulator.step_checked(arms.copy())
        recorded = simulator.recorded if self.truth.record else {}
        self._unscored.append(_Round(arms, situation, recorded, step.reward.copy(), simulator.ended))
        if len(self._unscored) >= self._patience or self.finished:
            self._score()
        if player.menu is not None:
            step = step._replace(action=np.array(actions))
        return step if player.observes else step._replace(obs=player.shown(step.obs), next_obs=player.shown(step.obs))

    def finish(self) -> None:
        """Play all the steps: in one kernel where both the problem and the agent are kernels."""
        agent, simulator = self.player.agent, self.simulator
        from_tables = not (self.truth.regret or self.setting.problem.roles.costs)
        if isinstance(agent, KernelAgent) and isinstance(simulator, CompiledSimulator) and from_tables:
            self._finish_in_kernel(agent, simulator)
        else:
            self.finish_by_steps()

    def finish_by_steps(self) -> None:
        """Play all the steps through `step`."""
        agent = self.player.agent
        if hasattr(agent, "drive"):
            agent.drive(self.seen, self.step, lambda: self.finished)
        while not self.finished:
            agent.update(self.step(agent.act(*self.seen())))

    def curves(self) -> dict[str, Array]:
        """Each metric that has a value at every checkpoint, as `[run, checkpoint]`. It uses up the tally's history."""
        history = self.tally.history
        curves = {"reward": np.divide(history[row.REWARD], self.ends[:, None], out=history[row.REWARD])}
        if self.truth.gaps is not None or self.truth.regret:
            curves["counterfactual_regret"] = history[row.REGRET]
            curves["interventional_regret"] = np.subtract(history[row.REGRET], history[row.EDGE], out=history[row.EDGE])
        if self.setting.problem.roles.costs:
            curves["cost"] = history[row.COST]
        if self.setting.problem.sequential:
            running = history[row.RETURN] / self.player.copies
            curves["episode_return"] = _recent_return(history[row.RETURNS], history[row.EPISODES], running)
        return {name: curve.T for name, curve in curves.items()}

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
            regrets = np.array(self.truth.regret(recorded, np.concatenate([each.arms for each in rounds])))
        for number, (arms, situation, _, reward, ended) in enumerate(rounds):
            clock = self.clock - (len(rounds) - 1 - number) * self.player.copies
            due = self._reached < len(self.ends) and clock >= self.ends[self._reached]
            before = tally.totals.copy() if due else tally.totals
            if len(tally.edge):
                add_regret(tally.totals, tally.gaps, tally.edge, situation, arms)
            if self.truth.regret:
                tally.totals[row.REGRET : row.EDGE + 1] += regrets[:, number * len(arms) : (number + 1) * len(arms)]
            if problem.roles.costs:
                tally.totals[row.COST] += problem.arms.cost(arms, problem.roles.costs)
            add_reward(tally.totals, tally.discount, reward, ended)
            if due:
                self._keep(before, clock)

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


def _recent_return(returns: Array, episodes: Array, running: Array) -> Array:
    """The mean return of the episodes that ended lately; failing that, of all; failing that, of the one under way."""

    def lately(totals: Array) -> Array:
        return np.concatenate([totals[:_RECENT], totals[_RECENT:] - totals[:-_RECENT]])

    overall = np.where(episodes > 0, returns / np.maximum(episodes, 1), running)
    return np.where(lately(episodes) > 0, lately(returns) / np.maximum(lately(episodes), 1), overall)

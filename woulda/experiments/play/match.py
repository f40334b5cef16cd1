"""A batch of runs under way: the simulator, as its player sees it, with every step scored.

A `Match` is the `Environment` that its agent drives. Where the problem and the agent are both kernels, `_play_steps`
does the same in one fused loop.
"""

import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import call_closure, closure, inline_kernel, inplace_kernel, machine_code
from woulda.agents.kernel_agent import KernelAgent, Turn
from woulda.agents.state import capture_data, capture_generators, restore_data, restore_generators
from woulda.agents.waiting import longest_wait
from woulda.envs.briefing import Briefing
from woulda.envs.simulator import Simulator
from woulda.envs.simulator.compiled import CompiledSimulator
from woulda.envs.simulator.episodes import ACTION, ENDED, INTENT, LAST_INTENT, LAST_OBS, OBS, SITUATION, TRUNCATED
from woulda.envs.step import MASK, NEXT_MASK, Step
from woulda.errors import WouldaError
from woulda.experiments.play.curriculum import InSequence
from woulda.experiments.play.metrics import PlayedStep, RunningMetrics, Scorer, add_regret, add_reward
from woulda.experiments.play.monitor import Monitor
from woulda.experiments.play.resuming import Keeper
from woulda.experiments.play.setting import Player, Setting
from woulda.scm_core.kernels import PAID, STEP

_FIRST_CALL = 20_000  # arms scored by the first kernel call
_WHOLE_FIELDS = 5
_RULED_OUT = -(2**31)  # a status that no simulator gives
_SECONDS_PER_CALL = 0.1  # of later ones, so that progress shows and Ctrl-C is heard. It changes no result.


class Stint(ABC):
    """A player's `steps` on one simulator, as an `Environment`.

    An agent that declares `copies` plays that many episodes of each run side by side, and all their steps count.
    """

    def __init__(self, setting: Setting, player: Player, simulator: Simulator, steps: int) -> None:
        self.setting = setting
        self.player = player
        self.simulator = simulator
        self.steps = steps
        self.clock = 0
        self._sees_intent = setting.intent

    @property
    def finished(self) -> bool:
        """Whether all its steps have been played."""
        return self.clock >= self.steps

    @property
    def mask(self) -> Array | None:
        """Which arms are allowed now, where not all are and the agent takes a mask."""
        return self.simulator.mask if self.player.takes_mask else None

    def seen(self) -> tuple[Array, Array | None, Array]:
        """The arguments of the agent's `act`."""
        simulator = self.simulator
        return self.player.shown(simulator.obs), simulator.intent if self._sees_intent else None, simulator.t

    @abstractmethod
    def rest(self) -> None:
        """Hear that the agent is between two steps."""

    def step(self, actions: object) -> Step:
        """Play the agent's actions, and return what it may know of the step."""
        player = self.player
        arms = self._checked(actions)
        self.clock += player.agent.copies
        step = self._play(arms)
        if player.menu is not None:
            step = step._replace(action=np.array(actions))
        if player.observes and not player.flatten:
            return step
        return step._replace(obs=player.shown(step.obs), next_obs=player.shown(step.next_obs))

    def play_fused(self, agent: KernelAgent, ring: "_Ring", metrics: RunningMetrics, cut: bool) -> None:
        """Play all its steps in the kernel. `cut` truncates the episodes that the last of them leaves under way."""
        simulator = self.simulator
        assert isinstance(simulator, CompiledSimulator)
        before = int(agent.turn.clock[0]) - self.clock
        wiring = _Wiring.of(self.player, agent, simulator, before + self.steps if cut else 0)
        state = agent.state
        metrics = metrics._replace(checkpoints=metrics.checkpoints + before)
        play_steps = machine_code(_play_steps, wiring, ring, metrics, agent.turn, 0)
        together = 1 + _FIRST_CALL // agent.turn.scores.size
        while not self.finished:
            steps = min(together, agent.prepare(), self._next_stop() - self.clock)
            if agent.state is not state:  # `prepare` made room in it.
                state, wiring = agent.state, _Wiring.of(self.player, agent, simulator, wiring.cut)
            started = time.perf_counter()
            status = play_steps(wiring, ring, metrics, agent.turn, steps)
            if status == _RULED_OUT:
                self.clock = int(agent.turn.clock[0]) - before
                self._checked(agent.turn.action)  # raises, and says what is allowed
            if status:
                raise simulator.error(status)
            together = 1 + int(steps * _SECONDS_PER_CALL / (time.perf_counter() - started + 1e-6))
            self.clock += steps
            self._report()
            self.rest()

    def _next_stop(self) -> int:
        """The step at which the fused loop must return."""
        return self.steps

    def _checked(self, actions: object) -> Array:
        """The agent's actions as the problem's arms, if they are valid and allowed."""
        try:
            arms = self.player.arms(actions)
            if self.setting.problem.masked:
                self.simulator.require_allowed(arms, self.simulator.mask)
        except WouldaError as error:
            raise WouldaError(f"Agent {self.setting.agent.label!r}, at step {self.clock}: {error}") from None
        return arms

    @abstractmethod
    def _play(self, arms: Array) -> Step:
        """Step the simulator, once the clock has moved on."""

    def _report(self) -> None:  # noqa: B027
        """Tell whoever waits how far it has got."""


class _Practice(Stint):
    """The steps on one source task. They are not scored, and the last truncates the episodes under way."""

    def __init__(self, match: "Match", simulator: Simulator, steps: int) -> None:
        super().__init__(match.setting, match.player, simulator, steps)
        self._match = weakref.proxy(match)  # A circle would keep a finished batch in memory.

    def rest(self) -> None:
        self._match.rest()

    def _play(self, arms: Array) -> Step:
        step = self.simulator.step_checked(arms.copy())
        return step._replace(truncated=~step.terminated) if self.finished else step


class Match(Stint):
    """Some runs of one setting. `record` names variables for `simulator.recorded`.

    With `copies` and `steps` in all, the last round counts only for the first few copies.

    Attributes:
        keeper: What writes its checkpoints, if anything does.
    """

    def __init__(
        self, setting: Setting, runs: range, progress: Callable[[int], None] | None = None, record: tuple[str, ...] = ()
    ) -> None:
        problem = setting.problem
        self.runs = runs
        self.truth = problem.truth
        player = Player.of(setting, runs)
        copies = player.agent.copies
        lanes, episodes = player.lanes(runs)
        shown = setting.shown._replace(episode=episodes)
        scored = shown._replace(
            record=tuple(dict.fromkeys([*record, *self.truth.record])), situation=self.truth.situation
        )
        if setting.metrics:
            scored = scored._replace(intent=problem.reveals_intent, feedback=True)
        super().__init__(setting, player, problem.simulate(lanes, setting.seed, scored), setting.steps)
        self.scorer = Scorer(problem, max(setting.steps, 1), setting.seed, len(runs), copies, setting.evaluate_every)
        self.monitor = Monitor(setting, player, runs, self.scorer)
        self._practices = []
        for number, task in enumerate(setting.curriculum, 1):
            simulator = task.problem.simulate(lanes, setting.seed, shown._replace(stream=f"curriculum {number}"))
            self._practices.append(_Practice(self, simulator, task.rounded(copies)))
        self.keeper: Keeper | None = None
        self._progress = progress
        self._reported = 0
        self._rested = 0  # the `clock` at the last rest
        self._ring = _Ring.of(player.agent.origin.briefing) if self._can_fuse() else None

    def finish(self) -> None:
        """Play the curriculum, and all the steps that are left."""
        agent = self.player.agent
        if self._ring is None:
            self.drive()
            return
        assert isinstance(agent, KernelAgent)
        for practice in self._practices:
            practice.play_fused(agent, self._ring, self.scorer.running.unscored(practice.steps), cut=True)
        if not self.finished:
            self.play_fused(agent, self._ring, self.scorer.running, cut=False)

    def drive(self) -> None:
        """`finish`, one step at a time."""
        left = [each for each in self._stints if not each.finished]
        if left:
            self.player.agent.drive(InSequence(left) if self._practices else self)

    def curves(self) -> dict[str, Array]:
        """See `Scorer.curves`."""
        return self.scorer.curves(self.clock, self.simulator.t)

    def rest(self) -> None:
        if self.clock >= self.monitor.due:
            self.monitor.visit(self.clock)
        if self.keeper and not self.finished:
            stride = 1 if self._ring else self.clock - self._rested
            self._rested = self.clock
            self.keeper.rest(self.snapshot, is_last=self.clock + stride >= self.steps)

    def snapshot(self) -> dict[str, Any]:
        """All that decides how the runs go on from a rest."""
        agent, ring = self.player.agent, self._ring
        stints = [(each.clock, None if each.finished else each.simulator.snapshot()) for each in self._stints]
        scores = self.scorer.snapshot(self.clock), self.monitor.snapshot()
        return {
            "agent": agent.snapshot(of_the_run=True),
            "plans_by_steps": agent.origin.plans_by_steps,
            "generators": None if self.setting.agent.is_built_in else capture_generators(),
            "world": capture_data([stints, scores, ring and (ring.codes, ring.reward)], "the world"),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from a snapshot of the same runs, of as many steps or fewer."""
        agent = self.player.agent
        agent.restore(state["agent"], of_the_run=True)
        if state["plans_by_steps"]:
            agent.origin.note_plan()
        stints, (scored, monitored), waiting = restore_data(state["world"], "the world")
        for stint, (clock, simulated) in zip(self._stints, stints, strict=True):
            stint.clock = clock
            if not stint.finished:
                stint.simulator.restore(simulated)
        self.scorer.restore(scored, self.clock)
        self.monitor.restore(monitored, self.clock)
        if self._ring:
            self._ring.codes[:], self._ring.reward[:] = waiting
        if state["generators"]:
            restore_generators(state["generators"])
        self._rested = self.clock

    def step(self, actions: object) -> Step:
        if self.clock >= self.monitor.due:  # An agent that drives itself may go long without a rest.
            self.monitor.visit(self.clock)
        return super().step(actions)

    def _next_stop(self) -> int:
        rests_before_last = self.keeper and self.keeper.is_long and self.clock < self.steps - 1
        return min(self.steps - bool(rests_before_last), self.monitor.next_evaluation(self.clock))

    @property
    def _stints(self) -> list[Stint]:
        return [*self._practices, self]

    def _can_fuse(self) -> bool:
        """The ring counts steps by the agent's clock, which in a loaded one does not start at 0."""
        setting, agent = self.setting, self.player.agent
        if not isinstance(agent, KernelAgent) or setting.metrics or (agent.played and longest_wait(agent.briefing)):
            return False
        scored_by_tables = not (self.truth.regret or setting.problem.costs)
        by_tables = scored_by_tables and (setting.problem.allowed is not None or self.mask is None)
        return by_tables and all(isinstance(each.simulator, CompiledSimulator) for each in self._stints)

    def _play(self, arms: Array) -> Step:
        simulator = self.simulator
        situation, address = simulator.situation, simulator.address
        step = simulator.step_checked(arms.copy())
        recorded = simulator.recorded if self.truth.record else {}
        reached = self.scorer.reached
        self.scorer.add(PlayedStep(self.clock, arms, situation, address, recorded, step.reward.copy(), simulator.ended))
        if self.scorer.reached > reached:
            self._report()
        if self.setting.metrics:
            self.monitor.step_means.add(step, self.clock)
            return self._as_briefed(step)
        return step

    def _as_briefed(self, step: Step) -> Step:
        """Without what only users' metrics may read."""
        if not self._sees_intent:
            step = step._replace(intent=None, next_intent=None)
        if self.setting.agent.access.feedback:
            return step
        masks = (MASK, NEXT_MASK) if self.setting.problem.masked else ()
        return step._replace(feedback={name: step.feedback[name] for name in masks})

    def _report(self) -> None:
        played = min(self.clock, self.setting.steps)
        if self._progress:
            self._progress((played - self._reported) * len(self.runs))
        self._reported = played


class _Wiring(NamedTuple):
    """What joins a simulator to an agent. The arrays from `obs` on are views of the simulator's."""

    advance: Array  # the closure of the simulator's kernel
    choose: Array  # and those of the agent's two
    learn: Array
    obs_stride: int  # in the agent's context; 0 for what it does not see
    intent_stride: int
    menu: Array  # empty if its actions are the problem's arms
    allowed: Array  # [obs, arm]; empty if the agent gets no mask
    masked: bool  # whether the other arms are ruled out, and not just duplicates
    cut: int  # the number of the step that truncates all episodes, or 0
    obs: Array
    intent: Array
    t: Array
    situation: Array
    action: Array
    reward: Array
    ended: Array
    next_obs: Array
    next_intent: Array
    feedback: Array  # [variable, run]

    @classmethod
    def of(cls, player: Player, agent: KernelAgent, simulator: CompiledSimulator, cut: int) -> "_Wiring":
        state = simulator.state
        allowed = simulator.task.allowed if player.takes_mask else None
        return cls(
            advance=closure(simulator.advance.compiled, *simulator.advance.args),
            choose=closure(agent.choose, agent.state, agent.turn),
            learn=closure(agent.learn, agent.state, agent.turn),
            obs_stride=agent.briefing.intents if player.observes else 0,
            intent_stride=1 if agent.briefing.intent else 0,
            menu=np.empty(0, np.int32) if player.menu is None else player.menu,
            allowed=np.empty((0, 0), bool) if allowed is None else allowed.copy(),
            masked=simulator.task.masked,
            cut=cut,
            obs=state[OBS],
            intent=state[INTENT],
            t=state[STEP],
            situation=state[SITUATION],
            action=state[ACTION],
            reward=simulator.reals[PAID],
            ended=state[ENDED],
            next_obs=state[LAST_OBS],
            next_intent=state[LAST_INTENT],
            feedback=state[simulator.assembly.feedback_slots.start :],
        )


class _Ring(NamedTuple):
    """The fused loop's `Mailbox`. Step n waits in slot n modulo their number. There are none if no step waits."""

    delay: int
    batch: int
    steps: int  # of the run, after which all that is left is handed over
    codes: Array  # [slot, field, run]: `_whole_fields`, and then the feedback
    reward: Array  # [slot, run]

    @classmethod
    def of(cls, briefing: Briefing) -> "_Ring":
        wait = longest_wait(briefing)
        slots = wait + 1 if wait else 0
        codes = np.empty((slots, _WHOLE_FIELDS + len(briefing.finite_feedback), briefing.runs), np.int32)
        return cls(briefing.delay, briefing.batch, briefing.steps, codes, np.empty((slots, briefing.runs)))


@inline_kernel
def _copy(source: Array, out: Array) -> None:
    for run in range(len(out)):
        out[run] = source[run]


@inline_kernel
def _context(wiring: _Wiring, obs: Array, intent: Array, out: Array) -> None:
    for run in range(len(out)):
        out[run] = obs[run] * np.int32(wiring.obs_stride) + intent[run] * np.int32(wiring.intent_stride)


@inline_kernel
def _whole_fields(turn: Turn) -> tuple[Array, ...]:
    return turn.context, turn.t, turn.action, turn.next_context, turn.ended


@inline_kernel
def _post(turn: Turn, ring: _Ring) -> int:
    """Put the step just played into the ring. Returns `steps_due`, or at the end of the run all its steps."""
    slot = turn.clock[0] % len(ring.reward)
    codes = ring.codes[slot]
    for field, values in enumerate(_whole_fields(turn)):
        _copy(values, codes[field])
    for variable in range(len(turn.feedback)):
        _copy(turn.feedback[variable], codes[_WHOLE_FIELDS + variable])
    _copy(turn.reward, ring.reward[slot])
    played: int = turn.clock[0] + 1
    return played if played == ring.steps else max(played - ring.delay, 0) // ring.batch * ring.batch


@inline_kernel
def _fetch(ring: _Ring, turn: Turn) -> None:
    """Put the oldest step of the ring into the turn."""
    slot = turn.learned[0] % len(ring.reward)
    codes = ring.codes[slot]
    for field, values in enumerate(_whole_fields(turn)):
        _copy(codes[field], values)
    for variable in range(len(turn.feedback)):
        _copy(codes[_WHOLE_FIELDS + variable], turn.feedback[variable])
    _copy(ring.reward[slot], turn.reward)


@inplace_kernel
def _play_steps(wiring: _Wiring, ring: _Ring, metrics: RunningMetrics, turn: Turn, steps: int) -> int:
    """Play some steps, and fill the checkpoints that they reach. Returns 0, `_RULED_OUT` or the simulator's fault."""
    checkpoint = 0
    while metrics.checkpoints[checkpoint] <= turn.clock[0]:
        checkpoint += 1
    for _ in range(steps):
        _context(wiring, wiring.obs, wiring.intent, turn.context)
        _copy(wiring.t, turn.t)
        for arm in range(wiring.allowed.shape[1]):
            for run in range(len(turn.action)):
                turn.allowed[arm, run] = wiring.allowed[np.uint32(wiring.obs[run]), arm]
        call_closure(wiring.choose)
        if wiring.masked:
            for run in range(len(turn.action)):
                if not turn.allowed[turn.action[run], run]:
                    return _RULED_OUT
        _copy(turn.action, wiring.action)
        if len(wiring.menu):
            for run in range(len(turn.action)):
                wiring.action[run] = wiring.menu[turn.action[run]]
        add_regret(metrics, wiring.situation, wiring.action, wiring.t)
        status = call_closure(wiring.advance)
        if status:
            return int(status)
        _copy(wiring.reward, turn.reward)
        _copy(wiring.ended, turn.ended)
        if turn.clock[0] + 1 == wiring.cut:
            for run in range(len(turn.ended)):
                turn.ended[run] = turn.ended[run] or TRUNCATED
        _context(wiring, wiring.next_obs, wiring.next_intent, turn.next_context)
        for variable in range(len(turn.feedback)):
            _copy(wiring.feedback[variable], turn.feedback[variable])
        add_reward(metrics.totals, metrics.by_episode, metrics.episodes, metrics.discount, turn.reward, turn.ended)
        due = _post(turn, ring) if len(ring.reward) else turn.clock[0] + 1
        while turn.learned[0] < due:
            if len(ring.reward):
                _fetch(ring, turn)
            call_closure(wiring.learn)
            turn.learned[0] += 1
        turn.clock[0] += 1
        if turn.clock[0] == metrics.checkpoints[checkpoint]:
            for metric in range(len(metrics.history)):
                _copy(metrics.totals[metric], metrics.history[metric, checkpoint])
            checkpoint += 1
    return 0

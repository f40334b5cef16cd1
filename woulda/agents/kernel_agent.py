"""Agents whose choosing and learning are kernels. On a tabulated problem, a whole experiment is then one loop."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel, kernel
from woulda.agents.checked import CheckedAgent
from woulda.agents.protocol import Dice, require_finite
from woulda.envs.briefing import Briefing
from woulda.envs.step import Step, feedback_codes
from woulda.scm_core.philox import philox, uniform

TIE_BREAK = -1  # The element of a run's noise that `pick_best` uses. An agent's own elements count up from 0.
ROW, ARM, RUN = range(3)  # of `Turn.lanes`
FEW_RUNS = 8  # Below this, a loop over runs is too short to vectorise.


class Turn(NamedTuple):
    """What an agent's kernels read and write, with one item for each run.

    `choose(state, turn)` reads `context` and `t`, and writes `action`. `learn(state, turn)` also reads the rest.
    A *lane* is one arm of one run, numbered as in `scores.flat`. A loop over lanes is long whichever of them are many.
    """

    context: Array  # obs * intents + intent
    t: Array
    action: Array
    reward: Array
    next_context: Array  # within the same episode
    ended: Array  # 0, or 1 if terminated, or 2 if truncated
    feedback: Array  # [variable, run]: positions of the finite feedback, if the agent asked for it
    scores: Array  # [arm, run], for `pick_best`
    lanes: Array  # [ROW, lane] is its run's place in the batch, and [RUN, lane] that run's number
    top: Array  # scratch space
    ties: Array  # scratch space
    words: Array  # [4, run]: the noise that `explore` has drawn for four steps
    key: Any  # With `run` and `clock`, the address of the agent's noise.
    run: Array
    clock: Array  # one item: how many steps came before this one


class KernelAgent(CheckedAgent):
    """An `Agent` made of a tuple of arrays, two kernels that work on it, and `guess(context, t)` for `recommend`.

    `guess` is plain NumPy, and scores every arm. Its arguments are `[question, run]`. `candidates` is the number
    of arms that the kernels score, where that is not all of them.
    """

    def __init__(
        self,
        briefing: Briefing,
        dice: Dice,
        state: Any,
        choose: Callable[[Any, Turn], None],
        learn: Callable[[Any, Turn], None],
        guess: Callable[[Array, Array], Array],
        candidates: int | None = None,
    ) -> None:
        require_finite(briefing)
        super().__init__(briefing)
        self.dice, self.state, self.choose, self.learn, self.guess = dice, state, choose, learn, guess
        self._context, self._listed, runs = briefing.context, briefing.finite_feedback, briefing.runs
        context, t, action, next_context, ended, ties = (np.zeros(runs, np.int32) for _ in range(6))
        feedback = np.zeros((len(self._listed), runs), np.int32)
        scores = np.zeros((candidates or len(briefing.arms), runs))
        arm, row = np.indices(scores.shape).reshape(2, -1)
        lanes = np.array([row, arm, dice.runs[row]], np.uint32)
        self.turn = Turn(
            *(context, t, action, np.zeros(runs), next_context, ended, feedback, scores, lanes, np.zeros(runs), ties),
            *(np.zeros((4, runs), np.uint32), dice.key, dice.runs, np.zeros(1, np.int64)),
        )

    def prepare(self) -> int:
        """Do any work that kernels cannot. Returns how many steps they may then play."""
        return sys.maxsize

    def act_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        self.prepare()
        self.turn.context[:], self.turn.t[:] = self._context(obs, intent), t
        self.choose(self.state, self.turn)
        return self.turn.action.copy()

    def update_checked(self, step: Step) -> None:
        self.prepare()
        turn = self.turn
        turn.context[:], turn.t[:] = self._context(step.obs, step.intent), step.t
        turn.action[:], turn.reward[:] = step.action, step.reward
        turn.next_context[:], turn.ended[:] = (
            self._context(step.next_obs, step.next_intent),
            step.terminated + 2 * step.truncated,
        )
        if self._listed:
            turn.feedback[:] = feedback_codes(step.feedback, self._listed, len(turn.run))
        self.learn(self.state, turn)
        turn.clock[0] += 1

    def recommend_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        return np.broadcast_to(self.dice.best(self.guess(self._context(obs, intent), t)), t.shape)


@inline_kernel
def roll(turn: Turn, row: int, element: int) -> float:
    """A uniform draw of one run. Within a step, each `element` gives another."""
    return uniform(turn.key, turn.run[row], turn.clock[0], element, 0)  # type: ignore[no-any-return]


@inline_kernel
def spread(values: Array, scores: Array) -> None:
    """Set each arm's item of `scores[arm, run]` to its run's value."""
    arms, runs = scores.shape
    for run in range(runs if runs < FEW_RUNS else 0):
        value = values[run]
        for arm in range(arms):
            scores[arm, run] = value
    for arm in range(0 if runs < FEW_RUNS else arms):
        for run in range(runs):
            scores[arm, run] = values[run]


@inline_kernel
def look_up(table: Array, first: Array, turn: Turn) -> None:
    """Set each run's scores to a row of a table, which starts at `table.flat[first[run]]`."""
    flat, scores, (arms, runs) = table.flat, turn.scores, turn.scores.shape
    for run in range(runs if runs < FEW_RUNS else 0):
        for arm in range(arms):
            scores[arm, run] = flat[first[run] + arm]
    for arm in range(0 if runs < FEW_RUNS else arms):
        for run in range(runs):
            scores[arm, run] = flat[first[run] + arm]


@partial(kernel, _nrt=False, no_cpython_wrapper=True, fastmath={"nnan", "nsz"})
def _highest(scores: Array, run: int) -> float:
    """A running maximum vectorises only where the compiler may ignore NaN."""
    best = -np.inf
    for arm in range(len(scores)):
        best = scores[arm, run] if scores[arm, run] > best else best
    return best


@inline_kernel
def pick_best(turn: Turn) -> None:
    """Set each run's action to the arm with the highest of `turn.scores`, breaking ties at random."""
    scores, top, ties, action = turn.scores, turn.top, turn.ties, turn.action
    arms, runs = scores.shape
    for run in range(runs):
        top[run], ties[run], action[run] = -np.inf, 0, 0
    for run in range(runs if runs < FEW_RUNS else 0):
        best, equal, first = _highest(scores, run), 0, arms - 1
        for arm in range(arms):
            equal, first = equal + (scores[arm, run] == best), min(first, arm if scores[arm, run] == best else arms)
        top[run], ties[run], action[run] = best, equal, first
    for arm in range(0 if runs < FEW_RUNS else arms):
        row = scores[arm]
        for run in range(runs):
            score, best = row[run], top[run]
            ties[run] = np.int32(0 if score > best else ties[run]) + np.int32(score >= best)
            action[run] = np.int32(arm) if score > best else action[run]
            top[run] = score if score > best else best
    for run in range(runs):
        if ties[run] > 1:
            skip, chosen = int(roll(turn, run, TIE_BREAK) * ties[run]), action[run]
            while skip:
                chosen += 1
                skip -= scores[np.uint32(chosen), run] == top[run]
            action[run] = chosen


@inline_kernel
def explore(turn: Turn, epsilon: float) -> None:
    """With chance `epsilon`, replace each run's action by a uniform one. One block of noise serves four steps."""
    clock, words, action, key, number = turn.clock[0], turn.words, turn.action, turn.key, turn.run
    first, second, third, fourth = words[0], words[1], words[2], words[3]
    for run in range(len(action) if clock % 4 == 0 or not words[0, 0] else 0):
        first[run], second[run], third[run], fourth[run] = philox(key, number[run], clock // 4, 0, 0)
    luck, arms = words[clock % 4], len(turn.scores)
    scale = arms / epsilon / 2**32
    for run in range(len(action)):
        arm = (luck[run] + 0.5) * scale
        action[run] = np.int32(arm) if arm < arms else action[run]


@inplace_kernel
def ignore(state: Any, turn: Turn) -> None:
    """The `learn` of an agent that does not."""

"""Agents whose choosing and learning are kernels. On a tabulated problem, a whole experiment is then one loop."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel, kernel
from woulda.agents.base import allowed_arms, may_get_mask
from woulda.agents.checked import CheckedAgent
from woulda.agents.protocol import LOWEST, BatchRng, require_finite
from woulda.agents.state import expect_below, restorable
from woulda.envs.briefing import Briefing
from woulda.envs.simulator.episodes import TERMINATED, TRUNCATED
from woulda.envs.step import Step, feedback_codes
from woulda.scm_core.philox import philox, uniform

TIE_BREAK = -1  # The element of a run's noise that `pick_best` uses. An agent's own elements count up from 0.
_SCORED_TOGETHER = 2048  # questions times arms, for each run
ROW, ARM, RUN = range(3)  # of `Turn.lanes`
FEW_RUNS = 8  # Below this, a loop over runs is too short to vectorise.


@restorable(
    skipped="context t action reward next_context ended feedback scores allowed lanes top ties words key run",
    changing="clock learned",
)
class Turn(NamedTuple):
    """What an agent's kernels read and write, with one item for each run.

    `choose(state, turn)` reads `context`, `t` and `allowed`, and writes `action`. `learn(state, turn)` reads it all.
    Under a delay, other choices come between the two, so `learn` must not read what `choose` left behind.
    A *lane* is one arm of one run, numbered as in `scores.flat`. A loop over lanes is long whichever of them are many.
    """

    context: Array  # obs * intents + intent
    t: Array
    action: Array
    reward: Array
    next_context: Array  # within the same episode
    ended: Array  # 0, TERMINATED or TRUNCATED
    feedback: Array  # [variable, run]: positions of the finite feedback, if the agent asked for it
    scores: Array  # [arm, run], for `pick_best`
    allowed: Array  # [arm, run]: what `choose` may play now. It has no rows where every arm always is.
    lanes: Array  # [ROW, lane] is its run's place in the batch, and [RUN, lane] that run's number
    top: Array  # scratch space: a real number for each run
    ties: Array  # and a whole one
    words: Array  # [4, run]: the noise that `explore` has drawn for four steps
    key: Any  # With `run` and `clock`, the address of the agent's noise.
    run: Array
    clock: Array  # one item: how many steps came before the one being played
    learned: Array  # one item: how many steps have been learned

    @classmethod
    def of(cls, briefing: Briefing, rng: BatchRng, arms: int) -> "Turn":
        """The turn before the first step, of an agent that scores so many arms."""
        runs = briefing.runs
        arm, row = np.indices((arms, runs)).reshape(2, -1)
        return cls(
            context=np.zeros(runs, np.int32),
            t=np.zeros(runs, np.int32),
            action=np.zeros(runs, np.int32),
            reward=np.zeros(runs),
            next_context=np.zeros(runs, np.int32),
            ended=np.zeros(runs, np.int32),
            feedback=np.zeros((len(briefing.finite_feedback), runs), np.int32),
            scores=np.zeros((arms, runs)),
            allowed=np.ones((arms if may_get_mask(briefing) else 0, runs), bool),
            lanes=np.array([row, arm, rng.runs[row]], np.uint32),
            top=np.zeros(runs),
            ties=np.zeros(runs, np.int32),
            words=np.zeros((4, runs), np.uint32),
            key=rng.key,
            run=rng.runs,
            clock=np.zeros(1, np.int64),
            learned=np.zeros(1, np.int64),
        )

    def restored(self, briefing: Briefing) -> None:
        """See `restorable`."""
        expect_below(np.append(self.clock, self.learned), 2**31)


@restorable(skipped="_feedback_values", of_the_run="_has_chosen")
class KernelAgent(CheckedAgent):
    """An agent made of a tuple of arrays, two kernels that work on it, and `guess(context, t)` for `recommend`.

    `guess` is plain NumPy, and scores every arm. Its arguments are `[question, run]`. `candidates` is the number
    of arms that the kernels score, where that is not all of them. `pick_best`, `explore` and `recommend` keep to the
    allowed arms by themselves. `conclude` stands in for the method of that name.
    """

    answers_at_once = True

    def __init__(
        self,
        briefing: Briefing,
        rng: BatchRng,
        state: Any,
        choose: Callable[[Any, Turn], None],
        learn: Callable[[Any, Turn], None],
        guess: Callable[[Array, Array], Array],
        candidates: int | None = None,
        conclude: Callable[[], Mapping[str, Array]] = dict,
    ) -> None:
        require_finite(briefing)
        super().__init__(briefing)
        self.rng = rng
        self.state = state
        self.choose = choose
        self.learn = learn
        self.guess = guess
        self.turn = Turn.of(briefing, rng, candidates or len(briefing.arms))
        self._conclude = conclude
        self._feedback_values = briefing.finite_feedback
        self._has_chosen = False  # at the present `turn.clock`

    def conclude(self) -> Mapping[str, Array]:
        return self._conclude()

    @property
    def played(self) -> int:
        return int(self.turn.learned[0])

    def begin_run(self) -> None:
        self.turn.clock[:] = self.turn.learned

    def prepare(self) -> int:
        """Do any work that kernels cannot. Returns how many steps they may then play, and learn what is due."""
        return sys.maxsize

    def act_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        allowed = allowed_arms(self.briefing, obs, mask)
        self.turn.allowed[:] = True if allowed is None else allowed.T
        if self._has_chosen:  # The last step is still to be learned, and this one needs other noise.
            self.turn.clock[0] += 1
        self._has_chosen = True
        self.prepare()
        self.turn.context[:] = self.briefing.context(obs, intent)
        self.turn.t[:] = t
        self.choose(self.state, self.turn)
        return self.turn.action.copy()

    def update_checked(self, step: Step) -> None:
        self.prepare()
        turn = self.turn
        turn.context[:] = self.briefing.context(step.obs, step.intent)
        turn.t[:] = step.t
        turn.action[:] = step.action
        turn.reward[:] = step.reward
        turn.next_context[:] = self.briefing.context(step.next_obs, step.next_intent)
        turn.ended[:] = TERMINATED * step.terminated + TRUNCATED * step.truncated
        if self._feedback_values:
            turn.feedback[:] = feedback_codes(step.feedback, self._feedback_values, len(turn.run))
        self.learn(self.state, turn)
        turn.learned[0] += 1
        if turn.learned[0] > turn.clock[0]:
            turn.clock[0] += 1
            self._has_chosen = False

    def recommend_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        return self._best(self.briefing.context(obs, intent), t, allowed_arms(self.briefing, obs, mask))

    def recommend_each(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        obs = obs.astype(np.int32)
        context = self.briefing.context(obs, intent)
        t = t.astype(np.int32)
        size = max(1, _SCORED_TOGETHER // len(self.briefing.arms))
        parts = []
        for some in (slice(at, at + size) for at in range(0, len(t), size)):
            allowed = allowed_arms(self.briefing, obs[some], None if mask is None else mask[some])
            parts.append(self._best(context[some], t[some], allowed))
        return np.concatenate(parts)

    def _best(self, context: Array, t: Array, allowed: Array | None) -> Array:
        return np.broadcast_to(self.rng.best(self.guess(context, t), allowed), t.shape)


@inline_kernel
def draw_uniform(turn: Turn, row: int, element: int) -> float:
    """A uniform draw of one run. Within a step, each `element` gives another."""
    return uniform(turn.key, turn.run[row], turn.clock[0], element, 0)  # type: ignore[no-any-return]


@inline_kernel
def is_allowed(turn: Turn, arm: int, run: int) -> bool:
    """Whether a run may play an arm now."""
    return not len(turn.allowed) or bool(turn.allowed[arm, run])


@inline_kernel
def count_allowed(turn: Turn, run: int) -> int:
    """How many arms a run may play now."""
    count = len(turn.scores)
    for arm in range(len(turn.allowed)):
        count -= not turn.allowed[arm, run]
    return count


@inline_kernel
def any_allowed(turn: Turn, run: int, level: float) -> int:
    """The arm at a `level`, from 0 to below 1, among those that a run may play now."""
    chosen = int(level * count_allowed(turn, run))
    for arm in range(len(turn.allowed)):
        chosen += (arm <= chosen) & (not turn.allowed[arm, run])
    return chosen


@inline_kernel
def spread(values: Array, scores: Array) -> None:
    """Set each arm's item of `scores[arm, run]` to its run's value."""
    arms, runs = scores.shape
    if runs < FEW_RUNS:
        for run in range(runs):
            value = values[run]
            for arm in range(arms):
                scores[arm, run] = value
    else:
        for arm in range(arms):
            for run in range(runs):
                scores[arm, run] = values[run]


@inline_kernel
def look_up(table: Array, first: Array, turn: Turn) -> None:
    """Set each run's scores to a row of a table, which starts at `table.flat[first[run]]`."""
    flat = table.flat
    scores = turn.scores
    arms, runs = turn.scores.shape
    if runs < FEW_RUNS:
        for run in range(runs):
            for arm in range(arms):
                scores[arm, run] = flat[first[run] + arm]
    else:
        for arm in range(arms):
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
def _best_run_by_run(turn: Turn) -> None:
    """Set each run's `top` score, how many arms have it (`ties`), and as its `action` the first of them."""
    scores = turn.scores
    arms, runs = scores.shape
    for run in range(runs):
        best = _highest(scores, run)
        equal = 0
        first = arms - 1
        for arm in range(arms):
            equal += scores[arm, run] == best
            first = min(first, arm if scores[arm, run] == best else arms)
        turn.top[run] = best
        turn.ties[run] = equal
        turn.action[run] = first


@inline_kernel
def _best_arm_by_arm(turn: Turn) -> None:
    """The same for many runs. Its inner loop has no branch, so that it vectorises."""
    scores, top, ties, action = turn.scores, turn.top, turn.ties, turn.action
    arms, runs = scores.shape
    for run in range(runs):
        top[run] = -np.inf
        ties[run] = 0
        action[run] = 0
    for arm in range(arms):
        row = scores[arm]
        for run in range(runs):
            score, best = row[run], top[run]
            ties[run] = np.int32(0 if score > best else ties[run]) + np.int32(score >= best)
            action[run] = np.int32(arm) if score > best else action[run]
            top[run] = score if score > best else best


@inline_kernel
def pick_best(turn: Turn) -> None:
    """Set each run's action to the allowed arm with the highest of `turn.scores`, breaking ties at random."""
    scores, top, ties, action = turn.scores, turn.top, turn.ties, turn.action
    for lane in range(turn.allowed.size):
        score = scores.flat[lane]
        scores.flat[lane] = (score if score > LOWEST else LOWEST) if turn.allowed.flat[lane] else -np.inf
    if len(action) < FEW_RUNS:
        _best_run_by_run(turn)
    else:
        _best_arm_by_arm(turn)
    for run in range(len(action)):
        if ties[run] > 1:
            skip = int(draw_uniform(turn, run, TIE_BREAK) * ties[run])
            chosen = action[run]
            while skip:
                chosen += 1
                skip -= scores[np.uint32(chosen), run] == top[run]
            action[run] = chosen


@inline_kernel
def _draw_words(turn: Turn) -> None:
    key, number, words = turn.key, turn.run, turn.words
    first, second, third, fourth = words[0], words[1], words[2], words[3]
    block = turn.clock[0] // 4
    for run in range(len(number)):
        first[run], second[run], third[run], fourth[run] = philox(key, number[run], block, 0, 0)


@inline_kernel
def explore(turn: Turn, epsilon: float) -> None:
    """With probability `epsilon`, replace each run's action by any allowed one. A block of noise serves four steps."""
    clock = turn.clock[0]
    words, action = turn.words, turn.action
    never_drawn = words[0, 0] == 0
    if clock % 4 == 0 or never_drawn:
        _draw_words(turn)
    noise = words[clock % 4]
    if len(turn.allowed):
        for run in range(len(action)):
            level = (noise[run] + 0.5) / epsilon / 2**32
            if level < 1:
                action[run] = any_allowed(turn, run, level)
        return
    arms = len(turn.scores)
    scale = arms / epsilon / 2**32
    for run in range(len(action)):
        arm = (noise[run] + 0.5) * scale
        action[run] = np.int32(arm) if arm < arms else action[run]


@inplace_kernel
def ignore(state: Any, turn: Turn) -> None:
    """The `learn` of an agent that does not."""

"""The course of an episode, as kernels. The first slots of `state[slot, run]` are the same for every problem."""

from typing import NamedTuple

from woulda.arrays import Array
from woulda.compiled import inline_kernel, inplace_kernel
from woulda.scm_core.finite.program import EPISODE, FIRST_FREE_SLOT, STEP, Program, execute

(
    LANE,  # the run's place in the batch
    FRESH,  # 1 where an episode must be started
    ALLOWED,  # whether the initial draw meets `require`
    ACTION,
    ENDED,  # how the last step ended the episode: 0, TERMINATED or TRUNCATED
    LAST_OBS,  # what followed the last step, in the same episode
    LAST_INTENT,
    OBS,
    INTENT,
    SITUATION,  # the row of the regret table
    CLOCK,  # `t`
    DRIFT,  # the phase
    FIRST_CARRIED,
) = range(FIRST_FREE_SLOT, FIRST_FREE_SLOT + 13)
TERMINATED, TRUNCATED = 1, 2
MAX_ATTEMPTS = 10_000
INVALID_ACTION, NO_START = -1, -2


class Layout(NamedTuple):
    """Where a program's stages start, and a problem's sizes. A horizon or time limit of 0 is none."""

    before: int
    after: int
    start: int
    carried: int
    arms: int
    horizon: int
    time_limit: int
    period: int
    phases: int


@inplace_kernel
def close_step(state: Array, horizon: int, time_limit: int) -> int:
    """Count the step, and add the limits to `ENDED`, which holds the terminal variable. Returns how many truncated."""
    step, ended, truncated = state[STEP], state[ENDED], 0
    for run in range(len(step)):
        step[run] += 1
        terminated, late = (ended[run] != 0) | (step[run] == horizon), step[run] == time_limit
        ended[run] = TERMINATED if terminated else TRUNCATED * late
        truncated += ended[run] == TRUNCATED
    return truncated


@inplace_kernel
def next_episodes(state: Array) -> None:
    """Move the runs that have ended on to their next episode, and mark them `FRESH`."""
    episode, step, ended, fresh = state[EPISODE], state[STEP], state[ENDED], state[FRESH]
    for run in range(len(step)):
        fresh[run] = ended[run] != 0
    for run in range(len(step)):
        episode[run] += fresh[run]
    for run in range(len(step)):
        step[run] *= 1 - fresh[run]


@inplace_kernel
def set_clocks(layout: Layout, state: Array, count: int) -> None:
    """Set `t`, which stays within a horizon or time limit, and the phase of a drifting problem."""
    last = max(layout.horizon, layout.time_limit) - 1
    clock, step, phase, episode = state[CLOCK], state[STEP], state[DRIFT], state[EPISODE]
    for run in range(count):
        clock[run] = min(step[run], last) if last >= 0 else step[run]
    for run in range(count if layout.phases > 1 else 0):
        phase[run] = episode[run] // layout.period % layout.phases


@inline_kernel
def _gather(state: Array, slot: int, wanted: int, slots: int, spare: Array) -> int:
    """Copy the first slots of the runs in which `slot` is `wanted` to the front of `spare`."""
    count = 0
    for run in range(state.shape[1]):
        if state[slot, run] == wanted:
            for each in range(slots):
                spare[each, count] = state[each, run]
            count += 1
    return count


@inline_kernel
def _start(program: Program, layout: Layout, state: Array, spare: Array, reals: Array) -> int:
    """Draw `prev(V)` for the fresh runs, again where `require` fails. The attempt is the address's step."""
    count = _gather(state, FRESH, 1, LANE + 1, spare)
    for attempt in range(MAX_ATTEMPTS):
        if count == 0:
            return 0
        for row in range(count):
            spare[STEP, row] = attempt
        status = execute(program, layout.start, spare, reals, spare[LANE], count)
        if status:
            return status
        refused = 0
        for row in range(count):
            if spare[ALLOWED, row]:
                for slot in range(FIRST_CARRIED, FIRST_CARRIED + layout.carried):
                    state[slot, spare[LANE, row]] = spare[slot, row]
            else:
                for slot in range(LANE + 1):
                    spare[slot, refused] = spare[slot, row]
                refused += 1
        count = refused
    return NO_START


@inplace_kernel
def advance(program: Program, layout: Layout, state: Array, spare: Array, reals: Array, act: bool) -> int:
    """If `act`, play `ACTION`. Then start the `FRESH` runs, and compute all that comes before the next action.

    Returns 0, or what went wrong.
    """
    runs, action, ended = state.shape[1], state[ACTION], state[ENDED]
    if act:
        invalid = False
        for run in range(runs):
            invalid |= (action[run] < 0) | (action[run] >= layout.arms)
        status = INVALID_ACTION if invalid else execute(program, layout.after, state, reals, state[LANE], runs)
        if status:
            return status
        if close_step(state, layout.horizon, layout.time_limit):
            count = _gather(state, ENDED, TRUNCATED, FIRST_CARRIED + layout.carried, spare)
            set_clocks(layout, spare, count)
            status = execute(program, layout.before, spare, reals, spare[LANE], count)
            if status:
                return status
            for row in range(count):
                run = spare[LANE, row]
                state[LAST_OBS, run], state[LAST_INTENT, run] = spare[OBS, row], spare[INTENT, row]
        next_episodes(state)
    status = _start(program, layout, state, spare, reals) if layout.carried else 0
    if status:
        return status
    set_clocks(layout, state, runs)
    status = execute(program, layout.before, state, reals, state[LANE], runs)
    for last, seen in ((state[LAST_OBS], state[OBS]), (state[LAST_INTENT], state[INTENT])):
        for run in range(runs if layout.horizon != 1 else 0):
            last[run] = last[run] if ended[run] else seen[run]
    return status

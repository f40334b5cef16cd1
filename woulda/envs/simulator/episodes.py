"""The course of an episode, as kernels. The first slots of `state[slot, run]` are the same for every problem."""

from typing import Any, NamedTuple

from woulda._base.arrays import Array
from woulda._base.compiled import call_at, inline_kernel, inplace_kernel, pasted_kernel

# Importing `execute` names the cache of these kernels after its file too.
from woulda.scm_core.kernels import EPISODE, FIRST_FREE_SLOT, LANE, STEP, Program, execute  # noqa: F401

(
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
) = range(FIRST_FREE_SLOT, FIRST_FREE_SLOT + 12)
TERMINATED, TRUNCATED = 1, 2
START_ATTEMPTS = 10_000  # A `require` that fails so often in a row is taken to be impossible.
INVALID_ACTION, NO_START = -1, -2


class Layout(NamedTuple):
    """Where a program's routines start, and a problem's sizes. A horizon or time limit of 0 is none."""

    execute: int  # the address of that kernel, which a call by name would compile again
    after: int
    start: int
    carried: int  # slots, from `FIRST_CARRIED`
    carried_registers: int  # from 0
    seen_registers: int  # which follow those, and are followed by as many for what was seen last
    arms: int
    horizon: int
    time_limit: int
    clock_limit: int  # the problem's own horizon or time limit, which its tables of `t` cover
    period: int
    phases: int


@inplace_kernel
def _close_step(state: Array, horizon: int, time_limit: int) -> int:
    """Count the step, and add the limits to `ENDED`, which holds the terminal variable. Returns how many truncated."""
    step, ended = state[STEP], state[ENDED]
    truncated = 0
    for run in range(len(step)):
        step[run] += 1
        if (ended[run] != 0) | (step[run] == horizon):
            ended[run] = TERMINATED
        else:
            ended[run] = TRUNCATED if step[run] == time_limit else 0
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
def _set_clocks(layout: Layout, state: Array, count: int) -> None:
    """Set `t`, which stays within its tables, and the phase of a drifting problem."""
    last = layout.clock_limit - 1
    clock, step, phase, episode = state[CLOCK], state[STEP], state[DRIFT], state[EPISODE]
    for run in range(count):
        clock[run] = min(step[run], last) if last >= 0 else step[run]
    if layout.phases > 1:
        for run in range(count):
            phase[run] = episode[run] // layout.period % layout.phases


@inline_kernel
def _run(program: Program, layout: Layout, start: int, state: Array, reals: Array, count: int, registers: Any) -> int:
    return int(call_at(layout.execute, (program, start, state, reals, count, registers)))


@inline_kernel
def _move(source: Any, row: int, first: int, count: int, target: Any, place: int, shift: int) -> None:
    """Copy some of one run's slots or registers to another array, `shift` further on."""
    if source is not None:
        for each in range(first, first + count):
            target[each + shift, place] = source[each, row]


@inline_kernel
def _keep_seen(layout: Layout, registers: Any, ended: Array) -> None:
    if registers is not None:
        for each in range(layout.carried_registers, layout.carried_registers + layout.seen_registers):
            _unless_ended(registers[each], ended, registers[each + layout.seen_registers])


@inline_kernel
def _unless_ended(seen: Array, ended: Array, last: Array) -> None:
    for run in range(len(ended)):
        before, now = last[run], seen[run]
        last[run] = before if ended[run] else now


@pasted_kernel
def _start(
    program: Program, layout: Layout, reals: Array, state: Array, registers: Any, spare: Array, spare_registers: Any
) -> int:
    """Draw `prev(V)` for the fresh runs, again where `require` fails. The attempt is the address's step."""
    count = 0
    for run in range(state.shape[1]):
        if state[FRESH, run]:
            _move(state, run, 0, LANE + 1, spare, count, 0)
            count += 1
    for attempt in range(START_ATTEMPTS):
        if count == 0:
            return 0
        for row in range(count):
            spare[STEP, row] = attempt
        status = _run(program, layout, layout.start, spare, reals, count, spare_registers)
        if status:
            return status
        refused = 0
        for row in range(count):
            if spare[ALLOWED, row]:
                _move(spare, row, FIRST_CARRIED, layout.carried, state, spare[LANE, row], 0)
                _move(spare_registers, row, 0, layout.carried_registers, registers, spare[LANE, row], 0)
            else:
                _move(spare, row, 0, LANE + 1, spare, refused, 0)
                refused += 1
        count = refused
    return NO_START


@pasted_kernel
def _look_beyond(
    program: Program, layout: Layout, reals: Array, state: Array, registers: Any, spare: Array, spare_registers: Any
) -> int:
    """Work out what the truncated runs would have seen next."""
    first_seen = layout.carried_registers
    width = layout.seen_registers
    count = 0
    for run in range(state.shape[1]):
        if state[ENDED, run] == TRUNCATED:
            _move(state, run, 0, FIRST_CARRIED + layout.carried, spare, count, 0)
            _move(registers, run, 0, layout.carried_registers, spare_registers, count, 0)
            count += 1
    _set_clocks(layout, spare, count)
    status = _run(program, layout, 0, spare, reals, count, spare_registers)
    for row in range(count):
        _move(spare, row, OBS, 2, state, spare[LANE, row], LAST_OBS - OBS)
        _move(spare_registers, row, first_seen, width, registers, spare[LANE, row], width)
    return status


@inplace_kernel
def advance(
    program: Program,
    layout: Layout,
    reals: Array,
    state: Array,
    registers: Any,
    spare: Any,
    spare_registers: Any,
    act: bool,
) -> int:
    """If `act`, play `ACTION`. Then start the `FRESH` runs, and compute all that comes before the next action.

    Work on a few of the runs is done in the spare arrays, which a bandit does without. Returns 0, or what went wrong.
    """
    runs = state.shape[1]
    action, ended = state[ACTION], state[ENDED]
    status = 0
    if act:
        invalid = False
        for run in range(runs):
            invalid |= (action[run] < 0) | (action[run] >= layout.arms)
        if invalid:
            return INVALID_ACTION
        status = _run(program, layout, layout.after, state, reals, runs, registers)
        if status:
            return status
        truncated = _close_step(state, layout.horizon, layout.time_limit)
        if spare is not None and truncated:
            status = _look_beyond(program, layout, reals, state, registers, spare, spare_registers)
        next_episodes(state)
    if spare is not None and not status and layout.carried + layout.carried_registers:
        status = _start(program, layout, reals, state, registers, spare, spare_registers)
    if status:
        return status
    _set_clocks(layout, state, runs)
    status = _run(program, layout, 0, state, reals, runs, registers)
    if layout.horizon != 1:
        _unless_ended(state[OBS], ended, state[LAST_OBS])
        _unless_ended(state[INTENT], ended, state[LAST_INTENT])
        _keep_seen(layout, registers, ended)
    return status

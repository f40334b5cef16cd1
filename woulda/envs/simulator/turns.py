"""The course of an episode of several decisions, as kernels. It uses the slots that `episodes` names.

Routine k of the program computes what is known once k decisions are made. All of them draw the noise of step 0, so an
episode is one row of the model. Where runs are at different decisions, every routine up to the furthest is run again
for all: that changes nothing for the runs that are past it, and what it computes for the others is never shown.
"""

from typing import Any, NamedTuple

from woulda._base.arrays import Array
from woulda._base.compiled import call_at, inline_kernel, inplace_kernel
from woulda.envs.simulator.episodes import (
    ACTION,
    CLOCK,
    ENDED,
    FIRST_CARRIED,
    INTENT,
    INVALID_ACTION,
    LAST_INTENT,
    LAST_OBS,
    OBS,
    SITUATION,
    TERMINATED,
    next_episodes,
    unless_ended,
)
from woulda.scm_core.kernels import PAID, STEP, Program

# Columns of `Turns.stages`. What is shown is the number in a slot, plus an offset.
ARM_SLOT, LAST_ARM, VIEW_SLOT, VIEW_OFFSET, INTENT_SLOT, SITUATION_SLOT, SITUATION_OFFSET = range(7)
UNSEEN = -1  # in `Turns.sources`


class Turns(NamedTuple):
    """Where a program keeps what belongs to each decision."""

    execute: int  # the address of that kernel
    arms: int
    kept_slots: int  # of the feedback and the record, from `FIRST_CARRIED`
    kept_registers: int  # from 0
    routines: Array  # where each starts
    stages: Array  # `[decision, column]`
    sources: Array  # `[decision, element]`: the register of each element of an observation that is a vector
    now: Array  # `[element, run]`: that vector, whose first element is `t`
    last: Array


@inline_kernel
def _least(numbers: Array) -> int:
    least = numbers[0]
    for run in range(len(numbers)):
        least = min(least, numbers[run])
    return int(least)


@inline_kernel
def _most(numbers: Array) -> int:
    most = numbers[0]
    for run in range(len(numbers)):
        most = max(most, numbers[run])
    return int(most)


@inline_kernel
def _copy(source: Array, out: Array) -> None:
    for run in range(len(out)):
        out[run] = source[run]


@inline_kernel
def _where_due(step: Array, stage: int, source: Array, offset: int, out: Array) -> None:
    for run in range(len(out)):
        old, new = out[run], source[run] + out.dtype.type(offset)
        out[run] = new if step[run] == stage else old


@inline_kernel
def _clear_unless_ended(ended: Array, out: Array) -> None:
    for run in range(len(out)):
        kept = out[run]
        out[run] = kept if ended[run] else out.dtype.type(0)


@inplace_kernel
def _compute(program: Program, turns: Turns, reals: Array, state: Array, registers: Any, first: int, last: int) -> int:
    """Run some routines, on the noise of step 0. After a fault the address stays so, for the message's sake."""
    step = state[STEP]
    _copy(step, state[CLOCK])
    for run in range(len(step)):
        step[run] = 0
    for routine in range(first, last + 1):
        status = int(call_at(turns.execute, (program, turns.routines[routine], state, reals, len(step), registers)))
        if status:
            return status
    _copy(state[CLOCK], step)
    return 0


@inline_kernel
def _show_vectors(turns: Turns, step: Array, stage: int, registers: Any) -> None:
    if registers is not None:
        for element in range(1, len(turns.now)):
            source, out = turns.sources[stage, element], turns.now[element]
            for run in range(len(step)):
                if step[run] == stage:
                    out[run] = 0.0 if source == UNSEEN else registers[source, run]


@inplace_kernel
def _show(turns: Turns, state: Array, registers: Any, first: int, last: int) -> None:
    """Show each run its own decision's view. What followed an episode's last step is the view before it."""
    step, ended = state[STEP], state[ENDED]
    _copy(state[OBS], state[LAST_OBS])
    _copy(state[INTENT], state[LAST_INTENT])
    for element in range(len(turns.now)):
        _copy(turns.now[element], turns.last[element])
    for stage in range(first, last + 1):
        own = turns.stages[stage]
        _where_due(step, stage, state[own[VIEW_SLOT]], own[VIEW_OFFSET], state[OBS])
        _where_due(step, stage, state[own[INTENT_SLOT]], 0, state[INTENT])
        _where_due(step, stage, state[own[SITUATION_SLOT]], own[SITUATION_OFFSET], state[SITUATION])
        _show_vectors(turns, step, stage, registers)
    if len(turns.now):
        _copy(step, turns.now[0])
    unless_ended(state[OBS], ended, state[LAST_OBS])
    unless_ended(state[INTENT], ended, state[LAST_INTENT])
    for element in range(len(turns.now)):
        unless_ended(turns.now[element], ended, turns.last[element])


@inline_kernel
def _close_step(turns: Turns, reals: Array, state: Array, registers: Any) -> None:
    """End the episodes whose decisions are all made. The others get no reward or feedback yet."""
    step, ended = state[STEP], state[ENDED]
    for run in range(len(step)):
        ended[run] = TERMINATED if step[run] == len(turns.stages) else 0
    _clear_unless_ended(ended, reals[PAID])
    for slot in range(FIRST_CARRIED, FIRST_CARRIED + turns.kept_slots):
        _clear_unless_ended(ended, state[slot])
    if registers is not None:
        for register in range(turns.kept_registers):
            _clear_unless_ended(ended, registers[register])


@inplace_kernel
def take_turn(program: Program, turns: Turns, reals: Array, state: Array, registers: Any, act: bool) -> int:
    """If `act`, play `ACTION`. Then compute all that comes before the next decision. Returns 0, or what went wrong."""
    step, action = state[STEP], state[ACTION]
    first, last = _least(step), _most(step)
    is_due = not act  # whether the routines must be run from the first
    if act:
        if _least(action) < 0 or _most(action) >= turns.arms:
            return INVALID_ACTION
        for stage in range(first, last + 1):
            arm, last_arm = state[turns.stages[stage, ARM_SLOT]], turns.stages[stage, LAST_ARM]
            for run in range(len(step)):
                old, new = arm[run], min(action[run], last_arm)
                arm[run] = new if step[run] == stage else old
        for run in range(len(step)):
            step[run] += 1
        status = _compute(program, turns, reals, state, registers, last + 1 if first == last else 0, last + 1)
        if status:
            return status
        _close_step(turns, reals, state, registers)
        first, last = first + 1, last + 1
        is_due = last == len(turns.stages)
        if is_due:
            next_episodes(state)
            first, last = _least(step), _most(step)
    if is_due:
        status = _compute(program, turns, reals, state, registers, 0, last)
        if status:
            return status
    _show(turns, state, registers, first, last)
    return 0

"""The course of an episode of several decisions, as kernels. It uses the slots that `episodes` names.

Routine k of the program computes what is known once k decisions are made. All of them draw the noise of step 0, so an
episode is one row of the model. Where runs are at different decisions, every routine up to the furthest is run again
for all: that changes nothing for the runs that are past it, and what it computes for the others is never shown.
"""

from typing import Any, NamedTuple

import numpy as np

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
)
from woulda.scm_core.kernels import PAID, STEP, Program

# Columns of `Turns.stages`. What is shown is the number in a slot, plus an offset.
NEXT_ROUTINE, ARM_SLOT, LAST_ARM, VIEW_SLOT, VIEW_OFFSET, INTENT_SLOT, SITUATION_SLOT, SITUATION_OFFSET = range(8)
UNSEEN = -1  # in `ShownVectors.sources`


class Turns(NamedTuple):
    """Where a program keeps what belongs to each decision."""

    execute: int  # the address of that kernel
    arms: int
    kept_slots: int  # of the feedback and the record, from `FIRST_CARRIED`
    kept_registers: int  # from 0
    stages: Array  # `[decision, column]`


class ShownVectors(NamedTuple):
    """Observations that are no indices."""

    sources: Array  # `[decision, element]`: the register of each element
    now: Array  # `[element, run]`, whose first element is `t`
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
def _clear_unless_ended(ended: Array, out: Array) -> None:
    for run in range(len(out)):
        kept = out[run]
        out[run] = kept if ended[run] else out.dtype.type(0)


@inline_kernel
def _compute(program: Program, turns: Turns, reals: Array, state: Array, registers: Any, first: int, last: int) -> int:
    """Run some routines, on the noise of step 0. After a fault the address stays so, for the message's sake."""
    step = state[STEP]
    _copy(step, state[CLOCK])
    for run in range(len(step)):
        step[run] = 0
    for routine in range(first, last + 1):
        start = np.int64(turns.stages[routine - 1, NEXT_ROUTINE]) if routine else 0
        status = int(call_at(turns.execute, (program, start, state, reals, len(step), registers)))
        if status:
            return status
    _copy(state[CLOCK], step)
    return 0


@inline_kernel
def _show(turns: Turns, state: Array, first: int, last: int) -> None:
    """Show each run its own decision's view. What followed an episode's last step is the view before it."""
    step, ended = state[STEP], state[ENDED]
    for stage in range(first, last + 1):
        own = turns.stages[stage]
        _show_one(step, ended, stage, state[own[VIEW_SLOT]], own[VIEW_OFFSET], state[OBS], state[LAST_OBS])
        _show_one(step, ended, stage, state[own[INTENT_SLOT]], np.int32(0), state[INTENT], state[LAST_INTENT])
        source, offset, situation = state[own[SITUATION_SLOT]], own[SITUATION_OFFSET], state[SITUATION]
        for run in range(len(step)):
            old, new = situation[run], np.int32(source[run] + offset)
            situation[run] = new if step[run] == np.int32(stage) else old


@inline_kernel
def _show_one(step: Array, ended: Array, stage: int, source: Array, offset: Any, now: Array, last: Array) -> None:
    for run in range(len(step)):
        is_due = step[run] == np.int32(stage)
        old, older, new = now[run], last[run], now.dtype.type(source[run] + offset)
        now[run] = new if is_due else old
        last[run] = (old if ended[run] else new) if is_due else older


@inline_kernel
def _show_vectors(vectors: Any, state: Array, registers: Any, first: int, last: int) -> None:
    if vectors is not None and registers is not None:
        step, ended = state[STEP], state[ENDED]
        for stage in range(first, last + 1):
            _show_one(step, ended, stage, step, 0.0, vectors.now[0], vectors.last[0])
            for element in range(1, len(vectors.now)):
                source, now, before = vectors.sources[stage, element], vectors.now[element], vectors.last[element]
                if source == UNSEEN:
                    _show_one(step, ended, stage, step, float(-stage), now, before)  # which is 0
                else:
                    _show_one(step, ended, stage, registers[source], 0.0, now, before)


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
def take_turn(
    program: Program, turns: Turns, reals: Array, state: Array, registers: Any, vectors: Any, act: bool
) -> int:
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
                arm[run] = new if step[run] == np.int32(stage) else old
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
    _show(turns, state, first, last)
    _show_vectors(vectors, state, registers, first, last)
    return 0

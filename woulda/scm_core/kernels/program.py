"""The kernels that run a model on a batch.

Finite variables are positions in `state[slot, row]`, and other numbers are in `registers[register, row]`. The kernels
read the same noise as the evaluator and do the same arithmetic, so both give the same draws, but for the last bit of
functions such as `exp`. In a register a fault is NaN, which spreads until a condition discards it or `CHECK` finds it.
"""

import math
from typing import NamedTuple

import numpy as np

from woulda.arrays import Array
from woulda.compiled import inline_kernel, inplace_kernel
from woulda.scm_core.philox import gumbel, normal, uniform

RUN, EPISODE, STEP, ROW = range(4)  # Slots: each row's address, and scratch space for its row in a table.
FIRST_FREE_SLOT = 4
DRAW, BEST, PAID = range(3)  # Rows of `reals`: two of scratch space, and the output of `AMOUNT` and `PAY`.

# The columns of an operation. One on tables has its parents' slots and strides at A, B of them, and C outcomes.
KIND, OUT, A, B, C, OFFSET, COLUMN, KEY = range(8)
STOP, INDEX, TABLE, AMOUNT, BERNOULLI, CATEGORICAL, GUMBEL_MAX = range(7)
ADD, MULTIPLY, DIVIDE, LESS, AT_MOST, EQUAL, LEAST, MOST, WHERE, ABSOLUTE, FLOOR, SQRT = range(7, 19)
FLOOR_DIVIDE, MODULO, POWER, XOR, AND, OR, EXP, LOG, SIN, COS, TANH = range(19, 30)
LOOK_UP, FIND, LOAD, STORE, CHECK, PAY, UNIFORM, NORMAL, GUMBEL = range(30, 39)
_MOST_SCANNED = 8  # cut points; more are bisected


class Program(NamedTuple):
    """Operations, and the tables that they read. `given[column, step, row]` replaces noise where it is not NaN."""

    operations: Array
    integers: Array
    numbers: Array
    given: Array


@inline_kernel
def _table_rows(links: Array, state: Array, count: int, out: Array) -> None:
    if len(links) == 0:
        for row in range(count):
            out[row] = 0
    for link in range(len(links) // 2):
        parent, stride, kept = state[links[2 * link]], links[2 * link + 1], np.int32(link > 0)
        for row in range(count):
            out[row] = out[row] * kept + parent[row] * stride


@inline_kernel
def _replace(given: Array, column: int, state: Array, owners: Array, count: int, draws: Array) -> None:
    for row in range(count if given.shape[1] else 0):
        if state[STEP, row] < given.shape[1] and not np.isnan(given[column, state[STEP, row], owners[row]]):
            draws[row] = given[column, state[STEP, row], owners[row]]


@inline_kernel
def _invert(cuts: Array, width: int, rows: Array, draws: Array, count: int, out: Array) -> None:
    """Count the cut points that each draw has reached."""
    if width <= _MOST_SCANNED:
        for row in range(count):
            out[row] = 0
        for cut in range(width):
            for row in range(count):
                out[row] += draws[row] >= cuts[np.uint32(rows[row] * width + cut)]
        return
    for row in range(count):
        low, high = 0, width
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if draws[row] >= cuts[rows[row] * width + middle] else (low, middle)
        out[row] = low


@inline_kernel
def _finite(value: float) -> float:
    return value if abs(value) < np.inf else np.nan


@inline_kernel
def _unless_faulty(value: float, a: float, b: float) -> float:
    return np.nan if math.isnan(a) | math.isnan(b) else value


@inline_kernel
def _slow_function(kind: int, a: float, b: float) -> float:
    """The operations that do not vectorise."""
    if kind in (SIN, COS):
        return math.sin(a) if kind == SIN else math.cos(a)
    if kind in (EXP, TANH):
        return math.exp(a) if kind == EXP else math.tanh(a)
    if kind in (XOR, AND, OR):
        x, y = np.int64(a), np.int64(b)
        return _unless_faulty(float(x ^ y if kind == XOR else x & y if kind == AND else x | y), a, b)
    value = math.log(a) if kind == LOG else a**b if kind == POWER else a % b if kind == MODULO else a // b
    return _unless_faulty(_finite(value), a, b)


@inline_kernel
def _arithmetic(kind: int, a: Array, b: Array, c: Array, count: int, out: Array) -> None:
    if kind == ADD:
        for row in range(count):
            out[row] = a[row] + b[row]
    elif kind == MULTIPLY:
        for row in range(count):
            out[row] = a[row] * b[row]
    elif kind == DIVIDE:
        for row in range(count):
            out[row] = _finite(a[row] / b[row])
    elif kind == WHERE:
        for row in range(count):
            then, otherwise = b[row], c[row]
            out[row] = _unless_faulty(then if a[row] != 0 else otherwise, a[row], 0.0)
    elif kind <= MOST:
        for row in range(count):
            x, y = a[row], b[row]
            test = (x < y) & (kind != EQUAL) | (x == y) & (kind != LESS)
            out[row] = _unless_faulty(np.float64(test) if kind <= EQUAL else x if test == (kind == LEAST) else y, x, y)
    elif kind <= SQRT:
        for row in range(count):
            out[row] = abs(a[row]) if kind == ABSOLUTE else np.floor(a[row]) if kind == FLOOR else np.sqrt(a[row])
    else:
        for row in range(count):
            out[row] = _slow_function(kind, a[row], b[row])


@inline_kernel
def _calculate(
    program: Program, start: int, state: Array, paid: Array, owners: Array, count: int, registers: Array
) -> int:
    """Run operations on registers. Returns the number of the first that is not one, or minus 1 minus a faulty one's."""
    operations, _, numbers, given = program
    run, episode, step = state[RUN], state[EPISODE], state[STEP]
    for number in range(start, len(operations)):
        operation = operations[number]
        kind, table, size, key = operation[KIND], numbers[operation[OFFSET] :], operation[C], operation[KEY]
        if kind < ADD:
            break
        out, a, sound = registers[operation[OUT]], registers[operation[A]], True
        if kind < LOOK_UP:
            _arithmetic(kind, a, registers[operation[B]], registers[operation[C]], count, out)
        elif kind == CHECK:
            for row in range(count):
                out[row] = a[row]
                sound &= abs(a[row]) < np.inf
        elif kind == LOOK_UP:
            for row in range(count):
                out[row] = table[np.uint32(a[row])] if a[row] >= 0 else np.nan
        elif kind == FIND:
            for row in range(count):
                out[row] = np.nan
            for place in range(size):
                for row in range(count):
                    out[row] = place if abs(a[row] - table[place]) <= 1e-12 + 1e-9 * abs(table[place]) else out[row]
        elif kind == LOAD:
            for row in range(count):
                out[row] = table[np.uint32(state[operation[B], row])] if size else state[operation[B], row]
        elif kind == STORE:
            slot = state[operation[B]]
            for row in range(count):
                slot[row] = np.int32(a[row] if a[row] >= 0 else 0.0)
                sound &= a[row] >= 0
        elif kind == PAY:
            for row in range(count):
                paid[row] = a[row]
        else:
            for element in range(size):
                out = registers[operation[OUT] + element]
                for row in range(count if kind == UNIFORM else 0):
                    out[row] = uniform(key, run[row], episode[row], step[row], element)
                for row in range(count if kind == NORMAL else 0):
                    out[row] = normal(key, run[row], episode[row], step[row], element)
                for row in range(count if kind == GUMBEL else 0):
                    out[row] = gumbel(key, run[row], episode[row], step[row], element)
                _replace(given, operation[COLUMN] + element, state, owners, count, out)
        if not sound:
            return -1 - number
    return number


@inplace_kernel
def execute(
    program: Program, start: int, state: Array, reals: Array, owners: Array, count: int, registers: Array | None
) -> int:
    """Run one stage on the first `count` rows. `owners` gives each one's row in `given`. Returns 0, or a fault.

    With no `registers`, the code for arithmetic is not even compiled.
    """
    operations, integers, numbers, given = program
    run, episode, step, rows = state[RUN], state[EPISODE], state[STEP], state[ROW]
    draws, best, paid = reals[DRAW], reals[BEST], reals[PAID]
    number = start
    while True:
        if registers is not None:
            number = _calculate(program, number, state, paid, owners, count, registers)
            if number < 0:
                return (-1 - number) << 16 | 1
        operation = operations[number]
        kind, offset, width, key = operation[KIND], operation[OFFSET], operation[C], operation[KEY]
        if kind == STOP:
            return 0
        out, table, cuts = state[operation[OUT]], integers[offset:], numbers[offset:]
        links = integers[operation[A] : operation[A] + 2 * operation[B]]
        _table_rows(links, state, count, out if kind == INDEX else rows)
        if kind == TABLE:
            for row in range(count):
                out[row] = table[np.uint32(rows[row])]
            for row in range(count if width else 0):
                if out[row] < 0:
                    return int(number << 16 | -out[row])
        elif kind == AMOUNT:
            for row in range(count):
                paid[row] = cuts[np.uint32(rows[row])]
        elif kind == GUMBEL_MAX:
            for outcome in range(width):
                for row in range(count):
                    draws[row] = gumbel(key, run[row], episode[row], step[row], outcome)
                _replace(given, operation[COLUMN] + outcome, state, owners, count, draws)
                for row in range(count):
                    score = cuts[np.uint32(rows[row] * width + outcome)] + draws[row]
                    if outcome == 0 or score > best[row]:
                        best[row], out[row] = score, outcome
        elif kind != INDEX:
            for row in range(count):
                draws[row] = uniform(key, run[row], episode[row], step[row], 0)
            _replace(given, operation[COLUMN], state, owners, count, draws)
            if kind == BERNOULLI:
                for row in range(count):
                    out[row] = draws[row] < cuts[np.uint32(rows[row])]
            else:
                _invert(cuts, width, rows, draws, count, out)
        number += 1

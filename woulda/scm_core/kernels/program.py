"""The kernels that run a model on a batch.

Finite variables are positions in `state[slot, row]`, and other numbers are in `registers[register, row]`. The kernels
read the same noise as the evaluator and do the same arithmetic, so both give the same draws, but for the last bit of
functions such as `exp`. In a register a fault is NaN, which spreads until a condition discards it or `CHECK` finds it.
"""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel, pasted_kernel
from woulda.scm_core.kernels.callback import call_python
from woulda.scm_core.kernels.functions import exponential, sine, tanh
from woulda.scm_core.philox import ATANH, gumbel, logarithm, normal, uniform

RUN, EPISODE, STEP, ROW = range(4)  # Slots: each row's address, and scratch space for its row in a table.
FIRST_FREE_SLOT = 4
DRAW, BEST, PAID = range(3)  # Rows of `reals`: two of scratch space, and the output of `AMOUNT` and `PAY`.

# The columns of an operation. One on tables has its parents' slots and strides at A, B of them, and C outcomes.
KIND, OUT, A, B, C, OFFSET, COLUMN, KEY = range(8)
STOP, INDEX, TABLE, AMOUNT, BERNOULLI, CATEGORICAL, GUMBEL_MAX = range(7)
# Those on registers read up to three, and have their own numbers at OFFSET. `ADD` is `weight * a + b`.
ADD, MULTIPLY, DIVIDE, WHERE, BETWEEN, LESS, AT_MOST, EQUAL, LEAST, MOST, ABSOLUTE, SQRT = range(7, 19)
SIN, COS, EXP, TANH, LOG, FLOOR_DIVIDE, MODULO, POWER, XOR, AND, OR = range(19, 30)
LOOK_UP, FIND, LOAD, STORE, CHECK, PAY, CALL, UNIFORM, NORMAL, GUMBEL = range(30, 40)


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
def _draw(
    law: int, operation: Array, element: int, given: Array, state: Array, owners: Array, count: int, out: Array
) -> None:
    """One element of an operation's noise."""
    key, column = operation[KEY], operation[COLUMN] + element
    run, episode, step = state[RUN], state[EPISODE], state[STEP]
    if len(owners) == 0:
        for row in range(count):
            out[row] = given[column, 0, row]
        return
    if law == UNIFORM:
        for row in range(count):
            out[row] = uniform(key, run[row], episode[row], step[row], element)
    elif law == NORMAL:
        for row in range(count):
            out[row] = normal(key, run[row], episode[row], step[row], element)
    else:
        for row in range(count):
            out[row] = gumbel(key, run[row], episode[row], step[row], element)
    last = given.shape[1] - 1
    for row in range(count if last >= 0 else 0):
        drawn, told = out[row], given[np.uint64(column), np.uint32(min(step[row], last)), np.uint32(owners[row])]
        out[row] = drawn if np.isnan(told) | (step[row] > last) else told


@inline_kernel
def _invert(cuts: Array, width: int, rows: Array, draws: Array, count: int, out: Array) -> None:
    """Count the cut points that each draw has reached. All rows bisect together, so that nothing branches."""
    for row in range(count):
        out[row] = 0
    left = width
    while left > 2:
        half = np.int32(left // 2)
        for row in range(count):
            out[row] += half * (draws[row] >= cuts[np.uint32(rows[row] * width + out[row] + half - 1)])
        left -= left // 2
    for row in range(count if left == 1 else 0):
        out[row] = draws[row] >= cuts[np.uint32(rows[row])]
    for row in range(count if left == 2 else 0):
        at, draw = np.uint32(rows[row] * width + out[row]), draws[row]
        out[row] += np.int32(draw >= cuts[at]) + np.int32(draw >= cuts[at + np.uint32(1)])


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
def _elementary(kind: int, a: Array, count: int, out: Array) -> None:
    """By polynomials, and then by the library where those are out of their range."""
    low, high, strays = -350.0, 350.0, False
    if kind <= COS:
        low, high = -1e6, 1e6
        for row in range(count):
            out[row] = sine(a[row], kind - SIN)
    elif kind == EXP:
        for row in range(count):
            out[row] = exponential(a[row], 0.0)
    elif kind == TANH:
        for row in range(count):
            out[row] = tanh(a[row])
    else:
        low, high = 1e-300, 1e300
        for row in range(count):
            out[row] = logarithm(a[row], np.float64, ATANH)
    for row in range(count):
        strays |= not (low <= a[row]) & (a[row] <= high)
    for row in range(count if strays else 0):
        if not low <= a[row] <= high:
            out[row] = _slow_function(kind, a[row], 0.0)


@inline_kernel
def _arithmetic(kind: int, numbers: Array, a: Array, b: Array, c: Array, count: int, out: Array) -> None:
    if kind == ADD:
        weight = numbers[0]
        for row in range(count):
            out[row] = weight * a[row] + b[row]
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
    elif kind == BETWEEN:
        low, high, fractions = numbers[0], numbers[1], numbers[2] != 0
        for row in range(count):
            x = a[row]
            out[row] = x if (low <= x) & (x <= high) & (fractions | (x == np.floor(x))) else np.nan
    elif kind <= MOST:
        for row in range(count):
            x, y = a[row], b[row]
            test = (x < y) & (kind != EQUAL) | (x == y) & (kind != LESS)
            out[row] = _unless_faulty(np.float64(test) if kind <= EQUAL else x if test == (kind == LEAST) else y, x, y)
    elif kind <= SQRT:
        for row in range(count):
            out[row] = abs(a[row]) if kind == ABSOLUTE else np.sqrt(a[row])
    else:
        for row in range(count):
            out[row] = _slow_function(kind, a[row], b[row])


@pasted_kernel
def _calculate(
    program: Program, start: int, state: Array, paid: Array, owners: Array, count: int, registers: Array
) -> int:
    """Run operations on registers. Returns the number of the first that is not one, or minus 1 minus a faulty one's."""
    operations, _, numbers, given = program
    for number in range(start, len(operations)):
        operation = operations[number]
        kind, table, size = operation[KIND], numbers[np.uint64(operation[OFFSET]) :], operation[C]
        if kind < ADD:
            break
        out, a, sound = registers[np.uint64(operation[OUT])], registers[np.uint64(operation[A])], True
        if SIN <= kind <= LOG:
            _elementary(kind, a, count, out)
        elif kind < LOOK_UP:
            _arithmetic(kind, table, a, registers[np.uint64(operation[B])], registers[np.uint64(size)], count, out)
        elif kind == CHECK:
            for element in range(size):
                out, a = registers[operation[OUT] + element], registers[operation[A] + element]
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
            slot = state[operation[B]]
            for row in range(count):
                out[row] = table[np.uint32(slot[row])] if size else slot[row]
        elif kind == STORE:
            slot = state[operation[B]]
            for row in range(count):
                slot[row] = np.int32(a[row] if a[row] >= 0 else 0.0)
                sound &= a[row] >= 0
        elif kind == PAY:
            for row in range(count):
                paid[row] = a[row]
        elif kind == CALL:
            if count:
                call_python(np.int64(registers[-1, 0]), size, count)
        else:
            for element in range(size):
                _draw(kind, operation, element, given, state, owners, count, registers[operation[OUT] + element])
        if not sound:
            return -1 - number
    return number


@inplace_kernel
def execute(
    program: Program, start: int, state: Array, reals: Array, owners: Array, count: int, registers: Array | None
) -> int:
    """Run one stage on the first `count` rows. `owners` gives each one's row in `given`. Returns 0, or a fault.

    With no `owners`, all noise is in `given[:, 0]`. With no `registers`, the code for arithmetic is not even compiled.
    """
    operations, integers, numbers, given = program
    rows, draws, best, paid = state[ROW], reals[DRAW], reals[BEST], reals[PAID]
    number = start
    while True:
        if registers is not None:
            number = _calculate(program, number, state, paid, owners, count, registers)
            if number < 0:
                return (-1 - number) << 16 | 1
        operation = operations[number]
        kind, offset, width = operation[KIND], operation[OFFSET], operation[C]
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
                _draw(GUMBEL, operation, outcome, given, state, owners, count, draws)
                for row in range(count):
                    score = cuts[np.uint32(rows[row] * width + outcome)] + draws[row]
                    if outcome == 0 or score > best[row]:
                        best[row], out[row] = score, outcome
        elif kind != INDEX:
            _draw(UNIFORM, operation, 0, given, state, owners, count, draws)
            if kind == BERNOULLI and len(links) == 0:  # With no table to look in, the loop vectorises.
                chance = cuts[0]
                for row in range(count):
                    out[row] = draws[row] < chance
            elif kind == BERNOULLI:
                for row in range(count):
                    out[row] = draws[row] < cuts[np.uint32(rows[row])]
            else:
                _invert(cuts, width, rows, draws, count, out)
        number += 1

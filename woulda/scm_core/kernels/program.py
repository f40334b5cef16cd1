"""The register machine: the kernels that run any model's program on a batch.

Finite variables are positions in `state[slot, row]`, and other numbers are in `registers[register, row]`. The kernels
read the same noise as the evaluator and do the same arithmetic, so both give the same draws, but for the last bit of
functions such as `exp`. In a register a fault is NaN, which spreads until a condition discards it or `CHECK` finds it.

Loops over rows vectorise only if they do not branch, so they join conditions by `&` and `|`. An unsigned index spares
them numba's test for a negative one.
"""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import call_at, call_python, inline_kernel, inplace_kernel, pasted_kernel
from woulda.scm_core.philox import ATANH, GUMBEL, SINE, UNIFORM, draw, logarithm, polynomial

(
    RUN,  # The first three slots are the address of each row's noise.
    EPISODE,
    STEP,
    ROW,  # scratch space for its row in a table
    LANE,  # its place in the batch, and so in `Program.given`
    FIRST_FREE_SLOT,
) = range(6)
DRAWN, SCRATCH, PAID, REALS = range(4)  # Rows of `reals`: two of scratch space, and the output of `AMOUNT` and `PAY`.

# The columns of an operation. One on tables has its parents' slots and strides at A, B of them, and C outcomes.
KIND, OUT, A, B, C, OFFSET, COLUMN, KEY = range(8)
STOP, INDEX, TABLE, AMOUNT, BERNOULLI, CATEGORICAL, GUMBEL_MAX = range(7)
# Those on registers read up to three, and have their own numbers at OFFSET. `ADD` is `weight * a + b`.
ADD, MULTIPLY, DIVIDE, WHERE, BETWEEN, LESS, AT_MOST, EQUAL, LEAST, MOST, ABSOLUTE, SQRT, FLOOR, ROUND = range(7, 21)
SIN, COS, EXP, TANH, LOG, FLOOR_DIVIDE, MODULO, POWER, XOR, AND, OR = range(21, 32)
# `NOISE` has its law at B. The numbers of `QUANTILE` are the register of its kernel's address, and its table's offset.
LOOK_UP, FIND, LOAD, STORE, CHECK, PAY, CALL, QUANTILE, NOISE = range(32, 41)

FAULTS = 2**16  # A status is an operation's number times this, plus the number of its fault, which counts from 1.

_ROUNDER = 1.5 * 2**52  # Added to a number, it rounds it, and leaves that whole number in the low bits.
# These two are split into parts that multiply exactly.
_HALF_PI = (1.57079632673412561417, 6.07710050630396597660e-11, 2.02226624879595063154e-21)
_LOG_2 = (6.93147180369123816490e-01, 1.90821492927058770002e-10)
_SINE = SINE[-9:]
_COSINE = tuple((-1) ** power / math.factorial(2 * power) for power in reversed(range(9)))
_EXCESS = tuple(1 / math.factorial(power + 1) for power in reversed(range(13)))  # of (exp(x) - 1) / x


class Program(NamedTuple):
    """Operations, and the tables that they read.

    `given[column, step, lane]` replaces noise where it is not NaN. If `all_given`, nothing is drawn, and each row's
    noise is in `given[column, 0, row]`.
    """

    operations: Array
    integers: Array
    numbers: Array
    given: Array
    all_given: bool


@inline_kernel
def _table_rows(links: Array, state: Array, count: int, out: Array) -> None:
    """Each row's place in a table. `links` holds a slot and a stride for each parent."""
    if len(links) == 0:
        for row in range(count):
            out[row] = 0
    for link in range(0, len(links), 2):
        parent = state[links[link]]
        stride = links[link + 1]
        if link == 0:
            for row in range(count):
                out[row] = parent[row] * stride
        else:
            for row in range(count):
                out[row] += parent[row] * stride


@inline_kernel
def _draw(law: int, program: Program, operation: Array, element: int, state: Array, reals: Array, out: Array) -> None:
    """Fill `out` with one element of an operation's noise."""
    given = program.given
    column = np.uint64(operation[COLUMN] + element)
    if program.all_given:
        for row in range(len(out)):
            out[row] = given[column, 0, row]
        return
    step, lane = state[STEP], state[LANE]
    draw(law, operation[KEY], state[RUN], state[EPISODE], step, element, reals[SCRATCH], out)
    last_step = given.shape[1] - 1
    if last_step >= 0:
        for row in range(len(out)):
            drawn = out[row]
            told = given[column, np.uint32(min(step[row], last_step)), np.uint32(lane[row])]
            out[row] = drawn if np.isnan(told) | (step[row] > last_step) else told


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
    if left == 1:
        for row in range(count):
            out[row] = draws[row] >= cuts[np.uint32(rows[row])]
    elif left == 2:
        for row in range(count):
            at = np.uint32(rows[row] * width + out[row])
            out[row] += np.int32(draws[row] >= cuts[at]) + np.int32(draws[row] >= cuts[at + np.uint32(1)])


@inline_kernel
def _finite(value: float) -> float:
    return value if abs(value) < np.inf else np.nan


@inline_kernel
def _unless_faulty(value: float, a: float, b: float) -> float:
    return np.nan if math.isnan(a) | math.isnan(b) else value


@inline_kernel
def _slow_function(kind: int, a: float, b: float) -> float:
    """The operations that do not vectorise."""
    if kind == SIN:
        return math.sin(a)
    if kind == COS:
        return math.cos(a)
    if kind == EXP:
        return math.exp(a)
    if kind == TANH:
        return math.tanh(a)
    if kind == LOG:
        value = math.log(a)
    elif kind == POWER:
        value = a**b
    elif kind == MODULO:
        value = a % b
    elif kind == FLOOR_DIVIDE:
        value = a // b
    elif kind == XOR:
        value = float(np.int64(a) ^ np.int64(b))
    elif kind == AND:
        value = float(np.int64(a) & np.int64(b))
    else:
        value = float(np.int64(a) | np.int64(b))
    return _unless_faulty(_finite(value), a, b)


@inline_kernel
def _sine(x: float, quarters: int) -> float:
    """The sine of `x` plus some quarter turns, for `x` within a million of 0."""
    rounded = x * (2 / math.pi) + _ROUNDER
    turns = rounded - _ROUNDER
    quadrant = np.float64(rounded).view(np.int64) + quarters
    rest = x - turns * _HALF_PI[0] - turns * _HALF_PI[1] - turns * _HALF_PI[2]
    odd = rest * polynomial(_SINE, rest * rest)
    even = polynomial(_COSINE, rest * rest)
    value: float = even if quadrant & 1 else odd
    return -value if quadrant & 2 else value


@inline_kernel
def _exponential(x: float, less: float) -> float:
    """`exp(x) - less`, for `x` within 700 of 0. It keeps its precision near 0 where `less` is 1."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    rest = x - (rounded - _ROUNDER) * _LOG_2[0] - (rounded - _ROUNDER) * _LOG_2[1]
    scale = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
    value: float = scale * (rest * polynomial(_EXCESS, rest)) + (scale - less)
    return value


@inline_kernel
def _tanh(x: float) -> float:
    """For `x` within 350 of 0."""
    excess = _exponential(2 * abs(x), 1.0)
    return math.copysign(excess / (excess + 2), x)


@inline_kernel
def _elementary(kind: int, a: Array, count: int, out: Array) -> None:
    """By polynomials, since loops over the library's functions do not vectorise, or by those where out of range.

    Each polynomial is good to about two units in the last place, and has the same bits on any machine. Arguments are
    reduced as by Cody and Waite (1980), "Software Manual for the Elementary Functions".
    """
    low, high = -350.0, 350.0
    if kind <= COS:
        low, high = -1e6, 1e6
        quarter_turns = kind - SIN
        for row in range(count):
            out[row] = _sine(a[row], quarter_turns)
    elif kind == EXP:
        for row in range(count):
            out[row] = _exponential(a[row], 0.0)
    elif kind == TANH:
        for row in range(count):
            out[row] = _tanh(a[row])
    else:
        low, high = 1e-300, 1e300
        for row in range(count):
            out[row] = logarithm(a[row], np.float64, ATANH)
    all_in_range = True
    for row in range(count):
        all_in_range &= (low <= a[row]) & (a[row] <= high)
    if not all_in_range:
        for row in range(count):
            if not low <= a[row] <= high:
                out[row] = _slow_function(kind, a[row], 0.0)


@inline_kernel
def _ordering(kind: int, a: Array, b: Array, count: int, out: Array) -> None:
    """Comparisons, and the least or the most of two. Each kind shares a loop with its like, which compiles sooner."""
    if kind <= EQUAL:
        true_if_less = kind != EQUAL
        true_if_equal = kind != LESS
        for row in range(count):
            x, y = a[row], b[row]
            holds = ((x < y) & true_if_less) | ((x == y) & true_if_equal)
            out[row] = _unless_faulty(np.float64(holds), x, y)
    else:
        wants_least = kind == LEAST
        for row in range(count):
            x, y = a[row], b[row]
            out[row] = _unless_faulty(x if (x <= y) == wants_least else y, x, y)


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
        low, high = numbers[0], numbers[1]
        allows_fractions = numbers[2] != 0
        for row in range(count):
            x = a[row]
            out[row] = x if (low <= x) & (x <= high) & (allows_fractions | (x == np.floor(x))) else np.nan
    elif kind <= MOST:
        _ordering(kind, a, b, count, out)
    elif kind <= SQRT:
        for row in range(count):
            out[row] = abs(a[row]) if kind == ABSOLUTE else np.sqrt(a[row])
    elif kind <= ROUND:
        for row in range(count):
            out[row] = _finite(np.floor(a[row]) if kind == FLOOR else np.rint(a[row]))
    else:
        for row in range(count):
            out[row] = _slow_function(kind, a[row], b[row])


@pasted_kernel
def _on_registers(program: Program, operation: Array, state: Array, reals: Array, count: int, registers: Array) -> int:
    """Run one operation on registers. Returns 1 if it finds a fault, or else 0."""
    kind = operation[KIND]
    size = operation[C]
    table = program.numbers[np.uint64(operation[OFFSET]) :]
    out = registers[np.uint64(operation[OUT])]
    a = registers[np.uint64(operation[A])]
    sound = True
    if SIN <= kind <= LOG:
        _elementary(kind, a, count, out)
    elif kind < LOOK_UP:
        _arithmetic(kind, table, a, registers[np.uint64(operation[B])], registers[np.uint64(operation[C])], count, out)
    elif kind == CHECK:
        for element in range(size):
            out = registers[operation[OUT] + element]
            a = registers[operation[A] + element]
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
        paid = reals[PAID]
        for row in range(count):
            paid[row] = a[row]
    elif kind == CALL:
        if count:
            frame_key = np.int64(registers[-1, 0])
            call_python(frame_key, operation[C], count)
    elif kind == QUANTILE:
        if count:
            b, c = registers[np.uint64(operation[B])], registers[np.uint64(operation[C])]
            arguments = program.numbers[np.uint64(table[1]) :], a, b, c, np.int64(count), out
            call_at(np.int64(registers[np.uint64(table[0]), 0]), arguments)
    else:
        for element in range(size):
            _draw(operation[B], program, operation, element, state, reals, registers[operation[OUT] + element][:count])
    return 0 if sound else 1


@pasted_kernel
def _on_tables(program: Program, operation: Array, state: Array, reals: Array, count: int) -> int:
    """Run one operation on tables. Returns the number of the fault that it finds, or 0."""
    kind = operation[KIND]
    width = operation[C]
    out = state[operation[OUT]]
    links = program.integers[operation[A] : operation[A] + 2 * operation[B]]
    rows = out if kind == INDEX else state[ROW]
    _table_rows(links, state, count, rows)
    numbers = program.numbers[operation[OFFSET] :]
    draws = reals[DRAWN][:count]
    if kind == TABLE:
        table = program.integers[operation[OFFSET] :]
        for row in range(count):
            out[row] = table[np.uint32(rows[row])]
        can_fail = operation[C]
        if can_fail:
            for row in range(count):
                if out[row] < 0:
                    return int(-out[row])
    elif kind == AMOUNT:
        paid = reals[PAID]
        for row in range(count):
            paid[row] = numbers[np.uint32(rows[row])]
    elif kind == GUMBEL_MAX:
        best = reals[SCRATCH]  # which only normal draws write to
        for outcome in range(width):
            _draw(GUMBEL, program, operation, outcome, state, reals, draws)
            for row in range(count):
                score = numbers[np.uint32(rows[row] * width + outcome)] + draws[row]
                if outcome == 0 or score > best[row]:
                    best[row] = score
                    out[row] = outcome
    elif kind != INDEX:
        _draw(UNIFORM, program, operation, 0, state, reals, draws)
        if kind == BERNOULLI and len(links) == 0:  # With no table to look in, the loop vectorises.
            probability = numbers[0]
            for row in range(count):
                out[row] = draws[row] < probability
        elif kind == BERNOULLI:
            for row in range(count):
                out[row] = draws[row] < numbers[np.uint32(rows[row])]
        else:
            _invert(numbers, width, rows, draws, count, out)
    return 0


@inplace_kernel
def execute(program: Program, start: int, state: Array, reals: Array, count: int, registers: Array | None) -> int:
    """Run the routine that starts at an operation, on the first `count` rows. Returns 0, or the status of a fault.

    With no `registers`, the code for arithmetic is not even compiled.
    """
    for number in range(start, len(program.operations)):
        operation = program.operations[np.uint64(number)]
        if operation[KIND] == STOP:
            break
        if registers is not None and operation[KIND] >= ADD:
            fault = _on_registers(program, operation, state, reals, count, registers)
        else:
            fault = _on_tables(program, operation, state, reals, count)
        if fault:
            return number * FAULTS + fault
    return 0

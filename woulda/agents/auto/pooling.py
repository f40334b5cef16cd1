"""What the mechanism tables say of each arm: its mean, and by the delta method the variance of that."""

from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.auto.beliefs import MEAN, NOISE, VARIANCE, posterior
from woulda.agents.auto.circuit import Circuit
from woulda.agents.auto.formulas import STATISTICS
from woulda.agents.auto.tables import WATCHED, TableCounts
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL
from woulda.agents.rewards import CONSTANT_ARM_FACTOR, Scale, is_constant

# Further fields of an estimate: the most that priors can have moved it, the plays of it that would cover the reward's
# rows as well, the plays that a round of watching is worth, the naive formula's mean and variance, and the number of
# its own formula.
BIAS, COVER, WATCHING, NAIVE_MEAN, NAIVE_VARIANCE, FORMULA = range(NOISE + 1, NOISE + 7)

PRIOR_PLAYS = 2.0  # what the prior of a row is worth. It is the average of its table's rows.
SHARED_ERROR = 0.02  # The priors of many rows tend to err together, so this much of BIAS squared adds to the variance.


class Scratch(NamedTuple):
    """One run's numbers, while its estimates are worked out. Those of a row lie at its first cell."""

    value: Array  # [register]
    gradient: Array  # [register]
    plays: Array  # [cell]
    noise: Array  # [cell]: of a row of the reward
    cover: Array  # [cell]: its plays, which count for less while all have paid the same
    centre: Array  # [value]: a table's prior

    @classmethod
    def of(cls, circuit: Circuit) -> "Scratch":
        """Room for any estimate of a circuit."""
        cells = len(circuit.table)
        return cls(*np.zeros((2, circuit.registers.max(initial=0))), *np.zeros((4, cells)))


@inline_kernel
def _total(counts: Array, cell: int) -> float:
    total = 0.0
    for source in range(len(counts) + WATCHED):
        total += counts[source, cell]
    return total


@inline_kernel
def _fill_laws(scratch: Scratch, counts: Array, first: int, end: int, width: int) -> None:
    """Set the posterior mean of each cell of a table. In its prior, a row with many plays counts once."""
    value, plays, centre = scratch.value, scratch.plays, scratch.centre
    rows = 1.0
    for place in range(width):
        centre[place] = 1 / width
    for row in range(first, end, width):
        plays[row] = 0.0
        for cell in range(row, row + width):
            value[cell] = _total(counts, cell)
            plays[row] += value[cell]
        rows += plays[row] / (plays[row] + PRIOR_PLAYS)
        for place in range(width):
            centre[place] += value[row + place] / (plays[row] + PRIOR_PLAYS)
    for row in range(first, end, width):
        for place in range(width):
            value[row + place] = (value[row + place] + PRIOR_PLAYS * centre[place] / rows) / (plays[row] + PRIOR_PLAYS)


@inline_kernel
def _fill_means(scratch: Scratch, counts: Array, first: int, end: int, low: float, high: float) -> None:
    """The same for a table of the reward, whose rows have a mean and the variance of one reward."""
    value = scratch.value
    rows, centre = 1.0, (low + high) / 2
    for row in range(first, end, STATISTICS):
        plays, total, squares = _total(counts, row + PLAYS), _total(counts, row + TOTAL), _total(counts, row + SQUARES)
        scratch.plays[row], value[row] = plays, total
        _, _, scratch.noise[row] = posterior(plays, total, squares, low, high)
        scratch.cover[row] = plays / CONSTANT_ARM_FACTOR if is_constant(plays, total, squares) else plays
        rows += plays / (plays + PRIOR_PLAYS)
        centre += total / (plays + PRIOR_PLAYS)
    for row in range(first, end, STATISTICS):
        value[row] = (value[row] + PRIOR_PLAYS * centre / rows) / (scratch.plays[row] + PRIOR_PLAYS)


@inline_kernel
def _differentiate(circuit: Circuit, estimate: int, scratch: Scratch) -> float:
    """An estimate's mean. Its derivative by each cell is added to the gradient."""
    value, gradient, products = scratch.value, scratch.gradient, circuit.products
    one = len(circuit.table)
    for register in range(one, circuit.registers[estimate]):
        value[register] = gradient[register] = 0.0
    value[one] = gradient[one + 1] = 1.0
    first, end = circuit.product_starts[estimate], circuit.product_starts[estimate + 1]
    for step in range(first, end):
        value[products[step, 0]] += value[products[step, 1]] * value[products[step, 2]]
    for step in range(end - 1, first - 1, -1):
        slope, left, right = gradient[products[step, 0]], products[step, 1], products[step, 2]
        gradient[left] += slope * value[right]
        gradient[right] += slope * value[left]
    return float(value[one + 1])


@inline_kernel
def _take_slopes(scratch: Scratch, row: int, width: int) -> tuple[float, float]:
    """The variance of a row's derivatives under its law, and their range. It clears them."""
    mean = square = 0.0
    least, most = np.inf, -np.inf
    origin = scratch.gradient[row]
    for cell in range(row, row + width):
        slope = scratch.gradient[cell] - origin
        scratch.gradient[cell] = 0.0
        mean += scratch.value[cell] * slope
        square += scratch.value[cell] * slope * slope
        least, most = min(least, slope), max(most, slope)
    return max(square - mean * mean, 0.0), most - least


@inplace_kernel
def estimate_arms(
    circuit: Circuit, tables: TableCounts, scale: Scale, sound: Array, watches: Array, scratch: Scratch, out: Array
) -> None:
    """Fill `out[run, place, field]` with the least uncertain exact estimate among the `sound[run, formula]`.

    Where there is none, the variance is infinite. `watches[run, case]` counts the plays of the first arm.
    """
    layout = tables.layout
    arms = out.shape[1] // watches.shape[1]
    for run in range(len(out)):
        counts, low, high = tables.counts[run], scale.low[run], scale.high[run]
        for place in range(out.shape[1]):
            out[run, place, VARIANCE] = out[run, place, NAIVE_VARIANCE] = np.inf
        if low > high:
            continue
        for table in range(len(layout.width)):
            first, end = layout.starts[table], layout.starts[table + 1]
            if layout.variable[table] == tables.reward:
                _fill_means(scratch, counts, first, end, low, high)
            else:
                _fill_laws(scratch, counts, first, end, layout.width[table])
        for estimate in range(len(circuit.place)):
            if not sound[run, circuit.formula[estimate]]:
                continue
            mean = _differentiate(circuit, estimate, scratch)
            variance = noise = bias = thinness = taught = 0.0
            for link in range(circuit.row_starts[estimate], circuit.row_starts[estimate + 1]):
                row = circuit.rows[link]
                table = circuit.table[row]
                watched = counts[WATCHED, row]
                if layout.variable[table] == tables.reward:
                    chance = scratch.gradient[row]
                    scratch.gradient[row] = 0.0
                    spread, reach = chance * chance * scratch.noise[row], chance * (high - low)
                    noise += chance * (scratch.noise[row] + (scratch.value[row] - mean) ** 2)
                    thinness += chance * chance / (scratch.cover[row] + chance + 1e-300)
                else:
                    spread, reach = _take_slopes(scratch, row, layout.width[table])
                    for cell in range(row + 1, row + layout.width[table]):
                        watched += counts[WATCHED, cell]
                plays = scratch.plays[row] + PRIOR_PLAYS
                variance += spread / (plays + 1)
                taught += spread / (plays + 1) ** 2 * watched
                bias += reach * PRIOR_PLAYS / plays
            variance += SHARED_ERROR * bias * bias
            place = circuit.place[estimate]
            best = out[run, place]
            if circuit.naive[circuit.formula[estimate]]:
                best[NAIVE_MEAN], best[NAIVE_VARIANCE] = mean, variance
            elif variance < best[VARIANCE]:
                best[MEAN], best[VARIANCE], best[NOISE] = mean, variance, noise
                best[BIAS], best[COVER], best[FORMULA] = bias, 1 / thinness - 1, circuit.formula[estimate]
                best[WATCHING] = min(taught / max(watches[run, place // arms], 1) * (noise / variance) / variance, 1.0)

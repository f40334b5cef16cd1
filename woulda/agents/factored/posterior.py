"""What counts say about each table: its mean, or a draw.

A row's prior is a Dirichlet around the uniform law and the same row of a coarser table. How much those count is learned
for each table, as the variance within its rows over that between them. So where rows are deterministic one sample
settles each, and where a condition makes no difference the rows that differ in it are pooled.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.gamma import draw_gammas
from woulda.scm_core.philox import ATANH, logarithm, uniform

_LEAST = 0.05  # samples that a learned prior is worth
_MOST = 100.0  # around a coarser table
_MOST_EVEN = 2.0  # around the uniform law
_UNINFORMED = 1.2, 0.2  # the sums of squares within and between rows that stand for no evidence
_NEGLIGIBLE = -30.0  # the logarithm of a share that is drawn as 0
_SCALING = -1  # the attempt whose noise scales a draw


class Priors(NamedTuple):
    """The tables that are planned on, each after the coarser one that it leans on.

    The cells of a reward's row are the sums of 1 - r, of r and of r (1 - r), for rewards r from 0 to 1.
    """

    starts: Array  # as in `TableLayout`
    width: Array
    is_reward: Array
    coarser: Array  # [cell]: the same cell of the coarser table, or -1
    learned: bool  # If not, every cell's prior is 1.

    def means(self, counts: Array) -> Array:
        """The posterior mean of each `[run, cell]`."""
        return self.draws(counts, np.int64(0), np.empty(0, np.int32), 0)

    def draws(self, counts: Array, key: np.int64, runs: Array, clock: int, sharpness: float = 1.0) -> Array:
        """A draw of each `[run, cell]` for the runs with these numbers, as if all were seen `sharpness` times."""
        out = np.zeros_like(counts)
        _fill(self, counts, key, runs, clock, sharpness, np.empty((2, counts.shape[1])), out)
        return out


@inline_kernel
def _concentration(priors: Priors, table: int, counts: Array) -> float:
    """A moment estimate, from how far each row lies from the rest of its coarser one, or else from uniform."""
    width = priors.width[table]
    outcomes = width - priors.is_reward[table]
    within, between = _UNINFORMED
    for row in range(priors.starts[table], priors.starts[table + 1], width):
        coarse = priors.coarser[row]
        total = rest = 0.0
        for value in range(outcomes):
            total += counts[row + value]
            rest += counts[coarse + value] - counts[row + value] if coarse >= 0 else 1.0
        if total < 2 or rest < 1:
            continue
        noise = 1.0 - (2 * counts[row + 2] / total if priors.is_reward[table] else 0.0)
        distance = 0.0
        for value in range(outcomes):
            share = counts[row + value] / total
            noise -= share * share
            distance += (share - (counts[coarse + value] - counts[row + value] if coarse >= 0 else 1.0) / rest) ** 2
        noise *= total / (total - 1)
        worth = total * rest / (total + rest) if coarse >= 0 else total
        weight = (worth / (worth + 4)) ** 2
        within += weight * noise
        between += weight * (distance - noise / worth)
    most = _MOST if priors.coarser[priors.starts[table]] >= 0 else _MOST_EVEN
    return min(max(within / max(between, _UNINFORMED[1]), _LEAST), most)


@inline_kernel
def _shapes(priors: Priors, table: int, counts: Array, out: Array, even: float, lean: float, shapes: Array) -> None:
    """The Dirichlet shapes of a table. A reward's are those of the Beta with its mean's variance."""
    width = priors.width[table]
    outcomes = width - priors.is_reward[table]
    for row in range(priors.starts[table], priors.starts[table + 1], width):
        for cell in range(row, row + outcomes):
            shapes[cell] = counts[cell] + even / outcomes + (lean * out[priors.coarser[cell]] if lean else 0.0)
        if priors.is_reward[table]:
            total = shapes[row] + shapes[row + 1]
            widest = shapes[row] * shapes[row + 1] / total
            gain = ((total + 1) * widest / max(widest - counts[row + 2], 1e-9 * widest) - 1) / total
            shapes[row] *= gain
            shapes[row + 1] *= gain
            shapes[row + 2] = 1.0  # It is no outcome.


@inline_kernel
def _draw(
    shapes: Array, first: int, width: int, outcomes: int, key: Any, run: int, clock: int, powers: Array, out: Array
) -> None:
    """Gamma draws, up to a factor in each row. A shape below 1 is raised by 1, and its draw scaled by a power."""
    for cell in range(len(shapes)):
        powers[cell] = shapes[cell] + (shapes[cell] < 1)
    draw_gammas(powers, first, key, run, clock, out)
    for row in range(0, len(shapes), width):
        top = -np.inf
        for cell in range(row, row + outcomes):
            powers[cell] = 0.0
            if shapes[cell] < 1:
                level = uniform(key, run, clock, first + cell, _SCALING)
                powers[cell] = logarithm(level, np.float64, ATANH) / shapes[cell]
            top = max(top, powers[cell])
        for cell in range(row, row + outcomes):
            if powers[cell] < top:
                out[cell] *= math.exp(powers[cell] - top) if powers[cell] - top > _NEGLIGIBLE else 0.0


@inplace_kernel
def _fill(
    priors: Priors, counts: Array, key: Any, runs: Array, clock: int, sharpness: float, scratch: Array, out: Array
) -> None:
    shapes, powers = scratch[0], scratch[1]
    for place in range(len(counts)):
        own = out[place]
        root = 0.0  # the strength of the coarsest table's prior, half of which stays in the finer ones
        for table in range(len(priors.width)):
            start, end, width = priors.starts[table], priors.starts[table + 1], priors.width[table]
            outcomes = width - priors.is_reward[table]
            strength = _concentration(priors, table, counts[place]) if priors.learned else float(outcomes)
            leans = priors.coarser[start] >= 0
            root = root if leans else strength
            _shapes(priors, table, counts[place], own, root / 2 if leans else root, strength * leans, shapes)
            for cell in range(start, end):
                shapes[cell] *= sharpness
                own[cell] = shapes[cell]
            if len(runs):
                part = slice(start, end)
                _draw(shapes[part], start, width, outcomes, key, runs[place], clock, powers[part], own[part])
            for row in range(start, end, width):
                total = 0.0
                for cell in range(row, row + outcomes):
                    total += own[cell]
                for cell in range(row, row + outcomes):
                    own[cell] /= total

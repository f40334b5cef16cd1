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
from woulda.scm_core.philox import uniform

_LEAST = 0.05  # samples that a learned prior is worth
_MOST = 100.0  # and one around a coarser table
_USUAL = 2.0  # before any evidence, and at most for the uniform law
_DOUBT = 0.1  # the sum of squares that stands for that lack of evidence


class Priors(NamedTuple):
    """The tables that are planned on, each after the coarser one that it leans on.

    The cells of a reward's row are the sums of 1 - r, of r and of r (1 - r), for rewards r from 0 to 1.
    """

    starts: Array  # as in `TableLayout`
    width: Array
    is_reward: Array
    coarser: Array  # [cell]: the same cell of the coarser table, or -1
    learned: bool  # If not, every cell's prior is 1.
    sharpness: float  # how many times each sample counts in a draw

    def means(self, counts: Array) -> Array:
        """The posterior mean of each `[run, cell]`."""
        return self._fill(counts, np.int64(0), np.empty(0, np.int32), 0)

    def draws(self, counts: Array, key: np.int64, runs: Array, clock: int) -> Array:
        """A draw of each `[run, cell]`, for the runs with these numbers."""
        return self._fill(counts, key, runs, clock)

    def _fill(self, counts: Array, key: np.int64, runs: Array, clock: int) -> Array:
        out = np.zeros_like(counts)
        _fill(self, counts, key, runs, clock, np.empty((2, counts.shape[1])), out)
        return out


@inline_kernel
def _concentration(priors: Priors, table: int, counts: Array) -> float:
    """A moment estimate, from how far each row lies from the rest of its coarser one, or else from uniform."""
    width = priors.width[table]
    outcomes = width - priors.is_reward[table]
    within, between = _DOUBT * _USUAL, _DOUBT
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
    most = _MOST if priors.coarser[priors.starts[table]] >= 0 else _USUAL
    return min(max(within / max(between, _DOUBT), _LEAST), most)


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
            shapes[row + 2] = 1.0


@inplace_kernel
def _fill(priors: Priors, counts: Array, key: Any, runs: Array, clock: int, scratch: Array, out: Array) -> None:
    shapes, raised = scratch[0], scratch[1]
    for place in range(len(counts)):
        own = out[place]
        root = 0.0
        for table in range(len(priors.width)):
            start, end, width = priors.starts[table], priors.starts[table + 1], priors.width[table]
            outcomes = width - priors.is_reward[table]
            strength = _concentration(priors, table, counts[place]) if priors.learned else float(outcomes)
            leans = priors.coarser[start] >= 0
            root = root if leans else strength
            _shapes(priors, table, counts[place], own, root / 2 if leans else root, strength * leans, shapes)
            if len(runs):
                for cell in range(start, end):
                    shapes[cell] *= priors.sharpness
                    raised[cell] = shapes[cell] + (shapes[cell] < 1)
                draw_gammas(raised[start:end], start, key, runs[place], clock, own[start:end])
            for row in range(start, end, width):
                total = 0.0
                for cell in range(row, row + outcomes):
                    if not len(runs):
                        own[cell] = shapes[cell]
                    elif shapes[cell] < 1:
                        level = uniform(key, runs[place], clock, cell, -1)
                        own[cell] *= math.exp(max(math.log(level) / shapes[cell], level - 600))
                    total += own[cell]
                for cell in range(row, row + outcomes):
                    own[cell] /= total

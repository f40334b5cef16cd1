"""The test of a linear form: what a line failed to foretell must not depend on its inputs.

Each residual is taken before its round is learned. If the form is right, their sum over any cell is then a martingale,
however the arms were chosen (Dawid, 1984, "The Prequential Approach").
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.auto.checks import differ
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL, credit

_RANGES = 8  # of an input, each half a standard deviation wide but for the two at the ends
_QUARTILE = 0.6745  # of a normal law


@inplace_kernel
def count_residual(cells: Array, inputs: Array, count: int, residual: float) -> None:
    """Count a standardised residual in one line's `cells[input, cell, statistic]`, by so many standardised inputs.

    An input's cells are its ranges, the sign of its product with each earlier input, and whether it is far out.
    """
    for i in range(count):
        within = 0
        for edge in range(1, _RANGES):
            within += 2 * inputs[i] > edge - _RANGES / 2
        credit(cells[i, within], residual)
        for j in range(i):
            credit(cells[i, _RANGES + j], residual if inputs[i] * inputs[j] > 0 else -residual)
        credit(cells[i, _RANGES + i], residual if abs(inputs[i]) > _QUARTILE else -residual)


class Residuals:
    """The tests of a batch of runs. Each of the `lines` is the name of a variable, and the names of its inputs.

    Attributes:
        cells: What `count_residual` adds to, by `[run, line]`.
        failed: Whether each run has found a form to be false.
        found: A sentence on each failure, and the runs that found it.
    """

    def __init__(self, runs: int, lines: Sequence[tuple[str, Sequence[str]]]) -> None:
        width = max(1, *(len(inputs) for _, inputs in lines))
        self._lines = lines
        self.cells = np.zeros((runs, len(lines), width, _RANGES + width, 3))
        self.failed = np.zeros(runs, bool)
        self.found: dict[str, Array] = defaultdict(partial(np.zeros, runs, bool))

    def test(self) -> None:
        """Look at the sums so far. A run reports only its first failure, at the cell where that is clearest."""
        plays, total = self.cells[..., PLAYS], self.cells[..., TOTAL]
        variance = np.maximum(self.cells[..., SQUARES], plays) + 1
        for run in np.flatnonzero(differ(total, variance, plays).any(axis=(1, 2, 3)) & ~self.failed).tolist():
            line, i, cell = np.unravel_index((total[run] ** 2 / variance[run]).argmax(), total.shape[1:])
            variable, inputs = self._lines[line]
            names = dict.fromkeys([inputs[cell - _RANGES if cell >= _RANGES else i], inputs[i]])
            self.fail(run, f"{variable} is not linear in {' and '.join(names)}")

    def fail(self, run: int, cause: str) -> None:
        """Note a run's failure."""
        self.failed[run] = True
        self.found[f"{cause}, so its linear model may miss the best arm."][run] = True

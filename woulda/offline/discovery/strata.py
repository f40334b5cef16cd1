"""A test and a score for continuous variables under several settings, each of which may change a whole equation."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import polars as pl
from scipy import special

from woulda._base import columns as cells
from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.errors import WouldaError
from woulda.offline.discovery.regressions import thinned

_SPARE_ROWS = 10  # in a stratum that is tested, beyond one for each term
_TAIL_ROWS = 10_000


class Strata:
    """The first `size` columns are variables, and the rest are codes of settings.

    To hold settings fixed is to fit a line within each combination of their values. So, unlike Fisher's z, the test
    sees a change of slope or of variance.
    """

    def __init__(self, rows: Array, size: int) -> None:
        self.size = size
        self.rows = len(rows)
        values = np.column_stack([rows[:, :size], np.ones(len(rows))])
        count, cell = cells.encode_rows([pl.Series(codes.astype(int)) for codes in rows.T[size:]], len(rows))
        if count * (size + 1) ** 2 > MAX_TABLE_NUMBERS // 8:
            raise WouldaError(f"The settings take {count:,} combinations of values. Merge some, or name fewer columns.")
        order = cell.argsort(kind="stable")
        starts = np.unique(cell[order], return_index=True)[1]
        self._codes = rows[order[starts], size:]
        self._moments = np.array([part.T @ part for part in np.split(values[order], starts[1:])])
        self._values = thinned(values, _TAIL_ROWS)
        self._strata = cache(self._strata_of)
        self._tails = cache(self._tails_of)

    def score(self, child: int, parents: Sequence[int]) -> float:
        """The Bayesian information criterion of a normal regression in each stratum."""
        variables, settings = self._split(parents)
        moments = self._strata(settings)[1]
        counts = moments[:, -1, -1]
        squares = self._factor(moments, [*variables, child])[:, -1, -1] ** 2
        return float(
            -(counts @ np.log(squares / counts) + len(counts) * (len(variables) + 2) * math.log(self.rows)) / 2
        )

    def p_value(self, x: int, y: int, given: Sequence[int]) -> float:
        """Fisher's z in each stratum, or for a setting, whether it changes the variable's regression."""
        x, y = sorted((x, y))
        variables, settings = self._split(given)
        if x >= self.size:
            return 0.0
        if y >= self.size:
            return self._sameness(x, variables, settings, y)
        moments = self._strata(settings)[1]
        moments = moments[moments[:, -1, -1] >= len(variables) + _SPARE_ROWS]
        shared, own = self._factor(moments, [*variables, x, y])[:, -1, -2:].T
        statistic = np.arcsinh(shared / own) ** 2 @ (moments[:, -1, -1] - len(variables) - 3)
        return float(special.chdtrc(len(moments), statistic)) if len(moments) else 1.0

    def _sameness(self, child: int, variables: list[int], settings: tuple[int, ...], setting: int) -> float:
        """A likelihood ratio test. Its part for the variances is scaled down as far as the tails are heavy."""
        fine, moments = self._strata(tuple(sorted((*settings, setting))))
        coarse = np.empty(len(moments), int)
        coarse[fine] = self._strata(settings)[0]
        is_large = moments[:, -1, -1] >= len(variables) + _SPARE_ROWS
        moments = moments[is_large]
        groups, group = np.unique(coarse[is_large], return_inverse=True)
        if len(groups) == len(moments):
            return 1.0
        together = np.zeros((len(groups), *moments.shape[1:]))
        np.add.at(together, group, moments)
        own, common = (self._factor(each, [*variables, child])[:, -1, -1] ** 2 for each in (moments, together))
        freedom = moments[:, -1, -1] - len(variables) - 1
        pooled, pooled_freedom = np.bincount(group, own), np.bincount(group, freedom)
        of_lines = pooled_freedom @ np.log(common / pooled)
        of_variances = pooled_freedom @ np.log(pooled / pooled_freedom) - freedom @ np.log(own / freedom)
        statistic = max(of_lines + of_variances / self._tails(child, tuple(variables)), 0)
        return float(special.chdtrc((len(moments) - len(groups)) * (len(variables) + 2), statistic))

    def _split(self, given: Sequence[int]) -> tuple[list[int], tuple[int, ...]]:
        return [each for each in given if each < self.size], tuple(each for each in given if each >= self.size)

    def _strata_of(self, settings: tuple[int, ...]) -> tuple[Array, Array]:
        """The stratum of each cell, and the sums of products in each stratum.

        A ridge lets a variable be constant there. In a small stratum it is as much as a row, so that no fit is perfect.
        """
        codes = self._codes[:, [setting - self.size for setting in settings]]
        count, stratum = cells.encode_rows([pl.Series(each.astype(int)) for each in codes.T], len(codes))
        moments = np.zeros((count, *self._moments.shape[1:]))
        np.add.at(moments, stratum, self._moments)
        counts = moments[:, -1:, -1]
        diagonal = np.arange(self.size)
        moments[:, diagonal, diagonal] += np.where(counts < self.size + _SPARE_ROWS, 1.0, 1e-9 * counts)
        return stratum, moments

    def _factor(self, moments: Array, variables: list[int]) -> Array:
        chosen = [self.size, *variables]
        return np.linalg.cholesky(moments.take(chosen, axis=1).take(chosen, axis=2))

    def _tails_of(self, child: int, variables: tuple[int, ...]) -> float:
        """How many times more the variance of a residual varies than under normal noise."""
        chosen = [self.size, *variables]
        moments = self._strata(())[1][0]
        weights = np.zeros(len(moments))
        weights[chosen], weights[child] = np.linalg.solve(moments[np.ix_(chosen, chosen)], moments[chosen, child]), -1
        squares = np.square(self._values @ weights) + 1e-12
        return float(max(1, squares.var() / squares.mean() ** 2 / 2))

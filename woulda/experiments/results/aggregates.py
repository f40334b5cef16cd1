"""Curves of the interquartile mean, performance profiles, and the scores as rliable takes them.

Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of the Statistical Precipice". Every band is pointwise
and two-sided at 95%.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import polars as pl
from scipy.special import ndtr

from woulda._base.arrays import Array
from woulda._base.printing import frame
from woulda._base.statistics import critical_value
from woulda.errors import WouldaError, listing
from woulda.experiments.results import tables
from woulda.experiments.results.blocks import Block
from woulda.experiments.results.cell import Cell, given_to, grouped, why_absent
from woulda.experiments.results.measurements import Measurements
from woulda.experiments.results.selection import Better, direction
from woulda.experiments.results.statistics import NORMAL_QUANTILE, interquartile_mean

Anchors: TypeAlias = Mapping[str, tuple[float, float]] | None

_RESAMPLES = 2000
_RESAMPLED_RUNS = range(5, 501)  # No resample of fewer reaches far enough, and more need none.
_THRESHOLDS = 201


class Band(NamedTuple):
    """A line, and the ends of its interval at each point."""

    x: Array
    centre: Array
    low: Array
    high: Array


def iqm_band(x: Array, values: Array, shared_error: Array | float = 0.0) -> Band:
    """The interquartile mean of `values[run, point]`, with a percentile bootstrap over runs.

    The percentiles are those that Student's t would give (Hesterberg, 2015), since the plain ones are too close where
    runs are few. Very few or many runs get the interval of `interquartile_mean`.

    >>> iqm_band(np.zeros(1), np.array([[0], [2], [4], [1000]])).centre
    array([3.])
    """
    runs = len(values)
    ordered = np.sort(values, axis=0)
    centre = ordered[runs // 4 : runs - runs // 4].mean(axis=0)
    if runs in _RESAMPLED_RUNS:
        reach = critical_value(runs) * math.sqrt(runs / (runs - 1))
        below, above = np.quantile(_resampled_weights(runs) @ (ordered - centre), ndtr([-reach, reach]), axis=0)
    else:
        below = above = np.array([each.high - each.value for each in map(interquartile_mean, ordered.T)])
    shared = NORMAL_QUANTILE * shared_error
    return Band(x, centre, centre - np.hypot(below, shared), centre + np.hypot(above, shared))


@functools.lru_cache(maxsize=2)
def _resampled_weights(runs: int) -> Array:
    """The weight of each ordered value in the interquartile mean of each resample, as `[resample, rank]`."""
    draws = np.random.default_rng(runs).multinomial(runs, np.full(runs, 1 / runs), size=_RESAMPLES)
    cut = runs // 4
    kept = draws.cumsum(axis=1).clip(cut, runs - cut)
    return np.asarray(np.diff(kept, axis=1, prepend=cut) / (runs - 2 * cut))


def curve_bands(measured: Measurements, cells: list[Cell], metric: str, by: str, is_iqm: bool) -> dict[Cell, Band]:
    """The curves of those cells that have one, at the checkpoints where every run has a value."""
    bands = {}
    for cell, block in measured.curves(by, is_iqm, cells):
        if metric not in block.curves:
            continue
        mean, error = block.curve(metric)
        known = ~np.isnan(mean)
        if not known.any():
            continue
        x, mean, half = block.checkpoints[known], mean[known], critical_value(len(block.runs)) * error[known]
        if is_iqm:
            bands[cell] = iqm_band(x, block.each_run(metric)[:, known], block.shared_error(metric)[known])
        else:
            bands[cell] = Band(x, mean, mean - half, mean + half)
    return bands


def iqm_curves(measured: Measurements, metric: str | None, by: str) -> pl.DataFrame:
    """Each cell's interquartile mean at each checkpoint."""
    pieces = []
    for rivals in grouped(measured.summaries, "problem_title").values():
        name = measured.shared_metric(rivals, metric)
        for cell, band in curve_bands(measured, rivals, name, by, is_iqm=True).items():
            pieces.append((cell, name, dict(zip((by, "iqm", "iqm_low", "iqm_high"), band, strict=True))))
    if not pieces:
        raise WouldaError(f"No agent has a curve of {name} by {by}. Name another metric, or remove `by`.")
    return tables.stacked(pieces)


def score_arrays(
    measured: Measurements, cells: list[Cell], metric: str | None, anchors: Anchors, steps: Sequence[int] | None = None
) -> tuple[str, dict[str, Array]]:
    """A metric, and each agent's values of it as `[run, problem]`, with a last axis if there are `steps`."""
    name = measured.shared_metric(cells, metric)
    problems = list(grouped(cells, "problem_title"))
    arrays = {}
    for agent, own in grouped(cells, "agent_title").items():
        columns = {}
        for cell, block in measured.scores(own) if steps is None else measured.curves("step", True, own):
            if name not in block.finals:
                reason = why_absent(name, block.absent, cell.steps)
                raise WouldaError(f"{cell.title} has no {name}. {reason} Leave it out, by naming the `agents`.")
            zero, one = _anchors_of(cell, anchors)
            values = block.finals[name] if steps is None else _at_steps(cell, block, name, steps)
            columns[cell.problem_title] = (values - zero) / (one - zero)
        if lacking := [problem for problem in problems if problem not in columns]:
            raise WouldaError(f"{agent!r} did not play {listing(lacking)}. Name the `agents` or the `problem` to keep.")
        if len(counts := {len(values) for values in columns.values()}) > 1:
            raise WouldaError(
                f"{agent!r} has {min(counts):,} runs on one problem and {max(counts):,} on another. Finish the "
                "experiment, or name problems with equally many."
            )
        arrays[agent] = np.stack([columns[problem] for problem in problems], axis=1)
    return name, arrays


def _anchors_of(cell: Cell, anchors: Anchors) -> tuple[float, float]:
    if anchors is None:
        return 0.0, 1.0
    try:
        zero, one = map(float, anchors[cell.problem_title if cell.problem_title in anchors else cell.problem])
    except (LookupError, TypeError, ValueError):
        zero = one = math.nan
    if zero == one or not math.isfinite(one - zero):
        raise WouldaError(
            f"normalise needs the two scores that become 0 and 1 on {cell.problem_title!r}. Give different numbers, "
            f"as in {{{cell.problem!r}: (0, 100)}}."
        )
    return zero, one


def _at_steps(cell: Cell, block: Block, metric: str, steps: Sequence[int]) -> Array:
    if metric not in block.kept:
        raise WouldaError(f"{cell.title} has no curve of {metric}. Remove `steps`, or run it with evaluate_every.")
    values = block.each_run(metric)
    known = {int(block.checkpoints[at]): at for at in np.flatnonzero(~np.isnan(values).any(axis=0))}
    wanted = np.ravel(np.array(steps, object)).tolist()
    for step in wanted or [None]:
        if step not in known:
            raise WouldaError(
                f"{cell.title} has no {metric} at step {step!r}. Choose a step of `curves()`: {listing(known)}."
            )
    return values[:, [known[step] for step in wanted]]


class Profiles(NamedTuple):
    """Each agent's share of runs whose `metric` lies above each threshold, or below it if `is_below`."""

    metric: str
    is_below: bool
    bands: dict[str, Band]

    @classmethod
    def of(
        cls,
        measured: Measurements,
        cells: list[Cell],
        metric: str | None,
        anchors: Anchors,
        better: Better,
        thresholds: Sequence[float] | Array | None = None,
    ) -> "Profiles":
        """The profiles over all the cells' problems. By default the thresholds span the scores."""
        name, arrays = score_arrays(measured, cells, metric, anchors)
        is_below = direction(name, better) < 0 and anchors is None
        scores = np.concatenate([each.ravel() for each in arrays.values()])
        x = _span(scores) if thresholds is None else _checked_thresholds(thresholds)
        way = -1 if is_below else 1
        bands = {agent: share_above(way * x, way * values)._replace(x=x) for agent, values in arrays.items()}
        return cls(name, is_below, bands)

    def table(self, cells: list[Cell]) -> pl.DataFrame:
        """See `Results.profile`."""
        columns = "threshold", "share", "share_low", "share_high"
        given = {agent: given_to(*own) for agent, own in grouped(cells, "agent_title").items()}
        return frame(
            [
                {"agent": agent, "metric": self.metric, **dict(zip(columns, point, strict=True)), "given": given[agent]}
                for agent, band in self.bands.items()
                for point in np.transpose(band).tolist()
            ]
        )


def _span(scores: Array) -> Array:
    """Evenly spaced thresholds and the scores' quantiles, so that an outlier does not leave the rest unresolved."""
    margin = (np.ptp(scores) or 1) / 1000
    even = np.linspace(scores.min() - margin, scores.max() + margin, _THRESHOLDS)
    return np.union1d(even, np.quantile(scores, np.linspace(0, 1, _THRESHOLDS)))


def _checked_thresholds(thresholds: Sequence[float] | Array) -> Array:
    try:
        x = np.asarray(thresholds, float)
    except (TypeError, ValueError):
        x = np.empty(0)
    if x.ndim != 1 or not len(x) or np.isnan(x).any():
        raise WouldaError(f"thresholds must be a list of numbers, not {thresholds!r:.60}.")
    return x


def share_above(thresholds: Array, scores: Array) -> Band:
    """The share of `scores[run, problem]` that exceed each threshold, with Wilson's interval.

    Problems may share their noise, so the number of trials is the one that the variance between runs implies (Korn
    and Graubard, 1998). One run gives no interval, which is NaN.

    >>> share_above(np.array([0.5, 2.0]), np.array([[0, 1], [2, 3]])).centre
    array([0.75, 0.25])
    """
    runs = len(scores)
    share, variance = np.zeros((2, len(thresholds)))
    for place, threshold in enumerate(thresholds):
        of_runs = (scores > threshold).mean(axis=1)
        share[place], variance[place] = of_runs.mean(), of_runs.var()
    if runs == 1:
        return Band(thresholds, share, share * np.nan, share * np.nan)
    binomial = share * (1 - share)
    worth = binomial / np.maximum(variance, 1e-12)  # of a run, in trials
    reach = NORMAL_QUANTILE if scores.shape[1] == 1 else critical_value(runs)
    shrinkage = reach**2 / (runs * worth.clip(1, scores.shape[1]))
    margin = np.sqrt(shrinkage * binomial + shrinkage**2 / 4)
    low, high = ((share + shrinkage / 2 + side * margin) / (1 + shrinkage) for side in (-1, 1))
    return Band(thresholds, share, low.clip(0, share), high.clip(share, 1))

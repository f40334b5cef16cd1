"""What `auto` believes of each arm's mean reward: its own samples, fused with experiments and pooled over intents."""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.auto.plan import Plan
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL
from woulda.agents.rewards import Scale
from woulda.envs.briefing import Briefing

MEAN, VARIANCE, NOISE = range(3)  # of a posterior over a mean reward; NOISE is the variance of one reward

BORROWED_PLAYS = 4.0  # the most that an intent takes from its arm's experiment, as a prior
MOST_POOLING = 0.8  # below 1, so that an arm which is good under one intent alone is still found


class Beliefs(NamedTuple):
    """Counts, as in `Counts`, and the posteriors that follow from them."""

    cells: Array  # [run, situation, intent, arm, statistic]
    experiments: Array  # [run, situation, arm, statistic]: logged rounds whose intent is unknown
    visits: Array  # [run, situation, intent]: how often it came up, in play or in logs
    scale: Scale
    apart: Array  # [run, situation, intent, arm, moment]: the posterior if the intent matters
    pooled: Array  # [run, situation, arm, moment]: the posterior if it does not
    evidence: Array  # [run, situation, arm]: the log Bayes factor for the latter

    @classmethod
    def of(cls, briefing: Briefing, plan: Plan) -> "Beliefs":
        """Empty counts. Call `revise_run` before reading the posteriors."""
        runs, logs = briefing.runs, briefing.logs
        scale = Scale.of(briefing, [logs.observational, logs.experimental] if logs else [])
        cell, arm = (runs, plan.situations, plan.intents, len(plan.menu)), (runs, plan.situations, len(plan.menu))
        counts = np.zeros((*cell, 3)), np.zeros((*arm, 3)), np.zeros(cell[:3]), scale
        return cls(*counts, np.zeros((*cell, 3)), np.zeros((*arm, 3)), np.zeros(arm))


@inline_kernel
def _posterior(plays: float, total: float, squares: float, low: float, high: float) -> tuple[float, float, float]:
    """The moments, after one made-up play at each end of the range. For 0 and 1 they are those of a Beta posterior."""
    mean = (total + low + high) / (plays + 2)
    least = max((high - low) ** 2 / (2 * plays + 4), 1e-100)  # what the made-up plays give, whatever the rounding
    noise = max((squares + low * low + high * high) / (plays + 2) - mean * mean, least)
    return mean, noise / (plays + 3), noise


@inline_kernel
def _pool(cells: Array, experiment: Array, low: float, high: float, pooled: Array) -> float:
    """Fill in the posterior if the intent makes no difference. Returns the log Bayes factor for that, after Laplace."""
    plays, total, squares = experiment[PLAYS], experiment[TOTAL], experiment[SQUARES]
    for cell in cells:
        plays, total, squares = plays + cell[PLAYS], total + cell[TOTAL], squares + cell[SQUARES]
    pooled[MEAN], pooled[VARIANCE], pooled[NOISE] = _posterior(plays, total, squares, low, high)
    width = (high - low) ** 2 / 12 / pooled[NOISE]  # the variance of a uniform prior, in units of the noise
    evidence = -math.log1p(width * plays)
    for part in range(len(cells) + 1):
        cell = cells[part] if part < len(cells) else experiment
        misfit = (cell[TOTAL] - cell[PLAYS] * pooled[MEAN]) ** 2 / pooled[NOISE] * width / (1 + width * cell[PLAYS])
        evidence += math.log1p(width * cell[PLAYS]) - misfit
    return evidence / 2


@inline_kernel
def _fuse(apart: Array, visits: Array, experiment: Array, low: float, high: float) -> float:
    """Condition on the experiment, whose mean is the average over intents (Forney, Pearl and Bareinboim, 2017).

    This is one Kalman step, whose noise is the sampling error of both the experiment and the shares of the intents.
    Returns what the experiment's surprise adds to the log Bayes factor of `_pool`.
    """
    rounds = visits.sum() + len(visits)
    expected = square = doubt = 0.0
    for intent in range(len(visits)):
        share, mean, variance = (visits[intent] + 1) / rounds, apart[intent, MEAN], apart[intent, VARIANCE]
        expected += share * mean
        square += share * (mean * mean + variance)
        doubt += share * share * variance
    measured, error, _ = _posterior(experiment[PLAYS], experiment[TOTAL], experiment[SQUARES], low, high)
    doubt += error + max(square - expected * expected, 0) / (rounds + 1)
    for intent in range(len(visits)):
        share = (visits[intent] + 1) / rounds
        gain = share * apart[intent, VARIANCE] / doubt
        apart[intent, MEAN] = min(max(apart[intent, MEAN] + gain * (measured - expected), low), high)
        apart[intent, VARIANCE] *= 1 - gain * share
    return float((measured - expected) ** 2 / doubt + math.log(doubt * 12 / (high - low) ** 2)) / 2


@inline_kernel
def revise(beliefs: Beliefs, run: int, situation: int, arm: int) -> None:
    """Work out an arm's posteriors again.

    Each intent's prior leans towards the arm's experiment, by no more plays than the intent has itself, so that it is
    never written off on borrowed evidence alone.
    """
    cells, apart = beliefs.cells[run, situation, :, arm], beliefs.apart[run, situation, :, arm]
    experiment, low, high = beliefs.experiments[run, situation, arm], beliefs.scale.low[run], beliefs.scale.high[run]
    for intent in range(len(cells)):
        plays, total, squares = cells[intent, PLAYS], cells[intent, TOTAL], cells[intent, SQUARES]
        if experiment[PLAYS] > 0:
            lent = min(min(BORROWED_PLAYS, plays) / experiment[PLAYS], 0.1)
            plays, total = plays + lent * experiment[PLAYS], total + lent * experiment[TOTAL]
            squares += lent * experiment[SQUARES]
        apart[intent, MEAN], apart[intent, VARIANCE], apart[intent, NOISE] = _posterior(
            plays, total, squares, low, high
        )
    if len(cells) > 1:
        evidence = _pool(cells, experiment, low, high, beliefs.pooled[run, situation, arm])
        if experiment[PLAYS] > 0:
            evidence += _fuse(apart, beliefs.visits[run, situation], experiment, low, high)
        beliefs.evidence[run, situation, arm] = evidence


@inplace_kernel
def revise_run(beliefs: Beliefs, run: int) -> None:
    """Work out all of a run's posteriors again."""
    for situation in range(beliefs.cells.shape[1]):
        for arm in range(beliefs.cells.shape[3]):
            revise(beliefs, run, situation, arm)


@inline_kernel
def believe(beliefs: Beliefs, run: int, situation: int, intent: int, out: Array, row: int) -> None:
    """Fill `out[moment, row, arm]`: the two posteriors, averaged by the odds that the intent matters to no arm."""
    apart, pooled, pooling = beliefs.apart[run, situation, intent], beliefs.pooled[run, situation], 0.0
    if beliefs.cells.shape[2] > 1:
        pooling = MOST_POOLING / (1 + math.exp(-beliefs.evidence[run, situation].sum()))
    for arm in range(len(apart)):
        for moment in range(3):
            out[moment, row, arm] = (1 - pooling) * apart[arm, moment] + pooling * pooled[arm, moment]

"""What `auto` believes of each arm's mean reward: its own samples, fused with experiments and pooled over intents.

Logs give counts where the graph says that they are fair samples, and otherwise bounds.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.auto.structure import Structure
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL
from woulda.agents.rewards import Scale
from woulda.envs.briefing import Briefing, Logs
from woulda.envs.episodes import Episodes
from woulda.envs.step import feedback_codes
from woulda.offline.bounds import manski_bounds

MEAN, VARIANCE, NOISE = range(3)  # of a posterior over a mean reward; NOISE is the variance of one reward

BORROWED_PLAYS = 4.0  # the most that an intent takes from its arm's experiment, as a prior
_POOLING = 0.8  # at most; below 1, so that an arm which is good under one intent alone is still found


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
    def of(cls, briefing: Briefing, structure: Structure) -> "Beliefs":
        """Empty counts. Call `revise_run` before reading the posteriors."""
        runs, logs = briefing.runs, briefing.logs
        scale = Scale.of(briefing, [logs.observational, logs.experimental] if logs else [])
        arms = len(structure.menu)
        by_intent = runs, structure.situations, structure.intents
        by_arm = runs, structure.situations, arms
        return cls(
            cells=np.zeros((*by_intent, arms, 3)),
            experiments=np.zeros((*by_arm, 3)),
            visits=np.zeros(by_intent),
            scale=scale,
            apart=np.zeros((*by_intent, arms, 3)),
            pooled=np.zeros((*by_arm, 3)),
            evidence=np.zeros(by_arm),
        )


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
        plays += cell[PLAYS]
        total += cell[TOTAL]
        squares += cell[SQUARES]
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
    expected = square = uncertainty = 0.0
    for intent in range(len(visits)):
        share = (visits[intent] + 1) / rounds
        mean = apart[intent, MEAN]
        variance = apart[intent, VARIANCE]
        expected += share * mean
        square += share * (mean * mean + variance)
        uncertainty += share * share * variance
    measured, error, _ = _posterior(experiment[PLAYS], experiment[TOTAL], experiment[SQUARES], low, high)
    uncertainty += error + max(square - expected * expected, 0) / (rounds + 1)
    for intent in range(len(visits)):
        share = (visits[intent] + 1) / rounds
        gain = share * apart[intent, VARIANCE] / uncertainty
        apart[intent, MEAN] = min(max(apart[intent, MEAN] + gain * (measured - expected), low), high)
        apart[intent, VARIANCE] *= 1 - gain * share
    return float((measured - expected) ** 2 / uncertainty + math.log(uncertainty * 12 / (high - low) ** 2)) / 2


@inline_kernel
def revise(beliefs: Beliefs, run: int, situation: int, arm: int) -> None:
    """Work out an arm's posteriors again.

    Each intent's prior leans towards the arm's experiment, by no more plays than the intent has itself, so that it is
    never written off on borrowed evidence alone.
    """
    cells, apart = beliefs.cells[run, situation, :, arm], beliefs.apart[run, situation, :, arm]
    experiment = beliefs.experiments[run, situation, arm]
    low, high = beliefs.scale.low[run], beliefs.scale.high[run]
    for intent in range(len(cells)):
        plays, total, squares = cells[intent, PLAYS], cells[intent, TOTAL], cells[intent, SQUARES]
        if experiment[PLAYS] > 0:
            lent = min(min(BORROWED_PLAYS, plays) / experiment[PLAYS], 0.1)
            plays += lent * experiment[PLAYS]
            total += lent * experiment[TOTAL]
            squares += lent * experiment[SQUARES]
        moments = apart[intent]
        moments[MEAN], moments[VARIANCE], moments[NOISE] = _posterior(plays, total, squares, low, high)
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
    apart = beliefs.apart[run, situation, intent]
    pooled = beliefs.pooled[run, situation]
    pooling = 0.0
    if beliefs.cells.shape[2] > 1:
        pooling = _POOLING / (1 + math.exp(-beliefs.evidence[run, situation].sum()))
    for arm in range(len(apart)):
        for moment in range(3):
            out[moment, row, arm] = (1 - pooling) * apart[arm, moment] + pooling * pooled[arm, moment]


def count_logs(beliefs: Beliefs, briefing: Briefing, structure: Structure, logs: Logs) -> None:
    """Add the logs to the counts. A natural action is its own intent, while an experiment's intent is unknown."""
    natural = _counts(briefing, structure, beliefs.scale, logs.observational)
    imposed = _counts(briefing, structure, beliefs.scale, logs.experimental)
    if structure.intents > 1:
        arms = np.arange(structure.intents)
        beliefs.cells[:, :, arms, arms] = natural
        beliefs.experiments[:] = imposed
        beliefs.visits[:] = natural[..., PLAYS]
    else:
        beliefs.cells[:, :, 0] = imposed if structure.confounded else imposed + natural


def ceilings(briefing: Briefing, structure: Structure) -> Array:
    """The most that each arm can pay, as measured, by `[run, situation, arm]`, however confounded the logs are.

    All hold together but for a probability of 1 / `steps`, so that a wrong one adds little to the expected regret.
    """
    most = np.full((briefing.runs, structure.situations, len(structure.menu)), np.inf)
    scale = Scale.of(briefing)
    if briefing.logs is None or structure.intents > 1 or not scale.bounded:
        return most
    paid = scale.measured(briefing.logs.observational)
    families = list(_matches(briefing, structure, briefing.logs.observational))
    confidence = 1 - 1 / (max(briefing.steps, 100) * structure.situations * max(len(families), 1))
    for _, arms, cell in families:
        counts = _total(briefing.logs.observational, paid, structure, arms, cell, fair=True)
        _, most[..., arms] = manski_bounds(counts[..., PLAYS], counts[..., TOTAL], (0, 1), confidence)
    return most


def _counts(briefing: Briefing, structure: Structure, scale: Scale, episodes: Episodes) -> Array:
    """The plays, total and squares of the rounds that inform each arm, by `[run, situation, arm]`."""
    credit = structure.credit
    counts = np.zeros((episodes.runs, structure.situations, len(structure.menu), 3))
    source = np.repeat(np.arange(len(credit.first)), np.diff(credit.informed_starts))
    paid = scale.measured(episodes)
    for family, arms, cell in _matches(briefing, structure, episodes, whole=False):
        fair = np.isin(credit.family[episodes.steps.action], source[credit.informed == family])
        counts[:, :, arms] = _total(episodes, paid, structure, arms, cell, fair)
    return counts


def _matches(
    briefing: Briefing, structure: Structure, episodes: Episodes, whole: bool = True
) -> Iterator[tuple[int, slice, Array]]:
    """Each kept family, its arms, and the cell that each round agrees with. If `whole`, only those always seen."""
    credit = structure.credit
    steps = episodes.steps
    if not len(episodes.run):
        return
    feedback = feedback_codes(steps.feedback, briefing.finite_feedback, len(episodes.run))
    for family in np.flatnonzero(credit.first >= 0).tolist():
        code = structure.situation[steps.obs].astype(int)
        size = 1
        known = True
        for target in credit.members[credit.member_starts[family] : credit.member_starts[family + 1]]:
            row = credit.feedback_row[target]
            value = credit.table[steps.action, target]
            value = value if row < 0 else np.where(value >= 0, value, feedback[row])
            known &= bool(value.min() >= 0)
            code = code * credit.sizes[target] + value.clip(0)
            size *= int(credit.sizes[target])
        if known or not whole:
            yield family, slice(credit.first[family], credit.first[family] + size), code


def _total(
    episodes: Episodes, paid: Array, structure: Structure, arms: slice, cell: Array, fair: Array | bool
) -> Array:
    cells = structure.situations * (arms.stop - arms.start)
    sums = [episodes.total(cell, cells, fair * paid**power) for power in range(3)]
    return np.stack(sums, axis=-1).reshape(episodes.runs, structure.situations, -1, 3)

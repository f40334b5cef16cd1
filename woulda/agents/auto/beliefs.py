"""`auto`'s flat beliefs of each arm's mean reward: its own samples, fused with experiments and pooled over intents.

Logs give counts where the graph says that they are fair samples, and otherwise bounds.
"""

import math
from itertools import compress
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.auto.domains import paying_alike
from woulda.agents.auto.structure import Structure
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL
from woulda.agents.rewards import Scale
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.step import feedback_codes
from woulda.offline.bounds import manski_bounds

MEAN, VARIANCE, NOISE = range(3)  # of a posterior over a mean reward; NOISE is the variance of one reward

BORROWED_PLAYS = 8.0  # the most that an intent takes from its arm's experiment, as a prior
_POOLING = 0.8  # at most; below 1, so that an arm which is good under one intent alone is still found


class Beliefs(NamedTuple):
    """Counts, as in `Counts`, and the posteriors that follow from them."""

    cells: Array  # [run, situation, intent, arm, statistic]
    own: Array  # the same without logs. Where there are none, it is the same array.
    logged: Array  # [run, log, situation, arm, statistic]: natural rounds, imposed ones, and those of each other domain
    experiments: Array  # [run, situation, arm, statistic]: logged rounds whose intent is unknown
    visits: Array  # [run, situation, intent]: how often it came up, in play or in logs
    scale: Scale
    ceiling: Array  # [run, situation, arm]
    apart: Array  # [run, situation, intent, arm, moment]: the posterior if the intent matters
    alone: Array  # the same with no prior borrowed from the experiment
    pooled: Array  # [run, situation, arm, moment]: the posterior if it does not
    evidence: Array  # [run, situation, arm]: the log Bayes factor for the latter

    @classmethod
    def of(cls, briefing: Briefing, structure: Structure) -> "Beliefs":
        """What the logs say, before the first round."""
        runs, logs = briefing.runs, briefing.logs
        elsewhere = [part for part, differs in logs.foreign if briefing.reward not in differs] if logs else []
        scale = Scale.of(briefing, [logs.observational, logs.experimental, *elsewhere] if logs else [])
        arms = len(structure.menu)
        by_intent = runs, structure.situations, structure.intents
        by_arm = runs, structure.situations, arms
        cells = np.zeros((*by_intent, arms, 3))
        beliefs = cls(
            cells=cells,
            own=np.zeros(cells.shape) if logs else cells,
            logged=np.zeros(
                (runs, 2 + len(logs.differs if logs else ()), structure.situations if logs else 0, arms, 3)
            ),
            experiments=np.zeros((*by_arm, 3)),
            visits=np.zeros(by_intent),
            scale=scale,
            ceiling=_ceilings(briefing, structure),
            apart=np.zeros((*by_intent, arms, 3)),
            alone=np.zeros((*by_intent, arms, 3)),
            pooled=np.zeros((*by_arm, 3)),
            evidence=np.zeros(by_arm),
        )
        if logs is None:
            revise_runs(beliefs, 0, runs)
            return beliefs
        if structure.intents > 1 or not structure.confounded:
            beliefs.logged[:, 0] = _logged(briefing, structure, scale, logs.observational)
        beliefs.logged[:, 1] = _logged(briefing, structure, scale, logs.experimental)
        for part in paying_alike(briefing, structure):
            if structure.intents == 1 or not part.natural.any():  # Tables take the rounds that show an intent.
                beliefs.logged[:, 1 + part.domain[0]] += _logged(briefing, structure, scale, part)
        recount(beliefs, slice(runs))
        return beliefs


@inline_kernel
def posterior(plays: float, total: float, squares: float, low: float, high: float) -> tuple[float, float, float]:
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
    pooled[MEAN], pooled[VARIANCE], pooled[NOISE] = posterior(plays, total, squares, low, high)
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
    measured, error, _ = posterior(experiment[PLAYS], experiment[TOTAL], experiment[SQUARES], low, high)
    uncertainty += error + max(square - expected * expected, 0) / (rounds + 1)
    for intent in range(len(visits)):
        share = (visits[intent] + 1) / rounds
        gain = share * apart[intent, VARIANCE] / uncertainty
        apart[intent, MEAN] = min(max(apart[intent, MEAN] + gain * (measured - expected), low), high)
        apart[intent, VARIANCE] *= 1 - gain * share
    return float((measured - expected) ** 2 / uncertainty + math.log(uncertainty * 12 / (high - low) ** 2)) / 2


@inline_kernel
def revise(beliefs: Beliefs, run: int, situation: int, arm: int) -> None:
    """Work out an arm's posteriors again. Each intent's prior leans towards the arm's experiment."""
    cells, apart = beliefs.cells[run, situation, :, arm], beliefs.apart[run, situation, :, arm]
    alone, experiment = beliefs.alone[run, situation, :, arm], beliefs.experiments[run, situation, arm]
    low, high = beliefs.scale.low[run], beliefs.scale.high[run]
    for intent in range(len(cells)):
        plays, total, squares = cells[intent, PLAYS], cells[intent, TOTAL], cells[intent, SQUARES]
        moments = posterior(plays, total, squares, low, high)
        alone[intent, MEAN], alone[intent, VARIANCE], alone[intent, NOISE] = moments
        if experiment[PLAYS] > 0:
            lent = min(BORROWED_PLAYS / experiment[PLAYS], 0.1)
            plays += lent * experiment[PLAYS]
            total += lent * experiment[TOTAL]
            squares += lent * experiment[SQUARES]
            moments = posterior(plays, total, squares, low, high)
        apart[intent, MEAN], apart[intent, VARIANCE], apart[intent, NOISE] = moments
    if len(cells) > 1:
        evidence = _pool(cells, experiment, low, high, beliefs.pooled[run, situation, arm])
        if experiment[PLAYS] > 0:
            evidence += _fuse(apart, beliefs.visits[run, situation], experiment, low, high)
            _fuse(alone, beliefs.visits[run, situation], experiment, low, high)
        beliefs.evidence[run, situation, arm] = evidence


@inplace_kernel
def revise_runs(beliefs: Beliefs, first: int, end: int) -> None:
    """Work out all posteriors of some runs again."""
    for run in range(first, end):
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


def recount(beliefs: Beliefs, runs: slice) -> None:
    """Set some runs' counts to their own and the logged ones. A natural action is its own intent."""
    natural, imposed = beliefs.logged[runs, 0], beliefs.logged[runs, 1:].sum(axis=1)
    cells = beliefs.cells[runs]
    cells[:] = beliefs.own[runs]
    if cells.shape[2] > 1:
        arms = np.arange(cells.shape[2])
        cells[:, :, arms, arms] += natural
        beliefs.experiments[runs] = imposed
        beliefs.visits[runs] = cells[..., PLAYS].sum(axis=-1)
    else:
        cells[:, :, 0] += natural + imposed
    revise_runs(beliefs, *runs.indices(len(beliefs.cells))[:2])


def _logged(briefing: Briefing, structure: Structure, scale: Scale, episodes: Episodes) -> Array:
    """The plays, total and squares of each arm of the menu, by `[run, situation, arm]`."""
    arms = len(structure.menu)
    place = np.full(len(briefing.arms), arms)  # Other arms are counted past the end.
    place[structure.menu] = np.arange(arms)
    counts = _totals(episodes, scale, structure, place[episodes.steps.action], arms + 1)
    return counts[:, :, :arms]


def _ceilings(briefing: Briefing, structure: Structure) -> Array:
    """The most that each arm can pay, as measured, by `[run, situation, arm]`, however confounded the logs are.

    All hold together but for a probability of 1 / `steps`, so that a wrong one adds little to the expected regret.
    """
    most = np.full((briefing.runs, structure.situations, len(structure.menu)), np.inf)
    scale, arms = Scale.of(briefing), briefing.arms
    if briefing.logs is None or structure.intents > 1 or not scale.bounded or arms.soft:
        return most
    episodes = briefing.logs.observational
    if not episodes.rows:
        return most
    shown = briefing.finite_feedback
    taken = dict(zip(shown, feedback_codes(episodes.steps.feedback, shown, episodes.rows), strict=True))
    if not arms.optional:
        taken[arms.targets[0]] = arms.table[episodes.steps.action, 0]
    table = arms.table[structure.menu]
    families, family = np.unique(table >= 0, axis=0, return_inverse=True)
    seen = [number for number, sets in enumerate(families) if {*compress(arms.targets, sets)} <= taken.keys()]
    confidence = 1 - 1 / (max(briefing.steps, 100) * structure.situations * max(len(seen), 1))
    for number in seen:
        (members,) = np.nonzero(family.ravel() == number)
        logged, own, size = np.zeros(episodes.rows, int), np.zeros(len(members), int), 1
        for target in np.flatnonzero(families[number]):
            name = arms.targets[target]
            logged = logged + size * taken[name]
            own += size * table[members, target]
            size *= len(arms.values[name])
        counts = _totals(episodes, scale, structure, logged, size)
        most[..., members] = manski_bounds(counts[..., PLAYS], counts[..., TOTAL], (0, 1), confidence)[1][..., own]
    return most


def _totals(episodes: Episodes, scale: Scale, structure: Structure, code: Array, size: int) -> Array:
    """The plays, total and squares of the rounds with each `code` below `size`, by `[run, situation, code]`."""
    cell = structure.situation[episodes.steps.obs].astype(int) * size + code
    paid = scale.measured(episodes)
    sums = [episodes.total(cell, structure.situations * size, paid**power) for power in range(3)]
    return np.stack(sums, axis=-1).reshape(episodes.runs, structure.situations, size, 3)

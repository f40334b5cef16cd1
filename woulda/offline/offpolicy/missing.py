"""Missing rewards: dropping their episodes, or weighting the rewards that were seen."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from woulda._base import columns, dtypes
from woulda._base.arrays import Array
from woulda.envs.logs.log import Log
from woulda.errors import WouldaError, listing
from woulda.offline.offpolicy.nuisance import CellMeans, LearnedModels
from woulda.offline.offpolicy.tabulation import Tabulation

MissingRewards: TypeAlias = Literal["drop", "weight"]

_UNSEEN_TOLERANCE = 0.01  # the share of rows whose rewards may rest on a model alone
_CHOICES = (
    'Choose missing_rewards="drop" (--missing-rewards drop) if rewards go missing by pure chance, or "weight" if that '
    "depends on the context and the action."
)


def require_choice(log: Log, choice: str | None) -> None:
    """Refuse missing rewards unless the user has said what to do, since either way rests on an assumption."""
    if choice not in (None, "drop", "weight"):
        raise WouldaError(f"Missing rewards cannot be handled by {choice!r:.60}. {_CHOICES}")
    reward = log.table[log.reward]
    if choice is None and reward.has_nulls():
        columns.refuse_cells(reward, reward.is_null(), _CHOICES)


def dropped(log: Log, notes: list[str]) -> Log:
    """The episodes that have every reward."""
    lacking = np.logical_or.reduceat(log.table[log.reward].is_null().to_numpy(), log.starts)
    if lacking.all():
        raise WouldaError('Every episode lacks a reward, so none would be left. Choose missing_rewards="weight".')
    notes.append(
        f"{lacking.sum():,} of {log.episodes:,} {'episodes' if log.sequential else 'rows'} lack a reward and are "
        "dropped, which assumes that rewards go missing by pure chance."
        + (' If the weights no longer average 1, that is untrue: choose "weight".' if log.propensity else "")
    )
    return log.replace(table=log.table.filter(np.repeat(~lacking, log.lengths)))


class WeightedLog(NamedTuple):
    """A log whose rewards are all filled, and how many rows each of them stands for."""

    log: Log
    weights: Array


def weighted(
    log: Log, given: list[str], groups: Array | None, seed: int, progress: bool, notes: list[str]
) -> WeightedLog:
    """Each reward as its prediction, plus its error over its chance of being seen. Robins, Rotnitzky and Zhao (1994).

    Both are learnt from the action and the columns `given`. Any mean of these stands for that of the whole rewards,
    and their spread carries the error of the weighting.
    """
    reward = log.table[log.reward].cast(pl.Float64)
    seen = reward.is_not_null().to_numpy()
    predictors = log.table.select(name for name in dict.fromkeys([*given, log.action]) if name in log.table)
    if log.sequential:
        predictors = predictors.with_columns(pl.Series("(step)", log.steps))
        groups = np.repeat(np.arange(log.episodes) if groups is None else groups, log.lengths)
    predictors = predictors.with_columns(dtypes.categorical(log.table[log.action]))
    table = predictors.with_columns(pl.Series("(seen)", seen * 1), reward.fill_null(strategy="mean"))
    data = Tabulation(Log(table, action="(seen)", reward=log.reward, context=predictors.columns), predictors.columns)
    models = CellMeans(data, groups, seed) if data.tabular else LearnedModels(data, groups, seed, progress=progress)
    unseen = ~models.supported[data.context, -1]
    if unseen.mean() > _UNSEEN_TOLERANCE:
        raise WouldaError(
            f"In {unseen.mean():.0%} of the rows, no row with a like context and action has a reward, so there is "
            "nothing to weight. Take such rows out of the log, and ask about the others."
        )
    weights = seen / models.taken_propensities
    expected = models.row_means[:, -1]
    filled = expected + weights * (data.steps.reward - expected)
    notes.append(
        f"{(~seen).sum():,} of {len(log):,} rewards are missing. The others are weighted to stand for them, which "
        f"assumes that going missing depends only on {listing(predictors.columns)}."
    )
    return WeightedLog(log.replace(table=log.table.with_columns(pl.Series(log.reward, filled))), weights)

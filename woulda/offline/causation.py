"""Bounds on the probabilities that an action was necessary or sufficient for a reward.

Arrays are indexed by whether the action was taken, and then by whether the row was rewarded.
"""

from typing import TypeAlias

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.envs.logs.log import Log
from woulda.envs.naming import matches
from woulda.errors import WouldaError, listing, suggest

_MEANINGS = {
    "PN": "took the action and was rewarded, but would not have been without it",
    "PS": "did not take the action and went unrewarded, but would have been rewarded with it",
    "PNS": "is rewarded with the action and not without it",
}
_Range: TypeAlias = tuple[float | None, float | None]


def causation_bounds(log: Log, action: str | float) -> pl.DataFrame:
    """Bound the probabilities of necessity (PN), sufficiency (PS) and both (PNS).

    PN and PS are about those who chose naturally, so a pure experiment bounds only PNS. The bounds take the logged
    frequencies as exact. Tian and Pearl (2000), "Probabilities of Causation".

    Args:
        log: One-step episodes with two actions, and rewards of 0 or 1. Its natural rows are observational data and its
            imposed rows experimental. `Log.pool` joins the two, which gives the tightest bounds.
        action: The value of the action in question.

    Returns:
        A row for each `probability`, with its `low` and `high` bounds and its `meaning`.

    Examples:
        >>> rows = {"drug": [1, 1, 1, 1, 0, 0, 0, 0], "cured": [1, 1, 1, 0, 1, 0, 0, 0], "p": [0.5] * 8}
        >>> causation_bounds(Log(rows, action="drug", reward="cured", propensity="p"), action=1).row(2)[:3]
        ('PNS', 0.5, 0.75)
    """
    values, codes = columns.encode(log.table[log.action])
    if len(values) != 2 or log.episodes != len(log):
        raise WouldaError(f"These bounds need one-step episodes and two actions. The log has {listing(values)}.")
    place = matches(pl.Series([action]), values)[0]
    if place < 0:
        raise WouldaError(f"The action {action!r} was never logged. {suggest(action, values)}")
    cell = 2 * (codes == place) + columns.flags(columns.filled(log.table[log.reward])).to_numpy()
    observed = np.bincount(cell[log.natural], minlength=4).reshape(2, 2) / max(log.natural.sum(), 1)
    least, most = _interventional_range(log, cell, observed)
    found: dict[str, _Range]
    if log.natural.any():
        found = _from_observations(observed, least, most)
    else:
        both = max(0, least[1] - most[0]), min(most[1], 1 - least[0])
        found = {"PN": (None, None), "PS": (None, None), "PNS": both}
    rows = [(name, low, high, _MEANINGS[name]) for name, (low, high) in found.items()]
    schema = {"probability": pl.String, "low": pl.Float64, "high": pl.Float64, "meaning": pl.String}
    return pl.DataFrame(rows, schema=schema, orient="row")


def _interventional_range(log: Log, cell: Array, observed: Array) -> tuple[Array, Array]:
    """The range of P(reward | do(acted)): from the experiment where it tried that action, and otherwise Manski's."""
    least = observed[:, 1].copy()
    most = 1 - observed[:, 0]
    imposed = ~log.natural
    weights = 1 / log.table[log.propensity].to_numpy()[imposed] if log.propensity else None
    tried = np.bincount(cell[imposed], weights, 4).reshape(2, 2)
    for acted in np.flatnonzero(tried.sum(axis=1)):
        rate = tried[acted, 1] / tried[acted].sum()
        size = (cell[imposed] // 2 == acted).sum()
        slack = 2 / np.sqrt(size) + 2 / np.sqrt(max(log.natural.sum(), 1))
        if not least[acted] - slack <= rate <= most[acted] + slack:
            raise WouldaError(
                f"The experiment's reward rate {rate:.3g} is outside what the observations allow ({least[acted]:.3g} "
                f"to {most[acted]:.3g}). Pool only logs of one population."
            )
        least[acted] = most[acted] = np.clip(rate, least[acted], most[acted])
    return least, most


def _from_observations(observed: Array, least: Array, most: Array) -> dict[str, _Range]:
    # Among those who acted, P(no reward without it) is known up to a range; likewise among those who did not.
    spared_low, spared_high = observed[1].sum() - np.array([most[0], least[0]]) + observed[0, 1]
    gained_low, gained_high = np.array([least[1], most[1]]) - observed[1, 1]
    necessary = np.array([max(0, spared_low - observed[1, 0]), min(observed[1, 1], spared_high)])
    sufficient = np.array([max(0, gained_low - observed[0, 1]), min(observed[0, 0], gained_high)])
    return {
        "PN": _given(necessary, observed[1, 1]),
        "PS": _given(sufficient, observed[0, 0]),
        "PNS": _given(necessary + sufficient, 1),
    }


def _given(joint: Array, condition: float) -> _Range:
    """A range of joint probabilities as conditional ones."""
    if not condition:
        return None, None
    low, high = joint / condition
    return low, high

"""Bounds on the probabilities that an action was necessary or sufficient for a reward."""

from typing import Any

import numpy as np
import polars as pl

from woulda._base import columns
from woulda.envs.logs.log import Log
from woulda.envs.naming import matches
from woulda.errors import WouldaError, listing, suggest

_MEANINGS = {
    "PN": "took the action and was rewarded, but would not have been without it",
    "PS": "did not take the action and went unrewarded, but would have been rewarded with it",
    "PNS": "is rewarded with the action and not without it",
}


def causation_bounds(log: Log, action: Any) -> pl.DataFrame:
    """Bound the probabilities of necessity (PN), sufficiency (PS) and both (PNS), for two actions and 0/1 rewards.

    The log's natural rows are observational data and its imposed rows experimental; `Log.pool` joins the two, which
    gives the tightest bounds. PN and PS are about those who chose naturally, so a pure experiment bounds only PNS.
    The bounds take the logged frequencies as exact. Tian and Pearl (2000), "Probabilities of Causation".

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
    kind = 2 * (codes == place) + columns.flags(columns.filled(log.table[log.reward])).to_numpy()
    natural, imposed = log.natural, ~log.natural
    seen = np.bincount(kind[natural], minlength=4).reshape(2, 2) / max(natural.sum(), 1)  # [acted, rewarded]
    # The range of P(reward | do(acted)): from the experiment where it tried that action, else Manski's.
    least, most = seen[:, 1].copy(), 1 - seen[:, 0]
    weights = 1 / log.table[log.propensity].to_numpy()[imposed] if log.propensity else None
    tried = np.bincount(kind[imposed], weights, 4).reshape(2, 2)
    for acted in np.flatnonzero(tried.sum(axis=1)):
        rate, size = tried[acted, 1] / tried[acted].sum(), (kind[imposed] // 2 == acted).sum()
        slack = 2 / np.sqrt(size) + 2 / np.sqrt(max(natural.sum(), 1))
        if not least[acted] - slack <= rate <= most[acted] + slack:
            raise WouldaError(
                f"The experiment's reward rate {rate:.3g} is outside what the observations allow ({least[acted]:.3g} "
                f"to {most[acted]:.3g}). Pool only logs of one population."
            )
        least[acted] = most[acted] = np.clip(rate, least[acted], most[acted])
    found: dict[str, tuple[Any, ...]]
    if not natural.any():
        found = {
            "PN": (None, None),
            "PS": (None, None),
            "PNS": (max(0, least[1] - most[0]), min(most[1], 1 - least[0])),
        }
    else:
        # Among those who acted, P(no reward without it) is known up to a range; likewise among those who did not.
        spared = seen[1].sum() - np.array([most[0], least[0]]) + seen[0, 1]
        gained = np.array([least[1], most[1]]) - seen[1, 1]
        needed = max(0, spared[0] - seen[1, 0]), min(seen[1, 1], spared[1])
        enough = max(0, gained[0] - seen[0, 1]), min(seen[0, 0], gained[1])
        found = {
            "PN": tuple(end / seen[1, 1] if seen[1, 1] else None for end in needed),
            "PS": tuple(end / seen[0, 0] if seen[0, 0] else None for end in enough),
            "PNS": (needed[0] + enough[0], needed[1] + enough[1]),
        }
    schema = {"probability": pl.String, "low": pl.Float64, "high": pl.Float64, "meaning": pl.String}
    return pl.DataFrame([(name, *ends, _MEANINGS[name]) for name, ends in found.items()], schema=schema, orient="row")

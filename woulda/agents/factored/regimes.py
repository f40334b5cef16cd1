"""PS-DTR and OFU-DTR, which learn a treatment regime from a table for each variable, not for each history.

Zhang and Bareinboim (2020), "Designing Optimal Dynamic Treatment Regimes: A Causal Reinforcement Learning Approach".
"""

import math
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda.agents.factored.factors import Factors
from woulda.agents.factored.model import MOST_CELLS, FactoredModel, fits
from woulda.agents.factored.planner import FactoredPlanner
from woulda.agents.factored.shown import REWARD, obstacle, shown_by
from woulda.agents.protocol import BatchRng, require, require_finite, require_seen_mask
from woulda.agents.registry import agent
from woulda.agents.tabular.planning import Patience
from woulda.envs.briefing import Briefing


@agent("ps-dtr", waits=True, masks=True)
def ps_dtr(briefing: Briefing, rng: BatchRng, patience: Patience = 0.01) -> FactoredPlanner:
    """PS-DTR: follow the best regime for mechanisms drawn from their posteriors (Zhang and Bareinboim, 2020).

    It drops the observations that the graph shows to be of no use, and keeps a table with a uniform prior for each
    other variable. It draws again whenever its steps have grown by the share `patience`; 0 is every episode.
    """
    return FactoredPlanner(briefing, rng, _factors(briefing), patience)


@agent("ofu-dtr", waits=True, masks=True)
def ofu_dtr(
    briefing: Briefing,
    rng: BatchRng,
    delta: Annotated[float, Field(gt=0, lt=1)] = 0.05,
    scale: Annotated[float, Field(gt=0)] = 1.0,
    patience: Patience = 0.01,
) -> FactoredPlanner:
    """OFU-DTR: follow the best regime for the best mechanisms within L1 balls (Zhang and Bareinboim, 2020).

    Its tables and `patience` are as in `ps-dtr`. The balls hold with probability 1 - `delta`, and their radii are
    multiplied by `scale`; smaller ones often learn sooner, but void the guarantee.
    """
    require(math.isfinite(sum(briefing.reward_range)), "rewards with a known range. Use 'ps-dtr'")
    return FactoredPlanner(briefing, rng, _factors(briefing), patience, partial(_radii, delta, scale))


def _factors(briefing: Briefing) -> Factors:
    require(len(briefing.decisions) > 1, "several `decisions`. Use 'auto'")
    require_finite(briefing)
    require_seen_mask(briefing)
    lack = obstacle(briefing)
    require(not lack, f"{lack}. Use 'uc-dtr' or 'q-learning'")
    factors = Factors.of(shown_by(briefing))
    require(
        fits(briefing, factors), f"smaller tables, of at most {MOST_CELLS:,} cells. Observe less, or use 'q-learning'"
    )
    return factors


def _radii(delta: float, scale: float, model: FactoredModel, counts: Array, episodes: int) -> Array:
    """sqrt(6 k log(2 * tables * rows * episodes / delta) / n), for a row of n samples of k values."""
    radii = np.zeros_like(counts)
    for name, table in model.main.items():
        rows = model.rows(counts, table)[..., : 2 if name == REWARD else None]
        caution = 6 * rows.shape[2] * math.log(2 * len(model.main) * rows.shape[1] * (episodes + 1) / delta)
        model.rows(radii, table)[..., 0] = scale * np.sqrt(caution / np.maximum(rows.sum(axis=-1), 1e-200))
    return radii

"""PS-DTR and OFU-DTR, which learn a treatment regime from a table for each variable, not for each history.

Zhang and Bareinboim (2020), "Designing Optimal Dynamic Treatment Regimes: A Causal Reinforcement Learning Approach".
"""

import math
from functools import partial
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda.agents.briefed import require_graph
from woulda.agents.factored.census import Census, Cohort
from woulda.agents.factored.factors import Factors
from woulda.agents.factored.model import fits, most_cells
from woulda.agents.factored.planner import FactoredPlanner
from woulda.agents.factored.records import Logged
from woulda.agents.factored.shown import REWARD, obstacle, shown_by
from woulda.agents.protocol import BatchRng, require, require_finite, require_seen_mask
from woulda.agents.registry import agent
from woulda.agents.tabular.planning import Patience
from woulda.envs.briefing import Briefing
from woulda.offline.bounds import history_bounds

_ATTEMPTS = 8  # at a draw within the bounds, after which it is moved there
_NATURAL = Logged(natural=True)

Delta = Annotated[float, Field(gt=0, lt=1)]
Bounds: TypeAlias = dict[int, Array]  # for some tables, `[side, run, row, value]`


@agent("ps-dtr", waits=True, masks=True)
def ps_dtr(briefing: Briefing, rng: BatchRng, patience: Patience = 0.01, delta: Delta = 0.05) -> FactoredPlanner:
    """PS-DTR: follow the best regime for mechanisms drawn from their posteriors (Zhang and Bareinboim, 2020).

    It drops the observations that the graph shows to be of no use, and keeps a table with a uniform prior for each
    other variable. It draws again whenever its steps have grown by the share `patience`; 0 is every episode.
    With `logs = true`, it counts logs in the tables that they identify, and draws the others within causal bounds,
    which hold with probability 1 - `delta`.
    """
    census = _census(briefing)
    return FactoredPlanner(census, rng, partial(_draw, rng, causal_bounds(census, delta)), patience)


@agent("ofu-dtr", waits=True, masks=True)
def ofu_dtr(
    briefing: Briefing,
    rng: BatchRng,
    patience: Patience = 0.01,
    delta: Delta = 0.05,
    scale: Annotated[float, Field(gt=0)] = 1.0,
) -> FactoredPlanner:
    """OFU-DTR: follow the best regime for the best mechanisms within L1 balls (Zhang and Bareinboim, 2020).

    Its tables, `patience` and logs are as in `ps-dtr`; bounds cut the balls of the reward and of two-valued variables.
    The balls hold with probability 1 - `delta`. Their radii are those of `uc-dtr` times `scale`; smaller ones often
    learn sooner, but void the guarantee.
    """
    census = _census(briefing)
    require(census.bounded, "rewards with a known range. Use 'ps-dtr'")
    return FactoredPlanner(census, rng, partial(_balls, census, causal_bounds(census, delta), delta, scale), patience)


def _census(briefing: Briefing) -> Census:
    require(len(briefing.decisions) > 1, "several `decisions`. Use 'auto', or 'uc-dtr'")
    require_finite(briefing)
    require_seen_mask(briefing)
    require_graph(briefing, "use 'auto' or 'uc-dtr'")
    lack = obstacle(briefing)
    require(not lack, f"{lack}. Use 'uc-dtr' or 'q-learning'")
    factors = Factors.of(shown_by(briefing))
    most = most_cells(briefing)
    require(fits(briefing, factors), f"smaller tables, of at most {most:,} cells. Observe less, or use 'q-learning'")
    return Census(briefing, factors, adapts=False)


def causal_bounds(census: Census, delta: float) -> Bounds:
    """What natural episodes say of the tables that they do not identify. Each table's conditions count as a history."""
    logs = census.briefing.logs
    if logs is None or _NATURAL not in census.logs:
        return {}
    (cohort,) = census.cohorts
    model, runs = cohort.model, len(cohort.runs)
    factors, sizes = model.factors, model.factors.shown.sizes
    natural = model.rescaled(model.count(census.logs[_NATURAL], np.zeros_like(cohort.own)), *census.scale(cohort.runs))
    confidence = None if logs.expected else 1 - delta / len(model.main)
    bounds = {}
    for mechanism in factors.mechanisms:
        name, _, given = mechanism
        if factors.is_fair(mechanism, factors.views) or not factors.is_fair(mechanism, factors.views.keys() - given):
            continue
        if name == REWARD and not census.bounded:
            continue
        counts = np.moveaxis(model.outcomes(natural, name), -1, 0)  # [value, run, row]
        met = np.broadcast_to(counts.sum(axis=0), counts.shape)
        prefixes = [math.prod(sizes[other] for other in given[:end]) for end in range(len(given) + 1)]
        up_to = [met.reshape(len(counts), runs, rows, -1).sum(axis=-1) for rows in prefixes]
        actions = [place for place, other in enumerate(given) if other in factors.views]
        visits = [*(up_to[place] for place in actions), met]
        plays = [*(up_to[place + 1] for place in actions), met]
        bounds[model.main[name]] = np.moveaxis(history_bounds(visits, plays, counts, confidence)[-1], 1, -1)
    return bounds


def _draw(rng: BatchRng, bounds: Bounds, cohort: Cohort, counts: Array, clock: int) -> tuple[Array, None]:
    model = cohort.model
    tables = model.priors.draws(counts, rng.key, rng.runs, clock)
    laws = {table: model.rows(tables, table)[..., : limits.shape[-1]] for table, limits in bounds.items()}
    for attempt in range(1, _ATTEMPTS):
        outside = {table: (law != law.clip(*bounds[table])).any(axis=-1) for table, law in laws.items()}
        if not any(rows.any() for rows in outside.values()):
            break
        again = model.priors.draws(counts, rng.key ^ attempt, rng.runs, clock)
        for table, rows in outside.items():
            model.rows(tables, table)[rows] = model.rows(again, table)[rows]
    for table, law in laws.items():
        law[:] = law.clip(*bounds[table])
        law /= law.sum(axis=-1, keepdims=True)
    return tables, None


def _balls(
    census: Census, bounds: Bounds, delta: float, scale: float, cohort: Cohort, counts: Array, clock: int
) -> tuple[Array, Array]:
    model = cohort.model
    centres, radii = np.zeros((2, *counts.shape))
    for name, table in model.main.items():
        seen = model.outcomes(counts, name)
        _, rows, values = seen.shape
        plays = np.maximum(seen.sum(axis=-1, keepdims=True), 1e-200)
        caution = math.log(2 * len(model.main) * rows * (census.counted + 1) / delta)
        centre, radius = seen / plays, scale * np.sqrt((8 if name == REWARD else 6 * values) * caution / plays)
        if table in bounds and values == 2:
            low, high = (np.clip(centre + side * radius / 2, *bounds[table]) for side in (-1, 1))
            centre, radius = (low + high) / 2, (high - low)[..., :1]
        model.outcomes(centres, name)[:] = centre
        model.rows(radii, table)[..., :1] = radius
    return centres, radii

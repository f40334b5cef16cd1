"""`auto` on finite MDPs and on several decisions."""

from dataclasses import replace
from functools import partial

from woulda._base.arrays import Array
from woulda.agents.base import BaseAgent
from woulda.agents.factored.census import Census, Cohort
from woulda.agents.factored.factors import Factors
from woulda.agents.factored.lattice import work_of
from woulda.agents.factored.model import fits
from woulda.agents.factored.planner import FactoredPlanner
from woulda.agents.factored.shown import assuming_nothing, is_markov, obstacle, shown_by
from woulda.agents.protocol import BatchRng, require_finite, require_seen_mask
from woulda.agents.tabular.histories import forgotten
from woulda.agents.tabular.planning import Planner
from woulda.agents.tabular.q_learning import q_learning
from woulda.envs.briefing import Briefing

_CHEAP_PLAN = 2**12  # products
_CHEAP_PATIENCE = 0.01
_PATIENCE = 0.03
_FLAT_PATIENCE = 0.05
_SHARPNESS = 1.5  # how many times each count is taken in the first draws
_CURIOUS = 0.25  # and in all draws, under simple regret


def finite_sequential(briefing: Briefing, rng: BatchRng) -> BaseAgent:
    """Learn the mechanisms where the graph and their size allow, and else each context and arm by itself."""
    require_finite(briefing)
    require_seen_mask(briefing)
    has_graph = briefing.reward in briefing.graph.nodes
    assumed = briefing if has_graph else assuming_nothing(briefing)
    if not obstacle(assumed):
        for feedback in (True, False) if has_graph else (False,):
            factors = Factors.of(shown_by(assumed, feedback))
            if fits(briefing, factors):
                census = Census(assumed, factors, adapts=True)
                patience = _CHEAP_PATIENCE if work_of(briefing, factors) <= _CHEAP_PLAN else _PATIENCE
                return FactoredPlanner(census, rng, partial(_draw, briefing, rng), patience)
    if forgotten(briefing):
        return q_learning(replace(briefing, logs=None), rng)
    logs = briefing.logs
    if logs and not briefing.intent:
        return Planner(briefing, rng, _FLAT_PATIENCE, logs=[logs.experimental])
    # A natural step is a fair sample of its intent only if nothing hidden links it to the earlier ones.
    return Planner(briefing if is_markov(briefing) else replace(briefing, logs=None), rng, _FLAT_PATIENCE)


def _draw(briefing: Briefing, rng: BatchRng, cohort: Cohort, counts: Array, clock: int) -> tuple[Array, None]:
    """Tables whose spread falls with the share of the run that is left. Past its end, it expects as many steps again.

    Where only the recommendation counts, exploring is free, so the spread stays wider than the posterior's.
    """
    left = 1 - clock / briefing.steps if clock < briefing.steps else 0.5
    sharpness = _CURIOUS if briefing.objective == "simple" else _SHARPNESS / left**2
    return cohort.model.priors.draws(counts, rng.key, rng.runs[cohort.runs], clock, sharpness), None

"""`auto` on finite MDPs and on several decisions."""

from dataclasses import replace

from woulda.agents.base import BaseAgent
from woulda.agents.factored.factors import Factors
from woulda.agents.factored.model import fits
from woulda.agents.factored.planner import FactoredPlanner
from woulda.agents.factored.shown import is_markov, obstacle, shown_by
from woulda.agents.protocol import BatchRng, require_finite, require_seen_mask
from woulda.agents.tabular.histories import forgotten
from woulda.agents.tabular.planning import Planner
from woulda.agents.tabular.q_learning import q_learning
from woulda.envs.briefing import Briefing

_PATIENCE = 0.03
_FLAT_PATIENCE = 0.05


def finite_sequential(briefing: Briefing, rng: BatchRng) -> BaseAgent:
    """Learn the mechanisms where the graph and their size allow, and else each context and arm by itself."""
    require_finite(briefing)
    require_seen_mask(briefing)
    if not obstacle(briefing):
        for feedback in (True, False):
            factors = Factors.of(shown_by(briefing, feedback))
            if fits(briefing, factors):
                return FactoredPlanner(briefing, rng, factors, _PATIENCE, adapts=True)
    if forgotten(briefing):
        return q_learning(replace(briefing, logs=None), rng)
    logs = briefing.logs
    if logs and not briefing.intent:
        return Planner(briefing, rng, _FLAT_PATIENCE, logs=[logs.experimental])
    # A natural step is a fair sample of its intent only if nothing hidden links it to the earlier ones.
    return Planner(briefing if is_markov(briefing) else replace(briefing, logs=None), rng, _FLAT_PATIENCE)

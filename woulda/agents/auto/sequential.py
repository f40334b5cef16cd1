"""`auto` on finite MDPs and on several decisions."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from woulda._base.arrays import Array
from woulda.agents.auto.unread import noting_unread
from woulda.agents.base import BaseAgent
from woulda.agents.factored.census import Census, Cohort
from woulda.agents.factored.factors import Factors
from woulda.agents.factored.lattice import work_of
from woulda.agents.factored.model import FactoredModel, fits
from woulda.agents.factored.planner import FactoredPlanner
from woulda.agents.factored.records import Logged
from woulda.agents.factored.shown import assuming_nothing, is_markov, obstacle, shown_by
from woulda.agents.protocol import BatchRng, require_finite, require_seen_mask
from woulda.agents.tabular.histories import forgotten, intent_of
from woulda.agents.tabular.planning import Planner
from woulda.agents.tabular.q_learning import q_learning
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.errors import WouldaError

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
                if flat := _flat_instead(briefing, rng, census.cohorts[0].model):
                    return flat
                patience = _CHEAP_PATIENCE if work_of(briefing, factors) <= _CHEAP_PLAN else _PATIENCE
                planner = FactoredPlanner(census, rng, partial(_draw, briefing, rng), patience)
                read = [kind for kind, counts in census.cohorts[0].logged.items() if counts.any()]
                return noting_unread(planner, briefing, read)
    if forgotten(briefing):
        return noting_unread(q_learning(replace(briefing, logs=None), rng), briefing, [])
    return _flat(briefing, rng, _flat_logs(briefing))


def _flat_logs(briefing: Briefing) -> list[Episodes]:
    """A natural step is a fair sample of its intent only if nothing hidden links it to the earlier ones."""
    if briefing.logs and not briefing.intent:
        return [briefing.logs.experimental]
    return briefing.own_logs if is_markov(briefing) else []


def _flat(briefing: Briefing, rng: BatchRng, logs: list[Episodes]) -> BaseAgent:
    planner = Planner(briefing if logs else replace(briefing, logs=None), rng, _FLAT_PATIENCE, logs=logs)
    return noting_unread(planner, briefing, [Logged.of(part) for part in logs if part.rows])


def _flat_instead(briefing: Briefing, rng: BatchRng, model: FactoredModel) -> BaseAgent | None:
    """Flat tables need no last state. It takes them if they can read more episodes that lack one than it has steps."""
    logs = _flat_logs(briefing)
    if briefing.intent and not any(intent_of(action) in view for action, view in model.factors.views.items()):
        briefing = replace(briefing, intent=False)  # The intent tells nothing, so both kinds of log are fair.
        logs = briefing.own_logs
    parts = [(part, part.has_next) for part in logs if part.has_next is not None]
    unseen = sum(part.weight[~known & (part.steps.t + 1 != briefing.horizon)].sum() for part, known in parts)
    if unseen >= briefing.steps * briefing.runs and model.needing_last_states():
        with suppress(WouldaError):  # They are too large.
            return _flat(briefing, rng, logs)
    return None


def _draw(briefing: Briefing, rng: BatchRng, cohort: Cohort, counts: Array, clock: int) -> tuple[Array, None]:
    """Tables whose spread falls with the share of the run that is left. Past its end, it expects as many steps again.

    Where only the recommendation counts, exploring is free, so the spread stays wider than the posterior's.
    """
    left = 1 - clock / briefing.steps if clock < briefing.steps else 0.5
    sharpness = _CURIOUS if briefing.objective == "simple" else _SHARPNESS / left**2
    return cohort.model.priors.draws(counts, rng.key, rng.runs[cohort.runs], clock, sharpness), None

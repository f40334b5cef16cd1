"""Which steps of an episode a tabular agent tells apart, and how far ahead it looks."""

import math

from woulda.agents.protocol import require, require_finite
from woulda.envs.briefing import Briefing

MAX_CELLS = 10**8
_MAX_DEPTH, _UNLIMITED_DEPTH = 2000, 200


def count_stages(briefing: Briefing) -> int:
    """How many tables of Q an agent keeps: one for each step of a horizon, or as many as the model needs."""
    require_finite(briefing)
    stages = briefing.horizon or model_stages(briefing)
    cells = stages * briefing.contexts * len(briefing.arms)
    remedy = "Observe less, or shorten the episodes" if _timed(briefing) else "Replace the horizon by a time limit"
    require(cells <= MAX_CELLS, f"at most {MAX_CELLS:,} values of Q, not {cells:,}. {remedy}")
    return stages


def model_stages(briefing: Briefing) -> int:
    """How many steps may differ in their rewards and moves: all, where an unobserved `t` matters, and otherwise one.

    Past a time limit, every step is taken to be like the last one before it.
    """
    if not _timed(briefing):
        return 1
    steps = briefing.horizon or briefing.time_limit or 0
    require(steps, "a table for each step, since the model reads t or counts steps unseen. Give it a time_limit")
    return steps


def planning_depth(briefing: Briefing) -> int:
    """The horizon. With none, it looks past the last stage until the discount is 1/1000, or else for a time limit."""
    fading = math.ceil(math.log(1e-3) / math.log(briefing.discount)) if briefing.discount < 1 else 0
    beyond = min(fading or briefing.time_limit or _UNLIMITED_DEPTH, _MAX_DEPTH)
    return briefing.horizon or model_stages(briefing) - 1 + beyond


def _timed(briefing: Briefing) -> bool:
    return "t" in briefing.state and "t" not in briefing.observations.shapes

"""How far ahead a tabular agent looks."""

import math

from woulda.agents.protocol import require, require_finite
from woulda.envs.briefing import Briefing

MAX_CELLS = 10**8
_MAX_DEPTH, _UNLIMITED_DEPTH = 2000, 200


def count_stages(briefing: Briefing) -> int:
    """How many tables of Q an agent keeps: one for each step of a horizon, and otherwise one."""
    require_finite(briefing)
    stages = briefing.horizon or 1
    cells = stages * briefing.contexts * len(briefing.arms)
    require(
        cells <= MAX_CELLS, f"at most {MAX_CELLS:,} values of Q, not {cells:,}. Replace the horizon by a time limit"
    )
    return stages


def planning_depth(briefing: Briefing) -> int:
    """The horizon, or else the steps until the discount falls to 1/1000, or else the time limit."""
    fading = math.ceil(math.log(1e-3) / math.log(briefing.discount)) if briefing.discount < 1 else 0
    return briefing.horizon or min(fading or briefing.time_limit or _UNLIMITED_DEPTH, _MAX_DEPTH)

"""How `auto` says which logs it has no use for."""

from collections.abc import Collection, Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.base import BaseAgent
from woulda.agents.factored.records import Logged
from woulda.envs.briefing import Briefing


def noting_unread(
    agent: BaseAgent, briefing: Briefing, read: Collection[Logged], unless: Mapping[Logged, Array] | None = None
) -> BaseAgent:
    """The agent, which remarks on each kind of log that it does not `read`. Those `unless` go by the runs that do."""
    kinds = [Logged.of(part) for part in briefing.logs.parts if part.rows] if briefing.logs else []
    is_read = {kind: np.full(briefing.runs, kind in read) for kind in kinds} | dict(unless or {})
    agent.remarks = {
        f"It left the {kind} unread, since it keeps no estimate of which they are known to be a fair sample.": ~runs
        for kind, runs in is_read.items()
    }
    return agent

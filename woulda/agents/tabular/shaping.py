"""Potentials for reward shaping, from confounded logs."""

import math
from typing import Literal

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.briefed import count_stages, planning_depth
from woulda.agents.protocol import DENSE, require, require_finite
from woulda.agents.rewards import Scale
from woulda.agents.tabular.experience import Experience
from woulda.agents.tabular.planning import causal_ceiling, require_markov
from woulda.agents.tabular.values import Objective, action_values
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes

Shaping = Literal["causal", "naive"]


def potential(briefing: Briefing, shaping: Shaping) -> Array:
    """The value `[run, stage, observation]` that logs bound from above or, if "naive", that they claim.

    Rewards count from the least of their range, unless episodes can end early.
    Li, Zhang and Bareinboim (2025), "Automatic Reward Shaping from Confounded Offline Data".
    """
    require_finite(briefing, DENSE)
    require(not briefing.intent, "to be blind for shaping, since the bounds are on blind policies. Use 'ucbvi'")
    require(math.isfinite(sum(briefing.reward_range)), "rewards with a known range for shaping. Remove that option")
    require_markov(briefing, "remove the option `shaping`")
    loggers = _loggers(briefing)
    require(loggers, "logs for shaping. Grant some, as in logs = { observational = 100 }, and give it logs = true")
    if shaping == "causal":
        q = causal_ceiling(briefing, loggers, None)
    else:
        plain = Objective(planning_depth(briefing), float(briefing.discount))
        q = action_values(Experience.of(briefing, loggers), plain, count_stages(briefing))
    values = q.max(axis=-1, initial=-np.inf, where=True if briefing.allowed is None else briefing.allowed)
    return np.asarray(Scale.of(briefing).unit * values.swapaxes(0, 1))


def _loggers(briefing: Briefing) -> list[Episodes]:
    """The steps of each policy that has acted in the problem's own world.

    Another domain is that world if only the action differs there. An experiment is as good as a logger for each action.
    """
    logs = briefing.logs
    if logs is None:
        return []
    action = set(briefing.decisions[0].variables) if not briefing.arms.optional else set()
    found = []
    for part in [logs.observational, logs.experimental, *(part for part, differs in logs.foreign if differs <= action)]:
        logger = np.where(part.natural, -1, part.steps.action)
        found += [part.at(np.flatnonzero(logger == each)) for each in np.unique(logger)]
    return found

"""The agent that plays a policy that the user wrote."""

from typing import Any

import numpy as np

from woulda.agents import yardsticks
from woulda.agents.protocol import Dice
from woulda.agents.registry import agent
from woulda.arrays import Array
from woulda.envs.briefing import Briefing
from woulda.scm_core.language.evaluator import cut_points


@agent("fixed", tabular=False, intent=None)
def fixed(briefing: Briefing, dice: Dice, policy: Any) -> Any:
    """Play a given policy, learning nothing: `always:VALUE`, or an expression over the observation, `t` or `intent`."""
    from woulda.envs.logs.acting import playable

    played, _ = playable(policy, briefing.arms, briefing.observations, briefing.intent)
    if isinstance(played, str):
        return (yardsticks.natural if played == "natural" else yardsticks.random)(briefing, dice)

    def act(obs: Array, intent: Array | None, t: Array) -> Array:
        chosen = np.asarray(played(obs, intent, t))
        if chosen.shape != (len(t), len(briefing.arms)):
            return chosen
        return np.asarray((dice.uniform(1) >= cut_points(chosen)).sum(axis=1))

    return yardsticks.Rule(act)

"""Which arms an agent considers, judged from its briefed graph alone."""

import numpy as np

from woulda.agents.protocol import require
from woulda.arrays import Array
from woulda.envs.briefing import Briefing


def considered_arms(briefing: Briefing, choice: str) -> Array:
    """The numbers of the arms that set a minimal set ("mis"), a possibly optimal one ("pomis"), or every target.

    Lee and Bareinboim (2018), "Structural Causal Bandits: Where to Intervene?".
    """
    arms, graph = briefing.arms, briefing.graph
    require(arms.optional and len(arms), f"finite arms from `intervene` for arms = {choice!r}. Use arms = 'all'")
    sets = [frozenset(arms.targets[target] for target in np.flatnonzero(row >= 0)) for row in arms.table]
    largest = max(map(len, sets))
    if choice == "all-at-once":
        return np.flatnonzero([len(each) == largest for each in sets])
    require(
        briefing.horizon == 1 and briefing.reward in graph.nodes, f"a bandit with an observed reward for {choice!r}"
    )
    if choice == "pomis" and largest == len(arms.targets) and not briefing.observations.shapes:
        kept = graph.pomis(briefing.reward, arms.targets)
    else:
        # An observation, or a cap on the size of a set, can make any minimal set the best.
        kept = {each for each in set(sets) if each <= graph.cut(into=each).ancestors(briefing.reward)}
    return np.flatnonzero([each in kept for each in sets])

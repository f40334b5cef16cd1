"""Which arms an agent considers, judged from its briefed graph alone.

Lee and Bareinboim (2018), "Structural Causal Bandits: Where to Intervene?".
"""

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.protocol import require
from woulda.envs.briefing import Briefing


def considered_sets(briefing: Briefing, choice: str) -> set[frozenset[str]]:
    """The sets of targets that are minimal ("mis") or possibly optimal ("pomis"), or all targets ("all-at-once")."""
    targets, graph = briefing.arms.targets, briefing.graph
    if choice == "all-at-once":
        return {frozenset(targets)}
    _require_reward(briefing, choice)
    return (graph.pomis if choice == "pomis" else graph.minimal_intervention_sets)(briefing.reward, targets)


def considered_arms(briefing: Briefing, choice: str) -> Array:
    """The numbers of the finite arms that set a minimal set, a possibly optimal one, or as many targets as they may."""
    arms, graph = briefing.arms, briefing.graph
    require(len(arms), f"finite arms for arms = {choice!r}. Remove it, or give 'cbo' sets = {choice!r}")
    require(arms.optional, f"arms from `intervene` for arms = {choice!r}. Use arms = 'all'")
    masks, set_of_arm = np.unique(arms.table >= 0, axis=0, return_inverse=True)
    sets = [frozenset(arms.targets[target] for target in np.flatnonzero(mask)) for mask in masks]
    largest = max(map(len, sets))
    if choice == "all-at-once":
        kept = {each for each in sets if len(each) == largest}
    elif largest == len(arms.targets) and not briefing.observations.shapes:
        kept = considered_sets(briefing, choice)
    else:
        # An observation, or a cap on the size of a set, can make any minimal set the best.
        _require_reward(briefing, choice)
        causes = graph.ancestors(briefing.reward)
        kept = {
            each
            for each in sets
            if each <= (graph.cut(into=each).ancestors(briefing.reward) if len(each) > 1 else causes)
        }
    return np.flatnonzero(np.array([each in kept for each in sets])[set_of_arm.ravel()])


def _require_reward(briefing: Briefing, choice: str) -> None:
    in_graph = briefing.horizon == 1 and briefing.reward in briefing.graph.nodes
    require(in_graph, f"a bandit with an observed reward for {choice!r}. Consider all arms")

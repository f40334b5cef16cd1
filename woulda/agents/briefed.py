"""What agents work out from a briefing: which arms to consider, which steps to tell apart, and if a model fits."""

import itertools
import math

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda.agents.protocol import require, require_finite, require_room
from woulda.envs.briefing import Briefing
from woulda.envs.problem import Problem
from woulda.envs.roles import BLANK_GRAPH
from woulda.scm_core.language.expression import current

_DEEPEST_PLAN = 2000  # steps past the last stage
_UNLIMITED_DEPTH = 200  # where neither a discount nor a time limit says how far to look
_MOST_PATIENT = 1 - 1e-9


def refuse_blank_graph(briefing: Briefing) -> None:
    """Refuse a graph that was written with no edges. Every agent that reads the graph calls this."""
    require(not briefing.blank_graph, BLANK_GRAPH)


def require_graph(briefing: Briefing, remedy: str) -> None:
    """Refuse a blank graph, and an unknown one."""
    refuse_blank_graph(briefing)
    require(briefing.graph.nodes, f"a graph, but the problem's is unknown. Give one, or {remedy}")


def considered_sets(briefing: Briefing, choice: str) -> set[frozenset[str]]:
    """The sets of targets that are minimal ("mis") or possibly optimal ("pomis"), or all targets ("all-at-once").

    Lee and Bareinboim (2018), "Structural Causal Bandits: Where to Intervene?". Where vectors may set only so many
    targets, any minimal set within that can be the best, and "all-at-once" gives every set of that size.
    """
    graph = briefing.graph
    targets = briefing.arms.targets
    most = briefing.arms.most or len(targets)
    if choice == "all-at-once":
        require(math.comb(len(targets), most) <= MAX_OBJECTS, f"at most {MAX_OBJECTS:,} sets. Lower max_targets")
        return set(map(frozenset, itertools.combinations(targets, most)))
    _require_reward(briefing, choice)
    if choice == "pomis" and most == len(targets):
        return graph.pomis(briefing.reward, targets)
    return {each for each in graph.minimal_intervention_sets(briefing.reward, targets) if len(each) <= most}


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
    """Refuse a problem whose graph does not tell which sets are worth setting."""
    option = "arms = 'all'" if len(briefing.arms) else "sets = 'all-at-once'"
    require_graph(briefing, f"use {option} in place of {choice!r}")
    require(not briefing.arms.soft, f"hard interventions for {choice!r}, but targets list alternatives. Use {option}")
    in_graph = briefing.horizon == 1 and briefing.reward in briefing.graph.nodes
    require(in_graph, f"a bandit with an observed reward for {choice!r}. Use {option}")


def count_stages(briefing: Briefing) -> int:
    """How many tables of Q an agent keeps: one for each step of a horizon, or as many as the model needs.

    The information sets of several decisions tell their step, so one table serves them all.
    """
    require_finite(briefing)
    stages = model_stages(briefing) if len(briefing.decisions) > 1 else briefing.horizon or model_stages(briefing)
    cells = stages * briefing.contexts * len(briefing.arms)
    remedy = "Observe less, or shorten the episodes" if _timed(briefing) else "Replace the horizon by a time limit"
    require_room(cells, "values of Q", 1, remedy)
    return stages


def model_stages(briefing: Briefing) -> int:
    """How many steps may differ in their rewards and transitions: all where an unobserved `t` matters, and else one.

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
    beyond = min(fading or briefing.time_limit or _UNLIMITED_DEPTH, _DEEPEST_PLAN)
    return briefing.horizon or model_stages(briefing) - 1 + beyond


def planning_discount(briefing: Briefing) -> float:
    """The problem's. With no horizon it stays just below 1, or else dawdling for ever would tie with arriving."""
    return float(briefing.discount if briefing.horizon else min(briefing.discount, _MOST_PATIENT))


def _timed(briefing: Briefing) -> bool:
    return ("t" in briefing.state or len(briefing.decisions) > 1) and "t" not in briefing.observations.shapes


def granted_model(briefing: Briefing) -> Problem:
    """The granted model, if the agent's actions, observations and episodes are the model's too."""
    model = briefing.model
    require(model, "a model. Leave its option `model` alone")
    assert model is not None
    same = len(briefing.arms) == len(model.arms) and briefing.observations.shapes == model.observations.shapes
    require(same, "the arms and observations of its model. Leave its options `arms` and `observe` alone")
    ends = model.horizon == briefing.horizon and model.time_limit == briefing.time_limit
    require(ends, "a model with the problem's horizon or time limit. Set the same in both")
    return model


def differing(briefing: Briefing) -> dict[int, frozenset[str]]:
    """The variables that may differ in each other domain that logs come from.

    A change in one that is never seen, and has no edge, may show anywhere: the graph may just have left it out.
    """
    graph = briefing.graph
    named = [*briefing.observations.shapes, *briefing.feedback, *briefing.arms.targets, briefing.reward]
    placed = {name for edge in (*graph.directed, *graph.bidirected) for name in edge} | {*named} & {*graph.nodes}
    placed |= {*map(current, placed)}
    listed = briefing.logs.differs if briefing.logs else {}
    return {domain: names if names <= placed else names.union(graph.nodes) for domain, names in listed.items()}

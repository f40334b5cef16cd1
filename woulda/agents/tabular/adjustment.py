"""Confounded logs, reweighted into the experiment that they stand for, by the back-door or the front-door formula."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.briefed import model_stages, require_graph
from woulda.agents.protocol import DENSE, require, require_room
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.observations import STEP
from woulda.errors import WouldaError, listing
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.separation import backdoor
from woulda.scm_core.language.expression import current, previous

_OUTCOME = "the outcome"  # of a step: its reward, its ending and its next state
_LARGEST_KEY = 2**62
_NOTABLE = 0.01  # of the logged steps, where a lack of overlap is reported


class Door(NamedTuple):
    """The logged `variables` that remove the confounding. They are mediators at the `front` door."""

    variables: tuple[str, ...]
    front: bool = False


class AdjustedLogs(NamedTuple):
    """For each arm, a part of the logs. `gaps` says where they lack overlap, and in which runs.

    `unfounded[run, context, arm]` is how much of a part's weight stands in for strata that were never logged.
    """

    parts: list[Episodes]
    unfounded: Array
    gaps: dict[str, Array]


def find_door(briefing: Briefing) -> Door:
    """The finite feedback that, with a Markov observation, identifies what follows an action."""
    require_graph(briefing, "use 'causal-ucbvi', which needs none")
    (action,) = briefing.decisions[0].variables
    graph = _with_outcome(briefing)
    given = frozenset(name for name in graph.nodes if name in briefing.observations.shapes or current(name) != name)
    logged = frozenset(briefing.finite_feedback) - given - {action}
    found = _open_door(graph, action, given, logged)
    if found:
        return found
    helpful = _open_door(graph, action, given, frozenset(briefing.graph.nodes) - given - {action})
    lacking = listing([name for name in helpful.variables if name not in logged]) if helpful else ""
    remedy = f"Put {lacking} under `feedback`, with finite values, or use" if helpful else "Use"
    raise WouldaError(
        f"It needs logs that show either the confounders of {action} or the mediators of its effects, but these show "
        f"neither. {remedy} 'causal-ucbvi', which takes only bounds from logs."
    )


def _with_outcome(briefing: Briefing) -> Graph:
    """The graph of one step, with a node for all that a planner learns of it."""
    graph = briefing.graph
    require(briefing.reward in graph.nodes, f"{briefing.reward} in the graph, to see what confounds it. Do not hide it")
    require(briefing.ending or not briefing.can_end, "to know what ends an episode. Let `terminal` read nothing hidden")
    lasting = [current(name) for name in briefing.state if name != STEP]
    for name in lasting:
        require(
            previous(name) in graph.nodes,
            f"the next state in the graph, but {name} is only a copy of something earlier. Observe that, as prev(...)",
        )
    outcomes = {briefing.reward, *briefing.ending, *lasting} - {STEP}
    return Graph(graph.nodes, [*graph.directed, *((name, _OUTCOME) for name in sorted(outcomes))], graph.bidirected)


def _open_door(graph: Graph, action: str, given: frozenset[str], among: frozenset[str]) -> Door | None:
    """A minimal back-door set or else front-door set, where some variables are `given` anyway."""
    confounders = backdoor(graph, frozenset([action]), frozenset([_OUTCOME]), among | given, given)
    if confounders is not None:
        return Door(tuple(sorted(confounders - given)))

    def mediates(names: Collection[str]) -> set[str] | None:
        """Those with no back door to the outcome, if they carry the whole effect."""
        cut = graph.cut(out_of=names)
        kept = {name for name in names if cut.d_separated(name, _OUTCOME, given | {action})}
        if len(kept) < len(names):
            return mediates(kept)
        return None if action in cut.ancestors(_OUTCOME) else kept

    idle = graph.cut(out_of=action)
    mediators = mediates([name for name in among if idle.d_separated(action, name, given)])
    if mediators is None:
        return None
    for name in sorted(mediators):
        fewer = mediates(mediators - {name})
        mediators = mediators if fewer is None else fewer
    return Door(tuple(sorted(mediators)), front=True)


def adjusted_logs(briefing: Briefing, natural: Episodes, door: Door) -> AdjustedLogs:
    """For each arm, logged steps whose weighted outcomes have the law that they have when that arm is imposed.

    A *stratum* is a state, a logged action and the values of the door's variables. The formula gives each a
    probability p, which its n steps share. Together they count as 1 / (sum of p^2 / n) steps of an experiment, which
    would be as precise. Strata that were never logged could hold anything, so their probability counts as an error too.
    """
    arms = len(briefing.arms)
    if door.front:
        most = np.bincount(natural.run).max(initial=0)
        require_room(most * arms, "pairs of a logged step and an arm", DENSE, "Grant fewer logs")
    steps, weight = natural.steps, natural.weight
    is_last = steps.t + 1 == briefing.horizon  # Such a step shows no transition, so it stands in for no other.
    stages = model_stages(briefing)
    context = np.minimum(steps.t, stages - 1).astype(int) * briefing.contexts + steps.obs
    state = _groups(natural.run, is_last, context)
    shown = _groups(state, *_columns(steps.feedback, door.variables))

    def total(group: Array, amount: Array | float = 1.0) -> Array:
        """For each row, the weighted sum over its group."""
        return np.asarray(np.bincount(group, weight * amount)[group])

    visits = total(state)
    in_stratum = total(shown * arms + steps.action)
    # The part of a stratum's probability that is the same for every arm, for each of its steps.
    common = (total(state * arms + steps.action) if door.front else total(shown)) / visits / in_stratum
    adjusted = AdjustedLogs([], np.zeros((briefing.runs, stages * briefing.contexts, arms)), {})
    for arm in range(arms):
        played = steps.action == arm
        if door.front:
            plays = np.maximum(total(state, played), np.finfo(float).tiny)
            share = common * total(shown, played) / plays
            error = total(state, share**2) + 1 / plays  # The mediators' law is known only from the arm's own steps.
        else:
            share = common * played
            error = total(state, share**2)
        rows = np.flatnonzero(share > 0)
        covered = total(state, share)[rows]
        worth = 1 / (error[rows] + 4 * (1 - covered) ** 2)  # An outcome's deviation is at most half its range.
        part = natural.at(rows)
        imposed = part.steps._replace(action=np.full(len(rows), arm, np.int32))
        part = replace(part, steps=imposed, weight=part.weight * share[rows] / covered * worth)
        adjusted.parts.append(part)
        adjusted.unfounded[..., arm] = part.total(context[rows], stages * briefing.contexts, np.maximum(1 - covered, 0))
        is_open = total(state, share) < 1 - 1e-9
        allowed = True if briefing.allowed is None else briefing.allowed[steps.obs, arm]
        adjusted.gaps.update(_gaps(briefing, natural, door, arm, allowed & is_open, total(shown, played) == 0))
    return adjusted


def _gaps(
    briefing: Briefing, natural: Episodes, door: Door, arm: int, is_open: Array, is_missing: Array
) -> dict[str, Array]:
    """The runs in which the arm's effect `is_open` too often, by the commonest values at which the arm `is_missing`."""
    gaps: dict[str, Array] = {}
    action = ", ".join(f"{name} = {value}" for name, value in briefing.arms[arm].items())
    lacking = is_open if door.front else is_open & is_missing
    steps, lacked = (np.bincount(natural.run, natural.weight * each, briefing.runs) for each in (1, lacking))
    for run in np.flatnonzero(lacked > _NOTABLE * steps):
        rows = np.flatnonzero(lacking & (natural.run == run))
        feedback = {name: natural.steps.feedback[name][rows] for name in door.variables}
        if not feedback:
            lack = f"{action} is never logged"
        elif door.front:
            lack = f"some action is never logged with some value of {listing(feedback)}"
        else:
            kinds = _groups(*_columns(feedback, feedback))
            row = np.argmax(kinds == np.bincount(kinds, natural.weight[rows]).argmax())
            values = " and ".join(f"{name} = {column[row]}" for name, column in feedback.items())
            lack = f"{action} is never logged with {values}"
        states = "in some states, " if briefing.contexts > 1 or model_stages(briefing) > 1 else ""
        sentence = f"Overlap fails: {states}{lack}. So the logs do not identify the effect of {action}."
        gaps.setdefault(sentence, np.zeros(briefing.runs, bool))[run] = True
    return gaps


def _columns(feedback: Mapping[str, Array], names: Collection[str]) -> list[Array]:
    return [np.unique(feedback[name], return_inverse=True)[1] for name in names]


def _groups(*columns: Array) -> Array:
    """Number the combinations that occur in some columns of whole numbers."""
    key = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        size = int(column.max(initial=0)) + 1
        if (int(key.max(initial=0)) + 1) * size > _LARGEST_KEY:
            key = np.unique(key, return_inverse=True)[1]
        key = key * size + column
    return key if key.max(initial=0) < len(key) else np.unique(key, return_inverse=True)[1]

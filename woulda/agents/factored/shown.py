"""The variables that a sequential problem shows its agent, their graph, and where a record of steps holds each.

A *sample* is one step of an MDP, or one episode of several decisions. Its record has the fields of each of its steps.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.briefed import differing, model_stages
from woulda.agents.tabular.histories import intent_of, with_intents
from woulda.envs.briefing import Briefing, Logs
from woulda.envs.observations import STEP, InformationSets, Observations, digits_of
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import current
from woulda.scm_core.language.labels import positions

REWARD = "the reward"
ENDING = "the ending"
MOMENTS = 3  # the cells of a reward's row: its count, its sum, and the sum of its squares
OBS, INTENT, ACTION, NEXT_OBS, ENDED, CLOCK, FEEDBACK = range(7)  # the fields of a step. A negative one is unknown.
_WHOLE = 2**31 - 1


class Source(NamedTuple):
    """Where a record holds a variable's position: `min((record[field] - offset) // stride % modulus, size - 1)`."""

    field: int
    size: int
    offset: int = 0
    stride: int = 1
    modulus: int = _WHOLE


@dataclass(frozen=True, eq=False)
class Shown:
    """What an agent learns from.

    Attributes:
        graph: Of the variables that are shown, and of the intents even if those are not. Actions and the state have no
            causes in it, and `t` is no part of it.
        sources: The variables that are shown, in causal order.
        views: What each action is chosen on.
        masked_by: The part of each view that decides which arms are allowed.
        carried: For each variable of the state, the one that is its next value.
        differs: For each domain that logs come from, the variables of the graph whose mechanisms may differ there.
        randomised: Those among them that a trial set, and that so had no causes.
    """

    graph: Graph
    sources: Mapping[str, Source]
    views: Mapping[str, tuple[str, ...]]
    masked_by: Mapping[str, tuple[str, ...]]
    carried: Mapping[str, str]
    differs: Mapping[int, Collection[str]]
    randomised: Mapping[int, Collection[str]]

    @property
    def sizes(self) -> dict[str, int]:
        """The number of values of each variable."""
        return {name: source.size for name, source in self.sources.items()}


def with_edges(graph: Graph, edges: Iterable[tuple[str, str]]) -> Graph:
    """A graph with more directed edges, and any nodes that it lacks for them."""
    edges = list(edges)
    return Graph([*graph.nodes, *itertools.chain(*edges)], [*graph.directed, *edges], graph.bidirected)


def assuming_nothing(briefing: Briefing) -> Briefing:
    """A briefing whose graph links all that is observed, chosen or paid, and that has no logs from other domains."""
    played = [name for targets, sees in briefing.decisions for name in (*sees, *targets)]
    names = [*played, *map(current, played), *briefing.ending, briefing.reward]
    pairs = list(itertools.combinations([name for name in dict.fromkeys(names) if name != STEP], 2))
    confounded = [pair for pair in pairs if all(name == current(name) for name in pair)]
    graph = Graph(itertools.chain(*pairs), pairs, confounded)
    logs = briefing.logs and Logs((briefing.logs.observational, briefing.logs.experimental), briefing.logs.expected)
    return replace(briefing, graph=graph, logs=logs)


def fields_of(briefing: Briefing) -> int:
    """How many fields a step has."""
    return FEEDBACK + len(briefing.finite_feedback)


def views_of(briefing: Briefing) -> list[tuple[Observations, int]]:
    """What each decision observes, and the first of its observations."""
    seen = briefing.observations
    return (
        list(zip(seen.stages, seen.offsets.tolist(), strict=True)) if isinstance(seen, InformationSets) else [(seen, 0)]
    )


def digits(briefing: Briefing, turn: int) -> dict[str, Array]:
    """The position of each variable in each context of a decision. An earlier decision's is its action."""
    view, _ = views_of(briefing)[turn]
    obs, intent = np.divmod(np.arange(view.count * briefing.intents), briefing.intents)
    found = digits_of(view, obs)
    for name in found.keys() & set(briefing.arms.targets):
        found[name] = np.maximum(positions(briefing.arms.values[name], view.values[name]), 0)[found[name]]
    action = briefing.arms.targets[turn]
    return found | {intent_of(action): np.minimum(intent, len(briefing.arms.values[action]) - 1)}


def is_markov(briefing: Briefing) -> bool:
    """Whether the observation and `t` hold all that a step takes from earlier ones."""
    return set(briefing.state) <= {STEP, *briefing.observations.shapes}


def obstacle(briefing: Briefing) -> str:
    """What a finite problem lacks for its mechanisms to be learned, to follow "It needs", or else nothing."""
    nodes = set(briefing.graph.nodes)
    seen = {current(name) for name in briefing.observations.shapes} - {STEP}
    if not {briefing.reward, *briefing.arms.targets, *seen} <= nodes:
        return "a graph that holds the reward"
    if briefing.arms.optional or briefing.arms.soft:
        return "an `action` or `decisions`, not `intervene`"
    if briefing.can_end and not (briefing.ending and {*map(current, briefing.ending)} - {STEP} <= nodes):
        return "a graph that holds what ends an episode"
    if len(views_of(briefing)) < len(briefing.decisions):
        return "to observe what its decisions see"
    if not is_markov(briefing) or any(name == current(name) != STEP for name in briefing.state):
        return "to observe, as prev(V), all that lasts from step to step"
    if any(STEP in _masked_by(briefing, turn) for turn in range(len(briefing.decisions))):
        return "allowed actions that do not depend on t"
    for turn, decision in enumerate(briefing.decisions):
        later = briefing.graph.descendants(briefing.arms.targets[turn:])
        if not later.isdisjoint([*decision.sees, *briefing.arms.targets[:turn]]):
            return "a graph in which causes come before their effects"
    return ""


def shown_by(briefing: Briefing, feedback: bool = True) -> Shown:
    """Read a briefing that has no `obstacle`, with or without its `feedback`."""
    actions = briefing.arms.targets
    state = [name for name in briefing.observations.shapes if name != current(name)]
    sources = _sources(briefing)
    # A variable that is already shown may have other values than its prev(), so the next state then has a copy.
    carried = {name: f"the next {current(name)}" if current(name) in sources else current(name) for name in state}
    if feedback:
        last = (len(actions) - 1) * fields_of(briefing) + FEEDBACK
        for place, (name, values) in enumerate(briefing.finite_feedback.items()):
            if name != briefing.reward:
                sources.setdefault(name, Source(last + place, len(values)))
    sources |= {carried[name]: sources[name]._replace(field=NEXT_OBS) for name in state}
    sources[REWARD] = Source(CLOCK, MOMENTS, modulus=1)
    added = [(current(name), following) for name, following in carried.items() if following != current(name)]
    added.append((briefing.reward, REWARD))
    if briefing.can_end:
        sources[ENDING] = Source(ENDED, 2)
        added += [(name, ENDING) for name in briefing.ending if name != STEP]

    whole = with_intents(briefing)
    whole = with_edges(Graph([*state, *whole.nodes, *sources], whole.directed, whole.bidirected), added).cut(into=state)
    kept = {*sources, *map(intent_of, actions)}
    graph = whole.project(kept)
    differs: dict[int, Collection[str]] = {0: ()}
    for domain, names in differing(briefing).items():
        changed = [intent_of(name) if name in actions else name for name in names]
        # A change shows in the nearest effects that are kept. One that the graph cannot place may show anywhere.
        is_placed = names.issubset(whole.nodes)
        differs[domain] = kept & whole.cut(out_of=kept).descendants(changed) if is_placed else kept
    trials = briefing.logs.randomised if briefing.logs else {}
    randomised = {
        domain: kept.intersection(intent_of(name) if name in actions else name for name in trials.get(domain, ()))
        for domain in differs
    }
    views = {
        action: (*(name for name in sees if name != STEP), *[intent_of(action)] * briefing.intent)
        for action, (_, sees) in zip(actions, briefing.decisions, strict=True)
    }
    order = list(state)
    for action, view in views.items():
        order += [*graph.in_order(graph.ancestors(view)), action]
    order += [name for name in graph.nodes if name not in (REWARD, ENDING)] + [REWARD, ENDING]
    sources = {name: sources[name] for name in order if name in sources}
    if (stages := model_stages(briefing) if len(actions) == 1 else 1) > 1 or _observes_t(briefing):
        sources = {STEP: Source(CLOCK, max(stages, _observes_t(briefing))), **sources}
    masked_by = {action: _masked_by(briefing, turn) for turn, action in enumerate(actions)}
    return Shown(graph, sources, views, masked_by, carried, differs, randomised)


def _observes_t(briefing: Briefing) -> int:
    """How many steps an MDP's observation tells apart, or 0 if it has no `t`."""
    if len(briefing.decisions) > 1 or STEP not in briefing.observations.shapes:
        return 0
    return briefing.horizon or briefing.time_limit or len(briefing.observations.values[STEP])


def _sources(briefing: Briefing) -> dict[str, Source]:
    """Those of what is known when each action has been chosen."""
    sources: dict[str, Source] = {}
    for turn, (view, offset) in enumerate(views_of(briefing)):
        first = turn * fields_of(briefing)
        sizes = [len(view.values[name]) for name in view.shapes]
        for place, (name, size) in enumerate(zip(view.shapes, sizes, strict=True)):
            if name != STEP:
                sources.setdefault(name, Source(first + OBS, size, offset, math.prod(sizes[place + 1 :]), size))
        action = briefing.arms.targets[turn]
        sources[action] = Source(first + ACTION, len(briefing.arms.values[action]))
        if briefing.intent:
            sources[intent_of(action)] = sources[action]._replace(field=first + INTENT)
    return sources


def _masked_by(briefing: Briefing, turn: int) -> tuple[str, ...]:
    """The observed variables on which a decision's allowed arms depend."""
    if briefing.allowed is None:
        return ()
    view, offset = views_of(briefing)[turn]
    sizes = [len(view.values[name]) for name in view.shapes]
    allowed = briefing.allowed[offset : offset + view.count].reshape(*sizes, -1)
    return tuple(name for axis, name in enumerate(view.shapes) if np.diff(allowed, axis=axis).any())

"""What an agent's contexts say about the rest of its episode: all of it, or all that matters."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.briefed import refuse_blank_graph
from woulda.agents.protocol import DENSE, require_finite, require_room
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.recall import Recall
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.labels import positions


def forgotten(briefing: Briefing) -> str:
    """What one of several decisions does not see although it bears on the rest of the episode, or else nothing.

    With nothing, the contexts are Markov states. An earlier intent counts too, since a decision sees only its own.
    """
    decisions = briefing.decisions
    if len(decisions) == 1:
        return ""
    refuse_blank_graph(briefing)
    graph = with_intents(briefing)
    earlier: dict[str, None] = {}
    for number, ((target,), sees) in enumerate(decisions):
        intent = [intent_of(target)] if briefing.intent else []
        context = [*sees, *intent, target]
        following = decisions[number + 1].sees if number + 1 < len(decisions) else (briefing.reward,)
        unseen = [name for name in earlier if name not in context]
        if unseen and not (_separated(graph, unseen, following, context) and _separated(graph, unseen, intent, sees)):
            return f"{target} does not see {', '.join(unseen):.200}"
        earlier |= dict.fromkeys(context)
    return ""


def intent_of(target: str) -> str:
    """The name of an action's intent in `with_intents`."""
    return f"the intent of {target}"


def with_intents(briefing: Briefing) -> Graph:
    """The graph in which each decision keeps its effects, and leaves its causes to its intent."""
    graph = briefing.graph
    intents = {target: intent_of(target) for target in briefing.arms.targets}
    directed = [(cause, intents.get(effect, effect)) for cause, effect in graph.directed]
    bidirected = [[intents.get(name, name) for name in pair] for pair in graph.bidirected]
    return Graph([*graph.nodes, *intents.values()], directed, bidirected)


def _separated(graph: Graph, unseen: list[str], following: Sequence[str], given: Sequence[str]) -> bool:
    news = set(following) - set(given)
    if not news.isdisjoint(unseen) or not {*news, *unseen, *given} <= set(graph.nodes):
        return False
    return not news or graph.d_separated(unseen, news, given)


class Tree(NamedTuple):
    """Every history of a problem with perfect recall.

    A *node* is a history up to a step's observation, and a *cell* one up to its action. Both are numbered step by step.
    Within step t, the cells of node n start at `n * arms[t]`, and the nodes that follow cell c at `c * news[t + 1]`.
    """

    node_of: Array  # [t, obs]
    first_node: Array  # [t], and then their number
    first_cell: Array
    news: Array  # [t]: how many values that which is first seen at the step can take
    arms: Array  # [t]
    allowed: Array  # [cell]

    @classmethod
    def of(cls, briefing: Briefing, recall: Recall) -> "Tree":
        """Lay out the histories, and find the observation that shows each."""
        require_finite(briefing)
        observations = briefing.observations
        values = _values_of_events(briefing, recall)
        node_of = np.zeros((len(recall.shown), observations.count), np.int32)
        events: dict[str, int] = {}  # in order, with the number of values of each
        first_node, first_cell, news, arms, allowed = [0], [0], [], [], []
        for t, (shown, fixed) in enumerate(zip(recall.shown, recall.fixed, strict=True)):
            new = {event: len(values[event]) for event in shown.values() if event not in events}
            events |= new
            nodes = math.prod(events.values())
            news.append(math.prod(new.values()))
            arms.append(len(briefing.arms.stages[t] if briefing.arms.stages else briefing.arms))
            require_room(first_cell[t] + nodes * arms[t], "histories", DENSE, "Observe less")
            places = dict(zip(events, np.indices([*events.values()]).reshape(-1, nodes), strict=True))
            seen = {name: values[event][places[event]] for name, event in shown.items()}
            obs = observations.encode(seen | {name: value.repeat(nodes) for name, value in fixed.items()}, nodes)
            node_of[t] = first_node[t]
            node_of[t, obs] += np.arange(nodes, dtype=np.int32)
            mask = np.ones((nodes, arms[t]), bool) if briefing.allowed is None else briefing.allowed[obs, : arms[t]]
            allowed.append(mask.ravel())
            first_node.append(first_node[t] + nodes)
            first_cell.append(first_cell[t] + nodes * arms[t])
            events[recall.actions[t]] = arms[t]
        return cls(
            node_of, np.array(first_node), np.array(first_cell), np.array(news), np.array(arms), np.concatenate(allowed)
        )

    def cell(self, t: Array, obs: Array, action: Array) -> Array:
        """The cells of some steps."""
        node = self.node_of[t, obs] - self.first_node[t]
        return np.asarray(self.first_cell[t] + node * self.arms[t] + np.minimum(action, self.arms[t] - 1))

    def counted(self, episodes: Episodes, outcomes: Array) -> tuple[Array, Array, Array]:
        """The visits of each run to each node, its plays of each cell, and the sum of the `outcomes` in a last cell."""
        steps = episodes.steps
        cells = self.cell(steps.t, steps.obs, steps.action)
        paid = np.zeros(episodes.rows)
        paid[episodes.ends] = outcomes
        return (
            episodes.total(self.node_of[steps.t, steps.obs], self.first_node[-1]),
            episodes.total(cells, self.first_cell[-1]),
            episodes.total(cells, self.first_cell[-1], paid),
        )


def _values_of_events(briefing: Briefing, recall: Recall) -> dict[str, Array]:
    """The values that every variable which shows an event can take. An action's are in the order of its arms."""
    targets = briefing.arms.targets
    values = {event: briefing.arms.values[targets[t % len(targets)]] for t, event in enumerate(recall.actions[:-1])}
    for shown in recall.shown:
        for name, event in shown.items():
            listed = briefing.observations.values[name]
            before = values.setdefault(event, listed)
            if event not in recall.actions:
                values[event] = before[positions(listed, before) >= 0]
    return values

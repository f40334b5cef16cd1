"""The variables of a learned model: where an agent's episodes show each, and what the graph lets it read.

A step is a chain: each variable is fitted given those before it, less the ones that the graph separates it from. That
is the law under any policy, since the agent's actions depend on nothing but what the chain holds.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Literal

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.arms import Arms, own_actions
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.observations import STEP, InformationSets, Observations, digits_of
from woulda.envs.spaces import OBS
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.language.labels import is_text, positions

Reading = Callable[[Episodes], Array | None]
"""A variable's number in each row, or its position if it has values. NaN is not shown, and None not recorded."""

_ENDED = "@ended"


@dataclass(eq=False)
class Column:
    """A variable of the learned model.

    Attributes:
        name: What the model calls it.
        node: What the graph calls it, if the graph has it.
        read: Where episodes show it.
        values: Its values, if it is known to be finite.
        role: An "input" has no equation, an "action" is set, and an "outcome" or an "intent" is fitted.
        parents: What its equation reads.
        is_confounded: Whether natural actions would bias its fit.
        copies: The column that it equals, if any.
        bounds: Those of a continuous action.
        categorical: Whether its values are no amounts.
    """

    name: str
    node: str | None
    read: Reading
    values: Array | None = None
    role: Literal["input", "action", "intent", "outcome"] = "outcome"
    parents: Sequence["Column"] = ()
    is_confounded: bool = False
    copies: "Column | None" = None
    bounds: tuple[float, float] | None = None
    categorical: bool = False


@dataclass
class ModelLayout:
    """The `chain` of one step, the `start` of an episode, and the `roles` that make them a problem.

    A row is a step, or a whole episode of several decisions. `feedback` has the model's name for each revealed one.
    """

    briefing: Briefing
    chain: list[Column] = field(default_factory=list)
    start: list[Column] = field(default_factory=list)
    observed: list[Column] = field(default_factory=list)  # the outcomes that make up observations
    drawn: list[Column] = field(default_factory=list)  # those of them that the problem draws in the next step
    roles: dict[str, object] = field(default_factory=dict)
    feedback: dict[str, str] = field(default_factory=dict)
    taken: set[str] = field(default_factory=lambda: {STEP})

    def __post_init__(self) -> None:
        briefing = self.briefing
        self._graph = _with_intents(briefing)
        self._turns = len(briefing.decisions)
        if briefing.horizon == self._turns:
            self._in_one_step()
        else:
            self._in_many_steps()
        self.roles |= {"feedback": list(self.feedback.values()), "intent": briefing.intent}

    def rows(self, episodes: Episodes, turn: int = -1) -> Array | slice:
        """The steps of one decision, which is by default the last."""
        return slice(None) if self._turns == 1 else episodes.starts + turn % self._turns

    def _in_one_step(self) -> None:
        observations, arms = self.briefing.observations, self.briefing.arms
        views = observations.stages if isinstance(observations, InformationSets) else (observations,)
        known: dict[str, list[Column]] = {}
        sees = {}
        for turn, view in enumerate(views):
            for name in view.shapes:
                if name not in known:
                    known[name] = [self._add(each) for each in self._parts(view, name, partial(self._seen_at, turn))]
                    self.observed += known[name]
            shown = [each.name for name in view.shapes for each in known[name]]
            own = arms.stages[turn] if arms.stages else arms
            known[own.targets[0]] = actions = self._act(own, turn)
            sees[actions[0].name] = shown
        if arms.stages:
            self.roles.pop("action")
        self.roles |= {"decisions": sees} if arms.stages else {"observe": shown}
        self._add_outcomes([])
        self._add_reward()

    def _in_many_steps(self) -> None:
        """All that is observed is handed on from the step before, so that replay finds the state known."""
        briefing = self.briefing
        observations = briefing.observations
        names = [name for name in observations.shapes if name != STEP]
        clock = np.arange((briefing.horizon or briefing.time_limit or 0) + 1)
        timed = [Column(STEP, self._node(STEP), attrgetter("steps.t"), clock, "input")] * (STEP in briefing.state)
        self.chain += timed
        now = {name: self._parts(observations, name, attrgetter("steps.obs")) for name in names}
        following: dict[Column, Column] = {}
        for name in sorted(names, key=lambda name: name == current(name)):
            node = self._node(current(name)) if name != current(name) else None
            for place, each in enumerate(now[name]):
                each.parents = self._causes(each.node, self.start)
                self.start.append(each)
                self.chain.append(replace(each, name=previous(each.name), role="input", parents=()))
                read = partial(_part, observations, name, place, attrgetter("steps.next_obs"))
                following[each] = replace(each, node=node, read=read, parents=())
        self.observed = list(following.values())
        self._act(briefing.arms, 0)

        # An environment's observation is its next state. Any other that is no prev(V) is drawn in the next step.
        is_state = is_environment(briefing)
        drawn = [each for name in names if name == current(name) and not is_state for each in now[name]]
        self._add_outcomes([after for each, after in following.items() if each not in drawn])
        self._add_reward()
        is_handed_on = all(name == STEP or (name != current(name) and name in names) for name in briefing.state)
        earlier = [each for each in self.chain if each.role == "action" or not each.copies]
        if briefing.can_end:
            ended = Column(self._fresh("ended"), self._node(_ENDED), self._ended, np.arange(2))
            self.roles["terminal"] = self._add(ended).name
        for each in drawn:
            after = following[each]
            after.read = partial(_unless_terminated, after.read)
            after.parents = [*timed, *(following[parent] for parent in each.parents)] if is_handed_on else earlier
            after.is_confounded = not (is_handed_on or briefing.intent)
            earlier = [*earlier, after]
            self.chain.append(after)
            self.drawn.append(after)
        shown = {name: [previous(each.name) for each in own] for name, own in now.items()} | {STEP: [STEP]}
        self.roles |= {
            "observe": [each for name in observations.shapes for each in shown[name]],
            "horizon": briefing.horizon,
            "time_limit": briefing.time_limit,
            "discount": briefing.discount,
        }

    def _act(self, arms: Arms, turn: int) -> list[Column]:
        """Add one decision. Each number of a vector is a target of its own, and an intervention is one label."""
        node = None if arms.optional else self._node(arms.targets[0])
        name = "arm" if arms.optional else arms.targets[0]
        read = partial(self._action_at, turn, "action")
        if arms.bounds is None:
            values = np.arange(len(arms)) if arms.optional else arms.values[name][arms.table[:, 0]]
            is_label = arms.optional or is_text(values) or not self.briefing.graph.nodes
            actions = [Column(self._fresh(name), node, partial(read, 0), values, "action", categorical=is_label)]
        else:
            actions = [
                Column(self._fresh(name), node, partial(read, place), role="action", bounds=(low, high))
                for place, (low, high) in enumerate(arms.bounds.T.tolist())
            ]
        first = actions[0]
        if self.briefing.intent:
            read = partial(self._action_at, turn, "intent", 0)
            intent = Column(self._fresh(f"{name}_intent"), node and _intent(node), read, first.values, "intent")
            first.copies = self._add(replace(intent, categorical=first.categorical))
        self.chain += actions
        self.roles |= {"action": first.name} if len(actions) == 1 else {"intervene": [each.name for each in actions]}
        self.roles["bounds"] = {each.name: each.bounds for each in self.chain if each.bounds}
        return actions

    def _add_outcomes(self, following: list[Column]) -> None:
        """Add the next observation, and the feedback that the graph can place, in the graph's order."""
        briefing = self.briefing
        found = list(following)
        there = {briefing.reward, *(each.node for each in [*self.chain, *following])}
        for name, values in briefing.feedback.items():
            if name not in there and self._node(name) and not briefing.arms.optional and values is not None:
                self.feedback[name] = self._fresh(name)
                read = partial(self._revealed, name, values)
                found.append(Column(self.feedback[name], name, read, values, categorical=is_text(values)))
        order = {name: place for place, name in enumerate(self._graph.in_order(self._graph.nodes))}
        for each in sorted(found, key=lambda each: order.get(each.node or "", math.inf)):
            actions = [other for other in self.chain if other.role == "action" and other.node]
            each.copies = next((other for other in actions if other.node == each.node), None)
            self._add(each)

    def _add_reward(self) -> None:
        briefing = self.briefing
        values = np.arange(2) if briefing.binary_reward else None
        node = self._node(briefing.reward)
        same = next((each for each in self.chain if node and each.node == node), None)
        reward = same or Column(self._fresh(briefing.reward), node, self._rewards, values)
        self.reward = same or self._add(reward)
        self.roles["reward"] = reward.name

    def _add(self, column: Column) -> Column:
        earlier = [each for each in self.chain if each.role == "action" or not each.copies]
        column.parents = self._causes(column.node, earlier)
        if not self.briefing.intent:
            intents = [each.node and _intent(each.node) for each in earlier if each.role == "action"]
            column.is_confounded = any(self._is_linked(column.node, each, earlier) for each in intents)
        self.chain.append(column)
        return column

    def _causes(self, node: str | None, earlier: list[Column]) -> list[Column]:
        return [each for each in earlier if self._is_linked(node, each.node, earlier)]

    def _is_linked(self, node: str | None, other: str | None, given: list[Column]) -> bool:
        """Whether one may tell of the other, given the rest. The graph cannot say once it lacks any of them."""
        nodes = [each.node for each in given if each.node or each.name != STEP]
        if node is None or other is None or node == other or None in nodes:
            return True
        return not self._graph.d_separated(node, other, [each for each in {*nodes} - {node, other} if each])

    def _parts(self, view: Observations, name: str, obs_of: Callable[[Episodes], Array]) -> list[Column]:
        """A column for each number of an observed variable."""
        size = math.prod(view.shapes[name])
        values = None if view.shapes[name] else view.values.get(name)
        is_label = values is not None and (is_text(values) or bool(view.factors))
        return [
            Column(
                self._fresh(f"{current(name)}_{place}" if view.shapes[name] else current(name)),
                self._node(name),
                partial(_part, view, name, place, obs_of),
                values,
                categorical=is_label,
            )
            for place in range(size)
        ]

    def _node(self, name: str) -> str | None:
        return name if name in self._graph.nodes else None

    def _fresh(self, name: str) -> str:
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def _seen_at(self, turn: int, episodes: Episodes) -> Array:
        observations = self.briefing.observations
        obs = episodes.steps.obs[self.rows(episodes, turn)]
        return observations.own(turn, obs) if isinstance(observations, InformationSets) else np.asarray(obs)

    def _action_at(self, turn: int, kind: str, place: int, episodes: Episodes) -> Array:
        """One number of an action, or of an intent, which a natural action shows."""
        steps, arms = episodes.steps, self.briefing.arms
        rows = self.rows(episodes, turn)
        is_recorded = getattr(steps, kind) is not None
        actions = (getattr(steps, kind) if is_recorded else steps.action)[rows]
        own = own_actions(arms, turn, actions) if arms.stages else actions
        numbers = own.reshape(len(own), -1)[:, place]
        return numbers if is_recorded else np.where(episodes.natural[rows], numbers, np.nan)

    def _revealed(self, name: str, values: Array, episodes: Episodes) -> Array | None:
        feedback = episodes.steps.feedback
        return positions(values, feedback[name][self.rows(episodes)]) if feedback and name in feedback else None

    def _rewards(self, episodes: Episodes) -> Array:
        return np.asarray(episodes.steps.reward[self.rows(episodes)])

    def _ended(self, episodes: Episodes) -> Array:
        """At the horizon, an end says nothing."""
        steps = episodes.steps
        return np.where(steps.t + 1 == self.briefing.horizon, np.nan, steps.terminated)


def is_environment(briefing: Briefing) -> bool:
    """Whether it is that of a Gymnasium environment, which has no graph and no model to grant."""
    names = [name for name in briefing.observations.shapes if name != STEP]
    return not briefing.graph.nodes and all(name.startswith(OBS) for name in names)


def _part(view: Observations, name: str, place: int, obs_of: Callable[[Episodes], Array], episodes: Episodes) -> Array:
    obs = obs_of(episodes)
    if view.count:
        return digits_of(view, obs)[name]
    numbers = obs[:, view.columns[name].start + place]
    values = None if view.shapes[name] else view.values.get(name)
    return numbers if values is None or is_text(values) else positions(values, numbers)


def _unless_terminated(read: Reading, episodes: Episodes) -> Array | None:
    """An episode that has ended draws nothing more."""
    numbers = read(episodes)
    return None if numbers is None else np.where(episodes.steps.terminated, np.nan, numbers)


def _intent(action: str) -> str:
    return f"{action}@intent"


def _with_intents(briefing: Briefing) -> Graph:
    """The graph of an agent's step: each action's causes go to its intent, and the ending has a node."""
    graph = briefing.graph
    if not graph.nodes:
        return graph
    moved = {name: _intent(name) for name in briefing.arms.targets if name in graph.nodes}
    directed = [(cause, moved.get(effect, effect)) for cause, effect in graph.directed]
    bidirected = [[moved.get(name, name) for name in edge] for edge in graph.bidirected]
    unread = [name for name in briefing.observations.shapes if name not in graph.nodes and name != current(name)]
    nodes = [*graph.nodes, *moved.values(), *unread]
    if briefing.ending and set(briefing.ending) <= set(nodes):
        nodes.append(_ENDED)
        directed += [(name, _ENDED) for name in briefing.ending]
    return Graph(nodes, directed, bidirected)

"""A history as positions in a problem's tables, laid out as one chain of links for each episode."""

import copy

import numpy as np

from woulda.arrays import Array
from woulda.envs.played import ARM, PHASE, following
from woulda.envs.problem import Problem
from woulda.envs.replay.history import CUT_OFF, UNKNOWN, History
from woulda.scm_core.finite.network import Network, Node
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.language.labels import positions

_ENDED, _ALLOWED = "@ended", "@allowed"


class Evidence:
    """Each episode's links are its start, its steps, and the observation that follows them.

    `codes[node][link]` is a position, or -1 where it is unknown. A link is `active` if there is anything to infer in
    it: the last one is only if it shows more than `prev(V)`. `episode` numbers them, for a drifting problem.
    """

    def __init__(self, problem: Problem, history: History, episode: Array) -> None:
        self.problem, self.history = problem, history
        self.network = _with_truth(problem.played.network, problem.roles.terminal, _ENDED)
        required = "require" if "require" in problem.scm.initial else None
        self.start_network = _with_truth(problem.played.start_network, required, _ALLOWED)
        self.owner = np.repeat(np.arange(len(history), dtype=np.int32), history.lengths + 2)
        self.first = history.starts + 2 * np.arange(len(history))
        self.t = (np.arange(len(self.owner)) - self.first[self.owner] - 1).astype(np.int32)
        self._last = self.first + history.lengths + 1
        self._steps = self.first[history.episode] + history.t + 1
        self.active = np.ones(len(self.t), bool)
        self.active[self._last] = False
        self.codes: dict[str, Array] = {}
        self._add_observations()
        self._deduce(inputs=True)
        self._add_outcomes()
        self._add_choices()
        self._add_clocks(episode)
        self._carry()
        self._deduce(inputs=False)

    def at_start(self) -> dict[str, Array]:
        """What is known in each episode's first link, which belongs to `start_network`."""
        known = {name: self.codes[name][self.first] for name in map(following, self.problem.scm.carried)}
        return known | ({_ALLOWED: np.ones(len(self.first), np.int32)} if _ALLOWED in self.start_network.nodes else {})

    def _column(self, name: str) -> Array:
        if name not in self.codes:
            self.codes[name] = np.full(len(self.t), -1, np.int32)
        return self.codes[name]

    def _add(self, name: str, links: Array, values: Array) -> None:
        found = self._column(name)[links] = positions(self.network.values[name], values)
        if len(found) and found.min() < 0:
            link, value = links[found.argmin()], values[found.argmin() :][:1].tolist()[0]
            raise self.history.impossible(self.owner[link], self.t[link], f"{name} is never {value!r:.60}")

    def _add_observations(self) -> None:
        history = self.history
        for name, values in history.seen.items():
            if name in self.problem.roles.observe:
                self._add(name, self._steps, values)
        going_on = history.ending == CUT_OFF
        for name, values in history.last.items():
            if name != current(name):
                self._add(name, self._last, values)
            elif name != "t":  # An episode that has ended draws nothing more.
                self._add(name, self._last[going_on], values[going_on])
                self.active[self._last] = going_on

    def _add_outcomes(self) -> None:
        history = self.history
        for name, values in history.seen.items():
            if name not in self.problem.roles.observe:
                self._add(name, self._steps, values)
        if _ENDED in self.network.nodes:
            self._column(_ENDED)[self._steps] = 0
            at_horizon = history.lengths == self.problem.horizon
            ending = np.where(at_horizon | (history.lengths == 0), UNKNOWN, history.ending)
            self.codes[_ENDED][self._last - 1] = ending

    def _add_choices(self) -> None:
        history, intent = self.history, self.problem.played.intent
        self._column(ARM)[self._last] = 0
        self.codes[ARM][self._steps] = history.action
        if intent and history.shows_intent:
            self._column(intent)[self._steps] = history.intents

    def _add_clocks(self, episode: Array) -> None:
        played = self.problem.played
        read = {parent for node in self.network.nodes.values() for parent in node.parents}
        if "t" in read and self.network.nodes["t"].kind == "input":
            self.codes["t"] = self.t.clip(0, len(self.network.values["t"]) - 1)
        if PHASE in read:
            self.codes[PHASE] = (episode // played.period % played.phases)[self.owner]

    def _deduce(self, inputs: bool) -> None:
        """A known one-to-one function of one node makes that node known.

        Only observations may reach back to the `inputs`, or an impossible outcome would be blamed on an earlier step.
        """
        for name, node in reversed(self.network.nodes.items()):
            if name in self.codes and node.kind == "table" and len(node.parents) == 1:
                sound = np.flatnonzero(node.table >= 0)
                wanted = inputs or self.network.nodes[node.parents[0]].kind != "input"
                if wanted and len(set(node.table[sound].tolist())) == len(sound):
                    inverse = np.full(len(node.values) + 1, -1, np.int32)
                    inverse[node.table[sound]] = sound
                    deduced = np.where(self.t >= 0, inverse.take(self.codes[name]), -1)
                    self._fill(node.parents[0], deduced)

    def _fill(self, name: str, codes: Array) -> None:
        column = self._column(name)
        np.copyto(column, codes, where=column < 0)

    def _carry(self) -> None:
        """What one link hands on is what the next one gets."""
        for name in self.problem.scm.carried:
            if name in self.codes:
                handed = np.append(np.maximum(self.network.nodes[following(name)].table, -1), -1)[self.codes[name]]
                handed[self._last] = -1
                self._fill(previous(name), np.roll(handed, 1))
            self.codes[following(name)] = np.roll(self._column(previous(name)), -1)


def _with_truth(network: Network, name: str | None, truth: str) -> Network:
    """The network with a further node, which says whether a variable is other than 0."""
    if name is None:
        return network
    extended = copy.copy(network)
    table = (network.values[name] != 0).astype(np.int32)
    extended.nodes = {**network.nodes, truth: Node("table", np.arange(2), (name,), table)}
    return extended

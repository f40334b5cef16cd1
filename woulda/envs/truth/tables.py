"""A finite problem as sparse transition tables, over the states that some policy can reach.

They come from pushing sparse distributions through the model's network, one node at a time.
"""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS, MAX_OBJECTS, MAX_TABLE_NUMBERS
from woulda._base.rows import grouped, keys_of
from woulda.envs.caching import cached_in_owner
from woulda.envs.intervened import ARM, PHASE, IntervenedModel, following
from woulda.envs.truth.dynamic import MDP, Sparse, mix
from woulda.envs.truth.means import mean_network
from woulda.errors import WouldaError
from woulda.scm_core.finite.network import Network, Node
from woulda.scm_core.language.expression import current
from woulda.scm_core.system import fault_in

_TRANSITION_NUMBERS = 25  # that one transition takes, with its copies, while the tables are made
_USUAL_WIDTH = 5  # variables in a row; a wider row counts as several transitions
_LEVEL_OBJECTS = 50  # that each level of the search makes, however few its states
_WORLD, _REWARD, _NEXT = "@world", "@reward", "@next"  # keys of `Outcomes.codes` that are no nodes
_ENDED = -1  # in the place of a next state


class NoTablesError(WouldaError):
    """A problem is not finite, or is too large, to be written as tables."""


class Outcomes(NamedTuple):
    """Each row has a `probability` of following from the row `origin`. `codes` are positions in each node's values."""

    origin: Array
    probability: Array
    codes: dict[str, Array]

    def take(self, rows: Array) -> "Outcomes":
        """Some of the rows."""
        return Outcomes(
            self.origin[rows], self.probability[rows], {name: code[rows] for name, code in self.codes.items()}
        )


class SituationTable(NamedTuple):
    """An MDP, and what its situations stand for.

    Attributes:
        mdp: The tables.
        state: Each situation's state.
        obs: Its observation.
        intent: Its intent, or 0 where that is not told apart.
        looks: A number that situations share if they differ only in what is hidden.
        codes: The position of each variable among its values.
    """

    mdp: MDP
    state: Array
    obs: Array
    intent: Array
    looks: Array
    codes: dict[str, Array]


@dataclass(frozen=True, eq=False)
class Tables:
    """A finite problem's transitions and rewards.

    Attributes:
        states: The values, in each state, of all that one step hands to the next.
        start: The probability of starting in each state.
        blind: Its situations are pairs of a state and an observation, so its tables are those of an experiment.
        aware: Its situations add the intent.
        stops_at_time_limit: Whether episodes end at the time limit. They must where `t` matters, since later steps
            would be unlike all that are played.

    >>> from woulda import Problem
    >>> tables = Problem.load("medical").tables
    >>> tables.blind.mdp.moves.toarray().reshape(2, 2, 2)[0].round(2).tolist()
    [[0.9, 0.1], [0.3, 0.7]]
    """

    states: dict[str, Array]
    start: Array
    blind: SituationTable
    aware: SituationTable
    stops_at_time_limit: bool


def tables_of(model: IntervenedModel) -> Tables:
    """The problem's tables, worked out once, or a `NoTablesError` that says why it has none."""
    found = _tables_or_reason(model)
    if isinstance(found, str):
        raise NoTablesError(found)
    return found


@cached_in_owner
def _tables_or_reason(model: IntervenedModel) -> Tables | str:
    try:
        return _Explorer(model).tables()
    except NoTablesError as error:
        return f"{model.name!r} has no exact tables. {error}"


def tables_with_recall(model: IntervenedModel) -> Tables:
    """Tables whose states also hold, and show, the last reward and feedback: they too are clues to a hidden state."""
    return _Explorer(model, (model.roles.reward, *model.feedback)).tables()


class _Explorer:
    """A breadth-first search. A step is taken in two halves, joined by *worlds*: the variables that both halves read.

    Noise that only the intent reads stays out of the second half, where most of the work is.
    """

    def __init__(self, model: IntervenedModel, recalled: tuple[str, ...] = ()) -> None:
        if not (len(model.arms) and model.observations.count):
            raise NoTablesError("Its observations or actions are continuous, or too many.")
        self.model = model
        self.arms = len(model.arms)
        roles = model.roles
        self.network, self.reward = mean_network(model)
        if not self.network.covers(recalled):
            raise NoTablesError("Its reward or feedback is continuous.")
        self.recall = {f"{name}@last": name for name in recalled}
        inputs = {last: Node("input", self.network.values[name]) for last, name in self.recall.items()}
        self.network = copy.copy(self.network)
        self.network.nodes = self.network.nodes | inputs
        self.observed = [*roles.observe, *self.recall]
        intent = [model.intent] if model.intent else []
        self.shown = [*self.observed, *intent]
        self.results = [self.reward, roles.terminal] if roles.terminal else [self.reward]
        self.required = ["require"] if "require" in model.start.equations else []
        self.successors: dict[str, str] = {}
        self.names = self._state_names()
        self.results += self.successors.values()
        timed = "t" in self.names and "t" in self.network.ancestors([*self.results, *intent])
        self.ends_by_the_clock = bool(model.horizon and "t" in self.names) or bool(model.time_limit and timed)
        self.shape = self.network.sizes(self.names)
        if math.prod(self.shape) > MAX_COMBINATIONS:
            raise NoTablesError(f"Its state has over {MAX_COMBINATIONS:,} combinations of values.")
        early = set(self.network.ancestors(self.shown)) | set(self.names)
        late = _needed_nodes(self.network, self.results, {*early, ARM})
        read = [*self.names, *self.results, *(parent for name in late for parent in self.network.nodes[name].parents)]
        self.shared = [name for name in dict.fromkeys(read) if name in early]

    def tables(self) -> Tables:
        """Explore every state, and number them in order of their codes."""
        first, probability = self._start()
        found = np.zeros(math.prod(self.shape), bool)
        frontier = _distinct(first)
        worlds = 0
        transitions = 0
        before: list[Outcomes] = []
        after: list[Outcomes] = []
        while len(frontier) and len(before) != self.model.horizon:
            found[frontier] = True
            seen, outcomes = self._step(frontier, depth=len(before))
            before.append(seen._replace(codes=seen.codes | {_WORLD: seen.codes[_WORLD] + worlds}))
            after.append(outcomes._replace(origin=outcomes.origin + worlds * self.arms))
            worlds += int(seen.codes[_WORLD].max()) + 1
            transitions += len(outcomes.origin)
            _require_room(transitions)
            reached = outcomes.codes[_NEXT]
            reached = reached[reached != _ENDED]
            frontier = _distinct(reached[~found[reached]])

        number = np.cumsum(found) - 1
        count = int(found.sum())
        outcomes = _joined(after)
        paid = outcomes.probability * self.network.values[self.reward][outcomes.codes[_REWARD]]
        reward = np.bincount(outcomes.origin, paid, worlds * self.arms).reshape(worlds, self.arms)
        goes_on = outcomes.codes[_NEXT] != _ENDED
        goes_on[goes_on] = found[outcomes.codes[_NEXT][goes_on]]  # A state past the horizon was not explored.
        going = outcomes.take(goes_on)
        moves = sparse.csr_array((going.probability, (going.origin, number[going.codes[_NEXT]])), (reward.size, count))
        seen = _joined(before)
        seen = seen._replace(origin=number[seen.origin])
        states = self._decode(np.flatnonzero(found))
        return Tables(
            states={name: self.network.nodes[name].values[code] for name, code in states.items()},
            start=np.bincount(number[first], probability, count) / probability.sum(),
            blind=self._situations(seen, self.observed, reward, moves),
            aware=self._situations(seen, self.shown, reward, moves),
            stops_at_time_limit=self.ends_by_the_clock and not self.model.horizon,
        )

    def _state_names(self) -> list[str]:
        """The inputs that matter to what is seen or earned, now or later."""
        network = self.network
        model = self.model
        while True:
            wanted = [*self.shown, *self.results, *self.successors.values()]
            if not network.covers(wanted):
                raise NoTablesError("Its state, intent or reward depends on something continuous or unbounded.")
            inputs = [name for name in network.ancestors(wanted) if network.nodes[name].kind == "input" and name != ARM]
            successors = {name: following(current(name)) for name in inputs if name != current(name)}
            if not model.start_network.covers([*successors.values(), *self.required]):
                raise NoTablesError("Its first state depends on something continuous.")
            if successors | self.recall == self.successors:
                return inputs
            self.successors = successors | self.recall

    def _start(self) -> tuple[Array, Array]:
        """The codes of the first states, and their weights. Each phase of a drifting problem counts equally."""
        network = self.model.start_network
        phases = self.model.phases
        carried = [source for name, source in self.successors.items() if name not in self.recall]
        drawn = push(network, {}, phases, [*carried, *self.required])
        drawn.codes.update(dict.fromkeys(self.recall.values(), np.zeros_like(drawn.origin)))
        if self.required:
            drawn = drawn.take(network.values["require"][drawn.codes["require"]] != 0)
            if not len(drawn.origin):
                raise WouldaError("[initial]: `require` can never be true. Make it easier to meet.")
        return self._encode(drawn, clock=0, phase=drawn.origin), drawn.probability

    def _step(self, states: Array, depth: int) -> tuple[Outcomes, Outcomes]:
        """From each state to what is shown and the world; and from each world and arm to the reward and next state."""
        model = self.model
        network = self.network
        if depth * _LEVEL_OBJECTS >= MAX_OBJECTS:
            raise NoTablesError(f"Some of its states take over {depth:,} steps to reach.")
        try:
            seen = push(network, self._decode(states), len(states), [*self.shown, *self.shared])
            first, world = grouped([seen.origin, *(seen.codes[name] for name in self.shared)])
            rows = len(first) * self.arms
            _require_room(rows)
            given = {name: seen.codes[name][first].repeat(self.arms) for name in self.shared}
            kept = [name for name in self.names if name not in self.successors]
            outcomes = push(network, given | {ARM: np.arange(rows) % self.arms}, rows, [*self.results, *kept])
        except NoTablesError:
            raise
        except WouldaError as error:
            if depth >= (model.time_limit or math.inf):
                raise NoTablesError(f"Optima ignore the time limit, and past it the model fails. {error}") from None
            raise WouldaError(f"{model.name!r} can fail at step {depth} of an episode. {error}") from None
        clock = outcomes.codes.get("t", 0) + 1
        last = (model.horizon or model.time_limit or 1) - 1
        next_state = self._encode(outcomes, np.minimum(clock, last), outcomes.codes.get(PHASE, 0))
        if self.ends_by_the_clock:
            next_state[clock > last] = _ENDED
        terminal = model.roles.terminal
        if terminal:
            next_state[network.values[terminal][outcomes.codes[terminal]] != 0] = _ENDED
        codes = {name: seen.codes[name] for name in (*self.names, *self.shown)} | {_WORLD: world}
        return (
            Outcomes(states[seen.origin], seen.probability, codes),
            outcomes._replace(codes={_REWARD: outcomes.codes[self.reward], _NEXT: next_state}),
        )

    def _situations(self, seen: Outcomes, shown: list[str], reward: Array, moves: Sparse) -> SituationTable:
        """Average the worlds over what `shown` does not tell apart."""
        first, row = grouped([seen.origin, *(seen.codes[name] for name in shown)])
        probability = np.bincount(row, seen.probability)
        count = len(first)
        belief = sparse.csr_array(
            (seen.probability / probability[row], (row, seen.codes[_WORLD])), (count, len(reward))
        )
        entries = int(np.diff(moves.indptr[:: self.arms])[belief.indices].sum())
        _require_room(entries // 4)  # An entry of a sparse matrix takes a quarter of the room of a transition.
        arrive = sparse.csr_array((probability, (seen.origin[first], np.arange(count))), (moves.shape[1], count))
        codes = {name: seen.codes[name][first] for name in (*self.names, *shown)}
        obs = mixed_radix(self.network, self.model.roles.observe, codes, count)
        intent = codes[self.model.intent] if self.model.intent in codes else np.zeros_like(obs)
        mdp = MDP(belief @ reward, mix(belief, moves), arrive, self.model.discount)
        clocks = [name for name in ("t", PHASE) if name in self.names]
        _, looks = grouped([obs, *(codes[name] for name in (*shown, *clocks))])
        return SituationTable(mdp, seen.origin[first], obs.astype(np.int32), intent.astype(np.int32), looks, codes)

    def _encode(self, outcomes: Outcomes, clock: Array | int, phase: Array | int) -> Array:
        codes = {"t": np.asarray(clock), PHASE: np.asarray(phase)}
        codes |= {name: outcomes.codes[source] for name, source in self.successors.items()}
        return mixed_radix(self.network, self.names, codes, len(outcomes.origin))

    def _decode(self, states: Array) -> dict[str, Array]:
        codes = np.unravel_index(states, self.shape) if self.names else ()
        return {name: code.astype(np.int32) for name, code in zip(self.names, codes, strict=True)}


def _distinct(states: Array) -> Array:
    first, _ = grouped([states])
    return np.asarray(states[first])


def _joined(parts: list[Outcomes]) -> Outcomes:
    codes = {name: np.concatenate([part.codes[name] for part in parts]) for name in parts[0].codes}
    return Outcomes(np.concatenate([p.origin for p in parts]), np.concatenate([p.probability for p in parts]), codes)


def push(network: Network, given: Mapping[str, Array], rows: int, wanted: Sequence[str]) -> Outcomes:
    """The joint distribution of `wanted` in each of `rows` cases, which fix the `given` nodes.

    A draw splits rows. Once a variable is no longer needed it is dropped, and the rows that then agree are merged. So
    the work follows the outcomes that can occur, and never the joint of all noise.

    >>> from woulda import SCM
    >>> coins = SCM(equations={"heads": "bernoulli(0.5) + bernoulli(0.5)"})
    >>> push(coins.network, {}, 1, ["heads"]).probability.tolist()
    [0.25, 0.5, 0.25]
    """
    order = _needed_nodes(network, wanted, given)
    last_use = {parent: place for place, name in enumerate(order) for parent in network.nodes[name].parents}
    last_use |= dict.fromkeys(wanted, len(order))
    known = {name: code for name, code in given.items() if name in last_use}
    outcomes = Outcomes(np.arange(rows), np.ones(rows), known)
    random: set[str] = set()
    for place, name in enumerate(order):
        node = network.nodes[name]
        cell = mixed_radix(network, node.parents, outcomes.codes, len(outcomes.origin))
        if node.kind == "table":
            outcomes.codes[name] = _look_up(name, node, cell)
        else:
            outcomes = _draw(name, node, cell, outcomes)
        if node.kind != "table" or not random.isdisjoint(node.parents):
            random.add(name)
        spent = [parent for parent in node.parents if last_use[parent] == place]
        for parent in spent:
            del outcomes.codes[parent]
        if not random.isdisjoint(spent):
            first, group = grouped([outcomes.origin, *(code for n, code in outcomes.codes.items() if n in random)])
            outcomes = outcomes.take(first)._replace(probability=np.bincount(group, outcomes.probability))
    return outcomes


def _needed_nodes(network: Network, wanted: Sequence[str], given: Collection[str]) -> list[str]:
    """The nodes between `given` and `wanted`, each as late as it can be, so that few are alive at a time."""
    rank = {name: place for place, name in enumerate(network.nodes)}
    order: dict[str, None] = {}
    stack = sorted(wanted, key=rank.__getitem__, reverse=True)
    while stack:
        name = stack[-1]
        missing = [parent for parent in network.nodes[name].parents if parent not in order and parent not in given]
        if name in given or not missing:
            order.setdefault(stack.pop())
        else:  # Noise with no parents waits until the other parents are ready.
            stack.append(min(missing, key=lambda parent: (not network.nodes[parent].parents, rank[parent])))
    return [name for name in order if name not in given]


def mixed_radix(network: Network, names: Sequence[str], codes: Mapping[str, Array], rows: int) -> Array:
    """One index for the positions of several nodes, the first most significant."""
    index, _ = keys_of([codes[name] for name in names], network.sizes(names), rows)
    return index


def _require_room(transitions: int) -> None:
    """Give up before making tables that are too large."""
    most = MAX_TABLE_NUMBERS // _TRANSITION_NUMBERS
    if transitions > most:
        raise NoTablesError(f"Its tables would take the room of over {most:,} transitions.")


def _look_up(name: str, node: Node, cell: Array) -> Array:
    codes: Array = node.table.ravel()[cell]
    if codes.min(initial=0) < 0:
        raise fault_in(name, node.faults[-1 - codes.min()])
    return codes


def _draw(name: str, node: Node, cell: Array, outcomes: Outcomes) -> Outcomes:
    table = node.table.reshape(-1, len(node.values))
    cells, codes = np.nonzero(table > 0)
    widths = np.bincount(cells, minlength=len(table))
    splits = widths[cell]
    _require_room(int(splits.sum() * max(len(outcomes.codes) / _USUAL_WIDTH, 1)))
    rows = np.repeat(np.arange(len(cell)), splits)
    entry = np.arange(len(rows)) + (np.cumsum(widths)[cell] - np.cumsum(splits))[rows]
    split = outcomes.take(rows)
    split.codes[name] = codes.astype(np.int32)[entry]
    return split._replace(probability=split.probability * table[cells, codes][entry])

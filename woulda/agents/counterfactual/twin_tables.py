"""What each outcome of a finite model's step says about every other state and action, worked out once.

A twin network holds a real step and an imagined one, which share their noise (Balke and Pearl, 1994). Different steps
share none. So once the real states are known, the imagined episode is an MDP whose tables at each step depend only on
that step's real outcome.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS, MAX_TABLE_NUMBERS
from woulda._base.rows import grouped
from woulda.envs.caching import cached_in_owner
from woulda.envs.intervened import ARM, IntervenedModel, following
from woulda.envs.truth.tables import NoTablesError, Outcomes, mixed_radix, push, tables_of
from woulda.scm_core.finite.network import Network, Node, fits_in_table
from woulda.scm_core.inversion.posterior import intervals
from woulda.scm_core.language.expression import current
from woulda.scm_core.language.labels import positions

_REAL = "@real"  # ends the name of a node in the real step


class Moves(NamedTuple):
    """Sparse transitions. Beside a real outcome, only the first `used[outcome]` moves of a cell have any chance."""

    used: Array
    successor: Array  # [cell, move]
    chance: Array


class Imagined(NamedTuple):
    """The imagined steps. Those from a state, beside a real outcome, are the rows from `first[outcome, state]` on.

    The outcome after the last stands for no evidence, and the state after the last for the end of the episode. Each row
    is one `context` that the state may show, and its other numbers include the probability that it does.
    """

    first: Array  # [outcome, state], with one more column for where the rows end
    context: Array  # [row]
    reward: Array  # [row, arm]
    moves: Moves  # of each row and arm
    random: Moves  # of each outcome and state, under a uniform choice among the allowed arms


class Real(NamedTuple):
    """The outcomes of a real step: each one's `state` and `successor`, and its `chance` in that state under its arm."""

    state: Array
    successor: Array
    chance: Array


class TwinTables(NamedTuple):
    """Each state's probability at the `start`, the `real` outcomes with their `context` and `codes`, and the rest."""

    start: Array
    real: Real
    context: Array
    codes: dict[str, Array]  # positions of the arm, the reward, the feedback, the terminal and each `following(V)`
    imagined: Imagined


@cached_in_owner
def twin_tables(model: IntervenedModel, intent: bool, feedback: tuple[str, ...]) -> TwinTables | None:
    """The tables for an agent that sees this much, unless the model is not finite, or they would be too large."""
    try:
        return _Twins(model, intent, feedback).tables()
    except NoTablesError:
        return None


def coupling(kind: str, p: Array, q: Array) -> Array:
    """The probability that one draw's noise gives `i` under `p` and `j` under `q`, as `[..., i, j]`.

    >>> coupling("categorical", np.array([0.5, 0.5]), np.array([0.25, 0.75])).tolist()
    [[0.25, 0.25], [0.0, 0.5]]
    """
    if kind != "gumbel_max":
        (low, high), (other_low, other_high) = intervals(kind, p), intervals(kind, q)
        top = np.minimum(high[..., None], other_high[..., None, :])
        joint = top - np.maximum(low[..., None], other_low[..., None, :])
        return np.where(joint > 1e-15 * top, joint, 0)
    # Gumbel-max is a race of exponential times. Integrate over the ratio of the two winning times, written as
    # u / (1 - u). The integrand changes its form at each outcome's u = p / (p + q), and only i above j can swap.
    u = p / np.where(p + q > 0, p + q, 1)
    order = np.argsort(u, axis=-1)
    knots = np.take_along_axis(u, order, -1)
    rate = np.maximum((1 - knots[..., None]) * p[..., None, :], knots[..., None] * q[..., None, :]).sum(axis=-1)
    pieces = np.diff(knots, axis=-1) / (rate[..., :-1] * rate[..., 1:])
    integral = np.zeros_like(u)
    np.put_along_axis(integral, order[..., 1:], pieces.cumsum(axis=-1), -1)
    swapped = p[..., None] * q[..., None, :] * np.maximum(integral[..., None] - integral[..., None, :], 0)
    kept = np.where(p * q > 0, np.maximum(p - swapped.sum(axis=-1), 0), 0)
    return np.asarray(swapped + kept[..., None] * np.eye(p.shape[-1]))


class _Twins:
    """A step's network, with the nodes that an agent sees, and the states that some policy reaches."""

    def __init__(self, model: IntervenedModel, intent: bool, feedback: tuple[str, ...]) -> None:
        roles, network = model.roles, model.network
        self.model = model
        self.network = network
        self.arms = len(model.arms)
        self.shown = [*roles.observe, *([model.intent] if intent and model.intent else [])]
        results = [roles.reward, *([roles.terminal] if roles.terminal else [])]
        seen = [*self.shown, *results, *feedback]
        _require(not roles.decisions and model.phases == 1 and network.covers(seen))
        _require(self.arms * math.prod(network.sizes(dict.fromkeys(seen))) <= MAX_COMBINATIONS)
        tables = tables_of(model)
        self.start = tables.start
        self.states = {name: positions(network.nodes[name].values, values) for name, values in tables.states.items()}
        self.successors = {name: following(current(name)) for name in self.states if name != "t"}
        self.imagined = [*self.shown, *results, *self.successors.values()]
        self.evidence = list(dict.fromkeys([*self.imagined, *feedback]))
        self.needed = network.ancestors([ARM, *self.states, *self.evidence])
        nodes = [network.nodes[name] for name in self.needed]
        sites = [node.site for node in nodes if node.site]
        _require(len(sites) == len(set(sites)) and sum(node.kind == "input" for node in nodes) == len(self.states) + 1)

    def tables(self) -> TwinTables:
        count = len(self.start)
        state, arm = np.indices((count, self.arms)).reshape(2, -1)
        clock = self.states.get("t", np.zeros(count, int))[state]
        _require(np.square(np.bincount(clock)).sum() <= MAX_COMBINATIONS)
        given = {name: codes[state] for name, codes in self.states.items()} | {ARM: arm}
        alone = push(self.network, given, len(state), self.evidence)
        first, outcome = grouped([alone.origin, *(alone.codes[name] for name in self.evidence)])
        real = alone.take(first)._replace(probability=np.bincount(outcome, alone.probability))
        _require(len(first) * len(state) <= MAX_COMBINATIONS * (clock.max() + 1))

        was, might = np.concatenate([_pairs(np.flatnonzero(clock == t)) for t in np.unique(clock)], axis=1)
        both = {name + _REAL: codes[was] for name, codes in given.items()}
        both |= {name: codes[might] for name, codes in given.items()}
        twin = push(self._twin(), both, len(was), [*(name + _REAL for name in self.evidence), *self.imagined])
        listed = [real.origin, *(real.codes[name] for name in self.evidence)]
        beside = _find(listed, [was[twin.origin], *(twin.codes[name + _REAL] for name in self.evidence)])
        steps = Outcomes(
            np.concatenate([might[twin.origin], real.origin]),
            np.concatenate([twin.probability / real.probability[beside], real.probability]),
            {name: np.concatenate([twin.codes[name], real.codes[name]]) for name in self.imagined},
        )
        return TwinTables(
            self.start,
            Real(state[real.origin].astype(np.uint32), self._successor(real), real.probability),
            self._context(real),
            real.codes | {ARM: arm[real.origin]},
            self._packed(steps, np.append(beside, np.full(len(first), len(first)))),
        )

    def _twin(self) -> Network:
        """The real step, and then the imagined one, each of whose draws depends on how the real one fell."""
        nodes = {}
        for name in self.needed:
            node = self.network.nodes[name]
            real = tuple(parent + _REAL for parent in node.parents)
            nodes[name + _REAL] = replace(node, parents=real)
            nodes[name] = _given_real(node, name + _REAL, real) if node.site else node
        return Network.of_nodes(nodes)

    def _context(self, steps: Outcomes) -> Array:
        return mixed_radix(self.network, self.shown, steps.codes, len(steps.origin))

    def _successor(self, steps: Outcomes) -> Array:
        """The state after each step. The one past the last is the end, or a state that only follows the horizon."""
        model, count = self.model, len(self.start)
        codes = {name: steps.codes[source] for name, source in self.successors.items()}
        if "t" in self.states:
            codes["t"] = self.states["t"][steps.origin // self.arms] + 1
        found = np.zeros(len(steps.origin), int)
        if codes:
            found = _find([self.states[name] for name in codes], list(codes.values()))
        if terminal := model.roles.terminal:
            found[self.network.values[terminal][steps.codes[terminal]] != 0] = count
        return found.astype(np.uint32)

    def _packed(self, steps: Outcomes, beside: Array) -> Imagined:
        """Imagined steps, each beside a real outcome, summed into rows."""
        count, arms = len(self.start), self.arms
        state, arm = np.divmod(steps.origin, arms)
        context = self._context(steps)
        first, row = grouped([beside, state, context])
        cell = row * arms + arm
        name = self.model.roles.reward
        reward = np.bincount(cell, steps.probability * self.network.values[name][steps.codes[name]], len(first) * arms)

        outcomes = int(beside[-1]) + 1
        _require(4 * outcomes * count <= MAX_TABLE_NUMBERS)
        starts = np.searchsorted(beside[first] * (count + 1) + state[first], np.arange(outcomes * (count + 1)))

        successor = self._successor(steps)
        goes_on = np.flatnonzero((successor < count) & (self.model.horizon != 1))
        share = 1 / arms
        if (allowed := self.model.allowed) is not None:
            obs = mixed_radix(self.network, self.model.roles.observe, steps.codes, len(arm))
            share = allowed[obs, arm] / allowed.sum(axis=1)[obs]

        def moves(cell: Array, cells: int, chance: Array) -> Moves:
            return _moves(outcomes, beside[goes_on], cells, cell[goes_on], successor[goes_on], chance[goes_on])

        return Imagined(
            starts.astype(np.uint32).reshape(outcomes, count + 1),
            context[first].astype(np.uint32),
            reward.reshape(-1, arms),
            moves(cell, len(reward), steps.probability),
            moves(beside * count + state, outcomes * count, steps.probability * share),
        )


def _moves(outcomes: int, beside: Array, cells: int, cell: Array, successor: Array, chance: Array) -> Moves:
    """Transitions, summed for each cell and successor."""
    first, move = grouped([cell, successor])
    cell = cell[first]
    place = np.arange(len(first)) - np.searchsorted(cell, cell)
    shape = cells, int(place.max(initial=-1)) + 1
    _require(4 * math.prod(shape) <= MAX_TABLE_NUMBERS)
    moves = Moves(np.zeros(outcomes, np.uint32), np.zeros(shape, np.uint32), np.zeros(shape))
    np.maximum.at(moves.used, beside[first], (place + 1).astype(np.uint32))
    moves.successor[cell, place] = successor[first]
    moves.chance[cell, place] = np.bincount(move, chance)
    return moves


def _given_real(node: Node, twin: str, parents: tuple[str, ...]) -> Node:
    """A draw, given its `twin` in the real step, which has those `parents`."""
    size = len(node.values)
    if not parents:
        return Node("table", node.values, (twin,), np.arange(size, dtype=np.int32))
    _require(fits_in_table(node.table.size**2))
    laws = node.table.reshape(-1, size)
    joint = coupling(node.kind, laws[:, None], laws[None]).swapaxes(1, 2)
    table = joint / np.where(laws > 0, laws, 1)[:, :, None, None]
    return replace(node, parents=(*parents, twin, *node.parents), table=table.reshape(node.table.shape * 2))


def _pairs(items: Array) -> Array:
    return np.array([items.repeat(len(items)), np.tile(items, len(items))])


def _find(listed: list[Array], wanted: list[Array]) -> Array:
    """Where each row of the `wanted` columns stands among the distinct `listed` rows, or else their number."""
    first, group = grouped([np.concatenate(pair) for pair in zip(listed, wanted, strict=True)])
    count = len(listed[0])
    return np.asarray(np.minimum(first[group[count:]], count))


def _require(condition: object) -> None:
    if not condition:
        raise NoTablesError("It has no twin tables.")

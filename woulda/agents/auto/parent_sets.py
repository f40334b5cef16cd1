"""Networks of small parent sets that explain an agent's rounds, and what each says of every arm.

What an arm sets is a variable like any other, with no causes (Dawid, 2002, "Influence Diagrams for Causal Modelling and
Inference"). So a hidden confounder shows as a mechanism that depends on whether its parent was seen or set. Networks
are drawn by Metropolis moves on their edges (Madigan and York, 1995), with Cooper and Herskovits's score (1992).
"""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel, kernel
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL
from woulda.agents.state import expect, expect_below, restorable
from woulda.envs.briefing import Briefing

REWARD = 0  # its column
MOST_CELLS = 1024  # in one table
PARTICLES = 64  # that are drawn through a network, for each arm's mean
SPREAD = 0.5  # the prior variance of a mean in the reward's table, as a share of that of one reward about it
_MOVES = 4  # for each column, between two networks
_SWAPS = 1 / 3  # the share of moves that put one parent in the place of another


class Columns(NamedTuple):
    """The reward, then the other variables that have mechanisms, and then those that are given."""

    sizes: Array  # [column]: its number of values
    setting: Array  # [modelled column]: the column that is 0 unless it is set, and then counts its values; or -1
    cases: Array  # [case, column]: the given columns of each context and arm
    edge_cost: float  # the log odds against an edge


@restorable(changing="codes slots filled")
class Rounds(NamedTuple):
    """The distinct rounds of each run, in a hash table."""

    codes: Array  # [run, column, row]
    rewards: Array  # [run, statistic, row]
    slots: Array  # [run, slot]: a row plus 1, or 0 if it is free
    filled: Array  # [run]: how many rows

    @classmethod
    def of(cls, runs: int, columns: int, rows: int) -> "Rounds":
        """Room for so many rows."""
        codes = np.zeros((runs, columns, rows), np.uint8)
        return cls(codes, np.zeros((runs, 3, rows)), np.zeros((runs, 2 * rows + 1), np.uint16), np.zeros(runs, int))

    def restored(self, briefing: Briefing) -> None:
        """A search of the hash table ends only at a free slot."""
        expect_below(self.filled, self.codes.shape[2] + 1)
        expect_below(self.slots, self.filled[:, None] + 1)
        expect((np.count_nonzero(self.slots, axis=1) == self.filled).all())


@inline_kernel
def _hash(before: int, code: int) -> int:
    """Add a code to a hash. It stays small, since a kernel whose signed product overflows may do anything."""
    return (before * 1_000_003 + code + 1) % 2_147_483_647


@inplace_kernel
def add_round(rounds: Rounds, run: int, codes: Array, weight: float, reward: float) -> None:
    """Count a round. A full table takes no more of any kind, since keeping only the familiar would bias it."""
    if rounds.filled[run] == rounds.codes.shape[2]:
        return
    slots = rounds.slots[run]
    slot = 0
    for code in codes:
        slot = _hash(slot, code)
    while True:
        slot = (slot + 1) % len(slots)
        if not slots[slot]:
            for column in range(len(codes)):
                rounds.codes[run, column, rounds.filled[run]] = codes[column]
            rounds.filled[run] += 1
            slots[slot] = rounds.filled[run]
        row = int(slots[slot]) - 1
        same = True
        for column in range(len(codes)):
            same &= rounds.codes[run, column, row] == codes[column]
        if same:
            rounds.rewards[run, PLAYS, row] += weight
            rounds.rewards[run, TOTAL, row] += weight * reward
            rounds.rewards[run, SQUARES, row] += weight * reward * reward
            return


class RunRounds(NamedTuple):
    """One run's rounds, with rewards about their mean, and room to count them."""

    codes: Array  # [column, row]
    plays: Array  # [row]
    totals: Array  # [row]
    level: float  # the mean reward
    rounds: float
    squares: float  # about that mean, with a made-up play at each end of the range
    cell: Array  # [row]
    table: Array  # [cell]

    @classmethod
    def of(cls, rounds: Rounds, run: int, low: float, high: float) -> "RunRounds":
        """The rounds so far of a run whose rewards lie in this range."""
        rows = rounds.filled[run]
        plays, totals, squares = rounds.rewards[run, :, :rows]
        level = (totals.sum() + low + high) / (plays.sum() + 2)
        spread = squares.sum() + low**2 + high**2 - (plays.sum() + 2) * level**2
        centred = totals - level * plays
        room = np.zeros(rows, np.uint32), np.zeros(MOST_CELLS)
        return cls(rounds.codes[run], plays, centred, level, plays.sum() + 2, spread, *room)


@inline_kernel
def _count(columns: Columns, sample: RunRounds, node: int, parents: Array) -> int:
    """Fill in a node's table, and return its size, or 0 if it is too large. The reward's rows hold plays and total."""
    cell, table, codes, plays = sample.cell, sample.table, sample.codes, sample.plays
    size = columns.sizes[node]
    for row in range(len(cell)):
        cell[row] = codes[node, row]
    for parent in range(len(parents)):
        if parents[parent]:
            for row in range(len(cell)):
                cell[row] += np.uint32(size) * codes[parent, row]
            size *= columns.sizes[parent]
            if size > MOST_CELLS:
                return 0
    table[:size] = 0
    setting = columns.setting[node]
    for row in range(len(cell)):
        table[cell[row]] += plays[row] * (setting < 0 or codes[setting, row] == 0)
    if node == REWARD:
        for row in range(len(cell)):
            table[cell[row] + np.uint32(1)] += sample.totals[row]
    return int(size)


@inline_kernel
def _noise(sample: RunRounds, size: int) -> float:
    """The variance of a reward about the means of its table."""
    left = sample.squares
    for first in range(0, size, 2):
        left -= sample.table[first + 1] ** 2 / (sample.table[first] + 1 / SPREAD)
    return max(left, 1e-9 * sample.squares) / sample.rounds


@inplace_kernel
def evidence(columns: Columns, sample: RunRounds, node: int, parents: Array) -> float:
    """The log probability of a node's values given these parents, and of the edges, but for a constant."""
    size = _count(columns, sample, node, parents)
    if not size:
        return -np.inf
    table, width = sample.table, columns.sizes[node]
    total = 0.0
    for parent in range(len(parents)):
        total -= parents[parent] * columns.edge_cost
    if node == REWARD:
        for first in range(0, size, 2):
            total -= math.log1p(SPREAD * table[first]) / 2
        return total - sample.rounds * math.log(_noise(sample, size)) / 2
    prior = 2 / width
    empty = math.lgamma(prior)
    for first in range(0, size, width):
        plays = 0.0
        for cell in range(first, first + width):
            if table[cell] > 0:
                plays += table[cell]
                total += math.lgamma(table[cell] + prior) - empty
        if plays > 0:
            total -= math.lgamma(plays + 2)
    return total


@inplace_kernel
def _causes(edges: Array, node: int, order: Array, path: Array) -> int:
    """Put a node and its modelled causes into `order`, causes first, and return how many they are."""
    found = depth = 0
    path[0, 0] = node
    path[1] = 0  # whether each node has been met
    while depth >= 0:
        last = path[0, depth]
        for parent in range(len(edges)):
            if edges[last, parent] and not path[1, parent]:
                depth += 1
                path[0, depth] = parent
                path[1, parent] = 1
                break
        else:
            order[found] = last
            found += 1
            depth -= 1
    return found


@inline_kernel
def _pick(generator: np.random.Generator, count: int) -> int:
    return int(generator.random() * count)


@kernel
def _wander(columns: Columns, sample: RunRounds, edges: Array, scores: Array, generator: np.random.Generator) -> None:
    """Add, remove, swap or turn edges. Two moves in three go to the reward and its causes, which alone matter."""
    nodes, width = edges.shape
    order, path = np.zeros(nodes, np.int64), np.zeros((2, nodes), np.int64)
    for move in range(_MOVES * width):
        node = _pick(generator, nodes) if move % 3 else REWARD
        causes = _causes(edges, REWARD, order, path) if move % 3 == 2 else 0
        if causes:
            node = order[_pick(generator, causes)]
        parent = 1 + _pick(generator, width - 1)
        turns, swaps = parent < nodes and edges[parent, node], generator.random() < _SWAPS
        held, dropped = 0, -1
        for other in range(width if swaps else 0):
            held += edges[node, other]
            dropped = other if edges[node, other] and _pick(generator, held) == 0 else dropped
        has_no_way_back = (swaps and (edges[node, parent] or not held)) or (turns and (swaps or causes > 0))
        if has_no_way_back or parent in (node, columns.setting[node]):
            continue
        for undoing in (False, True):  # The same flips undo a move that is not accepted.
            edges[node, parent] ^= True
            if turns:
                edges[parent, node] ^= True
            if dropped >= 0:
                edges[node, dropped] ^= True
            if undoing:
                break
            if parent < nodes and edges[node, parent]:
                _causes(edges, parent, order, path)
                if path[1, node]:
                    continue
            own = evidence(columns, sample, node, edges[node])
            other_score = evidence(columns, sample, parent, edges[parent]) if turns else 0.0
            gain = own - scores[node] + (other_score - scores[parent] if turns else 0.0)
            if causes:  # Hastings's correction, since the way back picks the node among other causes
                gain += math.log(causes / _causes(edges, REWARD, order, path))
            if math.log(generator.random()) < gain:
                scores[node] = own
                if turns:
                    scores[parent] = other_score
                break


@kernel
def _draw_table(
    columns: Columns, sample: RunRounds, node: int, parents: Array, generator: np.random.Generator, out: Array
) -> None:
    """A draw from a table's posterior: cumulative chances, or for the reward the mean in each row's first cell."""
    size = _count(columns, sample, node, parents)
    table, width = sample.table, columns.sizes[node]
    noise = _noise(sample, size) if node == REWARD else 0.0
    for first in range(0, size, width):
        if node == REWARD:
            plays = table[first] + 1 / SPREAD
            error = math.sqrt(noise / plays) * generator.standard_normal()
            out[first] = sample.level + table[first + 1] / plays + error
            continue
        total = 1e-300
        for cell in range(first, first + width):
            total += generator.standard_gamma(table[cell] + 2 / width)
            out[cell] = total
        for cell in range(first, first + width):
            out[cell] /= total


@inplace_kernel
def _mean(
    columns: Columns, edges: Array, order: Array, tables: Array, levels: Array, case: Array, codes: Array
) -> float:
    """The mean reward of one case, over particles that take each node's value at one of its `levels`."""
    cell = codes[REWARD]
    for node in order:
        setting = columns.setting[node]
        if setting >= 0 and case[setting]:
            codes[node] = case[setting] - 1
            continue
        first, stride = 0, columns.sizes[node]
        cell[:] = 0
        for parent in range(len(case)):
            if edges[node, parent]:
                if parent < len(edges):
                    for particle in range(PARTICLES):
                        cell[particle] += stride * codes[parent, particle]
                else:
                    first += stride * case[parent]
                stride *= columns.sizes[parent]
        table = tables[node, first:]
        if node != REWARD:
            codes[node] = 0
            for value in range(columns.sizes[node] - 1):
                for particle in range(PARTICLES):
                    codes[node, particle] += table[np.uint32(cell[particle] + value)] < levels[node, particle]
    total = 0.0
    for particle in range(PARTICLES):
        total += table[np.uint32(cell[particle])]
    return total / PARTICLES


@kernel
def draw_means(columns: Columns, sample: RunRounds, edges: Array, generator: np.random.Generator, out: Array) -> None:
    """Draw the tables of one network, and fill in its mean reward in each case. All cases meet the same noise."""
    nodes, width = edges.shape
    order = np.zeros(nodes, np.int64)
    order = order[: _causes(edges, REWARD, order, np.zeros((2, nodes), np.int64))]
    tables, levels = np.empty((nodes, MOST_CELLS)), np.empty((nodes, PARTICLES))
    read = np.zeros(width, np.bool_)
    for node in order:
        _draw_table(columns, sample, int(node), edges[node], generator, tables[node])
        for particle in range(PARTICLES):  # a Latin hypercube
            place = _pick(generator, particle + 1)
            levels[node, particle] = levels[node, place]
            levels[node, place] = (particle + generator.random()) / PARTICLES
        for column in range(nodes, width):
            read[column] |= edges[node, column] or column == columns.setting[node]
    codes = np.zeros((nodes, PARTICLES), np.int32)
    latest = np.full(2 * len(out) + 1, -1)  # the last case with each hash of the columns that the network reads
    for number, case in enumerate(columns.cases):
        slot = 0
        for column in range(nodes, width):
            slot = _hash(slot, read[column] * case[column])
        alike, latest[slot % len(latest)] = latest[slot % len(latest)], number
        for column in range(nodes, width):
            if read[column] and columns.cases[alike, column] != case[column]:
                alike = -1
        out[number] = out[alike] if alike >= 0 else _mean(columns, edges, order, tables, levels, case, codes)


@kernel
def draw_networks(
    columns: Columns, sample: RunRounds, edges: Array, generator: np.random.Generator, means: Array, support: Array
) -> None:
    """Move on from the network `edges[node, parent]`, and fill in `means[network, case]`.

    `support[node, parent]` becomes the share of the networks that have each edge on a way to the reward.
    """
    nodes, width = edges.shape
    scores = np.zeros(nodes)
    order, path = np.zeros(nodes, np.int64), np.zeros((2, nodes), np.int64)
    for node in range(nodes):
        scores[node] = evidence(columns, sample, node, edges[node])
    support[:] = 0
    for network in range(len(means)):
        _wander(columns, sample, edges, scores, generator)
        draw_means(columns, sample, edges, generator, means[network])
        for node in order[: _causes(edges, REWARD, order, path)]:
            for parent in range(width):
                support[node, parent] += edges[node, parent] / len(means)

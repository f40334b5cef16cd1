"""The exact posterior of a finite problem: forward filtering and backward sampling (Carter and Kohn, 1994).

The hidden state that each step hands on is drawn first. Given those, the steps are independent: each draws its other
hidden nodes, and then the noise that gives each draw its outcome.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from woulda.arrays import Array
from woulda.compiled import inline_kernel, inplace_kernel
from woulda.envs.played import ARM, following
from woulda.envs.problem import Problem
from woulda.envs.replay.evidence import Evidence
from woulda.envs.replay.history import History
from woulda.envs.replay.stage import Stage
from woulda.envs.simulator import Scenario
from woulda.scm_core.finite.distinct import distinct
from woulda.scm_core.finite.elimination import TooWideError
from woulda.scm_core.finite.network import Node
from woulda.scm_core.kernels.program import EPISODE
from woulda.scm_core.language.expression import previous
from woulda.scm_core.noise import AddressedNoise, noise_key
from woulda.scm_core.philox import uniform
from woulda.scm_core.queries.posterior import intervals, noise_given


class _Group(NamedTuple):
    links: Array
    stage: Stage


class _Chain(NamedTuple):
    """A link's matrix `[handed on, got]` starts at its offset, or -1 if it is impossible. One of width 0 is skipped."""

    tables: Array
    offsets: Array
    widths: Array


def suits(problem: Problem, history: History) -> bool:
    """Whether tables cover the state and all that was seen."""
    played, carried = problem.played, problem.scm.carried
    used = played.intent if history.shows_intent else None
    names = [ARM, used, problem.roles.terminal, *history.seen, *map(following, carried), *map(previous, carried)]
    first = [*map(following, carried), *{"require"} & set(problem.scm.initial)]
    return played.network.covers(filter(None, names)) and played.start_network.covers(first)


def posterior(problem: Problem, history: History, address: Array, seed: int) -> Scenario:
    """One exact draw of each episode's start and noise. `address` holds each episode's run and number."""
    values = problem.played.network.values
    start = {name: np.empty(len(history), values[previous(name)].dtype) for name in problem.scm.carried}
    noise: dict[str, Array] = {}
    waiting = [np.arange(len(history))]
    while waiting:
        lanes = waiting.pop()
        some = history if len(lanes) == len(history) else history.take(lanes)
        evidence = Evidence(problem, some, address[EPISODE, lanes])
        try:
            first, groups = _first_group(evidence), list(_step_groups(evidence))
        except TooWideError:
            if len(lanes) == 1:
                raise
            waiting += np.array_split(lanes, 2)[::-1]  # Fewer episodes make fewer distinct cases.
            continue
        where = np.stack([*address[: EPISODE + 1, lanes].take(evidence.owner, axis=1), evidence.t])
        states = _hidden_states(evidence, [first, *groups], where, seed)
        drawn = evidence.at_start() | _positions(first.stage, first.stage.outgoing, states[first.links])
        for name, column in start.items():
            column[lanes] = values[previous(name)][drawn[following(name)]]
        steps = int(history.lengths.max()) + 1
        for group in groups:
            cells = evidence.t[group.links].astype(int) * len(history) + lanes[evidence.owner[group.links]]
            for site, draws in _noise(group, states, where.take(group.links, axis=1), seed):
                if site not in noise:  # The simulator reads one step of all episodes at a time.
                    noise[site] = np.full((*draws.shape[1:], steps, len(history)), np.nan).T
                noise[site].T.reshape(*draws.shape[1:], -1)[..., cells] = draws.T
    return Scenario(noise, start)


def _first_group(evidence: Evidence) -> _Group:
    known = evidence.at_start()
    hidden = [name for name, codes in known.items() if codes[0] < 0]
    known = {name: codes for name, codes in known.items() if name not in hidden}
    return _Group(evidence.first, Stage(evidence.start_network, known, len(evidence.first), [], hidden))


def _step_groups(evidence: Evidence) -> Iterator[_Group]:
    """The steps, in groups that have the same nodes known."""
    links, carried = np.flatnonzero(evidence.active & (evidence.t >= 0)), evidence.problem.scm.carried
    going_on = np.append(evidence.active & (evidence.t >= 0), False)[links + 1]
    codes = {name: column.take(links) for name, column in evidence.codes.items()}
    gaps = [column < 0 for column in codes.values() if len(links) and column.min() < 0 <= column.max()]
    group, examples = distinct([going_on, *gaps], [2] * (len(gaps) + 1), len(links))
    for number, example in enumerate(examples):
        rows = np.flatnonzero(group == number)
        known = {name: column.take(rows) for name, column in codes.items() if column[example] >= 0}
        incoming = [previous(name) for name in carried if previous(name) not in known]
        outgoing = [following(name) for name in carried if following(name) not in known and going_on[example]]
        yield _Group(links[rows], Stage(evidence.network, known, len(rows), incoming, outgoing))


def _hidden_states(evidence: Evidence, groups: list[_Group], where: Array, seed: int) -> Array:
    """The index of the hidden state that each link hands on."""
    offsets, widths = np.zeros((2, len(evidence.t)), np.int64)
    tables, size = [], 0
    for links, stage in groups:
        incoming, outgoing, _ = stage.link.table.shape
        offset = np.where(stage.possible, size + stage.link.key.astype(np.int64) * incoming * outgoing, -1)
        offsets[links], widths[links] = offset[stage.case], outgoing
        tables.append(stage.link.table.T.ravel())
        size += len(tables[-1])
    states, key = np.zeros(len(offsets), np.int32), noise_key(seed, "posterior", "@state")
    beliefs = np.ones((evidence.t.max() + 3, widths.max()))
    failed = _filter_and_sample(_Chain(np.concatenate(tables), offsets, widths), where, key, beliefs, states)
    if failed >= 0:
        raise evidence.history.impossible(evidence.owner[failed], max(evidence.t[failed], 0))
    return states


def _positions(stage: Stage, names: Any, states: Array) -> dict[str, Array]:
    return dict(zip(names, np.unravel_index(states, stage.network.sizes(names)), strict=True)) if names else {}


def _noise(group: _Group, states: Array, address: Array, seed: int) -> Iterator[tuple[str, Array]]:
    links, stage = group
    ends = _positions(stage, stage.incoming, states[links - 1]) | _positions(stage, stage.outgoing, states[links])
    fresh = AddressedNoise(seed, "posterior noise", address)
    for name, (rows, outcomes) in stage.sample(ends, address, seed).items():
        node = stage.network.nodes[name]
        yield node.site, _given(node, rows, outcomes, fresh)


def _given(node: Node, rows: Array, outcomes: Array, fresh: AddressedNoise) -> Array:
    """The noise of a draw, given each row's place in its table and its outcome."""
    table = node.table.reshape(-1, len(node.values))
    if node.kind == "gumbel_max":
        return noise_given(node.kind, table[rows], outcomes, fresh(node.site, "gumbel", table.shape[1:]))
    prior = fresh(node.site, "uniform", ())
    if len(rows) < len(table):
        return noise_given(node.kind, table[rows], outcomes, prior)
    low, high = intervals(node.kind, table)  # once for each cell, not for each row
    cells = rows * table.shape[1] + outcomes
    return np.asarray(np.minimum(low.take(cells) + (high - low).take(cells) * prior, np.nextafter(high, 0).take(cells)))


@inplace_kernel
def _filter_and_sample(chain: _Chain, address: Array, key: Any, beliefs: Array, states: Array) -> int:
    """Draw each episode's states. Returns the first link that has no probability, or -1.

    `beliefs[t + 2]` is scratch space for the chances of the states that step t hands on. Row 0 holds ones.
    """
    tables, offsets, widths = chain
    run, episode, t = address[0], address[1], address[2]
    for link in range(len(t)):
        width, depth = widths[link], t[link] + 1
        if width == 0:
            continue
        incoming = widths[link - 1] if depth else 1
        if offsets[link] < 0 or not _forward(
            beliefs[depth, :incoming], tables[offsets[link] :], beliefs[depth + 1, :width]
        ):
            return link
        if link + 1 < len(t) and widths[link + 1] and t[link + 1] >= 0:
            continue
        for back in range(link, link - depth - 1, -1):
            belief = beliefs[t[back] + 2, : widths[back]]
            if len(belief) > 1:
                if back < link:
                    ahead = tables[offsets[back + 1] + states[back + 1] * len(belief) :]
                    for state in range(len(belief)):
                        belief[state] *= ahead[state]
                states[back] = _draw(belief, uniform(key, run[back], episode[back], t[back], 0))
    return -1


@inline_kernel
def _forward(before: Array, matrix: Array, after: Array) -> bool:
    """Move a belief through one link, and say whether any probability is left."""
    total = 0.0
    for handed in range(len(after)):
        row, chance = matrix[handed * len(before) :], 0.0
        for got in range(len(before)):
            chance += before[got] * row[got]
        after[handed] = chance
        total += chance
    for handed in range(len(after)):
        after[handed] *= 1 / total
    return total > 0


@inline_kernel
def _draw(weights: Array, level: float) -> int:
    for state in range(1, len(weights)):
        weights[state] += weights[state - 1]
    drawn = 0
    for state in range(len(weights)):
        drawn += weights[state] < level * weights[len(weights) - 1]
    return drawn

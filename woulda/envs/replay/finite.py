"""The exact posterior of a finite problem.

The hidden state that each step hands on is drawn first. Given those, the steps are independent: each draws its other
hidden nodes, and then the noise that gives each draw its outcome.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.envs.caching import cached_in_owner
from woulda.envs.intervened import IntervenedModel, following
from woulda.envs.replay.chain import LinkTables, draw_states, link_probabilities
from woulda.envs.replay.evidence import Links, LogProbabilities, endings, links_of
from woulda.envs.replay.history import CUT_OFF, History, Variables
from woulda.envs.replay.stage import HiddenState, StepPosterior, StepTables
from woulda.envs.simulator import Scenario
from woulda.errors import WouldaError
from woulda.scm_core.finite.elimination import TooWideError
from woulda.scm_core.finite.network import Node
from woulda.scm_core.inversion.posterior import intervals, noise_given, reachable
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.noise import AddressedNoise, noise_key


class _Group(NamedTuple):
    links: Links
    stage: StepPosterior
    case: Array


class _Grouping(NamedTuple):
    """Each kind of link with its stage, and the hidden state that the start hands on."""

    groups: list[_Group]
    hidden: tuple[str, ...]


def suits(model: IntervenedModel, history: History) -> bool:
    """Whether tables cover the state and all that was seen."""
    carried = model.scm.carried
    names = [model.roles.terminal, *history.seen, *map(following, carried), *map(previous, carried)]
    for stage, choice in zip(model.stages, history.choices, strict=False):
        names += [stage.arm, stage.intent if choice.shows_intent else None]
    first = [following(name) for name in carried]
    if "require" in model.scm.initial:
        first.append("require")
    return model.network.covers(filter(None, names)) and model.start_network.covers(first)


def posterior(model: IntervenedModel, history: History, address: Array, seed: int) -> Scenario:
    """One exact draw of each episode's start and noise. `address` holds each episode's run and number."""
    values = model.network.values
    count = len(history)
    steps = int(history.lengths.max()) + 1
    start = {name: np.empty(count, values[previous(name)].dtype) for name in model.scm.carried}
    noise: dict[str, Array] = {}
    waiting = [np.arange(count)]
    while waiting:
        lanes = waiting.pop()
        some = _coded(model, history if len(lanes) == count else history.take(lanes))
        own = address[:, lanes]
        try:
            groups, hidden = _groups(model, links_of(model, some, own))
        except TooWideError:
            if len(lanes) == 1:
                raise
            waiting += np.array_split(lanes, 2)[::-1]  # Fewer episodes make fewer distinct cases.
            continue
        first, *later = _hidden_states(some, groups, own, seed)
        drawn = {**groups[0].links.known, **dict(zip(hidden, first.values(), strict=True))}
        for name, column in start.items():
            column[lanes] = values[previous(name)][drawn[following(name)]]
        for (links, stage, case), ends in zip(groups[1:], later, strict=True):
            fresh = AddressedNoise(seed, "posterior noise", links.address(own))
            places = links.t * count + lanes[links.episode]
            for name, cells in stage.sample(case, ends, fresh.address, seed).items():
                node = stage.network.nodes[name]
                if node.site not in noise:  # The simulator reads one step of all episodes at a time.
                    shape = node.values.shape if node.kind == "gumbel_max" else ()
                    noise[node.site] = np.full((*shape, steps, count), np.nan).T
                _write_noise(node, cells, fresh, places, noise[node.site].T.reshape(-1, steps * count))
    return Scenario(noise, start)


def log_probabilities(
    model: IntervenedModel, history: History, aspects: Sequence[Callable[[Links], Links]]
) -> list[LogProbabilities]:
    """Each link's log probability given the links before it, and likewise that of some `aspects` of each step.

    The links after an impossible one are impossible too.
    """
    history = _coded(model, history)
    starts, *steps = links_of(model, history, np.indices((3, len(history)), np.int32)[1])
    variants = [steps, *([aspect(links) for links in steps] for aspect in aspects)]
    groupings = [_groups(model, [starts, *variant]).groups for variant in variants]
    places = [links.places(history) for links in (starts, *steps)]
    chains = [_chain(history, groups, places) for groups in groupings]
    found = []
    for groups, chain in zip(groupings, chains, strict=True):
        probabilities = link_probabilities(chains[0], chain)
        logs = np.zeros(len(chain.kinds))
        for at, (_, stage, case) in zip(places, groups, strict=True):
            with np.errstate(divide="ignore"):
                logs[at] = np.log(probabilities[at]) + stage.log_scale[case]
        found.append(LogProbabilities.exact(logs))
    return found


@cached_in_owner
def _start_tables(model: IntervenedModel) -> StepTables:
    return StepTables(model.start_network, "require" if "require" in model.scm.initial else None)


@cached_in_owner
def _step_tables(model: IntervenedModel) -> StepTables:
    return StepTables(model.network, model.roles.terminal)


def _coded(model: IntervenedModel, history: History) -> History:
    """The history as positions in the tables, with all the state that it gives away.

    Only observations may reach back to `prev(V)`, or an impossible outcome would be blamed on an earlier step.
    """
    tables = _step_tables(model)
    ended = endings(model, history) != CUT_OFF

    def coded(name: str, variables: Variables, episode: Array, t: Array, unread: Array | bool = False) -> Array:
        found = variables.positions(name, tables.network.values[name])
        if found.min(initial=0) < 0:
            wrong = np.flatnonzero(np.where(unread, 0, found) < 0)
            if len(wrong):
                cause = f"{name} is never {variables[name][wrong[:1]].tolist()[0]!r:.60}"
                raise history.impossible(episode[wrong], t[wrong[0]], cause)
        return found.astype(np.int32)

    seen = {name: coded(name, history.seen, history.episode, history.t) for name in history.seen}
    seen |= tables.deduce({name: seen[name] for name in model.roles.observe if name in seen}, inputs=True)
    actions = {stage.arm: choice.action for stage, choice in zip(model.stages, history.choices, strict=False)}
    seen = tables.deduce(seen | actions, inputs=False)
    for name in model.scm.carried:
        node = tables.network.nodes[following(name)]
        if node.parents[0] in seen and previous(name) not in seen:
            seen[following(name)] = np.maximum(node.table, 0).take(seen[node.parents[0]])
    shown = {
        name: coded(name, history.last, np.arange(len(history)), history.lengths, ended & (name == current(name)))
        for name in history.last
        if name != "t"
    }
    last = {name: np.where(ended, -1, codes) for name, codes in tables.deduce(shown, inputs=True).items()} | shown
    return replace(history, seen=Variables(seen), last=Variables(last))


def _groups(model: IntervenedModel, kinds: Sequence[Links]) -> _Grouping:
    step = _step_tables(model)
    starts, *steps = kinds
    unknown = [name for name in model.scm.carried if following(name) not in starts.known]
    lasting = [name for name in unknown if step.originals.get(following(name)) == previous(name)]
    moving = [name for name in model.scm.carried if name not in lasting]
    hidden = tuple(following(name) for name in (*lasting, *moving) if name in unknown)
    stage, case = _start_tables(model).stage(starts.known, HiddenState(lasting=(), incoming=(), outgoing=hidden))
    groups = [_Group(starts, stage, case)]
    for links in steps:
        known = {name: codes for name, codes in links.known.items() if name in step.network.nodes and codes[0] >= 0}
        incoming = tuple(name for name in map(previous, moving) if name not in known)
        outgoing = tuple(name for name in map(following, moving) if name not in known and links.go_on)
        stage, case = step.stage(known, HiddenState(tuple(map(previous, lasting)), incoming, outgoing))
        groups.append(_Group(links, stage, case))
    return _Grouping(groups, hidden)


def _hidden_states(history: History, groups: Sequence[_Group], address: Array, seed: int) -> list[Mapping[str, Array]]:
    """For each kind of link, the positions of the hidden nodes that it got and hands on."""
    stages = [group.stage for group in groups]
    if all(not stage.handed and stage.possible.take(case).all() for _, stage, case in groups):
        return [{} for _ in stages]
    places = [group.links.places(history) for group in groups]
    key = noise_key(seed, "posterior", "@state")
    states, failed = draw_states(_chain(history, groups, places), np.ascontiguousarray(address), key)
    wrong = np.flatnonzero(failed >= 0)
    if len(wrong):
        raise history.impossible(wrong, max(failed[wrong[0]] - 1, 0))
    return [
        _positions(stage, stage.got, states[at - 1]) | _positions(stage, stage.handed, states[at])
        for at, stage in zip(places, stages, strict=True)
    ]


def _chain(history: History, groups: Sequence[_Group], places: Sequence[Array]) -> LinkTables:
    first = np.append(0, np.cumsum(history.lengths + 2))
    kinds = np.zeros(first[-1], np.int8 if len(groups) < 128 else np.int32)
    offsets = np.zeros(first[-1], np.int64)
    size = 0
    for kind, (at, (_, stage, case)) in enumerate(zip(places, groups, strict=True), 1):
        _, table, key = stage.link
        kinds[at] = kind
        offsets[at] = np.where(stage.possible, size + key * table[..., 0].size, -1).take(case)
        size += table.size
    links = [group.stage.link for group in groups]
    shapes = np.array([(0, 0, 0), *(link.table.shape[:3] for link in links)])
    tables = np.concatenate([np.moveaxis(link.table, -1, 0).ravel() for link in links])
    return LinkTables(first, kinds, offsets, shapes, tables)


def _positions(stage: StepPosterior, names: Sequence[str], states: Array) -> dict[str, Array]:
    grid = np.indices(stage.network.sizes(names), np.int32)
    return {name: codes.take(states) for name, codes in zip(names, grid, strict=True)}


def _write_noise(node: Node, cells: Array, fresh: AddressedNoise, places: Array, out: Array) -> None:
    """Put at `out[:, places]` the noise of a draw that fell on these cells of its table."""
    outcomes = len(node.values)
    table = node.table.reshape(-1, outcomes)
    gumbel = node.kind == "gumbel_max"
    if node.kind == "categorical" and (lost := (table > 0) & ~reachable(table)).any() and lost.ravel()[cells].any():
        raise WouldaError("A logged value is so unlikely that no draw gives it. Check the log against the model.")
    prior = fresh(node.site, "gumbel", (outcomes,)) if gumbel else fresh(node.site, "uniform", ())
    if gumbel or len(cells) < len(table):
        rows = cells // outcomes
        out[:, places] = noise_given(node.kind, table.take(rows, axis=0), cells - rows * outcomes, prior).T
    else:  # once for each cell, not for each row
        low, high = (ends.ravel() for ends in intervals(node.kind, table))
        _place_within(low, high, np.nextafter(high, 0), cells, prior, places, out[0])


@inplace_kernel
def _place_within(low: Array, high: Array, top: Array, cells: Array, prior: Array, places: Array, out: Array) -> None:
    for row, cell in enumerate(cells):
        out[places[row]] = min(low[cell] + (high[cell] - low[cell]) * prior[row], top[cell])

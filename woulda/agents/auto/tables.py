"""The counts of `auto`'s mechanism tables: what each step and each logged row adds to them."""

import functools
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.auto.circuit import MOST_CELLS, compiled, starts_of
from woulda.agents.auto.formulas import INTENT, BanditView, Table, setting
from woulda.agents.rewards import Scale
from woulda.agents.state import restorable
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.step import feedback_codes
from woulda.offline.mechanisms import TableLayout, cells_of, row_of

OWN, OBSERVED, IMPOSED = range(3)  # Where counts come from. Other domain k, from 1, is the source IMPOSED + k.
WATCHED = -1  # After all sources, its own plays of the first arm are counted once more.
_NATURAL, _EXPERIMENT = 1, 2  # regimes, where there is one action


class Positions(NamedTuple):
    """Where each variable gets its position from: the context, an arm's setting, or else the feedback."""

    context_sizes: Array
    settings: Array  # [briefed arm, target]
    target: Array  # [other variable]: the target whose setting fixes it, or -1
    feedback_row: Array  # [other variable], or -1


@restorable(skipped="codes")
class TableCounts(NamedTuple):
    """Counts in the cells of a `layout`.

    A *split* counts its own steps in a table once more, apart for each value of a variable that should not matter.
    """

    coding: Positions
    layout: TableLayout
    reward: int  # as a variable
    regime: Array  # [briefed arm]
    informed: Array  # for each regime, its tables
    informed_starts: Array
    split_by: Array  # for each table, the variables of its splits
    split_by_starts: Array
    groups: Array  # [split]: how many values its variable has
    split_starts: Array  # [split]: its first cell. A cell of its table becomes one for each group.
    counts: Array  # [run, source, cell]
    splits: Array  # [run, cell]
    codes: Array  # [variable, 1]: scratch space

    @classmethod
    def of(cls, view: BanditView | None, runs: int, domains: int) -> "TableCounts":
        """Empty tables, with room for so many other `domains`. There are none without a view."""
        shared = _shared(view)
        return shared._replace(
            counts=np.zeros((runs, IMPOSED + domains + 2, shared.layout.starts[-1])),
            splits=np.zeros((runs, shared.split_starts[-1])),
            codes=shared.codes.copy(),
        )


@functools.lru_cache(maxsize=4)
def _shared(view: BanditView | None) -> TableCounts:
    """The part that is the same for every run."""
    known = compiled(view)
    sizes = view.sizes if view else {}
    number = {name: place for place, name in enumerate(sizes)}
    informed: list[list[int]] = [[] for _ in (view.regimes if view else ())]
    for place, table in enumerate(known.tables):
        for regime in table.regimes:
            informed[regime].append(place)
    splits = _splits(view, known.tables) if view else []
    groups = _whole([sizes[name] for names in splits for name in names])
    table_cells = np.repeat(np.diff(known.layout.starts), np.diff(starts_of(splits)))
    return TableCounts(
        coding=_coding(view),
        layout=known.layout,
        reward=len(sizes) - 1,
        regime=view.regime_of_arm[1] if view else _whole([]),
        informed=_whole([table for each in informed for table in each]),
        informed_starts=starts_of(informed),
        split_by=_whole([number[name] for names in splits for name in names]),
        split_by_starts=starts_of(splits),
        groups=groups,
        split_starts=np.append(0, np.cumsum(table_cells * groups)),
        counts=np.empty(0),
        splits=np.empty(0),
        codes=np.zeros((len(sizes), 1), np.int64),
    )


def _whole(numbers: list[int]) -> Array:
    return np.array(numbers, np.int64)


def _coding(view: BanditView | None) -> Positions:
    if view is None:
        return Positions(_whole([]), np.empty((0, 0), np.int32), _whole([]), _whole([]))
    others = list(view.sizes)[len(view.context) + len(view.targets) : -1]
    target = {name: place for place, name in enumerate(view.targets) if name not in view.soft}
    row = {name: place for place, name in enumerate(view.feedback)}
    return Positions(
        context_sizes=_whole([view.sizes[name] for name in view.context]),
        settings=view.arms + np.int32(1),
        target=_whole([target.get(name, -1) for name in others]),
        feedback_row=_whole([row.get(name, -1) for name in others]),
    )


def _splits(view: BanditView, tables: list[Table]) -> list[list[str]]:
    """For each table, variables of which the graph makes it independent, as far as there is room: settings first."""
    regimes, regime_of_arm = view.regime_of_arm
    played = set(regime_of_arm[view.menu].tolist())
    splits: list[list[str]] = [[] for _ in tables]
    room = MOST_CELLS
    for candidates in _settings, _bystanders:
        for table, names in zip(tables, splits, strict=True):
            cells = cells_of(table.mechanism, view.sizes)
            if 2 * cells <= room and not table.naive:
                for name in candidates(view, table, [regimes[each].fixed for each in table.regimes & played]):
                    if cells * view.sizes[name] <= room:
                        room -= cells * view.sizes[name]
                        names.append(name)
    return splits


def _settings(view: BanditView, table: Table, fixed: list[frozenset[str]]) -> list[str]:
    """The settings that may differ between two rounds in one row."""
    given = set(table.mechanism.given)
    varied = view.soft.union(*fixed) - given.intersection(*fixed)
    return [setting(name) for name in view.targets if name in varied and setting(name) not in given]


def _bystanders(view: BanditView, table: Table, fixed: list[frozenset[str]]) -> list[str]:
    """The shown variables that a row's own d-separate from a table's, but for those that its rounds always set."""
    variable, _, given = table.mechanism
    always_set = frozenset(view.targets).intersection(*fixed)
    spare = view.shown.difference(
        view.switches, always_set, given, view.graph.parents(variable), [variable, view.reward]
    )
    return [
        name
        for name in view.graph.in_order(spare)
        if view.graph.d_separated(variable, name, {*given, *view.context} - {name})
    ]


@inline_kernel
def encode(tables: TableCounts, context: int, arm: int, feedback: Array, column: int) -> None:
    """Set `tables.codes` to the positions of all variables in one round. `context` is as `Structure` numbers it."""
    coding, codes = tables.coding, tables.codes
    first = len(coding.context_sizes)
    for variable in range(first - 1, -1, -1):
        codes[variable, 0] = context % coding.context_sizes[variable]
        context //= coding.context_sizes[variable]
    settings = coding.settings[arm]
    for target in range(len(settings)):
        codes[first + target, 0] = settings[target]
    first += len(settings)
    for other in range(len(coding.target)):
        target, row = coding.target[other], coding.feedback_row[other]
        if target >= 0 and settings[target]:
            codes[first + other, 0] = settings[target] - 1
        elif row >= 0:
            codes[first + other, 0] = feedback[row, column]


@inline_kernel
def _add(counts: Array, cell: int, stride: int, is_reward: bool, reward: float, weight: float) -> None:
    counts[cell] += weight
    if is_reward:
        counts[cell + stride] += weight * reward
        counts[cell + 2 * stride] += weight * reward * reward


@inline_kernel
def count(tables: TableCounts, run: int, source: int, regime: int, reward: float, weight: float) -> None:
    """Add the round that was just encoded to the tables that it informs."""
    layout, codes = tables.layout, tables.codes
    for link in range(tables.informed_starts[regime], tables.informed_starts[regime + 1]):
        table = tables.informed[link]
        variable = layout.variable[table]
        is_reward = variable == tables.reward
        cell = row_of(layout, table, codes, 0) + codes[variable, 0]
        _add(tables.counts[run, source], cell, 1, is_reward, reward, weight)
        if source == OWN:
            for split in range(tables.split_by_starts[table], tables.split_by_starts[table + 1]):
                groups = tables.groups[split]
                first = tables.split_starts[split] + (cell - layout.starts[table]) * groups
                _add(tables.splits[run], first + codes[tables.split_by[split], 0], groups, is_reward, reward, weight)


@inplace_kernel
def _count_rows(tables: TableCounts, rows: Array, feedback: Array, reward: Array, weight: Array) -> None:
    run, context, arm, regime, source = rows[0], rows[1], rows[2], rows[3], rows[4]
    for row in range(len(reward)):
        encode(tables, context[row], arm[row], feedback, row)
        count(tables, run[row], source[row], regime[row], reward[row], weight[row])


def count_logged(
    tables: TableCounts, view: BanditView, briefing: Briefing, situation: Array, scale: Scale, episodes: Episodes
) -> None:
    """Add some logs. A natural action is its own intent, while an experiment's intent is unknown."""
    steps = episodes.steps
    context = situation[steps.obs].astype(np.int64)
    if INTENT in view.context:
        context = context * view.sizes[INTENT] + steps.action
    domain = episodes.domain.astype(np.int64)
    regime = tables.regime[steps.action] if view.optional else np.where(episodes.natural, _NATURAL, _EXPERIMENT)
    regime = regime + domain * len(view.regime_of_arm[0])
    source = np.where(episodes.natural & (domain == 0), OBSERVED, IMPOSED + domain)
    rows = np.array([episodes.run, context, steps.action, regime, source], np.int64)
    feedback = np.array(feedback_codes(steps.feedback, briefing.finite_feedback, episodes.rows), order="C")
    _count_rows(tables, rows, feedback, scale.measured(episodes).astype(float), episodes.weight.astype(float))

"""Estimated optima of several decisions whose views are finite, where tables do not cover what lies behind them.

Random play gives a table for each variable of the history. The best policy of those tables then plays fresh episodes.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.statistics import stderr
from woulda.envs.intervened import IntervenedModel
from woulda.envs.truth.base import Optimum, Truth
from woulda.envs.truth.diagram import (
    InfluenceDiagram,
    Rules,
    allowed_in,
    as_uniform,
    causal_graph,
    natural_rules,
    views_of,
)
from woulda.envs.truth.induction import best_actions, solve
from woulda.envs.truth.means import reward_moments
from woulda.scm_core.finite.network import MEAN, Node
from woulda.scm_core.graphs.admg import ADMG
from woulda.scm_core.graphs.requisite import requisite
from woulda.scm_core.language.evaluator import cut_points
from woulda.scm_core.language.labels import positions
from woulda.scm_core.noise import AddressedNoise

_EPISODES = 2**19  # of each policy
_BLOCK_NUMBERS = 2**22  # of the episodes that are played at once
_EPISODES_IN_EACH = 200  # history, on average


class _Rollouts(NamedTuple):
    """Each episode's reward, and the position of each recorded variable."""

    reward: Array
    at: dict[str, Array]


def estimated_truth(model: IntervenedModel, effort: float = 1.0) -> Truth | None:
    """The optima, if the requisite history is finite and short. `effort` is the share of the usual episodes."""
    if not len(model.arms) or reward_moments(model) <= 2:
        return None
    values = model.network.values
    allowed = {stage.arms.targets[0]: allowed_in(stage) for stage in model.stages}
    kept = {decision: scope[:-1] for decision, (scope, _) in allowed.items()}
    graph = causal_graph(model.system, model.arms.targets)
    views = [requisite(graph, views_of(model, each), frozenset([model.reward]), kept) for each in (False, True)]
    history = list(dict.fromkeys(name for decision, view in views[1].items() for name in (*view, decision)))
    if not values.keys() >= set(history) or math.prod(model.network.sizes(history)) * _EPISODES_IN_EACH > _EPISODES:
        return None

    episodes = int(_EPISODES * effort)
    at_random = _play(model, {name: as_uniform(each) for name, each in allowed.items()}, range(episodes), history)
    diagram = _diagram_of(model, at_random)
    blind = solve(diagram, views[0])
    aware = blind if views[1] == views[0] else solve(diagram, views[1], [blind.rules])
    fresh = range(episodes, 2 * episodes)
    natural = _play(model, natural_rules(model), fresh).reward
    found, errors = [float(natural.mean())], [stderr(natural)]
    for solution in [blind] if aware is blind else [blind, aware]:
        reward = _play(model, solution.rules, fresh).reward
        found.append(float(reward.mean()))
        # The tables flatter their best policy, which falls short of the true best. A 95% interval reaches both.
        errors.append(stderr(reward) + max(solution.value - found[-1], 0) / 1.96)
    is_local = not (blind.is_optimal and aware.is_optimal)
    note = "Simulated: tables do not cover it."
    if is_local:
        note += " The decisions have too many rules to search, so both optima may be local."
    return Truth(
        Optimum(found[0], found[1], max(found), "local optimum" if is_local else "estimate", max(errors), note),
        random_value=float(at_random.reward.mean()),
        no_regret="Tables do not cover it, so the values of its actions are only estimated.",
        best_actions=functools.partial(best_actions, diagram, blind, aware),
    )


def _play(model: IntervenedModel, rules: Rules, runs: range, record: Sequence[str] = ()) -> _Rollouts:
    system, values = model.system, model.network.values
    size = max(1, _BLOCK_NUMBERS // sum(each[0].size for each in model.probe.values()))
    rewards = []
    at: dict[str, list[Array]] = {name: [] for name in record}
    for first in range(0, len(runs), size):
        block = runs[first : first + size]
        address = np.zeros((3, len(block)), np.int32)
        address[0] = np.arange(block.start, block.stop)
        noise = AddressedNoise(0, "truth", address)
        rng = np.random.default_rng(block.start)
        row: dict[str, Array] = {}
        for turn in range(len(model.stages) + 1):
            system.run(row, len(block), noise, [name for name in system.equations if model.turn_of[name] == turn])
            for stage in model.stages[turn : turn + 1]:
                (*view, _), table = rules[stage.arms.targets[0]]
                cuts = cut_points(table)[tuple(positions(values[name], row[name]) for name in view)]
                row[stage.arm] = (rng.random((len(block), 1)) >= cuts).sum(axis=1)
        rewards.append(row[model.reward])
        for name in record:
            at[name].append(positions(values[name], row[name]))
    return _Rollouts(np.concatenate(rewards, dtype=float), {name: np.concatenate(at[name]) for name in record})


def _diagram_of(model: IntervenedModel, played: _Rollouts) -> InfluenceDiagram:
    """Each variable's frequencies given all before it, and the mean reward of each history."""
    history = tuple(played.at)
    shape = model.network.sizes(history)
    cell = np.ravel_multi_index(list(played.at.values()), shape)
    counts = np.bincount(cell, minlength=math.prod(shape))
    totals = np.bincount(cell, played.reward, len(counts))
    means = np.where(counts, totals / np.maximum(counts, 1), played.reward.mean())
    nodes = {}
    for place, name in enumerate(history):
        table = counts.reshape(*shape[: place + 1], -1).sum(axis=-1)
        table = np.where(table.any(axis=-1, keepdims=True), table, table.reshape(-1, shape[place]).sum(axis=0))
        shares = table / table.sum(axis=-1, keepdims=True)
        nodes[name] = Node("categorical", model.network.values[name], history[:place], shares)
    nodes[MEAN] = Node("table", means, history, np.arange(len(means)).reshape(shape))
    causes = [(cause, name) for name, node in nodes.items() if name not in model.arms.targets for cause in node.parents]
    return InfluenceDiagram(model, ADMG(nodes, causes), nodes, {MEAN: 1.0})
